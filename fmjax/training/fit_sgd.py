"""Fit a problem by gradient descent, with the defaults that need no tuning."""

from typing import Any

import jax
import numpy as np
import optax

from fmjax.config import Config
from fmjax.errors import InputError
from fmjax.fitted.model import Fitted, from_arrays, to_arrays
from fmjax.fitted.record import Progress
from fmjax.losses import LOSSES
from fmjax.machine import check_fits
from fmjax.models.interface import Model, Tree, map_marked, split
from fmjax.rows import Dataset, Rows
from fmjax.solvers import rowwise
from fmjax.solvers.optimizers import OPTIMIZERS, NamedState, named_optimizer
from fmjax.training import l2_tuning
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.custom import Custom
from fmjax.training.epochs import Epoch
from fmjax.training.feeds import InMemory, OnDisk
from fmjax.training.loop import Result, default_batch_size, train
from fmjax.training.problem import Problem

FOLDED_FLOATS = 2_000_000  # in the tables, at most, for each fold to have a copy
MAX_EPOCHS = 100  # with early stopping
EPOCHS = 20  # without
UPDATE_EPOCHS = 1  # when going on from a model
FULL_RATE_UP_TO = 10  # Σx² of a row. All its features step at once, so longer rows need less.


class Descender:
    """Trains on some of a problem's rows, as often as it is asked to."""

    def __init__(
        self,
        problem: Problem,
        model: Model,
        config: Config,
        custom: Custom,
        start: Fitted | None,
        progress: bool,
        checkpoints: Checkpoints | None,
    ) -> None:
        self.checkpoints = checkpoints
        self.problem, self.model, self.config, self.custom = problem, model, config, custom
        self.start, self.progress, self.settings = start, progress, config.train
        self.task, self.groups = problem.target.objective, problem.groups
        self.loss = custom.loss or LOSSES.get(self.settings.loss or "", self.task.loss)
        self.task = self.task.with_loss(custom.loss) if custom.loss else self.task
        self.earlier = start.record.progress if start else None
        self.name = "custom" if custom.optimizer else self.settings.optimizer
        self.rate = self.settings.learning_rate or self._default_rate()
        kept = checkpoints.outer if checkpoints else {}
        # The penalties of each epoch of the first run.
        self.schedule = kept["schedule"] = [np.array(l2) for l2 in kept.get("schedule", [])]
        self.small = self._init(1)
        self._check()
        stops = self.settings.early_stopping and problem.validation is not None
        default = MAX_EPOCHS if stops else UPDATE_EPOCHS if start else EPOCHS
        self.epochs = self.settings.epochs or default

    def run(
        self, data: Dataset, validation: Dataset | None, epochs: int | None = None
    ) -> tuple[Result, Progress]:
        """With `epochs`, this repeats that many of the first run, with the same penalties."""
        s, shards, mean = self.settings, self.problem.shards, self._small_mean_weight()
        data = data._replace(weight=data.weight / mean) if mean < 1 else data
        feed = OnDisk(shards.reweighted(1 / mean)) if shards else InMemory(data)
        counts, rows = feed.counts(), feed.rows
        copies = len(counts) // self.problem.features  # more than one for folds
        self.groups = np.tile(self.problem.groups, copies)
        if self.earlier:
            counts += np.where(self._copied, self._grown(self.earlier.counts), 0)
        # With only a bias to learn, which starts at its best value, batches would only add noise.
        batch_size = s.batch_size or (default_batch_size(rows // copies) if counts.any() else rows)
        batch_size *= copies
        optimizer = self.custom.optimizer or named_optimizer(
            s.optimizer,
            self.rate,
            schedule=s.schedule or "constant",
            steps=self.epochs * -(-rows // batch_size),
            clip=s.clip,
            l1=s.l1,
        )
        adapt = self._replay if epochs else self._start_schedule(counts, validation)

        def callback(epoch: Epoch) -> Any:
            if adapt is not None and epoch.number < (epochs or self.epochs):
                adapt(epoch)
            return self.custom.callback(epoch) if self.custom.callback and not epochs else None

        result = train(
            self._params(data, counts),
            feed if self.problem.shards else data.x,
            data.y,
            weight=data.weight,
            task=self.task,
            validation=validation,
            optimizer=optimizer,
            loss=None if self.custom.loss else self.loss,
            opt_state=self._opt_state(optimizer),
            l2=l2_tuning.per_feature(self.model, self.schedule[0], self.groups),
            counts=counts,
            epochs=epochs or self.epochs,
            batch_size=batch_size,
            model=self.model,
            callback=callback,
            progress=self.progress,
            checkpoints=self.checkpoints,
            average=self._averages(),
            min_gain=min(max(self.problem.entries * 5e-10, 2e-4), 1e-3),  # long epochs must pay
            seed=s.seed + (int(counts.sum()) if self.earlier else 0),
            **{key: getattr(s, key) for key in _PASSED_ON},
        )
        state = result.state.opt_state
        arrays = to_arrays(state.inner if isinstance(state, NamedState) else state)
        l2 = self.schedule[min(result.best_epoch, len(self.schedule)) - 1]
        return result, Progress(self.name, arrays, counts.astype(np.float32), l2, self.rate)

    def can_fold(self) -> bool:
        """The folds would share all but the tables, which is harmless only for a bias."""
        shared = jax.tree.leaves(split(self.model.tables, self.small)[0])
        plain = self.name == "adagrad" and not self.start and self.custom.callback is None
        small = self.problem.features * self._floats() <= FOLDED_FLOATS
        return plain and small and len(shared) == 1 and isinstance(self.problem.everything.x, Rows)

    def _averages(self) -> bool:
        """Not if it would blur FTRL's zeros, or cost as much as an epoch."""
        if self.settings.average != "auto":
            return self.settings.average
        cheap = self.problem.features <= max(len(self.problem.everything.y) / 2, 10**5)
        steady = self.settings.schedule in (None, "constant") and self.name not in (
            "ftrl",
            "custom",
        )
        return cheap and steady and not self.problem.shards and self.custom.callback is None

    def _start_schedule(self, counts: np.ndarray, validation: Dataset | None) -> Any:
        learns = self.settings.l2 == "auto" and validation is not None
        l2 = l2_tuning.starting(self.model, self.small, self.groups.max() + 1, learns)
        if self.settings.l2 != "auto":
            l2[:] = self.settings.l2
        elif self.earlier and self.earlier.l2.shape == l2.shape:
            l2 = self.earlier.l2
        self.schedule[:] = self.schedule or [l2]
        if not learns or validation is None:
            return None
        return l2_tuning.Learner(
            self.model, self.loss, self.schedule, self.groups, counts, validation
        )

    def _replay(self, epoch: Epoch) -> None:
        if epoch.number < len(self.schedule):
            epoch.set_l2(
                l2_tuning.per_feature(self.model, self.schedule[epoch.number], self.groups)
            )

    def _small_mean_weight(self) -> Any:
        """Weights count rows. If they average under 1, the automatic penalty would drown them."""
        given, shards = self.problem.everything.weight, self.problem.shards
        if given is None or self.settings.l2 != "auto":
            return 1
        return min(shards.weight / sum(shards.sizes) if shards else given.mean(), 1)

    def _init(self, features: int) -> Tree:
        fields = len(self.problem.encoder.columns)
        rank = self.config.model.rank
        return self.model.init(jax.random.key(self.settings.seed), features, fields, rank)

    def _params(self, data: Dataset, counts: np.ndarray) -> Tree:
        """A feature that is in no row has zeros, so it adds nothing to a score."""
        if self.start:
            return map_marked(self._grown, self.model.tables, self.start.params)
        params = jax.tree.map(lambda a: np.require(a, requirements="W"), self._init(len(counts)))
        map_marked(lambda table: table.__setitem__(counts == 0, 0), self.model.tables, params)
        bias = params.get("w0") if isinstance(params, dict) else getattr(params, "w0", None)
        if bias is not None and self.loss is self.task.loss:
            bias[...] = self.task.baseline(data.y, data.weight)
        return params

    def _opt_state(self, optimizer: optax.GradientTransformation) -> Any:
        """The earlier state, with a fresh one for each new feature; None to start afresh."""
        if not self.earlier or self.earlier.optimizer != self.name:
            return None
        whole = optimizer.init(self.small)
        named = isinstance(whole, NamedState)
        marks = rowwise.analyse(optimizer, self.model.tables, self.small).row_state
        if marks is None:
            return None
        fresh, marks = (whole.inner, marks.inner) if named else (whole, marks)
        if sorted(to_arrays(fresh)) != sorted(self.earlier.state):
            return None

        def grown(old: np.ndarray, first: Any) -> np.ndarray:
            rows = self._grown(old)
            rows[~self._copied] = np.asarray(first)[0]
            return rows

        state = map_marked(grown, marks, from_arrays(self.earlier.state, fresh), fresh)
        return whole._replace(inner=state) if named else state

    def _grown(self, table: np.ndarray) -> np.ndarray:
        origin: Any = self.problem.origin
        rows = table[origin]
        rows[origin < 0] = 0
        return rows

    @property
    def _copied(self) -> np.ndarray:
        """The features that are old ones, not new levels or copies of a rare bucket."""
        origin: Any = self.problem.origin
        return origin > np.append(-1, np.maximum.accumulate(origin)[:-1])

    def _default_rate(self) -> float:
        if self.earlier and self.earlier.optimizer == self.name:
            return self.earlier.learning_rate
        x = self.problem.everything.x
        values = x.values if isinstance(x, Rows) else x
        size = (x.ids.size if values is None else float(np.vdot(values, values))) / len(x)
        return (
            OPTIMIZERS[self.settings.optimizer][0] * min(1, FULL_RATE_UP_TO / max(size, 1)) ** 1.2
        )

    def _check(self) -> None:
        s, features = self.settings, self.problem.features
        if s.l1 and self.name != "ftrl":
            raise InputError("train.l1 needs train.optimizer = 'ftrl'")
        fitting = {"regression": ["squared"], "multiclass": ["softmax"]}
        allowed = fitting.get(self.task.name, ["logistic", "hinge"])
        if s.loss not in (None, *allowed):
            raise InputError(f"a {self.task.name} task takes the loss {' or '.join(allowed)}")
        if self.model.uses_fields and len(self.problem.encoder.columns) < 2:
            raise InputError(
                f"{self.config.model.name} needs two fields or more: columns of a table, libffm "
                "text, or sparse rows with one id of each field in each"
            )
        check_fits(features, self._floats(), lambda: f"there are {features:,} features")

    def _floats(self) -> int:
        """In all the tables, for one feature."""
        return sum(leaf.size for leaf in jax.tree.leaves(split(self.model.tables, self.small)[1]))


_PASSED_ON = "shuffle early_stopping patience monitor gradient updates executor threads".split()
_PASSED_ON += ["devices", "shard_tables"]
