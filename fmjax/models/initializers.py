"""How a model's parameters start."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from fmjax.models.forms import Initializer, init_factors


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
        v = rng.standard_normal(shape, np.float32)
        v *= self.scale
        return v


@partial(jax.jit, static_argnums=(1, 2))  # so that no step in between makes a copy of the table
def _drawn(key: Array, shape: tuple[int, ...], initializer: Initializer, scale: float) -> Array:
    return init_factors(key, (shape[0], math.prod(shape[1:])), initializer, scale).reshape(shape)


def linear_init(features: int) -> dict[str, Any]:
    """A zero bias and zero weights."""
    return {"w0": np.zeros((), np.float32), "w": np.zeros(features, np.float32)}
