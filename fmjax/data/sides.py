"""Side tables: facts about users or items, joined by key and saved with the model."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from fmjax.config import Name, Names
from fmjax.io.cells import LISTS, READ_AS_NAN, token
from fmjax.io.table import Column, Surroundings, Table, fold

UNMATCHED = " (side table)"  # after a key's name, it labels the count of rows that match no key


class Side(msgspec.Struct, dict=True, eq=False):
    """A side table, as plain values.

    Attributes:
        key: the column of the main table that it joins on.
        keys: the key of each of its rows.
        columns: plain values, one for each key.
    """

    key: str
    keys: list[str]
    columns: dict[str, list[str | float | list[str | float]]]

    @classmethod
    def of(
        cls,
        table: Table,
        key: str,
        side_key: Name | None,
        columns: Names | None,
        taken: Sequence[str],
        prefix: str,
    ) -> Side:
        """A column whose name is `taken`, or only a position, is named `prefix.name`."""
        own_key = table.resolve((0 if table.positional else key) if side_key is None else side_key)
        used = set(map(fold, taken))
        names = {
            name: f"{prefix}.{name}" if table.positional or fold(name) in used else name
            for name in (table.names if columns is None else map(table.resolve, columns))
            if name != own_key
        }
        column = table[own_key]
        keys = _keys(column)
        if len(counts := Counter(keys)) < len(keys) or "" in counts:
            first: dict[str, int] = {"": -1}
            row = next(r for r, text in enumerate(keys) if first.setdefault(text, r) != r)
            cause = f"the key {keys[row]} is there twice" if keys[row] else "the key is missing"
            raise column.at_row(row, cause)
        return cls(key, keys, {new: _cells(table[old]) for old, new in names.items()})

    def table(self) -> Table:
        names = list(self.columns)
        return Table(names, len(self.keys), lambda i: self._columns[names[i]], text=True)

    def join(self, table: Table) -> tuple[Table, int]:
        """(`table` with these columns, the number of rows that match no key).

        Such a row gets blanks, except in the columns that `table` has itself.
        """
        rows = self.rows(table)
        unmatched = int(np.count_nonzero(rows == len(self.keys)))
        side = self.including(table) if unmatched else self
        rows = rows if side is self else side.rows(table)
        return table.extended(
            {n: partial(c.take, rows) for n, c in side._padded.items()}
        ), unmatched

    def including(self, table: Table) -> Side:
        """With a row for each new key of `table`, if that has any of these columns."""
        if not (given := [name for name in self.columns if name in table]):
            return self
        keys, codes = table[self.key].levels()
        first = [
            i for i in np.unique(codes, return_index=True)[1] if keys[codes[i]] not in self._index
        ]
        new = table.take(np.array([i for i in first if keys[codes[i]]], int))
        columns: Any = {n: _cells(new[n]) if n in given else [""] * len(new) for n in self.columns}
        return self.updated(Side(self.key, _keys(new[self.key]), columns))

    def rows(self, table: Table) -> np.ndarray:
        """For each row of `table`, the row with its key; or `len(keys)` if there is none."""
        key, absent = table[self.key].tokens(), len(self.keys)
        return key.spread(np.array([self._index.get(t, absent) for t in key.values], np.int32))

    def updated(self, newer: Side) -> Side:
        """With the rows of `newer` added, or in place of those with the same key."""
        kept = [i for i, key in enumerate(self.keys) if key not in newer._index]
        columns = {n: [v[i] for i in kept] + newer.columns[n] for n, v in self.columns.items()}
        return Side(self.key, [self.keys[i] for i in kept] + newer.keys, columns)

    @cached_property
    def _index(self) -> dict[str, int]:
        """Each key's row. A key such as `NA` also takes the NaN that pandas reads it as."""
        index = {key: i for i, key in enumerate(self.keys)}
        spelt_as_nan = [index[text] for text in READ_AS_NAN if text in index]
        return index | {"": spelt_as_nan[0]} if len(spelt_as_nan) == 1 else index

    @cached_property
    def _padded(self) -> dict[str, Column]:
        """Each column, with one more row that is blank."""
        return {name: self._column(name, [*cells, None]) for name, cells in self.columns.items()}

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return {name: self._column(name, cells) for name, cells in self.columns.items()}

    def _column(self, name: str, cells: list[Any]) -> Column:
        def place(row: int) -> str:
            return f"the side table of {self.key}, key {self.keys[row]}"

        if any(isinstance(cell, list) for cell in cells):
            return Column(name, cells, None, place, Surroundings())
        index: dict[Any, int] = {}
        codes = np.array([index.setdefault(cell, len(index)) for cell in cells], np.int32)
        return Column(name, list(index), codes, place, Surroundings())


def joined(table: Table, sides: Sequence[Side]) -> tuple[Table, dict[str, int]]:
    """(the table with all the side columns, for each side the number of rows that match no key)."""
    unmatched = {}
    for side in sides:
        table, unmatched[side.key + UNMATCHED] = side.join(table)
    return table, unmatched


def unmatched_only(unseen: dict[str, int]) -> dict[str, int]:
    """Of an encoder's counts of unseen values, those of keys that a side table lacks."""
    return {name: count for name, count in unseen.items() if name.endswith(UNMATCHED)}


def _keys(column: Column) -> list[str]:
    tokens = column.tokens()
    return tokens.spread(np.array(tokens.values, object)).tolist()


def _cells(column: Column) -> list[Any]:
    """A value for each row, of a type that JSON keeps."""
    column = column.distinct()
    values = [list(map(_cell, v)) if isinstance(v, LISTS) else _cell(v) for v in column.values]
    return values if column.codes is None else [values[i] for i in column.codes.tolist()]


def _cell(value: Any) -> str | float:
    """Text stays as it was written, and a fraction a float: as text, 1.489 has two readings."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float | np.floating) and np.isfinite(value) and value % 1:
        return float(value)
    return token(value)
