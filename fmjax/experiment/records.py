"""Records of finished runs: reading them, and grouping those that differ only in seed or fold."""

import json
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.experiment.settings import flattened, plain
from fmjax.files import StrPath
from fmjax.metrics import sign

Record = dict[str, Any]  # name, config, and either metrics or error
SEEDS = ("train.seed", "data.split_seed")
TRIALS = "trials"  # the folder of a sweep's records


class Trial(NamedTuple):
    """The runs of one setting and one code. `settings` is their flat config, without seeds."""

    settings: dict[str, Any]
    records: list[Record]

    @property
    def done(self) -> list[Record]:
        return [record for record in self.records if "metrics" in record]

    def metric_names(self) -> list[str]:
        """Such as `test_auc`."""
        splits = ("validation", "test")
        names = (f"{s}_{n}" for s in splits for r in self.done for n in r["metrics"].get(s, ()))
        return list(dict.fromkeys(names))

    def sign(self, metric: str) -> int:
        """−1 if higher is better. The runs record that of the user's own metrics."""
        own = {name for r in self.done for name in r["metrics"].get("higher_is_better", ())}
        return -1 if metric.partition("@")[0] in own else sign(metric)

    def each(self, name: str) -> list[tuple[Any, float]]:
        """(the seeds and the fold, the metric) of each run that has it."""
        (split, _, metric), found = name.partition("_"), []
        for record in self.done:
            config = flattened(record["config"])
            value = record["metrics"].get(split, {}).get(metric)
            if value is not None and not np.isnan(value):
                found.append(((*map(config.get, SEEDS), record.get("fold")), float(value)))
        return found

    def values(self, name: str) -> dict[Any, float]:
        """As `each`, but a run that was repeated with the same seeds counts once."""
        return dict(self.each(name))


def trials_of(records: list[Record]) -> list[Trial]:
    trials: dict[str, Trial] = {}
    for record in records:
        settings = {k: v for k, v in flattened(record["config"]).items() if k not in SEEDS}
        code = record.get("code") or record.get("metrics", {}).get("code", {})
        settings |= {f"code.{kind}": label for kind, label in code.items()}
        key = json.dumps(settings, sort_keys=True)
        trials.setdefault(key, Trial(settings, [])).records.append(record)
    return list(trials.values())


def differing_keys(trials: list[Trial]) -> list[str]:
    every = dict.fromkeys(key for trial in trials for key in trial.settings)
    return [key for key in every if len({trial.settings.get(key) for trial in trials}) > 1]


def badness(metric: str) -> Callable[[Trial], Any]:
    """A key for sorting by validation. A trial that failed with some seeds is below all others."""

    def key(trial: Trial) -> Any:
        values = list(trial.values(f"validation_{metric}").values())
        mean = trial.sign(metric) * np.mean(values) if values else np.inf
        return not trial.done, len(trial.done) < len(trial.records), mean

    return key


def read_records(sources: Iterable[Any]) -> list[Record]:
    records: list[Record] = []
    seen: set[Path] = set()
    for source in sources:
        if isinstance(source, list | tuple):
            records += read_records(source)
        elif hasattr(source, "records"):
            records += source.records
        elif hasattr(source, "metrics"):
            name = source.folder.name if source.folder else source.config.model.name
            records.append(
                {"name": name, "config": plain(source.config), "metrics": source.metrics}
            )
        else:
            found = list(_in_folder(source))
            if not found:
                raise InputError(f"{source} holds no run and no sweep")
            records += [record for path, record in found if path.resolve() not in seen]
            seen |= {path.resolve() for path, _ in found}
    return records


def read_record(path: Path) -> Record:
    """From a sweep's trial, or from the `metrics.json` of a run."""
    try:
        record = json.loads(path.read_text("utf-8"))
        if path.name == "metrics.json":
            config = tomllib.loads(path.with_name("config.toml").read_text("utf-8"))
            record = {"name": path.resolve().parent.name, "config": config, "metrics": record}
        [trial] = trials_of([record])
        _ = record["name"], list(map(trial.each, trial.metric_names()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    return record


def _in_folder(name: StrPath) -> Iterator[tuple[Path, Record]]:
    folder = Path(name)
    paths = [*folder.glob("metrics.json"), *sorted(folder.glob(f"{TRIALS}/[!.]*.json"))]
    yield from ((path, read_record(path)) for path in paths)
    if not paths:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.is_symlink() and not child.name.startswith("."):
                yield from _in_folder(child)
