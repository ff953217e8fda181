"""The members of a cell that holds several values: a list, delimited text, or free text."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fmjax.io.cells import LISTS, READ_AS_NAN, token, tokens

_ELEMENT = r"'[^']*'|-?\d+(?:\.\d*)?"
_NUMPY_ARRAY = re.compile(rf"\s*(?:(?:{_ELEMENT})\s+){{2,}}")
_LISTED = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]*))\s*(?:,|$)""")
# Chinese and Japanese have no spaces, so each of their characters is a word. The ranges after \w
# are the combining marks of Latin, Indic and Thai scripts.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_IDEOGRAPHS}]|(?:[^\W{_IDEOGRAPHS}]|[\u0300-\u036f\u0900-\u0e4e])+")
_ASCII_WORDS = re.sub(rb"\W", b" ", bytes(range(256)).lower())


class Sets(NamedTuple):
    """The members of some cells, end to end. A cell may hold a member twice.

    Attributes:
        tokens: the distinct members.
        codes: the position of each member in `tokens`.
        owners: the position of each member's cell.
    """

    tokens: list[str]
    codes: np.ndarray
    owners: np.ndarray


def split_cells(cells: list[Any], split: Callable[[Any], list[str]]) -> Sets:
    """Number the members as they come, so that only the distinct ones are kept as text."""
    numbers, sizes = defaultdict[str, int](itertools.count().__next__), list[int]()

    def each_cell() -> Iterator[list[str]]:
        for found in map(split, cells):
            sizes.append(len(found))
            yield found

    codes = np.fromiter(map(numbers.__getitem__, itertools.chain.from_iterable(each_cell())), int)
    return Sets(list(numbers), codes, np.repeat(np.arange(len(cells)), np.array(sizes, int)))


def distinct_pairs(owners: np.ndarray, ids: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The same (owner, id) pairs in order and without repeats. The ids are below `size`."""
    bits = size.bit_length()
    pairs = np.sort(owners << bits | ids)
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return pairs >> bits, pairs & (2**bits - 1)


def is_bracketed(text: str, rules: int) -> bool:
    """Whether text is enclosed as Python prints a list, or also a tuple or a set."""
    return text[:1] + text[-1:] in (("[]", "()", "{}") if rules > 1 else ("[]",))


def members(value: Any, delimiter: str, rules: int) -> list[str]:
    """The distinct tokens of a multi-valued cell, in order."""
    parts: Any = value
    if not isinstance(value, LISTS):
        text = token(value)
        if rules > 1 and (text in READ_AS_NAN or text == "set()"):
            return []
        parts = _listed(text[1:-1], rules) if is_bracketed(text, rules) else text.split(delimiter)
    return sorted(set(tokens(list(parts))) - {""})


def words(value: Any) -> list[str]:
    """The words of free text, without letter case or punctuation."""
    if not (type(value) is str and value.isascii() and " " in (text := value.strip())):
        text = " ".join(tokens(list(value))) if isinstance(value, LISTS) else token(value)
    if text in READ_AS_NAN:
        return []
    if text.isascii():  # a table of bytes is several times as fast as the pattern
        return text.encode().translate(_ASCII_WORDS).decode().split()
    return _WORD.findall(text.casefold())


def _listed(inside: str, rules: int) -> list[str]:
    """From what stands between the brackets of a Python list or a NumPy array."""
    if _NUMPY_ARRAY.fullmatch(inside + " "):
        found = re.findall(_ELEMENT, inside)
        return [part.strip(" '\"") if part[0] == "'" else part.removesuffix(".") for part in found]
    if rules == 1:
        return [part.strip(" '\"") for part in inside.split(",")]
    unwrapped = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", inside)  # a list of NumPy scalars
    return [
        single or double or ("" if bare.strip() in ("None", "nan", "null") else bare)
        for single, double, bare in _LISTED.findall(unwrapped)
    ]
