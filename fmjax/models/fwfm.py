"""The field-weighted FM: w0 + Σ wᵢxᵢ + Σ_{i<j} ⟨vᵢ, vⱼ⟩ xᵢxⱼ r[field i, field j].

Pan et al. (2018). The weights r start at 1, where it is the plain FM.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.models.forms import dot
from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Tree, by_field


def init(
    key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
) -> Tree:
    v = start.factors(key, (features, rank))
    r = np.ones((fields, fields), np.float32)
    return linear_init(features) | {"v": v, "r": r}


def score(params: Tree, x: Array, fields: Array) -> Array:
    r, vectors = params["r"], x[:, None] * params["v"]
    sums = by_field(vectors, fields, len(r))
    own = jnp.sum(jnp.diagonal(r)[fields] * jnp.sum(vectors**2, 1))  # a feature paired with itself
    return params["w0"] + jnp.sum(x * params["w"]) + (jnp.sum(sums * dot(r, sums)) - own) / 2


_TABLES = {"w0": False, "w": True, "v": True, "r": False}
FWFM = Model(_TABLES, init, score, uses_fields=True, settled=True)
