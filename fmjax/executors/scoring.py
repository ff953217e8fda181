"""Score many rows, on the CPU kernels or on XLA."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fmjax.arrays import aligned_copy
from fmjax.blocks import WithContext
from fmjax.errors import InputError, Unsupported
from fmjax.executors.choice import Executor, check_fields, check_fusable
from fmjax.executors.xla import xla_scores
from fmjax.forks import check_jax_usable
from fmjax.machine import available_cores
from fmjax.models.fm import FM
from fmjax.models.interface import Model, Tree, float_type
from fmjax.rows import Rows, checked_input


class Scorer:
    """A batch scorer for fixed parameters. Keep it to score again; threads may share it.

    Args:
        params: the model's parameters.
        model: the `Model`; the second-order FM by default.
        executor: "fused" for the CPU kernels, "xla", or "auto" to score where the parameters are.
            The CPU kernels take less time than sending the rows to an accelerator.
        threads: the most that it may use; all cores by default.

    Examples:
        >>> scorer = fmjax.Scorer(fmjax.init(jax.random.key(0), features=5, rank=2))
        >>> scorer(fmjax.Rows.from_fields([[0, 1], [2, 0]], dims=[3, 2])).shape
        (2,)
    """

    def __init__(
        self,
        params: Tree,
        *,
        model: Model = FM,
        executor: Executor = "auto",
        threads: int | None = None,
    ) -> None:
        self._model = model.current()
        self._params = params
        self._features = model.features(params)
        self._dtype = float_type(params)
        self._executor = executor
        self._threads = threads or available_cores()

    def __call__(self, x: Any) -> np.ndarray:
        """Score rows.

        Args:
            x: `Rows`, a SciPy sparse matrix, or a dense [rows, features] matrix.

        Returns:
            The raw scores, as a NumPy array of shape [rows].
        """
        if isinstance(x, WithContext):
            scores = None if self._model.pairs else self._on_kernels(x.rows, x.context)
            return self(x.flat()) if scores is None else scores
        x = checked_input(x, self._features, self._dtype)
        check_fields(self._model, x)
        if isinstance(x, Rows) and (scores := self._on_kernels(x)) is not None:
            return scores
        if self._executor == "fused":
            raise InputError(
                "the fused executor scores only sparse rows, in float32, with a model that pools"
            )
        return xla_scores(self._model, self._on_device, x, self._threads)

    def _on_kernels(self, *rows: Rows) -> np.ndarray | None:
        """None if the kernels cannot run this model."""
        try:
            return None if self._fused is None else self._fused(*rows)
        except Unsupported:
            self._fused = None
            return None

    @cached_property
    def _on_device(self) -> Tree:
        check_jax_usable()
        return jax.device_put(self._params)

    @cached_property
    def _fused(self) -> Callable[..., np.ndarray] | None:
        try:
            check_fusable(self._executor)
        except Unsupported:
            return None
        if not self._model.pool or (self._executor == "auto" and _on_accelerator(self._params)):
            return None
        from fmjax.executors.fused import fused_scorer

        return fused_scorer(self._model, jax.tree.map(_on_host, self._params), self._threads)


def _on_accelerator(params: Tree) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
    return any(device.platform != "cpu" for array in arrays for device in array.devices())


def _on_host(array: Any) -> np.ndarray:
    host = np.asarray(array)
    return host if host.flags.c_contiguous and host.ctypes.data % 64 == 0 else aligned_copy(host)
