"""Features that are computed from an encoded row: crosses of categories, and leaves of trees.

Both read a row through its slots. Each feature of the encoder belongs to one slot, usually its
column. A block of derived features adds the same number of entries to every row.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np

from fmjax.data.encoder import side_by_side
from fmjax.errors import InputError
from fmjax.rows import Rows, as_rows

CELLS = 2**16  # rows × entries at a time, to stay in the cache
MAX_DEPTH = 10  # of a tree
ODD = np.uint64(0x9E3779B97F4A7C15)
Entries = tuple[np.ndarray, np.ndarray]  # [rows, m] ids within a block, and their values


def slot_sums(rows: Rows, slots: np.ndarray, per_entry: np.ndarray, count: int) -> np.ndarray:
    """[rows, count]: the sum of `per_entry` over each row's entries in each slot."""
    cells = np.repeat(np.arange(len(rows)) * count, rows.lengths) + slots[rows.ids.ravel()]
    return np.bincount(cells, per_entry, len(rows) * count).reshape(-1, count)


def slot_codes(rows: Rows, slots: np.ndarray, count: int) -> np.ndarray:
    """[rows, count]: 1 more than the id in each slot, or 0 if it has none."""
    present = (rows.ids.ravel() + 1.0) * (rows.flat_values != 0)
    return slot_sums(rows, slots, present, count).astype(np.uint64)


def cross_keys(codes: np.ndarray, members: Sequence[int]) -> np.ndarray:
    """[rows]: one number for the codes of these slots together, modulo 2⁶⁴."""
    keys = codes[:, members[0]]
    for slot in members[1:]:
        keys = keys * ODD + codes[:, slot]
    return keys


class Crosses(msgspec.Struct, tag="crosses", dict=True, eq=False):
    """For each of some pairs or triples of slots, a feature for each combination that is common.

    Attributes:
        slots: [features], the slot of each of the encoder's features.
        members: the slots of each cross.
        keys: for each cross, the sorted `cross_keys` that have a feature.
    """

    slots: np.ndarray
    members: list[Annotated[list[int], msgspec.Meta(min_length=2, max_length=3)]]
    keys: list[np.ndarray]

    @cached_property
    def groups(self) -> np.ndarray:
        """For each feature, the number of its penalty."""
        return np.repeat(np.arange(len(self.keys)), list(map(len, self.keys)))

    @property
    def width(self) -> int:
        return len(self.keys)

    def entries(self, rows: Rows) -> Entries:
        codes = slot_codes(rows, self.slots, self.slot_count)
        ids, values = (np.empty((self.width, len(rows)), kind) for kind in (np.int32, np.float32))
        first = 0
        for i, (members, known) in enumerate(zip(self.members, self.keys, strict=True)):
            keys = cross_keys(codes, members)
            at = np.minimum(known.searchsorted(keys), len(known) - 1)
            ids[i], values[i], first = first + at, known[at] == keys, first + len(known)
        return ids.T, values.T

    def is_sound(self) -> bool:
        named = [slot for members in self.members for slot in members]
        return (
            len(self.members) == len(self.keys)
            and all(k.dtype == np.uint64 and k.ndim == 1 and k.size for k in self.keys)
            and 0 <= min(named, default=-1) <= max(named) < self.slot_count
        )

    @cached_property
    def slot_count(self) -> int:
        return int(self.slots.max()) + 1


def tree_inputs(rows: Rows, slots: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """[rows, directions × count]: Σ x · score over the entries of each slot."""
    ids, x = rows.ids.ravel(), rows.flat_values
    sums = [slot_sums(rows, slots, x * direction[ids], count) for direction in scores]
    return np.hstack(sums, dtype=np.float32)


class Leaves(msgspec.Struct, tag="leaves", dict=True, eq=False):
    """A feature for each leaf of some trees over the `tree_inputs`.

    Attributes:
        slots: as for `Crosses`.
        scores: [directions, features].
        inputs, thresholds: [trees, nodes]. A row goes right if that input is above the threshold.
        children: [trees, nodes, 2], left and right. Node 0 is the root. A leaf is its own child.
        value: that of each entry.
    """

    slots: np.ndarray
    scores: np.ndarray
    inputs: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    value: float

    @cached_property
    def groups(self) -> np.ndarray:
        return np.zeros(self._is_leaf.sum(), int)

    @property
    def width(self) -> int:
        return len(self.inputs)

    def entries(self, rows: Rows) -> Entries:
        x = tree_inputs(rows, self.slots, self.scores, self.slot_count)
        roots, children, leaf_ids = self.flat
        nodes, firsts = np.tile(roots, (len(x), 1)), np.arange(len(x))[:, None] * x.shape[1]
        for _ in range(MAX_DEPTH):
            goes_right = x.take(firsts + self.inputs.take(nodes)) > self.thresholds.take(nodes)
            nodes = children.take(2 * nodes + goes_right)
        return leaf_ids.take(nodes), np.full(nodes.shape, self.value, np.float32)

    def is_sound(self) -> bool:
        shape, columns = self.inputs.shape, len(self.scores) * self.slot_count
        return bool(
            (len(shape), self.thresholds.shape, self.children.shape) == (2, shape, (*shape, 2))
            and self.scores.shape[1:] == self.slots.shape
            and self.inputs.dtype == self.children.dtype == np.int32
            and self._is_leaf.any(1).all()
            and 0 <= self.inputs.min(initial=0) <= self.inputs.max(initial=0) < columns
            and 0 <= self.children.min(initial=0) <= self.children.max(initial=0) < shape[1]
        )

    @cached_property
    def slot_count(self) -> int:
        return int(self.slots.max()) + 1

    @cached_property
    def _is_leaf(self) -> np.ndarray:
        return self.children[..., 0] == np.arange(self.children.shape[1])[None]

    @cached_property
    def flat(self) -> tuple[np.ndarray, ...]:
        """With all trees' nodes numbered in turn: (the roots, the children, the leaves' ids)."""
        roots = np.arange(self.width) * self.inputs.shape[1]
        leaf_ids = np.maximum(np.cumsum(self._is_leaf) - 1, 0)
        return roots, (self.children + roots[:, None, None]).ravel(), leaf_ids


Block = Crosses | Leaves


def with_derived(x: Rows | np.ndarray, blocks: Sequence[Block]) -> Any:
    """The rows with each block's entries after their own."""
    if not blocks:
        return x
    rows, width = as_rows(x), sum(block.width for block in blocks)
    ids, values = (np.empty((len(rows), width), kind) for kind in (np.int32, np.float32))
    first, column = rows.features, 0
    for block in blocks:
        own = slice(column, column := column + block.width)
        step = max(CELLS // max(block.width, rows.ids.size // max(len(rows), 1)), 1024)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            ids[part, own], values[part, own] = block.entries(rows[part])
        ids[:, own] += first
        first += len(block.groups)
    if rows.starts is None:
        values = np.hstack([rows.flat_values.reshape(rows.ids.shape), values])
        return Rows(np.hstack([rows.ids, ids]), values, None, first)
    added = ids.ravel(), values.ravel(), np.full(len(rows), width)
    return Rows(*side_by_side([(rows.ids, rows.flat_values, rows.lengths), added]), first)


def check_blocks(blocks: Sequence[Block], features: int) -> None:
    """Validate deserialised blocks for an encoder of so many features."""
    for block in blocks:
        slots = block.slots
        fits = (slots.shape, slots.dtype) == ((features,), np.int32)
        if not (fits and 0 <= slots.min() <= slots.max() <= features and block.is_sound()):
            raise InputError("the derived features do not match the encoder")
