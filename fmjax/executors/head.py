"""The head of a split step, as one pure function for XLA.

A call of XLA costs more for each of its arrays than a small head does. So the shared state and its
gradient each travel as one flat array of words, and the call that differentiates a group of
examples first applies the step before to the shared state.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.errors import Unsupported
from fmjax.executors.arithmetic import Packing
from fmjax.models import layers
from fmjax.models.interface import Tree, constant_fields, join
from fmjax.solvers.sgd import Sgd, State

TILE = 64  # examples whose gathered rows pass through the head together, within the cache
LARGE_HEAD = 2**14  # shared numbers; each tile would add up a gradient as large as its inputs


class Words:
    """Lays out a pytree of 32-bit arrays in one flat int32 array, with the scalars first.

    Attributes:
        like: the shapes and types.
        scalars: those of the scalars.
    """

    def __init__(self, tree: Tree) -> None:
        self.like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)
        self._leaves, self._structure = jax.tree.flatten(self.like)
        if any(leaf.dtype not in (np.float32, np.int32) for leaf in self._leaves):
            raise Unsupported("only float32 and int32 state can be fused")
        self._order = sorted(range(len(self._leaves)), key=lambda i: bool(self._leaves[i].shape))
        self.scalars = [leaf for leaf in self._leaves if not leaf.shape]
        self.size = sum(leaf.size for leaf in self._leaves)

    def pack(self, tree: Tree) -> Array:
        leaves = jax.tree.leaves(tree)
        return jnp.concatenate([leaves[i].ravel().view(np.int32) for i in self._order])

    def unpack(self, words: Any) -> Tree:
        """Of a NumPy array, they are views."""
        leaves, first = list(self._leaves), 0
        for i in self._order:
            shape, dtype = leaves[i].shape, leaves[i].dtype
            leaves[i] = words[first : first + math.prod(shape)].view(dtype).reshape(shape)
            first += math.prod(shape)
        return jax.tree.unflatten(self._structure, leaves)


class HeadResult(NamedTuple):
    """What one call gives.

    Attributes:
        state: the words of (the last step's loss, the shared state after that step).
        totals: the words of (the group's loss, its gradient by the shared parameters).
        of_inputs: its gradient by the inputs.
    """

    state: Any
    totals: Any
    of_inputs: Any


class Head:
    """`Head(…)(fields, state, totals, updates, examples)` → `HeadResult`.

    `totals` are those of all groups in the step before, and are applied if `updates`. `examples`
    are (inputs, values, fields, y, weight, each one's place in the batch). The inputs are sums if
    `packing` pools, and else rows.

    Attributes:
        multiple: what the number of examples must be a multiple of, if it is larger.
    """

    def __init__(
        self,
        sgd: Sgd,
        packing: Packing,
        update_shared: Callable[..., State],
        shared: State,
        row: State,
    ) -> None:
        """`shared` and `row` give shapes and types only."""
        self._sgd, self._packing, self._update_shared, self._row = sgd, packing, update_shared, row
        self.state, self.totals = (Words((np.float32(0), t)) for t in (shared, shared.params))
        self._tile = sys.maxsize if packing.pools or self.totals.size > LARGE_HEAD else TILE
        self.multiple = TILE
        if layers.normalizes(sgd.model.tables):
            self._tile = self.multiple = layers.GHOST_ROWS

    def __call__(
        self, fields: Any, state: Array, totals: list[Array], updates: Array, examples: Any
    ) -> HeadResult:
        """`fields` are those of every row, where the examples have none."""
        shared = self.state.unpack(state)[1]
        loss, gradient = jax.tree.map(lambda *each: sum(each), *map(self.totals.unpack, totals))
        updated = self._update_shared(shared, jax.tree.map(jnp.zeros_like, self._row), gradient)
        shared = jax.tree.map(partial(jnp.where, updates), updated, shared)

        def add_tile(total: Any, tile: Any) -> Any:
            more, of_inputs = self._differentiate(fields, shared, *tile)
            return jax.tree.map(jnp.add, total, more), of_inputs

        size = min(self._tile, len(examples[-2]))
        tiles = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), examples)
        zeros = jax.tree.map(jnp.zeros_like, self.totals.like)
        total, of_inputs = jax.lax.scan(add_tile, zeros, tiles)
        return HeadResult(self.state.pack((loss, shared)), self.totals.pack(total), of_inputs)

    def _differentiate(
        self,
        fixed_fields: Any,
        state: State,
        inputs: list[Array],
        values: Array | None,
        fields: Array | None,
        y: Any,
        weight: Array,
        places: Array | None,
    ) -> Any:
        model, packing = self._sgd.model, self._packing

        def score(shared: Tree, example: Any, *mode: Any) -> Array:
            packed, x, fields = example
            if packing.pools:
                return packing.pool.head(shared, packing.unpack(packed), *mode)
            [rows] = jax.vmap(packing.unpack)(packed)
            fields = constant_fields(fixed_fields) if fields is None else fields
            x = jnp.ones(len(fields), jnp.float32) if x is None else x
            return model.score(join(model.tables, shared, rows), x, fields, *mode)

        def scores_of(shared: Tree, inputs: list[Array]) -> Array:
            first = None if places is None else places[0]
            one, examples = partial(score, shared), (inputs, values, fields)
            return layers.training_scores(one, examples, weight, state.clock, first, False)

        scores, vjp = jax.vjp(scores_of, state.params, inputs)
        losses, dloss = self._sgd.loss_and_dloss(scores, y, weight)
        of_shared, (of_scalars, *of_vectors) = vjp(dloss)
        weights = jnp.expand_dims(weight, range(1, of_scalars.ndim))
        of_scalars = jnp.concatenate(  # the count's slot sums the weights
            [jnp.broadcast_to(weights, of_scalars[..., :1].shape), of_scalars[..., 1:]], -1
        )
        return (losses.sum(dtype=jnp.float32), of_shared), [of_scalars, *of_vectors]
