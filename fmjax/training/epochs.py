"""Epochs over any trainer: validation, averaging, early stopping, divergence and checkpoints."""

import time
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from fmjax.arrays import all_finite
from fmjax.errors import DivergenceError
from fmjax.executors.choice import Trainer
from fmjax.models.interface import Tree
from fmjax.solvers.sgd import State
from fmjax.tasks import HIGHER_IS_BETTER
from fmjax.training.checkpoints import Checkpoints, check_shapes
from fmjax.training.feeds import Feed
from fmjax.training.progress import progress_bar

AVERAGING = 3  # about the last quarter of the epochs count
BLOW_UP = 1e4  # a loss this many times that of the first step counts as divergence
REMEDY = "Lower the learning rate, scale large values, or chain optax.clip before the optimizer"


class Plan(NamedTuple):
    """As the arguments of `train`. A `patience` of None never stops early."""

    epochs: int
    batch_size: int
    shuffle: bool
    seed: int
    monitor: str
    patience: int | None
    min_gain: float = 0.0
    average: bool = False
    progress: bool = False


@dataclass
class Position:
    """How far training has come: with the arrays, all that a checkpoint needs.

    Attributes:
        epoch, part: the next to run. An epoch's random order follows from its number.
        loss, steps, seconds: so far in this epoch.
        mark, marked: the last gain that was worth waiting for, and its epoch.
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
    history: list[dict[str, float]] = field(default_factory=list)


class Epoch:
    """What the callback gets: `number`, `metrics` (the row of the history), and `params`."""

    def __init__(self, loop: "Loop") -> None:
        self.number, self.metrics, self._loop = loop.at.epoch, loop.at.history[-1], loop

    @cached_property
    def params(self) -> Tree:
        """A copy, made only if it is wanted."""
        return self._loop.trainer.params()

    def gather(self, ids: np.ndarray) -> Tree:
        """The parameters with each table cut down to the rows `ids`, without a whole copy."""
        return self._loop.trainer.gather(ids)

    def set_l2(self, l2: Tree) -> None:
        """Change λ for the epochs to come."""
        self._loop.trainer.set_penalty(self._loop.penalty(l2))

    def wait(self) -> None:
        """Do not count this epoch against the patience of early stopping."""
        self._loop.at.marked = min(self._loop.at.marked + 1, self.number)


@dataclass
class Loop:
    """
    Attributes:
        evaluate: (averaged parameters, or None for the trainer's own) → validation metrics.
        penalty: λ → `State.penalty`.
        present: the features that training can change.
    """

    trainer: Trainer
    feed: Feed
    plan: Plan
    evaluate: Callable[[Tree], dict[str, float]] | None
    penalty: Callable[[Tree], Tree]
    present: np.ndarray
    callback: Callable[[Epoch], Any] | None = None
    checkpoints: Checkpoints | None = None
    at: Position = field(default_factory=Position)
    _mean: Tree = None
    _best_mean: Tree = None
    _restore: Callable[[], None] | None = None

    def run(self) -> tuple[State, list[dict[str, float]], int]:
        """(the best or the last state, the history, that state's epoch)."""
        if self.checkpoints and (saved := self.checkpoints.take()):
            self._resume(*saved)
        plan, at = self.plan, self.at
        with progress_bar(plan.epochs, plan.progress) as report:
            while True:
                began = time.perf_counter() - at.seconds
                for data, order, done in self.feed.parts(plan, at.epoch, at.part):
                    self._count(self.trainer.run(data, order))
                    at.part, at.seconds = at.part + 1, time.perf_counter() - began
                    report(at.epoch - 1 + done, at.history[-1] if at.history else {})
                    if self.checkpoints:
                        self.checkpoints.offer(self._saved)
                record = {"epoch": at.epoch, "loss": at.loss / self.feed.weight} | self._validate()
                at.history.append(record | {"seconds": time.perf_counter() - began})
                if self._called_off() or at.epoch == plan.epochs or self._out_of_patience():
                    return self._finish()
                at.epoch += 1
                at.part = 0
                at.loss = 0.0
                at.steps = 0
                at.seconds = 0.0

    def _count(self, losses: np.ndarray) -> None:
        at = self.at
        at.first_loss = at.first_loss if at.all_steps else abs(float(losses[0]))
        if len(bad := np.flatnonzero(~np.isfinite(losses))):
            at.all_steps += int(bad[0]) + 1
            self._diverged(f"the loss is {losses[bad[0]]}")
        at.all_steps += len(losses)
        at.steps += len(losses)
        at.loss += float(losses.sum(dtype=np.float64))

    def _validate(self) -> dict[str, float]:
        plan, at = self.plan, self.at
        if plan.average:  # polynomial-decay averaging: Shamir and Zhang (2013), section 5
            now = jax.device_get(self.trainer.params())
            share = (AVERAGING + 1) / (at.epoch + AVERAGING)
            before = now if self._mean is None else self._mean
            self._mean = jax.tree.map(lambda m, a: np.asarray(m + share * (a - m)), before, now)
        if self.evaluate is None:
            return {}
        with np.errstate(all="ignore"):
            found = self.evaluate(self._mean)
        if not np.isfinite(loss := next(iter(found.values()))):
            self._diverged("the validation scores are not finite")
        value = found[plan.monitor] * (-1 if plan.monitor in HIGHER_IS_BETTER else 1)
        value = loss if np.isnan(value) else value  # AUC on one class; the loss still tells
        room = 1 + value if plan.monitor in HIGHER_IS_BETTER else value  # left to gain
        if value < at.mark - plan.min_gain * abs(room):
            at.mark, at.marked = value, at.epoch
        if plan.patience and value < at.best:
            at.best, at.best_epoch = value, at.epoch
            if at.epoch < plan.epochs:
                self._restore = None  # frees the old copy before the new one is made
                self._restore = self.trainer.snapshot(self.present)
                self._best_mean = self._mean
        return {f"validation_{name}": value for name, value in found.items()}

    def _called_off(self) -> bool:
        if self.callback is None:
            return False
        epoch = Epoch(self)
        answer, kept = self.callback(epoch), weakref.ref(epoch)
        del epoch
        if (survivor := kept()) is not None:  # the callback kept it: copy before training goes on
            _ = survivor.params
        return answer is True or answer is np.True_

    def _out_of_patience(self) -> bool:
        at = self.at
        return bool(at.best_epoch and at.epoch - at.marked >= (self.plan.patience or 0))

    def _finish(self) -> tuple[State, list[dict[str, float]], int]:
        at, best_epoch = self.at, self.at.best_epoch or self.at.epoch
        if self._restore and best_epoch < at.epoch:
            self._restore()
            self._mean = self._best_mean
        elif at.loss / at.steps > BLOW_UP * max(at.first_loss, 1):
            self._diverged(f"the loss has grown more than {BLOW_UP:,.0f} times")
        self._restore = None
        state = self.trainer.state()
        if self._mean is not None:
            state = state._replace(params=jax.device_put(self._mean))
        if not all(all_finite(np.asarray(leaf)) for leaf in jax.tree.leaves(state.params)):
            self._diverged("the parameters are not finite")
        return state, at.history, best_epoch

    def _diverged(self, what: str) -> None:
        where = f"step {self.at.all_steps} (epoch {self.at.epoch})"
        raise DivergenceError(f"training diverged at {where}: {what}. {REMEDY}")

    def _saved(self) -> tuple[dict[str, Any], dict[str, Tree]]:
        """Whole states, so that any executor and any number of devices can take them up."""
        trees = {"state": self.trainer.export(), "mean": self._mean, "best_mean": self._best_mean}
        if self._restore:
            self._restore()
            trees["best"] = self.trainer.export()
            self.trainer.load(trees["state"])
        return asdict(self.at), trees

    def _resume(self, position: dict[str, Any], leaves: dict[str, list[Any]]) -> None:
        self.at, like = Position(**position), self.trainer.export()
        check_shapes(leaves["state"][: len(jax.tree.leaves(like.params))], like.params)
        states = jax.tree.structure(like)
        params = jax.tree.structure(like.params)
        del like
        if "mean" in leaves:
            self._mean = jax.tree.unflatten(params, leaves["mean"])
        if "best_mean" in leaves:
            self._best_mean = jax.tree.unflatten(params, leaves["best_mean"])
        if "best" in leaves:
            self.trainer.load(jax.tree.unflatten(states, leaves["best"]))
            self._restore = self.trainer.snapshot(self.present)
        self.trainer.load(jax.tree.unflatten(states, leaves["state"]))
