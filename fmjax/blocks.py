"""Relational rows, in which features that depend on one key are kept once for each key.

Rendle (2013), "Scaling factorization machines to relational data".
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.rows import Rows


class Block(NamedTuple):
    """Features that depend on one key, such as a user's, stored once for each key.

    Attributes:
        index: [rows]. Row r of the data also has the features of `rows[index[r]]`.
        rows: a row for each key.
    """

    index: np.ndarray  # type: ignore[assignment]
    rows: Rows


@dataclass(frozen=True, eq=False)
class Blocked:
    """Relational rows, for Gibbs sampling and ALS. Rendle (2013).

    Attributes:
        main: each row's own features.
        blocks: `Block` objects over the same global ids. No feature may be in two of them.
    """

    main: Rows
    blocks: tuple[Block, ...]

    def __post_init__(self) -> None:
        for index, rows in self.blocks:
            fits = np.shape(index) == (len(self.main),) and np.asarray(index).dtype.kind in "iu"
            if not fits or (len(index) and not 0 <= np.min(index) <= np.max(index) < len(rows)):
                raise InputError("a block's index must give one of its rows for each main row")
            if rows.features != self.features:
                raise InputError(f"a block has {rows.features} features, not {self.features}")

    @property
    def features(self) -> int:
        return self.main.features

    def __len__(self) -> int:
        return len(self.main)

    def __getitem__(self, rows: np.ndarray | slice) -> Blocked:
        return Blocked(self.main[rows], tuple(Block(b.index[rows], b.rows) for b in self.blocks))

    def flat(self) -> Rows:
        """The same rows written out, at the cost that blocks avoid."""
        matrix = self.main.to_sparse() + sum(b.rows.to_sparse()[b.index] for b in self.blocks)
        return replace(Rows.from_sparse(matrix), fields=self.main.fields)


@dataclass(frozen=True, eq=False)
class WithContext:
    """Rows that also have the features of the one row `context`, as a request's candidates do."""

    rows: Rows
    context: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> WithContext:
        return WithContext(self.rows[rows], self.context)

    def flat(self) -> Rows:
        """The same rows written out."""
        return Blocked(self.rows, (Block(np.zeros(len(self), int), self.context),)).flat()


class Collapsed:
    """To a second-order FM, a row of a block is one feature.

    Its vector is the sum of the row's vectors, and its weight is the row's own score. `rows` are
    the main rows with one such feature for each block, after the real ones.
    """

    def __init__(self, x: Blocked) -> None:
        from scipy.sparse import csr_array, hstack, vstack

        self.rows, self._sums = x.main, None
        if x.blocks:
            ones = np.ones(len(x), np.float32)
            starts = np.arange(len(x) + 1)
            keys = [csr_array((ones, b.index, starts), (len(x), len(b.rows))) for b in x.blocks]
            self.rows = Rows.from_sparse(hstack([x.main.to_sparse(), *keys], "csr"))
            self._sums = vstack([b.rows.to_sparse() for b in x.blocks], "csr")
            self._squares = self._sums.power(2)

    def tables(self, w: Any, v: Any) -> tuple[Any, Any]:
        """From w [n, …] and v [n, …, k], the tables for `rows`."""
        if self._sums is None:
            return w, v
        own, total = pooled(self._sums, w, v, self._squares)
        return np.concatenate([w, own]), np.concatenate([v, total])


def pooled(x: Any, w: Any, v: Any, squares: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a sparse matrix: its own score without the bias, and the sum of its vectors.

    The score of two such parts together is that of each, plus the product of their sums.
    """
    total = (x @ v.reshape(len(v), -1)).reshape(x.shape[0], *v.shape[1:])
    norms = (x.power(2) if squares is None else squares) @ np.einsum("...k,...k->...", v, v)
    return x @ w + (np.einsum("...k,...k->...", total, total) - norms) / 2, total


def narrowed(ids: np.ndarray, w: Any, v: Any) -> tuple[np.ndarray, Any, Any]:
    """The same entries over tables of no more rows than they need, so that few cost little."""
    if len(ids) >= len(w):
        return ids, w, v
    rows = np.append(ids, 0)  # never empty
    return np.arange(len(ids)), w.take(rows, 0), v.take(rows, 0)
