"""The skeleton of a training step for a model with a block for each feature and field."""

from typing import Any

import jax

from fmjax.errors import Unsupported
from fmjax.kernels.builder import LINE, Column, Int, Tree, Variable
from fmjax.kernels.pairs import PairLoops, blocks
from fmjax.kernels.skeleton import Arithmetic, Skeleton
from fmjax.kernels.vectors import Vector

ROWS_AHEAD = 4  # to prefetch in the update


class PairSkeleton(Skeleton):
    """Adds the pairs. Their loops read every thread's rows, so updates wait at one more barrier.

    A row spans dozens of cache lines. Asking for all at once would stall the core, so each loop
    prefetches a little between its arithmetic.
    """

    def __init__(self, f: Arithmetic, given: dict[str, Any], *more: Any) -> None:
        super().__init__(f, given, *more)
        assert f.pairs is not None
        k = self.k
        self.pairs = PairLoops(k, f.pairs, self.data, self.rows.columns, given["entry_fields"])
        self.of_blocks = k.table("block_gradients", given["block_gradients"], padded=True).columns
        self.of_blocks.base = self.of_blocks.address(k.thread * k.integer("max_slots"))

    def prefetch_term(self, feature: Int) -> None:
        scalars = [column for column in jax.tree.leaves(self.rows.columns) if not column.shape]
        scalars[0].prefetch(feature, locality=2)

    def score(self, shared: Tree, sums: Tree, position: Int) -> Vector:
        self.data.prefetch(self.example(position + 4))
        pooled = super().score(shared, sums, position)
        pairs = self.pairs.score(self.example(position), self.example(position + 1))
        return self.k.add(pooled, pairs)

    def update_rows(self, shared: Tree, first: Int, examples: Int, slots: Int) -> None:
        self.sum_block_gradients(first, examples)
        self.barrier.wait()
        with self.k.loop(1, slots) as slot:
            self.update_row(shared, slot)

    def sum_block_gradients(self, first: Int, examples: Int) -> None:
        k, own = self.k, self.own_parts
        fields = self.data.cuts[k.thread * own], self.data.cuts[(k.thread + 1) * own]
        with k.loop(0, examples) as i:
            row = self.example(first + i)
            begin = self.ends[i * own]
            slope = self.scores[i]
            self.data.prefetch(self.example(first + i + 4))
            start, end = self.pairs.span(self.example(first + i + 1))
            fetched = Variable(k, start)
            shift = self.data.start(row, k.thread * own) - begin
            with k.loop(begin, self.ends[(i + 1) * own]) as entry:
                some = (fetched.get() + self.threads).at_most(end)
                self.pairs.prefetch(fetched.get(), some, fields)
                fetched.set(some)
                self.of_blocks.prefetch(self.entry_slot[entry + 2])
                gradient = blocks(self.of_blocks, self.entry_slot[entry])
                self.pairs.add_gradient(row, entry + shift, slope, gradient)
            self.pairs.prefetch(fetched.get(), end, fields)

    def update_row(self, shared: Tree, slot: Int) -> None:
        """A few blocks at a time, as they fit in registers; then the rest of the row.

        The blocks' gradient is left as zeros for the next batch.
        """
        k, fields = self.k, self.of_blocks.shape[0]
        feature = self.slot_id[slot]
        ahead = self.slot_id[slot + ROWS_AHEAD]
        size = self.of_blocks.bytes // fields
        count = LINE // size if LINE % size == 0 and fields * size > LINE else 1
        columns, structure = jax.tree.flatten(self.rows.columns)
        wide = [column for column in columns if column.shape == self.of_blocks.shape]
        gradient = blocks(self.of_blocks, slot, count)

        def updated(at: Int | int) -> list[tuple[Column, Vector]]:
            row = [
                blocks(c, feature, count).load(at) if c in wide else c.load(feature)
                for c in columns
            ]
            given = shared, jax.tree.unflatten(structure, row), self.terms[slot], gradient.load(at)
            try:
                new = jax.tree.leaves(k.apply(self.f.update_row, *given))
            except (TypeError, ValueError):
                new = []
            if [x.shape for x in new] != [x.shape for x in row]:
                raise Unsupported("the optimizer treats a row's fields apart")
            return list(zip(columns, new, strict=True))

        with k.loop(0, -(-fields // count)) as at:
            for column in wide:
                blocks(column, ahead, count).prefetch(at)
            for column, new in updated(at):
                if column in wide:
                    blocks(column, feature, count).store(at, new)
            gradient.store(at, k.zeros(gradient))
        for column, new in updated(0):
            if column not in wide:
                column.prefetch(ahead)
                column.store(feature, new)
        self.slot_of[feature] = 0
