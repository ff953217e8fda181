"""Train again with a lower penalty on the factors of sparse ids, and keep the better run.

The learnt penalties cannot get there by their gradient; `fmjax.training.sparse_ids` says why.
"""

from typing import TYPE_CHECKING

import jax
import numpy as np

from fmjax.metrics import sign
from fmjax.models.interface import split
from fmjax.tasks import add_offsets
from fmjax.training import sparse_ids
from fmjax.training.epochs import run_epochs

if TYPE_CHECKING:
    from fmjax.training.fit_sgd import SgdFit

RETRIES, LOWERING = 5, 0.7  # at most; and the factor between their penalties
CHEAP_ENTRIES = 500_000  # up to here a retry is cheap enough without a sign that it is needed
COLLAPSED = 0.05  # the root mean square of a vector's length, below which it never left zero


def best_retry(first: SgdFit) -> SgdFit:
    """`first`, which has finished, or a finished run that is better on the validation rows."""
    problem, task = first.problem, first.task
    rows, groups, learnt = problem.validation, problem.groups, first.kept_l2
    tables = jax.tree.leaves(split(first.sgd.model.tables, first.result.params)[1])
    of_factors = np.array([np.ndim(table) > min(map(np.ndim, tables)) for table in tables])
    if rows is None or not of_factors.any():
        return first
    counts = first.counts.reshape(-1, problem.features).max(0)  # the folds have a copy each
    per_id = sparse_ids.rows_per_id(counts, groups)
    scores = first.validation_scores()
    losses, dloss = task.objective.losses_and_dloss(*add_offsets(scores, rows.y))
    share = sparse_ids.FIRST_SHARE * np.average(dloss.T**2, -1, rows.weight).mean() ** 0.5
    is_sparse = share * per_id**0.5 < first.state.penalties[0][of_factors][0]
    is_sparse &= per_id >= sparse_ids.LEAST_ROWS
    collapsed = is_sparse & _has_collapsed(tables[of_factors.argmax()], counts, groups)
    levels = sparse_ids.noise_levels(problem.everything.x, groups, per_id, collapsed)
    if not (has_collapsed := levels is not None) and problem.entries <= CHEAP_ENTRIES:
        levels = sparse_ids.noise_levels(problem.everything.x, groups, per_id, is_sparse)
    if levels is None:
        return first
    chosen = np.outer(of_factors, collapsed if has_collapsed else is_sparse)

    metric = first.plan.monitor.partition("_")[2]
    best, least = first, sign(metric) * task.evaluate(scores, *rows[1:])[metric]
    before = np.inf
    for attempt in range(RETRIES):
        lower = share * LOWERING**attempt * levels[None]
        retry = first.with_penalties(np.where(chosen, lower, learnt))
        run_epochs(retry, retry.state)
        found = retry.validation_scores()
        value = sign(metric) * task.evaluate(found, *rows[1:])[metric]
        if not (value < before and sparse_ids.gains((scores - found) * dloss, rows.weights)):
            break
        before = value
        # A retry has more rows than `first` had, so a small gain shows nothing by itself.
        gain = losses - task.objective.losses_and_dloss(*add_offsets(found, rows.y))[0]
        if value < least and (has_collapsed or sparse_ids.gains(gain, rows.weights)):
            best, least = retry, value
    return best


def _has_collapsed(table: np.ndarray, counts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group, whether its vectors are about zero."""
    vectors = np.asarray(table)[: len(counts)].reshape(len(counts), -1)
    squares = np.bincount(groups, counts * np.einsum("ik,ik->i", vectors, vectors))
    return squares < COLLAPSED**2 * np.bincount(groups, counts)
