"""The training loop: epochs of shuffled batches, validation, and early stopping."""

import time
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fmjax.errors import DivergenceError, InputError
from fmjax.executors.choice import Executor, Scorer, Trainer, make_trainer
from fmjax.losses import LOSSES, Loss
from fmjax.models.fm import FM
from fmjax.models.interface import Model, Tree
from fmjax.rows import Dataset, Rows
from fmjax.solvers.descent import Descent, Gradient, State, Updates
from fmjax.solvers.optimizers import named_optimizer
from fmjax.tasks import HIGHER_IS_BETTER, TASKS, Task
from fmjax.training.progress import progress_bar

ENTRIES_PER_CALL = 2**23  # between two chances for Ctrl-C and the progress bar
AVERAGING = 3  # about the last quarter of the epochs count
BLOW_UP = 1e4  # a loss this many times that of the first step counts as divergence
REMEDY = "Lower the learning rate, scale large values, or chain optax.clip before the optimizer"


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


class Epoch:
    """What the callback gets: `number`, `metrics` (the row of the history), and `params`."""

    def __init__(
        self, metrics: dict[str, float], trainer: Trainer, penalty: Any, stopper: Any
    ) -> None:
        self.number, self.metrics = int(metrics["epoch"]), metrics
        self._trainer, self._penalty, self._stopper = trainer, penalty, stopper

    @cached_property
    def params(self) -> Tree:
        """A copy, made only if it is wanted."""
        return self._trainer.params()

    def gather(self, ids: np.ndarray) -> Tree:
        """The parameters with each table cut down to the rows `ids`, without a whole copy."""
        return self._trainer.gather(ids)

    def set_l2(self, l2: Tree) -> None:
        """Change λ for the epochs to come."""
        self._trainer.set_penalty(self._penalty(l2))

    def wait(self) -> None:
        """Do not count this epoch against the patience of early stopping."""
        if self._stopper:
            self._stopper.marked = min(self._stopper.marked + 1, self.number)


def default_batch_size(rows: int) -> int:
    """About 128 steps an epoch, within 16 to 1024 rows; larger batches cost accuracy."""
    return min(max(1 << int(rows // 128).bit_length(), 16), 1024)


def feature_counts(data: Dataset) -> np.ndarray:
    """[n]: the weight of the rows that hold each feature. Every dense row holds them all."""
    if isinstance(data.x, Rows):
        return data.x.counts(data.weight)
    total = len(data.y) if data.weight is None else data.weight.sum(dtype=np.float64)
    return np.full(data.x.shape[1], total, np.float64)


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
    callback: Callable[[Epoch], Any] | None = None,
    progress: bool = False,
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
        callback: called with an `Epoch` after each one. Returning True stops training.
        progress: show a progress bar.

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
    data = task.dataset(features, x, y, weight)
    held_out = task.dataset(features, *validation) if validation is not None else None

    order = np.arange(len(data.y)) if data.weight is None else np.flatnonzero(data.weight)
    batch_size = int(min(batch_size or default_batch_size(len(order)), len(order)))
    total_weight = len(order) if data.weight is None else float(data.weight.sum(dtype=np.float64))
    counts = feature_counts(data) if counts is None else counts
    optimizer = named_optimizer("adagrad", 0.1) if optimizer is None else optimizer
    descent = Descent(optimizer, loss or task.loss, model.current(), gradient, updates)
    penalty = partial(descent.penalty, counts=counts)
    start = State._make([jax.tree.map(_as_array, params), opt_state, penalty(l2), None])
    trainer, *choice = make_trainer(descent, start, data, batch_size, executor, threads)
    present = np.flatnonzero(counts)
    del params, opt_state, start

    rng, watch = np.random.default_rng(seed), _DivergenceWatch()
    stopper = _EarlyStopping(monitor, min_gain) if early_stopping and held_out else None
    history: list[dict[str, float]] = []
    chunk, mean = _rows_per_call(data, batch_size), None
    scoring: Any = "xla" if executor == "xla" else "auto"
    with progress_bar(epochs, progress) as report:
        for number in range(1, epochs + 1):
            began, total = time.perf_counter(), 0.0
            if shuffle:
                rng.shuffle(order)
            for first in range(0, len(order), chunk):
                total += watch.add(trainer.run(order[first : first + chunk]), number)
                report(number - 1 + first / len(order), history[-1] if history else {})
            record = {"epoch": number, "loss": total / total_weight}
            if average:
                mean = _averaged(mean, jax.device_get(trainer.params()), number)
            if held_out:
                score = (
                    Scorer(mean, model=descent.model, executor=scoring, threads=threads)
                    if average
                    else trainer.score
                )
                scores = watch.finite(score(held_out.x), "validation scores")
                found = task.evaluate(scores, held_out.y, held_out.weight)
                record |= {f"validation_{name}": value for name, value in found.items()}
                if stopper and stopper.improved(found, number) and number < epochs:
                    stopper.restore = None  # frees the old copy before the new one is made
                    stopper.restore, stopper.mean = trainer.snapshot(present), mean
            history.append(record | {"seconds": time.perf_counter() - began})
            if callback is not None and _call(
                callback, Epoch(history[-1], trainer, penalty, stopper)
            ):
                break
            if stopper and number - stopper.marked >= patience:
                break

    best_epoch = stopper.epoch if stopper else len(history)
    if stopper and stopper.restore and best_epoch < len(history):
        stopper.restore()
        mean = stopper.mean
    else:
        watch.check_last_epoch()
    del stopper
    state = trainer.state()
    if average:
        state = state._replace(params=jax.device_put(mean))
    for leaf in jax.tree.leaves(state.params):
        watch.finite(np.asarray(leaf), "parameters")
    return Result(state, history, best_epoch, *choice)


class _EarlyStopping:
    def __init__(self, monitor: str, min_gain: float) -> None:
        self.monitor, self.min_gain, self.best, self.epoch = monitor, min_gain, np.inf, 0
        self.mark, self.marked = np.inf, 0  # the last gain that was worth waiting for
        self.restore: Callable[[], None] | None = None
        self.mean: Tree = None

    def improved(self, found: dict[str, float], epoch: int) -> bool:
        value = found[self.monitor] * (-1 if self.monitor in HIGHER_IS_BETTER else 1)
        if np.isnan(value):  # AUC on one class; the loss still tells
            value = next(iter(found.values()))
        if value < self.mark - self.min_gain * abs(value):
            self.mark, self.marked = value, epoch
        if value < self.best:
            self.best, self.epoch = value, epoch
        return self.epoch == epoch


class _DivergenceWatch:
    """Counts steps, and raises when the loss or the parameters leave all reason."""

    def __init__(self) -> None:
        self.steps = 0
        self.first = 0.0
        self.epoch, self.epoch_steps, self.epoch_loss = 0, 0, 0.0

    def add(self, losses: np.ndarray, epoch: int) -> float:
        if not self.steps:
            self.first = abs(float(losses[0]))
        if epoch != self.epoch:
            self.epoch, self.epoch_steps, self.epoch_loss = epoch, 0, 0.0
        if len(bad := np.flatnonzero(~np.isfinite(losses))):
            self.steps += bad[0] + 1
            self._fail(f"the loss is {losses[bad[0]]}")
        total = float(losses.sum(dtype=np.float64))
        self.steps += len(losses)
        self.epoch_steps += len(losses)
        self.epoch_loss += total
        return total

    def check_last_epoch(self) -> None:
        if self.epoch_loss / self.epoch_steps > BLOW_UP * max(self.first, 1):
            self._fail(f"the loss has grown more than {BLOW_UP:,.0f} times")

    def finite(self, array: np.ndarray, name: str) -> np.ndarray:
        if array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
            self._fail(f"the {name} are not finite")
        return array

    def _fail(self, what: str) -> None:
        raise DivergenceError(
            f"training diverged at step {self.steps} (epoch {self.epoch}): {what}. {REMEDY}"
        )


def _call(callback: Callable[[Epoch], Any], epoch: Epoch) -> bool:
    answer, kept = callback(epoch), weakref.ref(epoch)
    del epoch
    if (survivor := kept()) is not None:  # the callback kept it: copy now, before training goes on
        _ = survivor.params
    return answer is True or answer is np.True_


def _averaged(mean: Tree, params: Tree, epoch: int) -> Tree:
    """Polynomial-decay averaging: Shamir and Zhang (2013), section 5."""
    share = (AVERAGING + 1) / (epoch + AVERAGING)
    return (
        params
        if mean is None
        else jax.tree.map(lambda m, a: np.asarray(m + share * (a - m)), mean, params)
    )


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


def _rows_per_call(data: Dataset, batch_size: int) -> int:
    entries = (data.x.ids if isinstance(data.x, Rows) else data.x).size
    rows = ENTRIES_PER_CALL * len(data.y) // max(entries, len(data.y))
    return max(rows // batch_size, 1) * batch_size
