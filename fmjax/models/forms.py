"""The second-order factorization machine in four equal forms (Rendle 2010).

Each scores one row; `jax.vmap` makes a batch. Scores are raw: the task applies the link.
"""

from functools import partial
from typing import Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fmjax.errors import InputError

Initializer = Literal["normal", "xavier"]

# Accelerators round float32 products by default, and the identity subtracts near-equal terms.
dot = partial(jnp.dot, precision=jax.lax.Precision.HIGHEST)


class Params(NamedTuple):
    """The parameters of a second-order FM with n features and rank k.

    Attributes:
        w0: the bias, a scalar.
        w: [n], the linear weights.
        v: [n, k], the factors.
    """

    w0: Array
    w: Array
    v: Array


def init_factors(
    key: Array,
    shape: tuple[int, int],
    initializer: Initializer = "normal",
    scale: float = 0.01,
    dtype: DTypeLike = jnp.float32,
) -> Array:
    """Draw [n, k] factors from N(0, scale²), or Xavier-uniform: U(±√(6 / (n + k)))."""
    if initializer == "normal":
        return scale * jax.random.normal(key, shape, dtype)
    if initializer == "xavier":
        return jax.nn.initializers.xavier_uniform()(key, shape, dtype)
    raise InputError(f"initializer must be 'normal' or 'xavier', not {initializer!r}")


def init(
    key: Array,
    *,
    features: int,
    rank: int,
    initializer: Initializer = "normal",
    scale: float = 0.01,
    dtype: DTypeLike = jnp.float32,
) -> Params:
    """Initialise an FM with a zero bias, zero weights and random factors.

    Args:
        key: a JAX random key.
        features: the number of features, n.
        rank: the length of each feature's vector, k.
        initializer: "normal" draws from N(0, scale²), and "xavier" from U(±√(6 / (n + k))).
        scale: the standard deviation for "normal".
        dtype: the float type of the parameters.

    Returns:
        `Params` with the shapes [], [n] and [n, k].
    """
    v = init_factors(key, (features, rank), initializer, scale, dtype)
    return Params(jnp.zeros((), dtype), jnp.zeros(features, dtype), v)


def score_pairwise(params: Params, x: Array) -> Array:
    """Score one dense row by the O(kn²) definition: w0 + Σ wᵢxᵢ + Σ_{i<j} ⟨vᵢ, vⱼ⟩ xᵢxⱼ.

    Args:
        params: the FM's `Params`, with n features and rank k.
        x: [n], the row's value for each feature.

    Returns:
        The raw score, a scalar.
    """
    chex.assert_rank(x, 1)
    w0, w, v = params
    return w0 + dot(x, w) + jnp.sum(jnp.triu(dot(v, v.T) * jnp.outer(x, x), 1))


def score_dense(params: Params, x: Array) -> Array:
    """Score one dense row in O(kn): w0 + x·w + ½ Σ((xV)² − x²V²). Rendle (2010), Lemma 3.1.

    Args:
        params: the FM's `Params`, with n features and rank k.
        x: [n], the row's value for each feature.

    Returns:
        The raw score, a scalar.

    Examples:
        >>> params = fmjax.Params(jnp.array(0.5), jnp.array([1.0, 2.0]), jnp.array([[1.0], [3.0]]))
        >>> float(fmjax.score_dense(params, jnp.array([1.0, 2.0])))  # 0.5 + 1 + 4 + 3 · 2
        11.5
    """
    chex.assert_rank(x, 1)
    w0, w, v = params
    return w0 + dot(x, w) + jnp.sum(interaction(v, x))


def score_sparse(params: Params, ids: Array, values: Array) -> Array:
    """Score one row of m distinct global ids and their values, in O(km). Pad with value 0.

    Args:
        params: the FM's `Params`, with n features and rank k.
        ids: [m] distinct global feature ids.
        values: [m], their values. The value 0 is padding.

    Returns:
        The raw score, a scalar. It is NaN if an id is outside the table.
    """
    chex.assert_equal_shape([ids, values])
    return score_dense(gather(params, ids), values)


def score_fields(params: Params, ids: Array) -> Array:
    """Score one row with one global id a field: w0 + Σ w[id] + ½ Σ((Σ V[id])² − Σ V[id]²).

    Args:
        params: the FM's `Params`, with n features and rank k.
        ids: [m] global feature ids, one for each field.

    Returns:
        The raw score, a scalar. It is NaN if an id is outside the table.

    Examples:
        >>> params = fmjax.init(jax.random.key(0), features=7, rank=2)
        >>> jax.vmap(fmjax.score_fields, (None, 0))(params, jnp.array([[0, 3], [2, 6]])).shape
        (2,)
    """
    return score_sparse(params, ids, jnp.ones(jnp.shape(ids), params.w.dtype))


def interaction(v: Array, x: Array) -> Array:
    """Compute each factor's pairwise term: Σ_{i<j} vᵢvⱼxᵢxⱼ = ½((xV)² − x²V²).

    Args:
        v: [m, k], the vectors of a row's features.
        x: [m], their values.

    Returns:
        An array of shape [k], whose sum is the FM's pairwise term.
    """
    x = jnp.asarray(x, jnp.result_type(x, v))  # x² must not overflow a small integer type
    return (dot(x, v) ** 2 - dot(x**2, v**2)) / 2


def gather(params: Params, ids: Array) -> Params:
    """The FM over only these features. A sparse row is a dense row of that FM."""
    return Params(params.w0, lookup(params.w, ids), lookup(params.v, ids))


def lookup(table: Array, ids: Array) -> Array:
    """`table[ids]`, with NaN for an id outside the table, which JAX would clamp or wrap."""
    rows = jnp.asarray(table).at[jnp.asarray(ids)]
    return rows.get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
