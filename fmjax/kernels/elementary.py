"""exp and log in float32 from plain arithmetic, since LLVM has no vector form of either.

Both are within a few units in the last place, and keep NaN and infinity.
"""

import math

import numpy as np
from jax import Array, lax

LN2_HIGH = 0.693359375  # has few bits, so its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH


def exp(x: Array) -> Array:
    """2ⁿ eʳ, where x = n ln 2 + r and |r| ≤ ½ ln 2."""
    x = _where(x < -104, -104, _where(x > 89, 89, x))
    n = lax.floor(_where(x != x, 0, x) * (1 / math.log(2)) + 0.5)
    r = x - n * LN2_HIGH - n * LN2_LOW
    exponent = n.astype(np.int32)
    half = exponent >> 1  # 2ⁿ in two factors, as n can pass the range of an exponent
    series = _polynomial(r, [1 / math.factorial(i) for i in range(8)])
    return series * _power_of_two(half) * _power_of_two(exponent - half)


def log(x: Array) -> Array:
    """n ln 2 + 2 artanh((m − 1) / (m + 1)), where x = 2ⁿ m and √½ ≤ m < √2."""
    bits = lax.bitcast_convert_type(x, np.int32)
    exponent = (bits - np.float32(math.sqrt(0.5)).view(np.int32)) >> 23
    m = lax.bitcast_convert_type(bits - (exponent << 23), np.float32)
    s, n = (m - 1) / (m + 1), exponent.astype(np.float32)
    y = s * _polynomial(s * s, [2 / i for i in range(1, 11, 2)]) + n * LN2_LOW + n * LN2_HIGH
    return _where(x == 0, -np.inf, _where(x < 0, np.nan, _where(x < np.inf, y, x)))


def log1p(x: Array) -> Array:
    """log(1 + x), corrected for the rounding of the sum."""
    u = 1 + x
    return _where((u == 1) | (u == np.inf), x, log(u) * (x / (u - 1)))


def logistic(x: Array) -> Array:
    return 1 / (1 + exp(-x))


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    y = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        y = y * x + coefficient
    return y


def _power_of_two(n: Array) -> Array:
    return lax.bitcast_convert_type((n + 127) << 23, np.float32)


def _where(condition: Array, special: Array | float, x: Array) -> Array:
    other = special if isinstance(special, Array) else lax.full_like(x, special)
    return lax.select(condition, other, x)
