"""Convert a JAX function to ONNX nodes, one primitive of its jaxpr at a time.

Sizes that vary between requests, such as the number of rows, are symbolic while it is traced.
Whatever depends on no input is computed here, once.
"""

import ast
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from fmjax.errors import Unsupported
from fmjax.exchange.onnx.graph import BOOL, DOUBLE, FLOAT, INTEGER, Graph, Value
from fmjax.exchange.onnx.rewrites import REWRITES, is_take

Shape = tuple[Any, ...]  # of integers and symbolic sizes

# Primitives that are one ONNX operator, whose name is the primitive's in another letter case.
_SAME = """abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul
    neg pow sign sin sinh sqrt sub tan tanh"""
OPERATORS = {name: name.title() for name in _SAME.split()}
OPERATORS |= {"add_any": "Add", "logistic": "Sigmoid", "eq": "Equal", "lt": "Less"}
OPERATORS |= {"gt": "Greater", "le": "LessOrEqual", "ge": "GreaterOrEqual"}
LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "max", "min", "prod")}
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_SIZE_FUNCTIONS = {"floordiv": "Div", "mod": "Mod", "max": "Max", "min": "Min"}


class Tensor(NamedTuple):
    """A `Value` or a constant array, with its shape."""

    value: Any
    shape: Shape


def convert(function: Callable[..., Any], *inputs: tuple[Value, Shape], x64: bool = False) -> Any:
    """Add the nodes that compute `function`.

    Args:
        inputs: each argument, and its shape. A name in a shape stands for a size that varies.
        x64: trace with 64-bit types. Without it, integer arguments are cast to 32 bits.

    Returns:
        The function's pytree of results, as `Value`s.

    Raises:
        Unsupported: for a primitive that has no conversion.
    """
    scope, graph = jax.export.SymbolicScope(), inputs[0][0].graph
    sizes, tensors = dict[str, Value](), []
    for value, shape in inputs:
        for axis, size in enumerate(shape):
            if isinstance(size, str):
                sizes.setdefault(size, value.size(axis))
        symbolic = jax.export.symbolic_shape(",".join(map(str, shape)), scope=scope)
        narrowed = value.astype(np.int32) if value.dtype == INTEGER and not x64 else value
        tensors.append(Tensor(narrowed, tuple(symbolic)))
    with jax.enable_x64(x64):
        return _Lowering(graph, sizes).call(function, tensors, lambda t: graph.value(t.value))


class _Lowering:
    """A method named after a primitive takes (the result's aval, the operands, the parameters)."""

    def __init__(self, graph: Graph, sizes: dict[str, Value]) -> None:
        self._graph, self._sizes = graph, sizes

    def call(self, function: Callable[..., Any], xs: Sequence[Tensor], each: Any = None) -> Any:
        """The function's results, through `each`; or without it, a flat list of them."""
        avals = [jax.ShapeDtypeStruct(x.shape, x.value.dtype) for x in xs]
        closed, like = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*avals)
        results = self._jaxpr(closed, xs)
        return jax.tree.unflatten(jax.tree.structure(like), map(each, results)) if each else results

    def _jaxpr(self, closed: Any, xs: Sequence[Tensor]) -> list[Tensor]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, (x.value for x in xs), strict=True))
        known.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))

        def read(var: Any) -> Tensor:
            value = var.val if hasattr(var, "val") else known[var]
            is_key = jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key)
            if not (isinstance(value, Value) or is_key):
                value = np.asarray(value, var.aval.dtype)
            return Tensor(value, var.aval.shape)

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, xs: list[Tensor]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        name, avals = primitive.name, [var.aval for var in equation.outvars]
        if name in CALLS:
            return [t.value for t in self._jaxpr(params.get("jaxpr") or params["call_jaxpr"], xs)]
        if not avals:  # such as an assertion on shapes
            return []
        is_static = not any(jax.export.is_symbolic_dim(n) for aval in avals for n in aval.shape)
        if is_static and name != "dim_as_value" and not any(_varies(x) for x in xs):
            found = primitive.bind(*(x.value for x in xs), **params)
            return list(found) if primitive.multiple_results else [found]
        if name == "scan":  # each version of JAX names this count differently
            pairs = zip(avals, params["jaxpr"].out_avals, strict=True)
            params = params | {"carried": sum(outer.ndim == inner.ndim for outer, inner in pairs)}
        if name in REWRITES and not (name == "gather" and is_take(xs[0].shape, **params)):
            return [t.value for t in self.call(partial(REWRITES[name], **params), xs)]
        found = self._primitive(name, avals[0], xs, params)
        return found if isinstance(found, list) else [found]

    def _primitive(self, name: str, out: Any, xs: list[Tensor], params: dict[str, Any]) -> Any:
        graph, values = self._graph, [self._graph.value(x.value) for x in xs]
        if name == "erf" and out.dtype == DOUBLE:  # which not every runtime has
            return graph.op("Erf", values[0].astype(FLOAT)).astype(DOUBLE)
        if name in LOGICAL and out.dtype == BOOL:
            return graph.op(LOGICAL[name], *values)
        if name in OPERATORS:
            return graph.op(OPERATORS[name], *values)
        if name in REDUCTIONS and not params["axes"]:
            return values[0]
        if name in REDUCTIONS:
            return graph.op(REDUCTIONS[name], values[0], list(params["axes"]), keepdims=0)
        if not hasattr(self, f"_of_{name}"):
            raise Unsupported(f"the JAX primitive {name} has no conversion to ONNX")
        return getattr(self, f"_of_{name}")(out, xs, **params)

    def _of_convert_element_type(self, out: Any, xs: list[Tensor], **_: Any) -> Value:
        return xs[0].value.astype(out.dtype)

    def _of_dim_as_value(self, out: Any, xs: list[Tensor], dim: Any) -> Value:
        return self._graph.op("Squeeze", self._shape([dim])).astype(out.dtype)

    def _of_select_n(self, out: Any, xs: list[Tensor]) -> Value:
        which, *cases = (self._graph.value(x.value) for x in xs)
        if out.dtype == BOOL:  # which ONNX Runtime's Where does not take
            cases = [case.astype(INTEGER) for case in cases]
        chosen = cases[0]
        for number, case in enumerate(cases[1:], 1):
            is_it = which if which.dtype == BOOL else which.equals(number)
            chosen = self._graph.where(is_it, case, chosen)
        return chosen.astype(out.dtype)

    def _of_reshape(self, out: Any, xs: list[Tensor], dimensions: Any, **_: Any) -> Any:
        return self._reshaped(self._transposed(xs[0], dimensions or ()), out.shape).value

    def _of_squeeze(self, out: Any, xs: list[Tensor], **_: Any) -> Any:
        return self._reshaped(xs[0], out.shape).value

    def _of_transpose(self, out: Any, xs: list[Tensor], permutation: Any) -> Any:
        return self._transposed(xs[0], permutation).value

    def _of_broadcast_in_dim(
        self, out: Any, xs: list[Tensor], broadcast_dimensions: Any, **_: Any
    ) -> Any:
        own = dict(zip(broadcast_dimensions, xs[0].shape, strict=True))
        x = self._reshaped(xs[0], tuple(own.get(axis, 1) for axis in range(out.ndim)))
        added = [1 if had == size else size for had, size in zip(x.shape, out.shape, strict=True)]
        if x.shape == out.shape:
            return x.value
        return self._graph.op("Expand", x.value, self._shape(added))

    def _of_iota(self, out: Any, xs: list[Tensor], dimension: int, **_: Any) -> Any:
        size = out.shape[dimension]
        count = self._graph.op("Squeeze", self._shape([size]))
        steps = Tensor(self._graph.op("Range", 0, count, 1).astype(out.dtype), (size,))
        return self._of_broadcast_in_dim(out, [steps], [dimension])

    def _of_concatenate(self, out: Any, xs: list[Tensor], dimension: int) -> Value:
        return self._graph.concatenate([x.value for x in xs], dimension)

    def _of_slice(
        self, out: Any, xs: list[Tensor], start_indices: Any, limit_indices: Any, strides: Any
    ) -> Any:
        axes = [axis for axis, size in enumerate(out.shape) if size != xs[0].shape[axis]]
        bounds = start_indices, limit_indices, range(out.ndim), strides or [1] * out.ndim
        given = (self._shape([each[axis] for axis in axes]) for each in bounds)
        return self._graph.op("Slice", xs[0].value, *given) if axes else xs[0].value

    def _of_rev(self, out: Any, xs: list[Tensor], dimensions: Any) -> Value:
        last, before_first = [-1] * len(dimensions), [-(2**62)] * len(dimensions)
        return self._graph.op("Slice", xs[0].value, last, before_first, list(dimensions), last)

    def _of_pad(self, out: Any, xs: list[Tensor], padding_config: Any) -> Value:
        before, after, between = zip(*padding_config, strict=True)
        if any(between):
            raise Unsupported("padding between entries has no conversion to ONNX")
        return self._graph.op("Pad", xs[0].value, self._shape(before + after), xs[1].value)

    def _of_cumsum(self, out: Any, xs: list[Tensor], axis: int, reverse: bool) -> Value:
        return self._graph.op("CumSum", xs[0].value, axis, reverse=int(reverse))

    def _of_argmax(self, out: Any, xs: list[Tensor], axes: Any, **_: Any) -> Value:
        at = self._graph.op("ArgMax", xs[0].value, dtype=INTEGER, axis=axes[0], keepdims=0)
        return at.astype(out.dtype)

    def _of_sort(self, out: Any, xs: list[Tensor], dimension: int, **_: Any) -> list[Value]:
        graph, size = self._graph, self._shape([out.shape[dimension]])
        given = [xs[0].value, size]
        order = graph.node("TopK", given, [out.dtype, INTEGER], axis=dimension, largest=0)[1]
        return [graph.op("GatherElements", x.value, order, axis=dimension) for x in xs]

    def _of_gather(
        self, out: Any, xs: list[Tensor], dimension_numbers: Any, mode: Any, **_: Any
    ) -> Any:
        """One for which `is_take` holds. A position out of range is an error, unless clipped."""
        [axis], window = dimension_numbers.start_index_map, list(dimension_numbers.offset_dims)
        at = self._graph.value(self._reshaped(xs[1], xs[1].shape[:-1]).value)
        if mode == lax.GatherScatterMode.CLIP:
            last = self._graph.op("Squeeze", self._shape([xs[0].shape[axis] - 1]))
            at = self._graph.op("Clip", at.astype(INTEGER), 0, last)
        places = [*window[:axis], *(i for i in range(out.ndim) if i not in window), *window[axis:]]
        taken = Tensor(self._graph.take(xs[0].value, at, axis), tuple(out.shape[i] for i in places))
        return self._transposed(taken, np.argsort(places).tolist()).value

    def _of_dot_general(self, out: Any, xs: list[Tensor], dimension_numbers: Any, **_: Any) -> Any:
        matrices = []
        for side, (x, summed, batch) in enumerate(zip(xs, *dimension_numbers, strict=True)):
            free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
            groups = [summed, free] if side else [free, summed]
            shape = [x.shape[axis] for axis in batch]
            shape += [math.prod(x.shape[axis] for axis in group) for group in groups]
            x = Tensor(x.value.astype(out.dtype), x.shape)
            ordered = self._transposed(x, [*batch, *groups[0], *groups[1]])
            matrices.append(self._reshaped(ordered, tuple(shape)))
        left, right = matrices
        product = self._graph.op("MatMul", left.value, right.value)
        return self._reshaped(Tensor(product, left.shape[:-1] + right.shape[-1:]), out.shape).value

    def _transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return x
        shape = tuple(x.shape[axis] for axis in order)
        if not _varies(x):
            return Tensor(x.value.transpose(order), shape)
        return Tensor(self._graph.op("Transpose", x.value, perm=list(order)), shape)

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        if not _varies(x):
            return Tensor(x.value.reshape(shape), shape)
        varying = [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]
        if len(varying) == 1 and 0 not in shape:
            sizes = [-1 if axis in varying else size for axis, size in enumerate(shape)]
            return Tensor(self._graph.op("Reshape", x.value, sizes), shape)
        return Tensor(self._graph.op("Reshape", x.value, self._shape(shape), allowzero=1), shape)

    def _shape(self, sizes: Sequence[Any]) -> Value:
        """A tensor of these sizes."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self._graph.value(np.array(sizes, INTEGER))
        formulas = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes)
        return self._graph.concatenate(list(map(self._size, formulas)), 0)

    def _size(self, formula: Any) -> Value:
        """A symbolic size, from the formula that JAX prints for it."""
        match formula:
            case ast.Name(name):
                return self._sizes[name]
            case ast.Constant(number):
                return self._graph.value([number])
            case ast.UnaryOp(ast.USub(), operand):
                return self._size(operand) * -1
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                return reduce(operator.mul, [self._size(base)] * power)
            case ast.BinOp(left, sign, right):
                return _ARITHMETIC[type(sign)](self._size(left), self._size(right))
        return self._graph.op(_SIZE_FUNCTIONS[formula.func.id], *map(self._size, formula.args))


def _varies(x: Tensor) -> bool:
    return isinstance(x.value, Value)
