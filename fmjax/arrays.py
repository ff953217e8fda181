"""NumPy arrays as the kernels and XLA need them: finite, aligned, and of few sizes."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fmjax.errors import InputError


def all_finite(array: np.ndarray) -> bool:
    """Without a mask as large as the array."""
    return not array.size or bool(np.isfinite(array.min()) and np.isfinite(array.max()))


def finite_floats(
    array: ArrayLike, name: str, starts: np.ndarray | None = None, dtype: Any = np.float32
) -> np.ndarray:
    """`array` as contiguous floats, or an error with the position of its first bad number."""
    try:
        with np.errstate(over="ignore"):
            floats = np.ascontiguousarray(array, dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    if not all_finite(floats):
        at = np.argwhere(~np.isfinite(floats))[0]
        row = at[0] if starts is None else np.searchsorted(starts, at[0], "right") - 1
        place = f"row {row}" + (f", column {at[1]}" if len(at) > 1 else "")
        raise InputError(
            f"{name}, {place}: {np.asarray(array)[*at]} is not a finite {floats.dtype}"
        )
    return floats


def checked_column(
    values: Any, name: str, rows: int, low: float, high: float, dtype: Any = np.float32
) -> np.ndarray:
    """A float for each row, within the bounds, or an error that names the first bad row."""
    if np.shape(values) != (rows,):
        raise InputError(f"{name} has shape {np.shape(values)}, but there are {rows} rows")
    floats = finite_floats(values, name, None, dtype)
    if len(bad := np.flatnonzero((floats < low) | (floats > high))):
        raise InputError(f"{name}, row {bad[0]}: {floats[bad[0]]:g} is outside {low:g}..{high:g}")
    return floats


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Zeros that start on a cache line, which suits the kernels and lets JAX share them."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    out = aligned(array.shape, array.dtype)
    out[...] = array
    return out


def bucket(size: float, base: int) -> int:
    """The least power of `base` that is at least `size`."""
    power = 1
    while power < size:
        power *= base
    return power


def pad(array: np.ndarray, rows: int, fill: int = 0) -> np.ndarray:
    if len(array) == rows:
        return array
    return np.concatenate(
        [array, np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)]
    )
