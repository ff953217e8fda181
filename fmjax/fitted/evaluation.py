"""How good a trained model is on some examples."""

from typing import Any

import numpy as np

from fmjax.data.target import Target
from fmjax.rows import Dataset

BINS = 10


def measure(
    target: Target, best: list[float] | None, scores: np.ndarray, data: Dataset
) -> dict[str, Any]:
    """`rows`, `metrics`, `baseline` and `calibration`, ready for JSON.

    `best` is the constant score of the baseline; by default, the best on `data` itself.
    """
    task = target.objective
    best = best or task.baseline(data.y, data.weight)
    constant = np.broadcast_to(np.reshape(best, scores.shape[1:]), scores.shape)
    metrics, baseline = (task.evaluate(s, data.y, data.weight) for s in (scores, constant))
    return {
        "rows": len(data.y),
        "metrics": {name: None if np.isnan(x) else x for name, x in metrics.items()},
        "baseline": {name: None if np.isnan(x) else x for name, x in baseline.items()},
        "calibration": _calibration(target, scores, data),
    }


def _calibration(target: Target, scores: np.ndarray, data: Dataset) -> list[dict[str, float]]:
    """The mean prediction and outcome in each tenth of the rows, from low predictions to high.

    With several classes, they are the top class's probability and whether it was right.
    """
    predicted, observed = target.objective.link(scores), data.y.astype(np.float64)
    if target.task == "multiclass":
        predicted, observed = predicted.max(1), predicted.argmax(1) == data.y
    edges = np.unique(np.quantile(predicted, np.arange(1, BINS) / BINS))
    bins = np.searchsorted(edges, predicted)
    weight = np.ones(len(bins)) if data.weight is None else data.weight
    rows, total = np.bincount(bins), np.bincount(bins, weight)
    sums = [np.bincount(bins, weight * values) for values in (predicted, observed)]
    return [
        {
            "rows": int(rows[i]),
            "predicted": float(sums[0][i] / total[i] * target.scale + target.offset),
            "observed": float(sums[1][i] / total[i] * target.scale + target.offset),
        }
        for i in np.flatnonzero(total)
    ]
