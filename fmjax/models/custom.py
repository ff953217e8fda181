"""A researcher's own model."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.errors import InputError
from fmjax.forks import check_jax_usable
from fmjax.models import interface
from fmjax.models.interface import (
    Init,
    Model,
    Pool,
    Tree,
    constant_fields,
    map_marked,
    pooled_score,
    taking_fields,
)
from fmjax.models.layers import PREDICTING, Mode, normalizes

_FEATURES, _FIELDS, _RANK = 1013, 3, 4  # for a trial; no other axis is as long as the first
MAX_FIELDS = 1000  # of a model that is written for one entry a field
_SHAPE_ERRORS = (TypeError, ValueError, IndexError, AssertionError)


def make_model(
    init: Init,
    score: Callable[..., Array] | None = None,
    *,
    pool: Pool | None = None,
    grad: Callable[..., Tree] | None = None,
    by_field: bool = False,
) -> Model:
    """A model to train, sweep, save and load like the built-in ones, with row-sparse updates.

    Args:
        init: (key, features, fields, rank) → a pytree of parameters. Each leaf whose first axis
            has `features` rows is a table. A scalar named `w0` starts at the best constant.
        score: (params, x, fields) → the score of one row of m entries. The tables arrive cut down
            to those m rows, x [m] holds their values and fields [m] their fields. An entry whose
            value is 0 is padding, and must change nothing.

            With `by_field`, or if its shapes fit only one entry a field, it gets that: each table
            as [fields, …], with the sum of a field's rows times their values, and x as 1, or 0 for
            an empty field.

            For `dropout` and `batch_norm`, it may also have the parameters `training`, `key` and
            `weight`, which it then gets by name.
        pool: in place of `score`, the model as a `Pool`, which the fused executor can run. Its head
            may ask for the same three.
        grad: (params, x) or (params, x, fields) → the score's gradient, for `gradient="hand"`.
        by_field: the score is written for one entry a field, though its shapes fit any number.
            The parameters must then be a dict, which gains the entry `fields`.

    Returns:
        A `Model`.
    """
    check_jax_usable()
    if (score is None) == (pool is None):
        raise InputError("give make_model either a score or a pool")
    init = partial(_with_field_count, init) if by_field else init
    params = init(jax.random.key(0), _FEATURES, _FIELDS, _RANK)
    tables = jax.tree.map(lambda leaf: np.shape(leaf)[:1] == (_FEATURES,), params)
    if not any(jax.tree.leaves(tables)):
        raise InputError("the parameters need a table: an array with `features` rows")
    given: Any = score or pool.head  # type: ignore[union-attr]
    asked = _asked_for(given, 3 if score else 2)
    if "training" not in asked and (asked or normalizes(params)):
        raise InputError("a score with a key, a weight or batch norm needs a parameter `training`")
    if asked:
        given = partial(_in_mode, given, asked, 3 if score else 2)
    pool = pool and pool._replace(head=given)
    score = pooled_score(tables, pool) if pool else given
    model = Model(tables, init, score, grad, pool, stochastic=bool(asked))

    rng = np.random.default_rng(0)
    rows = map_marked(lambda table: table[:4], tables, params)
    rows = jax.tree.map(lambda a: jnp.asarray(a + rng.uniform(0, 0.5, np.shape(a)), "f4"), rows)
    if by_field:
        model = _by_field(model, lambda params: len(params["fields"]))
    elif not _fits(model, rows, _FIELDS + 1):
        if not _fits(model, rows, _FIELDS):
            try:
                model.score(rows, jnp.ones(4), jnp.arange(4) % _FIELDS)
            except _SHAPE_ERRORS as error:
                raise InputError(
                    f"the score fails with {_FIELDS} fields and rank {_RANK}, so take both sizes "
                    f"from the arguments of init: {error}"
                ) from error
        model = _by_field(model, _counting_fields(model))
    return replace(model, uses_fields=_try_out(model, rows))


def _asked_for(function: Callable[..., Any], skip: int) -> tuple[str, ...]:
    """The fields of `Mode` that the function has after its first `skip` parameters.

    A `key` or `weight` with a default is the function's own setting, unless it has `training` too.
    """
    later = dict(list(inspect.signature(function).parameters.items())[skip:])
    names = [name for name in Mode._fields if name in later]
    needed = "training" in names or any(later[n].default is later[n].empty for n in names)
    return tuple(names) if needed else ()


def _in_mode(
    function: Callable[..., Array], asked: tuple[str, ...], count: int, *given: Any
) -> Any:
    """Call it with `count` arguments, and what it asked for of the `Mode` that may follow them."""
    [mode] = given[count:] or [PREDICTING]
    if mode.key is None:  # it may split its key even when it draws nothing
        mode = mode._replace(key=jax.random.key(0))
    return function(*given[:count], **{name: getattr(mode, name) for name in asked})


def _fits(model: Model, params: Tree, entries: int) -> bool:
    """Whether the score's shapes agree for a row of so many entries."""

    def score(params: Tree) -> Array:
        rows = map_marked(
            lambda t: jnp.zeros((entries, *t.shape[1:]), t.dtype), model.tables, params
        )
        return model.score(rows, jnp.ones(entries), constant_fields(range(entries)))

    try:
        jax.eval_shape(score, params)
    except jax.errors.JAXTypeError:  # not a matter of shapes
        return True
    except _SHAPE_ERRORS:
        return False
    return True


def _with_field_count(init: Init, key: Array, features: int, fields: int, rank: int) -> Tree:
    params = init(key, features, fields, rank)
    if not isinstance(params, dict) or "fields" in params:
        raise InputError("by_field needs parameters that are a dict without the key `fields`")
    return params | {"fields": np.zeros(fields, np.float32)}


def _counting_fields(model: Model) -> Callable[[Tree], int]:
    """Gives the number of fields, as the one number of entries that the parameters' shapes fit."""
    counts: dict[Any, int] = {}

    def count(params: Tree) -> int:
        rows = map_marked(lambda table: table[:1], model.tables, params)
        if (shapes := tuple(map(np.shape, jax.tree.leaves(rows)))) not in counts:
            counts[shapes] = next((n for n in range(2, MAX_FIELDS + 1) if _fits(model, rows, n)), 0)
        if not counts[shapes]:
            raise InputError(f"the parameters fit no number of fields up to {MAX_FIELDS}")
        return counts[shapes]

    return count


def _by_field(model: Model, field_count: Callable[[Tree], int]) -> Model:
    """The model for any rows, from one for a [fields, rank] array."""

    def summed(params: Tree, x: Array, fields: Array) -> tuple[Tree, Array, Array]:
        count, by_field = field_count(params), interface.by_field

        def total(table: Array) -> Array:
            return by_field(jnp.expand_dims(x, range(1, table.ndim)) * table, fields, count)

        present = (by_field(abs(x), fields, count) > 0).astype(x.dtype)
        return map_marked(total, model.tables, params), present, constant_fields(range(count))

    def score(params: Tree, x: Array, fields: Array, *mode: Mode) -> Array:
        return model.score(*summed(params, x, fields), *mode)

    def grad(params: Tree, x: Array, fields: Array) -> Tree:
        of_sums = taking_fields(model.grad)(*summed(params, x, fields))
        if isinstance(params, dict) and "fields" in params:
            of_sums = {"fields": 0 * params["fields"]} | of_sums
        return jax.vjp(lambda p: summed(p, x, fields)[0], params)[1](of_sums)[0]

    return replace(model, score=score, grad=model.grad and grad)


def _try_out(model: Model, rows: Tree) -> bool:
    """Check the score on one row, and return whether it looks at the fields."""
    x = jnp.array([1.0, 0.5, 2.0, 0.0])
    fields = jnp.array([0, 1, 2, 0])
    padded = model.score(rows, x, fields)
    if np.shape(padded):
        raise InputError(f"the score of one row must be a scalar, not of shape {np.shape(padded)}")
    plain = model.score(map_marked(lambda table: table[:3], model.tables, rows), x[:3], fields[:3])
    if model.stochastic and model.score(rows, x, fields, Mode(key=jax.random.key(1))) != padded:
        raise InputError("the score depends on its key in prediction; draw only if `training`")
    if not np.isclose(padded, plain, 1e-3, 1e-4):
        raise InputError(
            f"an entry of value 0 changed the score from {plain:.4g} to {padded:.4g}; "
            "it is padding, so scale each row of the tables by its x. If the score is written for "
            "a [fields, rank] array, pass by_field=True"
        )
    return bool(model.score(rows, x, fields * 0) != padded)
