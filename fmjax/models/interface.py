"""What solvers and executors need to know about a model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.errors import InputError
from fmjax.models.forms import lookup

Tree = Any  # a pytree of arrays
Init = Callable[[Array, int, int, int], Tree]  # (key, features, fields, rank) → params
Score = Callable[..., Array]  # (params, x, fields) → a scalar


class Pool(NamedTuple):
    """A score of the form head(Σᵢ xᵢ term₁(rowᵢ), Σᵢ xᵢ² term₂(rowᵢ), …).

    The sums are products of the data with a matrix, which is what the fused executor runs.

    Attributes:
        term: one feature's rows of the tables → (term₁, term₂, …), each a pytree.
        head: (the shared parameters, the sums) → the score.
    """

    term: Callable[[Tree], tuple[Tree, ...]]
    head: Callable[..., Array]


class Pairs(NamedTuple):
    """An addition to a pool's score: Σ_{i<j} xᵢxⱼ Σ value(t[i, field j], t[j, field i]).

    Attributes:
        table: the name of t, which has a block for each feature and field.
        value: symmetric in its two blocks.
    """

    table: str
    value: Callable[[Array, Array], Array]


@dataclass(frozen=True, eq=False)
class Model:
    """A model whose parameters are tables, with one row a feature, and shared arrays.

    Attributes:
        tables: a pytree like the parameters, with True for each table.
        init: (key, features, fields, rank) → parameters.
        score: (params, x, fields) → the score of one dense row, where fields[i] is the field of
            x[i]. A sparse row is scored by gathering its rows of the tables and passing its
            values as x.
        grad: the gradient of `score` by hand, if there is one. It may leave out `fields`.
        pool: the same score as a `Pool`, if it has that form.
        pairs: what the score adds to the pool's.
        uses_fields: the score depends on `fields`.
        penalties: by a table's name, its share of the usual starting penalty.
        settled: its code will not change, so its compiled forms may be reused.
        stochastic: it has dropout or batch norm. Training then gives `score` and the pool's head
            a `Mode` as a last argument.
    """

    tables: Tree
    init: Init
    score: Score
    grad: Callable[..., Tree] | None = None
    pool: Pool | None = None
    pairs: Pairs | None = None
    uses_fields: bool = False
    penalties: Mapping[str, float] = field(default_factory=dict)
    settled: bool = False
    stochastic: bool = False

    def __eq__(self, other: object) -> bool:
        """Models that score alike share compiled code, however they start."""
        return isinstance(other, Model) and (self.score, self.grad) == (other.score, other.grad)

    def __hash__(self) -> int:
        return hash(self.score)

    def features(self, params: Tree) -> int:
        """The number of rows in each table."""
        sizes = {len(table) for table in jax.tree.leaves(split(self.tables, params)[1])}
        if len(sizes) != 1:
            raise InputError(f"the tables must have one length, not {sorted(sizes)}")
        return sizes.pop()

    def gather(self, params: Tree, ids: Array) -> Tree:
        """The parameters with each table cut down to the rows `ids`.

        Args:
            params: the model's parameters.
            ids: [m] global feature ids.

        Returns:
            Parameters with which `score` takes the m values of a sparse row.
        """
        return map_marked(lambda table: lookup(table, ids), self.tables, params)

    def current(self) -> Self:
        """A user's model under a new identity: a function that it calls may have been edited."""
        return self if self.settled else replace(self, score=partial(self.score), settled=True)


def float_type(params: Tree) -> Any:
    """That of the data for these parameters: float64 if JAX keeps any of them so, else float32."""
    kinds = (
        jax.dtypes.canonicalize_dtype(getattr(a, "dtype", np.float32))
        for a in jax.tree.leaves(params)
    )
    return np.float64 if np.dtype(np.float64) in kinds else np.float32


def bias_of(params: Tree) -> Any:
    """The parameter named w0, which adds to every score; None if there is none."""
    return params.get("w0") if isinstance(params, dict) else getattr(params, "w0", None)


def shift_bias(params: Tree, amount: float) -> Tree:
    """The parameters with `amount` added to w0."""
    if not amount:
        return params
    w0 = np.asarray(bias_of(params) + np.float32(amount))
    return params | {"w0": w0} if isinstance(params, dict) else params._replace(w0=w0)


def pooled_score(tables: Tree, pool: Pool) -> Score:
    """The score that `pool` describes."""

    def score(params: Tree, x: Array, fields: Array, *mode: Any) -> Array:
        shared, rows = split(tables, params)

        def total(degree: int, terms: Array) -> Array:
            if terms.ndim == 1:  # XLA fuses such sums into one pass over x, but not products
                return jnp.sum(x**degree * terms)
            return jnp.tensordot(x**degree, terms, 1, precision="highest")

        terms = enumerate(jax.vmap(pool.term)(rows), 1)
        sums = tuple(jax.tree.map(partial(total, d), t) for d, t in terms)
        return pool.head(shared, sums, *mode)

    return score


def paired_score(tables: Tree, pool: Pool, pairs: Pairs) -> Score:
    """The score that `pool` and `pairs` describe."""

    def score(params: Tree, x: Array, fields: Array) -> Array:
        facing = params[pairs.table][:, fields]  # [i, j]: the block of i for the field of j
        values = pairs.value(facing, facing.swapaxes(0, 1)).reshape(len(x), len(x), -1).sum(-1)
        pooled = pooled_score(tables, pool)(params, x, fields)
        return pooled + jnp.sum(jnp.triu(values * jnp.outer(x, x), 1))

    return score


def by_field(vectors: Array, fields: Array, count: int) -> Array:
    """[m, k] → [count, k]: the sum of each field's vectors."""
    return vectors if one_of_each(fields, count) else jax.ops.segment_sum(vectors, fields, count)


def one_of_each(fields: Array, count: int) -> bool:
    """Whether it is known, while tracing, that entry i is the one entry of field i."""
    return not isinstance(fields, jax.core.Tracer) and np.array_equal(fields, range(count))


def constant_fields(fields: Any) -> Array:
    """The fields of every row, as an array whose values `one_of_each` can see."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(np.asarray(fields, np.int32))


def stacked(model: Model, copies: int) -> Model:
    """Independent copies of a model, with a score each: one a class, or one a posterior draw.

    The copies lie along axis 1 of each table, so a feature is still one row, and axis 0 elsewhere.
    """

    def init(key: Array, features: int, fields: int, rank: int) -> Tree:
        each = [model.init(k, features, fields, rank) for k in jax.random.split(key, copies)]

        def stack(table: bool, *leaves: Any) -> Any:
            on_host = isinstance(leaves[0], np.ndarray)
            return (np if on_host else jnp).stack(leaves, int(table))

        return jax.tree.map(stack, model.tables, *each)

    score, pool = _vectorised(model)
    return replace(model, init=init, score=score, grad=None, pool=pool, pairs=None)


@lru_cache(maxsize=64)
def _vectorised(model: Model) -> tuple[Score, Pool | None]:
    axes, pool = jax.tree.map(int, model.tables), model.pool

    def score(params: Tree, *rest: Any) -> Array:
        return jax.vmap(lambda copy: model.score(copy, *rest), (axes,))(params)

    if pool is None or model.pairs is not None:
        return score, None

    def head(shared: Tree, sums: Any, *mode: Any) -> Array:
        return jax.vmap(lambda *copy: pool.head(*copy, *mode))(shared, sums)

    return score, Pool(jax.vmap(pool.term), head)


def taking_fields(grad: Any) -> Callable[[Tree, Array, Array], Tree]:
    """A hand gradient as a function of (params, x, fields), whether or not it has the third."""
    later = list(inspect.signature(grad).parameters.values())[2:3]
    if any(
        p.name == "fields" or (p.default is p.empty and p.kind < p.VAR_POSITIONAL) for p in later
    ):
        return grad
    return lambda params, x, fields: grad(params, x)


def map_marked(function: Callable[..., Any], marks: Tree, tree: Tree, *rest: Tree) -> Tree:
    """Map over the leaves of `tree` that are True in `marks`, and keep the others."""
    return jax.tree.map(lambda m, a, *b: function(a, *b) if m else a, marks, tree, *rest)


def split(marks: Tree, tree: Tree) -> tuple[Tree, Tree]:
    """(unmarked, marked): two trees like `tree`, each with None for the other's leaves."""
    unmarked = map_marked(lambda _: None, marks, tree)
    return unmarked, jax.tree.map(lambda m, a: a if m else None, marks, tree)


def join(marks: Tree, unmarked: Tree, marked: Tree) -> Tree:
    """The inverse of `split`."""
    return map_marked(lambda _, a: a, marks, unmarked, marked)
