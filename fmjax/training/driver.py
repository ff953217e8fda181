"""The one path from a problem to a fitted model. Commands, configs and estimators take it."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from fmjax.fitted.explain import background_of
from fmjax.fitted.model import Fitted
from fmjax.forks import check_jax_usable
from fmjax.rows import Dataset
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.epochs import History, Learner, TrainState, diverged, run_epochs
from fmjax.training.method import Method

RUNAWAY = 1e3  # a score this many times the largest target counts as divergence
CHECKED_ROWS = 1000


class Fit(NamedTuple):
    """A fitted model, and what training reports of it.

    Attributes:
        history: a row for each epoch of the first run, which is the one with validation rows.
        validation: the evaluation on rows that neither training nor the penalty has seen.
        refitted: the model was trained again, for `best_epoch` epochs, with the held-out rows.
        diagnostics: of a Gibbs sampler.
    """

    model: Fitted
    history: History
    best_epoch: int
    validation: dict[str, Any] | None
    diagnostics: dict[str, Any] | None
    refitted: bool
    executor: str
    reason: str


class Problem(Protocol):
    """The rows of a fit, some of which may be held out. `training.problem.prepare` gives one."""

    @property
    def given(self) -> Any:
        """The validation rows that the user gave, if any. They are never trained on."""

    def refits(self, refit: bool | str) -> bool:
        """Whether to train again with the held-out rows, given the config's key."""

    def whole(self) -> Problem:
        """The same problem with no rows held out, and none to validate on."""

    def evaluate(self, model: Fitted) -> dict[str, Any] | None:
        """The model's evaluation on the validation rows, if there are any."""

    def sample(self, model: Fitted) -> Dataset:
        """Encoded training rows: all of them, or a uniform sample."""


class ModelLearner(Learner):
    """A learner of the solver table. It is made from (problem, method, state, epochs).

    `epochs` is None in the first run, and in a refit the number of epochs that the first one kept.
    """

    state: TrainState

    def improved(self) -> ModelLearner:
        """Once the first run has finished: itself, or a better run that has a `state` too."""
        return self

    def model(self) -> Fitted:
        """The fitted model, once it has finished."""
        raise NotImplementedError

    def evaluation(self, problem: Problem) -> dict[str, Any] | None:
        return problem.evaluate(self.model())

    def diagnostics(self) -> dict[str, Any] | None:
        return None

    def reported_epoch(self, kept: int) -> int:
        """The kept epoch as the user counts it."""
        return kept


def fit(
    problem: Problem,
    method: Method,
    progress: bool = False,
    checkpoints: Checkpoints | None = None,
) -> Fit:
    """Train, stop early on the validation rows, and refit with any rows that were held out."""
    check_jax_usable()
    state = TrainState(**checkpoints.state) if checkpoints else TrainState()
    refits = problem.refits(method.config.train.refit)
    if state.first is None:  # else the checkpoint is from the refit
        learner = method.solver.make_learner(problem, method, state, None)
        kept = run_epochs(learner, state, checkpoints, progress)
        if (better := learner.improved()) is not learner:
            learner, state = better, better.state
            kept = state.best_epoch
        first = {
            "history": state.history,
            "best_epoch": learner.reported_epoch(kept),
            "validation": learner.evaluation(problem),
            "diagnostics": learner.diagnostics(),
        }
        if refits:
            del learner, better  # frees its tables before the refit makes its own
            state = TrainState(penalties=state.penalties, first=first)
    if state.first is not None:
        first = state.first
        learner = method.solver.make_learner(problem.whole(), method, state, first["best_epoch"])
        run_epochs(learner, state, checkpoints, progress)
    model = learner.model()
    if refits and problem.given is not None:  # the refit has not seen those rows either
        first["validation"] = problem.evaluate(model)
    rows = problem.sample(model)
    _check_scores(model, rows, learner, state)
    if model.is_fm:
        model.record.background = background_of(model, rows.x, rows.weight)
    return Fit(model, **first, refitted=refits, executor=learner.executor, reason=learner.reason)


def _check_scores(model: Fitted, rows: Dataset, learner: Learner, state: TrainState) -> None:
    """The losses do not show what the last steps did, so look at some scores."""
    some = rows.take(np.arange(0, len(rows.y), -(-len(rows.y) // CHECKED_ROWS)))
    with np.errstate(all="ignore"):
        largest = abs(model.predictor.scores(some.x)).max()
    limit = np.inf if model.record.neighbours else RUNAWAY  # a long history adds up to any size
    if not largest <= limit * (1 + abs(rows.y).max()):
        raise diverged(learner, state, f"a training row has the score {largest:.3g}")
