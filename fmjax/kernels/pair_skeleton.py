"""The skeletons of a training step for a model with a block for each feature and field."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fmjax.kernels import layout
from fmjax.kernels.builder import LINE, Int, Tree
from fmjax.kernels.pairs import PairLoops, blocks, times
from fmjax.kernels.skeleton import Arithmetic, Bounds, Skeleton, Variant
from fmjax.kernels.vectors import Vector

ROWS_AHEAD, EXAMPLES_AHEAD = 4, 2  # prefetch distances
MAX_STRIP = 4  # blocks


class PairSkeleton(Skeleton):
    """Adds the pairs. Their loops read every thread's rows, so updates wait at one more barrier."""

    def __init__(self, f: Arithmetic, given: dict[str, Any], variant: Variant) -> None:
        super().__init__(f, given, variant)
        assert f.pairs is not None
        k = self.k
        self.data = layout.Entries(k, variant.form.ragged, variant.form.valued)
        self.pairs = PairLoops(k, f.pairs, self.data, self.rows.columns, given["entry_fields"])
        self.of_blocks = k.table("block_gradients", given["block_gradients"], padded=True).columns

    @staticmethod
    def gradient_memory(table: Any, slots: int) -> Any:
        """Zeros for a thread's `block_gradients`. `table` is like one feature's blocks."""
        return layout.records(slots, table)

    def prefetch_term(self, feature: Int) -> None:
        scalars = [column for column in jax.tree.leaves(self.rows.columns) if not column.shape]
        scalars[0].prefetch(feature, locality=2)

    def score(self, shared: Tree, sums: Tree, i: Int) -> Vector:
        self.data.prefetch(*self.data.span(self.plan.row(i + ROWS_AHEAD)))
        pairs = self.pairs.score(self.plan.row(i), self.plan.row(i + 1))
        return self.k.add(super().score(shared, sums, i), pairs)

    def update_rows(self, shared: Tree) -> None:
        k, slot_id = self.k, self.plan.slot_id
        self.sum_block_gradients()
        self.barrier.wait()
        with k.loop(1, self.plan.slots) as slot:
            self.rows.prefetch(slot_id[slot + ROWS_AHEAD])
            feature, gradients = slot_id[slot], (self.terms[slot], self.take_gradient(slot))
            self.rows[feature] = k.apply(self.f.update_row, shared, self.rows[feature], *gradients)

    def take_gradient(self, slot: Int) -> Vector:
        """That of a slot's blocks. It leaves zeros for the next batch."""
        gradient = self.of_blocks.load(slot)
        self.of_blocks.store(slot, self.k.zeros(gradient))
        return gradient

    def sum_block_gradients(self) -> None:
        self.each_example(self._add_gradients)

    def _add_gradients(self, i: Int, shift: Int, bounds: Bounds) -> None:
        k, plan, pairs = self.k, self.plan, self.pairs
        self.data.prefetch(*self.data.span(plan.row(i + ROWS_AHEAD)))
        start, end = self.data.span(plan.row(i))
        with k.loop(bounds[0], bounds[-1]) as place:
            self.of_blocks.prefetch(plan.entry_slot[shift + place + 2])
            own = pairs.entry(start, start + place)
            gradient = blocks(self.of_blocks, plan.entry_slot[shift + place])
            slope = k.apply(times, self.scores[i], own.value)
            for others in [(start, start + place), (start + place + 1, end)]:
                with k.loop(*others) as at:
                    other = pairs.entry(start, at)
                    pair = own.blocks.load(other.field), other.blocks.load(own.field)
                    change = k.apply(pairs.f.slope, *pair), k.apply(times, slope, other.value)
                    gradient.store(other.field, k.add(gradient.load(other.field), *change))


class StripSkeleton(PairSkeleton):
    """For rows that have each field once, in order.

    A strip is the blocks of a few neighbouring fields, about a cache line. Each strip meets every
    example before the next does, so the gradients that it adds to stay in the cache. The last
    strip is moved back to end with the last field.
    """

    def __init__(self, f: Arithmetic, given: dict[str, Any], variant: Variant) -> None:
        super().__init__(f, given, variant)
        self.fields, self.width = self.pairs.table.shape[0], self.of_blocks.shape[0]
        self.strips = -(-self.fields // self.width)
        self.strip_rows = self.k.integer("most_slots")

    @staticmethod
    def gradient_memory(table: Any, slots: int) -> Any:
        fields, *block = table.shape
        width = min(max(LINE * fields // (4 * table.size), 1), fields, MAX_STRIP)
        strip = jax.ShapeDtypeStruct((width, *block), table.dtype)
        return layout.records(-(-fields // width) * slots, strip)

    def take_gradient(self, slot: Int) -> Vector:
        rows = [self.strip_rows * strip + slot for strip in range(self.strips)]
        return self.k.apply(self._joined, list(map(super().take_gradient, rows)))

    def sum_block_gradients(self) -> None:
        with self.k.loop(0, self.strips) as strip:
            self.each_example(partial(self._add_to_strip, strip))

    def _add_to_strip(self, strip: Int, i: Int, shift: Int, bounds: Bounds) -> None:
        k, plan, pairs, low, high = self.k, self.plan, self.pairs, bounds[0], bounds[-1]
        first = (strip * self.width).at_most(self.fields - self.width)
        fields = [first + j for j in range(self.width)]
        gradients = self.of_blocks.starting_at(strip * self.strip_rows)
        start, later, far = (
            self.data.span(plan.row(i + ahead))[0]
            for ahead in (0, EXAMPLES_AHEAD, 4 * EXAMPLES_AHEAD)
        )
        self.data.ids.prefetch(far + first)
        coming = [pairs.entry(later, later + field).blocks for field in fields]
        with k.loop(low, high + (self.width - 1), self.width) as place:
            for row in coming:
                row.prefetch(place)

        others = [pairs.entry(start, start + field) for field in fields]
        scales = [k.apply(times, self.scores[i], other.value) for other in others]
        with k.loop(low, high) as place:
            own, slot = pairs.entry(start, start + place), plan.entry_slot[shift + place]
            facing = [other.blocks.load(place) for other in others]
            given = gradients.load(slot), own.blocks.load(first, self.width), facing, scales
            gradients.store(slot, k.apply(self._added, *given, own.value))
        for j, field in enumerate(fields):  # an entry has met itself too
            with k.when((field + 1 > low) & (field < high)):
                own_blocks = blocks(gradients, plan.entry_slot[shift + field])
                own_blocks.store(j, k.zeros(own_blocks))

    def _added(self, total: Any, own: Any, facing: list[Any], scales: list[Any], value: Any) -> Any:
        others, factors = (jnp.concatenate([x[None] for x in xs]) for xs in (facing, scales))
        factors = jnp.expand_dims(times(factors, value), range(1, own.ndim))
        return total + factors * jax.vmap(self.pairs.f.slope)(own, others)

    def _joined(self, strips: list[Any]) -> Any:
        return jnp.concatenate([*strips[:-1], strips[-1][self.strips * self.width - self.fields :]])
