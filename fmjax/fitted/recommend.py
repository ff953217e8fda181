"""Exact top-k for a second-order FM, whose score splits into a(query) + b(item) + ⟨q, p⟩."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fmjax.blocks import narrowed, pooled
from fmjax.config import Reading
from fmjax.data.catalogue import id_parts, pair_lists
from fmjax.data.categories import Category, spans
from fmjax.data.encoder import TableEncoder
from fmjax.data.sparse import Encoded
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.io.cells import INTEGER
from fmjax.io.frames import as_column, as_table, to_array, to_frame
from fmjax.io.layout import Expected
from fmjax.io.sources import read
from fmjax.io.table import Column, Source, Table
from fmjax.machine import available_cores
from fmjax.rows import Rows

_LOG = logging.getLogger("fmjax")
FLOATS = 2**24  # of the queries' vectors, in memory at once
Lists = tuple[np.ndarray, np.ndarray]  # (starts, each query's items in order)


class Recommender:
    """A fitted model, seen as queries and items. `Fitted.recommender()` gives it.

    Attributes:
        items: the catalogue as text: the items of training, then those only in a side table.
        context: the columns that a query needs beside the user.
    """

    def __init__(self, model: Any, user: Any = None, item: Any = None) -> None:
        self._model, encoder, known = model, model.encoder, model.record.catalogue
        self._params = model.fm_params()
        if not isinstance(encoder, TableEncoder):
            raise InputError("recommending needs a model trained on a table of users and items")
        if known is None and (user is None or item is None):
            raise InputError(
                "name the columns with user= and item=, or --user-column and --item-column"
            )
        inputs = Table(encoder.inputs, 0, lambda _: Column("", []), "the model")
        self.user = known.user if user is None else inputs.resolve(user)
        self.item = known.item if item is None else inputs.resolve(item)
        if self.item not in id_parts(encoder) or self.user == self.item:
            raise InputError(
                f"the item, {self.item}, must be an unhashed category; fit with item= set"
            )
        self._encoder = encoder
        self._part = id_parts(encoder)[self.item]
        self._item_columns = [self.item, *encoder.through(self.item)]
        self.context = [name for name in encoder.needed if name not in (self.user, self.item)]
        listed = [level for level in self._part.levels if level]
        extra = dict.fromkeys(key for s in encoder.sides if s.key == self.item for key in s.keys)
        self.items = listed + [key for key in extra if self._part.find(key) < 0]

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
            context: {column: value} for every query.
            candidates: the items to choose among, in place of the catalogue; or a frame, whose
                other columns describe each item.
            exclude_seen: leave out each user's items in training; or a frame of such pairs.
        """
        import pandas as pd

        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a positive integer, not {k!r}")
        queries = self._queries(users, context)
        items = self.catalogue if candidates is None else self._candidates(candidates)
        best, scores = self.top(queries, items, k, self.skipped(queries, items, exclude_seen))
        self._note_unseen(queries, items)
        rows, found = np.nonzero(best >= 0)[0], best[best >= 0]
        shown = [
            name
            for name in [self.user, *self.context]
            if name in queries and (name == self.user or name not in items)
        ]
        columns = {name: to_array(queries[name]).take(rows) for name in shown}
        ids = self._catalogue_ids if candidates is None else self._ids(items)
        frame = pd.DataFrame(columns | {self.item: ids.take(found)}, copy=False)
        frame.insert(frame.shape[1], "score", scores[best >= 0].astype(float), True)
        return frame

    def similar_items(self, items: Any, k: int = 10) -> Any:
        """A frame of each item, `similar`, and the cosine of their vectors as `score`."""
        import pandas as pd

        asked = self.table_of(items, self.item)
        catalogue = self.catalogue
        at = self._positions(catalogue, asked[self.item])
        if (at < 0).any():
            raise InputError(f"the item {to_frame(asked)[self.item][np.argmin(at)]} is unknown")
        unit = self._item_side(catalogue)[:, :-1]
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

    def item_rows(self) -> Rows:
        """The encoded features of each item in the catalogue."""
        return self._encoder.only(self._item_columns)(self.catalogue).x

    def query_rows(self, queries: Table, items: Table | None = None) -> Rows:
        return self._encode_queries(queries, items or self.catalogue).x

    def positions(self, table: Table) -> np.ndarray:
        """Where each row's item is in the catalogue, or −1."""
        return self._positions(self.catalogue, table[self.item])

    def _encode_queries(self, queries: Table, items: Table) -> Encoded:
        taken = self._columns_of(items)
        return self._encoder.only([c for c in self._encoder.columns if c not in taken])(queries)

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

    def _query_side(self, queries: Table, items: Table) -> tuple[np.ndarray, np.ndarray]:
        """(w0 + a, [q, 1])."""
        for name in self.context:
            if name not in queries and name not in items:
                raise InputError(f"the model uses the column {name}; give it as context")
        own, vectors = self.pooled(self.query_rows(queries, items))
        if self._model.target.task == "ranking":  # an unknown user is the average one
            vectors[self.user_ids(queries) < 0] += self._average_user
        return own + self._params.w0, np.column_stack([vectors, np.ones(len(own), np.float32)])

    def _item_side(self, items: Table) -> np.ndarray:
        """[p, b]."""
        return self._catalogue_side if items is self.catalogue else self._pooled_items(items)

    @cached_property
    def _catalogue_side(self) -> np.ndarray:
        return self._pooled_items(self.catalogue)

    def _pooled_items(self, items: Table) -> np.ndarray:
        own, vectors = self.pooled(self._encoder.only(self._columns_of(items))(items).x)
        return np.column_stack([vectors, own]).astype(np.float32)

    def pooled(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Each row's own score, and the sum of its vectors. A ranker has no pairs within a side."""
        from scipy.sparse import csr_array

        ids, w, v = narrowed(rows.ids.ravel(), self._params.w, self._params.v)
        starts = np.append(0, np.cumsum(rows.lengths))
        x = csr_array((rows.flat_values, ids, starts), (len(rows), len(w)))
        return (x @ w, x @ v) if self._model.target.task == "ranking" else pooled(x, w, v)

    @cached_property
    def of_item(self) -> np.ndarray:
        """For each of the encoder's columns, whether it describes the item."""
        return np.isin(self._encoder.columns, self._item_columns)

    def ranker_scores(self, rows: Rows) -> np.ndarray:
        """Of whole encoded rows."""
        x = 1 if rows.values is None else rows.values
        mask = self.of_item[self._encoder.fields[rows.ids]]
        (a, q), (b, p) = (
            self.pooled(replace(rows, values=np.asarray(x * m, np.float32))) for m in (~mask, mask)
        )
        return (a + b + np.sum(q * p, 1)).astype(np.float64)

    def _columns_of(self, items: Table) -> list[str]:
        return self._item_columns + [name for name in self.context if name in items]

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
        known = self._model.record.catalogue
        if known is None or {known.user, known.item} != {self.user, self.item}:
            raise InputError(
                f"the model holds no record of each {self.user}'s {self.item}s: fit it with user= "
                "and item=, or pass exclude_seen=False or the pairs to leave out"
            )
        pairs = np.repeat(np.arange(len(known.starts) - 1), np.diff(known.starts)), known.items
        users, items = pairs if known.user == self.user else pairs[::-1]
        levels = Column(self.item, [""] * self._part.rare + self._part.levels)
        at = self._positions(self.catalogue, levels)[items]
        size = id_parts(self._encoder)[self.user].size
        return pair_lists(users[at >= 0], at[at >= 0], size, len(self.items))

    def user_ids(self, table: Table) -> np.ndarray:
        part = id_parts(self._encoder)[self.user]
        ids = part.encode(table)[0]
        return np.where(ids < part.rare, -1, ids)

    @cached_property
    def _average_user(self) -> np.ndarray:
        return self._params.v[self._encoder.fields == self._encoder.columns.index(self.user)].mean(
            0
        )

    @cached_property
    def catalogue(self) -> Table:
        column = Column(self.item, self.items)
        return Table([self.item], len(column), lambda _: column, "the catalogue", text=True)

    def _candidates(self, candidates: Any) -> Table:
        table = self.table_of(candidates, self.item)
        return table.take(np.sort(np.unique(table[self.item].levels()[1], return_index=True)[1]))

    def _queries(self, users: Any, context: Any) -> Table:
        table, rows = self.table_of(users, self.user), {}
        for name, value in (context or {}).items():
            if str(name) not in self.context + self._encoder.through(self.user):
                raise InputError(f"{name} is not among the model's context columns, {self.context}")
            rows[str(name)] = lambda v=value: Column("", [v], np.zeros(len(table), np.int32))
        return self._model.stated(table.extended(rows))

    def _positions(self, items: Table, column: Column) -> np.ndarray:
        levels = items[self.item].tokens()
        texts = levels.spread(np.array(levels.values, object)).tolist()
        finder = msgspec.structs.replace(self._part, levels=texts, rare=False)
        return finder.encode(Table([self.item], len(column), lambda _: column))[0]

    def _ids(self, items: Table) -> Any:
        """In the type that they were given in."""
        column = items[self.item]
        texts = column.tokens().values
        if items.text and self._part.integer and all(map(INTEGER.fullmatch, texts)):
            numbers = Column(self.item, list(map(int, texts)), column.tokens().codes)
            return to_array(numbers)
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
            table = self._model.stated(as_table(given))
            if len(table.names) == 1 and (table.positional or table.text):
                return table.renamed([column])
            if len(table.names) == 2 and table.positional and column == self.user:
                return table.renamed([self.user, self.item])
            return table
        if np.isscalar(given) or not isinstance(given, Iterable):
            given = [given]
        ids = given if hasattr(given, "dtype") else list(given)
        return Table([column], len(ids), lambda _: as_column(ids))
