"""Choose an executor, and keep the reason. The fused one is imported only when it may run."""

import importlib.util
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import numpy as np

from fmjax.errors import InputError, Unsupported
from fmjax.executors.xla import XlaTrainer
from fmjax.machine import accelerator, available_cores
from fmjax.models.interface import Model, Tree, float_type, split
from fmjax.rows import Dataset, Rows
from fmjax.solvers.sgd import Sgd, State

Executor = Literal["auto", "fused", "xla"]
# The parameters that an epoch's rows touch. For fewer, the CPU kernels finish before an accelerator
# has made up for its compilations.
ACCELERATED_WORK = 200_000_000
# In a batch, at least, for a split step to make up for its calls from Python.
SPLIT_ENTRIES = 4096


class Trainer(Protocol):
    """A solver's state, and the way to step it."""

    def run(self, data: Dataset, order: np.ndarray, batches: Any = None, /) -> np.ndarray:
        """Take a step on each batch of the rows `order`, and return the loss of each.

        With the numbers `batches`, on only those, in that sequence. A short batch comes last.
        """

    def score(self, x: Any, /) -> np.ndarray:
        """Score checked rows with the current parameters."""

    def params(self) -> Tree:
        """A copy of the current parameters."""

    def gather(self, ids: np.ndarray) -> Tree:
        """The current parameters, with each table cut down to the rows `ids`."""

    def set_penalty(self, penalty: Tree) -> None:
        """Replace `State.penalty`."""

    def export(self) -> State:
        """A copy of the whole state, on the host."""

    def load(self, state: State) -> None:
        """Take up a state from `export`."""

    def state(self) -> State:
        """The final state. No step may follow."""

    def snapshot(self, features: np.ndarray) -> Callable[[], None]:
        """Save the state, in which only `features` change, and return what restores it."""


def make_trainer(
    sgd: Sgd,
    state: State,
    data: Dataset,
    batch_size: int,
    executor: Executor,
    threads: int | None,
    devices: int | str | None = None,
    shard_tables: bool = False,
    rows: int | None = None,
) -> tuple[Trainer, str, str]:
    """A trainer, the name of its executor, and why. An `opt_state` of None starts afresh.

    `rows` is the length of an epoch, if `data` is only a sample of it.
    """
    check_fields(sgd.model, data.x)
    if (count := device_count(devices, shard_tables)) > 1:
        if executor == "fused":
            raise InputError("the fused executor uses threads, not several devices")
        from fmjax.executors.mesh import MeshTrainer

        tables = "sharded by row" if shard_tables else "whole on each"
        mesh = MeshTrainer(sgd, state, data, batch_size, count, shard_tables)
        return mesh, "xla", f"{count} devices, with the tables {tables}"
    try:
        check_fusable(executor)
        if not isinstance(data.x, Rows):
            raise Unsupported("dense input trains through matrix products")
        if float_type(state.params) != np.float32:
            raise Unsupported("only float32 parameters can be fused")
        work = _work(sgd.model, state.params, data.x) * (rows or len(data.x))
        if executor == "auto" and accelerator() and work >= ACCELERATED_WORK:
            raise Unsupported(f"the device is a {accelerator()}")
        from fmjax.executors.fused import FusedTrainer

        large = batch_size * data.x.ids.size / len(data.x) >= SPLIT_ENTRIES
        splits = executor == "fused" or (large and not accelerator())
        fused = FusedTrainer(sgd, state, data, batch_size, threads or available_cores(), splits)
        reason = fused.reason
        if executor == "auto" and accelerator():
            reason += f", as the data is too small to gain from the {accelerator()}"
        return fused, "fused", reason
    except Unsupported as obstacle:
        if executor == "fused":
            raise InputError(f"the fused executor cannot run this: {obstacle}") from None
        reason = str(obstacle)
    if isinstance(data.x, Rows) and (coupling := sgd.analyse(state.params).obstacle):
        reason = ", and ".join(dict.fromkeys([reason, coupling])) + "; every row is updated"
    return XlaTrainer(sgd, state, batch_size), "xla", reason


def device_count(devices: int | str | None, shard_tables: bool) -> int:
    """By default one; but all, if there are several hosts or the tables are to be sharded."""
    hosts, present = jax.process_count(), jax.device_count()
    count = (
        present if devices == "all" else devices or (present if shard_tables or hosts > 1 else 1)
    )
    if not isinstance(count, int) or not 1 <= count <= present or (hosts > 1 and count != present):
        raise InputError(f"devices is {devices!r}, but JAX has {present} on {hosts} host(s)")
    return count


def check_fields(model: Model, x: Any) -> None:
    if model.uses_fields and isinstance(x, Rows) and x.starts is not None and x.fields is None:
        raise InputError("this model needs fields: set the rows' `fields`, or use Rows.from_fields")


def check_fusable(executor: Executor) -> None:
    if executor not in ("auto", "fused", "xla"):
        raise InputError(f"executor must be 'auto', 'fused' or 'xla', not {executor!r}")
    if executor == "xla":
        raise Unsupported("it was asked for")
    if importlib.util.find_spec("llvmlite") is None:
        raise Unsupported("llvmlite is not installed")


def _work(model: Model, params: Tree, x: Rows) -> float:
    """The parameters that a row touches."""
    tables = jax.tree.leaves(split(model.tables, params)[1])
    return sum(table.size for table in tables) / x.features * x.ids.size / len(x)
