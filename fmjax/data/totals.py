"""Read the rows to train or evaluate on: without empty rows, and without a spreadsheet's totals."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fmjax.config import DataConfig, Reading
from fmjax.data.number_formats import survey_numbers
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.io.cells import token
from fmjax.io.concatenate import join_sources
from fmjax.io.layout import Expected
from fmjax.io.locations import DataFile, files
from fmjax.io.sources import file_parts, without_empty_rows
from fmjax.io.table import Column, Source, Table

NEIGHBOURS = 30  # rows that a suspect is compared with, before the whole file is added up
EDGE_COLUMNS = 25  # looked at from each end of a wide table

_SUM = r"(grand |sub-?)?tota+l\w{0,2}\b.{0,20}|sum(me|ma|a)?|somme|gesamt\w*|合計|合计|总计|итого"
_MEAN = r"average|avg|mean|mittelwert|moyenne"
_LABEL = re.compile(rf"(?i)({_SUM}|(?P<mean>{_MEAN})):?")

Reopen = Callable[[], Iterable[Any]]


class _Suspect(NamedTuple):
    """A row that may be totals: its numbers, and the largest of each column in the rows near it."""

    row: int
    label: re.Match[str] | None
    numbers: np.ndarray
    usual: np.ndarray


def example_parts(
    name: StrPath, reading: DataConfig, expected: Callable[[], Expected], whole: bool
) -> Iterator[Source]:
    """As `read_parts`, less the rows that are not examples. `expected` is asked for each file."""
    listed = files(name)
    for file in listed:
        parts = partial(_filled_parts, file, reading, expected(), whole)
        yield from _without_totals(parts, reading.decimal, len(listed) == 1)


def is_labelled_total(table: Table, row: int) -> bool:
    """Whether a row says Total or the like, which the rows above it do not."""
    columns = list(map(table.load, _edge_positions(table)))
    above = range(max(row - NEIGHBOURS, 0), row)
    return bool(_label(columns, row)) and not any(_label(columns, other) for other in above)


def _edge_positions(table: Table) -> list[int]:
    width = len(table.names)
    return [at for at in range(width) if min(at, width - 1 - at) < EDGE_COLUMNS]


def _filled_parts(
    file: DataFile, reading: Reading, expected: Expected, whole: bool
) -> Iterator[Source]:
    return map(without_empty_rows, file_parts(file, reading, expected, whole))


def _without_totals(reopen: Reopen, decimal: str | None, is_only_file: bool) -> Iterator[Source]:
    """Totals stand in the first row or the last ones. Only text files and lone files have them."""
    parts = iter(reopen())
    pending = next(parts)
    if not (isinstance(pending, Table) and (pending.text or is_only_file)):
        yield pending
        yield from parts
        return
    is_first = True
    for part in parts:
        if len(part) <= NEIGHBOURS:
            pending = join_sources([pending, part])
            continue
        yield _checked(pending, is_first, False, reopen, decimal)
        pending, is_first = part, False
    yield _checked(pending, is_first, True, (lambda: [pending]) if is_first else reopen, decimal)


def _checked(
    table: Any, is_first: bool, is_last: bool, reopen: Reopen, decimal: str | None
) -> Table:
    """The table without those of its first and last rows that add up all the file's others."""
    rows = len(table)
    if rows < 4 or not (is_first or is_last):
        return table
    chosen = _edge_positions(table)
    columns = [table.load(at) for at in chosen]
    suspects = []
    if is_first:
        suspects += _suspects(columns, [0], range(1, min(NEIGHBOURS, rows - 3)), decimal)
    if is_last:
        above = range(max(rows - NEIGHBOURS, 1), rows - 3)
        suspects += _suspects(columns, [rows - 3, rows - 2, rows - 1], above, decimal)
    if not suspects:
        return table
    own = np.array([suspect.numbers for suspect in suspects])
    sums, counts = _column_sums(reopen, chosen, decimal) - [
        np.nansum(own, 0),
        np.isfinite(own).sum(0),
    ]
    totals, means = [], sums / counts.clip(1)
    for row, label, numbers, usual in suspects:
        place, filled = columns[0].place(row), ~np.isnan(numbers)
        if label and label["mean"]:
            adds_up = filled.any() and np.isclose(numbers, means, 1e-2)[filled].all()
        else:
            telling = (abs(numbers) > 1.5 * usual) | (numbers % 1 != 0)  # unlikely by chance
            adds_up = (np.isclose(numbers, sums, 1e-4) & telling).any()
        if adds_up:
            _note(f"{place} is a row of totals, and is left out")
            totals.append(row)
        elif label and not label["mean"] and _is_summary(numbers, usual, means):
            raise InputError(
                f"{place} looks like a row of totals, but does not add up the other rows; "
                "delete it and any subtotals, or move it to the middle if it is data"
            )
    return table.take(np.delete(np.arange(rows), totals)) if totals else table


def _is_summary(numbers: np.ndarray, usual: np.ndarray, means: np.ndarray) -> bool:
    """Whether a row has a number far above the usual, or mostly its columns' rounded means."""
    averaged = np.isclose(numbers, means, 3e-2) | ((numbers == means.round(1)) & (numbers != 0))
    large = (abs(numbers) > 5 * usual)[usual > 0]
    return bool(large.any() or averaged.sum() > np.isfinite(numbers).sum() / 2)


def _suspects(
    columns: list[Column], rows: list[int], near: range, decimal: str | None
) -> list[_Suspect]:
    """Those of `rows` that have a label such as Total, or are the last and hold large numbers."""
    labels = {row: _label(columns, row) for row in rows}
    if not any(labels.values()) or any(_label(columns, row) for row in near):
        labels = dict.fromkeys(rows)  # an ordinary value of its column is no label
    rows = [row for row in rows if labels[row] or (row == len(columns[0]) - 1 and len(near) > 3)]
    if not rows:
        return []
    cells = np.array([_numbers(column, [*rows, *near], decimal) for column in columns]).T
    usual = abs(np.nan_to_num(cells[len(rows) :])).max(0, initial=0)
    return [
        _Suspect(row, labels[row], numbers, usual)
        for row, numbers in zip(rows, cells, strict=False)
        if labels[row]
        or (abs(numbers) > 1.5 * usual).sum() >= max(np.isfinite(numbers).sum() / 2, 1)
    ]


def _label(columns: list[Column], row: int) -> re.Match[str] | None:
    cells = (column.cell(row) for column in columns)
    return next(
        filter(None, (_LABEL.fullmatch(token(c)) for c in cells if isinstance(c, str))), None
    )


def _numbers(column: Column, rows: list[int], decimal: str | None) -> np.ndarray:
    """The cells of these rows as floats, with NaN for those that are not numbers."""
    cells = [column.cell(row) for row in rows]
    numbers = survey_numbers(cells, decimal)[1]
    return np.where(abs(numbers) < 1e100, numbers, np.nan)


def _column_sums(reopen: Reopen, positions: list[int], decimal: str | None) -> np.ndarray:
    """[2, columns]: the sum and the count of each column's numbers, over the whole file."""
    sums = np.zeros((2, len(positions)))
    for table in reopen():
        for at, position in enumerate(positions):
            column = table.load(position).distinct()
            numbers = survey_numbers(column.values, decimal)[1]
            counts = column.counts() * (abs(numbers) < 1e100)
            sums[:, at] += counts @ np.where(counts, numbers, 0), counts.sum()
    return sums


@lru_cache(maxsize=1)
def _note(message: str) -> None:
    """Once, although a streamed fit reads its file several times."""
    logging.getLogger("fmjax").info("%s", message)
