"""JAX primitives that ONNX lacks, each written with primitives that it has.

A rewrite takes the primitive's operands, and its parameters by name.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from fmjax.errors import Unsupported
from fmjax.kernels.lowering import COMPOSITE

MAX_STEPS = 1000  # of a loop, which is unrolled


def is_take(shape: tuple[Any, ...], dimension_numbers: Any, slice_sizes: Any, **_: Any) -> bool:
    """Whether a gather only picks whole slices along one axis, as ONNX's Gather does."""
    axes = dimension_numbers.start_index_map
    whole = all(size == shape[axis] for axis, size in enumerate(slice_sizes) if axis not in axes)
    collapses = len(axes) == 1 and axes == dimension_numbers.collapsed_slice_dims
    return whole and collapses and not dimension_numbers.operand_batching_dims


def _gather(x: Array, starts: Array, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> Array:
    """As one take from the operand, with the axes that are indexed flattened into one."""
    numbers, batch = dimension_numbers, starts.shape[:-1]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window = [axis for axis in range(x.ndim) if axis not in dropped]
    whole = [axis for axis in window if slice_sizes[axis] == x.shape[axis]]
    partial = [axis for axis in window if axis not in whole]
    shape = (*batch, *(slice_sizes[axis] for axis in partial))
    at = jnp.zeros(shape, starts.dtype)
    for axis in (*dropped, *partial):
        at *= x.shape[axis]
        if axis in numbers.start_index_map:
            start = lax.index_in_dim(starts, numbers.start_index_map.index(axis), len(batch), False)
            start = jnp.clip(start, 0, x.shape[axis] - slice_sizes[axis])
            at += lax.broadcast_in_dim(start, shape, range(len(batch)))
        if axis in numbers.operand_batching_dims:
            twin = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
            at += lax.broadcasted_iota(at.dtype, shape, twin)
        if axis in partial:
            at += lax.broadcasted_iota(at.dtype, shape, len(batch) + partial.index(axis))
    rows = x.transpose(*dropped, *partial, *whole).reshape(-1, *(x.shape[axis] for axis in whole))
    taken = rows.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
    places = [numbers.offset_dims[window.index(axis)] for axis in partial + whole]
    return jnp.moveaxis(taken, range(len(batch), taken.ndim), places)


def _scatter_add(
    x: Array, starts: Array, updates: Array, dimension_numbers: Any, **_: Any
) -> Array:
    """As a product with a one-hot matrix. ONNX Runtime's ScatterND may race on repeated places."""
    numbers = dimension_numbers
    indexed, batch = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    window = [axis for axis in range(x.ndim) if axis not in (*indexed, *batch)]
    sizes = [updates.shape[axis] for axis in numbers.update_window_dims]
    if sizes != [x.shape[axis] for axis in window]:
        raise Unsupported("adding to a part of a slice has no conversion to ONNX")
    own = list(range(x.ndim, x.ndim + starts.ndim - 1))  # the labels of the positions' axes
    for axis, twin in zip(batch, numbers.scatter_indices_batching_dims, strict=True):
        own[twin] = axis
    shape = (*starts.shape[:-1], *(x.shape[axis] for axis in indexed))
    is_there = jnp.ones(shape, bool)
    for i in range(len(indexed)):
        start = lax.index_in_dim(starts, i, len(own), False)
        places = lax.broadcasted_iota(starts.dtype, shape, len(own) + i)
        is_there &= lax.broadcast_in_dim(start, shape, range(len(own))) == places
    labels = list(own)
    for place, axis in zip(numbers.update_window_dims, window, strict=True):
        labels.insert(place, axis)
    one_hot = is_there.astype(x.dtype), [*own, *indexed]
    return x + jnp.einsum(*one_hot, updates, labels, list(range(x.ndim)))


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Any) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            at = jnp.clip(start, 0, x.shape[axis] - size) + jnp.arange(size)
            x = jnp.take(x, at, axis, mode="clip")
    return x


def _split(x: Array, sizes: Any, axis: int) -> list[Array]:
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in ends]


def _tile(x: Array, reps: Any) -> Array:
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis)
    return x


def _integer_pow(x: Array, y: int) -> Array:
    power = reduce(operator.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return power if y >= 0 else 1 / power


def _top_k(x: Array, k: int, axis: int = -1, **_: Any) -> list[Array]:
    axis %= x.ndim
    ordered = lax.sort((-x, lax.broadcasted_iota(np.int32, x.shape, axis)), axis)
    return [lax.slice_in_dim(each, 0, k, axis=axis) for each in (-ordered[0], ordered[1])]


def _scan(
    *operands: Array, jaxpr: Any, length: Any, reverse: bool, carried: int, **_: Any
) -> list[Array]:
    """The operands are constants, then `carried` arrays, then those with a slice for each step."""
    if jax.export.is_symbolic_dim(length) or length > MAX_STEPS:
        raise Unsupported(f"a loop of {length} steps has no conversion to ONNX")
    whole = sum(x.ndim == aval.ndim for x, aval in zip(operands, jaxpr.in_avals, strict=True))
    carry, outputs = operands[whole - carried : whole], list[Any]()
    for i in range(length)[:: -1 if reverse else 1]:
        given = *operands[: whole - carried], *carry, *(x[i] for x in operands[whole:])
        results = jaxpr_as_fun(jaxpr)(*given)
        carry, outputs = results[:carried], [*outputs, results[carried:]]
    return [*carry, *map(jnp.stack, zip(*outputs[:: -1 if reverse else 1], strict=True))]


def _unary(function: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda x, **_: function(x)


REWRITES: dict[str, Callable[..., Any]] = {
    **{name: _unary(COMPOSITE[name]) for name in "rsqrt square one_minus_square is_finite".split()},
    **dict.fromkeys(["copy", "copy_p", "stop_gradient", "name"], _unary(lambda x: x)),
    "clamp": COMPOSITE["clamp"],
    "log1p": _unary(lambda x: lax.log(1 + x)),
    "expm1": _unary(lambda x: lax.exp(x) - 1),
    "exp2": _unary(lambda x: lax.exp(x * math.log(2))),
    "log2": _unary(lambda x: lax.log(x) / math.log(2)),
    "cbrt": _unary(lambda x: lax.sign(x) * abs(x) ** (1 / 3)),
    "erfc": _unary(lambda x: 1 - lax.erf(x)),
    "ne": lambda x, y: ~lax.eq(x, y),
    "rem": lambda x, y: x - y * (lax.div(x, y) if x.dtype.kind == "i" else jnp.trunc(x / y)),
    "integer_pow": _integer_pow,
    "reduce_or": lambda x, axes, **_: x.astype(np.float32).sum(axes) > 0,
    "reduce_and": lambda x, axes, **_: (~x).astype(np.float32).sum(axes) < 1,
    "argmin": lambda x, axes, index_dtype: lax.argmax(-x, axes[0], index_dtype),
    "top_k": _top_k,
    "split": _split,
    "tile": _tile,
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "scatter-add": _scatter_add,
    "scan": _scan,
}
