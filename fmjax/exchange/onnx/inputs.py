"""The inputs of a graph, one for each raw column, and the lookup of their values.

ONNX cannot respell text. So a lookup lists each level's other spellings, with the ids that the
encoder itself gives them. An unknown value in a spelling that is not listed fails the request.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fmjax.exchange.onnx.graph import DOUBLE, FLOAT, INTEGER, TEXT, Graph, Value
from fmjax.io.cells import INTEGER as WHOLE_NUMBER
from fmjax.io.cells import MISSING, READ_AS_NAN, token
from fmjax.io.table import Column

OUTPUTS = ("prediction", "probability", "score", "top_items", "top_scores")
MANY_LEVELS = 100_000  # beyond, only other letter cases are listed, to keep the graph small
UNSEEN = -2  # marks a value that a lookup lacks; −1 is a value without a feature
_FORMS = {
    "number": (DOUBLE, ["rows"], "a number; NaN if missing"),
    "text": (TEXT, ["rows"], "text; empty if missing"),
    "date": (TEXT, ["rows"], "a date or time in ISO 8601; empty if missing"),
    "crc32": (INTEGER, ["rows"], "the CRC-32 of the text in UTF-8; 0 if missing"),
}
# Tabs and line ends around a value, no-break spaces, separate accents, full-width letters, and
# whole numbers with a fraction of zeros; and a missing value in an odd letter case.
_UNTIDY = (
    r"[\t-\r\p{Z}].*|.*[\t-\r\p{Z}]|.*[\x{a0}\x{300}-\x{36f}\x{ff10}-\x{ff19}\x{ff21}-\x{ff5a}].*"
    r"|-?(0|[1-9]\d*)(,00?|\.00+)|(?i:n/?a|na[nt]|null|none)"
)
_UNLISTED = r"|-?(0|[1-9]\d*)\.0|.*\pL\pL\."  # past `MANY_LEVELS`


_FRACTIONS = r"|-?\d*(\.\d*0|,\d+|\.\d{7,})|.*:\d\d\.0+"  # where the levels are fractions or times


class Lookup(NamedTuple):
    """How a column's values become integers.

    Attributes:
        levels: the values that are known, as tokens.
        ids: a column of any values → the integer of each. It is the model's own code.
        default: the integer of an unknown value.
    """

    column: str
    levels: Sequence[str]
    ids: Callable[[Column], np.ndarray]
    default: int

    def table(self, cells: Iterable[object]) -> dict[object, int]:
        cells = list(cells)
        return dict(zip(cells, self.ids(Column(self.column, cells)).tolist(), strict=True))


class Inputs:
    """Declares each input when it is first used.

    Args:
        numeric: the columns that the model reads as numbers.
    """

    def __init__(self, graph: Graph, numeric: Iterable[str] = ()) -> None:
        self.graph, self._numeric = graph, set(numeric)
        self._declared: dict[tuple[str, str], Value] = {}

    def get(
        self, column: str, form: str, described: tuple[np.dtype, list, str] | None = None
    ) -> Value:
        """A column in one of its forms. If its own name is taken, the form's name is added."""
        if (column, form) not in self._declared:
            taken, name = {"", *OUTPUTS, *(value.name for value in self._declared.values())}, column
            taken |= {column} if form == "crc32" else set()  # or an integer id would pass for one
            while name in taken:
                name = f"{name}_{form}"
            self._declared[column, form] = self.graph.input(name, *(described or _FORMS[form]))
        return self._declared[column, form]

    def is_numeric(self, lookup: Lookup) -> bool:
        """Whether the column is given as a number, and a float tells all its levels apart."""
        with suppress(ValueError):
            levels = (level for level in lookup.levels if level.lower() not in MISSING)
            return lookup.column in self._numeric and all(token(float(t)) == t for t in levels)
        return False

    def number_ids(self, lookup: Lookup) -> Value:
        """[rows], for a lookup that `is_numeric`."""
        numbers = [float(level) for level in lookup.levels if level.lower() not in MISSING]
        graph, x = self.graph, self.get(lookup.column, "number")
        table, small = lookup.table([*numbers, np.nan]), [n for n in numbers if 0 < abs(n) < 1e7]
        near = lookup.table(np.nextafter(small, np.inf).tolist())
        if set(near.values()) <= {lookup.default}:
            return graph.look_up(x, table, lookup.default)
        # The encoder also takes a fraction for a level if their first seven digits agree.
        digits = graph.op("Floor", graph.op("Log", graph.op("Abs", x)) / np.log(10)) - 6
        unit = graph.op("Exp", digits * np.log(10))
        rounded = (graph.op("Round", x / unit) * unit).astype(FLOAT)
        near = {float(np.float32(f"{number:.7g}")): id_ for number, id_ in near.items()}  # type: ignore[misc]
        exact = graph.look_up(x, table, UNSEEN)
        return graph.where(
            exact.equals(UNSEEN), graph.look_up(rounded, near, lookup.default), exact
        )

    def ids(self, lookup: Lookup, form: str = "text") -> Value:
        """[rows], for a column of numbers or of text."""
        if self.is_numeric(lookup):
            return self.number_ids(lookup)
        return self.text_ids(self.get(lookup.column, form), lookup)

    def text_ids(self, texts: Value, lookup: Lookup) -> Value:
        """The integer of each text, in a tensor of any shape."""
        texts = self.trimmed(texts)
        ids = self.graph.look_up(texts, lookup.table(spellings(lookup.levels)), UNSEEN)
        return self.known_or_default(ids, texts, lookup.default, _untidy(lookup), _cause([lookup]))

    def columns_ids(self, lookups: Sequence[Lookup]) -> Value:
        """[rows, columns], for columns of text. They share their nodes, as each node takes time."""
        graph, table, patterns = self.graph, dict[str, int](), dict[str, list[str]]()
        prefixes = [f"{number}:" for number in range(len(lookups))]
        for prefix, lookup in zip(prefixes, lookups, strict=True):
            own = lookup.table(spellings(lookup.levels))
            table |= {f"{prefix}{text}": id_ for text, id_ in own.items()}
            patterns.setdefault(_untidy(lookup), []).append(prefix)
        texts = self._trimmed_flat([self.get(lookup.column, "text") for lookup in lookups])
        texts = graph.op("Reshape", texts, [len(lookups), -1])
        keys = graph.op("StringConcat", np.array(prefixes)[:, None], texts)
        untidy = "|".join(f"({'|'.join(each)})({pattern})" for pattern, each in patterns.items())
        defaults = np.array([[lookup.default] for lookup in lookups])
        ids = graph.look_up(keys, table, UNSEEN)
        ids = self.known_or_default(ids, keys, defaults, untidy, _cause(lookups))
        return graph.op("Transpose", ids)

    def known_or_default(
        self, ids: Value, texts: Value, default: object, wrong: str, cause: str
    ) -> Value:
        """Replace `UNSEEN`, and fail the request if such a text matches the pattern `wrong`."""
        graph, is_unseen = self.graph, ids.equals(UNSEEN)
        unseen = graph.op("Compress", texts, graph.op("Reshape", is_unseen, [-1]))
        graph.refuse(graph.op("RegexFullMatch", unseen, pattern=f"(?s){wrong}"), cause)
        return graph.where(is_unseen, default, ids)

    def is_among(self, texts: Value, listed: Iterable[str]) -> Value:
        return self.graph.look_up(texts, dict.fromkeys(sorted(listed), 1), 0).astype(bool)

    def trimmed(self, texts: Value) -> Value:
        """Without the spaces around each text."""
        graph = self.graph
        flat = self._trimmed_flat([graph.op("Reshape", texts, [-1])])
        return graph.op("Reshape", flat, graph.op("Shape", texts, dtype=INTEGER), allowzero=1)

    def split(self, texts: Value, delimiter: str, **limit: int) -> Value:
        """With one more axis, for the pieces of each text. It is padded with empty text."""
        given = {"delimiter": delimiter} | limit
        return self.graph.node("StringSplit", [texts], [TEXT, INTEGER], **given)[0]

    def with_spare_row(self, texts: Sequence[Value], spare: str) -> Value:
        """End to end, and then `spare`. A split's width so does not depend on the request."""
        return self.graph.concatenate([*texts, [spare]], 0)

    def _trimmed_flat(self, texts: Sequence[Value]) -> Value:
        """[total, 1]."""
        return self.split(self.with_spare_row(texts, "x"), "", maxsplit=0).slice(0, 0, -1)


def spellings(levels: Sequence[str]) -> list[str]:
    """The levels, their other spellings, and those of a missing value."""
    found = [*levels, *sorted(MISSING | READ_AS_NAN), "NaT", "0", "1", "true", "false"]
    for case in (str.lower, str.upper, str.title, str.capitalize):
        found += [other for text in found if (other := case(text)) != text]
    digits = [level for level in levels if level.isdigit()]
    if any(level.startswith("0") and level != "0" for level in digits) or len(digits) <= 10_000:
        width = max(map(len, digits), default=0)
        found += [text for level in digits for text in (level.lstrip("0"), level.zfill(width))]
    if len(levels) <= MANY_LEVELS:
        times = [level for level in levels if ":" in level]
        times += [text.removesuffix(":00") for text in times]
        times += [f"{level} 00:00:00" for level in levels if level[4:5] == level[7:8] == "-"]
        found += [other for t in times for other in (t, t.removeprefix("0"), t.replace(" ", "T"))]
        found += [f"{text}.0" for text in found if WHOLE_NUMBER.fullmatch(text)]
        found += [f"{text}." for text in found if len(text) > 1 and text[-2:].isalpha()]
    return list(dict.fromkeys(found))


def _untidy(lookup: Lookup) -> str:
    if len(lookup.levels) > MANY_LEVELS:
        return _UNTIDY + _UNLISTED
    return _UNTIDY + _FRACTIONS * any(
        map(re.compile(r"-?\d+\.\d+|.*:\d\d").fullmatch, lookup.levels)
    )


def _cause(lookups: Sequence[Lookup]) -> str:
    names = ", ".join(lookup.column for lookup in lookups)[:200]
    return f"{names}: a value is not in its plain spelling: 7 for 7.00, and Unicode in NFKC"
