"""Mini-batch gradient descent with any optax transformation, updating only the rows in the batch.

A step descends Σᵣ weightᵣ (lossᵣ + ½ Σ_{i in row r} λᵢ/countᵢ ‖θᵢ‖²), summed over the batch. Over
an epoch that adds up to Σᵣ weightᵣ lossᵣ + ½ Σᵢ λᵢ‖θᵢ‖².
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fmjax.errors import InputError
from fmjax.losses import Loss
from fmjax.models import layers
from fmjax.models.checking import check_hand_gradient
from fmjax.models.fm import FM
from fmjax.models.interface import Model, Tree, float_type, join, map_marked, split, taking_fields
from fmjax.rows import Batch
from fmjax.solvers import rowwise

Gradient = Literal["autodiff", "hand"] | Callable[..., Tree]
Updates = Literal["auto", "rows", "dense"]


class State(NamedTuple):
    """Everything that a step reads and changes.

    Attributes:
        params: the model's parameters.
        opt_state: the optax state.
        penalty: for each table, [n] values of λᵢ/countᵢ.
        owner: [n] scratch space, with which a step finds distinct ids without sorting.
        clock: for a model with dropout or batch norm, the count of steps, from which keys follow.
    """

    params: Tree
    opt_state: optax.OptState
    penalty: Tree
    owner: Tree
    clock: Any = None


class Exchange:
    """What a step shares with other devices. On one device, nothing."""

    def gather(self, model: Model, params: Tree, ids: Array) -> Tree:
        return model.gather(params, ids)

    def total(self, tree: Tree) -> Tree:
        return tree

    def first_row(self, rows: int) -> Any:
        """The place in the whole batch of the first of this device's `rows`."""
        return 0

    def entries(self, ids: Array, per_entry: Tree, rows: int) -> tuple[Array, Tree]:
        """Those of the whole batch, with each id as one of this device's rows, or past them."""
        return ids, per_entry


ALONE = Exchange()


class Solver(NamedTuple):
    """`init(params, l2, counts, seed)` → state; `step(state, batch)` → (state, summed loss)."""

    init: Callable[..., State]
    step: Callable[[State, Batch], tuple[State, Array]]


def optax_solver(
    optimizer: optax.GradientTransformation,
    loss: Loss,
    *,
    model: Model = FM,
    gradient: Gradient = "autodiff",
    updates: Updates = "auto",
) -> Solver:
    """Make a gradient-descent solver from an optax optimiser and a loss.

    Args:
        optimizer: any optax transformation. It is given the gradient summed over the batch.
        loss: (score, target) → a scalar, for one example.
        model: what is trained.
        gradient: of the score: by "autodiff", the model's own by "hand", or a function of
            (params, x) or (params, x, fields), such as `grad_dense`. `init` refuses a wrong one.
        updates: "rows" applies the optimiser to the batch's features only, and "dense" to all.
            They are equal for SGD and Adagrad. With momentum or decay, "rows" is the lazy variant,
            where an absent feature stands still. "auto" takes rows unless the optimiser couples
            them.

    Returns:
        A pair of pure functions. `init(params, l2, counts)` gives the state, and its last two
        arguments are optional. `step(state, batch)` gives the next state and the batch's loss. You
        can jit `step` with its state donated, or scan it.

    Examples:
        >>> init, step = fmjax.optax_solver(optax.adagrad(0.1), fmjax.losses.logistic)
        >>> state = init(fmjax.init(jax.random.key(0), features=7, rank=2))
        >>> batch = fmjax.Batch(jnp.array([[0, 3]]), None, jnp.ones(1))
        >>> round(float(jax.jit(step)(state, batch)[1]), 2)
        0.69
    """
    sgd = Sgd(optimizer, loss, model, gradient, updates)
    return Solver(sgd.init, lambda state, batch: sgd.step(state, batch))


@dataclass(frozen=True, eq=False)
class Sgd:
    """The choices of `optax_solver`, and the arithmetic that both executors share.

    Two are equal, and so share compiled code, only if all of their code is this package's, or
    wrapped by it for one fit. A user's function may call another that has since been edited.
    """

    optimizer: optax.GradientTransformation
    loss: Loss
    model: Model = FM
    gradient: Gradient = "autodiff"
    updates: Updates = "auto"

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise InputError(f"{self.optimizer!r} is not an optax transformation")
        if self.updates not in ("auto", "rows", "dense"):
            raise InputError(f"updates must be 'auto', 'rows' or 'dense', not {self.updates!r}")
        if self.gradient not in ("autodiff", "hand") and not callable(self.gradient):
            raise InputError(
                f"gradient must be 'autodiff', 'hand' or a function, not {self.gradient!r}"
            )
        if self.gradient == "hand" and self.model.grad is None:
            raise InputError("this model has no hand gradient; use gradient='autodiff'")
        if self.gradient != "autodiff" and self.model.stochastic:
            raise InputError("dropout and batch norm need gradient='autodiff'")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sgd) and self._code() == other._code()

    def __hash__(self) -> int:
        return hash(self._code())

    def _code(self) -> Any:
        functions = self.optimizer.update, self.loss
        ours = all(str(getattr(f, "__module__", "")).startswith("fmjax.") for f in functions)
        if ours and self.model.settled and isinstance(self.gradient, str):
            return type(self), *functions, self.model, self.gradient, self.updates
        return id(self)

    def init(self, params: Tree, l2: Tree = 0.0, counts: Any = None, seed: int = 0) -> State:
        """Start from `params`.

        Args:
            params: the model's parameters.
            l2: λ: a number, or a pytree like the parameters with a number or [n] for each table.
            counts: [n], the total weight of the training rows that hold each feature. Without
                it, λ is paid at every occurrence instead of once an epoch.
            seed: of dropout.
        """
        self.check_gradient(params)
        features = self.model.features(params)
        counts = jnp.ones(features) if counts is None else counts
        penalty = self.penalty(l2, counts, float_type(params))
        params, penalty = jax.tree.map(jnp.asarray, (params, penalty))
        owner = jnp.zeros(features, jnp.int32)
        return State(params, self.optimizer.init(params), penalty, owner, self.first_clock(seed))

    def first_clock(self, seed: int) -> Any:
        return layers.first_clock(seed) if self.model.stochastic else None

    def check_gradient(self, params: Tree, fields: int = 2) -> None:
        """Raise InputError if a hand gradient differs from autodiff on rows of so many fields."""
        if self.gradient != "autodiff":
            check_hand_gradient(self.model, self._by_hand, params, fields)

    @property
    def _by_hand(self) -> Callable[..., Tree]:
        return taking_fields(self.model.grad if self.gradient == "hand" else self.gradient)

    def penalty(self, l2: Tree, counts: Any, dtype: Any = np.float32) -> Tree:
        """λᵢ/countᵢ for each table. NumPy arrays stay on the host."""
        tables = self.model.tables
        if isinstance(l2, jax.Array | np.ndarray) or np.isscalar(l2):
            l2 = jax.tree.map(lambda _: l2, tables)
        occurs = (counts + (counts == 0)).astype(dtype)
        return jax.tree.map(lambda t, a: (a / occurs).astype(dtype) if t else None, tables, l2)

    def analyse(self, params: Tree) -> rowwise.Analysis:
        """How the optimiser's state follows the rows, or why the updates are dense."""
        if self.updates == "dense":
            return rowwise.Analysis(None, "dense updates were asked for")
        found = rowwise.analyse(self.optimizer, self.model.tables, params)
        if found.obstacle and self.updates == "rows":
            raise InputError(f"updates='rows' is impossible: {found.obstacle}")
        return found

    def initial_on_host(self, params: Tree, row_state: Tree) -> Any:
        """`optimizer.init(params)`. Rows nearly always start alike, and then two tell for all."""
        if row_state is None:
            return self.optimizer.init(params)

        def two_rows(table: Any) -> np.ndarray:
            return np.stack([np.full(table.shape[1:], x, table.dtype) for x in (0.25, -3)])

        state = jax.device_get(self.optimizer.init(map_marked(two_rows, self.model.tables, params)))
        if any((a[0] != a[1]).any() for a in jax.tree.leaves(split(row_state, state)[1])):
            return self.optimizer.init(params)
        rows = self.model.features(params)
        return map_marked(lambda a: np.broadcast_to(a[0], (rows, *a.shape[1:])), row_state, state)

    def step(
        self, state: State, batch: Batch | Sequence[Batch], exchange: Exchange = ALONE
    ) -> tuple[State, Array]:
        """One update from a batch, which may come as a list of blocks of different widths."""
        blocks = [complete(b) for b in ([batch] if isinstance(batch, Batch) else batch)]
        *summed, rows = self.gradients(state, blocks, exchange)
        loss, grad_shared = exchange.total(summed)
        if blocks[0].ids is None:
            dense = jax.tree.map(lambda *gs: sum(gs), *rows), sum(b.weight.sum() for b in blocks)
            return self.update(state, grad_shared, *exchange.total(dense)), loss

        features = len(state.owner)
        ids = _entries(*(b.ids for b in blocks))
        weight = _entries(*(b.weight[:, None] * (b.values != 0) for b in blocks))
        ids, per_entry = exchange.entries(ids, (jax.tree.map(_entries, *rows), weight), features)
        ids = jnp.where(per_entry[1] > 0, ids, features)  # past the table, so writes are dropped
        marks = self.analyse(state.params)
        if marks.obstacle:
            totals = jax.tree.map(lambda g: jax.ops.segment_sum(g, ids, features), per_entry)
            return self.update(state, grad_shared, *totals), loss

        # Of the entries that hold a feature, one wins this write, and collects for them all.
        entry = jnp.arange(len(ids), dtype=jnp.int32)
        owner = state.owner.at[ids].set(entry, mode="drop")
        collector = owner.at[ids].get(mode="fill", fill_value=len(ids))
        totals = _segment_sums(per_entry, collector)
        distinct = jnp.where(collector == entry, ids, features)
        by_row = self.by_row(marks.row_state)
        rows_state = map_marked(lambda a: a.at[distinct].get(mode="clip"), by_row, state)
        new = self.update(rows_state, grad_shared, *totals)
        written = jax.tree.map(
            lambda m, old, a: old.at[distinct].set(a, mode="drop") if m else a,
            by_row[:2],
            state[:2],
            new[:2],
        )
        return State._make([*written, state.penalty, owner, new.clock]), loss

    def by_row(self, row_state: Tree) -> State:
        """A `State` of flags: True for the leaves that have a row for each feature."""
        tables = self.model.tables
        clock = False if self.model.stochastic else None
        return State(tables, row_state, split(tables, tables)[1], False, clock)

    def update(self, state: State, grad_shared: Tree, grad_rows: Tree, weight: Array) -> State:
        """Add the penalty's gradient for rows that occur with `weight`, and apply the optimiser."""

        def penalised(g: Array, table: Array, penalty: Array) -> Array:
            return g + jnp.expand_dims(weight * penalty, range(1, g.ndim)).astype(g.dtype) * table

        tables = self.model.tables
        grad_rows = jax.tree.map(
            penalised, grad_rows, split(tables, state.params)[1], state.penalty
        )
        grads = join(tables, grad_shared, grad_rows)
        try:
            change, opt_state = self.optimizer.update(
                layers.without_moments(grads), state.opt_state, state.params
            )
        except TypeError as error:
            if "required keyword-only" not in str(error):
                raise
            raise InputError(
                f"the optimizer may use only gradients and parameters: {error}"
            ) from None
        except IndexError as error:  # optax.sm3, for one, takes no scalars
            shapes = ", ".join(str(list(leaf.shape)) for leaf in jax.tree.leaves(grads))
            raise InputError(
                f"the optimizer fails on parameters of the shapes {shapes} ({error}); "
                "optax.partition can give the scalar bias another one"
            ) from None
        params = optax.apply_updates(state.params, change)
        params = layers.with_new_moments(params, state.params, grads)
        clock = None if state.clock is None else state.clock + 1
        return state._replace(params=params, opt_state=opt_state, clock=clock)

    def loss_and_dloss(self, scores: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        """Each example's weighted loss, and its derivative by the score; 0 at weight 0."""

        def one(score: Array, y: Array, weight: Array) -> Any:
            both = jax.value_and_grad(self.loss)(score, y)
            return tuple(jnp.where(weight > 0, weight.astype(a.dtype) * a, 0) for a in both)

        return jax.vmap(one)(scores, y, weight)

    def gradients(self, state: State, blocks: list[Batch], exchange: Exchange) -> tuple[Any, ...]:
        """The loss, the shared gradient, and for each block that of the tables or its entries."""
        firsts = np.cumsum([0, *(len(block.weight) for block in blocks)]).tolist()
        each = (
            self._gradient(state, block, exchange, exchange.first_row(firsts[-1]) + first)
            for block, first in zip(blocks, firsts, strict=False)
        )
        losses, shared, rows = zip(*each, strict=True)
        return sum(losses), jax.tree.map(lambda *gs: sum(gs), *shared), rows

    def _gradient(self, state: State, batch: Batch, exchange: Exchange, first: Any) -> Any:
        """(the loss, the shared gradient, that of the tables). `first` is the block's place."""
        model, tables, params = self.model, self.model.tables, state.params
        gathered = batch.ids is not None
        local = exchange.gather(model, params, batch.ids) if gathered else params
        axes = jax.tree.map(lambda table: 0 if table and gathered else None, tables)
        per_row = jax.tree.map(lambda table: table and gathered, tables)

        def scores_of(local: Tree) -> Array:
            common, own = split(per_row, local)

            def score(row: Any, *mode: Any) -> Array:
                return model.score(join(per_row, common, row[0]), *row[1:], *mode)

            rows, ghosts = (own, batch.values, batch.fields), layers.normalizes(tables)
            return layers.training_scores(score, rows, batch.weight, state.clock, first, ghosts)

        scores, vjp = jax.vjp(scores_of, local)
        losses, dloss = self.loss_and_dloss(scores, batch.y, batch.weight)
        if self.gradient == "autodiff":
            return losses.sum(), *split(tables, vjp(dloss)[0])

        def chain(table: bool, g: Array) -> Array:
            g = jnp.expand_dims(dloss, range(1, g.ndim)) * g
            return g if table and gathered else g.sum(0)

        each = jax.vmap(self._by_hand, (axes, 0, 0))(local, batch.values, batch.fields)
        grads = jax.tree.map(chain, tables, each)
        return losses.sum(), *split(tables, grads)


def complete(batch: Batch) -> Batch:
    """The batch with its defaults written out."""
    ids, values, y, weight, fields = jax.tree.map(jnp.asarray, batch)
    values = jnp.ones(ids.shape, jnp.float32) if values is None else values
    weight = jnp.ones(len(values), jnp.float32) if weight is None else weight
    fields = jnp.indices(values.shape)[1] if fields is None else fields
    return Batch(ids, values, y, weight, fields)


def _entries(*blocks: Array) -> Array:
    """[rows, m, …] blocks as one [entries, …] array."""
    return jnp.concatenate([block.reshape(-1, *block.shape[2:]) for block in blocks])


def _segment_sums(per_entry: Tree, segments: Array) -> Tree:
    """Of every leaf, in one scatter: on a GPU each scatter queues at the common features."""
    leaves, structure = jax.tree.flatten(per_entry)
    flat = [leaf.reshape(len(segments), -1) for leaf in leaves]
    totals = jax.ops.segment_sum(jnp.concatenate(flat, 1), segments, len(segments))
    parts = jnp.split(totals, np.cumsum([a.shape[1] for a in flat])[:-1], 1)
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(structure, [p.reshape(a.shape).astype(a.dtype) for p, a in pairs])
