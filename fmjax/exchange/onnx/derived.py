"""The features that `auto` and `poly2` compute from an encoded row, as nodes of a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fmjax.data.crosses import pair_bucket
from fmjax.data.derived import MAX_DEPTH, ODD, Block, Crosses, Leaves
from fmjax.exchange.onnx.entries import Entries, side_by_side
from fmjax.exchange.onnx.graph import DOUBLE, FLOAT, INTEGER, Value


def with_derived(rows: Entries, blocks: Sequence[Block], features: int) -> Entries:
    """As `fmjax.data.derived.with_derived`. The models that take these ignore fields."""
    found = [rows]
    for block in blocks:
        entries: Any = _crosses if isinstance(block, Crosses) else _leaves
        found.append(entries(rows, block, features))
        features += len(block.groups)
    return side_by_side(found)


def with_hashed_pairs(rows: Entries, buckets: int, features: int) -> Entries:
    """As `fmjax.data.crosses.with_crosses`."""
    graph = rows.ids.graph
    low, high = rows.ids.expand_dims(2), rows.ids.expand_dims(1)
    ids = pair_bucket(low.astype(np.uint64), high.astype(np.uint64), buckets).astype(INTEGER)
    values = rows.values.expand_dims(2) * rows.values.expand_dims(1) * (low < high).astype(FLOAT)
    flat = (graph.op("Flatten", each, axis=1) for each in (ids + features, values))
    return side_by_side([rows, Entries(*flat, None, rows.most**2)])  # type: ignore[call-arg, arg-type]


def _slot_sums(rows: Entries, block: Block, per_entry: Value) -> Value:
    graph = rows.ids.graph
    zeros, slots = (
        graph.filled(rows.ids, np.zeros(block.slot_count)),
        graph.take(block.slots, rows.ids),
    )
    return graph.op("ScatterElements", zeros, slots, per_entry, axis=1, reduction="add")


def _crosses(rows: Entries, block: Crosses, first: int) -> Entries:
    """One lookup serves all crosses: each key is extended by the number of its cross."""
    graph, numbers = rows.ids.graph, np.arange(block.width, dtype=np.uint64)
    present = graph.where(rows.values.equals(0), 0, rows.ids + 1).astype(DOUBLE)
    codes = graph.op("Pad", _slot_sums(rows, block, present), [0, 0, 0, 1]).astype(np.uint64)
    members = np.array([[-1, *slots][-3:] for slots in block.members])  # a pair begins with a zero
    a, b, c = (graph.take(codes, slots, 1) for slots in members.T)
    keys = ((a * ODD + b) * ODD + c) * ODD + numbers
    known = np.concatenate(block.keys) * ODD + numbers[block.groups]
    table = {key: id_ for id_, key in enumerate(known.view(INTEGER).tolist(), first)}
    return Entries.of_ids(graph.look_up(keys.astype(INTEGER), table, -1), np.zeros(block.width))


def _leaves(rows: Entries, block: Leaves, first: int) -> Entries:
    graph, (roots, children, leaf_ids) = rows.ids.graph, block.flat
    x = rows.values.astype(np.result_type(FLOAT, block.scores))
    products = ((x * graph.take(each.astype(x.dtype), rows.ids)) for each in block.scores)
    sums = [_slot_sums(rows, block, each.astype(DOUBLE)) for each in products]
    x = graph.concatenate(sums, 1).astype(FLOAT).astype(block.thresholds.dtype)
    nodes, inputs, thresholds = (
        graph.filled(x, roots),
        block.inputs.ravel(),
        block.thresholds.ravel(),
    )
    children = children.astype(INTEGER)
    for _ in range(MAX_DEPTH):
        tested = graph.op("GatherElements", x, graph.take(inputs, nodes), axis=1)
        goes_right = tested > graph.take(thresholds, nodes)
        nodes = graph.take(children, 2 * nodes + goes_right.astype(INTEGER))
    values = graph.filled(x, np.full(block.width, block.value, FLOAT))
    return Entries.fixed(graph.take(leaf_ids + first, nodes), values, np.zeros(block.width))
