"""Rows of feature ids and values: `Rows` for a data set on the host, `Batch` for one step.

JAX clamps, wraps or truncates a bad id without a word, so every `Rows` is checked here, once.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fmjax.arrays import finite_floats
from fmjax.errors import InputError

MAX_FEATURES = 2**31 - 1


class Batch(NamedTuple):
    """The input of one training step.

    Attributes:
        ids: [rows, m] global feature ids, or None for dense input.
        values: [rows, m], where 0 is padding; None means all ones. Dense input is [rows, n].
        y: [rows] targets.
        weight: [rows] sample weights, or None for ones.
        fields: [rows, m] the field of each entry, or None if each column is a field.
    """

    ids: Any
    values: Any
    y: Any
    weight: Any = None
    fields: Any = None


def field_offsets(dims: Sequence[int] | np.ndarray) -> np.ndarray:
    """Compute each field's first global id. A global id is the local id plus this offset.

    Args:
        dims: [fields], the number of ids in each field.

    Returns:
        An int32 array of shape [fields].

    Examples:
        >>> fmjax.field_offsets([3, 4, 2]).tolist()
        [0, 3, 7]
    """
    sizes = np.asarray(dims)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 1).any():
        raise InputError(f"field sizes must be a list of positive integers, not {dims}")
    _check_size(int(sizes.sum(dtype=np.float64)))
    return (np.cumsum(sizes) - sizes).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Rows:
    """Checked sparse rows. Build them with `from_fields`, `from_ids` or `from_sparse`.

    Attributes:
        ids: int32 global ids, in one of two layouts. Columns: [rows, m], and every id of a column
            is below every id of the next. Ragged: flat, and ascending within each row.
        values: in the shape of `ids`, where 0 is padding; None means all ones. They are float32,
            unless the rows were built with `dtype=np.float64`, for float64 parameters.
        starts: int64 [rows + 1], where each ragged row begins; None for columns.
        features: the number of features; every id is below it.
        fields: int32 [features], the field of each feature; None if each column is a field.
    """

    ids: np.ndarray
    values: np.ndarray | None
    starts: np.ndarray | None
    features: int
    fields: np.ndarray | None = None

    @classmethod
    def from_fields(
        cls,
        ids: ArrayLike,
        dims: Sequence[int] | np.ndarray,
        values: ArrayLike | None = None,
        *,
        dtype: Any = np.float32,
    ) -> Rows:
        """Build rows that have one id in each field.

        Args:
            ids: [rows, fields] integers, each counted from 0 within its field.
            dims: [fields], the number of ids in each field.
            values: [rows, fields], or None for ones.
            dtype: the float type of the values.

        Returns:
            `Rows` with global ids.

        Examples:
            >>> fmjax.Rows.from_fields([[0, 1], [2, 0]], dims=[3, 2]).ids.tolist()
            [[0, 4], [2, 3]]
        """
        offsets, local = field_offsets(dims), _integer_matrix(ids)
        if local.shape[1] != len(offsets):
            raise InputError(f"ids have {local.shape[1]} columns for {len(offsets)} fields")
        _check_range(local, np.asarray(dims))
        shifted = np.add(local, offsets, dtype=np.int32, casting="unsafe", order="C")
        return cls(shifted, _values(values, local.shape, dtype), None, int(np.sum(dims)))

    @classmethod
    def from_ids(
        cls,
        ids: ArrayLike,
        values: ArrayLike | None = None,
        *,
        features: int,
        dtype: Any = np.float32,
    ) -> Rows:
        """Build rows from global ids. The values of an id that is repeated in a row are summed.

        Args:
            ids: [rows, m] integers from 0 to `features` − 1.
            values: [rows, m], where 0 is padding; or None for ones.
            features: the number of features.
            dtype: the float type of the values.

        Returns:
            The checked `Rows`.
        """
        _check_size(features)
        matrix = _integer_matrix(ids)
        low, high = _check_range(matrix, np.full(matrix.shape[1], features))
        matrix, x = np.ascontiguousarray(matrix, np.int32), _values(values, matrix.shape, dtype)
        if (high[:-1] < low[1:]).all():
            return cls(matrix, x, None, features)
        starts = np.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1]
        return _merged(matrix.ravel(), None if x is None else x.ravel(), starts, features)

    @classmethod
    def from_sparse(cls, matrix: Any, *, dtype: Any = np.float32) -> Rows:
        """Build rows from a SciPy sparse matrix, without making it dense.

        Args:
            matrix: [rows, features], in any sparse format.
            dtype: the float type of the values.

        Returns:
            The checked `Rows`.
        """
        csr = matrix.tocsr()
        return cls.from_ragged(
            csr.indices, csr.data, csr.indptr, features=csr.shape[1], dtype=dtype
        )

    @classmethod
    def from_dense(cls, matrix: np.ndarray) -> Rows:
        """From a finite float32 matrix, keeping the entries that are not zero."""
        rows, ids = np.nonzero(matrix)
        starts = np.searchsorted(rows, np.arange(len(matrix) + 1))
        return cls(ids.astype(np.int32), matrix[rows, ids], starts, matrix.shape[1])

    @classmethod
    def from_ragged(
        cls,
        ids: np.ndarray,
        values: np.ndarray | None,
        starts: np.ndarray,
        *,
        features: int,
        dtype: Any = np.float32,
    ) -> Rows:
        """Build rows from CSR arrays.

        Args:
            ids: [entries] global ids, in any order within a row.
            values: [entries], or None for ones.
            starts: [rows + 1]. Row r has the entries `starts[r]:starts[r + 1]`.
            features: the number of features.
            dtype: the float type of the values.

        Returns:
            The checked `Rows`.
        """
        _check_size(features)
        if len(starts) == 2 and _one_sound_row(ids, values, starts, features):
            x = None if values is None else values.astype(dtype)
            return cls(ids.astype(np.int32), x, starts.astype(np.int64), features)
        lengths = np.diff(starts)
        if starts[0] != 0 or starts[-1] != len(ids) or (lengths < 0).any():
            raise InputError("row starts must rise from 0 to the number of entries")
        if values is not None and len(values) == len(ids) and (values == 1).all():
            values = None
        if len(ids) and (lengths == lengths[0]).all():
            shape = len(lengths), -1
            x = None if values is None else values.reshape(shape)
            return cls.from_ids(ids.reshape(shape), x, features=features, dtype=dtype)
        if len(ids) and not 0 <= ids.min() <= ids.max() < features:
            at = np.argmax((ids < 0) | (ids >= features))
            row = np.searchsorted(starts, at, "right") - 1
            raise InputError(f"row {row}: id {ids[at]} is outside 0..{features - 1}")
        ids, x = np.ascontiguousarray(ids, np.int32), _values(values, ids.shape, dtype, starts)
        return _merged(ids, x, np.ascontiguousarray(starts, np.int64), features)

    def __len__(self) -> int:
        return len(self.ids) if self.starts is None else len(self.starts) - 1

    def __getitem__(self, index: np.ndarray | slice) -> Rows:
        """The rows picked by a slice, a mask or an array of row numbers."""
        starts, pick = None, index
        if self.starts is not None:
            first = self.starts[:-1][index]
            lengths = self.starts[1:][index] - first
            starts = np.concatenate([[0], np.cumsum(lengths)])
            pick = np.repeat(first - starts[:-1], lengths) + np.arange(starts[-1])
        values = None if self.values is None else np.ascontiguousarray(self.values[pick])
        ids = np.ascontiguousarray(self.ids[pick])
        return Rows(ids, values, starts, self.features, self.fields)

    @property
    def lengths(self) -> np.ndarray:
        """The number of entries in each row."""
        if self.starts is None:
            return np.broadcast_to(self.ids.shape[1], len(self))
        return np.diff(self.starts)

    @property
    def flat_values(self) -> np.ndarray:
        """The value of each entry, written out even if all are ones."""
        return np.ones(self.ids.size, np.float32) if self.values is None else self.values.ravel()

    def astype(self, dtype: Any) -> Rows:
        """The same rows, with values of this float type."""
        if self.values is None or self.values.dtype == dtype:
            return self
        return replace(self, values=finite_floats(self.values, "values", self.starts, dtype))

    def padded(self, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Convert the rows to rectangular arrays, as `score_sparse` takes them.

        Args:
            width: what ragged rows are padded to; by default the length of the longest.

        Returns:
            The ids and the values, both [rows, width]. Padding has the value 0.
        """
        x = self.flat_values.reshape(self.ids.shape)
        if self.starts is None:
            return self.ids, x
        lengths = self.lengths
        filled = np.arange(width or lengths.max(initial=1)) < lengths[:, None]
        ids = np.zeros(filled.shape, np.int32)
        values = np.zeros(filled.shape, x.dtype)
        ids[filled], values[filled] = self.ids, x
        return ids, values

    def to_sparse(self) -> Any:
        """Convert the rows to a SciPy matrix.

        Returns:
            A new CSR array of shape [rows, features].
        """
        from scipy.sparse import csr_array  # SciPy comes with JAX

        starts = np.append(0, np.cumsum(self.lengths))
        arrays = self.flat_values, self.ids.ravel(), starts
        csr = csr_array(arrays, shape=(len(self), self.features), copy=True)
        csr.sum_duplicates()
        csr.eliminate_zeros()
        return csr

    def fields_by_position(self) -> np.ndarray | None:
        """If every row has m features and each keeps its place, the places are fields."""
        if self.starts is None and len(self):
            firsts = _by_column(np.minimum, self.ids)[1:]
            return np.repeat(np.arange(len(firsts) + 1), np.diff([0, *firsts, self.features]))
        lengths = self.lengths
        if not self.ids.size or (lengths != lengths[0]).any():
            return None
        fields = np.zeros(self.features, np.int32)
        place = np.arange(lengths[0])
        ids = self.ids.reshape(len(self), -1)
        fields[ids] = place
        return fields if (fields[ids] == place).all() else None

    def column_fields(self) -> np.ndarray | None:
        """The field of each column; None if the rows are ragged, or a column has several."""
        if self.starts is not None:
            return None
        if self.fields is None or not len(self):
            return np.arange(self.ids.shape[1])
        if self.ids.size < self.features:
            each = self.fields[self.ids]
            return each[0] if (each == each[:1]).all() else None
        low, high = column_ranges(self.ids)
        ranges = (self.fields[first : last + 1] for first, last in zip(low, high, strict=True))
        return self.fields[low] if all((each == each[0]).all() for each in ranges) else None

    def counts(self, weight: np.ndarray | None = None) -> np.ndarray:
        """[features]: the number, or the total weight, of the rows that hold each feature."""
        total = np.zeros(self.features)
        step = max(1, len(self) * 2**18 // max(self.ids.size, 1))
        for first in range(0, len(self), step):  # in pieces, as NumPy widens the ids to int64
            part = self[first : first + step]
            amount: Any = 1.0
            if weight is not None:
                amount = np.repeat(weight[first : first + step].astype(float), part.lengths)
            if part.values is not None:
                amount = amount * (part.values.ravel() != 0)
            np.add.at(total, part.ids.ravel(), amount)
        return total


class Dataset(NamedTuple):
    """Checked rows, sparse or a dense float32 matrix, with float32 targets and optional weights.

    Where rows have an offset, `y` is [rows, 2]: the target, and what is added to the score.
    `auc_groups` has a number for each row's group, if the group AUC is wanted.
    """

    x: Any
    y: np.ndarray
    weight: np.ndarray | None = None
    auc_groups: np.ndarray | None = None

    @property
    def weights(self) -> np.ndarray:
        """`weight`, written out even if all are ones."""
        return np.ones(len(self.y), np.float32) if self.weight is None else self.weight

    @property
    def targets(self) -> np.ndarray:
        """`y` without any offsets."""
        return self.y if self.y.ndim == 1 else self.y[:, 0]

    def take(self, rows: np.ndarray | slice) -> Dataset:
        return Dataset._make(None if part is None else part[rows] for part in self)


def as_rows(x: Rows | np.ndarray) -> Rows:
    return x if isinstance(x, Rows) else Rows.from_dense(x)


def entry_count(x: Rows | np.ndarray) -> int:
    return (x.ids if isinstance(x, Rows) else x).size


def field_count(x: Rows | np.ndarray) -> int:
    """Of dense input, each column is a field. Ragged rows that show none have one."""
    if not isinstance(x, Rows):
        return int(x.shape[1])
    if x.fields is not None:
        return int(x.fields.max()) + 1
    return x.ids.shape[1] if x.starts is None else 1


def checked_input(x: Any, features: int, dtype: Any = np.float32) -> Rows | np.ndarray:
    """`Rows`, a SciPy sparse matrix or a dense matrix, checked against a model's size."""
    if hasattr(x, "tocsr"):
        x = Rows.from_sparse(x, dtype=dtype)
    elif isinstance(x, Rows):
        x = x.astype(dtype)
    else:
        if np.ndim(x) != 2:
            raise InputError(f"dense input must be [rows, features], not {list(np.shape(x))}")
        x = finite_floats(x, "x", None, dtype)
    found = x.features if isinstance(x, Rows) else x.shape[1]
    if found != features:
        hint = "" if isinstance(x, Rows) else "; if these are ids, use fmjax.Rows.from_ids"
        raise InputError(f"the data has {found} features and the model has {features}{hint}")
    return x


def column_ranges(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest id of each column."""
    return _by_column(np.minimum, ids), _by_column(np.maximum, ids)


def _by_column(extreme: np.ufunc, ids: np.ndarray) -> np.ndarray:
    rows, width = ids.shape
    if not ids.size:
        return np.arange(width)
    if rows < 4096 or not ids.flags.c_contiguous:
        return extreme.reduce(ids)
    # NumPy reduces long rows several times faster than short ones, so lay 64 rows end to end.
    wide = extreme.reduce(ids[: rows // 64 * 64].reshape(-1, 64 * width))
    return extreme.reduce(extreme(wide.reshape(64, width), ids[-64:]))


def _one_sound_row(ids: Any, values: Any, starts: Any, features: int) -> bool:
    """Serving scores one row at a time, and plain Python checks that sooner than NumPy."""
    if ids.size > 200 or starts.tolist() != [0, ids.size]:
        return False
    found = [-1, *ids.tolist(), features]
    finite = values is None or (values.shape == ids.shape and sum(map(abs, values.tolist())) < 1e38)
    return finite and all(map(operator.lt, found, found[1:], strict=False))


def _check_size(features: int) -> None:
    if not 0 < features <= MAX_FEATURES:
        raise InputError(f"{features:,} features: the range is 1..{MAX_FEATURES:,}; hash the ids")


def _integer_matrix(ids: ArrayLike) -> np.ndarray:
    matrix = np.asarray(ids)
    if matrix.ndim != 2 or matrix.dtype.kind not in "iu":
        raise InputError(f"ids must be [rows, m] integers, not {matrix.dtype}{list(matrix.shape)}")
    return matrix


def _check_range(ids: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = column_ranges(ids)
    if ids.size and ((low < 0) | (high >= sizes)).any():
        r, c = np.argwhere((ids < 0) | (ids >= sizes))[0]
        raise InputError(f"row {r}, column {c}: id {ids[r, c]} is outside 0..{sizes[c] - 1}")
    return low, high


def _values(
    values: ArrayLike | None, shape: tuple[int, ...], dtype: Any, starts: np.ndarray | None = None
) -> np.ndarray | None:
    if values is None:
        return None
    if np.shape(values) != shape:
        raise InputError(f"values have shape {np.shape(values)} but ids have shape {shape}")
    return finite_floats(values, "values", starts, dtype)


def _merged(ids: np.ndarray, values: np.ndarray | None, starts: np.ndarray, features: int) -> Rows:
    """Ragged rows with ascending, distinct ids; a repeat would interact with itself."""
    rising = np.ones(len(ids) + 1, bool)
    np.greater(ids[1:], ids[:-1], out=rising[1:-1])
    rising[starts] = True
    rows = Rows(ids, values, starts, features)
    return (
        rows if rising.all() else Rows.from_sparse(rows.to_sparse(), dtype=rows.flat_values.dtype)
    )
