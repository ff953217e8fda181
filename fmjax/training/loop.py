"""The public training loop: check the data and the settings, choose an executor, run the epochs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fmjax.errors import InputError
from fmjax.executors.choice import Executor, make_trainer
from fmjax.executors.scoring import Scorer
from fmjax.losses import LOSSES, Loss
from fmjax.machine import accelerator
from fmjax.models.fm import FM
from fmjax.models.interface import Model, Tree
from fmjax.solvers.optimizers import named_optimizer
from fmjax.solvers.sgd import Gradient, Sgd, State, Updates
from fmjax.tasks import TASKS, Task
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.epochs import Epoch, Loop, Plan
from fmjax.training.feeds import Feed, InMemory, OnDisk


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
        return self.state.params


def default_batch_size(rows: int) -> int:
    """About 128 steps an epoch, within 16 to 1024 rows: larger batches cost accuracy.

    An accelerator idles on so few, so where the rows are many it takes up to 8192.
    """
    most = 8192 if accelerator() else 1024
    size = min(max(1 << int(rows // 128).bit_length(), 16), 1024)
    return max(size, min(1 << int(rows // 4096).bit_length(), most))


def train(
    params: Tree,
    x: Any,
    y: Any,
    *,
    task: str | Task,
    weight: Any = None,
    validation: tuple[Any, ...] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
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
    checkpoints: Checkpoints | None = None,
) -> Result:
    """Minimise Σ weight · loss + ½ Σ λ‖θ‖² from `params`, which are left unchanged.

    Args:
        params: where to start, such as `fmjax.init` gives.
        x: `Rows`, a SciPy sparse matrix, or a dense [rows, features] matrix.
        y: [rows] targets; 0 or 1 for a binary task.
        task: "binary" or "regression". It sets the metrics and the default loss.
        weight: [rows] sample weights. A row of weight 0 is left out.
        validation: (x, y) or (x, y, weight), scored after each epoch.
        optimizer: any optax transformation, Adagrad by default. A schedule counts steps.
        loss: (score, target) → a scalar, in place of the task's. Early stopping watches one of
            your own by default.
        opt_state: to go on from, such as an earlier `Result.state.opt_state`.
        l2: λ: a number, or a pytree like the parameters with a number or [n] for each table.
        counts: [n], the weight of rows over which each feature's λ is spread; by default, that
            of the rows of `x` that hold it.
        epochs: at most this many passes over the rows.
        batch_size: rows in a step; see `default_batch_size`.
        shuffle: take the rows in a new random order each epoch.
        seed: of the shuffling.
        early_stopping: with `validation`, stop after `patience` epochs without a better
            `monitor` (log loss or RMSE by default), and restore the best state. A gain of less
            than the share `min_gain` is kept, but does not renew the patience.
        average: validate and return a mean of the parameters at the epochs' ends, weighted towards
            the late ones. It removes much of the noise of a constant rate.
        model, gradient, updates: as for `optax_solver`.
        executor: "fused", "xla", or "auto" for fused wherever it can run.
        threads: at most this many for the fused executor; all cores by default.
        devices: how many devices share each batch, or "all".
        shard_tables: split the tables and their optimiser state among the devices, by row.
        callback: called with an `Epoch` after each one. Returning True stops training.
        progress: show a progress bar.
        checkpoints: those of a run's folder; `fmjax.run` makes them.

    Raises:
        InputError: for bad data or settings.
        DivergenceError: if the loss or the parameters blow up.
    """
    task = _task(task)
    if loss is not None and loss not in LOSSES.values():
        task = task.with_loss(partial(loss))  # a new identity, so no stale compilation is found
    monitor = monitor or next(iter(task.metrics))
    if monitor not in task.metrics:
        raise InputError(f"monitor must be one of {', '.join(task.metrics)}, not {monitor!r}")
    _check_counts(epochs=epochs, batch_size=batch_size, patience=patience, threads=threads)
    if not all(np.all(np.isfinite(a) & (np.asarray(a) >= 0)) for a in jax.tree.leaves(l2)):
        raise InputError("l2 must be finite and not negative")
    features = model.features(params)
    feed: Feed = x if isinstance(x, OnDisk) else InMemory(task.dataset(features, x, y, weight))
    held_out = task.dataset(features, *validation) if validation is not None else None

    batch_size = int(min(batch_size or default_batch_size(feed.rows), feed.rows))
    counts = feed.counts() if counts is None else counts
    optimizer = named_optimizer("adagrad", 0.1) if optimizer is None else optimizer
    sgd = Sgd(optimizer, loss or task.loss, model.current(), gradient, updates)
    penalty = partial(sgd.penalty, counts=counts)
    start = State._make([jax.tree.map(_as_array, params), opt_state, penalty(l2), None])
    trainer, *choice = make_trainer(
        sgd, start, feed.sample, batch_size, executor, threads, devices, shard_tables, feed.rows
    )
    del params, opt_state, start

    def evaluate(mean: Tree) -> dict[str, float]:
        assert held_out is not None
        score = trainer.score
        if mean is not None:
            kind: Executor = "xla" if executor == "xla" else "auto"
            score = Scorer(mean, model=sgd.model, executor=kind, threads=threads)
        return task.evaluate(score(held_out.x), held_out.y, held_out.weight)

    stops = patience if early_stopping else None
    plan = Plan(epochs, batch_size, shuffle, seed, monitor, stops, min_gain, average, progress)
    measure = evaluate if held_out else None
    present = np.flatnonzero(counts)
    loop = Loop(trainer, feed, plan, measure, penalty, present, callback, checkpoints)
    return Result._make([*loop.run(), *choice])


def _as_array(leaf: Any) -> Any:
    """A NumPy leaf in the type that JAX would give it, without moving it."""
    if isinstance(leaf, jax.Array):
        return leaf
    return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))


def _task(task: str | Task) -> Task:
    if isinstance(task, str) and task not in TASKS:
        raise InputError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
    return TASKS[task] if isinstance(task, str) else task


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int | np.integer) or count < 1):
            raise InputError(f"{name} must be a positive integer, not {count!r}")
