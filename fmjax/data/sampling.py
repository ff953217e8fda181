"""A uniform sample of a stream of examples, in bounded memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fmjax.data.examples import Examples
from fmjax.data.sparse import Sparse
from fmjax.data.table import Column, Place, Table
from fmjax.errors import InputError
from fmjax.rows import Rows


class Sampler:
    """Keeps each row with one chance, which it halves whenever it holds more than `limit`."""

    def __init__(self, limit: float, seed: Any = 0) -> None:
        self.limit, self.rows, self._chance = limit, 0, 1.0
        self._rng = np.random.default_rng(seed)
        self._kept = list[Examples]()

    def add(self, examples: Examples) -> None:
        self.rows += len(examples)
        self._kept.append(self._thinned(examples, self._chance))
        while sum(map(len, self._kept)) > self.limit:
            self._chance /= 2
            self._kept = [self._thinned(part, 0.5) for part in self._kept]

    def sample(self) -> Examples:
        return concatenate([part for part in self._kept if len(part)])

    def _thinned(self, examples: Examples, chance: float) -> Examples:
        """As a copy, which keeps nothing else of `examples` alive."""
        part = examples.take(np.flatnonzero(self._rng.random(len(examples)) < chance))
        return replace(part, x=_tables([part.x])) if isinstance(part.x, Table) else part


def concatenate(parts: Sequence[Examples]) -> Examples:
    if len(parts) == 1:
        return parts[0]
    x = join_sources([part.x for part in parts])
    y = _columns([part.y for part in parts])
    weights = [np.ones(len(p), np.float32) if p.weight is None else p.weight for p in parts]
    return Examples(
        x, y, np.concatenate(weights) if any(p.weight is not None for p in parts) else None
    )


def join_sources(sources: Sequence[Any]) -> Table | Sparse:
    if len({type(source) for source in sources}) > 1:
        raise InputError(f"{sources[0].source} and the files beside it are not of one format")
    if len(sources) == 1:
        return sources[0]
    return _tables(sources) if isinstance(sources[0], Table) else _sparse(sources)


def _tables(tables: Sequence[Table]) -> Table:
    first = tables[0]
    columns = [_columns([table[name] for table in tables]) for name in first.names]
    return replace(first, rows=sum(map(len, tables)), load=columns.__getitem__, matrix=None)


def _sparse(sources: Sequence[Any]) -> Sparse:
    labels = _columns([source.labels for source in sources])
    rows = [source.rows for source in sources]
    ids = np.concatenate([r.ids.ravel() for r in rows])
    values = np.concatenate([r.flat_values for r in rows])
    starts = np.append(0, np.cumsum(np.concatenate([r.lengths for r in rows])))
    joined = Rows.from_ragged(ids, values, starts, features=max(r.features for r in rows))
    if all(r.fields is not None for r in rows):
        fields = np.zeros(joined.features, np.int32)
        for r in reversed(rows):
            fields[r.ids] = r.fields[r.ids]
        joined = replace(joined, fields=fields)
    return replace(sources[0], rows=joined, labels=labels)


def _columns(columns: Sequence[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    name = columns[0].name
    place = _joined_places([c.place for c in columns], list(map(len, columns)))
    if (
        not any(isinstance(c.values, list) for c in columns)
        and len({c.values.dtype for c in columns}) == 1
    ):
        return Column(name, np.concatenate([c.spread(c.values) for c in columns]), None, place)
    index: dict[Any, int] = {}
    codes = []
    for column in map(Column.distinct, columns):
        keys = (tuple(v) if isinstance(v, list) else v for v in column.values)
        codes.append(
            column.spread(np.array([index.setdefault(k, len(index)) for k in keys], np.int32))
        )
    return Column(name, list(index), np.concatenate(codes), place)


def _joined_places(places: list[Place], sizes: list[int]) -> Place:
    ends = np.cumsum(sizes)

    def place(row: int) -> str:
        part = int(ends.searchsorted(row, "right"))
        return places[part](row - ends[part] + sizes[part])

    return place
