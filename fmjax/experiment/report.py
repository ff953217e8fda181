"""One self-contained HTML page for a run or a sweep. It has no script and loads nothing."""

from html import escape
from typing import Any

from fmjax import markup
from fmjax.experiment.plots import chart, curves, figure
from fmjax.experiment.printing import metric_rows
from fmjax.experiment.settings import to_toml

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


def run_body(run: Any) -> str:
    m = run.metrics
    kept = f"Epoch {m['best_epoch']} of {m['epochs']} was kept."
    if "draws" in m:
        r_hat = (f"{k.replace('_', ' ')} {v:.2f}" for k, v in m.get("r_hat", {}).items())
        kept = f"{m['draws']} draws of {m['epochs']} sweeps were kept. R-hat: {', '.join(r_hat)}."
    summary = (
        f"{repr(run.model)[7:-1]}. {kept} It took {m['seconds']:.1f} s on the {m['executor']} "
        f"executor ({m['executor_reason']})."
    )
    panels = curves(run.history, m["best_epoch"]) + _calibration(m["calibration"])
    return (
        f"<p>{escape(summary)}</p>{markup.table(metric_rows(m, m['baseline']))}{figure(panels, 3)}"
        + _folded("Columns", markup.table([("column", "taken for"), *run.model.describe()]))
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
        + figure([chart(key.replace("_", " "), "epoch", lines)])
        + _folded("The sweep's config", f"<pre>{escape(to_toml(sweep.config))}</pre>")
        + f"<h2>The best trial</h2>{run_body(sweep.best)}"
    )


def _calibration(splits: dict[str, list[dict[str, float]]]) -> list[str]:
    lines = {
        split: ([b["predicted"] for b in bins], [b["observed"] for b in bins])
        for split, bins in splits.items()
        if bins
    }
    if not lines:
        return []
    ends = [f(x for xs, _ in lines.values() for x in xs) for f in (min, max)]
    return [chart("calibration: mean outcome", "mean prediction", lines | {"ideal": (ends, ends)})]


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{body}</details>"
