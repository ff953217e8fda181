"""The table of a paper: each method at its best setting, with intervals and a paired test."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.experiment.records import Record, Trial, badness, differing_keys, trials_of
from fmjax.experiment.settings import full_key
from fmjax.markup import Bold, printable

LEVEL = 0.95  # of the confidence intervals
# Metrics on other rows cannot be compared.
_ROW_KEYS = "train validation test target split split_column test_fraction validation_fraction"
_COSTS = {"parameters": "parameters", "seconds": "train_seconds"}  # column → key of metrics.json


class Results(NamedTuple):
    """A row for each method.

    Attributes:
        figures: the columns that hold (a mean, half its interval), with −1 where higher is better.
    """

    keys: list[str]
    figures: dict[str, int]
    rows: list[dict[str, Any]]

    def columns(self) -> dict[str, Any]:
        found = {}
        for name in self.rows[0]:
            values = [row[name] for row in self.rows]
            if name in self.figures:
                found[f"{name}_mean"], found[f"{name}_ci"] = map(list, zip(*values, strict=True))
            else:
                found[name] = values
        return found

    def cells(self) -> list[list[Any]]:
        names = list(self.rows[0])
        body = [[self._cell(name, row[name]) for name in names] for row in self.rows]
        return [[n.replace("_", " ", 1) if n in self.figures else n for n in names], *body]

    def _cell(self, name: str, value: Any) -> Any:
        if name not in self.figures:
            form = {"parameters": ",.0f", "seconds": ",.1f", "p": ".2g"}.get(name)
            return value if not form else None if np.isnan(value) else format(value, form)
        mean, half = value
        if np.isnan(mean):
            return None
        text = printable(mean) + ("" if np.isnan(half) else f" ± {half:,.4f}")
        better = self.figures[name]
        best = np.nanmin([better * row[name][0] for row in self.rows])
        return Bold(text) if better * mean == best else text


def best_of_each(
    records: list[Record],
    by: Sequence[str],
    metric: str | None = None,
    baseline: str | None = None,
    columns: Sequence[str] | None = None,
) -> Results:
    """The arguments are those of `fmjax.compare`."""
    trials, by = trials_of(records), [".".join(full_key(key)) for key in by]
    settings = {key for trial in trials for key in trial.settings}
    for key in set(by) - settings:
        raise InputError(f"no run has the setting {key}")
    for key in set(differing_keys(trials)) & {f"data.{key}" for key in _ROW_KEYS.split()}:
        raise InputError(f"the runs differ in {key}, so their metrics are on different rows")
    figures = list(dict.fromkeys(name for trial in trials for name in trial.metric_names()))
    reported = [name for name in figures if name.startswith("test_")] or figures
    metric = metric or _usual_metric(trials, reported)
    if not (tested := [name for name in reported if name.partition("_")[2] == metric]):
        names = ", ".join(name.partition("_")[2] for name in reported)
        raise InputError(f"the metric must be one of {names}, not {metric!r}")

    methods: dict[str, list[Trial]] = {}
    for trial in trials:
        methods.setdefault(_method_name(trial, by), []).append(trial)
    best = {name: _best(name, candidates, metric) for name, candidates in methods.items()}
    baseline = None if baseline is None else str(baseline)
    if baseline is not None and baseline not in best:
        raise InputError(f"the baseline must be one of {list(best)}, not {baseline!r}")
    if baseline is None and "p" in (columns or ()):
        raise InputError("the column p needs a baseline")

    searched = any(len(candidates) > 1 for candidates in methods.values())
    usual = [*["setting"] * searched, "n", *reported, *["p"] * bool(baseline), *_COSTS]
    known = {*figures, *settings, *usual, "setting"}
    for name in [name for name in columns or () if name not in known]:
        listed = ", ".join(dict.fromkeys([*usual, *figures]))
        raise InputError(f"a column is a setting or one of {listed}, not {name!r}")
    rows = []
    for name, trial in best.items():
        varied = differing_keys(methods[name])
        row: dict[str, Any] = dict.fromkeys(settings) | trial.settings
        row["setting"] = ", ".join(
            f"{k.rpartition('.')[2]}={row[k]}" for k in varied if row[k] is not None
        )
        row |= {figure: _interval(list(trial.values(figure).values())) for figure in figures}
        row |= {column: _mean_cost(trial, key) for column, key in _COSTS.items()}
        row["n"] = len(trial.values(tested[0]))
        if baseline is not None:
            row["p"] = _paired_p(trial.values(tested[0]), best[baseline].values(tested[0]))
        rows.append({"method": name} | {column: row[column] for column in columns or usual})
    signs = {name: min(t.sign(name.partition("_")[2]) for t in trials) for name in figures}
    return Results(["method"], signs, rows)


def _method_name(trial: Trial, by: list[str]) -> str:
    """Unregistered models are all called "custom", so their fingerprints tell them apart."""

    def shown(key: str) -> str:
        if (value := trial.settings.get(key)) == "custom":
            kind = key.removesuffix(".name").removeprefix("train.")
            value = trial.settings.get(f"code.{kind}", value)
        return value if isinstance(value, str) else json.dumps(value)

    return ", ".join(map(shown, by))


def _usual_metric(trials: list[Trial], reported: list[str]) -> str:
    """The one that all the runs stopped early on, or else the first."""
    names = [name.partition("_")[2] for name in reported]
    if not names:
        raise InputError("no run has validation or test metrics")
    monitors = {trial.settings.get("train.monitor") for trial in trials}
    return next((name for name in names if monitors == {name}), names[0])


def _best(name: str, candidates: list[Trial], metric: str) -> Trial:
    if len(candidates) > 1:
        finished = [trial for trial in candidates if trial.done]
        if not all(trial.values(f"validation_{metric}") for trial in finished):
            raise InputError(
                f"{name} has several settings, but no validation {metric} to choose by"
            )
        losses = {
            json.dumps({k: v for k, v in t.settings.items() if "loss" in k}) for t in finished
        }
        if metric == "loss" and len(losses) > 1:
            raise InputError(f"the settings of {name} have different losses; name another metric")
    return min(candidates, key=badness(metric))


def _mean_cost(trial: Trial, key: str) -> float:
    """NaN for the runs of a release that did not record it."""
    return float(np.mean([record["metrics"].get(key, np.nan) for record in trial.done] or np.nan))


def _interval(values: list[float]) -> tuple[float, float]:
    """(the mean, half the width of Student's interval)."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return values[0] if values else np.nan, np.nan
    error = np.std(values, ddof=1) / len(values) ** 0.5
    return float(np.mean(values)), float(stdtrit(len(values) - 1, (1 + LEVEL) / 2) * error)


def _paired_p(ours: dict[Any, float], theirs: dict[Any, float]) -> float:
    """Of a two-sided paired t-test, over the seeds and folds that both have."""
    from scipy.special import stdtr

    gaps = np.array([ours[key] - theirs[key] for key in ours if key in theirs])
    if len(gaps) < 2 or not gaps.any():
        return np.nan
    error = gaps.std(ddof=1) / len(gaps) ** 0.5
    return float(2 * stdtr(len(gaps) - 1, -abs(gaps.mean()) / error)) if error else 0.0
