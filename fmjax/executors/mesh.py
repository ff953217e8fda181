"""The XLA step on several devices or hosts, each with its share of the batch.

The tables are whole on every device, or sharded by row with their optimiser state. Either way only
the batch's ids, rows and gradients cross between devices.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fmjax.arrays import aligned, bucket, pad
from fmjax.errors import InputError
from fmjax.executors.large_tables import BLOCK_ROWS, LargeTable, ShardedTable
from fmjax.executors.xla import STEPS, in_batches, repeat, rows_of, xla_scores
from fmjax.models.interface import Model, Tree, map_marked
from fmjax.rows import Batch, Dataset, Rows
from fmjax.solvers.sgd import Exchange, Sgd, State

AXIS = "devices"
SCORED_ROWS = 4096  # at a time, with sharded tables


class Replicated(Exchange):
    """Every device applies the whole batch's update to its own copy."""

    def total(self, tree: Tree) -> Tree:
        return jax.lax.psum(tree, AXIS)

    def first_row(self, rows: int) -> Any:
        return jax.lax.axis_index(AXIS) * rows

    def entries(self, ids: Array, per_entry: Tree, rows: int) -> tuple[Array, Tree]:
        return jax.lax.all_gather((ids, per_entry), AXIS, tiled=True)


class Sharded(Replicated):
    """Device d holds the rows d·n/D to (d + 1)·n/D, and updates those."""

    def gather(self, model: Model, params: Tree, ids: Array) -> Tree:
        found = _own_rows(model, params, jax.lax.all_gather(ids, AXIS, tiled=True))
        return map_marked(lambda a: jax.lax.psum_scatter(a, AXIS, tiled=True), model.tables, found)

    def entries(self, ids: Array, per_entry: Tree, rows: int) -> tuple[Array, Tree]:
        ids, per_entry = super().entries(ids, per_entry, rows)
        return _local(ids, rows), per_entry


def _local(ids: Array, rows: int) -> Array:
    """Each id as a row of this device's shard, or as one past its end."""
    ids = ids - jax.lax.axis_index(AXIS) * rows
    return jnp.where((ids >= 0) & (ids < rows), ids, rows)


def _own_rows(model: Model, params: Tree, ids: Array) -> Tree:
    def own(table: Array) -> Array:
        return table.at[_local(ids, len(table))].get(mode="fill", fill_value=0)

    return map_marked(own, model.tables, params)


class MeshTrainer:
    _state: State

    def __init__(
        self,
        sgd: Sgd,
        state: State,
        data: Dataset,
        batch_size: int,
        count: int,
        shard: bool,
    ) -> None:
        self._model, self._batch_size, self._shard = sgd.model, batch_size, shard
        self._features = sgd.model.features(state.params)
        self._mesh = Mesh(np.array(jax.devices()[:count]), (AXIS,))
        self._count = count
        analysis = sgd.analyse(state.params)
        if shard and (analysis.obstacle or not isinstance(data.x, Rows)):
            raise InputError(
                f"sharding needs row updates: {analysis.obstacle or 'the input is dense'}"
            )
        marks = sgd.by_row(analysis.row_state)._replace(owner=True) if shard else None
        self._is_large = any(isinstance(a, LargeTable) for a in jax.tree.leaves(state.params))
        if self._is_large:
            state = self._started_by_shard(sgd, state, marks)
        if state.opt_state is None:
            state = state._replace(opt_state=sgd.initial_on_host(state.params, analysis.row_state))
        state = state._replace(owner=np.zeros(self._features, np.int32))
        self._marks: Any = marks or jax.tree.map(lambda _: False, state)
        specs = jax.tree.map(lambda m: PartitionSpec(AXIS) if m else PartitionSpec(), self._marks)
        self.load(state)
        whole, by_device = PartitionSpec(), PartitionSpec(None, AXIS)
        exchange = Sharded() if shard else Replicated()

        def steps(state: State, batches: Batch, count: Array) -> tuple[State, Array]:
            def step(state: State, i: Array) -> tuple[State, Array]:
                return sgd.step(state, jax.tree.map(lambda a: a[i], batches), exchange)

            return repeat(step, state, count)

        def gather(params: Tree, ids: Array) -> Tree:
            found = _own_rows(self._model, params, ids)
            return map_marked(exchange.total, self._model.tables, found)

        mapped = partial(jax.shard_map, mesh=self._mesh, check_vma=False)
        steps = mapped(steps, in_specs=(specs, by_device, whole), out_specs=(specs, whole))
        self.steps = jax.jit(steps, donate_argnums=0)
        self._gather = jax.jit(mapped(gather, in_specs=(specs.params, whole), out_specs=whole))

    def run(self, data: Dataset, order: np.ndarray, batches: Any = None) -> np.ndarray:
        """`order` is that of all hosts, or [steps, rows] of this host's own, padded with −1."""
        hosts, host = jax.process_count(), jax.process_index()
        if order.ndim == 1:
            order = rows_of(order, batches, self._batch_size)
            order = _filled(in_batches(order, self._batch_size), self._count)
            order = np.split(order, hosts, 1)[host]
        order = _filled(order, self._count // hosts)
        width = self._width(data.x)
        losses = []
        sharding = NamedSharding(self._mesh, PartitionSpec(None, AXIS))
        for first in range(0, len(order), STEPS):
            rows = order[first : first + STEPS]
            local = jax.tree.map(partial(pad, rows=STEPS), _batches(data, rows, width))
            placed = jax.tree.map(partial(jax.make_array_from_process_local_data, sharding), local)
            self._state, loss = self.steps(self._state, placed, np.int32(len(rows)))
            losses.append((loss, len(rows)))
            if len(losses) > 2:  # keeps the host a little ahead, and no further
                losses[-3][0].block_until_ready()
        return np.concatenate([_here(loss)[:count] for loss, count in losses])

    def score(self, x: Any) -> np.ndarray:
        if not self._shard:
            return xla_scores(self._model, jax.tree.map(_here, self._state.params), x)
        scores = []
        for first in range(0, len(x), SCORED_ROWS):  # as an FM over only the features of these rows
            part = x[first : first + SCORED_ROWS]
            used, ids = np.unique(part.ids, return_inverse=True)
            used = pad(used, bucket(len(used), 4))
            fields = None if part.fields is None else part.fields[used]
            ids = ids.reshape(part.ids.shape).astype(np.int32)
            rows = Rows(ids, part.values, part.starts, len(used), fields)
            scores.append(xla_scores(self._model, self.gather(used), rows))
        return np.concatenate(scores)

    def params(self) -> Tree:
        return jax.tree.map(self._whole, self._marks.params, self._state.params)

    def gather(self, ids: np.ndarray) -> Tree:
        if not self._shard:
            return map_marked(lambda table: table[ids], self._model.tables, self.params())
        return jax.tree.map(_here, self._gather(self._state.params, ids))

    def set_penalty(self, penalty: Tree) -> None:
        self._state = self._state._replace(
            penalty=jax.tree.map(self._put, self._marks.penalty, penalty)
        )

    def export(self) -> State:
        if not self._is_large:
            return jax.tree.map(self._whole, self._marks, self._state)
        return jax.tree.map(self._in_place, self._marks, self._state)

    def state(self) -> State:
        leaves, structure = jax.tree.flatten(self.export())
        leaves = [a.mapped() if isinstance(a, ShardedTable) else a for a in leaves]
        return jax.tree.unflatten(structure, leaves)

    def load(self, state: State) -> None:
        self._state = jax.tree.map(self._put, self._marks, state)

    def snapshot(self, features: np.ndarray) -> Callable[[], None]:
        return partial(setattr, self, "_state", jax.tree.map(jnp.copy, self._state))

    def _started_by_shard(self, sgd: Sgd, state: State, marks: Any) -> State:
        """Each device makes the optimiser's state of its own rows."""
        params = jax.tree.map(self._put, marks.params, state.params)
        shardings = jax.tree.map(self._sharding, marks.opt_state)
        both = params, jax.jit(sgd.optimizer.init, out_shardings=shardings)(params)
        return State._make([*jax.tree.map(self._in_place, marks[:2], both), *state[2:]])

    def _sharding(self, sharded: bool) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(AXIS) if sharded else PartitionSpec())

    def _put(self, sharded: bool, array: Any) -> Array:
        if isinstance(array, ShardedTable):
            return array.array
        array = array if isinstance(array, LargeTable) else np.asarray(array)
        if not sharded:
            return jax.make_array_from_callback(
                array.shape, self._sharding(False), lambda _: array.copy()
            )
        rows = -(-len(array) // self._count)

        def shard(index: Any) -> np.ndarray:
            out, first = aligned((rows, *array.shape[1:]), array.dtype), index[0].start
            end = min(first + rows, len(array))
            for block in range(first - first % BLOCK_ROWS, end, BLOCK_ROWS):
                low, high = max(block, first), max(min(block + BLOCK_ROWS, end), first)
                out[low - first : high - first] = array[low:high]
            return out

        shape = rows * self._count, *array.shape[1:]
        return jax.make_array_from_callback(shape, self._sharding(True), shard)

    def _in_place(self, sharded: bool, array: Array) -> Any:
        return ShardedTable(self._features, array) if sharded else _here(array)

    def _whole(self, sharded: bool, array: Array) -> np.ndarray:
        """On the host. No device ever holds more than its shard and a slice of the others'."""
        if not sharded:
            return _here(array)
        if array.is_fully_addressable:
            return np.array(array)[: self._features]
        from jax.experimental.multihost_utils import process_allgather

        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
        mine = np.concatenate([shard.data for shard in shards])
        step = max(2**24 // mine[:1].size, 1)
        slices = [
            process_allgather(mine[first : first + step]) for first in range(0, len(mine), step)
        ]
        return np.concatenate(slices, 1).reshape(-1, *array.shape[1:])[: self._features]

    def _width(self, x: Any) -> int:
        """What every host pads its rows to."""
        if not isinstance(x, Rows):
            return 0
        width = x.ids.shape[1] if x.starts is None else bucket(x.lengths.max(initial=1), 2)
        if jax.process_count() == 1:
            return width
        from jax.experimental.multihost_utils import process_allgather

        return int(process_allgather(np.int32(width)).max())


def _here(array: Array) -> np.ndarray:
    """A copy of an array that every device holds whole."""
    return np.array(array.addressable_data(0))


def _filled(order: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(order, [(0, 0), (0, -order.shape[1] % multiple)], constant_values=-1)


def _batches(data: Dataset, order: np.ndarray, width: int) -> Batch:
    """[steps, rows, …] arrays, in which −1 has become a row of weight 0."""
    real = order >= 0
    taken = data.take(order[real])
    x = taken.x
    ids = fields = None
    if isinstance(x, Rows):
        ids, values = (np.pad(a, [(0, 0), (0, width - a.shape[1])]) for a in x.padded(width))
        fields = None if x.fields is None else x.fields[ids]
        x = values

    def placed(array: np.ndarray) -> np.ndarray:
        out = np.zeros((*order.shape, *array.shape[1:]), array.dtype)
        out[real] = array
        return out

    return jax.tree.map(placed, Batch(ids, x, taken.y, taken.weights, fields))
