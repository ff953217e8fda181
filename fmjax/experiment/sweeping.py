"""Sweeps: every trial with every seed and fold, selected on validation data, and resumable."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from fmjax.config import Config, with_keys
from fmjax.data.rules import RULES
from fmjax.errors import InputError
from fmjax.experiment import folders
from fmjax.experiment.comparing import Summary, summarise
from fmjax.experiment.inputs import data_names, fingerprint
from fmjax.experiment.jobs import Run
from fmjax.experiment.printing import print_run, print_table
from fmjax.experiment.records import TRIALS, Record, badness, trials_of
from fmjax.experiment.running import split_code, write_run
from fmjax.experiment.search import numbered, trials
from fmjax.experiment.settings import ConfigLike, config_path, flattened, load_config, to_toml
from fmjax.experiment.trial_runner import TrialRunner
from fmjax.experiment.workers import side_by_side
from fmjax.files import StrPath, atomic
from fmjax.io.manifest import SWEEP_FILES, Manifest
from fmjax.io.overlap import check_outputs
from fmjax.markup import printable

MAX_JOBS = 256


@dataclass(frozen=True)
class Sweep:
    """What `fmjax.sweep` returns.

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
        from fmjax.experiment import report  # which imports matplotlib

        histories = {r["name"]: r["history"] for r in reversed(self.records) if "history" in r}
        top = [row["name"] for row in self.summary.rows if row["n"]][:6]
        return report.sweep_body(self, self.metric, {name: histories[name] for name in top})


class Finished(NamedTuple):
    """What a sweep's callback gets for each run.

    Attributes:
        name: that of its trial, which the runs with other seeds and folds share.
        flat_config: as `Run.flat_config`.
        metrics, history: as those of a `Run`; empty if it failed.
        error: why it failed, if it did.
    """

    name: str
    flat_config: dict[str, Any]
    fold: int | None
    metrics: dict[str, Any]
    history: list[dict[str, float]]
    error: str | None


def sweep(
    config: ConfigLike,
    *,
    out: StrPath | None = None,
    same_code: bool = False,
    verbose: bool = False,
    jobs: int | None = None,
    callback: Callable[[Finished], Any] | None = None,
    model: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    **overrides: Any,
) -> Sweep:
    """Search the settings in a config's `[sweep]` table, as `fmjax sweep` does.

    Args:
        config, verbose, model, loss, optimizer, overrides: as for `fmjax.run`.
        out: the folder that keeps each finished run. The same call again does only the rest.
        same_code: your word that your own model, loss or optimiser is that of the earlier call.
        jobs: how many processes train side by side, which changes no result. By default small data
            takes one for each core.
        callback: called in this process as each run ends, with its `name`, `flat_config`, `fold`,
            `metrics`, `history` and `error`.

    Returns:
        A `Sweep`.
    """
    if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise InputError(f"jobs must be from 1 to {MAX_JOBS}, not {jobs!r}")
    code, overrides = split_code(model, loss, optimizer, None, overrides)
    settings = load_config(config, overrides)
    if settings.sweep is None or settings.train.start:
        raise InputError("a sweep needs a [sweep] table, and cannot go on from train.start")
    rules = RULES if out is None else _rules_of(Path(out))
    if rules == 1:  # sweep.toml holds the defaults of its release
        if settings.train.optimizer == "auto":
            settings = with_keys(settings, optimizer="adagrad")
        if settings.model.rank == "auto":
            settings = with_keys(settings, rank=16)
    plan = settings.sweep
    assert plan is not None
    by_number = numbered(candidates := trials(settings))
    seeds = list(dict.fromkeys(plan.seeds)) or [settings.train.seed]
    runner = TrialRunner(code, plan, seeds[0], rules)
    metric = runner.metric(list(by_number.values()))
    folder = None if out is None else Path(out)
    if folder:
        data = {name for trial in candidates for name in data_names(trial.data)}
        check_outputs([folder / name for name in SWEEP_FILES[1:]], data, [config_path(config)])
        _claim(folder, settings, candidates, same_code or not code.given)
    runs = {}
    folds = range(plan.folds) if plan.folds else [None]
    for (number, trial), seed, fold in product(by_number.items(), seeds, folds):
        stem = f"{number:05}-seed{seed}" + ("" if fold is None else f"-fold{fold}")
        runs[stem] = f"trial {number}", with_keys(trial, seed=seed), fold
    found = {}
    for count, (stem, record) in enumerate(_records(runner, runs, folder, jobs, callback), 1):
        found[stem] = record
        if verbose:
            result = record.get("error") or record["metrics"]["validation"].get(metric)
            print(f"{count}/{len(runs)} {stem}: {metric} {printable(result)}", flush=True)

    records = [found[stem] for stem in runs]
    ranked = sorted(trials_of(records), key=badness(metric))
    if not ranked[0].done:
        raise InputError(f"every trial failed; the first said: {records[0]['error']}")
    winner = next(runs[stem][1] for stem in runs if found[stem] is ranked[0].done[0])
    best = runner.best[2] if runner.best and runner.best[1] == winner else runner.run(winner, None)
    summary = summarise(ranked)
    done = Sweep(settings, records, summary, best, metric)
    if folder:
        from fmjax.experiment import report

        with folders.replacing(folder / "best", overwrite=True) as scratch:
            write_run(best, scratch)
        _write(folder / "report.html", report.page("fmjax sweep", done._repr_html_()))
    if verbose:
        print_table(summary.cells())
        print(f"the best by validation {metric} is {summary.rows[0]['name']}")
        print_run(best.metrics, folder and folder / "best")
    return done


def _records(
    runner: TrialRunner, runs: dict[str, Any], folder: Path | None, jobs: int | None, callback: Any
) -> Iterator[tuple[str, Record]]:
    """(a run's name, its record): first those in the folder, and then the others as they end."""
    paths = {stem: folder / TRIALS / f"{stem}.json" for stem in runs} if folder else {}
    kept = {stem: path for stem, path in paths.items() if path.exists()}
    yield from ((stem, runner.reread(paths[stem], runs[stem][1])) for stem in kept)
    stems = [stem for stem in runs if stem not in kept]
    tasks = [runs[stem] for stem in stems]
    processes = runner.processes([config for _, config, _ in tasks], jobs)
    with closing(side_by_side(runner.record, tasks, processes)) as results:
        for number, record in results:
            if folder:
                _write(paths[stems[number]], json.dumps(record))
            if callback:
                outcome = record.get("metrics", {}), record.get("history", []), record.get("error")
                callback(
                    Finished(record["name"], flattened(record["config"]), record["fold"], *outcome)
                )
            yield stems[number], record
    if processes > 1:  # its model would go on scoring with a share of the cores
        runner.best = None


def _claim(folder: Path, config: Config, candidates: list[Config], same_code: bool) -> None:
    """Take an empty folder, or one that holds this same sweep over the same data."""
    files = sorted({fingerprint(data) for data in {trial.data for trial in candidates}})
    heading = f"# data: {' '.join(files)}\n"
    marker, manifest = folder / "sweep.toml", Manifest(folder)
    if not (marker.name in manifest.names() and marker.exists()):
        folders.check_free(folder, overwrite=False, remedy="choose another --out")
        manifest.claim(SWEEP_FILES)
        _write(marker, f"{heading}# rules: {RULES}\n{to_toml(config)}")
    elif not _describes(marker.read_text("utf-8"), heading, config):
        raise InputError(
            f"{folder} holds a sweep with other settings or data; choose another --out"
        )
    elif not same_code:
        raise InputError(
            f"{folder} holds earlier trials; if your code is unchanged, pass same_code=True"
        )


def _rules_of(folder: Path) -> int:
    """Those that the sweep there began under, which the rest of its trials must follow too."""
    with suppress(OSError, ValueError):
        stated = re.search(r"^# rules: (\d+)$", (folder / "sweep.toml").read_text("utf-8"), re.M)
        return int(stated[1]) if stated else 1  # release 0.2.0 stated none
    return RULES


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
