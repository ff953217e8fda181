"""A column of categories, or of sets of them, as features."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from fmjax.config import Count
from fmjax.data.table import Column, Table
from fmjax.data.values import MISSING, members

Part = Literal["", "exact", "day", "weekday", "month", "hour"]
Mark = Annotated[str, msgspec.Meta(min_length=1)]
DATE_PARTS: dict[Part, Any] = {
    "day": lambda moment: moment.date().isoformat(),
    "weekday": lambda moment: "Mon Tue Wed Thu Fri Sat Sun".split()[moment.weekday()],
    "month": lambda moment: str(moment.month),
    "hour": lambda moment: str(moment.hour),
}
_TRUTHS = {"0": "false", "1": "true"}


class Category(msgspec.Struct, tag="category", dict=True, eq=False):
    """One feature for each level. The level "" stands for a missing value.

    Attributes:
        part: what is taken from the column: itself, a part of a date, or a number's exact value.
        delimiter: set for a multi-valued column. Its m members each get the value 1/√m.
        rare: local id 0 is for the values that were too rare for a level, and for unseen ones.
        buckets: if set, values are hashed into this many features and there are no levels.
        caseless: "Paris" and "PARIS" are one level.
        integer: the levels came as integers, and go back to the user as such.
        spelling: the format of dates, or the decimal mark of numbers.
    """

    column: str
    levels: list[str] = []
    part: Part = ""
    delimiter: Mark | None = None
    rare: bool = False
    buckets: Count | None = None
    caseless: bool = False
    integer: bool = False
    spelling: str | None = None

    @property
    def size(self) -> int:
        return self.buckets or max(self.rare + len(self.levels), 1)

    def fitted(self, counts: dict[str, int], min_count: int, buckets: int | None) -> Category:
        """With the levels that `counts` has at least `min_count` times."""
        if buckets and len(counts) > buckets and not self.part:
            return msgspec.structs.replace(self, buckets=buckets)
        caseless = _merge_letter_case(counts)
        levels = sorted(level for level, count in counts.items() if count >= min_count)
        rare = len(levels) < len(counts) and self.part != "exact"
        return msgspec.structs.replace(self, levels=levels, rare=rare, caseless=caseless)

    def grown(self, table: Table, min_count: int) -> Category:
        """With the new levels of `table` after the old ones."""
        if self.buckets:
            return self
        counts = self.count(table)
        if self.caseless:
            _merge_letter_case(counts)
        new = [t for t, count in counts.items() if count >= min_count and self.find(t) < 0]
        return msgspec.structs.replace(self, levels=self.levels + sorted(new))

    def names(self) -> list[str]:
        prefix = f"{self.column}.{self.part}=" if self.part in DATE_PARTS else f"{self.column}="
        if self.buckets:
            return [f"{prefix}#{i}" for i in range(self.buckets)]
        levels = ["(rare)"] * self.rare + [level or "(missing)" for level in self.levels]
        return [prefix + level for level in levels or ["(none)"]]

    def describe(self) -> str:
        if self.part == "exact":
            return f"{len(self.levels):,} exact values"
        kind = "category" if self.delimiter is None else "multi-valued"
        if self.buckets:
            return f"{kind}, hashed into {self.buckets:,} buckets"
        return f"{kind}, {len(self.levels):,} levels" + " and a rare bucket" * self.rare

    def encode(self, table: Table) -> tuple[np.ndarray, int]:
        """(each row's local id, or −1 for none; the number of rows whose value is unseen)."""
        column = self._tokens(table)
        ids = self.ids(column.values)
        if not ids.size or ids.min() >= 0:
            return column.spread(ids), 0
        unseen = (ids < 0) & np.array([t != "" for t in column.values])
        if self.rare:
            ids[unseen] = 0
        return column.spread(ids), int(column.counts()[unseen].sum())

    def encode_sets(self, table: Table) -> tuple[np.ndarray, np.ndarray, int]:
        """(the rows' local ids end to end, the number in each row, rows with an unseen member)."""
        column = self._tokens(table)
        found = [self.ids(cell).tolist() for cell in column.values]
        unseen = np.array([-1 in ids for ids in found], bool)
        stand_in = {0} if self.rare else set()
        sets = [sorted({*ids, *stand_in} - {-1} if -1 in ids else set(ids)) for ids in found]
        sizes = np.fromiter(map(len, sets), np.int64, len(sets))
        flat = np.fromiter(chain.from_iterable(sets), np.int32)
        if column.codes is not None:
            flat = flat[spans((np.cumsum(sizes) - sizes)[column.codes], sizes[column.codes])]
        return flat, column.spread(sizes), int(column.counts()[unseen].sum())

    def ids(self, tokens: list[str]) -> np.ndarray:
        """The local id of each token, or −1."""
        if self.buckets:  # CRC-32 is the same in every process and release
            found: list[Any] = [
                zlib.crc32(t.encode(errors="replace")) % self.buckets for t in tokens
            ]
        else:
            found = list(map(self._index.get, tokens))
            if None in found:
                found = [
                    self.find(t) if i is None else i for t, i in zip(tokens, found, strict=True)
                ]
        return np.array(found, np.int32)

    def find(self, text: str) -> int:
        if text in self._index:
            return self._index[text]
        if self.caseless and _plainly_cased(text) and text.lower() in self._lower_index:
            return self._lower_index[text.lower()]
        if text in _TRUTHS and len(self.levels) <= 3:
            return self._lower_index.get(_TRUTHS[text], -1)
        return self._index.get("", -1) if text.lower() in MISSING else -1

    @cached_property
    def _index(self) -> dict[str, int]:
        return {level: i for i, level in enumerate(self.levels, self.rare)}

    @cached_property
    def _lower_index(self) -> dict[str, int]:
        return {level.lower(): i for level, i in self._index.items()}

    def _tokens(self, table: Table) -> Column:
        column = table[self.column]
        if self.part == "exact":
            column = Column(column.name, column.numbers(self.spelling))
        if self.part in DATE_PARTS:
            column = column.dates(self.spelling)[0]
            part = DATE_PARTS[self.part]
            return replace(column, values=["" if d is None else part(d) for d in column.values])
        if self.delimiter is None:
            return column.tokens()
        column = column.distinct()
        return replace(column, values=[members(v, self.delimiter) for v in column.values])

    def count(self, table: Table) -> dict[str, int]:
        column, counts = self._tokens(table), Counter[str]()
        for cell, count in zip(column.values, column.counts().tolist(), strict=True):
            for level in [cell] if self.delimiter is None else cell:
                counts[level] = counts.get(level, 0) + count
        if self.part == "exact":
            counts.pop("", None)
        return +counts


def spans(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges `firsts[i] : firsts[i] + lengths[i]`, end to end."""
    ends = np.cumsum(lengths)
    return np.repeat(firsts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def _plainly_cased(text: str) -> bool:
    return text in (text.lower(), text.upper(), text.title(), text.capitalize())


def _merge_letter_case(counts: dict[str, int]) -> bool:
    """Give all the spellings of a word to the commonest, unless case may tell ids apart."""
    if len({level.lower() for level in counts}) == len(counts):
        return True
    spellings: dict[str, list[str]] = {}
    for level in sorted(counts, key=lambda level: (-counts[level], level)):
        spellings.setdefault(level.lower(), []).append(level)
    clashes = [same for same in spellings.values() if len(same) > 1]
    if not all(len(level) > 1 and _plainly_cased(level) for same in clashes for level in same):
        return False
    for commonest, *others in clashes:
        counts[commonest] += sum(map(counts.pop, others))
    return True
