"""The latent variables of probit and ordered probit targets. Albert and Chib (1993).

A row of class c has a latent z ~ N(score, 1) that lies between cut c − 1 and cut c. Given the
latents, the rest of a sweep is a regression on them.
"""

from typing import Any

import numpy as np

from fmjax.solvers.backends import Backend

FAR = 1e4  # stands for an infinite cut
# In standard deviations. Beyond it float32 loses the normal's tail, which is then exponential.
TAIL = 5.0
CUT_PRIOR = 0.01  # the precision of each cut's normal prior


def latents(b: Backend, scores: Any, y: Any, cuts: Any, sample: bool) -> Any:
    """A draw of each row's latent, or its mean."""
    xp = b.xp

    def latent(scores: Any, y: Any, u: Any = None) -> Any:
        low, high, sign = _interval(b, scores, y, cuts)
        edge = xp.maximum(high, -TAIL)  # an interval far out in the tail is taken from there
        floor = low + (edge - high) if len(cuts) > 1 else low
        below, above = b.special.ndtr(floor), b.special.ndtr(edge)
        rate = xp.maximum(-high, 1)
        if u is None:
            z = (_density(xp, floor) - _density(xp, edge)) / xp.maximum(above - below, 1e-30)
            far = xp.maximum(-1 / rate, (low - high) / 2)
        else:
            u = u * (1 - 2e-7) + 1e-7
            z = xp.minimum(xp.maximum(b.special.ndtri(below + u * (above - below)), floor), edge)
            far = xp.log1p(u * xp.expm1((low - high) * rate) if len(cuts) > 1 else -u) / rate
        return scores + sign * xp.where(high < -TAIL, high + far, z)

    return b.by_rows(latent, scores, y, *([b.uniform(scores.shape)] if sample else []))


def log_likelihood(b: Backend, scores: Any, y: Any, cuts: Any) -> Any:
    """Of each row's class."""

    def each(scores: Any, y: Any) -> Any:
        low, high, _ = _interval(b, scores, y, cuts)
        return b.xp.log(b.xp.maximum(b.special.ndtr(high) - b.special.ndtr(low), 1e-30))

    return b.by_rows(each, scores, y)


def new_cuts(
    b: Backend, scores: Any, y: Any, weight: Any, cuts: Any, sample: bool, trust: Any
) -> Any:
    """A Metropolis-Hastings step with the latents integrated out, or a Newton step.

    The proposal is the normal that Newton's method fits (Gamerman 1997). With `trust`, as early in
    the burn-in, any proposal in order is taken.
    """
    xp = b.xp
    here, mean, root = _newton(b, scores, y, weight, cuts)
    noise = b.normal(cuts.shape) if sample else xp.zeros_like(cuts)
    proposed = mean + xp.linalg.solve(root.T, noise)
    ordered = xp.all(xp.diff(proposed) > 0)
    proposed = xp.where(ordered, proposed, cuts).astype(np.float32)
    there, back_mean, back_root = _newton(b, scores, y, weight, proposed)
    gain = xp.sum(weight * (there - here)) + CUT_PRIOR * xp.sum(cuts**2 - proposed**2) / 2
    if not sample:
        return xp.where(gain > 0, proposed, cuts)
    back = xp.sum(xp.log(xp.diag(back_root))) - xp.sum((back_root.T @ (cuts - back_mean)) ** 2) / 2
    forth = xp.sum(xp.log(xp.diag(root))) - xp.sum(noise**2) / 2
    return xp.where(trust | (xp.log1p(-b.uniform(())) < gain + back - forth), proposed, cuts)


def _newton(b: Backend, scores: Any, y: Any, weight: Any, cuts: Any) -> tuple[Any, Any, Any]:
    """(each row's log likelihood, the next Newton iterate, the curvature's Cholesky factor)."""
    xp = b.xp
    low, high = _ends(b, scores, y, cuts)
    each = log_likelihood(b, scores, y, cuts)
    up, down = (xp.exp(xp.minimum(-(x**2) / 2 - each, 9)) / (2 * np.pi) ** 0.5 for x in (high, low))

    def total(values: Any) -> Any:
        return b.sum_by(weight * values, y, len(cuts) + 1)

    slope = total(up)[:-1] - total(down)[1:] - CUT_PRIOR * cuts
    own = total(up * xp.maximum(up + high, 0))[:-1] + total(down * xp.maximum(down - low, 0))[1:]
    beside = -total(up * down)[1:-1]
    curvature = xp.diag(own * 1.0001 + CUT_PRIOR) + xp.diag(beside, 1) + xp.diag(beside, -1)
    least = xp.linalg.eigvalsh(curvature)[0]  # rounding must not cost it its definiteness
    curvature = curvature + xp.maximum(CUT_PRIOR - least, 0) * xp.eye(len(cuts))
    return each, cuts + xp.linalg.solve(curvature, slope), xp.linalg.cholesky(curvature)


def _ends(b: Backend, scores: Any, y: Any, cuts: Any) -> tuple[Any, Any]:
    far = b.xp.full(1, FAR, np.float32)
    edges = b.xp.concatenate([-far, cuts, far])
    return edges[:-1].take(y) - scores, edges[1:].take(y) - scores


def _interval(b: Backend, scores: Any, y: Any, cuts: Any) -> tuple[Any, Any, Any]:
    """That of z − score, mirrored (sign −1) to the left, where the normal's CDF is exact."""
    if len(cuts) == 1:  # two classes, so each interval is open at one end
        sign = 1 - 2 * y.astype(np.float32)
        return np.float32(-FAR), sign * (cuts - scores), sign
    low, high = _ends(b, scores, y, cuts)
    sign = 1 - 2 * (low + high > 0).astype(np.float32)
    return b.xp.minimum(low, -high), b.xp.minimum(high, -low), sign


def _density(xp: Any, x: Any) -> Any:
    return xp.exp(-(x**2) / 2) / (2 * np.pi) ** 0.5
