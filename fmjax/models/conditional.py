"""The posterior of one parameter given all the others, on which Gibbs sampling and ALS rest.

An FM is linear in each single parameter: score = g + θh, with h = 1 for w0, xᵢ for wᵢ, and
xᵢ(Σⱼ vⱼf xⱼ − vᵢf xᵢ) for vᵢf. Rendle (2012), "Factorization machines with libFM", section 3.
"""

from typing import Any


def conditional(theta: Any, hh: Any, he: Any, alpha: Any, prior: Any, mean: Any, noise: Any) -> Any:
    """A draw of θ, for standard normal `noise`; for noise 0, the mode.

    Args:
        theta: its present value.
        hh, he: Σ weight·h² and Σ weight·h·e over the rows, where e = target − score.
        alpha: the precision of the targets.
        prior, mean: the precision and the mean of θ's prior.
    """
    precision = alpha * hh + prior + 1e-30
    return (alpha * (he + theta * hh) + prior * mean) / precision + noise / precision**0.5
