"""Join the parts of an input end to end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fmjax.errors import InputError
from fmjax.io.table import Column, Place, Source, Table
from fmjax.rows import Rows


def join_sources(sources: Sequence[Any]) -> Source:
    """The rows of all, with the columns of the first."""
    if len({type(source) for source in sources}) > 1:
        raise InputError(f"{sources[0].source} and the files beside it are not of one format")
    if len(sources) == 1:
        return sources[0]
    return _tables(sources) if isinstance(sources[0], Table) else _sparse(sources)


def join_columns(columns: Sequence[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    name, around = columns[0].name, columns[0].surroundings
    place = _joined_places([c.place for c in columns], list(map(len, columns)))
    kinds = {None if isinstance(c.values, list) else c.values.dtype for c in columns}
    if len(kinds) == 1 and kinds.pop() is not None:
        return Column(
            name, np.concatenate([c.spread(c.values) for c in columns]), None, place, around
        )
    index: dict[Any, int] = {}
    values: list[Any] = []
    codes = []
    for column in map(Column.distinct, columns):
        own = np.empty(len(column.values), np.int32)
        for at, value in enumerate(column.values):
            own[at] = code = index.setdefault(value, len(values)) if value.__hash__ else len(values)
            if code == len(values):
                values.append(value)
        codes.append(column.spread(own))
    return Column(name, values, np.concatenate(codes), place, around)


def _tables(tables: Sequence[Table]) -> Table:
    first = tables[0]

    @cache
    def load(position: int) -> Column:
        return join_columns([table[first.names[position]] for table in tables])

    return replace(
        first,
        rows=sum(map(len, tables)),
        load=load,
        matrix=None,
        categorical=list({name for table in tables for name in table.categorical}),
    )


def join_rows(parts: Sequence[Rows]) -> Rows:
    """An id keeps the field that it first has."""
    ids = np.concatenate([rows.ids.ravel() for rows in parts])
    values = np.concatenate([rows.flat_values for rows in parts])
    starts = np.append(0, np.cumsum(np.concatenate([rows.lengths for rows in parts])))
    joined = Rows.from_ragged(ids, values, starts, features=max(rows.features for rows in parts))
    fields = np.zeros(joined.features, np.int32)
    for rows in reversed(parts):
        if rows.fields is None:
            return joined
        fields[rows.ids] = rows.fields[rows.ids]
    return replace(joined, fields=fields)


def _sparse(sources: Sequence[Any]) -> Source:
    labels = None if sources[0].labels is None else join_columns([s.labels for s in sources])
    return replace(sources[0], rows=join_rows([source.rows for source in sources]), labels=labels)


def _joined_places(places: list[Place], sizes: list[int]) -> Place:
    ends = np.cumsum(sizes)

    def place(row: int) -> str:
        part = int(ends.searchsorted(row, "right"))
        return places[part](row - ends[part] + sizes[part])

    return place
