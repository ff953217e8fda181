"""Optimisers by name, for configs.

Their numbers live in their state and not in their code, so trials that differ only in a rate share
one compiled step.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from fmjax.solvers.adagrad import rowwise_adagrad
from fmjax.solvers.ftrl import ftrl

# name → (default rate, (rate, l1) → the transformation). Gradients are sums over the batch.
OPTIMIZERS: dict[str, tuple[float, Callable[..., optax.GradientTransformation]]] = {
    "adagrad": (0.15, lambda rate, l1: optax.adagrad(rate)),
    "rowwise_adagrad": (0.15, lambda rate, l1: rowwise_adagrad(rate)),
    "adam": (0.005, lambda rate, l1: optax.adam(rate)),
    "rmsprop": (0.005, lambda rate, l1: optax.rmsprop(rate)),
    "sgd": (0.002, lambda rate, l1: optax.sgd(rate)),
    "ftrl": (0.15, lambda rate, l1: ftrl(rate, l1=l1)),
}

ADAGRADS = ("adagrad", "rowwise_adagrad")

# The share of the run that is done → the factor of the rate.
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(np.pi * done)) / 2,
    "exponential": lambda done: 0.01**done,
}


class NamedState(NamedTuple):
    """The settings, the steps taken, and the state of the optax transformation itself."""

    rate: Any
    l1: Any
    clip: Any
    steps: Any
    taken: Any
    inner: optax.OptState


def named_optimizer(
    name: str,
    rate: float,
    *,
    schedule: str = "constant",
    steps: int = 1,
    clip: float | None = None,
    l1: float = 0.0,
) -> optax.GradientTransformation:
    """The optimiser `name`, with its rate on a schedule of `steps` steps."""

    def init(params: Any) -> NamedState:
        numbers = [np.array(x, np.float32) for x in (rate, l1, clip or 0, steps)]
        inner = OPTIMIZERS[name][1](rate, l1).init(params)
        return NamedState._make([*numbers, np.array(0, np.int32), inner])

    return optax.GradientTransformation(init, _update(name, schedule, clip is not None))


@cache
def _update(name: str, schedule: str, clips: bool) -> Any:
    def update(grads: Any, state: NamedState, params: Any = None) -> tuple[Any, NamedState]:
        rate = state.rate * SCHEDULES[schedule](jnp.minimum(state.taken / state.steps, 1))
        if clips:
            grads, _ = optax.clip(state.clip).update(grads, optax.EmptyState())
        change, inner = OPTIMIZERS[name][1](rate, state.l1).update(grads, state.inner, params)
        return change, state._replace(taken=state.taken + 1, inner=inner)

    return update
