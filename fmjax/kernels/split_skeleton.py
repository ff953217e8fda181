"""The skeletons of a split step: the kernel gathers and updates rows, and returns for the head.

The batch is cut into groups of examples, and the caller differentiates the head for one group at a
time. A call of the kernel finishes the step before, and prepares the head's inputs for this one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fmjax.kernels.builder import Compiled, Int, Tree
from fmjax.kernels.skeleton import Arithmetic, Bounds, RowLoops, Variant


class SplitSkeleton(RowLoops):
    """The head's input is each example's sums."""

    def __init__(self, f: Arithmetic, given: dict[str, Any], variant: Variant) -> None:
        super().__init__(f, given, variant)
        k = self.k
        self.step = k.integers("step", given["step"])[0]
        self.group_size = k.integer("group_size")
        self.inputs = k.table("inputs", given["inputs"])
        # For each group, where the caller has left the gradient of each input.
        self.addresses = k.integers("gradient_addresses", given["gradient_addresses"].ravel())

    def build(self) -> Compiled:
        k = self.k
        with k.when(self.step > 0):
            self.plan.enter(self.step - 1)
            self.clear_terms()
            self.barrier.wait()
            self.each_example(self.spread_gradient)
            self.update_rows(self.shared[0])
        with k.when(self.step < self.plan.steps):
            self.plan.enter(self.step)
            self.make_terms()
            self.make_inputs()
        return k.finish()

    def make_inputs(self) -> None:
        k = self.k
        self.each_example(self.sum_terms)
        self.barrier.wait()
        size, examples = self.group_size, self.plan.examples
        with (
            k.loop(k.thread * size, examples, self.threads * size) as first,
            k.loop(first, (first + size).at_most(examples)) as i,
        ):
            self.inputs[i] = self.whole_sum(i)

    def spread_gradient(self, i: Int, shift: Int, bounds: Bounds) -> None:
        self.spread([column.load(0) for column in self.gradients(i, 1)], shift, bounds)

    def gradients(self, i: Int, rows_each: Int | int) -> Tree:
        """The columns of the inputs' gradient, from example i on, which has `rows_each` in each."""
        group, columns = i // self.group_size, self.inputs.columns
        first = (i - group * self.group_size) * rows_each
        return [
            column.moved_to(self.addresses[group * len(columns) + j]).starting_at(first)
            for j, column in enumerate(columns)
        ]


class GatherSkeleton(SplitSkeleton):
    """The head's input is the term of every entry, in rows that are padded to one width."""

    def __init__(self, f: Arithmetic, given: dict[str, Any], variant: Variant) -> None:
        super().__init__(f, given, variant)
        k = self.k
        self.width = k.integer("padded_width")
        self.values = k.table("input_values", given["input_values"]).columns
        self.ids = (
            None if given["input_ids"] is None else k.integers("input_ids", np.zeros(1, "i4"))
        )

    def make_inputs(self) -> None:
        # Padding has the value 0. A score may still divide by its vector's norm.
        self.terms[0] = self.k.apply(_ones_like, self.terms[0])
        self.each_example(self._copy_terms)
        self.barrier.wait()

    def spread_gradient(self, i: Int, shift: Int, bounds: Bounds) -> None:
        columns = self.gradients(i, self.width)
        for place in self.k.each(bounds[0], bounds[-1]):
            slot = self.plan.entry_slot[shift + place]
            self.terms[slot] = self.k.add(self.terms[slot], [c.load(place) for c in columns])

    def _copy_terms(self, i: Int, shift: Int, bounds: Bounds) -> None:
        k, plan = self.k, self.plan

        def put(place: Int, slot: Int | int, value: Any) -> None:
            self.inputs[i * self.width + place] = self.terms[slot]
            if self.values:
                self.values.store(i * self.width + place, value)
            if self.ids:
                self.ids[i * self.width + place] = plan.slot_id[slot]

        one, zero = (k.one_if(Int(k.b, flag)) for flag in (1, 0))
        for place in k.each(bounds[0], bounds[-1]):
            value = plan.entry_value.load(shift + place) if plan.entry_value else one
            put(place, plan.entry_slot[shift + place], value)
        if self.variant.form.ragged:
            with k.when(k.thread.equals(self.threads - 1)), k.loop(bounds[-1], self.width) as place:
                put(place, 0, zero)


def _ones_like(terms: Tree) -> Tree:
    return jax.tree.map(jnp.ones_like, terms)
