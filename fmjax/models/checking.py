"""Check a gradient three ways: by hand, by autodiff, and by finite differences."""

from collections.abc import Callable
from dataclasses import dataclass
from textwrap import dedent
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fmjax.errors import InputError
from fmjax.markup import format_table
from fmjax.models import forms, gradients
from fmjax.models.interface import Model, Tree, taking_fields
from fmjax.models.layers import without_moments

MAX_DIFFERENCES = 256  # for each leaf; a larger one gets a sample
DIFFERENCE_TOLERANCE = 1e-5
TRAINING_TOLERANCE = 1e-4  # loose enough for a hand gradient that holds float32 constants


class Comparison(NamedTuple):
    """The largest differences in one leaf, as shares of its largest gradient."""

    function: str
    leaf: str
    hand_vs_autodiff: float
    hand_vs_numeric: float
    autodiff_vs_numeric: float
    passed: bool


@dataclass(frozen=True)
class GradientReport:
    """The comparisons. It prints as a table, and is true if all passed."""

    rows: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(row.passed for row in self.rows)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        table = [("function", "leaf", "hand-autodiff", "hand-numeric", "autodiff-numeric", "")]
        for name, leaf, *errors, passed in self.rows:
            a, b, c = ("-" if e is None else f"{e:.1e}" for e in errors)
            table.append((name, leaf, a, b, c, "ok" if passed else "WRONG"))
        return dedent(format_table(table))


class GradientError(AssertionError):
    """A gradient is wrong. `report` holds the comparisons."""

    def __init__(self, report: GradientReport) -> None:
        wrong = ", ".join(f"{row.function} {row.leaf}" for row in report.rows if not row.passed)
        super().__init__(f"the gradients disagree: {wrong}")
        self.report = report


def check_gradients(
    function: Callable[..., Any] | Model | None = None,
    gradient: Callable[..., Tree] | None = None,
    params: Tree = None,
    *args: Any,
    tolerance: float = 1e-9,
    seed: int = 0,
    verbose: bool = True,
) -> GradientReport:
    """Compare `gradient(params, *args)` with `jax.grad(function)` and with central differences.

    It computes in float64 whatever JAX's settings are, and leaves them unchanged. With no
    arguments it checks the four forms of the FM.

    Args:
        function: `(params, *args)` → a scalar. Or a `Model` alone, whose score and hand gradient
            are checked on random parameters, and on a row with two entries in one field.
        gradient: `(params, *args)` → a pytree like `params`; None checks autodiff alone.
        params: any pytree of floats.
        args: further arguments of both functions.
        tolerance: for hand against autodiff. Finite differences get at least 1e-5.
        seed: for the built-in example, and for sampling the entries of a large leaf.
        verbose: print the table.

    Returns:
        The comparisons, which print as a table.

    Raises:
        GradientError: if any two disagree.
    """
    rng = np.random.default_rng(seed)
    if isinstance(function, Model):
        model, function = function, function.score
        like = model.init(jax.random.key(seed), 4, 3, 4) if params is None else params
        params, *args = random_row(rng, model, like, 3)  # type: ignore[assignment]
        gradient = (by_hand := gradient or model.grad) and taking_fields(by_hand)
    if (function is None) != (params is None) or (gradient and not function):
        raise InputError("give check_gradients a function, its gradient and params, or nothing")
    cases = _fm_cases(rng) if function is None else [(function, gradient, params, *args)]
    with jax.enable_x64(True):
        report = GradientReport([row for case in cases for row in _check(rng, tolerance, *case)])
    if verbose:
        print(report)
    if not report:
        raise GradientError(report)
    return report


def check_hand_gradient(model: Model, gradient: Any, params: Tree, fields: int) -> None:
    """Raise InputError if it differs from autodiff on a random row. `params` gives only shapes."""
    params, *row = random_row(np.random.default_rng(0), model, params, fields)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        hand, auto = jax.jit(lambda *a: (gradient(*a), jax.grad(model.score)(*a)))(params, *row)
        named, structure = jax.tree.flatten_with_path(jax.device_get(auto))
        hand = jax.device_get(_like(hand, structure, jax.tree.leaves(params)))
    for (path, a), h in zip(named, hand, strict=True):
        if not (gap := np.max(abs(h - a)) / max(np.max(abs(a)), 1e-6)) <= TRAINING_TOLERANCE:
            raise InputError(
                f"the hand gradient of {_leaf_name(path)} differs from autodiff by {gap:.1e} of "
                "its size; fmjax.check_gradients shows more"
            )


def random_row(rng: np.random.Generator, model: Model, like: Tree, fields: int) -> Any:
    """(params, x, fields) of one row, in which the first field has two entries."""
    owners = np.append(0, np.linspace(0, fields - 1, 11).round().astype(np.int32))

    def drawn(is_table: bool, leaf: Any) -> np.ndarray:
        shape = np.shape(leaf)
        return rng.normal(0, 0.5, (len(owners), *shape[1:]) if is_table else shape)

    params = without_moments(jax.tree.map(drawn, model.tables, like), lambda a: 1 + abs(a))
    return params, rng.uniform(0.5, 1.5, len(owners)), owners


def _leaf_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "params"


def _fm_cases(rng: np.random.Generator) -> list[tuple[Any, ...]]:
    params = forms.Params._make(rng.normal(size=shape) for shape in [(), (12,), (12, 4)])
    x = rng.normal(size=12)
    ids = rng.permutation(12)[:5]
    values = rng.normal(size=5)
    return [
        (forms.score_pairwise, gradients.grad_pairwise, params, x),
        (forms.score_dense, gradients.grad_dense, params, x),
        (forms.score_fields, gradients.grad_fields, params, ids),
        (forms.score_sparse, gradients.grad_sparse, params, ids, values),
    ]


def _check(
    rng: np.random.Generator, tolerance: float, f: Any, gradient: Any, params: Tree, *args: Any
) -> list[Comparison]:
    params = jax.tree.map(lambda a: jnp.asarray(a, jnp.float64), params)
    args = jax.tree.map(_widen, args)
    named, structure = jax.tree.flatten_with_path(params)
    compiled = _compiled(f, params, args)
    leaves = [leaf for _, leaf in named]
    value = f(params, *args)
    if np.shape(value):
        raise InputError(f"the function must return a scalar, not shape {np.shape(value)}")
    auto = jax.tree.leaves(jax.grad(f)(params, *args))
    hand = auto if gradient is None else _like(gradient(params, *args), structure, leaves)

    def difference(index: int, at: int) -> float:
        def moved(step: float) -> float:
            leaf = np.array(leaves[index])
            leaf.flat[at] += step
            changed = [*leaves[:index], jnp.asarray(leaf), *leaves[index + 1 :]]
            return float(compiled(jax.tree.unflatten(structure, changed)))

        step = 1e-6 * max(1.0, abs(float(np.asarray(leaves[index]).flat[at])))
        return (moved(step) - moved(-step)) / (2 * step)

    rows = []
    for index, (path, _) in enumerate(named):
        h, a = np.ravel(hand[index]), np.ravel(auto[index])
        # Entries with a gradient first: most of an embedding table has none.
        at = np.argsort(rng.random(len(a)) + (a == 0))[:MAX_DIFFERENCES]
        numeric = np.array([difference(index, i) for i in at])
        scale = float(np.abs([h, a]).max(initial=1e-300))
        noisy = max(scale, 1e-3 * abs(float(value)), 1e-6)  # differences cannot see below this
        errors: list[Any] = [
            float(abs(gap).max(initial=0) / size)
            for gap, size in [
                (h - a, max(scale, 1e-3 * noisy)),
                (h[at] - numeric, noisy),
                (a[at] - numeric, noisy),
            ]
        ]
        loose = max(tolerance, DIFFERENCE_TOLERANCE)
        passed = errors[0] <= tolerance and errors[1] <= loose and errors[2] <= loose
        if gradient is None:
            errors[:2] = None, None
        label = getattr(f, "__name__", "function")
        rows.append(Comparison._make([label, _leaf_name(path), *errors, passed]))
    return rows


def _compiled(f: Any, params: Tree, args: Any) -> Callable[[Tree], Any]:
    """The function of the parameters alone, jitted if it can be: it is called many times."""

    def plain(params: Tree) -> Any:
        return f(params, *args)

    try:
        return jax.jit(plain).lower(params).compile()
    except jax.errors.JAXTypeError, jax.errors.JAXIndexError:
        return plain


def _widen(value: Any) -> Any:
    floats = isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)
    return jnp.asarray(value, jnp.float64) if floats else value


def _like(tree: Tree, structure: Any, leaves: list[Any]) -> list[Any]:
    found, expected = ([np.shape(a) for a in jax.tree.leaves(t)] for t in (tree, leaves))
    if found != expected:
        raise InputError(f"the gradient has shapes {found}, but {structure} has {expected}")
    return jax.tree.leaves(tree)
