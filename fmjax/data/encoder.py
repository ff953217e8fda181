"""The encoder for tables: it turns named columns into rows of ids and values."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fmjax.data.categories import DATE_PARTS, Category, spans
from fmjax.data.number_formats import read_distinct_numbers, read_numbers
from fmjax.data.numbers import Curve, Number, Numbers
from fmjax.data.sides import Side, joined
from fmjax.data.sparse import Encoded
from fmjax.data.vectors import Vector
from fmjax.errors import InputError
from fmjax.io.table import Table
from fmjax.rows import Rows, field_offsets

Part = Number | Curve | Vector | Category
MAX_PARTIAL_ENCODERS = 32  # that are kept, as a request would else make its own


def in_id_order(parts: Iterable[Part]) -> list[Part]:
    """Numbers, curves, vectors, categories, and last the columns whose rows differ in length."""
    kinds: list[type] = [Number, Curve, Vector, Category]
    return sorted(parts, key=lambda p: (kinds.index(type(p)), bool(getattr(p, "delimiter", None))))


class TableEncoder(msgspec.Struct, tag="table", dict=True, eq=False):
    """The schema of a table's inputs, which `fmjax.data.schema` infers. It only applies it.

    Attributes:
        inputs: the columns that training was given, less the target and the weight.
        parts: the encoders of the columns, `in_id_order`. A column may have several.
        dropped: column → the reason.
        dense: every part is a scaled number, and the output is a matrix.
    """

    inputs: list[str]
    parts: list[Part]
    dropped: dict[str, str]
    sides: list[Side]
    dense: bool = False
    min_count: int = 1

    @staticmethod
    def only_numbers(parts: Sequence[Part]) -> bool:
        return bool(parts) and all(isinstance(part, Number) for part in parts)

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

    @cached_property
    def needed(self) -> list[str]:
        """The columns that a table must have."""
        of_sides = {name for side in self.sides for name in side.columns}
        own = [name for name in self.columns if name not in of_sides]
        return list(dict.fromkeys(own + [side.key for side in self.sides]))

    def oov_mask(self) -> np.ndarray:
        """[features]: those that stand for unseen values."""
        found = np.zeros(self.features, bool)
        found[[offset for offset, part in self._singles if part.rare]] = True
        return found

    def with_oov_buckets(self) -> TableEncoder:
        """With a rare bucket for each category, even one that no row will train."""
        plain = {id(p) for _, p in self._singles if p.part != "exact" and not p.buckets}
        parts = [msgspec.structs.replace(p, rare=True) if id(p) in plain else p for p in self.parts]
        return msgspec.structs.replace(self, parts=parts)

    def check(self) -> None:
        """Validate a deserialised encoder; raise InputError if it is inconsistent."""
        knots = [np.array(part.knots) for part in self._curves]
        sound = [
            in_id_order(self.parts) == self.parts and set(self.needed) <= set(self.inputs),
            not self.dense or len(self._numbers) == len(self.parts),
            {part.column for part in self._curves} <= {part.column for part in self._numbers},
            all(len(k) > 1 and (np.diff(k) > 0).all() for k in knots),
            all(part.scale for part in self._numbers),
            all(len(v.centre) == len(v.scale) > 0 and all(v.scale) for _, v in self._vectors),
            all(part.part != "words" for _, part in self._singles),
            all(len(c) == len(side.keys) for side in self.sides for c in side.columns.values()),
        ]
        if not all(sound):
            raise InputError("the encoder's parts do not match")

    def feature_names(self) -> list[str]:
        return [name for part in self.parts for name in part.names()] or ["(none)"]

    def describe(self) -> list[tuple[str, str]]:
        """Each column's name and its type, in words."""
        found = {name: f"dropped: {reason}" for name, reason in self.dropped.items()}
        by_column: dict[str, list[Part]] = {name: [] for name in self.columns}
        for part in self.parts:
            by_column[part.column].append(part)
        for name, parts in by_column.items():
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
        table, unseen = joined(self.aligned(table), self.sides)
        numbers, singles, sets = self._numbers, self._singles, self._sets
        width = self._block.width + sum(part.size for _, part in self._vectors)
        shape = len(table), width + len(singles)
        ids = np.empty(shape, np.int32)
        values = np.ones(shape, np.float32) if width else None
        if values is not None:
            if numbers:
                self._encode_numbers(table, ids, values)
            self._encode_vectors(table, ids, values)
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
                values[:, width:] = local.T >= 0
                np.maximum(local, 0, out=local)
            np.add(local.T, self._single_offsets, out=ids[:, width:])
        if not sets and shape[1]:
            return Encoded(Rows(ids, values, None, self.features, self.fields), unseen)
        x = np.ones(ids.size, np.float32) if values is None else values.ravel()
        blocks = [(ids.ravel(), x, np.full(len(table), shape[1]))]
        for offset, part in sets:
            members, lengths, unseen[part.column] = part.encode_sets(table)
            blocks.append((members + offset, np.repeat(lengths, lengths) ** -0.5, lengths))
        return Encoded(Rows(*side_by_side(blocks), self.features, self.fields), unseen)

    def grown(self, table: Table, sides: Sequence[Side] = ()) -> tuple[TableEncoder, np.ndarray]:
        """With the new levels of `table`; and for each feature the old one that it copies, or −1.

        A new level copies the rare bucket that stood for it, so no prediction changes.
        """
        newer = {(side.key, *side.columns): side for side in sides}
        updated = [s.updated(newer.get((s.key, *s.columns), s)) for s in self.sides]
        table, _ = joined(self.aligned(table), updated)
        parts, origins = [], []
        for offset, part in zip(self.offsets, self.parts, strict=True):
            new = part
            if isinstance(part, Category):
                new = part.grown(table, self.min_count)
            source = offset if isinstance(part, Category) and part.rare else -1
            parts.append(new)
            origins += [offset + np.arange(part.size), np.full(new.size - part.size, source)]
        grown = msgspec.structs.replace(self, parts=parts, sides=updated)
        return grown, np.concatenate(origins or [np.zeros(1, int)])

    def only(
        self, columns: Collection[str], without: Part | None = None
    ) -> Callable[[Table], Encoded]:
        """Encodes only these columns, with their usual ids. A table then needs only their keys."""
        key = frozenset(columns), id(without)
        encode = self._partial_encoders.get(key) or self._partial_encoder(key[0], without)
        if len(self._partial_encoders) < MAX_PARTIAL_ENCODERS:
            self._partial_encoders[key] = encode
        return encode

    @cached_property
    def _partial_encoders(self) -> dict[Any, Callable[[Table], Encoded]]:
        return {}

    def _partial_encoder(
        self, wanted: frozenset[str], without: Part | None
    ) -> Callable[[Table], Encoded]:
        chosen = np.array([p.column in wanted and p is not without for p in self.parts] + [False])
        parts = [part for part, is_chosen in zip(self.parts, chosen, strict=False) if is_chosen]
        sides = [side for side in self.sides if wanted.intersection(side.columns)]
        ids = np.flatnonzero(chosen[self.groups]).astype(np.int32)
        inner = TableEncoder(["(any)"], parts, {}, sides)
        # A reference to `self` in the closure would be a cycle, and delay freeing the encoder.
        features, fields = self.features, self.fields

        def encode(table: Table) -> Encoded:
            rows, unseen = inner.encode(
                replace(table, positional=False) if table.positional else table
            )
            usual = Rows(ids.take(rows.ids), rows.values, rows.starts, features, fields)
            return Encoded(usual, unseen)

        return encode

    def through(self, key: str) -> list[str]:
        """The columns that side tables join on `key`."""
        return [name for side in self.sides if side.key == key for name in side.columns]

    def aligned(self, table: Table) -> Table:
        """The table under training's names. Columns go by position only where one side has none."""
        if table.names == self.inputs:
            return table
        named = not table.positional or (table.labelled and all(n in table for n in self.inputs))
        if named and not (
            self._is_unnamed and not table.text and not any(map(str.isdecimal, table.names))
        ):
            return table
        if len(table.names) == len(self.inputs) and not table.text:
            return table.renamed(self.inputs)
        if table.positional:
            raise InputError(
                f"{table.source} has {len(table.names)} columns without names, but the model "
                f"expects {len(self.inputs)}: {', '.join(self.inputs)[:300]}"
                + "; data.names names them"
                * table.text
            )
        return table

    @cached_property
    def _is_unnamed(self) -> bool:
        """The inputs are positions, among which the target and the weight may have stood."""
        numbers = [int(name) if name.isdecimal() else -1 for name in self.inputs]
        return numbers == sorted(numbers) and all(0 <= n < len(numbers) + 2 for n in numbers)

    def _encode_numbers(self, table: Table, ids: np.ndarray, values: np.ndarray) -> None:
        x = table.matrix
        with np.errstate(over="ignore", invalid="ignore"):
            if x is None or table.names != self.inputs or np.isinf(x).any():
                columns = [table[part.column] for part in self._numbers]
                pairs = list(zip(columns, self._numbers, strict=True))
                if all(4 * len(column.values) < len(column) for column in columns):
                    distinct = [read_distinct_numbers(column, p.format) for column, p in pairs]
                    return self._block.encode_coded(
                        distinct, [c.codes for c in columns], ids, values
                    )
                x = np.array([read_numbers(column, part.format) for column, part in pairs]).T
            elif self._positions is not None:
                x = x.take(self._positions, 1)
            self._block.encode(x, ids, values)

    def _encode_vectors(self, table: Table, ids: np.ndarray, values: np.ndarray) -> None:
        first = self._block.width
        for offset, part in self._vectors:
            entries = slice(first, first + part.size)
            ids[:, entries] = np.arange(offset, offset + part.size)[None]
            part.encode(table[part.column], values[:, entries])
            first += part.size

    @cached_property
    def _vectors(self) -> list[tuple[int, Vector]]:
        pairs = zip(self.offsets, self.parts, strict=True)
        return [(offset, part) for offset, part in pairs if isinstance(part, Vector)]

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
        position = {name: i for i, name in enumerate(self.inputs)}
        return None if columns == self.inputs else np.array([position[name] for name in columns])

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


def side_by_side(blocks: list[tuple[Any, Any, np.ndarray]]) -> tuple[Any, Any, np.ndarray]:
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
