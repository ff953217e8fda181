"""Column type inference: the user's word if there is one, or else what the column's summary shows.

docs/data.md states these rules for users.
"""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from fmjax.config import DataConfig
from fmjax.data import column_names
from fmjax.data.categories import Category
from fmjax.data.dates import infer_date_format, looks_like_date
from fmjax.data.fitters import (
    MIN_REPEATS_FOR_CODES,
    CategoryFitter,
    DateFitter,
    Fitter,
    NumberFitter,
    VectorFitter,
    WholeNumberFitter,
)
from fmjax.data.members import is_bracketed, members, words
from fmjax.data.number_formats import DURATION, NumberFormat, survey_numbers
from fmjax.data.numbers import Number
from fmjax.data.rules import BadValue
from fmjax.data.summary import Summary
from fmjax.data.vectors import CUT_SHORT, as_vector, is_abbreviated
from fmjax.errors import InputError
from fmjax.io.cells import INTEGER, MISSING, READ_AS_NAN, is_missing, token, tokens
from fmjax.io.table import Table

KINDS = ("categorical", "numeric", "multivalued", "dates", "vectors", "text")  # keys of [data]
MIN_ROWS_FOR_ID = 20  # in fewer rows, any column may happen to have no repeats
MAX_SLOTS = 8  # so few clock times are the slots of a timetable, or ratios such as 16:10
UNIX_SECONDS = 5e8, 2.3e9  # from 1985 to 2042

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IP_ADDRESS = re.compile(rf"{_OCTET}(\.{_OCTET}){{3}}")
_VERSION = re.compile(r"([1-9]?\d)\.([1-9]?\d)\.\d\d?")  # or a day without padding, as d.m.yy
_LEADING_ZERO = re.compile(r"0\d+")
_CALENDAR_WORD = re.compile(
    r"(?i)\b(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|o[ck]t|nov|de[cz]|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
    r"|\b([ap]\.?m|at|uhr|utc|gmt|[a-z]{1,3}[sd]t|cet)\b|(?<=\d)(st|nd|rd|th|[tz])(?![a-z])"
)
_DAY_OR_CLOCK = re.compile(  # \0 stands for a word of the calendar
    r"(?<![\d.:/-])(\d{4}[-/.]\d\d?([-/.]\d\d?)?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2})(?!\.?\d)"
    r"|(?<![\d:])\d\d?:\d\d(:\d\d)?(?![\d:])|\d\d?[-/. ]{0,2}\0[-/., ]{0,2}\d\d|\d{8}\0\d{4}"
)
_PERIOD = re.compile(r"(?i)[12]\d{3}[- ]?(Q[1-4]|W[0-5]\d(-[1-7])?)|Q[1-4][-/ ][12]\d{3}")
_SPELT_DURATION = re.compile(
    r"(?i)(\d+(\.\d+)? ?([wdhms]|[mµun]s|(week|day|hour|hr|min|minute|sec|second)s?),? ?)+"
    r"|P(?=T?\d)(\d+[YMWD])*(T([\d.]+[HMS])+)?"
)
_AMOUNT = re.compile(
    r"[^\d]{0,6}\d[\d,' ]*[.,]\d+[^\d]{0,12}|\W{0,3}\d+ [^\W\d][^\d]{0,11}|\d+ ?([kKM%]|[a-z]{2})"
)


class Facts(NamedTuple):
    """What inference knows beside the column itself.

    Attributes:
        declared: the column's kind, if the user or its type states one.
        is_key: it holds the users or the items.
        in_matrix: it is part of an array of floats, whose columns are all numbers.
        is_alone: it is its table's only column.
    """

    config: DataConfig
    rules: int
    declared: str | None = None
    is_key: bool = False
    in_matrix: bool = False
    is_alone: bool = False


def declared_kinds(table: Table, config: DataConfig) -> dict[str, str]:
    """The kind of each column that the config or its own type states one for."""
    declared: dict[str, str] = {}
    for kind in KINDS:
        for name in map(table.resolve, getattr(config, kind) or ()):
            if declared.setdefault(name, kind) != kind:
                raise InputError(f"the column {name} is listed as {declared[name]} and as {kind}")
    keys = [table.resolve(name) for name in (config.user, config.item) if name is not None]
    return dict.fromkeys([*table.categorical, *keys], "categorical") | declared


def fitter_for(summary: Summary, facts: Facts) -> Fitter | str:
    """Return the fitter for the column's type, or the reason to drop the column.

    Raises:
        BadValue: if a cell is ambiguous, or does not fit the type that the others show.
    """
    if facts.rules > 1 and facts.declared in (None, "vectors") and not summary.fractional:
        for cell in filter(is_abbreviated, summary.sample):
            raise BadValue(cell, CUT_SHORT)
    if facts.declared:
        return _declared(summary, facts, facts.declared)
    if summary.fractional:
        stated_point = "." if facts.config.decimal == "." else None
        return NumberFitter(Number(summary.name, decimal=stated_point, rules=facts.rules))
    if _is_constant(summary):
        return "constant"
    if facts.in_matrix:
        return _declared(summary, facts, "numeric")
    tests = _as_collection, _as_dotted_code, _as_date, _as_number, _as_delimited_or_text, _as_row_id
    for test in tests:
        if found := test(summary, facts):
            return found
    return _declared(summary, facts, "categorical")


def kind_of_few(summary: Summary) -> str:
    """For a column whose values tell too little: its type decides."""
    return "numeric" if summary.floats and not column_names.is_id(summary.name) else "categorical"


def _declared(summary: Summary, facts: Facts, kind: str) -> Fitter:
    name, config, rules = summary.name, facts.config, facts.rules
    if kind == "numeric":
        return NumberFitter(_number(name, survey_numbers(summary.values, config.decimal, rules)[0]))
    if kind == "dates":
        return DateFitter(
            name, infer_date_format(summary.values, config.date_format), config, rules
        )
    if kind == "vectors":
        vectors = map(as_vector, summary.lists or summary.sample)
        lengths = Counter(len(vector) for vector in vectors if vector is not None and len(vector))
        if not lengths:
            raise InputError(f"data.vectors lists {name}, which holds no list of numbers")
        return VectorFitter(name, lengths.most_common(1)[0][0])
    if kind == "text":
        return CategoryFitter(Category(name, part="words", delimiter=" ", rules=rules), config)
    delimiter = None
    if kind == "multivalued":
        texts = _texts(summary)
        marks = (mark for mark in "|;, " if any(mark in text for text in texts))
        delimiter = _delimiter(texts, rules) or next(marks, "|")
    return CategoryFitter(Category(name, delimiter=delimiter, rules=rules), config, facts.is_key)


def _is_constant(summary: Summary) -> bool:
    if summary.lists or summary.distinct > len(READ_AS_NAN) + 1 or summary.rows < 2:
        return False
    return len({"" if text in READ_AS_NAN else text for text in tokens(summary.values)}) <= 1


def _as_collection(summary: Summary, facts: Facts) -> Fitter | None:
    """Lists, typed or as Python prints them, are vectors or sets. So are floats side by side."""
    texts = _texts(summary)
    printed = bool(texts) and all(is_bracketed(t, facts.rules) or t == "set()" for t in texts)
    printed &= any(text[0] == "[" or "," in text for text in texts)  # (3) is a negative number
    printed &= not any(text[0] == "{" and ":" in text for text in texts)
    if facts.rules > 1 and _are_vectors(summary.lists or texts):
        return _declared(summary, facts, "vectors")
    return _declared(summary, facts, "multivalued") if summary.lists or printed else None


def _are_vectors(cells: list[Any]) -> bool:
    """Lists of floats that nearly all have one length. Whole numbers may be a list of ids."""
    vectors = []
    for cell in cells[:50]:
        if (vector := as_vector(cell)) is None or len(vector) == 1:
            return False
        if isinstance(cell, str) and (cell.count(".") < len(vector) / 2 or _is_interval(cell)):
            return False
        vectors += [vector] * bool(len(vector))
    length, count = Counter(map(len, vectors)).most_common(1)[0] if vectors else (0, 0)
    if length < 2 or count < 0.9 * len(vectors):
        return False
    if isinstance(cells[0], str) and not survey_numbers(cells[:50], None)[2].all():
        return False  # as 1.234,5 is
    if any((np.nan_to_num(vector) % 1).any() for vector in vectors):
        return True
    typed = isinstance(cells[0], str) or np.asarray(cells[0]).dtype.kind == "f"
    return typed and all(len(np.unique(vector)) < length / 2 for vector in vectors)  # multi-hot


def _is_interval(text: str) -> bool:
    return text[0] + text[-1] in ("(]", "[)")


def _as_dotted_code(summary: Summary, facts: Facts) -> Fitter | str | None:
    """IP addresses and versions, which could pass for thousands or for days."""
    texts = [text for text in _texts(summary) if text.count(".") >= 2]
    if facts.rules == 1 or not texts:
        return None
    unique = _has_no_repeats(summary)
    if not (column_names.is_version(summary.name) or all(map(_IP_ADDRESS.fullmatch, texts))):
        matches = list(filter(None, map(_VERSION.fullmatch, texts)))
        firsts, seconds = ({int(match[field]) for match in matches} for field in (1, 2))
        like_days = max(firsts, default=0) > 12 and 0 not in firsts | seconds and max(seconds) <= 12
        form = facts.config.date_format or ""
        stated = column_names.is_measure(summary.name) or form.count(".%") >= 2
        if len(matches) < len(texts) or like_days or stated:
            return None
        if unique and all(map(looks_like_date, texts)):
            remedy = "list the column in data.dates or data.categorical"
            raise BadValue(texts[0], f"could be a date or a version; {remedy}")
    return "a row id" if unique and not facts.is_alone else _declared(summary, facts, "categorical")


def _as_date(summary: Summary, facts: Facts) -> Fitter | None:
    some = summary.sample[:20]
    dates = sum(looks_like_date(value, facts.config.date_format) for value in some)
    return _declared(summary, facts, "dates") if some and dates >= 0.8 * len(some) else None


def _as_number(summary: Summary, facts: Facts) -> Fitter | str | None:
    """None for words and codes."""
    sample, texts, rules = summary.sample, _texts(summary), facts.rules
    unique = _has_no_repeats(summary)
    if not sample or sum(not re.search(r"\d", text) for text in texts) > max(len(sample) / 2, 1):
        return None
    if any(type(value) is bool for value in sample) or any(map(_LEADING_ZERO.fullmatch, texts)):
        return None
    if column_names.is_id(summary.name) and not (unique and "." in token(sample[0])):
        return None
    clocks = [text for text in texts if ":" in text and DURATION.fullmatch(text)]
    if clocks and (rules == 1 or (len(texts) <= MAX_SLOTS and "day" not in "".join(texts))):
        return None
    if rules > 1:
        _refuse_lists_of_digits(texts)
    if survey_numbers(sample, facts.config.decimal, rules)[2].mean() > 0.6:
        return None
    form, floats, strays = survey_numbers(summary.values, facts.config.decimal, rules)
    counts, known = summary.counts, ~np.isnan(floats)
    if strays.any() or np.isinf(floats).any():
        codes = len(set(map(len, texts))) == 1 and len(texts[0]) > 4
        rows = counts[strays].sum()
        few = rows <= max(2, counts.sum() / 10) and strays.sum() <= known.sum()
        if codes or not few or rows >= counts[known].sum():
            return None
        if strays.any():
            remedy = "mend it, or list the column in data.categorical or data.multivalued"
            raise BadValue(summary.values[strays.argmax()], f"stands among numbers; {remedy}")
    values = np.unique(floats[known])
    number = _number(summary.name, form)
    if len(values) <= 2 and abs(values).max(initial=0) <= 2**53:
        return NumberFitter(number)
    if np.isinf(values).any() or (values != np.floor(values)).any():
        return NumberFitter(number)
    return _as_whole_number(summary, facts, number, values, counts[known].sum() / len(values))


def _as_whole_number(
    summary: Summary, facts: Facts, number: Number, values: np.ndarray, repeats: float
) -> Fitter | str | None:
    present = [text for text in tokens(summary.values) if text.lower() not in MISSING]
    plain = all(map(INTEGER.fullmatch, present)) and number.decimal != ","
    if 2**53 < abs(values).max() < 2**65 and not isinstance(summary.sample[0], float):
        nanoseconds = _are_unix_seconds(values / 1e9) and facts.rules > 1
        repeats = summary.counts.mean()  # as floats, such ids would run together
        return NumberFitter(number) if nanoseconds and repeats < MIN_REPEATS_FOR_CODES else None
    running = plain and _has_no_repeats(summary) and np.ptp(values) < 2 * summary.distinct
    measures = _are_unix_seconds(values) or column_names.is_measure(summary.name)
    if running and not facts.is_alone and not (measures and facts.rules > 1):
        return "a row id"
    if repeats < MIN_REPEATS_FOR_CODES:
        return NumberFitter(number)
    identity = Category(number.column, rules=facts.rules)
    if not plain:
        identity = Category(
            number.column,
            part="exact",
            spelling=number.decimal,
            unit=number.unit,
            rules=facts.rules,
        )
    return WholeNumberFitter(number, identity, facts.config, column_names.is_key(summary.name))


def _are_unix_seconds(values: np.ndarray) -> bool:
    return bool(UNIX_SECONDS[0] < values[0] and values[-1] < UNIX_SECONDS[1])


def _refuse_lists_of_digits(texts: list[str]) -> None:
    """`12 45 7` may be a list, and so may `123,456,789` if no group is short or starts with 0."""
    for mark, least in [(" ", 1), (",", 20)]:
        if not all(re.fullmatch(rf"\d+({mark}+\d+)*", text) for text in texts):
            continue
        cut = [text for text in texts if mark in text]
        grouped = all(re.fullmatch(rf"[1-9]\d{{0,2}}({mark}\d{{3}})+", text) for text in cut)
        telling = any(len(text.split(mark)[0]) < 3 or f"{mark}0" in text for text in cut)
        if len(cut) >= least and (not telling if grouped else mark == " "):
            remedy = "list the column in data.multivalued, data.numeric or data.categorical"
            raise BadValue(max(cut, key=len), f"could be a list or one value; {remedy}")


def _as_delimited_or_text(summary: Summary, facts: Facts) -> Fitter | None:
    texts = _texts(summary)
    delimiter = _delimiter(texts, facts.rules)
    is_list = delimiter and _members_recur(texts, delimiter, facts.rules)
    may_be_text = facts.rules > 1 and not (is_list or column_names.is_id(summary.name))
    if may_be_text and _is_free_text(summary, texts):
        return _declared(summary, facts, "text")
    return _declared(summary, facts, "multivalued") if delimiter else None


def _is_free_text(summary: Summary, texts: list[str]) -> bool:
    """Cells of several words that seldom repeat, and whose words do. Long ones may repeat more."""
    if len(texts) < MIN_ROWS_FOR_ID:
        return False
    spaced = [text for text in texts if " " in text or not text.isascii()]
    bags = [{word for word in words(text) if not word[0].isdigit()} for text in spaced]
    if (length := sum(map(len, bags)) / len(texts)) < 1.5:
        return False
    recurring = sum(count > 1 for count in Counter(w for bag in bags for w in bag).values())
    repeats = summary.counts[[not is_missing(value) for value in summary.values]].mean()
    seldom = repeats < (5 if length >= 3 else 2)
    return seldom and recurring >= 5 and _share_like_times(texts) < 0.5


def _delimiter(texts: list[str], rules: int) -> str | None:
    """A mark that cuts the cells into members."""
    if texts and all(is_bracketed(text, 1) for text in texts):
        return ","
    for mark in "|;,":
        cut = [text for text in texts if mark in text and not _is_interval(text)]
        if len(cut) >= max(len(texts) / 5, 1) and (mark == "|" or _members_recur(cut, mark, rules)):
            return mark
    return None


def _members_recur(texts: list[str], mark: str, rules: int) -> bool:
    found = [member for text in texts if mark in text for member in members(text, mark, rules)]
    return len(found) >= 2 * len(set(found))


def _as_row_id(summary: Summary, facts: Facts) -> Fitter | str | None:
    """Text with no repeats is a row id, unless it spells times or amounts that were not read."""
    if not _has_no_repeats(summary):
        return None
    texts = _texts(summary)
    if facts.rules > 1 and texts and not column_names.is_id(summary.name):
        otherwise = "or list the column in data.categorical or data.ignore"
        if len(lengths := list(filter(_SPELT_DURATION.fullmatch, texts))) >= len(texts) / 2:
            cause = f"looks like a date or a time; write it in seconds or as H:MM:SS, {otherwise}"
            raise BadValue(lengths[0], cause)
        if _share_like_times(texts) >= 0.5 or all(map(_PERIOD.fullmatch, texts)):
            try:
                return _declared(summary, facts, "dates")
            except BadValue as bad:
                cause = f"looks like a date or a time; set data.date_format, {otherwise}"
                raise BadValue(bad.args[0], cause) from None
        if np.mean([bool(_AMOUNT.fullmatch(text)) for text in texts]) >= 0.5:
            strays = survey_numbers(texts, facts.config.decimal)[2]
            cause = f"looks like an amount; write it as a plain numeric value, {otherwise}"
            raise BadValue(texts[strays.argmax()], cause)
    return None if facts.is_alone else "a row id"


def _share_like_times(texts: list[str]) -> float:
    """Of the cells, those that hold a day or a clock time, and no word but the calendar's."""
    bare = [_CALENDAR_WORD.sub("\0", text) for text in texts[:50]]
    return float(
        np.mean([bool(_DAY_OR_CLOCK.search(t)) and not re.search(r"[^\W\d_]", t) for t in bare])
    )


def _has_no_repeats(summary: Summary) -> bool:
    """Nearly none. The estimate of the number of distinct values is allowed its error."""
    if summary.rows < MIN_ROWS_FOR_ID or not summary.values:
        return False
    error = 5 / len(summary.values) ** 0.5 if summary.share < 1 else 0
    return summary.counts.mean() <= 1 / 0.98 and summary.distinct >= (0.98 - error) * summary.rows


def _texts(summary: Summary) -> list[str]:
    return [value.strip() for value in summary.sample if isinstance(value, str)]


def _number(name: str, form: NumberFormat) -> Number:
    return Number(name, decimal=form.decimal, unit=form.unit, rules=form.rules)
