"""Sparse item-item weights: counting them, and reading them for pairs of a history and an item."""

from typing import Any

import numpy as np

from fmjax.kernels.numba_cache import cached_njit

MANY_CANDIDATES = 24  # of one query, for which adding up all its neighbours beats searching them


@cached_njit(nogil=True)
def strongest_neighbours(
    first: int, end: int, by_item: Any, by_user: Any, by_gap: Any, scales: Any, most: int, room: Any
) -> Any:
    """CSR rows `first:end` of the weighted co-occurrences, with the `most` largest in each.

    Args:
        by_item: (starts, the places in `by_user` at which each item stands).
        by_user: (starts, items, weights, each place's user), with each user's items in order.
        by_gap: [2 × window + 1], the weight of an item that stands so far before or after.
        scales: [items], which each neighbour's count is multiplied by.
        room: ([items] zeros, which are left so; [items + 1] integers).
    """
    starts, items, weights, owners = by_user
    totals, touched = room
    window = len(by_gap) // 2
    size = 0
    for item in range(first, end):
        size += min(most, (by_item[0][item + 1] - by_item[0][item]) * 2 * window)
    lengths = np.zeros(end - first, np.int64)
    found, values = np.empty(size, np.int32), np.empty(size, np.float32)
    filled = 0
    for item in range(first, end):
        count = 0
        for place in by_item[1][by_item[0][item] : by_item[0][item + 1]]:
            low = max(place - window, starts[owners[place]])
            high = min(place + window + 1, starts[owners[place] + 1])
            others, gaps = items[low:high], by_gap[low - place + window :]
            for i in range(len(others)):
                other = np.uint32(others[i])
                before, touched[count] = totals[other], other
                totals[other] = before + weights[place] * gaps[i]
                count += before == 0 and totals[other] > 0
        met = np.sort(touched[:count])
        strengths = totals[met] * scales[met]
        totals[met] = 0
        least = np.partition(strengths, count - most)[count - most] if count > most else 0
        ties = most - np.sum(strengths > least)
        for i in range(count):
            if strengths[i] > least or (strengths[i] == least and ties > 0):
                ties -= strengths[i] == least
                found[filled], values[filled] = met[i], strengths[i]
                filled += 1
                lengths[item - first] += 1
    return lengths, found[:filled].copy(), values[:filled].copy()


@cached_njit(nogil=True)
def pair_scores(queries: Any, items: Any, histories: Any, neighbours: Any) -> Any:
    """For each pair, Σ weight · S[earlier item, item] over its query's history.

    `histories` and `neighbours` are CSR arrays, and the neighbours of an item are in order.
    """
    (starts, earlier, weights), (ends, others, strengths) = histories, neighbours
    scores, totals = np.zeros(len(queries), np.float32), np.zeros(len(ends), np.float32)
    last = 0
    while last < len(queries):
        first = last
        while last < len(queries) and queries[last] == queries[first]:
            last += 1
        entries = range(starts[queries[first]], starts[queries[first] + 1])
        if last - first < MANY_CANDIDATES:
            for i in range(first, last):
                for entry in entries:
                    low, high = ends[earlier[entry]], ends[earlier[entry] + 1]
                    at = low + np.searchsorted(others[low:high], items[i])
                    if at < high and others[at] == items[i]:
                        scores[i] += weights[entry] * strengths[at]
            continue
        for entry in entries:
            for at in range(ends[earlier[entry]], ends[earlier[entry] + 1]):
                totals[np.uint32(others[at])] += weights[entry] * strengths[at]
        for i in range(first, last):
            scores[i] = totals[items[i]] if 0 <= items[i] < len(totals) else 0
        for entry in entries:
            totals[others[ends[earlier[entry]] : ends[earlier[entry] + 1]]] = 0
    return scores
