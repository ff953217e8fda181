"""ALS for implicit feedback: the FM of a user and an item alone, fitted to every pair at once.

Hu, Koren and Volinsky (2008). The pairs that a user did not take weigh more for an active user, and
each penalty follows its row's total weight, as in Rendle, Krichene, Zhang and Koren (2022).
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fmjax.arrays import aligned
from fmjax.errors import InputError
from fmjax.kernels.implicit import gram_matrix, solver
from fmjax.kernels.threads import run_on
from fmjax.kernels.vectors import MAX_LANES

CONFIDENCE = 2.5  # of a pair taken once, against 1 for one not taken
ACTIVITY = 0.4  # the power of a user's count that the pairs not taken weigh with
NOISE_SHARE, RANK_POWER = 1.35, 0.04  # of the default penalty at rank 32, and its growth with rank
WORK_PER_THREAD = 5000  # entries, at least
SPACING = 32  # rows of scratch between two threads, which must not share a cache line


def confidences(users: Any, items: Any, weight: Any, shape: tuple[int, int]) -> Any:
    """A CSR matrix. Repeats add up, and count by their logarithm."""
    from scipy.sparse import coo_array

    matrix = coo_array((np.asarray(weight, np.float32), (users, items)), shape).tocsr()
    matrix.eliminate_zeros()
    matrix.data = CONFIDENCE * np.log2(1 + matrix.data)
    return matrix


def default_l2(matrix: Any, rank: int) -> float:
    """About the singular values of noise, so that spare factors stay at zero and do no harm.

    A random matrix with these counts has singular values up to √(entries a row) + √(entries a
    column). The penalty is at most a sixteenth of the largest true one, or small data is erased.
    """
    sums = [matrix.sum(axis) for axis in (0, 1)]
    largest = float(np.linalg.norm(sums[0]) * np.linalg.norm(sums[1]) / matrix.sum())
    noise = sum((matrix.nnz / np.count_nonzero(totals)) ** 0.5 for totals in sums)
    return min(largest / 16, NOISE_SHARE * noise * (rank / 32) ** RANK_POWER)


class Half:
    """The users' or the items' half of the problem. `usual` is the counts of those in training."""

    def __init__(
        self, matrix: Any, l2: float, activity: float, usual: np.ndarray | None = None
    ) -> None:
        counts = np.diff(matrix.indptr) + 1.0
        usual = counts if usual is None else usual + 1.0
        weight = counts**activity / np.mean(usual**activity)
        total = CONFIDENCE * counts + matrix.shape[1] * weight
        self.weight = weight.astype(np.float32)
        self.l2 = (l2 * total / (CONFIDENCE * usual.mean() + matrix.shape[1])).astype(np.float32)
        self._taken = (
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32),
            matrix.data.astype(np.float32),
        )

    def solver(
        self, own: np.ndarray, other: np.ndarray, weight: np.ndarray, steps: int, threads: int
    ) -> Callable[[], None]:
        """What updates `own` in place. `weight` is the other side's. All are contiguous float32."""
        rank = own.shape[1]
        starts, ids, confidence = self._taken
        if rank > MAX_LANES:
            raise InputError(f"ALS takes a rank of at most {MAX_LANES}; use the loss softmax")
        gram = aligned((rank, rank))
        add_up_gram = gram_matrix(rank).bind(other=other, gram=gram, b=weight, length=len(other))
        work = starts + (rank + 1) // 2 * np.arange(len(starts))
        threads = int(max(min(threads, work[-1] // WORK_PER_THREAD), 1))
        solve_rows = solver(rank).bind(
            cuts=work.searchsorted(work[-1] * np.arange(threads + 1) // threads),
            starts=starts,
            ids=ids,
            confidence=confidence,
            a=self.weight,
            b=weight,
            l2=self.l2,
            own=own,
            other=other,
            gram=gram,
            scratch=aligned((threads * SPACING, rank)),
            spacing=SPACING,
            steps=steps,
            last=max(len(ids) - 1, 0),
        )

        def solve() -> None:
            gram[:] = 0
            add_up_gram(0)
            run_on(threads, solve_rows)

        return solve

    def loss(self, own: np.ndarray, other: np.ndarray) -> float:
        """The mean of (1 − score)² over a sample of the pairs taken."""
        rows, columns = self._sample
        errors = 1 - np.einsum("rk,rk->r", own.take(rows, 0), other.take(columns, 0))
        return float(np.sum(errors**2)) / len(errors)

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        starts, ids, _ = self._taken
        at = np.arange(0, len(ids), -(-len(ids) // 10_000))
        return starts.searchsorted(at, "right") - 1, ids[at].astype(np.intp)
