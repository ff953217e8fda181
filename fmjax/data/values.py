"""What one cell means, whether it came from a file, a frame or a dict."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "?", "-", "\\n"])
LISTS = (list, tuple, set, frozenset, np.ndarray)

INTEGER = re.compile(r"0|-?[1-9]\d{0,38}")  # a token that can go back to the user as a number
_TRUTHS, _FRACTIONS = (bool, np.bool_), (float, np.floating, Decimal)
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))[.,]0{1,2}|(-?(?:0|[1-9]\d*))\.0+")
_ELEMENT = r"'[^']*'|-?\d+(?:\.\d*)?"
_ARRAY = re.compile(rf"\s*(?:(?:{_ELEMENT})\s+){{2,}}")
_UNTIDY = re.compile(r"[\s.,]")
_ORNAMENTS = str.maketrans("−(", "--", ")$€£¥%'’ ")
_WITH_DECIMAL = {
    ".": re.compile(r"[-+]?([1-9]\d{0,2}(,\d{3})+|\d*)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][-+]?\d+)?"),
}
_DAYS = """%Y-%m-%d %Y/%m/%d %Y.%m.%d %d.%m.%Y %d/%m/%Y %m/%d/%Y %d-%m-%Y %m-%d-%Y %d.%m.%y
    %d/%m/%y %m/%d/%y %d-%b-%Y %d-%b-%y %d_%b_%Y %d_%B_%Y %b_%d,_%Y %B_%d,_%Y %b_%d_%Y""".split()
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_DATE_START = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}|[A-Za-z]{3,9} \d\d?,? \d{4}")


class BadValue(Exception):
    """(the value's position, the cause). The column turns it into an error with the row."""


def token(value: Any) -> str:
    """A value as a category's name. 7, 7.0 and "7" are one, "007" is another; "" is missing."""
    if isinstance(value, str):
        if value.isascii() and value.isalnum():  # most ids, with nothing to tidy
            return str(value)
        text = value.strip()
        if not text.isascii():
            text = unicodedata.normalize("NFC", text).replace("\u00a0", " ")
        whole = _WHOLE.fullmatch(text) if text[-1:] == "0" else None
        return whole[1] or whole[2] if whole else text
    if isinstance(value, _TRUTHS):
        return str(value).lower()
    if isinstance(value, _FRACTIONS):
        value = value if isinstance(value, Decimal) else float(value)  # as its column gives it
        return "" if value != value else str(int(value) if float(value).is_integer() else value)
    if isinstance(value, int):
        return str(value)
    if isinstance(value, bytes):
        return token(value.decode(errors="backslashreplace"))
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    return str(value).removesuffix(" 00:00:00")


def tokens(values: Sequence[Any]) -> list[str]:
    """The `token` of each, without a call for each where none needs tidying."""
    kinds = set(map(type, values))
    if kinds in ({int}, {date}):
        return list(map(str, values))
    if kinds == {str} and (text := "".join(values)).isascii() and not _UNTIDY.search(text):
        return list(values)
    return list(map(token, values))


def members(value: Any, delimiter: str) -> list[str]:
    """The distinct tokens of a multi-valued cell."""
    parts: Any = value
    if not isinstance(value, LISTS):
        text = token(value)
        parts = text.split(delimiter)
        if text[:1] == "[" and text[-1:] == "]":  # a list, as pandas writes one
            spaced = _ARRAY.fullmatch(text[1:-1] + " ")  # or an array, as NumPy does
            parts = re.findall(_ELEMENT, text) if spaced else text[1:-1].split(",")
            parts = [
                part.strip(" '\"").removesuffix("." * bool(spaced and part[0] != "'"))
                for part in parts
            ]
    return sorted(set(tokens(list(parts))) - {""})


def to_floats(values: Sequence[Any], decimal: str | None) -> tuple[np.ndarray, np.ndarray, Any]:
    """(numbers with NaN for missing, where a value is no number, the decimal mark if it shows).

    `decimal` settles only what the values leave open, such as "1,500".
    """
    words = np.zeros(len(values), bool)
    if decimal != ",":
        try:
            floats = np.array(values, np.float64)
            if floats.ndim == 1:
                return floats, words, decimal
        except (TypeError, ValueError, OverflowError):
            pass
    texts = {i: _bare(v) for i, v in enumerate(values) if isinstance(v, str)}
    fits = [{m for m, form in _WITH_DECIMAL.items() if form.fullmatch(t)} for t in texts.values()]
    shown = {mark for marks in fits if len(marks) == 1 for mark in marks}
    if len(shown) == 1 and not (shown == {","} and decimal == "."):
        decimal = shown.pop()
    floats = np.full(len(values), np.nan)
    marks_of = dict(zip(texts, fits, strict=True))
    for i, value in enumerate(values):
        if token(value).lower() in MISSING:
            continue
        text: Any = value.total_seconds() if isinstance(value, timedelta) else texts.get(i, value)
        if decimal is None and len(marks_of.get(i, ())) == 2 and "," in texts[i] and not shown:
            raise BadValue(i, "could have a decimal comma or a thousands comma; set data.decimal")
        if (decimal or ".") in marks_of.get(i, ()):
            text = text.replace("." if decimal == "," else ",", "").replace(",", ".")
        try:
            floats[i] = float(text) / (100 if i in texts and "%" in value else 1)
        except (TypeError, ValueError, OverflowError):
            words[i] = True
    return floats, words, decimal


def _bare(text: str) -> str:
    """A number without its currency, spacing, or an accountant's way with the minus."""
    text = unicodedata.normalize("NFKC", text).translate(_ORNAMENTS).strip()
    return "-" + text[:-1] if text.endswith("-") else text


def looks_like_date(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_DATE_START.match(value.strip()) and _formats(value.strip(), None))
    return isinstance(value, date | np.datetime64)


def to_dates(values: Sequence[Any], preferred: str | None) -> tuple[list[Any], str | None]:
    """(datetimes with None for missing, the format of the text among them).

    One format must fit all text that is not ISO 8601. A number counts seconds from 1970.
    """
    dates: list[Any] = [None] * len(values)
    texts, formats = {}, None
    for i, value in enumerate(values):
        if (text := token(value)).lower() in MISSING:
            continue
        if (moment := _iso_or_seconds(text, preferred)) is not None:
            dates[i] = moment
            continue
        texts[i] = text
        formats = _formats(text, preferred) if formats is None else _fitting(text, formats)
        if not formats:
            raise BadValue(i, "is not a date like the others; set data.date_format if it is")
    if not formats:
        return dates, preferred
    formats = [preferred] if preferred in formats else formats
    for i, text in texts.items():
        dates[i], *others = (datetime.strptime(text, f) for f in formats)
        if any(other != dates[i] for other in others):
            raise BadValue(i, f"could be {' or '.join(formats)}; set data.date_format")
    return dates, formats[0]


def _iso_or_seconds(text: str, preferred: str | None) -> datetime | None:
    if preferred and _fitting(text, [preferred]):
        return None
    try:
        # Eight digits spell a day, and fewer may be a spreadsheet's count of days.
        if len(text.partition(".")[0]) > 8 and text.replace(".", "", 1).isdigit():
            seconds = float(text)
            return datetime(1970, 1, 1) + timedelta(
                seconds=seconds / (1e3 if seconds > 1e11 else 1)
            )
        return datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        return None


def _formats(text: str, preferred: str | None) -> list[str]:
    if _iso_or_seconds(text, preferred):
        return ["ISO 8601"]
    known = [
        day.replace("_", " ") + time for day in _DAYS for time in _TIMES[: 1 + 4 * (":" in text)]
    ]
    return _fitting(text, list(dict.fromkeys([preferred, *known] if preferred else known)))


def _fitting(text: str, formats: list[str]) -> list[str]:
    def fits(form: str) -> bool:
        try:
            return datetime.strptime(text, form).year >= 1000
        except (ValueError, re.error):
            return False

    return list(filter(fits, formats))
