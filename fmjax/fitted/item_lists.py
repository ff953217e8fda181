"""Lists of users and items: those that a request names, and those that each user has had."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fmjax.config import Reading
from fmjax.data.catalogue import id_parts, owners_of, pair_lists
from fmjax.data.categories import Category, spans
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.fitted.towers import Towers
from fmjax.io.cells import FROM_TOKEN, INTEGER
from fmjax.io.frames import as_column, as_table, to_array
from fmjax.io.layout import Expected
from fmjax.io.sources import read
from fmjax.io.table import Column, Source, Table

RECENT = 0.1  # the share of the pairs that recent popularity counts
Lists = tuple[np.ndarray, np.ndarray]  # (starts, each query's items in order)
Choices = tuple[np.ndarray, np.ndarray, np.ndarray]  # (queries, items, scores), one for each pair


class ItemLists(Towers):
    """The half of `Recommender` that scores nothing."""

    def users(self, table: Table | None = None) -> list[str]:
        """Those of `table`, or else all that the model knows, as text."""
        if table is None and self.user not in id_parts(self._encoder):
            raise InputError(f"the values of {self.user} cannot be listed; name some")
        levels = (
            table[self.user].levels()[0] if table else id_parts(self._encoder)[self.user].levels
        )
        return [level for level in levels if level]

    def popularity(self) -> dict[str, np.ndarray]:
        """Each item's number of users; and with `time`, its number among the latest pairs."""
        items, times = self.history()[1], self._model.record.catalogue.times
        counts = {"baseline": np.bincount(items, None, len(self.items)).astype(np.float32)}
        if times is not None:
            recent = np.bincount(items, times >= np.quantile(times, 1 - RECENT), len(self.items))
            counts["recent_baseline"] = (recent + counts["baseline"] / len(items)).astype(
                np.float32
            )
        return counts

    def _also_skipping(self, skip: Lists, queries: Table, items: Table, exclude: Any) -> Lists:
        if exclude is None:
            return skip
        if self.user in (given := self.table_of(exclude, self.item)):
            starts, more = self.skipped(queries, items, given)
            rows = owners_of(starts)
        else:
            at = self._positions(items, given[self.item])
            rows, more = (
                np.repeat(np.arange(len(queries)), np.sum(at >= 0)),
                np.tile(at[at >= 0], len(queries)),
            )
        return pair_lists(
            np.append(owners_of(skip[0]), rows), np.append(skip[1], more), len(queries), len(items)
        )

    def skipped(self, queries: Table, items: Table, exclude: Any, rejected: bool = True) -> Lists:
        """What `exclude_seen` leaves out; with `rejected`, also what the user turned down."""
        users = np.full(len(queries), -1)
        starts = np.zeros(1, np.int64)
        seen = np.zeros(0, int)
        if exclude is True:
            users = self.user_ids(queries)
            starts, seen = self.seen_or_rejected if rejected else self.seen
        elif exclude is not False and exclude is not None:
            pairs = self.table_of(exclude, self.user)
            if len(pairs.names) < 2:
                raise InputError(
                    f"exclude_seen is True, False, or a frame of {self.user} and {self.item}"
                )
            levels, owners = pairs[self.user].levels()
            at = self._positions(items, pairs[self.item])
            users = Category(self.user, levels.tolist()).encode(queries)[0]
            starts, seen = pair_lists(owners[at >= 0], at[at >= 0], len(levels), len(items))
        lengths = np.append(np.diff(starts), 0)[users]
        found = seen[spans(starts[users], lengths)]
        if items is self.catalogue:  # each user's are in order already
            return np.append(0, np.cumsum(lengths)), found.astype(np.int32, copy=False)
        if exclude is True:
            found = self._places(items)[1][found]
        rows = np.repeat(np.arange(len(users)), lengths)
        return pair_lists(rows[found >= 0], found[found >= 0], len(users), len(items))

    def _places(self, items: Table) -> tuple[np.ndarray, np.ndarray]:
        """(where each of `items` is in the catalogue, the inverse). Both have −1 for nowhere."""
        positions, places = self.positions(items), np.full(len(self.items), -1, np.int32)
        places[positions[positions >= 0]] = np.flatnonzero(positions >= 0)
        return positions, places

    @cached_property
    def seen(self) -> Lists:
        """For each user's local id, the positions of their items in the catalogue."""
        shape = self.user_part.size, len(self.items)
        return pair_lists(*self.history()[:2], *shape)

    @cached_property
    def seen_or_rejected(self) -> Lists:
        (starts, items), rejected = self.seen, self._model.record.catalogue.rejected
        if rejected is None:
            return starts, items
        users = np.append(owners_of(starts), owners_of(rejected[0]))
        return pair_lists(users, np.append(items, rejected[1]), len(starts) - 1, len(self.items))

    def history(self) -> Choices:
        """For each pair that training met: the user's local id, the item's position, the weight."""
        known = self._model.record.catalogue
        if known is None or {known.user, known.item} != {self.user, self.item}:
            raise InputError(
                f"the model holds no record of each {self.user}'s {self.item}s: fit it with user= "
                "and item=, or pass exclude_seen=False or the pairs to leave out"
            )
        pairs = known.owners(), known.items
        users, items = pairs if known.user == self.user else pairs[::-1]
        levels = Column(self.item, [""] * self._part.rare + self._part.levels)
        at = self._positions(self.catalogue, levels)[items]
        return users[at >= 0], at[at >= 0], known.pair_weights()[at >= 0]

    def _distinct(self, items: Table) -> Table:
        return items.take(np.sort(np.unique(items[self.item].levels()[1], return_index=True)[1]))

    def _ids(self, items: Table) -> Any:
        """In the type that they were given in."""
        column = items[self.item]
        texts = column.tokens().values
        if items.text and self._part.integer and all(map(INTEGER.fullmatch, texts)):
            numbers = Column(self.item, list(map(int, texts)), column.tokens().codes)
            return to_array(numbers)
        if items is self.catalogue and (parse := FROM_TOKEN.get(self._part.value_type or "")):
            with contextlib.suppress(ValueError):  # a side table may add ids of another type
                return to_array(Column(self.item, list(map(parse, texts)), column.tokens().codes))
        return to_array(column)

    @cached_property
    def _catalogue_ids(self) -> Any:
        return self._ids(self.catalogue)

    def read(self, path: StrPath, column: str) -> Source:
        """A file of ids or of queries. It need not be laid out as the training file was."""
        keys = {k: v for k, v in self._model.reading.items() if k in Reading.__struct_fields__}
        reading = Reading(**{"encoding": self._model.config.data.encoding} | keys)
        found = read(path, reading, Expected([column]))
        numbered = getattr(id_parts(self._encoder).get(column), "integer", False)
        is_list = isinstance(found, Table) and len(found.names) == 1 and column not in found
        if is_list and not numbered and reading.header is None:  # its first word is an id
            found = read(path, msgspec.structs.replace(reading, header=False), Expected())
        return self.table_of(found, column) if isinstance(found, Table) else found

    def table_of(self, given: Any, column: str) -> Table:
        """From a frame, a path, one id, or a list of ids."""
        if isinstance(given, os.PathLike):
            if not isinstance(table := self.read(given, column), Table):
                raise InputError(f"{given} is sparse text, and not a table with a column {column}")
            return table
        listed = isinstance(given, list) and given and isinstance(given[0], Mapping)
        if listed or isinstance(given, Table | Mapping) or hasattr(given, "columns"):
            table = self._model.stated(as_table(self._model.broadcast(given)))
            if len(table.names) == 1 and (table.positional or table.text):
                return table.renamed([column])
            return table
        if np.isscalar(given) or not isinstance(given, Iterable):
            given = [given]
        ids = given if hasattr(given, "dtype") else list(given)
        return Table([column], len(ids), lambda _: as_column(ids))
