"""The one loop over epochs, for every solver: history, early stopping, divergence, checkpoints."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from fmjax.arrays import all_finite
from fmjax.errors import DivergenceError
from fmjax.metrics import sign
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.progress import progress_bar

BLOW_UP = 1e4  # a loss this many times that of the first step counts as divergence
History = list[dict[str, float]]


class Plan(NamedTuple):
    """How long to train.

    Attributes:
        monitor: the column of the history that early stopping watches.
        patience: epochs without a gain before it stops, or None never to stop early.
        min_gain: a gain of less than this share is kept, but does not renew the patience.
    """

    epochs: int
    monitor: str = ""
    patience: int | None = None
    min_gain: float = 0.0


@dataclass
class TrainState:
    """How far training has come. With the learner's arrays, it is all that a checkpoint holds.

    Attributes:
        epoch, part: the next to run. An epoch's random order follows from its number.
        loss, steps, seconds: so far in this epoch.
        best, best_epoch: the best monitored value, negated if higher is better, and its epoch.
        mark, marked: the last gain that was worth waiting for, and its epoch.
        penalties: the learnt L2 penalties of each epoch, which a refit repeats.
        first: once the run with rows held out has ended, what it reported.
    """

    epoch: int = 1
    part: int = 0
    loss: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    all_steps: int = 0
    first_loss: float = 0.0
    best: float = np.inf
    best_epoch: int = 0
    mark: float = np.inf
    marked: int = 0
    history: History = field(default_factory=list)
    penalties: list[Any] = field(default_factory=list)
    first: dict[str, Any] | None = None


class Learner:
    """A solver at work on some rows. `run_epochs` calls it, and decides all the rest.

    Attributes:
        executor, reason: what runs it, and why.
        remedy: what to tell the user if it diverges.
    """

    plan: Plan
    executor: str
    reason: str
    remedy = "Scale the large values or weights, or raise the penalty"

    def steps(self, epoch: int, skip: int) -> Iterator[tuple[np.ndarray, float]]:
        """Run an epoch's parts after the first `skip`.

        Yields:
            Each part's losses, one for each step, and the share of the epoch that is then done.
            A checkpoint may be written after each.
        """
        raise NotImplementedError

    def measure(self, epoch: int, loss: float) -> dict[str, float]:
        """The epoch's row of the history, given the sum of its losses."""
        raise NotImplementedError

    def arrays(self) -> dict[str, Any]:
        """Pytrees that hold the whole state, for a checkpoint."""
        raise NotImplementedError

    def load(self, leaves: dict[str, list[Any]]) -> None:
        """Take up the leaves of `arrays`."""
        raise NotImplementedError

    def snapshot(self) -> None:
        """Remember the present state as the best. Only a plan with patience asks for it."""
        raise NotImplementedError

    def finish(self, restore: bool) -> Any:
        """End with the present state, or if `restore` the best, and return its parameters."""
        raise NotImplementedError

    def idle_loss(self) -> float:
        """A mean step's loss if nothing is learnt. The first step may have missed the outliers."""
        return 0.0

    def after_epoch(self, state: TrainState) -> bool:
        """Return True to stop."""
        return False


def run_epochs(
    learner: Learner,
    state: TrainState,
    checkpoints: Checkpoints | None = None,
    progress: bool = False,
) -> int:
    """Train from `state`, which is updated, and return the epoch that was kept.

    Raises:
        DivergenceError: if a loss or a parameter is not finite, or the loss has blown up.
    """
    plan = learner.plan
    if checkpoints and (leaves := checkpoints.take_arrays()):
        learner.load(leaves)
    with progress_bar(plan.epochs, progress) as report:
        while len(state.history) < plan.epochs:
            began = time.perf_counter() - state.seconds
            for losses, done in learner.steps(state.epoch, state.part):
                _count(learner, state, losses)
                state.part, state.seconds = state.part + 1, time.perf_counter() - began
                report(state.epoch - 1 + done, state.history[-1] if state.history else {})
                if checkpoints:
                    checkpoints.offer(lambda: (asdict(state), learner.arrays()))
            row = learner.measure(state.epoch, state.loss)
            _watch(learner, state, row)
            state.history.append(row | {"seconds": time.perf_counter() - began})
            called_off = learner.after_epoch(state)
            impatient = state.best_epoch and state.epoch - state.marked >= (plan.patience or 0)
            if called_off or impatient or state.epoch == plan.epochs:
                break
            state.epoch += 1
            state.part, state.loss, state.steps, state.seconds = 0, 0.0, 0, 0.0
    last = len(state.history)
    kept = state.best_epoch or last
    last_loss, kept_loss = (abs(state.history[epoch - 1]["loss"]) for epoch in (last, kept))
    per_step = abs(state.loss) / max(state.steps, 1) * kept_loss / (last_loss or 1)
    if per_step > BLOW_UP * max(state.first_loss, 1) and per_step > BLOW_UP * learner.idle_loss():
        raise diverged(learner, state, f"the loss has grown more than {BLOW_UP:,.0f} times")
    if not all(map(all_finite, map(np.asarray, jax.tree.leaves(learner.finish(kept < last))))):
        raise diverged(learner, state, "the parameters are not finite")
    return kept


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback's result is True itself, and not merely something that it computed."""
    return answer is True or answer is np.True_


def diverged(learner: Learner, state: TrainState, what: str) -> DivergenceError:
    where = f"step {state.all_steps} (epoch {state.epoch})"
    return DivergenceError(f"training diverged at {where}: {what}. {learner.remedy}")


def _count(learner: Learner, state: TrainState, losses: np.ndarray) -> None:
    state.first_loss = state.first_loss if state.all_steps else abs(float(losses[0]))
    if len(bad := np.flatnonzero(~np.isfinite(losses))):
        state.all_steps += int(bad[0]) + 1
        raise diverged(learner, state, f"the loss is {losses[bad[0]]}")
    state.all_steps += len(losses)
    state.steps += len(losses)
    state.loss += float(losses.sum(dtype=np.float64))


def _watch(learner: Learner, state: TrainState, row: dict[str, float]) -> None:
    """Note a gain in the monitored metric, and keep the state that made it."""
    plan = learner.plan
    if plan.monitor not in row:
        return
    split, _, metric = plan.monitor.partition("_")
    loss = next(value for name, value in row.items() if name.startswith(split))
    if not np.isfinite(loss):
        raise diverged(learner, state, "the validation scores are not finite")
    value = row[plan.monitor] * sign(metric)
    value = loss if np.isnan(value) else value  # AUC on one class; the loss still tells
    room = 1 + value if sign(metric) < 0 else value  # left to gain
    if value < state.mark - plan.min_gain * abs(room):
        state.mark, state.marked = value, state.epoch
    if plan.patience and value < state.best:
        state.best, state.best_epoch = value, state.epoch
        if state.epoch < plan.epochs:
            learner.snapshot()


def prefixed(split: str, metrics: dict[str, float]) -> dict[str, float]:
    """Metrics as columns of the history, such as `validation_auc`."""
    return {f"{split}_{name}": value for name, value in metrics.items()}
