"""The one path from a problem to a fitted model. The command, configs and estimators all take it."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from fmjax.config import Config
from fmjax.fitted.evaluation import measure
from fmjax.fitted.model import Fitted, to_arrays, with_outputs, without_paths
from fmjax.fitted.record import Record
from fmjax.models import catalog
from fmjax.training.descend import Custom, Descender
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
    custom = custom or Custom()
    if custom.model is not None:
        named = msgspec.structs.replace(config.model, name=catalog.CUSTOM)
        config = msgspec.structs.replace(config, model=named)
    model = with_outputs(catalog.build(config.model, custom.model), problem.target)
    solver = Descender(problem, model, config, custom, start, progress)

    def trained(data: Any, *more: Any) -> tuple[Fitted, Any]:
        result, state = solver.run(data, *more)
        record = Record(
            config=without_paths(config),
            encoder=problem.encoder,
            target=problem.target,
            params=to_arrays(result.params),
            baseline=np.ravel(problem.target.objective.baseline(data.y, data.weight)).tolist(),
            headerless=start.record.headerless if start else None,
            progress=state,
        )
        return Fitted(record, custom.model), result._replace(state=None)

    fitted, result = trained(problem.train, problem.validation)
    validation = None if problem.validation is None else measure(fitted, problem.validation)
    if refitted := problem.refits(config):
        del fitted
        fitted, _ = trained(problem.everything, None, result.best_epoch)
    return Fit(fitted, result.history, result.best_epoch, validation, refitted, *result[3:])
