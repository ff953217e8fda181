"""One door for all input: a path, a frame, an array, a sparse matrix or a dict."""

import os
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

from fmjax.config import Reading
from fmjax.data import bundled
from fmjax.data.frames import as_table, from_arrow
from fmjax.data.sparse import Sparse
from fmjax.data.streams import open_bytes, open_text
from fmjax.data.table import Table
from fmjax.errors import InputError
from fmjax.rows import Rows

Source = Table | Sparse
HEAD = 200  # lines, from which a text file's format is judged
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive or a workbook", b"\xd0\xcf\x11\xe0": "a workbook"}


def as_source(
    x: Any, reading: Reading | None = None, wanted: Collection[str] = (), buckets: int | None = None
) -> Source:
    """The other arguments apply to files: see `read`."""
    if isinstance(x, Sparse):
        return x
    if isinstance(x, Rows):
        return Sparse(x)
    if hasattr(x, "tocsr"):
        if x.ndim != 2:
            raise InputError(f"a sparse X must be [rows, features], not {list(x.shape)}")
        return Sparse(Rows.from_sparse(x))
    if isinstance(x, str | os.PathLike):
        return read(x, reading or Reading(), wanted, buckets)
    return as_table(x)


def read(name: Any, reading: Reading, wanted: Collection[str], buckets: int | None) -> Source:
    """Read Parquet, delimited text or sparse text, gzipped or not, whatever its extension.

    Args:
        wanted: names of columns, by which the header is known.
        buckets: the range to hash the ids of sparse text into.
    """
    path = bundled.locate(os.fspath(name))
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _read_parquet(path)
    if magic in _OTHER_FORMATS:
        raise InputError(f"{path} is {_OTHER_FORMATS[magic]}; save it as CSV or Parquet")
    with open_text(path, reading.encoding) as text:
        head = list(islice(text, HEAD))
    if any("\0" in line for line in head):
        raise InputError(f'{path} holds zero bytes; if it is UTF-16, set data.encoding="utf-16"')
    from fmjax.data.sparse_text import looks_sparse, read_sparse

    if reading.separator is None and looks_sparse(head):
        return read_sparse(path, buckets)
    from fmjax.data.delimited import find_layout, read_delimited

    return read_delimited(find_layout(path, head, reading, wanted))


def _read_parquet(path: Path) -> Table:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with open_bytes(path) as file:
            table = parquet.ParquetFile(pa.BufferReader(file.read())).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged Parquet: {str(error).splitlines()[0]}") from None
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    return from_arrow(table, str(path), lambda row: f"{path}, row {row}")
