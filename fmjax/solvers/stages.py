"""The data of a sweep, and the sweep over the tables in pure JAX.

Features that never share a row are independent given the rest. A stage is a run of such features,
and one column of [w, V] is updated for a whole stage at once, with a segment sum and a gather.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fmjax.models.conditional import conditional
from fmjax.models.forms import Params, score_sparse
from fmjax.rows import Rows
from fmjax.solvers.backends import Backend, OnDevice


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SweepData:
    """A pytree, made by `fmjax.sweep_data`.

    Attributes:
        y: float32 targets, or int32 classes.
        copies: for a probit with weights, each row's number as many times as its weight.
        groups, present: for each feature, its group, and whether it is in any row.
        group_sizes: how many features of each group are present.
        x: (ids, values), both [stages, rows]; and for each stage, its first id and its end.
    """

    task: str = field(metadata={"static": True})
    y: Any
    weight: Any
    copies: Any
    first_cuts: Any
    groups: Any
    present: Any
    group_sizes: Any
    x: Any

    def backend(self, key: Any, sweep: Any) -> Backend:
        return OnDevice(key, sweep)

    def scores(self, params: Params) -> Any:
        return _scores(params, *self.x[:2])

    def coordinates(
        self, w0: Any, theta: Any, target: Any, given: tuple[Any, ...]
    ) -> tuple[Any, Any]:
        """Update each entry of theta = [w, V] once. Returns it, and the new scores.

        `given` is α, the groups' precisions and means, and noise in the shape of theta.
        """
        alpha, precisions, means, noise = given
        ids, values, _, _ = self.x
        features = len(theta)
        prior = precisions[self.groups].T, means[self.groups].T
        params = Params(w0, theta[:, 0], theta[:, 1:])

        def stage(carry: Any, own: Any) -> Any:
            theta, q, e = carry
            ids, x, first, end = own
            inside = (first <= jnp.arange(features)) & (jnp.arange(features) < end)

            def column(e: Any, each: Any) -> Any:
                is_w, old, q, (precision, mean), noise = each
                h = x * jnp.where(is_w, 1, q - x * old[ids])
                products = (self.weight * h)[:, None] * jnp.column_stack([h, e])
                hh, he = jax.ops.segment_sum(products, ids, features).T
                new = jnp.where(
                    inside, conditional(old, hh, he, alpha, precision, mean, noise), old
                )
                change = (new - old)[ids]
                return e - change * h, (new, q + change * x)

            is_w = jnp.arange(len(theta)) == 0
            e, (theta, q) = jax.lax.scan(column, e, (is_w, theta, q, prior, noise.T))
            return (theta, q, e), None

        q = jax.lax.map(lambda column: jnp.sum(column[ids] * values, 0), theta.T)
        (theta, _, e), _ = jax.lax.scan(stage, (theta.T, q, target - self.scores(params)), self.x)
        return theta.T, target - e


@jax.jit
def _scores(params: Params, ids: Any, values: Any) -> Any:
    return jax.lax.map(lambda row: score_sparse(params, *row), (ids.T, values.T), batch_size=2**16)


def stage_bounds(rows: Rows) -> np.ndarray:
    """[stages + 1] ids, between which no two features share a row."""
    ids = rows.ids.ravel()
    follows = np.ones(rows.ids.size + 1, bool)
    follows[np.append(0, np.cumsum(rows.lengths))] = False
    latest = np.full(rows.features, -1, np.int32)  # the greatest lower id that it shares a row with
    np.maximum.at(latest, ids[1:], np.where(follows[1:-1], ids[:-1], -1))
    reach, bounds = np.maximum.accumulate(latest), [0]
    while bounds[-1] < rows.features:
        bounds.append(int(reach.searchsorted(np.int32(bounds[-1]))))
    return np.array(bounds)


def staged(rows: Rows, bounds: np.ndarray) -> tuple[np.ndarray, ...]:
    """`SweepData.x`."""
    stage = np.searchsorted(bounds, rows.ids.ravel(), "right") - 1
    at = stage, np.repeat(np.arange(len(rows)), rows.lengths)
    ids = np.repeat(bounds[:-1, None], len(rows), 1).astype(np.int32)
    values = np.zeros(ids.shape, np.float32)
    ids[at], values[at] = rows.ids.ravel(), rows.flat_values
    return ids, values, bounds[:-1].astype(np.int32), bounds[1:].astype(np.int32)
