"""A solver's arithmetic, cut into the pieces that the CPU kernels call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fmjax.errors import Unsupported
from fmjax.kernels.lowering import trace
from fmjax.kernels.pairs import PairArithmetic
from fmjax.kernels.skeleton import Arithmetic
from fmjax.models.interface import Model, Pool, Tree, join, map_marked, split
from fmjax.solvers.sgd import Sgd, State


class Packing:
    """A feature's terms as a list of vectors. All scalars share the first, with a count of 1.

    Summing the terms is most of the work, and costs one instruction for each vector. Without a
    pool, a feature's one term is its row.
    """

    def __init__(self, pool: Pool | None, row: Tree) -> None:
        self.pools = pool is not None
        self.pool = pool or Pool(lambda row: (row,), _no_head)
        terms = trace(self.pool.term, [row])[1]
        self.leaves, self.structure = jax.tree.flatten(terms)
        degrees = [d for d, term in enumerate(terms, 1) for _ in jax.tree.leaves(term)]
        self.scalars = {i: d for i, d in enumerate(degrees) if not self.leaves[i].shape}
        self.vectors = {i: d for i, d in enumerate(degrees) if self.leaves[i].shape}

    def term(self, row: Tree) -> list[Array]:
        return self.pack(1, self.pool.term(row))

    def powers(self, x: Array) -> list[Array]:
        scalars = _stack(1, *(x**d for d in self.scalars.values()))
        return [scalars, *(x**d for d in self.vectors.values())]

    def unpack(self, sums: list[Array]) -> Tree:
        found = dict(zip(self.vectors, sums[1:], strict=True))
        found |= {i: sums[0][at] for at, i in enumerate(self.scalars, 1)}
        return jax.tree.unflatten(self.structure, [found[i] for i in sorted(found)])

    def pack(self, count: Any, terms: Tree) -> list[Array]:
        leaves = jax.tree.leaves(terms)
        scalars = (leaves[i] for i in self.scalars)
        return [_stack(count, *scalars), *(leaves[i] for i in self.vectors)]


def _no_head(shared: Tree, sums: Any) -> Array:
    raise Unsupported("the model does not pool")


def _stack(*scalars: Any) -> Array:
    return jnp.concatenate([jnp.asarray(x, jnp.float32)[None] for x in scalars])


def arithmetic(sgd: Sgd, by_row: State, packing: Packing) -> Arithmetic:
    """The step of `sgd`, on a `State` split into one feature's row and the shared rest."""
    term, head = packing.pool

    def vjp(shared: State, sums: list[Array], slope: Array, weight: Array) -> Any:
        of_shared, of_sums = jax.vjp(head, shared.params, packing.unpack(sums))[1](slope)
        return of_shared, packing.pack(weight, of_sums)  # the count's slot sums the weights

    def update(shared: State, row: State, grad_shared: Tree, grad_row: Tree, weight: Any) -> Any:
        # The optimiser sees tables of one row, in case it looks at the number of axes.
        state = map_marked(lambda a: a[None], by_row, join(by_row, shared, row))
        grad_rows = jax.tree.map(lambda g: g[None], grad_row)
        new = sgd.update(state, grad_shared, grad_rows, weight)
        return split(by_row, map_marked(lambda a: a[0], by_row, new))

    def update_row(
        shared: State, row: State, of_terms: list[Array], of_blocks: Any = None
    ) -> State:
        [grad_row] = jax.vjp(term, row.params)[1](packing.unpack(of_terms))
        if sgd.model.pairs and of_blocks is not None:
            grad_row[sgd.model.pairs.table] = of_blocks
        return update(shared, row, shared.params, grad_row, of_terms[0][0])[1]

    return Arithmetic(
        term=lambda row: packing.term(row.params),
        powers=packing.powers,
        head=lambda shared, sums: head(shared.params, packing.unpack(sums)),
        loss=sgd.loss_and_dloss,
        vjp=vjp,
        update_row=update_row,
        update_shared=lambda shared, row, grad: update(shared, row, grad, row.params, 0.0)[0],
        pairs=pair_arithmetic(sgd.model, lambda row: row.params),
    )


def pair_arithmetic(model: Model, params_of: Callable[[Any], Tree]) -> PairArithmetic | None:
    if model.pairs is None:
        return None
    name, value = model.pairs
    slope = jax.grad(lambda a, b: value(a, b).sum())
    return PairArithmetic(lambda row: params_of(row)[name], value, slope)
