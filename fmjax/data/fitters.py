"""Once a column's type is known, a fitter takes in its rows part by part and gives its encoders."""

from collections import Counter
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from fmjax.config import DataConfig
from fmjax.data.categories import Category
from fmjax.data.column_names import is_measure
from fmjax.data.encoder import Part
from fmjax.data.number_formats import read_numbers
from fmjax.data.numbers import MAX_KNOTS, Number
from fmjax.data.summary import MAX_VALUES
from fmjax.data.vectors import Vector, damping, read_vectors
from fmjax.io.cells import FROM_TOKEN, INTEGER
from fmjax.io.table import Column

MIN_REPEATS_FOR_CODES, MIN_REPEATS_FOR_EXACT = 3, 5  # rows for each whole number, on average
MIN_FILL_OF_IDS = 0.8  # of the integers between the least and the greatest
_MISSING_TYPES = {"NoneType", "NAType", "NaTType"}


class ColumnPart(NamedTuple):
    """One part of a column.

    Attributes:
        sampled: the rows that quantiles are taken from, or None for all.
        text: it came from a text file.
    """

    column: Column
    sampled: np.ndarray | None
    text: bool


class Fitter(Protocol):
    def add(self, rows: ColumnPart) -> None: ...

    def parts(self, binned: bool) -> list[Part]:
        """The column's encoders. With `binned`, a number gets its curve."""


class CategoryFitter:
    """Counts every level, unless there are so many that they will be hashed."""

    def __init__(self, part: Category, config: DataConfig, is_key: bool = False) -> None:
        self.part, self._config, self._is_key = part, config, is_key
        self.counts: dict[str, int] = {}
        self._types: set[str] = set()

    @property
    def hashes(self) -> bool:
        buckets = self._config.hash_buckets or np.inf
        return self.part.part in ("", "words") and len(self.counts) > buckets

    def add(self, rows: ColumnPart) -> None:
        if self.hashes and len(self.counts) > MAX_VALUES:
            return
        counts = self.part.count(rows.column)
        if self.counts:
            self.counts = self.counts if isinstance(self.counts, Counter) else Counter(self.counts)
            self.counts.update(counts)
        else:
            self.counts = counts
        if not (rows.text or self.part.part or self.part.delimiter):
            values = rows.column.distinct().values
            types = {kind.__name__ for kind in set(map(type, values))} - _MISSING_TYPES
            if types - {"float"} == {"int", "str"} and not any(
                INTEGER.fullmatch(value) for value in values if isinstance(value, str)
            ):  # a token then tells which of the two it was
                types = types - {"int", "str"} | {"int or str"}
            self._types |= types

    def parts(self, binned: bool) -> list[Part]:
        config, part = self._config, self.part
        present = filter(None, self.counts)
        if "" in self.counts and len(self._types) > 1:
            self._types.discard("float")  # NaN among values of another type
        if len(self._types) == 1 and (name := next(iter(self._types))) in FROM_TOKEN:
            part = replace(part, value_type=name)
        if not (part.part or part.delimiter or "str" in self._types):
            part = replace(part, integer=all(map(INTEGER.fullmatch, present)))
        return [part.fitted(self.counts, config.min_count, config.hash_buckets, self._is_key)]


class DateFitter:
    """Keeps the parts of a date that vary."""

    def __init__(self, name: str, spelling: str | None, config: DataConfig, rules: int) -> None:
        self._fitters = [
            CategoryFitter(Category(name, part=part, spelling=spelling, rules=rules), config)
            for part in dict.fromkeys(config.date_parts)
        ]

    def add(self, rows: ColumnPart) -> None:
        for fitter in self._fitters:
            fitter.add(rows)

    def parts(self, binned: bool) -> list[Part]:
        varying = [f for f in self._fitters if len(f.counts) - ("" in f.counts) > 1]
        return [part for fitter in varying or self._fitters[:1] for part in fitter.parts(binned)]


class NumberFitter:
    """Takes the scale and the knots from the sampled rows, and the range from all."""

    is_quantity = True

    def __init__(self, number: Number) -> None:
        self._number = number
        self._sampled: list[np.ndarray] = []
        self._extremes: list[float] = []
        self._missing = False

    def add(self, rows: ColumnPart) -> None:
        numbers = read_numbers(rows.column, self._number.format)
        unknown = np.isnan(numbers)
        self._missing |= bool(unknown.any())
        if rows.sampled is not None and not unknown.all():
            self._extremes += [np.fmin.reduce(numbers), np.fmax.reduce(numbers)]
        self._sampled.append(numbers if rows.sampled is None else numbers[rows.sampled])

    def parts(self, binned: bool, knots: np.ndarray | None = None) -> list[Part]:
        ends = [min(self._extremes), max(self._extremes)] if self._extremes else []
        numbers = np.concatenate([*self._sampled, ends, [np.nan] * self._missing])
        number, curve = self._number.fitted(numbers, binned, knots)
        return [number, curve] if curve else [number]


class WholeNumberFitter(NumberFitter):
    """For whole numbers that repeat, which may be amounts, codes or both. It counts each value.

    Args:
        identity: the encoder of the values themselves, still to be fitted.
        names_a_key: the column's name is one that users or items have.
    """

    def __init__(
        self, number: Number, identity: Category, config: DataConfig, names_a_key: bool
    ) -> None:
        super().__init__(number)
        self._identity = CategoryFitter(identity, config)
        self._config, self._names_a_key = config, names_a_key

    def add(self, rows: ColumnPart) -> None:
        super().add(rows)
        self._identity.add(rows)

    @property
    def is_quantity(self) -> bool:  # type: ignore[override]
        return not like_codes(*self._histogram())

    def parts(self, binned: bool, knots: np.ndarray | None = None) -> list[Part]:
        values, counts = self._histogram()
        number, identity = self._number, self._identity
        if identity.hashes and len(identity.counts) > MAX_VALUES:  # they were not all counted
            return super().parts(binned) + identity.parts(binned)
        codes = like_codes(values, counts)
        fill = len(values) / (values[-1] - values[0] + 1)
        fills = fill >= MIN_FILL_OF_IDS and not (is_measure(number.column) or has_shape(counts))
        only_ids = fills or self._names_a_key or number.rules == 1
        if codes and only_ids and not identity.part.part:
            return identity.parts(binned)
        repeated = counts.mean() >= MIN_REPEATS_FOR_EXACT and len(values) > 8
        if (codes or repeated) and binned and len(values) <= MAX_KNOTS and number.rules > 1:
            return super().parts(binned, values)  # a knot for each value is its own feature
        parts = super().parts(binned)
        if codes:
            return parts + identity.parts(binned)
        if repeated and binned:
            exact = Category(number.column, part="exact", spelling=number.decimal, unit=number.unit)
            common = dict(zip(map(str, map(int, values)), counts.tolist(), strict=True))
            exact = replace(exact, rules=number.rules).fitted(common, self._config.min_count, None)
            parts += [exact] * (len(parts) > 1 and exact.size > len(parts[1].knots))  # type: ignore[union-attr]
        return parts

    def _histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """(the distinct values in order, the rows that hold each)."""
        counts = self._identity.counts
        texts = list(filter(INTEGER.fullmatch, counts))
        values = np.array(texts, np.float64)
        order = np.argsort(values)
        return values[order], np.array([counts[text] for text in texts], np.float64)[order]


class VectorFitter:
    """Takes each entry's mean and standard deviation."""

    def __init__(self, name: str, length: int) -> None:
        self._name, self._length, self._missing = name, length, False
        self._origin: np.ndarray | None = None  # near the mean, so that the squares stay small
        self._sums = np.zeros((3, length))  # of 1, x and x² over the entries that are not missing

    def add(self, rows: ColumnPart) -> None:
        vectors, counts = read_vectors(rows.column, self._length), rows.column.counts()
        for first in range(0, len(vectors), 1024):
            block, weights = vectors[first : first + 1024], counts[first : first + 1024]
            known = ~np.isnan(block)
            self._missing |= not known.any(1).all()
            if self._origin is None and known.any():
                self._origin = np.nan_to_num(block[known.any(1).argmax()]).astype(np.float64)
            if self._origin is not None:
                centred = np.where(known, block - self._origin, 0)
                self._sums += [weights @ known, weights @ centred, weights @ centred**2]

    def parts(self, binned: bool) -> list[Part]:
        mean, square = self._sums[1:] / np.maximum(self._sums[0], 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        centre = mean if self._origin is None else mean + self._origin
        scale = np.where(deviation > 0, deviation, 1) * damping(self._length)
        return [Vector(self._name, centre.tolist(), scale.tolist(), self._missing)]


def has_shape(counts: np.ndarray) -> bool:
    """Whether the counts of successive values follow a trend or heap at a fixed step.

    The measure is the autocorrelation of their logarithms. Many values need a stronger one, as
    the ids of a large catalogue trend too: older items have more rows (0.7 in MovieLens 100K).
    """
    logs = np.log(counts) - np.log(counts).mean()
    least = 0.8 if len(logs) > 500 else max(0.5, 2.5 / len(logs) ** 0.5)  # above chance
    pairs = ((logs[:-step], logs[step:]) for step in (1, 2, 4, 5) if len(logs) > 2 * step)
    return any(a @ b > least * np.sqrt((a @ a) * (b @ b)) for a, b in pairs)


def like_codes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a whole number's count says little about the next one's.

    A quantity has a density that rises or falls over several values, or heaps on round numbers.
    Codes jump up and down, or lie far apart.
    """
    if counts[values % 5 == 0].sum() > 0.6 * counts.sum() and np.mean(values % 5 == 0) > 0.4:
        return False
    adjacent = np.diff(values) == 1
    before = np.append(counts[0], np.where(adjacent, counts[:-1], 0))
    after = np.append(np.where(adjacent, counts[1:], 0), counts[-1])
    low = np.minimum(before, after)
    high = np.maximum(before, after)
    outside = np.maximum(np.maximum(low - counts, counts - high), 0)  # 0 on any slope
    scatter = np.sqrt(counts + (before + after) / 2)
    jumps = (outside > 2 * scatter) & (outside > 0.25 * np.maximum(counts, low))
    return bool(jumps.mean() > 0.1 and jumps.sum() >= 2) or bool(adjacent.mean() < 0.25)
