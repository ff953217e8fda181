"""Exact top-k for a second-order FM, or for any ranker."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from fmjax.config import Reading
from fmjax.data.catalogue import id_parts, pair_lists
from fmjax.data.categories import Category, spans
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.fitted.towers import Towers
from fmjax.io.cells import FROM_TOKEN, INTEGER
from fmjax.io.frames import as_column, as_table, to_array, to_frame
from fmjax.io.layout import Expected
from fmjax.io.sources import read
from fmjax.io.table import Column, Source, Table
from fmjax.machine import available_cores

_LOG = logging.getLogger("fmjax")
FLOATS = 2**24  # of the queries' vectors, in memory at once
Lists = tuple[np.ndarray, np.ndarray]  # (starts, each query's items in order)
Choices = tuple[np.ndarray, np.ndarray, np.ndarray]  # (queries, items, scores), one for each pair


class Recommender(Towers):
    """A fitted model, seen as queries and items. `Fitted.recommender()` gives it.

    Attributes:
        items: the catalogue as text: the items of training, then those only in a side table.
        context: the columns that a query needs beside the user.
    """

    def recommend(
        self,
        users: Any,
        k: int = 10,
        *,
        context: Any = None,
        candidates: Any = None,
        exclude_seen: Any = True,
    ) -> Any:
        """A frame of the user, any context, the item and its score, best first for each query.

        Args:
            users: one id, a list of them, or a frame or file with the user and context columns.
            context: {column: a value for every query, or a list with one for each}.
            candidates: the items to choose among, in place of the catalogue; or a frame, whose
                other columns describe each item. With a user column, it is a list for each user.
            exclude_seen: leave out each user's items in training; or a frame of such pairs.
        """
        import pandas as pd

        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a positive integer, not {k!r}")
        queries = self._queries(users, context)
        items = self.catalogue if candidates is None else self.table_of(candidates, self.item)
        for name in [name for name in map(str, context or ()) if name in items]:
            raise InputError(f"{name} is both in the context and a column of the candidates")
        if self.user in items:
            rows, found, scores = self._top_of_own_lists(queries, items, k, exclude_seen)
        else:
            items = items if candidates is None else self._distinct(items)
            best, scores = self.top(queries, items, k, self.skipped(queries, items, exclude_seen))
            rows, found, scores = np.nonzero(best >= 0)[0], best[best >= 0], scores[best >= 0]
        self._note_unseen(queries, items)
        rows, found, scores = self._as_predicted(queries, items, rows, found, scores)
        shown = [
            name
            for name in [self.user, *self.context]
            if name in queries and (name == self.user or name not in items)
        ]
        columns = {name: to_array(queries[name]).take(rows) for name in shown}
        ids = self._catalogue_ids if candidates is None else self._ids(items)
        frame = pd.DataFrame(columns | {self.item: ids.take(found)}, copy=False)
        frame.insert(frame.shape[1], "score", scores.astype(float), True)
        return frame

    def similar_items(self, items: Any, k: int = 10) -> Any:
        """A frame of each item, `similar`, and the cosine of their vectors as `score`."""
        import pandas as pd

        asked = self.table_of(items, self.item)
        catalogue = self.catalogue
        at = self._positions(catalogue, asked[self.item])
        if (at < 0).any():
            raise InputError(f"the item {to_frame(asked)[self.item][np.argmin(at)]} is unknown")
        unit = self._item_factors()
        unit = unit / np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-30)
        best, scores = self.search(unit[at], unit, k, (np.arange(len(at) + 1), at.astype(np.int32)))
        ids, real = np.asarray(self._catalogue_ids), best >= 0
        columns = {self.item: ids[at[np.nonzero(real)[0]]], "similar": ids[best[real]]}
        return pd.DataFrame(columns | {"score": scores[real].astype(float)})

    def users(self, table: Table | None = None) -> list[str]:
        """Those of `table`, or else all that the model knows, as text."""
        if table is None and self.user not in id_parts(self._encoder):
            raise InputError(f"the values of {self.user} cannot be listed; name some")
        levels = (
            table[self.user].levels()[0] if table else id_parts(self._encoder)[self.user].levels
        )
        return [level for level in levels if level]

    def item_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """(ids, float32 [items, rank + 2]). A query's vector times an item's is their score."""
        vectors = self._item_side(self.catalogue)
        return np.array(self._catalogue_ids), np.column_stack(
            [vectors, np.ones(len(vectors), "f4")]
        )

    def query_vectors(self, users: Any, context: Any = None) -> np.ndarray:
        own, vectors = self._query_side(self._queries(users, context), self.catalogue)
        return np.column_stack([vectors, own]).astype(np.float32)

    def _note_unseen(self, queries: Table, items: Table) -> None:
        if _LOG.isEnabledFor(logging.INFO):
            unseen = self._encode_queries(queries, items).unseen
            unseen["candidates"] = int(np.sum(self.positions(items) < 0))
            if listed := [f"{name} {count:,}" for name, count in unseen.items() if count]:
                _LOG.info("with a value that training did not meet: %s", ", ".join(listed))

    def top(self, queries: Table, items: Table, k: int, skip: Lists) -> tuple[Any, Any]:
        right, parts = self._item_side(items), []
        step = max(FLOATS // right.shape[1], 1)
        for first in range(0, max(len(queries), 1), step):
            rows = np.arange(first, min(first + step, len(queries)))
            own, left = self._query_side(
                queries if len(queries) <= step else queries.take(rows), items
            )
            best, scores = self.search(left, right, k, (skip[0][first:], skip[1]))
            parts.append((best, scores + own[:, None]))
        best, scores = map(np.concatenate, zip(*parts, strict=True))
        return best, scores

    def search(self, left: np.ndarray, right: np.ndarray, k: int, skip: Lists) -> tuple[Any, Any]:
        from fmjax.kernels.topk import top_k

        threads = self._model.config.train.threads or available_cores()
        return top_k(left, right, max(min(k, len(right)), 1), skip, threads)

    def skipped(self, queries: Table, items: Table, exclude: Any) -> Lists:
        users = np.full(len(queries), -1)
        starts = np.zeros(1, np.int64)
        seen = np.zeros(0, int)
        if exclude is True:
            users = self.user_ids(queries)
            starts, seen = self.seen
            seen = (
                seen
                if items is self.catalogue
                else self._positions(items, self.catalogue[self.item])[seen]
            )
        elif exclude is not False and exclude is not None:
            pairs = self.table_of(exclude, self.user)
            if len(pairs.names) < 2:
                raise InputError(
                    f"exclude_seen is True, False, or a frame of {self.user} and {self.item}"
                )
            levels, owners = pairs[self.user].levels()
            at = self._positions(items, pairs[self.item])
            users = Category(self.user, levels.tolist()).encode(queries)[0]
            starts, seen = pair_lists(owners[at >= 0], at[at >= 0], len(levels), len(items))
        lengths = np.append(np.diff(starts), 0)[users]
        found = seen[spans(starts[users], lengths)]
        if items is self.catalogue:  # each user's are in order already
            return np.append(0, np.cumsum(lengths)), found.astype(np.int32, copy=False)
        rows = np.repeat(np.arange(len(users)), lengths)
        return pair_lists(rows[found >= 0], found[found >= 0], len(users), len(items))

    @cached_property
    def seen(self) -> Lists:
        """For each user's local id, the positions of their items in the catalogue."""
        shape = self._user_part.size, len(self.items)
        return pair_lists(*self.history()[:2], *shape)

    def history(self) -> Choices:
        """For each pair that training met: the user's local id, the item's position, the weight."""
        known = self._model.record.catalogue
        if known is None or {known.user, known.item} != {self.user, self.item}:
            raise InputError(
                f"the model holds no record of each {self.user}'s {self.item}s: fit it with user= "
                "and item=, or pass exclude_seen=False or the pairs to leave out"
            )
        pairs = known.owners(), known.items
        users, items = pairs if known.user == self.user else pairs[::-1]
        levels = Column(self.item, [""] * self._part.rare + self._part.levels)
        at = self._positions(self.catalogue, levels)[items]
        return users[at >= 0], at[at >= 0], known.pair_weights()[at >= 0]

    def _distinct(self, items: Table) -> Table:
        return items.take(np.sort(np.unique(items[self.item].levels()[1], return_index=True)[1]))

    def _top_of_own_lists(self, queries: Table, pairs: Table, k: int, exclude: Any) -> Choices:
        """Each query chooses among the rows of `pairs` that name its user."""
        levels, owners = pairs[self.user].levels()
        items = self._distinct(pairs)
        at = self._positions(items, pairs[self.item])
        first = np.unique(owners * np.int64(len(items) + 1) + at, return_index=True)[1]
        starts, listed = pair_lists(owners[first], first, len(levels), len(pairs))
        users = Category(self.user, levels.tolist()).encode(queries)[0]
        lengths = np.append(np.diff(starts), 0)[users]
        rows, found = (
            np.repeat(np.arange(len(users)), lengths),
            listed[spans(starts[users], lengths)],
        )
        starts, skip = self.skipped(queries, items, exclude)
        skip = np.repeat(np.arange(len(users)), np.diff(starts)) * len(items) + skip
        offered = ~np.isin(rows * len(items) + at[found], skip)
        rows, found = rows[offered], found[offered]
        (own, left), right = self._query_side(queries, pairs), self._item_side(pairs)
        scores = own[rows] + np.einsum("ij,ij->i", left[rows], right[found])
        order = np.lexsort((-scores, rows))
        order = order[np.arange(len(rows)) - rows.searchsorted(rows) < k]
        return rows[order], found[order], scores[order]

    def _as_predicted(
        self, queries: Table, items: Table, rows: Any, found: Any, scores: Any
    ) -> Choices:
        """With the scores of `predict`, where a link, an offset or ordinal cuts follow the FM's."""
        model, target = self._model, self._model.target
        if offset := target.offset_column:
            if offset not in queries:
                raise InputError(f"the offset, {offset}, must be context, and not the item's")
        elif target.task != "regression" or not (target.levels or model.task.objective.link):
            return rows, found, scores
        if len(rows):
            chosen = items.take(found)
            pairs = queries.take(rows).extended(
                {n: partial(chosen.__getitem__, n) for n in chosen.names}
            )
            scores = (model.decision_function if target.classes else model.predict)(pairs)
        order = np.lexsort((-scores, rows))
        return rows[order], found[order], scores[order]

    def _queries(self, users: Any, context: Any) -> Table:
        table, rows = self.table_of(users, self.user), {}
        for name, value in (context or {}).items():
            if str(name) not in self.context + self._encoder.through(self.user):
                raise InputError(f"{name} is not among the model's context columns, {self.context}")
            cells = Column("", [value], np.zeros(len(table), np.int32))
            if self._model.is_many(name, value):
                cells = as_column(value)
            if len(cells) != len(table):
                raise InputError(f"the context {name} needs one value, or one for each user")
            rows[str(name)] = lambda column=cells: column
        return self._model.stated(table.extended(rows))

    def _ids(self, items: Table) -> Any:
        """In the type that they were given in."""
        column = items[self.item]
        texts = column.tokens().values
        if items.text and self._part.integer and all(map(INTEGER.fullmatch, texts)):
            numbers = Column(self.item, list(map(int, texts)), column.tokens().codes)
            return to_array(numbers)
        if items is self.catalogue and (parse := FROM_TOKEN.get(self._part.value_type or "")):
            with contextlib.suppress(ValueError):  # a side table may add ids of another type
                return to_array(Column(self.item, list(map(parse, texts)), column.tokens().codes))
        return to_array(column)

    @cached_property
    def _catalogue_ids(self) -> Any:
        return self._ids(self.catalogue)

    def read(self, path: StrPath, column: str) -> Source:
        """A file of ids or of queries. It need not be laid out as the training file was."""
        keys = {k: v for k, v in self._model.reading.items() if k in Reading.__struct_fields__}
        reading = Reading(**{"encoding": self._model.config.data.encoding} | keys)
        found = read(path, reading, Expected([column]))
        numbered = getattr(id_parts(self._encoder).get(column), "integer", False)
        is_list = isinstance(found, Table) and len(found.names) == 1 and column not in found
        if is_list and not numbered and reading.header is None:  # its first word is an id
            found = read(path, msgspec.structs.replace(reading, header=False), Expected())
        return self.table_of(found, column) if isinstance(found, Table) else found

    def table_of(self, given: Any, column: str) -> Table:
        """From a frame, a path, one id, or a list of ids."""
        if isinstance(given, os.PathLike):
            if not isinstance(table := self.read(given, column), Table):
                raise InputError(f"{given} is sparse text, and not a table with a column {column}")
            return table
        listed = isinstance(given, list) and given and isinstance(given[0], Mapping)
        if listed or isinstance(given, Table | Mapping) or hasattr(given, "columns"):
            table = self._model.stated(as_table(self._model.broadcast(given)))
            if len(table.names) == 1 and (table.positional or table.text):
                return table.renamed([column])
            return table
        if np.isscalar(given) or not isinstance(given, Iterable):
            given = [given]
        ids = given if hasattr(given, "dtype") else list(given)
        return Table([column], len(ids), lambda _: as_column(ids))
