"""A model as a ranker, whose score is the product of a query's vector and an item's.

A ranker's score is the sum, over the item's entries, of what each adds to the model's score of the
query alone. Where the model is linear in an entry's row of the tables, that is the product of
∂score/∂row with x · row. The derivative depends only on the query and the entry's field, so it is
the query's vector.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.errors import InputError
from fmjax.models.checking import random_row
from fmjax.models.fm import FM
from fmjax.models.interface import Model, Tree, join, split


class Sides(NamedTuple):
    """Each method takes one row, as a `Model`'s score does, and gives a vector of one length.

    Attributes:
        item_fields: the fields that an item's entries may have.
    """

    model: Model
    item_fields: tuple[int, ...]

    def query(self, params: Tree, x: Any, fields: Any) -> Array:
        shared, rows = split(self.model.tables, params)
        probes = np.array(self._blocks, np.int32)
        x, fields = jnp.append(x, jnp.ones(len(probes), x.dtype)), jnp.append(fields, probes)

        def score(added: Tree) -> Array:
            longer = jax.tree.map(lambda *both: jnp.concatenate(both), rows, added)
            return self.model.score(join(self.model.tables, shared, longer), x, fields)

        zeros = jax.tree.map(lambda t: jnp.zeros((len(probes), *t.shape[1:]), t.dtype), rows)
        return _flat(jax.grad(score)(zeros))

    def item(self, params: Tree, x: Any, fields: Any) -> Array:
        shares = x[None]
        if len(self._blocks) > 1:
            shares = shares * (np.array(self._blocks)[:, None] == fields[None])
        rows = split(self.model.tables, params)[1]
        return _flat(jax.tree.map(lambda t: jnp.tensordot(shares, t, 1, precision="highest"), rows))

    def weight_count(self, params: Tree) -> int:
        """How many numbers at the end of a vector stand for linear weights, and not for factors."""
        tables = jax.tree.leaves(split(self.model.tables, params)[1])
        return len(self._blocks) * sum(np.ndim(table) == 1 for table in tables)

    @property
    def _blocks(self) -> tuple[int, ...]:
        """The fields with a part of the vector each. One serves all, if fields do not matter."""
        return self.item_fields if self.model.uses_fields else self.item_fields[:1]


def _flat(tables: Tree) -> Array:
    ordered = sorted(jax.tree.leaves(tables), key=lambda table: table.ndim == 1)
    return jnp.concatenate([table.ravel() for table in ordered])


def check_ranks(model: Model, name: str) -> None:
    """Raise InputError unless the model's score is linear in an entry's row, as `Sides` needs."""
    if model == FM:  # spares the usual ranker a compilation
        return
    rng = np.random.default_rng(0)
    params, x, fields = random_row(rng, model, model.init(jax.random.key(0), 1, 3, 4), 3)
    is_item = np.arange(len(x)) == len(x) - 1
    fields = np.where(is_item, 2, fields % 2)

    def both_ways(params: Tree, x: Array) -> tuple[Array, Array]:
        sides, of_query = Sides(model, (2,)), x * ~is_item
        product = sides.query(params, of_query, fields) @ sides.item(params, x * is_item, fields)
        return product, model.score(params, x, fields) - model.score(params, of_query, fields)

    with jax.enable_x64(True):
        product, added = jax.device_get(jax.jit(both_ways)(params, x))
    is_linear = np.isclose(product, added, 1e-4)
    if model.stochastic or not is_linear:
        cause = "has dropout or batch norm" if is_linear else "is not linear in an item's vector"
        raise InputError(
            f"the model {name} cannot rank: it {cause}, so its score is no product of a query's "
            "vector and an item's, which shared negatives and exact top-k need. Train it as a "
            "classifier, on rows with negatives"
        )
