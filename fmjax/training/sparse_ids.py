"""The penalty at which factors can be learnt from ids with few rows each.

Factors leave zero only if the residuals, as a matrix over pairs of ids, have a singular value above
λ. With n entries of size σ in each row of that matrix, noise alone gives values up to 2σ√n. A λ far
above that holds every factor at zero, where no gradient shows that a lower one would do better. A λ
somewhat below it finds structure that no single singular value reveals.
"""

from typing import Any

import numpy as np

from fmjax.rows import Rows

FIRST_SHARE = 1.3  # λ, in units of σ√n
LEAST_ROWS = 4  # of an id; with fewer, no penalty finds its factors
STANDARD_ERRORS = 2.5  # of the evidence on held-out rows that the factors are not noise


def rows_per_id(counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[groups]: how many rows the id of a random entry has."""
    counts = counts.astype(np.float64)
    return np.bincount(groups, counts**2) / np.maximum(np.bincount(groups, counts), 1e-30)


def noise_levels(x: Any, groups: np.ndarray, rows: np.ndarray, is_sparse: np.ndarray) -> Any:
    """[groups]: √n for the pairs among the sparse groups, or None if rows hold too few such pairs.

    Args:
        x: the training rows.
        rows: from `rows_per_id`.
    """
    if not isinstance(x, Rows):
        return None
    sample = x[:: -(-len(x) // 1000)]
    counted = is_sparse[groups[sample.ids.ravel()]]
    partners = np.sum(sample.flat_values**2 * counted) / len(sample) - 1
    return np.sqrt(rows * partners) if partners >= 0.5 else None


def gains(each: np.ndarray, weight: np.ndarray) -> bool:
    """Whether these gains on held-out rows add up to more than chance explains."""
    each = each.reshape(len(weight), -1).sum(1) * weight
    return bool(each.sum() > STANDARD_ERRORS * np.sqrt(np.sum(each**2)))
