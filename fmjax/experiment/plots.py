"""Line charts as SVG text. Importing matplotlib would take a quarter of a small run's time."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 340, 240, 62, 30, 14, 38
LEGEND = 50
COLOURS = ["#1f6fb2", "#d9661f", "#2a8f5a", "#8a55b0", "#b23b4e", "#6b6b6b"]
Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]


def chart(title: str, x_label: str, series: Series, mark: float | None = None) -> str:
    """One panel, as an SVG group. `mark` is an x to draw a dashed line at."""
    points = {
        name: (p := np.array([x, y], float))[:, np.isfinite(p).all(0)]
        for name, (x, y) in series.items()
    }
    everything = np.concatenate([np.zeros((2, 0)), *points.values()], 1)
    parts = [_text(LEFT, TOP - 12, title, "start", 'font-weight="bold"')]
    if not everything.size:
        return f"<g>{parts[0]}</g>"
    legend = 1 < len(points) <= len(COLOURS)
    right = WIDTH - RIGHT - LEGEND * legend
    x_ticks, to_x = _axis(everything[0], LEFT, right)
    y_ticks, to_y = _axis(everything[1], HEIGHT - BOTTOM, TOP)
    for tick in y_ticks:
        parts.append(f'<path d="M{LEFT} {to_y(tick):.1f}H{right}" stroke="#e3e3e3"/>')
        parts.append(_text(LEFT - 6, to_y(tick) + 4, f"{tick:.6g}", "end"))
    for tick in x_ticks:
        if tick % 1 == 0 or (everything[0] % 1).any():
            parts.append(_text(to_x(tick), HEIGHT - BOTTOM + 16, f"{tick:.6g}"))
    parts.append(_text((LEFT + right) / 2, HEIGHT - 6, x_label))
    if mark is not None:
        line = f"M{to_x(mark):.1f} {TOP}V{HEIGHT - BOTTOM}"
        parts.append(f'<path d="{line}" stroke="#999" stroke-dasharray="4 3"/>')
    for i, (name, (x, y)) in enumerate(points.items()):
        colour = COLOURS[i % len(COLOURS)]
        path = " ".join(f"{to_x(a):.1f},{to_y(b):.1f}" for a, b in zip(x, y, strict=True))
        width = 6 if len(x) == 1 else 1.8
        style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linecap="round"'
        parts.append(f'<polyline points="{path} {path.rpartition(" ")[2]}" {style}/>')
        if legend:
            parts.append(_text(right + 6, TOP + 12 + 13 * i, name, "start", f'fill="{colour}"'))
    return f"<g>{''.join(parts)}</g>"


def figure(charts: Sequence[str], across: int = 2) -> str:
    """Panels in a grid, as a whole SVG image."""
    width = min(len(charts), across) * WIDTH
    height = -(-len(charts) // across) * HEIGHT
    placed = (
        f'<g transform="translate({i % across * WIDTH} {i // across * HEIGHT})">{panel}</g>'
        for i, panel in enumerate(charts)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#222">'
        f'<rect width="{width}" height="{height}" fill="#fff"/>{"".join(placed)}</svg>'
    )


def curves(history: list[dict[str, float]], best_epoch: int) -> list[str]:
    """A panel for each figure of the history, with a line for each chain."""
    chains: dict[str, list[dict[str, float]]] = {}
    for row in history:
        chains.setdefault(f"chain {row.get('chain', 0)}", []).append(row)
    return [
        chart(
            "training loss" if key == "loss" else key.replace("_", " "),
            "epoch",
            {n: ([r["epoch"] for r in rows], [r[key] for r in rows]) for n, rows in chains.items()},
            best_epoch,
        )
        for key in history[0]
        if key not in ("chain", "epoch", "seconds")
    ]


def draw_curves(history: list[dict[str, float]], best_epoch: int, path: Path) -> None:
    path.write_text(figure(curves(history, best_epoch)), "utf-8")


def _axis(values: np.ndarray, start: float, end: float) -> tuple[np.ndarray, "np.poly1d"]:
    """(round ticks, the map from a value to a position)."""
    low, high = values.min(), values.max()
    margin = (high - low) * 0.04 if high - low > 1e-9 * abs(high) else abs(high) * 0.05 or 1
    low, high = low - margin, high + margin
    unit = 10 ** np.floor(np.log10((high - low) / 5))
    step = next(unit * m for m in (1, 2, 5, 10) if (high - low) / (unit * m) <= 6)
    ticks = np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0
    slope = (end - start) / (high - low)
    return ticks, np.poly1d([slope, start - slope * low])


def _text(x: float, y: float, text: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(text)}</text>'
