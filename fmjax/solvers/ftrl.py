"""FTRL-Proximal as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class FtrlState(NamedTuple):
    """The paper's z and n, each like the parameters."""

    z: Any
    n: Any


def ftrl(
    learning_rate: Any = 0.1, *, l1: Any = 0.0, l2: Any = 0.0, beta: float = 1.0
) -> optax.GradientTransformation:
    """Follow the regularised leader, with an L1 penalty that sets parameters exactly to zero.

    With h = (β + √n)/α, a gradient g gives n ← n + g², z ← z + g − Δh·θ, and
    θ ← −sign(z) max(abs(z) − λ₁, 0)/(h + λ₂). McMahan et al. (2013), "Ad Click Prediction: a View
    from the Trenches", Algorithm 1.

    The paper starts from θ = 0, where an FM's factors have no gradient. Here a parameter's first
    gradient also sets z = −hθ, so that it goes on from its initial value. A parameter whose
    gradient is zero stands still, so row updates equal dense ones.

    Args:
        learning_rate: α, a number.
        l1: λ₁.
        l2: λ₂.
        beta: β.

    Returns:
        An optax transformation.
    """

    def init(params: Any) -> FtrlState:
        return FtrlState(*(optax.tree.zeros_like(params) for _ in range(2)))

    def one(g: Any, z: Any, n: Any, theta: Any) -> tuple[Any, Any, Any]:
        before, after = ((beta + _root(a)) / learning_rate for a in (n, n + g**2))
        new_z = jnp.where(n == 0, -before * theta, z) + g - (after - before) * theta
        target = -jnp.sign(new_z) * jnp.maximum(abs(new_z) - l1, 0) / (after + l2)
        return jnp.where(g == 0, 0, target - theta), jnp.where(g == 0, z, new_z), n + g**2

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, FtrlState]:
        if params is None:
            raise ValueError("ftrl needs the parameters: call update(grads, state, params)")
        each = jax.tree.map(one, grads, state.z, state.n, params)
        change, z, n = jax.tree.transpose(jax.tree.structure(grads), None, each)
        return change, FtrlState(z, n)

    return optax.GradientTransformation(init, update)


def _root(n: Any) -> Any:
    """√n, with the derivative 0 and not infinity at 0, so that hypergradients are finite."""
    return jnp.where(n == 0, 0, jnp.sqrt(jnp.where(n == 0, 1, n)))
