"""Tables from Arrow data, in memory or in a Parquet or Feather file.

Arrow's usual conversions import pandas, which a command can mostly do without.
"""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fmjax.errors import InputError
from fmjax.io.locations import DataFile
from fmjax.io.streams import compression, open_bytes
from fmjax.io.table import Column, Place, Table, row_number


def from_arrow(
    table: Any, source: str = "the data", place: Place = row_number, schema: Any = None
) -> Table:
    """From an Arrow table or record batch, less the unnamed index that pandas adds.

    `schema` is the file's own, if the table was read with other types.
    """
    fields = [
        (i, f)
        for i, f in enumerate(schema or table.schema)
        if not f.name.startswith("__index_level_")
    ]
    described = (table.schema.pandas_metadata or {}).get("columns", ())
    categorical = {c.get("field_name") for c in described if c.get("pandas_type") == "categorical"}

    def load(position: int) -> Column:
        index, field = fields[position]
        return arrow_column(table.column(index), place, field.metadata)

    return Table(
        [field.name for _, field in fields],
        table.num_rows,
        load,
        source,
        categorical=[
            f.name for _, f in fields if f.name in categorical or pa.types.is_dictionary(f.type)
        ],
    )


def arrow_column(array: Any, place: Place = row_number, metadata: Any = None) -> Column:
    """From an Arrow array. `metadata` is its field's, which may name an extension type."""
    if not (pa.types.is_dictionary(array.type) and len(array)):
        return Column("", *_values_and_codes(array, metadata or {}), place)
    column = Column("", *_decoded(_whole(array), metadata or {}), place)
    return column if column.counts().all() else column.take(np.arange(len(column)))


def read_parquet(file: DataFile, cells: int | None) -> Iterator[Table]:
    """In parts of about `cells` cells, or whole."""
    from pyarrow import parquet

    def batches(source: Any) -> Iterable[Any]:
        opened = parquet.ParquetFile(source, pre_buffer=False, buffer_size=2**20)
        schema = opened.schema_arrow
        if not (cells and opened.metadata.num_rows):  # text stays as coded as the file has it
            texts = [
                field.name for field in schema if field.type in (pa.string(), pa.large_string())
            ]
            coded = parquet.ParquetFile(source, metadata=opened.metadata, read_dictionary=texts)
            return [(coded.read(), schema)]
        parts = opened.iter_batches(max(cells // max(len(schema), 1), 1))
        return ((part.replace_schema_metadata(schema.metadata), schema) for part in parts)

    return _read(file, "Parquet", batches)


def read_feather(file: DataFile, cells: int | None) -> Iterator[Table]:
    """From Arrow's IPC file or stream format, in parts of about `cells` cells, or whole."""

    def batches(source: Any) -> Iterator[Any]:
        is_file = source.read_at(6, 0) == b"ARROW1"
        source.seek(0)
        opened = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        stored = map(opened.get_batch, range(opened.num_record_batches)) if is_file else opened
        for group in grouped(stored, cells):
            yield pa.Table.from_batches(group, opened.schema), opened.schema

    return _read(file, "Feather", batches)


def grouped(batches: Iterable[Any], cells: int | None) -> Iterator[list[Any]]:
    """Record batches in groups of about `cells` cells, or all in one. There is at least one."""
    group, size = list[Any](), 0
    for batch in batches:
        if cells and size >= cells:
            yield group
            group, size = [], 0
        group.append(batch)
        size += batch.num_rows * batch.num_columns
    yield group


def _read(file: DataFile, format_name: str, batches: Any) -> Iterator[Table]:
    try:
        with open_bytes(file) as stream:
            packed = compression(file)
            with pa.BufferReader(stream.read()) if packed else pa.OSFile(str(file.path)) as source:
                first = 0
                for batch, schema in batches(source):
                    yield from_arrow(batch, file.name, partial(_row_of, file.name, first), schema)
                    first += batch.num_rows
    except (pa.ArrowException, OSError, TypeError) as error:  # pandas' types raise the last
        cause = str(error).splitlines()[0]
        raise InputError(f"{file.name} is damaged {format_name}: {cause}") from None


def _row_of(name: str, first: int, row: int) -> str:
    return f"{name}, row {first + row}"


def _whole(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _values_and_codes(array: Any, metadata: dict[bytes, bytes]) -> tuple[Any, Any]:
    kind = array.type
    if not len(array) or pa.types.is_null(kind):
        return array.to_pylist(), None
    if isinstance(kind, pa.BaseExtensionType) or b"ARROW:extension:name" in metadata:
        return _extension_values(_whole(array), metadata)
    if pa.types.is_duration(kind):
        ticks = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[kind.unit]
        return np.asarray(array.cast(pa.int64()).cast(pa.float64(), safe=False)) / ticks, None
    if (pa.types.is_integer(kind) and not array.null_count) or pa.types.is_floating(kind):
        array = array.cast(pa.float32()) if kind == pa.float16() else array
        if array.null_count:
            return np.asarray(array), None
        chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
        return np.concatenate([np.from_dlpack(chunk) for chunk in chunks]), None
    if pa.types.is_nested(kind):
        floats = pa.types.is_floating(getattr(kind, "value_type", kind))
        return _float_lists(_whole(array)) if floats else array.to_pylist(), None
    return _decoded(_whole(array.dictionary_encode()), {})


def _decoded(coded: Any, metadata: dict[bytes, bytes]) -> tuple[list[Any], np.ndarray]:
    """The values and codes of a dictionary array, with None as the value of null rows."""
    dictionary = coded.dictionary
    if isinstance(dictionary.type, pa.BaseExtensionType) or b"ARROW:extension:name" in metadata:
        inner = Column("", *_extension_values(dictionary, metadata))
        values = [inner.cell(i) for i in range(len(inner))]
    else:
        values = dictionary.to_pylist()
    codes = coded.indices.cast(pa.int32())
    if codes.null_count:
        values, codes = [*values, None], codes.fill_null(len(values))
    return values, np.from_dlpack(codes)


def _float_lists(array: Any) -> list[Any]:
    """Each row as a view of one NumPy array, as an embedding is too long for Python floats."""
    flat = array.flatten().to_numpy(zero_copy_only=False)
    lengths = array.value_lengths().to_pylist()
    ends = np.cumsum([length or 0 for length in lengths]).tolist()
    return [
        None if n is None else flat[end - n : end] for n, end in zip(lengths, ends, strict=True)
    ]


def _extension_values(array: Any, metadata: dict[bytes, bytes]) -> tuple[Any, Any]:
    """pandas' periods and intervals as pandas shows them, whether or not it has been imported."""
    name = metadata.get(b"ARROW:extension:name", b"").decode()
    options = metadata.get(b"ARROW:extension:metadata", b"{}")
    if isinstance(array.type, pa.BaseExtensionType):
        name = array.type.extension_name
        if not name.startswith("pandas."):
            return array.to_pylist(), None
        array, options = array.storage, array.type.__arrow_ext_serialize__()
    values, codes = _values_and_codes(array, {})
    if name not in ("pandas.period", "pandas.interval"):
        return values, codes
    import pandas as pd

    column, options = Column("", values, codes).distinct(), json.loads(options)

    def restored(stored: Any) -> Any:
        if name == "pandas.period":
            return pd.Period(ordinal=stored, freq=options["freq"])
        ends = stored["left"], stored["right"]
        if pd.isna(ends[0]):
            return None
        typed = ends if isinstance(ends[0], int | float) else pd.Index(ends)
        return pd.Interval(*typed, options["closed"])

    return [None if value is None else restored(value) for value in column.values], column.codes
