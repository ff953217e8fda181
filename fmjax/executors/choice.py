"""Choose an executor, and keep the reason. The fused one is imported only when it may run."""

import importlib.util
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, Protocol

import jax
import numpy as np

from fmjax.errors import InputError, Unsupported
from fmjax.executors.xla import XlaTrainer, xla_scores
from fmjax.models.fm import FM
from fmjax.models.interface import Model, Tree
from fmjax.rows import Dataset, Rows, aligned_copy, checked_input
from fmjax.solvers.descent import Descent, State

Executor = Literal["auto", "fused", "xla"]


class Trainer(Protocol):
    """A solver's state, and the way to step it."""

    def run(self, data: Dataset, order: np.ndarray, /) -> np.ndarray:
        """Take a step on each batch of the rows `order`, and return the loss of each."""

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
    descent: Descent,
    state: State,
    data: Dataset,
    batch_size: int,
    executor: Executor,
    threads: int | None,
    devices: int | str | None = None,
    shard_tables: bool = False,
) -> tuple[Trainer, str, str]:
    """A trainer, the name of its executor, and why. An `opt_state` of None starts afresh."""
    _check_fields(descent.model, data.x)
    if (count := device_count(devices, shard_tables)) > 1:
        if executor == "fused":
            raise InputError("the fused executor uses threads, not several devices")
        from fmjax.executors.mesh import MeshTrainer

        tables = "sharded by row" if shard_tables else "whole on each"
        mesh = MeshTrainer(descent, state, data, batch_size, count, shard_tables)
        return mesh, "xla", f"{count} devices, with the tables {tables}"
    try:
        _check_fusable(descent.model, executor)
        if not isinstance(data.x, Rows):
            raise Unsupported("dense input trains through matrix products")
        from fmjax.executors.fused import FusedTrainer

        fused = FusedTrainer(descent, state, data, batch_size, threads or available_cores())
        return fused, "fused", f"row updates on {fused.threads} thread{'s' * (fused.threads > 1)}"
    except Unsupported as obstacle:
        if executor == "fused":
            raise InputError(f"the fused executor cannot run this: {obstacle}") from None
        reason = str(obstacle)
    if isinstance(data.x, Rows) and (coupling := descent.analyse(state.params).obstacle):
        reason = ", and ".join(dict.fromkeys([reason, coupling])) + "; every row is updated"
    return XlaTrainer(descent, state, batch_size), "xla", reason


class Scorer:
    """Scores many rows at once: `Scorer(params)(x)` → [rows] raw scores, as a NumPy array.

    `x` is `Rows`, a SciPy sparse matrix or a dense matrix, and is checked. Keep the object to
    score again without setting up again; several threads may share it.
    """

    def __init__(
        self,
        params: Tree,
        *,
        model: Model = FM,
        executor: Executor = "auto",
        threads: int | None = None,
    ) -> None:
        self._model, self._params, self._features = model.current(), params, model.features(params)
        self._executor, self._threads = executor, threads or available_cores()

    def __call__(self, x: Any) -> np.ndarray:
        x = checked_input(x, self._features)
        _check_fields(self._model, x)
        if isinstance(x, Rows) and self._fused is not None:
            try:
                return self._fused(x)
            except Unsupported:
                self._fused = None
        if self._executor == "fused":
            raise InputError("the fused executor scores only sparse rows, in float32, on the CPU")
        return xla_scores(self._model, self._on_device, x)

    @cached_property
    def _on_device(self) -> Tree:
        return jax.device_put(self._params)

    @cached_property
    def _fused(self) -> Callable[[Rows], np.ndarray] | None:
        try:
            _check_fusable(self._model, self._executor)
        except Unsupported:
            return None
        from fmjax.executors.fused import fused_scorer

        return fused_scorer(self._model, jax.tree.map(_on_host, self._params), self._threads)


def device_count(devices: int | str | None, shard_tables: bool) -> int:
    """By default one; but all, if there are several hosts or the tables are to be sharded."""
    hosts, present = jax.process_count(), jax.device_count()
    count = (
        present if devices == "all" else devices or (present if shard_tables or hosts > 1 else 1)
    )
    if not isinstance(count, int) or not 1 <= count <= present or (hosts > 1 and count != present):
        raise InputError(f"devices is {devices!r}, but JAX has {present} on {hosts} host(s)")
    return count


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _check_fields(model: Model, x: Any) -> None:
    if model.uses_fields and isinstance(x, Rows) and x.starts is not None and x.fields is None:
        raise InputError("this model needs fields: set the rows' `fields`, or use Rows.from_fields")


def _check_fusable(model: Model, executor: Executor) -> None:
    if executor not in ("auto", "fused", "xla"):
        raise InputError(f"executor must be 'auto', 'fused' or 'xla', not {executor!r}")
    if executor == "xla":
        raise Unsupported("it was asked for")
    if executor == "auto" and jax.default_backend() != "cpu":
        raise Unsupported(f"the device is a {jax.default_backend().upper()}")
    if model.pool is None:
        raise Unsupported("the model does not pool")
    if importlib.util.find_spec("llvmlite") is None:
        raise Unsupported("llvmlite is not installed")


def _on_host(array: Any) -> np.ndarray:
    host = np.asarray(array)
    return host if host.flags.c_contiguous and host.ctypes.data % 64 == 0 else aligned_copy(host)
