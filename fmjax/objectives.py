"""An objective is a loss with its link, its metrics and its name. A new one is one line here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

import jax
import numpy as np

from fmjax import links, losses, metrics
from fmjax.arrays import bucket, pad
from fmjax.config import check_options
from fmjax.errors import InputError
from fmjax.forks import check_jax_usable

Metric = Callable[[np.ndarray, np.ndarray, Any], float]  # (scores, targets, weights or None)
Scaling = Literal["none", "standard", "robust"]
ROWS_AT_ONCE = 2**16  # on which a loss is evaluated, and from which its best constant is found

TASK_METRICS: dict[str, dict[str, Metric]] = {
    "regression": {"rmse": metrics.rmse, "mae": metrics.mae},
    "binary": {"log_loss": metrics.log_loss, "auc": metrics.auc, "accuracy": metrics.accuracy},
    "multiclass": {
        "log_loss": metrics.multiclass_log_loss,
        "accuracy": metrics.multiclass_accuracy,
    },
}
DEFAULT_LOSS = {"regression": "squared", "binary": "logistic", "multiclass": "softmax"}
METRICS: dict[str, Callable[..., float]] = {}  # the user's, from `fmjax.register`


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss, and all that follows from having trained with it. `make_loss` describes the fields.

    Attributes:
        bare: it is only a function, so a raw score is all that can be predicted.
        options: the values of the function's own settings, where they are not its defaults.
    """

    name: str
    function: Callable[..., Any]
    link: Callable[..., Any] | None = None
    task: str | None = None
    minimum: float | None = None
    scaling: Scaling = "none"
    bare: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, score: Any, y: Any) -> Any:
        return self.function(score, y, **self.options)

    def with_options(self, options: Mapping[str, Any] | None) -> Objective:
        """With values for the loss's settings; InputError if it has no such setting."""
        for key in set(options or ()) - set(known := keywords(self.function, 2)):
            raise InputError(f"train.loss_options: {self.name} has no setting {key}, only {known}")
        check_options(self.function, options, "train.loss_options")
        return replace(self, options={**self.options, **(options or {})})

    def loss(self, offset: bool = False) -> losses.Loss:
        """The function to train with. With `offset`, its target is (y, the score's offset)."""
        return _bound(self.function, _Frozen(self.options), offset)

    def predict(self, scores: np.ndarray) -> np.ndarray:
        """The link of raw scores."""
        if self.link is None:
            return scores
        options = {k: v for k, v in self.options.items() if k in keywords(self.link, 1)}
        if inspect.getmodule(self.link) is links or links.array_module(scores) is not np:
            return self.link(scores, **options)
        check_jax_usable()
        padded = pad(scores, bucket(len(scores), 2))  # a JAX function compiles for each size
        return np.asarray(self.link(padded, **options), np.float64)[: len(scores)]

    def losses_and_dloss(self, scores: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's loss, and its derivative by the score."""
        return on_rows(self.loss(), scores, y)


def make_loss(
    function: Callable[..., Any],
    link: Callable[..., Any] | None = None,
    name: str | None = None,
    *,
    task: str | None = None,
    minimum: float | None = None,
    scaling: Scaling = "none",
) -> Objective:
    """Make an objective, which `loss=` and `fmjax.register` take.

    Args:
        function: (raw score, target) → a scalar, in JAX. Its further parameters, which need
            defaults, are settings: `train.loss_options` gives them other values.
        link: an increasing function from an array of raw scores to predictions: numbers for a
            regression, or probabilities of the positive class. It is given any setting that it
            names. By default it is the identity, the sigmoid, or the softmax.
        name: what runs and saved models call it; the function's name by default.
        task: "regression", "binary" or "multiclass", if it suits only that one.
        minimum: the least target that it accepts.
        scaling: how a regression's target is standardised for training: not at all, by its mean
            and standard deviation ("standard"), or by its median and median deviation ("robust").
            Only a loss of the residual alone, with no link, may be scaled.

    Returns:
        An objective. It can also be called as `function` is.

    Examples:
        >>> gamma = fmjax.make_loss(lambda s, y: s + y * jnp.exp(-s), link=jnp.exp, name="gamma")
        >>> float(gamma(0.0, 2.0))
        2.0
    """
    if not callable(function) or not (link is None or callable(link)):
        raise InputError(
            "make_loss takes a function of (score, target), and a function as its link"
        )
    if task not in (None, *TASK_METRICS) or scaling not in ("none", "standard", "robust"):
        raise InputError(f"make_loss has no task {task!r} or no scaling {scaling!r}")
    if link is not None and scaling != "none":
        raise InputError("a loss with a link takes its target as it is; leave out scaling")
    name = name or getattr(function, "__name__", "loss")
    return Objective(name, function, link, task, minimum, scaling)


_REGRESSION = partial(make_loss, task="regression")
OBJECTIVES = {
    objective.name: objective
    for objective in [
        _REGRESSION(losses.squared, scaling="standard"),
        _REGRESSION(losses.poisson, links.exp, minimum=0),
        _REGRESSION(losses.tweedie, links.exp, minimum=0),
        _REGRESSION(losses.quantile, scaling="robust"),
        _REGRESSION(losses.huber, scaling="robust"),
        make_loss(losses.logistic, task="binary"),
        make_loss(losses.hinge, task="binary"),
        make_loss(losses.focal, links.focal_probability, task="binary"),
        make_loss(losses.softmax, task="multiclass"),
    ]
}
BUILT_IN = frozenset(OBJECTIVES)


def find_objective(name: str) -> Objective:
    """A built-in or registered objective; InputError if there is none of that name."""
    if name.partition(":")[0] == "custom":
        raise InputError(
            f"the loss ({name}) is your own, and its code is not saved; pass it as loss="
        )
    if name not in OBJECTIVES:
        raise InputError(
            f"train.loss must be one of {', '.join(OBJECTIVES)}, not {name!r}; "
            "fmjax.register and --plugin add others"
        )
    return OBJECTIVES[name]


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


def keywords(function: Callable[..., Any], skip: int) -> list[str]:
    """The names of a function's parameters after the first `skip`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def on_rows(loss: Callable[..., Any], scores: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    """Each row's loss and its derivative, as float64, in pieces of a few sizes."""
    check_jax_usable()
    step = max(bucket(ROWS_AT_ONCE / max(scores[:1].size, 1), 4), 1)
    pieces = []
    for first in range(0, len(y), step):
        arrays = [np.asarray(a[first : first + step], np.float32) for a in (scores, y)]
        pieces.append(_value_and_grad(loss, *(pad(a, bucket(len(a), 4)) for a in arrays)))
    values, dloss = (
        np.concatenate(each, dtype=np.float64)[: len(y)] for each in zip(*pieces, strict=True)
    )
    return values, dloss


@partial(jax.jit, static_argnums=0)
def _value_and_grad(loss: losses.Loss, scores: Any, y: Any) -> Any:
    return jax.vmap(jax.value_and_grad(loss))(scores, y)


class _Frozen(dict[str, Any]):
    """Settings as the key of a cache."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(sorted(self.items())))


@lru_cache(maxsize=128)
def _bound(function: Callable[..., Any], options: _Frozen, offset: bool) -> losses.Loss:
    """The same arguments give the same object, so that they share compiled code."""
    if offset:
        return lambda score, y: function(score + y[1], y[0], **options)
    return lambda score, y: function(score, y, **options)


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
