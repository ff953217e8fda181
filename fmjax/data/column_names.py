"""What a column's name says about its values."""

import re

from fmjax.io.table import fold

USER = re.compile("(user|customer|visitor|member|client|u)_?(id)?")
ITEM = re.compile("(item|movie|product|article|song|track|book|video|sku|i)_?(id)?")

_ID_WORDS = {"id", "uid", "uuid", "key", "code", "zip", "zipcode", "postcode", "sku", "isbn"}
_ID_WORDS |= {"user", "item", "movie", "product", "customer", "userid", "itemid", "movieid"}
_MEASURES = frozenset(
    "time timestamp ts date day days week month year hour minute second seconds age price amount "
    "cost salary income size count".split()
)


def is_id(name: str) -> bool:
    """`user_id`, `movieId`, `zip` or `user`; but not `price_per_item` or `paid`."""
    words = _words(name)
    if len(words) == 1:
        return words[0] in _ID_WORDS
    return bool(words) and (words[-1] in ("id", "code", "key") or words[0] == "id")


def is_key(name: str) -> bool:
    """Whether users or items are commonly called so."""
    return bool(USER.fullmatch(fold(name)) or ITEM.fullmatch(fold(name)))


def is_measure(name: str) -> bool:
    """Whether it names a time or an amount, which is no row id even if it counts up by one."""
    return not _MEASURES.isdisjoint(_words(name))


def is_version(name: str) -> bool:
    """`app_version` or `build`; but not `build_date`."""
    return _words(name)[-1:] in (["version"], ["ver"], ["build"], ["firmware"])


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
