"""Flax modules over the same functions, so that an FM drops into a larger network.

Each takes any number of leading batch axes and returns raw scores.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.errors import InputError
from fmjax.models import forms
from fmjax.models.forms import Initializer, Params
from fmjax.rows import field_offsets


class DenseFM(nn.Module):
    """[…, n] values → […] scores, by `score_dense`. The parameters are `w0`, `w` and `v`."""

    rank: int
    initializer: Initializer = "normal"
    scale: float = 0.01

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[-1]
        params = Params(
            self.param("w0", nn.initializers.zeros, ()),
            self.param("w", nn.initializers.zeros, (features,)),
            self.param(
                "v", forms.init_factors, (features, self.rank), self.initializer, self.scale
            ),
        )
        return jnp.vectorize(lambda row: forms.score_dense(params, row), signature="(n)->()")(x)

    @staticmethod
    def to_variables(params: Params) -> dict[str, Any]:
        """The variables with which `apply` scores as `params` do."""
        return {"params": params._asdict()}

    @staticmethod
    def to_params(variables: Mapping[str, Any]) -> Params:
        """The `Params` in the module's variables, or in its own part of a larger network's."""
        return _params(variables.get("params", variables))


class FieldLinear(nn.Module):
    """[…, fields] local ids → […]: w0 + Σ w[id]."""

    dims: Sequence[int]

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        w = self.param("w", nn.initializers.zeros, (int(np.sum(self.dims)),))
        w0 = self.param("w0", nn.initializers.zeros, ())
        return w0 + forms.lookup(w, _global_ids(ids, self.dims)).sum(-1)


class FieldEmbedding(nn.Module):
    """[…, fields] local ids → […, fields, rank] vectors."""

    dims: Sequence[int]
    rank: int
    initializer: Initializer = "normal"
    scale: float = 0.01

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        shape = int(np.sum(self.dims)), self.rank
        v = self.param("v", forms.init_factors, shape, self.initializer, self.scale)
        return forms.lookup(v, _global_ids(ids, self.dims))


class Interaction(nn.Module):
    """[…, m, k] vectors → […] Σ_{i<j} ⟨vᵢ, vⱼ⟩, or […, k] with `reduce_sum=False`."""

    reduce_sum: bool = True

    def __call__(self, vectors: Array) -> Array:
        ones = jnp.ones(vectors.shape[-2], vectors.dtype)
        each = jnp.vectorize(lambda v: forms.interaction(v, ones), signature="(m,k)->(k)")(vectors)
        return each.sum(-1) if self.reduce_sum else each


class FieldFM(nn.Module):
    """[…, fields] local ids → […] scores, for fields of the sizes `dims`."""

    dims: Sequence[int]
    rank: int
    initializer: Initializer = "normal"
    scale: float = 0.01

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        embed = FieldEmbedding(self.dims, self.rank, self.initializer, self.scale, name="embedding")
        return FieldLinear(self.dims, name="linear")(ids) + Interaction()(embed(ids))

    @staticmethod
    def to_variables(params: Params) -> dict[str, Any]:
        """The variables with which `apply` scores as `params` do on the global ids."""
        w0, w, v = params
        return {"params": {"linear": {"w0": w0, "w": w}, "embedding": {"v": v}}}

    @staticmethod
    def to_params(variables: Mapping[str, Any]) -> Params:
        """The `Params` in the module's variables, or in its own part of a larger network's."""
        own = variables.get("params", variables)
        return _params({**own.get("linear", {}), **own.get("embedding", {})})


def _params(arrays: Mapping[str, Any]) -> Params:
    if set(arrays) != set(Params._fields):
        raise InputError(f"the module's variables hold w0, w and v, but these hold {list(arrays)}")
    return Params(**arrays)


def _global_ids(ids: Any, dims: Sequence[int]) -> Array:
    """Add the offsets. An id outside its field becomes −1 and scores NaN: `jit` cannot raise."""
    if np.shape(ids)[-1:] != (len(dims),):
        raise InputError(f"ids of shape {np.shape(ids)} do not match {len(dims)} fields")
    sizes, offsets = (np.broadcast_to(a, np.shape(ids)) for a in (dims, field_offsets(dims)))
    ids = np.asarray(ids) if isinstance(ids, list | tuple) else ids
    inside = (ids >= 0) & (ids < sizes)  # before JAX can cut int64 to int32
    return jnp.where(inside, ids + offsets, -1)
