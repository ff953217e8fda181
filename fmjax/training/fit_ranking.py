"""The two ways to fit a ranker: gradient steps on sampled negatives, and ALS over all pairs."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from fmjax.arrays import aligned_copy
from fmjax.config import Config
from fmjax.data.catalogue import id_parts
from fmjax.errors import InputError
from fmjax.executors import implicit
from fmjax.executors.choice import Trainer
from fmjax.executors.ranking import RankingTrainer
from fmjax.fitted.model import Fitted
from fmjax.fitted.ranking_evaluation import full_metric_name, ranking_metric_names
from fmjax.machine import available_cores
from fmjax.models.interface import map_marked
from fmjax.rows import Dataset
from fmjax.solvers.optimizers import OPTIMIZERS, configured_optimizer
from fmjax.solvers.ranking import RANKING_LOSSES, RankingSgd, damped, of_pairs
from fmjax.solvers.sgd import State
from fmjax.training.checkpoints import check_shapes
from fmjax.training.defaults import default_batch_size
from fmjax.training.driver import ModelLearner
from fmjax.training.epochs import Plan, TrainState, asks_to_stop, prefixed
from fmjax.training.feeds import Batches, InMemory
from fmjax.training.method import Method
from fmjax.training.rank_problem import RankProblem
from fmjax.training.recommender import Factors
from fmjax.training.sgd_learner import SgdLearner

DEFAULTS = {"softmax": (128, 10.0), "bpr": (32, 2.0)}  # negatives, λ
ROWS_TO_SEE, EPOCHS = 4_000_000, (5, 30)  # by default, within these bounds
RATE = 2.0  # times the usual one
POPULARITY = 0.5  # the power of its count that an item is drawn with
ALS_SWEEPS = 15


class SampledFit(SgdLearner, ModelLearner):
    """Sampled softmax, or a loss of pairs. A refit runs the first epochs of the usual schedule."""

    def __init__(
        self, problem: RankProblem, method: Method, state: TrainState, epochs: int | None
    ) -> None:
        settings, self._problem = method.config.train, problem
        name, model = "bpr" if method.objective else settings.loss or "softmax", problem.model
        loss = of_pairs(method.objective.loss()) if method.objective else RANKING_LOSSES[name]
        params, finder = problem.initial_params(), problem.finder
        items, taken = finder.item_rows(), np.maximum(problem.taken, 0)
        weight = damped(problem.weight) if method.rules > 1 else problem.weight
        popularity = np.bincount(taken, weight, len(items))
        known = np.flatnonzero(popularity)  # an item that nobody could have taken is no negative
        queries = finder.query_rows(problem.table)
        feed = InMemory(Dataset(queries, known.searchsorted(taken).astype(np.int32), weight))
        counts = feed.counts() + items.counts(popularity)
        map_marked(lambda table: table.__setitem__(counts == 0, 0), model.tables, params)

        negatives, l2 = DEFAULTS[name]
        mean = max(feed.weight / feed.rows, 1) if method.rules > 1 else 1  # weights add no evidence
        usual = mean * min(l2, (feed.weight / mean) ** 0.5 / 25)
        self._l2 = usual if settings.l2 == "auto" else settings.l2
        planned = settings.epochs or int(np.clip(ROWS_TO_SEE // feed.rows, *EPOCHS))
        batch_size = min(settings.batch_size or default_batch_size(feed.rows), feed.rows)
        optimizer_name = "adagrad" if settings.optimizer == "auto" else settings.optimizer
        if (optimizer := method.code.optimizer) is None:
            rate = settings.learning_rate or RATE * OPTIMIZERS[optimizer_name][0]
            steps = planned * -(-feed.rows // batch_size)
            optimizer = configured_optimizer(settings, model, optimizer_name, rate, "linear", steps)
        chances = popularity[known] ** (POPULARITY if name == "softmax" else 0)
        offered = replace(items[known], fields=problem.encoder.fields)
        self._negatives = offered, chances, settings.negatives or negatives, name == "softmax"
        own = weakref.proxy(self)  # a cycle would keep the tables and rows after the fit
        super().__init__(
            RankingSgd(optimizer, loss, model, "autodiff", settings.updates, finder.item_fields),
            feed,
            _plan(method.config, epochs or planned),
            Batches(batch_size, settings.shuffle, settings.seed, redraw=True),
            counts,
            lambda _: _validation_columns(problem, lambda: problem.fitted(own.trainer.params())),
            None if epochs else method.code.callback,
        )
        self.begin(params, None, self._l2)

    def make_trainer(self, state: State) -> tuple[Trainer, str, str]:
        trainer = RankingTrainer(self.sgd, state, self.batches.size, *self._negatives)  # type: ignore[arg-type]
        return trainer, "xla", "ranking scores negatives by matrix products"

    def model(self) -> Fitted:
        return self._problem.fitted(self.result.params, "none", self._l2)


class ImplicitAlsFit(ModelLearner):
    """Weighted least squares over every pair of a user and an item. An epoch solves both sides."""

    executor, reason = "fused", "ALS over all pairs of a user and an item"

    def __init__(
        self, problem: RankProblem, method: Method, state: TrainState, epochs: int | None
    ) -> None:
        settings, finder, self._problem = method.config.train, problem.finder, problem
        params = problem.using(method).initial_params()
        self._params = params._replace(v=aligned_copy(params.v))
        users, items = (self._params.v[finder.ids_of(key)] for key in (finder.user, finder.item))
        threads = settings.threads or available_cores()
        self._factors = Factors(self._matrix(), users, items, settings.l2, threads)
        self._best: np.ndarray | None = None
        self._callback = None if epochs else method.code.callback
        self.plan = _plan(method.config, epochs or settings.epochs or ALS_SWEEPS)

    def _matrix(self) -> Any:
        known, items = (
            self._problem.catalogue,
            id_parts(self._problem.encoder)[self._problem.finder.item],
        )
        shape = len(known.starts) - 1, items.size
        return implicit.confidences(known.owners(), known.items, known.pair_weights(), shape)

    def steps(self, epoch: int, skip: int) -> Iterator[tuple[np.ndarray, float]]:
        if not skip:
            yield np.array([self._factors.sweep().loss()]), 1.0

    def measure(self, epoch: int, loss: float) -> dict[str, float]:
        return {"epoch": epoch, "loss": loss} | _validation_columns(self._problem, self.model)

    def after_epoch(self, state: TrainState) -> bool:
        if self._callback is None:
            return False
        params = self._params._replace(v=self._params.v.copy())
        epoch = SimpleNamespace(number=state.epoch, metrics=state.history[-1], params=params)
        return asks_to_stop(self._callback(epoch))

    def snapshot(self) -> None:
        self._best = self._params.v.copy()

    def arrays(self) -> dict[str, Any]:
        return {"state": self._params.v, "best": self._best}

    def load(self, leaves: dict[str, list[Any]]) -> None:
        check_shapes(leaves["state"], self._params.v)
        self._params.v[...], self._best = leaves["state"][0], leaves.get("best", [None])[0]

    def finish(self, restore: bool) -> Any:
        if restore:
            self._params.v[...] = self._best
        return self._params

    def model(self) -> Fitted:
        return self._problem.fitted(self._params, "als", self._factors.l2)


def _plan(config: Config, epochs: int) -> Plan:
    settings, known = config.train, ranking_metric_names(config)
    named = [
        full_metric_name(config, n) for n in (settings.monitor or "ndcg", *(settings.metrics or ()))
    ]
    if not set(named) <= set(known):
        raise InputError(f"a ranker's metric or monitor must be one of {', '.join(known)}")
    patience = settings.patience if settings.early_stopping else None
    return Plan(epochs, f"validation_{named[0]}", patience)


def _validation_columns(problem: RankProblem, model: Callable[[], Fitted]) -> dict[str, float]:
    """`model` is a function, as most fits have no validation rows to make one for."""
    found = problem.validation and problem.evaluate(model())
    return prefixed("validation", found["metrics"]) if found else {}
