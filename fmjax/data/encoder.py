"""The encoder for tables: it turns named columns into rows of ids and values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fmjax.config import DataConfig
from fmjax.data.categories import DATE_PARTS, Category, spans
from fmjax.data.kinds import Field, declared_kinds, fields_for, kind_of_few
from fmjax.data.numbers import Curve, Number, Numbers
from fmjax.data.sides import Side
from fmjax.data.sparse import Encoded
from fmjax.data.table import Table
from fmjax.errors import InputError
from fmjax.rows import Rows, field_offsets

Part = Number | Curve | Category
MAX_BINNED = 100  # columns of numbers; a wider table is only scaled, unless the user says otherwise


class TableEncoder(msgspec.Struct, tag="table", dict=True, eq=False):
    """
    Attributes:
        inputs: the columns that training was given, less the target and the weight.
        parts: in the order of their ids: numbers, curves, categories, then multi-valued columns.
        dropped: column → the reason.
        dense: every part is a scaled number, and the output is a matrix.
    """

    inputs: list[str]
    parts: list[Part]
    dropped: dict[str, str]
    sides: list[Side]
    dense: bool = False
    min_count: int = 1

    @classmethod
    def fit(
        cls,
        table: Table,
        config: DataConfig,
        sides: Sequence[Side] = (),
        more_to_come: bool = False,
    ) -> TableEncoder:
        """With `more_to_come`, no column is dropped: later rows may give it a use."""
        joined, _ = _joined(table, sides)
        declared = declared_kinds(joined, config)
        names = joined.names if config.columns is None else map(joined.resolve, config.columns)
        ignored = set(map(joined.resolve, config.ignore))
        homes = {name: side.table() for side in sides for name in side.columns}
        unfitted: list[Field] = []
        dropped = {}
        for name in dict.fromkeys(name for name in names if name not in ignored):
            found = fields_for(homes.get(name, table), name, declared.get(name), config)
            if isinstance(found, str) and more_to_come:
                found = fields_for(joined, name, kind_of_few(joined[name]), config)
            if isinstance(found, str):
                dropped[name] = found
            else:
                unfitted += found
        numbers = [part for part in unfitted if isinstance(part, Number)]
        binned = {"auto": len(numbers) <= MAX_BINNED, "binned": True}.get(config.numbers, False)
        fitted = [n.fitted(joined[n.column].numbers(n.decimal), binned) for n in numbers]
        curves = {curve.column: curve for _, curve in fitted if curve}
        parts: list[Part] = [*(number for number, _ in fitted), *curves.values()]
        categories = [part for part in unfitted if isinstance(part, Category)]
        for part in sorted(categories, key=lambda part: part.delimiter is not None):
            part = part.fitted(
                part.count(joined), _least(part, config.min_count), config.hash_buckets
            )
            curve = curves.get(part.column)
            if part.part != "exact" or (curve and part.size > len(curve.knots)):
                parts.append(part)
        dense = bool(numbers) and len(parts) == len(numbers) and not binned
        return cls(list(table.names), parts, dropped, list(sides), dense, config.min_count)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The first id of each part."""
        return field_offsets([part.size for part in self.parts]) if self.parts else np.zeros(0, int)

    @cached_property
    def features(self) -> int:
        return max(sum(part.size for part in self.parts), 1)

    @cached_property
    def columns(self) -> list[str]:
        """Those that have features. A column is one field."""
        return list(dict.fromkeys(part.column for part in self.parts))

    @cached_property
    def fields(self) -> np.ndarray:
        """[features]: the position in `columns` of each feature's column."""
        number = {name: i for i, name in enumerate(self.columns)}
        return self._per_feature([number[part.column] for part in self.parts])

    @property
    def groups(self) -> np.ndarray:
        """[features]: the number of each one's part, within which a penalty is shared."""
        return self._per_feature(list(range(len(self.parts))))

    @property
    def prior_groups(self) -> np.ndarray:
        """As `groups`, with all scaled numbers as one: one feature cannot teach a prior."""
        return np.maximum(self.groups - max(len(self._numbers) - 1, 0), 0)

    @property
    def needed(self) -> list[str]:
        """The columns that a table must have."""
        joined = {name for side in self.sides for name in side.columns}
        own = [name for name in self.columns if name not in joined]
        return list(dict.fromkeys(own + [side.key for side in self.sides]))

    def stand_ins(self) -> np.ndarray:
        """[features]: those that stand for unseen values."""
        found = np.zeros(self.features, bool)
        found[[offset for offset, part in self._singles if part.rare]] = True
        return found

    def with_stand_ins(self) -> TableEncoder:
        """With a rare bucket for each category, even one that no row will train."""
        plain = [part for _, part in self._singles if part.part != "exact" and not part.buckets]
        parts = [msgspec.structs.replace(p, rare=True) if p in plain else p for p in self.parts]
        return msgspec.structs.replace(self, parts=parts)

    def check(self) -> None:
        """For one that came from a file."""
        ordered = [*self._numbers, *self._curves, *(part for _, part in self._singles + self._sets)]
        knots = [np.array(part.knots) for part in self._curves]
        sound = [
            ordered == self.parts and set(self.needed) <= set(self.inputs),
            not self.dense or len(self._numbers) == len(self.parts),
            {part.column for part in self._curves} <= {part.column for part in self._numbers},
            all(len(k) > 1 and (np.diff(k) > 0).all() for k in knots),
            all(part.scale for part in self._numbers),
            all(len(c) == len(side.keys) for side in self.sides for c in side.columns.values()),
        ]
        if not all(sound):
            raise InputError("the encoder's parts do not match")

    def feature_names(self) -> list[str]:
        return [name for part in self.parts for name in part.names()] or ["(none)"]

    def describe(self) -> list[tuple[str, str]]:
        """What each column was taken for."""
        found = {name: f"dropped: {reason}" for name, reason in self.dropped.items()}
        for name in self.columns:
            parts = [part for part in self.parts if part.column == name]
            if dates := [p.part for p in parts if isinstance(p, Category) and p.part in DATE_PARTS]:
                found[name] = f"date: {', '.join(dates)}"
            else:
                found[name] = ", ".join(part.describe() for part in parts)
        order = [
            *self.inputs,
            *(name for side in self.sides for name in side.columns),
            *self.dropped,
        ]
        return [(name, found[name]) for name in dict.fromkeys(order) if name in found]

    def encode(self, table: Table, count: bool = False) -> Encoded:
        """Rows, or a matrix if `dense`. Unseen values are always counted, as that is free."""
        table, unseen = _joined(self.aligned(table), self.sides)
        numbers, singles, sets = self._numbers, self._singles, self._sets
        shape = len(table), self._block.width + len(singles)
        ids = np.empty(shape, np.int32)
        values = np.ones(shape, np.float32) if numbers else None
        if values is not None:
            self._encode_numbers(table, ids, values)
        if self.dense:
            return Encoded(values, unseen)
        if singles:
            local = np.empty((len(singles), len(table)), np.int32)
            for row, (_, part) in zip(local, singles, strict=True):
                row[:], new = part.encode(table)
                if part.part in ("", "day"):
                    unseen[part.column] = new
            if local.size and local.min() < 0:
                values = np.ones(shape, np.float32) if values is None else values
                values[:, self._block.width :] = local.T >= 0
                np.maximum(local, 0, out=local)
            np.add(local.T, self._single_offsets, out=ids[:, self._block.width :])
        if not sets and shape[1]:
            return Encoded(Rows(ids, values, None, self.features, self.fields), unseen)
        x = np.ones(ids.size, np.float32) if values is None else values.ravel()
        blocks = [(ids.ravel(), x, np.full(len(table), shape[1]))]
        for offset, part in sets:
            members, lengths, unseen[part.column] = part.encode_sets(table)
            blocks.append((members + offset, np.repeat(lengths, lengths) ** -0.5, lengths))
        return Encoded(Rows(*_side_by_side(blocks), self.features, self.fields), unseen)

    def grown(self, table: Table, sides: Sequence[Side] = ()) -> tuple[TableEncoder, np.ndarray]:
        """With the new levels of `table`; and for each feature the old one that it copies, or −1.

        A new level copies the rare bucket that stood for it, so no prediction changes.
        """
        newer = {(side.key, *side.columns): side for side in sides}
        updated = [s.updated(newer.get((s.key, *s.columns), s)) for s in self.sides]
        table, _ = _joined(self.aligned(table), updated)
        parts, origins = [], []
        for offset, part in zip(self.offsets, self.parts, strict=True):
            new = part
            if isinstance(part, Category):
                new = part.grown(table, _least(part, self.min_count))
            source = offset if isinstance(part, Category) and part.rare else -1
            parts.append(new)
            origins += [offset + np.arange(part.size), np.full(new.size - part.size, source)]
        grown = msgspec.structs.replace(self, parts=parts, sides=updated)
        return grown, np.concatenate(origins or [np.zeros(1, int)])

    def count(self, table: Table, counts: list[Counter[str]], buckets: int | None) -> None:
        """Add each category's values in one part of a stream, unless it is to be hashed."""
        table, _ = _joined(self.aligned(table), self.sides)
        for part, total in zip(self.parts, counts, strict=True):
            hashed = (
                isinstance(part, Category) and not part.part and len(total) > (buckets or np.inf)
            )
            if isinstance(part, Category) and not hashed:
                total.update(part.count(table))

    def recounted(self, counts: list[Counter[str]], buckets: int | None) -> TableEncoder:
        """With the levels of a whole stream, in place of those of its sample."""
        parts = [
            part.fitted(total, _least(part, self.min_count), buckets)
            if isinstance(part, Category)
            else part
            for part, total in zip(self.parts, counts, strict=True)
        ]
        return msgspec.structs.replace(self, parts=parts)

    def only(self, columns: Collection[str]) -> Callable[[Table], Encoded]:
        """Encodes only these columns, with their usual ids. A table then needs only their keys."""
        chosen = np.array([part.column in columns for part in self.parts] + [False])
        parts = [part for part in self.parts if part.column in columns]
        sides = [side for side in self.sides if set(side.columns) & set(columns)]
        ids = np.flatnonzero(chosen[self.groups]).astype(np.int32)
        inner = TableEncoder(["(any)"], parts, {}, sides)

        def encode(table: Table) -> Encoded:
            rows, unseen = inner.encode(replace(table, positional=False))
            return Encoded(
                replace(rows, ids=ids[rows.ids], features=self.features, fields=self.fields), unseen
            )

        return encode

    def through(self, key: str) -> list[str]:
        """The columns that side tables join on `key`."""
        return [name for side in self.sides if side.key == key for name in side.columns]

    def aligned(self, table: Table) -> Table:
        """Columns go by position only where one side has no names."""
        if table.names == self.inputs:
            return table
        unnamed = all(map(str.isdecimal, self.inputs))
        if not (table.positional or unnamed):
            return table
        if table.text and table.positional and unnamed:  # its reader has placed the columns
            return table
        if len(table.names) == len(self.inputs) and not table.text:
            return table.renamed(self.inputs)
        if table.positional:
            raise InputError(
                f"{table.source} has {len(table.names)} columns without names, but the model "
                f"expects {len(self.inputs)}: {', '.join(self.inputs)[:300]}"
            )
        return table

    def _encode_numbers(self, table: Table, ids: np.ndarray, values: np.ndarray) -> None:
        x = table.matrix
        if x is None or table.names != self.inputs or np.isinf(x).any():
            x = np.array([table[part.column].numbers(part.decimal) for part in self._numbers]).T
        elif self._positions is not None:
            x = x.take(self._positions, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            self._block.encode(x, ids, values)

    @cached_property
    def _numbers(self) -> list[Number]:
        return [part for part in self.parts if isinstance(part, Number)]

    @cached_property
    def _curves(self) -> list[Curve]:
        return [part for part in self.parts if isinstance(part, Curve)]

    @cached_property
    def _block(self) -> Numbers:
        return Numbers(self._numbers, self._curves)

    @cached_property
    def _positions(self) -> np.ndarray | None:
        """Of the numbers among the inputs; None if they are the inputs."""
        columns = [part.column for part in self._numbers]
        return None if columns == self.inputs else np.array(list(map(self.inputs.index, columns)))

    @cached_property
    def _singles(self) -> list[tuple[int, Category]]:
        return self._categories(multi=False)

    @cached_property
    def _single_offsets(self) -> np.ndarray:
        return np.array([offset for offset, _ in self._singles], np.int32)

    @cached_property
    def _sets(self) -> list[tuple[int, Category]]:
        return self._categories(multi=True)

    def _categories(self, multi: bool) -> list[tuple[int, Category]]:
        pairs = zip(self.offsets, self.parts, strict=True)
        return [(o, p) for o, p in pairs if isinstance(p, Category) and bool(p.delimiter) == multi]

    def _per_feature(self, per_part: list[int]) -> np.ndarray:
        sizes = [part.size for part in self.parts]
        return np.repeat(np.array(per_part or [0], np.int32), sizes or 1)


def _least(part: Category, min_count: int) -> int:
    return max(min_count, 3) if part.part == "exact" else min_count


def _joined(table: Table, sides: Sequence[Side]) -> tuple[Table, dict[str, int]]:
    unmatched = {}
    for side in sides:
        table, unmatched[f"{side.key} (side table)"] = side.join(table)
    return table, unmatched


def _side_by_side(blocks: list[tuple[Any, Any, np.ndarray]]) -> tuple[Any, Any, np.ndarray]:
    """CSR arrays from blocks of (ids, values, the length of each row)."""
    starts = np.append(0, np.cumsum(sum(lengths for _, _, lengths in blocks)))
    ids = np.empty(starts[-1], np.int32)
    values = np.empty(starts[-1], np.float32)
    filled = starts[:-1]
    for block_ids, block_values, lengths in blocks:
        at = spans(filled, lengths)
        ids[at] = block_ids
        values[at] = block_values
        filled = filled + lengths
    return ids, values, starts
