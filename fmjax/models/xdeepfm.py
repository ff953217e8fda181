"""xDeepFM: a compressed interaction network (CIN), beside a network over the same fields' vectors.

Lian et al. (2018). Map h of layer l is X^l_h = Σ_{i,j} W^l[i, j, h] X^{l−1}_i ⊙ X⁰_j, where X⁰ is
the fields' vectors. Every map's sum enters the score. The first layer's products are symmetric, so
it has weights only for i ≤ j.
"""

from functools import cache
from typing import Annotated

import jax.numpy as jnp
from jax import Array
from msgspec import Meta

from fmjax.models.forms import dot
from fmjax.models.interface import Model, Tree, by_field
from fmjax.models.layers import PREDICTING, Mode
from fmjax.models.mlp import Draw, Mlp, dense, field_count, linear_term, neural_model

Maps = Annotated[tuple[Annotated[int, Meta(ge=1, le=1024)], ...], Meta(min_length=1, max_length=16)]


@cache
def xdeepfm(
    hidden: tuple[int, ...], dropout: float = 0.0, batch_norm: bool = False, cin: Maps = (16, 16)
) -> Model:
    mlp = Mlp(hidden, dropout, batch_norm)

    def init_net(draw: Draw, fields: int, rank: int) -> Tree:
        products = [fields * (fields + 1) // 2, *(maps * fields for maps in cin[:-1])]
        kernels = list(map(draw, products, cin, strict=False))
        return {"MLP_0": mlp.init(draw, fields * rank), "cin": kernels, "out": draw(sum(cin))}

    def score(params: Tree, x: Array, fields: Array, mode: Mode = PREDICTING) -> Array:
        net = params["net"]
        x0 = by_field(x[:, None] * params["v"], fields, field_count(params))
        products, sums = jnp.concatenate([x0[i : i + 1] * x0[i:] for i in range(len(x0))]), []
        for kernel in net["cin"][:-1]:
            xl = dense(kernel, products.T).T
            products = (xl[:, None] * x0[None]).reshape(-1, x0.shape[1])
            sums.append(xl.sum(1))
        totals = dot(xl, x0.T).ravel() if sums else products.sum(1)
        sums.append(dense(net["cin"][-1], totals))  # of the last maps, only the sums are needed
        compressed = dense(net["out"], jnp.concatenate(sums))
        return linear_term(params, x) + compressed + mlp(net["MLP_0"], x0.ravel(), mode)

    return neural_model(init_net, score, uses_fields=True, stochastic=mlp.stochastic)
