"""Where the fused loops keep things: tables in memory, and features among threads."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fmjax.arrays import aligned
from fmjax.errors import Unsupported
from fmjax.kernels.builder import Int, Kernel, Tree
from fmjax.kernels.vectors import lanes, vector_type
from fmjax.rows import Rows

MAX_PARTS = 16
ENTRIES_PER_PART = 3  # of a row, at least; or exchanging the sums costs more than making them
UPDATE_COST = 12  # of one distinct feature in a batch, in entries


def interleave(rows: int, like: Tree) -> tuple[Tree, np.ndarray]:
    """A padded table for each leaf of `like`, side by side, so that a row is one run of memory.

    Returns the tables, and the [rows, width] block that they are views of.
    """
    leaves, structure = jax.tree.flatten(like)
    if any(leaf.dtype not in (np.float32, np.int32) for leaf in leaves):
        raise Unsupported("only float32 and int32 state can be fused")
    widths = [vector_type(leaf.shape, leaf.dtype).count for leaf in leaves]
    total = max(sum(widths), 1)
    # Half a cache line of padding at most: that adds no line to those that a row spans.
    block = aligned((rows, lanes(total) if total <= 16 else -(-total // 8) * 8))
    views: list[Any] = [None] * len(leaves)
    at = 0
    for i in sorted(range(len(leaves)), key=lambda i: -widths[i]):
        row = np.empty(leaves[i].shape, leaves[i].dtype)
        strides = 4 * block.shape[1], *row.strides
        views[i] = np.ndarray((rows, *row.shape), row.dtype, block.data, 4 * at, strides)
        at += widths[i]
    return jax.tree.unflatten(structure, views), block


def records(rows: int, like: Tree) -> Tree:
    return interleave(rows, like)[0]


def one_row(tables: Tree) -> Tree:
    """The shape and type of a row of each table."""
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), tables)


def separate(rows: int, like: Tree) -> Tree:
    """A padded table for each leaf of `like`, each in its own memory."""
    return jax.tree.map(lambda leaf: records(rows, leaf), like)


@dataclass(frozen=True)
class Parts:
    """Rows cut at fixed feature ids into parts. A thread owns some parts, and so their features.

    Attributes:
        count: a power of two. It follows from the data alone, and the parts' sums are added as a
            binary tree, so the result does not depend on the number of threads.
        width: the entries in each row, or 0 for ragged rows.
        cuts: where the parts begin: [count + 1] columns, or [rows · count + 1] entries if ragged.
    """

    count: int
    width: int
    cuts: np.ndarray


def whole(rows: Rows) -> Parts:
    """Each row as one part."""
    if rows.starts is not None:
        return Parts(1, 0, rows.starts)
    return Parts(1, rows.ids.shape[1], np.array([0, rows.ids.shape[1]], np.int64))


def part_count(rows: Rows) -> int:
    mean = rows.ids.size / len(rows)
    return min(MAX_PARTS, 1 << max(int(mean / ENTRIES_PER_PART).bit_length() - 1, 0))


def balanced(rows: Rows, batch_size: int, count: int) -> Parts:
    """Parts of about equal work, judged from a batch spread over the rows."""
    if count == 1:
        return whole(rows)
    sample = rows[:: max(1, len(rows) // batch_size)]
    ids, occurrences = np.unique(sample.ids, return_counts=True)
    work = occurrences + UPDATE_COST
    if rows.starts is None:
        column = np.searchsorted(sample.ids.min(0), ids, "right") - 1
        return Parts(count, rows.ids.shape[1], _halve(np.bincount(column, work), count))
    limits = np.append(ids, rows.features)[_halve(work, count)[1:-1]]
    return Parts(count, 0, _ragged_cuts(rows, limits))


def _halve(work: np.ndarray, count: int) -> np.ndarray:
    """[count + 1] cuts of `work`, by halving, so that every level of the tree is balanced."""
    total = np.append(0, np.cumsum(work))
    cuts = np.array([0, len(work)], np.int64)
    while len(cuts) <= count:
        halfway = (total[cuts[:-1]] + total[cuts[1:]]) / 2
        middles = np.searchsorted((total[:-1] + total[1:]) / 2, halfway)
        cuts = np.sort(np.append(cuts, middles))
    return cuts


def _ragged_cuts(rows: Rows, limits: np.ndarray) -> np.ndarray:
    assert rows.starts is not None
    count = len(limits) + 1
    part_of = np.repeat(np.arange(count, dtype=np.int8), np.diff([0, *limits, rows.features]))
    sizes = np.zeros(len(rows) * count + 1, np.int64)
    for first in range(0, len(rows), 2**13):
        starts = rows.starts[first : first + 2**13 + 1]
        cell = np.repeat(np.arange(len(starts) - 1) * count, np.diff(starts))
        cell += part_of[rows.ids[starts[0] : starts[-1]]]
        found = np.bincount(cell)
        sizes[first * count + 1 :][: len(found)] = found
    return np.cumsum(sizes, out=sizes)


class Entries:
    """A kernel's view of rows and their parts."""

    def __init__(self, k: Kernel, rows: Rows, parts: Parts) -> None:
        given = self.arguments(rows, parts)
        self.k, self.count, self.ragged = k, parts.count, rows.starts is not None
        self.width = k.integer("width")
        self.cuts = k.integers("cuts", parts.cuts)
        self.ids = k.integers("ids", given["ids"])
        self.values = k.table("values", given["values"]).columns

    @staticmethod
    def arguments(rows: Rows, parts: Parts) -> dict[str, Any]:
        values = None if rows.values is None else rows.values.ravel()
        return {"ids": rows.ids.ravel(), "values": values, "width": parts.width, "cuts": parts.cuts}

    def prefetch(self, row: Int) -> None:
        with self.k.loop(self.start(row, 0), self.start(row, self.count) + 15, 16) as entry:
            for column in jax.tree.leaves([self.ids, self.values]):
                column.prefetch(entry)

    def start(self, row: Int, part: Int | int) -> Int:
        """The first entry of a part; part `count` is the end of the row."""
        if self.ragged:
            return self.cuts[row * self.count + part]
        return row * self.width + self.cuts[part]
