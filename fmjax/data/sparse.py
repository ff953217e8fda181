"""Input that is already features, from sparse text or a matrix, and its encoder."""

from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fmjax.config import Count
from fmjax.errors import InputError
from fmjax.executors.counting import feature_counts
from fmjax.io.table import Sparse
from fmjax.rows import Rows


class Encoded(NamedTuple):
    """Rows for a model, and for each column the number of rows with a value new to the model."""

    x: Any
    unseen: dict[str, int]


class SparseEncoder(msgspec.Struct, tag="sparse", dict=True, eq=False):
    """Keeps ids as they are, and scales down features with large values.

    Attributes:
        seen: [features] bool, whether training met the feature.
        scale: [features], what each value is multiplied by, or None for 1.
        field_of: [features], where the input shows fields.
        buckets: the range that ids in text are hashed into.
    """

    seen: np.ndarray
    scale: np.ndarray | None = None
    field_of: np.ndarray | None = None
    buckets: Count | None = None

    @classmethod
    def fit(cls, data: Sparse) -> SparseEncoder:
        rows = data.rows
        seen, scale = feature_counts(rows) > 0, _scale(rows)
        fields = rows.fields_by_position() if rows.fields is None else rows.fields
        if fields is not None:
            fields = renumbered(fields)
        return cls(seen, scale, fields, data.buckets)

    @property
    def features(self) -> int:
        return len(self.seen)

    @cached_property
    def fields(self) -> np.ndarray:
        return np.zeros(self.features, np.int32) if self.field_of is None else self.field_of

    @property
    def groups(self) -> np.ndarray:
        """The features that share a penalty or a prior."""
        return self.fields

    prior_groups = groups

    @property
    def columns(self) -> list[str]:
        if self.field_of is None:
            return ["features"]
        return [f"field {i}" for i in range(self.fields.max() + 1)]

    def oov_mask(self) -> np.ndarray:
        """[features]: those that stand for unseen values."""
        return np.zeros(self.features, bool)

    def check(self) -> None:
        """For one that came from a file."""
        shapes = {a.shape for a in (self.seen, self.scale, self.field_of) if a is not None}
        kinds = [a.dtype for a in (self.seen, self.fields, self.scale) if a is not None]
        typed = kinds == [bool, np.int32, np.float32][: len(kinds)]
        if len(shapes) != 1 or self.seen.ndim != 1 or not typed or not self.features:
            raise InputError("the encoder's arrays do not match")
        if not 0 <= self.fields.min() <= self.fields.max() < self.features:
            raise InputError("the encoder's fields are out of range")

    def feature_names(self) -> list[str]:
        return [str(i) for i in range(self.features)]

    def describe(self) -> list[tuple[str, str]]:
        fields = "" if self.field_of is None else f" in {len(self.columns)} fields"
        scaled = "" if self.scale is None else f"; {np.sum(self.scale != 1):,} are scaled to ±1"
        return [("features", f"{self.features:,} ids{fields}, {self.seen.sum():,} in use{scaled}")]

    def encode(self, data: Sparse, count: bool = False) -> Encoded:
        """An id past the model's is left out. One that training never met has zero parameters."""
        rows, n = data.rows, self.features
        if data.fixed_width and rows.features != n:
            raise InputError(f"{data.source} has {rows.features} features, but the model has {n}")
        unseen = {}
        if count:
            new = ~np.append(self.seen, False)[np.minimum(rows.ids, n).ravel()]
            new &= rows.values is None or rows.values.ravel() != 0
            so_far = np.append(0, np.cumsum(new))[np.append(0, np.cumsum(rows.lengths))]
            unseen["features"] = int(np.count_nonzero(np.diff(so_far)))
        if rows.features > n:
            rows = Rows.from_sparse(rows.to_sparse()[:, :n])
        values = rows.values
        if self.scale is not None:
            values = self.scale[rows.ids] if values is None else values * self.scale[rows.ids]
        return Encoded(Rows(rows.ids, values, rows.starts, n, self.fields), unseen)

    def merged(self, other: SparseEncoder) -> SparseEncoder:
        """As if fitted on the rows of both."""
        n = max(self.features, other.features)
        mine, theirs = (np.pad(e.seen, (0, n - e.features)) for e in (self, other))
        scale = fields = None
        if self.scale is not None or other.scale is not None:
            scale = np.minimum(*(_filled(e.scale, n, np.float32(1)) for e in (self, other)))
        if self.field_of is not None and other.field_of is not None:
            a, b = (_filled(e.field_of, n, e.fields[-1]) for e in (self, other))
            fields = np.where(mine | ~theirs, a, b)
        return SparseEncoder(mine | theirs, scale, fields, self.buckets)

    def grown(self, data: Sparse) -> tuple[SparseEncoder, np.ndarray]:
        """With the new features of `data`; and the old feature for each new one, or −1."""
        new = self.merged(SparseEncoder.fit(data))
        n, old = new.features, np.flatnonzero(self.seen)
        if new.scale is not None:
            new.scale[old] = _filled(self.scale, n, np.float32(1))[old]
        if self.field_of is not None:
            fields = (
                _filled(self.field_of, n, self.fields[-1]) if new.field_of is None else new.field_of
            )
            new.field_of = np.minimum(fields, self.fields.max())
        return new, np.where(np.arange(n) < self.features, np.arange(n), -1)


def _filled(array: np.ndarray | None, size: int, fill: Any) -> np.ndarray:
    known = np.zeros(0, type(fill)) if array is None else array
    return np.pad(known, (0, size - len(known)), constant_values=fill)


def renumbered(labels: np.ndarray) -> np.ndarray:
    """The same grouping with the numbers 0, 1, 2, …."""
    changes = labels[np.flatnonzero(np.diff(labels, prepend=-1))]  # they mostly come in runs
    distinct = np.unique(changes)
    in_order = np.array_equal(distinct, range(len(distinct)))
    return (labels if in_order else distinct.searchsorted(labels)).astype(np.int32)


def _scale(rows: Rows) -> np.ndarray | None:
    if rows.values is None or max(rows.values.max(initial=0), -rows.values.min(initial=0)) <= 1:
        return None
    largest = np.ones(rows.features, np.float32)
    np.maximum.at(largest, rows.ids.ravel(), abs(rows.values).ravel())
    return 1 / largest
