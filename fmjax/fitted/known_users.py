"""The best items for one known user, which is a service's usual request, from kept arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fmjax.io.cells import token
from fmjax.io.table import Column, Table

BLOCK = 1024  # users whose query vectors are made together, when one of them is first asked for
_NOTHING = np.zeros(2, np.int64), np.zeros(0, np.int32)  # to skip


class KnownUsers:
    """Gives what `Recommender.top` gives for one user of a model without context.

    Args:
        finder: the `Recommender`.
        query_side: a table of users → (their own scores, their vectors).
        sparse: the item-item term of all users, if the model has one.
    """

    def __init__(self, finder: Any, query_side: Callable[[Table], Any], sparse: Any) -> None:
        self._finder, self._query_side, self._sparse = finder, query_side, sparse
        self._blocks: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def top(self, user: Any, k: int, exclude_seen: bool) -> tuple[np.ndarray, np.ndarray] | None:
        """(positions in the catalogue, scores); None unless the user is spelt as in training."""
        finder, text = self._finder, token(user)
        part = finder.user_part
        local_id = part.find(text)
        if not text or local_id < part.rare or part.levels[local_id - part.rare] != text:
            return None
        block, row = divmod(local_id - part.rare, BLOCK)
        if block not in self._blocks:
            column = Column(finder.user, part.levels[block * BLOCK : (block + 1) * BLOCK])
            users = Table([finder.user], len(column), lambda _: column, "the model", text=True)
            self._blocks[block] = self._query_side(users)
        own, vectors = self._blocks[block]
        starts, seen = finder.seen_or_rejected if exclude_seen else _NOTHING
        skip = starts[local_id:] if exclude_seen else starts, seen
        sparse = self._sparse and self._sparse.from_query(local_id)
        best, scores = finder.search(vectors[row : row + 1], finder.catalogue_side, k, skip, sparse)
        count = best.size if best[0, -1] >= 0 else best.argmin()
        return best[0, :count], scores[0, :count] + own[row]
