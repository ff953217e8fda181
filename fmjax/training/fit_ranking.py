"""The two ways to fit a ranker: descent on sampled negatives, and ALS over all pairs."""

import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fmjax.arrays import aligned_copy
from fmjax.data.catalogue import id_parts
from fmjax.executors import implicit
from fmjax.executors.ranking import RankingTrainer
from fmjax.machine import available_cores
from fmjax.models.fm import FM
from fmjax.models.interface import Tree
from fmjax.rows import Dataset
from fmjax.solvers.optimizers import OPTIMIZERS, named_optimizer
from fmjax.solvers.ranking import RankingSgd, bpr, sampled_softmax
from fmjax.solvers.sgd import State
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.epochs import Loop, Plan
from fmjax.training.feeds import InMemory
from fmjax.training.loop import default_batch_size
from fmjax.training.rank_problem import RankProblem

LOSSES = {"softmax": (sampled_softmax, 128, 10.0), "bpr": (bpr, 32, 2.0)}  # negatives, λ
ROWS_TO_SEE, EPOCHS = 4_000_000, (5, 30)  # by default, within these bounds
RATE = 2.0  # times the usual one
POPULARITY = 0.5  # the power of its count that an item is drawn with
ALS_SWEEPS, ALS_STEPS = 15, 3


class Solved(NamedTuple):
    params: Tree
    l2: float
    history: list[dict[str, float]]
    best_epoch: int


def by_descent(
    problem: RankProblem, stop: int | None, progress: bool, checkpoints: Checkpoints | None
) -> Solved:
    """With `stop`, only that many epochs of the usual schedule."""
    s = problem.config.train
    start = problem.start
    items = problem.finder.item_rows()
    taken = np.maximum(problem.taken, 0)
    popularity = np.bincount(taken, problem.weight, len(items))
    known = np.flatnonzero(popularity)  # an item that nobody could have taken yet is no negative
    queries = problem.finder.query_rows(problem.table)
    feed = InMemory(Dataset(queries, known.searchsorted(taken).astype(np.int32), problem.weight))
    counts = feed.counts() + items.counts(popularity)
    start.v[counts == 0] = 0

    loss, negatives, l2 = LOSSES[s.loss or "softmax"]
    l2 = min(l2, feed.weight**0.5 / 25) if s.l2 == "auto" else s.l2
    epochs = s.epochs or int(np.clip(ROWS_TO_SEE // feed.rows, *EPOCHS))
    batch_size = min(s.batch_size or default_batch_size(feed.rows), feed.rows)
    optimizer = named_optimizer(
        s.optimizer,
        s.learning_rate or RATE * OPTIMIZERS[s.optimizer][0],
        schedule=s.schedule or "linear",
        steps=epochs * -(-feed.rows // batch_size),
        clip=s.clip,
        l1=s.l1,
    )
    descent = RankingSgd(optimizer, loss, FM, updates=s.updates)
    penalty = partial(descent.penalty, counts=counts)
    softmax = loss is sampled_softmax
    chances = popularity[known] ** (POPULARITY if softmax else 0)
    state = State(start, None, penalty(l2), None)
    trainer = RankingTrainer(
        descent, state, batch_size, items[known], chances, s.negatives or negatives, softmax
    )

    def evaluate(_: Any) -> dict[str, float]:
        return _metrics(problem, trainer.params())

    patience = s.patience if s.early_stopping else None
    monitor = s.monitor or "ndcg"
    plan = Plan(stop or epochs, batch_size, True, s.seed, monitor, patience, progress=progress)
    measure = evaluate if problem.validation else None
    loop = Loop(trainer, feed, plan, measure, penalty, np.flatnonzero(counts), None, checkpoints)
    state, history, best_epoch = loop.run()
    return Solved(state.params, l2, history, best_epoch)


def by_als(problem: RankProblem, stop: int | None) -> Solved:
    """Its few sweeps neither stop early nor write checkpoints."""
    s, encoder, params = problem.config.train, problem.encoder, problem.start
    parts = [id_parts(encoder)[name] for name in (problem.catalogue.user, problem.catalogue.item)]
    user_ids, item_ids = (part.encode(problem.table)[0] for part in parts)
    weight = problem.weight * (np.minimum(user_ids, item_ids) >= 0)
    shape = parts[0].size, parts[1].size
    matrix = implicit.confidences(np.maximum(user_ids, 0), np.maximum(item_ids, 0), weight, shape)
    l2 = implicit.default_l2(matrix) if s.l2 == "auto" else s.l2
    users = implicit.Half(matrix, l2, implicit.ACTIVITY)
    items = implicit.Half(matrix.T.tocsr(), l2, 0)
    params = params._replace(v=aligned_copy(params.v))
    p, q = (params.v[encoder.offsets[encoder.parts.index(part)] :][: part.size] for part in parts)
    history, threads = [], s.threads or available_cores()
    for sweep in range(1, (stop or s.epochs or ALS_SWEEPS) + 1):
        began = time.perf_counter()
        users.solve(p, q, items.weight, ALS_STEPS, threads)
        items.solve(q, p, users.weight, ALS_STEPS, threads)
        record = {"epoch": sweep, "loss": users.loss(p, q)}
        record |= {f"validation_{name}": x for name, x in _metrics(problem, params).items()}
        history.append(record | {"seconds": time.perf_counter() - began})
    return Solved(params, l2, history, len(history))


def _metrics(problem: RankProblem, params: Tree) -> dict[str, float]:
    return (problem.evaluate(params) or {}).get("metrics", {})
