"""Links from arrays of raw scores to predictions, in float64 on the host."""

from typing import Any

import numpy as np


def exp(scores: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(scores, 700.0, dtype=np.float64))


def sigmoid(scores: np.ndarray) -> np.ndarray:
    return 1.0 / (1.0 + exp(-scores))


def softmax(scores: np.ndarray) -> np.ndarray:
    odds = np.exp(scores - scores.max(-1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(-1, keepdims=True)


def logit(probability: Any, margin: float = 1e-15) -> Any:
    """The inverse of the sigmoid, of a probability that is kept `margin` from 0 and 1."""
    p = np.clip(probability, margin, 1 - margin)
    return np.log(p / (1 - p))


def focal_probability(scores: np.ndarray, gamma: float = 2.0) -> np.ndarray:
    """The probability for which a score minimises the expected focal loss.

    The sigmoid q of such a score is too near ½. Setting the derivative to zero gives the odds
    h(q) / h(1 − q), with h(q) = q / ((1 − q)^γ − γ (1 − q)^(γ − 1) q log q).
    """

    def log_h(s: np.ndarray) -> np.ndarray:
        log_q, log_rest = -np.logaddexp(-s, 0), -np.logaddexp(s, 0)
        return log_q - gamma * log_rest - np.log1p(-gamma * np.exp(s) * log_q)

    clipped = np.clip(scores, -30.0, 30.0, dtype=np.float64)
    return sigmoid(log_h(clipped) - log_h(-clipped))
