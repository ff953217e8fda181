"""Optimisers by name, for configs.

Their numbers live in their state and not in their code, so trials that differ only in a rate share
one compiled step.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fmjax.config import TrainConfig
from fmjax.errors import InputError
from fmjax.models.interface import Model, Tree, join, split
from fmjax.solvers.adagrad import rowwise_adagrad
from fmjax.solvers.ftrl import ftrl

WEIGHT_DECAY = 0.01  # of AdamW, by default

# name → (default rate, (rate, penalty) → the transformation). Gradients are sums over the batch.
# The penalty is FTRL's λ₁, or AdamW's weight decay.
OPTIMIZERS: dict[str, tuple[float, Callable[..., optax.GradientTransformation]]] = {
    "adagrad": (0.15, lambda rate, _: optax.adagrad(rate)),
    "rowwise_adagrad": (0.15, lambda rate, _: rowwise_adagrad(rate)),
    "adam": (0.005, lambda rate, _: optax.adam(rate)),
    "adamw": (0.005, lambda rate, penalty: optax.adamw(rate, weight_decay=penalty)),
    "rmsprop": (0.005, lambda rate, _: optax.rmsprop(rate)),
    "sgd": (0.002, lambda rate, _: optax.sgd(rate)),
    "ftrl": (0.15, lambda rate, penalty: ftrl(rate, l1=penalty)),
}

DENSE_KEYS = ("dense_optimizer", "dense_learning_rate", "dense_weight_decay")
ADAGRADS = ("adagrad", "rowwise_adagrad")

# The share of the run that is done → the factor of the rate.
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(np.pi * done)) / 2,
    "exponential": lambda done: 0.01**done,
}


class NamedState(NamedTuple):
    """The settings, the steps taken, and the state of the optax transformation itself.

    With `Dense`, `dense` holds its (rate, weight decay), and `inner` a state for each optimiser.
    """

    rate: Any
    penalty: Any
    clip: Any
    steps: Any
    taken: Any
    inner: optax.OptState
    dense: Any = None


class Dense(NamedTuple):
    """Another optimiser for the dense layers of `model`. A step also takes rate · decay · θ."""

    model: Model
    name: str
    rate: float
    weight_decay: float


def dense_marks(model: Model) -> Tree:
    """True for each parameter that is neither a table nor the bias w0."""

    def is_dense(path: Any, is_table: bool) -> bool:
        return not is_table and jax.tree_util.keystr(path, simple=True) != "w0"

    return jax.tree.map_with_path(is_dense, model.tables)


def named_optimizer(
    name: str,
    rate: float,
    *,
    schedule: str = "constant",
    steps: int = 1,
    clip: float | None = None,
    penalty: float = 0.0,
    dense: Dense | None = None,
) -> optax.GradientTransformation:
    """The optimiser `name`, with its rate on a schedule of `steps` steps."""
    of_layers = dense and dense[:2]

    def init(params: Any) -> NamedState:
        numbers = [np.array(x, np.float32) for x in (rate, penalty, clip or 0, steps)]
        of_dense = dense and tuple(np.array(x, np.float32) for x in dense[2:])
        inner = _transformation(name, of_layers, 1, rate, penalty, of_dense).init(params)
        return NamedState._make([*numbers, np.array(0, np.int32), inner, of_dense])

    return optax.GradientTransformation(init, _update(name, of_layers, schedule, clip is not None))


@lru_cache(maxsize=256)
def _update(name: str, dense: Any, schedule: str, clips: bool) -> Any:
    def update(grads: Any, state: NamedState, params: Any = None) -> tuple[Any, NamedState]:
        factor = SCHEDULES[schedule](jnp.minimum(state.taken / state.steps, 1))
        if clips:
            grads, _ = optax.clip(state.clip).update(grads, optax.EmptyState())
        now = _transformation(name, dense, factor, state.rate, state.penalty, state.dense)
        change, inner = now.update(grads, state.inner, params)
        return change, state._replace(taken=state.taken + 1, inner=inner)

    return update


def _transformation(
    name: str, dense: Any, factor: Any, rate: Any, penalty: Any, of_dense: Any
) -> optax.GradientTransformation:
    """`dense` is (the model, its layers' optimiser) or None, and `factor` scales both rates."""
    main = OPTIMIZERS[name][1](rate * factor, penalty)
    if dense is None:
        return main
    marks, dense_rate, decay = dense_marks(dense[0]), of_dense[0] * factor, of_dense[1]
    other = OPTIMIZERS[dense[1]][1](dense_rate, 0.0)

    def init(params: Any) -> Any:
        rest, layers = split(marks, params)
        return main.init(rest), other.init(layers)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        (of_rest, of_layers), (rest, layers) = split(marks, grads), split(marks, params)
        of_rest, main_state = main.update(of_rest, state[0], rest)
        of_layers, other_state = other.update(of_layers, state[1], layers)
        of_layers = optax.tree.add_scale(of_layers, -dense_rate * decay, layers)
        return join(marks, of_rest, of_layers), (main_state, other_state)

    return optax.GradientTransformation(init, update)


def configured_optimizer(
    settings: TrainConfig, model: Model, name: str, rate: float, schedule: str, steps: int
) -> optax.GradientTransformation:
    """That of a config, given the name, the rate and the schedule that stand where it has none."""

    def decay(name: str, given: float | None) -> float:
        return WEIGHT_DECAY * (name == "adamw") if given is None else given

    dense = None
    if given := [key for key in DENSE_KEYS if getattr(settings, key) is not None]:
        if not any(jax.tree.leaves(dense_marks(model))):
            raise InputError(f"train.{given[0]} does not apply to a model without dense layers")
        other = settings.dense_optimizer or name
        other_rate = settings.dense_learning_rate or (
            rate if other == name else OPTIMIZERS[other][0]
        )
        dense = Dense(model, other, other_rate, decay(other, settings.dense_weight_decay))
    return named_optimizer(
        name,
        rate,
        schedule=settings.schedule or schedule,
        steps=steps,
        clip=settings.clip,
        penalty=settings.l1 or decay(name, settings.weight_decay),
        dense=dense,
    )
