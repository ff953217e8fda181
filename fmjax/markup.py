"""Values as text for people: in a terminal, HTML, LaTeX and Markdown. Users' text stays text."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import Any

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"±": r"$\pm$", "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}"}


class Bold(str):
    """Text that LaTeX and Markdown tables emphasise."""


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


def latex_table(rows: Sequence[Sequence[Any]], left: int) -> str:
    """A tabular for the booktabs package, whose first `left` columns are aligned to the left."""

    def cell(value: Any) -> str:
        return rf"\textbf{{{latex(value)}}}" if isinstance(value, Bold) else latex(value)

    head, *body = (" & ".join(map(cell, row)) + r" \\" for row in rows)
    columns = ("l" * left).ljust(len(rows[0]), "r")
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def markdown_table(rows: Sequence[Sequence[Any]], left: int) -> str:
    """As `latex_table`. An underscore within a word is no markup, so it stays as it is."""

    def cell(value: Any) -> str:
        text = re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(value))
        return f"**{text}**" if isinstance(value, Bold) else text

    head, *body = (f"| {' | '.join(map(cell, row))} |" for row in rows)
    rule = "|---" * left + "|--:" * (len(rows[0]) - left) + "|"
    return "\n".join([head, rule, *body, ""])


def format_table(rows: Iterable[Sequence[Any]]) -> str:
    """Plain text, in aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells
    )
