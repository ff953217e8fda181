"""From encoded rows to scores, predictions and probabilities: one class for each kind of model."""

from collections.abc import Callable, Sequence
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
from fmjax.tasks import Task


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
        return self._summarised(x, self._scores_of)

    def for_metrics(self, x: Any) -> np.ndarray:
        """As `scores`, but a probit's are turned into the logits that the metrics take."""
        if self._record.link == "logistic" or not self._record.target.classes:
            return self.scores(x)
        chances = self.outputs(Request(x, {}, None), "probability")["probability"]
        negative, positive = np.log(chances.clip(1e-15)).T
        return positive - negative

    def outputs(self, request: Request, *kinds: str) -> dict[str, np.ndarray]:
        """Any of "score", "prediction" (of a regression), "probability" and "label"."""
        needed = [*kinds, *["probability"] * ("label" in kinds)]
        found = self._summarised(request.x, lambda raw: self.linked(raw, request.offsets, needed))
        if "label" in kinds:
            found["label"] = self._record.target.labels[found["probability"].argmax(1)]
        return found

    def linked(self, raw: Any, offsets: Any, kinds: Sequence[str]) -> dict[str, Any]:
        """The outputs, from the model's own float64 scores. An export traces this."""
        target, scores = self._record.target, self._scores_of(raw)
        scores = scores if offsets is None else scores + offsets
        found = {"score": scores if target.classes else scores * target.scale + target.offset}
        if "prediction" in kinds:
            found["prediction"] = self._predictions(found["score"], scores)
        if "probability" in kinds:
            found["probability"] = self._probabilities(raw, scores)
        return found

    @property
    def draws(self) -> Any:
        raise InputError("intervals need a model fitted with the solver gibbs")

    def _summarised(self, x: Any, summary: Callable[[np.ndarray], Any]) -> Any:
        """`summary` of the model's own scores of the rows."""
        x = with_derived(x, self._record.blend.derived) if self._record.blend else x
        return summary(self._scorer(x).astype(np.float64))

    def _scores_of(self, raw: Any) -> Any:
        return raw if self._record.clip is None else raw.clip(*self._record.clip)

    def _predictions(self, in_units: np.ndarray, scores: Any) -> np.ndarray:
        return self._task().predictions(scores)

    def _probabilities(self, raw: Any, scores: Any) -> np.ndarray:
        column_stack = links.array_module(scores).column_stack
        if self._record.link == "probit":
            return links.probit(column_stack([-scores, scores]))
        task = self._task()
        chances = task.predictions(scores)
        if chances.ndim == 2:
            return chances
        rest = 1 - chances if task.objective.link else links.sigmoid(-scores)
        return column_stack([rest, chances])

    @cached_property
    def _scorer(self) -> Scorer:
        train = self._record.config.train
        executor: Any = "xla" if train.executor == "xla" else "auto"
        return Scorer(self._params, model=self._model, executor=executor, threads=train.threads)


class NormalizedPredictor(Predictor):
    """A model from xLearn that normalises its rows."""

    def _summarised(self, x: Any, summary: Callable[[np.ndarray], Any]) -> Any:
        rows, squares = x
        linear = rows.to_sparse().astype(np.float64) @ self._params.w
        scores = self._scorer(rows).astype(np.float64)
        return summary(normalized_scores(scores, self._params.w0, linear, squares))


def normalized_scores(scores: Any, w0: Any, linear: Any, squares: Any) -> Any:
    """With S = Σx², xLearn divides the linear term by √S and the pairwise term by S²."""
    squares = squares + (squares == 0)
    return w0 + linear / squares**0.5 + (scores - w0 - linear) / squares**2


class PosteriorPredictor(Predictor):
    """The mean over the draws of Gibbs sampling, or the one result of ALS."""

    @property
    def draws(self) -> Any:
        return self._draws if self._draws.posterior.sampled else super().draws

    def _summarised(self, x: Any, summary: Callable[[np.ndarray], Any]) -> Any:
        return self._draws.by_row(x, summary)

    def _scores_of(self, raw: Any) -> Any:
        return self._draws.mean_of(raw)

    def _probabilities(self, raw: Any, scores: Any) -> np.ndarray:
        return self._draws.probabilities_of(raw)

    @cached_property
    def _draws(self) -> Any:
        from fmjax.fitted.posterior import Draws

        assert self._record.posterior is not None
        return Draws(self._params, self._record.posterior, self._record.config.train.threads)


class RankingPredictor(Predictor):
    """Only the pairs between the query and the item count, and there is no link."""

    def __init__(self, record: Record, towers: Callable[[], Any]) -> None:
        self._record, self._towers = record, towers

    def _summarised(self, x: Any, summary: Callable[[np.ndarray], Any]) -> Any:
        return summary(self._towers().ranker_scores(x))

    def _predictions(self, in_units: np.ndarray, scores: Any) -> np.ndarray:
        return in_units
