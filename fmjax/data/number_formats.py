"""Numbers as people write them: with currency signs, units, thousands marks or a decimal comma.

Most cells have one reading. `1,500` and `1.500` have two, and are read with the decimal mark that
training saved. The other rows can make such a cell an error, but never give it another value.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from datetime import time, timedelta
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fmjax.data.rules import RULES
from fmjax.io.cells import MISSING, is_missing, seconds
from fmjax.io.table import Column

MIN_VALUES_FOR_UNIT = 9  # fewer, such as 3G and 4G, are the levels of a category
MANY = 500  # distinct values; fewer fractions may be codes, such as those of diagnoses
GLANCE = 200  # distinct values of another column, from which its decimal mark is judged

_CURRENCY = "$¢£¤¥֏؋৳฿៛" + "".join(map(chr, range(0x20A0, 0x20C1)))
_ORNAMENTS = str.maketrans("−(", "--", ")%'’ " + _CURRENCY)
_SIGN, _DIGITS = r" ?[-+−]? ?", r"[1-9]\d{0,2}(?:[ '’]\d{3})+(?:[.,]\d*)?|[\d.,]+(?:[eE][-+]?\d+)?"
_WELL_FORMED = re.compile(
    rf"{_SIGN}[{_CURRENCY}]?{_SIGN}(\()?[{_CURRENCY}]? ?(?:{_DIGITS})"
    rf" ?[{_CURRENCY}%]?(?(1)\) ?[{_CURRENCY}]?|-?)|(?i:[-+]?inf(inity)?)"
)
_WITH_POINT = re.compile(
    r"[-+]?([1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3}|\d*)(\.\d*)?([eE][-+]?\d+)?|(?i:-?inf.*)"
)
_WITH_COMMA = re.compile(r"[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?")
_TWO_WAY_POINT = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}([eE][-+]?\d+)?\s*")
_CODES = "USD EUR GBP JPY CNY RMB INR CHF CAD AUD NZD SEK NOK DKK PLN CZK HUF BRL MXN ZAR RUB TRY"
_PREFIX = "|".join(
    [*_CODES.split(), r"(?:kr|Rs|Fr|Rp|RM|zł)\.?", rf"[A-Z]{{1,3}}(?=[{_CURRENCY}])"]
)
_UNIT = re.compile(
    rf"[-+−(]?({_PREFIX})\W{{0,3}}\d[\d.,'’ ]*\)?|\W{{0,3}}\d[\d.,'’ ]*?(°?[^\W\d_][^\d]{{0,11}}|°)"
)
# As pandas and Python print a duration, as a clock shows one, and as ISO 8601 writes one.
DURATION = re.compile(
    r"(?=.)(?:(-?\d+) days?,? ?\+?)?(?:(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?)?"
    r"|P(-?\d+)DT(\d+)H(\d+)M(\d+(?:\.\d+)?)S"
)
_ISO_DURATION = re.compile(
    r"-?P(?=T?\d)(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?"
)
_SECONDS_IN = 86400, 3600, 60, 1
_SPELT_MISSING = frozenset(
    spelling for word in MISSING for spelling in (word, word.upper(), word.title())
) | {"NaN", None}


class NumberFormat(NamedTuple):
    """How a column's text is read as numbers.

    Attributes:
        decimal: the decimal mark, if training showed or stated that it matters.
        unit: letters that stand before or after each number, such as `kr` or `kg`.
    """

    decimal: str | None = None
    unit: str = ""
    rules: int = RULES


class _Readings(NamedTuple):
    """Each cell's value with a decimal point and with a decimal comma; NaN where it has none."""

    point: np.ndarray
    comma: np.ndarray
    words: np.ndarray

    @property
    def two_way(self) -> np.ndarray:
        return (self.point < self.comma) | (self.point > self.comma)

    def showing(self, mark: str) -> np.ndarray:
        """The cells that can only be read with this decimal mark."""
        own, other = (self.point, self.comma) if mark == "." else (self.comma, self.point)
        return np.isnan(other) & ~np.isnan(own)

    @property
    def shown(self) -> set[str]:
        return {mark for mark in ".," if self.showing(mark).any()}

    def values(self, mark: str | None) -> np.ndarray:
        own, other = (self.comma, self.point) if mark == "," else (self.point, self.comma)
        return np.where(np.isnan(own), other, own)


def read_numbers(column: Column, form: NumberFormat) -> np.ndarray:
    """Return float64 for each row, with NaN for a missing value.

    Raises:
        InputError: for a word, an infinity, or a cell whose decimal mark is in doubt.
    """
    return column.spread(read_distinct_numbers(column, form))


def read_distinct_numbers(column: Column, form: NumberFormat) -> np.ndarray:
    """As `read_numbers`, for each of `column.values` and not for each row."""
    if not isinstance(column.values, list):
        floats = column.values.astype(np.float64, copy=False)
    elif (floats := column.cache.get(form)) is None:
        floats = column.cache[form] = _from_cells(column, form)
    if (infinite := np.isinf(floats)).any():
        raise column.error(infinite.argmax(), "is infinite")
    return floats


def survey_numbers(
    values: Sequence[Any], stated: str | None, rules: int = RULES
) -> tuple[NumberFormat, np.ndarray, np.ndarray]:
    """Infer the format of a column from its distinct values.

    Args:
        stated: the user's decimal mark, which holds where the values show none.

    Returns:
        (the format, each value as a float or NaN, whether each is neither a number nor missing).
    """
    if stated != "," and (floats := plain_floats(values, rules)) is not None:
        return NumberFormat(stated, "", rules), floats, np.zeros(len(values), bool)
    unit = _shared_unit(values) if rules > 1 else ""
    readings = _read(values, NumberFormat(None, unit, rules))
    shown, words = readings.shown, readings.words
    decimal = next(iter(shown)) if len(shown) == 1 else stated
    if len(shown) == 2:
        decimal = stated or max(".,", key=lambda mark: readings.showing(mark).sum())
        words = words | readings.showing("." if decimal == "," else ",")
    elif decimal == "." and not stated and not any("," in v for v in values if isinstance(v, str)):
        decimal = None  # nothing shows what a comma would mean
    floats = np.where(words, np.nan, readings.values(decimal))
    return NumberFormat(decimal, unit, rules), floats, words


def read_own_numbers(column: Column, stated: str | None) -> np.ndarray:
    """As `read_numbers`, for a column that is not saved with a model, such as the weights."""
    form = NumberFormat()
    if isinstance(column.values, list):
        form = survey_numbers(column.values, stated)[0]
    return read_numbers(column, form)


def duration_seconds(text: str) -> float | None:
    if not (match := DURATION.fullmatch(text)):
        return None
    parts = match.groups("0")[4:] if text[0] == "P" else match.groups("0")[:4]
    return sum(float(part) * size for part, size in zip(parts, _SECONDS_IN, strict=True))


def holds_plain_fractions(column: Column) -> bool:
    """Whether a column is of floats that are not all whole, typed or written without any doubt."""
    if not isinstance(column.values, list):
        floats = column.values
    elif len(column.values) < MANY or (floats := _with_plain_points(column, RULES)) is None:
        return False
    some = np.unique(floats[:MANY])
    return len(some) > 2 and bool((some != np.floor(some)).sum() > np.isnan(some).sum())


def _with_plain_points(column: Column, rules: int) -> np.ndarray | None:
    """The values, if Python reads them all and some show that their points are decimal points."""
    if ("plain floats", rules) not in column.cache:
        floats, values = plain_floats(column.values, rules), column.values
        if floats is not None:
            dotted = list(islice((v for v in values if isinstance(v, str) and "." in v), GLANCE))
            floats = None if dotted and all(map(_TWO_WAY_POINT.fullmatch, dotted)) else floats
        column.cache["plain floats", rules] = floats
    return column.cache["plain floats", rules]


def _from_cells(column: Column, form: NumberFormat) -> np.ndarray:
    values, mark = column.values, column.notation.decimal or form.decimal
    if mark != "," and (floats := _with_plain_points(column, form.rules)) is not None:
        return floats
    readings = _read(values, form)
    if readings.words.any():
        raise column.error(readings.words.argmax(), "is not a number")
    return readings.values(_settled_mark(column, form, readings) if readings.two_way.any() else ".")


def _settled_mark(column: Column, form: NumberFormat, readings: _Readings) -> str:
    """The decimal mark for the cells that have two readings."""
    stated, shown, two_way = column.notation.decimal, readings.shown, readings.two_way
    own = next(iter(shown)) if len(shown) == 1 else None
    commas = two_way & (abs(readings.point) > abs(readings.comma))  # as in 1,500
    if own == (form.decimal or "."):
        return own or "."
    if stated and own in (None, stated):
        return stated
    if form.rules == 1 and (own or form.decimal or not commas.any()):
        return own or form.decimal or "."
    if form.decimal and not shown:
        return form.decimal
    if not form.decimal and own == "," and (commas == two_way).all():
        return ","
    if not (form.decimal or shown or commas.any() or _points_may_group(column, readings)):
        return "."
    at = (commas if commas.any() and not own else two_way).argmax()
    mark = "comma" if commas[at] else "point"
    raise column.error(
        at, f'could have a decimal {mark} or a thousands {mark}; set data.decimal to "." or ","'
    )


def _points_may_group(column: Column, readings: _Readings) -> bool:
    """Whether anything suggests that the points in cells such as 1.489 separate thousands."""
    whole = abs(readings.point[readings.point == readings.comma])
    if readings.two_way.sum() >= 5 and 100 <= whole.max(initial=0) < 1000:
        return True  # the small values have no point, and all the others have three digits after it
    if (around := column.surroundings) is None:
        return False
    if "decimal marks" not in around.cache:
        glances = (c.values[:GLANCE] for c in around.columns() if isinstance(c.values, list))
        surveys = (_read(cells, NumberFormat(unit=_shared_unit(cells))) for cells in glances)
        around.cache["decimal marks"] = {m for s in surveys if not s.words.any() for m in s.shown}
    marks = around.cache["decimal marks"]
    return "," in marks or (not marks and around.notation.separator == ";")


def plain_floats(values: Sequence[Any], rules: int = RULES) -> np.ndarray | None:
    """The values, if Python reads all that are not missing as floats."""
    try:
        try:
            floats = np.array(values, np.float64)
        except ValueError:
            floats = np.array([np.nan if v in _SPELT_MISSING else v for v in values], np.float64)
    except TypeError, ValueError, OverflowError:
        return None
    if floats.ndim != 1 or any(type(v) is np.timedelta64 for v in values[:GLANCE]):
        return None
    try:
        joined = "".join(values)
    except TypeError:
        joined = "".join([value for value in values if isinstance(value, str)])
    return floats if rules == 1 or "_" not in joined else None  # Python reads 1_2 as 12


def _read(values: Sequence[Any], form: NumberFormat) -> _Readings:
    pairs = [_read_cell(value, form) for value in values]
    words = np.array([pair is None for pair in pairs], bool)
    both = np.array([pair or (np.nan, np.nan) for pair in pairs], np.float64).reshape(-1, 2)
    return _Readings(both[:, 0], both[:, 1], words)


def _read_cell(value: Any, form: NumberFormat) -> tuple[float, float] | None:
    """(its value with a decimal point, with a decimal comma), or None for a word."""
    if isinstance(value, str) and value.isascii() and value.isdigit():
        return float(value), float(value)
    if is_missing(value):
        return np.nan, np.nan
    value = str(value) if isinstance(value, time) else value
    try:
        if not isinstance(value, str):
            number = (
                seconds(value) if isinstance(value, timedelta | np.timedelta64) else float(value)
            )
            return number, number
        text = unicodedata.normalize("NFKC", value).strip()
        if (":" in text or "d" in text or "D" in text) and (
            length := duration_seconds(text)
        ) is not None:
            return length, length
        if form.rules > 1 and (iso := _ISO_DURATION.fullmatch(text)):
            length = float(np.dot(list(map(float, iso.groups("0"))), _SECONDS_IN))
            return (-length, -length) if text[0] == "-" else (length, length)
        text = text.replace(form.unit, "", 1).strip() if form.unit else text
        if form.rules > 1 and not _WELL_FORMED.fullmatch(text):
            return None
        return _both_readings(text, form.rules)
    except TypeError, ValueError, OverflowError:
        return None


def _both_readings(text: str, rules: int) -> tuple[float, float] | None:
    divisor = 100 if "%" in text else 1
    bare = text.translate(_ORNAMENTS).strip()
    bare = "-" + bare[:-1] if bare.endswith("-") else bare  # an accountant's minus
    bare = bare.replace("_", "") if rules == 1 else bare
    point = comma = np.nan
    if _WITH_POINT.fullmatch(bare):
        point = float(bare.replace(",", "")) / divisor
    if _WITH_COMMA.fullmatch(bare):
        comma = float(bare.replace(".", "").replace(",", ".")) / divisor
    return None if point != point and comma != comma else (point, comma)


def _shared_unit(values: Sequence[Any]) -> str:
    """The unit or currency code that nearly all the cells have, or else nothing."""
    texts = [v for v in values[:GLANCE] if isinstance(v, str) and not is_missing(v)]
    tidy = (unicodedata.normalize("NFKC", text).strip() for text in texts)
    matches = (_UNIT.fullmatch(text) for text in tidy if not DURATION.fullmatch(text))
    units = Counter(match[1] or match[2] for match in matches if match)
    unit, count = units.most_common(1)[0] if units else ("", 0)
    return unit if count >= max(MIN_VALUES_FOR_UNIT, 0.9 * len(texts)) else ""
