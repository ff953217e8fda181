"""What the command prints. Users' text is printed as text: control characters are escaped."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fmjax.markup import format_table, printable


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    print(format_table(rows))


def note(text: str) -> None:
    print(f"fmjax: {printable(text)}", file=sys.stderr)


def metric_rows(found: dict[str, Any], baselines: dict[str, dict[str, Any]]) -> list[list[Any]]:
    """Each split that has a baseline, with that baseline below it."""
    rows = [["", *next(iter(baselines.values()), ["no rows were held out to evaluate on"])]]
    kind = "popularity" if any(name.startswith("ndcg") for name in rows[0]) else "constant"
    for split, baseline in baselines.items():
        rows += [[split, *found[split].values()], [f"  {kind} baseline", *baseline.values()]]
        if recent := found.get("recent_baseline", {}).get(split):
            rows.append(["  recent popularity", *recent.values()])
    return rows


def print_unseen(shares: dict[str, float], where: str) -> None:
    if listed := [f"{name} {share:.2%}" for name, share in shares.items() if share]:
        print(printable(f"{where} with an unseen value: {', '.join(listed)}"))


def _print_undefined(reasons: dict[str, str], prefix: str) -> None:
    for name, reason in reasons.items():
        print(printable(f"{prefix}{name} is undefined: {reason}"))


def print_run(metrics: dict[str, Any], folder: Path | None) -> None:
    refit = ", then refitted on all rows" * metrics["refitted"]
    print(f"executor: {metrics['executor']} ({metrics['executor_reason']})")
    kept = f"kept epoch {metrics['best_epoch']} of {metrics['epochs']}"
    if "draws" in metrics:
        kept = f"kept {metrics['draws']} draws of {metrics['epochs']} sweeps"
    if "members" in metrics:
        kept = "chose " + " + ".join(f"{m['weight']:.2f} × {m['name']}" for m in metrics["members"])
    if chosen := metrics.get("chosen"):
        print("chose " + ", ".join(f"{key} {printable(x)}" for key, x in chosen.items()))
    if found := metrics.get("r_hat"):
        print("R-hat: " + ", ".join(f"{k.replace('_', ' ')} {v:.2f}" for k, v in found.items()))
    print(f"{kept}{refit}; {metrics['seconds']:.1f} s")
    print_table(metric_rows(metrics, metrics["baseline"]))
    for split, reasons in metrics.get("undefined", {}).items():
        _print_undefined(reasons, f"{split} ")
    print_unseen(metrics["unseen"].get("test", {}), "test rows")
    if folder is not None:
        print(printable(f"saved in {folder}"))


def print_evaluation(found: dict[str, Any]) -> None:
    print(f"{found['rows']:,} rows")
    ours = {"model": found["metrics"], "recent_baseline": {"model": found.get("recent_baseline")}}
    print_table(metric_rows(ours, {"model": found["baseline"]}))
    _print_undefined(found.get("undefined", {}), "")
    if bins := found["calibration"]:
        print("calibration, from low predictions to high")
        print_table([list(bins[0]), *(list(part.values()) for part in bins)])
    print("share of rows with an unseen value")
    print_table(
        [(name, f"{share:.2%}") for name, share in found["unseen"].items()] or [("-", "none")]
    )
