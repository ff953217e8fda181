"""The array operations of a sweep, in JAX and in NumPy, so that its mathematics is written once.

NumPy serves the CPU kernels, where it has nothing to compile. The random streams of the two differ.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PIECE = 25_000  # numbers
Share = Callable[[int, Callable[[int], None]], None]


class OnDevice:
    """Random numbers for sweep number `sweep` of the chain `key`."""

    xp: Any = jnp

    def __init__(self, key: Any, sweep: Any) -> None:
        from jax.scipy import special

        self.special: Any = special
        self._key = jax.random.fold_in(jax.random.wrap_key_data(key), sweep)

    def normal(self, shape: tuple[int, ...]) -> Any:
        return jax.random.normal(self._next(), shape, jnp.float32)

    def uniform(self, shape: tuple[int, ...]) -> Any:
        return jax.random.uniform(self._next(), shape, jnp.float32)

    def gamma(self, concentration: Any) -> Any:
        return jax.random.gamma(self._next(), concentration)

    def sum_by(self, values: Any, segments: Any, count: int) -> Any:
        return jax.ops.segment_sum(values, segments, count)

    def by_rows(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """An elementwise function of arrays with a number for each row."""
        return function(*arrays)

    def _next(self) -> Any:
        self._key, key = jax.random.split(self._key)
        return key


class OnHost:
    xp: Any = np

    def __init__(self, key: Any, sweep: Any, share: Share | None = None) -> None:
        """`share(count, work)` calls `work` on each number below `count`, on several threads."""
        from scipy import special

        self.special, self._share = special, share
        self._rng = np.random.default_rng([*np.asarray(key).tolist(), int(sweep)])

    def normal(self, shape: tuple[int, ...]) -> Any:
        return self._rng.standard_normal(shape, np.float32)

    def uniform(self, shape: tuple[int, ...]) -> Any:
        return self._rng.random(shape, np.float32)

    def gamma(self, concentration: Any) -> Any:
        return self._rng.standard_gamma(concentration)

    def sum_by(self, values: Any, segments: Any, count: int) -> Any:
        if values.ndim == 1:
            return np.bincount(segments, values, count)
        if values.size < PIECE:  # a sparse matrix would take longer to make
            cells = segments[:, None] * values.shape[1] + np.arange(values.shape[1])[None]
            totals = np.bincount(cells.ravel(), values.ravel(), count * values.shape[1])
            return totals.reshape(count, -1).astype(values.dtype)
        from scipy.sparse import csc_array

        ones = np.ones(len(segments), values.dtype)
        starts = np.arange(len(segments) + 1)
        return csc_array((ones, segments, starts), (count, len(segments))) @ values

    def by_rows(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """In pieces that stay in the cache."""
        if self._share is None or len(arrays[0]) <= PIECE:
            return function(*arrays)
        out = np.empty(len(arrays[0]), np.float32)

        def work(piece: int) -> None:
            rows = slice(piece * PIECE, (piece + 1) * PIECE)
            out[rows] = function(*(array[rows] for array in arrays))

        self._share(-(-len(out) // PIECE), work)
        return out


Backend = OnDevice | OnHost
