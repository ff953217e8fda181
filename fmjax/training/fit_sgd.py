"""Fit a problem by gradient descent, with the defaults that need no tuning."""

import weakref
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fmjax.errors import InputError
from fmjax.executors.choice import device_count
from fmjax.executors.large_tables import BLOCK_ROWS, BlockTable
from fmjax.fitted.model import Fitted, with_outputs
from fmjax.fitted.record import Progress
from fmjax.machine import check_fits
from fmjax.models import registry
from fmjax.models.interface import Tree, bias_of, map_marked, shift_bias, split
from fmjax.rows import Dataset, Rows
from fmjax.solvers.optimizers import ADAGRADS, OPTIMIZERS, configured_optimizer
from fmjax.solvers.sgd import Sgd
from fmjax.tasks import add_offsets
from fmjax.training import l2_tuning, warm_start
from fmjax.training.defaults import default_batch_size, default_optimizer
from fmjax.training.downsampling import log_negative_rate
from fmjax.training.driver import ModelLearner
from fmjax.training.epochs import Plan, TrainState, prefixed
from fmjax.training.feeds import Batches, InMemory, OnDisk
from fmjax.training.folds import mean_over_copies, side_by_side
from fmjax.training.method import Method
from fmjax.training.problem import Problem, needs_tuning_rows
from fmjax.training.retries import best_retry
from fmjax.training.sgd_learner import Epoch, Hardware, Score, SgdLearner

FOLDED_FLOATS = 2_000_000  # in the tables, at most, for each fold to have a copy
SHARDED_FLOATS = 2**26  # in sharded tables, at least, for no host to hold them whole
MAX_EPOCHS = 100  # with early stopping
EPOCHS = 20  # without
FULL_RATE_UP_TO = 10  # Σx² of a row. All its features step at once, so longer rows need less.


class _Split(NamedTuple):
    """The rows of one run.

    Attributes:
        validation: those that are reported.
        scores: a scorer → the scores of `validation`.
        tuning: those that the penalties are learnt from.
        stops_on_tuning: early stopping watches those too, as they are the folds' many rows.
    """

    train: Dataset
    validation: Dataset | None
    scores: Any
    tuning: Dataset | None
    stops_on_tuning: bool = False


class SgdFit(SgdLearner, ModelLearner):
    """Gradient descent with any model, objective and optimiser."""

    def __init__(
        self,
        problem: Problem,
        method: Method,
        state: TrainState,
        epochs: int | None,
        is_retry: bool = False,
    ) -> None:
        settings, code, start = method.config.train, method.code, method.start
        self.problem, self._method, self.state, self._settings = problem, method, state, settings
        self.task = problem.task(method)
        self._model = with_outputs(
            code.model or registry.build(method.config.model, on_host=True), problem.target
        )
        self._earlier = start.record.progress if start else None
        self._is_refit, self._is_retry = epochs is not None, is_retry
        self._check()

        self._split = rows = self._choose_rows()
        mean = self._small_mean_weight()
        data = rows.train._replace(weight=rows.train.weights / mean) if mean < 1 else rows.train
        feed = OnDisk(problem.shards.reweighted(1 / mean)) if problem.shards else InMemory(data)
        counts = feed.counts()
        copies = len(counts) // problem.features  # more than one for folds
        self._groups = np.tile(problem.groups, copies)
        self._shares: tuple[np.ndarray, float] | None = None
        if self._earlier:
            counts += self._earlier_counts(counts, feed.rows)
        # With only a bias to learn, which starts at its best value, batches would only add noise.
        usual = default_batch_size(feed.rows // copies) if counts.any() else feed.rows
        batch_size = (settings.batch_size or usual) * copies
        stops = settings.early_stopping and (rows.validation is not None or self._is_refit)
        usual = warm_start.passes(settings.half_life) if start else EPOCHS
        planned = settings.epochs or (MAX_EPOCHS if stops else usual)
        if is_retry:
            planned = min(planned, EPOCHS)
        optimizer = self._optimizer(planned * -(-feed.rows // batch_size))
        loss = self.task.objective.loss(offset=data.y.ndim == 2)
        monitor = settings.monitor or next(iter(self.task.metrics))
        plan = Plan(
            epochs or planned,
            f"{'tuning' if rows.stops_on_tuning else 'validation'}_{monitor}",
            (planned if is_retry else settings.patience) if settings.early_stopping else None,
            min_gain=min(max(problem.entries * 5e-10, 2e-4), 1e-3),  # long epochs must pay
        )
        seed = settings.seed + (int(counts.sum()) if self._earlier else 0)
        learner = weakref.proxy(self)  # a cycle would keep the tables and rows after the fit
        super().__init__(
            Sgd(optimizer, loss, self._model, settings.gradient, settings.updates),
            feed,
            plan,
            Batches(batch_size, settings.shuffle, seed, redraw=method.rules < 2),
            counts,
            None if rows.validation is None else partial(SgdFit._validate_with, learner),
            partial(SgdFit._end_epoch, learner),
            self._averages(),
            Hardware(*(getattr(settings, key) for key in Hardware._fields)),
        )
        penalties = state.penalties[:] = list(map(np.array, state.penalties or [self._first_l2()]))
        self._tuner = rows.tuning and l2_tuning.Tuner(
            self._model, loss, state.penalties, self._groups, counts, rows.tuning
        )
        params = self._params(data, counts)
        opt_state = None
        if self._earlier and self._earlier.optimizer == self._optimizer_name and not self._shares:
            opt_state = warm_start.optimizer_state(optimizer, params, self._earlier, problem.origin)
        self.begin(
            params, opt_state, l2_tuning.per_feature(self._model, penalties[0], self._groups)
        )

    def model(self) -> Fitted:
        arrays = warm_start.saved_state(self.result.opt_state)
        counts = self.counts.astype(np.float32)
        progress = Progress(self._optimizer_name, arrays, counts, self.kept_l2, self._rate)
        params = self.result.params
        if self._shares:
            params = warm_start.mixed(self._model.tables, self._grown(), params, *self._shares)
        return self.problem.fitted(self._method, params, progress=progress)

    def evaluation(self, problem: Any) -> dict[str, Any] | None:
        if (rows := self._split.validation) is None:
            return None
        if self._shares:
            return super().evaluation(problem)
        return problem.measured(self._method, self._split.scores(self._final_scorer), rows)

    def improved(self) -> SgdFit:
        method = self._method
        free = method.learns_l2 and self._settings.early_stopping and method.code.callback is None
        if not (free and method.rules > 1 and self._model.pool) or self._by_shard:
            return self
        return best_retry(self)

    def with_penalties(self, l2: np.ndarray) -> SgdFit:
        """A run with these fixed [tables, groups] penalties, which needs no rows to tune them."""
        problem = replace(self.problem, folds=None, tuning_mask=None, tuning_rows=None)
        return SgdFit(problem, self._method, TrainState(penalties=[l2]), None, is_retry=True)

    @property
    def kept_l2(self) -> np.ndarray:
        """The penalties of the epoch that was kept."""
        state = self.state
        return state.penalties[min(state.best_epoch or state.epoch, len(state.penalties)) - 1]

    def validation_scores(self) -> np.ndarray:
        """Of `problem.validation`, once it has finished."""
        scores = self._split.scores(self._final_scorer)
        of_every_row = self._split.validation is not self.problem.validation  # by its own fold
        return scores[self.problem.mask] if of_every_row else scores

    @cached_property
    def _final_scorer(self) -> Score:
        return self.scorer(self.result.params)

    def idle_loss(self) -> float:
        rows = self.problem.train
        best = self.task.best_constant(rows.y, rows.weight)
        scores = np.broadcast_to(best, (len(rows.y), *np.shape(best)))
        losses = self.task.objective.losses_and_dloss(*add_offsets(scores, rows.y))[0]
        return abs(float(np.mean(losses * rows.weights))) * self.batches.size

    def _earlier_counts(self, counts: np.ndarray, rows: float) -> np.ndarray:
        """With a half-life, this also sets the share that the new rows get in each parameter."""
        earlier = warm_start.counts(self._earlier.counts, self.problem.origin)  # type: ignore[union-attr]
        if (half_life := self._settings.half_life) and counts.any():
            earlier = warm_start.aged(earlier, earlier.sum() * rows / counts.sum(), rows, half_life)
            total = np.maximum(counts + earlier, 1e-30)
            self._shares = counts / total, float(counts.sum() / total.sum())
        return earlier

    def _grown(self) -> Tree:
        """The parameters of the model to go on from, as they score these rows."""
        start, origin = self._method.start, self.problem.origin
        params = map_marked(lambda t: warm_start.grown(t, origin), self._model.tables, start.params)  # type: ignore[union-attr]
        return shift_bias(params, -log_negative_rate(self._method.config))

    def _choose_rows(self) -> _Split:
        problem, validation = self.problem, self.problem.validation
        learns = self._method.learns_l2 and validation is not None and not self._is_retry
        apart = validation is not None and needs_tuning_rows(
            self._method, problem.encoder, len(validation.y)
        )
        if problem.folds is not None and problem.refits(self._settings.refit) and self._can_fold():
            rest = np.flatnonzero(~problem.mask) if apart else np.arange(problem.rows)  # type: ignore[operator]
            train, held = side_by_side(problem.everything.take(rest), problem.folds[rest])
            if apart and validation is not None:
                return _Split(train, validation, mean_over_copies(validation), held, True)
            return _Split(train, held, lambda score: score(held.x), held if learns else None)
        tuning = problem.tuning or (validation if learns and not apart else None)
        return _Split(problem.train, validation, lambda score: score(validation.x), tuning)  # type: ignore[union-attr]

    def _can_fold(self) -> bool:
        """The folds would share all but the tables, which is harmless only for a bias."""
        shared = jax.tree.leaves(split(self._model.tables, self._one_feature)[0])
        plain = self._optimizer_name in ADAGRADS and self._method.code.callback is None
        small = self.problem.features * self._floats_per_feature <= FOLDED_FLOATS
        return plain and small and len(shared) == 1 and isinstance(self.problem.everything.x, Rows)

    def _validate_with(self, score: Score) -> dict[str, float]:
        _, rows, scores, tuning, stops_on_tuning = self._split
        assert rows is not None
        columns = prefixed("validation", self.task.evaluate(scores(score), *rows[1:]))
        if stops_on_tuning and tuning is not None:
            found = prefixed("tuning", self.task.evaluate(score(tuning.x), *tuning[1:]))
            columns |= {name: found[name] for name in (next(iter(found)), self.plan.monitor)}
        return columns

    def _end_epoch(self, epoch: Epoch) -> Any:
        """Learn the next penalties, or in a refit repeat them; then call the user's callback."""
        penalties, callback = self.state.penalties, self._method.code.callback
        if self._is_refit:
            if epoch.number < len(penalties):
                epoch.set_l2(
                    l2_tuning.per_feature(self._model, penalties[epoch.number], self._groups)
                )
            return None
        if self._tuner and epoch.number < self.plan.epochs:
            self._tuner(epoch)
        return callback and callback(epoch)

    def _optimizer(self, steps: int) -> optax.GradientTransformation:
        return self._method.code.optimizer or configured_optimizer(
            self._settings, self._model, self._optimizer_name, self._rate, "constant", steps
        )

    @cached_property
    def _optimizer_name(self) -> str:
        """A model or a checkpoint goes on with the Adagrad that its state is for."""
        if self._settings.optimizer != "auto":
            return self._settings.optimizer
        if self._earlier and self._earlier.optimizer in ADAGRADS:
            return self._earlier.optimizer
        if self._method.rules < 2 or not isinstance(self.problem.everything.x, Rows):
            return "adagrad"
        problem = self.problem
        return default_optimizer(self._model, self._one_feature, problem.features, problem.rows)

    @cached_property
    def _rate(self) -> float:
        name, earlier, x = self._optimizer_name, self._earlier, self.problem.everything.x
        if self._settings.learning_rate or name not in OPTIMIZERS:
            return self._settings.learning_rate or 0.0
        if earlier and earlier.optimizer == name:
            return earlier.learning_rate
        values = x.values if isinstance(x, Rows) else x
        size = (x.ids.size if values is None else float(np.vdot(values, values))) / len(x)
        return OPTIMIZERS[name][0] * min(1, FULL_RATE_UP_TO / max(size, 1)) ** 1.2

    def _averages(self) -> bool:
        """Not if it would blur FTRL's zeros, or cost as much as an epoch."""
        settings, problem = self._settings, self.problem
        if settings.average != "auto":
            return settings.average
        cheap = problem.features <= max(len(problem.everything.y) / 2, 10**5) and not problem.shards
        steady = settings.schedule in (None, "constant")
        usual = settings.optimizer not in ("ftrl", "custom") and self._method.code.callback is None
        return cheap and steady and usual

    def _first_l2(self) -> np.ndarray:
        learns = self._split.tuning is not None
        l2 = l2_tuning.starting(self._model, self._one_feature, self._groups.max() + 1, learns)
        if self._settings.l2 != "auto":
            return np.full_like(l2, self._settings.l2)
        return self._earlier.l2 if self._earlier and self._earlier.l2.shape == l2.shape else l2

    def _small_mean_weight(self) -> Any:
        """Weights count rows. If they average under 1, the automatic penalty would drown them."""
        given, shards = self.problem.everything.weight, self.problem.shards
        if given is None or self._settings.l2 != "auto":
            return 1
        return min(shards.weight / sum(shards.sizes) if shards else given.mean(), 1)

    def _init(self, features: int, block: int | None = None) -> Tree:
        key, fields = jax.random.key(self._settings.seed), len(self.problem.encoder.columns)
        key = key if block is None else jax.random.fold_in(key, block)
        return self._model.init(key, features, fields, self._method.rank)

    @cached_property
    def _one_feature(self) -> Tree:
        return self._init(1)

    @property
    def _floats_per_feature(self) -> int:
        tables = split(self._model.tables, self._one_feature)[1]
        return sum(table.size for table in jax.tree.leaves(tables))

    def _params(self, data: Dataset, counts: np.ndarray) -> Tree:
        """A feature that is in no row has zeros, so it adds nothing to a score."""
        tables = self._model.tables
        if self._method.start:
            return self._grown()
        params = self._drawn(counts[:1] if self._by_shard else counts)
        if (bias := bias_of(params)) is not None:
            bias[...] = self.task.best_constant(data.y, data.weight)
        if not self._by_shard:
            return params

        def block(leaf: int, number: int) -> np.ndarray:
            own = counts[number * BLOCK_ROWS :][:BLOCK_ROWS]
            return jax.tree.leaves(self._drawn(own, number))[leaf]

        leaves, structure = jax.tree.flatten(params)
        for leaf in np.flatnonzero(jax.tree.leaves(tables)).tolist():
            leaves[leaf] = BlockTable(len(counts), leaves[leaf], partial(block, leaf))
        return jax.tree.unflatten(structure, leaves)

    def _drawn(self, counts: np.ndarray, block: int | None = None) -> Tree:
        params = self._init(len(counts), block)
        params = jax.tree.map(lambda a: np.require(a, requirements="W"), params)
        map_marked(lambda table: table.__setitem__(counts == 0, 0), self._model.tables, params)
        return params

    @cached_property
    def _by_shard(self) -> bool:
        """Whether no host holds the tables whole. Only the normal start can be drawn by block."""
        settings, method = self._settings, self._method
        large = self.problem.features * self._floats_per_feature >= SHARDED_FLOATS
        fresh = (
            not (method.start or method.code.model) and method.config.model.initializer == "normal"
        )
        return (
            large and fresh and settings.shard_tables and device_count(settings.devices, True) > 1
        )

    def _check(self) -> None:
        problem = self.problem
        if self._model.uses_fields and len(problem.encoder.columns) < 2:
            raise InputError(
                f"{self._method.config.model.name} needs two fields or more: columns of a table, "
                "libffm text, or sparse rows with one id of each field in each"
            )
        if self._method.config.data.negative_rate and bias_of(self._one_feature) is None:
            raise InputError("data.negative_rate needs a model with a bias named w0")
        features, hosts = problem.features, jax.process_count() if self._by_shard else 1
        check_fits(
            features,
            -(-self._floats_per_feature // hosts),
            lambda: f"there are {features:,} features",
        )
