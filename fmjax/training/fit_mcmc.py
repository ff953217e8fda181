"""Fit a problem by Gibbs sampling or ALS. An epoch is one sweep of one chain."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from fmjax import links
from fmjax.blocks import Blocked, Collapsed
from fmjax.data.groups import read_groups
from fmjax.errors import InputError
from fmjax.executors.scoring import Scorer
from fmjax.executors.sweeps import MAX_CLASSES, HostData, sweep_data
from fmjax.fitted.model import Fitted
from fmjax.fitted.posterior import class_probabilities
from fmjax.fitted.record import Posterior
from fmjax.io.table import Column
from fmjax.machine import check_fits
from fmjax.models import fm
from fmjax.models.forms import Params
from fmjax.models.initializers import FactorInit
from fmjax.rows import Rows, as_rows
from fmjax.solvers.gibbs import Prior, SweepSolver, SweepState, als_solver, gibbs_solver
from fmjax.training import l2_tuning
from fmjax.training.chains import diagnostics, one_hot_groups, recentred
from fmjax.training.checkpoints import check_shapes
from fmjax.training.driver import ModelLearner
from fmjax.training.epochs import Plan, TrainState, prefixed
from fmjax.training.gibbs_start import start_for_sparse_ids
from fmjax.training.method import Method
from fmjax.training.problem import Problem

GIBBS_SWEEPS, ALS_SWEEPS = 200, 30
START_SCALE = 10  # times `model.init_scale`: a sweep sets each factor in proportion to the others
USUAL_SIZE = 10  # Σx² of a row, up to which the factors have the usual prior and start
WATCHED = 100  # training rows, whose scores R-hat compares


class _SweepFit(ModelLearner):
    """What Gibbs sampling and ALS share: the data, the sweep, and the model of some draws."""

    samples: bool
    sweeps: int
    _chain: SweepState

    def __init__(self, problem: Problem, method: Method) -> None:
        settings, data = method.config.train, method.config.data
        self._problem, self._method, self._task = problem, method, problem.task(method)
        self._rank, features = method.rank, problem.features
        self._kind: Any = "ordinal" if data.task == "ordinal" else problem.target.task
        self._levels, y = None, problem.train.y
        if self._kind == "multiclass":
            raise InputError(f"{settings.solver} fits two classes or numbers; use solver 'optax'")
        if self._kind == "ordinal":
            self._levels = problem.target.encode(Column("y", problem.target.labels))
            if not 2 <= (count := len(self._levels)) <= MAX_CLASSES:
                raise InputError(f"an ordinal target has 2 to {MAX_CLASSES} values, not {count}")
            y = np.searchsorted(self._levels, y)
        check_fits(features, self._rank + 1, lambda: f"there are {features:,} features")
        self._groups = problem.encoder.prior_groups
        if data.groups:
            self._groups = read_groups(data.groups, features)
        self._data_with = partial(
            sweep_data,
            problem.train.x,
            y,
            task=self._kind,
            groups=self._groups,
            executor=settings.executor,
            threads=settings.threads,
        )
        self._data = self._data_with(weight=problem.train.weight, sample=self.samples)
        if self._levels is not None and len(self._data.first_cuts) != len(self._levels) - 1:
            raise InputError("the highest value of the ordinal target is only in validation rows")
        self._init, step = self._solver()
        on_host = isinstance(self._data, HostData)
        self._step = step if on_host else jax.jit(step)
        self.executor = "fused" if on_host else "xla"
        self.reason = f"{settings.solver} sweeps " + (
            "on the CPU" if on_host else "by segment sums"
        )
        self._one_hot = one_hot_groups(
            getattr(problem.train.x, "main", problem.train.x), self._groups
        )
        x = problem.validation and problem.validation.x
        self._collapsed = Collapsed(x) if isinstance(x, Blocked) else None

    def steps(self, epoch: int, skip: int) -> Iterator[tuple[np.ndarray, float]]:
        if skip:
            return
        chain, sweep = divmod(epoch - 1, self.sweeps)
        if not sweep:
            key = jax.random.fold_in(jax.random.key(self._method.config.train.seed), chain)
            self._chain = self._init(self._start(key), self._data, key)
        with np.errstate(all="ignore"):  # an overflow shows in the loss
            self._chain, loss = self._step(self._chain, self._data)
        yield np.array([loss]), 1.0

    def _solver(self) -> SweepSolver:
        raise NotImplementedError

    def _start(self, key: Any) -> Params:
        model, train = self._method.config.model, self._problem.train
        scale = START_SCALE / (2 if isinstance(train.x, Blocked) else 1)  # lets blocks learn first
        scale *= self._shortness**0.75
        start = FactorInit(model.initializer, scale * model.init_scale, on_host=True)
        params: Any = fm.init(key, self._problem.features, 0, self._rank, start)
        if self._kind == "binary":
            rate = np.average(train.y, weights=train.weight)
            params.w0[...] = ndtri(np.clip(rate, 1e-4, 1 - 1e-4))
        return params

    @cached_property
    def _shortness(self) -> float:
        """1 for rows up to `USUAL_SIZE`, and less for longer ones.

        The pairs of a row grow as the square of its size, and so does the variance that the prior
        gives their sum. With the usual prior and start, a wide table is fitted exactly.
        """
        x = self._problem.train.x
        if self._method.rules < 2 or isinstance(x, Blocked):
            return 1.0
        sample = as_rows(x[:: -(-len(x) // 1000)])
        return min(USUAL_SIZE * len(sample) / max(float(np.sum(sample.flat_values**2)), 1), 1)

    def _predictions(self) -> np.ndarray:
        """Of the present draw on the validation rows: probabilities, or expected targets."""
        x, (w0, w, v) = self._problem.validation.x, jax.device_get(self._chain.params)  # type: ignore[union-attr]
        if self._collapsed:
            x, (w, v) = self._collapsed.rows, self._collapsed.tables(w, v)
        scores = Scorer(Params(w0, w, v), threads=self._method.config.train.threads)(x).astype(
            float
        )
        if self._kind == "regression":
            return scores
        chances = class_probabilities(scores[:, None], np.asarray(self._chain.cuts)[None])
        return chances[:, 1] if self._levels is None else chances @ self._levels

    def _metrics(self, predictions: np.ndarray) -> dict[str, float]:
        rows: Any = self._problem.validation
        scores = links.logit(predictions) if self._kind == "binary" else predictions
        return prefixed("validation", self._task.evaluate(scores, *rows[1:]))

    def _fitted(self, draws: Params, noise: np.ndarray, cuts: np.ndarray) -> Fitted:
        unmet = ~np.asarray(self._data.present) & ~self._problem.encoder.oov_mask()
        draws.w[unmet] = draws.v[unmet] = 0
        levels = None if self._levels is None else self._levels.astype(np.float64)
        posterior = Posterior(noise, cuts, levels, self.samples)
        return self._problem.fitted(self._method, draws, posterior=posterior, link="probit")

    def _chain_from(self, leaves: list[Any]) -> SweepState:
        check_shapes(leaves[2:3], [np.broadcast_to(0, (self._problem.features, self._rank))])
        return SweepState(Params(*leaves[:3]), *leaves[3:])


class GibbsFit(_SweepFit):
    """Keeps evenly spaced draws. The validation metrics are those of a chain's mean so far."""

    samples = True

    def __init__(
        self, problem: Problem, method: Method, state: TrainState, epochs: int | None
    ) -> None:
        settings, rank = method.config.train, method.rank
        self.sweeps, self._chains, self._state = (
            settings.epochs or GIBBS_SWEEPS,
            settings.chains,
            state,
        )
        self.plan = Plan(self._chains * self.sweeps)
        usual = min(max(self.sweeps // 10, 5), self.sweeps // 2)
        self._burn_in = usual if settings.burn_in is None else settings.burn_in
        if self._burn_in >= self.sweeps:
            raise InputError(f"train.burn_in leaves none of the {self.sweeps} sweeps")
        super().__init__(problem, method)
        room = int(settings.max_megabytes * 1e6 // (4 * problem.features * (rank + 1)))
        if room < self._chains:
            raise InputError(
                f"train.max_megabytes = {settings.max_megabytes:g} is less than a draw a chain"
            )
        count = max(min(self.sweeps - self._burn_in, min(settings.draws, room) // self._chains), 1)
        spaced = np.linspace(self.sweeps, self._burn_in, count, endpoint=False)
        self._kept = sorted(np.ceil(spaced).astype(int).tolist())
        rows, count = len(self._data.y), count * self._chains
        self._watched = np.linspace(0, rows - 1, min(WATCHED, rows)).astype(int)
        shapes = (count,), (problem.features, count), (problem.features, count, rank)
        # The draws, their noise and cuts, the traces for R-hat, and the sum of this chain's kept
        # predictions on the validation rows.
        self._tally: tuple[Any, ...] = (
            Params._make(np.zeros(shape, np.float32) for shape in shapes),
            np.ones(count),
            np.zeros((count, len(self._data.first_cuts))),
            np.zeros((self._chains, self.sweeps, 1 + len(self._watched))),
            np.zeros(len(problem.validation.y) if problem.validation else 1),
        )

    def measure(self, epoch: int, loss: float) -> dict[str, float]:
        draws, noise, cuts, traces, total = self._tally
        now, kept = self._chain, self._kept
        now = (
            jax.device_get(now) if self.executor == "xla" else now
        )  # each operation would be a call
        chain, sweep = (epoch - 1) // self.sweeps, (epoch - 1) % self.sweeps + 1
        row: dict[str, float] = {"chain": chain} if self._chains > 1 else {}
        row |= {"epoch": sweep, "loss": loss}
        traces[chain, sweep - 1, 0] = loss
        traces[chain, sweep - 1, 1:] = now.scores[self._watched] - now.cuts.sum() / len(now.cuts)
        if self._kind == "regression":
            row["noise"] = self._problem.target.scale / float(now.alpha) ** 0.5
        if sweep in kept:
            at = chain * len(kept) + kept.index(sweep)
            draws.w0[at], draws.w[:, at], draws.v[:, at] = recentred(
                now, self._groups, self._one_hot
            )
            noise[at], cuts[at] = float(now.alpha) ** -0.5, now.cuts
        if self._problem.validation is None:
            return row
        if sweep in kept:
            total[:] = self._predictions() + total * (sweep > kept[0])
            return row | self._metrics(total / (kept.index(sweep) + 1))
        if sweep < kept[0]:
            return row | self._metrics(self._predictions())
        return row | {k: v for k, v in self._state.history[-1].items() if "validation" in k}

    def arrays(self) -> dict[str, Any]:
        return {"state": self._chain, "tally": self._tally}

    def load(self, leaves: dict[str, list[Any]]) -> None:
        self._chain = self._chain_from(leaves["state"])
        check_shapes(leaves["tally"], self._tally)
        for array, saved in zip(jax.tree.leaves(self._tally), leaves["tally"], strict=True):
            array[...] = saved

    def finish(self, restore: bool) -> Any:
        return self._tally[0]

    def model(self) -> Fitted:
        return self._fitted(*self._tally[:3])

    def diagnostics(self) -> dict[str, Any]:
        """Split R-hat, which is near 1 where the chains agree."""
        _, noise, _, traces, _ = self._tally
        return diagnostics(traces[:, self._burn_in :], len(noise))

    def reported_epoch(self, kept: int) -> int:
        return self.sweeps

    def _solver(self) -> SweepSolver:
        rates = Prior().rate * np.array([[1, *[self._shortness**1.5] * self._rank]])
        return gibbs_solver(self._kind, Prior(rate=rates))

    def _start(self, key: Any) -> Params:
        usual, rows = super()._start(key), self._problem.train
        if self._method.rules < 2 or not isinstance(rows.x, Rows):
            return usual
        return start_for_sparse_ids(usual, rows, self._groups, self._kind, self._data_with, key)


class AlsFit(_SweepFit):
    """The same sweep without noise. Its model is one draw: the last, or the best."""

    samples = False

    def __init__(
        self, problem: Problem, method: Method, state: TrainState, epochs: int | None
    ) -> None:
        super().__init__(problem, method)
        settings = method.config.train
        self.sweeps = epochs or settings.epochs or ALS_SWEEPS
        monitor = f"validation_{settings.monitor or next(iter(self._task.metrics))}"
        self.plan = Plan(
            self.sweeps, monitor, settings.patience if settings.early_stopping else None
        )
        self._best: SweepState | None = None

    def measure(self, epoch: int, loss: float) -> dict[str, float]:
        row = {"epoch": epoch, "loss": loss}
        return row if self._problem.validation is None else row | self._metrics(self._predictions())

    def snapshot(self) -> None:
        self._best = self._chain  # a sweep makes new arrays

    def arrays(self) -> dict[str, Any]:
        return {"state": self._chain, "best": self._best}

    def load(self, leaves: dict[str, list[Any]]) -> None:
        self._chain = self._chain_from(leaves["state"])
        self._best = self._chain_from(leaves["best"]) if "best" in leaves else None

    def finish(self, restore: bool) -> Any:
        self._chain = self._best if restore and self._best else self._chain
        return self._chain.params

    def model(self) -> Fitted:
        w0, w, v = (
            np.array(a, np.float32) for a in recentred(self._chain, self._groups, self._one_hot)
        )
        cuts = np.array(self._chain.cuts, np.float64)[None]
        return self._fitted(Params._make([w0[None], w[:, None], v[:, None]]), np.ones(1), cuts)

    def _solver(self) -> SweepSolver:
        l2: Any = self._method.config.train.l2
        fixed = [l2_tuning.FIXED_WEIGHTS, *[l2_tuning.FIXED_FACTORS] * self._rank]
        return als_solver(self._kind, fixed if l2 == "auto" else l2)
