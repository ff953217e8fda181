"""Hand gradients against autodiff: error by type and scale, and speed."""

import jax
import jax.numpy as jnp
import numpy as np
from common import random_params, seconds, show, sizes, table

import fmjax

rng = np.random.default_rng(0)
WAYS = {"hand": fmjax.grad_dense, "autodiff": jax.grad(fmjax.score_dense)}
WAYS = {name: jax.jit(jax.vmap(way, (None, 0))) for name, way in WAYS.items()}


def errors(scale: float) -> dict[str, float]:
    """Of ∂/∂V, against the definition in long doubles. One feature is `scale` times the rest."""
    found = {}
    for dtype in ("bfloat16", "float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            inputs = random_params(rng, 50, 8, 0.1), rng.normal(size=(64, 50)) * [scale, *[1] * 49]
            params, rows = jax.tree.map(lambda a, dtype=dtype: jnp.asarray(a, dtype), inputs)
            x, v = (np.asarray(a, np.float64).astype(np.longdouble) for a in (rows, params.v))
            exact = (x[:, :, None] * x[:, None] * (1 - np.eye(50))) @ v
            for name, way in WAYS.items():
                gap = np.asarray(way(params, rows).v, np.float64) - exact
                found[f"{name}, {dtype}"] = float(abs(gap).max() / abs(exact).max())
    return found


def speed(n: int) -> dict[str, float]:
    inputs = jax.device_put((random_params(rng, n, 16, 0.1), rng.normal(size=(256, n))))
    return {
        name: seconds(lambda way=way: way(*inputs), 20) / 256 * 1e6 for name, way in WAYS.items()
    }


panels = {
    "relative error": table(
        "scale of one feature", {s: errors(s) for s in sizes(1, 1e2, 1e4, 1e6)}
    ),
    "µs for a row's gradient, k = 16": table("n", {n: speed(n) for n in sizes(10, 100, 1000)}),
}
show("gradients", panels, log_y=True)
