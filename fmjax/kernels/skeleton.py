"""The skeleton of a training step for a model that pools.

Each thread owns some of the features, and only it touches their rows. A plan has given each
distinct feature of a batch a slot. For each batch a thread

1. computes each slot's term, and sums the terms of each example;
2. takes a share of the examples, adds all threads' sums, and differentiates the loss by them;
3. sums the gradient of each slot's term, and updates each slot's row once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from fmjax.kernels import threads
from fmjax.kernels.builder import LINE, Compiled, Int, Kernel, Tree, Variable
from fmjax.kernels.pairs import PairArithmetic
from fmjax.kernels.plan import Form, PlanView
from fmjax.kernels.vectors import Vector

BLOCK = 16  # examples that pass through the loss as one vector
SLOTS_AHEAD = 48  # the prefetch distance, for short rows
Bounds = Sequence[Int | int]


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


class Variant(NamedTuple):
    """What a step's code depends on, beside its arithmetic and the types of its arguments.

    Attributes:
        cuts: the columns where the parts of every row begin, to unroll the loops over them; or
            None for loops that suit any rows.
    """

    form: Form
    threads: int
    cuts: tuple[int, ...] | None


def round_up(n: Any, multiple: int) -> Any:
    return (n + (multiple - 1)) // multiple * multiple


class RowLoops:
    """Emits steps 1 and 3. Slot 0 is for padding: its terms are zero and it is never updated."""

    def __init__(self, f: Arithmetic, given: dict[str, Any], variant: Variant) -> None:
        self.f, self.variant, self.threads = f, variant, variant.threads
        self.k = k = Kernel()
        self.plan = PlanView(k, variant.form)
        self.barrier = threads.Barrier(k, self.threads)
        self.rows = k.records("rows", given["rows"])
        self.shared = k.table("shared", given["shared"], padded=True)
        self.terms = k.table("terms", given["terms"], padded=True)  # later their gradients
        # For each thread, a row for each example.
        self.partial = k.table("partial", given["partial"], padded=True)
        self.max_examples = k.integer("max_examples")
        lines = sum(column.bytes for column in jax.tree.leaves(self.rows.columns)) // LINE
        self.slots_ahead = min(SLOTS_AHEAD, 4 + 2 * SLOTS_AHEAD // max(lines, 1))

    def each_example(self, body: Callable[[Int, Int, Bounds], None]) -> None:
        """Emit `body(i, shift, bounds)` for each example i.

        The thread's parts of its row are cut at the places `bounds`, and the entry at a place is
        the plan's entry `shift + place`.
        """
        k, plan, cuts, own = self.k, self.plan, self.variant.cuts, self.variant.form.own_parts

        def loop(bounds_of: Callable[[Int], Bounds]) -> None:
            cursor = Variable(k, 0)
            with k.loop(0, plan.examples) as i:
                bounds = bounds_of(i)
                shift = cursor.get() - bounds[0]
                body(i, shift, bounds)
                cursor.set(shift + bounds[-1])

        if cuts is None:
            return loop(plan.bounds_of)
        for thread in range(self.threads):
            with k.when(k.thread.equals(thread)):
                loop(lambda _, first=thread * own: cuts[first : first + own + 1])  # type: ignore[misc]

    def make_terms(self) -> None:
        k, slot_id = self.k, self.plan.slot_id
        self.terms[0] = k.zeros(self.terms.columns)
        with k.loop(1, self.plan.slots) as slot:
            self.prefetch_term(slot_id[slot + self.slots_ahead])
            self.terms[slot] = k.apply(self.f.term, self.rows[slot_id[slot]])

    def prefetch_term(self, feature: Int) -> None:
        """The whole row, as the update will want the rest of it."""
        self.rows.prefetch(feature, locality=2)

    def factors(self, entry: Int) -> Tree:
        values = self.plan.entry_value
        return values and self.k.apply(self.f.powers, values.load(entry))

    def sum_terms(self, i: Int, shift: Int, bounds: Bounds) -> None:
        k = self.k

        def part_sum(p: int) -> Tree:
            total = Variable(k, k.zeros(self.terms.columns))
            for place in k.each(bounds[p], bounds[p + 1]):
                term = self.terms[self.plan.entry_slot[shift + place]]
                total.set(k.add(total.get(), term, self.factors(shift + place)))
            return total.get()

        self.partial[k.thread * self.max_examples + i] = self.tree_sum(part_sum, 0, len(bounds) - 1)

    def whole_sum(self, i: Int) -> Tree:
        return self.tree_sum(lambda t: self.partial[t * self.max_examples + i], 0, self.threads)

    def tree_sum(self, leaf: Callable[[int], Tree], first: int, count: int) -> Tree:
        if count == 1:
            return leaf(first)
        half = count // 2
        return self.k.add(self.tree_sum(leaf, first, half), self.tree_sum(leaf, first + half, half))

    def clear_terms(self) -> None:
        with self.k.loop(0, self.plan.slots) as slot:
            self.terms[slot] = self.k.zeros(self.terms.columns)

    def spread(self, of_sums: Tree, shift: Int, bounds: Bounds) -> None:
        """Add the gradient of an example's sums to that of each of its terms."""
        for place in self.k.each(bounds[0], bounds[-1]):
            slot = self.plan.entry_slot[shift + place]
            self.terms[slot] = self.k.add(self.terms[slot], of_sums, self.factors(shift + place))

    def update_rows(self, shared: Tree) -> None:
        k, slot_id = self.k, self.plan.slot_id
        with k.loop(1, self.plan.slots) as slot:
            self.rows.prefetch(slot_id[slot + self.slots_ahead])
            # The optimiser's roots and divisions leave memory idle, so fetch for the next batch.
            self.rows.prefetch(self.plan.next_feature(slot), locality=2)
            feature = slot_id[slot]
            self.rows[feature] = k.apply(
                self.f.update_row, shared, self.rows[feature], self.terms[slot]
            )


class Skeleton(RowLoops):
    """Emits the kernel that takes whole steps, on any number of batches."""

    def __init__(self, f: Arithmetic, given: dict[str, Any], variant: Variant) -> None:
        super().__init__(f, given, variant)
        k = self.k
        self.labels = k.table("labels", given["labels"])  # (y, weight), in the plan's order
        self.losses = k.table("losses", given["example_losses"])
        # A row for each example of the batch; and for each block, ∂shared and the loss.
        self.sums = k.table("sums", given["sums"], padded=True)  # later their gradients
        self.scores = k.table("scores", given["scores"])  # later their gradients
        self.example_losses = k.table("example_losses", given["example_losses"])
        self.block_totals = k.table("block_totals", given["block_totals"], padded=True)

    def build(self) -> Compiled:
        k = self.k
        with k.loop(0, self.plan.steps) as step:
            self.plan.enter(step)
            shared = self.shared[k.thread]
            self.make_terms()
            self.each_example(self.sum_terms)
            self.barrier.wait()
            self.differentiate(shared)
            self.clear_terms()
            self.barrier.wait()
            self.each_example(lambda i, *entries: self.spread(self.sums[i], *entries))
            self.update_rows(shared)
            totals = Variable(k, k.zeros(self.block_totals.columns))
            with k.loop(0, round_up(self.plan.examples, BLOCK) // BLOCK) as block:
                totals.set(k.add(totals.get(), self.block_totals[block]))
            gradient, self.losses[step] = totals.get()
            any_row = k.zeros(self.rows.columns)
            self.shared[k.thread] = k.apply(self.f.update_shared, shared, any_row, gradient)
        return k.finish()

    def differentiate(self, shared: Tree) -> None:
        """Threads take whole blocks, so no sum depends on how many threads there are."""
        k, plan = self.k, self.plan
        share = round_up((plan.examples + (self.threads - 1)) // self.threads, BLOCK)
        stop = ((k.thread + 1) * share).at_most(plan.examples)
        with k.loop(k.thread * share, stop, BLOCK) as start:
            end = (start + BLOCK).at_most(stop)
            with k.loop(start, end) as i:
                self.sums[i] = sums = self.whole_sum(i)
                self.scores[i] = self.score(shared, sums, i)
            together = 1 if self.scores.columns.shape else BLOCK
            with k.loop(start, end, together) as i:
                labels = jax.tree.map(
                    lambda column: column.load(plan.first + i, together), self.labels.columns
                )
                scores = self.scores.columns.load(i, together)
                self.example_losses[i], self.scores[i] = k.apply(self.f.loss, scores, *labels)
            totals = Variable(k, k.zeros(self.block_totals.columns))
            with k.loop(start, end) as i:
                weight = self.labels[plan.first + i][1]
                of_shared, self.sums[i] = k.apply(
                    self.f.vjp, shared, self.sums[i], self.scores[i], weight
                )
                totals.set(k.add(totals.get(), (of_shared, self.example_losses[i])))
            self.block_totals[start // BLOCK] = totals.get()

    def score(self, shared: Tree, sums: Tree, i: Int) -> Vector:
        return self.k.apply(self.f.head, shared, sums)
