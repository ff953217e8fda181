"""The split step, for any model: the kernels gather and update rows, and XLA takes the head.

Each of the kernel's threads calls XLA for its own groups of examples. The groups follow from the
batch size alone and their gradients are added in order, so the threads change no bit.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.arrays import aligned, bucket
from fmjax.errors import Unsupported
from fmjax.executors.arithmetic import Packing
from fmjax.executors.head import Head, HeadResult
from fmjax.kernels import layout, threads
from fmjax.kernels.builder import Compiled
from fmjax.kernels.skeleton import BLOCK, Arithmetic, Variant, round_up
from fmjax.kernels.split_skeleton import GatherSkeleton, SplitSkeleton
from fmjax.kernels.step import RowStep
from fmjax.rows import Rows
from fmjax.solvers.sgd import Sgd, State

GROUP = 512  # examples in a call of XLA, at most
MAX_PADDING = 4  # the longest row over the mean one; past that, XLA's own step pads less


class SplitStep(RowStep):
    """Steps whose head runs on XLA. It is given sums if `packing` pools, and else gathered rows."""

    def __init__(
        self,
        sgd: Sgd,
        packing: Packing,
        shared: State,
        f: Arithmetic,
        built: dict[Any, Any],
        row: State,
        data: Rows,
        *more: Any,
    ) -> None:
        """`shared` gives shapes and types only. From `f` on, they are as for `RowStep`."""
        if not packing.pools and data.lengths.max() > MAX_PADDING * data.lengths.mean() + BLOCK:
            raise Unsupported("the model does not pool, and the rows differ much in length")
        self._head = head = Head(sgd, packing, f.update_shared, shared, row)
        update_row = partial(_update_by_scalars, f.update_row, head.state.like[1])
        super().__init__(f._replace(update_row=update_row), built, row, data, *more)
        self._pools = packing.pools
        self._words = np.zeros(head.state.size, np.int32)
        self.shared = jax.tree.map(lambda a: a[None], head.state.unpack(self._words)[1])
        self._scalars, self._scalar_memory = layout.interleave(1, head.state.scalars[1:])
        size = -(-self.batch_size // -(-self.batch_size // GROUP))
        self._group_size = round_up(size, head.multiple if size > head.multiple else BLOCK)
        self._groups = -(-self.batch_size // self._group_size)
        places = np.arange(self._groups * self._group_size, dtype=np.int32)
        stochastic = sgd.model.stochastic
        self._places = jax.device_put(
            [a if stochastic else None for a in np.split(places, self._groups)]
        )

    def _prepare(self, variant: Variant) -> Compiled:
        x, pools = self._data.x, self._pools
        width = x.ids.shape[1] if x.starts is None else _padded_width(x)
        shape = self._groups, self._group_size, *(() if pools else (width,))
        # Where the fields are the same in every row, XLA is given them as constants.
        fields = np.arange(width) if pools or x.fields is None else x.column_fields()
        valued = not pools and (x.starts is not None or x.values is not None)
        buffers = {
            "inputs": [aligned((*shape, *term.shape)) for term in self._terms],
            "input_values": aligned(shape) if valued else None,
            "input_ids": aligned(shape, np.int32) if fields is None else None,
        }
        self._buffers = [
            jax.tree.map(itemgetter(group), tuple(buffers.values()))
            for group in range(self._groups)
        ]
        self._common |= jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(shape) :]), buffers)
        self._common |= {
            "shared": self._scalars,
            "group_size": self._group_size,
            "padded_width": width,
            "gradient_addresses": np.zeros((self._groups, len(self._terms)), np.int64),
        }
        for private in self._private:
            private["step"] = np.zeros(1, np.int64)
        if (key := ("head", None if fields is None else fields.tobytes())) not in self._built:
            self._built[key] = jax.jit(partial(self._head, fields))
        self._compiled_head = self._built[key]
        return self._compiled(SplitSkeleton if pools else GatherSkeleton, variant, fields is None)

    def _execute(
        self, works: list[Any], batches: np.ndarray, losses: np.ndarray, signals: np.ndarray
    ) -> None:
        steps, count = len(batches), len(self._scalars)
        zeros = np.zeros(self._head.totals.size, np.int32)
        idle = jax.device_put(HeadResult(self._words.copy(), zeros, None))
        no, yes = jax.device_put((False, True))
        # For this step and the one before, as a thread may be a step ahead of another.
        results = [[idle] * self._groups for _ in range(2)]

        def run(thread: int) -> None:
            for step, batch in enumerate([*batches.tolist(), None]):
                self._private[thread]["step"][0] = step
                works[thread](thread)
                if signals[0]:
                    return
                before, now = results[(step - 1) % 2], results[step % 2]
                earlier = before[0].state, [each.totals for each in before], yes if step else no
                for group in range(thread, self._groups if step < steps else 1, self.threads):
                    now[group] = self._run_head(earlier, batch, group) or idle
                if thread == 0:
                    words = np.asarray(now[0].state)[: 1 + count].view(np.float32)
                    losses[step - 1] = words[0]
                    if step < steps:  # after the last, no barrier says that the others are done
                        self._scalar_memory[0, :count] = words[1:]

        threads.run_on(self.threads, run, signals)
        self._words[:] = results[steps % 2][0].state

    def _run_head(self, earlier: Any, batch: int | None, group: int) -> HeadResult | None:
        """None if the batch ends before the group. Without a batch, only the update counts."""
        size, start = self._group_size, (batch or 0) * self.batch_size
        first = start + group * size
        count = min(start + self.batch_size, len(self._plan.order)) - first
        if count <= 0:
            return None
        inputs, values, ids = self._buffers[group]
        y, weight = jax.tree.map(itemgetter(slice(first, first + size)), self._labels)
        if count < size:  # the spare rows repeat a real one, so that no gradient is NaN
            for array in jax.tree.leaves(self._buffers[group]):
                array[count:] = array[0]
            weight = weight * (np.arange(size) < count)
        fields = None if ids is None else self._data.x.fields[ids]
        result = self._compiled_head(
            *earlier, (inputs, values, fields, y, weight, self._places[group])
        )
        of_inputs = list(map(np.ascontiguousarray, result.of_inputs))
        if batch is not None:
            self._common["gradient_addresses"][group] = [a.ctypes.data for a in of_inputs]
        return HeadResult(result.state, result.totals, of_inputs)


def _update_by_scalars(update: Callable[..., State], like: State, scalars: Any, *rest: Any) -> Any:
    """A row's update needs the rate and the like, and no shared array.

    The barrier cannot be lowered, so an optimiser that does read one is refused.
    """
    given = iter(scalars)

    def leaf(a: Any) -> Array:
        return jax.lax.optimization_barrier(jnp.zeros_like(a)) if a.shape else next(given)

    return update(jax.tree.map(leaf, like), *rest)


def _padded_width(rows: Rows) -> int:
    """One of few widths, as each is compiled."""
    longest = int(rows.lengths.max(initial=1))
    return round_up(longest, max(bucket(longest, 2) // 8, 1))
