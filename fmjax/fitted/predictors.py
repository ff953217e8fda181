"""From encoded rows to scores, predictions and probabilities: one class for each kind of model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fmjax import links
from fmjax.data.derived import with_derived
from fmjax.errors import InputError
from fmjax.executors.scoring import Scorer
from fmjax.fitted.record import Record
from fmjax.fitted.requests import Request
from fmjax.models.interface import Model, Tree
from fmjax.objectives import Task


class Predictor:
    """One set of parameters, with its objective's link.

    Args:
        task: gives the task when it is needed. Raw scores do without the user's loss.
    """

    def __init__(
        self, record: Record, model: Model, params: Tree, task: Callable[[], Task]
    ) -> None:
        self._record, self._model, self._params, self._task = record, model, params, task

    def scores(self, x: Any) -> np.ndarray:
        """Raw scores of encoded rows, on the scale of training and without offsets."""
        x = with_derived(x, self._record.blend.derived) if self._record.blend else x
        scores = self._scorer(x).astype(np.float64)
        return scores if self._record.clip is None else scores.clip(*self._record.clip)

    def for_metrics(self, x: Any) -> np.ndarray:
        """As `scores`, but a probit's are turned into the logits that the metrics take."""
        if self._record.link == "logistic" or not self._record.target.classes:
            return self.scores(x)
        negative, positive = np.log(self._probabilities(x, None).clip(1e-15)).T
        return positive - negative

    def outputs(self, request: Request, *kinds: str) -> dict[str, np.ndarray]:
        """Any of "score", "prediction" (of a regression), "probability" and "label"."""
        target, found, scores = self._record.target, {}, None
        if {"score", "prediction"} & set(kinds) or self._record.posterior is None:
            scores = self.scores(request.x)
            scores = scores if request.offsets is None else scores + request.offsets
            found["score"] = scores if target.classes else scores * target.scale + target.offset
        if "prediction" in kinds:
            found["prediction"] = self._predictions(found["score"], scores)
        if "probability" in kinds or "label" in kinds:
            found["probability"] = self._probabilities(request.x, scores)
        if "label" in kinds:
            found["label"] = target.labels[found["probability"].argmax(1)]
        return found

    @property
    def draws(self) -> Any:
        raise InputError("intervals need a model fitted with the solver gibbs")

    def _predictions(self, in_units: np.ndarray, scores: Any) -> np.ndarray:
        return self._task().predictions(scores)

    def _probabilities(self, x: Any, scores: Any) -> np.ndarray:
        scores = self.scores(x) if scores is None else scores
        if self._record.link == "probit":
            from scipy.special import ndtr

            return ndtr(np.column_stack([-scores, scores]))
        task = self._task()
        chances = task.predictions(scores)
        if chances.ndim == 2:
            return chances
        rest = 1 - chances if task.objective.link else links.sigmoid(-scores)
        return np.column_stack([rest, chances])

    @cached_property
    def _scorer(self) -> Scorer:
        train = self._record.config.train
        executor: Any = "xla" if train.executor == "xla" else "auto"
        return Scorer(self._params, model=self._model, executor=executor, threads=train.threads)


class NormalizedPredictor(Predictor):
    """With S = Σx², xLearn divides the linear term by √S and the pairwise term by S²."""

    def scores(self, x: Any) -> np.ndarray:
        rows, squares = x
        w0, linear = self._params.w0, rows.to_sparse().astype(np.float64) @ self._params.w
        squares = np.where(squares == 0, 1, squares)
        pairs = self._scorer(rows).astype(np.float64) - w0 - linear
        return w0 + linear / np.sqrt(squares) + pairs / squares**2


class PosteriorPredictor(Predictor):
    """The mean over the draws of Gibbs sampling, or the one result of ALS."""

    def scores(self, x: Any) -> np.ndarray:
        return self._draws.mean(x)

    @property
    def draws(self) -> Any:
        return self._draws if self._draws.posterior.sampled else super().draws

    def _probabilities(self, x: Any, scores: Any) -> np.ndarray:
        return self._draws.probabilities(x)

    @cached_property
    def _draws(self) -> Any:
        from fmjax.fitted.posterior import Draws

        assert self._record.posterior is not None
        return Draws(self._params, self._record.posterior, self._record.config.train.threads)


class RankingPredictor(Predictor):
    """Only the pairs between the query and the item count, and there is no link."""

    def __init__(self, record: Record, towers: Callable[[], Any]) -> None:
        self._record, self._towers = record, towers

    def scores(self, x: Any) -> np.ndarray:
        return self._towers().ranker_scores(x)

    def _predictions(self, in_units: np.ndarray, scores: Any) -> np.ndarray:
        return in_units
