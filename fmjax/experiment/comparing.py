"""Tabulate runs: those that differ only in their seeds or fold, and not in code, make one row."""

import json
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fmjax import markup
from fmjax.errors import InputError
from fmjax.experiment.settings import plain
from fmjax.files import StrPath

Record = dict[str, Any]  # name, config, and either metrics or error
SEEDS = ("train.seed", "data.split_seed")
TRIALS = "trials"  # the folder of a sweep's records


@dataclass(frozen=True)
class Summary:
    """A row for each group of runs: its name, the settings that differ, and its figures."""

    keys: list[str]
    metrics: list[str]
    rows: list[dict[str, Any]]

    def columns(self) -> dict[str, Any]:
        figures = [f"{metric}_{part}" for metric in self.metrics for part in ("mean", "std")]
        names = ["name", *self.keys, "n", "failures", *figures]
        return {name: [row.get(name, np.nan) for row in self.rows] for name in names}

    def cells(self) -> list[list[Any]]:
        def figure(row: dict[str, Any], metric: str) -> str | None:
            mean, std = (row.get(f"{metric}_{part}", np.nan) for part in ("mean", "std"))
            spread = "" if np.isnan(std) else f" ± {std:,.4f}"
            return None if np.isnan(mean) else markup.printable(mean) + spread

        names = ["name", *self.keys, "n", "failures"]
        body = [
            [*map(row.get, names), *(figure(row, m) for m in self.metrics)] for row in self.rows
        ]
        return [[*names, *(metric.replace("_", " ", 1) for metric in self.metrics)], *body]


def compare(*runs: Any) -> Any:
    """A pandas frame with n, failures, and each metric's mean and sample standard deviation.

    Args:
        runs: `Run` and `Sweep` objects, their folders, folders of those, or lists of any of them.
    """
    import pandas as pd

    return pd.DataFrame(summarise(read_records(runs)).columns())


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


def summarise(records: list[Record]) -> Summary:
    groups: dict[str, tuple[dict[str, Any], list[Record]]] = {}
    for record in records:
        settings = {
            f"{table}.{key}": value if isinstance(value, int | float | str) else json.dumps(value)
            for table, values in record["config"].items()
            for key, value in values.items()
            if f"{table}.{key}" not in SEEDS
        }
        code = record.get("code") or record.get("metrics", {}).get("code", {})
        settings |= {f"code.{kind}": label for kind, label in code.items()}
        groups.setdefault(json.dumps(settings, sort_keys=True), (settings, []))[1].append(record)
    every = dict.fromkeys(key for settings, _ in groups.values() for key in settings)
    keys = [key for key in every if len({s.get(key) for s, _ in groups.values()}) > 1]
    rows, metrics = [], dict[str, None]()
    for settings, members in groups.values():
        done = [record["metrics"] for record in members if "metrics" in record]
        row = {"name": members[0]["name"], "n": len(done), "failures": len(members) - len(done)}
        for split in ("validation", "test"):
            for name in dict.fromkeys(name for found in done for name in found.get(split, ())):
                values = np.array([found.get(split, {}).get(name) for found in done], float)
                values = values[~np.isnan(values)]
                metrics[label := f"{split}_{name}"] = None
                row[label + "_mean"] = float(values.mean()) if len(values) else np.nan
                row[label + "_std"] = float(values.std(ddof=1)) if len(values) > 1 else np.nan
        rows.append(row | {key: settings.get(key) for key in keys})
    return Summary(keys, list(metrics), rows)


def to_latex(summary: Summary) -> str:
    """A tabular, for the booktabs package."""
    head, *body = (" & ".join(map(markup.latex, row)) + r" \\" for row in summary.cells())
    columns = "l" * (1 + len(summary.keys)) + "r" * (2 + len(summary.metrics))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def read_record(path: Path) -> Record:
    """From a sweep's trial, or from the `metrics.json` of a run."""
    try:
        record = json.loads(path.read_text("utf-8"))
        if path.name == "metrics.json":
            config = tomllib.loads(path.with_name("config.toml").read_text("utf-8"))
            record = {"name": path.resolve().parent.name, "config": config, "metrics": record}
        summarise([record])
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
