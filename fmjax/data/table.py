"""Tables of named columns: the one form that files, frames, arrays and dicts are brought to.

A column keeps each distinct value once, so the work of understanding text is done once a value.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from fmjax.data.values import BadValue, to_dates, to_floats, tokens
from fmjax.errors import InputError

Place = Callable[[int], str]  # a row's number → where the user finds it
FEW = 32  # rows; up to here, finding the distinct values costs more than it saves


def row_number(row: int) -> str:
    return f"row {row}"


@dataclass(eq=False, slots=True)
class Column:
    """Row r holds `values[codes[r]]`, or `values[r]` if there are no codes.

    `values` is a list, or a NumPy array of numbers. Some may be in no row.
    """

    name: str
    values: Any
    codes: np.ndarray | None = None
    place: Place = row_number
    _distinct: Column | None = field(default=None, init=False)
    _tokens: Column | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    def spread(self, per_value: np.ndarray) -> np.ndarray:
        """From something for each value to something for each row."""
        return per_value if self.codes is None else per_value.take(self.codes, 0)

    def distinct(self) -> Column:
        """The same column with a list of values, without repeats unless the rows are few."""
        if isinstance(self.values, list):
            return self
        if len(self.values) <= FEW:
            return replace(self, values=self.values.tolist())
        if self._distinct is None:
            import pyarrow as pa

            numbers = np.ascontiguousarray(self.values, self.values.dtype.newbyteorder("="))
            buffers = [None, pa.py_buffer(numbers)]
            array = pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)
            coded = array.dictionary_encode()
            values = np.from_dlpack(coded.dictionary)
            codes = np.from_dlpack(coded.indices)
            self._distinct = Column(self.name, values.tolist(), self.spread(codes), self.place)
        return self._distinct

    def tokens(self) -> Column:
        """The same column with each value as a category's name."""
        if self._tokens is None:
            column = self.distinct()
            self._tokens = Column(self.name, tokens(column.values), column.codes, self.place)
        return self._tokens

    def levels(self) -> tuple[np.ndarray, np.ndarray]:
        """(the distinct tokens in order, the position of each row's among them)."""
        column = self.tokens()
        index = {text: i for i, text in enumerate(sorted(set(column.values)))}
        places = np.array([index[text] for text in column.values], np.int64)
        return np.array(list(index), object), column.spread(places)

    def counts(self) -> np.ndarray:
        """The number of rows that hold each value."""
        if self.codes is None:
            return np.ones(len(self.values), np.int64)
        return np.bincount(self.codes, minlength=len(self.values))

    def take(self, rows: np.ndarray) -> Column:
        """Some rows, with only the values that they hold."""
        place = self.place
        picks = rows if self.codes is None else self.codes[rows]
        codes = None
        if not isinstance(self.values, list):
            values = self.values[picks]
        elif len(picks) <= FEW:
            values = [self.values[i] for i in picks]
        else:
            used = np.bincount(picks, minlength=len(self.values)) > 0
            values = [self.values[i] for i in np.flatnonzero(used).tolist()]
            codes = (np.cumsum(used, dtype=np.int32) - 1)[picks]
        return Column(self.name, values, codes, lambda row: place(rows[row]))

    def numbers(self, decimal: str | None = None) -> np.ndarray:
        """float64 for each row, with NaN for missing. A word or an infinity is an error."""
        with self.naming_rows():
            if isinstance(self.values, list):
                floats, words, _ = to_floats(self.values, decimal)
                if words.any():
                    raise BadValue(words.argmax(), "is not a number")
            else:
                floats = self.values.astype(np.float64, copy=False)
            if (infinite := np.isinf(floats)).any():
                raise BadValue(infinite.argmax(), "is infinite")
        return self.spread(floats)

    def dates(self, preferred: str | None) -> tuple[Column, str | None]:
        """The column as datetimes, and the format that its text had."""
        column = self.distinct()
        with column.naming_rows():
            dates, found = to_dates(column.values, preferred)
        return replace(column, values=dates), found

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        try:
            yield
        except BadValue as bad:
            raise self.error(*bad.args) from None

    def error(self, index: Any, cause: str) -> InputError:
        """An error at the first row that holds value number `index`."""
        row = index if self.codes is None else np.argmax(self.codes == index)
        value = self.values[index]
        shown = repr(value.item() if isinstance(value, np.generic) else value)[:60]
        return self.at_row(row, f"{shown} {cause}")

    def at_row(self, row: Any, cause: str) -> InputError:
        return InputError(f"{self.place(int(row))}, column {self.name}: {cause}")


@dataclass(eq=False)
class Table:
    """Named columns of one length, each converted when it is first wanted.

    Attributes:
        source: the file's name, for messages.
        positional: the names are only positions: "0", "1", ….
        text: it came from a text file, so its values have no types of their own.
        matrix: the array that it wraps, if it is one of floats.
        categorical: the columns whose type says so.
        skipped: the rows of a file that had nothing in any cell.
        sampled: it is a sample of a larger table, in which values may repeat more.
    """

    names: list[str]
    rows: int
    load: Callable[[int], Column]
    source: str = "the data"
    positional: bool = False
    text: bool = False
    matrix: np.ndarray | None = None
    categorical: Sequence[str] = ()
    skipped: int = 0
    sampled: bool = False
    _loaded: dict[str, Column] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, name: str) -> Column:
        if name not in self._loaded:
            position = self._position(name)
            if position is None:
                raise self._absent(name)
            column = self.load(position)
            self._loaded[name] = column if column.name == name else replace(column, name=name)
        return self._loaded[name]

    def __contains__(self, name: str) -> bool:
        return self._position(name) is not None

    def resolve(self, name: str | int) -> str:
        """The column that a user means by a name in any letter case, or a position from 0."""
        position = self._position(str(name))
        if position is None and str(name).isdecimal() and int(name) < len(self.names):
            position = int(name)
        if position is None:
            raise self._absent(str(name))
        return self.names[position]

    def take(self, rows: np.ndarray) -> Table:
        matrix = None if self.matrix is None else self.matrix[rows]
        return replace(
            self, rows=len(rows), load=lambda i: self[self.names[i]].take(rows), matrix=matrix
        )

    def select(self, names: Sequence[str]) -> Table:
        return replace(self, names=list(names), load=lambda i: self[names[i]], matrix=None)

    def renamed(self, names: Sequence[str]) -> Table:
        return replace(self, names=list(names), positional=False)

    def extended(self, extra: Mapping[str, Callable[[], Column]]) -> Table:
        """With more columns, which hide any of the same name."""
        loaders = {name: (lambda name=name: self[name]) for name in self.names} | dict(extra)
        names = list(loaders)
        return replace(self, names=names, load=lambda i: loaders[names[i]](), matrix=None)

    def _position(self, name: str) -> int | None:
        found = [name] if name in self.names else [n for n in self.names if fold(n) == fold(name)]
        if len(found) > 1 or (found and self.names.count(found[0]) > 1):
            raise InputError(f"{self.source} has more than one column named {name}")
        return self.names.index(found[0]) if found else None

    def _absent(self, name: str) -> InputError:
        listed = ", ".join(self.names[:30]) + ", …" * (len(self.names) > 30)
        close = difflib.get_close_matches(name, self.names, 1)
        hint = f"did you mean {close[0]}?" if close else f"its columns are {listed[:400]}"
        if self.positional:
            hint = f"it has no header, so its columns go by position: 0 to {len(self.names) - 1}"
        elif self.text and len(self.names) == 1:
            hint += "; if there should be more, set data.separator"
        return InputError(f"{self.source} has no column {name}; {hint}")


def fold(name: str) -> str:
    """A column's name without letter case or spacing."""
    return "_".join(name.casefold().replace("_", " ").split())


def positions(count: int) -> list[str]:
    return list(_positions(count))


@lru_cache(maxsize=8)
def _positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def arrow_parts(array: Any) -> tuple[Any, Any]:
    """The `values` and `codes` of an Arrow array. Arrow's usual conversions import pandas."""
    import pyarrow as pa

    if isinstance(array.type, pa.BaseExtensionType):
        return array.to_pylist(), None
    if pa.types.is_duration(array.type):
        return [None if d is None else d.total_seconds() for d in array.to_pylist()], None
    kind = array.type
    if (pa.types.is_integer(kind) and not array.null_count) or pa.types.is_floating(kind):
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        if array.null_count or not len(array):
            return np.asarray(array), None
        return np.concatenate([np.from_dlpack(chunk) for chunk in chunks]), None
    if pa.types.is_nested(kind) or pa.types.is_null(kind) or not len(array):
        return array.to_pylist(), None
    coded = array if pa.types.is_dictionary(kind) else array.dictionary_encode()
    coded = coded.combine_chunks() if isinstance(coded, pa.ChunkedArray) else coded
    values = coded.dictionary.to_pylist()
    codes = coded.indices.cast(pa.int32())
    if codes.null_count:
        values, codes = [*values, None], codes.fill_null(len(values))
    return values, np.from_dlpack(codes)
