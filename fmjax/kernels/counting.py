"""The kernel that counts the rows that hold each feature."""

from functools import cache

import numpy as np

from fmjax.kernels import layout
from fmjax.kernels.builder import Compiled, Kernel
from fmjax.kernels.threads import run_on
from fmjax.rows import Rows

AHEAD = 160  # entries to prefetch


def count_features(rows: Rows, threads: int) -> np.ndarray:
    """[features] int64. Each thread counts its share of the rows in a table of its own."""
    tallies = np.zeros((threads, rows.features), np.uint32)
    kernel = _kernel(rows.values is not None)
    works = [
        kernel.bind(
            **layout.Entries.arguments(rows),
            tally=tally,
            first=rows.ids.size * thread // threads,
            end=rows.ids.size * (thread + 1) // threads,
        )
        for thread, tally in enumerate(tallies)
    ]
    run_on(threads, lambda thread: works[thread](thread))
    return tallies.sum(0, np.int64)


@cache
def _kernel(valued: bool) -> Compiled:
    k = Kernel()
    data, tally = layout.Entries(k, False, valued), k.integers("tally", np.zeros(1, np.uint32))
    first, end = k.integer("first"), k.integer("end")
    with k.loop(first, end) as entry:
        tally.prefetch(data.ids[(entry + AHEAD).at_most(end - 1)])
        feature = data.ids[entry]
        tally[feature] = tally[feature] + (k.is_nonzero(data.values.load(entry)) if valued else 1)
    return k.finish()
