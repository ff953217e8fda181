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
    """A Flax module for `score_dense`. Its parameters are `w0`, `w` and `v`.

    Attributes:
        rank: the length of each feature's vector.
        initializer, scale: how the factors are drawn, as for `fmjax.init`.
    """

    rank: int
    initializer: Initializer = "normal"
    scale: float = 0.01

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Score dense rows.

        Args:
            x: […, n] feature values.

        Returns:
            Raw scores of shape […].
        """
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
        """Convert `Params` to this module's variables.

        Args:
            params: an FM's parameters, over global ids.

        Returns:
            The variables with which `apply` gives the same scores.
        """
        return {"params": params._asdict()}

    @staticmethod
    def to_params(variables: Mapping[str, Any]) -> Params:
        """Convert this module's variables to `Params`.

        Args:
            variables: the module's own, or its part of a larger network's.

        Returns:
            The `Params` that give the same scores, over global ids.
        """
        return _params(variables.get("params", variables))


class FieldLinear(nn.Module):
    """A Flax module for the bias and the linear term: w0 + Σ w[id].

    Attributes:
        dims: the number of ids in each field.
    """

    dims: Sequence[int]

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        """Add up the rows' weights.

        Args:
            ids: […, fields] ids that are local to each field.

        Returns:
            The linear term, of shape […].
        """
        w = self.param("w", nn.initializers.zeros, (int(np.sum(self.dims)),))
        w0 = self.param("w0", nn.initializers.zeros, ())
        return w0 + forms.lookup(w, _global_ids(ids, self.dims)).sum(-1)


class FieldEmbedding(nn.Module):
    """A Flax module that looks up a vector for each field's id.

    Attributes:
        dims: the number of ids in each field.
        rank: the length of each feature's vector.
        initializer, scale: how the factors are drawn, as for `fmjax.init`.
    """

    dims: Sequence[int]
    rank: int
    initializer: Initializer = "normal"
    scale: float = 0.01

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        """Look up the vectors.

        Args:
            ids: […, fields] ids that are local to each field.

        Returns:
            An array of shape […, fields, rank].
        """
        shape = int(np.sum(self.dims)), self.rank
        v = self.param("v", forms.init_factors, shape, self.initializer, self.scale)
        return forms.lookup(v, _global_ids(ids, self.dims))


class Interaction(nn.Module):
    """A Flax module for the FM's pairwise term, Σ_{i<j} ⟨vᵢ, vⱼ⟩. It has no parameters.

    Attributes:
        reduce_sum: if false, keep each factor's term apart, as NFM needs.
    """

    reduce_sum: bool = True

    def __call__(self, vectors: Array) -> Array:
        """Compute the pairwise term.

        Args:
            vectors: […, m, k], the vectors of a row's m features.

        Returns:
            An array of shape […], or […, k] without `reduce_sum`.
        """
        ones = jnp.ones(vectors.shape[-2], vectors.dtype)
        each = jnp.vectorize(lambda v: forms.interaction(v, ones), signature="(m,k)->(k)")(vectors)
        return each.sum(-1) if self.reduce_sum else each


class FieldFM(nn.Module):
    """A Flax module for an FM over rows that have one id in each field.

    Attributes:
        dims: the number of ids in each field.
        rank: the length of each feature's vector.
        initializer, scale: how the factors are drawn, as for `fmjax.init`.
    """

    dims: Sequence[int]
    rank: int
    initializer: Initializer = "normal"
    scale: float = 0.01

    @nn.compact
    def __call__(self, ids: Array) -> Array:
        """Score rows of ids.

        Args:
            ids: […, fields] ids that are local to each field.

        Returns:
            Raw scores of shape […].
        """
        embed = FieldEmbedding(self.dims, self.rank, self.initializer, self.scale, name="embedding")
        return FieldLinear(self.dims, name="linear")(ids) + Interaction()(embed(ids))

    @staticmethod
    def to_variables(params: Params) -> dict[str, Any]:
        """Convert `Params` to this module's variables.

        Args:
            params: an FM's parameters, over global ids.

        Returns:
            The variables with which `apply` gives the same scores.
        """
        w0, w, v = params
        return {"params": {"linear": {"w0": w0, "w": w}, "embedding": {"v": v}}}

    @staticmethod
    def to_params(variables: Mapping[str, Any]) -> Params:
        """Convert this module's variables to `Params`.

        Args:
            variables: the module's own, or its part of a larger network's.

        Returns:
            The `Params` that give the same scores, over global ids.
        """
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
