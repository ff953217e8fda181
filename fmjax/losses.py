"""Losses of one example: (raw score, target) → a scalar. Any JAX function of that form will do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from fmjax.errors import InputError

Loss = Callable[[Array, Array], Array]


def squared(score: Array, y: Array) -> Array:
    """Half the squared error: ½ (s − y)².

    Args:
        score: the raw score s of one row, a scalar.
        y: the target.

    Returns:
        The loss, a scalar.
    """
    return (score - y) ** 2 / 2


def logistic(score: Array, y: Array) -> Array:
    """The cross-entropy of sigmoid(s): log(1 + eˢ) − y s.

    Args:
        score: the raw score s of one row, a scalar.
        y: the label, or a probability from 0 to 1.

    Returns:
        The loss, a scalar.
    """
    return jnp.logaddexp(score, 0) - y * score


def softmax(scores: Array, y: Array) -> Array:
    """The cross-entropy of several classes: log Σ eˢ − s[y].

    Args:
        scores: [classes], the raw scores s of one row.
        y: the number of its class, from 0.

    Returns:
        The loss, a scalar.
    """
    shifted = scores - jax.lax.stop_gradient(jnp.max(scores))
    own = jnp.where(jnp.arange(len(scores), dtype=scores.dtype) == y, shifted, 0)
    return jnp.log(jnp.sum(jnp.exp(shifted))) - jnp.sum(own)


def hinge(score: Array, y: Array) -> Array:
    """The loss of a support vector machine: max(0, 1 − ts), with t = 2y − 1.

    Args:
        score: the raw score s of one row, a scalar.
        y: the label, 0 or 1.

    Returns:
        The loss, a scalar.
    """
    return jnp.maximum(1 - (2 * y - 1) * score, 0)


def poisson(score: Array, y: Array) -> Array:
    """Half the Poisson deviance of the mean eˢ: eˢ − y + y (log y − s).

    Args:
        score: the raw score s of one row, a scalar.
        y: a count or rate, at least 0.

    Returns:
        The loss, a scalar.
    """
    return jnp.exp(score) - y + y * (_log_or_zero(y) - score)


def tweedie(score: Array, y: Array, power: float = 1.5) -> Array:
    """Half the Tweedie deviance of the mean eˢ. Jørgensen (1987).

    Args:
        score: the raw score s of one row, a scalar.
        y: an amount, at least 0.
        power: between 1 (Poisson) and 2 (gamma).

    Returns:
        The loss, a scalar.
    """
    if not 1 < power < 2:
        raise InputError(f"the power of the Tweedie loss must be between 1 and 2, not {power}")
    a, b = 1 - power, 2 - power
    least = jnp.where(y > 0, jnp.exp(b * _log_or_zero(y)), 0) / (a * b)
    return jnp.exp(b * score) / b - y * jnp.exp(a * score) / a + least


def quantile(score: Array, y: Array, quantile: float = 0.5) -> Array:
    """The pinball loss, which a quantile of y minimises. Koenker and Bassett (1978).

    Args:
        score: the raw score s of one row, a scalar.
        y: the target.
        quantile: which one, between 0 and 1.

    Returns:
        The loss, a scalar.
    """
    if not 0 < quantile < 1:
        raise InputError(f"the quantile must be between 0 and 1, not {quantile}")
    return jnp.maximum(quantile * (y - score), (quantile - 1) * (y - score))


def huber(score: Array, y: Array, delta: float = 1.345) -> Array:
    """Half the squared residual up to ±delta, and linear beyond. Huber (1964).

    Args:
        score: the raw score s of one row, a scalar.
        y: the target.
        delta: the residual at which the loss turns linear.

    Returns:
        The loss, a scalar.
    """
    if not delta > 0:
        raise InputError(f"the delta of the Huber loss must be positive, not {delta}")
    size = abs(score - y)
    inside = jnp.minimum(size, delta)
    return inside * (size - inside / 2)


def focal(score: Array, y: Array, gamma: float = 2.0) -> Array:
    """The focal loss −(1 − p)^γ log p, where p is the probability of the label. Lin et al. (2017).

    Args:
        score: the raw score s of one row, a scalar.
        y: the label, 0 or 1.
        gamma: γ. A larger one gives easy rows less weight.

    Returns:
        The loss, a scalar.
    """
    if not gamma >= 0:
        raise InputError(f"the gamma of the focal loss must not be negative, as {gamma} is")
    margin = (2 * y - 1) * score
    return jnp.exp(-gamma * jnp.logaddexp(margin, 0)) * jnp.logaddexp(-margin, 0)


def _log_or_zero(y: Array) -> Array:
    return jnp.log(jnp.where(y > 0, y, 1))
