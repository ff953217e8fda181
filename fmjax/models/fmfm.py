"""The field-matrixed FM: w0 + Σ wᵢxᵢ + Σ_{i<j} vᵢᵀ M[field i, field j] vⱼ xᵢxⱼ.

Sun, Pan, Zhang and Flores (2021). M[f, g] is the mean of m[f, g] and m[g, f]ᵀ, so the order of the
entries does not matter. Each starts as the identity, where it is the plain FM.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.models.fwfm import quadratic_form
from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Tree, by_field, one_of_each


def init(
    key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
) -> Tree:
    m = np.tile(np.eye(rank, dtype=np.float32), (fields, fields, 1, 1))
    return linear_init(features) | {"v": start.factors(key, (features, rank)), "m": m}


def score(params: Tree, x: Array, fields: Array) -> Array:
    m, e = params["m"], x[:, None] * params["v"]
    s, own = by_field(e, fields, len(m)).ravel(), jnp.zeros((), e.dtype)
    if one_of_each(fields, len(m)):
        m = m * (1 - np.eye(len(m), dtype=np.float32))[:, :, None, None]
    else:  # a feature paired with itself
        own = jnp.einsum("ia,iab,ib", e, m[fields, fields], e, precision="highest")
    pairs = quadratic_form(m.swapaxes(1, 2).reshape(len(s), len(s)), s)
    return params["w0"] + jnp.sum(x * params["w"]) + (pairs - own) / 2


def grad(params: Tree, x: Array, fields: Array) -> Tree:
    """∂/∂vᵢ = xᵢ Σ_{j≠i} M[fᵢ, fⱼ] vⱼxⱼ, and ∂/∂m[f, g] = ½ Σ_{i≠j: fᵢ=f, fⱼ=g} xᵢvᵢ (xⱼvⱼ)ᵀ."""
    m, e = params["m"], x[:, None] * params["v"]
    symmetric, s = (m + m.transpose(1, 0, 3, 2)) / 2, by_field(e, fields, len(m))
    every = jnp.einsum("fgab,gb->fa", symmetric, s, precision="highest")[fields]
    own = jnp.einsum("iab,ib->ia", symmetric[fields, fields], e, precision="highest")
    of_m = s[:, None, :, None] * s[None, :, None, :]
    of_m = of_m.at[fields, fields].add(-e[:, :, None] * e[:, None, :]) / 2
    return {"w0": jnp.ones_like(params["w0"]), "w": x, "v": x[:, None] * (every - own), "m": of_m}


_TABLES = {"w0": False, "w": True, "v": True, "m": False}
FMFM = Model(_TABLES, init, score, grad, uses_fields=True, settled=True)
