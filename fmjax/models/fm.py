"""The second-order FM as a trainable model: w0 + Σ xw + ½(‖Σ xv‖² − Σ x²‖v‖²)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from fmjax.models.forms import Params
from fmjax.models.gradients import grad_dense
from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Pool, pooled_score


def init(
    key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
) -> Params:
    return Params(**linear_init(features), v=start.factors(key, (features, rank)))


def term(row: Params) -> tuple[Any, ...]:
    return (row.w, row.v), jnp.sum(row.v**2)


def head(shared: Params, sums: tuple[Any, ...]) -> Array:
    (linear, total), squares = sums
    return shared.w0 + linear + (jnp.sum(total**2) - squares) / 2


_TABLES = Params._make([False, True, True])
_POOL = Pool(term, head)
FM = Model(_TABLES, init, pooled_score(_TABLES, _POOL), grad_dense, _POOL, settled=True)
