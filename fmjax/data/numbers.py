"""A column of numbers as features: its scaled value, and a piecewise-linear curve.

For the curve, a number between two knots is a blend of their two features. An FM can so learn any
shape for one column and any surface for two, and no value is large.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np

CLIP = 8.0  # standard deviations
MAX_KNOTS = 64


class Number(msgspec.Struct, tag="number", eq=False):
    """Local ids: the scaled value; the even knots; missing, if training had any; the odd knots.

    Neighbouring knots so fall in two fixed columns of the rows.
    """

    column: str
    centre: float = 0.0
    scale: float = 1.0
    knots: list[float] = []
    missing: bool = False
    decimal: str | None = None

    @property
    def size(self) -> int:
        return 1 + len(self.knots) + self.missing

    @property
    def width(self) -> int:
        """The entries that it takes in a row."""
        return 3 if self.knots else 1 + self.missing

    def fitted(self, x: np.ndarray, binned: bool) -> Number:
        known = np.sort(x[~np.isnan(x)])
        values = np.unique(known)
        centre, scale, knots = 0.0, 1.0, []
        if len(values) > 2:
            size = abs(values).max()  # the squares must not overflow
            centre, scale = (known / size).mean() * size, (known / size).std() * size
            count = int(min(len(known) ** 0.5 / 3, MAX_KNOTS))
            if binned and count >= 3:
                at = np.linspace(0, len(known) - 1, count).round().astype(int)
                knots = (values if len(values) <= count else np.unique(known[at])).tolist()
        elif len(values):  # a flag stays sparse: its commoner value is 0
            centre = known[len(known) // 2] if values[0] else 0.0
            scale = (values.sum() - 2 * centre) if len(values) == 2 else 1.0
        missing = bool(binned and len(known) < len(x))
        return Number(self.column, float(centre), float(scale) or 1.0, knots, missing, self.decimal)

    def names(self) -> list[str]:
        knots = [f"{self.column}~{knot:.10g}" for knot in self.knots]
        return [
            self.column,
            *knots[::2],
            *[f"{self.column}=(missing)"] * self.missing,
            *knots[1::2],
        ]

    def describe(self) -> str:
        return "number" + f", {len(self.knots)} knots" * bool(self.knots)


class Numbers:
    """Encodes all the numbers of a table in one call. They take the first ids and entries."""

    def __init__(self, fields: Sequence[Number]) -> None:
        self.width = sum(f.width for f in fields)
        self._centre = np.array([f.centre for f in fields], np.float64)
        self._scale = np.array([f.scale for f in fields], np.float64)
        self._missing = np.array([f.missing for f in fields], np.int64)
        self._knots = np.array([knot for f in fields for knot in f.knots], np.float64)
        self._starts = np.cumsum([0, *(len(f.knots) for f in fields)])

    def encode(self, x: np.ndarray, ids: np.ndarray, values: np.ndarray) -> bool:
        """Fill the first columns of `ids` and `values`. False if a number is infinite."""
        arrays = self._centre, self._scale, self._missing, self._knots, self._starts
        return _compiled()(x, *arrays, ids, values)


@cache
def _compiled() -> Any:
    import numba

    return numba.njit(_encode, cache=True, nogil=True)


def _encode(
    x: Any, centre: Any, scale: Any, missing: Any, knots: Any, starts: Any, ids: Any, values: Any
) -> bool:
    for r in range(x.shape[0]):
        first = slot = 0
        for c in range(x.shape[1]):
            value, count = x[r, c], starts[c + 1] - starts[c]
            if np.isinf(value):
                return False
            known = not np.isnan(value)
            scaled = min(max((value - centre[c]) / scale[c], -CLIP), CLIP)
            ids[r, slot], values[r, slot] = first, scaled if known else 0
            even = first + 1
            odd = even + (count + 1) // 2 + missing[c]
            if count:
                below, span = starts[c], count - 1
                while span > 1:  # a binary search without a branch
                    half = span // 2
                    below += half * (knots[below + half] <= value)
                    span -= half
                t = min(max((value - knots[below]) / (knots[below + 1] - knots[below]), 0), 1)
                i = below - starts[c]
                t = 1 - t if i % 2 else t
                ids[r, slot + 1], values[r, slot + 1] = even + (i + 1) // 2, 1 - t if known else 0
                ids[r, slot + 2], values[r, slot + 2] = odd + i // 2, t if known else 0
            if missing[c] and not (known and count):
                ids[r, slot + 1], values[r, slot + 1] = odd - 1, not known
            first += 1 + count + missing[c]
            slot += 3 if count else 1 + missing[c]
    return True
