"""The text of one cell, which is the same whether it came from a file, a frame or a dict."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

# Among numbers and dates these mean a missing value, in any letter case.
MISSING = frozenset(
    ["", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nat", "?", "-", "\\n"]
)
# pandas reads exactly these as NaN, so a category cannot tell them from an empty cell.
READ_AS_NAN = frozenset(
    ["", *"NA N/A n/a #N/A #NA <NA> NaN -NaN nan -nan NULL null None".split(), "#N/A N/A"]
)
LISTS = (list, tuple, set, frozenset, np.ndarray)
INTEGER = re.compile(r"0|-?[1-9]\d{0,38}")  # a token that can go back to the user as a number

_TRUTHS, _FRACTIONS = (bool, np.bool_), (float, np.floating, Decimal)
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))[.,]0{1,2}|(-?(?:0|[1-9]\d*))\.0+")
_UNTIDY = re.compile(r"[\s.,]")


# The name of a type → how to make a value of that type from its token.
FROM_TOKEN: dict[str, Callable[[str], Any]] = {
    "float": float,
    "bool": lambda text: text.lower() == "true",
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "Timestamp": datetime.fromisoformat,
    "Decimal": Decimal,
    "UUID": UUID,
    "bytes": str.encode,
    "int or str": lambda text: int(text) if INTEGER.fullmatch(text) else text,
}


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
    if isinstance(value, timedelta | np.timedelta64):
        return token(seconds(value))
    return str(value).removesuffix(" 00:00:00")


def tokens(values: Sequence[Any]) -> list[str]:
    """The `token` of each, without a call for each where none needs tidying."""
    kinds = set(map(type, values))
    if kinds in ({int}, {date}):
        return list(map(str, values))
    if kinds == {str} and (text := "".join(values)).isascii() and not _UNTIDY.search(text):
        return list(values)
    return list(map(token, values))


def is_missing(value: Any) -> bool:
    """Whether a cell is empty, null, or one of the words in `MISSING`."""
    return not isinstance(value, LISTS) and token(value).lower() in MISSING


def seconds(duration: timedelta | np.timedelta64) -> float:
    """The length of a duration, which is how every way in gives one to a model."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return float(duration / np.timedelta64(1, "s"))
