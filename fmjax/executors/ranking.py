"""The XLA executor for ranking: each step also takes a stratified draw of negatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.arrays import pad
from fmjax.executors.xla import STEPS, XlaTrainer, in_batches, repeat, rows_of
from fmjax.rows import Batch, Dataset, Rows
from fmjax.solvers.ranking import RankingSgd
from fmjax.solvers.sgd import State

TOUCH = 1e-20  # the weight of a negative: its rows are updated, but pay no penalty


class RankingTrainer(XlaTrainer):
    """The rows are the queries, and `y` is the position of each one's item among `items`."""

    def __init__(
        self,
        sgd: RankingSgd,
        state: State,
        batch_size: int,
        items: Rows,
        chances: np.ndarray,
        count: int,
        corrects: bool,
    ) -> None:
        """`count` negatives are drawn with `chances`. If it `corrects`, they stand for all."""
        super().__init__(sgd, state, batch_size)
        self._count = min(count, len(items))
        self._all = count >= len(items)
        self._totals = np.cumsum(chances / chances.sum())
        shift = -np.log(count * chances / chances.sum()) * (corrects and not self._all)
        self._items = jax.device_put((*items.padded(), shift.astype(np.float32), items.fields))

    def run(self, data: Dataset, order: np.ndarray, batches: Any = None) -> np.ndarray:
        order = rows_of(order, batches, self._batch_size)
        if data is not self._source:
            self._source = data
            self._data = jax.device_put((*data.x.padded(), data.y, data.weights))
        rng = np.random.default_rng(order[:16])
        size = self._batch_size
        losses = []
        order = in_batches(order.astype(np.int32), size)
        for first in range(0, len(order), STEPS):
            rows = order[first : first + STEPS]
            spread = (np.arange(self._count)[None] + rng.random((STEPS, self._count))) / self._count
            drawn = (
                np.indices(spread.shape)[1] if self._all else self._totals[:-1].searchsorted(spread)
            )
            arrays = self._data, self._items, pad(rows, STEPS), drawn.astype(np.int32)
            self._state, loss = _steps(self._sgd, self._state, *arrays, len(rows))
            losses.append((loss, len(rows)))
        return np.concatenate([np.asarray(loss)[:count] for loss, count in losses])


@partial(jax.jit, static_argnames="sgd", donate_argnames="state")
def _steps(
    sgd: Any, state: State, data: Any, items: Any, rows: Array, drawn: Array, count: int
) -> Any:
    ids, values, taken, weight = data
    item_ids, item_values, shift, fields = items

    def step(state: State, i: Array) -> tuple[State, Array]:
        at, others = jnp.maximum(rows[i], 0), drawn[i]
        own = taken[at]
        weights = jnp.where(rows[i] >= 0, weight[at], 0)
        blocks = [
            Batch(ids[at], values[at], None, weights),
            Batch(item_ids[own], item_values[own], own, weights),
            Batch(
                item_ids[others],
                item_values[others],
                (others, shift[others]),
                jnp.full(len(others), TOUCH),
            ),
        ]
        return sgd.step(state, [block._replace(fields=fields[block.ids]) for block in blocks])

    return repeat(step, state, count)
