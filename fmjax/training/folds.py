"""Cross-validation as one training run, for data too small to spare many rows.

Each fold gets its own copy of the features. A row trains every copy but its own fold's, and
validates that one. All the rows so steer one schedule of penalties and one stopping epoch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fmjax.rows import Dataset, Rows

FOLDS = 5


def side_by_side(data: Dataset, fold: np.ndarray) -> tuple[Dataset, Dataset]:
    """(training rows, validation rows) over `FOLDS` times the features."""
    copy, row = np.nonzero(np.arange(FOLDS)[:, None] != fold[None])
    return _in_copies(data, row, copy), _in_copies(data, np.arange(len(fold)), fold)


def mean_over_copies(data: Dataset) -> Callable[[Callable[[Any], np.ndarray]], np.ndarray]:
    """For rows that are in no fold: a scorer → the mean of their scores by all the copies."""
    copy, row = np.indices((FOLDS, len(data.y))).reshape(2, -1)
    x = _in_copies(data, row, copy).x
    return lambda score: np.mean(np.split(score(x), FOLDS), 0)


def _in_copies(data: Dataset, rows: np.ndarray, copies: np.ndarray) -> Dataset:
    taken = data.take(rows)
    x = taken.x
    ids = (x.ids.ravel() + np.repeat(copies * x.features, x.lengths)).astype(np.int32)
    values = None if x.values is None else x.values.ravel()
    fields = None if x.fields is None else np.tile(x.fields, FOLDS)
    starts = np.append(0, np.cumsum(x.lengths))
    return taken._replace(x=Rows(ids, values, starts, FOLDS * x.features, fields))
