"""The memory of the fused training step, and the calls into its kernel."""

from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from fmjax.arrays import pad
from fmjax.kernels import layout, threads
from fmjax.kernels.builder import Compiled, Tree
from fmjax.kernels.lowering import trace
from fmjax.kernels.pair_skeleton import PairSkeleton, StripSkeleton
from fmjax.kernels.pairs import PairLoops
from fmjax.kernels.plan import BatchPlan, plan_for
from fmjax.kernels.skeleton import BLOCK, Arithmetic, Skeleton, Variant, round_up
from fmjax.rows import Dataset, Rows

ENTRIES_PER_THREAD = 1024  # in a batch, at least; or the barriers cost more than they save
UNROLLED_ENTRIES = 2**23  # in the data, at least, for code of its own to be worth compiling
SPARE_LABELS = 1024  # at least a block, or a group of the split step
UNROLLED_FLOATS = 2**13  # in a row's terms, at most


class RowStep:
    """The tables of a step, and the plan of its batches. A subclass says how a batch is run.

    Attributes:
        rows: the tables, a pytree of [features, …] views to fill, read and change between runs.
        shared: likewise the arrays that all features share, with an axis of copies in front.
    """

    shared: Tree

    def __init__(
        self,
        f: Arithmetic,
        built: dict[Any, Any],
        row: Tree,
        data: Rows,
        batch_size: int,
        max_threads: int,
    ) -> None:
        """`built` keeps what is made from `f`. `row` gives shapes and types only.

        `data` is typical of the rows to come.
        """
        self._f, self._built, self._row, self.batch_size = f, built, row, batch_size
        self._parts = layout.balanced(data, batch_size, layout.part_count(data))
        self._usual_width, self._plan = data.ids.shape[1:], cast(BatchPlan, None)
        useful = batch_size * data.ids.size // len(data) // ENTRIES_PER_THREAD
        self.threads = 1 << max(min(max_threads, self._parts.count, useful), 1).bit_length() - 1
        self.rows, self._memory = layout.interleave(data.features, row)
        if "terms" not in built:
            built["terms"] = trace(f.term, [row])[1]
        self._terms = built["terms"]
        self._unrolls = data.starts is None and data.ids.size >= UNROLLED_ENTRIES

    def set_data(self, data: Dataset) -> None:
        """The rows that `run` takes its batches from."""
        self._data = data
        self._order: np.ndarray | None = None
        parts, usual = self._parts, data.x.ids.shape[1:] == self._usual_width
        if not usual:
            parts = layout.balanced(data.x, self.batch_size, parts.count)
        self._plan = plan = plan_for(data.x, self._plan, self.batch_size, parts, self.threads)
        examples = round_up(self.batch_size, BLOCK)
        self._common = {
            "rows": self.rows,
            "max_examples": examples,
            "partial": layout.separate(self.threads * examples, self._terms),
        }
        self._private = [
            {"terms": layout.separate(plan.most_slots, self._terms)} for _ in range(self.threads)
        ]
        floats = data.x.ids.shape[-1] * sum(term.size for term in self._terms)
        unrolled = self._unrolls and usual and floats <= UNROLLED_FLOATS
        cuts = tuple(plan.parts.cuts.tolist()) if unrolled else None
        self._kernel = self._prepare(Variant(plan.form, self.threads, cuts))

    def run(self, order: np.ndarray, batches: np.ndarray | None = None) -> np.ndarray:
        """Take a step on each batch of the rows `order`, and return the loss of each.

        With `batches`, on only those, and in that sequence. They are planned only once for as long
        as `order` is the same object.
        """
        if batches is None or order is not self._order:
            self._order = order
            self._plan.arrange(self._data.x, order)
            y, weight = self._data.y[order], self._data.weight
            weight = np.ones(len(order), np.float32) if weight is None else weight[order]
            targets = y if y.ndim == 1 else tuple(y.T)
            self._labels = jax.tree.map(self._padded, (targets, weight))
        if batches is None:
            batches = np.arange(-(-len(order) // self.batch_size))
        self._plan.make(self._data.x, batches)
        losses = np.zeros(len(batches), np.float32)
        signals = threads.signals(self.threads)
        common = self._common | self._plan.arguments(batches)
        common |= {"labels": self._labels, "losses": losses, "signals": signals}
        works = [
            self._kernel.bind(**common, **private, **planned)
            for private, planned in zip(self._private, self._plan.private, strict=True)
        ]
        self._execute(works, batches, losses, signals)
        return losses

    def release(self, tables: Tree) -> Tree:
        """Free all else, and return some of `rows` as contiguous arrays. No step may follow."""
        del self._plan, self._common, self._private
        self._labels = self._order = None
        return layout.unpacked(tables, self._memory, self.threads)

    def snapshot(self, features: np.ndarray) -> Callable[[], None]:
        """Copy the shared arrays and the rows of `features`, and return what restores them."""
        shared = jax.tree.map(np.copy, self.shared)
        rows = self._memory.take(features, axis=0)

        def restore() -> None:
            jax.tree.map(np.copyto, self.shared, shared)
            self._memory[features] = rows

        return restore

    def _padded(self, column: np.ndarray) -> np.ndarray:
        """With zeros after the last row, as whole blocks or groups of rows are read."""
        return pad(column, len(column) + SPARE_LABELS)

    def _compiled(self, skeleton: Any, variant: Variant, *more: Any) -> Compiled:
        """`more` is whatever else the code depends on."""
        if (key := (skeleton, variant, *more)) not in self._built:
            given = self._common | self._private[0]
            self._built[key] = skeleton(self._f, given, variant).build()
        return self._built[key]

    def _prepare(self, variant: Variant) -> Compiled:
        """Add the kernel's own arguments for the new data, and return the kernel."""
        raise NotImplementedError

    def _execute(
        self, works: list[Any], batches: np.ndarray, losses: np.ndarray, signals: np.ndarray
    ) -> None:
        """Run the batches. `works` has the bound kernel of each thread."""
        raise NotImplementedError


class FusedStep(RowStep):
    """Steps that run whole in one kernel."""

    def __init__(self, shared: Tree, f: Arithmetic, built: dict[Any, Any], *more: Any) -> None:
        """`shared` gives shapes and types only. The rest is as for `RowStep`."""
        super().__init__(f, built, *more)
        self.shared = layout.records(self.threads, shared)
        if "score" not in built:
            score = trace(f.head, [shared, self._terms])[1]
            of_shared = trace(f.vjp, [shared, self._terms, score, np.float32(0)])[1][0]
            built["score"], built["of_shared"] = score, of_shared

    def _prepare(self, variant: Variant) -> Compiled:
        data, examples, number = self._data, self._common["max_examples"], np.float32(0)
        targets = data.y if data.y.ndim == 1 else tuple(data.y.T)
        self._common |= {
            "shared": self.shared,
            "labels": (targets, np.zeros(1, np.float32)),
            "sums": layout.separate(examples, self._terms),
            "scores": np.zeros((examples, *self._built["score"].shape), np.float32),
            "example_losses": layout.records(examples, number),
            "block_totals": layout.records(examples // BLOCK, (self._built["of_shared"], number)),
        }
        if not self._f.pairs:
            return self._compiled(Skeleton, variant, data.y.ndim)
        table = self._f.pairs.table(self._row)
        fields = PairLoops.entry_fields(data.x, table.shape[0])
        slots = self._plan.most_slots
        self._common |= layout.Entries.arguments(data.x)
        self._common |= {"entry_fields": fields, "most_slots": slots}
        skeleton = StripSkeleton if fields is None else PairSkeleton
        for private in self._private:
            private["block_gradients"] = skeleton.gradient_memory(table, slots)
        return self._compiled(skeleton, variant._replace(cuts=None), data.y.ndim)

    def _execute(
        self, works: list[Any], batches: np.ndarray, losses: np.ndarray, signals: np.ndarray
    ) -> None:
        threads.run_on(self.threads, lambda thread: works[thread](thread), signals)
