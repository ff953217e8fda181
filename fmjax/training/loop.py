"""The public training loop: check the data and the settings, choose an executor, run the epochs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fmjax.arrays import checked_column
from fmjax.errors import InputError
from fmjax.executors.choice import Executor
from fmjax.forks import check_jax_usable
from fmjax.losses import Loss
from fmjax.models.fm import FM
from fmjax.models.interface import Model, Tree, float_type
from fmjax.objectives import BUILT_IN, DEFAULT_LOSS, OBJECTIVES, find_objective
from fmjax.rows import Dataset, Rows, checked_input
from fmjax.solvers.adagrad import is_rowwise
from fmjax.solvers.optimizers import named_optimizer
from fmjax.solvers.sgd import Gradient, Sgd, State, Updates
from fmjax.tasks import Task
from fmjax.training.defaults import default_batch_size, default_optimizer
from fmjax.training.epochs import Plan, TrainState, prefixed, run_epochs
from fmjax.training.feeds import Batches, InMemory
from fmjax.training.sgd_learner import Epoch, Hardware, Score, SgdLearner
from fmjax.user_code import UserCode


class Result(NamedTuple):
    """What `train` returns.

    Attributes:
        state: the solver's state: the best epoch's with early stopping, else the last.
        history: for each epoch: its number, seconds, mean training loss and validation metrics.
        best_epoch: the epoch of `state`, counted from 1.
        executor: "fused" or "xla".
        reason: why that executor ran.
    """

    state: State
    history: list[dict[str, float]]
    best_epoch: int
    executor: str
    reason: str

    @property
    def params(self) -> Tree:
        """The trained parameters, those of `state`."""
        return self.state.params


def train(
    params: Tree,
    x: Any,
    y: Any,
    *,
    task: str,
    weight: Any = None,
    validation: tuple[Any, ...] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | str | None = None,
    opt_state: optax.OptState | None = None,
    l2: Tree = 0.0,
    counts: np.ndarray | None = None,
    epochs: int = 10,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    early_stopping: bool = True,
    patience: int = 3,
    min_gain: float = 0.0,
    monitor: str | None = None,
    average: bool = False,
    model: Model = FM,
    gradient: Gradient = "autodiff",
    updates: Updates = "auto",
    executor: Executor = "auto",
    threads: int | None = None,
    devices: int | str | None = None,
    shard_tables: bool = False,
    callback: Callable[[Epoch], Any] | None = None,
    progress: bool = False,
) -> Result:
    """Minimise Σ weight · loss + ½ Σ λ‖θ‖² from `params`, which are left unchanged.

    Args:
        params: where to start, such as `fmjax.init` gives. If they are float64, so is training.
        x: `Rows`, a SciPy sparse matrix, or a dense [rows, features] matrix.
        y: [rows] targets; 0 or 1 for a binary task.
        task: "binary" or "regression". It sets the metrics and the default loss.
        weight: [rows] sample weights. A row of weight 0 is left out.
        validation: (x, y) or (x, y, weight), scored after each epoch.
        optimizer: any optax transformation; a schedule counts steps. By default it is Adagrad,
            row-wise on large data.
        loss: in place of the task's: a name, an objective from `make_loss`, or a function of
            (score, target). Early stopping watches it by default. The targets are not scaled.
        opt_state: to go on from, such as an earlier `Result.state.opt_state`.
        l2: λ: a number, or a pytree like the parameters with a number or [n] for each table.
        counts: [n], the weight of rows over which each feature's λ is spread; by default, that
            of the rows of `x` that hold it.
        epochs: at most this many passes over the rows.
        batch_size: rows in a step; by default about a 128th of them, from 16 to 1024.
        shuffle: take the rows in a new random order each epoch. From 50,000 rows on, the batches
            are drawn once, and only their order changes.
        seed: of the shuffling.
        early_stopping: with `validation`, stop when it no longer improves, and restore the best
            state.
        patience: how many epochs without an improvement end training.
        monitor: the validation metric to watch; log loss or RMSE by default.
        min_gain: a smaller relative improvement is kept, but does not renew the patience.
        average: validate and return a mean of the parameters at the epochs' ends, weighted towards
            the late ones. It removes much of the noise of a constant rate.
        model, gradient, updates: as for `optax_solver`.
        executor: "fused", "xla", or "auto" for fused wherever it can run.
        threads: at most this many for the fused executor; all cores by default.
        devices: how many devices share each batch, or "all".
        shard_tables: split the tables and their optimiser state among the devices, by row.
        callback: called with an `Epoch` after each one. Returning True stops training.
        progress: show a progress bar.

    Returns:
        A `Result`, with the parameters, the history, and the executor that ran.

    Raises:
        InputError: for bad data or settings.
        DivergenceError: if the loss or the parameters blow up.
    """
    _check_counts(epochs=epochs, batch_size=batch_size, patience=patience, threads=threads)
    check_jax_usable()
    if not all(np.all(np.isfinite(a) & (np.asarray(a) >= 0)) for a in jax.tree.leaves(l2)):
        raise InputError("l2 must be finite and not negative")
    goal = _task(task, loss, monitor)
    first_metric = next(iter(goal.metrics))
    features, dtype = model.features(params), float_type(params)
    feed = InMemory(_dataset(goal, features, dtype, x, y, weight))
    held_out = None if validation is None else _dataset(goal, features, dtype, *validation)

    def validate(score: Score) -> dict[str, float]:
        assert held_out is not None
        return prefixed("validation", goal.evaluate(score(held_out.x), held_out.y, held_out.weight))

    if optimizer is None:
        name = "adagrad"
        if opt_state is not None:
            name = "rowwise_adagrad" if is_rowwise(opt_state) else name
        elif isinstance(feed.sample.x, Rows):
            name = default_optimizer(model, params, features, feed.rows)
        optimizer = named_optimizer(name, 0.1)
    learner = SgdLearner(
        Sgd(optimizer, goal.objective.loss(), model.current(), gradient, updates),
        feed,
        Plan(
            epochs,
            f"validation_{monitor or first_metric}",
            patience if early_stopping else None,
            min_gain,
        ),
        Batches(batch_size or default_batch_size(feed.rows), shuffle, seed),
        feed.counts() if counts is None else counts,
        None if held_out is None else validate,
        callback,
        average,
        Hardware(executor, threads, devices, shard_tables),
    )
    learner.begin(params, opt_state, l2)
    del params, opt_state
    state = TrainState()
    best_epoch = run_epochs(learner, state, progress=progress)
    return Result(learner.result, state.history, best_epoch, learner.executor, learner.reason)


def _task(kind: str, loss: Any, monitor: str | None) -> Task:
    if kind not in ("regression", "binary"):
        raise InputError(f"task must be one of regression, binary, not {kind!r}")
    if isinstance(loss, str | None):
        loss = find_objective(loss or DEFAULT_LOSS[kind])
    built_in = [OBJECTIVES[name] for name in BUILT_IN]
    known = next((each for each in built_in if loss is each or loss is each.function), None)
    objective = replace(known, task=None) if known else UserCode(loss=loss).checked().settled().loss
    return Task(objective, kind, extra=(monitor,) if monitor else ())


def _dataset(task: Task, features: int, dtype: Any, x: Any, y: Any, weight: Any = None) -> Dataset:
    """Check rows, targets and weights against each other, the model's size and the task."""
    x = checked_input(x, features, dtype)
    if not len(x):
        raise InputError("there are no rows")
    least = -np.inf if task.objective.minimum is None else task.objective.minimum
    low, high = (0, 1) if task.kind == "binary" else (least, np.inf)
    y = checked_column(y, "y", len(x), low, high, dtype)
    if weight is not None:
        weight = checked_column(weight, "weight", len(x), 0, np.inf, dtype)
        if not weight.any():
            raise InputError("every sample weight is zero")
    return Dataset(x, y, weight)


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int | np.integer) or count < 1):
            raise InputError(f"{name} must be a positive integer, not {count!r}")
