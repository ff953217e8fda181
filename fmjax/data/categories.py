"""A column of categories, or of sets of them, as features."""

import re
import unicodedata
import zlib
from datetime import date
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from fmjax.config import Count
from fmjax.data.dates import HOUR, read_dates
from fmjax.data.members import Sets, distinct_pairs, members, split_cells, words
from fmjax.data.number_formats import NumberFormat, duration_seconds, read_numbers
from fmjax.data.vocabulary import Vocabulary
from fmjax.io.cells import MISSING, READ_AS_NAN
from fmjax.io.table import Column, Table

Part = Literal["", "exact", "words", "day", "weekday", "month", "hour"]
Mark = Annotated[str, msgspec.Meta(min_length=1)]
DATE_PARTS = ("day", "weekday", "month", "hour")

_OF_DAY = {
    "day": date.isoformat,
    "weekday": lambda day: "Mon Tue Wed Thu Fri Sat Sun".split()[day.weekday()],
    "month": lambda day: str(day.month),
}
_HOURS = [*map(str, range(24)), ""]  # a missing time is in hour −1
_TRUTHS = {"0": "false", "1": "true"}
_FRACTION = re.compile(r"(?<![\w.])\d+\.\d+(?:[eE][-+]?\d+)?(?![\w.])")
_FORMATTED = re.compile(r"\d[.:,]\s?-?\d|\d days?$")


class Category(msgspec.Struct, tag="category", dict=True, eq=False):
    """One feature for each level.

    Attributes:
        part: what is taken from the column: itself, a number's exact value, the words of free
            text, or a part of a date.
        delimiter: set for a multi-valued column and for words. Its m members each get 1/√m.
        rare: local id 0 is for the values that were too rare for a level, and for unseen ones.
        buckets: if set, values are hashed into this many features and there are no levels.
        caseless: "Paris" and "PARIS" are one level.
        integer: the levels came as integers, and go back to the user as such.
        value_type: another type that they came in, as a key of `fmjax.io.cells.FROM_TOKEN`.
        spelling: the format of dates, or the decimal mark of numbers.
        unit: that of numbers.
        missing: the level of a missing value. It is `NA` if that was training's only spelling.
        width: the digits of the longest level, if all are digits. `02134` then matches `2134`.
        rules: see `fmjax.data.rules`.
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
    unit: str = ""
    missing: str = ""
    width: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0
    rules: Count = 1
    value_type: str = ""

    @property
    def size(self) -> int:
        return self.buckets or max(self.rare + len(self.levels), 1)

    def least_count(self, min_count: int) -> int:
        """The number of rows that a value needs for a level of its own."""
        return max(min_count, {"exact": 3, "words": 2}.get(self.part, 1))

    def fitted(
        self, counts: dict[str, int], min_count: int, buckets: int | None, is_key: bool = False
    ) -> Category:
        """With the levels that are common enough in `counts`, which this call uses up.

        Args:
            is_key: the column holds users or items, so `NA` and `null` may be two of them.
        """
        if buckets and len(counts) > buckets and self.part in ("", "words"):
            return msgspec.structs.replace(self, buckets=buckets)
        single = self.rules > 1 and not (self.part or self.delimiter)
        missing = _merge_missing(counts, is_key) if single else ""
        if single and not is_key:
            _merge_untidy(counts)
        caseless = _merge_letter_case(counts, missing)
        least = self.least_count(min_count)
        levels = sorted(counts if least == 1 else (t for t, n in counts.items() if n >= least))
        rare = len(levels) < len(counts) and self.part != "exact" and min_count > 1
        if missing and counts[missing] >= least:  # first, where an empty cell's level would be
            levels.remove(missing)
            levels.insert(0, missing)
        present = levels[1:] if levels[:1] == [missing] else levels
        width = (
            max(map(len, present), default=0) if single and all(map(str.isdigit, present)) else 0
        )
        changes = {"caseless": caseless, "missing": missing, "width": width * (width <= 100)}
        return msgspec.structs.replace(self, levels=levels, rare=rare, **changes)

    def grown(self, table: Table, min_count: int) -> Category:
        """With the new levels of `table` after the old ones."""
        if self.buckets:
            return self
        counts, missing = self.count(table[self.column]), self.missing
        if self.rules > 1 and not (self.part or self.delimiter) and self.find(missing) < 0:
            missing = _merge_missing(counts, False)
        if self.caseless:
            _merge_letter_case(counts, missing)
        least = self.least_count(min_count)
        common = [text for text, count in counts.items() if count >= least]
        new = [text for text, id_ in zip(common, self.ids(common), strict=True) if id_ < 0]
        return msgspec.structs.replace(self, levels=self.levels + sorted(new), missing=missing)

    def names(self) -> list[str]:
        prefix = f"{self.column}.{self.part}=" if self.part in DATE_PARTS else f"{self.column}="
        if self.buckets:
            return [f"{prefix}#{i}" for i in range(self.buckets)]
        levels = ["(rare)"] * self.rare + [level or "(missing)" for level in self.levels]
        return [prefix + level for level in levels or ["(none)"]]

    def describe(self) -> str:
        if self.part == "exact":
            return f"{len(self.levels):,} exact values"
        kind, items = "category" if self.delimiter is None else "multi-valued", "levels"
        if self.part == "words":
            kind, items = "text", "words"
        if self.buckets:
            return f"{kind}, hashed into {self.buckets:,} buckets"
        return f"{kind}, {len(self.levels):,} {items}" + " and a rare bucket" * self.rare

    def encode(self, table: Table) -> tuple[np.ndarray, int]:
        """(each row's local id, or −1 for none; the number of rows whose value is unseen)."""
        column = self._tokens(table[self.column])
        ids = self.ids(column.values)
        if not ids.size or ids.min() >= 0:
            return column.spread(ids), 0
        blanks = READ_AS_NAN if self.rules > 1 else {""}
        unseen = [at for at in np.flatnonzero(ids < 0).tolist() if column.values[at] not in blanks]
        if self.rare:
            ids[unseen] = 0
        return column.spread(ids), int(column.counts()[unseen].sum())

    def encode_sets(self, table: Table) -> tuple[np.ndarray, np.ndarray, int]:
        """(the rows' local ids end to end, the number in each row, rows with an unseen member)."""
        column, (tokens, codes, owners) = self._sets(table[self.column])
        cells, ids = len(column.values), self.ids(tokens).take(codes)
        unseen = np.bincount(owners[ids < 0], minlength=cells) > 0
        kept = slice(None) if self.rare else ids >= 0
        owners, ids = distinct_pairs(owners[kept], np.maximum(ids[kept], 0), self.size)
        flat, sizes = ids.astype(np.int32), np.bincount(owners, minlength=cells)
        if column.codes is not None:
            flat = flat[spans((np.cumsum(sizes) - sizes)[column.codes], sizes[column.codes])]
        return flat, column.spread(sizes), int(column.counts()[unseen].sum())

    def ids(self, tokens: list[str]) -> np.ndarray:
        """The local id of each token, or −1."""
        found: list[Any]
        if self.buckets:  # CRC-32 is the same in every process and release
            if self.rules > 1 and not self.delimiter:
                tokens = ["" if text in READ_AS_NAN else text for text in tokens]
            found = [zlib.crc32(text.encode(errors="replace")) % self.buckets for text in tokens]
        elif None in (found := self._vocabulary.ids(tokens)):
            pairs = zip(tokens, found, strict=True)
            found = [self._respelt(text) if id_ is None else id_ for text, id_ in pairs]
        return np.array(found, np.int32)

    def find(self, text: str) -> int:
        """The local id of one token, or −1."""
        id_ = self._vocabulary.find(text)
        return self._respelt(text) if id_ is None else id_

    def count(self, column: Column) -> dict[str, int]:
        """The number of rows that hold each token."""
        if self.delimiter is not None:
            column, (tokens, codes, owners) = self._sets(column)
            owners, codes = distinct_pairs(owners, codes, len(tokens))
            totals = np.bincount(codes, column.counts()[owners], len(tokens)).astype(int).tolist()
            return {text: total for text, total in zip(tokens, totals, strict=True) if total}
        column = self._tokens(column)
        rows = column.counts().tolist()
        counts: dict[str, int] = dict(zip(column.values, rows, strict=True))
        if len(counts) < len(rows) or 0 in rows:
            counts = {}
            for level, count in zip(column.values, rows, strict=True):
                if count:
                    counts[level] = counts.get(level, 0) + count
        if self.part == "exact":
            counts.pop("", None)
        return counts

    def _respelt(self, text: str) -> int:
        """The id of a token that is not a level as it stands, or −1."""
        if self.part == "words" and text.isascii():  # such a word has one spelling
            return -1
        vocabulary, lower, id_ = self._vocabulary, text.lower(), None
        if self.rules > 1 and text in READ_AS_NAN and not self.delimiter:
            id_ = vocabulary.find(self.missing)
            return -1 if id_ is None else id_
        if self.caseless and lower != text.upper() and _plainly_cased(text):
            id_ = vocabulary.find_caseless(text)
        if id_ is None and text in _TRUTHS and len(self.levels) <= 3:
            id_ = vocabulary.find_caseless(_TRUTHS[text])
        if id_ is None and lower in MISSING:
            id_ = vocabulary.find(self.missing)
        if id_ is None and text.isdigit() and len(text) <= self.width:  # pandas drops leading zeros
            full = len(text) == self.width
            id_ = vocabulary.find(text.lstrip("0") or "0" if full else text.zfill(self.width))
        if id_ is None and self.rules > 1 and not self.part and _FORMATTED.search(text):
            id_ = self._by_plain_spelling.get(_plain_spelling(text))
        if id_ is None and self.rules > 1 and (tidy := _tidied(text)) != text:
            return self.find(tidy)
        return -1 if id_ is None else id_

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.levels, self.rare)

    @cached_property
    def _by_plain_spelling(self) -> dict[str, int]:
        few = self.levels if len(self.levels) <= 100_000 else []  # more are ids, and spelt one way
        return {_plain_spelling(level): id_ for id_, level in enumerate(few, self.rare)}

    def _tokens(self, column: Column) -> Column:
        """The column with each value as its token."""
        if self.part == "exact":
            numbers = read_numbers(column, NumberFormat(self.spelling, self.unit, self.rules))
            return (Column("", numbers) if isinstance(column.values, list) else column).tokens()
        if self.part in DATE_PARTS:
            days, times, _ = read_dates(column, self.spelling, self.rules)
            if self.part != "hour":
                return days.with_values([_OF_DAY[self.part](d) if d else "" for d in days.values])
            hours, codes = np.unique(times.values // HOUR, return_inverse=True)
            return times.with_values([_HOURS[hour] for hour in hours.tolist()], codes)
        return column.tokens()

    def _sets(self, column: Column) -> tuple[Column, Sets]:
        """The column's distinct cells, and their members."""
        key: Any = self.part, self.delimiter, self.rules
        if key not in column.cache:
            cells = column.distinct()
            split = words if self.part else lambda cell: members(cell, *key[1:])
            column.cache[key] = cells.with_values(cells.values), split_cells(cells.values, split)
        return column.cache[key]


def spans(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges `firsts[i] : firsts[i] + lengths[i]`, end to end."""
    ends = np.cumsum(lengths)
    return np.repeat(firsts - ends + lengths, lengths) + np.arange(ends[-1] if len(ends) else 0)


def _tidied(text: str) -> str:
    """A word as it was meant: without full-width letters, or a full stop after it."""
    text = text if text.isascii() else unicodedata.normalize("NFKC", text)
    return text[:-1] if text[-1:] == "." and text[-3:-1].isalpha() else text


def _plain_spelling(text: str) -> str:
    """One spelling for the ways that libraries print a float, a time, a duration or an interval."""
    if (seconds := duration_seconds(text)) is not None:
        text = repr(seconds)
    text = re.sub(r"(?<=\d)T(?=\d\d:)", " ", text)
    text = re.sub(r"(?<=:\d\d)\.0+\b", "", text).removesuffix(" 00:00:00")
    text = re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", text)
    return _FRACTION.sub(lambda number: _seven_digits(float(number[0])), text)


def _seven_digits(number: float) -> str:
    """As many as a float32 keeps."""
    return str(int(number)) if number.is_integer() else format(number, ".7g")


def _plainly_cased(text: str) -> bool:
    return text in (text.lower(), text.upper(), text.title(), text.capitalize())


def _merge_missing(counts: dict[str, int], is_key: bool) -> str:
    """Make one level of the spellings that pandas reads as NaN, and return its name."""
    spellings = sorted(text for text in READ_AS_NAN if text in counts)
    if len(spellings) < 2 or (is_key and "" not in spellings):
        return max(spellings, key=counts.__getitem__, default="")
    counts[""] = sum(map(counts.pop, spellings))
    return ""


def _merge_untidy(counts: dict[str, int]) -> None:
    if not (joined := "".join(counts)).isascii() or "." in joined:
        for text in list(counts):
            if (tidy := _tidied(text)) != text and tidy in counts:
                counts[tidy] += counts.pop(text)


def _merge_letter_case(counts: dict[str, int], missing: str) -> bool:
    """Give all the spellings of a word to the commonest, unless case may tell ids apart."""
    joined = "".join(counts)
    if joined == joined.lower() or len(set(map(str.lower, counts))) == len(counts):
        return True
    spellings: dict[str, list[str]] = {}
    for level in sorted(counts, key=lambda level: (level != missing, -counts[level], level)):
        spellings.setdefault(level.lower(), []).append(level)
    clashes = [same for same in spellings.values() if len(same) > 1]
    if not all(len(level) > 1 and _plainly_cased(level) for same in clashes for level in same):
        return False
    for commonest, *others in clashes:
        counts[commonest] += sum(map(counts.pop, others))
    return True
