"""Predictions of a Bayesian FM: means and intervals over the scores of its draws, never over V."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
from scipy.special import ndtr, ndtri

from fmjax import links
from fmjax.blocks import Blocked, Collapsed
from fmjax.executors.scoring import Scorer
from fmjax.fitted.record import Posterior
from fmjax.models.fm import FM
from fmjax.models.forms import Params
from fmjax.models.interface import stacked

LANES = 128  # draws × rank that are scored at once
CELLS = 2**22  # rows × draws in memory at once


class Draws:
    """`params` has a draw on axis 1 of each table. All is on the model's own scale."""

    def __init__(self, params: Params, posterior: Posterior, threads: int | None) -> None:
        self.params, self.posterior, self._threads = params, posterior, threads
        self.count, self.rank = params.v.shape[1:]

    def probabilities_of(self, scores: np.ndarray) -> np.ndarray:
        """[rows, classes], for a binary or ordinal target, from [rows, draws] scores."""
        return class_probabilities(scores, self.posterior.cuts)

    def mean_of(self, scores: np.ndarray) -> np.ndarray:
        """The mean score, or the expected value of an ordinal target."""
        levels = self.posterior.levels
        return scores.mean(1) if levels is None else self.probabilities_of(scores) @ levels

    def spread(self, x: Any, binary: bool) -> np.ndarray:
        """The standard deviation of a new observation; for a binary target, of its probability."""
        if binary:
            return self.by_row(x, lambda scores: ndtr(scores).std(1))
        if (levels := self.posterior.levels) is not None:
            p = self.by_row(x, self.probabilities_of)
            return np.sqrt(np.maximum(p @ levels**2 - (p @ levels) ** 2, 0))
        noise = np.mean(self.posterior.noise**2)
        return self.by_row(x, lambda scores: np.sqrt(scores.var(1) + noise))

    def interval(self, x: Any, level: float, binary: bool) -> np.ndarray:
        """[rows, 2]: the central interval of the same; for an ordinal target, as classes."""
        ends = np.array([1 - level, 1 + level]) / 2
        if binary:
            return self.by_row(x, lambda scores: ndtr(np.quantile(scores, ends, 1).T))
        if self.posterior.levels is not None:
            below = np.cumsum(self.by_row(x, self.probabilities_of), 1)[:, :-1]
            return np.column_stack([np.sum(below < end, 1) for end in ends])
        return self.by_row(x, lambda s: np.column_stack([self._quantile(s, p) for p in ends]))

    def _quantile(self, scores: np.ndarray, p: float) -> np.ndarray:
        """Of the mixture of normals around each row's scores, by bounded Newton steps."""
        noise = self.posterior.noise[None]
        width = np.sqrt(scores.var(1) + np.mean(noise**2))
        at = scores.mean(1) + ndtri(p) * width
        for bound in (0.5, 0.25, 0.1):
            z = (at[:, None] - scores) / noise
            density = np.mean(np.exp(-(z**2) / 2) / noise, 1) / np.sqrt(2 * np.pi)
            step = (p - ndtr(z).mean(1)) / np.maximum(density, 1e-300)
            at += np.clip(step, -bound * width, bound * width)
        return at

    def by_row(self, x: Any, summary: Any) -> Any:
        """`summary` of the [rows, draws] scores, which are made a part at a time."""
        scorers = self._scorers
        if isinstance(x, Blocked):
            collapsed = Collapsed(x)
            x = collapsed.rows
            scorers = list(self._make_scorers(*collapsed.tables(*self.params[1:])))
        step, parts = max(CELLS // self.count, 1), []
        for first in range(0, max(len(x), 1), step):
            rows = x if len(x) <= step else x[first : first + step]
            parts.append(summary(np.hstack([score(rows) for score in scorers], dtype=np.float64)))
        return jax.tree.map(lambda *each: np.concatenate(each), *parts)

    @cached_property
    def _scorers(self) -> list[Scorer]:
        return list(self._make_scorers(*self.params[1:]))

    def _make_scorers(self, w: Any, v: Any) -> Iterator[Scorer]:
        size = max(LANES // self.rank, 1)
        for first in range(0, self.count, size):
            part = slice(first, first + size)
            params = Params(self.params.w0[part], w[:, part], v[:, part])
            yield Scorer(params, model=stacked(FM, len(params.w0)), threads=self._threads)


def class_probabilities(scores: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """[rows, classes], from [rows, draws] scores and [draws, classes − 1] cuts."""
    xp = links.array_module(scores)
    below = xp.column_stack([links.probit(cut[None] - scores).mean(1) for cut in cuts.T])
    return xp.maximum(xp.diff(below, prepend=0, append=1), 0)
