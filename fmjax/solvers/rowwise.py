"""Whether an optax transformation may update some rows of a table and leave the rest.

Neither its name nor its state tells: `clip` may, `clip_by_global_norm` may not. Its jaxpr does.
"""

from typing import Any, NamedTuple

import jax
import optax

from fmjax.models.interface import Tree, map_marked

ROWS = 100_003  # stands for the number of rows while tracing; no other axis is this long

_ELEMENTWISE = frozenset(
    """abs add add_any and atan2 cbrt ceil clamp convert_element_type copy copy_p cos div eq erf
    erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or pow real reduce_precision rem round rsqrt select_n sign sin sqrt square
    stop_gradient sub tanh xor""".split()
)
_CALLS = frozenset(["jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "cond"])
# These stay within a row, if the rows' axis comes first in both their input and their output.
_WITHIN_ROWS = frozenset(["reduce_sum", "reduce_max", "reduce_min", "reshape", "squeeze"])
# These hold gradients back for a later step, whose batch has other rows.
_ACCUMULATING = (optax.MultiStepsState, optax.ApplyEvery)


class Analysis(NamedTuple):
    """Either a pytree like the optimiser state, True where a leaf has a row for each feature;
    or None, and the reason why rows cannot be updated apart."""

    row_state: Tree
    obstacle: str | None


def analyse(optimizer: optax.GradientTransformation, tables: Tree, params: Tree) -> Analysis:
    """Trace one update on tables of a telltale length, and follow that axis through it."""
    shapes = map_marked(
        lambda a: jax.ShapeDtypeStruct((ROWS, *a.shape[1:]), a.dtype),
        tables,
        jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params),
    )
    try:
        state = jax.eval_shape(optimizer.init, shapes)
        closed = jax.make_jaxpr(lambda g, s, p: optimizer.update(g, s, p))(shapes, state, shapes)
    except TypeError, ValueError, IndexError:
        return Analysis(None, "the optimizer depends on the size of the tables")
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _ACCUMULATING))
    if any(isinstance(node, _ACCUMULATING) for node in nodes):
        return Analysis(None, "the optimizer accumulates gradients over steps")
    if coupling := _coupling(closed.jaxpr):
        return Analysis(None, f"the optimizer couples rows through {coupling}")
    return Analysis(jax.tree.map(lambda a: a.shape[:1] == (ROWS,), state), None)


def _coupling(jaxpr: Any) -> str | None:
    """The first primitive that treats the rows' axis other than row by row."""
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        name, p = equation.primitive.name, equation.params
        shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
        if name in _ELEMENTWISE or not any(ROWS in shape for shape in shapes):
            continue
        if name in _CALLS:
            for inner in p.get("branches") or [p.get("jaxpr") or p["call_jaxpr"]]:
                if found := _coupling(inner):
                    return found
        elif name in _WITHIN_ROWS and all(shape[:1] == (ROWS,) for shape in shapes):
            continue
        elif name != "broadcast_in_dim" or any(ROWS in shape[1:] for shape in shapes):
            return name
    return None
