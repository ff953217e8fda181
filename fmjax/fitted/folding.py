"""Fold new users into a trained FM. With all else fixed, a user's own row is a convex problem."""

from typing import Any

import msgspec
import numpy as np

from fmjax.blocks import pooled
from fmjax.data.catalogue import Catalogue, id_parts
from fmjax.data.examples import Examples
from fmjax.errors import InputError
from fmjax.executors import implicit
from fmjax.fitted.record import Record
from fmjax.tasks import sigmoid, softmax


def fold_in(model: Any, examples: Examples) -> Record:
    """Users that the model knows keep their rows, and only have these items noted as seen."""
    from scipy.optimize import minimize

    record, encoder, table = model.record, model.encoder, examples.x
    finder = model.recommender()
    if record.posterior is not None or record.progress is None:
        raise InputError("folding in needs a model that the solver optax trained")
    part = id_parts(encoder)[finder.user]
    wider = part.grown(encoder.aligned(table), 1)
    at, added = encoder.parts.index(part), wider.size - part.size
    grown = msgspec.structs.replace(
        encoder, parts=[wider if p is part else p for p in encoder.parts]
    )
    end, (w0, w, v), progress = encoder.offsets[at] + part.size, model.params, record.progress
    users = wider.encode(encoder.aligned(table))[0] - part.size
    weight = np.ones(len(users)) if examples.weight is None else examples.weight
    penalty = np.repeat(progress.l2[:, at], [1, v.shape[1]]) + 1e-3
    if ranks := model.target.task == "ranking":
        rest = set(encoder.columns) - {finder.user, finder.item, *encoder.through(finder.item)}
        (b, p), y = pooled(finder.item_rows().to_sparse(), w, v), finder.positions(table)  # type: ignore[arg-type]
        weight = weight * (y >= 0)
    else:
        rest, y = set(encoder.columns) - {finder.user}, model.target.encode(examples.y)
    own, others = pooled(encoder.only(rest)(encoder.aligned(table)).x.to_sparse(), w, v)
    # The prior is centred on the average user, to whom few interactions then stay close.
    centre, rows = (
        np.column_stack([w, v])[end - part.size : end].mean(0),
        np.zeros((added, 1 + v.shape[1])),
    )

    def objective(theta: np.ndarray, mine: np.ndarray) -> tuple[float, np.ndarray]:
        if ranks:
            chances = softmax(b[None] + (others[mine] + theta[None, 1:]) @ p.T)
            losses = -np.log(chances[np.arange(len(mine)), y[mine]] + 1e-300)
            slopes = np.pad(chances @ p - p[y[mine]], [(0, 0), (1, 0)])
        else:
            h = np.pad(others[mine], [(0, 0), (1, 0)], constant_values=1)
            s, binary = w0 + own[mine] + h @ theta, bool(model.target.classes)
            losses = np.logaddexp(s, 0) - y[mine] * s if binary else (s - y[mine]) ** 2 / 2
            slopes = ((sigmoid(s) if binary else s) - y[mine])[:, None] * h
        pull = penalty * (theta - centre)
        return weight[mine] @ losses + pull @ (theta - centre) / 2, weight[mine] @ slopes + pull

    if progress.optimizer == "als":
        known, taken = np.diff(record.catalogue.starts), (users >= 0) & (y >= 0)
        matrix = implicit.confidences(users[taken], y[taken], weight[taken], (added, len(p)))
        vectors, side = (
            np.zeros((added, v.shape[1]), np.float32),
            implicit.Side(matrix, progress.l2[1, at], implicit.ACTIVITY, known),
        )
        side.solve(vectors, np.ascontiguousarray(p, np.float32), np.ones(len(p), np.float32), 10, 1)
        rows[:, 1:] = vectors
    else:
        for user in range(added):
            mine = np.flatnonzero(users == user)
            rows[user] = minimize(objective, centre, (mine,), "L-BFGS-B", True).x

    def widened(table: np.ndarray, new: Any) -> np.ndarray:
        return np.concatenate(
            [table[:end], np.broadcast_to(new, (added, *table.shape[1:])), table[end:]],
            dtype=table.dtype,
        )

    state = {
        n: widened(a, a.min(0)) if a.shape[:1] == w.shape else a for n, a in progress.state.items()
    }
    counts = widened(progress.counts, np.bincount(users[users >= 0], weight[users >= 0], added))
    return msgspec.structs.replace(
        record,
        encoder=grown,
        params={"w0": w0, "w": widened(w, rows[:, 0]), "v": widened(v, rows[:, 1:])},
        progress=msgspec.structs.replace(progress, state=state, counts=counts),
        catalogue=Catalogue.of(grown, table, record.config.data, record.catalogue),
    )
