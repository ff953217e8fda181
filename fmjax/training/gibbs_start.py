"""Where a Gibbs sampler starts if ids have few rows each.

From random factors the sampler soon draws a high precision, under which they stay noise for ever.
ALS at the penalty of `fmjax.training.sparse_ids` finds real ones, and the sampler then keeps them.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fmjax.executors.sweeps import HostData
from fmjax.models.forms import Params
from fmjax.rows import Dataset
from fmjax.solvers import probit
from fmjax.solvers.gibbs import SweepState, als_solver
from fmjax.training import sparse_ids
from fmjax.training.l2_tuning import FIXED_FACTORS

MOST_ROWS_PER_ID = 100  # with more, the sampler finds the factors by itself
LEAST_ROWS = 2000  # in all, for the held-out ones to tell factors from noise
HELD_OUT = 0.1
LINEAR_SWEEPS, SWEEPS = 3, 20
WEIGHTS_L2 = 30.0
WIDENING = 1.7  # undoes the penalty's shrinkage, so that the first precisions are low


def start_for_sparse_ids(
    usual: Params,
    rows: Dataset,
    groups: np.ndarray,
    task: Any,
    data_with: Callable[..., Any],
    key: Any,
) -> Params:
    """The factors of ALS, if held-out rows show that they are real; and else `usual`.

    Args:
        data_with: `sweep_data` of these rows, given `weight` and `sample`.
    """
    per_id = sparse_ids.rows_per_id(rows.x.counts(rows.weight), groups)
    is_sparse = (per_id >= sparse_ids.LEAST_ROWS) & (per_id <= MOST_ROWS_PER_ID)
    levels = sparse_ids.noise_levels(rows.x, groups, per_id, is_sparse)
    if levels is None or np.count_nonzero(rows.weights) < LEAST_ROWS:
        return usual
    held = (
        np.random.default_rng(np.asarray(jax.random.key_data(key))).random(len(rows.y)) < HELD_OUT
    )
    data, rank = data_with(weight=rows.weights * ~held, sample=False), usual.v.shape[1]

    def als(params: Params, l2: np.ndarray, sweeps: int) -> SweepState:
        init, step = als_solver(task, np.column_stack([0 * l2 + WEIGHTS_L2, *[l2] * rank]))
        state, step = init(params, data), step if isinstance(data, HostData) else jax.jit(step)
        for _ in range(sweeps):
            state = step(state, data)[0]
        return jax.device_get(state)

    linear = als(usual._replace(v=0 * usual.v), np.ones(len(levels)), LINEAR_SWEEPS)
    noise = np.average(_residuals(linear, data)[1] ** 2, weights=data.weight) ** 0.5
    l2 = np.where(is_sparse, sparse_ids.FIRST_SHARE * noise * levels, FIXED_FACTORS)
    found = als(linear.params._replace(v=usual.v), l2, SWEEPS)
    held_out = data_with(weight=rows.weights * held, sample=False)
    scores, residuals = _residuals(linear, held_out)
    change = np.asarray(held_out.scores(found.params)) - scores
    if not sparse_ids.gains(change * residuals, np.asarray(held_out.weight)):
        return usual
    # Each factor has its own precision, so the signal must lie along the factors' axes. No factor
    # may start at zero, where a sweep would leave it.
    v = found.params.v
    v = WIDENING * v @ np.linalg.eigh(v.T @ v)[1] + usual.v / 10
    return found.params._replace(v=v)


def _residuals(state: SweepState, data: Any) -> tuple[np.ndarray, np.ndarray]:
    """(the scores on `data`, what they leave of its target, or of a probit's mean latent)."""
    scores, target = data.scores(state.params), data.y
    if data.task != "regression":
        classes = np.minimum(target, len(state.cuts))
        target = probit.latents(data.backend(state.key, 0), scores, classes, state.cuts, False)
    return np.asarray(scores), np.asarray(target - scores)
