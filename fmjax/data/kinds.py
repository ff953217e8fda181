"""What a column is: the user's word if there is one, or else what its values suggest."""

import re
from itertools import compress
from typing import Any

import numpy as np

from fmjax.config import DataConfig
from fmjax.data.categories import DATE_PARTS, Category
from fmjax.data.numbers import Number
from fmjax.data.table import Column, Table
from fmjax.data.values import INTEGER, LISTS, MISSING, looks_like_date, members, to_floats, token
from fmjax.errors import InputError

Field = Category | Number
KINDS = ("categorical", "numeric", "multivalued", "dates")
SAMPLE = 500  # distinct values that tell words from numbers and dates
MIN_ROWS_FOR_ID = 20  # in fewer rows, any column may happen to have no repeats

_ID_WORDS = {"id", "uid", "uuid", "key", "code", "zip", "zipcode", "postcode", "sku", "isbn"}
_ID_WORDS |= {"user", "item", "movie", "product", "customer", "userid", "itemid", "movieid"}
_LEADING_ZERO = re.compile(r"0\d+")


def declared_kinds(table: Table, config: DataConfig) -> dict[str, str]:
    declared: dict[str, str] = {}
    for kind in KINDS:
        for name in map(table.resolve, getattr(config, kind)):
            if declared.setdefault(name, kind) != kind:
                raise InputError(f"the column {name} is listed as {declared[name]} and as {kind}")
    keys = [table.resolve(name) for name in (config.user, config.item) if name is not None]
    return dict.fromkeys([*table.categorical, *keys], "categorical") | declared


def fields_for(table: Table, name: str, kind: str | None, config: DataConfig) -> list[Field] | str:
    """The fields of a column, still to be fitted; or the reason to drop it."""
    column = table[name]
    if kind is None and table.matrix is not None:
        known = column.values[~np.isnan(column.values)]
        constant = len(known) in (0, len(column)) and (known == known[:1]).all()
        return "constant" if constant and len(column) > 1 else [Number(name)]
    if kind == "numeric":
        return [Number(name, decimal=_decimal(column, config))]
    if kind is None and not isinstance(column.values, list):
        some = np.unique(column.values[:SAMPLE])
        if len(some) > 2 and (some != np.floor(some)).sum() > np.isnan(some).sum():
            return [Number(name)]  # fractions: there is no need to find the distinct values
    column = column.distinct()
    if kind == "categorical":
        return [_category(table, column)]
    if kind == "dates":
        return _date_parts(column, config)
    sample = [v for v in column.values[:: max(1, len(column.values) // SAMPLE)] if _present(v)]
    delimiter = _delimiter(sample)
    if kind == "multivalued" or any(isinstance(v, LISTS) for v in sample):
        return [Category(name, delimiter=delimiter or _first_mark(sample))]
    if len(column.values) <= SAMPLE and len(set(map(token, column.values))) <= 1 < len(column):
        return "constant"
    if sample and sum(map(looks_like_date, sample[:20])) >= 0.8 * len(sample[:20]):
        return _date_parts(column, config)
    if not _named_as_id(name) and (found := _numeric(table, column, sample, config)):
        return found
    if delimiter:
        return [Category(name, delimiter=delimiter)]
    return "a row id" if _no_repeats(table, column) else [_category(table, column)]


def kind_of_few(column: Column) -> str:
    """For a column whose values tell too little: its type decides."""
    floats = not isinstance(column.values, list) and column.values.dtype.kind == "f"
    return "numeric" if floats and not _named_as_id(column.name) else "categorical"


def _numeric(table: Table, column: Column, sample: list[Any], config: DataConfig) -> Any:
    """As `fields_for`, or None for words and codes."""
    texts = [v.strip() for v in sample if isinstance(v, str)]
    if not sample or sum(not re.search(r"\d", text) for text in texts) > max(len(sample) / 2, 1):
        return None
    if any(isinstance(v, bool | np.bool_) for v in sample) or any(
        map(_LEADING_ZERO.fullmatch, texts)
    ):
        return None
    if all(to_floats(sample, mark)[1].mean() > 0.6 for mark in ".,"):
        return None
    with column.naming_rows():
        floats, words, decimal = to_floats(column.values, config.decimal)
    counts, known = column.counts(), ~np.isnan(floats)
    if words.any() or np.isinf(floats).any():
        codes = len({len(text) for text in texts}) == 1 and len(texts[0]) > 4
        strays = counts[words].sum()
        few = strays <= max(2, len(column) / 10) and words.sum() <= known.sum()
        if codes or not few or strays >= counts[known].sum():
            return None
        if words.any():
            remedy = "mend it, or list the column in data.categorical"
            raise column.error(words.argmax(), f"stands among numbers; {remedy}")
    number = Number(column.name, decimal=decimal)
    values, at = np.unique(floats[known], return_inverse=True)
    if np.isinf(values).any() or (values != np.floor(values)).any():
        return [number]
    if 2**53 < abs(values).max(initial=0) < 2**65 and not isinstance(sample[0], float):
        return None  # as floats, such ids would run together
    if len(values) <= 2:
        return [number]
    counts = np.bincount(at, counts[known])
    if _no_repeats(table, column) and values[-1] - values[0] < 2 * len(values):
        return "a row id"
    repeats = counts.sum() / len(values)
    if repeats >= 3 and _like_codes(values, counts):
        return None
    exact = repeats >= 5 and len(values) > 8 and config.numbers != "scaled"
    return [number] + [Category(column.name, part="exact", spelling=decimal)] * bool(exact)


def _like_codes(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether a whole number's count says little about the next one's.

    A quantity has a density that rises or falls over several values, or heaps on round numbers.
    Codes jump up and down.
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


def _category(table: Table, column: Column) -> Category:
    texts = column.tokens().values
    if table.text:
        integer = all(map(INTEGER.fullmatch, filter(None, texts)))
    else:
        present = compress(column.values, texts)
        integer = all(type(v) is int or (type(v) is float and v.is_integer()) for v in present)
    return Category(column.name, integer=integer)


def _date_parts(column: Column, config: DataConfig) -> list[Field] | str:
    dates, spelling = column.dates(config.date_format)
    known = [moment for moment in dates.values if moment is not None]
    parts = [p for p in dict.fromkeys(config.date_parts) if len(set(map(DATE_PARTS[p], known))) > 1]
    return [
        Category(column.name, part=part, spelling=spelling)
        for part in parts or config.date_parts[:1]
    ]


def _decimal(column: Column, config: DataConfig) -> str | None:
    if not isinstance(column.values, list):
        return config.decimal
    with column.naming_rows():
        return to_floats(column.values, config.decimal)[2]


def _delimiter(sample: list[Any]) -> str | None:
    """A mark that cuts the cells into members which recur among them."""
    texts = [v for v in sample if isinstance(v, str)]
    if texts and all(text.startswith("[") and text.endswith("]") for text in texts):
        return ","
    for mark in "|;,":
        sets = [members(text, mark) for text in texts if mark in text]
        total = sum(map(len, sets))
        distinct = len({m for s in sets for m in s})
        if len(sets) >= max(len(texts) / 5, 1) and (mark == "|" or total >= 2 * distinct):
            return mark
    return None


def _first_mark(sample: list[Any]) -> str:
    return next((m for m in "|;, " if any(isinstance(v, str) and m in v for v in sample)), "|")


def _present(value: Any) -> bool:
    return isinstance(value, LISTS) or token(value).lower() not in MISSING


def _no_repeats(table: Table, column: Column) -> bool:
    """Nearly none; and a table's only column is never dropped for it."""
    enough = len(column) >= MIN_ROWS_FOR_ID and len(table.names) > 1
    if not enough or len(column.values) < (1 if table.sampled else 0.98) * len(column):
        return False
    return column.codes is not None or len(set(map(token, column.values))) >= 0.98 * len(column)


def _named_as_id(name: str) -> bool:
    """`user_id`, `movieId`, `zip` or `user`; but not `price_per_item` or `paid`."""
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    if len(words) == 1:
        return words[0] in _ID_WORDS
    return bool(words) and (words[-1] in ("id", "code", "key") or words[0] == "id")
