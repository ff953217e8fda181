"""Fold users into a trained FM. With all else fixed, a user's own row is a convex problem."""

import logging
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from fmjax.blocks import pooled
from fmjax.data.catalogue import Catalogue, id_parts
from fmjax.data.examples import Examples
from fmjax.errors import InputError
from fmjax.fitted.histories import Histories
from fmjax.fitted.record import Record
from fmjax.links import sigmoid, softmax
from fmjax.objectives import find_objective
from fmjax.solvers.ranking import damped
from fmjax.tasks import add_offsets


class _Evidence(NamedTuple):
    """For each row: its user, its item or target, its weight, and the rest of the row, pooled."""

    users: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    own: np.ndarray
    others: np.ndarray


def fold_in(model: Any, examples: Examples) -> tuple[Record, dict[str, int]]:
    """(the new record, how many rows could not be used, by cause).

    Known users are learnt anew only where their history is kept: by a ranker without context.
    """
    record = model.record
    if not model.is_fm or record.blend:
        raise InputError("folding in needs a second-order FM (model.name = 'fm')")
    finder = model.recommender()
    ranks = model.target.task == "ranking"
    if (
        record.posterior is not None
        or record.progress is None
        or finder.user not in id_parts(model.encoder)
    ):
        raise InputError("folding in needs a ranker or an optax model, whose users are not hashed")
    unused: dict[str, Any] = {}
    if ranks:
        at = finder.positions(examples.x)
        trained = len(finder.trained_items) if record.progress.optimizer == "als" else np.inf
        is_known = (at >= 0) & (at < trained)
        unused["unknown item"], examples = (
            np.sum(~is_known),
            examples.take(np.flatnonzero(is_known)),
        )
    if not len(examples):
        return record, _noted(unused)
    table = model.encoder.aligned(examples.x)
    w0, w, v = model.params
    progress = record.progress
    sides = [s.including(table) if s.key == finder.user else s for s in model.encoder.sides]
    encoder = replace(model.encoder, sides=sides)
    part = id_parts(encoder)[finder.user]
    wider, at = part.grown(table, 1), encoder.parts.index(part)
    first = encoder.offsets[at]
    end = encoder.offsets[at] + part.size

    left_out = {finder.item, *encoder.through(finder.item)} if ranks else set()
    rest = encoder.only(set(encoder.columns) - left_out, without=part)(table).x
    y = finder.positions(table) if ranks else model.schema.targets(examples)
    weight = np.ones(len(y)) if examples.weight is None else examples.weight
    found = _Evidence(wider.encode(table)[0], y, weight, *pooled(rest.to_sparse(), w, v))
    if ranks and not finder.context:
        found = _with_history(found, *finder.history())
    else:
        unused["known user"] = np.sum(found.users < part.size)
        found = _Evidence._make(array[found.users >= part.size] for array in found)
    users, index = np.unique(found.users, return_inverse=True)
    found = found._replace(users=index)
    items = finder.pooled(finder.item_rows())
    grown = replace(encoder, parts=[wider if p is part else p for p in encoder.parts])
    catalogue: Any = Catalogue.of(
        grown,
        table,
        record.config.data,
        record.catalogue,
        weight if ranks else None,
        examples.rejected,
    )
    if progress.optimizer == "als":
        vectors = Histories.of(catalogue).of_users(users).vectors(finder.user_solver, finder.decay)
        of_features = found.others[np.unique(index, return_index=True)[1]]
        rows = np.pad(vectors - of_features, [(0, 0), (1, 0)])
    else:
        # The prior is centred on the average user, to whom few interactions then stay close.
        centre = np.append(w[first:end].mean(), v[first:end].mean(0))
        penalty = np.repeat(progress.l2[:, at], [1, v.shape[1]]) + 1e-3
        found = found._replace(weight=damped(found.weight)) if ranks else found
        rows = _by_descent(model, found, items, centre, penalty)

    def widened(table: np.ndarray, fill: Any = 0) -> np.ndarray:
        return np.insert(table, np.full(wider.size - part.size, end), fill, 0)

    params = {"w0": w0, "w": widened(w), "v": widened(v)}
    counts = widened(progress.counts)
    params["w"][first + users], params["v"][first + users] = rows[:, 0], rows[:, 1:]
    counts[first + users] = np.bincount(index, found.weight)
    state = {
        n: widened(a, a.min(0)) if a.shape[:1] == w.shape else a for n, a in progress.state.items()
    }
    progress = replace(progress, state=state, counts=counts)
    record = replace(record, encoder=grown, params=params, progress=progress, catalogue=catalogue)
    return record, _noted(unused)


def _with_history(found: _Evidence, users: Any, items: Any, weights: Any) -> _Evidence:
    asked, first = np.unique(found.users, return_index=True)
    theirs = np.isin(users, asked)
    earlier = _Evidence._make(array[first[asked.searchsorted(users[theirs])]] for array in found)
    earlier = earlier._replace(y=items[theirs], weight=weights[theirs])
    return _Evidence._make(map(np.concatenate, zip(found, earlier, strict=True)))


def _noted(unused: dict[str, int]) -> dict[str, int]:
    unused = {cause: int(count) for cause, count in unused.items() if count}
    for cause, count in unused.items():
        logging.getLogger("fmjax").warning("fold_in could not use %d rows: %s", count, cause)
    return unused


def _by_descent(
    model: Any, found: _Evidence, items: Any, centre: np.ndarray, penalty: np.ndarray
) -> np.ndarray:
    from scipy.optimize import minimize

    settings, of_pairs = model.config.train, None
    if model.target.task == "ranking" and settings.loss not in (None, "softmax", "bpr"):
        of_pairs = model.code.loss or find_objective(settings.loss)
        of_pairs = of_pairs.with_options(settings.loss_options)

    def objective(theta: np.ndarray, mine: _Evidence) -> tuple[float, np.ndarray]:
        _, y, weight, own, others = mine
        b, p = items
        if model.target.task == "ranking":  # every item is a negative
            scores = b[None] + (others + theta[None, 1:]) @ p.T
            margins = scores - scores[np.arange(len(y)), y][:, None]
            if of_pairs:
                losses, dloss = of_pairs.losses_and_dloss(-margins.ravel(), np.ones(margins.size))
                losses = losses.reshape(margins.shape).mean(1)
                dloss = -dloss.reshape(margins.shape) / len(p)
            elif settings.loss == "bpr":
                losses, dloss = np.logaddexp(margins, 0).mean(1), sigmoid(margins) / len(p)
            else:
                dloss = softmax(margins)
                losses = -np.log(dloss[np.arange(len(y)), y] + 1e-300)
            gradient = np.append(0, weight @ (dloss @ p - dloss.sum(1)[:, None] * p[y]))
        else:
            scores, y = add_offsets(model.params.w0 + own + theta[0] + others @ theta[1:], y)
            losses, dloss = model.task.objective.losses_and_dloss(scores, y)
            gradient = np.append(weight @ dloss, (weight * dloss) @ others)
        pull = penalty * (theta - centre)
        return weight @ losses + pull @ (theta - centre) / 2, gradient + pull

    def solve(mine: _Evidence) -> np.ndarray:
        """In coordinates where the objective is nearly round, so that a few steps are enough."""
        design = np.column_stack([np.ones(len(mine.y)), mine.others])
        if model.target.task == "ranking":
            design = np.pad(items[1][mine.y], [(0, 0), (1, 0)])
        design = design.astype(np.float64)  # rounding must not outweigh a small penalty
        curvature = 1.0 if model.target.task == "regression" else 0.25
        hessian = curvature * (design.T * mine.weight) @ design + np.diag(penalty)
        basis = np.linalg.inv(np.linalg.cholesky(hessian))

        def whitened(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = objective(centre + z @ basis, mine)
            return value, basis @ gradient

        return centre + minimize(whitened, np.zeros(len(centre)), (), "L-BFGS-B", True).x @ basis

    order, ends = np.argsort(found.users, kind="stable"), np.cumsum(np.bincount(found.users))
    each = (_Evidence._make(a[rows] for a in found) for rows in np.split(order, ends)[:-1])
    return np.reshape(list(map(solve, each)), (-1, len(centre)))
