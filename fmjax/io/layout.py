"""The layout of a delimited file: its separator, its header, and the names of its columns.

This is the one place that decides whether a row is a header.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from fmjax.config import Reading
from fmjax.errors import InputError
from fmjax.io.cells import is_missing
from fmjax.io.locations import DataFile
from fmjax.io.table import fold, positions

SEPARATORS = ["\t", ";", ",", "::", "|", " "]  # a tie goes to the earlier one
UNIT = "\x1f"  # stands in for a separator that is not one ASCII character
TITLE_ROWS = 20  # at most
MAX_COLUMNS = 100_000
MAX_ROW_BYTES = 2**22

_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_SPACES = re.compile(r'("[^"]*")| +')


class Expected(NamedTuple):
    """What the caller knows of a file before it is read.

    Attributes:
        names: columns that it must have, by name or by position.
        optional: columns that it may lack. Those are dropped in turn from `data.names` or
            from `headerless` until the names are as many as the columns.
        headerless: the names of the training file's columns, if that had no header.
        buckets: the range to hash the ids of sparse text into.
        literal: `names` are a model's, so digits among them are names and not positions.
    """

    names: Collection[str] = ()
    optional: Sequence[str] = ()
    headerless: Sequence[str] | None = None
    buckets: int | None = None
    literal: bool = False


class Dialect(NamedTuple):
    """How a line is cut into cells. `quote` is as the config's key."""

    separator: str
    quote: str | None

    @property
    def delimiter(self) -> str:
        """The one character that parsers cut at, once `respelt` has put it in."""
        mark = self.separator
        return mark if len(mark) == 1 and mark.isascii() and mark not in ' "\r\n' else UNIT

    def respelt(self, lines: Iterable[str]) -> Iterable[str]:
        if self.separator == " ":
            return (_SPACES.sub(lambda m: m[1] or UNIT, line.strip()) + "\n" for line in lines)
        if self.delimiter == UNIT:
            return (line.replace(self.separator, UNIT) for line in lines)
        return lines

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        return csv.reader(
            self.respelt(lines),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quote == "none" else csv.QUOTE_MINIMAL,
            escapechar="\\" if self.quote == "backslash" else None,
            strict=strict,
        )


class Layout(NamedTuple):
    """How to parse a file.

    Attributes:
        header: the cells of the header row, if there is one.
        skip: the number of lines above the first row of data.
        positional: the names are only positions.
    """

    file: DataFile
    encoding: str
    dialect: Dialect
    names: list[str]
    header: list[str] | None
    skip: int
    positional: bool


class _Row(NamedTuple):
    """A row that is not empty, and the line on which it ends."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def folded(self) -> set[str]:
        return set(map(fold, self.filled))


def find_layout(file: DataFile, head: list[str], reading: Reading, expected: Expected) -> Layout:
    """Decide the layout from the file's first lines, `head`."""
    wanted = {fold(name) for name in expected.names if not name.isdecimal()}
    stated = {"\\t": "\t", "tab": "\t"}.get(reading.separator or "", reading.separator)
    dialects = [Dialect(mark, reading.quote) for mark in ([stated] if stated else SEPARATORS)]
    text = "".join(head)
    cut = {dialect: _first_rows(head, dialect) for dialect in dialects if dialect.separator in text}
    dialect = max(dialects, key=lambda dialect: _fit(head, dialect, cut.get(dialect), wanted))
    rows = cut.get(dialect) or _first_rows(head, dialect)
    if not rows:
        raise InputError(f"{file.name} is empty")
    width = _usual_width(rows)
    if width > MAX_COLUMNS:
        raise InputError(f"{file.name} has {width:,} columns; the limit is {MAX_COLUMNS:,}")

    given = reading.names or expected.headerless
    try:
        if reading.header is False:
            header = None
        elif given:
            header = _header_despite_names(rows, width, given, wanted, reading.header)
        else:
            header = _header(rows, width, expected, wanted, reading.header)
    except _Unclear:
        raise InputError(
            f"{file.name}: its first row may be data or a header; set data.header to true or false"
        ) from None

    cells = header.cells if header else positions(width)
    names = [cell.strip() or str(i) for i, cell in enumerate(cells)]
    if given and not (header and _uses_names(header, given, wanted)):
        names = _fitted_names(file, given, expected.optional, len(names))
    positional = not (header or given)
    skip = header.line if header else 0
    return Layout(
        file, reading.encoding, dialect, names, header.cells if header else None, skip, positional
    )


class _Unclear(Exception):
    """The first row could as well be data as a header."""


def _header(
    rows: list[_Row], width: int, expected: Expected, wanted: set[str], stated: bool | None
) -> _Row | None:
    """The header of a file whose columns have not been named for it."""
    full = [row for row in rows[:TITLE_ROWS] if len(row.cells) >= width]
    best = None
    for row in full if wanted else ():
        rank = len(wanted & row.folded), len(row.filled) > 1  # a title may name the target too
        if rank[0] and (best is None or rank > best[0]):
            best = rank, row
        if rank == (len(wanted), True):
            break
    if best:
        return best[1]
    first = _below_titles(rows, width)
    if stated:
        return first
    names, places = set(expected.names), positions(width)
    if names and names <= {cell.strip() for cell in first.cells}:  # they are all digits
        if not names <= set(places) or (expected.literal and _has_word(first)):
            return first
        if expected.literal:
            raise _Unclear
    if not _recurs(first, rows):
        numbered = first.cells == places and width > 2
        if numbered or not any(map(_NUMBER.fullmatch, first.filled)):
            return first
    if first.cells == places and width > 1 and names.intersection(places):
        raise _Unclear
    return None


def _header_despite_names(
    rows: list[_Row], width: int, given: Sequence[str], wanted: set[str], stated: bool | None
) -> _Row | None:
    """The header of a file that was expected to have none. Only names make a row one."""
    for row in rows[:TITLE_ROWS]:
        if len(row.cells) >= width and _uses_names(row, given, wanted):
            return row
        if len(row.filled) >= width:  # a row of data, and no header lies below one
            break
    first = _below_titles(rows, width)
    if stated:
        return first
    if width > 2 and first.cells in (list(given), positions(width)) and not _recurs(first, rows):
        raise _Unclear
    if any(map(_NUMBER.fullmatch, first.filled)) or _recurs(first, rows):
        return None
    below = [row.cells for row in rows if row.line > first.line and len(row.cells) == width]
    over_numbers = any(
        not is_missing(name) and len(cells) > 1 and all(map(_NUMBER.fullmatch, cells))
        for name, *cells in zip(first.cells, *below, strict=False)
    )
    shares_a_name = bool(first.folded & set(map(fold, given)))
    if over_numbers and shares_a_name:
        return first
    if over_numbers or shares_a_name:
        raise _Unclear
    return None


def _uses_names(row: _Row, given: Sequence[str], wanted: set[str]) -> bool:
    """Whether a row is made of the given names, or holds all the wanted ones and no number."""
    found = row.folded
    if len(found) == len(row.cells) and found <= set(map(fold, given)) and _has_word(row):
        return True
    telling = len(wanted) > 1 or (wanted and len(row.cells) > len(given))
    return bool(telling) and wanted <= found and not any(map(_NUMBER.fullmatch, row.filled))


def _fitted_names(
    file: DataFile, given: Sequence[str], optional: Sequence[str], width: int
) -> list[str]:
    choices = [[n for n in given if n not in optional[:i]] for i in range(len(optional) + 1)]
    for names in choices:
        if len(names) == width:
            return names
    without = f", or {len(choices[1])} without the target" if optional else ""
    raise InputError(
        f"{file.name} has {width} columns, which go by position, but there are {len(given)} "
        f"names{without}; data.names gives others"
    )


def _below_titles(rows: list[_Row], width: int) -> _Row:
    """The first row that is too full to be a title."""
    full = (
        r for r in rows[:TITLE_ROWS] if len(r.cells) >= width and len(r.filled) >= min(width, 2)
    )
    return next(full, rows[0])


def _recurs(row: _Row, rows: list[_Row]) -> bool:
    """Whether one of the row's cells occurs again further down its column."""
    later = [other.cells for other in rows if other.line > row.line and other.cells != row.cells]
    columns = zip(row.cells, zip_longest(*later), strict=False)
    return any(cell in column and cell.strip() for cell, column in columns)


def _has_word(row: _Row) -> bool:
    return any(not (_NUMBER.fullmatch(cell) or is_missing(cell)) for cell in row.filled)


def _fit(
    head: list[str], dialect: Dialect, rows: list[_Row] | None, wanted: set[str]
) -> tuple[bool, float]:
    """(whether it yields a header with a wanted name, the share of rows that have one width)."""
    if rows is None:  # the separator does not occur
        return bool(wanted and wanted <= {fold(line.strip('"\r\n')) for line in head[:1]}), 0.5
    width = _usual_width(rows)
    named = bool(wanted) and any(
        len(row.cells) >= width and wanted & row.folded for row in rows[:TITLE_ROWS]
    )
    if width == 1:
        return named, 0.5
    widths = [len(row.cells) for row in rows]
    first = widths.index(width)
    share = widths.count(width) / (len(widths) - first + (first > 0) / 2)
    return (False, 0) if dialect.separator == " " and share < 1 else (named, share)


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _first_rows(head: list[str], dialect: Dialect) -> list[_Row]:
    reader, rows = dialect.reader(head), []
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append(_Row(reader.line_num, cells))
    except csv.Error:  # another separator may do; if not, parsing names the line
        pass
    return rows
