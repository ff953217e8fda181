"""The fused executor: the CPU kernels take all of a step, or all but the model's head."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.arrays import aligned_copy
from fmjax.errors import Unsupported
from fmjax.executors.arithmetic import Packing, arithmetic, pair_arithmetic
from fmjax.executors.split import SplitStep
from fmjax.executors.xla import xla_scores
from fmjax.kernels.layout import copy_rows, one_row
from fmjax.kernels.score import FusedScore, Scoring
from fmjax.kernels.step import FusedStep, RowStep
from fmjax.models.interface import Model, Tree, join, map_marked, split
from fmjax.rows import Dataset, Rows
from fmjax.solvers.sgd import Sgd, State


class StepMaker:
    """Makes the steps of one solver and one shape of parameters, and keeps their compiled code."""

    def __init__(self, sgd: Sgd, params: Tree) -> None:
        analysis = sgd.analyse(params)
        if analysis.obstacle:
            raise Unsupported(analysis.obstacle)
        if sgd.gradient != "autodiff":
            raise Unsupported("the gradient is by hand")
        self._sgd, self.by_row = sgd, sgd.by_row(analysis.row_state)
        self._kinds: dict[tuple[bool, bool], Any] = {}
        self._obstacle = None if sgd.model.pool else "the model does not pool"
        if sgd.model.stochastic:
            self._obstacle = "the model has dropout or batch norm"

    def make(
        self, shared: State, row: State, data: Dataset, sizes: tuple[int, int], splits: bool
    ) -> RowStep:
        """The fastest step that can be built. `sizes` are the batch size and the most threads."""
        model = self._sgd.model

        def step(whole: bool, pools: bool) -> RowStep:
            if (whole, pools) not in self._kinds:
                packing = Packing(model.pool if pools else None, row.params)
                self._kinds[whole, pools] = packing, arithmetic(self._sgd, self.by_row, packing), {}
            packing, f, built = self._kinds[whole, pools]
            make = FusedStep if whole else partial(SplitStep, self._sgd, packing)
            made: RowStep = make(shared, f, built, row, data.x, *sizes)
            made.set_data(data)
            return made

        if not self._obstacle:
            try:
                return step(whole=True, pools=True)
            except Unsupported as obstacle:
                self._obstacle = str(obstacle)
        if not splits:
            raise Unsupported(f"{self._obstacle}, and a split step would be no faster here")
        if model.pool and not model.pairs:
            with suppress(Unsupported):
                return step(whole=False, pools=True)
        return step(whole=False, pools=False)


@lru_cache(maxsize=32)
def _step_maker(sgd: Sgd, structure: Any, shapes: tuple[Any, ...]) -> StepMaker:
    return StepMaker(sgd, jax.tree.unflatten(structure, shapes))


class FusedTrainer:
    """Trains in buffers of its own; the state is copied only in and out.

    Attributes:
        reason: what runs where.
    """

    def __init__(
        self, sgd: Sgd, state: State, data: Dataset, batch_size: int, threads: int, splits: bool
    ) -> None:
        """`splits` allows a step whose head runs on XLA."""
        self._model, self._threads = sgd.model, threads
        small = map_marked(lambda a: np.asarray(a)[:1], self._model.tables, state.params)
        leaves, structure = jax.tree.flatten(small)
        shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves)
        maker = _step_maker(sgd, structure, shapes)
        self._by_row = by_row = maker.by_row
        self._data = data
        if state.opt_state is None:
            state = state._replace(opt_state=sgd.initial_on_host(state.params, by_row.opt_state))
        shared, rows = split(by_row, state._replace(owner=np.int32(0)))
        self._step = step = maker.make(shared, one_row(rows), data, (batch_size, threads), splits)
        self.load(state)
        first = jax.tree.map(lambda copies: copies[0, ...], step.shared)
        self._live: State = join(by_row, first, step.rows)
        self.reason = f"row updates on {step.threads} thread{'s' * (step.threads > 1)}"
        self._scorer = None
        if isinstance(step, FusedStep):
            self._scorer = fused_scorer(self._model, self._live.params, threads)
        else:
            self.reason += ", and the model's head on XLA"

    def score(self, x: Rows) -> np.ndarray:
        if self._scorer:
            return self._scorer(x)
        return xla_scores(self._model, jax.device_put(self.params()), x, self._threads)

    def run(self, data: Dataset, order: np.ndarray, batches: Any = None) -> np.ndarray:
        if data is not self._data:
            self._data = data
            self._step.set_data(data)
        return self._step.run(order, batches)

    def export(self) -> State:
        owner = np.zeros(self._model.features(self._live.params), np.int32)
        return jax.tree.map(aligned_copy, self._live._replace(owner=owner))

    def load(self, state: State) -> None:
        shared, rows = split(self._by_row, state._replace(owner=np.int32(0)))
        jax.tree.map(np.copyto, self._step.shared, shared)
        copy_rows(self._step.rows, jax.tree.map(np.asarray, rows), self._threads)

    def params(self) -> Tree:
        return jax.tree.map(aligned_copy, self._live.params)

    def gather(self, ids: np.ndarray) -> Tree:
        return map_marked(lambda table: table[ids], self._model.tables, self._live.params)

    def set_penalty(self, penalty: Tree) -> None:
        jax.tree.map(np.copyto, self._live.penalty, penalty)

    def state(self) -> State:
        """The final state. A large optimiser state is not copied, but stays in the buffers."""
        shared, rows = split(self._by_row, self._live)
        table_bytes, optimizer_bytes = (
            sum(a.nbytes for a in jax.tree.leaves(tree)) for tree in (rows.params, rows.opt_state)
        )
        if 2 * optimizer_bytes < table_bytes:
            rows = self._step.release(rows)
        else:
            rows = rows._replace(params=self._step.release(rows.params))
        state = join(self._by_row, jax.tree.map(np.array, shared), rows)
        owner = np.zeros(self._model.features(state.params), np.int32)
        return state._replace(params=jax.device_put(state.params, may_alias=True), owner=owner)

    def snapshot(self, features: np.ndarray) -> Callable[[], None]:
        return self._step.snapshot(features)


def fused_scorer(model: Model, params: Tree, threads: int) -> FusedScore:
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

    return Scoring(scaled_term, head, pair_arithmetic(model, lambda row: row))
