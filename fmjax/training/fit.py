"""The one path from a problem to a fitted model. Commands, configs and estimators take it."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from fmjax.config import Config
from fmjax.data.crosses import default_buckets
from fmjax.errors import InputError
from fmjax.executors.choice import Scorer
from fmjax.fitted.evaluation import measure
from fmjax.fitted.model import Fitted, to_arrays, with_outputs, without_paths
from fmjax.fitted.record import Record
from fmjax.models import catalog
from fmjax.training.descend import Custom, Descender
from fmjax.training.folds import side_by_side
from fmjax.training.loop import Result
from fmjax.training.problem import Problem


class Fit(NamedTuple):
    """
    Attributes:
        history: a row for each epoch of the run that had validation rows, if one had.
        validation: that run's evaluation. A refit has seen those rows, so it is not the refit's.
        refitted: the model was trained again, for `best_epoch` epochs, on all the rows.
    """

    model: Fitted
    history: list[dict[str, float]]
    best_epoch: int
    validation: dict[str, Any] | None
    refitted: bool
    executor: str
    reason: str


def fit(
    problem: Problem,
    config: Config,
    custom: Custom | None = None,
    *,
    start: Fitted | None = None,
    progress: bool = False,
) -> Fit:
    """Train, stop early on the validation rows, and refit with any that were held out."""
    custom = (custom or Custom()).settle()
    if config.model.name == "poly2":
        if start is not None:
            raise InputError("poly2 cannot go on training: new features would move its crosses")
        buckets = config.model.buckets or default_buckets(problem.everything.x)
        sized = msgspec.structs.replace(config.model, buckets=buckets)
        problem, config = problem.crossed(buckets), msgspec.structs.replace(config, model=sized)
    if custom.model is not None:
        named = msgspec.structs.replace(config.model, name=catalog.CUSTOM)
        config = msgspec.structs.replace(config, model=named)
    model = with_outputs(catalog.build(config.model, custom.model), problem.target)
    solver = Descender(problem, model, config, custom, start, progress)

    refitted = problem.refits(config)
    train, held = problem.train, problem.validation
    if refitted and problem.folds is not None and solver.can_fold():
        train, held = side_by_side(problem.everything, problem.folds)
    result, state = solver.run(train, held)
    baseline = np.ravel(problem.target.objective.baseline(train.y, train.weight)).tolist()
    validation = None
    if held is not None:
        scores = Scorer(result.params, model=model, threads=config.train.threads)(held.x)
        validation = measure(problem.target, baseline, scores, held)
    first = Result._make([None, *result[1:]])  # frees the parameters before a refit
    if refitted:
        del result, state
        result, state = solver.run(problem.everything, None, first.best_epoch)
    record = Record(
        config=without_paths(config),
        encoder=problem.encoder,
        target=problem.target,
        params=to_arrays(result.params),
        baseline=baseline,
        headerless=start.record.headerless if start else None,
        progress=state,
    )
    fitted = Fitted(record, custom.model)
    return Fit(fitted, first.history, first.best_epoch, validation, refitted, *first[3:])
