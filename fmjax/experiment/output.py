"""Write results as CSV in which users' text stays text."""

import re
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fmjax.data.frames import as_column
from fmjax.data.table import Column
from fmjax.data.values import token
from fmjax.files import atomic
from fmjax.machine import available_cores

LINES = 2**15  # that a thread formats at a time
_NUMBER = re.compile(r"[-+]?[\d.,]*([eE][-+]?\d+)?")


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe stops that."""
    risky = text.lstrip(" ").startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(text)
    return "'" + text if risky else text


def write_csv(columns: Mapping[str, Any], path: Path | None) -> None:
    """A column is an array or a `Column`."""
    write_bytes(to_csv(columns), path)


def write_frame(frame: Any, path: Path | None) -> None:
    write_csv({str(name): as_column(column) for name, column in frame.items()}, path)


def write_bytes(content: bytes, path: Path | None) -> None:
    """To standard output if there is no path."""
    with output_file(path) as file:
        file.write(content)


@contextmanager
def output_file(path: Path | None) -> Iterator[Any]:
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():  # such as /dev/stdout
        with path.open("wb") as file:
            yield file
    else:
        with atomic(path) as scratch, scratch.open("wb") as file:
            yield file


def to_csv(columns: Mapping[str, Any], header: bool = True) -> bytes:
    table = pa.table([_arrow(column) for column in columns.values()], list(columns))
    texts = [c for c in table.columns if pa.types.is_string(c.type)]
    special = any(pc.any(pc.match_substring_regex(c, '[",\r\n]')).as_py() for c in texts)
    options = csv.WriteOptions(include_header=False, quoting_style="needed" if special else "none")

    def lines(first: int) -> Any:
        out = pa.BufferOutputStream()
        csv.write_csv(table.slice(first, LINES), out, options)
        return out.getvalue()

    names = ",".join(_quoted(inert(name)) for name in columns) + "\n"
    with ThreadPoolExecutor(available_cores()) as pool:
        return b"".join([names.encode() * header, *pool.map(lines, range(0, len(table), LINES))])


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if re.search('[",\r\n]', name) else name


def _arrow(column: Any) -> Any:
    if not isinstance(column, Column):
        array = np.asarray(column)
        column = Column("", array if array.dtype.kind in "iuf" else array.tolist())
    if not isinstance(column.values, list):
        return pa.array(column.spread(column.values), from_pandas=True)
    texts = pa.array(
        [inert(v if isinstance(v, str) else token(v)) for v in column.values], pa.string()
    )
    return texts if column.codes is None else texts.take(column.codes)
