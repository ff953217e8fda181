"""Row-wise Adagrad, as an optax transformation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array


class RowwiseAdagradState(NamedTuple):
    """For each row of each parameter, the sum over the steps of its mean squared gradient."""

    sum_of_squares: optax.Updates


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
) -> optax.GradientTransformation:
    """Adagrad with one accumulator for a feature's whole vector, which nearly halves the state.

    For each row i of a parameter, sᵢ ← sᵢ + mean(gᵢ²) and θᵢ ← θᵢ − rate · gᵢ / √(sᵢ + eps). A row
    is all that lies under one index of the first axis, so scalars and weights get plain Adagrad.

    Args:
        learning_rate: a number, or a schedule of the step count.
        initial_accumulator_value: where each sᵢ starts.
        eps: is added under the root.

    Returns:
        An optax transformation, which updates only the rows that a batch holds.
    """

    def init(params: optax.Params) -> RowwiseAdagradState:
        def start(leaf: Any) -> Array:
            return jnp.full(jnp.shape(leaf)[:1], initial_accumulator_value, jnp.result_type(leaf))

        return RowwiseAdagradState(jax.tree.map(start, params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, RowwiseAdagradState]:
        def accumulate(g: Array, total: Array) -> Array:
            return total + jnp.sum(g * g, tuple(range(1, g.ndim))) * (1 / math.prod(g.shape[1:]))

        def scale(g: Array, total: Array) -> Array:
            return g * jnp.expand_dims(jax.lax.rsqrt(total + eps), tuple(range(1, g.ndim)))

        totals = jax.tree.map(accumulate, grads, state.sum_of_squares)
        return jax.tree.map(scale, grads, totals), RowwiseAdagradState(totals)

    scaling = optax.GradientTransformation(init, update)
    return optax.chain(scaling, optax.scale_by_learning_rate(learning_rate))


def is_rowwise(state: optax.OptState) -> bool:
    """Whether an optimiser's state holds that of `rowwise_adagrad`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, RowwiseAdagradState))
    return any(isinstance(node, RowwiseAdagradState) for node in nodes)
