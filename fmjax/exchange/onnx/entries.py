"""Encoded rows inside a graph, and what changes their layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fmjax.exchange.onnx.graph import FLOAT, INTEGER, Graph, Value

USUAL_MOST = 32  # entries of a column that varies in length, for a model of one fixed width


class Entries(NamedTuple):
    """Rows of features, padded with the value 0. A padding's id may be −1.

    Attributes:
        ids, values: [rows, m].
        fields: [m], if m is the same in every request and each place has one field; else None.
        most: how many entries a row may have, where a model needs a fixed number.
    """

    ids: Value
    values: Value
    fields: np.ndarray | None
    most: int

    @classmethod
    def fixed(cls, ids: Value, values: Value, fields: Any) -> Entries:
        return cls(ids, values, np.asarray(fields, np.int32), len(fields))

    @classmethod
    def of_ids(cls, ids: Value, fields: Any) -> Entries:
        """Each id has the value 1, and −1 has the value 0."""
        return cls.fixed(ids, (ids >= 0).astype(FLOAT), fields)

    @property
    def shape(self) -> tuple[str, str | int]:
        return "rows", "entries" if self.fields is None else len(self.fields)

    def of_features(self, table: np.ndarray) -> Value:
        """[rows, m, …]: each entry's row of a table."""
        graph = self.ids.graph
        if table.ndim > 1:
            return graph.take(table, self.ids)
        # Gather copies single numbers several times more slowly.
        flat = graph.op("GatherElements", table, graph.op("Reshape", self.ids, [-1]))
        return graph.op("Reshape", flat, graph.op("Shape", self.ids), allowzero=1)

    def in_id_order(self) -> Entries:
        """As `Rows` holds them, with any padding last. A user's score may depend on the order."""
        graph = self.ids.graph
        keys = graph.where(self.ids < 0, -(2**31), self.ids * -1)
        at = graph.top_k(keys, keys.size(1))[1]
        ids, values = (graph.op("GatherElements", a, at, axis=1) for a in (self.ids, self.values))
        return Entries(ids, values, None, self.most)

    def compacted(self) -> Entries:
        """With exactly `most` places. A request with a longer row fails."""
        graph = self.ids.graph
        ids = graph.op("Pad", self.ids, [0, 0, 0, self.most], -1)
        values, is_real = (
            graph.op("Pad", self.values, [0, 0, 0, self.most]),
            (ids >= 0).astype(FLOAT),
        )
        graph.refuse(is_real.sum(1) > self.most, f"this model takes {self.most} features in a row")
        at = graph.top_k(is_real, [self.most])[1]
        ids, values = (graph.op("GatherElements", a, at, axis=1) for a in (ids, values))
        return Entries(ids, values, None, self.most)


def side_by_side(blocks: Sequence[Entries]) -> Entries:
    graph, (ids, values, fields, most) = blocks[0].ids.graph, zip(*blocks, strict=True)
    joined = None if any(each is None for each in fields) else np.concatenate(fields)
    return Entries(graph.concatenate(ids, 1), graph.concatenate(values, 1), joined, sum(most))


def sorted_with_repeats(ids: Value) -> tuple[Value, Value]:
    """(each row's ids in descending order, whether each equals the next one). −1 is padding."""
    graph = ids.graph
    ids = graph.op("Pad", ids, [0, 0, 0, 1], -1)
    ordered = graph.top_k(ids, ids.size(1))[0]
    return ordered.slice(1, 0, -1), ordered.slice(1, 0, -1).equals(ordered.slice(1, 1))


def csr_rows(graph: Graph, starts: np.ndarray, rows: Value, *arrays: np.ndarray) -> list[Value]:
    """Some rows of CSR arrays, as [rows, longest]. Integers are padded with −1, and floats with 0.

    The row number −1 gives an empty row.
    """
    firsts, lengths = (
        graph.take(np.append(a, 0).astype(INTEGER)[:, None], rows)
        for a in (starts[:-1], np.diff(starts))
    )
    longest = graph.op("ReduceMax", graph.op("Pad", lengths, [0, 0, 1, 0], 1), keepdims=0)
    steps = graph.op("Range", 0, longest, 1)
    at = graph.where(steps < lengths, firsts + steps, graph.value(-1))
    padded = (np.append(a, np.array(0 if a.dtype.kind == "f" else -1, a.dtype)) for a in arrays)
    taken = (graph.take(array, at) for array in padded)
    return [each if each.dtype.kind == "f" else each.astype(INTEGER) for each in taken]
