"""Users' earlier items as queries: a vector from ALS, and weights for the sparse item-item term."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from fmjax.data.catalogue import Catalogue, are_lists, owners_of
from fmjax.data.categories import spans
from fmjax.errors import InputError
from fmjax.executors.implicit import UserSolver


class Neighbours(msgspec.Struct, eq=False):
    """The sparse term of a ranker: an earlier item j adds recency · S[j, i] to item i's score.

    Attributes:
        starts, items, weights: S as CSR arrays, over the items' local ids.
        decay: the recency of an item is this to the power of how many the user took after it.
        mix: what S was multiplied by.
        half_life: in rows, of the rows' weights in training.
    """

    starts: np.ndarray
    items: np.ndarray
    weights: np.ndarray
    decay: float
    mix: float
    half_life: float | None

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.starts, self.items, self.weights

    def check(self, items: int) -> None:
        """Validate a deserialised term; raise InputError if it is inconsistent."""
        typed = (self.weights.shape, self.weights.dtype) == (self.items.shape, np.float32)
        if not (typed and are_lists(self.starts, self.items, items, items) and 0 < self.decay <= 1):
            raise InputError("the item-item weights do not match the items")


class Histories(NamedTuple):
    """CSR arrays with a row for each user, whose distinct items are in order of time, if any.

    Attributes:
        weights: the total weight of each pair's rows.
        times: as `Catalogue.times`; zeros if there is no order.
    """

    starts: np.ndarray
    items: np.ndarray
    weights: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, known: Catalogue) -> Histories:
        if known.times is None:
            times = np.zeros(len(known.items), np.int64)
            return cls(known.starts, known.items, known.pair_weights(), times)
        order = np.lexsort((known.times, known.owners()))
        return cls(
            known.starts, known.items[order], known.pair_weights()[order], known.times[order]
        )

    @property
    def owners(self) -> np.ndarray:
        return owners_of(self.starts)

    @property
    def users(self) -> int:
        return len(self.starts) - 1

    def of_users(self, users: np.ndarray) -> Histories:
        """A row for each of `users`, which is empty for −1."""
        lengths = np.where(users < 0, 0, self.starts[users + 1] - self.starts[users])
        at = spans(self.starts[users], lengths)
        return Histories(np.append(0, np.cumsum(lengths)), *(array[at] for array in self[1:]))

    def where(self, kept: np.ndarray) -> Histories:
        return Histories(np.append(0, np.cumsum(kept))[self.starts], *(a[kept] for a in self[1:]))

    def followed_by(self, items: np.ndarray) -> Histories:
        """Of one user, who then took these items."""
        every = np.append(self.items, items).astype(np.int32)
        _, last, pair = np.unique(every[::-1], return_index=True, return_inverse=True)
        weights = np.bincount(pair, np.append(self.weights, np.ones(len(items)))[::-1])
        order = np.argsort(-last)
        starts, times = np.array([0, len(last)]), np.zeros(len(last), np.int64)
        return Histories(starts, every[::-1][last[order]], weights[order].astype(np.float32), times)

    def recency(self, decay: float) -> np.ndarray:
        later = np.repeat(self.starts[1:], np.diff(self.starts)) - np.arange(len(self.items)) - 1
        return np.float32(decay) ** later.astype(np.float32)

    def queries(self, decay: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The CSR arrays that multiply S."""
        return self.starts, self.items, self.recency(decay)

    def vectors(self, solver: UserSolver, decay: float, threads: int = 1) -> np.ndarray:
        """[users, rank]: half a sweep of ALS, in which each pair's weight is times its recency."""
        return solver(self.starts, self.items, self.weights * self.recency(decay), threads)

    def seen(self) -> tuple[np.ndarray, Any]:
        """(starts, each user's items in ascending order)."""
        return self.starts, self.items[np.lexsort((self.items, self.owners))]
