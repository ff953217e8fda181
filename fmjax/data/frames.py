"""Tables from what is in memory: pandas, polars and Arrow frames, arrays, and dicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fmjax.data.table import FEW, Column, Place, Table, arrow_parts, positions, row_number
from fmjax.data.values import LISTS
from fmjax.errors import InputError


def as_table(x: Any) -> Table:
    """A dict is one row, unless all its values are sequences; a list of dicts is several."""
    if isinstance(x, Table):
        return x
    if isinstance(x, np.ndarray):
        return _from_array(x)
    if isinstance(x, Mapping):
        if x and all(isinstance(v, LISTS) or hasattr(v, "to_numpy") for v in x.values()):
            return _from_columns(x)
        x = [x]
    if isinstance(x, list) and x and all(isinstance(row, Mapping) for row in x):
        return _from_dicts(x)
    if hasattr(x, "column_names"):
        return from_arrow(x)
    if hasattr(x, "iloc") and x.ndim == 2:
        names = [str(name) for name in x.columns]
        positional = names == positions(len(names))
        series = [column for _, column in x.items()]
        table = Table(
            names, len(x), lambda i: as_column(series[i], names[i]), positional=positional
        )
        table.categorical = [
            n for n, t in zip(names, series, strict=True) if t.dtype.name == "category"
        ]
        return table
    if hasattr(x, "get_columns"):
        return _from_columns({series.name: series for series in x.get_columns()})
    try:
        array = np.asarray(x)
        return _from_array(np.array(x, object) if array.dtype.kind in "US" else array)
    except ValueError as error:
        raise InputError(f"the rows are not a table: {error}") from None


def from_arrow(table: Any, source: str = "the data", place: Place = row_number) -> Table:
    def load(i: int) -> Column:
        return Column("", *arrow_parts(table.column(i)), place)

    return Table(table.column_names, table.num_rows, load, source)


def as_column(x: Any, name: str = "") -> Column:
    """From a series, an array or a list."""
    if isinstance(x, Column):
        return x
    if hasattr(x, "to_arrow") or hasattr(x, "to_pylist"):
        import pyarrow as pa

        column = Column(name, *arrow_parts(pa.chunked_array(x) if hasattr(x, "to_arrow") else x))
        return column if column.codes is None else _without_unused(column)
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        return Column(name, np.asarray(x, np.float32 if dtype == np.float16 else None))
    if isinstance(dtype, np.dtype) and dtype.kind == "m":
        return Column(name, np.asarray(x) / np.timedelta64(1, "s"))
    if isinstance(dtype, np.dtype) and dtype.kind == "c":
        raise InputError("Complex data not supported")
    if len(x) <= FEW:
        return Column(name, list(x))
    import pandas as pd

    try:
        cells = pd.Series(x, dtype=object) if dtype is None else x
        # An index of the values would take longer to make than a short column takes to code.
        codes, values = pd.factorize(cells if isinstance(dtype, np.dtype | None) else cells.array)
    except (TypeError, NotImplementedError):  # lists cannot be hashed
        return Column(name, list(x))
    distinct = list(values) if values.dtype.kind == "M" else values.tolist()
    if codes.min() < 0:
        codes[codes < 0] = len(distinct)
        distinct.append(None)
    return Column(name, distinct, codes)


def _without_unused(column: Column) -> Column:
    return column if column.counts().all() else column.take(np.arange(len(column)))


def _from_array(x: np.ndarray) -> Table:
    if x.ndim != 2:
        raise InputError(
            f"X must be [rows, columns], not {list(x.shape)}. Reshape your data with "
            "X.reshape(1, -1) if it is one row, or X.reshape(-1, 1) if it is one column"
        )
    x = np.asarray(x)
    table = Table(positions(x.shape[1]), len(x), lambda i: as_column(x[:, i]), "X", True)
    table.matrix = x if x.dtype.kind == "f" else None
    return table


def _from_columns(columns: Mapping[Any, Any]) -> Table:
    values = list(columns.values())
    if len(lengths := {len(v) for v in values}) > 1:
        raise InputError(f"the columns have different lengths: {sorted(lengths)}")
    return Table(list(map(str, columns)), max(lengths, default=0), lambda i: as_column(values[i]))


def _from_dicts(rows: list[Mapping[Any, Any]]) -> Table:
    keys = list(dict.fromkeys(key for row in rows for key in row))

    def load(i: int) -> Column:
        try:
            return as_column([row[keys[i]] for row in rows])
        except KeyError:
            at = next(r for r, row in enumerate(rows) if keys[i] not in row)
            raise InputError(f"row {at} has no column {keys[i]}; None means missing") from None

    return Table(list(map(str, keys)), len(rows), load)


def to_frame(table: Table) -> Any:
    """A pandas frame of the values as they were read."""
    import pandas as pd

    return pd.DataFrame({name: to_array(table[name]) for name in table.names})


def to_array(column: Column) -> Any:
    """A pandas array with a value for each row."""
    import pandas as pd

    values = pd.Series(column.values)
    array = values.to_numpy() if values.dtype.kind in "iufb" else values.array
    return array if column.codes is None else array.take(column.codes)
