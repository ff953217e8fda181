"""Losses of one example: (raw score, target) → a scalar. Any JAX function of that form will do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

Loss = Callable[[Array, Array], Array]


def squared(score: Array, y: Array) -> Array:
    """½ (score − y)²."""
    return (score - y) ** 2 / 2


def logistic(score: Array, y: Array) -> Array:
    """log(1 + eˢ) − y s: the cross-entropy of sigmoid(s) for y in [0, 1]."""
    return jnp.logaddexp(score, 0) - y * score


def softmax(scores: Array, y: Array) -> Array:
    """log Σ eˢ − s[y]: the cross-entropy of one score a class, for the class number y."""
    shifted = scores - jax.lax.stop_gradient(jnp.max(scores))
    own = jnp.where(jnp.arange(len(scores), dtype=scores.dtype) == y, shifted, 0)
    return jnp.log(jnp.sum(jnp.exp(shifted))) - jnp.sum(own)


def hinge(score: Array, y: Array) -> Array:
    """max(0, 1 − ts) with t = 2y − 1: the loss of a support vector machine, for y in {0, 1}."""
    return jnp.maximum(1 - (2 * y - 1) * score, 0)


LOSSES: dict[str, Loss] = {f.__name__: f for f in (squared, logistic, softmax, hinge)}
