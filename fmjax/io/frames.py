"""Tables from what is in memory: pandas, polars and Arrow frames, arrays, and dicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fmjax.errors import InputError
from fmjax.io.cells import LISTS
from fmjax.io.table import FEW, Column, Table, positions


def as_table(x: Any) -> Table:
    """A dict is one row, unless all its values are sequences; a list of dicts is several."""
    if isinstance(x, Table):
        return x
    if isinstance(x, np.ndarray):
        return _from_array(x)
    if isinstance(x, Mapping):
        if x and all(isinstance(v, LISTS) or _is_series(v) for v in x.values()):
            return _from_columns(list(x), list(x.values()))
        cells = list(x.values())
        return Table(list(map(str, x)), 1, lambda i: Column("", [cells[i]]))
    if isinstance(x, list) and x and all(isinstance(row, Mapping) for row in x):
        return _from_dicts(x)
    if hasattr(x, "iloc") and x.ndim == 2:
        table = _from_columns(x.columns, [column for _, column in x.items()])
        table.rows = len(x)
        table.positional = table.labelled = table.names == positions(len(table.names))
        return table
    if hasattr(x, "column_names"):
        from fmjax.io.arrow import from_arrow

        return from_arrow(x)
    if hasattr(x, "get_columns"):
        return _from_columns(x.columns, x.get_columns())
    try:
        array = np.asarray(x)
        numeric = array.dtype.kind not in "US" and not _rounds_integers(x, array)
        return _from_array(array if numeric else np.array(x, object))
    except ValueError as error:
        raise InputError(f"the rows are not a table: {error}") from None


def as_column(x: Any, name: str = "") -> Column:
    """From a series, an array or a list."""
    if isinstance(x, Column):
        return x
    if hasattr(x, "to_arrow") or hasattr(x, "to_pylist"):
        import pyarrow as pa

        from fmjax.io.arrow import arrow_column

        column = arrow_column(pa.chunked_array(x) if hasattr(x, "to_arrow") else x)
        column.name = name
        return column
    dtype = getattr(x, "dtype", None)
    if getattr(x, "ndim", 1) > 1:  # a vector in each row
        return Column(name, list(np.asarray(x)))
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        return Column(name, np.asarray(x, np.float32 if dtype == np.float16 else None))
    if isinstance(dtype, np.dtype) and dtype.kind == "m":
        return Column(name, np.asarray(x) / np.timedelta64(1, "s"))
    if isinstance(dtype, np.dtype) and dtype.kind == "c":
        raise InputError("Complex data not supported")
    if len(x) <= FEW:
        return Column(name, list(x))
    if dtype is None and set(map(type, x)) - {type(None)} == {float}:
        return Column(name, np.array(x, np.float64))
    import pandas as pd

    try:
        cells = pd.Series(x, dtype=object) if dtype is None else x
        # An index of the values would take longer to make than a short column takes to code.
        plain = isinstance(dtype, np.dtype | None)
        codes, values = pd.factorize(cells if plain else getattr(cells, "array", cells))
    except TypeError, NotImplementedError:  # lists cannot be hashed
        return Column(name, x.tolist() if hasattr(x, "tolist") else list(x))
    distinct = list(values) if values.dtype.kind == "M" else values.tolist()
    if codes.min() < 0:
        codes[codes < 0] = len(distinct)
        distinct.append(None)
    return Column(name, distinct, codes)


def _is_series(x: Any) -> bool:
    return hasattr(x, "to_numpy") and hasattr(x, "__len__")


def _is_categorical(x: Any) -> bool:
    """Whether a pandas, polars or Arrow series has a categorical type."""
    kind = x.dtype if hasattr(x, "dtype") else getattr(x, "type", None)
    return type(kind).__name__ in ("CategoricalDtype", "Categorical", "Enum", "DictionaryType")


def _rounds_integers(rows: Any, array: np.ndarray) -> bool:
    """Whether long integers in a list of rows lost digits on becoming an array of floats."""
    return isinstance(rows, list) and array.dtype.kind == "f" and bool((abs(array) > 2**53).any())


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


def _from_columns(labels: Any, columns: list[Any]) -> Table:
    names = list(map(str, labels))
    if len(lengths := set(map(len, columns))) > 1:
        raise InputError(f"the columns have different lengths: {sorted(lengths)}")
    categorical = [n for n, column in zip(names, columns, strict=True) if _is_categorical(column)]
    rows = max(lengths, default=0)
    return Table(names, rows, lambda i: as_column(columns[i]), categorical=categorical)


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
