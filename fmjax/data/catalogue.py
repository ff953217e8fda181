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
from fmjax.io.table import fold


class Catalogue(msgspec.Struct, eq=False):
    """User u has the items `items[starts[u] : starts[u + 1]]`. Both are local ids."""

    user: str
    item: str
    starts: np.ndarray
    items: np.ndarray

    @classmethod
    def of(
        cls, encoder: Any, table: Any, data: DataConfig, earlier: Any = None
    ) -> Catalogue | None:
        """None if neither the config nor the columns' names or number show a user and an item."""
        if not isinstance(encoder, TableEncoder):
            return None
        table = encoder.aligned(table)
        keys = [p.column for p in id_parts(encoder).values() if p.column in encoder.inputs]
        names = [earlier.user, earlier.item] if earlier else []
        for given, pattern in [] if earlier else [(data.user, USER), (data.item, ITEM)]:
            found = [key for key in keys if pattern.fullmatch(fold(key))]
            names += found[:1] if given is None else [table.resolve(given)]
        if len(names) == 1 and len(keys) == 2:
            other = next(key for key in keys if key != names[0])
            is_item = data.item is not None or ITEM.fullmatch(fold(names[0]))
            names = [other, *names] if is_item else [*names, other]
        names = names if names or len(keys) != 2 else keys
        if len(set(names) & set(keys)) < 2:
            return None
        parts = [id_parts(encoder)[name] for name in names]
        ids = [part.encode(table)[0] for part in parts]
        known = (ids[0] >= parts[0].rare) & (ids[1] >= parts[1].rare)
        users, items = ids[0][known], ids[1][known]
        if earlier:
            before = np.repeat(np.arange(len(earlier.starts) - 1), np.diff(earlier.starts))
            users = np.append(users, before)
            items = np.append(items, earlier.items)
        return cls(names[0], names[1], *pair_lists(users, items, parts[0].size, parts[1].size))

    def check(self, encoder: Any) -> None:
        """For one that came from a file."""
        parts = id_parts(encoder) if isinstance(encoder, TableEncoder) else {}
        starts, items = self.starts, self.items
        if not (
            {self.user, self.item} <= set(parts)
            and (starts.dtype, items.dtype, items.ndim) == (np.int64, np.int32, 1)
            and starts.shape == (parts[self.user].size + 1,)
            and (np.diff(starts, prepend=0, append=len(items)) >= 0).all()
            and items.view(np.uint32).max(initial=0) < parts[self.item].size
        ):
            raise InputError("the users and items do not match the encoder")


def id_parts(encoder: TableEncoder) -> dict[str, Category]:
    """The columns whose levels can be listed."""
    parts = [part for part in encoder.parts if isinstance(part, Category)]
    return {p.column: p for p in parts if not (p.part or p.delimiter or p.buckets)}


def pair_lists(rows: Any, columns: Any, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """(starts, each row's distinct columns in order)."""
    from scipy.sparse import coo_array

    matrix = coo_array((np.ones(len(rows), bool), (rows, columns)), (height, width)).tocsr()
    matrix.sum_duplicates()
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
