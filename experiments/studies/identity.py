"""The O(kn) identity against the O(kn²) definition: equal values, and time as n and k grow."""

import jax
import numpy as np
from common import random_params, seconds, show, sizes, table

import fmjax

ROWS = 64
rng = np.random.default_rng(0)


def measure(n: int, k: int) -> tuple[dict[str, float], dict[str, float]]:
    """Each row has parameters of its own, as gathered rows do, so that none shares V·Vᵀ."""
    each = [random_params(rng, n, k, n**-0.5) for _ in range(ROWS)]
    inputs = jax.tree.map(lambda *leaves: np.stack(leaves), *each), rng.normal(size=(ROWS, n))
    forms = {"definition": fmjax.score_pairwise, "identity": fmjax.score_dense}
    forms = {name: jax.jit(jax.vmap(form)) for name, form in forms.items()}
    gaps = {}
    for dtype in ("float64", "float32"):
        with jax.enable_x64(dtype == "float64"):
            slow, fast = (np.asarray(form(*inputs)) for form in forms.values())
        gaps[dtype] = abs(slow - fast).max() / abs(slow).max()
    on_device = jax.device_put(inputs)
    return {n: seconds(lambda f=f: f(*on_device)) / ROWS * 1e6 for n, f in forms.items()}, gaps


by_n = {n: measure(n, 16) for n in sizes(8, 32, 128, 512, 1024)}
by_k = {k: measure(256, k)[0] for k in sizes(4, 16, 64, 256)}
panels = {
    "µs a row, k = 16": table("n", {n: found[0] for n, found in by_n.items()}),
    "µs a row, n = 256": table("k", by_k),
    "largest relative difference": table("n", {n: found[1] for n, found in by_n.items()}),
}
show("identity", panels, log_y=True)
