"""FMs with a neural network, as Flax modules over a row's vectors xᵢvᵢ, and as trainable models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fmjax.models.initializers import FactorInit, linear_init
from fmjax.models.interface import Model, Pool, Tree, by_field
from fmjax.models.modules import Interaction


class MLP(nn.Module):
    """[…, d] → […], through ReLU layers.

    A layer divides by √d in use and not at the start, so the rate that suits the tables suits it.
    """

    hidden: Sequence[int]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for i, width in enumerate([*self.hidden, 1]):
            x = nn.relu(x) if i else x
            layer = nn.Dense(
                width,
                use_bias=i < len(self.hidden),
                kernel_init=nn.initializers.normal(1.4),
                precision="highest",  # so that a GPU predicts what a CPU does
            )
            x = layer(x / x.shape[-1] ** 0.5)
        return x[..., 0]


class NFM(nn.Module):
    """[…, m, k] vectors → […]: their interaction vector, summed and through a network.

    He and Chua (2017). The sum is a path around the network, so that it starts as an FM.
    """

    hidden: Sequence[int] = (64,)

    @nn.compact
    def __call__(self, vectors: Array) -> Array:
        pooled = Interaction(reduce_sum=False)(vectors)
        return pooled.sum(-1) + MLP(self.hidden)(pooled)


class DeepFM(nn.Module):
    """[…, m, k] vectors → […]: their interaction, plus a network over the fields side by side.

    Guo, Tang, Ye, Li and He (2017). `of_fields` is each field's sum, if a field can hold several.
    """

    hidden: Sequence[int] = (64,)

    @nn.compact
    def __call__(self, vectors: Array, of_fields: Array | None = None) -> Array:
        wide = vectors if of_fields is None else of_fields
        return Interaction()(vectors) + MLP(self.hidden)(wide.reshape(*wide.shape[:-2], -1))


@cache
def nfm(hidden: tuple[int, ...]) -> Model:
    def term(row: Tree) -> tuple[Any, ...]:
        return (row["w"], row["v"]), row["v"] ** 2

    def head(shared: Tree, sums: tuple[Any, ...]) -> Array:
        (linear, total), squares = sums
        pooled = (total**2 - squares) / 2
        network = MLP(hidden).apply({"params": shared["net"]["MLP_0"]}, pooled)
        return shared["w0"] + linear + pooled.sum() + network

    model = _model(NFM(hidden), lambda vectors, fields, count: (vectors,), uses_fields=False)
    return replace(model, pool=Pool(term, head))


@cache
def deepfm(hidden: tuple[int, ...]) -> Model:
    def inputs(vectors: Array, fields: Array, count: int) -> tuple[Array, ...]:
        return vectors, by_field(vectors, fields, count)

    return _model(DeepFM(hidden), inputs, uses_fields=True)


def _model(module: nn.Module, inputs: Callable[..., Any], uses_fields: bool) -> Model:
    def network(key: Array, fields: int, rank: int) -> Tree:
        return module.init(key, *inputs(jnp.zeros((1, rank)), jnp.zeros(1, int), fields))["params"]

    compiled = jax.jit(network, static_argnums=(1, 2))

    def init(
        key: Array, features: int, fields: int, rank: int, start: FactorInit = FactorInit()
    ) -> Tree:
        v = start.factors(key, (features, rank))
        net = compiled(key, fields, rank)
        return linear_init(features) | {"v": v, "net": net}

    def score(params: Tree, x: Array, fields: Array) -> Array:
        count = len(params["net"]["MLP_0"]["Dense_0"]["kernel"]) // params["v"].shape[1]
        given = inputs(x[:, None] * params["v"], fields, count)
        return (
            params["w0"]
            + jnp.sum(x * params["w"])
            + module.apply({"params": params["net"]}, *given)
        )

    shared = jax.tree.map(lambda _: False, jax.eval_shape(lambda: network(jax.random.key(0), 1, 1)))
    tables = {"w0": False, "w": True, "v": True, "net": shared}
    return Model(tables, init, score, uses_fields=uses_fields, settled=True)
