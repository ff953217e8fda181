"""Small arrays as LLVM vectors: an array of any shape is one flat vector, in row-major order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from fmjax.errors import Unsupported

F32 = ir.FloatType()
I1 = ir.IntType(1)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
ELEMENTS = {np.dtype("float32"): F32, np.dtype("int32"): I32, np.dtype("bool"): I1}
MAX_LANES = 2048  # past this LLVM compiles slowly, and XLA's own loops do as well


@dataclass(frozen=True)
class Vector:
    """An array held in `lanes(size)` lanes. The lanes past its size hold arbitrary numbers."""

    value: Any
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def positions(self) -> np.ndarray:
        """The lane of each element."""
        return np.arange(self.size).reshape(self.shape)


def lanes(size: int) -> int:
    """`size` rounded up to whole registers: a power of two, or a multiple of 16."""
    return 1 << (size - 1).bit_length() if size <= 16 else -(-size // 16) * 16


def vector_type(shape: tuple[int, ...], dtype: Any) -> ir.VectorType:
    if dtype not in ELEMENTS:
        raise Unsupported(f"{dtype} arrays cannot be fused")
    if not 0 < math.prod(shape) <= MAX_LANES:
        raise Unsupported(f"an array of shape {shape} is too large to fuse")
    return ir.VectorType(ELEMENTS[dtype], lanes(math.prod(shape)))


def constant(array: Any) -> Vector:
    array = np.asarray(array)
    kind = vector_type(array.shape, array.dtype)
    return Vector(
        ir.Constant(kind, np.resize(array, kind.count).tolist()), array.shape, array.dtype
    )


def call(b: ir.IRBuilder, name: str, result: ir.Type, *args: Any, pure: bool = False) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    function = b.module.globals.get(name)
    if function is None:
        function = ir.Function(b.module, ir.FunctionType(result, [a.type for a in args]), name)
        if pure:  # lets LLVM lift the call out of a loop
            function.attributes.add("readnone")
            function.attributes.add("nounwind")
    return b.call(function, args)


def intrinsic(b: ir.IRBuilder, name: str, *args: Any) -> Any:
    """Call an elementwise intrinsic, such as `sqrt`, on vectors of one type."""
    kind = args[0].type
    suffix = f"v{kind.count}{'f32' if kind.element == F32 else kind.element}"
    return call(b, f"llvm.{name}.{suffix}", kind, *args)


def take(b: ir.IRBuilder, x: Vector, positions: np.ndarray) -> Vector:
    """`x.ravel()[positions]`: every change of shape is one such shuffle."""
    count = vector_type(positions.shape, x.dtype).count
    if np.array_equal(positions.ravel(), np.arange(x.size)):
        return Vector(x.value, positions.shape, x.dtype)
    picks = ir.Constant(ir.VectorType(I32, count), np.resize(positions, count).tolist())
    return Vector(b.shuffle_vector(x.value, x.value, picks), positions.shape, x.dtype)


def broadcast(b: ir.IRBuilder, x: Vector, shape: tuple[int, ...]) -> Vector:
    return take(b, x, np.broadcast_to(x.positions, shape))


def concatenate(b: ir.IRBuilder, xs: Sequence[Vector], axis: int) -> Vector:
    owner = np.concatenate([np.full(x.shape, i) for i, x in enumerate(xs)], axis)
    positions = np.concatenate([x.positions for x in xs], axis)
    out = None
    for i, x in enumerate(xs):
        spread = take(b, x, np.where(owner == i, positions, 0)).value
        out = spread if out is None else b.select(constant(owner == i).value, spread, out)
    return Vector(out, owner.shape, xs[0].dtype)


def reduce(
    b: ir.IRBuilder, x: Vector, axes: Sequence[int], combine: Callable[..., Any], identity: Any
) -> Vector:
    """Fold `axes` in halves. The order is fixed here, not by LLVM, so the bits are too."""
    shape = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
    positions = np.moveaxis(x.positions, axes, range(len(axes))).reshape(-1, *shape)
    while len(positions) > 1:
        half = 1 << (len(positions) - 1).bit_length() - 1
        low = positions[:half]
        high = np.resize(positions[half:], (half, *shape))
        other = take(b, x, high).value
        if len(positions) < 2 * half:
            real = np.indices(low.shape)[0] < len(positions) - half
            filler = constant(np.full(low.shape, identity, x.dtype))
            other = b.select(constant(real).value, other, filler.value)
        x = Vector(combine(b, take(b, x, low).value, other), low.shape, x.dtype)
        positions = x.positions
    return take(b, x, positions.reshape(shape))
