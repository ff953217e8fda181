"""Mini-batch gradient descent as a learner: its batches, averaging, snapshots and callback."""

import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from fmjax.executors.choice import Executor, Trainer, make_trainer
from fmjax.executors.large_tables import LargeTable
from fmjax.executors.scoring import Scorer
from fmjax.executors.xla import rows_of
from fmjax.models.interface import Tree, float_type
from fmjax.rows import field_count
from fmjax.solvers.sgd import Sgd, State
from fmjax.training.checkpoints import check_shapes
from fmjax.training.epochs import Learner, Plan, TrainState, asks_to_stop
from fmjax.training.feeds import Batches, Feed

AVERAGING = 3  # about the last quarter of the epochs count
Score = Callable[[Any], np.ndarray]  # checked rows → raw scores


class Hardware(NamedTuple):
    """What runs the steps; as the arguments of `fmjax.train`."""

    executor: Executor = "auto"
    threads: int | None = None
    devices: int | str | None = None
    shard_tables: bool = False


class SgdLearner(Learner):
    """Steps through a feed's batches. Call `begin` before it is run.

    Args:
        counts: [n], the weight of the rows over which each feature's λ is spread.
        validate: a function that scores rows → the history's columns for the held-out rows.
        average: keep a mean of the parameters over the late epochs.

    Attributes:
        result: the solver's final state, once it has finished.
    """

    remedy = "Lower the learning rate, scale large values, or chain optax.clip before the optimizer"
    trainer: Trainer
    result: State

    def __init__(
        self,
        sgd: Sgd,
        feed: Feed,
        plan: Plan,
        batches: Batches,
        counts: np.ndarray,
        validate: Callable[[Score], dict[str, float]] | None = None,
        callback: Callable[[Epoch], Any] | None = None,
        average: bool = False,
        hardware: Hardware = Hardware(),  # noqa: B008
    ) -> None:
        self.sgd, self.feed, self.plan, self.counts = sgd, feed, plan, counts
        self.batches = batches._replace(size=int(min(batches.size, feed.rows)))
        self._validate, self._callback, self._average = validate, callback, average
        self._hardware = hardware
        self._mean: Tree = None
        self._best_mean: Tree = None
        self._restore: Callable[[], None] | None = None

    def begin(self, params: Tree, opt_state: Any, l2: Tree) -> None:
        """Hand the starting state to an executor. An `opt_state` of None starts afresh."""
        params, clock = jax.tree.map(_as_array, params), self.sgd.first_clock(self.batches.seed)
        self._dtype = float_type(params)
        self.sgd.check_gradient(params, field_count(self.feed.sample.x))
        state = State(params, opt_state, self.penalty(l2), None, clock)
        self.trainer, self.executor, self.reason = self.make_trainer(state)

    def make_trainer(self, state: State) -> tuple[Trainer, str, str]:
        sample, size = self.feed.sample, self.batches.size
        return make_trainer(self.sgd, state, sample, size, *self._hardware, self.feed.rows)

    def penalty(self, l2: Tree) -> Tree:
        return self.sgd.penalty(l2, self.counts, self._dtype)

    def scorer(self, params: Tree) -> Score:
        executor: Executor = "xla" if self._hardware.executor == "xla" else "auto"
        return Scorer(
            params, model=self.sgd.model, executor=executor, threads=self._hardware.threads
        )

    def steps(self, epoch: int, skip: int) -> Iterator[tuple[np.ndarray, float]]:
        for data, order, batches, done in self.feed.parts(self.batches, epoch, skip):
            if self.plan.epochs == 1:  # no batch comes again, so no plan of it need be kept
                order, batches = rows_of(order, batches, self.batches.size), None
            yield self.trainer.run(data, order, batches), done

    def measure(self, epoch: int, loss: float) -> dict[str, float]:
        if self._average:  # polynomial-decay averaging: Shamir and Zhang (2013), section 5
            now = jax.device_get(self.trainer.params())
            share = (AVERAGING + 1) / (epoch + AVERAGING)
            before = now if self._mean is None else self._mean
            self._mean = jax.tree.map(lambda m, a: np.asarray(m + share * (a - m)), before, now)
        row = {"epoch": epoch, "loss": loss / self.feed.weight}
        if self._validate is None:
            return row
        score = self.trainer.score if self._mean is None else self.scorer(self._mean)
        with np.errstate(all="ignore"):
            return row | self._validate(score)

    def after_epoch(self, state: TrainState) -> bool:
        if self._callback is None:
            return False
        epoch = Epoch(self, state)
        answer, kept = self._callback(epoch), weakref.ref(epoch)
        del epoch
        if (survivor := kept()) is not None:  # the callback kept it: copy before training goes on
            _ = survivor.params
        return asks_to_stop(answer)

    def snapshot(self) -> None:
        self._restore = None  # frees the old copy before the new one is made
        self._restore = self.trainer.snapshot(np.flatnonzero(self.counts))
        self._best_mean = self._mean

    def finish(self, restore: bool) -> Tree:
        if restore and self._restore:
            self._restore()
            self._mean = self._best_mean
        self._restore = None
        self.result = self.trainer.state()
        del self.trainer
        if self._mean is not None:
            self.result = self.result._replace(params=jax.device_put(self._mean))
        return self.result.params

    def arrays(self) -> dict[str, Any]:
        """Whole states, so that any executor and any number of devices can take them up."""
        trees = {"state": self.trainer.export(), "mean": self._mean, "best_mean": self._best_mean}
        if self._restore:
            self._restore()
            trees["best"] = self.trainer.export()
            self.trainer.load(trees["state"])
        return trees

    def load(self, leaves: dict[str, list[Any]]) -> None:
        like = self.trainer.export()
        check_shapes(leaves["state"][: len(jax.tree.leaves(like.params))], like.params)
        states, params = jax.tree.structure(like), jax.tree.structure(like.params)
        del like
        if "best" in leaves:
            self.trainer.load(jax.tree.unflatten(states, leaves["best"]))
            self.snapshot()
        self._mean, self._best_mean = (
            jax.tree.unflatten(params, leaves[name]) if name in leaves else None
            for name in ("mean", "best_mean")
        )
        self.trainer.load(jax.tree.unflatten(states, leaves["state"]))


class Epoch:
    """What the callback gets: `number`, `metrics` (the row of the history), and `params`."""

    def __init__(self, learner: SgdLearner, state: TrainState) -> None:
        self.number, self.metrics = state.epoch, state.history[-1]
        self._learner, self._state = learner, state

    @cached_property
    def params(self) -> Tree:
        """A copy, made only if it is wanted."""
        params = self._learner.trainer.params()
        return params if self._learner.executor != "fused" else jax.device_put(params)

    def gather(self, ids: np.ndarray) -> Tree:
        """The parameters with each table cut down to the rows `ids`, without a whole copy."""
        return self._learner.trainer.gather(ids)

    def set_l2(self, l2: Tree) -> None:
        """Change λ for the epochs to come."""
        self._learner.trainer.set_penalty(self._learner.penalty(l2))

    def wait(self) -> None:
        """Do not count this epoch against the patience of early stopping."""
        self._state.marked = min(self._state.marked + 1, self.number)


def _as_array(leaf: Any) -> Any:
    """A NumPy leaf in the type that JAX would give it, without moving it."""
    if isinstance(leaf, jax.Array | LargeTable):
        return leaf
    return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.result_type(leaf)))
