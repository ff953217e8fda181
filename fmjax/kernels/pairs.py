"""The loops over a row's pairs, for a model in which a feature holds a block for each field."""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.kernels.builder import LINE, Column, Int, Kernel, Variable
from fmjax.kernels.layout import Entries
from fmjax.kernels.vectors import Vector
from fmjax.rows import Rows, column_ranges

UNROLL = 4


class PairArithmetic(NamedTuple):
    """The JAX functions of the pairs. A block is one feature's vector for one field."""

    table: Callable[[Any], Any]  # (a pytree like a row) → its leaf of [fields, …] blocks
    value: Callable[..., Any]  # (block, block) → terms, whose sum is the pair's score
    slope: Callable[..., Any]  # (block, block) → the gradient of that sum by the first


def positional(rows: Rows) -> bool:
    """Whether column j of the rows holds field j, so that no field need be looked up."""
    if rows.starts is not None or rows.fields is None:
        return rows.fields is None
    ranges = zip(*column_ranges(rows.ids), strict=True)
    return all((rows.fields[low : high + 1] == j).all() for j, (low, high) in enumerate(ranges))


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
        """None if they are positional. `count` is the number of blocks in a row of the table."""
        fields = None if rows.fields is None or positional(rows) else rows.fields[rows.ids.ravel()]
        needed = rows.ids.shape[-1] if fields is None else fields.view(np.uint32).max(initial=0) + 1
        if needed > count:
            raise InputError(f"the rows have {needed} fields, and the model has {count}")
        return fields

    def prefetch(self, first: Int, end: Int, fields: tuple[Int, Int] | None = None) -> None:
        """The blocks of some entries; only those for a range of `fields`, if they go by place."""
        with self.k.loop(first, end) as entry:
            feature = self.data.ids[entry]
            if fields is None or self.fields is not None:
                self.table.prefetch(feature, locality=2)
            else:
                row = blocks(self.table, feature)
                step = max(LINE // row.bytes, 1)
                with self.k.loop(fields[0], fields[1] + (step - 1), step) as field:
                    row.prefetch(field, locality=2)

    def score(self, row: Int, following: Int) -> Vector:
        """Σ_{i<j} xᵢxⱼ value(block of i for j's field, block of j for i's field).

        Meanwhile it prefetches the row `following`.
        """
        k = self.k
        start, end = self.span(row)
        next_start, next_end = self.span(following)
        zero = k.zeros(blocks(self.table, 0))
        total = Variable(k, zero)
        with k.loop(start, end) as i:
            ahead = i - start + next_start
            self.prefetch(ahead, (ahead + 1).at_most(next_end))
            own = blocks(self.table, self.data.ids[i])
            field = self._field(start, i)
            inner = Variable(k, zero)
            with k.loop(i + 1, end) as j:
                terms = k.apply(self.f.value, *self._pair(own, field, start, j))
                inner.set(k.add(inner.get(), terms, self._value(j)))
            total.set(k.add(total.get(), inner.get(), self._value(i)))
        return k.apply(_sum, total.get())

    def add_gradient(self, row: Int, i: Int, slope: Vector, gradient: Column) -> None:
        """Add the gradient of entry i's blocks, times the loss's `slope`, to the blocks given."""
        k = self.k
        start, end = self.span(row)
        own = blocks(self.table, self.data.ids[i])
        field = self._field(start, i)
        outer = k.apply(_times, slope, self._value(i))

        def add(j: Int) -> None:
            at = self._field(start, j)
            scale = k.apply(_times, outer, self._value(j))
            change = k.apply(self.f.slope, *self._pair(own, field, start, j))
            gradient.store(at, k.add(gradient.load(at), change, scale))

        # A loop of one length is predicted best, so i meets itself too, and that is then undone.
        before = gradient.load(field)
        if self.fields is None:
            k.unrolled(start, end, UNROLL, add)
            gradient.store(field, before)
        else:
            k.unrolled(start, i, 1, add)
            k.unrolled(i + 1, end, 1, add)

    def _pair(self, own: Column, field: Int, start: Int, j: Int) -> tuple[Vector, Vector]:
        return own.load(self._field(start, j)), blocks(self.table, self.data.ids[j]).load(field)

    def span(self, row: Int) -> tuple[Int, Int]:
        return self.data.start(row, 0), self.data.start(row, self.data.count)

    def _field(self, start: Int, entry: Int) -> Int:
        return entry - start if self.fields is None else self.fields[entry]

    def _value(self, entry: Int) -> Vector | None:
        return None if self.data.values is None else self.data.values.load(entry)


def blocks(table: Column, row: Int | int, count: int | None = None) -> Column:
    """One row of a table, as a column of its blocks, or of `count` of them at a time."""
    view = copy(table)
    view.base, view.padded = table.address(row), False
    view.shape = table.shape[1:] if count is None else (count, *table.shape[1:])
    view.bytes = view.stride = table.bytes // table.shape[0] * (count or 1)
    return view


def _sum(terms: Any) -> Any:
    return terms.sum()


def _times(a: Any, b: Any) -> Any:
    return a if b is None else a * b
