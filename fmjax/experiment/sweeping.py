"""Sweeps: every trial with every seed and fold, selected on validation data, and resumable."""

import json
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fmjax.config import Config, SweepConfig, with_keys
from fmjax.data.splits import assign_folds
from fmjax.errors import DivergenceError, InputError
from fmjax.experiment import folders, report
from fmjax.experiment.comparing import TRIALS, Record, Summary, read_record, summarise
from fmjax.experiment.inputs import data_names, fingerprint, read_inputs
from fmjax.experiment.jobs import Job, Run, job_of, load_job, solve
from fmjax.experiment.printing import print_run, print_table
from fmjax.experiment.running import split_code, write_run
from fmjax.experiment.search import numbered, trials
from fmjax.experiment.settings import ConfigLike, config_path, load_config, plain, to_toml
from fmjax.experiment.streaming import streams
from fmjax.files import StrPath, atomic
from fmjax.io.manifest import SWEEP_FILES, Manifest
from fmjax.io.overlap import check_outputs
from fmjax.kernels.plan import keeping_plans
from fmjax.markup import printable
from fmjax.metrics import HIGHER_IS_BETTER, RANKING
from fmjax.objectives import BUILT_IN, METRICS, OBJECTIVES
from fmjax.training.method import Method, choose_method
from fmjax.training.problem import Problem
from fmjax.user_code import UserCode

HELD_OUT = 0.2  # for selection, if the config has no validation rows


@dataclass(frozen=True)
class Sweep:
    """
    Attributes:
        records: for each run, its config and its metrics or error.
        summary: a row for each trial, best first; `fmjax.compare(sweep)` gives a frame.
        best: the best trial's run, with its first seed, on all the folds together.
    """

    config: Config
    records: list[Record]
    summary: Summary
    best: Run
    metric: str

    def __repr__(self) -> str:
        return f"<fmjax sweep of {len(self.summary.rows)} trials; the best is {self.best!r}>"

    def _repr_html_(self) -> str:
        histories = {r["name"]: r["history"] for r in reversed(self.records) if "history" in r}
        top = [row["name"] for row in self.summary.rows if row["n"]][:6]
        return report.sweep_body(self, self.metric, {name: histories[name] for name in top})


def sweep(
    config: ConfigLike,
    *,
    out: StrPath | None = None,
    same_code: bool = False,
    verbose: bool = False,
    model: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    **overrides: Any,
) -> Sweep:
    """What `fmjax sweep` does. The arguments are those of `fmjax.run`.

    With `out`, each finished run is kept there, and the same call again does only the rest.
    With a model, loss or optimiser of your own, that needs your word: `same_code=True`.
    """
    code, overrides = split_code(model, loss, optimizer, None, overrides)
    settings = load_config(config, overrides)
    if settings.sweep is None or settings.train.start:
        raise InputError("a sweep needs a [sweep] table, and cannot go on from train.start")
    if out is not None and settings.train.optimizer == "auto" and _began_with_adagrad(Path(out)):
        settings = with_keys(settings, optimizer="adagrad")
    plan = settings.sweep
    assert plan is not None
    by_number = numbered(candidates := trials(settings))
    runner = _Runner(code, plan)
    metric = runner.metric(list(by_number.values()))
    folder = None if out is None else Path(out)
    if folder:
        data = {name for trial in candidates for name in data_names(trial.data)}
        check_outputs([folder / name for name in SWEEP_FILES[1:]], data, [config_path(config)])
        _claim(folder, settings, candidates, same_code or not code.given)
    seeds = list(dict.fromkeys(plan.seeds)) or [settings.train.seed]
    runs = list(product(by_number.items(), seeds, range(plan.folds) if plan.folds else [None]))
    records = []
    for count, ((number, trial), seed, fold) in enumerate(runs, 1):
        stem = f"{number:05}-seed{seed}" + ("" if fold is None else f"-fold{fold}")
        path = folder and folder / TRIALS / f"{stem}.json"
        if path and path.exists():
            record = runner.reread(path, trial)
        else:
            record = runner.record(f"trial {number}", _seeded(trial, seed), fold)
            if path:
                _write(path, json.dumps(record))
        records.append(record)
        if verbose:
            result = record.get("error") or record["metrics"]["validation"].get(metric)
            print(f"{count}/{len(runs)} {stem}: {metric} {printable(result)}", flush=True)

    summary = summarise(records)
    summary.rows.sort(key=_badness(metric))
    if not summary.rows[0]["n"]:
        raise InputError(f"every trial failed; the first said: {records[0]['error']}")
    winner = by_number[int(summary.rows[0]["name"].split()[1])]
    first = next(r for r in records if r["name"] == summary.rows[0]["name"] and "metrics" in r)
    best = runner.run(_seeded(winner, first["config"]["train"]["seed"]), None)
    done = Sweep(settings, records, summary, best, metric)
    if folder:
        with folders.replacing(folder / "best", overwrite=True) as scratch:
            write_run(best, scratch)
        _write(folder / "report.html", report.page("fmjax sweep", done._repr_html_()))
    if verbose:
        print_table(summary.cells())
        print(f"the best by validation {metric} is {summary.rows[0]['name']}")
        print_run(best.metrics, folder and folder / "best")
    return done


class _Runner:
    """Reads and encodes once for all the trials with the same data."""

    def __init__(self, code: UserCode, plan: SweepConfig) -> None:
        self.code, self.plan = code.checked(), plan
        self._inputs = lru_cache(1)(read_inputs)
        self._jobs: dict[Any, Job] = {}
        self._plans: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._settled: dict[str, tuple[Method, dict[str, str]]] = {}

    def metric(self, configs: list[Config]) -> str:
        """The one that selects. The values of different losses cannot be compared."""
        if len({repr(self.code.named_in(config)) for config in configs}) < len(configs):
            raise InputError("sweep.space varies a key that your own code replaces; register it")
        each = {repr((c.train.loss, c.train.loss_options)): c for c in reversed(configs)}
        offered = []
        for config in each.values():
            method = self._method(config)[0]
            problem = self._job(method, None).problem
            offered.append(
                problem.task(method).metrics if isinstance(problem, Problem) else RANKING
            )
        known = [name for name in offered[0] if all(name in names for names in offered)]
        known = [name for name in known if name != "loss" or len(each) == 1]
        metric = self.plan.metric or configs[0].train.monitor or next(iter(known), "loss")
        if metric == "loss" and len(each) > 1:
            raise InputError("the trials have different losses; name another as sweep.metric")
        if metric not in known:
            raise InputError(f"sweep.metric must be one of {', '.join(known)}, not {metric!r}")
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
            metrics = {"validation": metrics["test"], "seconds": metrics["seconds"]}
        elif "validation" not in metrics:
            raise InputError("a sweep needs validation rows; give data.validation or sweep.folds")
        return record | {"metrics": metrics, "history": done.history}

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
        if metric and (metric in METRICS or own_loss) and metric not in (train.metrics or ()):
            config = with_keys(config, metrics=(*(train.metrics or ()), metric))
        method = choose_method(config, self.code)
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


def _seeded(config: Config, seed: int) -> Config:
    return with_keys(config, seed=seed)


def _badness(metric: str) -> Callable[[dict[str, Any]], Any]:
    """A trial that failed with some seeds ranks below every one that did not."""

    def key(row: dict[str, Any]) -> Any:
        mean = row.get(f"validation_{metric}_mean", np.nan)
        signed = -mean if metric in HIGHER_IS_BETTER else mean
        return not row["n"], row["failures"] > 0, np.nan_to_num(signed, nan=np.inf)

    return key


def _claim(folder: Path, config: Config, candidates: list[Config], same_code: bool) -> None:
    """Take an empty folder, or one that holds this same sweep over the same data."""
    files = sorted({fingerprint(data) for data in {trial.data for trial in candidates}})
    heading = f"# data: {' '.join(files)}\n"
    marker, manifest = folder / "sweep.toml", Manifest(folder)
    if not (marker.name in manifest.names() and marker.exists()):
        folders.check_free(folder, overwrite=False, remedy="choose another --out")
        manifest.claim(SWEEP_FILES)
        _write(marker, heading + to_toml(config))
    elif not _describes(marker.read_text("utf-8"), heading, config):
        raise InputError(
            f"{folder} holds a sweep with other settings or data; choose another --out"
        )
    elif not same_code:
        raise InputError(
            f"{folder} holds earlier trials; if your code is unchanged, pass same_code=True"
        )


def _began_with_adagrad(folder: Path) -> bool:
    """Release 0.2.0 wrote that default into sweep.toml, and the rest of its trials must match."""
    with suppress(OSError, ValueError, KeyError):
        began = tomllib.loads((folder / "sweep.toml").read_text("utf-8"))
        return bool(began["train"]["optimizer"] == "adagrad")
    return False


def _describes(marker: str, heading: str, config: Config) -> bool:
    """Whether the text of a sweep.toml has this data hash and these settings."""
    try:
        return marker.startswith(heading) and to_toml(
            load_config(tomllib.loads(marker))
        ) == to_toml(config)
    except tomllib.TOMLDecodeError:
        return False


def _write(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, "utf-8")
