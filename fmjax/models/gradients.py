"""Gradients of the score, derived by hand. Each returns a `Params` in the shape of its input."""

import jax.numpy as jnp
from jax import Array

from fmjax.models.forms import Params, dot, gather


def grad_pairwise(params: Params, x: Array) -> Params:
    """From the definition: ∂/∂w0 = 1, ∂/∂wᵢ = xᵢ, ∂/∂vᵢ = Σ_{j≠i} vⱼxᵢxⱼ."""
    w0, w, v = params
    x = jnp.asarray(x, w.dtype)
    pairs = jnp.outer(x, x) * (1 - jnp.eye(len(x), dtype=x.dtype))
    return Params(jnp.ones_like(w0), x, dot(pairs, v))


def grad_dense(params: Params, x: Array) -> Params:
    """In O(kn): ∂/∂w0 = 1, ∂/∂wᵢ = xᵢ, ∂/∂vᵢ = xᵢ Σⱼ vⱼxⱼ − vᵢxᵢ². Rendle (2010), equation 4."""
    w0, w, v = params
    x = jnp.asarray(x, w.dtype)
    return Params(jnp.ones_like(w0), x, jnp.outer(x, dot(x, v)) - v * x[:, None] ** 2)


def grad_sparse(params: Params, ids: Array, values: Array) -> Params:
    """The dense gradient of the row's own features, and zero for all others."""
    w0, w, v = grad_dense(gather(params, ids), values)
    return Params(
        w0, jnp.zeros_like(params.w).at[ids].add(w), jnp.zeros_like(params.v).at[ids].add(v)
    )


def grad_fields(params: Params, ids: Array) -> Params:
    """With every value 1: ∂/∂w[id] = 1, ∂/∂V[id] = Σ V[ids] − V[id]."""
    return grad_sparse(params, ids, jnp.ones(jnp.shape(ids), params.w.dtype))
