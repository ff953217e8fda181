"""Fit a problem by Gibbs sampling or ALS."""

import time
from typing import Any

import jax
import numpy as np
from scipy.special import logit, ndtri

from fmjax.blocks import Blocked, Collapsed
from fmjax.config import Config
from fmjax.data.groups import read_groups
from fmjax.data.table import Column
from fmjax.errors import DivergenceError, InputError
from fmjax.executors.choice import Scorer
from fmjax.executors.sweeps import MAX_CLASSES, HostData, sweep_data
from fmjax.fitted.posterior import class_probabilities
from fmjax.fitted.record import Posterior
from fmjax.models.fm import FM
from fmjax.models.forms import Params
from fmjax.models.starts import Start
from fmjax.rows import Dataset
from fmjax.solvers.gibbs import SweepState, als_solver, gibbs_solver
from fmjax.training import penalty
from fmjax.training.chains import diagnostics, one_hot_groups, recentred
from fmjax.training.memory import check_fits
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

    def __init__(self, problem: Problem, config: Config, progress: bool) -> None:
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
        s, rank, features = self.config.train, self.config.model.rank, self.problem.features
        y = train.y if self.levels is None else np.searchsorted(self.levels, train.y)
        data = sweep_data(
            train.x, y, task=self.task, weight=train.weight, groups=self.groups,
            executor=s.executor, threads=s.threads, sample=self.sample,
        )  # fmt: skip
        if self.levels is not None and len(data.first_cuts) != len(self.levels) - 1:
            raise InputError("the highest value of the ordinal target is only in validation rows")
        fixed = [penalty.FIXED_WEIGHTS, *[penalty.FIXED_FACTORS] * rank] if s.l2 == "auto" else s.l2
        init, step = gibbs_solver(self.task) if self.sample else als_solver(self.task, fixed)
        self.executor, self.reason = "xla", f"{s.solver} sweeps by segment sums"
        if isinstance(data, HostData):
            self.executor, self.reason = "fused", f"{s.solver} sweeps on the CPU"
        else:
            step = jax.jit(step)

        count = self.chains * len(self.kept)
        shapes = (count,), (features, count), (features, count, rank)
        draws = Params._make(np.zeros(shape, np.float32) for shape in shapes)
        noise, cuts = np.ones(count), np.zeros((count, len(data.first_cuts)))
        watched = np.linspace(0, len(data.y) - 1, min(WATCHED, len(data.y))).astype(int)
        traces = np.zeros((self.chains, self.sweeps, 1 + len(watched)))
        history, one_hot = [], one_hot_groups(getattr(train.x, "main", train.x), self.groups)
        with progress_bar(self.chains * self.sweeps, self.progress) as report:
            for chain in range(self.chains):
                key = jax.random.fold_in(jax.random.key(s.seed), chain)
                state, mean = init(self._start(key, train), data, key), _Mean(self, validation)
                for sweep in range(1, self.sweeps + 1):
                    began = time.perf_counter()
                    state, loss = step(state, data)
                    if not np.isfinite(loss):
                        raise DivergenceError(f"sweep {sweep} overflowed; scale the large values")
                    record: dict[str, float] = {"chain": chain} if self.chains > 1 else {}
                    record |= {"epoch": sweep, "loss": float(loss)}
                    some = np.asarray(state.scores[watched]) - np.mean(state.cuts)
                    traces[chain, sweep - 1] = [loss, *some]
                    if self.sample and self.task == "regression":
                        record["noise"] = self.problem.target.scale / float(state.alpha) ** 0.5
                    if sweep in self.kept:
                        at = chain * len(self.kept) + self.kept.index(sweep)
                        centred = recentred(state, self.groups, one_hot)
                        draws.w0[at], draws.w[:, at], draws.v[:, at] = centred  # type: ignore[index]
                        noise[at], cuts[at] = float(state.alpha) ** -0.5, state.cuts
                    record |= mean.metrics(state, sweep)
                    history.append(record | {"seconds": time.perf_counter() - began})
                    report(len(history), record)
        if not self.history:
            self.history = history
            if self.sample:
                self.diagnostics = diagnostics(traces[:, self.burn_in :], count)
        unmet = ~np.asarray(data.present) & ~self.problem.encoder.stand_ins()
        for table in draws[1:]:
            table[unmet] = 0  # type: ignore[index]
        levels = None if self.levels is None else self.levels.astype(np.float64)
        return draws, Posterior(noise, cuts, levels, self.sample)

    def _start(self, key: Any, train: Dataset) -> Params:
        model = self.config.model
        scale = START_SCALE / (2 if isinstance(train.x, Blocked) else 1)  # lets blocks learn first
        start = Start(model.initializer, scale * model.init_scale)
        params = FM.init(key, self.problem.features, 0, model.rank, start)  # type: ignore[call-arg]
        if self.task == "binary":
            params.w0[...] = ndtri(
                np.clip(np.average(train.y, weights=train.weight), 1e-4, 1 - 1e-4)
            )
        return params


class _Mean:
    """The validation metrics of a chain's kept draws so far; before those, of its present draw."""

    def __init__(self, sampler: Sampler, validation: Dataset | None) -> None:
        self.sampler, self.data, self.count = sampler, validation, 0
        self.total: Any = 0.0
        self.found: dict[str, float] = {}
        if validation is not None:
            x = validation.x
            self.collapsed = Collapsed(x) if isinstance(x, Blocked) else None

    def metrics(self, state: SweepState, sweep: int) -> dict[str, float]:
        sampler, data = self.sampler, self.data
        if data is None or (self.count and sweep not in sampler.kept):
            return self.found
        x, (w0, w, v) = data.x, jax.device_get(state.params)
        if self.collapsed:
            x, (w, v) = self.collapsed.rows, self.collapsed.tables(w, v)
        values = Scorer(Params(w0, w, v), threads=sampler.config.train.threads)(x).astype(float)
        if sampler.task != "regression":
            p = class_probabilities(values[:, None], np.asarray(state.cuts)[None])
            values = p[:, 1] if sampler.levels is None else p @ sampler.levels
        if sweep in sampler.kept:
            self.total, self.count = self.total + values, self.count + 1
            values = self.total / self.count
        scores = logit(values.clip(1e-15, 1 - 1e-15)) if sampler.task == "binary" else values
        found = sampler.problem.target.objective.evaluate(scores, data.y, data.weight)
        self.found = {f"validation_{name}": value for name, value in found.items()}
        return self.found
