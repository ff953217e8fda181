"""Ranking losses on the shared step. A batch is three blocks: queries, their items, and negatives.

The negatives are shared by the whole batch, so their scores are one matrix product.

A ranker has only the pairs that join the query to the item. Those within the query are the same for
every item, and cannot be learnt. Those within the item only restate its weight, and make the steps
unstable.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fmjax.models.forms import dot
from fmjax.models.interface import Tree, split
from fmjax.rows import Batch
from fmjax.solvers.sgd import Exchange, Sgd


def sampled_softmax(margins: Array, others: Array) -> Array:
    """−log of the item's softmax share: log(1 + Σ eᵐ), with m = negative's score − item's score."""
    margins = jnp.where(others, margins, -1e30)
    top = jax.lax.stop_gradient(jnp.maximum(margins.max(), 0))
    return top + jnp.log(jnp.exp(-top) + jnp.sum(jnp.exp(margins - top)))


def bpr(margins: Array, others: Array) -> Array:
    """The mean of −log σ(−m). Rendle, Freudenthaler, Gantner and Schmidt-Thieme (2009)."""
    return jnp.mean(jnp.where(others, jnp.logaddexp(margins, 0), 0))


RANKING_LOSSES = {"softmax": sampled_softmax, "bpr": bpr}


@dataclass(frozen=True, eq=False)
class RankingSgd(Sgd):
    """`loss` is one of the above. The items' `y` is their numbers; that of the negatives is
    (their numbers, what to add to their scores)."""

    def gradients(self, params: Tree, blocks: list[Batch], exchange: Exchange) -> tuple[Any, ...]:
        queries, items, negatives = blocks
        shared = split(self.model.tables, params)[0]
        axes = type(params)(None, 0, 0)

        def sides(local: Tree, x: Array) -> tuple[Array, Array]:
            return jnp.sum(x * local.w), jnp.sum(x[:, None] * local.v, 0)

        def objective(gathered: list[Tree]) -> Array:
            both = (
                jax.vmap(sides, (axes, 0))(g, b.values)
                for g, b in zip(gathered, blocks, strict=True)
            )
            (_, q), (b, p), (others_b, others_p) = both
            own = b + jnp.sum(q * p, 1)
            margins = dot(q, others_p.T) + (others_b + negatives.y[1])[None] - own[:, None]
            losses = jax.vmap(self.loss)(margins, items.y[:, None] != negatives.y[0][None])
            return jnp.sum(queries.weight * losses)

        gathered = [exchange.gather(self.model, params, block.ids) for block in blocks]
        loss, grads = jax.value_and_grad(objective)(gathered)
        return (
            loss,
            jax.tree.map(jnp.zeros_like, shared),
            [split(self.model.tables, g)[1] for g in grads],
        )
