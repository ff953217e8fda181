"""Build an ONNX graph from Python expressions, and write it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fmjax import __version__
from fmjax.errors import InputError
from fmjax.files import atomic

OPSETS, IR_VERSION = {"": 20, "ai.onnx.ml": 4}, 9  # the first to split and match strings
TEXT, FLOAT, DOUBLE, INTEGER, BOOL = (np.dtype(name) for name in ("O", "f4", "f8", "i8", "?"))
MAX_BYTES = 2**31 - 2**20  # of one file, which is a protocol buffer
EXTERNAL_FROM = 2**16  # bytes of an array, and its alignment in the file of external data
_PREDICATES = "Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf RegexFullMatch".split()
_INTERNAL = "fmjax/"  # begins each name that is not an input's or an output's


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a graph. Its operators broadcast, and cast a constant to its own type."""

    graph: Graph
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # so that an array on the left leaves the operation to this class

    def apply(self, kind: str, other: Any, reflected: bool = False, **attributes: Any) -> Value:
        """A binary operator."""
        other = other if isinstance(other, Value) else np.asarray(other, self.dtype)
        return self.graph.op(kind, *((other, self) if reflected else (self, other)), **attributes)

    __add__ = __radd__ = partialmethod(apply, "Add")
    __mul__ = __rmul__ = partialmethod(apply, "Mul")
    __sub__ = partialmethod(apply, "Sub")
    __rsub__ = partialmethod(apply, "Sub", reflected=True)
    __truediv__ = partialmethod(apply, "Div")
    __mod__ = partialmethod(apply, "Mod")
    __lt__ = partialmethod(apply, "Less")
    __gt__ = partialmethod(apply, "Greater")
    __ge__ = partialmethod(apply, "GreaterOrEqual")
    __and__ = partialmethod(apply, "And")
    __or__ = partialmethod(apply, "Or")
    __xor__ = partialmethod(apply, "BitwiseXor")
    __lshift__ = partialmethod(apply, "BitShift", direction="LEFT")
    __rshift__ = partialmethod(apply, "BitShift", direction="RIGHT")
    equals = partialmethod(apply, "Equal")

    def __invert__(self) -> Value:
        return self.graph.op("Not", self)

    def astype(self, dtype: Any) -> Value:
        if self.dtype == dtype:
            return self
        return self.graph.op("Cast", self, dtype=dtype, to=_element_type(dtype))

    def expand_dims(self, *axes: int) -> Value:
        return self.graph.op("Unsqueeze", self, list(axes))

    def sum(self, axis: int, keepdims: bool = False) -> Value:
        return self.graph.op("ReduceSum", self, [axis], keepdims=int(keepdims))

    def clip(self, low: float, high: float) -> Value:
        return self.graph.op("Clip", self, *np.array([low, high], self.dtype))

    def slice(self, axis: int, start: int, end: int = 2**62) -> Value:
        return self.graph.op("Slice", self, [start], [end], [axis])

    def size(self, axis: int) -> Value:
        """The length of an axis, with the shape [1]."""
        return self.graph.op("Shape", self, dtype=INTEGER, start=axis, end=axis + 1)


class Graph:
    """Collects nodes. Equal ones are made once, and those that no output needs are left out.

    Attributes:
        metadata: text that is saved with the graph, by key.
    """

    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._made: dict[Any, Any] = {}
        self._checks: dict[str, Value] = {}

    def input(self, name: str, dtype: np.dtype, shape: Sequence[int | str], form: str) -> Value:
        """`form` says in words what the input must hold."""
        self._inputs.append(helper.make_tensor_value_info(name, _element_type(dtype), shape, form))
        return Value(self, name, dtype)

    def output(self, name: str, value: Value, shape: Sequence[int | str], form: str) -> None:
        """An output of numbers depends on every check so far, so that no runtime leaves one out."""
        if self._checks and value.dtype != TEXT:
            zeros = self.op("Concat", *self._checks.values(), axis=0)
            value = value + zeros.sum(0).astype(value.dtype)
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        kind = _element_type(value.dtype)
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape, form))

    def op(self, kind: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> Value:
        """A node with one output, which by default has the type of the first input."""
        values = list(map(self.value, inputs))
        dtype = dtype or (BOOL if kind in _PREDICATES else values[0].dtype)
        return self.node(kind, values, [dtype], **attributes)[0]

    def node(
        self, kind: str, inputs: Sequence[Any], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Value]:
        """A node with an output of each of `dtypes`."""
        names = [self.value(given).name for given in inputs]
        key = kind, *names, repr(attributes)
        if key not in self._made:
            self._made[key] = self._add(kind, names, dtypes, **attributes)
        return list(self._made[key])

    def value(self, given: Any) -> Value:
        """An array, a list or a number as a constant."""
        if isinstance(given, Value):
            return given
        array = np.asarray(given)
        array = array.astype(TEXT) if array.dtype.kind == "U" else array
        key = (array.dtype, array.shape, str(array.tolist())) if array.size < 100 else id(array)
        if key not in self._made:
            self._made[key] = Value(self, f"{_INTERNAL}array{len(self._arrays)}", array.dtype)
            self._arrays[self._made[key].name] = array
        return self._made[key]

    def where(self, condition: Value, chosen: Any, otherwise: Value) -> Value:
        chosen = chosen if isinstance(chosen, Value) else np.asarray(chosen, otherwise.dtype)
        return self.op("Where", condition, chosen, otherwise, dtype=otherwise.dtype)

    def take(self, table: Any, at: Any, axis: int = 0) -> Value:
        """The entries `at` of an axis. A negative position counts from the end."""
        return self.op("Gather", table, at, axis=axis)

    def stack(self, columns: Sequence[Value]) -> Value:
        """From n tensors of shape [rows] to one of shape [rows, n]."""
        if len(columns) < 3:
            return self.concatenate([column.expand_dims(1) for column in columns], 1)
        rows = self.op("Reshape", self.concatenate(columns, 0), [len(columns), -1])
        return self.op("Transpose", rows)

    def concatenate(self, parts: Sequence[Any], axis: int) -> Value:
        return self.value(parts[0]) if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def filled(self, like: Value, row: Any) -> Value:
        """[rows, n]: the constant `row` for each row of `like`."""
        return self.op("Expand", row, self.concatenate([like.size(0), [len(row)]], 0))

    def top_k(self, x: Value, k: Any) -> list[Value]:
        """The k largest along the last axis, in order, and their positions."""
        return self.node("TopK", [x, k], [x.dtype, INTEGER])

    def look_up(self, keys: Value, table: dict[Any, int], default: int) -> Value:
        """The integer that `table` gives each text or number."""
        table = table or {"" if keys.dtype == TEXT else 0: default}
        if (same := self._made.get((keys.name, default))) and same[0] == table:
            return same[1]
        known: dict[str, Any] = {"keys_strings": list(table)}
        if keys.dtype != TEXT:
            known = {"keys_tensor": numpy_helper.from_array(np.array(list(table), keys.dtype))}
        values = numpy_helper.from_array(np.fromiter(table.values(), INTEGER, len(table)))
        fallback = numpy_helper.from_array(np.array([default], INTEGER))
        given = known | {"values_tensor": values, "default_tensor": fallback}
        [found] = self._add("LabelEncoder", [keys.name], [INTEGER], domain="ai.onnx.ml", **given)
        self._made[keys.name, default] = table, found
        return found

    def refuse(self, is_wrong: Value, cause: str) -> None:
        """Make a request fail if any entry of `is_wrong` is true.

        ONNX has no assertion. So this reads past the end of a table, in a node whose name is the
        cause, which the runtime's error message shows.
        """
        count = self.op("ReduceSum", is_wrong.astype(INTEGER), keepdims=0)
        inputs = [self.value(np.zeros((1, 1), INTEGER)).name, count.name]
        if count.name not in self._checks:
            name = f"{cause} (check {len(self._checks) + 1})"
            [self._checks[count.name]] = self._add("Gather", inputs, [INTEGER], name=name)

    def describe(self) -> str:
        """A line for each input and output."""

        def line(info: onnx.ValueInfoProto) -> str:
            tensor = info.type.tensor_type
            kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
            shape = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
            return f"  {info.name}: {kind} [{shape}], {info.doc_string}"

        return "\n".join(
            ["inputs:", *map(line, self._inputs), "outputs:", *map(line, self._outputs)]
        )

    def save(self, path: Path) -> None:
        """Write the graph atomically. Arrays that do not fit in it go to a file beside it."""
        needed, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        arrays = {name: array for name, array in self._arrays.items() if name in needed}
        room = MAX_BYTES - sum(node.ByteSize() for node in nodes)
        if room < 0:
            raise InputError("the categories alone exceed ONNX's 2 GB; set data.hash_buckets")
        external = {}
        if sum(array.nbytes for array in arrays.values()) > room:
            large = {
                n: a for n, a in arrays.items() if a.nbytes >= EXTERNAL_FROM and a.dtype != TEXT
            }
            external = _write_external(large, path)
        graph = helper.make_graph(nodes[::-1], "fmjax", self._inputs, self._outputs)
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        model.producer_name, model.producer_version = "fmjax", __version__
        helper.set_model_props(model, self.metadata)
        for name, array in arrays.items():
            tensor = external.get(name) or numpy_helper.from_array(array, name)
            model.graph.initializer.append(tensor)
        with atomic(path) as scratch:
            scratch.write_bytes(model.SerializeToString())

    def _add(self, kind: str, inputs: list[str], dtypes: Sequence[Any], **more: Any) -> list[Value]:
        names = [f"{_INTERNAL}{kind}{len(self._nodes)}.{i}" for i in range(len(dtypes))]
        self._nodes.append(helper.make_node(kind, inputs, names, **more))
        return [Value(self, name, np.dtype(t)) for name, t in zip(names, dtypes, strict=True)]


def _element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _write_external(arrays: dict[str, np.ndarray], path: Path) -> dict[str, onnx.TensorProto]:
    """The file's name holds its checksum, so an older graph never reads a newer one's arrays."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    checksum, tensors = 0, {}
    for array in arrays.values():
        checksum = zlib.crc32(array.data, checksum)
    target = path.with_name(f"{path.name}.{checksum:08x}.data")
    with atomic(target) as scratch, scratch.open("wb") as file:
        for name, array in arrays.items():
            file.write(bytes(-file.tell() % EXTERNAL_FROM))
            tensor = onnx.TensorProto(name=name, dims=array.shape)
            tensor.data_type, tensor.data_location = _element_type(array.dtype), tensor.EXTERNAL
            place = {"location": target.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(array.data)
            tensors[name] = tensor
    return tensors
