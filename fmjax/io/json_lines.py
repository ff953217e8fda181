"""JSON lines: an object for each row. A key that only some rows lack is missing in those.

Arrow's reader is not used, as it rounds long ids to floats and moves times to UTC.
"""

import json
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from typing import Any

import msgspec

from fmjax.errors import InputError
from fmjax.io.frames import as_column
from fmjax.io.locations import DataFile
from fmjax.io.streams import open_text
from fmjax.io.table import Column, Table

CHARACTERS_PER_CELL = 4  # far fewer than there are, as a row of Python objects is large
_DECODER = msgspec.json.Decoder(dict[str, Any])


def read_json_lines(file: DataFile, encoding: str, cells: int | None) -> Iterator[Table]:
    """In parts of at most about `cells` cells, or whole. Every part has all the file's keys."""
    size = cells * CHARACTERS_PER_CELL if cells else -1
    keys = None
    if cells:
        keys = _keys(chain.from_iterable(_blocks(file, encoding, size)))
    first = 0
    for rows in _blocks(file, encoding, size):
        yield _as_table(file, encoding, rows, keys or _keys(rows), first)
        first += len(rows)


def _keys(rows: Any) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _as_table(file: DataFile, encoding: str, rows: list[Any], keys: list[str], first: int) -> Table:
    def place(row: int) -> str:
        with open_text(file, encoding) as text:
            numbers = (number for number, line in enumerate(text, 1) if line.strip())
            return f"{file.name}:{next(islice(numbers, first + row, None), 0)}"

    @cache
    def load(position: int) -> Column:
        key = keys[position]
        column = as_column([row.get(key) for row in rows])
        column.place = place
        return column

    return Table(keys, len(rows), load, file.name)


def _blocks(file: DataFile, encoding: str, size: int) -> Iterator[list[dict[str, Any]]]:
    with open_text(file, encoding) as text:
        above = 0
        while lines := text.readlines(size):
            try:
                yield _DECODER.decode_lines("".join(lines))
            except msgspec.DecodeError:  # Python writes NaN, which only its own parser reads
                numbered = enumerate(lines, above + 1)
                yield [_row(file, number, line) for number, line in numbered if line.strip()]
            above += len(lines)


def _row(file: DataFile, number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(row := json.loads(line), dict):
            return row
        cause = "it is not an object"
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", str(error))
    raise InputError(f"{file.name}:{number}: JSON lines have one object on each line; {cause}")
