"""The memory of the fused training step, and the calls into its kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fmjax.kernels import layout, threads
from fmjax.kernels.builder import Tree
from fmjax.kernels.lowering import trace
from fmjax.kernels.pair_skeleton import PairSkeleton
from fmjax.kernels.pairs import PairLoops
from fmjax.kernels.skeleton import (
    BLOCK,
    ENTRIES_AHEAD,
    SLOTS_AHEAD,
    Arithmetic,
    Skeleton,
    round_up,
)
from fmjax.rows import Rows

ENTRIES_PER_THREAD = 1024  # in a batch, at least; or the barriers cost more than they save


class FusedStep:
    """Training steps over tables that this object owns.

    Attributes:
        rows: the tables, a pytree of [features, …] views to fill, read and change between runs.
        shared: likewise the arrays that all features share, with one copy for each thread.
    """

    def __init__(
        self,
        f: Arithmetic,
        built: dict[Any, Any],
        shared: Tree,
        row: Tree,
        data: Rows,
        batch_size: int,
        max_threads: int,
    ) -> None:
        """`built` keeps what is made from `f`. `shared` and `row` give shapes and types only.

        `data` is typical of the rows to come.
        """
        self._f, self._built, self._row, self.batch_size = f, built, row, batch_size
        self._part_count = layout.part_count(data)
        useful = batch_size * data.ids.size // len(data) // ENTRIES_PER_THREAD
        self.threads = 1 << max(min(max_threads, self._part_count, useful), 1).bit_length() - 1
        self.rows, self._memory = layout.interleave(data.features, row)
        self.shared, self._shared_memory = layout.interleave(self.threads, shared)
        self._slot_of = layout.records(data.features, np.int32(0))
        if "shapes" not in built:
            terms = trace(f.term, [row])[1]
            built["shapes"] = terms, trace(f.head, [shared, terms])[1]

    def set_data(self, data: Rows, y: np.ndarray, weight: np.ndarray | None) -> None:
        """The rows that `run` takes its batches from."""
        f, built, row, batch_size = self._f, self._built, self._row, self.batch_size
        parts = layout.balanced(data, batch_size, self._part_count)
        longest = np.sort(data.lengths)[-batch_size:] if data.starts is not None else None
        entries = batch_size * parts.width if longest is None else int(longest.sum())
        number = np.float32(0)
        index = np.int32(0)
        terms, score = built["shapes"]
        targets = y if y.ndim == 1 else tuple(map(np.ascontiguousarray, y.T))
        target = number if y.ndim == 1 else (number,) * y.shape[1]
        # What each thread may need, in whole cache lines and with room to prefetch past the end.
        sizes = {
            "examples": round_up(batch_size, BLOCK),
            "entries": round_up(entries + ENTRIES_AHEAD, BLOCK),
            "slots": round_up(min(entries, data.features) + 2 + SLOTS_AHEAD, BLOCK),
        }
        examples, room, slots = (self.threads * size for size in sizes.values())
        self._arguments = {
            **layout.Entries.arguments(data, parts),
            **{"max_" + name: size for name, size in sizes.items()},
            "batch_size": batch_size,
            "labels": (targets, weight),
            "rows": self.rows,
            "shared": self.shared,
            "slot_of": self._slot_of,
            "ends": np.zeros(parts.count * (sizes["examples"] + BLOCK), np.int64),
            "entry_slot": layout.records(room, index),
            "entry_value": None if data.values is None else layout.records(room, number),
            "slot_id": layout.records(slots, index),
            "terms": layout.separate(slots, terms),
            "partial": layout.separate(examples, terms),
            "batch_labels": layout.separate(sizes["examples"], (target, number)),
            "scores": np.zeros((sizes["examples"], *score.shape), np.float32),
            "example_losses": layout.records(sizes["examples"], number),
        }
        fields = None
        if f.pairs:
            table = f.pairs.table(row)
            self._arguments["entry_fields"] = fields = PairLoops.entry_fields(data, table.shape[0])
            self._arguments["block_gradients"] = layout.records(slots, table)
        key = (
            parts.count,
            self.threads,
            y.ndim,
            *(a is None for a in (data.starts, data.values, weight, fields)),
        )
        if key not in built:
            built[key] = (PairSkeleton if f.pairs else Skeleton)(
                f, self._arguments, data, parts, self.threads
            ).build()
        self._kernel = built[key]

    def run(self, order: np.ndarray) -> np.ndarray:
        """Take a step on each batch of the rows `order`, and return the loss of each."""
        losses = np.zeros(-(-len(order) // self.batch_size), np.float32)
        signals = threads.signals(self.threads)
        work = self._kernel.bind(
            **self._arguments,
            order=np.ascontiguousarray(order, np.int64),
            length=len(order),
            losses=losses,
            signals=signals,
        )
        threads.run_on(self.threads, work, signals)
        return losses

    def snapshot(self, features: np.ndarray) -> Callable[[], None]:
        """Copy the shared arrays and the rows of `features`, and return what restores them."""
        shared = self._shared_memory.copy()
        rows = self._memory.take(features, axis=0)

        def restore() -> None:
            self._shared_memory[...] = shared
            self._memory[features] = rows

        return restore
