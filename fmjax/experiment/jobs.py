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
from fmjax import objectives
from fmjax.config import Config
from fmjax.experiment.inputs import Inputs, read_inputs
from fmjax.experiment.settings import flattened, plain
from fmjax.experiment.streaming import stream_problem, streams
from fmjax.fitted.evaluation import Tally
from fmjax.fitted.model import Fitted
from fmjax.fitted.shuffling import sample_of
from fmjax.metrics import sign
from fmjax.models.layers import without_moments
from fmjax.rows import Dataset
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.downsampling import restored
from fmjax.training.driver import fit
from fmjax.training.method import Method
from fmjax.training.problem import Problem, prepare
from fmjax.training.rank_problem import RankProblem

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Run:
    """What `fmjax.run` returns.

    Attributes:
        config: the settings, with every default filled in.
        model: the fitted model.
        metrics: what `metrics.json` holds.
        history: a row for each epoch.
        folder: where it was written, if it was.
        sample: a few encoded training rows, on which the report looks at the model.
    """

    config: Config
    model: Fitted
    metrics: dict[str, Any]
    history: list[dict[str, float]]
    folder: Path | None = None
    sample: Any = None

    @property
    def flat_config(self) -> dict[str, Any]:
        """The config as a flat dict with keys such as `model.rank`, for experiment trackers."""
        return flattened(plain(self.config))

    def __repr__(self) -> str:
        figures = {split: self.metrics[split] for split in SPLITS if split in self.metrics}
        return f"<fmjax run of {self.model!r}: {figures}>"

    def _repr_html_(self) -> str:
        from fmjax.experiment import report  # which imports matplotlib

        return report.run_body(self)


class Job(NamedTuple):
    """The data of a run.

    Attributes:
        test: model → its evaluation on the test rows, if there are any.
    """

    problem: Problem | RankProblem
    test: Callable[[Fitted], dict[str, Any]] | None
    headerless: int | None


def load_job(method: Method) -> Job:
    data = method.config.data
    if not streams(method):
        return job_of(read_inputs(data, method.start), method)
    problem, reader, shards = stream_problem(method)

    def test(model: Fitted) -> dict[str, Any]:
        if shards is None:
            return model.evaluate_parts(reader.chunks(data.test or ""))
        return _tallied(model, map(shards.read, range(len(shards.sizes))))

    return Job(problem, test if shards or data.test else None, reader.headerless)


def job_of(inputs: Inputs, method: Method) -> Job:
    test, update = inputs.test, method.start is not None
    problem = prepare(inputs.train, inputs.validation, method, sides=inputs.sides, update=update)
    if test and method.config.data.negative_rate and not method.config.data.test:  # split off
        test = restored(test, problem.target.encode(test.y), method.config)  # type: ignore[union-attr]
    return Job(problem, (lambda m: m.evaluate_parts([test])) if test else None, inputs.headerless)


def _tallied(model: Fitted, parts: Iterable[Dataset]) -> dict[str, Any]:
    """The evaluation on parts of the training file."""
    tally = Tally(model.task, model.record.baseline)
    for part in parts:
        tally.add(
            model.predictor.for_metrics(part.x), restored(part, part.targets, model.config), {}
        )
    return tally.result()


def solve(
    job: Job,
    method: Method,
    progress: bool = False,
    began: float | None = None,
    checkpoints: Checkpoints | None = None,
) -> Run:
    """Fit and evaluate."""
    fitting, config = time.perf_counter(), method.config
    problem, test, headerless = job
    found = fit(problem, method, progress, checkpoints)
    trained = time.perf_counter()
    model = found.model
    model.record.headerless = model.record.headerless or headerless
    results = {"validation": found.validation} if found.validation else {}
    if test:
        results["test"] = test(model)
    if isinstance(problem, Problem) and not results:  # for want of better, some training rows
        rows = slice(None, None, -(-len(problem.everything.y) // 100_000))
        results = {"train": _tallied(model, [problem.everything.take(rows)])}
    metrics: dict[str, Any] = {split: result["metrics"] for split, result in results.items()}
    for key in ("baseline", "recent_baseline", "unseen", "calibration", "undefined"):
        metrics[key] = {split: result[key] for split, result in results.items() if key in result}
    metrics |= {
        "rows": {s: result["rows"] for s, result in results.items()} | {"train": problem.rows},
        "unmatched": problem.unmatched,
        "code": method.code.fingerprints(config),
        "higher_is_better": [name for name in objectives.METRICS if sign(name) < 0],
        "task": model.target.task,
        "features": model.encoder.features,
        "parameters": _parameter_count(model),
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
    config = msgspec.structs.replace(config, model=model.config.model)
    return Run(config, model, metrics, found.history, sample=sample_of(problem.sample(model)))


def _parameter_count(model: Fitted) -> int:
    """Of those that are learnt; for a Bayesian model, of one draw."""
    learnt = jax.tree.leaves(without_moments(model.params, lambda _: None))
    posterior = model.record.posterior
    return sum(array.size for array in learnt) // (posterior.noise.size if posterior else 1)
