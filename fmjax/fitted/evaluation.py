"""How good a trained model is on some examples."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fmjax.data.examples import Examples
from fmjax.rows import Dataset

if TYPE_CHECKING:
    from fmjax.fitted.model import Fitted

BINS = 10


def evaluate(model: "Fitted", examples: Examples) -> dict[str, Any]:
    """`metrics`, `baseline`, `calibration`, `unseen` and `rows`, ready for JSON."""
    x, unseen = model.encoded(examples.x, count=True)
    found = measure(model, Dataset(x, model.target.encode(examples.y), examples.weight))
    return found | {"unseen": {name: count / len(examples) for name, count in unseen.items()}}


def measure(model: "Fitted", data: Dataset) -> dict[str, Any]:
    task, scores = model.target.objective, model.scores(data.x)
    best = model.record.baseline or task.baseline(data.y, data.weight)
    constant = np.broadcast_to(np.reshape(best, scores.shape[1:]), scores.shape)
    metrics, baseline = (task.evaluate(s, data.y, data.weight) for s in (scores, constant))
    return {
        "rows": len(data.y),
        "metrics": {name: None if np.isnan(x) else x for name, x in metrics.items()},
        "baseline": {name: None if np.isnan(x) else x for name, x in baseline.items()},
        "calibration": _calibration(model, scores, data),
    }


def _calibration(model: "Fitted", scores: np.ndarray, data: Dataset) -> list[dict[str, float]]:
    """The mean prediction and outcome in each tenth of the rows, from low predictions to high.

    With several classes, they are the top class's probability and whether it was right.
    """
    target = model.target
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
