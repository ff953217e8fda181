"""The attentional FM: w0 + Σ wᵢxᵢ + p · Σ_{i<j} a_ij z_ij, where z_ij = xᵢvᵢ ⊙ xⱼvⱼ.

Xiao et al. (2017). The attention a is the softmax over the row's pairs of h · ReLU(W z_ij + b). It
costs O(m²) for a row of m features.
"""

from functools import cache
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Meta

from fmjax.models import layers
from fmjax.models.forms import dot
from fmjax.models.interface import Model, Tree
from fmjax.models.layers import PREDICTING, Mode
from fmjax.models.mlp import Draw, Mlp, linear_term, neural_model


@cache
def afm(dropout: float = 0.0, attention: Annotated[int, Meta(ge=1, le=1024)] = 16) -> Model:
    attend = Mlp((attention,))

    def init_net(draw: Draw, fields: int, rank: int) -> Tree:
        pairs = max(fields * (fields - 1) / 2, 1)  # with even attention, it starts as an FM
        return {"attention": attend.init(draw, rank), "p": np.full(rank, pairs, np.float32)}

    def score(params: Tree, x: Array, fields: Array, mode: Mode = PREDICTING) -> Array:
        z, is_real = pair_products(x[:, None] * params["v"]), pair_products(x != 0)
        a = jax.nn.softmax(jnp.where(is_real, attend(params["net"]["attention"], z), -1e30))
        p = layers.dropout(mode.key, params["net"]["p"], dropout, mode.training)  # as on Σ a z
        return linear_term(params, x) + jnp.sum(a * dot(z, p))

    return neural_model(init_net, score, stochastic=bool(dropout))


def pair_products(e: Array) -> Array:
    """[m, …] → [m(m − 1)/2, …], or a zero if m is 1. A gather's gradient would be slower."""
    products = [e[:-gap] * e[gap:] for gap in range(1, len(e))]
    return jnp.concatenate(products) if products else jnp.zeros_like(e)
