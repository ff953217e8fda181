"""The one path from a problem to a fitted model. Commands, configs and estimators take it."""

from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from fmjax.config import Config, changed
from fmjax.data.crosses import default_buckets
from fmjax.errors import InputError
from fmjax.executors.scoring import Scorer
from fmjax.fitted.evaluation import measure
from fmjax.fitted.explain import background_of
from fmjax.fitted.model import Fitted, to_arrays, with_outputs, without_paths
from fmjax.fitted.record import Record
from fmjax.models import registry
from fmjax.models.interface import Tree
from fmjax.rows import Dataset
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.custom import Custom
from fmjax.training.fit_sgd import Descender
from fmjax.training.folds import side_by_side
from fmjax.training.problem import Problem

_OPTAX_KEYS = "optimizer learning_rate schedule clip l1 loss batch_size gradient updates".split()
_OPTAX_KEYS += ["devices", "shard_tables"]
_GIBBS_KEYS = "burn_in draws max_megabytes chains".split()
_NOT_FOR = {"optax": _GIBBS_KEYS, "gibbs": [*_OPTAX_KEYS, "l2"], "als": _OPTAX_KEYS + _GIBBS_KEYS}


class Fit(NamedTuple):
    """
    Attributes:
        history: a row for each epoch of the run that had validation rows, if one had.
        validation: that run's evaluation. A refit has seen those rows, so it is not the refit's.
        refitted: the model was trained again, for `best_epoch` epochs, on all the rows.
        diagnostics: of a Gibbs sampler.
    """

    model: Fitted
    history: list[dict[str, float]]
    best_epoch: int
    validation: dict[str, Any] | None
    refitted: bool
    executor: str
    reason: str
    diagnostics: dict[str, Any] | None = None


def fit(
    problem: Problem,
    config: Config,
    custom: Custom | None = None,
    *,
    start: Fitted | None = None,
    progress: bool = False,
    checkpoints: Checkpoints | None = None,
) -> Fit:
    """Train, stop early on the validation rows, and refit with any that were held out."""
    custom = (custom or Custom()).settle()
    if custom.model is not None:
        config = replace(config, model=replace(config.model, name=registry.CUSTOM))
    _check_together(config, custom, start)
    if config.train.solver != "optax":
        return _by_sweeps(problem, config, progress, checkpoints)
    if config.model.name == "poly2":
        buckets = config.model.buckets or default_buckets(problem.everything.x)
        config = replace(config, model=replace(config.model, buckets=buckets))
        problem = problem.crossed(buckets)
    return _by_descent(problem, config, custom, start, progress, checkpoints)


def _by_descent(
    problem: Problem,
    config: Config,
    custom: Custom,
    start: Fitted | None,
    progress: bool,
    checkpoints: Checkpoints | None,
) -> Fit:
    model = with_outputs(registry.build(config.model, custom.model), problem.target)
    solver = Descender(problem, model, config, custom, start, progress, checkpoints)
    kept = checkpoints.outer if checkpoints else {}
    refitted = problem.refits(config)
    if "first" not in kept:  # else a checkpoint from the refit holds the first run's results
        train, held, validation = problem.train, problem.validation, None
        if refitted and problem.folds is not None and solver.can_fold():
            train, held = side_by_side(problem.everything, problem.folds)
        result, state = solver.run(train, held)
        if held is not None:
            scores = Scorer(result.params, model=model, threads=config.train.threads)(held.x)
            validation = measure(problem.target, _baseline(problem), scores, held)
        kept["first"] = [result.history, result.best_epoch, validation]
        if refitted:
            del result, state
    history, best_epoch, validation = kept["first"]
    if refitted:
        result, state = solver.run(problem.everything, None, best_epoch)
    headerless = start.record.headerless if start else None
    record = record_of(problem, config, result.params, progress=state, headerless=headerless)
    model_ = with_background(Fitted(record, custom.model), problem.everything)
    return Fit(model_, history, best_epoch, validation, refitted, result.executor, result.reason)


def _by_sweeps(
    problem: Problem, config: Config, progress: bool, checkpoints: Checkpoints | None
) -> Fit:
    from fmjax.training.fit_mcmc import Sampler

    solver = Sampler(problem, config, progress, checkpoints)
    held = problem.validation
    kept = checkpoints.outer if checkpoints else {}
    refitted = problem.refits(config)

    def trained(*data: Any) -> Fitted:
        draws, posterior = solver.run(*data)
        return Fitted(record_of(problem, config, draws, posterior=posterior, link="probit"))

    if "first" not in kept:
        model = trained(problem.train, held)
        found = held and measure(problem.target, _baseline(problem), model.scores(held.x), held)
        kept["first"] = [solver.history, found, solver.diagnostics]
    history, validation, diagnostics = kept["first"]
    model = with_background(
        trained(problem.everything, None) if refitted else model, problem.everything
    )
    rest = solver.executor, solver.reason, diagnostics
    return Fit(model, history, solver.sweeps, validation, refitted, *rest)


def with_background(model: Fitted, data: Dataset) -> Fitted:
    """With the training means that explanations are measured from."""
    if model.config.model.name == "fm":
        model.record.background = background_of(model, data.x, data.weight)
    return model


def record_of(problem: Problem, config: Config, params: Tree, **more: Any) -> Record:
    return Record(
        config=without_paths(config),
        encoder=problem.encoder,
        target=problem.target,
        params=to_arrays(params),
        baseline=_baseline(problem),
        catalogue=problem.catalogue,
        **more,
    )


def _baseline(problem: Problem) -> list[float]:
    return np.ravel(problem.target.objective.baseline(*problem.train[1:])).tolist()


def _check_together(config: Config, custom: Custom, start: Fitted | None) -> None:
    """Say before training what does not fit the solver or the model."""
    solver, name = config.train.solver, config.model.name
    for key in changed(config.train, _NOT_FOR[solver]):
        raise InputError(f"train.{key} does not apply to the solver {solver}")
    if start is not None and (solver != "optax" or start.record.posterior or name == "poly2"):
        raise InputError("only the solver optax can go on training, and not with poly2")
    if solver == "optax":
        if config.data.task == "ordinal" or config.data.groups:
            raise InputError("an ordinal task and data.groups need the solver gibbs or als")
    elif name != "fm" or custom.given:
        raise InputError(f"{solver} fits only the model fm, with no loss, optimizer or callback")
