"""Tabulate runs: those that differ only in their seeds or fold, and not in code, make one row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmjax import markup
from fmjax.errors import InputError
from fmjax.experiment.records import Trial, differing_keys, read_records, trials_of
from fmjax.experiment.results import Results, best_of_each

TEXT_FORMATS = {
    "table": lambda rows, left: markup.format_table(rows) + "\n",
    "latex": markup.latex_table,
    "markdown": markup.markdown_table,
}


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


def compare(
    *runs: Any,
    by: str | Sequence[str] | None = None,
    metric: str | None = None,
    baseline: str | None = None,
    columns: Sequence[str] | None = None,
    format: str | None = None,
) -> Any:
    """Tabulate every setting over its seeds or, given any of the next four, each method's best.

    Args:
        runs: `Run` and `Sweep` objects, their folders, folders of those, or lists of any of them.
        by: the key or keys of the config that make a method; `model.name` by default.
        metric: what chooses a method's setting on validation rows. The paired test is of its
            test values, if the runs have any. By default it is their `monitor` or first metric.
        baseline: the method that the others are tested against.
        columns: in their order: metrics such as `test_auc`, keys of the config, `setting`, `n`,
            `p`, `parameters` and `seconds`.
        format: "latex", "markdown" or "table", for text with each metric's best value in bold.

    Returns:
        A pandas frame, or text in that format. A metric has its mean, and its standard deviation
        over a setting's runs, or half the width of a method's 95% confidence interval.
    """
    import pandas as pd

    table = tabulate(runs, by, metric, baseline, columns)
    return pd.DataFrame(table.columns()) if format is None else as_text(table, format)


def tabulate(
    runs: Sequence[Any], by: Any, metric: Any, baseline: Any, columns: Any
) -> Summary | Results:
    records = read_records(runs)
    if not (by or metric or baseline or columns):
        return summarise(trials_of(records))
    by, columns = ([names] if isinstance(names, str) else names for names in (by, columns))
    return best_of_each(records, by or ["model.name"], metric, baseline, columns)


def as_text(table: Summary | Results, format: str) -> str:
    if format not in TEXT_FORMATS:
        raise InputError(f"format must be one of {', '.join(TEXT_FORMATS)}, not {format!r}")
    return TEXT_FORMATS[format](table.cells(), len(table.keys) + isinstance(table, Summary))


def summarise(trials: list[Trial]) -> Summary:
    keys, rows, metrics = differing_keys(trials), [], dict[str, None]()
    for trial in trials:
        row = {"name": trial.records[0]["name"], "n": len(trial.done)}
        row["failures"] = len(trial.records) - len(trial.done)
        for name in trial.metric_names():
            values, metrics[name] = [value for _, value in trial.each(name)], None
            row[name + "_mean"] = float(np.mean(values)) if values else np.nan
            row[name + "_std"] = float(np.std(values, ddof=1)) if len(values) > 1 else np.nan
        rows.append(row | {key: trial.settings.get(key) for key in keys})
    return Summary(keys, list(metrics), rows)
