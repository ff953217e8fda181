"""What is done with a chain's draws: recentring them, and judging whether the chains agree."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from fmjax.models.forms import Params
from fmjax.rows import Rows
from fmjax.solvers.gibbs import SweepState


def one_hot_groups(x: Rows | np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group: whether every row has just one of its features, with the value 1."""
    count, features = groups.max() + 1, np.arange(len(groups))
    if not isinstance(x, Rows):
        return np.zeros(count, bool)
    matrix = x.to_sparse()
    matrix.data[matrix.data != 1] = 2
    sums = matrix @ csr_array((np.ones(len(groups), np.float32), (features, groups)))
    return np.bincount(sums.indices[sums.data == 1], minlength=count) == len(x)


def recentred(state: SweepState, groups: np.ndarray, one_hot: np.ndarray) -> Params:
    """The same function, with each one-hot group's prior mean moved into the other parameters.

    A row that lacks such a group, as with an unseen id, then scores as if it had the mean feature.
    """
    w0, w, v, means = map(np.asarray, (*state.params, state.means))
    means = means * one_hot[:, None]
    total, own = means[:, 1:].sum(0), means[groups]
    v = v - own[:, 1:]
    w = w - own[:, 0] + np.sum(v * (total[None] - own[:, 1:]), 1)
    return Params(w0 + means[:, 0].sum() + (total @ total - np.sum(means[:, 1:] ** 2)) / 2, w, v)


def r_hat(traces: np.ndarray) -> np.ndarray:
    """Split R-hat of [chains, sweeps, …] traces. Gelman et al. (2013), section 11.4."""
    n = traces.shape[1] // 2
    halves = np.concatenate([traces[:, :n], traces[:, -n:]])
    within = halves.var(1, ddof=1).mean(0)
    between = halves.mean(1).var(0, ddof=1)
    return np.sqrt((n - 1) / n + between / np.maximum(within, 1e-300))


def diagnostics(traces: np.ndarray, draws: int) -> dict[str, Any]:
    if traces.shape[1] < 4:
        return {"draws": draws}
    loss, *scores = r_hat(traces).tolist()
    found = {"loss": loss, "median_score": float(np.median(scores)), "worst_score": max(scores)}
    return {"draws": draws, "r_hat": found}
