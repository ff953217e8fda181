"""A column of numbers as features: its scaled value, and a piecewise-linear curve.

For the curve, a number between two knots is a blend of their two features. An FM can so learn any
shape for one column and any surface for two, and no value is large.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fmjax.arrays import pad
from fmjax.config import Count
from fmjax.data.number_formats import NumberFormat

CLIP = 8.0  # standard deviations
MAX_KNOTS = 64
CELLS = 2**15  # encoded at a time, to stay in the cache


class Number(msgspec.Struct, tag="number", eq=False):
    """One feature, with the value (x − centre) / scale; 0 if x is missing.

    Attributes:
        decimal, unit, rules: how its text is read; see `NumberFormat`.
    """

    column: str
    centre: float = 0.0
    scale: float = 1.0
    decimal: str | None = None
    unit: str = ""
    rules: Count = 1

    @property
    def format(self) -> NumberFormat:
        return NumberFormat(self.decimal, self.unit, self.rules)

    @property
    def size(self) -> int:
        return 1

    def fitted(
        self, x: np.ndarray, binned: bool, given_knots: np.ndarray | None = None
    ) -> tuple[Number, Curve | None]:
        """With the scale of the values `x`; and, if `binned`, a curve on their quantiles."""
        known = np.sort(x[~np.isnan(x)])
        values = known[np.append(True, known[1:] != known[:-1])[: len(known)]]
        centre, scale, knots = 0.0, 1.0, []
        if len(values) > 2:
            size = abs(values).max()  # the squares must not overflow
            centre = (known / size).mean() * size
            scale = (known / size).std() * size
            count = int(min(len(known) ** 0.5 / 3, MAX_KNOTS))
            if given_knots is not None:
                knots = given_knots.tolist()
            elif count >= 3:
                knots = _knots(known, values, count, self.rules).tolist()
        elif len(values):  # a flag stays sparse: 0 stays 0, or else its commoner value becomes 0
            centre = 0.0 if 0 in values else known[len(known) // 2]
            scale = values.sum() - len(values) * centre
        number = msgspec.structs.replace(self, centre=float(centre), scale=float(scale) or 1.0)
        missing = len(known) < len(x)
        if not (binned and (knots or missing)):
            return number, None
        other = centre + (scale or max(abs(centre), 1))
        return number, Curve(self.column, knots or sorted([centre, other]), missing)

    def names(self) -> list[str]:
        return [self.column]

    def describe(self) -> str:
        return f"number in {self.unit}" if self.unit else "number"


def _knots(known: np.ndarray, values: np.ndarray, count: int, rules: int) -> np.ndarray:
    """About `count` quantiles of the sorted numbers `known`, whose distinct ones are `values`."""

    def quantiles(ordered: np.ndarray, count: int) -> np.ndarray:
        return np.unique(ordered[np.linspace(0, len(ordered) - 1, count).round().astype(int)])

    if len(values) <= count:
        return values
    knots = quantiles(known, count)
    if len(knots) < count / 2 and rules > 1:  # one value, such as 0, fills most of the rows
        knots = np.union1d(knots, quantiles(values, count - len(knots)))
    return knots


class Curve(msgspec.Struct, tag="curve", eq=False):
    """Local ids: the even knots; missing, if training had any; the odd knots.

    Neighbouring knots so fall in two fixed columns of the rows.
    """

    column: str
    knots: list[float]
    missing: bool

    def __post_init__(self) -> None:
        self.knots = list(map(float, self.knots))

    @property
    def size(self) -> int:
        return len(self.knots) + self.missing

    def names(self) -> list[str]:
        knots = [f"{self.column}~{knot:.10g}" for knot in self.knots]
        return [*knots[::2], *[f"{self.column}=(missing)"] * self.missing, *knots[1::2]]

    def describe(self) -> str:
        return f"{len(self.knots)} knots"


class Spans(NamedTuple):
    """For each curve in turn: its spans between knots, and then one for a missing value.

    Attributes:
        columns: [curves], the position of each one's column among the numbers.
        bounds: [curves + 1], the first span of each.
        starts: the least number in each span.
        origin, slope: the value of its odd knot is (x − origin) · slope.
        ids: [spans, 2], its even and its odd knot.
        total: the sum of their two values.
    """

    columns: np.ndarray
    bounds: np.ndarray
    starts: np.ndarray
    origin: np.ndarray
    slope: np.ndarray
    ids: np.ndarray
    total: np.ndarray


class Numbers:
    """Encodes all the numbers of a table at once: an entry for each, then two for each curve.

    They take the first ids, and the first entries of a row.
    """

    def __init__(self, numbers: Sequence[Number], curves: Sequence[Curve]) -> None:
        self.width = len(numbers) + 2 * len(curves)
        self._count = len(numbers)
        self._own_ids = np.arange(len(numbers), dtype=np.int32)
        self._centre = np.array([n.centre for n in numbers])
        self._scale = np.array([n.scale for n in numbers])
        position = {number.column: i for i, number in enumerate(numbers)}
        spans, first = [], len(numbers)
        for c in curves:
            odd = first + (len(c.knots) + 1) // 2 + c.missing
            for i, (low, high) in enumerate(zip(c.knots, c.knots[1:], strict=False)):
                ids = first + (i + 1) // 2, odd + i // 2
                slope = (-1) ** i / (high - low)
                spans.append((low if i else -np.inf, high if i % 2 else low, slope, *ids, 1))
            spans.append((np.inf, 0, 0, odd - 1, odd, c.missing))
            first += c.size
        table = np.array(spans).reshape(-1, 6)
        starts, origin, slope, _, _, total = map(np.ascontiguousarray, table.T)
        columns = np.array([position[curve.column] for curve in curves], int)
        bounds = np.cumsum([0, *(len(c.knots) for c in curves)])
        knots = table[:, 3:5].astype(np.int32)
        self.spans = Spans(columns, bounds, starts, origin, slope, knots, total)
        self._keys = np.repeat(np.arange(len(curves)), np.diff(bounds)).astype(complex)
        self._keys.imag = starts

    def encode(self, x: np.ndarray, ids: np.ndarray, values: np.ndarray) -> None:
        """From [rows, numbers] finite numbers or NaN, into the first columns of the others."""
        step, count = max(1, CELLS // self._count), self._count
        ids[:, :count] = self._own_ids
        for first in range(0, len(x), step):
            part = x[first : first + step].astype(float)
            out = values[first : first + step]
            scaled = (part - self._centre) / self._scale
            scaled[np.isnan(scaled)] = 0.0
            out[:, :count] = np.maximum(np.minimum(scaled, CLIP), -CLIP)
            if self.width > count:
                part = (
                    part if len(self.spans.columns) == count else part.take(self.spans.columns, 1)
                )
                span = self._find_spans(np.fmin(part, np.inf))
                t = (part - self.spans.origin.take(span)) * self.spans.slope.take(span)
                t = np.minimum(np.fmax(t, 0.0), 1.0)
                out[:, count : self.width : 2] = self.spans.total.take(span) - t
                out[:, count + 1 : self.width : 2] = t
                pairs = self.spans.ids.take(span, 0).reshape(len(part), -1)
                ids[first : first + step, count : self.width] = pairs

    def encode_coded(
        self, distinct: list[np.ndarray], codes: list[Any], ids: np.ndarray, values: np.ndarray
    ) -> None:
        """As `encode`, where column c holds `distinct[c][codes[c]]`: each value is encoded once."""
        x = np.column_stack([pad(numbers, max(map(len, distinct))) for numbers in distinct])
        shape = len(x), self.width
        own_ids, own_values = np.empty(shape, np.int32), np.empty(shape, np.float32)
        self.encode(x, own_ids, own_values)
        owners = np.append(self._own_ids, self.spans.columns.repeat(2))  # the column of each entry
        step = max(1, 4 * CELLS // self.width)
        for first in range(0, len(ids), step):
            rows = slice(first, first + step)
            at = np.array([column[rows] for column in codes], np.intp)[owners].T * self.width
            at += np.arange(self.width)[None]
            ids[rows, : self.width] = own_ids.take(at)
            values[rows, : self.width] = own_values.take(at)

    def _find_spans(self, x: np.ndarray) -> np.ndarray:
        if len(x) < 32:  # one search for all columns, as complex numbers sort by real part first
            keys = np.empty(x.shape, complex)
            keys.real, keys.imag = self._own_ids[: x.shape[1]], x
            return self._keys.searchsorted(keys, "right") - 1
        each = zip(self.spans.bounds, self.spans.bounds[1:], x.T, strict=False)
        return np.array(
            [a - 1 + self.spans.starts[a:b].searchsorted(c, "right") for a, b, c in each]
        ).T
