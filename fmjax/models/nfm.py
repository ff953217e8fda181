"""The neural FM: w0 + Σ wᵢxᵢ + Σ b + MLP(b), where b = Σ_{i<j} xᵢvᵢ ⊙ xⱼvⱼ.

He and Chua (2017). Σ b is a path around the network, so that the model starts as an FM.
"""

from functools import cache
from typing import Any

from jax import Array

from fmjax.models import layers
from fmjax.models.interface import Model, Pool, Tree, pooled_score
from fmjax.models.layers import PREDICTING, BatchNorm, Mode
from fmjax.models.mlp import Draw, Mlp, neural_model


@cache
def nfm(hidden: tuple[int, ...], dropout: float = 0.0, batch_norm: bool = False) -> Model:
    mlp = Mlp(hidden, dropout, batch_norm)

    def init_net(draw: Draw, fields: int, rank: int) -> Tree:
        norm = {"BatchNorm": BatchNorm.init(rank)} if batch_norm else {}
        return {"MLP_0": mlp.init(draw, rank)} | norm

    def term(row: Tree) -> tuple[Any, ...]:
        return (row["w"], row["v"]), row["v"] ** 2

    def head(shared: Tree, sums: tuple[Any, ...], mode: Mode = PREDICTING) -> Array:
        (linear, total), squares = sums
        b = h = layers.dropout(mode.key, (total**2 - squares) / 2, dropout, mode.training)
        if batch_norm:
            h = layers.batch_norm(shared["net"]["BatchNorm"], b, mode.weight, mode.training)
        return shared["w0"] + linear + b.sum() + mlp(shared["net"]["MLP_0"], h, mode)

    pool = Pool(term, head)
    score = pooled_score({"w0": False, "w": True, "v": True, "net": False}, pool)
    return neural_model(init_net, score, pool=pool, stochastic=mlp.stochastic)
