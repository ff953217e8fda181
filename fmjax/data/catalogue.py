"""Which columns hold the user and the item, and which pairs training met."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from fmjax.config import DataConfig
from fmjax.data.categories import Category
from fmjax.data.column_names import ITEM, USER
from fmjax.data.encoder import TableEncoder
from fmjax.errors import InputError
from fmjax.io.table import Table, fold


class Catalogue(msgspec.Struct, eq=False):
    """User u has the items `items[starts[u] : starts[u + 1]]`. Both are local ids.

    Attributes:
        weights: a ranker's total weight of each pair, or None if all are 1.
    """

    user: str
    item: str
    starts: np.ndarray
    items: np.ndarray
    weights: np.ndarray | None = None

    @classmethod
    def of(
        cls, encoder: Any, table: Any, data: DataConfig, earlier: Any = None, weight: Any = None
    ) -> Catalogue | None:
        """The pairs in `table` and in `earlier`; None if the columns do not show two keys.

        With just two categories the pairs are noted even if nothing says which is the user.
        """
        if not isinstance(encoder, TableEncoder):
            return None
        table, ids_of, inputs = encoder.aligned(table), id_parts(encoder), set(encoder.inputs)
        keys = [name for name in ids_of if name in inputs]
        names = (earlier.user, earlier.item) if earlier else named_keys(keys, table, data)
        if names is None and len(keys) == 2:
            names = keys[0], keys[1]
        if names is None or len(set(names) & set(keys)) < 2:
            return None
        parts = [ids_of[name] for name in names]
        users, items = (part.encode(table)[0] for part in parts)
        known = (users >= parts[0].rare) & (items >= parts[1].rare)
        users, items, weight = users[known], items[known], None if weight is None else weight[known]
        if earlier:
            users, items = np.append(users, earlier.owners()), np.append(items, earlier.items)
            weight = None if weight is None else np.append(weight, earlier.pair_weights())
        matrix = _pairs(users, items, weight, (parts[0].size, parts[1].size))
        weights = None if weight is None or (matrix.data == 1).all() else matrix.data
        user, item = names
        return cls(
            user, item, matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), weights
        )

    def owners(self) -> np.ndarray:
        """The user of each pair."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def pair_weights(self) -> np.ndarray:
        return np.ones(len(self.items), np.float32) if self.weights is None else self.weights

    def check(self, encoder: Any) -> None:
        """Validate a deserialised catalogue; raise InputError if it is inconsistent."""
        parts = id_parts(encoder) if isinstance(encoder, TableEncoder) else {}
        starts, items = self.starts, self.items
        if not (
            {self.user, self.item} <= set(parts)
            and (starts.dtype, items.dtype, items.ndim) == (np.int64, np.int32, 1)
            and self.pair_weights().shape == items.shape
            and starts.shape == (parts[self.user].size + 1,)
            and (np.diff(starts, prepend=0, append=len(items)) >= 0).all()
            and items.view(np.uint32).max(initial=0) < parts[self.item].size
        ):
            raise InputError("the users and items do not match the encoder")


def named_keys(keys: list[str], table: Table, data: DataConfig) -> tuple[str, str] | None:
    """(user, item) as the config or the columns' names show them, and never by their order."""
    user, item = (
        next((key for key in keys if pattern.fullmatch(fold(key))), None)
        if given is None
        else table.resolve(given)
        for given, pattern in [(data.user, USER), (data.item, ITEM)]
    )
    others = [key for key in keys if key not in (user, item)]
    if len(keys) == 2 and len(others) == 1:
        user, item = user or others[0], item or others[0]
    return (user, item) if user and item else None


def id_parts(encoder: TableEncoder) -> dict[str, Category]:
    """The columns whose levels can be listed."""
    parts = [part for part in encoder.parts if isinstance(part, Category)]
    return {p.column: p for p in parts if not (p.part or p.delimiter or p.buckets)}


def pair_lists(rows: Any, columns: Any, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """(starts, each row's distinct columns in order)."""
    matrix = _pairs(rows, columns, None, (height, width))
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)


def _pairs(rows: Any, columns: Any, weight: Any, shape: tuple[int, int]) -> Any:
    from scipy.sparse import coo_array

    values = np.ones(len(rows), bool) if weight is None else weight.astype(np.float32)
    matrix = coo_array((values, (rows, columns)), shape).tocsr()
    matrix.sum_duplicates()
    return matrix
