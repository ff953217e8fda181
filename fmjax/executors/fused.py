"""The fused executor: a solver's arithmetic, cut into the pieces that the CPU kernels call."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.arrays import aligned_copy
from fmjax.errors import Unsupported
from fmjax.kernels.layout import one_row
from fmjax.kernels.lowering import trace
from fmjax.kernels.pairs import PairArithmetic
from fmjax.kernels.score import FusedScore, Scoring
from fmjax.kernels.skeleton import Arithmetic
from fmjax.kernels.step import FusedStep
from fmjax.models.interface import Model, Tree, join, map_marked, split
from fmjax.rows import Dataset, Rows
from fmjax.solvers.sgd import Sgd, State


class Packing:
    """A pool whose terms are a list of vectors. All scalars share the first, with a count of 1.

    Summing the terms is most of the work, and costs one instruction for each vector.
    """

    def __init__(self, model: Model, row: Tree) -> None:
        assert model.pool is not None
        self.pool = model.pool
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


def _stack(*scalars: Any) -> Array:
    return jnp.concatenate([jnp.asarray(x, jnp.float32)[None] for x in scalars])


def arithmetic(sgd: Sgd, by_row: State, packing: Packing) -> Arithmetic:
    """The step of `descent`, on a `State` split into one feature's row and the shared rest."""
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
        if pairs := sgd.model.pairs:
            grad_row[pairs.table] = of_blocks
        return update(shared, row, shared.params, grad_row, of_terms[0][0])[1]

    return Arithmetic(
        term=lambda row: packing.term(row.params),
        powers=packing.powers,
        head=lambda shared, sums: head(shared.params, packing.unpack(sums)),
        loss=sgd.loss_and_dloss,
        vjp=vjp,
        update_row=update_row,
        update_shared=lambda shared, row, grad: update(shared, row, grad, row.params, 0.0)[0],
        pairs=_pair_arithmetic(sgd.model, lambda row: row.params),
    )


def _pair_arithmetic(model: Model, params_of: Callable[[Any], Tree]) -> PairArithmetic | None:
    if model.pairs is None:
        return None
    name, value = model.pairs
    slope = jax.grad(lambda a, b: value(a, b).sum())
    return PairArithmetic(lambda row: params_of(row)[name], value, slope)


class FusedPlan(NamedTuple):
    """A step cut up for the kernels, and those that have been built for it."""

    by_row: State
    arithmetic: Arithmetic
    kernels: dict[Any, Any]


@lru_cache(maxsize=32)
def _plan(sgd: Sgd, structure: Any, shapes: tuple[Any, ...]) -> FusedPlan:
    params = jax.tree.unflatten(structure, shapes)
    analysis = sgd.analyse(params)
    if analysis.obstacle:
        raise Unsupported(analysis.obstacle)
    if sgd.gradient != "autodiff":
        raise Unsupported("the gradient is by hand")
    by_row = sgd.by_row(analysis.row_state)
    row = one_row(split(sgd.model.tables, params)[1])
    return FusedPlan(by_row, arithmetic(sgd, by_row, Packing(sgd.model, row)), {})


class FusedTrainer:
    """Trains in buffers of its own; the state is copied only in and out."""

    def __init__(
        self, sgd: Sgd, state: State, data: Dataset, batch_size: int, threads: int
    ) -> None:
        self._model = sgd.model
        small = map_marked(lambda a: np.asarray(a)[:1], self._model.tables, state.params)
        leaves, structure = jax.tree.flatten(small)
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves)
        by_row, f, kernels = _plan(sgd, structure, shapes)
        if state.opt_state is None:
            state = state._replace(opt_state=sgd.initial_on_host(state.params, by_row.opt_state))
        shared, rows = split(by_row, state._replace(owner=np.int32(0)))
        self._step = FusedStep(shared, f, kernels, one_row(rows), data.x, batch_size, threads)
        self._step.set_data(data)
        self.threads, self._by_row, self._data = self._step.threads, by_row, data
        self.load(state)
        first = jax.tree.map(lambda copies: copies[0, ...], self._step.shared)
        self._live: State = join(by_row, first, self._step.rows)
        self.score = fused_scorer(self._model, self._live.params, threads)

    def run(self, data: Dataset, order: np.ndarray, batches: Any = None) -> np.ndarray:
        if data is not self._data:
            self._data = data
            self._step.set_data(data)
        return self._step.run(order, batches)

    def export(self) -> State:
        owner = np.zeros(self._model.features(self._live.params), np.int32)
        return jax.tree.map(aligned_copy, self._live._replace(owner=owner))

    def load(self, state: State) -> None:
        parts = split(self._by_row, state._replace(owner=np.int32(0)))
        jax.tree.map(np.copyto, (self._step.shared, self._step.rows), parts)

    def params(self) -> Tree:
        copies = jax.tree.map(aligned_copy, self._live.params)
        return jax.device_put(copies, may_alias=True)

    def gather(self, ids: np.ndarray) -> Tree:
        return map_marked(lambda table: table[ids], self._model.tables, self._live.params)

    def set_penalty(self, penalty: Tree) -> None:
        jax.tree.map(np.copyto, self._live.penalty, penalty)

    def state(self) -> State:
        shared, rows = split(self._by_row, self._live)
        state = join(self._by_row, jax.tree.map(np.array, shared), self._step.release(rows))
        owner = np.zeros(self._model.features(state.params), np.int32)
        return state._replace(params=jax.device_put(state.params, may_alias=True), owner=owner)

    def snapshot(self, features: np.ndarray) -> Callable[[], None]:
        return self._step.snapshot(features)


def fused_scorer(model: Model, params: Tree, threads: int) -> Callable[[Rows], np.ndarray]:
    """Scores rows straight from NumPy parameters, which it does not copy."""
    return FusedScore(_scoring(model), *split(model.tables, params), threads)


@lru_cache(maxsize=32)
def _scoring(model: Model) -> Scoring:
    assert model.pool is not None
    term, head = model.pool

    def scaled_term(row: Tree, x: Array | None) -> Tree:
        if x is None:
            return term(row)
        return tuple(
            jax.tree.map(partial(jnp.multiply, x**d), t) for d, t in enumerate(term(row), 1)
        )

    return Scoring(scaled_term, head, _pair_arithmetic(model, lambda row: row))
