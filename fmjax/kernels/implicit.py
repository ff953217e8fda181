"""Half a sweep of ALS for implicit feedback, by a few steps of conjugate gradients for each row.

It moves row u's vector p towards the least of Σ_taken c(1 − s)² + Σ_rest aᵤbᵢs² + λᵤ‖p‖², where
s = ⟨p, qᵢ⟩. With G = Σ bᵢqᵢqᵢᵀ, that solves (aᵤG + λᵤ + Σ_taken (c − aᵤbᵢ)qᵢqᵢᵀ) p = Σ_taken c qᵢ.
"""

from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from fmjax.kernels.builder import Compiled, Kernel, Variable
from fmjax.kernels.pairs import blocks
from fmjax.kernels.vectors import constant

AHEAD = 8  # entries to prefetch
_NUMBERS, _IDS, _STARTS = (np.zeros(1, kind) for kind in (np.float32, np.int32, np.int64))


@lru_cache(maxsize=16)
def solver(rank: int) -> Compiled:
    """Thread t solves the rows `cuts[t] : cuts[t + 1]` of `own`. `scratch` has its own row."""
    k, vectors = Kernel(), np.zeros((1, rank), np.float32)
    cuts = k.integers("cuts", _STARTS)
    starts = k.integers("starts", _STARTS)
    ids = k.integers("ids", _IDS)
    confidence, a, b, l2 = (k.table(name, _NUMBERS) for name in ("confidence", "a", "b", "l2"))
    own, other, gram, scratch = (k.table(n, vectors) for n in ("own", "other", "gram", "scratch"))
    steps = k.integer("steps")
    last = k.integer("last")
    room = k.thread * k.integer("spacing")

    def product(u: Any, x: Any, target: float) -> Any:
        """The matrix times x, less `target` times the right-hand side."""
        scratch[room], total = x, Variable(k, k.zeros(x))
        with k.loop(0, rank) as f:
            total.set(k.add(total.get(), gram[f], blocks(scratch.columns, room).load(f)))
        weight = a[u]
        total.set(k.apply(gram_term, weight, total.get(), l2[u], x))
        with k.loop(starts[u], starts[u + 1]) as at:
            if target:
                other.prefetch(ids[(at + AHEAD).at_most(last)])
            q = other[ids[at]]
            given = confidence[at], weight, b[ids[at]], constant(np.float32(target))
            total.set(k.add(total.get(), q, k.apply(pair_term, q, x, *given)))
        return total.get()

    with k.loop(cuts[k.thread], cuts[k.thread + 1]) as u:
        state = Variable(k, k.apply(cg_start, own[u], product(u, own[u], 1)))
        with k.loop(0, steps):
            state.set(k.apply(cg_step, *state.get(), product(u, state.get()[2], 0)))
        own[u] = state.get()[0]
    return k.finish()


@lru_cache(maxsize=16)
def gram_matrix(rank: int) -> Compiled:
    """Adds G to `gram`. The BLAS would leave its threads spinning on the cores that ours need."""
    k, vectors = Kernel(), np.zeros((1, rank), np.float32)
    other = k.table("other", vectors)
    gram = k.table("gram", vectors)
    b = k.table("b", _NUMBERS)
    with k.loop(0, k.integer("length")) as i:
        scaled = k.apply(jnp.multiply, other[i], b[i])
        with k.loop(0, rank) as f:
            gram[f] = k.add(gram[f], scaled, blocks(other.columns, i).load(f))
    return k.finish()


def gram_term(a: Any, gram_x: Any, l2: Any, x: Any) -> Any:
    return a * gram_x + l2 * x


def pair_term(q: Any, x: Any, c: Any, a: Any, b: Any, target: Any) -> Any:
    return (c - a * b) * jnp.sum(q * x) - c * target


def cg_start(p: Any, excess: Any) -> Any:
    """(p, the residual, the direction, the residual's squared size)."""
    return p, -excess, -excess, jnp.sum(excess**2)


def cg_step(p: Any, residual: Any, direction: Any, size: Any, product: Any) -> Any:
    length = size / (jnp.sum(direction * product) + 1e-30)
    residual = residual - length * product
    new_size = jnp.sum(residual**2)
    return (
        p + length * direction,
        residual,
        residual + new_size / (size + 1e-30) * direction,
        new_size,
    )
