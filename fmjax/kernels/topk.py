"""The k largest entries in each row of a matrix product, which is never held whole."""

import threading
from typing import Any, NamedTuple

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from fmjax.kernels.numba_cache import cached_njit
from fmjax.kernels.threads import share

QUERIES, ITEMS = 192, 512  # a tile of scores, which stays in the second-level cache
FEW_QUERIES = 16  # fewer get a wider tile
RUN = 64  # scores that one vector test can pass over
# BLAS's limit is the whole process's: a search that overlapped another would restore that one's 1.
_LIMITING = threading.Lock()


class SparseTerm(NamedTuple):
    """What is added to the product: the queries' histories times the items' neighbours.

    Attributes:
        histories, neighbours: CSR arrays over the catalogue. An item's neighbours are in order.
        positions: [items], each one's place in the catalogue, ascending; −1 first, for none.
        places: [catalogue], the inverse; −1 for one that is not among the items.
    """

    histories: tuple[np.ndarray, np.ndarray, np.ndarray]
    neighbours: tuple[np.ndarray, np.ndarray, np.ndarray]
    positions: np.ndarray
    places: np.ndarray

    def from_query(self, first: int) -> SparseTerm:
        """For the queries from this one on."""
        (starts, items, weights), neighbours, positions, places = self
        return SparseTerm((starts[first:], items, weights), neighbours, positions, places)


_NO_IDS, _NO_VALUES = np.zeros(0, np.int32), np.zeros(0, np.float32)
_NO_ROWS = np.zeros(0, np.int64), _NO_IDS, _NO_VALUES
_NO_TERM = SparseTerm(_NO_ROWS, _NO_ROWS, _NO_IDS, _NO_IDS)


def top_k(
    queries: np.ndarray,
    items: np.ndarray,
    k: int,
    skip: tuple[np.ndarray, np.ndarray],
    threads: int,
    sparse: SparseTerm | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """([queries, k] items, their scores), best first; −1 and −∞ where there are too few.

    A tie goes to the earlier item. `skip` is (starts, each query's forbidden items in order).
    """
    queries = np.ascontiguousarray(queries, np.float32)
    items = np.ascontiguousarray(items, np.float32)
    best, scores = np.empty((len(queries), k), np.int32), np.empty((len(queries), k), np.float32)
    term = sparse or _NO_TERM

    def work(tile: int) -> None:
        rows, added = slice(tile * QUERIES, (tile + 1) * QUERIES), term.from_query(tile * QUERIES)
        _scan(
            queries[rows],
            items,
            skip[0][rows.start :],
            skip[1],
            best[rows],
            scores[rows],
            tuple(added),
        )

    if len(queries) <= QUERIES:
        work(0)
    else:
        work(len(queries))  # an empty tile, which loads the BLAS
        with _LIMITING, threadpool_limits(1, "blas"):
            share(threads, -(-len(queries) // QUERIES), work)
    return best, scores


@cached_njit(nogil=True)
def _scan(
    queries: Any,
    items: Any,
    starts: Any,
    skipped: Any,
    best: Any,
    scores: Any,
    added: Any,
) -> None:
    k, histories, neighbours = best.shape[1], added[0], added[1]
    best[:], scores[:] = -1, -np.inf
    width = ITEMS * max(FEW_QUERIES // max(len(queries), 1), 1)
    room = np.empty(len(queries) * min(width, len(items)), np.float32)
    is_sparse = len(histories[0]) > 0 and len(queries) > 0
    entries = slice(histories[0][0], histories[0][len(queries)]) if is_sparse else slice(0, 0)
    cursors = neighbours[0][histories[1][entries]]  # how far each entry's neighbours have been read
    for first in range(0, len(items) if len(queries) else 0, width):
        part = items[first : first + width]
        tile = room[: len(queries) * len(part)].reshape(len(queries), len(part))
        if len(queries) == 1:  # a product of matrices would first copy the items
            np.dot(part, queries[0], tile[0])
        else:
            np.dot(queries, part.T, tile)
        if is_sparse:
            _add_sparse(tile, first, cursors, added)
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
def _add_sparse(tile: Any, first: int, cursors: Any, added: Any) -> None:
    (starts, earlier, weights), (ends, others, strengths), positions, places = added
    last = positions[first + tile.shape[1] - 1]
    for q in range(len(tile)):
        row = tile[q]
        for entry in range(starts[q], starts[q + 1]):
            at, end = np.uint64(cursors[entry - starts[0]]), np.uint64(ends[earlier[entry] + 1])
            while at < end and others[at] <= last:
                place = places[np.uint32(others[at])] - first
                if place >= 0:
                    row[np.uint32(place)] += weights[entry] * strengths[at]
                at += np.uint64(1)
            cursors[entry - starts[0]] = at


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
