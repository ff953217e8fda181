"""Write results in the format that the file's name asks for. Users' text stays text."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fmjax.errors import InputError
from fmjax.files import atomic
from fmjax.io.cells import token
from fmjax.io.frames import as_column
from fmjax.io.locations import STDIN
from fmjax.io.table import Column
from fmjax.machine import available_cores

Columns = Mapping[str, Any]  # each an array, a list or a `Column`
LINES = 2**15  # that a thread formats at a time

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_FORMATS = {".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_FORMATS |= {".pq": "parquet", ".feather": "feather", ".arrow": "feather", ".ipc": "feather"}
_NOT_WRITTEN = ".json .xlsx .xls .ods .zip .xz .7z .tar .npy .npz .pkl .pickle .h5 .orc .avro .db"
_NUMBER = r"[-+]?[\d.,]*([eE][-+]?\d+)?"
_HARMLESS = re.compile(rf"@?[\w-]+|{_NUMBER}")  # a plain id, or a number


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe stops that."""
    risky = text.lstrip(" ").startswith(tuple("=+-@\t\r")) and not _HARMLESS.fullmatch(text)
    return "'" + text if risky else text


def output_format(path: Path | None) -> str:
    """One of csv, tsv, jsonl, parquet and feather. A name that says nothing gets CSV."""
    if path is None:
        return "csv"
    suffix = (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()
    if suffix in _NOT_WRITTEN.split():
        raise InputError(
            f"{path}: fmjax does not write {suffix} files; name it .csv, .tsv, .jsonl (each "
            "perhaps with .gz, .bz2 or .zst), .parquet or .feather"
        )
    return _FORMATS.get(suffix, "csv")


@contextmanager
def table_writer(path: Path | None) -> Iterator[Callable[[Columns], None]]:
    """Yield a function that writes some rows. The file appears when the block finishes."""
    kind = output_format(path)
    with output_file(path) as file, ExitStack() as stack:
        schema: Any = None
        writer: Any = None

        def write(columns: Columns) -> None:
            nonlocal schema, writer
            if kind == "jsonl":
                file.write(_json_lines(columns))
            elif kind in ("csv", "tsv"):
                file.write(_delimited(columns, "," if kind == "csv" else "\t", schema is None))
                schema = list(columns)
            else:
                table = _typed_table(columns, schema, path)
                if schema is None:
                    schema = table.schema
                    writer = stack.enter_context(_binary_writer(kind, file, schema))
                writer.write_table(table)

        yield write


def write_table(columns: Columns, path: Path | None) -> None:
    """Write all the rows at once; to standard output if there is no path."""
    with table_writer(path) as write:
        write(columns)


def write_frame(frame: Any, path: Path | None) -> None:
    write_table({str(name): as_column(column) for name, column in frame.items()}, path)


@contextmanager
def output_file(path: Path | None) -> Iterator[Any]:
    """A binary file that is written atomically, and compressed if its name says so."""
    if path is None or str(path) == STDIN:
        sys.stdout.flush()
        yield sys.stdout.buffer
    elif path.exists() and not path.is_file():  # such as /dev/stdout
        with path.open("wb") as file:
            yield file
    else:
        codec = _CODECS.get(path.suffix.lower())
        with atomic(path) as scratch, pa.output_stream(scratch.open("wb"), codec) as file:
            yield file


def _binary_writer(kind: str, file: Any, schema: Any) -> Any:
    from pyarrow import parquet

    return (
        parquet.ParquetWriter(file, schema) if kind == "parquet" else pa.ipc.new_file(file, schema)
    )


def _as_column(values: Any) -> Column:
    if isinstance(values, Column):
        return values
    array = np.asarray(values, object) if isinstance(values, list) else np.asarray(values)
    return Column("", array if array.dtype.kind in "iuf" else array.tolist())


def _to_arrow(values: Any, convert: Callable[[list[Any]], Any]) -> Any:
    """An Arrow array with a value for each row. `convert` makes one of a list of values."""
    column = _as_column(values)
    if isinstance(column.values, list):
        array = convert(column.values)
    else:
        array = pa.array(column.values, from_pandas=True)
    return array if column.codes is None else array.take(column.codes)


def _typed(values: list[Any]) -> Any:
    """In the values' own type if Arrow has one for them all, and otherwise as text."""
    try:
        array = pa.array(values, from_pandas=True)
        return array.cast(pa.string()) if pa.types.is_null(array.type) else array
    except pa.ArrowException, OverflowError:
        return pa.array([None if value is None else token(value) for value in values], pa.string())


def _typed_table(columns: Columns, schema: Any, path: Path | None) -> Any:
    table = pa.table([_to_arrow(values, _typed) for values in columns.values()], list(columns))
    try:
        return table if schema is None else table.cast(schema)
    except pa.ArrowException as error:
        raise InputError(f"{path}: a kept column changes its type ({error}); write CSV") from None


def _json_lines(columns: Columns) -> bytes:
    def cells(values: Any) -> list[Any]:
        column = _as_column(values)
        plain = column.values if isinstance(column.values, list) else column.values.tolist()
        return plain if column.codes is None else [plain[i] for i in column.codes.tolist()]

    names, rows = list(columns), zip(*map(cells, columns.values()), strict=True)
    encoder = msgspec.json.Encoder(
        enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else token(value) or None
    )
    return encoder.encode_lines([dict(zip(names, row, strict=True)) for row in rows])


def _delimited(columns: Columns, delimiter: str, header: bool) -> bytes:
    def texts(values: list[Any]) -> Any:
        return pa.array([inert(v if isinstance(v, str) else token(v)) for v in values], pa.string())

    table = pa.table([_to_arrow(values, texts) for values in columns.values()], list(columns))
    special = f'["{delimiter}\r\n]'
    quoted = any(
        pc.any(pc.match_substring_regex(column, special)).as_py()
        for column in table.columns
        if pa.types.is_string(column.type)
    )
    options = csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="needed" if quoted else "none"
    )

    def lines(first: int) -> Any:
        out = pa.BufferOutputStream()
        csv.write_csv(table.slice(first, LINES), out, options)
        return out.getvalue()

    names = [inert(name) for name in columns]
    names = ['"' + n.replace('"', '""') + '"' if re.search(special, n) else n for n in names]
    with ThreadPoolExecutor(available_cores()) as pool:
        body = pool.map(lines, range(0, len(table), LINES))
        return b"".join([(delimiter.join(names) + "\n").encode() * header, *body])
