"""Run a config: read, fit, evaluate, and write the run's folder."""

import csv
import json
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import optax

import fmjax
from fmjax.config import Config
from fmjax.data.kinds import KINDS
from fmjax.errors import InputError
from fmjax.experiment import folders, report
from fmjax.experiment.inputs import Inputs, read_inputs
from fmjax.experiment.plots import draw_curves
from fmjax.experiment.settings import ConfigLike, load_config, plain, raw_values, to_toml
from fmjax.files import StrPath
from fmjax.fitted.model import Fitted, load
from fmjax.fitted.storage import FILE_NAME
from fmjax.losses import Loss
from fmjax.models.interface import Model
from fmjax.training.descend import Custom
from fmjax.training.fit import fit
from fmjax.training.printing import print_problem, print_run
from fmjax.training.problem import Problem, prepare

_ENCODING = ("task", "columns", "ignore", *KINDS, "numbers", "min_count", "hash_buckets")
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


def run(
    config: ConfigLike,
    *,
    out: StrPath | None = None,
    overwrite: bool = False,
    verbose: bool = False,
    model: Model | dict[str, Any] | None = None,
    loss: Loss | str | None = None,
    optimizer: optax.GradientTransformation | str | None = None,
    callback: Callable[..., Any] | None = None,
    **overrides: Any,
) -> Run:
    """What `fmjax run` does.

    Args:
        config: a TOML file, the name of a bundled task, or a dict of the same tables.
        out: the folder to write. Nothing is written without it.
        overwrite: replace an earlier run in `out`.
        verbose: print the columns, a progress bar and the metrics.
        model, loss, optimizer: your own, in place of those that the config names.
        callback: called with an `Epoch` after each one.
        overrides: such as `rank=8`, `train__epochs=3` or `**{"train.epochs": 3}`.
    """
    began = time.perf_counter()
    custom, overrides = split_custom(model, loss, optimizer, callback, overrides)
    settings = load_config(config, overrides)
    if settings.sweep is not None:
        raise InputError("the config has a [sweep] table; use `fmjax sweep`, or remove the table")
    start = load(settings.train.start, custom.model) if settings.train.start else None
    if start is not None:
        settings = _continued(start, config, overrides, settings)
    if out is not None:
        folders.check_free(Path(out), overwrite)
    inputs = read_inputs(settings.data, start)
    problem = prepare(
        *inputs[:2],
        settings,
        sides=inputs.sides,
        start=start,
        update=bool(start),
        standardise=custom.loss is None,
    )
    if verbose:
        print_problem(problem)
    done = solve(inputs, problem, settings, custom, start, verbose, began)
    if out is not None:
        with folders.replacing(Path(out), overwrite) as scratch:
            write_run(done, scratch)
        done = Run(done.config, done.model, done.metrics, done.history, Path(out))
    if verbose:
        print_run(done.metrics, done.folder)
    return done


def split_custom(
    model: Any, loss: Any, optimizer: Any, callback: Any, overrides: dict[str, Any]
) -> tuple[Custom, dict[str, Any]]:
    """Names and tables are overrides; anything else is the user's code."""
    given = {"model": model, "loss": loss, "optimizer": optimizer}
    named = {key: value for key, value in given.items() if isinstance(value, str | dict)}
    custom = Custom(callback=callback, **{key: given[key] for key in given.keys() - named})
    if isinstance(model, str):
        named["model"] = {"name": model}
    return custom, named | overrides


def solve(
    inputs: Inputs,
    problem: Problem,
    config: Config,
    custom: Custom,
    start: Fitted | None = None,
    progress: bool = False,
    began: float | None = None,
) -> Run:
    """Fit and evaluate."""
    fitting = time.perf_counter()
    found = fit(problem, config, custom, start=start, progress=progress)
    trained = time.perf_counter()
    model = found.model
    model.record.headerless = model.record.headerless or inputs.headerless
    results = {"validation": found.validation} if found.validation else {}
    if inputs.test:
        results["test"] = model.evaluate(inputs.test)
    if not results:  # for want of better, a sample of the training rows
        every = -(-len(inputs.train) // 100_000)
        results = {
            "train": model.evaluate(inputs.train.take(np.arange(0, len(inputs.train), every)))
        }
    metrics: dict[str, Any] = {split: result["metrics"] for split, result in results.items()}
    for key in ("baseline", "unseen", "calibration"):
        metrics[key] = {split: result[key] for split, result in results.items() if key in result}
    metrics |= {
        "rows": {s: result["rows"] for s, result in results.items()} | {"train": len(inputs.train)},
        "unmatched": problem.unmatched,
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


def write_run(done: Run, folder: Path) -> None:
    (folder / "config.toml").write_text(to_toml(done.config), "utf-8")
    done.model.save(folder / FILE_NAME)
    with (folder / "history.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(done.history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(done.history)
    draw_curves(done.history, done.metrics["best_epoch"], folder / "curves.svg")
    (folder / "report.html").write_text(report.page("fmjax run", report.run_body(done)), "utf-8")
    (folder / "metrics.json").write_text(json.dumps(done.metrics, indent=2) + "\n")


def _continued(start: Fitted, config: ConfigLike, overrides: Any, given: Config) -> Config:
    """The settings of `start`, under those that are given now."""
    earlier = plain(start.config)
    for key in ("epochs", "start"):
        earlier["train"].pop(key, None)
    earlier["data"] |= {"target": start.target.column, "test_fraction": 0.0}
    settings = load_config(load_config(earlier, raw_values(config)[0]), overrides)
    if settings.model != start.config.model:
        raise InputError(f"{given.train.start} fixes the [model] table; leave it out")
    for key in _ENCODING:
        if getattr(settings.data, key) != getattr(start.config.data, key):
            raise InputError(f"{given.train.start} fixes data.{key}; leave it out")
    return settings
