"""Gradients of the score, derived by hand. Each returns a `Params` in the shape of its input."""

import jax.numpy as jnp
from jax import Array

from fmjax.models.forms import Params, dot, gather


def grad_pairwise(params: Params, x: Array) -> Params:
    """Compute the gradient of `score_pairwise` by hand, from the O(kn²) definition.

    ∂/∂w0 = 1, ∂/∂wᵢ = xᵢ, and ∂/∂vᵢ = Σ_{j≠i} vⱼxᵢxⱼ.

    Args:
        params: the FM's `Params`, with n features and rank k.
        x: [n], the row's value for each feature.

    Returns:
        The gradient, as `Params` of the same shapes.
    """
    w0, w, v = params
    x = jnp.asarray(x, w.dtype)
    pairs = jnp.outer(x, x) * (1 - jnp.eye(len(x), dtype=x.dtype))
    return Params(jnp.ones_like(w0), x, dot(pairs, v))


def grad_dense(params: Params, x: Array) -> Params:
    """Compute the gradient of `score_dense` by hand, in O(kn). Rendle (2010), equation 4.

    ∂/∂w0 = 1, ∂/∂wᵢ = xᵢ, and ∂/∂vᵢ = xᵢ Σⱼ vⱼxⱼ − vᵢxᵢ².

    Args:
        params: the FM's `Params`, with n features and rank k.
        x: [n], the row's value for each feature.

    Returns:
        The gradient, as `Params` of the same shapes.
    """
    w0, w, v = params
    x = jnp.asarray(x, w.dtype)
    return Params(jnp.ones_like(w0), x, jnp.outer(x, dot(x, v)) - v * x[:, None] ** 2)


def grad_sparse(params: Params, ids: Array, values: Array) -> Params:
    """Compute the gradient of `score_sparse` by hand.

    It is the dense gradient for the row's own features, and zero for all others.

    Args:
        params: the FM's `Params`, with n features and rank k.
        ids: [m] distinct global feature ids.
        values: [m], their values. The value 0 is padding.

    Returns:
        The gradient, as `Params` of the same shapes.
    """
    w0, w, v = grad_dense(gather(params, ids), values)
    return Params(
        w0, jnp.zeros_like(params.w).at[ids].add(w), jnp.zeros_like(params.v).at[ids].add(v)
    )


def grad_fields(params: Params, ids: Array) -> Params:
    """Compute the gradient of `score_fields` by hand.

    For each id of the row, ∂/∂w[id] = 1 and ∂/∂V[id] = Σ V[ids] − V[id].

    Args:
        params: the FM's `Params`, with n features and rank k.
        ids: [m] global feature ids, one for each field.

    Returns:
        The gradient, as `Params` of the same shapes.
    """
    return grad_sparse(params, ids, jnp.ones(jnp.shape(ids), params.w.dtype))
