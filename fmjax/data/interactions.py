"""Implicit feedback: a table in which each row says that a user took an item."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fmjax.config import DataConfig, Names
from fmjax.data.examples import Examples
from fmjax.data.number_formats import survey_numbers
from fmjax.data.sides import Side
from fmjax.errors import InputError
from fmjax.io.cells import token
from fmjax.io.table import Column, Source, Table

_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def key_columns(table: Table, data: DataConfig) -> tuple[str, str]:
    user, item = (
        table.resolve(d if n is None else n) for n, d in [(data.user, "user"), (data.item, "item")]
    )
    if user == item:
        raise InputError(f"the user and the item are the same column, {user}")
    return user, item


def interactions(source: Source, data: DataConfig, training: bool) -> Examples:
    """The rows whose label, if there is one, is positive. Only training needs every column."""
    if not isinstance(source, Table) or data.target is not None:
        raise InputError("ranking takes a table with data.user and data.item, and no target")
    for name in key_columns(source, data):
        levels, codes = source[name].levels()
        if len(codes) and levels[0] == "" and not codes.all():
            raise source[name].at_row(codes.argmin(), "the id is missing")
    label, weight = (
        source[source.resolve(name)]
        if name is not None and (training or str(name) in source)
        else None
        for name in (data.label, data.weight)
    )
    ones = Column("interaction", np.ones(len(source)))
    if label is None:
        return Examples.of(source, ones, weight, data.decimal)
    if not (positive := _positive(label.distinct())).any():
        raise InputError(f"{source.source}: no row has a positive {label.name}")
    rows = np.flatnonzero(positive)
    found = Examples.of(
        source.take(rows), ones.take(rows), weight and weight.take(rows), data.decimal
    )
    return replace(found, rejected=source.take(np.flatnonzero(~positive)))


def _positive(label: Column) -> np.ndarray:
    numbers = survey_numbers([_WORDS.get(token(v).lower(), v) for v in label.values], None)[1]
    if (bad := np.isnan(numbers) & (label.counts() > 0)).any():
        raise label.error(bad.argmax(), "is not a label: a number, yes or no")
    return label.spread(numbers > 0)


def feature_sides(table: Table, key: str, names: Names) -> Sequence[Side]:
    """Columns that describe a user or an item, as a side table, which stays with the model."""
    if not names:
        return []
    _, first, owners = np.unique(table[key].levels()[1], return_index=True, return_inverse=True)
    for name in map(table.resolve, names):
        codes = table[name].levels()[1]
        if (differs := codes != codes[first][owners]).any():
            cause = f"it differs from an earlier row of the same {key}; if it may, it is context"
            raise table[name].at_row(differs.argmax(), cause)
    return [Side.of(table.take(first), key, key, tuple(map(table.resolve, names)), [], "")]
