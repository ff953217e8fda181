"""An objective applied to one target: its metrics, its predictions and its best constant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from fmjax import links, metrics
from fmjax.errors import InputError
from fmjax.objectives import (
    DEFAULT_LOSS,
    METRICS,
    OBJECTIVES,
    ROWS_AT_ONCE,
    TASK_METRICS,
    Metric,
    Objective,
    keywords,
)


@dataclass(frozen=True, eq=False)
class Task:
    """An objective applied to one target: its metrics, and its best constant score.

    Scores and targets are on the scale of training, and `y` may hold offsets (see `Dataset`).

    Attributes:
        kind: "regression", "binary" or "multiclass".
        shift, scale: a regression's target is shift + scale · y.
        extra: the names of further metrics, with their settings in `metric_options`.
        grouped: the rows come in groups, for the metric `group_auc`.
    """

    objective: Objective
    kind: str
    classes: int = 0
    shift: float = 0.0
    scale: float = 1.0
    extra: tuple[str, ...] = ()
    metric_options: Mapping[str, Any] = field(default_factory=dict)
    grouped: bool = False

    def __post_init__(self) -> None:
        if self.objective.task not in (None, self.kind):
            fitting = [o.name for o in OBJECTIVES.values() if o.task in (None, self.kind)]
            raise InputError(f"a {self.kind} task takes the loss {' or '.join(fitting)}")
        if self.grouped and self.kind != "binary":
            raise InputError(f"data.auc_group needs two classes, and the task is {self.kind}")

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """By name, of raw scores. The first is the loss, which early stopping watches."""
        usual: dict[str, Any] = TASK_METRICS[self.kind]
        usual = usual | ({"group_auc": _group_auc} if self.grouped else {})
        found: dict[str, Metric] = {} if self._is_default else {"loss": self._mean_loss}
        for name in dict.fromkeys([*(() if self.objective.bare else usual), *self.extra]):
            if name in usual or name in METRICS:
                found[name] = partial(self._of_predictions, usual.get(name) or self._user(name))
            elif name == "group_auc":
                raise InputError("the metric group_auc needs data.auc_group, the groups' column")
            elif name not in found:
                known = ", ".join([*found.keys() & {"loss"}, *usual, *METRICS])
                raise InputError(f"a metric or monitor must be one of {known}, not {name!r}")
        return found

    def evaluate(
        self, scores: np.ndarray, y: np.ndarray, weight: Any = None, groups: Any = None
    ) -> dict[str, float]:
        """Each metric in the target's units; NaN if it is undefined. The rest is a `Dataset`'s."""
        scores, y = add_offsets(scores, y)
        undefined = {"auc"} if self.kind == "binary" and y.min() == y.max() else set()
        given = {"group_auc": (groups, weight)}
        return {
            name: np.nan if name in undefined else float(metric(scores, y, given.get(name, weight)))
            for name, metric in self.metrics.items()
        }

    def predictions(self, scores: np.ndarray) -> np.ndarray:
        """Numbers in the target's units, or the probabilities of the positive or of each class."""
        if self.kind == "regression":
            return self.objective.predict(scores) * self.scale + self.shift
        if self.objective.link is not None:
            return self.objective.predict(scores)
        return links.sigmoid(scores) if self.kind == "binary" else links.softmax(scores)

    def best_constant(self, y: np.ndarray, weight: Any) -> Any:
        """The one raw score, or one for each class, with the least loss."""
        if self.kind == "multiclass":
            totals = np.bincount(y.astype(int), weight, self.classes)
            return np.log(np.maximum(totals / totals.sum(), 1e-6))
        if self._is_default and y.ndim == 1:
            mean = float(np.average(y.astype(np.float64), weights=weight))
            return mean if self.kind == "regression" else float(links.logit(mean, 1e-6))
        rows = np.arange(len(y)) if weight is None else np.flatnonzero(weight)
        rows = rows[:: -(-len(rows) // ROWS_AT_ONCE)]

        def falls_at(score: float) -> bool:
            dloss = self.objective.losses_and_dloss(
                *add_offsets(np.full(len(rows), score), y[rows])
            )[1]
            return bool(np.average(dloss, weights=None if weight is None else weight[rows]) < 0)

        return _turning_point(falls_at, 1e3 * (1 + float(abs(y).max())))

    def probe(self) -> list[float]:
        """The loss and the link at a few points. Unlike a hash, they compare across machines."""
        scores = np.array([-1.3, 0.2, 0.9, 2.1])
        scores = np.cos(np.outer(scores, np.arange(self.classes))) if self.classes > 2 else scores
        y = np.array([1, 0, 1, 1] if self.classes else [0.5, 3, 0.1, 1])
        found = self.objective.losses_and_dloss(scores, y)[0], self.objective.predict(scores)
        return np.nan_to_num(np.append(found[0], found[1].ravel()[:8])).tolist()

    def check_probe(self, probe: list[float] | None) -> None:
        """Raise InputError unless this is the loss that gave `probe`."""
        now = probe and self.probe()
        if probe and now and (len(now) != len(probe) or not np.allclose(now, probe, 1e-3, 1e-5)):
            name = self.objective.name
            raise InputError(f"the loss {name} is not the one that the model was trained with")

    @property
    def _is_default(self) -> bool:
        return self.objective.function is OBJECTIVES[DEFAULT_LOSS[self.kind]].function

    def _mean_loss(self, scores: np.ndarray, y: np.ndarray, weight: Any) -> float:
        each = self.objective.losses_and_dloss(scores, y)[0]
        return self.scale * float(np.average(each, weights=weight))

    def _of_predictions(
        self, metric: Metric, scores: np.ndarray, y: np.ndarray, weight: Any
    ) -> float:
        """A metric takes a regression's predictions and targets in their units, and else logits."""
        if self.kind == "regression":
            targets = y.astype(np.float64) * self.scale + self.shift
            return metric(self.predictions(scores.astype(np.float64)), targets, weight)
        if self.objective.link is not None:
            chances = self.predictions(scores)
            scores = links.logit(chances) if self.kind == "binary" else np.log(chances + 1e-300)
        return metric(scores, y, weight)

    def _user(self, name: str) -> Metric:
        takes_weight = "weight" in keywords(METRICS[name], 2)

        def call(scores: np.ndarray, y: np.ndarray, weight: Any) -> float:
            if not takes_weight and weight is not None and np.ptp(weight):
                raise InputError(f"the rows have weights, but the metric {name} takes no `weight`")
            return call_metric(name, {**self.metric_options, "weight": weight}, scores, y)

        return call


def _group_auc(scores: np.ndarray, y: np.ndarray, groups_and_weight: Any) -> float:
    """Group 0 holds the rows whose group is missing, which do not count."""
    groups, weight = groups_and_weight
    if groups is None:
        return np.nan
    return metrics.group_auc(scores, y, groups, (groups != 0) * (1 if weight is None else weight))


def call_metric(name: str, options: Mapping[str, Any], *arrays: np.ndarray) -> float:
    """The value of a registered metric, which is given those of `options` that it names."""
    known = keywords(METRICS[name], 2)
    try:
        return float(METRICS[name](*arrays, **{k: v for k, v in options.items() if k in known}))
    except Exception as error:  # it is the user's code, so it may raise anything
        raise InputError(f"the metric {name} gave no number: {error!r}") from error


def add_offsets(scores: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(the scores with their offsets, the targets alone), if `y` holds both."""
    return (scores, y) if y.ndim == 1 else (scores + y[:, 1], y[:, 0])


def _turning_point(falls_at: Callable[[float], bool], limit: float) -> float:
    """Where a function stops falling, by doubling and then bisection; 0 if it never does."""
    rightwards = falls_at(0.0)
    near, far = 0.0, 1.0 if rightwards else -1.0
    while falls_at(far) == rightwards:
        near, far = far, 2 * far
        if abs(far) > limit:
            return 0.0
    for _ in range(24):
        middle = (near + far) / 2
        near, far = (middle, far) if falls_at(middle) == rightwards else (near, middle)
    return (near + far) / 2
