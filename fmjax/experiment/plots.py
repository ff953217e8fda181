"""The figures of a report, drawn by matplotlib as SVG text."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fmjax.fitted.drawing import PLAIN_TEXT, draw_bars, draw_heat_map, shortened
from fmjax.fitted.shuffling import Effects

Panel = Callable[[Any], None]  # draws on the axes that it is given
Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]
STYLE = PLAIN_TEXT | {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fmjax",  # the same figure gives the same file
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # finding room for a title would take a fifth of the time
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


def svg(
    panels: Sequence[Panel],
    across: int = 3,
    size: tuple[float, float] = (2.5, 1.6),
    margins: tuple[float, float, float, float] = (0.75, 0.55, 0.35, 0.4),
) -> str:
    """Panels in a grid. The margins are fixed, as matplotlib's layouts draw everything twice.

    Args:
        size: of a panel's axes, in inches.
        margins: to its left, below, to its right and above.
    """
    if not panels:
        return ""
    cell = np.add(size, margins[:2]) + margins[2:]
    rows = -(-len(panels) // across)
    whole, text = cell * [min(len(panels), across), rows], io.StringIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has other fonts
        figure = Figure(tuple(whole))
        for i, panel in enumerate(panels):
            corner = cell * [i % across, rows - 1 - i // across] + margins[:2]
            panel(figure.add_axes((*corner / whole, *size / whole)))
        unsigned = dict.fromkeys(["Date", "Creator", "Type", "Format"])
        figure.savefig(text, format="svg", metadata=unsigned)
    return "<svg" + text.getvalue().partition("<svg")[2]


def lines(title: str, x_label: str, series: Series, mark: float | None, axes: Any) -> None:
    """`mark` is an x to draw a dashed line at. A legend stands to the right of the axes."""
    for name, (x, y) in series.items():
        axes.plot(x, y, "o" if len(x) == 1 else "-", label=name)
    if mark is not None:
        axes.axvline(mark, color="grey", linestyle="--", linewidth=0.8)
    if 1 < len(series) <= 6:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=x_label == "epoch", min_n_ticks=1))
    _label(axes, title, x_label)


def curves(history: list[dict[str, float]], best_epoch: int) -> str:
    """A panel for each figure of the history, with a line for each chain."""
    chains: dict[str, list[dict[str, float]]] = {}
    for row in history:
        chains.setdefault(f"chain {row.get('chain', 0)}", []).append(row)
    panels = [
        partial(
            lines,
            "training loss" if key == "loss" else key.replace("_", " "),
            "epoch",
            {n: ([r["epoch"] for r in rows], [r[key] for r in rows]) for n, rows in chains.items()},
            best_epoch,
        )
        for key in history[0]
        if key not in ("chain", "epoch", "seconds")
    ]
    return with_legends(panels) if len(chains) > 1 else svg(panels)


def with_legends(panels: Sequence[Panel]) -> str:
    return svg(panels, 2, margins=(0.75, 0.55, 1.2, 0.4))


def effects(found: Effects) -> str:
    """The importance of each column, and the strength of each pair."""
    names = list(map(shortened, found.columns))
    panels: list[Panel] = [
        lambda axes: draw_bars(axes, names, found.importance, "importance of each column"),
        lambda axes: draw_heat_map(axes, names, found.pairs, "strength of each pair"),
    ]
    return svg(panels, 2, (2.8, 2.8), (1.8, 1.8, 0.8, 0.4))


def against_setting(key: str, metric: str, points: list[tuple[Any, float]], axes: Any) -> None:
    """A dot for each (the setting's value, the metric), and a line through the means."""
    values, y = zip(*points, strict=True)
    if all(type(value) in (int, float) for value in values):
        x, levels = np.array(values, float), sorted(set(values))
        if levels[0] > 0 and levels[-1] >= 20 * levels[0]:
            axes.set_xscale("log")
            axes.minorticks_off()
        ticks = [levels[at] for at in np.unique(np.linspace(0, len(levels) - 1, 6).astype(int))]
        at = axes.xaxis.get_transform().transform(np.array(ticks, float))
        apart = np.append(True, np.diff(at) > 0.12 * np.ptp(at))
        axes.set_xticks(np.array(ticks)[apart], [f"{tick:.3g}" for tick in np.array(ticks)[apart]])
        if len(levels) < len(x):
            axes.plot(levels, [np.mean(np.array(y)[x == level]) for level in levels], color="grey")
    else:
        names, x = np.unique([shortened(value) for value in values], return_inverse=True)
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.plot(x, y, "o", alpha=0.6)
    _label(axes, f"{metric.replace('_', ' ')} by {key.rpartition('.')[2]}", "")


def _label(axes: Any, title: str, x_label: str) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.set(title=title, xlabel=x_label)
    axes.xaxis.set_label_coords(0.5, -0.2)
    axes.yaxis.set_label_coords(0, 0)
