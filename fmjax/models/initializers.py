"""How a model's parameters start."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmjax.models.forms import Initializer, init_factors

# From this many numbers on, each is picked from 65,536 normal draws, which is far quicker.
RESAMPLED_FROM = 2**22
# From this many on, JAX draws a block at a time, as its generator needs twice the result's memory.
BLOCKED_FROM = 2**22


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
    rows, width = shape[0], math.prod(shape[1:])
    if initializer != "normal" or rows * width < BLOCKED_FROM:
        return init_factors(key, (rows, width), initializer, scale).reshape(shape)
    size = min(max(2**18 // width, 1), rows)

    def draw_block(i: Array, table: Array) -> Array:
        """The last block is moved back to fit."""
        block = init_factors(jax.random.fold_in(key, i), (size, width), initializer, scale)
        return jax.lax.dynamic_update_slice_in_dim(
            table, block.reshape(-1, *shape[1:]), i * size, 0
        )

    return jax.lax.fori_loop(0, -(-rows // size), draw_block, jnp.zeros(shape, jnp.float32))


def linear_init(features: int) -> dict[str, Any]:
    """A zero bias and zero weights."""
    return {"w0": np.zeros((), np.float32), "w": np.zeros(features, np.float32)}
