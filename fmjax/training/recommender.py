"""The default ranker's two terms, from arrays: factors by ALS, and sparse item-item weights."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fmjax.arrays import aligned_copy
from fmjax.executors import implicit
from fmjax.fitted.histories import Histories, Neighbours
from fmjax.kernels.cooccurrence import strongest_neighbours
from fmjax.kernels.threads import share

ALS_STEPS = 3  # of conjugate gradients, in each half of a sweep
# An item has enough neighbours for a user of mean activity to reach `REACH`, within these bounds.
REACH, NEIGHBOURS = 20_000, (100, 600)
# Items count as a pair only within a window of a user's history, so the work is linear in the rows.
WINDOW, LEAST_GAP_WEIGHT = 100, 0.01
FASTEST_GAP_DECAY, BACKWARD = 0.7, 0.5  # with order: for each item between; and for an earlier item
USER_POWER, SOURCE_POWER, TARGET_POWER = 0.7, 0.5, 0.4  # of the counts that a pair is divided by
SHRINKAGE, FLATTENING = 0.5, 0.8  # is added to an item's count; and the power of the final weight
BLOCKS = 16  # of items for each thread


class Choice(NamedTuple):
    """The settings of the default ranker; see `Neighbours`. An `l2` of None is the usual one."""

    rank: int
    l2: float | None
    decay: float
    mix: float
    half_life: float | None


class Interactions:
    """The pairs to train on, with their weights aged by `half_life`."""

    def __init__(self, histories: Histories, items: int, half_life: Any, threads: int) -> None:
        self.histories, self.items, self.threads, self._half_life = (
            histories,
            items,
            threads,
            half_life,
        )
        self._freshness = np.ones(len(histories.items), np.float32)
        if half_life:
            aged = 0.5 ** ((histories.times.max() - histories.times) / half_life)
            self._freshness = np.maximum(aged / aged.mean(), 1e-6).astype(np.float32)

    @cached_property
    def matrix(self) -> Any:
        known = self.histories
        shape = known.users, self.items
        return implicit.confidences(
            known.owners, known.items, known.weights * self._freshness, shape
        )

    def user_vectors(
        self, users: Histories, items: np.ndarray, l2: float, decay: float
    ) -> np.ndarray:
        solver = implicit.UserSolver(items, l2, np.diff(self.histories.starts))
        return users.vectors(solver, decay, self.threads)

    def neighbours(self, decay: float, mix: float) -> Neighbours:
        """Co-occurrences, divided by powers of the user's and of both items' counts."""
        if not mix:
            empty = np.zeros(self.items + 1, np.int64), np.zeros(0, np.int32), np.zeros(0, "f4")
            return Neighbours(*empty, decay, mix, self._half_life)
        known, owners = self.histories, self.histories.owners
        lengths, order = np.diff(known.starts)[owners], np.arange(len(owners))
        weights, by_gap = self._freshness, np.ones(2 * WINDOW + 1, np.float32)
        if decay < 1:
            rate = max(decay, FASTEST_GAP_DECAY)
            after = rate ** np.arange(min(np.log(LEAST_GAP_WEIGHT) / np.log(rate), WINDOW))
            by_gap = np.concatenate([BACKWARD * after[::-1], [0], after]).astype(np.float32)
        else:  # a window over a long history is a random sample of it
            weights = weights * lengths**-USER_POWER * np.maximum(lengths / (2 * WINDOW), 1)
            order = np.argsort(owners + np.random.default_rng(0).random(len(owners)))
        by_gap[len(by_gap) // 2] = 0
        items = known.items[order]
        counts = np.bincount(known.items, self._freshness, self.items) + SHRINKAGE
        by_item = (
            np.append(0, np.cumsum(np.bincount(items, None, self.items))),
            np.argsort(items, kind="stable"),
        )
        by_user = known.starts, items, weights[order].astype(np.float32), owners
        scales = (counts**-TARGET_POWER).astype(np.float32)
        most = int(np.clip(REACH * known.users // len(items), *NEIGHBOURS))
        cuts = np.linspace(0, self.items, min(BLOCKS * self.threads, self.items) + 1).astype(int)
        parts: list[Any] = [None] * (len(cuts) - 1)

        def count(block: int) -> None:
            room = np.zeros(self.items, np.float32), np.zeros(self.items + 1, np.int32)
            span = int(cuts[block]), int(cuts[block + 1])
            parts[block] = strongest_neighbours(*span, by_item, by_user, by_gap, scales, most, room)

        share(self.threads, len(parts), count)
        sizes, others, strengths = map(np.concatenate, zip(*parts, strict=True))
        strengths *= np.repeat((counts**-SOURCE_POWER).astype(np.float32), sizes)
        strengths **= np.float32(FLATTENING)
        strengths *= np.float32(mix)
        return Neighbours(
            np.append(0, np.cumsum(sizes)), others, strengths, decay, mix, self._half_life
        )


class Factors:
    """ALS over all pairs of a user and an item, which updates `users` and `items` in place."""

    def __init__(
        self, matrix: Any, users: np.ndarray, items: np.ndarray, l2: Any, threads: int
    ) -> None:
        self.users, self.items = users, items
        self.l2 = float(implicit.default_l2(matrix, items.shape[1]) if l2 in (None, "auto") else l2)
        self._by_user = implicit.Half(matrix, self.l2, implicit.ACTIVITY)
        by_item = implicit.Half(matrix.T.tocsr(), self.l2, 0)
        self._halves = (
            self._by_user.solver(users, items, by_item.weight, ALS_STEPS, threads),
            by_item.solver(items, users, self._by_user.weight, ALS_STEPS, threads),
        )

    @classmethod
    def drawn(cls, data: Interactions, rank: int, l2: Any, seed: int) -> Factors:
        """From small random vectors."""
        rng = np.random.default_rng(seed)
        users, items = (
            aligned_copy(0.01 * rng.standard_normal((count, rank), np.float32))
            for count in data.matrix.shape
        )
        return cls(data.matrix, users, items, l2, data.threads)

    def sweep(self, count: int = 1) -> Factors:
        for solve in self._halves * count:
            solve()
        return self

    def loss(self) -> float:
        with np.errstate(all="ignore"):  # an overflow shows in it
            return self._by_user.loss(self.users, self.items)
