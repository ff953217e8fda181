"""Fit an FM to rank items, from implicit feedback."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fmjax.config import Config, changed
from fmjax.data.examples import Examples
from fmjax.data.rules import RULES
from fmjax.data.sides import Side
from fmjax.data.splits import held_out
from fmjax.errors import InputError
from fmjax.fitted.record import Progress
from fmjax.metrics import RANKING
from fmjax.rows import Dataset
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.driver import Fit, with_background
from fmjax.training.fit_ranking import LOSSES, by_als, by_descent
from fmjax.training.rank_problem import RankProblem

BACKGROUND_ROWS = 50_000
_OPTAX_KEYS = "optimizer learning_rate schedule clip l1 batch_size negatives".split()
_UNUSED = "solver gradient executor devices shard_tables shuffle start chains burn_in".split()


def fit_ranker(
    train: Examples,
    validation: Examples | None,
    config: Config,
    sides: Sequence[Side] = (),
    *,
    progress: bool = False,
    checkpoints: Checkpoints | None = None,
) -> Fit:
    """Rows are held out to stop early only if the config asks, and are then refitted on."""
    s, data = config.train, config.data
    for key in changed(s, _UNUSED + _OPTAX_KEYS * (s.loss == "als")):
        raise InputError(
            f"train.{key} does not apply to ranking" + " by ALS" * (key in _OPTAX_KEYS)
        )
    if (
        config.model.name != "fm"
        or s.loss not in (None, "als", *LOSSES)
        or s.monitor not in (None, *RANKING)
    ):
        raise InputError(
            f"ranking takes the model fm, the loss als, softmax or bpr, and a monitor of {RANKING}"
        )
    run = partial(_fit, config=config, sides=sides, progress=progress, checkpoints=checkpoints)
    if validation is not None or not data.validation_fraction:
        return run(train, validation)
    kept = checkpoints.outer if checkpoints else {}
    if "first" not in kept:
        mask = held_out(train.x, data.validation_fraction, data, 1)
        if mask.all() or not mask.any():
            raise InputError("there are too few rows for data.validation_fraction")
        first = run(*(train.take(np.flatnonzero(m)) for m in (~mask, mask)))
        if s.refit is False:
            return first
        kept["first"] = list(first[1:4])
    history, best_epoch, found = kept["first"]
    return run(train, None, stop=best_epoch)._replace(
        history=history, validation=found, refitted=True
    )


def _fit(
    train: Examples,
    validation: Examples | None,
    config: Config,
    sides: Sequence[Side],
    progress: bool,
    checkpoints: Checkpoints | None,
    stop: int | None = None,
) -> Fit:
    s = config.train
    problem = RankProblem(
        train, validation, config, sides, checkpoints.rules if checkpoints else RULES
    )
    plain = len(problem.encoder.parts) == 2
    if s.loss == "als" and not plain:
        raise InputError("the loss als takes no features or context; use softmax or bpr")
    if s.loss == "als" or (s.loss is None and plain and not changed(s, _OPTAX_KEYS)):
        name, executor, reason = "als", "fused", "ALS over all pairs of a user and an item"
        params, l2, history, best_epoch = by_als(problem, stop)
    else:
        name, executor, reason = "none", "xla", "ranking scores negatives by matrix products"
        params, l2, history, best_epoch = by_descent(problem, stop, progress, checkpoints)
    penalties = np.full((2, len(problem.encoder.parts)), float(l2))
    counts = np.zeros(problem.encoder.features, np.float32)
    model = problem.model(params, Progress(name, {}, counts, penalties, 0.0))
    some = np.arange(0, len(train), -(-len(train) // BACKGROUND_ROWS))
    with_background(model, Dataset(model.encode(train.x.take(some)), some, problem.weight[some]))
    return Fit(model, history, best_epoch, problem.evaluate(params), False, executor, reason)
