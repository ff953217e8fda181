"""CSV and its relatives. Every cell is read as text; the encoder decides what it means."""

import csv
import io
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fmjax.config import Reading
from fmjax.data.frames import from_arrow
from fmjax.data.streams import is_utf8, open_bytes, open_text
from fmjax.data.table import Table, fold, positions
from fmjax.errors import InputError

SEPARATORS = ["\t", ";", ",", "::", "|", " "]  # a tie goes to the earlier one
UNIT = "\x1f"  # stands in for a separator that is not one ASCII character
TITLE_ROWS = 20  # at most
MAX_COLUMNS = 100_000
BLOCK = 2**22  # bytes parsed at a time, and so the longest row

_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_SPACES = re.compile(r'("[^"]*")| +')


@dataclass(frozen=True)
class Layout:
    """How a file is laid out. `skip` counts the lines above the first row of data."""

    path: Path
    encoding: str
    separator: str
    names: list[str]
    positional: bool
    skip: int

    def records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """(line, cells) for each row. It is slow, and only finds the place of an error."""
        with open_text(self.path, self.encoding) as text:
            reader = _reader(islice(text, self.skip, None), self.separator, strict)
            line = 1
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield self.skip + line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                where = f"{self.path}:{self.skip + line}"
                cause = f"a quote is not closed, or stray ({error})"
                if "field limit" in str(error):
                    cause = f"the row is longer than {BLOCK >> 20} MB, or a quote is not closed"
                raise InputError(f"{where}: {cause}") from None

    def place(self, row: int) -> str:
        line, _ = next(islice(self.records(), row, None), (0, None))
        return f"{self.path}:{line}"


def find_layout(path: Path, head: list[str], reading: Reading, wanted: Collection[str]) -> Layout:
    """From the first lines. A row that holds one of the names `wanted` is the header."""
    separator = {"\\t": "\t", "tab": "\t"}.get(reading.separator or "", reading.separator)
    separator = separator or max(SEPARATORS, key=lambda s: _regularity(head, s))
    rows = _first_rows(head, separator)
    if not rows:
        raise InputError(f"{path} is empty")
    width = _usual_width([cells for _, cells in rows])
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width:,} columns; the limit is {MAX_COLUMNS:,}")
    header = None
    if reading.header is not False:
        header = _header(rows[:TITLE_ROWS], width, reading, wanted)
        by_position = any(map(str.isdecimal, wanted)) and reading.names is None
        if header is None and by_position and width > 1 and rows[0][1] == positions(width):
            raise unclear_header(path)
    skip, cells = header or (0, positions(width))
    names = [cell.strip() or str(i) for i, cell in enumerate(cells)]
    if reading.names is not None:
        if len(reading.names) != len(names):
            raise InputError(f"{path} has {len(names)} columns, but {len(reading.names)} names")
        names = list(reading.names)
    return Layout(path, reading.encoding, separator, names, not (header or reading.names), skip)


def unclear_header(path: Path) -> InputError:
    return InputError(f"{path}: its first row may be data or numbered names; set data.header")


def read_delimited(layout: Layout, cells: int | None) -> Iterator[Table]:
    """In parts of about `cells` cells, or whole."""
    with _parsing(layout) as arguments:
        if not (arguments and cells):
            yield _as_table(layout, arguments and arrow_csv.read_csv(**arguments), 0)
            return
        batches, first = list[Any](), 0
        for batch in arrow_csv.open_csv(**arguments):
            if sum(b.num_rows for b in batches) * len(layout.names) >= cells:
                yield (part := _as_table(layout, pa.Table.from_batches(batches), first))
                batches, first = [], first + len(part)
            batches.append(batch)
        yield _as_table(layout, pa.Table.from_batches(batches), first)


@contextmanager
def _parsing(layout: Layout) -> Iterator[dict[str, Any] | None]:
    """The arguments for Arrow's reader, or None if there are no rows."""
    if not next(layout.records(), None):
        yield None
        return
    names = positions(len(layout.names))
    delimiter = _delimiter(layout.separator)
    try:
        with _body(layout) as body:
            block = BLOCK
            if isinstance(body, io.BufferedReader):  # a small file as two blocks, for two threads
                block = min(max(layout.path.stat().st_size // 2 + 1, 2**18), BLOCK)
            yield {
                "input_file": body,
                "read_options": arrow_csv.ReadOptions(column_names=names, block_size=block),
                "parse_options": arrow_csv.ParseOptions(
                    delimiter=delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: (
                        "error" if row.text.strip(delimiter + " \t\x1a") else "skip"
                    ),
                ),
                "convert_options": arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string()))
                ),
            }
    except pa.ArrowInvalid as error:
        _check_rows(layout)
        raise InputError(f"{layout.path}: {str(error).splitlines()[0][:200]}") from None


@contextmanager
def _body(layout: Layout) -> Iterator[Any]:
    """The rows as UTF-8 bytes with a separator of one character."""
    with open_text(layout.path, layout.encoding) as text:
        above = "".join(islice(text, layout.skip))
        if not is_utf8(layout.encoding) or _delimiter(layout.separator) == UNIT:
            with tempfile.TemporaryFile() as copy:  # on disk, as the file may outgrow memory
                while lines := text.readlines(BLOCK):
                    copy.write("".join(_respelt(lines, layout.separator)).encode())
                copy.seek(0)
                yield copy
            return
    with open_bytes(layout.path) as file:
        file.seek(3 * (file.read(3) == b"\xef\xbb\xbf") + len(above.encode()))
        yield file


def _as_table(layout: Layout, table: Any, first: int) -> Table:
    if table is None:
        table = pa.table({name: pa.nulls(0) for name in positions(len(layout.names))})
    columns = [column.combine_chunks() for column in table.columns]
    empty = np.arange(table.num_rows)
    if table.num_rows:
        if pc.any(pc.match_substring(columns[-1].dictionary, "\n")).as_py():
            _check_rows(layout)  # an open quote in the last column swallows the rows after it
        for column in columns:
            if len(empty):
                lengths = pc.binary_length(pc.utf8_trim_whitespace(column.dictionary))
                codes: Any = np.from_dlpack(column.indices)
                empty = empty[np.from_dlpack(lengths)[codes[empty]] == 0]
        if len(empty):
            kept = np.delete(np.arange(table.num_rows), empty)
            columns = [c.take(kept).dictionary_decode().dictionary_encode() for c in columns]
    table = pa.table(columns, layout.names)
    found = from_arrow(table, str(layout.path), lambda row: layout.place(first + row))
    return replace(found, positional=layout.positional, text=True, skipped=len(empty))


def _check_rows(layout: Layout) -> None:
    for line, cells in layout.records(strict=True):
        if len(cells) != len(layout.names):
            raise InputError(
                f"{layout.path}:{line}: {len(cells)} cells where {len(layout.names)} are expected"
                f" (separator {layout.separator!r}; data.separator sets another)"
            )


def _header(
    rows: list[tuple[int, list[str]]], width: int, reading: Reading, wanted: Collection[str]
) -> tuple[int, list[str]] | None:
    names = {fold(name) for name in [*wanted, *(reading.names or ())] if not name.isdecimal()}
    for row in rows:
        if len(row[1]) >= width and names & set(map(fold, row[1])):
            return row
    if reading.names and not reading.header:
        return None
    for at, (_, cells) in enumerate(rows):
        filled = [cell for cell in cells if cell.strip()]
        if len(cells) >= width and len(filled) >= min(width, 2):  # else it is a title
            below = {
                pair for _, later in rows[at + 1 :] if later != cells for pair in enumerate(later)
            }
            recurs = any(pair in below for pair in enumerate(cells) if pair[1].strip())
            words = not recurs and not any(map(_NUMBER.fullmatch, filled))
            numbered = width > 2 and cells == positions(width) and not recurs
            return rows[at] if reading.header or numbered or words else None
    return rows[0] if reading.header else None


def _regularity(head: list[str], separator: str) -> float:
    """The share of the rows, from the first full one, that the separator cuts to one width."""
    occurs = any(separator in line for line in head)
    rows = [cells for _, cells in _first_rows(head, separator)] if occurs else []
    width = _usual_width(rows)
    if width == 1:
        return 0.5
    widths = [len(cells) for cells in rows]
    first = widths.index(width)
    share = widths.count(width) / (len(widths) - first + (first > 0) / 2)
    return 0 if separator == " " and share < 1 else share


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _first_rows(head: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """(the line on which it ends, cells) for each row that is not empty."""
    reader, rows = _reader(head, separator), []
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((reader.line_num, cells))
    except csv.Error:  # another separator may do; if not, parsing names the line
        pass
    return rows


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK))
    return csv.reader(_respelt(lines, separator), delimiter=_delimiter(separator), strict=strict)


def _delimiter(separator: str) -> str:
    simple = len(separator) == 1 and separator.isascii() and separator not in ' "\r\n'
    return separator if simple else UNIT


def _respelt(lines: Iterable[str], separator: str) -> Iterable[str]:
    if separator == " ":
        return (_SPACES.sub(lambda m: m[1] or UNIT, line.strip()) + "\n" for line in lines)
    if _delimiter(separator) == UNIT:
        return (line.replace(separator, UNIT) for line in lines)
    return lines
