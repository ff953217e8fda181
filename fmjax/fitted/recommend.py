"""Exact top-k for a second-order FM, or for any ranker."""

import logging
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np

from fmjax.data.catalogue import id_parts, pair_lists
from fmjax.data.categories import Category, spans
from fmjax.errors import InputError
from fmjax.fitted.histories import Histories
from fmjax.fitted.item_lists import Choices, ItemLists, Lists
from fmjax.fitted.known_users import KnownUsers
from fmjax.io.frames import as_column, to_array, to_frame
from fmjax.io.table import Column, Table
from fmjax.machine import available_cores

_LOG = logging.getLogger("fmjax")
FLOATS = 2**24  # of the queries' vectors, in memory at once


class Recommender(ItemLists):
    """A fitted model, seen as queries and items. `Fitted.recommender()` gives it.

    Attributes:
        items: the catalogue as text: the items of training, then those only in a side table.
        context: the columns that a query needs beside the user.
    """

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        context: Any = None,
        candidates: Any = None,
        exclude_seen: Any = True,
        exclude: Any = None,
        as_frame: bool = True,
    ) -> Any:
        """The best items for each query; see `Fitted.recommend`."""
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a positive integer, not {k!r}")
        if history is not None:
            top = self._for_history(users, history, k, context, candidates, exclude_seen, exclude)
            return self._result({}, candidates, *top, as_frame)
        if users is None:
            raise InputError("recommend needs users, or a history")
        is_plain = context is None and candidates is None and exclude is None
        is_plain &= isinstance(users, str | int | np.integer) and isinstance(exclude_seen, bool)
        if (
            is_plain
            and self._known_users
            and (quick := self._known_users.top(users, k, exclude_seen))
        ):
            own = np.full(len(quick[0]), users, object if isinstance(users, str) else None)
            return self._result({self.user: own}, None, self.catalogue, *quick, as_frame)
        queries = self._queries(users, context)
        items = self.catalogue if candidates is None else self.table_of(candidates, self.item)
        for name in [name for name in map(str, context or ()) if name in items]:
            raise InputError(f"{name} is both in the context and a column of the candidates")
        if self.user in items:
            rows, found, scores = self._top_of_own_lists(queries, items, k, exclude_seen, exclude)
        else:
            items = self._offered(candidates)
            skip = self._also_skipping(
                self.skipped(queries, items, exclude_seen), queries, items, exclude
            )
            best, scores = self.top(queries, items, k, skip)
            rows, found, scores = np.nonzero(best >= 0)[0], best[best >= 0], scores[best >= 0]
        self._note_unseen(queries, items)
        rows, found, scores = self._as_predicted(queries, items, rows, found, scores)
        shown = [
            name
            for name in [self.user, *self.context]
            if name in queries and (name == self.user or name not in items)
        ]
        columns = {name: to_array(queries[name]).take(rows) for name in shown}
        return self._result(columns, candidates, items, found, scores, as_frame)

    def _result(
        self, columns: Any, candidates: Any, items: Table, found: Any, scores: Any, as_frame: bool
    ) -> Any:
        """The queries' `columns`, then the items `found` and their scores."""
        if "score" in (self.item, *columns) and not as_frame:
            raise InputError("a dict cannot hold two columns named score; ask for a frame")
        if not as_frame:
            ids = self._catalogue_array if candidates is None else np.asarray(self._ids(items))
            columns = {name: np.asarray(column) for name, column in columns.items()}
            return columns | {self.item: ids.take(found), "score": scores.astype(float)}
        import pandas as pd

        ids = self._catalogue_ids if candidates is None else self._ids(items)
        columns = columns | {self.item: ids.take(found)}
        if "score" not in columns:
            return pd.DataFrame(columns | {"score": scores.astype(float)}, copy=False)
        frame = pd.DataFrame(columns)
        frame.insert(frame.shape[1], "score", scores.astype(float), True)
        return frame

    @cached_property
    def _known_users(self) -> KnownUsers | None:
        """None if a query depends on more than its user."""
        is_listed = self.user in id_parts(self._encoder) and not self._model.reading
        if not is_listed or self.context or self._has_link:
            return None
        sparse = self._term and self._sparse(self.histories, self.catalogue)
        return KnownUsers(self, partial(self._query_side, items=self.catalogue), sparse)

    @cached_property
    def _catalogue_array(self) -> np.ndarray:
        return np.asarray(self._catalogue_ids)

    def similar_items(self, items: Any, k: int = 10, candidates: Any = None) -> Any:
        """A frame of each item, `similar`, and the cosine of their vectors as `score`."""
        import pandas as pd

        asked = self.table_of(items, self.item)
        catalogue = self.catalogue
        at = self._positions(catalogue, asked[self.item])
        if (at < 0).any():
            raise InputError(f"the item {to_frame(asked)[self.item][np.argmin(at)]} is unknown")
        offered = self._offered(candidates)
        left, right = (
            v / np.maximum(np.linalg.norm(v, axis=1, keepdims=True), 1e-30)
            for v in (self._item_factors(catalogue)[at], self._item_factors(offered))
        )
        own = self._positions(offered, asked[self.item])
        skip = pair_lists(np.flatnonzero(own >= 0), own[own >= 0], len(at), len(offered))
        best, scores = self.search(left, right, k, skip)
        ids, real = np.asarray(self._catalogue_ids), best >= 0
        others = ids if candidates is None else np.asarray(self._ids(offered))
        columns = {self.item: ids[at[np.nonzero(real)[0]]], "similar": others[best[real]]}
        return pd.DataFrame(columns | {"score": scores[real].astype(float)})

    def item_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute a vector for each item. Its product with a query's vector is their score.

        Returns:
            The items' ids, and a float32 array of shape [items, rank + 2].
        """
        vectors = self._item_side(self.catalogue)
        return np.array(self._catalogue_ids), np.column_stack(
            [vectors, np.ones(len(vectors), "f4")]
        )

    def query_vectors(self, users: Any, context: Any = None) -> np.ndarray:
        """Compute a vector for each query, without the default ranker's item-item term.

        Args:
            users, context: as for `Fitted.recommend`.

        Returns:
            A float32 array of shape [queries, rank + 2].
        """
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
            some = queries if len(queries) <= step else queries.take(rows)
            own, left = self._query_side(some, items)
            sparse = self._term and self._sparse(
                self.histories.of_users(self.user_ids(some)), items
            )
            best, scores = self.search(left, right, k, (skip[0][first:], skip[1]), sparse)
            parts.append((best, scores + own[:, None]))
        best, scores = map(np.concatenate, zip(*parts, strict=True))
        return best, scores

    def search(
        self, left: np.ndarray, right: np.ndarray, k: int, skip: Lists, sparse: Any = None
    ) -> tuple[Any, Any]:
        return _topk().top_k(left, right, max(min(k, len(right)), 1), skip, self._threads, sparse)

    @cached_property
    def _threads(self) -> int:
        return self._model.config.train.threads or available_cores()

    def _sparse(self, histories: Histories, items: Table) -> Any:
        """The item-item term of these queries, for items in the catalogue's order."""
        positions, places = [self._in_order] * 2 if items is self.catalogue else self._places(items)
        return _topk().SparseTerm(
            histories.queries(self._term.decay), self._term.arrays, positions, places
        )

    @cached_property
    def _in_order(self) -> np.ndarray:
        return np.arange(len(self.items), dtype=np.int32)

    def _offered(self, candidates: Any) -> Table:
        if candidates is None:
            return self.catalogue
        items = self._distinct(self.table_of(candidates, self.item))
        return items.take(np.argsort(self.positions(items), kind="stable")) if self._term else items

    def _for_history(
        self,
        users: Any,
        history: Any,
        k: int,
        context: Any,
        candidates: Any,
        exclude_seen: Any,
        exclude: Any,
    ) -> tuple[Table, Any, Any]:
        """(the items on offer, the positions of the best among them, their scores)."""
        items = self._offered(candidates)
        if not self.takes_history:
            raise InputError("history= needs a ranker with the default loss or als; use fold_in")
        query = self._queries([""] if users is None else users, context)
        if len(query) != 1 or self.user in items:
            raise InputError("a history is for one user at most, with one list of candidates")
        given = self.table_of(history, self.item)[self.item]
        taken = self._positions(self.catalogue, given)
        known = self.histories.of_users(self.user_ids(query))
        known = known.followed_by(taken[(taken >= 0) & (taken < self._part.size)])
        if len(known.items):
            left = np.append(known.vectors(self.user_solver, self.decay), 1)[None]
        else:
            left = self._query_side(query, items)[1]
        skip = self._also_skipping(self.skipped(query, items, exclude_seen), query, items, exclude)
        if exclude_seen is True:
            taken = taken if items is self.catalogue else self._positions(items, given)
            both = np.union1d(skip[1], taken[taken >= 0]).astype(np.int32)
            skip = np.array([0, len(both)]), both
        sparse = self._term and self._sparse(known, items)
        best, scores = self.search(left, self._item_side(items), k, skip, sparse)
        return items, best[best >= 0], scores[best >= 0]

    def _top_of_own_lists(
        self, queries: Table, pairs: Table, k: int, exclude_seen: Any, exclude: Any
    ) -> Choices:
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
        skipped = self.skipped(queries, items, exclude_seen)
        starts, skip = self._also_skipping(skipped, queries, items, exclude)
        skip = np.repeat(np.arange(len(users)), np.diff(starts)) * len(items) + skip
        offered = ~np.isin(rows * len(items) + at[found], skip)
        rows, found = rows[offered], found[offered]
        (own, left), right = self._query_side(queries, pairs), self._item_side(pairs)
        scores = own[rows] + np.einsum("ij,ij->i", left[rows], right[found])
        if self._term:
            scores += self.sparse_scores(self.user_ids(queries))(rows, self.positions(pairs)[found])
        order = np.lexsort((-scores, rows))
        order = order[np.arange(len(rows)) - rows.searchsorted(rows) < k]
        return rows[order], found[order], scores[order]

    @property
    def _has_link(self) -> bool:
        target = self._model.target
        return target.task == "regression" and bool(
            target.levels or self._model.task.objective.link
        )

    def _as_predicted(
        self, queries: Table, items: Table, rows: Any, found: Any, scores: Any
    ) -> Choices:
        """With the scores of `predict`, where a link, an offset or ordinal cuts follow the FM's."""
        model, target = self._model, self._model.target
        if offset := target.offset_column:
            if offset not in queries:
                raise InputError(f"the offset, {offset}, must be context, and not the item's")
        elif not self._has_link:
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


@cache
def _topk() -> Any:
    """The kernel's module. It imports numba, which only a search should wait for."""
    return import_module("fmjax.kernels.topk")
