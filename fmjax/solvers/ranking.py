"""Ranking losses on the shared step. A batch is three blocks: queries, their items, and negatives.

The negatives are shared by the whole batch, so their scores are one matrix product.

A ranker has only the terms that join the query to one entry of the item; see `fmjax.models.sides`.
Those within the query are the same for every item, and cannot be learnt. Those within the item only
restate its weight, and make the steps unstable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.losses import Loss
from fmjax.models.forms import dot
from fmjax.models.interface import Tree, join, split
from fmjax.models.sides import Sides
from fmjax.rows import Batch
from fmjax.solvers.sgd import Exchange, Sgd, State


def sampled_softmax(margins: Array, others: Array) -> Array:
    """−log of the item's softmax share: log(1 + Σ eᵐ), with m = negative's score − item's score."""
    margins = jnp.where(others, margins, -1e30)
    top = jax.lax.stop_gradient(jnp.maximum(margins.max(), 0))
    return top + jnp.log(jnp.exp(-top) + jnp.sum(jnp.exp(margins - top)))


def bpr(margins: Array, others: Array) -> Array:
    """The mean of −log σ(−m). Rendle, Freudenthaler, Gantner and Schmidt-Thieme (2009)."""
    return jnp.mean(jnp.where(others, jnp.logaddexp(margins, 0), 0))


def of_pairs(loss: Loss) -> Callable[[Array, Array], Array]:
    """The mean of loss(the item's score − a negative's, 1). With the logistic loss it is BPR."""

    def mean(margins: Array, others: Array) -> Array:
        return jnp.mean(jnp.where(others, jax.vmap(loss)(-margins, jnp.ones_like(margins)), 0))

    return mean


def damped(weights: np.ndarray) -> np.ndarray:
    """Weights above 1 count by their logarithm, as in ALS: counts of plays would drown the rest."""
    return np.where(weights > 1, np.log2(1 + weights), weights)


RANKING_LOSSES = {"softmax": sampled_softmax, "bpr": bpr}


@dataclass(frozen=True, eq=False)
class RankingSgd(Sgd):
    """`loss` is one of the above. The items' `y` is their numbers; that of the negatives is
    (their numbers, what to add to their scores)."""

    item_fields: tuple[int, ...] = ()

    def _code(self) -> Any:
        return super()._code(), self.item_fields

    def gradients(self, state: State, blocks: list[Batch], exchange: Exchange) -> tuple[Any, ...]:
        (queries, items, negatives), tables = blocks, self.model.tables
        sides = Sides(self.model, self.item_fields)
        axes = jax.tree.map(lambda table: 0 if table else None, tables)

        def objective(shared: Tree, gathered: list[Tree]) -> Array:
            q, p, others = (
                jax.vmap(side, (axes, 0, 0))(join(tables, shared, rows), block.values, block.fields)
                for side, rows, block in zip(
                    (sides.query, sides.item, sides.item), gathered, blocks, strict=True
                )
            )
            margins = dot(q, others.T) + negatives.y[1][None] - jnp.sum(q * p, 1, keepdims=True)
            losses = jax.vmap(self.loss)(margins, items.y[:, None] != negatives.y[0][None])
            return jnp.sum(queries.weight * losses)

        gathered = [
            split(tables, exchange.gather(self.model, state.params, b.ids))[1] for b in blocks
        ]
        loss, grads = jax.value_and_grad(objective, (0, 1))(
            split(tables, state.params)[0], gathered
        )
        return loss, *grads
