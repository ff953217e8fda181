"""Prepare data for Gibbs sampling or ALS, on XLA or on the CPU kernels."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from fmjax.arrays import aligned, checked_column, finite_floats
from fmjax.blocks import Blocked, Collapsed
from fmjax.errors import InputError
from fmjax.executors.choice import Executor
from fmjax.machine import accelerator, available_cores
from fmjax.models.forms import Params
from fmjax.rows import Rows
from fmjax.solvers.backends import Backend, OnHost
from fmjax.solvers.stages import SweepData, stage_bounds, staged

MAX_CLASSES = 100
MAX_COPIES = 200_000_000  # latents of a weighted probit
MAX_PADDING = 16  # the stages may hold this many times the data's entries
# For fewer, compiling for an accelerator takes longer than it saves.
ACCELERATED_ENTRIES = 1_000_000
WORK_PER_THREAD = 200_000  # entries × rank, at least


def sweep_data(
    x: Any,
    y: Any,
    *,
    task: str = "regression",
    weight: Any = None,
    groups: Any = None,
    executor: Executor = "xla",
    threads: int | None = None,
    sample: bool = True,
) -> SweepData:
    """Check the training data, and lay it out for `gibbs_solver` or `als_solver`.

    Args:
        x: `Rows`, `Blocked` rows, a SciPy sparse matrix or a dense [rows, features] matrix.
        y: [rows] numbers; 0 or 1; or for "ordinal" the classes 0, 1, 2, ….
        task: "regression", "binary" or "ordinal".
        weight: [rows] frequency weights. To sample a probit they must be whole numbers, as each
            copy of a row has its own latent variable.
        groups: [features], numbers from 0. A group shares its priors. By default, the fields.
        executor: with "xla" the data is a pytree, and the step can be jitted or scanned. "fused"
            runs CPU kernels on NumPy arrays, and takes any sparse rows and blocks. "auto" takes XLA
            on an accelerator, if the data allows it and is large.
        threads: the most that the CPU kernels may use; all cores by default.
        sample: False if the data is only for ALS, which takes any weights.

    Returns:
        The `data` that the solver's `init` and `step` take.
    """
    x = _blocked(x)
    if task not in ("regression", "binary", "ordinal") or not len(x):
        raise InputError(f"a sweep needs rows and a regression, binary or ordinal task, not {task}")
    bounds = {"regression": (-np.inf, np.inf), "binary": (0, 1)}.get(task, (0, MAX_CLASSES - 1))
    y = checked_column(y, "y", len(x), *bounds)
    given = weight is not None
    weight = checked_column(weight if given else np.ones(len(x)), "weight", len(x), 0, np.inf)
    if not weight.all():
        if not weight.any():
            raise InputError("every sample weight is zero")
        x, y, weight = x[weight > 0], y[weight > 0], weight[weight > 0]
    copies, cuts = None, np.zeros(1, np.float32)
    if task != "regression":
        if (y % 1).any():
            raise InputError(f"y, row {np.argmax(y % 1 > 0)}: a class must be a whole number")
        y = y.astype(np.int32)
        copies = _copies(weight) if sample and (weight != 1).any() else None
        cuts = _first_cuts(y, weight) if task == "ordinal" else cuts
    uses = [x.main.counts() > 0, *(b.rows[np.unique(b.index)].counts() > 0 for b in x.blocks)]
    if np.sum(uses, 0).max() > 1:
        raise InputError(f"feature {np.sum(uses, 0).argmax()} is in two blocks")
    present, groups = np.any(uses, 0), _groups(x, groups)
    sizes = np.bincount(groups, present).astype(np.float32)
    parts = task, y, weight, copies, cuts, groups, present, sizes

    stages = stage_bounds(x.main)
    fits = not x.blocks and len(stages) * len(x) <= MAX_PADDING * x.main.ids.size + 10**7
    gains = accelerator() and fits and x.main.ids.size >= ACCELERATED_ENTRIES
    if executor == "xla" or (executor == "auto" and gains):
        if not fits:
            raise InputError(
                "blocks, and features that nearly all share rows, need executor='fused'"
            )
        return jax.device_put(SweepData(*parts, staged(x.main, stages)))
    return HostData(*parts, _Kernels(x, stages, weight, threads or available_cores()))


@dataclass(frozen=True)
class HostData(SweepData):
    """The same data in NumPy. It holds scratch memory, so it serves one step at a time."""

    def backend(self, key: Any, sweep: Any) -> Backend:
        return OnHost(key, sweep, self.x.share)

    def scores(self, params: Params) -> Any:
        return self.x.scores(params.w, params.v) + params.w0

    def coordinates(
        self, w0: Any, theta: Any, target: Any, given: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        theta = np.array(theta, np.float32, order="C")
        e = target - w0 - self.x.scores(theta[:, 0], theta[:, 1:])
        alpha, *prior, noise = given
        self.x.update(theta, e, (np.float32(alpha), *map(np.array, prior), self.groups, noise))
        return theta, target - e


class _Kernels:
    """Threads share out the features of a stage, so their number changes no bit."""

    def __init__(self, x: Blocked, stages: np.ndarray, weight: np.ndarray, threads: int) -> None:
        from fmjax.kernels import coordinates
        from fmjax.kernels.threads import run_on, share

        self._run, self._code, self.threads = run_on, coordinates, threads
        self.share = partial(share, threads)
        self._root = np.sqrt(weight)
        self._collapsed = Collapsed(x)
        self._rows = _arrays(self._collapsed.rows.to_sparse())
        self._columns = _arrays(x.main.to_sparse().tocsc())
        self._blocks = []
        for index, rows in x.blocks:
            own = np.flatnonzero(rows.counts())
            columns = _arrays(rows.to_sparse().tocsc()[:, own])
            order = np.argsort(index, kind="stable")
            ends = np.searchsorted(index[order], np.arange(len(rows) + 1))
            self._blocks.append((own, columns, (order, ends), weight[order]))
        self._stages, self._q = stages, np.zeros((0, 0), np.float32)
        self._elsewhere = np.concatenate([np.zeros(0, int), *(block[0] for block in self._blocks)])

    def scores(self, w: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Without the bias. It leaves the rows' sums in `_q`."""
        rows, rank = len(self._root), v.shape[1]
        if self._q.shape != (rows, rank):
            self._plan(rank)
        tables = [np.array(a, np.float32, order="C") for a in self._collapsed.tables(w, v)]
        scores = np.empty(rows, np.float32)
        count = self._threads_for(len(self._rows[1]))

        def work(t: int) -> None:
            span = rows * t // count, rows * (t + 1) // count
            self._code.sums_and_scores(*span, self._rows, *tables, self._q, scores)

        self._run(count, work)
        return scores

    def update(self, theta: np.ndarray, e: np.ndarray, given: tuple[Any, ...]) -> None:
        # The main rows lack these features, and would draw them from the prior.
        kept = theta[self._elsewhere]
        for cuts in self._cuts:

            def work(t: int, cuts: Any = cuts) -> None:
                shared = self._columns, self._root, theta, self._q, e, given
                self._code.update_features(cuts[t], cuts[t + 1], *shared, self._scratch[t])

            self._run(len(cuts) - 1, work)
        theta[self._elsewhere] = kept
        for block in self._blocks:
            self._code.update_block(*block, theta, self._q, e, given)

    def _threads_for(self, entries: int) -> int:
        return int(max(1, min(self.threads, entries * self._q.shape[1] // WORK_PER_THREAD)))

    def _plan(self, rank: int) -> None:
        """For each stage, where each thread's features begin. Small stages run on as one."""
        starts = self._columns[0]
        self._q = aligned((len(self._root), rank))
        self._cuts = list[list[int]]()
        work = starts + 8 * np.arange(len(starts))
        for first, end in pairwise(self._stages.tolist()):
            count = min(self._threads_for(work[end] - work[first]), end - first)
            if count == 1 and self._cuts and len(self._cuts[-1]) == 2:
                self._cuts[-1][1] = end
            else:
                middles = (work[first:end] + work[first + 1 : end + 1]) / 2
                shares = np.linspace(work[first], work[end], count + 1)[1:-1]
                self._cuts.append([first, *(first + middles.searchsorted(shares)).tolist(), end])
        room = (rank + 2) * (int(np.diff(starts).max()) + 64)
        self._scratch = [aligned((room,)) for _ in range(max(map(len, self._cuts)) - 1)]


def _arrays(matrix: Any) -> tuple[np.ndarray, ...]:
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data


def _blocked(x: Any) -> Blocked:
    if isinstance(x, Blocked):
        return x
    if not isinstance(x, Rows):
        x = Rows.from_sparse(x) if hasattr(x, "tocsr") else Rows.from_dense(finite_floats(x, "x"))
    return Blocked(x.astype(np.float32), ())


def _groups(x: Blocked, groups: Any) -> np.ndarray:
    if groups is None:
        groups = x.main.fields if x.main.fields is not None else x.main.fields_by_position()
    groups = np.zeros(x.features, int) if groups is None else np.asarray(groups)
    whole = groups.shape == (x.features,) and groups.dtype.kind in "iu"
    if not whole or not 0 <= groups.min() <= groups.max() <= 2 * x.features:
        raise InputError(f"groups must give a number from 0 to each of {x.features} features")
    return groups.astype(np.int32)


def _copies(weight: np.ndarray) -> np.ndarray:
    if (weight % 1).any() or weight.sum() > MAX_COPIES:
        raise InputError(
            "Gibbs sampling of a probit draws a latent for each copy of a row, so the weights must "
            f"be whole numbers, with a sum of at most {MAX_COPIES:,}"
        )
    return np.repeat(np.arange(len(weight), dtype=np.int32), weight.astype(int))


def _first_cuts(y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri

    totals = np.bincount(y, weight, 2) + 0.5
    return ndtri(np.cumsum(totals)[:-1] / totals.sum()).astype(np.float32)
