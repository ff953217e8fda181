"""The heads of NFM and DeepFM as Flax modules, over a row's vectors xᵢvᵢ.

Their parameters are the "net" of the trainable models of the same names, without batch norm.
"""

from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from fmjax.models.mlp import Mlp, drawing
from fmjax.models.modules import Interaction


class NFM(nn.Module):
    """[…, m, k] vectors → […]: their interaction vector, summed and through a network.

    He and Chua (2017). The sum is a path around the network, so that it starts as an FM.
    """

    hidden: Sequence[int] = (64,)

    @nn.compact
    def __call__(self, vectors: Array) -> Array:
        pooled = Interaction(reduce_sum=False)(vectors)
        return pooled.sum(-1) + _network(self, pooled)


class DeepFM(nn.Module):
    """[…, m, k] vectors → […]: their interaction, plus a network over the fields side by side.

    Guo, Tang, Ye, Li and He (2017). `of_fields` is each field's sum, if a field can hold several.
    """

    hidden: Sequence[int] = (64,)

    @nn.compact
    def __call__(self, vectors: Array, of_fields: Array | None = None) -> Array:
        wide = vectors if of_fields is None else of_fields
        return Interaction()(vectors) + _network(self, wide.reshape(*wide.shape[:-2], -1))


def _network(module: NFM | DeepFM, inputs: Array) -> Array:
    mlp = Mlp(tuple(module.hidden))
    return mlp(module.param("MLP_0", lambda key: mlp.init(drawing(key), inputs.shape[-1])), inputs)
