"""Crossed features for `poly2`: each pair in a row, hashed to a feature of its own."""

from typing import Any

import numpy as np

from fmjax.errors import InputError
from fmjax.rows import Rows, as_rows

MAX_BUCKETS = 2**22  # by default
MAX_PAIRS = 500_000_000


def default_buckets(x: Rows | np.ndarray) -> int:
    """Many more than there are pairs, so that few collide."""
    rows = as_rows(x)
    pairs = min(_pair_counts(rows).sum(), rows.features**2 // 2)
    return min(1 << int(16 * pairs + 1).bit_length(), MAX_BUCKETS)


def with_crosses(x: Rows | np.ndarray, buckets: int) -> Rows:
    """Each row, and xᵢxⱼ for each of its pairs in one of `buckets` features after its own."""
    rows = Rows.from_sparse(as_rows(x).to_sparse())  # without padding
    lengths, pairs = rows.lengths, _pair_counts(rows)
    if pairs.sum() > MAX_PAIRS:
        raise InputError(f"poly2 would hold {pairs.sum():,} pairs; the limit is {MAX_PAIRS:,}")
    starts = np.append(0, np.cumsum(lengths + pairs))
    ids = np.empty(starts[-1], np.int32)
    values = np.empty(starts[-1], np.float32)
    for length in np.unique(lengths[lengths > 0]):
        i, j = np.triu_indices(length, 1)
        alike = np.flatnonzero(lengths == length)
        for part in np.array_split(alike, len(alike) * len(i) // 2**20 + 1):
            own, x = rows[part].padded(length)
            wide = own.astype(np.uint64)
            crossed = rows.features + pair_bucket(wide[:, i], wide[:, j], buckets)
            at = starts[part, None] + np.arange(length + len(i))[None]
            ids[at] = np.hstack([own, crossed.astype(np.int32)])
            values[at] = np.hstack([x, x[:, i] * x[:, j]])
    return Rows.from_ragged(ids, values, starts, features=rows.features + buckets)


def pair_bucket(low: Any, high: Any, buckets: int) -> Any:
    """The hash of two ids in ascending order. All are uint64."""
    mixed = ((low << 32) + high) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed ^ mixed >> 32) * np.uint64(0xD6E8FEB86659FD93) >> 32) % buckets


def _pair_counts(rows: Rows) -> np.ndarray:
    return rows.lengths.astype(np.int64) * (rows.lengths - 1) // 2
