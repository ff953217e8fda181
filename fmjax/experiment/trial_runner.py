"""Train the trials of a sweep, which share their data and their compiled code."""

from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from fmjax.config import Config, SweepConfig, with_keys
from fmjax.data.splits import assign_folds
from fmjax.errors import DivergenceError, InputError
from fmjax.experiment.inputs import data_names, read_inputs
from fmjax.experiment.jobs import Job, Run, job_of, load_job, solve
from fmjax.experiment.records import Record, read_record
from fmjax.experiment.settings import plain
from fmjax.experiment.streaming import streams
from fmjax.fitted.ranking_evaluation import full_metric_name, ranking_metric_names
from fmjax.io.locations import STDIN
from fmjax.kernels.plan import keeping_plans
from fmjax.machine import accelerator, available_cores
from fmjax.metrics import sign
from fmjax.objectives import BUILT_IN, METRICS, OBJECTIVES
from fmjax.training.method import Method, choose_method
from fmjax.training.problem import Problem
from fmjax.user_code import UserCode

HELD_OUT = 0.2  # for selection, if the config has no validation rows
SMALL_ROWS = 20_000  # up to here a fit keeps only one core busy
RUNS_PER_PROCESS, MAX_PROCESSES = 4, 8  # by default; each takes seconds and about 0.5 GB to start


class TrialRunner:
    """Reads and encodes once for all the trials with the same data.

    Attributes:
        best: (its badness, its config, the run), of the best so far that had the first seed.
    """

    def __init__(self, code: UserCode, plan: SweepConfig, first_seed: int, rules: int) -> None:
        self.code, self.plan = code.checked(), plan
        self._inputs = lru_cache(1)(read_inputs)
        self._jobs: dict[Any, Job] = {}
        self._plans: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._settled: dict[str, tuple[Method, dict[str, str]]] = {}
        self._first_seed, self._rules = first_seed, rules
        self._selects_by: str | None = None
        self._rows = 0
        self.best: tuple[float, Config, Run] | None = None

    def __reduce__(self) -> Any:
        """Another process reads the data for itself."""
        return TrialRunner, (self.code, self.plan, self._first_seed, self._rules)

    def processes(self, configs: list[Config], jobs: int | None) -> int:
        """How many share these runs, once `metric` has read the data. `jobs` is what was asked."""
        reads_stdin = any(STDIN in data_names(config.data) for config in configs)
        if reads_stdin or accelerator() or jax.process_count() > 1:
            return 1
        most = min(available_cores(), MAX_PROCESSES, len(configs) // RUNS_PER_PROCESS)
        return max(min(jobs or (most if self._rows <= SMALL_ROWS else 1), len(configs)), 1)

    def metric(self, configs: list[Config]) -> str:
        """The one that selects. The values of different losses cannot be compared."""
        if len({repr(self.code.named_in(config)) for config in configs}) < len(configs):
            raise InputError("sweep.space varies a key that your own code replaces; register it")
        each = {repr((c.train.loss, c.train.loss_options)): c for c in reversed(configs)}
        offered = []
        for config in each.values():
            method = self._method(config)[0]
            problem = self._job(method, None).problem
            self._rows = max(self._rows, problem.rows)
            offered.append(
                problem.task(method).metrics
                if isinstance(problem, Problem)
                else ranking_metric_names(method.config)
            )
        known = [name for name in offered[0] if all(name in names for names in offered)]
        known = [name for name in known if name != "loss" or len(each) == 1]
        metric = self.plan.metric or configs[0].train.monitor or next(iter(known), "loss")
        if configs[0].data.task == "ranking":
            metric = full_metric_name(configs[0], metric)
        if metric == "loss" and len(each) > 1:
            raise InputError("the trials have different losses; name another as sweep.metric")
        if metric not in known:
            raise InputError(f"sweep.metric must be one of {', '.join(known)}, not {metric!r}")
        self._selects_by = metric
        return metric

    def run(self, config: Config, fold: int | None) -> Run:
        method = self._method(config)[0]
        job = self._job(method, fold)
        with keeping_plans(self._plans):
            return solve(job, method)

    def record(self, name: str, config: Config, fold: int | None) -> Record:
        record = {"name": name, "config": plain(self.code.named_in(config)), "fold": fold}
        try:
            record["code"] = self._method(config)[1]
            done = self.run(config, fold)
        except (DivergenceError, InputError) as error:
            return record | {"error": str(error)}
        metrics = done.metrics
        if fold is not None:  # the fold played the part of a test set: stopping never saw it
            kept = {
                key: metrics[key]
                for key in ("seconds", "train_seconds", "parameters", "higher_is_better")
            }
            metrics = {"validation": metrics["test"]} | kept
        elif "validation" not in metrics:
            raise InputError("a sweep needs validation rows; give data.validation or sweep.folds")
        elif config.train.seed == self._first_seed:
            self._keep_if_best(config, done)
        return record | {"metrics": metrics, "history": done.history}

    def _keep_if_best(self, config: Config, done: Run) -> None:
        """It spares training the winner again, unless the other seeds choose another."""
        if self._selects_by and (value := done.metrics["validation"].get(self._selects_by)):
            badness = sign(self._selects_by) * value
            self.best = (
                self.best if self.best and self.best[0] <= badness else (badness, config, done)
            )

    def reread(self, path: Path, config: Config) -> Record:
        """An earlier record, unless other code made it."""
        record = read_record(path)
        if record.get("code") and record["code"] != self._method(config)[1]:
            raise InputError(f"{path} was made with other code of yours; choose another --out")
        return record

    def _method(self, config: Config) -> tuple[Method, dict[str, str]]:
        """(the method, its fingerprints). Trials with the same code share what is compiled."""
        data, train, metric = config.data, config.train, self.plan.metric
        if not (self.plan.folds or data.validation or data.validation_fraction is not None):
            config = with_keys(config, validation_fraction=HELD_OUT)
        own_loss = self.code.loss or train.loss in OBJECTIVES.keys() - BUILT_IN
        if (
            metric
            and (metric.partition("@")[0] in METRICS or own_loss)
            and metric not in (train.metrics or ())
        ):
            config = with_keys(config, metrics=(*(train.metrics or ()), metric))
        method = choose_method(config, self.code).under_rules(self._rules)
        model = None if self.code.model or not method.code.model else config.model
        key = repr((model, train.loss, train.loss_options))
        if key not in self._settled:
            self._settled[key] = method, method.code.fingerprints(method.config)
        first, fingerprints = self._settled[key]
        return method._replace(code=first.code, objective=first.objective), fingerprints

    def _job(self, method: Method, fold: int | None) -> Job:
        key = method.config.data, streams(method), method.data_choices, fold
        job = self._jobs.pop(key) if key in self._jobs else self._prepare(method, fold)
        self._jobs[key] = job  # the last is the latest used
        if len(self._jobs) > (self.plan.folds or 1) + 1:
            del self._jobs[next(iter(self._jobs))]
        if isinstance(job.problem, Problem):
            return job
        return job._replace(problem=job.problem.using(method))

    def _prepare(self, method: Method, fold: int | None) -> Job:
        if fold is None or not self.plan.folds:
            return load_job(method)
        inputs = self._inputs(method.config.data)
        folds = assign_folds(inputs.train.x, self.plan.folds, method.config.data)
        parts = [inputs.train.take(np.flatnonzero(m)) for m in (folds != fold, folds == fold)]
        if not len(parts[1]):
            raise InputError(f"there are too few rows or groups for {self.plan.folds} folds")
        return job_of(inputs._replace(train=parts[0], test=parts[1]), method)
