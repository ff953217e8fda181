"""Links from arrays of raw scores to predictions, in float64 on the host. JAX can trace them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def array_module(x: Any) -> Any:
    """`jax.numpy` for a value that is being traced, as it is for an export; else NumPy."""
    return jnp if isinstance(x, jax.core.Tracer) else np


def exp(scores: np.ndarray) -> np.ndarray:
    xp = array_module(scores)
    return xp.exp(xp.minimum(xp.asarray(scores, np.float64), 700.0))


def sigmoid(scores: np.ndarray) -> np.ndarray:
    return 1.0 / (1.0 + exp(-scores))


def softmax(scores: np.ndarray) -> np.ndarray:
    odds = exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def probit(scores: np.ndarray) -> Any:
    """The standard normal distribution function."""
    if array_module(scores) is np:
        from scipy.special import ndtr

        return ndtr(scores)
    return (1 + jax.lax.erf(scores / 2**0.5)) / 2


def logit(probability: Any, margin: float = 1e-15) -> Any:
    """The inverse of the sigmoid, of a probability that is kept `margin` from 0 and 1."""
    p = np.clip(probability, margin, 1 - margin)
    return np.log(p / (1 - p))


def focal_probability(scores: np.ndarray, gamma: float = 2.0) -> np.ndarray:
    """The probability for which a score minimises the expected focal loss.

    The sigmoid q of such a score is too near ½. Setting the derivative to zero gives the odds
    h(q) / h(1 − q), with h(q) = q / ((1 − q)^γ − γ (1 − q)^(γ − 1) q log q).
    """
    xp = array_module(scores)

    def log_h(s: np.ndarray) -> np.ndarray:
        log_q, log_rest = -xp.logaddexp(-s, 0), -xp.logaddexp(s, 0)
        return log_q - gamma * log_rest - xp.log1p(-gamma * xp.exp(s) * log_q)

    clipped = xp.clip(xp.asarray(scores, np.float64), -30.0, 30.0)
    return sigmoid(log_h(clipped) - log_h(-clipped))
