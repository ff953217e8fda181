"""How good a trained model is on some examples."""

from collections import Counter
from itertools import product
from typing import Any

import numpy as np

from fmjax.errors import InputError
from fmjax.rows import Dataset
from fmjax.tasks import Task, add_offsets

BINS = 10
SAMPLE = 2_000_000
UNDEFINED = {
    "auc": "the rows hold only one class",
    "group_auc": "the rows lack the column data.auc_group, or no group holds both classes",
}
MEANS = {"loss", "log_loss", "accuracy", "rmse", "mae"}  # or the root of one


def measure(
    task: Task, best: list[float] | None, scores: np.ndarray, data: Dataset
) -> dict[str, Any]:
    """`rows`, `metrics`, `baseline` and `calibration`, ready for JSON.

    `best` is the constant score of the baseline; by default, the best on `data` itself. A metric
    without a value is None, and `undefined` then says why.
    """
    best = best or task.best_constant(data.y, data.weight)
    constant = np.broadcast_to(np.reshape(best, scores.shape[1:]), scores.shape)
    metrics, baseline = (task.evaluate(s, *data[1:]) for s in (scores, constant))
    undefined = {
        name: UNDEFINED.get(name, "it gave NaN on these rows")
        for name, value in metrics.items()
        if np.isnan(value)
    }
    return {
        "rows": len(data.y),
        "metrics": {name: None if np.isnan(x) else x for name, x in metrics.items()},
        "baseline": {name: None if np.isnan(x) else x for name, x in baseline.items()},
        "calibration": [] if task.objective.bare else _calibration(task, scores, data),
    } | ({"undefined": undefined} if undefined else {})


class Tally:
    """`measure` over parts, with `unseen` shares, in bounded memory.

    Past `SAMPLE` rows, AUC, the user's metrics and calibration come from a uniform sample. The
    other metrics are means, and stay exact. Rows with groups are all kept.
    """

    def __init__(self, task: Task, best: list[float] | None) -> None:
        self._task, self._best, self._rows, self._chance = task, best, 0, 1.0
        self._kept: list[list[np.ndarray]] = []
        self._parts: list[tuple[float, dict[str, Any]]] = []
        self._unseen = Counter[str]()
        self._rng = np.random.default_rng(0)

    def add(self, scores: np.ndarray, rows: Dataset, unseen: dict[str, int]) -> None:
        _, y, weight, groups = rows
        arrays = [scores, y, rows.weights, *([] if groups is None else [groups])]
        self._best = self._best or np.ravel(self._task.best_constant(y, weight)).tolist()
        self._parts.append((arrays[2].sum(dtype=float), self._measure(*arrays)))
        self._rows += len(y)
        self._unseen.update(unseen)
        self._kept.append(self._thinned(arrays, self._chance))
        may_thin = len(self._parts) > 1 and groups is None
        while may_thin and sum(len(part[1]) for part in self._kept) > SAMPLE:
            self._chance, self._kept = self._chance / 2, [self._thinned(p, 0.5) for p in self._kept]

    def result(self) -> dict[str, Any]:
        if not self._parts:
            raise InputError("there are no rows to evaluate")
        weights, parts = zip(*self._parts, strict=True)
        found = parts[0]
        if len(parts) > 1:
            found = self._measure(*map(np.concatenate, zip(*self._kept, strict=True)))
            for kind, name in product(["metrics", "baseline"], found["metrics"].keys() & MEANS):
                power = 2 if name == "rmse" else 1
                each = [part[kind][name] ** power for part in parts]
                found[kind][name] = float(np.average(each, weights=weights)) ** (1 / power)
        unseen = {name: count / self._rows for name, count in self._unseen.items()}
        return found | {"rows": self._rows, "unseen": unseen}

    def _measure(self, scores: np.ndarray, *columns: np.ndarray) -> dict[str, Any]:
        return measure(self._task, self._best, scores, Dataset(None, *columns))

    def _thinned(self, arrays: list[np.ndarray], chance: float) -> list[np.ndarray]:
        keep = self._rng.random(len(arrays[1])) < chance
        return [array[keep] for array in arrays]


def _calibration(task: Task, scores: np.ndarray, data: Dataset) -> list[dict[str, float]]:
    """The mean prediction and outcome in each tenth of the rows, from low predictions to high.

    With several classes, they are the top class's probability and whether it was right.
    """
    scores, y = add_offsets(scores, data.y)
    predicted, observed = task.predictions(scores), y.astype(np.float64) * task.scale + task.shift
    if task.kind == "multiclass":
        predicted, observed = predicted.max(1), predicted.argmax(1) == y
    edges = np.unique(np.quantile(predicted, np.arange(1, BINS) / BINS))
    bins = np.searchsorted(edges, predicted)
    weight = data.weights
    rows, total = np.bincount(bins), np.bincount(bins, weight)
    sums = [np.bincount(bins, weight * values) for values in (predicted, observed)]
    return [
        {
            "rows": int(rows[i]),
            "predicted": float(sums[0][i] / total[i]),
            "observed": float(sums[1][i] / total[i]),
        }
        for i in np.flatnonzero(total)
    ]
