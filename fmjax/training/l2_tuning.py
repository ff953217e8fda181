"""Learn the L2 penalty of each field and table from held-out rows, while training.

Raising log λ by ε shrinks a row θᵢ by about ε rᵢ θᵢ, where rᵢ = λ/(λ + h·countᵢ) is the share of
its curvature that is penalty. The validation loss so falls by ε Σ rᵢ ⟨∂loss/∂θᵢ, θᵢ⟩. After each
epoch log λ takes a step along that sum, measured in its own standard errors: the field's own, and
the whole table's. A field is also drawn towards its table's mean, so that noise in few validation
rows cannot carry it far. Compare Rendle (2012), "Learning recommender systems with adaptive
regularization".
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.arrays import bucket, pad
from fmjax.losses import Loss
from fmjax.models.interface import Model, Tree, join, split
from fmjax.rows import Dataset, Rows, as_rows
from fmjax.training.sgd_learner import Epoch

START_WEIGHTS, START_FACTORS = 10.0, 20.0
FIXED_WEIGHTS, FIXED_FACTORS = 5.0, 10.0  # where there are no rows to learn from
BOUNDS = 0.01, 1e4
STEP = 0.22  # in log λ, for each standard error
CHANCE, MAX_ERRORS = 0.5, 3.0  # standard errors that are ignored, and the most that count
WHOLE, PULL = 0.3, 0.15  # the weights of the table's evidence, and of the distance from its mean
ENTRIES = 2**16  # of the validation rows that one step looks at


def starting(model: Model, params: Tree, groups: int, learnt: bool) -> np.ndarray:
    """[tables, groups] penalties. A table with one number a feature holds weights."""
    weights, factors = (START_WEIGHTS, START_FACTORS) if learnt else (FIXED_WEIGHTS, FIXED_FACTORS)
    tables = jax.tree.leaves_with_path(split(model.tables, params)[1])
    least = min(table.ndim for _, table in tables)
    each = [
        (weights if table.ndim == least else factors)
        * model.penalties.get(jax.tree_util.keystr(path, simple=True), 1)
        for path, table in tables
    ]
    return np.outer(each, np.ones(groups))


def per_feature(model: Model, l2: np.ndarray, groups: np.ndarray) -> Tree:
    """[tables, groups] penalties as the `l2` of the training loop."""
    shared, tables = split(model.tables, model.tables)
    leaves = [row.astype(np.float32).take(groups) for row in l2]
    return join(model.tables, shared, jax.tree.unflatten(jax.tree.structure(tables), leaves))


class Tuner:
    """Call it after each epoch. It adds the next epoch's penalties to `schedule`."""

    def __init__(
        self,
        model: Model,
        loss: Loss,
        schedule: list[np.ndarray],
        groups: np.ndarray,
        counts: np.ndarray,
        validation: Dataset,
    ) -> None:
        self.schedule = schedule
        self._model, self._groups, self._counts, self._data = model, groups, counts, validation
        self._effects = partial(_effects, model, loss)
        x = validation.x
        lengths = x.lengths if isinstance(x, Rows) else np.full(len(x), x.shape[1])
        self._width = max(int(min(lengths.max(), np.ceil(4 * lengths.mean()))), 1)
        self._rows = np.flatnonzero(lengths <= self._width)  # long rows would pad all the others
        self._size = min(bucket(len(self._rows), 2), bucket(max(ENTRIES / self._width, 256), 2))

    def __call__(self, epoch: Epoch) -> None:
        rows = np.sort(np.random.default_rng(epoch.number).permutation(self._rows)[: self._size])
        sample = self._data.take(rows)
        part = as_rows(sample.x)
        ids, values, y, weights = (
            pad(a, self._size) for a in (*part.padded(self._width), sample.y, sample.weights)
        )
        fields = np.indices(ids.shape)[1] if part.fields is None else part.fields[ids]
        if not isinstance(sample.x, Rows):
            fields = ids
        # A small table is cheaper to pass whole than to gather from on the host.
        whole = len(self._counts) < ids.size
        local = epoch.params if whole else epoch.gather(ids)
        effects = self._effects(local, ids if whole else None, values, fields, y)
        l2 = self.schedule[-1].copy()
        groups = self._groups[ids]
        counts = self._counts[ids]
        real = weights[:, None] * (values != 0) * (counts > 0)
        eased = False
        for penalties, (along, squared) in zip(l2, jax.device_get(effects), strict=True):
            curvature = np.vdot(real, squared) / max(real.sum(), 1e-30)
            own = penalties.astype(np.float32)[groups]
            gain = (real * along * own / (own + curvature * counts + 1e-30)).astype(np.float64)
            each = _evidence(
                *(np.bincount(groups.ravel(), g.ravel(), len(penalties)) for g in (gain, gain**2))
            )
            whole = _evidence(gain.sum(), np.sum(gain.sum(1) ** 2))
            apart = np.log(penalties) - np.log(penalties).mean()
            step = each + WHOLE * whole - PULL * apart
            eased |= bool(whole <= -MAX_ERRORS and penalties.min() > BOUNDS[0])
            penalties[:] = np.clip(penalties * np.exp(STEP * step), *BOUNDS)
        if eased:  # the factors may be about to leave zero, where the loss is flat
            epoch.wait()
        self.schedule.append(l2)
        epoch.set_l2(per_feature(self._model, l2, self._groups))


def _evidence(total: Any, squares: Any) -> Any:
    """A sum in standard errors, less what chance often gives, and within bounds."""
    errors = np.nan_to_num(total / np.sqrt(squares + 1e-300))
    return np.sign(errors) * np.clip(abs(errors) - CHANCE, 0, MAX_ERRORS)


@partial(jax.jit, static_argnums=(0, 1))
def _effects(
    model: Model, loss: Loss, params: Tree, ids: Array | None, x: Array, fields: Array, y: Array
) -> Any:
    """For each table and entry: ⟨∂loss/∂θ, θ⟩, and the mean square of ∂loss/∂θ."""

    def one(params: Tree, x: Array, fields: Array, y: Array) -> Any:
        grads = jax.grad(lambda p: loss(model.score(p, x, fields), y))(params)
        pairs = (jax.tree.leaves(split(model.tables, tree)[1]) for tree in (grads, params))
        return [
            (jnp.sum((g * theta).reshape(len(x), -1), 1), jnp.mean(g.reshape(len(x), -1) ** 2, 1))
            for g, theta in zip(*pairs, strict=True)
        ]

    axes = jax.tree.map(lambda table: 0 if table else None, model.tables)
    local = params if ids is None else model.gather(params, ids)
    return jax.vmap(one, (axes, 0, 0, 0))(local, x, fields, y)
