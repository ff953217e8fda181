"""Half a sweep of ALS for implicit feedback, by a few steps of conjugate gradients for each row."""

from typing import Any

import numpy as np

from fmjax.kernels.coordinates import F, U, kernel


@kernel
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
            curvature, before = F(1e-30), size
            for f in range(k):
                curvature += direction[f] * product[f]
            length, size = size / curvature, F(0)
            for f in range(k):
                own[u, f] += length * direction[f]
                residual[f] = residual[f] - length * product[f] if step else -product[f]
                size += residual[f] * residual[f]
            keep = size / (before + F(1e-30)) if step else F(0)
            for f in range(k):
                direction[f] = residual[f] + keep * direction[f]


@kernel
def weighted_gram(vectors: Any, weight: Any) -> Any:
    """Σ weightᵢ vᵢvᵢᵀ. The BLAS would leave its threads spinning on the cores that ours need."""
    k = U(vectors.shape[1])
    gram = np.zeros((vectors.shape[1], vectors.shape[1]), F)
    for i in range(len(vectors)):
        for f in range(k):
            scaled = weight[i] * vectors[i, f]
            for g in range(k):
                gram[f, g] += scaled * vectors[i, g]
    return gram
