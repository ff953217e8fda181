"""A small language for the skeletons: loops, integers, tables of vectors, and calls into JAX.

Running a skeleton emits LLVM code, much as running a function under `jax.jit` emits XLA.
"""

import ctypes
import math
import platform
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partialmethod
from typing import Any, Self

import jax
import numpy as np
from llvmlite import ir

from fmjax.kernels import compiler, lowering, vectors
from fmjax.kernels.vectors import F32, I32, I64, Vector, call

I8 = ir.IntType(8)
POINTER = ir.PointerType()
VOID = ir.VoidType()
LINE = 64  # bytes in a cache line
Tree = Any


class Int:
    """A 64-bit integer in a kernel. Comparisons give 0 or 1."""

    def __init__(self, b: ir.IRBuilder, value: Any) -> None:
        self.b = b
        self.value: Any = I64(value) if isinstance(value, int) else value
        if isinstance(value, Int):
            self.value = value.value

    def _apply(self, operation: str, other: Int | int) -> Int:
        return Int(self.b, getattr(self.b, operation)(self.value, Int(self.b, other).value))

    def _compare(self, relation: str, other: Int | int) -> Int:
        holds = self.b.icmp_signed(relation, self.value, Int(self.b, other).value)
        return Int(self.b, self.b.zext(holds, I64))

    __add__ = __radd__ = partialmethod(_apply, "add")
    __sub__ = partialmethod(_apply, "sub")
    __mul__ = __rmul__ = partialmethod(_apply, "mul")
    __floordiv__ = partialmethod(_apply, "sdiv")
    __and__ = partialmethod(_apply, "and_")
    __lt__ = partialmethod(_compare, "<")
    __gt__ = partialmethod(_compare, ">")
    equals = partialmethod(_compare, "==")

    @property
    def flag(self) -> Any:
        return self.b.icmp_signed("!=", self.value, I64(0))

    def choose(self, yes: Int | int, no: Int | int) -> Int:
        """`yes if self else no`, without a branch."""
        b = self.b
        return Int(b, b.select(self.flag, Int(b, yes).value, Int(b, no).value))

    def at_most(self, limit: Int | int) -> Int:
        return (self < limit).choose(self, limit)


class Column:
    """A NumPy array, seen as rows of one shape with a fixed stride."""

    def __init__(
        self, b: ir.IRBuilder, base: Any, like: np.ndarray, padded: bool, strided: bool = False
    ) -> None:
        self.b, self.base, self.padded = b, base, padded
        self.shape, self.dtype = like.shape[1:], like.dtype
        self.bytes = math.prod(self.shape) * like.itemsize
        # NumPy's own flags cannot tell: it calls any array of one row contiguous.
        self.stride = like.strides[0] if padded or strided else self.bytes

    def address(self, index: Int | int, offset: int = 0) -> Any:
        at = Int(self.b, index) * self.stride + offset
        return self.b.gep(self.base, [at.value], source_etype=I8)

    def starting_at(self, index: Int) -> Self:
        """The column from this row on."""
        view = copy(self)
        view.base = self.address(index)
        return view

    def moved_to(self, place: Int) -> Self:
        """A column like this one, at the address `place`."""
        view = copy(self)
        view.base = self.b.inttoptr(place.value, POINTER)
        return view

    def prefetch(self, index: Int | int, locality: int = 3) -> None:
        """Ask for a row, into the first cache (locality 3) or the second (2). It cannot fault."""
        latest = LINE - math.gcd(self.stride, LINE)  # where in a line a row may begin
        straddles = latest + (self.bytes - 1) % LINE >= LINE
        for offset in [*range(0, self.bytes, LINE)] + [self.bytes - 1] * straddles:
            flags = I32(0), I32(locality), I32(1)
            call(self.b, "llvm.prefetch.p0", VOID, self.address(index, offset), *flags)

    def load(self, index: Int | int, count: int | None = None) -> Vector:
        """One row; or, from a contiguous array, `count` rows as one array."""
        shape = self.shape if count is None else (count, *self.shape)
        kind = vectors.vector_type(shape, self.dtype)
        size = math.prod(shape)
        if self.padded or size == kind.count:
            return Vector(self.b.load(self.address(index), align=4, typ=kind), shape, self.dtype)
        exact = self.b.load(self.address(index), align=4, typ=ir.VectorType(kind.element, size))
        picks = vectors.constant(np.arange(size, dtype=np.int32)).value
        return Vector(self.b.shuffle_vector(exact, exact, picks), shape, self.dtype)

    def store(self, index: Int | int, x: Vector) -> None:
        value = x.value
        if not self.padded and x.size != value.type.count:
            picks = ir.Constant(ir.VectorType(I32, x.size), list(range(x.size)))
            value = self.b.shuffle_vector(value, value, picks)
        self.b.store(value, self.address(index), align=4)


class Integers(Column):
    """A flat array of integers that are never negative."""

    def __getitem__(self, index: Int | int) -> Int:
        value = self.b.load(self.address(index), typ=ir.IntType(8 * self.bytes))
        return Int(self.b, self.b.zext(value, I64))

    def __setitem__(self, index: Int | int, value: Int | int) -> None:
        narrow = self.b.trunc(Int(self.b, value).value, ir.IntType(8 * self.bytes))
        self.b.store(narrow, self.address(index))


class Table:
    """A pytree of columns. Indexing it reads or writes a pytree of vectors.

    If they lie side by side, `record` is a column of their whole rows.
    """

    def __init__(self, columns: Tree, record: Column | None = None) -> None:
        self.columns, self.record = columns, record

    def __getitem__(self, index: Int | int) -> Tree:
        return jax.tree.map(lambda column: column.load(index), self.columns)

    def __setitem__(self, index: Int | int, rows: Tree) -> None:
        jax.tree.map(lambda column, row: column.store(index, row), self.columns, rows)

    def prefetch(self, index: Int, locality: int = 3) -> None:
        for column in jax.tree.leaves(self.record or self.columns):
            column.prefetch(index, locality)


class Variable:
    """An `Int`, or a pytree of vectors, that changes in a loop."""

    def __init__(self, k: Kernel, initial: Tree) -> None:
        self.b = k.b
        self.like = Int(k.b, initial) if isinstance(initial, int) else initial
        self.cells = jax.tree.map(lambda x: k.entry.alloca(x.value.type), self.like)
        self.set(self.like)

    def get(self) -> Any:
        def read(x: Any, cell: Any) -> Any:
            value = self.b.load(cell, typ=x.value.type)
            return Int(self.b, value) if isinstance(x, Int) else Vector(value, x.shape, x.dtype)

        return jax.tree.map(read, self.like, self.cells)

    def set(self, values: Tree) -> None:
        jax.tree.map(lambda x, cell: self.b.store(x.value, cell), values, self.cells)


class Kernel:
    """A function under construction. It takes named arguments, and the number of its thread.

    The arrays given while building fix only types, row shapes and stated strides.
    """

    def __init__(self, keeps_denormals: bool = False) -> None:
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(VOID, [POINTER, I64]), compiler.ENTRY)
        self.entry = ir.IRBuilder(function.append_basic_block())
        self.b = ir.IRBuilder(function.append_basic_block())
        self.thread = Int(self.b, function.args[1])
        self._names: list[str] = []
        self._words = 1  # word 0 points to the literals
        self._literals: list[float] = []
        self._literal_base = self.entry.load(function.args[0], typ=POINTER)
        self._traces: dict[Any, Any] = {}
        self._float_mode = None if keeps_denormals else self._flush_denormals()

    def integer(self, name: str) -> Int:
        self._names.append(name)
        return Int(self.b, self._argument(I64))

    def integers(self, name: str, like: np.ndarray) -> Integers:
        self._names.append(name)
        return Integers(self.b, self._argument(POINTER), like, padded=False)

    def table(self, name: str, like: Tree, padded: bool = False, strided: bool = False) -> Table:
        """Contiguous, unless `strided` or `padded`, which promises room for a row's spare lanes."""
        self._names.append(name)
        columns = jax.tree.map(
            lambda a: Column(self.b, self._argument(POINTER), a, padded, strided), like
        )
        return Table(columns)

    def records(self, name: str, like: Tree) -> Table:
        """Padded tables from `layout.interleave`. One pointer serves them all."""
        table = self.table(name, like, padded=True)
        columns = jax.tree.leaves(table.columns)
        places = list(map(address, jax.tree.leaves(like)))
        record = copy(columns[np.argmin(places)])
        for column, place in zip(columns, places, strict=True):
            column.base = record.address(0, place - min(places))
            record.bytes = max(record.bytes, place - min(places) + column.bytes)
        return Table(table.columns, record)

    def apply(self, function: Callable[..., Any], *args: Tree) -> Tree:
        """Emit a JAX function of pytrees of vectors."""
        leaves, structure = jax.tree.flatten(args)
        key = function, structure, *((x.shape, x.dtype) for x in leaves)
        if key not in self._traces:
            self._traces[key] = lowering.trace(function, args)
        closed, result = self._traces[key]
        outs = lowering.lower(self.b, closed, leaves, self._literal)
        return jax.tree.unflatten(jax.tree.structure(result), outs)

    def zeros(self, like: Tree) -> Tree:
        return jax.tree.map(lambda x: vectors.constant(np.zeros(x.shape, x.dtype)), like)

    def add(self, totals: Tree, xs: Tree, scales: Tree = None) -> Tree:
        """totals + xs · scales, leaf by leaf."""

        def one(total: Vector, x: Vector, scale: Vector | None = None) -> Vector:
            if scale is None:
                return Vector(self.b.fadd(total.value, x.value), x.shape, x.dtype)
            factor = vectors.broadcast(self.b, scale, x.shape).value
            value = vectors.intrinsic(self.b, "fmuladd", x.value, factor, total.value)
            return Vector(value, x.shape, x.dtype)

        return jax.tree.map(one, totals, xs, *([] if scales is None else [scales]))

    def is_nonzero(self, x: Vector) -> Int:
        """Of a float scalar."""
        differs = self.b.fcmp_unordered("!=", x.value, x.value.type(None))
        return Int(self.b, self.b.zext(self.b.bitcast(differs, vectors.I1), I64))

    def one_if(self, condition: Int) -> Vector:
        """1.0 or 0.0."""
        one, zero = (vectors.constant(np.float32(x)) for x in (1, 0))
        return Vector(self.b.select(condition.flag, one.value, zero.value), (), one.dtype)

    def copy(self, target: Column, at: Int, source: Column, first: Int, count: Int) -> None:
        ends = target.address(at), source.address(first)
        size = (count * source.bytes).value
        call(self.b, "llvm.memcpy.p0.p0.i64", VOID, *ends, size, vectors.I1(0))

    @contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        """`for i in range(start, stop, step)`."""
        counter = Variable(self, start)
        with self.repeat(lambda: counter.get() < stop):
            i = counter.get()
            yield i
            counter.set(i + step)

    def each(self, start: Int | int, stop: Int | int) -> Iterator[Any]:
        """For a Python `for` over `range(start, stop)`: unrolled if both are known, else a loop."""
        if isinstance(start, int) and isinstance(stop, int):
            yield from range(start, stop)
        else:
            with self.loop(start, stop) as i:
                yield i

    @contextmanager
    def repeat(self, condition: Callable[[], Int]) -> Iterator[None]:
        """`while condition()`."""
        test, body, after = (self.b.append_basic_block() for _ in range(3))
        self.b.branch(test)
        self.b.position_at_end(test)
        self.b.cbranch(condition().flag, body, after)
        self.b.position_at_end(body)
        yield
        self.b.branch(test)
        self.b.position_at_end(after)

    def when(self, condition: Int) -> Any:
        """`if condition`, as a context manager."""
        return self.b.if_then(condition.flag)

    def either(self, condition: Int) -> Any:
        """`if condition … else …`: a context manager that gives one for each branch."""
        return self.b.if_else(condition.flag)

    def leave(self) -> None:
        """`return`."""
        if self._float_mode is not None:
            call(self.b, "llvm.x86.sse.ldmxcsr", VOID, self._float_mode)
        self.b.ret_void()

    def finish(self) -> Compiled:
        self.leave()
        self.entry.branch(self.b.function.blocks[1])
        function = compiler.compile_text(str(self.b.module))
        return Compiled(function, self._names, np.array(self._literals, np.float32))

    def _argument(self, kind: ir.Type) -> Any:
        word = self.entry.gep(self.b.function.args[0], [I64(self._words)], source_etype=I64)
        self._words += 1
        return self.entry.load(word, typ=kind)

    def _literal(self, array: np.ndarray) -> Vector:
        """Pass rates and the like at run time, so that changing one needs no compilation."""
        if array.shape or array.dtype != np.float32 or abs(array) in (0, 0.5, 1, 2):
            return vectors.constant(array)
        at = self.entry.gep(self._literal_base, [I64(len(self._literals))], source_etype=F32)
        self._literals.append(float(array))
        return Vector(self.entry.load(at, align=4, typ=ir.VectorType(F32, 1)), (), array.dtype)

    def _flush_denormals(self) -> Any:
        """As XLA does: decaying state reaches denormals, which x86 computes very slowly."""
        if not is_x86():
            return None
        saved = self.entry.alloca(I32)
        changed = self.entry.alloca(I32)
        call(self.entry, "llvm.x86.sse.stmxcsr", VOID, saved)
        self.entry.store(self.entry.or_(self.entry.load(saved, typ=I32), I32(0x8040)), changed)
        call(self.entry, "llvm.x86.sse.ldmxcsr", VOID, changed)
        return saved


class Compiled:
    """A finished kernel."""

    def __init__(self, function: Any, names: list[str], literals: np.ndarray) -> None:
        self._function, self._names, self._literals = function, names, literals
        self._first = address(literals)

    def bind(self, **arguments: Any) -> Callable[[int], None]:
        """The kernel on these arguments, as a function of the thread's number.

        An array that outlives the call may be given as its `address`.
        """
        leaves = jax.tree.leaves([arguments[name] for name in self._names])
        words = array("q", [self._first, *[a if type(a) is int else address(a) for a in leaves]])

        def run(thread: int, _alive: Any = leaves) -> None:
            self._function(words.buffer_info()[0], thread)

        return run


def address(x: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(x))  # four times as fast, where it works
    except TypeError, ValueError:
        return x.ctypes.data


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
