"""Cross-validation as one training run, for data too small to spare a validation set.

Each fold gets its own copy of the features. A row trains every copy but its own fold's, and
validates that one. All the rows so steer one schedule of penalties and one stopping epoch.
"""

import numpy as np

from fmjax.rows import Dataset, Rows

FOLDS = 5


def side_by_side(data: Dataset, fold: np.ndarray) -> tuple[Dataset, Dataset]:
    """(training rows, validation rows) over `FOLDS` times the features."""
    copy, row = np.nonzero(np.arange(FOLDS)[:, None] != fold[None])
    return _in_copies(data, row, copy), _in_copies(data, np.arange(len(fold)), fold)


def _in_copies(data: Dataset, rows: np.ndarray, copies: np.ndarray) -> Dataset:
    x, y, weight = data.take(rows)
    ids = (x.ids.ravel() + np.repeat(copies * x.features, x.lengths)).astype(np.int32)
    values = None if x.values is None else x.values.ravel()
    fields = None if x.fields is None else np.tile(x.fields, FOLDS)
    starts = np.append(0, np.cumsum(x.lengths))
    return Dataset(Rows(ids, values, starts, FOLDS * x.features, fields), y, weight)
