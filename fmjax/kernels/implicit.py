"""Half a sweep of ALS for implicit feedback, by a few steps of conjugate gradients for each row."""

from typing import Any

import numba
import numpy as np

F, U = np.float32, np.uint64


@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})
def solve_rows(
    rows: Any, taken: Any, own: Any, other: Any, gram: Any, given: Any, steps: int
) -> None:
    """Move own[u] towards the least of Σ_taken c(1 − s)² + Σ_rest aᵤbᵢs² + λᵤ‖own[u]‖².

    Here s = ⟨own[u], other[i]⟩, `taken` holds the c as CSR arrays, and gram = Σ bᵢ otherᵢ otherᵢᵀ.
    """
    (starts, ids, confidence), (a, b, l2), k = taken, given, U(own.shape[1])
    residual, direction, product = np.empty((3, own.shape[1]), F)
    for u in rows:
        direction[:], size = own[u], F(0)
        for step in range(steps + 1):  # the first finds the residual
            for f in range(k):
                total = F(0)
                for g in range(k):
                    total += gram[f, g] * direction[g]
                product[f] = a[u] * total + l2[u] * direction[f]
            for at in range(U(starts[u]), U(starts[u + 1])):
                i, s = U(ids[at]), F(0)
                for f in range(k):
                    s += other[i, f] * direction[f]
                s = (confidence[at] - a[u] * b[i]) * s - confidence[at] * F(step == 0)
                for f in range(k):
                    product[f] += s * other[i, f]
            if step == 0:
                residual[:], length = 0, F(1)
            else:
                length = size / (np.sum(direction * product) + F(1e-30))
                own[u] += length * direction
            residual -= length * product
            before, size = size, np.sum(residual * residual)
            direction *= size / (before + F(1e-30)) if step else F(0)
            direction += residual
