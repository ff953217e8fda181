"""One self-contained HTML page for a run or a sweep. It has no script and loads nothing."""

from functools import partial
from html import escape
from typing import Any

import numpy as np

from fmjax import markup
from fmjax.experiment import plots
from fmjax.experiment.printing import metric_rows
from fmjax.experiment.settings import to_toml
from fmjax.fitted.shuffling import shuffling_effects

STYLE = """
body { font: 15px/1.45 sans-serif; color: #222; max-width: 1060px; margin: 2em auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0.5em 0 }
th, td { padding: 3px 14px 3px 0; border-bottom: 1px solid #e3e3e3; white-space: pre }
svg { max-width: 100%; height: auto } div { overflow-x: auto } summary { cursor: pointer }
pre { background: #f5f5f5; padding: 1em; overflow-x: auto }
"""


def page(title: str, body: str) -> str:
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{STYLE}</style>'
    body = f"<h1>{escape(title)}</h1>{body}"
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>\n'


def run_body(run: Any, curves: str | None = None) -> str:
    """`curves` is that figure, if it is drawn already."""
    m = run.metrics
    kept = f"Epoch {m['best_epoch']} of {m['epochs']} was kept."
    if "draws" in m:
        r_hat = (f"{k.replace('_', ' ')} {v:.2f}" for k, v in m.get("r_hat", {}).items())
        kept = f"{m['draws']} draws of {m['epochs']} sweeps were kept. R-hat: {', '.join(r_hat)}."
    if "candidates" in m:
        kept = f"Each epoch below is a candidate: {'; '.join(m['candidates'])}."
    summary = (
        f"{repr(run.model)[7:-1]}. {kept} It took {m['seconds']:.1f} s on the {m['executor']} "
        f"executor ({m['executor_reason']})."
    )
    return (
        f"<p>{escape(summary)}</p>{markup.table(metric_rows(m, m['baseline']))}"
        + (curves or plots.curves(run.history, m["best_epoch"]))
        + plots.with_legends(_calibration(m["calibration"]))
        + _learnt(run)
        + _folded("Columns", markup.table([("column", "type"), *run.model.describe()]))
        + _folded("Config", f"<pre>{escape(to_toml(run.config))}</pre>")
    )


def sweep_body(sweep: Any, metric: str, histories: dict[str, list[dict[str, float]]]) -> str:
    """`histories` are those of the best few trials, by name."""
    key = f"validation_{metric}"
    key = key if all(key in history[0] for history in histories.values()) else "loss"
    lines = {n: ([r["epoch"] for r in h], [r[key] for r in h]) for n, h in histories.items()}
    return (
        f"<p>The trials, best first by validation {escape(metric)}.</p>"
        f"<div>{markup.table(sweep.summary.cells())}</div>"
        + plots.svg(_by_setting(sweep, metric), margins=(0.75, 0.9, 0.35, 0.4))
        + plots.with_legends([partial(plots.lines, key.replace("_", " "), "epoch", lines, None)])
        + _folded("The sweep's config", f"<pre>{escape(to_toml(sweep.config))}</pre>")
        + f"<h2>The best trial</h2>{run_body(sweep.best)}"
    )


def _calibration(splits: dict[str, list[dict[str, float]]]) -> list[plots.Panel]:
    lines = {
        split: ([b["predicted"] for b in bins], [b["observed"] for b in bins])
        for split, bins in splits.items()
        if bins
    }
    if not lines:
        return []
    ends = [f(x for xs, _ in lines.values() for x in xs) for f in (min, max)]
    lines["ideal"] = ends, ends
    return [partial(plots.lines, "calibration: mean outcome", "mean prediction", lines, None)]


def _learnt(run: Any) -> str:
    found = None if run.sample is None else shuffling_effects(run.model, run.sample)
    if found is None or not np.isfinite(found.pairs).all():
        return ""
    return (
        "<h2>What the model learnt</h2><p>A column's importance is the mean change in the raw "
        "score when it is shuffled among some training rows. A pair's strength is the part of the "
        f"change from shuffling both that neither explains alone.</p>{plots.effects(found)}"
    )


def _by_setting(sweep: Any, metric: str) -> list[plots.Panel]:
    """For each setting that varies, the validation metric of the trials that have it."""
    column, panels = f"validation_{metric}_mean", []
    rows = [row for row in sweep.summary.rows if np.isfinite(row.get(column, np.nan))]
    for key in sweep.summary.keys:
        points = [(row[key], row[column]) for row in rows if row[key] is not None]
        if len({value for value, _ in points}) > 1 and not key.startswith("code."):
            panels.append(partial(plots.against_setting, key, metric, points))
    return list(panels)


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{body}</details>"
