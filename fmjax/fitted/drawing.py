"""Plots of an explanation."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

SHOWN = 20  # columns, at most


@matplotlib.rc_context({"text.parse_math": False})  # a column's name stays text
def draw_explanation(explanation: Any, row: int | None) -> Figure:
    figure = Figure((11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    if row is None:
        importance = explanation.importance()[:SHOWN]
        _bars(left, list(importance.index), importance.to_numpy(), "mean |Shapley value|")
        names = [name for name in importance.index if name in explanation.columns]  # not an offset
        image = right.imshow(explanation.interactions().loc[names, names], cmap="Blues")
        right.set_xticks(range(len(names)), names, rotation=90)
        right.set_yticks(range(len(names)), names)
        right.set_title("mean |interaction|")
        figure.colorbar(image)
    else:
        pairs, values = explanation.pairs(row), explanation.values.iloc[row]
        order = np.argsort(-abs(values.to_numpy()))[:SHOWN]
        title = f"row {row}: from the base {explanation.base:.3g} to {explanation.scores[row]:.3g}"
        _bars(left, list(values.index[order]), values.to_numpy()[order], title)
        _bars(
            right, list(pairs["first"] + " × " + pairs["second"]), pairs["value"], "strongest pairs"
        )
    return figure


def _bars(axes: Any, names: list[str], values: Any, title: str) -> None:
    axes.barh(
        range(len(names)), values, color=np.where(np.asarray(values) < 0, "#d9661f", "#1f6fb2")
    )
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_title(title)
