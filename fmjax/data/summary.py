"""What all the training rows of a column hold, in bounded memory.

A summary does not depend on how the rows were cut into parts, so a streamed fit and a fit in
memory infer the same types from it.
"""

import zlib
from functools import cached_property
from itertools import compress, filterfalse, islice
from operator import length_hint
from typing import Any

import numpy as np

from fmjax.data.number_formats import holds_plain_fractions, plain_floats
from fmjax.io.cells import LISTS, is_missing, token
from fmjax.io.table import Column

MAX_VALUES = 2**16  # distinct ones, of a column
CHARACTERS_PER_VALUE = 256  # on average; fewer long values are kept
SAMPLE = 500  # distinct values that tell words from numbers and dates
_PLAIN = {str, int, bool, type(None)}


class Summary:
    """Each distinct value with its number of rows.

    Past `limit` values, only those whose hash is below a threshold are kept, and the threshold is
    halved as often as needed. That is a uniform sample of the distinct values, with exact counts.

    Attributes:
        share: of all distinct values, those that are kept.
        lists: the first cells that are lists.
        fractional: some part held nothing but fractions, which make it a column of numbers
            whatever their values. They were not summarised, unless `every_value` is set.
        floats: its type is a float type.
    """

    def __init__(self, name: str, limit: int = MAX_VALUES, every_value: bool = False) -> None:
        self.name, self.limit, self.rows, self.share = name, limit, 0, 1.0
        self.lists: list[Any] = []
        self.fractional = self.floats = False
        self._every_value = every_value
        self._counts: dict[Any, int] = {}

    def add(self, column: Column) -> None:
        """Take in one more part of the rows."""
        self.rows += len(column)
        self.floats |= not isinstance(column.values, list) and column.values.dtype.kind == "f"
        if not self._every_value and holds_plain_fractions(column):
            self.fractional = True
            return
        column = column.distinct()
        values, counts = column.values, column.counts()
        if not (kinds := set(map(type, values))) <= _PLAIN:
            if any(issubclass(kind, LISTS) for kind in kinds):
                listed = np.array([isinstance(value, LISTS) for value in values])
                self.lists += islice(compress(values, listed), SAMPLE - len(self.lists))
                values, counts = list(compress(values, ~listed)), counts[~listed]
            values = list(map(plain, values))
        before, kept = self.share, counts > 0
        if self.share < 1 or len(values) > self.limit:
            hashes = _hashes(values)
            while column.codes is not None and np.count_nonzero(hashes < self.share) > self.limit:
                self.share /= 2
            kept &= hashes < self.share
        total, had_values = self._counts, bool(self._counts)
        for value, count in zip(
            compress(values, kept.tolist()), counts[kept].tolist(), strict=True
        ):
            total[value] = total.get(value, 0) + count
        self._thin(self.share < before and had_values)

    @property
    def is_partial(self) -> bool:
        """Whether parts were passed over as fractions, although others hold more than numbers."""
        return self.fractional and bool(self.lists or plain_floats(self.values) is None)

    @cached_property
    def values(self) -> list[Any]:
        return list(self._counts)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.fromiter(self._counts.values(), np.int64)

    @cached_property
    def sample(self) -> list[Any]:
        """Some distinct values that are not missing, chosen whatever the order of the rows."""
        order = np.argsort(_hashes(self.values))[: 2 * SAMPLE].tolist()
        return list(islice(filterfalse(is_missing, map(self.values.__getitem__, order)), SAMPLE))

    @property
    def distinct(self) -> float:
        """The number of distinct values; an estimate if `share` is below 1."""
        return len(self._counts) / self.share

    def _thin(self, share_has_fallen: bool) -> None:
        while share_has_fallen or self._is_too_large():
            self.share /= 1 if share_has_fallen else 2
            kept = _hashes(list(self._counts)) < self.share
            self._counts = dict(compress(self._counts.items(), kept.tolist()))
            share_has_fallen = False

    def _is_too_large(self) -> bool:
        characters = sum(map(length_hint, self._counts))
        return max(len(self._counts), characters / CHARACTERS_PER_VALUE) > self.limit


def plain(value: Any) -> Any:
    """A cell as text, a number, a bool or None. Text is left as it was written."""
    if isinstance(value, np.generic) and value.dtype.kind in "iufbU":
        value = value.item()
    if type(value) is float:
        whole = value.is_integer() and abs(value) <= 2**53
        return int(value) if whole else None if value != value else value
    if type(value) in _PLAIN:
        return value
    text = token(value)
    try:  # a Decimal or a duration
        return plain(float(text)) if "." in text else text or None
    except ValueError:
        return text


def uniform(keys: np.ndarray) -> np.ndarray:
    """A number from 0 to 1 for each integer, which looks random and is always the same."""
    mixed = (keys.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(11)) / 2**53


def _hashes(values: list[Any]) -> np.ndarray:
    """Python's hash of a number is the same in every process, but that of text is not."""
    try:
        keys = np.fromiter(map(zlib.crc32, map(str.encode, values)), np.int64, len(values))
    except TypeError, UnicodeError:
        keys = np.array(
            [
                zlib.crc32(v.encode(errors="replace")) if type(v) is str else hash(v or 0)
                for v in values
            ],
            np.int64,
        )
    return uniform(keys)
