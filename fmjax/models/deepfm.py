"""DeepFM: an FM, plus a network over the fields' vectors side by side.

Guo, Tang, Ye, Li and He (2017).
"""

from functools import cache

import jax.numpy as jnp
from jax import Array

from fmjax.models.interface import Model, Tree, by_field
from fmjax.models.layers import PREDICTING, Mode
from fmjax.models.mlp import Draw, Mlp, field_count, linear_term, neural_model


@cache
def deepfm(hidden: tuple[int, ...], dropout: float = 0.0, batch_norm: bool = False) -> Model:
    mlp = Mlp(hidden, dropout, batch_norm)

    def init_net(draw: Draw, fields: int, rank: int) -> Tree:
        return {"MLP_0": mlp.init(draw, fields * rank)}

    def score(params: Tree, x: Array, fields: Array, mode: Mode = PREDICTING) -> Array:
        e = x[:, None] * params["v"]
        pairs = (jnp.sum(e.sum(0) ** 2) - jnp.sum(e**2)) / 2
        deep = mlp(params["net"]["MLP_0"], by_field(e, fields, field_count(params)).ravel(), mode)
        return linear_term(params, x) + pairs + deep

    return neural_model(init_net, score, uses_fields=True, stochastic=mlp.stochastic)
