"""One run without its folder: load the data, fit, and evaluate."""

import platform
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
import optax

import fmjax
from fmjax.config import Config
from fmjax.data.crosses import with_crosses
from fmjax.data.rules import RULES
from fmjax.errors import InputError
from fmjax.experiment import report
from fmjax.experiment.inputs import Inputs, read_inputs
from fmjax.experiment.streaming import stream_problem, streams
from fmjax.fitted.evaluation import Tally
from fmjax.fitted.model import Fitted
from fmjax.rows import Dataset
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.custom import Custom
from fmjax.training.driver import fit
from fmjax.training.problem import Problem, prepare
from fmjax.training.rank import fit_ranker

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Run:
    """
    Attributes:
        config: the settings, with every default filled in.
        model: the fitted model.
        metrics: what `metrics.json` holds.
        history: a row for each epoch.
        folder: where it was written, if it was.
    """

    config: Config
    model: Fitted
    metrics: dict[str, Any]
    history: list[dict[str, float]]
    folder: Path | None = None

    def __repr__(self) -> str:
        figures = {split: self.metrics[split] for split in SPLITS if split in self.metrics}
        return f"<fmjax run of {self.model!r}: {figures}>"

    def _repr_html_(self) -> str:
        return report.run_body(self)


class Job(NamedTuple):
    """The data of a run. Ranking has no `problem`; rows that stream have no `inputs`.

    Attributes:
        test: model → its evaluation on the test rows, if there are any.
    """

    inputs: Inputs | None
    problem: Problem | None
    test: Callable[[Fitted], dict[str, Any]] | None
    headerless: int | None


def load_job(
    config: Config, custom: Custom, start: Fitted | None = None, rules: int = RULES
) -> Job:
    if not streams(config):
        return job_of(read_inputs(config.data, start), config, custom, start, rules)
    problem, reader, shards = stream_problem(config, custom.loss is None, rules)

    def test(model: Fitted) -> dict[str, Any]:
        if shards is None:
            return model.evaluate_parts(reader.chunks(config.data.test or ""))
        return _tallied(model, map(shards.read, range(len(shards.sizes))))

    return Job(None, problem, test if shards or config.data.test else None, reader.headerless)


def job_of(
    inputs: Inputs, config: Config, custom: Custom, start: Fitted | None = None, rules: int = RULES
) -> Job:
    problem, test = None, inputs.test
    if config.data.task != "ranking":
        problem = prepare(
            inputs.train,
            inputs.validation,
            config,
            sides=inputs.sides,
            start=start,
            update=bool(start),
            standardise=custom.loss is None,
            rules=rules,
        )
    elif custom.given:
        raise InputError("ranking takes no model, loss, optimizer or callback of your own")
    return Job(
        inputs, problem, (lambda m: m.evaluate_parts([test])) if test else None, inputs.headerless
    )


def _tallied(model: Fitted, parts: Iterable[Dataset]) -> dict[str, Any]:
    tally = Tally(model.target, model.record.baseline)
    for x, y, weight in parts:
        tally.add(model.scores(x), y, weight, {})
    return tally.result()


def solve(
    job: Job,
    config: Config,
    custom: Custom,
    start: Fitted | None = None,
    progress: bool = False,
    began: float | None = None,
    checkpoints: Checkpoints | None = None,
) -> Run:
    """Fit and evaluate."""
    fitting = time.perf_counter()
    inputs, problem, test, headerless = job
    if problem is not None:
        found = fit(
            problem, config, custom, start=start, progress=progress, checkpoints=checkpoints
        )
    else:
        assert inputs is not None
        found = fit_ranker(
            *inputs[:2], config, inputs.sides, progress=progress, checkpoints=checkpoints
        )
    trained = time.perf_counter()
    model = found.model
    model.record.headerless = model.record.headerless or headerless
    results = {"validation": found.validation} if found.validation else {}
    if test:
        results["test"] = test(model)
    if problem and not results:  # for want of better, a sample of the training rows
        rows = slice(None, None, -(-len(problem.everything.y) // 100_000))
        x, y, weight = problem.everything.take(rows)
        x = with_crosses(x, model.crosses) if model.crosses else x
        results = {"train": _tallied(model, [Dataset(x, y, weight)])}
    metrics: dict[str, Any] = {split: result["metrics"] for split, result in results.items()}
    for key in ("baseline", "unseen", "calibration"):
        metrics[key] = {split: result[key] for split, result in results.items() if key in result}
    metrics |= {
        "rows": {s: result["rows"] for s, result in results.items()}
        | {"train": problem.rows if problem else len(inputs[0]) if inputs else 0},
        "unmatched": problem.unmatched if problem else {},
        "task": model.target.task,
        "features": model.encoder.features,
        "epochs": len(found.history),
        "best_epoch": found.best_epoch,
        "refitted": found.refitted,
        **(found.diagnostics or {}),
        "seconds": time.perf_counter() - (began or fitting),
        "train_seconds": trained - fitting,
        "executor": found.executor,
        "executor_reason": found.reason,
        "device": f"{jax.default_backend()}: {jax.devices()[0].device_kind}",
        "versions": {m.__name__: m.__version__ for m in (fmjax, jax, optax, np)}
        | {"python": platform.python_version()},
    }
    return Run(
        msgspec.structs.replace(config, model=model.config.model), model, metrics, found.history
    )
