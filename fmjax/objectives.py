"""An objective is a loss with its link, its metrics and its name. A new one is one line here."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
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


def keywords(function: Callable[..., Any], skip: int) -> list[str]:
    """The names of a function's parameters after the first `skip`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except TypeError, ValueError:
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
