"""Carry a model's parameters and optimiser state over to a schema with more features.

`origin` gives, for each new feature, the old one that it copies, or −1.
"""

import logging
from typing import Any

import jax
import numpy as np
import optax

from fmjax.fitted.record import Arrays, Progress, from_arrays, to_arrays
from fmjax.models.interface import Tree
from fmjax.solvers.optimizers import NamedState


def grown(table: np.ndarray, origin: Any) -> np.ndarray:
    """A row for each new feature: a copy, or zeros."""
    rows = table[origin]
    rows[origin < 0] = 0
    return rows


def counts(earlier: np.ndarray, origin: Any) -> np.ndarray:
    """The weight of the rows that held each feature so far. A new level has had none."""
    return np.where(_is_old(origin), earlier[origin], 0)


def passes(half_life: float | None) -> int:
    """Over an update's rows, by default. With a half-life they are fitted, and then `mixed` in."""
    return 5 if half_life else 1


def aged(counts: np.ndarray, rows: float, new_rows: float, half_life: float) -> np.ndarray:
    """The counts of `rows` earlier rows, once `new_rows` more have come.

    Earlier rows are taken to have come one by one, so they weigh at most half_life / ln 2 in all.
    """
    return counts * min(half_life / np.log(2) / max(rows, 1e-30), 1) * 0.5 ** (new_rows / half_life)


def mixed(tables: Tree, old: Tree, new: Tree, shares: np.ndarray, share: float) -> Tree:
    """Move each row of the tables from old to new by its entry of `shares`; the rest by `share`.

    If the loss were quadratic in each feature, this would minimise it over the old and the new rows
    together, each with its weight.
    """

    def one(is_table: bool, before: np.ndarray, after: Any) -> np.ndarray:
        step = shares.reshape(-1, *[1] * (before.ndim - 1)) if is_table else share
        return np.asarray(before + step * (np.asarray(after) - before), before.dtype)

    return jax.tree.map(one, tables, old, new)


def saved_state(state: Any) -> Arrays:
    """An optimiser's state as arrays that a model file can hold; none if it has other things."""
    arrays = to_arrays(state.inner if isinstance(state, NamedState) else state)
    arrays = {
        name: a.astype(np.float32) if a.dtype.kind == "V" else a for name, a in arrays.items()
    }
    if all(array.dtype.kind in "biuf" for array in arrays.values()):  # "V" is bfloat16's kind
        return arrays
    logging.getLogger("fmjax").warning("the optimizer's state cannot be saved, and is left out")
    return {}


def optimizer_state(
    optimizer: optax.GradientTransformation, params: Any, earlier: Progress, origin: Any
) -> Any:
    """The earlier state, with a fresh one for each new feature; None if it is another's state."""
    whole = optimizer.init(params)
    fresh = whole.inner if isinstance(whole, NamedState) else whole
    if sorted(to_arrays(fresh)) != sorted(earlier.state):
        return None
    is_old, before = _is_old(origin), len(earlier.counts)

    def carried(new: Any, old: np.ndarray) -> np.ndarray:
        new = np.array(new)
        if new.shape == old.shape:
            return old.astype(new.dtype)
        for axis in range(new.ndim):  # a factored state may have the features on any axis
            into, source = np.moveaxis(new, axis, 0), np.moveaxis(old, min(axis, old.ndim - 1), 0)
            if (len(into), len(source), into.shape[1:]) == (len(origin), before, source.shape[1:]):
                into[is_old] = source[origin[is_old]]
        return new

    state = jax.tree.map(carried, fresh, from_arrays(earlier.state, fresh))
    return whole._replace(inner=state) if isinstance(whole, NamedState) else state


def _is_old(origin: np.ndarray) -> np.ndarray:
    """The features that are old ones, and not new levels or copies of a rare bucket."""
    return origin > np.append(-1, np.maximum.accumulate(origin)[:-1])
