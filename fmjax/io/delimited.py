"""CSV and its relatives, through Arrow. Each cell is read as text, and no line is lost."""

import codecs
import csv
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fmjax.errors import InputError
from fmjax.io.arrow import grouped
from fmjax.io.layout import MAX_ROW_BYTES, UNIT, Layout
from fmjax.io.streams import compression, open_bytes, open_text
from fmjax.io.table import Column, Notation, Table, positions

BLOCK = MAX_ROW_BYTES  # bytes parsed at a time
_TEXT = pa.dictionary(pa.int32(), pa.string())
_NO_QUOTES = 'if quotes are plain text in this file, set data.quote="none"'


def read_delimited(layout: Layout, cells: int | None) -> Iterator[Table]:
    """In parts of about `cells` cells, or whole. A row of empty cells is a row."""
    if not next(_records(layout), None):
        yield _as_table(layout, [], 0)
        return
    check_rows = cache(partial(_check_rows, layout))
    first = 0
    try:
        with _body(layout) as body:
            options = _options(layout)
            if cells:
                parts: Any = map(
                    pa.Table.from_batches, grouped(arrow_csv.open_csv(body, *options), cells)
                )
            else:
                parts = [arrow_csv.read_csv(body, *options)]
            for part in parts:
                columns = [column.combine_chunks() for column in part.columns]
                if any(_may_be_misquoted(column.dictionary, layout) for column in columns):
                    check_rows()
                yield _without_repeated_headers(layout, columns, _as_table(layout, columns, first))
                first += part.num_rows
    except pa.ArrowInvalid as error:
        check_rows()
        raise InputError(f"{layout.file.name}: {str(error).splitlines()[0][:200]}") from None


def _options(layout: Layout) -> tuple[Any, Any, Any]:
    names, dialect = positions(len(layout.names)), layout.dialect
    block = BLOCK
    if not compression(layout.file):  # a small file as two blocks, for two threads
        block = min(max(layout.file.path.stat().st_size // 2 + 1, 2**18, 64 * len(names)), BLOCK)
    blank = dialect.delimiter + " \t\x1a"
    parse = arrow_csv.ParseOptions(
        delimiter=dialect.delimiter,
        quote_char=dialect.quote != "none" and '"',
        escape_char=dialect.quote == "backslash" and "\\",
        newlines_in_values=True,
        ignore_empty_lines=len(names) > 1,  # in a file of one column, it is an empty cell
        invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
    )
    convert = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, _TEXT))
    return arrow_csv.ReadOptions(column_names=names, block_size=block), parse, convert


@contextmanager
def _body(layout: Layout) -> Iterator[Any]:
    """The rows as UTF-8 bytes with a separator of one character."""
    with open_text(layout.file, layout.encoding) as text:
        above = "".join(islice(text, layout.skip))
        is_utf8 = codecs.lookup(layout.encoding).name.startswith("utf-8")
        if not is_utf8 or layout.dialect.delimiter == UNIT:
            with tempfile.TemporaryFile() as copy:  # on disk, as the file may outgrow memory
                while lines := text.readlines(BLOCK):
                    copy.write("".join(layout.dialect.respelt(lines)).encode())
                copy.seek(0)
                yield copy
            return
    with open_bytes(layout.file) as stream:
        stream.read(len(above.encode()))
        yield stream


def _as_table(layout: Layout, columns: list[Any], first: int) -> Table:
    def place(row: int) -> str:
        line, _ = next(islice(_records(layout), first + row, None), (0, None))
        return f"{layout.file.name}:{line}"

    @cache
    def load(position: int) -> Column:
        if not columns:
            return Column("", [])
        coded = columns[position]
        return Column("", coded.dictionary.to_pylist(), np.from_dlpack(coded.indices), place)

    return Table(
        layout.names,
        len(columns[0]) if columns else 0,
        load,
        layout.file.name,
        layout.positional,
        text=True,
        notation=Notation(separator=layout.dialect.separator),
    )


def _without_repeated_headers(layout: Layout, columns: list[Any], table: Table) -> Table:
    """Files that were joined end to end keep their headers among the rows."""
    if (
        layout.header is None
        or len(columns) < 2
        or not any(map(str.isalpha, "".join(layout.header)))
    ):
        return table
    repeated: Any = True
    for at in sorted(range(len(columns)), key=lambda at: len(columns[at].dictionary)):
        column, name = table.load(at), layout.header[at]
        if name not in column.values:
            return table
        repeated = repeated & (column.codes == column.values.index(name))
    return table.take(np.flatnonzero(~repeated))


def _may_be_misquoted(texts: Any, layout: Layout) -> bool:
    """Whether a cell could hold other rows, or ends as one does whose quote had a backslash."""
    content = texts.buffers()[2].to_pybytes() if len(texts) else b""
    if not (b"\n" in content or b"\r" in content or (b"\\" in content and b'"' in content)):
        return False
    cuts = pc.count_substring(texts, layout.dialect.delimiter)
    spans_rows = pc.and_(
        pc.match_substring_regex(texts, "[\r\n]"), pc.greater_equal(cuts, len(layout.names) - 1)
    )
    escaped = pc.and_(pc.match_substring(texts, "\\"), pc.ends_with(texts, '"'))
    return bool(pc.any(pc.or_(spans_rows, escaped)).as_py())


def _records(layout: Layout, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """(line, cells) for each row that Arrow gives. It is slow, and only serves to find faults."""
    width = len(layout.names)
    with open_text(layout.file, layout.encoding) as text:
        reader = layout.dialect.reader(islice(text, layout.skip, None), strict)
        line = layout.skip + 1
        try:
            for cells in reader:
                if max(len(cells), 1) == width or any(cell.strip(" \t\x1a") for cell in cells):
                    yield line, cells or [""]
                line = layout.skip + reader.line_num + 1
        except csv.Error as error:
            raise _quoting_error(layout, line, error) from None


def _quoting_error(layout: Layout, line: int, error: csv.Error) -> InputError:
    with open_text(layout.file, layout.encoding) as text:
        escaped = '\\"' in next(islice(text, line - 1, None), "")
    cause = f"a quote is not closed, or stray; {_NO_QUOTES}"
    if escaped and layout.dialect.quote != "backslash":
        cause = 'a quote follows a backslash; if that escapes it, set data.quote="backslash"'
    elif "field limit" in str(error):
        cause = f"the row is longer than {MAX_ROW_BYTES >> 20} MB, or {cause}"
    return InputError(f"{layout.file.name}:{line}: {cause}")


def _check_rows(layout: Layout) -> None:
    """Raise InputError for the first row that is malformed, or that has swallowed others.

    Two stray quotes make a well-formed cell of the lines between them. It shows in that each of
    those lines would be a whole row. In a file of few columns, where many other cells span lines,
    that is taken for chance.
    """
    width, delimiter = len(layout.names), layout.dialect.delimiter
    suspects, spanning = [], 0
    for line, cells in _records(layout, strict=True):
        if len(cells) != width:
            raise InputError(
                f"{layout.file.name}:{line}: {len(cells)} cells where {width} are expected"
                f" (separator {layout.dialect.separator!r}; data.separator sets another)"
            )
        if any("\n" in cell or "\r" in cell for cell in cells):
            lines = [part for part in delimiter.join(cells).splitlines() if part]
            whole = sum(part.count(delimiter) >= width - 1 for part in lines)
            exact = sum(part.count(delimiter) == width - 1 for part in lines)
            if whole == len(lines) > 1 and exact > len(lines) / 2:
                suspects.append((line, len(lines)))
            else:
                spanning += 1
    by_chance = len(suspects) > 2 if width == 1 else width <= 4 and spanning >= 5 * len(suspects)
    if layout.dialect.quote is None and suspects and not by_chance:
        line, count = suspects[0]
        raise InputError(
            f"{layout.file.name}:{line}: a quote opens a cell of {count} lines that each look like "
            f'a row; {_NO_QUOTES}, and if the cell is real, "double"'
        )
