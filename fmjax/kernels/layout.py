"""Where the fused loops keep things: tables in memory, and features among threads."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fmjax.arrays import aligned
from fmjax.errors import Unsupported
from fmjax.kernels.builder import LINE, Int, Kernel, Tree
from fmjax.kernels.threads import share
from fmjax.kernels.vectors import lanes, vector_type
from fmjax.rows import Rows

COPIED_BYTES = 2**18  # of records at a time
MAX_PARTS = 16
ENTRIES_PER_PART = 3  # of a row, at least; or exchanging the sums costs more than making them
RAGGED_ENTRIES_PER_PART = 8  # the end of a part of varying length is a mispredicted branch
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


def unpacked(tables: Tree, block: np.ndarray, threads: int) -> Tree:
    """Contiguous copies of views from `interleave`, whose block is given up.

    A table that is nearly all of the block is moved to its front, so it is never held twice.
    """
    leaves, structure = jax.tree.flatten(tables)
    moved = [4 * table.nbytes > 3 * block.nbytes for table in leaves]
    copies = [
        np.ndarray(a.shape, a.dtype, block.data) if moves else aligned(a.shape, a.dtype)
        for a, moves in zip(leaves, moved, strict=True)
    ]
    last = np.argsort(moved)  # it overwrites the others' rows, so it must also go in order
    copy_rows([copies[i] for i in last], [leaves[i] for i in last], 1 if any(moved) else threads)
    return jax.tree.unflatten(structure, copies)


def copy_rows(targets: Tree, sources: Tree, threads: int) -> None:
    """Copy to or from views of `interleave`, a few rows of all tables at a time, in the cache."""
    pairs = list(zip(*map(jax.tree.leaves, (targets, sources)), strict=True))
    step = max(COPIED_BYTES // max(a.strides[0] for a in pairs[0]), 1)

    def copy(piece: int) -> None:
        rows = slice(piece * step, (piece + 1) * step)
        for target, source in pairs:
            np.copyto(target[rows], source[rows])

    share(threads, -(-len(pairs[0][0]) // step), copy)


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
        cuts: [count + 1], where the parts begin: columns, or feature ids for ragged rows.
    """

    count: int
    cuts: np.ndarray


def part_count(rows: Rows) -> int:
    least = ENTRIES_PER_PART if rows.starts is None else RAGGED_ENTRIES_PER_PART
    return min(MAX_PARTS, 1 << max(int(rows.ids.size / len(rows) / least).bit_length() - 1, 0))


def balanced(rows: Rows, batch_size: int, count: int) -> Parts:
    """Parts of about equal work, judged from a batch spread over the rows."""
    end = rows.ids.shape[1] if rows.starts is None else rows.features
    sample = rows[:: max(1, len(rows) // batch_size)]
    if count == 1 or not sample.ids.size:
        return Parts(count, np.array([0] + [end] * count, np.int64))
    ids, occurrences = np.unique(sample.ids, return_counts=True)
    work = occurrences + UPDATE_COST
    if rows.starts is None:
        column = np.searchsorted(sample.ids.min(0), ids, "right") - 1
        return Parts(count, _halve(np.bincount(column, work), count))
    limits = np.append(ids, end)[_halve(work, count)[1:-1]]
    return Parts(count, np.array([0, *limits, end], np.int64))


def _halve(work: np.ndarray, count: int) -> np.ndarray:
    """[count + 1] cuts of `work`, by halving, so that every level of the tree is balanced."""
    total = np.append(0, np.cumsum(work))
    cuts = np.array([0, len(work)], np.int64)
    while len(cuts) <= count:
        halfway = (total[cuts[:-1]] + total[cuts[1:]]) / 2
        middles = np.searchsorted((total[:-1] + total[1:]) / 2, halfway)
        cuts = np.sort(np.append(cuts, middles))
    return cuts


class Entries:
    """A kernel's view of `Rows`."""

    def __init__(self, k: Kernel, ragged: bool, valued: bool) -> None:
        self.k, self.ragged = k, ragged
        self.width = k.integer("width")
        self.starts = k.integers("starts", np.zeros(1, np.int64))
        self.ids = k.integers("ids", np.zeros(1, np.int32))
        self.values = k.table("values", np.zeros(1, np.float32) if valued else None).columns

    @staticmethod
    def arguments(rows: Rows) -> dict[str, Any]:
        return {
            "ids": rows.ids.ravel(),
            "values": None if rows.values is None else rows.values.ravel(),
            "width": rows.ids.shape[-1],
            "starts": 0 if rows.starts is None else rows.starts,
        }

    def span(self, row: Int) -> tuple[Int, Int]:
        """A row's first entry, and the one after its last."""
        if self.ragged:
            return self.starts[row], self.starts[row + 1]
        return row * self.width, (row + 1) * self.width

    def prefetch(self, start: Int, end: Int) -> None:
        with self.k.loop(start, end + (LINE // 4 - 1), LINE // 4) as entry:
            for column in jax.tree.leaves([self.ids, self.values]):
                column.prefetch(entry.at_most(end - 1))
