"""Plots of what a model has learnt."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fmjax.markup import printable

SHOWN = 20  # columns, at most
LONGEST = 20  # characters of a name
PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}  # a column's name stays text


@matplotlib.rc_context(PLAIN_TEXT)
def draw_explanation(explanation: Any, row: int | None) -> Figure:
    figure = Figure((11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    if row is None:
        importance = explanation.importance()[:SHOWN]
        draw_bars(left, list(importance.index), importance.to_numpy(), "mean |Shapley value|")
        names = [name for name in importance.index if name in explanation.columns]  # not an offset
        strengths = explanation.interactions().loc[names, names].to_numpy()
        draw_heat_map(right, names, strengths, "mean |interaction|")
    else:
        pairs, values = explanation.pairs(row), explanation.values.iloc[row]
        order = np.argsort(-abs(values.to_numpy()))[:SHOWN]
        title = f"row {row}: from the base {explanation.base:.3g} to {explanation.scores[row]:.3g}"
        draw_bars(left, list(values.index[order]), values.to_numpy()[order], title)
        draw_bars(
            right, list(pairs["first"] + " × " + pairs["second"]), pairs["value"], "strongest pairs"
        )
    return figure


def draw_bars(axes: Any, names: list[str], values: Any, title: str) -> None:
    axes.barh(
        range(len(names)), values, color=np.where(np.asarray(values) < 0, "#d9661f", "#1f6fb2")
    )
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_title(title)


def draw_heat_map(axes: Any, names: list[str], values: np.ndarray, title: str) -> None:
    """Of [names, names] values that are not negative."""
    places, shades = np.arange(len(names)), matplotlib.colormaps["Blues"].resampled(20)
    cells = axes.pcolormesh(places, places, values, cmap=shades, vmin=0, vmax=values.max() or 1)
    axes.set_xticks(places, names, rotation=90)
    axes.set_yticks(places, names)
    axes.invert_yaxis()
    axes.set_title(title)
    axes.figure.colorbar(cells, cax=axes.inset_axes([1.04, 0, 0.04, 1]), format="%.2g")


def shortened(name: Any) -> str:
    text = printable(name)
    return text if len(text) <= LONGEST else text[: LONGEST - 8] + "…" + text[-7:]
