"""Dropout and batch norm for a score of one row, and the way a batch is scored in training."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

GHOST_ROWS = 256  # consecutive rows of a batch that are normalised together
LEAST_ROWS = 8  # with fewer, their own moments are too noisy, and the running ones are used
MOMENTUM = 0.9  # the share of the running moments that a step keeps
EPSILON = 1e-5  # is added to a variance
_ROWS = "rows of a ghost batch"  # the name of an axis of `vmap`
_GOLDEN = 0x9E3779B9  # 2³² over the golden ratio; its multiples spread evenly


class Mode(NamedTuple):
    """How a row is scored. The default is for prediction.

    Attributes:
        key: a random key of this row and this step.
        weight: the row's sample weight, which is 0 for a row that only fills a batch.
    """

    training: bool = False
    key: Any = None
    weight: Any = 1.0


PREDICTING = Mode()


def dropout(key: Array, x: Array, rate: float, training: bool, layer: int = 0) -> Array:
    """In training, set each entry to zero with the chance `rate`, and scale up the others.

    Srivastava et al. (2014). The mask is a hash of the key, which takes far less time on a CPU than
    `jax.random.bernoulli`.

    Args:
        key: the one that the score was given.
        x: an array of any shape.
        rate: from 0 to below 1.
        training: if false, `x` is returned.
        layer: a number for each call within a score, so that their masks are independent.

    Returns:
        An array like `x`.
    """
    if not training or not rate:
        return x
    first, second = jax.random.key_data(key)[-2:]
    seed = _hash(_hash(first + np.uint32(layer * _GOLDEN % 2**32)) ^ second)
    places = jax.lax.iota(np.uint32, x.size).reshape(x.shape)
    kept = _hash(seed + places * np.uint32(_GOLDEN)) >= np.uint32(rate * 2**32)
    return x * jnp.where(kept, 1 / (1 - rate), 0).astype(x.dtype)


def _hash(bits: Array) -> Array:
    """The finaliser of MurmurHash3, in which each input bit flips half of the output's."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


class BatchNorm(NamedTuple):
    """The parameters of `batch_norm`. Put them anywhere among a model's.

    Attributes:
        scale, bias: [width], learnt by the optimiser.
        moments: [3, width], decaying sums of the rows' weight, weight · x and weight · variance.
            Each step updates them, and the optimiser does not.
    """

    scale: Any
    bias: Any
    moments: Any

    @classmethod
    def init(cls, width: int) -> Self:
        """Initialise a batch norm that at first changes nothing.

        Args:
            width: the length of the vectors that it normalises.

        Returns:
            Its parameters.
        """
        ones = np.ones(width, np.float32)
        return cls(ones, 0 * ones, np.outer(np.array([1e-6, 0, 1e-6], np.float32), ones))


def batch_norm(params: BatchNorm, x: Array, weight: Any, training: bool) -> Array:
    """scale · (x − mean) / √variance + bias. Ioffe and Szegedy (2015).

    In training the mean and variance are those of 256 consecutive rows of the batch, the ghost
    batch of Hoffer, Hubara and Soudry (2017). In prediction they are running means of those.

    Args:
        params: from `BatchNorm.init(width)`.
        x: [width], of one row.
        weight, training: those that the score was given.

    Returns:
        An array of shape [width].
    """
    scale, bias, moments = params
    mean, variance = moments[1] / moments[0], moments[2] / moments[0]
    if not training:
        return (x - mean) * (scale * jax.lax.rsqrt(variance + EPSILON)) + bias
    total = jnp.maximum(jax.lax.psum(weight, _ROWS), 1e-30)
    of_batch = jax.lax.psum(weight * x, _ROWS) / total
    enough = jax.lax.psum(jnp.sign(weight), _ROWS) >= LEAST_ROWS
    mean = jnp.where(enough, of_batch, jax.lax.stop_gradient(mean))
    of_batch = jax.lax.psum(weight * (x - mean) ** 2, _ROWS) / total
    variance = jnp.where(enough, of_batch, jax.lax.stop_gradient(variance))
    observed = jnp.stack([jnp.ones_like(mean), mean, variance]) * jnp.where(enough, total, 0)
    factor = _reporting(
        scale * jax.lax.rsqrt(variance + EPSILON), moments, jax.lax.stop_gradient(observed)
    )
    return (x - mean) * factor + bias


@jax.custom_vjp
def _reporting(factor: Array, moments: Array, observed: Array) -> Array:
    """`factor`, with `observed` in the place of the gradient of `moments`.

    Every executor already adds up gradients over rows, threads and devices, as the moments need.
    """
    return factor


_reporting.defvjp(
    lambda factor, moments, observed: (factor, observed),
    lambda observed, of_factor: (of_factor, observed, None),
)


def normalizes(tree: Any) -> bool:
    """Whether a tree like the parameters holds a `BatchNorm`."""
    return any(map(_is_norm, jax.tree.leaves(tree, is_leaf=_is_norm)))


def without_moments(tree: Any, replace: Callable[[Any], Any] = jnp.zeros_like) -> Any:
    """The tree with each `BatchNorm`'s moments replaced, by default with zeros."""

    def one(node: Any) -> Any:
        return node._replace(moments=replace(node.moments)) if _is_norm(node) else node

    return jax.tree.map(one, tree, is_leaf=_is_norm)


def with_new_moments(updated: Any, before: Any, gradient: Any) -> Any:
    """The `updated` parameters, with the earlier moments decayed and the batch's added."""

    def one(new: Any, old: Any, batch: Any) -> Any:
        if not _is_norm(new):
            return new
        kept = jnp.where(batch.moments[..., :1, :] > 0, MOMENTUM, 1)
        return new._replace(moments=kept * old.moments + batch.moments)

    return jax.tree.map(one, updated, before, gradient, is_leaf=_is_norm)


def _is_norm(node: Any) -> bool:
    return isinstance(node, BatchNorm)


def first_clock(seed: int) -> np.ndarray:
    """Where the count of steps starts. Different seeds start far apart, and so share no keys."""
    return np.array(int(seed) * _GOLDEN % 2**31, np.int32)


def training_scores(
    score: Callable[..., Array], rows: Any, weight: Any, clock: Any, first: Any, ghosts: bool
) -> Array:
    """The scores of a batch in training.

    Args:
        score: (a row, its `Mode`) → its score; or (a row) → its score, if `clock` is None.
        rows: a pytree of arrays with an entry for each row.
        clock: the count of steps. With a row's place in the batch, it is the row's key.
        first: the place of the first of these rows.
        ghosts: score `GHOST_ROWS` at a time, for batch norm.
    """
    if clock is None:
        return jax.vmap(score)(rows)

    def one(row: Any, weight: Array, place: Array) -> Array:
        words = jnp.stack([clock, place]).astype(np.uint32)
        return score(row, Mode(True, jax.random.wrap_key_data(words, impl="threefry2x32"), weight))

    count, together = len(weight), jax.vmap(one, axis_name=_ROWS)
    given = rows, weight, first + jnp.arange(count, dtype=np.int32)
    if not ghosts or count <= GHOST_ROWS:
        return together(*given)

    def grouped(array: Array, mode: str = "edge") -> Array:
        spare = [(0, -count % GHOST_ROWS)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, spare, mode).reshape(-1, GHOST_ROWS, *array.shape[1:])

    rows, places = jax.tree.map(grouped, given[::2])
    scores = jax.vmap(together)(rows, grouped(weight, "constant"), places)
    return scores.reshape(-1, *scores.shape[2:])[:count]
