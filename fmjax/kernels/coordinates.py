"""The sweep over the tables on a CPU. theta is [w, V], and q[r] = Σᵢ xᵢvᵢ for each row r."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from fmjax.kernels.numba_cache import cached_njit
from fmjax.models.conditional import conditional

AHEAD = 12  # rows to prefetch
F, U = np.float32, np.uint64  # unsigned positions spare each read a test for a negative index

_conditional = numba.njit(conditional, inline="always", error_model="numpy")
kernel = cached_njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        pointer, i32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, i32, i32, i32])
        function = numba.core.cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        b.call(function, [b.inttoptr(args[0], pointer), i32(0), i32(3), i32(1)])

    return numba.void(numba.uint64), emit


@kernel
def sums_and_scores(first: int, end: int, x: Any, w: Any, v: Any, q: Any, scores: Any) -> None:
    """Fill q, and the scores without the bias, for some of the CSR rows x."""
    starts, ids, values = x
    k = U(v.shape[1])
    own, pairs = np.zeros(k, F), np.zeros(k, F)  # which LLVM knows to overlap no argument
    for r in range(first, end):
        score = F(0)
        for at in range(U(starts[r]), U(starts[r + 1])):
            i, value = U(ids[at]), values[at]
            score += value * w[i]
            for f in range(k):
                pairs[f] += own[f] * (value * v[i, f])
                own[f] += value * v[i, f]
        for f in range(k):
            score += pairs[f]
            q[U(r), f], own[f], pairs[f] = own[f], 0, 0
        scores[r] = score


@kernel
def update_features(
    first: int, end: int, x: Any, root: Any, theta: Any, q: Any, e: Any, given: Any, scratch: Any
) -> None:
    """One feature after another, from the CSC columns x. `root` holds the weights' square roots.

    The h of all of a feature's rows are laid side by side, so each update is three vector loops.
    """
    starts, rows, values = x
    alpha, prior, mean, groups, noise = given
    k = U(q.shape[1])
    change = np.empty(theta.shape[1], F)
    last = U(max(len(rows) - 1, 0))
    for i in range(first, end):
        begin, count = U(starts[i]), U(starts[i + 1] - starts[i])
        stride, own = (count // U(16) | U(1)) * U(16) + U(32), theta[i]  # an odd number of lines
        residual = scratch[(k + U(1)) * stride :]
        for t in range(count):
            ahead = U(q.ctypes.data) + U(rows[min(begin + t + U(AHEAD), last)]) * k * U(4)
            for offset in range(U(0), k * U(4), U(64)):
                _prefetch(ahead + offset)  # type: ignore[call-arg]
            r, value = U(rows[begin + t]), values[begin + t]
            scaled, residual[t] = value * root[r], e[r] * root[r]
            scratch[t] = scaled
            for f in range(k):
                scratch[(f + U(1)) * stride + t] = scaled * (q[r, f] - value * own[f + U(1)])
        for f in range(k + U(1)):
            h, hh, he = scratch[f * stride :], F(0), F(0)
            for t in range(count):
                hh += h[t] * h[t]
                he += h[t] * residual[t]
            g = groups[i]
            new = F(_conditional(own[f], hh, he, alpha, prior[g, f], mean[g, f], noise[i, f]))
            step = change[f] = new - own[f]
            own[f] = new
            for t in range(count):
                residual[t] -= step * h[t]
        for t in range(count):
            r, value = U(rows[begin + t]), values[begin + t]
            e[r] = residual[t] / root[r]
            for f in range(k):
                q[r, f] += value * change[f + U(1)]


@kernel
def update_block(
    features: Any, x: Any, grouped: Any, weight: Any, theta: Any, q: Any, e: Any, given: Any
) -> None:
    """One column of theta after another, for a block with the CSC columns x.

    In a row with the block's row b, h = x(c + g): c is the rest of the row's sum, and g the rest of
    b's own. So five sums for each b stand for all its rows. Rendle (2013), section 4.

    `grouped` is (order, ends): the rows `order[ends[b] : ends[b + 1]]` have the block's row b. The
    weights come in that order, and c and e are copied into it, so that the sums are vector loops.
    """
    starts, rows, values = x
    order, ends = grouped
    alpha, prior, mean, groups, noise = given
    W, C, CC, E, EC, OWN, SHIFT = range(7)
    b: Any  # unsigned
    size, k = U(len(ends) - 1), U(q.shape[1])
    s, totals = np.empty((size, 8), F), np.zeros((size, theta.shape[1]), F)
    for j, i in enumerate(features):
        for at in range(U(starts[j]), U(starts[j + 1])):
            for f in range(k + U(1)):
                totals[U(rows[at]), f] += values[at] * theta[i, f]
    rests, errors = np.empty((theta.shape[1], len(order) | 16), F), np.empty(len(order), F)
    for b in range(size):
        for t in range(U(ends[b]), U(ends[b + U(1)])):
            r = U(order[t])
            rests[0, t], errors[t] = 1, e[r]  # for w, c is 1 and g is 0
            for f in range(k):
                rests[f + U(1), t] = q[r, f] - totals[b, f + U(1)]
    for f in range(theta.shape[1]):
        factor, rest = F(f > 0), rests[f]
        for b in range(size):
            w = c = cc = error = ec = F(0)
            for t in range(U(ends[b]), U(ends[b + U(1)])):
                w += weight[t]
                c += weight[t] * rest[t]
                cc += weight[t] * rest[t] * rest[t]
                error += weight[t] * errors[t]
                ec += weight[t] * rest[t] * errors[t]
            s[b, W], s[b, C], s[b, CC], s[b, E], s[b, EC] = w, c, cc, error, ec
            s[b, OWN], s[b, SHIFT] = totals[b, f], 0
        for j, i in enumerate(features):
            old, hh, he = theta[i, f], F(0), F(0)
            for at in range(U(starts[j]), U(starts[j + 1])):
                b, value = U(rows[at]), values[at]
                g = factor * (s[b, OWN] - value * old)
                hh += value * value * (s[b, CC] + g * (F(2) * s[b, C] + g * s[b, W]))
                he += value * (s[b, EC] + g * s[b, E])
            hh, group = max(hh, F(0)), groups[i]
            new = _conditional(old, hh, he, alpha, prior[group, f], mean[group, f], noise[i, f])
            theta[i, f], change = new, F(new) - old
            for at in range(U(starts[j]), U(starts[j + 1])):
                b, value = U(rows[at]), values[at]
                g, step = factor * (s[b, OWN] - value * old), value * change
                s[b, E] -= step * (s[b, C] + g * s[b, W])
                s[b, EC] -= step * (s[b, CC] + g * s[b, C])
                s[b, OWN] += step
                s[b, SHIFT] += step * g
        for b in range(size):
            shift, moved = s[b, SHIFT], s[b, OWN] - totals[b, f]
            totals[b, f] = moved
            for t in range(U(ends[b]), U(ends[b + U(1)])):
                errors[t] -= shift + moved * rest[t]
    for b in range(size):
        for t in range(U(ends[b]), U(ends[b + U(1)])):
            r = U(order[t])
            e[r] = errors[t]
            for f in range(k):
                q[r, f] += totals[b, f + U(1)]
