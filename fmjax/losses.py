"""Losses of one example: (raw score, target) → a scalar. Any JAX function of that form will do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from fmjax.errors import InputError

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


def poisson(score: Array, y: Array) -> Array:
    """eˢ − y + y (log y − s): half the Poisson deviance of the mean eˢ, for y ≥ 0."""
    return jnp.exp(score) - y + y * (_log_or_zero(y) - score)


def tweedie(score: Array, y: Array, power: float = 1.5) -> Array:
    """Half the Tweedie deviance of the mean eˢ, for y ≥ 0 and 1 < power < 2. Jørgensen (1987)."""
    if not 1 < power < 2:
        raise InputError(f"the power of the Tweedie loss must be between 1 and 2, not {power}")
    a, b = 1 - power, 2 - power
    least = jnp.where(y > 0, jnp.exp(b * _log_or_zero(y)), 0) / (a * b)
    return jnp.exp(b * score) / b - y * jnp.exp(a * score) / a + least


def quantile(score: Array, y: Array, quantile: float = 0.5) -> Array:
    """The pinball loss, which the given quantile of y minimises. Koenker and Bassett (1978)."""
    if not 0 < quantile < 1:
        raise InputError(f"the quantile must be between 0 and 1, not {quantile}")
    return jnp.maximum(quantile * (y - score), (quantile - 1) * (y - score))


def huber(score: Array, y: Array, delta: float = 1.345) -> Array:
    """½ r² for a residual r within ±delta, and linear beyond. Huber (1964)."""
    if not delta > 0:
        raise InputError(f"the delta of the Huber loss must be positive, not {delta}")
    size = abs(score - y)
    inside = jnp.minimum(size, delta)
    return inside * (size - inside / 2)


def focal(score: Array, y: Array, gamma: float = 2.0) -> Array:
    """−(1 − p)^γ log p, where p is the sigmoid's probability of the label. Lin et al. (2017)."""
    if not gamma >= 0:
        raise InputError(f"the gamma of the focal loss must not be negative, as {gamma} is")
    margin = (2 * y - 1) * score
    return jnp.exp(-gamma * jnp.logaddexp(margin, 0)) * jnp.logaddexp(-margin, 0)


def _log_or_zero(y: Array) -> Array:
    return jnp.log(jnp.where(y > 0, y, 1))
