"""The skeleton of a training step for a model that pools.

Each thread owns some of the features, and only it touches their rows. For each batch it

1. copies its part of the batch, and gives each distinct feature a slot;
2. computes each slot's term, and sums the terms of each example;
3. takes a share of the examples, adds all threads' sums, and differentiates the loss;
4. sums the gradient of each slot's term, and updates each slot's row once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fmjax.kernels import layout, threads
from fmjax.kernels.builder import LINE, Int, Kernel, Tree, Variable
from fmjax.kernels.pairs import PairArithmetic
from fmjax.kernels.vectors import Vector
from fmjax.rows import Rows

BLOCK = 16  # examples that pass through the loss as one vector
ROWS_AHEAD, ENTRIES_AHEAD, SLOTS_AHEAD = 16, 192, 48  # prefetch distances


class Arithmetic(NamedTuple):
    """The JAX functions of a step. `row` is all that is stored for a feature; `shared` the rest."""

    term: Callable[..., Any]  # (row) → terms
    powers: Callable[..., Any]  # (value) → the factor of each term
    head: Callable[..., Any]  # (shared, sums) → score
    loss: Callable[..., Any]  # (scores, ys, weights) → weighted losses, ∂scores
    vjp: Callable[..., Any]  # (shared, sums, ∂score, weight) → ∂shared, ∂sums
    update_row: Callable[..., Any]  # (shared, row, ∂terms) → row
    update_shared: Callable[..., Any]  # (shared, any row, ∂shared) → shared
    pairs: PairArithmetic | None = None  # with these, `update_row` also takes ∂blocks


def round_up(n: Any, multiple: int) -> Any:
    return (n + (multiple - 1)) // multiple * multiple


class Skeleton:
    """Emits the kernel. Slot 0 is for padding: its terms are zero and it is never updated."""

    def __init__(
        self, f: Arithmetic, given: dict[str, Any], data: Rows, parts: layout.Parts, count: int
    ) -> None:
        self.f = f
        self.threads = count
        self.own_parts = parts.count // count
        self.k = k = Kernel()
        self.data = layout.Entries(k, data, parts)
        self.barrier = threads.Barrier(k, count)
        self.order = k.integers("order", given["ends"])
        self.length = k.integer("length")
        self.losses = k.table("losses", given["example_losses"])
        self.batch_size = k.integer("batch_size")
        self.max_examples = k.integer("max_examples")
        self.labels = k.table("labels", given["labels"])
        self.rows = k.records("rows", given["rows"])
        self.shared = k.table("shared", given["shared"], padded=True)
        self.slot_of = k.integers("slot_of", given["slot_of"])
        lines = sum(column.bytes for column in jax.tree.leaves(self.rows.columns)) // LINE
        self.slots_ahead = min(SLOTS_AHEAD, 4 + 2 * SLOTS_AHEAD // max(lines, 1))

        # Private to a thread. Entries run example by example, and `ends` closes each part.
        self.ends = k.integers("ends", given["ends"])
        self.entry_slot = k.integers("entry_slot", given["entry_slot"])
        self.entry_value = k.table("entry_value", given["entry_value"]).columns
        self.slot_id = k.integers("slot_id", given["slot_id"])
        self.terms = k.table("terms", given["terms"], padded=True)  # later their gradients
        for columns, size in [
            (self.ends, (self.max_examples + BLOCK) * self.own_parts),
            ((self.entry_slot, self.entry_value), k.integer("max_entries")),
            ((self.slot_id, self.terms.columns), k.integer("max_slots")),
        ]:
            for column in jax.tree.leaves(columns):
                column.base = column.address(k.thread * size)

        # One row an example, exchanged at the barriers.
        self.partial = k.table("partial", given["partial"], padded=True)
        self.batch_labels = k.table("batch_labels", given["batch_labels"])
        self.scores = k.table("scores", given["scores"])  # later their gradients
        self.example_losses = k.table("example_losses", given["example_losses"])

    def build(self) -> Any:
        k = self.k
        with k.loop(0, (self.length + self.batch_size - 1) // self.batch_size) as step:
            first = step * self.batch_size
            examples = (self.length - first).at_most(self.batch_size)
            shared = self.shared[k.thread]
            slots = self.assign_slots(self.copy_batch(first, examples))
            self.make_terms(slots)
            self.sum_terms(examples)
            self.barrier.wait()
            self.differentiate_loss(shared, first, examples)
            self.barrier.wait()
            gradient, self.losses[step] = self.sum_gradients(shared, examples, slots)
            self.update_rows(shared, first, examples, slots)
            any_row = k.zeros(self.rows.columns)
            self.shared[k.thread] = k.apply(self.f.update_shared, shared, any_row, gradient)
        return k.finish()

    def example(self, position: Int) -> Int:
        return self.order[position.at_most(self.length - 1)]

    def copy_batch(self, first: Int, examples: Int) -> Int:
        k, data, own = self.k, self.data, self.own_parts
        part, filled = k.thread * own, Variable(k, 0)
        sources = [(data.ids, self.entry_slot), (data.values, self.entry_value)]
        sources = [pair for pair in sources if pair[0] is not None]
        with k.loop(0, examples) as i:
            if data.ragged:
                far = self.example(first + i + 2 * ROWS_AHEAD) * data.count + part
                data.cuts.prefetch(far)
                data.cuts.prefetch(far + own)
            ahead = self.example(first + i + ROWS_AHEAD)
            row = self.example(first + i)
            end = data.start(ahead, part + own)
            with k.loop(data.start(ahead, part), end + (LINE // 4 - 1), LINE // 4) as entry:
                for source, _ in sources:
                    source.prefetch(entry.at_most(end - 1))
            start, at = data.start(row, part), filled.get()
            for p in range(1, own + 1):
                size = data.start(row, part + p) - start
                self.ends[i * own + p] = at + size
            for source, target in sources:
                k.copy(target, at, source, start, size)
            filled.set(at + size)
        return filled.get()

    def assign_slots(self, entries: Int) -> Int:
        """Replace each id by its slot, without a branch, and return the number of slots."""
        k, slots = self.k, Variable(self.k, 1)
        with k.loop(0, entries) as entry:
            self.slot_of.prefetch(self.entry_slot[entry + ENTRIES_AHEAD])
            feature, free = self.entry_slot[entry], slots.get()
            known, real = self.slot_of[feature], Int(k.b, 1)
            if self.entry_value is not None:
                value = self.entry_value.load(entry).value
                nonzero = k.b.fcmp_unordered("!=", value, value.type(None))
                real = Int(
                    k.b, k.b.zext(k.b.bitcast(nonzero, nonzero.type.element), free.value.type)
                )
            new = known.equals(0) & real
            slot = known + new * free
            self.slot_of[feature], self.slot_id[free] = slot, feature
            self.entry_slot[entry] = slot * real
            slots.set(free + new)
        return slots.get()

    def make_terms(self, slots: Int) -> None:
        k = self.k
        self.terms[0] = k.zeros(self.terms.columns)
        with k.loop(1, slots) as slot:
            self.prefetch_term(self.slot_id[slot + self.slots_ahead])
            self.terms[slot] = k.apply(self.f.term, self.rows[self.slot_id[slot]])

    def prefetch_term(self, feature: Int) -> None:
        """The whole row, as the update will want the rest of it."""
        self.rows.prefetch(feature, locality=2)

    def factors(self, entry: Int) -> Tree:
        if self.entry_value is None:
            return None
        return self.k.apply(self.f.powers, self.entry_value.load(entry))

    def sum_terms(self, examples: Int) -> None:
        k = self.k
        with k.loop(0, examples) as i:

            def part_sum(p: int) -> Tree:
                total = Variable(k, k.zeros(self.terms.columns))
                at = i * self.own_parts + p
                with k.loop(self.ends[at], self.ends[at + 1]) as entry:
                    term = self.terms[self.entry_slot[entry]]
                    total.set(k.add(total.get(), term, self.factors(entry)))
                return total.get()

            self.partial[k.thread * self.max_examples + i] = self.tree_sum(
                part_sum, 0, self.own_parts
            )

    def tree_sum(self, leaf: Callable[[int], Tree], first: int, count: int) -> Tree:
        if count == 1:
            return leaf(first)
        half = count // 2
        return self.k.add(self.tree_sum(leaf, first, half), self.tree_sum(leaf, first + half, half))

    def differentiate_loss(self, shared: Tree, first: Int, examples: Int) -> None:
        """Every thread's row of `partial` ends up holding the whole sum."""
        k = self.k
        y, weight = self.batch_labels.columns
        share = round_up((examples + (self.threads - 1)) // self.threads, BLOCK)
        start = k.thread * share
        stop = ((k.thread + 1) * share).at_most(examples)
        with k.loop(start, stop) as i:
            self.labels.prefetch(self.example(first + i + 2 * ROWS_AHEAD))
            self.batch_labels[i] = k.apply(_with_weight, *self.labels[self.example(first + i)])
            sums = self.tree_sum(lambda t: self.partial[t * self.max_examples + i], 0, self.threads)
            for t in range(self.threads if self.threads > 1 else 0):
                self.partial[t * self.max_examples + i] = sums
            self.scores[i] = self.score(shared, sums, first + i)
        scores = self.scores.columns
        block = 1 if scores.shape else BLOCK
        with k.loop(start, stop, block) as i:
            columns = scores, y, weight
            labelled = jax.tree.map(lambda column: column.load(i, block), columns)
            self.example_losses[i], self.scores[i] = k.apply(self.f.loss, *labelled)

    def score(self, shared: Tree, sums: Tree, position: Int) -> Vector:
        return self.k.apply(self.f.head, shared, sums)

    def sum_gradients(self, shared: Tree, examples: Int, slots: Int) -> tuple[Tree, Vector]:
        """Leave ∂terms in `terms`, and return ∂shared and the loss of the batch."""
        k, zero = self.k, self.k.zeros(self.terms.columns)
        with k.loop(0, slots) as slot:
            self.terms[slot] = zero
        loss = k.zeros(self.losses.columns)
        like = k.apply(self.f.vjp, shared, zero, k.zeros(self.scores.columns), loss)[0]
        totals = Variable(k, (k.zeros(like), loss))
        with k.loop(0, examples) as i:
            sums = self.partial[k.thread * self.max_examples + i]
            weight = self.batch_labels[i][1]
            of_shared, of_sums = k.apply(self.f.vjp, shared, sums, self.scores[i], weight)
            totals.set(k.add(totals.get(), (of_shared, self.example_losses[i])))
            with k.loop(
                self.ends[i * self.own_parts], self.ends[(i + 1) * self.own_parts]
            ) as entry:
                slot = self.entry_slot[entry]
                self.terms[slot] = k.add(self.terms[slot], of_sums, self.factors(entry))
        return totals.get()

    def update_rows(self, shared: Tree, first: Int, examples: Int, slots: Int) -> None:
        k = self.k
        with k.loop(1, slots) as slot:
            self.rows.prefetch(self.slot_id[slot + self.slots_ahead])
            feature = self.slot_id[slot]
            self.rows[feature] = k.apply(
                self.f.update_row, shared, self.rows[feature], self.terms[slot]
            )
            self.slot_of[feature] = 0


def _with_weight(y: Any, weight: Any) -> tuple[Any, Any]:
    return y, np.float32(1) if weight is None else weight
