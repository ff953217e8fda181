"""The loops over a row's pairs, for a model in which a feature holds a block for each field."""

from collections.abc import Callable
from copy import copy
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.kernels.builder import Column, Int, Kernel, Variable
from fmjax.kernels.layout import Entries
from fmjax.kernels.vectors import Vector
from fmjax.rows import Rows

GROUP = 4  # entries that meet each of the others together


class PairArithmetic(NamedTuple):
    """The JAX functions of the pairs. A block is one feature's vector for one field."""

    table: Callable[[Any], Any]  # (a pytree like a row) → its leaf of [fields, …] blocks
    value: Callable[..., Any]  # (block, block) → terms, whose sum is the pair's score
    slope: Callable[..., Any]  # (block, block) → the gradient of that sum by the first


class Entry(NamedTuple):
    """One entry of a row, in a kernel. A `value` of None is 1."""

    blocks: Column
    field: Int
    value: Vector | None


class PairLoops:
    """Emits the loops. They read the blocks straight from the table."""

    def __init__(
        self, k: Kernel, f: PairArithmetic, data: Entries, columns: Any, fields: Any
    ) -> None:
        self.k = k
        self.f = f
        self.data = data
        self.table = f.table(columns)
        self.fields = None if fields is None else k.integers("entry_fields", fields)

    @staticmethod
    def entry_fields(rows: Rows, count: int) -> np.ndarray | None:
        """None if each row has each of the table's `count` fields, in order."""
        fields = rows.column_fields()
        if fields is not None and np.array_equal(fields, range(count)):
            return None
        fields = np.tile(fields, len(rows)) if fields is not None else rows.fields[rows.ids.ravel()]  # type: ignore[index]
        fields = fields.astype(np.int32, copy=False)
        if (needed := int(fields.view(np.uint32).max(initial=0)) + 1) > count:
            raise InputError(f"the rows have {needed} fields, and the model has {count}")
        return fields

    def entry(self, start: Int, at: Int) -> Entry:
        """Entry `at` of the data, whose row begins at `start`."""
        field = at - start if self.fields is None else self.fields[at]
        value = self.data.values and self.data.values.load(at)
        return Entry(blocks(self.table, self.data.ids[at]), field, value)

    def group(self, start: Int, first: Int, end: Int) -> list[Entry]:
        """The entries from `first` on. Past the row's end its last repeats, with the value 0."""
        members = [self.entry(start, (first + j).at_most(end - 1)) for j in range(GROUP)]
        return [
            member._replace(value=self.k.apply(times, self.k.one_if(first + j < end), member.value))
            for j, member in enumerate(members)
        ]

    def score(self, row: Int, following: Int) -> Vector:
        """Σ_{i<j} xᵢxⱼ value(block of i for j's field, block of j for i's field).

        Meanwhile it prefetches the row `following`.
        """
        k = self.k
        start, end = self.data.span(row)
        next_start, next_end = self.data.span(following)
        zero = k.zeros(blocks(self.table, 0))
        total = Variable(k, zero)

        def terms(a: Entry, b: Entry) -> Vector:
            return k.apply(self.f.value, a.blocks.load(b.field), b.blocks.load(a.field))

        with k.loop(start, end, GROUP) as first:
            ahead = first - start + next_start
            with k.loop(ahead, (ahead + GROUP).at_most(next_end)) as at:
                self.table.prefetch(self.data.ids[at], locality=2)
            group = self.group(start, first, end)
            sums = [Variable(k, zero) for _ in group]
            with k.loop(start, first) as at:
                other = self.entry(start, at)
                for member, own in zip(group, sums, strict=True):
                    own.set(k.add(own.get(), terms(member, other), other.value))
            for i, j in combinations(range(GROUP), 2):
                sums[j].set(k.add(sums[j].get(), terms(group[j], group[i]), group[i].value))
            for member, own in zip(group, sums, strict=True):
                total.set(k.add(total.get(), own.get(), member.value))
        return k.apply(_sum, total.get())


def blocks(table: Column, row: Int | int) -> Column:
    """One row of a table, as a column of its blocks."""
    view = copy(table)
    view.base, view.padded, view.shape = table.address(row), False, table.shape[1:]
    view.bytes = view.stride = table.bytes // table.shape[0]
    return view


def _sum(terms: Any) -> Any:
    return terms.sum()


def times(a: Any, b: Any) -> Any:
    """a · b, where a `b` of None is 1."""
    return a if b is None else a * b
