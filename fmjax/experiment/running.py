"""Run a config, with its folder: checkpoints, resuming, and the files at the end."""

import csv
import dataclasses
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import optax

from fmjax.config import READING_KEYS, Config
from fmjax.data.column_types import KINDS
from fmjax.errors import InputError
from fmjax.experiment import folders
from fmjax.experiment.inputs import data_names, fingerprint
from fmjax.experiment.jobs import Run, load_job, solve
from fmjax.experiment.printing import print_run
from fmjax.experiment.records import read_record
from fmjax.experiment.settings import (
    ConfigLike,
    config_path,
    load_config,
    plain,
    raw_values,
    to_toml,
)
from fmjax.files import StrPath
from fmjax.fitted.loading import load
from fmjax.fitted.model import Fitted
from fmjax.io.manifest import MODEL_FILE, RUN_FILES, Manifest
from fmjax.io.overlap import check_outputs
from fmjax.losses import Loss
from fmjax.models.interface import Model
from fmjax.objectives import Objective
from fmjax.training.checkpoints import CODE, Checkpoints, check_same
from fmjax.training.method import choose_method, idle_settings
from fmjax.training.progress import print_problem
from fmjax.user_code import UserCode

_ENCODING = ("task", "columns", "ignore", *KINDS, "numbers", "min_count", "hash_buckets")
_HARDWARE = ("threads", "devices", "shard_tables", "checkpoint_seconds", "start")


def run(
    config: ConfigLike,
    *,
    out: StrPath | None = None,
    overwrite: bool = False,
    resume: bool = False,
    verbose: bool = False,
    model: Model | dict[str, Any] | None = None,
    loss: Loss | Objective | str | None = None,
    optimizer: optax.GradientTransformation | str | None = None,
    callback: Callable[..., Any] | None = None,
    **overrides: Any,
) -> Run:
    """Train and evaluate a model from a config, as `fmjax run` does.

    Args:
        config: a TOML file, the name of a bundled task, or a dict of the same tables.
        out: the folder to write. Nothing is written without it.
        overwrite: replace an earlier run in `out`.
        resume: go on from the checkpoint in `out`, or start if there is none.
        verbose: print the columns, a progress bar and the metrics.
        model, loss, optimizer: your own, in place of those that the config names.
        callback: called with an `Epoch` after each one.
        overrides: such as `rank=8`, `train__epochs=3` or `**{"train.epochs": 3}`.

    Returns:
        A `Run`, with the fitted model, its metrics and its history.

    Examples:
        >>> config = {"data": {"train": "bundled:weather-test", "target": "humid"}}
        >>> sorted(fmjax.run(config, epochs=1).metrics["validation"])
        ['mae', 'rmse']
    """
    began = time.perf_counter()
    code, overrides = split_code(model, loss, optimizer, callback, overrides)
    settings = load_config(config, overrides)
    if settings.sweep is not None:
        raise InputError("the config has a [sweep] table; use `fmjax sweep`, or remove the table")
    start = load(settings.train.start, *code[:2]) if settings.train.start else None
    if start is not None:
        settings = _continued(start, config, overrides, settings)
        given = {key: getattr(settings.data, key) for key in READING_KEYS}
        changed = {key for key in given if given[key] != getattr(start.config.data, key)}
        start = start.with_reading(**{key: given[key] for key in changed})
    method = choose_method(settings, code, start)
    if out is None and resume:
        raise InputError("resuming needs the run's folder: give --out")
    first_host, checkpoints = jax.process_index() == 0, None
    if out is not None:
        out = Path(out)
        checkpoints = Checkpoints(
            out,
            lambda: _identity(method.config, method.code.fingerprints(method.config)),
            settings.train.checkpoint_seconds,
        )
        checkpoints.idle = idle_settings(method.config)
        if settings.model.rank == "auto":  # release 0.2.0 noted its own default
            checkpoints.idle.add("rank")
        if resume and not checkpoints.resume() and (done := _finished(out, checkpoints, code)):
            if verbose and first_host:
                print_run(done.metrics, out)
            return done
        if first_host:
            written = [out / name for name in RUN_FILES]
            check_outputs(
                written, data_names(settings.data), [config_path(config), settings.train.start]
            )
            folders.check_free(out, overwrite or resume)
            checkpoints.check_free()
        if not resume:
            checkpoints.clear()
    verbose &= first_host
    method = method.under_rules(checkpoints.rules) if checkpoints else method
    job = load_job(method)
    if verbose:
        print_problem(job.problem)
    with checkpoints.catching_interrupts() if checkpoints else nullcontext():
        done = solve(job, method, verbose, began, checkpoints)
    if checkpoints and isinstance(out, Path) and first_host:
        done.metrics["data_hash"] = checkpoints.identity()["the data"]
        with folders.replacing(out, overwrite or resume) as scratch:
            write_run(done, scratch)
        checkpoints.clear()
        done = dataclasses.replace(done, folder=out)
    if verbose:
        print_run(done.metrics, done.folder)
    return done


def _identity(config: Config, code: Any, data_hash: str | None = None) -> dict[str, Any]:
    """What a resumed run must share: all but where the files are, and what it runs on."""
    values = plain(config)
    for table in [values["data"], *values["data"]["join"]]:
        for key in ("train", "validation", "test", "groups", "path"):
            table[key] = key in table
    flat = {
        f"{name}.{key}": value for name, table in values.items() for key, value in table.items()
    }
    flat = {
        key: value for key, value in flat.items() if key.removeprefix("train.") not in _HARDWARE
    }
    flat |= {} if code is None else {CODE: code}
    return flat | {"the data": data_hash or fingerprint(config.data)}


def _finished(out: Path, checkpoints: Checkpoints, code: UserCode) -> Run | None:
    """The run in `out`, if it ended. A folder that holds anything else is refused."""
    manifest = Manifest(out)
    if not (manifest.exists() or folders.is_empty(out)):
        raise InputError(f"{out} holds no run to resume, and is not empty")
    if not ("metrics.json" in manifest.names() and (out / "metrics.json").exists()):
        return None
    metrics = read_record(out / "metrics.json")["metrics"]
    config = load_config(out / "config.toml")
    check_same(
        _identity(config, metrics.get("code"), metrics.get("data_hash", "?")),
        checkpoints.identity(),
        out,
        checkpoints.idle,
    )
    with (out / "history.csv").open() as file:
        history = [{key: float(x) for key, x in row.items()} for row in csv.DictReader(file)]
    return Run(config, load(out, *code[:2]), metrics, history, out)


def split_code(
    model: Any, loss: Any, optimizer: Any, callback: Any, overrides: dict[str, Any]
) -> tuple[UserCode, dict[str, Any]]:
    """Names and tables are overrides; anything else is the user's code."""
    given = {"model": model, "loss": loss, "optimizer": optimizer}
    named = {key: value for key, value in given.items() if isinstance(value, str | dict)}
    code = UserCode(callback=callback, **{key: given[key] for key in given.keys() - named})
    if isinstance(model, str):
        named["model"] = {"name": model}
    return code, named | overrides


def write_run(done: Run, folder: Path) -> None:
    from fmjax.experiment import plots, report  # matplotlib takes a while to import

    (folder / "config.toml").write_text(to_toml(done.config), "utf-8")
    done.model.save(folder / MODEL_FILE)
    with (folder / "history.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(done.history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(done.history)
    curves = plots.curves(done.history, done.metrics["best_epoch"])
    (folder / "curves.svg").write_text(curves, "utf-8")
    page = report.page("fmjax run", report.run_body(done, curves))
    (folder / "report.html").write_text(page, "utf-8")
    (folder / "metrics.json").write_text(json.dumps(done.metrics, indent=2) + "\n")


def _continued(start: Fitted, config: ConfigLike, overrides: Any, given: Config) -> Config:
    """The settings of `start`, under those that are given now."""
    if start.target.task == "ranking":
        return given  # which `choose_method` refuses
    earlier = plain(start.config)
    for key in ("epochs", "start"):
        earlier["train"].pop(key, None)
    earlier["data"] |= {"target": start.target.column, "test_fraction": 0.0}
    settings = load_config(load_config(earlier, raw_values(config)[0]), overrides)
    for key in _ENCODING:
        if getattr(settings.data, key) != getattr(start.config.data, key):
            raise InputError(f"{given.train.start} fixes data.{key}; leave it out")
    return settings
