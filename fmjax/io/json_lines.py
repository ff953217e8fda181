"""JSON lines: an object for each row. A key that only some rows lack is missing in those.

Arrow's reader takes the usual file, whose keys each keep one plain type. It is told those types, as
it would else round long ids to floats and move times to UTC. Any other file is read row by row.
"""

import io
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from fmjax.errors import InputError
from fmjax.io.arrow import from_arrow
from fmjax.io.frames import as_column
from fmjax.io.locations import DataFile
from fmjax.io.streams import open_text
from fmjax.io.table import Column, Table

CHARACTERS_PER_CELL = 4  # far fewer than there are, as a row of Python objects is large
HEAD = 2**13  # characters, from whose rows the keys' types are taken
PIECE = 2**22  # characters that Arrow is given at a time, of a file that is read whole
_DECODER = msgspec.json.Decoder(dict[str, Any])
_TYPES: dict[frozenset[type], Any] = {
    frozenset([str]): pa.string(),
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
}


def read_json_lines(file: DataFile, encoding: str, cells: int | None) -> Iterator[Table]:
    """In parts of at most about `cells` cells, or whole. Every part has all the file's keys."""
    size = cells * CHARACTERS_PER_CELL if cells else -1
    keys = _keys(block.names for block in _blocks(file, encoding, size)) if cells else None
    first = 0
    for block in _blocks(file, encoding, size):
        names, place = keys or block.names, partial(_place, file, encoding, first)
        yield Table(names, len(block), cache(partial(_column, block, names, place)), file.name)
        first += len(block)


def _keys(rows: Any) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _column(block: Table, names: list[str], place: Any, position: int) -> Column:
    if names[position] not in block.names:
        return Column("", [None], np.zeros(len(block), np.int32), place)
    column = block.load(block.names.index(names[position]))
    return Column("", column.values, column.codes, place)


def _place(file: DataFile, encoding: str, first: int, row: int) -> str:
    with open_text(file, encoding) as text:
        numbers = (number for number, line in enumerate(text, 1) if line.strip())
        return f"{file.name}:{next(islice(numbers, first + row, None), 0)}"


def _blocks(file: DataFile, encoding: str, size: int) -> Iterator[Table]:
    if size < 0 and (whole := _typed(_texts(file, encoding, PIECE))):
        yield whole
        return
    above = 0
    for block in _texts(file, encoding, size):
        yield (size > 0 and _typed(iter([block]))) or _row_by_row(file, block, above)
        above += (block.count("\n") or block.count("\r")) if size > 0 else 0


def _texts(file: DataFile, encoding: str, size: int) -> Iterator[str]:
    """Whole lines, about `size` characters at a time."""
    with open_text(file, encoding) as text:
        while block := text.read(size) + text.readline():
            yield block


def _typed(texts: Iterator[str]) -> Table | None:
    """None unless every row has keys and types that the first rows show."""
    first = next(texts, "")
    try:
        head = _DECODER.decode_lines(first[:HEAD].rpartition("\n")[0])
        kinds = {key: {type(row.get(key)) for row in head} - {type(None)} for key in _keys(head)}
        schema = pa.schema({key: _TYPES[frozenset(own)] for key, own in kinds.items()})
        options = arrow_json.ParseOptions(schema, unexpected_field_behavior="error")
        parse = partial(_parsed, options)
        with ThreadPoolExecutor(2) as pool:  # Arrow parses one piece while the next is decoded
            table = from_arrow(pa.concat_tables([parse(first), *pool.map(parse, texts)]))
    except msgspec.DecodeError, KeyError, RecursionError, pa.ArrowException:
        return None
    if not kinds or table.names != list(kinds):
        return None
    floats = (table.load(i).values for i, own in enumerate(kinds.values()) if float in own)
    return None if any((abs(values) >= 2**53).any() for values in floats) else table


def _parsed(options: Any, text: str) -> Any:
    return arrow_json.read_json(pa.BufferReader(text.encode()), None, options)


def _row_by_row(file: DataFile, block: str, above: int) -> Table:
    try:
        rows = _DECODER.decode_lines(block)
    except msgspec.DecodeError, RecursionError:
        # Only Python's own parser reads the NaN that it writes.
        numbered = enumerate(io.StringIO(block, newline=""), above + 1)
        rows = [_row(file, number, line) for number, line in numbered if line.strip()]
    keys = _keys(rows)
    return Table(keys, len(rows), lambda i: as_column([row.get(keys[i]) for row in rows]))


def _row(file: DataFile, number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(row := json.loads(line), dict):
            return row
        cause = "it is not an object"
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", str(error))
    raise InputError(f"{file.name}:{number}: JSON lines have one object on each line; {cause}")
