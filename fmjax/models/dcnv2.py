"""DCN-V2: cross layers x_{l+1} = x₀ ⊙ (W_l x_l + b_l) + x_l, beside a network over the same x₀.

Wang et al. (2021), the parallel form. x₀ is the fields' vectors side by side.
"""

from functools import cache
from typing import Annotated

import numpy as np
from jax import Array
from msgspec import Meta

from fmjax.models.interface import Model, Tree, by_field
from fmjax.models.layers import PREDICTING, Mode
from fmjax.models.mlp import Draw, Mlp, dense, field_count, linear_term, neural_model


@cache
def dcnv2(
    hidden: tuple[int, ...],
    dropout: float = 0.0,
    batch_norm: bool = False,
    cross_layers: Annotated[int, Meta(ge=1, le=32)] = 2,
) -> Model:
    mlp = Mlp(hidden, dropout, batch_norm)

    def init_net(draw: Draw, fields: int, rank: int) -> Tree:
        d = fields * rank
        cross = [{"w": draw(d, d), "b": np.zeros(d, np.float32)} for _ in range(cross_layers)]
        return {"MLP_0": mlp.init(draw, d), "cross": cross, "out": draw(d)}

    def score(params: Tree, x: Array, fields: Array, mode: Mode = PREDICTING) -> Array:
        net = params["net"]
        x0 = xl = by_field(x[:, None] * params["v"], fields, field_count(params)).ravel()
        for layer in net["cross"]:
            xl = x0 * (dense(layer["w"], xl) + layer["b"]) + xl
        return linear_term(params, x) + dense(net["out"], xl) + mlp(net["MLP_0"], x0, mode)

    return neural_model(init_net, score, uses_fields=True, stochastic=mlp.stochastic)
