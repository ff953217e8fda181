"""A researcher's own model."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.errors import InputError
from fmjax.models.interface import Init, Model, Pool, Score, Tree, map_marked, pooled_score

_FEATURES, _FIELDS, _RANK = 1013, 3, 4  # for a trial; no other axis is as long as the first


def make_model(
    init: Init,
    score: Score | None = None,
    *,
    pool: Pool | None = None,
    grad: Callable[[Tree, Array], Tree] | None = None,
) -> Model:
    """A model to train, sweep, save and load like the built-in ones, with row-sparse updates.

    Args:
        init: (key, features, fields, rank) → a pytree of parameters. Each leaf whose first axis
            has `features` rows is a table. A scalar named `w0` starts at the best constant.
        score: (params, x, fields) → the score of one row of m entries. The tables arrive cut down
            to those m rows, x [m] holds their values and fields [m] their fields. An entry whose
            value is 0 is padding, and must change nothing.
        pool: in place of `score`, the model as a `Pool`, which the fused executor can run.
        grad: (params, x) → the gradient of the score, for `gradient="hand"`.
    """
    if (score is None) == (pool is None):
        raise InputError("give make_model either a score or a pool")
    params = init(jax.random.key(0), _FEATURES, _FIELDS, _RANK)
    tables = jax.tree.map(lambda leaf: np.shape(leaf)[:1] == (_FEATURES,), params)
    if not any(jax.tree.leaves(tables)):
        raise InputError("the parameters need a table: an array with `features` rows")
    if pool is not None:
        score = pooled_score(tables, pool)
    assert score is not None
    model = Model(tables, init, score, grad, pool)
    return replace(model, uses_fields=_try_out(model, params))


def _try_out(model: Model, params: Tree) -> bool:
    """Check the score on one row, and return whether it looks at the fields."""
    rng = np.random.default_rng(0)
    rows = map_marked(lambda table: table[:4], model.tables, params)
    rows = jax.tree.map(lambda a: jnp.asarray(a + rng.normal(0, 0.3, np.shape(a)), "float32"), rows)
    x = jnp.array([1.0, 0.5, 2.0, 0.0])
    fields = jnp.array([0, 1, 2, 0])
    padded = model.score(rows, x, fields)
    if np.shape(padded):
        raise InputError(f"the score of one row must be a scalar, not of shape {np.shape(padded)}")
    plain = model.score(map_marked(lambda table: table[:3], model.tables, rows), x[:3], fields[:3])
    if not np.isclose(padded, plain, 1e-3, 1e-4):
        raise InputError(
            f"an entry of value 0 changed the score from {plain:.4g} to {padded:.4g}; "
            "it is padding, so scale each row of the tables by its x"
        )
    return bool(model.score(rows, x, fields * 0) != padded)
