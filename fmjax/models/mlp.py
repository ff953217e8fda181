"""The ReLU network that the neural models share, and what makes a `Model` of one."""

from collections.abc import Callable
from itertools import count, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.models.forms import dot
from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Tree
from fmjax.models.layers import PREDICTING, BatchNorm, Mode, batch_norm, dropout

KERNEL_SCALE = 1.4  # about √2, which keeps the variance through a ReLU
Draw = Callable[..., Any]  # (*shape) → new random weights


def dense(kernel: Array, x: Array) -> Array:
    """x·kernel / √d. It divides in use and not at the start, so the tables' rate suits it too."""
    return dot(x, kernel) * len(kernel) ** -0.5


def drawing(key: Array, on_host: bool = False) -> Draw:
    """A function that draws other weights for `dense` at each call."""
    start, calls = FactorInit("normal", KERNEL_SCALE, on_host), count(1)
    return lambda *shape: start.factors(jax.random.fold_in(key, next(calls)), shape)


class Mlp(NamedTuple):
    """[…, d] → […]. Each hidden layer is dense, batch norm, ReLU and dropout, in that order."""

    hidden: tuple[int, ...]
    dropout: float = 0.0
    batch_norm: bool = False

    def init(self, draw: Draw, inputs: int) -> Tree:
        params: Tree = {}
        for i, (before, width) in enumerate(pairwise([inputs, *self.hidden, 1])):
            params[f"Dense_{i}"] = {"kernel": draw(before, width)}
            if i < len(self.hidden) and self.batch_norm:
                params[f"BatchNorm_{i}"] = BatchNorm.init(width)
            elif i < len(self.hidden):
                params[f"Dense_{i}"]["bias"] = np.zeros(width, np.float32)
        return params

    def __call__(self, params: Tree, h: Array, mode: Mode = PREDICTING) -> Array:
        for i in range(len(self.hidden)):
            h = dense(params[f"Dense_{i}"]["kernel"], h)
            if self.batch_norm:
                h = batch_norm(params[f"BatchNorm_{i}"], h, mode.weight, mode.training)
            else:
                h = h + jnp.broadcast_to(params[f"Dense_{i}"]["bias"], h.shape)
            h = dropout(mode.key, jax.nn.relu(h), self.dropout, mode.training, layer=i + 1)
        return dense(params[f"Dense_{len(self.hidden)}"]["kernel"], h)[..., 0]

    @property
    def stochastic(self) -> bool:
        return bool(self.dropout or self.batch_norm)


def field_count(params: Tree) -> int:
    """Of a model whose network takes the fields' vectors side by side."""
    return len(params["net"]["MLP_0"]["Dense_0"]["kernel"]) // params["v"].shape[1]


def linear_term(params: Tree, x: Array) -> Array:
    return params["w0"] + jnp.sum(x * params["w"])


def neural_model(
    init_net: Callable[[Draw, int, int], Tree], score: Callable[..., Array], **more: Any
) -> Model:
    """A model with w0, w, v, and the dense layers `init_net(draw, fields, rank)` as "net"."""

    def init(
        key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
    ) -> Tree:
        net = init_net(drawing(key, start.on_host), fields, rank)
        return linear_init(features) | {"v": start.factors(key, (features, rank)), "net": net}

    shared = jax.tree.map(lambda _: False, init_net(lambda *shape: 0, 2, 1))
    tables = {"w0": False, "w": True, "v": True, "net": shared}
    return Model(tables, init, score, settled=True, **more)
