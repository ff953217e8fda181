"""The field-weighted FM: w0 + Σ wᵢxᵢ + Σ_{i<j} ⟨vᵢ, vⱼ⟩ xᵢxⱼ R[field i, field j].

Pan et al. (2018). R is the mean of the weights r and rᵀ. They start at 1, where it is the plain FM.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.models.forms import dot
from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Tree, by_field, one_of_each


def init(
    key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
) -> Tree:
    v = start.factors(key, (features, rank))
    r = np.ones((fields, fields), np.float32)
    return linear_init(features) | {"v": v, "r": r}


def score(params: Tree, x: Array, fields: Array) -> Array:
    r, vectors = params["r"], x[:, None] * params["v"]
    linear = params["w0"] + jnp.sum(x * params["w"])
    if one_of_each(fields, len(r)):
        return linear + quadratic_form(r - jnp.diag(jnp.diagonal(r)), vectors) / 2
    own = jnp.sum(jnp.diagonal(r)[fields, None] * vectors**2)  # a feature paired with itself
    return linear + (quadratic_form(r, by_field(vectors, fields, len(r))) - own) / 2


@jax.custom_jvp
def quadratic_form(r: Array, s: Array) -> Array:
    """Σ_{f,g} r[f, g] ⟨s[f], s[g]⟩."""
    return jnp.sum(s * dot(r, s))


@quadratic_form.defjvp
def _quadratic_form_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """One product gives both the value and ∂/∂s, where autodiff would take two."""
    (r, s), (dr, ds) = primals, tangents
    slope = dot(r + r.T, s)
    return jnp.sum(s * slope) / 2, jnp.sum(ds * slope) + jnp.sum(s * dot(dr, s))


def grad(params: Tree, x: Array, fields: Array) -> Tree:
    """∂/∂vᵢ = xᵢ Σ_{j≠i} R[fᵢ, fⱼ] vⱼxⱼ, and ∂/∂r[f, g] = ½ Σ_{i≠j: fᵢ=f, fⱼ=g} ⟨vᵢ, vⱼ⟩ xᵢxⱼ."""
    symmetric, e = (params["r"] + params["r"].T) / 2, x[:, None] * params["v"]
    s = by_field(e, fields, len(symmetric))
    others = dot(symmetric, s)[fields] - symmetric[fields, fields][:, None] * e
    of_r = dot(s, s.T).at[fields, fields].add(-jnp.sum(e**2, 1)) / 2
    return {"w0": jnp.ones_like(params["w0"]), "w": x, "v": x[:, None] * others, "r": of_r}


_TABLES = {"w0": False, "w": True, "v": True, "r": False}
FWFM = Model(_TABLES, init, score, grad, uses_fields=True, settled=True)
