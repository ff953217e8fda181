"""The k largest entries in each row of a matrix product, which is never held whole."""

import threading
from typing import Any

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from fmjax.kernels.numba_cache import cached_njit
from fmjax.kernels.threads import share

QUERIES, ITEMS = 192, 512  # a tile of scores, which stays in the second-level cache
RUN = 64  # scores that one vector test can pass over
# BLAS's limit is the whole process's: a search that overlapped another would restore that one's 1.
_LIMITING = threading.Lock()


def top_k(
    queries: np.ndarray,
    items: np.ndarray,
    k: int,
    skip: tuple[np.ndarray, np.ndarray],
    threads: int,
) -> tuple[np.ndarray, np.ndarray]:
    """([queries, k] items, their scores), best first; −1 and −∞ where there are too few.

    A tie goes to the earlier item. `skip` is (starts, each query's forbidden items in order).
    """
    queries, items = (np.ascontiguousarray(a, np.float32) for a in (queries, items))
    best = np.full((len(queries), k), -1, np.int32)
    scores = np.full((len(queries), k), -np.inf, np.float32)

    def work(tile: int) -> None:
        first, room = tile * QUERIES, np.empty(QUERIES * ITEMS, np.float32)
        rows = slice(first, first + QUERIES)
        _scan(queries[rows], items, skip[0][first:], skip[1], best[rows], scores[rows], room)

    if len(queries) <= QUERIES:
        work(0)
    else:
        _scan(queries[:0], items[:0], *skip, best[:0], scores[:0], scores[0])  # loads the BLAS
        with _LIMITING, threadpool_limits(1, "blas"):
            share(threads, -(-len(queries) // QUERIES), work)
    return best, scores


@cached_njit(nogil=True)
def _scan(
    queries: Any, items: Any, starts: Any, skipped: Any, best: Any, scores: Any, room: Any
) -> None:
    k = best.shape[1]
    for first in range(0, len(items), ITEMS):
        part = items[first : first + ITEMS]
        tile = room[: len(queries) * len(part)].reshape(len(queries), len(part))
        np.dot(queries, part.T, tile)
        for q in range(len(queries)):
            least = scores[q, k - 1]
            if not _any_above(tile[q], least):
                continue
            for run in range(0, len(part), RUN):
                if not _any_above(tile[q, run : run + RUN], least):
                    continue
                for j in range(run, min(run + RUN, len(part))):
                    if tile[q, j] > least and not _holds(
                        skipped[starts[q] : starts[q + 1]], first + j
                    ):
                        at = k - 1
                        while at and scores[q, at - 1] < tile[q, j]:
                            scores[q, at] = scores[q, at - 1]
                            best[q, at] = best[q, at - 1]
                            at -= 1
                        scores[q, at], best[q, at] = tile[q, j], first + j
                        least = scores[q, k - 1]


@numba.njit(inline="always")
def _any_above(values: Any, least: Any) -> bool:
    count = np.int32(0)
    for j in range(np.uint64(len(values))):
        count = np.int32(count + (values[j] > least))
    return bool(count)


@numba.njit(inline="always")
def _holds(ordered: Any, value: int) -> Any:
    at = np.searchsorted(ordered, value)
    return at < len(ordered) and ordered[at] == value
