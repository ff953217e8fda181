"""Fit a problem by Gibbs sampling or ALS."""

import time
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.special import logit, ndtri

from fmjax.blocks import Blocked, Collapsed
from fmjax.config import Config
from fmjax.data.groups import read_groups
from fmjax.errors import DivergenceError, InputError
from fmjax.executors.scoring import Scorer
from fmjax.executors.sweeps import MAX_CLASSES, HostData, sweep_data
from fmjax.fitted.posterior import class_probabilities
from fmjax.fitted.record import Posterior
from fmjax.io.table import Column
from fmjax.machine import check_fits
from fmjax.models import fm
from fmjax.models.forms import Params
from fmjax.models.initializers import FactorInit
from fmjax.rows import Dataset
from fmjax.solvers.gibbs import SweepState, als_solver, gibbs_solver
from fmjax.solvers.stages import SweepData
from fmjax.training import l2_tuning
from fmjax.training.chains import diagnostics, one_hot_groups, recentred
from fmjax.training.checkpoints import Checkpoints, check_shapes
from fmjax.training.problem import Problem
from fmjax.training.progress import progress_bar

SWEEPS = {"gibbs": 200, "als": 30}
START_SCALE = 10  # times `model.init_scale`: a sweep sets each factor in proportion to the others
WATCHED = 100  # training rows, whose scores R-hat compares


class Sampler:
    """
    Attributes:
        history: a row for each sweep of each chain. Its validation metrics are those of the mean
            of the chain's kept draws so far.
        diagnostics: split R-hat, which is near 1 where the chains agree.
    """

    def __init__(
        self, problem: Problem, config: Config, progress: bool, checkpoints: Checkpoints | None
    ) -> None:
        self.checkpoints = checkpoints
        self.problem, self.config, self.progress = problem, config, progress
        s, rank = config.train, config.model.rank
        self.sample, self.sweeps = s.solver == "gibbs", s.epochs or SWEEPS[s.solver]
        self.chains = s.chains if self.sample else 1
        self.task: Any = "ordinal" if config.data.task == "ordinal" else problem.target.task
        self.levels = None
        if self.task == "ordinal":
            self.levels = problem.target.encode(Column("y", problem.target.labels))
        if self.task == "multiclass":
            raise InputError(f"{s.solver} fits two classes or ordered numbers; use solver 'optax'")
        if self.levels is not None and not 2 <= len(self.levels) <= MAX_CLASSES:
            raise InputError(
                f"an ordinal target has 2 to {MAX_CLASSES} values, not {len(self.levels)}"
            )
        check_fits(problem.features, rank + 1, lambda: f"there are {problem.features:,} features")
        self.groups = (
            read_groups(config.data.groups, problem.features)
            if config.data.groups
            else problem.encoder.prior_groups
        )
        self.burn_in = self.sweeps - 1
        if self.sample:
            self.burn_in = (
                min(max(self.sweeps // 10, 5), self.sweeps // 2) if s.burn_in is None else s.burn_in
            )
        if self.burn_in >= self.sweeps:
            raise InputError(f"train.burn_in leaves none of the {self.sweeps} sweeps")
        room = int(s.max_megabytes * 1e6 // (4 * problem.features * (rank + 1)))
        if self.sample and room < self.chains:
            raise InputError(
                f"train.max_megabytes = {s.max_megabytes:g} is less than a draw a chain"
            )
        count = max(min(self.sweeps - self.burn_in, min(s.draws, room) // self.chains), 1)
        spaced = np.linspace(self.sweeps, self.burn_in, count, endpoint=False)
        self.kept = sorted(np.ceil(spaced).astype(int).tolist())
        self.history: list[dict[str, float]] = []
        self.diagnostics: dict[str, Any] = {}
        self.executor = self.reason = ""

    def run(self, train: Dataset, validation: Dataset | None) -> tuple[Params, Posterior]:
        """The kept draws. ALS keeps one, its last."""
        s, rank = self.config.train, self.config.model.rank
        y = train.y if self.levels is None else np.searchsorted(self.levels, train.y)
        data = sweep_data(
            train.x, y, task=self.task, weight=train.weight, groups=self.groups,
            executor=s.executor, threads=s.threads, sample=self.sample,
        )  # fmt: skip
        if self.levels is not None and len(data.first_cuts) != len(self.levels) - 1:
            raise InputError("the highest value of the ordinal target is only in validation rows")
        fixed = (
            [l2_tuning.FIXED_WEIGHTS, *[l2_tuning.FIXED_FACTORS] * rank] if s.l2 == "auto" else s.l2
        )
        init, step = gibbs_solver(self.task) if self.sample else als_solver(self.task, fixed)
        self.executor, self.reason = "xla", f"{s.solver} sweeps by segment sums"
        if isinstance(data, HostData):
            self.executor, self.reason = "fused", f"{s.solver} sweeps on the CPU"
        else:
            step = jax.jit(step)

        tally = _Tally(self, data, train, validation)
        state = None
        if self.checkpoints and (saved := self.checkpoints.take()):
            state = tally.resume(*saved)
        with progress_bar(self.chains * self.sweeps, self.progress) as report:
            for done in range(len(tally.history), self.chains * self.sweeps):
                began = time.perf_counter()
                chain, sweep = divmod(done, self.sweeps)
                if state is None or not sweep:
                    key = jax.random.fold_in(jax.random.key(s.seed), chain)
                    state = init(self._start(key, train), data, key)
                state, loss = step(state, data)
                if not np.isfinite(loss):
                    raise DivergenceError(f"sweep {sweep + 1} overflowed; scale the large values")
                record = tally.add(state, float(loss), chain, sweep + 1)
                tally.history.append(record | {"seconds": time.perf_counter() - began})
                report(done + 1, record)
                if self.checkpoints:
                    self.checkpoints.offer(partial(tally.saved, state))
        draws, noise, cuts, traces, _ = tally.arrays
        self.history = tally.history
        if self.sample:
            self.diagnostics = diagnostics(traces[:, self.burn_in :], len(noise))
        unmet = ~np.asarray(data.present) & ~self.problem.encoder.oov_mask()
        draws.w[unmet] = draws.v[unmet] = 0
        levels = None if self.levels is None else self.levels.astype(np.float64)
        return draws, Posterior(noise, cuts, levels, self.sample)

    def _start(self, key: Any, train: Dataset) -> Params:
        model = self.config.model
        scale = START_SCALE / (2 if isinstance(train.x, Blocked) else 1)  # lets blocks learn first
        start = FactorInit(model.initializer, scale * model.init_scale)
        params: Any = fm.init(key, self.problem.features, 0, model.rank, start)
        if self.task == "binary":
            params.w0[...] = ndtri(
                np.clip(np.average(train.y, weights=train.weight), 1e-4, 1 - 1e-4)
            )
        return params


class _Tally:
    """What the chains leave behind: their history, and `arrays`.

    Those are the kept draws with their noise and cuts, the traces for R-hat, and the sum of this
    chain's kept predictions on the validation rows.
    """

    def __init__(
        self, sampler: Sampler, data: SweepData, train: Dataset, validation: Dataset | None
    ) -> None:
        self.sampler, self.validation = sampler, validation
        self.history: list[dict[str, float]] = []
        self.one_hot = one_hot_groups(getattr(train.x, "main", train.x), sampler.groups)
        self.watched = np.linspace(0, len(data.y) - 1, min(WATCHED, len(data.y))).astype(int)
        count = sampler.chains * len(sampler.kept)
        features = sampler.problem.features
        shapes = (count,), (features, count), (features, count, sampler.config.model.rank)
        self.arrays: tuple[Any, ...] = (
            Params._make(np.zeros(shape, np.float32) for shape in shapes),
            np.ones(count),
            np.zeros((count, len(data.first_cuts))),
            np.zeros((sampler.chains, sampler.sweeps, 1 + len(self.watched))),
            np.zeros(len(validation.y) if validation else 1),
        )
        blocked = validation and isinstance(validation.x, Blocked)
        self.collapsed = Collapsed(validation.x) if validation and blocked else None

    def add(self, state: SweepState, loss: float, chain: int, sweep: int) -> dict[str, float]:
        """Keep what is wanted of a sweep, and return its row of the history."""
        sampler = self.sampler
        draws, noise, cuts, traces, _ = self.arrays
        record: dict[str, float] = {"chain": chain} if sampler.chains > 1 else {}
        record |= {"epoch": sweep, "loss": loss}
        traces[chain, sweep - 1] = [
            loss,
            *np.asarray(state.scores[self.watched]) - np.mean(state.cuts),
        ]
        if sampler.sample and sampler.task == "regression":
            record["noise"] = sampler.problem.target.scale / float(state.alpha) ** 0.5
        if sweep in sampler.kept:
            at = chain * len(sampler.kept) + sampler.kept.index(sweep)
            draws.w0[at], draws.w[:, at], draws.v[:, at] = recentred(
                state, sampler.groups, self.one_hot
            )
            noise[at], cuts[at] = float(state.alpha) ** -0.5, state.cuts
        return record | self._metrics(state, sweep)

    def saved(self, state: SweepState) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"history": self.history}, {"state": state, "tally": self.arrays}

    def resume(self, position: dict[str, Any], leaves: dict[str, list[Any]]) -> SweepState:
        check_shapes(leaves["tally"], self.arrays)
        self.history = position["history"]
        for array, saved in zip(jax.tree.leaves(self.arrays), leaves["tally"], strict=True):
            array[...] = saved
        return SweepState(Params(*leaves["state"][:3]), *leaves["state"][3:])

    def _metrics(self, state: SweepState, sweep: int) -> dict[str, float]:
        """Of the mean of this chain's kept draws so far; before the first, of its present draw."""
        sampler, data, total = self.sampler, self.validation, self.arrays[-1]
        if data is None:
            return {}
        if sweep > sampler.kept[0] and sweep not in sampler.kept:
            return {key: value for key, value in self.history[-1].items() if "validation" in key}
        x = data.x
        w0, w, v = jax.device_get(state.params)
        if self.collapsed:
            x = self.collapsed.rows
            w, v = self.collapsed.tables(w, v)
        values = Scorer(Params(w0, w, v), threads=sampler.config.train.threads)(x).astype(float)
        if sampler.task != "regression":
            p = class_probabilities(values[:, None], np.asarray(state.cuts)[None])
            values = p[:, 1] if sampler.levels is None else p @ sampler.levels
        if sweep in sampler.kept:
            total[:] = values + total * (sweep > sampler.kept[0])
            values = total / (sampler.kept.index(sweep) + 1)
        scores = logit(values.clip(1e-15, 1 - 1e-15)) if sampler.task == "binary" else values
        found = sampler.problem.target.objective.evaluate(scores, data.y, data.weight)
        return {f"validation_{name}": value for name, value in found.items()}
