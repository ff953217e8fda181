"""The skeleton that scores rows for a model that pools. Threads take equal runs of rows."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from fmjax.kernels import layout
from fmjax.kernels.builder import Compiled, Kernel, Tree, Variable, address
from fmjax.kernels.lowering import trace
from fmjax.kernels.pairs import PairArithmetic, PairLoops
from fmjax.kernels.threads import run_on
from fmjax.rows import Rows

AHEAD = 96  # entries to prefetch
ENTRIES_PER_THREAD = 50_000  # at least; starting a thread costs about this much


class Scoring(NamedTuple):
    """The JAX functions of a score."""

    term: Callable[..., Any]  # (row, value or None for 1) → terms
    head: Callable[..., Any]  # (shared, sums) → score
    pairs: PairArithmetic | None = None


@lru_cache(maxsize=64)
def _kernels(f: Scoring, tables: str) -> dict[Any, tuple[Compiled, tuple[int, ...]]]:
    """Those that have been built for tables of this description."""
    return {}


class FusedScore:
    """Scores any number of rows, from any thread, with one kernel for each layout of rows."""

    def __init__(self, f: Scoring, shared: Tree, rows: Tree, threads: int) -> None:
        self._f, self._threads = f, threads
        self._blocks = f.pairs.table(rows).shape[1] if f.pairs else 0
        self._tables = {"shared": jax.tree.map(lambda a: a[None], shared), "rows": rows}
        leaves = jax.tree.leaves(self._tables)
        self._built = _kernels(f, str([(a.shape[1:], a.strides[0], a.dtype) for a in leaves]))
        self._addresses = {
            k: list(map(address, jax.tree.leaves(t))) for k, t in self._tables.items()
        }

    def __call__(self, data: Rows, context: Rows | None = None) -> np.ndarray:
        """`context` is one row, whose sums each row of `data` starts from. It is not for pairs."""
        fields = PairLoops.entry_fields(data, self._blocks) if self._f.pairs else None
        key = data.starts is None, data.values is None, fields is None, context is None
        if key not in self._built:
            self._built[key] = self._build(data, fields, context is not None)
        kernel, shape = self._built[key]
        scores = np.empty((len(data), *shape), np.float32)
        threads = max(1, min(self._threads, data.ids.size // ENTRIES_PER_THREAD))
        work = kernel.bind(
            **layout.Entries.arguments(data),
            **self._addresses,
            entry_fields=fields,
            context_ids=context and context.ids,
            context_values=context and context.flat_values,
            context_length=context and context.ids.size,
            scores=scores,
            length=len(data),
            threads=threads,
            last=data.ids.size - 1,
        )
        run_on(threads, work)
        return scores

    def _build(
        self, rows: Rows, fields: Any, has_context: bool
    ) -> tuple[Compiled, tuple[int, ...]]:
        f, k = self._f, Kernel()
        data = layout.Entries(k, rows.starts is not None, rows.values is not None)
        shared, table = (
            k.table(name, arrays, strided=True) for name, arrays in self._tables.items()
        )
        zero = k.zeros(trace(f.term, [table.columns, None])[1])
        shape = trace(f.head, [shared.columns, zero])[1].shape
        scores = k.table("scores", np.empty((1, *shape), np.float32))
        pairs = f.pairs and PairLoops(k, f.pairs, data, table.columns, fields)
        length, threads, last = map(k.integer, ["length", "threads", "last"])
        start = Variable(k, zero)
        if has_context:
            ids = k.integers("context_ids", np.zeros(1, np.int32))
            values = k.table("context_values", np.zeros(1, np.float32))
            with k.loop(0, k.integer("context_length")) as entry:
                start.set(k.add(start.get(), k.apply(f.term, table[ids[entry]], values[entry])))
        with k.loop(length * k.thread // threads, length * (k.thread + 1) // threads) as row:
            sums = Variable(k, start.get())
            with k.loop(*data.span(row)) as entry:
                table.prefetch(data.ids[(entry + AHEAD).at_most(last)], locality=2)
                value = data.values and data.values.load(entry)
                sums.set(k.add(sums.get(), k.apply(f.term, table[data.ids[entry]], value)))
            score = k.apply(f.head, shared[0], sums.get())
            if pairs:
                score = k.add(score, pairs.score(row, (row + 1).at_most(length - 1)))
            scores[row] = score
        return k.finish(), shape
