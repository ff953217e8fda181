"""A task ties a loss to its link, its metrics, and the targets that it accepts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fmjax import losses, metrics
from fmjax.arrays import finite_floats
from fmjax.errors import InputError
from fmjax.rows import Dataset, checked_input


class Task(NamedTuple):
    """
    Attributes:
        link: raw scores → predictions.
        baseline: (targets, weights) → the best constant score.
        metrics: by name. The first is the one that early stopping watches by default.
        bounds: the least and the greatest target.
    """

    name: str
    loss: losses.Loss
    link: Callable[[np.ndarray], np.ndarray]
    baseline: Callable[[np.ndarray, Any], Any]
    metrics: dict[str, Callable[..., float]]
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def evaluate(self, scores: np.ndarray, y: np.ndarray, weight: Any = None) -> dict[str, float]:
        return {name: metric(scores, y, weight) for name, metric in self.metrics.items()}

    def with_loss(self, loss: losses.Loss) -> "Task":
        """With a user's loss, which is also its first metric, and sets its best constant."""

        def mean(scores: np.ndarray, y: np.ndarray, weight: Any) -> float:
            return _mean(np.asarray(_each(loss, scores, y)), weight)

        def baseline(y: np.ndarray, weight: Any) -> Any:
            from scipy.optimize import minimize_scalar

            if self.name == "multiclass":
                return self.baseline(y, weight)
            with np.errstate(all="ignore"):
                best = minimize_scalar(lambda s: mean(np.full(len(y), s, np.float32), y, weight)).x
            return float(best) if abs(best) < 1e3 * (1 + abs(y).max()) else 0.0

        return self._replace(loss=loss, baseline=baseline, metrics={"loss": mean} | self.metrics)

    def dataset(self, features: int, x: Any, y: Any, weight: Any = None) -> Dataset:
        """Check rows, targets and weights against each other, the model's size and this task."""
        x = checked_input(x, features)
        if not len(x):
            raise InputError("there are no rows")
        y = checked_column(y, "y", len(x), *self.bounds)
        if weight is not None:
            weight = checked_column(weight, "weight", len(x), 0, np.inf)
            if not weight.any():
                raise InputError("every sample weight is zero")
        return Dataset(x, y, weight)


@partial(jax.jit, static_argnums=0)
def _each(loss: losses.Loss, scores: Any, y: Any) -> Any:
    return jax.vmap(loss)(scores, y)


def checked_column(values: Any, name: str, rows: int, low: float, high: float) -> np.ndarray:
    if np.shape(values) != (rows,):
        raise InputError(f"{name} has shape {np.shape(values)}, but there are {rows} rows")
    floats = finite_floats(values, name)
    if len(bad := np.flatnonzero((floats < low) | (floats > high))):
        raise InputError(f"{name}, row {bad[0]}: {floats[bad[0]]:g} is outside {low:g}..{high:g}")
    return floats


def sigmoid(scores: np.ndarray) -> np.ndarray:
    return 1.0 / (1.0 + np.exp(np.minimum(-scores.astype(np.float64, copy=False), 700.0)))


def softmax(scores: np.ndarray) -> np.ndarray:
    odds = np.exp(scores - scores.max(-1, keepdims=True), dtype=np.float64)
    return odds / odds.sum(-1, keepdims=True)


def _both_classes(probability: Callable[[np.ndarray], np.ndarray]) -> Any:
    return lambda scores: probability(scores[:, None] * _SIGNS)


def _normal_cdf(scores: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return ndtr(scores)


_SIGNS = np.array([[-1.0, 1.0]])
# Scores → [rows, classes] probabilities.
LINKS = {
    "logistic": _both_classes(sigmoid),
    "probit": _both_classes(_normal_cdf),
    "softmax": softmax,
}


def _mean(y: np.ndarray, weight: Any) -> float:
    return float(np.average(y.astype(np.float64), weights=weight))


def _log_odds(y: np.ndarray, weight: Any) -> float:
    rate = np.clip(_mean(y, weight), 1e-6, 1 - 1e-6)
    return float(np.log(rate / (1 - rate)))


TASKS = {
    "regression": Task(
        "regression", losses.squared, np.asarray, _mean, {"rmse": metrics.rmse, "mae": metrics.mae}
    ),
    "binary": Task(
        "binary",
        losses.logistic,
        sigmoid,
        _log_odds,
        {"log_loss": metrics.log_loss, "auc": metrics.auc, "accuracy": metrics.accuracy},
        (0, 1),
    ),
}
HIGHER_IS_BETTER = frozenset(["auc", "accuracy", "ndcg", "recall", "precision", "map", "mrr"])


def multiclass(classes: int) -> Task:
    """The task for a model with one score a class, where a target is the number of its class."""

    def log_shares(y: np.ndarray, weight: Any) -> np.ndarray:
        totals = np.bincount(y.astype(int), weight, classes)
        return np.log(np.maximum(totals / totals.sum(), 1e-6))

    measures = {"log_loss": metrics.multiclass_log_loss, "accuracy": metrics.multiclass_accuracy}
    return Task("multiclass", losses.softmax, softmax, log_shares, dict(measures), (0, classes - 1))
