"""The second-order FM as a trainable model: w0 + Σ xw + ½(‖Σ xv‖² − Σ x²‖v‖²)."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.models.forms import Initializer, Params, init_factors
from fmjax.models.gradients import grad_dense
from fmjax.models.interface import Model, Pool, pooled_score

TABLES = Params._make([False, True, True])


def term(row: Params) -> tuple[Any, ...]:
    return (row.w, row.v), jnp.sum(row.v**2)


def head(shared: Params, sums: tuple[Any, ...]) -> Array:
    (linear, total), squares = sums
    return shared.w0 + linear + (jnp.sum(total**2) - squares) / 2


def start(key: Array, shape: tuple[int, ...], initializer: Initializer, scale: float) -> Params:
    """As `fmjax.init`, but in NumPy, which has nothing to compile for each new size."""
    v: Any
    if initializer == "normal":
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        v = rng.standard_normal(shape, np.float32)
        v *= scale
    else:
        v = np.array(init_factors(key, (shape[0], int(np.prod(shape[1:]))), initializer))
    zeros: Any = np.zeros((), np.float32), np.zeros(shape[0], np.float32)
    return Params(zeros[0], zeros[1], v.reshape(shape))


@cache
def fm(initializer: Initializer = "normal", scale: float = 0.01) -> Model:
    """Rendle (2010), "Factorization Machines"."""

    def init(key: Array, features: int, fields: int, rank: int) -> Params:
        return start(key, (features, rank), initializer, scale)

    pool = Pool(term, head)
    return Model(TABLES, init, pooled_score(TABLES, pool), grad_dense, pool, builtin=True)


FM = fm("normal", 0.01)
