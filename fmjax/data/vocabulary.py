"""Find tokens among a column's levels, quickly from the first call."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import compress, count, islice
from operator import ge

# A search costs about as much as putting this many levels in a dict.
EXACT_COST, CASELESS_COST = 20, 200


class Vocabulary:
    """Maps each level to its id.

    A dict of ten million levels takes seconds to build, which one request should not wait for.
    So the levels, which are mostly in order, are bisected until that has cost as much as the dict.
    """

    def __init__(self, levels: Sequence[str], first_id: int = 0) -> None:
        self._levels, self._first_id = levels, first_id
        self._exact_budget = len(levels) // EXACT_COST
        self._caseless_budget = len(levels) // CASELESS_COST

    def ids(self, tokens: Sequence[str]) -> list[int | None]:
        """The id of each token, or None."""
        self._exact_budget -= len(tokens)
        return list(map(self._index.get if self._exact_budget < 0 else self._search, tokens))

    def find(self, token: str) -> int | None:
        return self.ids([token])[0]

    def find_caseless(self, token: str) -> int | None:
        """The id of the last level that differs from the token in letter case alone."""
        self._caseless_budget -= 1
        if self._caseless_budget < 0 or not token.isascii():
            return self._lower_index.get(token.lower())
        end, _, unsorted = self._layout
        prefixes = [""]  # the spellings of the token's start that begin a level
        for letter in token:
            longer = (p + case for p in prefixes for case in {letter.lower(), letter.upper()})
            prefixes = [p for p in longer if self._next_level(p, end).startswith(p)]
        found = [*map(self._search, prefixes), unsorted.get(token.lower())]
        return max((id_ for id_ in found if id_ is not None), default=None)

    def _search(self, token: str) -> int | None:
        end, unsorted, _ = self._layout
        if token in unsorted:
            return unsorted[token]
        at = bisect_left(self._levels, token, 1, end)
        return self._first_id + at if at < end and self._levels[at] == token else None

    def _next_level(self, prefix: str, end: int) -> str:
        at = bisect_left(self._levels, prefix, 1, end)
        return self._levels[at] if at < end else ""

    @cached_property
    def _layout(self) -> tuple[int, dict[str, int], dict[str, int]]:
        """(where the sorted levels end, the ids of the others, the same by lower case).

        The first level may be the missing value's, and later training appends new levels.
        """
        levels = self._levels
        descents = map(ge, islice(levels, 1, None), islice(levels, 2, None), strict=False)
        end = next(compress(count(2), descents), len(levels))
        others = {levels[at]: self._first_id + at for at in [0, *range(end, len(levels))]}
        return end, others, {level.lower(): id_ for level, id_ in others.items()}

    @cached_property
    def _index(self) -> dict[str, int]:
        return dict(zip(self._levels, count(self._first_id)))

    @cached_property
    def _lower_index(self) -> dict[str, int]:
        return dict(zip(map(str.lower, self._levels), count(self._first_id)))
