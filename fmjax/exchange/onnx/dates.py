"""The parts of a date, from its text in ISO 8601."""

from datetime import date, datetime, timedelta

import numpy as np

from fmjax.exchange.onnx.graph import INTEGER, Value
from fmjax.exchange.onnx.inputs import Inputs, Lookup, spellings
from fmjax.io.cells import is_missing

FIRST_YEAR, END_YEAR = 1600, 3000
_ISO = (
    r"(1[6-9]|2\d)\d\d-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d([.,]\d+)?)?(Z|[-+]\d\d(:?\d\d)?)?)?"
)
_EPOCH = date(FIRST_YEAR, 1, 1)
# For each month from the year 0 on, counted from 1: the days from the epoch to the day before it.
_MONTHS = np.arange(f"{FIRST_YEAR}-01", f"{END_YEAR}-02", dtype="M8[M]").astype("M8[D]")
_BEFORE_MONTH = (_MONTHS - np.datetime64(_EPOCH)).astype(INTEGER) - 1


def date_ids(inputs: Inputs, lookup: Lookup, part: str) -> Value:
    """[rows]: the id of one part of each date, by its own clock. Parts share their nodes."""
    graph, texts = inputs.graph, inputs.get(lookup.column, "date")
    is_absent = inputs.is_among(texts, filter(is_missing, spellings([])))
    is_iso = graph.op("RegexFullMatch", texts, pattern=_ISO)
    cause = f"{lookup.column}: a date is not in ISO 8601, such as 2013-01-31 or 2013-01-31T08:30"
    graph.refuse(~(is_iso | is_absent), cause)
    texts = graph.where(is_iso, texts, graph.value(_EPOCH.isoformat()))
    # The spare row has both marks before a clock, so that each split has two pieces.
    by_t = inputs.split(inputs.with_spare_row([texts], "1-1-1 0T0"), "T", maxsplit=1)
    by_space = inputs.split(graph.take(by_t, 0, 1), " ", maxsplit=1)
    fields = inputs.split(graph.take(by_space, 0, 1), "-").astype(INTEGER).slice(0, 0, -1)
    year, month, day = (graph.take(fields, i, 1) for i in range(3))
    months = year * 12 + month - (FIRST_YEAR * 12 + 1)
    days = graph.take(_BEFORE_MONTH, months) + day
    graph.refuse(days > graph.take(_BEFORE_MONTH, months + 1), cause)

    if part == "day":
        known = [date.fromisoformat(level) for level in lookup.levels if level]
        codes, examples = days, {(day - _EPOCH).days: day for day in known}
    elif part == "weekday":
        codes, examples = days % 7, {i: _EPOCH + timedelta(i) for i in range(7)}
    elif part == "month":
        codes, examples = month, {i: date(2001, i, 1) for i in range(1, 13)}
    else:  # at most one of the two pieces is a clock, and a date alone is at midnight
        clocks = graph.op("StringConcat", graph.take(by_t, 1, 1), graph.take(by_space, 1, 1))
        hours = inputs.split(graph.op("StringConcat", "0", clocks), ":", maxsplit=1)
        codes = graph.take(hours, 0, 1).astype(INTEGER).slice(0, 0, -1)
        examples = {i: datetime(2001, 1, 1, i) for i in range(24)}
    ids = lookup.table(examples.values()).values()
    table = dict(zip(examples, ids, strict=True)) | {-1: lookup.table([None])[None]}
    return graph.look_up(graph.where(is_absent, -1, codes), table, lookup.default)
