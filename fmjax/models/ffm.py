"""The field-aware FM: w0 + Σ wᵢxᵢ + Σ_{i<j} ⟨v[i, field j], v[j, field i]⟩ xᵢxⱼ.

Juan, Zhuang, Chin and Lin (2016). It costs O(km²) for a row of m features.
"""

import jax.numpy as jnp
from jax import Array

from fmjax.models import linear
from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Pairs, Tree, paired_score


def init(
    key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
) -> Tree:
    return linear_init(features) | {"v": start.factors(key, (features, fields, rank))}


_TABLES = {"w0": False, "w": True, "v": True}
_PAIRS = Pairs("v", jnp.multiply)
FFM = Model(
    _TABLES,
    init,
    paired_score(_TABLES, linear.POOL, _PAIRS),
    pool=linear.POOL,
    pairs=_PAIRS,
    uses_fields=True,
    penalties={"v": 0.25},  # each of its vectors meets one field, so it sees less of the data
    settled=True,
)
