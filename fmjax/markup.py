"""Values as text for people: in a terminal, in HTML and in LaTeX. Users' text stays text."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Any

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"±": r"$\pm$", "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}"}


def printable(value: Any) -> str:
    """A number with about four digits, or text with its control characters escaped."""
    if isinstance(value, float):
        size = abs(value)
        return format(value, ",.1f" if size >= 1000 else ".4f" if size >= 0.01 else ".3g")
    text = "-" if value is None else str(value)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[Any]], caption: str = "") -> str:
    """HTML, with the first row as the header."""
    lines = [f"<caption>{html.escape(caption)}</caption>"] * bool(caption)
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        cells = (f'<{tag} style="text-align:left">{html.escape(printable(c))}</{tag}>' for c in row)
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return f"<table>{''.join(lines)}</table>"


def latex(value: Any) -> str:
    return re.sub(
        r"[\\~^±<>\[\]&%$#_{}]", lambda m: _LATEX.get(m[0], "\\" + m[0]), printable(value)
    )


def format_table(rows: Iterable[Sequence[Any]]) -> str:
    """Plain text, in aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
