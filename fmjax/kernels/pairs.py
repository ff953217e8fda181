"""The loops over a row's pairs, for a model in which a feature holds a block for each field."""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.kernels.builder import Column, Int, Kernel, Variable
from fmjax.kernels.layout import Entries
from fmjax.kernels.vectors import Vector
from fmjax.rows import Rows, column_ranges


class PairArithmetic(NamedTuple):
    """The JAX functions of the pairs. A block is one feature's vector for one field."""

    table: Callable[[Any], Any]  # (a pytree like a row) → its leaf of [fields, …] blocks
    value: Callable[..., Any]  # (block, block) → terms, whose sum is the pair's score
    slope: Callable[..., Any]  # (block, block) → the gradient of that sum by the first


def entry_fields(rows: Rows) -> np.ndarray:
    """The field of each entry; or, where each column has one field, of the first row's."""
    if rows.starts is None and len(rows):
        if rows.fields is None:
            return np.arange(rows.ids.shape[1], dtype=np.int32)
        low, high = column_ranges(rows.ids)
        if all(np.ptp(rows.fields[a : b + 1]) == 0 for a, b in zip(low, high, strict=True)):
            return rows.fields[low]
    return np.zeros(0, np.int32) if rows.fields is None else rows.fields[rows.ids.ravel()]


class PairLoops:
    """Emits the loops. They read the blocks straight from the table."""

    def __init__(self, k: Kernel, f: PairArithmetic, data: Entries, columns: Any) -> None:
        self.k, self.f, self.data, self.table = k, f, data, f.table(columns)
        self.fields = k.integers("entry_fields", np.zeros(1, np.int32))
        self.per_entry = k.integer("fields_per_entry")

    @staticmethod
    def arguments(rows: Rows, count: int) -> dict[str, Any]:
        """For a table with `count` blocks in a row."""
        fields = entry_fields(rows)
        if fields.size and not 0 <= fields.min() <= fields.max() < count:
            raise InputError(f"the rows have {fields.max() + 1} fields, and the model has {count}")
        return {"entry_fields": fields, "fields_per_entry": int(len(fields) == rows.ids.size)}

    def prefetch(self, row: Int) -> None:
        with self.k.loop(*self._span(row)) as entry:
            self.table.prefetch(self.data.ids[entry], locality=2)

    def score(self, row: Int) -> Vector:
        """Σ_{i<j} xᵢxⱼ value(block of i for j's field, block of j for i's field)."""
        k, (start, end) = self.k, self._span(row)
        zero = k.zeros(blocks(self.table, 0))
        total = Variable(k, zero)
        with k.loop(start, end) as i:
            own, field, inner = (
                blocks(self.table, self.data.ids[i]),
                self._field(start, i),
                Variable(k, zero),
            )
            with k.loop(i + 1, end) as j:
                terms = k.apply(self.f.value, *self._pair(own, field, start, j))
                inner.set(k.add(inner.get(), terms, self._value(j)))
            total.set(k.add(total.get(), inner.get(), self._value(i)))
        return k.apply(_sum, total.get())

    def add_gradient(self, row: Int, i: Int, slope: Vector, gradient: Column) -> None:
        """Add the gradient of entry i's blocks, times the loss's `slope`, to the blocks given."""
        k, (start, end) = self.k, self._span(row)
        own, field = blocks(self.table, self.data.ids[i]), self._field(start, i)
        outer = k.apply(_times, slope, self._value(i))
        for span in [(start, i), (i + 1, end)]:
            with k.loop(*span) as j:
                at, scale = self._field(start, j), k.apply(_times, outer, self._value(j))
                change = k.apply(self.f.slope, *self._pair(own, field, start, j))
                gradient.store(at, k.add(gradient.load(at), change, scale))

    def _pair(self, own: Column, field: Int, start: Int, j: Int) -> tuple[Vector, Vector]:
        return own.load(self._field(start, j)), blocks(self.table, self.data.ids[j]).load(field)

    def _span(self, row: Int) -> tuple[Int, Int]:
        return self.data.start(row, 0), self.data.start(row, self.data.count)

    def _field(self, start: Int, entry: Int) -> Int:
        return self.fields[entry - self.per_entry.choose(0, start)]

    def _value(self, entry: Int) -> Vector | None:
        return None if self.data.values is None else self.data.values.load(entry)


def blocks(table: Column, row: Int | int) -> Column:
    """One row of a table, as a column of its blocks."""
    view = copy(table)
    view.base, view.shape, view.padded = table.address(row), table.shape[1:], False
    view.bytes = view.stride = table.bytes // table.shape[0]
    return view


def _sum(terms: Any) -> Any:
    return terms.sum()


def _times(a: Any, b: Any) -> Any:
    return a if b is None else a * b
