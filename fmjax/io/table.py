"""The batch that every file, frame, array and dict becomes: a table, or sparse rows.

A column keeps each distinct value once, so the work of understanding text is done once a value.
"""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.io.cells import tokens
from fmjax.rows import MAX_FEATURES, Rows

Place = Callable[[int], str]  # a row's number → where the user finds it
FEW = 32  # rows; up to here, finding the distinct values costs more than it saves


def row_number(row: int) -> str:
    return f"row {row}"


class Notation(NamedTuple):
    """What is known about how an input writes numbers and dates, apart from its cells.

    Attributes:
        decimal, date_format: what the user has stated for this input.
        separator: that of a delimited file.
    """

    decimal: str | None = None
    date_format: str | None = None
    separator: str | None = None


@dataclass(frozen=True, eq=False)
class Surroundings:
    """The table that a column was read from, for checking cells that could be read two ways."""

    notation: Notation = Notation()  # noqa: RUF009
    width: int = 0
    load: Callable[[int], Column] | None = None
    cache: dict[str, Any] = field(default_factory=dict)

    def columns(self) -> Iterator[Column]:
        return map(self.load, range(self.width)) if self.load else iter(())


@dataclass(eq=False, slots=True)
class Column:
    """Row r holds `values[codes[r]]`, or `values[r]` if there are no codes.

    Attributes:
        values: a list, or a NumPy array of numbers.
        cache: what has been worked out from the values, so that text is parsed once.
    """

    name: str
    values: Any
    codes: np.ndarray | None = None
    place: Place = row_number
    surroundings: Surroundings | None = None
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    @property
    def notation(self) -> Notation:
        return self.surroundings.notation if self.surroundings else Notation()

    def with_values(self, values: Any, codes: np.ndarray | None = None) -> Column:
        """The same rows, where value number i has become `values[i]`, or `values[codes[i]]`."""
        if codes is not None:
            return Column(self.name, values, self.spread(codes), self.place, self.surroundings)
        column = Column(self.name, values, self.codes, self.place, self.surroundings)
        if "counts" in self.cache:
            column.cache["counts"] = self.cache["counts"]
        return column

    def spread(self, per_value: np.ndarray) -> np.ndarray:
        """From something for each value to something for each row."""
        return per_value if self.codes is None else per_value.take(self.codes, 0)

    def distinct(self) -> Column:
        """The same column with a list of values, without repeats unless the rows are few."""
        if isinstance(self.values, list):
            return self
        if len(self.values) <= FEW:
            return self.with_values(self.values.tolist())
        if "distinct" not in self.cache:
            import pyarrow as pa

            numbers = np.ascontiguousarray(self.values, self.values.dtype.newbyteorder("="))
            buffers = [None, pa.py_buffer(numbers)]
            array = pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)
            coded = array.dictionary_encode()
            values, codes = np.from_dlpack(coded.dictionary), np.from_dlpack(coded.indices)
            self.cache["distinct"] = self.with_values(values.tolist(), codes)
        return self.cache["distinct"]

    def tokens(self) -> Column:
        """The same column with each value as a category's name."""
        if "tokens" not in self.cache:
            column = self.distinct()
            self.cache["tokens"] = column.with_values(tokens(column.values))
        return self.cache["tokens"]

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
        if "counts" not in self.cache:
            self.cache["counts"] = np.bincount(self.codes, minlength=len(self.values))
        return self.cache["counts"]

    def cell(self, row: int) -> Any:
        return self.values[row if self.codes is None else self.codes[row]]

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
        return Column(self.name, values, codes, lambda row: place(rows[row]), self.surroundings)

    def error(self, index: Any, cause: str) -> InputError:
        """An error at the first row that holds value number `index`."""
        row = index if self.codes is None else np.argmax(self.codes == index)
        value = self.values[index]
        shown = repr(value.tolist() if isinstance(value, np.generic | np.ndarray) else value)[:60]
        return self.at_row(row, f"{shown} {cause}")

    def at_row(self, row: Any, cause: str) -> InputError:
        return InputError(f"{self.place(int(row))}, column {self.name}: {cause}")


@dataclass(eq=False)
class Table:
    """Named columns of one length, each converted when it is first wanted.

    Attributes:
        source: the file's name, for messages.
        positional: the names are only positions: "0", "1", ….
        labelled: those positions are a frame's own labels, so they may also be names.
        text: it came from a text file, so its values have no types of their own.
        matrix: the array that it wraps, if it is one of floats.
        categorical: the columns whose type says so.
    """

    names: list[str]
    rows: int
    load: Callable[[int], Column]
    source: str = "the data"
    positional: bool = False
    labelled: bool = False
    text: bool = False
    matrix: np.ndarray | None = None
    categorical: Sequence[str] = ()
    notation: Notation = Notation()  # noqa: RUF009
    _loaded: dict[str, Column] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, name: str) -> Column:
        if name not in self._loaded:
            position = self._position(name)
            if position is None:
                raise self._absent(name)
            column = self.load(position)
            if column.name != name or column.surroundings is None:
                around = column.surroundings or self._surroundings
                column = Column(name, column.values, column.codes, column.place, around)
            self._loaded[name] = column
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

    def stating(self, decimal: str | None, date_format: str | None) -> Table:
        """With what the user says about this input's numbers and dates."""
        if not (decimal or date_format):
            return self
        stated = self.notation._replace(decimal=decimal, date_format=date_format)
        around = Surroundings(stated, len(self.names), self.load)
        return replace(
            self, notation=stated, load=lambda i: replace(self.load(i), surroundings=around)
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

    def without_empty_rows(self) -> Table:
        """Without the rows that have nothing in any cell."""
        empty = np.flatnonzero(_blank(self.load(0))) if self.names else np.zeros(0, int)
        for position in range(1, len(self.names)):
            if not len(empty):
                break
            empty = empty[_blank(self.load(position))[empty]]
        return self.take(np.delete(np.arange(self.rows), empty)) if len(empty) else self

    @cached_property
    def _surroundings(self) -> Surroundings:
        return Surroundings(self.notation, len(self.names), self.load)

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return _index(self.names)

    @cached_property
    def _by_folded_name(self) -> dict[str, int]:
        return _index(map(fold, self.names))

    def _position(self, name: str) -> int | None:
        position = self._by_name.get(name)
        if position is None:
            position = self._by_folded_name.get(fold(name))
        if position == -1:
            raise InputError(f"{self.source} has more than one column named {name}")
        return position

    def _absent(self, name: str) -> InputError:
        listed = ", ".join(self.names[:30]) + ", …" * (len(self.names) > 30)
        close = difflib.get_close_matches(name, self.names, 1)
        hint = f"did you mean {close[0]}?" if close else f"its columns are {listed[:400]}"
        if self.positional:
            hint = f"it has no header, so its columns go by position: 0 to {len(self.names) - 1}"
        elif self.text and len(self.names) == 1:
            hint += "; if there should be more, set data.separator"
        return InputError(f"{self.source} has no column {name}; {hint}")


@dataclass(frozen=True, eq=False)
class Sparse:
    """Rows of features, from sparse text or a matrix.

    Attributes:
        labels: those of a file, NaN where a row has none.
        fixed_width: a matrix states its width; a file only shows the ids that it holds.
        buckets: the range that the ids were hashed into, if they were.
    """

    rows: Rows
    labels: Column | None = None
    source: str = "X"
    fixed_width: bool = True
    buckets: int | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray) -> Sparse:
        labels = None if self.labels is None else self.labels.take(index)
        return replace(self, rows=self.rows[index], labels=labels)

    def largest_id(self) -> str:
        """Where it is, for a message."""
        if self.labels is None or not self.rows.ids.size:
            return f"{self.source} has {self.rows.features:,} columns"
        row = np.searchsorted(np.cumsum(self.rows.lengths), self.rows.ids.argmax(), "right")
        more = " or more" * (self.rows.features == MAX_FEATURES)
        return f"{self.labels.place(int(row))} has the id {self.rows.features - 1:,}{more}"


Source = Table | Sparse


def fold(name: str) -> str:
    """A column's name without letter case or spacing."""
    return "_".join(name.casefold().replace("_", " ").split())


def positions(count: int) -> list[str]:
    """The names of columns that have none: "0", "1", …."""
    return list(_positions(count))


@lru_cache(maxsize=8)
def _positions(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _index(names: Iterable[str]) -> dict[str, int]:
    """Each name's position, or −1 if it occurs twice."""
    index: dict[str, int] = {}
    for position, name in enumerate(names):
        index[name] = -1 if name in index else position
    return index


def _blank(column: Column) -> np.ndarray:
    """For each row, whether its cell is null or holds only spaces."""
    if not isinstance(column.values, list):
        return column.spread(np.isnan(column.values))
    with contextlib.suppress(TypeError):  # it is not all text
        if all(map(str.strip, column.values)):
            return np.zeros(len(column), bool)
    blank = [v is None or (type(v) is str and not v.strip()) for v in column.values]
    return column.spread(np.array(blank, bool))
