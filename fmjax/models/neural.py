"""The heads of NFM and DeepFM as Flax modules, over a row's vectors xᵢvᵢ.

Their parameters are the "net" of the trainable models of the same names, without batch norm.
"""

from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from fmjax.models.mlp import Mlp, drawing
from fmjax.models.modules import Interaction


class NFM(nn.Module):
    """A Flax module for the neural FM's interaction network. He and Chua (2017).

    It adds the pairwise term to a network over that term's vector, so it starts as an FM.

    Attributes:
        hidden: the width of each hidden layer.
    """

    hidden: Sequence[int] = (64,)

    @nn.compact
    def __call__(self, vectors: Array) -> Array:
        """Score the rows' vectors.

        Args:
            vectors: […, m, k], the vectors of a row's m features.

        Returns:
            Raw scores of shape […], without a linear term.
        """
        pooled = Interaction(reduce_sum=False)(vectors)
        return pooled.sum(-1) + _network(self, pooled)


class DeepFM(nn.Module):
    """A Flax module for DeepFM's interactions. Guo, Tang, Ye, Li and He (2017).

    It adds the pairwise term to a network over the fields' concatenated vectors.

    Attributes:
        hidden: the width of each hidden layer.
    """

    hidden: Sequence[int] = (64,)

    @nn.compact
    def __call__(self, vectors: Array, of_fields: Array | None = None) -> Array:
        """Score the rows' vectors.

        Args:
            vectors: […, m, k], the vectors of a row's m features.
            of_fields: […, fields, k], each field's sum, if a field can hold several features.

        Returns:
            Raw scores of shape […], without a linear term.
        """
        wide = vectors if of_fields is None else of_fields
        return Interaction()(vectors) + _network(self, wide.reshape(*wide.shape[:-2], -1))


def _network(module: NFM | DeepFM, inputs: Array) -> Array:
    mlp = Mlp(tuple(module.hidden))
    return mlp(module.param("MLP_0", lambda key: mlp.init(drawing(key), inputs.shape[-1])), inputs)
