"""One door for all input: a path, a frame, an array, a sparse matrix or a dict."""

import glob
import gzip
import os
import re
from collections.abc import Collection, Iterator
from functools import partial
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
LARGE = 500_000_000  # bytes
CHUNK_CELLS = 2**22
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


def files(name: Any) -> list[Path]:
    """A file, or in order the files of a folder or a glob."""
    path = bundled.locate(os.fspath(name))
    if path.is_dir():
        found = [
            p for p in path.rglob("*") if not any(n[0] in "._" for n in p.relative_to(path).parts)
        ]
    elif path.exists() or not re.search(r"[*?\[]", str(path)):
        return [path]
    else:
        found = list(map(Path, glob.glob(str(path), recursive=True)))
    if not (found := sorted(filter(Path.is_file, found))):
        raise InputError(f"{name} matches no file")
    return found


def is_large(name: Any) -> bool:
    """Too large to read whole. Compressed files count for several times their size."""
    total = 0
    for path in files(name):
        with path.open("rb") as file:
            packed = file.read(4).startswith((b"PAR1", b"\x1f\x8b"))
        total += path.stat().st_size * (5 if packed else 1)
    return total > LARGE


def read(name: Any, reading: Reading, wanted: Collection[str], buckets: int | None) -> Source:
    """A whole file: see `stream`."""
    [source] = stream(bundled.locate(os.fspath(name)), reading, wanted, buckets, whole=True)
    return source


def stream(
    path: Path, reading: Reading, wanted: Collection[str], buckets: int | None, whole: bool
) -> Iterator[Source]:
    """Read Parquet, delimited text or sparse text, gzipped or not, whatever its extension.

    Args:
        wanted: names of columns, by which the header is known.
        buckets: the range to hash the ids of sparse text into.
        whole: as one source, and not as one or more of a few million cells each.
    """
    cells = None if whole else CHUNK_CELLS
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _read_parquet(path, cells)
    if magic in _OTHER_FORMATS:
        raise InputError(f"{path} is {_OTHER_FORMATS[magic]}; save it as CSV or Parquet")
    with open_text(path, reading.encoding) as text:
        head = list(islice(text, HEAD))
    if any("\0" in line for line in head):
        raise InputError(f'{path} holds zero bytes; if it is UTF-16, set data.encoding="utf-16"')
    from fmjax.data.sparse_text import looks_sparse, read_sparse

    if reading.separator is None and looks_sparse(head):
        return read_sparse(path, buckets, cells)
    from fmjax.data.delimited import find_layout, read_delimited

    return read_delimited(find_layout(path, head, reading, wanted), cells)


def _read_parquet(path: Path, cells: int | None) -> Iterator[Table]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with open_bytes(path) as file:
            source = pa.BufferReader(file.read()) if isinstance(file, gzip.GzipFile) else file
            opened = parquet.ParquetFile(source, pre_buffer=False, buffer_size=2**20)
            first = 0
            names = [n for n in opened.schema_arrow.names if not n.startswith("__index_level_")]
            if cells and opened.metadata.num_rows:
                parts = opened.iter_batches(max(cells // max(len(names), 1), 1), columns=names)
            else:
                parts = [opened.read(names)]
            for part in parts:
                yield from_arrow(part, str(path), partial(_parquet_row, path, first))
                first += part.num_rows
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged Parquet: {str(error).splitlines()[0]}") from None


def _parquet_row(path: Path, first: int, row: int) -> str:
    return f"{path}, row {first + row}"
