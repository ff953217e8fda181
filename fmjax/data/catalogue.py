"""Which columns hold the user and the item, and which pairs training met."""

from typing import Any

import msgspec
import numpy as np

from fmjax.config import DataConfig
from fmjax.data.categories import Category
from fmjax.data.column_names import ITEM, USER
from fmjax.data.encoder import TableEncoder
from fmjax.data.splits import time_ranks
from fmjax.errors import InputError
from fmjax.io.table import Table, fold


class Catalogue(msgspec.Struct, eq=False):
    """User u has the items `items[starts[u] : starts[u + 1]]`. Both are local ids.

    Attributes:
        weights: a ranker's total weight of each pair, or None if all are 1.
        times: for a ranker with `time`, the number of each pair's latest row, among all in order.
        rejected: (starts, items) as above, of the pairs whose label was not positive.
    """

    user: str
    item: str
    starts: np.ndarray
    items: np.ndarray
    weights: np.ndarray | None = None
    times: np.ndarray | None = None
    rejected: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(
        cls,
        encoder: Any,
        table: Any,
        data: DataConfig,
        earlier: Any = None,
        weight: Any = None,
        rejected: Any = None,
    ) -> Catalogue | None:
        """The pairs in `table` and in `earlier`; None if the columns do not show two keys.

        With just two categories the pairs are noted even if nothing says which is the user.
        Only a ranker gives `weight`, and the table of its `rejected` rows.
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
        shape = parts[0].size, parts[1].size

        def known_pairs(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            users, items = (part.encode(table)[0] for part in parts)
            known = (users >= parts[0].rare) & (items >= parts[1].rare)
            return users[known], items[known], known

        users, items, known = known_pairs(table)
        times = _row_order(table, data, earlier) if weight is not None else None
        weight, times = (None if a is None else a[known] for a in (weight, times))
        if earlier:
            users, items = np.append(users, earlier.owners()), np.append(items, earlier.items)
            weight = None if weight is None else np.append(weight, earlier.pair_weights())
            times = None if times is None else np.append(times, earlier.times)
        matrix = _pairs(users, items, weight, shape)
        weights = None if weight is None or (matrix.data == 1).all() else matrix.data
        user, item = names
        found = cls(
            user, item, matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), weights
        )
        if times is not None:
            keys = found.owners() * shape[1] + found.items
            found.times = np.zeros(len(keys), np.int64)
            np.maximum.at(found.times, keys.searchsorted(users * np.int64(shape[1]) + items), times)
        refusals = [known_pairs(rejected)[:2]] if rejected else []
        if earlier and earlier.rejected:
            refusals.append((owners_of(earlier.rejected[0]), earlier.rejected[1]))
        if refusals:
            users, items = map(np.concatenate, zip(*refusals, strict=True))
            found.rejected = pair_lists(users, items, *shape)
        return found

    def owners(self) -> np.ndarray:
        """The user of each pair."""
        return owners_of(self.starts)

    def pair_weights(self) -> np.ndarray:
        return np.ones(len(self.items), np.float32) if self.weights is None else self.weights

    def check(self, encoder: Any) -> None:
        """Validate a deserialised catalogue; raise InputError if it is inconsistent."""
        parts = id_parts(encoder) if isinstance(encoder, TableEncoder) else {}
        if not (
            {self.user, self.item} <= set(parts)
            and self.pair_weights().shape == self.items.shape
            and (
                self.times is None
                or (self.times.shape, self.times.dtype) == (self.items.shape, np.int64)
            )
            and all(
                are_lists(*lists, parts[self.user].size, parts[self.item].size)
                for lists in filter(None, [(self.starts, self.items), self.rejected])
            )
        ):
            raise InputError("the users and items do not match the encoder")


def are_lists(starts: np.ndarray, items: np.ndarray, height: int, width: int) -> bool:
    """Whether these are the CSR arrays of a matrix of that shape."""
    return bool(
        (starts.dtype, items.dtype, items.ndim) == (np.int64, np.int32, 1)
        and starts.shape == (height + 1,)
        and (np.diff(starts, prepend=0, append=len(items)) >= 0).all()
        and items.view(np.uint32).max(initial=0) < width
    )


def owners_of(starts: np.ndarray) -> np.ndarray:
    """The row of each entry of a CSR matrix."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _row_order(table: Table, data: DataConfig, earlier: Any) -> np.ndarray | None:
    """Each row's number by time, after all earlier rows. Ties keep the table's order."""
    if earlier.times is None if earlier else data.time is None:
        return None
    order = np.arange(len(table))
    if not earlier or str(data.time) in table:
        ranks = time_ranks(table[table.resolve(data.time)], data)  # type: ignore[arg-type]
        order[np.argsort(ranks, kind="stable")] = np.arange(len(table))
    return order + (earlier.times.max(initial=-1) + 1 if earlier else 0)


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
