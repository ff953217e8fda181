"""The XLA executor: any model, on any device. The data stays on the device between steps."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.arrays import bucket, pad
from fmjax.errors import InputError
from fmjax.forks import check_jax_usable
from fmjax.machine import accelerator, available_cores
from fmjax.models.interface import Model, Tree, constant_fields, float_type, split
from fmjax.rows import Batch, Dataset, Rows
from fmjax.solvers.sgd import Sgd, State

STEPS = 64  # in one call at most
SCORED_ENTRIES, SCORED_FLOATS = 2**19, 2**23  # in one call at most; the second once gathered
CACHED_FLOATS = 2**14  # gathered at a time on a CPU, so that they stay in its cache


class XlaTrainer:
    """Runs `Sgd.step` in a loop on the device, with the state donated."""

    def __init__(self, sgd: Sgd, state: State, batch_size: int) -> None:
        self._sgd, self._batch_size = sgd, batch_size
        params = _copy(state.params)
        opt_state = state.opt_state
        opt_state = sgd.optimizer.init(params) if opt_state is None else opt_state
        owner = np.zeros(sgd.model.features(params), np.int32)
        self._state = State(params, *_copy((opt_state, state.penalty, owner, state.clock)))
        self._source: Dataset | None = None
        self._uploads = 0

    def _upload(self, data: Dataset) -> None:
        x, y, weight, _ = self._source = data
        arrays: tuple[Any, ...] = (None, x, None, None)
        self._widths: Any = None
        if isinstance(x, Rows):
            if x.starts is not None:
                if x.ids.size >= 2**31:
                    raise InputError("ragged rows on XLA are limited to 2³¹ entries")
                self._widths = padded_widths(x)
            entries = (x.ids, x.values) if x.ids.size else (np.zeros(1, np.int32), None)
            arrays = *entries, x.starts, x.fields
            if self._uploads:  # shards differ in length, and each length would be compiled anew
                own, y, weight = jax.tree.map(_rounded_up, (arrays[:3], y, weight))
                arrays = *own, x.fields
        self._data = jax.device_put((*arrays, y, weight))
        self._uploads += 1

    def run(self, data: Dataset, order: np.ndarray, batches: Any = None) -> np.ndarray:
        order = rows_of(order, batches, self._batch_size)
        if data is not self._source:
            self._upload(data)
        losses = []
        for steps in self._runs(order.astype(np.int32, copy=False)):
            length = len(next(iter(steps.values())))
            for first in range(0, length, STEPS):
                rows = [pad(each[first : first + STEPS], STEPS) for each in steps.values()]
                count = min(length - first, STEPS)
                self._state, loss = _steps(
                    self._sgd, self._state, self._data, rows, count, tuple(steps)
                )
                losses.append((loss, count))
        return np.concatenate([np.asarray(loss)[:count] for loss, count in losses])

    def score(self, x: Any) -> np.ndarray:
        return xla_scores(self._sgd.model, self._state.params, x, available_cores())

    def params(self) -> Tree:
        return _copy(self._state.params)

    def gather(self, ids: np.ndarray) -> Tree:
        return _gather(self._sgd.model, self._state.params, ids)

    def set_penalty(self, penalty: Tree) -> None:
        self._state = self._state._replace(penalty=_copy(penalty))

    def export(self) -> State:
        return jax.tree.map(np.array, self._state)

    def load(self, state: State) -> None:
        self._state = _copy(state)

    def state(self) -> State:
        return self._state

    def snapshot(self, features: np.ndarray) -> Callable[[], None]:
        return partial(setattr, self, "_state", _copy(self._state))

    def _runs(self, order: np.ndarray) -> Iterator[dict[int, np.ndarray]]:
        """Runs of batches of one shape: by padded width, [steps, rows] row numbers or −1."""
        size = self._batch_size
        if self._widths is None:
            yield {0: in_batches(order, size)}
            return
        batches = np.split(order, range(size, len(order), size))
        for shapes, alike in groupby(map(self._blocks, batches), _shapes):
            run = list(alike)
            yield {width: np.stack([batch[width] for batch in run]) for width in shapes}

    def _blocks(self, batch: np.ndarray) -> dict[int, np.ndarray]:
        """Long rows go apart from the others."""
        return {
            width: pad(rows, min(self._batch_size, bucket(len(rows), 4)), -1)
            for width, rows in _by_width(batch, self._widths[batch])
        }


_gather = jax.jit(Model.gather, static_argnums=0)


def in_batches(order: np.ndarray, size: int) -> np.ndarray:
    """[steps, size] row numbers, with the last batch filled with −1."""
    return pad(order, len(order) + -len(order) % size, -1).reshape(-1, size)


def rows_of(order: np.ndarray, batches: np.ndarray | None, size: int) -> np.ndarray:
    """The rows of the numbered batches of `order`, end to end; by default of all."""
    if batches is None:
        return order
    return np.concatenate([order[first : first + size] for first in batches * size])


def repeat(
    step: Callable[[State, Array], tuple[State, Array]], state: State, count: Any
) -> tuple[State, Array]:
    """Take `count` steps, each given its number, and return [STEPS] losses."""
    dtype = float_type(state.params)

    def body(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, loss = step(carry[0], i)
        return state, carry[1].at[i].set(loss.astype(dtype))

    return jax.lax.fori_loop(0, count, body, (state, jnp.zeros(STEPS, dtype)))


@partial(jax.jit, static_argnames=("sgd", "widths"), donate_argnames="state")
def _steps(
    sgd: Sgd, state: State, data: Any, rows: list[Array], count: int, widths: tuple[int]
) -> tuple[State, Array]:
    def step(state: State, i: Array) -> tuple[State, Array]:
        pairs = zip(rows, widths, strict=True)
        return sgd.step(state, [_take(data, at[i], width) for at, width in pairs])

    return repeat(step, state, count)


def _take(data: Any, rows: Array, width: int) -> Batch:
    ids, values, starts, fields, y, weight = data
    real, rows = rows >= 0, jnp.maximum(rows, 0)
    weight = jnp.where(real, 1 if weight is None else weight[rows], 0).astype(y.dtype)
    if starts is None:
        ids, x = jax.tree.map(lambda a: a[rows], (ids, values))
    else:
        at = starts[rows, None] + jnp.arange(width)[None]
        x = jnp.float32(1) if values is None else values[at]
        ids, x = ids[at], jnp.where(at < starts[rows + 1, None], x, 0)
    return Batch(ids, x, y[rows], weight, None if fields is None else fields[ids])


def xla_scores(model: Model, params: Tree, x: Rows | np.ndarray, threads: int = 1) -> np.ndarray:
    """Score in pieces of a few fixed sizes, so that few shapes are ever compiled.

    On a CPU, `threads` pieces of sparse rows are scored at once.
    """
    check_jax_usable()
    if isinstance(x, Rows) and x.starts is not None and len(x):
        groups = list(_by_width(np.arange(len(x)), padded_widths(x)))
        scores = [_scores(model, params, x[rows], width, threads) for width, rows in groups]
        return np.concatenate(scores)[np.argsort(np.concatenate([rows for _, rows in groups]))]
    return _scores(model, params, x, (x.ids if isinstance(x, Rows) else x).shape[-1], threads)


def _scores(model: Model, params: Tree, x: Any, width: int, threads: int) -> np.ndarray:
    tables = jax.tree.leaves(split(model.tables, params)[1])
    floats = sum(table.size // len(table) for table in tables)  # of one feature
    sparse = isinstance(x, Rows)
    per_row = floats * max(width, 1) if sparse else floats
    step = bucket(max(1, min(SCORED_ENTRIES // max(width, 1), SCORED_FLOATS // per_row)), 2)
    tile = bucket(max(CACHED_FLOATS / per_row, 16), 2) if sparse and not accelerator() else step
    fixed = x.column_fields() if sparse and x.fields is not None else np.arange(width)
    fixed_fields = None if fixed is None else tuple(fixed.tolist())

    def score(first: int) -> np.ndarray:
        part = x[first : first + step]
        arrays = (None, part) if not sparse else (part.ids, part.values)
        if sparse and part.starts is not None:
            arrays = part.padded(width)
        size = min(step, bucket(len(part), 8))
        ids, values = (None if a is None else pad(a, size) for a in arrays)
        batch = Batch(ids, values, None, None, x.fields[ids] if fixed is None else None)
        return np.asarray(
            _score_batch(model, fixed_fields, min(tile, size), params, batch, len(part))
        )

    firsts = range(0, max(len(x), 1), step)
    if tile >= step or threads == 1 or len(firsts) == 1:
        return np.concatenate(list(map(score, firsts)))[: len(x)]
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(score, firsts)))[: len(x)]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _score_batch(
    model: Model, fields: Any, tile: int, params: Tree, batch: Batch, count: int
) -> Array:
    """Score the first `count` rows, `tile` at a time. `fields` are every row's, if it has none."""

    def one(row: Batch) -> Array:
        local = params if row.ids is None else model.gather(params, row.ids)
        x = jnp.ones(row.ids.shape, jnp.float32) if row.values is None else row.values
        return model.score(local, x, constant_fields(fields) if row.fields is None else row.fields)

    tiles, scores = (
        jax.tree.map(lambda a: a.reshape(len(a) // tile, tile, *a.shape[1:]), batch),
        jax.vmap(one),
    )
    like = jax.eval_shape(scores, jax.tree.map(lambda a: a[0], tiles))

    def add_tile(i: Array, found: Array) -> Array:
        return found.at[i].set(scores(jax.tree.map(lambda a: a[i], tiles)))

    zeros = jnp.zeros((len(jax.tree.leaves(tiles)[0]), *like.shape), like.dtype)
    return jax.lax.fori_loop(0, -(-count // tile), add_tile, zeros).reshape(-1, *like.shape[1:])


def padded_widths(rows: Rows) -> np.ndarray:
    """The width to pad each row to: one that fits most rows, times a power of 8."""
    lengths = np.maximum(rows.lengths, 1)
    usual = bucket(min(lengths.max(), 4 * lengths.mean()), 2)
    return usual * 8 ** np.ceil(np.log2(np.maximum(lengths / usual, 1)) / 3).astype(int)


def _by_width(rows: np.ndarray, widths: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((int(width), rows[widths == width]) for width in np.unique(widths))


def _shapes(blocks: dict[int, np.ndarray]) -> dict[int, int]:
    return {width: len(rows) for width, rows in blocks.items()}


def _rounded_up(array: np.ndarray) -> np.ndarray:
    step = max(bucket(len(array), 2) // 8, 1)
    return pad(array, len(array) + -len(array) % step)


def _copy(tree: Tree) -> Tree:
    """Buffers of our own, which may be donated."""
    return jax.device_put(tree, may_alias=False)
