"""Dates and times as people write them.

A cell is cut into its day and its clock time. Each distinct day is parsed once, with the format
that training saved, so a column of a million timestamps costs a few thousand `strptime` calls.
"""

import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fmjax.data.rules import BadValue
from fmjax.io.cells import MISSING, token, tokens
from fmjax.io.table import Column

SECOND, HOUR, DAY = 10**9, 3600 * 10**9, 86400 * 10**9  # in nanoseconds

_DAYS = """%Y-%m-%d %Y/%m/%d %Y.%m.%d %d.%m.%Y %d/%m/%Y %m/%d/%Y %d-%m-%Y %m-%d-%Y %d.%m.%y
    %d/%m/%y %m/%d/%y %d-%m-%y %m-%d-%y %d-%b-%Y %d-%b-%y %d/%b/%Y %d_%b_%Y %d_%B_%Y %d_%b_%y
    %b_%d,_%Y %B_%d,_%Y %b_%d_%Y %B_%d_%Y %Y-%b-%d %d._%m._%Y %Y年%m月%d日"""
_MONTHS = "%Y-%m %Y/%m %m/%Y %b_%Y %B_%Y %b-%Y"
DAY_FORMATS = [form.replace("_", " ") for form in _DAYS.split()]
MONTH_FORMATS = [form.replace("_", " ") for form in _MONTHS.split()]

_CLOCK = re.compile(
    r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([AaPp])\.?[Mm]\.?)?"
    r"\s*(?:[A-Z]{1,5})?\s*(?:([-+])(\d\d?):?(\d\d)?)?(?:\s*[A-Z]{3,5}|\[[\w/]+\])?"
)
_CLOCK_DIRECTIVES = re.compile(r"[ T,]+%[HI]:%M(:%S([.,](%f|0+))?)?( ?%p)?( ?(%z|%Z|Z|UTC))?$")
_THREE_FIELDS = re.compile(r"(?i)\d[-/. 年]+(\d\d?|[a-z]{3,9})[-/., 月]+\d|[a-z]{3} \d\d?,? \d{4}")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])|Q([1-4])[-/ ](\d{4})")
_WEEKDAY = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")


class Dates(NamedTuple):
    """A column of dates, by each value's own clock.

    Attributes:
        days: a column whose values are dates, or None where the cell is missing.
        times: a column of nanoseconds since midnight; negative where the cell is missing.
        zones: a column of nanoseconds that the clock is ahead of UTC.
    """

    days: Column
    times: Column
    zones: Column

    def instants(self) -> np.ndarray:
        """[rows, 2] integers that sort as the times do: the day in UTC, and nanoseconds in it."""
        days = self.days.spread(np.array([day.toordinal() for day in self.days.values], np.int64))
        utc = self.times.spread(self.times.values) - self.zones.spread(self.zones.values)
        return np.column_stack([days + utc // DAY, utc % DAY])


class _Cut(NamedTuple):
    """The distinct day texts, with a cell for each; and each cell's day, time and zone."""

    day_texts: dict[str, str]
    day_codes: list[int]
    clocks: list[tuple[int, int]]


def read_dates(column: Column, saved: str | None, rules: int) -> Dates:
    """Read a column with the format stated for its input, or else the one that was `saved`.

    ISO 8601 and Unix times are always understood. So is any other format that the cells leave
    no doubt about.
    """
    if ("dates", saved) not in column.cache:
        distinct, form = column.distinct(), column.notation.date_format or saved
        if set(map(type, distinct.values)) == {date}:
            midnight = distinct.with_values(np.zeros(len(distinct.values), np.int64))
            return Dates(distinct, midnight, midnight)
        texts = distinct.tokens().values
        try:
            cut = _cut(texts, form)
            moments = _parse_days(cut.day_texts, _day_format(form), rules > 1)[0]
        except BadValue as bad:
            raise distinct.error(texts.index(bad.args[0]), bad.args[1]) from None
        codes = np.array(cut.day_codes, np.int32)
        days = [moment and moment.date() for moment in moments]
        times, zones = np.array(cut.clocks, np.int64).reshape(-1, 2).T
        own_times, own_zones = np.array(list(map(_clock_of, moments)), np.int64).reshape(-1, 2).T
        column.cache["dates", saved] = Dates(
            distinct.with_values(days, None if len(days) == len(codes) else codes),
            distinct.with_values(times + own_times[codes]),
            distinct.with_values(zones + own_zones[codes]),
        )
    return column.cache["dates", saved]


def infer_date_format(values: Sequence[Any], stated: str | None) -> str | None:
    """The one format that fits all the values that are not ISO 8601; `stated`, if that does.

    Raises:
        BadValue: if none fits, or two fit and differ.
    """
    texts = tokens(values)
    try:
        found = _parse_days(_cut(texts, stated).day_texts, _day_format(stated), False)[1]
    except BadValue as bad:
        raise BadValue(values[texts.index(bad.args[0])], bad.args[1]) from None
    return stated if found == _day_format(stated) else found


def looks_like_date(value: Any, stated: str | None = None) -> bool:
    """Whether a cell spells a day. A number does not, although it may be a Unix time."""
    text = token(value)
    if len(text) > 60 or not _THREE_FIELDS.search(text):
        return False
    try:
        [day] = _cut([text], stated).day_texts
    except BadValue:
        return False
    forms = [*filter(None, [_day_format(stated)]), *DAY_FORMATS]
    return bool(re.match(r"\d{4}-\d\d-\d\d", day) and _iso(day)) or any(
        _parse(day, f) for f in forms
    )


def _day_format(form: str | None) -> str | None:
    return form and _CLOCK_DIRECTIVES.sub("", form)


def _cut(texts: list[str], form: str | None) -> _Cut:
    """A format with an unusual clock gets each whole cell as its day."""
    whole = ":" in (_day_format(form) or "")
    days: dict[str, int] = {}
    examples, codes, clocks = [], [], []
    for text in texts:
        day, clock = text, (0, 0)
        if ":" in text and not whole:
            day = text.partition(":")[0].rstrip("0123456789")
            if (found := _clock(text[len(day) :])) is None:
                raise BadValue(text, "is not a date like the others; set data.date_format if it is")
            clock = found
        elif len(text) > 8 and (unix := _unix_time(text, form)):
            day, clock = unix
        code = days.get(day)
        if code is None:
            code = days[day] = len(days)
            examples.append(text)
        codes.append(code)
        clocks.append(clock)
    return _Cut(dict(zip(days, examples, strict=True)), codes, clocks)


@lru_cache(maxsize=2**17)
def _clock(text: str) -> tuple[int, int] | None:
    """(nanoseconds since midnight, nanoseconds ahead of UTC)."""
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hours, minutes, seconds, fraction, half, sign, zone_hours, zone_minutes = match.groups("0")
    hour = int(hours)
    if hour > (23 if half == "0" else 12) or int(minutes) > 59 or int(seconds) > 59:
        return None
    hour = hour if half == "0" else hour % 12 + 12 * (half in "Pp")
    time = (hour * 3600 + int(minutes) * 60 + int(seconds)) * SECOND + int(
        fraction[:9].ljust(9, "0")
    )
    zone = (int(zone_hours) * 3600 + int(zone_minutes) * 60) * SECOND
    return time, -zone if sign == "-" else zone


def _unix_time(text: str, form: str | None) -> tuple[str, tuple[int, int]] | None:
    """(its day in ISO 8601, its clock). Its size tells seconds from milli-, micro- or nanoseconds.

    Eight digits spell a day, and fewer may be a spreadsheet's count of days.
    """
    whole, _, fraction = text.partition(".")
    if not (8 < len(whole) < 20 and (whole + fraction).isdecimal()) or (
        form and _parse(text, form)
    ):
        return None
    nanoseconds = int(whole + fraction[:9].ljust(9, "0")) // 1000 ** max((len(whole) - 9) // 3, 0)
    day, time = divmod(nanoseconds, DAY)
    return _iso_day(day), (time, 0)


@lru_cache(maxsize=2**14)
def _iso_day(days_since_1970: int) -> str:
    return (date(1970, 1, 1) + timedelta(days_since_1970)).isoformat()


def _parse_days(
    day_texts: dict[str, str], preferred: str | None, keep_preferred: bool
) -> tuple[list[datetime | None], str | None]:
    """(each day, the format of those that are not ISO 8601).

    Days that `preferred` does not fit choose another format. Where that would read the remaining
    days differently, it takes them over, or with `keep_preferred` it is an error.
    """
    parsed: dict[str, datetime | None] = {}
    by_preferred, others = [], []
    for day in day_texts:
        if day.lower() in MISSING and day == day_texts[day]:
            parsed[day] = None
        elif preferred and (moment := _parse(day, preferred)):
            parsed[day] = moment
            by_preferred.append(day)
        elif moment := _iso(day):
            parsed[day] = moment
        else:
            others.append(day)
    if others:
        candidates = DAY_FORMATS + MONTH_FORMATS
        for day in others:
            if not (candidates := [form for form in candidates if _parse(day, form)]):
                cause = "is not a date like the others; set data.date_format if it is"
                raise BadValue(day_texts[day], cause)
        for day in others + by_preferred:
            moment, *rivals = (_parse(day, form) for form in candidates)
            if any(rival != moment for rival in rivals):
                cause = f"could be {' or '.join(candidates)}; set data.date_format"
                raise BadValue(day_texts[day], cause)
            if keep_preferred and moment and parsed.get(day, moment) != moment:
                cause = f"could be {preferred}, or {candidates[0]} as other rows are"
                raise BadValue(day_texts[day], f"{cause}; set data.date_format")
            parsed[day] = moment or parsed[day]
    return [parsed[day] for day in day_texts], candidates[0] if others else preferred


def _trimmed(day: str) -> str:
    """Without what joined it to its clock time."""
    return re.sub(r"(?<=\d)T$| at $|[\s,]+$", "", day)


def _iso(day: str) -> datetime | None:
    """A week such as 2015-W01, or a quarter, stands for its first day."""
    try:
        if "Q" in day and (match := _QUARTER.fullmatch(day)):
            return datetime(int(match[1] or match[4]), 3 * int(match[2] or match[3]) - 2, 1)
        return datetime.fromisoformat(day if day[-1:].isdigit() else _trimmed(day))
    except ValueError:
        return None


@lru_cache(maxsize=2**14)
def _parse(day: str, form: str) -> datetime | None:
    text = _trimmed(day) if "%a" in form.lower() else _WEEKDAY.sub("", _trimmed(day))
    try:
        moment = datetime.strptime(text, form)
    except ValueError, re.error:
        return None
    return moment if moment.year >= 1000 else None


def _clock_of(moment: datetime | None) -> tuple[int, int]:
    """The clock of a day whose format includes one."""
    if moment is None:
        return -1, 0
    time = (moment.hour * 3600 + moment.minute * 60 + moment.second) * 10**6 + moment.microsecond
    return time * 1000, int((moment.utcoffset() or timedelta()).total_seconds()) * SECOND
