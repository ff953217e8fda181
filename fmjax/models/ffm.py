"""The field-aware FM: w0 + Σ wᵢxᵢ + Σ_{i<j} ⟨v[i, field j], v[j, field i]⟩ xᵢxⱼ.

Juan, Zhuang, Chin and Lin (2016). It costs O(km²) for a row of m features.
"""

import jax.numpy as jnp
from jax import Array

from fmjax.models import linear
from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Pairs, Tree, by_field, paired_score


def init(
    key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
) -> Tree:
    return linear_init(features) | {"v": start.factors(key, (features, fields, rank))}


def grad(params: Tree, x: Array, fields: Array) -> Tree:
    """∂/∂v[i, g] = xᵢ Σ_{j≠i in field g} v[j, field i] xⱼ."""
    e = x[:, None, None] * params["v"]
    s = by_field(e, fields, e.shape[1])  # [g, f]: what field g's entries show to field f
    entries = jnp.arange(len(x))
    others = s[:, fields].swapaxes(0, 1).at[entries, fields].add(-e[entries, fields])
    return {"w0": jnp.ones_like(params["w0"]), "w": x, "v": x[:, None, None] * others}


_TABLES = {"w0": False, "w": True, "v": True}
_PAIRS = Pairs("v", jnp.multiply)
FFM = Model(
    _TABLES,
    init,
    paired_score(_TABLES, linear.POOL, _PAIRS),
    grad,
    pool=linear.POOL,
    pairs=_PAIRS,
    uses_fields=True,
    penalties={"v": 0.25},  # each of its vectors meets one field, so it sees less of the data
    settled=True,
)
