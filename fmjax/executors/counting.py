"""`Rows.counts`, on the CPU kernels where they are faster."""

import importlib.util

import numpy as np

from fmjax.machine import available_cores
from fmjax.rows import Rows

KERNEL_ENTRIES = 2**22  # at least; NumPy counts fewer before the kernel is loaded
MAX_THREADS = 4  # each has a table of its own


def feature_counts(rows: Rows, weight: np.ndarray | None = None) -> np.ndarray:
    """[features]: the number, or the total weight, of the rows that hold each feature."""
    if not KERNEL_ENTRIES <= rows.ids.size < 2**32 or not importlib.util.find_spec("llvmlite"):
        return rows.counts(weight)
    from fmjax.kernels.counting import count_features

    threads = min(available_cores(), MAX_THREADS)
    if weight is None:
        return count_features(rows, threads).astype(np.float64)
    if ((weight == 0) | (weight == 1)).all():  # as when some rows are held out
        return feature_counts(rows) - feature_counts(rows[weight == 0])
    return rows.counts(weight)
