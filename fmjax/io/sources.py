"""The one way in for all input: a path, a frame, an array, a sparse matrix or a dict."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fmjax.config import Reading
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.io.concatenate import join_sources
from fmjax.io.formats import read_file
from fmjax.io.frames import as_table
from fmjax.io.layout import Expected
from fmjax.io.locations import DataFile, files
from fmjax.io.streams import compression
from fmjax.io.table import Column, Source, Sparse, Table
from fmjax.rows import Rows

LARGE = 500_000_000  # bytes
CHUNK_CELLS = 2**22


def is_path(x: Any) -> bool:
    return isinstance(x, str | os.PathLike)


def as_source(x: Any) -> Source:
    """Any input as a table or sparse rows. A path is read whole, with the default options."""
    if isinstance(x, Sparse):
        return x
    if isinstance(x, Rows):
        return Sparse(x.astype(np.float32))
    if hasattr(x, "tocsr"):
        if x.ndim != 2:
            raise InputError(f"a sparse X must be [rows, features], not {list(x.shape)}")
        return Sparse(Rows.from_sparse(x))
    return read(x, Reading(), Expected()) if is_path(x) else as_table(x)


def read(name: StrPath, reading: Reading, expected: Expected) -> Source:
    """All the rows of a file, glob or folder that hold anything, as one source."""
    return join_sources(list(map(without_empty_rows, read_parts(name, reading, expected, True))))


def read_parts(
    name: StrPath, reading: Reading, expected: Expected, whole: bool = False
) -> Iterator[Source]:
    """Every row of a file, glob or folder, a few million cells at a time, or a file if `whole`."""
    for file in files(name):
        yield from file_parts(file, reading, expected, whole)


def file_parts(
    file: DataFile, reading: Reading, expected: Expected, whole: bool
) -> Iterator[Source]:
    """As `read_parts`, for one file. A table gets the partition columns of its folders."""
    for part in read_file(file, reading, expected, None if whole else CHUNK_CELLS):
        if isinstance(part, Table) and file.partition:
            added = {
                key: partial(_constant, value, len(part), file.name)
                for key, value in file.partition
                if key not in part
            }
            part = replace(part.extended(added), positional=False)
        yield part


def without_empty_rows(source: Source) -> Source:
    """A row with nothing in any cell is scored, but it is never trained or evaluated on."""
    return source.without_empty_rows() if isinstance(source, Table) else source


def is_large(name: StrPath) -> bool:
    """Too large to read whole. Compressed files count for several times their size."""
    total = 0
    for file in files(name):
        packed = compression(file) is not None
        with file.path.open("rb") as stream:
            packed = packed or stream.read(4) in (b"PAR1", b"ARRO")
        total += file.path.stat().st_size * (5 if packed else 1)
    return total > LARGE


def _constant(value: Any, rows: int, file_name: str) -> Column:
    return Column("", [value] * bool(rows), np.zeros(rows, np.int32), lambda _: file_name)
