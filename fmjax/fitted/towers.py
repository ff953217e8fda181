"""A second-order FM, or any ranker, as two towers: its score is a(query) + b(item) + ⟨q, p⟩."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax.blocks import narrowed, pooled
from fmjax.data.catalogue import id_parts, named_keys
from fmjax.data.categories import Category
from fmjax.data.encoder import TableEncoder
from fmjax.data.sparse import Encoded
from fmjax.errors import InputError
from fmjax.executors.implicit import UserSolver
from fmjax.executors.xla import xla_scores
from fmjax.fitted.histories import Histories
from fmjax.forks import check_jax_usable
from fmjax.io.table import Column, Table
from fmjax.models.interface import Model, map_marked
from fmjax.models.sides import Sides
from fmjax.rows import Rows


class Towers:
    """Which columns make the query and which the item, and the vectors of each side."""

    def __init__(self, model: Any, user: Any = None, item: Any = None) -> None:
        self._model, encoder, known = model, model.encoder, model.record.catalogue
        self._is_fm = model.is_fm or model.target.task != "ranking"
        self._params = model.fm_params() if self._is_fm else model.params
        if not isinstance(encoder, TableEncoder):
            raise InputError("recommending needs a model trained on a table of users and items")
        inputs = Table(encoder.inputs, 0, lambda _: Column("", []), "the model")
        data, keys = model.config.data, [known.user, known.item] if known else []
        if model.target.task == "ranking":
            data = msgspec.structs.replace(data, user=keys[0], item=keys[1])
        if user is not None or item is not None:
            data = msgspec.structs.replace(data, user=user, item=item)
        if not (names := named_keys(keys, inputs, data)):
            raise InputError(
                "name the columns with user= and item=, or --user-column and --item-column"
            )
        self.user, self.item = names
        if self.item not in id_parts(encoder) or self.user == self.item:
            raise InputError(
                f"the item, {self.item}, must be an unhashed category; fit with item= set"
            )
        self._encoder = encoder
        self._part = id_parts(encoder)[self.item]
        self._item_columns = [self.item, *encoder.through(self.item)]
        self.context = [name for name in encoder.needed if name not in (self.user, self.item)]
        self.context += filter(None, [model.target.offset_column])
        listed = [level for level in self._part.levels if level]
        extra = dict.fromkeys(key for s in encoder.sides if s.key == self.item for key in s.keys)
        self.items = listed + [key for key in extra if self._part.find(key) < 0]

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

    def _query_side(self, queries: Table, items: Table) -> tuple[np.ndarray, np.ndarray]:
        """(w0 + a, [q, 1])."""
        for name in self.context:
            if name not in queries and name not in items:
                raise InputError(f"the model uses the column {name}; give it as context")
        rows = self.query_rows(queries, items)
        own, vectors = self.pooled(rows, Sides.query)
        if self._model.target.task == "ranking":
            vectors += self.stand_ins(rows)
        bias = self._params.w0 if self._is_fm else 0
        return own + bias, np.column_stack([vectors, np.ones(len(own), np.float32)])

    def _item_side(self, items: Table) -> np.ndarray:
        """[p, b]."""
        return self.catalogue_side if items is self.catalogue else self._pooled_items(items)

    @cached_property
    def catalogue_side(self) -> np.ndarray:
        return self._pooled_items(self.catalogue)

    def _pooled_items(self, items: Table) -> np.ndarray:
        own, vectors = self.pooled(self._encoder.only(self._columns_of(items))(items).x)
        return np.column_stack([vectors, own]).astype(np.float32)

    def pooled(self, rows: Rows, side: Any = Sides.item) -> tuple[np.ndarray, np.ndarray]:
        """Each row's own score, and its vector. A ranker has no pairs within a side.

        An FM's vector is the sum of its features' on either side, which SciPy finds soonest.
        """
        from scipy.sparse import csr_array

        if not self._is_fm:
            rows = replace(rows, fields=self._encoder.fields)
            vectors = xla_scores(_as_model(self._sides, side), self._on_device, rows)
            return np.zeros(len(rows), np.float32), vectors
        ids, w, v = narrowed(rows.ids.ravel(), self._params.w, self._params.v)
        starts = np.append(0, np.cumsum(rows.lengths))
        x = csr_array((rows.flat_values, ids, starts), (len(rows), len(w)))
        return (x @ w, x @ v) if self._model.target.task == "ranking" else pooled(x, w, v)

    @cached_property
    def item_fields(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.of_item).tolist())

    @property
    def _sides(self) -> Sides:
        return Sides(self._model.model, self.item_fields)

    @cached_property
    def _on_device(self) -> Any:
        check_jax_usable()
        return jax.device_put(self._params)

    def _item_factors(self, items: Table) -> np.ndarray:
        """The items' vectors without the linear weights, which only tell of popularity."""
        weights = 1 if self._is_fm else 1 + self._sides.weight_count(self._params)
        return self._item_side(items)[:, :-weights]

    @cached_property
    def of_item(self) -> np.ndarray:
        """For each of the encoder's columns, whether it describes the item."""
        return np.isin(self._encoder.columns, self._item_columns)

    def ranker_scores(self, rows: Rows) -> np.ndarray:
        """Of whole encoded rows."""
        x = 1 if rows.values is None else rows.values
        mask = self.of_item[self._encoder.fields[rows.ids]]
        (a, q), (b, p) = (
            self.pooled(replace(rows, values=np.asarray(x * own, np.float32)), side)
            for own, side in [(~mask, Sides.query), (mask, Sides.item)]
        )
        factors = a + b + np.sum((q + self.stand_ins(rows)) * p, 1)
        return (factors + self.sparse_scores_of(rows)).astype(np.float64)

    def ids_of(self, key: str) -> slice:
        """The features of the user's or the item's own ids."""
        part = id_parts(self._encoder)[key]
        first = int(self._encoder.offsets[self._encoder.parts.index(part)])
        return slice(first, first + part.size)

    def side_features(self, key: str) -> Rows:
        """A row for each of those ids, with the features that side tables give it."""
        column = Column(key, id_parts(self._encoder)[key].levels)
        table = Table([key], len(column), lambda _: column, "the model", text=True)
        return self._encoder.only(self._encoder.through(key))(table).x

    @cached_property
    def trained_items(self) -> np.ndarray:
        """The vectors of the items that training met, without their weights."""
        return np.ascontiguousarray(self.catalogue_side[: self._part.size, :-1])

    @property
    def takes_history(self) -> bool:
        """Whether a user's vector can be solved for any items, as ALS solves it."""
        progress = self._model.record.progress
        return progress is not None and progress.optimizer == "als"

    @cached_property
    def user_solver(self) -> UserSolver:
        record = self._model.record
        l2 = record.progress.l2[1, self._encoder.parts.index(self.user_part)]
        return UserSolver(self.trained_items, float(l2), np.diff(record.catalogue.starts))

    @property
    def decay(self) -> float:
        term = self._model.record.neighbours
        return term.decay if term else 1.0

    @cached_property
    def histories(self) -> Histories:
        """Of a ranker's users, by their local ids."""
        return Histories.of(self._model.record.catalogue)

    def sparse_scores(self, users: np.ndarray | Histories) -> Callable[[Any, Any], Any]:
        """(places in `users`, positions in the catalogue) → the item-item term of those pairs."""
        if (term := self._term) is None:
            return lambda queries, items: 0
        from fmjax.kernels.cooccurrence import pair_scores

        known = users if isinstance(users, Histories) else self.histories.of_users(users)
        return partial(pair_scores, histories=known.queries(term.decay), neighbours=term.arrays)

    def sparse_scores_of(self, rows: Rows) -> Any:
        """The same term, for whole encoded rows."""
        if self._term is None:
            return 0
        users, items = (self._local_ids(rows, key) for key in (self.user, self.item))
        users, queries = np.unique(users, return_inverse=True)
        return self.sparse_scores(users)(queries, items)

    @property
    def _term(self) -> Any:
        term = self._model.record.neighbours
        return term if term is not None and term.mix else None

    def _local_ids(self, rows: Rows, key: str) -> np.ndarray:
        """Each row's user or item, or −1 if it is unknown."""
        own, ids, found = self.ids_of(key), rows.ids.ravel(), np.full(len(rows), -1)
        is_own = (own.start + id_parts(self._encoder)[key].rare <= ids) & (ids < own.stop)
        is_own &= rows.flat_values != 0
        found[np.repeat(np.arange(len(rows)), rows.lengths)[is_own]] = ids[is_own] - own.start
        return found

    def stand_ins(self, rows: Rows) -> np.ndarray:
        """[rows, rank]: the average user's vector where the user is unknown, and else zeros."""
        return (self._local_ids(rows, self.user) < 0)[:, None] * self.average_user[None]

    @cached_property
    def user_part(self) -> Any:
        if self.user not in id_parts(self._encoder):
            raise InputError(
                f"the user, {self.user}, is no unhashed category; fit with user= or categorical=, "
                "and without hash_buckets"
            )
        return id_parts(self._encoder)[self.user]

    def _columns_of(self, items: Table) -> list[str]:
        described = [name for name in self.context if name in items]
        if described and self._model.target.task == "ranking":
            raise InputError(f"a ranker takes {described[0]} as context, and not from candidates")
        return self._item_columns + described

    def user_ids(self, table: Table) -> np.ndarray:
        part = self.user_part
        ids = part.encode(table)[0]
        return np.where(ids < part.rare, -1, ids)

    @cached_property
    def average_user(self) -> np.ndarray:
        field = self._encoder.columns.index(self.user)
        users = self._encoder.fields == field
        if self._is_fm:
            return self._params.v[users].mean(0)
        check_jax_usable()
        mean = map_marked(
            lambda t: t[users].mean(0, keepdims=True), self._sides.model.tables, self._params
        )
        with_it, without = (
            self._sides.query(mean, np.full(1, x, np.float32), np.full(1, field, np.int32))
            for x in (1, 0)
        )
        return np.asarray(with_it - without)

    @cached_property
    def catalogue(self) -> Table:
        column = Column(self.item, self.items)
        return Table([self.item], len(column), lambda _: column, "the catalogue", text=True)

    def _positions(self, items: Table, column: Column) -> np.ndarray:
        finder = self.catalogue_finder if items is self.catalogue else self._finder(items)
        return finder.encode(Table([self.item], len(column), lambda _: column))[0]

    @cached_property
    def catalogue_finder(self) -> Category:
        """Its ids are positions in the catalogue."""
        return self._finder(self.catalogue)

    def _finder(self, items: Table) -> Category:
        levels = items[self.item].tokens()
        texts = levels.spread(np.array(levels.values, object)).tolist()
        return msgspec.structs.replace(self._part, levels=texts, rare=False)


@lru_cache(maxsize=64)
def _as_model(sides: Sides, side: Any) -> Model:
    """A model whose score is a side's vector, so that it is batched and compiled like any other."""
    return replace(sides.model, score=partial(side, sides))
