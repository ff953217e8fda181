"""Lower a JAX function of small arrays to straight-line LLVM vector code, one primitive at a time.

No fast-math flag is set: NaN and infinity behave as in XLA, and LLVM may not reorder a sum.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax import lax
from llvmlite import ir

from fmjax.errors import Unsupported
from fmjax.kernels import elementary, vectors
from fmjax.kernels.vectors import F32, I32, Vector, call, constant, intrinsic, take

Emit = Callable[..., Any]  # (builder, *LLVM values) → an LLVM value


def _by_type(floats: str | None, integers: str | None = None) -> Emit:
    """A method of the builder, or an intrinsic, for each element type that has one."""

    def emit(b: ir.IRBuilder, *xs: Any) -> Any:
        name = floats if xs[0].type.element == F32 else integers
        if name is None:
            raise Unsupported(f"{floats or integers} cannot be fused for {xs[0].type.element}")
        return getattr(b, name)(*xs) if hasattr(b, name) else intrinsic(b, name, *xs)

    return emit


def _compare(relation: str, b: ir.IRBuilder, x: Any, y: Any) -> Any:
    if x.type.element != F32:
        return (b.icmp_signed if x.type.element == I32 else b.icmp_unsigned)(relation, x, y)
    return (b.fcmp_unordered if relation == "!=" else b.fcmp_ordered)(relation, x, y)


def _sum(negate: bool, b: ir.IRBuilder, x: Any, y: Any) -> Any:
    """x ± y. A product in it is fused here, and not by LLVM, so every kernel rounds alike."""
    if x.type.element != F32:
        return _by_type(None, "sub" if negate else "add")(b, x, y)
    if getattr(y, "opname", None) == "fmul":
        first, second = y.operands
        return intrinsic(b, "fmuladd", b.fneg(first) if negate else first, second, x)
    return b.fsub(x, y) if negate else b.fadd(x, y)


def _add(b: ir.IRBuilder, x: Any, y: Any) -> Any:
    return _sum(False, b, y, x) if getattr(x, "opname", None) == "fmul" else _sum(False, b, x, y)


def _extreme(relation: str, b: ir.IRBuilder, x: Any, y: Any) -> Any:
    return b.select(b.or_(_compare(relation, b, x, y), _compare("!=", b, x, x)), x, y)


def _shift_left(b: ir.IRBuilder, x: Any, y: Any) -> Any:
    """An amount outside 0..31 shifts every bit out, as in XLA. LLVM leaves it undefined."""
    return b.select(b.icmp_unsigned("<", y, _filled(y, 32)), b.shl(x, y), _filled(x, 0))


def _shift_right(b: ir.IRBuilder, x: Any, y: Any) -> Any:
    """An amount outside 0..31 leaves only the sign, as in XLA."""
    return b.ashr(x, intrinsic(b, "umin", y, _filled(y, 31)))


def _to_integer(b: ir.IRBuilder, x: Any, kind: ir.VectorType) -> Any:
    """Saturate, and turn NaN into 0, as XLA does. On x86 `llvm.fptosi.sat` goes lane by lane."""
    out = b.fptosi(x, kind)
    out = b.select(_compare(">=", b, x, _filled(x, 2.0**31)), _filled(out, 2**31 - 1), out)
    out = b.select(_compare("<", b, x, _filled(x, -(2.0**31))), _filled(out, -(2**31)), out)
    return b.select(_compare("!=", b, x, x), _filled(out, 0), out)


def _filled(like: Any, number: float) -> ir.Constant:
    return ir.Constant(like.type, [number] * like.type.count)


def _libm(name: str, b: ir.IRBuilder, x: Any) -> Any:
    out = x
    for lane in map(I32, range(x.type.count)):
        out = b.insert_element(out, call(b, name, F32, b.extract_element(x, lane), pure=True), lane)
    return out


ELEMENTWISE: dict[str, Emit] = {
    "add": _add,
    "add_any": _add,
    "sub": partial(_sum, True),
    "mul": _by_type("fmul", "mul"),
    "div": _by_type("fdiv"),
    "neg": _by_type("fneg", "neg"),
    "abs": _by_type("fabs"),
    "max": partial(_extreme, ">"),
    "min": partial(_extreme, "<"),
    "shift_left": _shift_left,
    "shift_right_arithmetic": _shift_right,
    "xor": _by_type(None, "xor"),
    **{name: _by_type(None, name + "_") for name in ["and", "or", "not"]},
    **{name: _by_type(name) for name in ["sqrt", "floor", "ceil", "pow", "sin", "cos"]},
    **{name: partial(_libm, name + "f") for name in ["tanh", "expm1", "erf", "erfc"]},
    **{
        name: partial(_compare, relation)
        for name, relation in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items()
    },
    **dict.fromkeys(["copy", "copy_p", "stop_gradient"], lambda b, x: x),
}

# Primitives that are written in terms of others.
COMPOSITE: dict[str, Callable[..., Any]] = {
    "exp": elementary.exp,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "logistic": elementary.logistic,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "is_finite": lambda x: abs(x) < np.inf,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "sign": lambda x: lax.select(x != x, x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)),
}

# Changes of shape, as NumPy applies them to the positions of the elements.
SHAPES: dict[str, Callable[[np.ndarray, dict[str, Any], tuple[int, ...]], np.ndarray]] = {
    "squeeze": lambda at, p, shape: at.reshape(shape),
    "reshape": lambda at, p, shape: at.transpose(p["dimensions"] or range(at.ndim)).reshape(shape),
    "transpose": lambda at, p, shape: at.transpose(p["permutation"]),
    "slice": lambda at, p, shape: at[
        *map(
            slice,
            p["start_indices"],
            p["limit_indices"],
            p["strides"] or [1] * at.ndim,
            strict=True,
        )
    ],
    "broadcast_in_dim": lambda at, p, shape: np.broadcast_to(
        np.expand_dims(at, tuple(set(range(len(shape))) - set(p["broadcast_dimensions"]))),
        shape,
    ),
}

REDUCTIONS = {
    "reduce_sum": ("add", 0),
    "reduce_max": ("max", -np.inf),
    "reduce_min": ("min", np.inf),
}
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}


def trace(function: Callable[..., Any], args: Any) -> tuple[Any, Any]:
    """The closed jaxpr of `function` on arrays like `args`, and the shapes of its result."""
    for leaf in jax.tree.leaves(args):
        vectors.vector_type(leaf.shape, leaf.dtype)  # JAX would narrow float64 without a word
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
    with jax.enable_x64(False):  # the lambda is new each time, so JAX reuses no stale trace
        return jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*shapes)


@cache
def _composite(name: str, *args: jax.ShapeDtypeStruct) -> Any:
    return trace(COMPOSITE[name], args)[0]


def lower(
    b: ir.IRBuilder,
    closed: Any,
    args: Sequence[Any],
    literal: Callable[[Any], Vector],
    wanted: Sequence[bool] | None = None,
) -> list[Any]:
    """Emit what a jaxpr's `wanted` results need; by default, all of them.

    `literal` turns each constant of the jaxpr into a vector. What is not needed may be None.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    equations, live = _needed(jaxpr, wanted or [True] * len(jaxpr.outvars))
    known = dict(zip(jaxpr.invars, args, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        if var in live:
            vectors.vector_type(var.aval.shape, var.aval.dtype)
            known[var] = literal(np.asarray(value, var.aval.dtype))

    def read(var: Any) -> Any:
        if hasattr(var, "val"):
            return literal(np.asarray(var.val, var.aval.dtype))
        return known.get(var)

    for equation in equations:
        name, params = equation.primitive.name, equation.params
        xs = [read(var) for var in equation.invars]
        if name in CALLS:
            outs = lower(b, _called(equation), xs, literal, [v in live for v in equation.outvars])
        elif name in COMPOSITE:
            shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs)
            outs = lower(b, _composite(name, *shapes), xs, constant)
        elif len(equation.outvars) == 1:
            outs = [_primitive(b, name, params, xs, equation.outvars[0].aval)]
        else:
            raise Unsupported(f"the primitive {name} cannot be fused")
        known.update(zip(equation.outvars, outs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _called(equation: Any) -> Any:
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def _needed(jaxpr: Any, wanted: Sequence[bool]) -> tuple[list[Any], set[Any]]:
    """The equations and the variables that the wanted results depend on."""
    equations = []
    live = {var for var in compress(jaxpr.outvars, wanted) if not hasattr(var, "val")}
    for equation in reversed(jaxpr.eqns):
        if not any(used := [var in live for var in equation.outvars]):
            continue
        inputs = equation.invars
        if equation.primitive.name in CALLS:
            inner = getattr(_called(equation), "jaxpr", _called(equation))
            needed = _needed(inner, used)[1]
            inputs = compress(inputs, (var in needed for var in inner.invars))
        live.update(var for var in inputs if not hasattr(var, "val"))
        equations.append(equation)
    return equations[::-1], live


def _primitive(b: ir.IRBuilder, name: str, p: dict[str, Any], xs: list[Vector], out: Any) -> Vector:
    kind = vectors.vector_type(out.shape, out.dtype)
    if name in SHAPES:
        return take(b, xs[0], np.asarray(SHAPES[name](xs[0].positions, p, out.shape)))
    if name in REDUCTIONS and out.dtype == np.float32:
        combine, identity = REDUCTIONS[name]
        return vectors.reduce(b, xs[0], p["axes"], ELEMENTWISE[combine], identity)
    if name == "concatenate":
        return vectors.concatenate(b, xs, p["dimension"])
    if name == "iota":
        return constant(np.indices(out.shape, out.dtype)[p["dimension"]])

    if name == "pow":  # the exponent may be an integer, such as Adam's step count
        xs = [xs[0], Vector(_convert(b, xs[1], out.dtype), xs[1].shape, out.dtype)]
    if name in ELEMENTWISE:
        value = ELEMENTWISE[name](b, *(vectors.broadcast(b, x, out.shape).value for x in xs))
    elif name == "select_n" and xs[0].dtype == bool:
        value = b.select(vectors.broadcast(b, xs[0], out.shape).value, xs[2].value, xs[1].value)
    elif name == "convert_element_type":
        value = _convert(b, xs[0], out.dtype)
    elif name == "bitcast_convert_type":
        value = b.bitcast(xs[0].value, kind)
    elif name == "integer_pow":
        value = one = constant(np.ones(out.shape, out.dtype)).value
        for _ in range(abs(p["y"])):
            value = ELEMENTWISE["mul"](b, value, xs[0].value)
        value = value if p["y"] >= 0 else ELEMENTWISE["div"](b, one, value)
    else:
        raise Unsupported(f"the primitive {name} cannot be fused")
    return Vector(value, out.shape, out.dtype)


def _convert(b: ir.IRBuilder, x: Vector, dtype: np.dtype) -> Any:
    kind = vectors.vector_type(x.shape, dtype)
    if x.dtype == dtype:
        return x.value
    if dtype.kind == "b":
        return _compare("!=", b, x.value, ir.Constant(x.value.type, None))
    cast = {"bf": b.uitofp, "bi": b.zext, "if": b.sitofp, "fi": partial(_to_integer, b)}
    return cast[x.dtype.kind + dtype.kind](x.value, kind)
