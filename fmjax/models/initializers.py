"""How a model's parameters start."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from fmjax.models.forms import Initializer, init_factors

# From this many numbers on, each is picked from 65,536 normal draws, which is far quicker.
RESAMPLED_FROM = 2**22


class FactorInit(NamedTuple):
    """How factors are drawn; as for `fmjax.init`.

    Attributes:
        on_host: draw with NumPy, which cannot be traced but has nothing to compile for each new
            size. Configs and estimators do.
    """

    initializer: Initializer = "normal"
    scale: float = 0.01
    on_host: bool = False

    def factors(self, key: Array, shape: tuple[int, ...]) -> Any:
        if not self.on_host or self.initializer != "normal":
            return _drawn(key, shape, self.initializer, self.scale)
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        if math.prod(shape) < RESAMPLED_FROM:
            return rng.standard_normal(shape, np.float32) * np.float32(self.scale)
        half = rng.standard_normal(2**15, np.float32) * np.float32(self.scale)
        draws, v = np.append(half, -half), np.empty(shape, np.float32)
        for part in np.array_split(v.reshape(-1), v.size // 2**16):
            bits = rng.bit_generator.random_raw(len(part) // 4 + 1).view(np.uint16)
            draws.take(bits[: len(part)], out=part, mode="wrap")
        return v


@partial(jax.jit, static_argnums=(1, 2))  # so that no step in between makes a copy of the table
def _drawn(key: Array, shape: tuple[int, ...], initializer: Initializer, scale: float) -> Array:
    return init_factors(key, (shape[0], math.prod(shape[1:])), initializer, scale).reshape(shape)


def linear_init(features: int) -> dict[str, Any]:
    """A zero bias and zero weights."""
    return {"w0": np.zeros((), np.float32), "w": np.zeros(features, np.float32)}
