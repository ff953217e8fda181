"""A column of fixed-length vectors, such as embeddings, as one dense field."""

import re
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fmjax.data.numbers import CELLS, CLIP
from fmjax.io.cells import LISTS, is_missing
from fmjax.io.table import Column

# Σx² of a row's vector, at most. Each entry has unit variance up to this length, and less beyond,
# so that a long embedding does not drown the other fields.
MAX_ENERGY = 8.0
_BETWEEN = str.maketrans("[](){},;|", " " * 9)
_ABBREVIATED = re.compile(r"\s*(\w+\()?\[[-+.,\seinfa\d\[\]]*?\s\.\.\.,?\s+[-\d\[in]")
CUT_SHORT = 'is a vector that "..." cut short; save it as Parquet, or as a list with tolist()'
_NUMPY_SCALAR = re.compile(r"np\.float\d+")


class Vector(msgspec.Struct, tag="vector", dict=True, eq=False):
    """A feature for each entry, with the value (x − centre) / scale; 0 if x is missing.

    Attributes:
        missing: one more feature marks the rows that have no vector, as training had some.
    """

    column: str
    centre: list[float]
    scale: list[float]
    missing: bool = False

    @property
    def size(self) -> int:
        return len(self.centre) + self.missing

    def names(self) -> list[str]:
        entries = [f"{self.column}[{i}]" for i in range(len(self.centre))]
        return entries + [f"{self.column}=(missing)"] * self.missing

    def describe(self) -> str:
        return f"vector of {len(self.centre):,} numbers"

    def encode(self, column: Column, out: np.ndarray) -> None:
        """Write the values into `out`, which is [rows, size]."""
        centre, scale, bound = self._arrays
        vectors = read_vectors(column, len(centre))
        own = out if column.codes is None else np.empty((len(vectors), self.size), np.float32)
        step = max(CELLS // len(centre), 1)
        for first in range(0, len(vectors), step):
            rows = slice(first, first + step)
            scaled = ((vectors[rows] - centre) / scale).clip(-bound, bound).astype(np.float32)
            unknown = np.isnan(scaled)
            scaled[unknown] = 0
            own[rows, : len(centre)] = scaled
            if self.missing:
                own[rows, -1] = unknown.all(1)
        if column.codes is not None:
            out[:] = column.spread(own)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, float]:
        return np.array(self.centre), np.array(self.scale), CLIP / damping(len(self.centre))


def damping(length: int) -> float:
    """What each standardised entry is further divided by."""
    return max(length / MAX_ENERGY, 1) ** 0.5


def as_vector(cell: Any) -> np.ndarray | None:
    """The numbers of a list, or of text such as `[0.1, 0.2]` or `0.1 0.2`; else None."""
    if isinstance(cell, np.ndarray) and cell.dtype.kind == "f" and cell.ndim == 1:
        return cell
    if isinstance(cell, str):
        text = _NUMPY_SCALAR.sub("", cell) if "np." in cell else cell
        cell = text.translate(_BETWEEN).replace("None", "nan").replace("null", "nan").split()
    if not isinstance(cell, LISTS) or isinstance(cell, set | frozenset):
        return None
    try:
        vector = np.array(["nan" if entry == "" else entry for entry in cell], np.float64)
    except TypeError, ValueError:
        return None
    return vector if vector.ndim == 1 else None


def is_abbreviated(cell: Any) -> bool:
    """Whether it is text such as `[0.1 0.2 ... 0.9]`, as NumPy prints a long array."""
    return isinstance(cell, str) and "..." in cell and bool(_ABBREVIATED.match(cell))


def read_vectors(column: Column, length: int) -> np.ndarray:
    """[distinct values, length] floats, with NaN for what is missing."""
    if ("vectors", length) not in column.cache:
        cells = column.values if isinstance(column.values, list) else column.values.tolist()
        matrix = _stacked(cells, length)
        matrix = _parsed(column, cells, length) if matrix is None else matrix
        if (infinite := np.isinf(matrix)).any():
            raise column.error(infinite.any(1).argmax(), "holds an infinity")
        column.cache["vectors", length] = matrix
    return column.cache["vectors", length]


def _stacked(cells: list[Any], length: int) -> np.ndarray | None:
    """The cells as a matrix, if they are all arrays of so many floats."""
    if set(map(type, cells)) != {np.ndarray}:
        return None
    try:
        matrix = np.array(cells)
    except ValueError:  # their lengths differ
        return None
    return matrix if matrix.dtype.kind == "f" and matrix.shape[1:] == (length,) else None


def _parsed(column: Column, cells: list[Any], length: int) -> np.ndarray:
    vectors, absent = [], np.full(length, np.nan, np.float32)
    for at, cell in enumerate(cells):
        vector = as_vector(cell)
        if vector is None or len(vector) != length:
            if is_abbreviated(cell):
                raise column.error(at, CUT_SHORT)
            if not (is_missing(cell) or (vector is not None and not len(vector))):
                raise column.error(at, f"is not a vector of {length:,} numbers")
            vector = absent
        vectors.append(vector)
    return np.array(vectors).reshape(-1, length)
