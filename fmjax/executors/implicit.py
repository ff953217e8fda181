"""ALS for implicit feedback: the FM of a user and an item alone, fitted to every pair at once.

Hu, Koren and Volinsky (2008). The pairs that a user did not take weigh more for an active user, and
each penalty follows its row's total weight, as in Rendle, Krichene, Zhang and Koren (2022).
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from fmjax.arrays import aligned
from fmjax.errors import InputError
from fmjax.kernels.implicit import gram_matrix, solver
from fmjax.kernels.threads import run_on
from fmjax.kernels.vectors import MAX_LANES
from fmjax.links import array_module

CONFIDENCE = 2.5  # of a pair taken once, against 1 for one not taken
ACTIVITY = 0.4  # the power of a user's count that the pairs not taken weigh with
NOISE_SHARE, RANK_POWER = 1.35, 0.04  # of the default penalty at rank 32, and its growth with rank
SOLVING_STEPS = 10  # of conjugate gradients, for a user who starts from zero
LEAST_WEIGHT = 1e-6  # of a pair, however long ago it was taken
WORK_PER_THREAD = 5000  # entries, at least
SPACING = 32  # rows of scratch between two threads, which must not share a cache line


def confidences(users: Any, items: Any, weight: Any, shape: tuple[int, int]) -> Any:
    """A CSR matrix. Repeats add up, and count by their logarithm."""
    from scipy.sparse import coo_array

    matrix = coo_array((np.asarray(weight, np.float32), (users, items)), shape).tocsr()
    matrix.eliminate_zeros()
    matrix.data = confidence(matrix.data)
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


def confidence(weight: Any) -> Any:
    """Of a pair whose rows have this total weight."""
    return CONFIDENCE * array_module(weight).log2(1 + weight)


class RowScales:
    """A row's weight on the pairs not taken, and its penalty, from the number that it took.

    Args:
        usual: those numbers for the rows of training.
        others: the number of rows on the other side.
    """

    def __init__(self, usual: np.ndarray, others: int, l2: float, activity: float) -> None:
        self._others, self._l2, self._activity = others, l2, activity
        self._mean_weight = float(np.mean((usual + 1.0) ** activity))
        self._mean_total = float(CONFIDENCE * np.mean(usual + 1.0) + others)

    def __call__(self, counts: Any) -> tuple[Any, Any]:
        weight = (counts + 1.0) ** self._activity / self._mean_weight
        total = CONFIDENCE * (counts + 1.0) + self._others * weight
        return weight.astype(np.float32), (self._l2 * total / self._mean_total).astype(np.float32)


class UserSolver:
    """Gives users their vectors for fixed items, by half a sweep that starts from zero.

    Args:
        items: [items, rank], those that ALS was trained with.
        usual: the number of items of each user in training.
    """

    def __init__(self, items: np.ndarray, l2: float, usual: np.ndarray) -> None:
        self.items = np.ascontiguousarray(items, np.float32)
        self.scales = RowScales(usual, len(items), l2, ACTIVITY)
        self._ones, self.gram = np.ones(len(items), np.float32), aligned((items.shape[1],) * 2)
        _gram_filler(self.items, self._ones, self.gram)()

    def __call__(self, starts: Any, items: Any, weights: Any, threads: int = 1) -> np.ndarray:
        """[users, rank], from CSR arrays of each one's distinct items and their weights."""
        vectors = np.zeros((len(starts) - 1, self.items.shape[1]), np.float32)
        taken = _typed(starts, items, confidence(np.maximum(weights, LEAST_WEIGHT)))
        scales, other = self.scales(starts[1:] - starts[:-1]), (self.items, self._ones, self.gram)
        _row_solver(taken, scales, vectors, other, SOLVING_STEPS, threads)()
        return vectors


class Half:
    """The users' or the items' half of the problem."""

    def __init__(self, matrix: Any, l2: float, activity: float) -> None:
        counts = np.diff(matrix.indptr)
        self.weight, self.l2 = RowScales(counts, matrix.shape[1], l2, activity)(counts)
        self._taken = _typed(matrix.indptr, matrix.indices, matrix.data)

    def solver(
        self, own: np.ndarray, other: np.ndarray, weight: np.ndarray, steps: int, threads: int
    ) -> Callable[[], None]:
        """What updates `own` in place. `weight` is the other side's. All are contiguous float32."""
        if own.shape[1] > MAX_LANES:
            raise InputError(f"ALS takes a rank of at most {MAX_LANES}; use the loss softmax")
        fixed = other, weight, aligned((own.shape[1],) * 2)
        fill_gram = _gram_filler(*fixed)
        solve_rows = _row_solver(self._taken, (self.weight, self.l2), own, fixed, steps, threads)

        def solve() -> None:
            fill_gram()
            solve_rows()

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


def _typed(starts: Any, ids: Any, values: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return starts.astype(np.int64), ids.astype(np.int32), values.astype(np.float32)


def _gram_filler(other: np.ndarray, weight: np.ndarray, gram: np.ndarray) -> Callable[[], None]:
    add_up = gram_matrix(len(gram)).bind(other=other, gram=gram, b=weight, length=len(other))

    def fill() -> None:
        gram[:] = 0
        add_up(0)

    return fill


def _row_solver(
    taken: Any, scales: Any, own: np.ndarray, fixed: Any, steps: int, threads: int
) -> Callable[[], None]:
    """`fixed` is the other side's vectors, their weights and their Gram matrix."""
    (starts, ids, confidences), (other, weight, gram), rank = taken, fixed, own.shape[1]
    work = starts + (rank + 1) // 2 * np.arange(len(starts))
    threads = int(max(min(threads, work[-1] // WORK_PER_THREAD), 1))
    solve_rows = solver(rank).bind(
        cuts=work.searchsorted(work[-1] * np.arange(threads + 1) // threads),
        starts=starts,
        ids=ids,
        confidence=confidences,
        a=scales[0],
        b=weight,
        l2=scales[1],
        own=own,
        other=other,
        gram=gram,
        scratch=aligned((threads * SPACING, rank)),
        spacing=SPACING,
        steps=steps,
        last=max(len(ids) - 1, 0),
    )
    return partial(run_on, threads, solve_rows)
