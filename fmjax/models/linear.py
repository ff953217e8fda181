"""The linear baseline: w0 + Σ wᵢxᵢ. Over rows with their crosses added, it is also `poly2`."""

from jax import Array

from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Pool, Tree, pooled_score


def init(
    key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
) -> Tree:
    return linear_init(features)


POOL = Pool(term=lambda row: (row["w"],), head=lambda shared, sums: shared["w0"] + sums[0])
_TABLES = {"w0": False, "w": True}
LINEAR = Model(_TABLES, init, pooled_score(_TABLES, POOL), pool=POOL, settled=True)
