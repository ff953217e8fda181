"""Gibbs sampling and alternating least squares for the second-order FM.

They are one sweep, with and without noise. The model is that of Freudenthaler, Schmidt-Thieme and
Rendle (2011), with a mean μ and a precision λ for each group and each column of [w, V]:

    target ~ N(score, 1/α)      θ ~ N(μ, 1/λ)      μ ~ N(0, 1/λ)      α, λ ~ Gamma(shape, rate)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from fmjax.errors import InputError
from fmjax.models.conditional import conditional
from fmjax.models.forms import Params
from fmjax.solvers import probit
from fmjax.solvers.backends import Backend
from fmjax.solvers.stages import SweepData

TaskName = Literal["regression", "binary", "ordinal"]
LEAST_PRECISION = 1e-4  # the prior of a group with no data would else reach overflow
# Of the weights in the first sweep, at most. They start at zero, and a precision drawn from that
# would hold them there for dozens of sweeps.
FIRST_PRECISION = 100.0
TRUSTED_SWEEPS = 5  # in which the cuts may travel far


class Prior(NamedTuple):
    """The hyperpriors of Gibbs sampling.

    Attributes:
        shape: of the Gamma prior of each precision λ, and of the noise precision α.
        rate: of each λ's prior. It may be [1, 1 + k], with one for the weights and one for each
            factor.
        noise_rate: of α's prior.
        bias: the precision of the bias's prior.
        small: a group of n features has the rate times (n + 1) / (n + 1 + small). With the whole
            rate, a small field such as the weekday could not learn that its vectors are tiny.
    """

    shape: float = 0.5
    rate: Any = 0.4
    noise_rate: float = 0.005
    bias: float = 0.01
    small: float = 1000.0


class SweepState(NamedTuple):
    """
    Attributes:
        scores: [rows] of `params` on the data.
        alpha: the precision of the noise; 1 for probit.
        means, precisions: [groups, 1 + k], the μ and λ of w and of each factor.
        cuts: [classes − 1], for an ordinal target; [0] otherwise.
        key, sweep: the random numbers of a sweep follow from these alone.
    """

    params: Params
    scores: Any
    alpha: Any
    means: Any
    precisions: Any
    cuts: Any
    key: Any
    sweep: Any


class SweepSolver(NamedTuple):
    """`init(params, data, key)` → state; `step(state, data)` → (state, mean training loss)."""

    init: Callable[..., SweepState]
    step: Callable[[SweepState, SweepData], tuple[SweepState, Any]]


def gibbs_solver(task: TaskName = "regression", prior: Prior | None = None) -> SweepSolver:
    """Make a Gibbs sampler for a Bayesian FM. Each step draws every parameter once.

    Args:
        task: "regression", "binary" or "ordinal".
        prior: the hyperpriors; `Prior()` by default.

    Returns:
        A pair of pure functions. `init(params, data, key)` gives the state, and `step(state, data)`
        gives the next state and the training loss. `data` comes from `sweep_data`.
    """
    sweep = _Sweep(task, prior or Prior(), None)
    return SweepSolver(sweep.init, sweep.step)


def als_solver(task: TaskName = "regression", l2: Any = 10.0) -> SweepSolver:
    """Make a solver for alternating least squares (ALS).

    Each step sets every parameter to its best value given the others. For a regression it never
    raises ½ Σ weight · e² + ½ Σ λ‖θ‖². For a probit it is an EM step.

    Args:
        task: "regression", "binary" or "ordinal".
        l2: λ, as a number or an array that broadcasts to [groups, 1 + k].

    Returns:
        A pair of pure functions, as `gibbs_solver` gives.
    """
    sweep = _Sweep(task, Prior(bias=0), np.asarray(l2, np.float32))
    return SweepSolver(sweep.init, sweep.step)


@dataclass(frozen=True, eq=False)
class _Sweep:
    task: TaskName
    prior: Prior
    l2: np.ndarray | None  # None to sample

    def init(self, params: Params, data: SweepData, key: Any = None) -> SweepState:
        if data.task != self.task:
            raise InputError(
                f"the data is for the task {data.task}, and the solver for {self.task}"
            )
        if len(params.w) != len(data.groups):
            raise InputError(f"the data has {len(data.groups)} features, not {len(params.w)}")
        key = jax.random.key(0) if key is None else key
        key = jax.random.key_data(key) if key.shape == () else key
        xp = data.backend(key, 0).xp
        params = Params._make(xp.asarray(a, np.float32) for a in params)
        shape = len(data.group_sizes), 1 + params.v.shape[1]
        precisions = np.broadcast_to(np.float32(1) if self.l2 is None else self.l2, shape)
        rest = np.float32(1), 0 * precisions, precisions, data.first_cuts, key, np.int32(0)
        return SweepState._make([params, data.scores(params), *map(xp.asarray, rest)])

    def step(self, state: SweepState, data: SweepData) -> tuple[SweepState, Any]:
        b = data.backend(state.key, state.sweep)
        sample = self.l2 is None
        xp = b.xp
        w0, w, v = state.params
        prior = self.prior
        theta = xp.column_stack([w, v])
        means, precisions = state[3:5]
        target, alpha, cuts = self._observe(b, state, data)
        if sample:
            means, precisions = self._priors(b, theta, data)
            is_first_w = (state.sweep == 0) & (xp.arange(theta.shape[1]) == 0)[None]
            precisions = xp.where(is_first_w, xp.minimum(precisions, FIRST_PRECISION), precisions)
        noise = b.normal if sample else lambda shape: xp.zeros(shape, np.float32)
        total = data.weight.sum()
        error = xp.sum(data.weight * (target - state.scores))
        w0 = xp.asarray(conditional(w0, total, error, alpha, prior.bias, 0, noise(())), np.float32)
        given = alpha, precisions, means, noise(theta.shape)
        theta, scores = data.coordinates(w0, theta, target, given)
        if self.task == "regression":
            losses = (scores - data.y) ** 2 / 2
        else:
            losses = -probit.log_likelihood(b, scores, data.y, cuts)
        params = Params(w0, theta[:, 0], theta[:, 1:])
        new = SweepState(params, scores, alpha, means, precisions, cuts, state.key, state.sweep + 1)
        return new, xp.sum(data.weight * losses) / total

    def _priors(self, b: Backend, theta: Any, data: SweepData) -> tuple[Any, Any]:
        """μ and λ together. A feature that is in no row is integrated out, and drawn after them."""
        count = data.group_sizes[:, None]
        own = theta * data.present[:, None]
        centre = b.sum_by(own, data.groups, len(count)) / (count + 1)
        apart = (own - centre[data.groups]) * data.present[:, None]
        squares = b.sum_by(apart**2, data.groups, len(count)) + centre**2
        shape = b.xp.broadcast_to(self.prior.shape + count / 2, centre.shape)
        rate = self.prior.rate * (count + 1) / (count + 1 + self.prior.small)
        precisions = (b.gamma(shape) / (rate + squares / 2)).astype(np.float32)
        precisions = b.xp.maximum(precisions, LEAST_PRECISION)
        means = centre + b.normal(centre.shape) / b.xp.sqrt((count + 1) * precisions)
        return means.astype(np.float32), precisions

    def _observe(self, b: Backend, state: SweepState, data: SweepData) -> tuple[Any, Any, Any]:
        """(the target of this sweep's regression, α, the cuts)."""
        sample, scores, cuts = self.l2 is None, state.scores, state.cuts
        if self.task == "regression":
            alpha = state.alpha
            if sample:
                rate = self.prior.noise_rate + b.xp.sum(data.weight * (data.y - scores) ** 2) / 2
                alpha = b.gamma(self.prior.shape + data.weight.sum() / 2) / rate
            return data.y, b.xp.asarray(alpha, np.float32), cuts
        if self.task == "ordinal":
            trust = state.sweep < TRUSTED_SWEEPS
            cuts = probit.new_cuts(b, scores, data.y, data.weight, cuts, sample, trust)
        if not sample or data.copies is None:
            return probit.latents(b, scores, data.y, cuts, sample), state.alpha, cuts
        # Weight 3 is three rows, so three latents. Their mean then has precision 3.
        each = probit.latents(b, scores[data.copies], data.y[data.copies], cuts, sample)
        mean = b.sum_by(each, data.copies, len(scores)) / b.xp.maximum(data.weight, 1)
        return mean.astype(np.float32), state.alpha, cuts
