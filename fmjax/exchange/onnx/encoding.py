"""A model's encoder as nodes of a graph: from the inputs to `Entries`."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from fmjax.data.categories import DATE_PARTS, Category
from fmjax.data.encoder import TableEncoder
from fmjax.data.numbers import CLIP, Curve, Number, Numbers
from fmjax.data.sides import Side
from fmjax.data.sparse import SparseEncoder
from fmjax.data.vectors import Vector, damping
from fmjax.exchange.onnx.dates import date_ids
from fmjax.exchange.onnx.entries import USUAL_MOST, Entries, csr_rows, sorted_with_repeats
from fmjax.exchange.onnx.graph import DOUBLE, FLOAT, INTEGER, TEXT, Graph, Value
from fmjax.exchange.onnx.inputs import UNSEEN, Inputs, Lookup
from fmjax.io.cells import READ_AS_NAN, tokens
from fmjax.io.table import Column, Table
from fmjax.rows import Rows

# What `fmjax.data.members.words` would change: capitals, punctuation, or ideographs in a run.
_NOT_A_WORD = (
    r".*[^\p{Ll}\p{Lo}\p{Lm}\p{N}_\x{300}-\x{36f}\x{900}-\x{e4e}].*|.*[ßς].*"
    r"|.+[\x{3040}-\x{30ff}\x{3400}-\x{9fff}].*|.*[\x{3040}-\x{30ff}\x{3400}-\x{9fff}].+"
)


class TableGraph:
    """Encodes the columns of a table. `without` are columns that it leaves out."""

    def __init__(self, graph: Graph, encoder: TableEncoder, without: Collection[str] = ()) -> None:
        self._graph, self._encoder = graph, encoder
        self._sides = [side for side in encoder.sides if side.key not in without]
        skipped = {*without, *(name for side in encoder.sides for name in side.columns)}
        pairs = zip(encoder.offsets.tolist(), encoder.parts, strict=True)
        self._parts = [(first, part) for first, part in pairs if part.column not in skipped]
        numeric = (part.column for _, part in self._parts if _is_given_as_number(part))
        self.inputs = Inputs(graph, numeric)

    def own_entries(self) -> list[Entries]:
        """Those of the columns that the request itself holds."""
        blocks = self._numbers() if self._of_type(Number) else []
        blocks += [self._vector(*each) for each in self._of_type(Vector)]
        categories = self._of_type(Category)
        blocks += self._categories([(first, p) for first, p in categories if not p.delimiter])
        return blocks + [self._members(first, p) for first, p in categories if p.delimiter]

    def side_rows(self) -> list[tuple[Value, Rows]]:
        """For each side table: (each request row's number in it, its encoded rows).

        The last of those is for a key that the table lacks.
        """
        used = [side for side in self._sides if set(side.columns) & set(self._encoder.columns)]
        return list(map(self._side, used))

    def gathered(self, at: Value, rows: Rows) -> Entries:
        """The entries of the encoded rows `at`."""
        graph, fields = self._graph, rows.column_fields()
        if fields is not None:
            ids, values = (graph.take(array, at) for array in rows.padded())
            return Entries.fixed(ids.astype(INTEGER), values, fields)
        starts = np.append(0, np.cumsum(rows.lengths))
        ids, values = csr_rows(graph, starts, at, rows.ids.ravel(), rows.flat_values)
        return Entries(ids, values, None, int(rows.lengths.max()))

    def _of_type(self, kind: type) -> list[tuple[int, Any]]:
        return [(first, part) for first, part in self._parts if isinstance(part, kind)]

    def _fields(self, firsts: Any) -> np.ndarray:
        return self._encoder.fields[np.asarray(firsts, int)]

    def _scaled(self, x: Value, centre: Any, scale: Any, bound: float, name: str) -> Value:
        graph = self._graph
        graph.refuse(graph.op("IsInf", x), f"{name} is infinite")
        scaled = graph.where(graph.op("IsNaN", x), 0, (x - centre) / scale)
        return scaled.clip(-bound, bound).astype(FLOAT)

    def _numbers(self) -> list[Entries]:
        graph, (firsts, numbers) = self._graph, zip(*self._of_type(Number), strict=True)
        x = graph.stack([self.inputs.get(number.column, "number") for number in numbers])
        centre, scale = np.array([(number.centre, number.scale) for number in numbers]).T
        values = self._scaled(x, centre, scale, CLIP, "a number")
        blocks = [Entries.fixed(graph.filled(x, firsts), values, self._fields(firsts))]
        if not self._of_type(Curve):
            return blocks

        firsts, curves = zip(*self._of_type(Curve), strict=True)
        spans = Numbers(numbers, curves).spans
        counts = np.diff(spans.bounds)
        shifts = np.array(firsts) - spans.ids[spans.bounds[:-1], 0]  # other curves may lie between
        ids = spans.ids + np.repeat(shifts, counts)[:, None]
        starts = np.full((len(curves), counts.max()), np.nan)
        starts[np.arange(counts.max())[None] < counts[:, None]] = spans.starts
        x = graph.take(x, spans.columns, 1) if len(curves) < len(numbers) else x
        is_missing = graph.op("IsNaN", x)
        passed = graph.where(is_missing, np.inf, x).expand_dims(2) >= starts
        span = passed.astype(INTEGER).sum(2) + (spans.bounds[:-1] - 1)
        t = (x - graph.take(spans.origin, span)) * graph.take(spans.slope, span)
        t = graph.where(is_missing, 0, t).clip(0, 1)
        values = graph.concatenate([graph.take(spans.total, span) - t, t], 1).astype(FLOAT)
        both = graph.concatenate([graph.take(each, span) for each in ids.T], 1)
        return [*blocks, Entries.fixed(both, values, self._fields(firsts * 2))]

    def _vector(self, first: int, part: Vector) -> Entries:
        graph, length = self._graph, len(part.centre)
        described = DOUBLE, ["rows", length], "a vector; NaN for what is missing"
        x = self.inputs.get(part.column, "vector", described)
        values = self._scaled(x, part.centre, part.scale, CLIP / damping(length), part.column)
        if part.missing:
            is_absent = graph.op("ReduceMin", graph.op("IsNaN", x).astype(FLOAT), [1])
            values = graph.concatenate([values, is_absent], 1)
        ids = first + np.arange(part.size)
        return Entries.fixed(graph.filled(x, ids), values, self._fields(ids))

    def _categories(self, parts: list[tuple[int, Category]]) -> list[Entries]:
        texts, others, blocks = {}, {}, []
        for first, part in parts:
            lookup = category_lookup(part, first)
            if part.buckets:
                others[first] = self._hashed(self.inputs.get(part.column, "crc32"), first, part)
            elif part.part in DATE_PARTS:
                others[first] = date_ids(self.inputs, lookup, part.part)
            elif self.inputs.is_numeric(lookup):
                others[first] = self.inputs.number_ids(lookup)
            else:
                texts[first] = lookup
        if others:
            blocks.append(self._graph.stack(list(others.values())))
        if texts:
            blocks.append(self.inputs.columns_ids(list(texts.values())))
        if not blocks:
            return []
        firsts = [*others, *texts]
        found = Entries.of_ids(self._graph.concatenate(blocks, 1), self._fields(firsts))
        return [found._replace(ids=self._graph.op("Max", found.ids, firsts))]  # keeps its place

    def _hashed(self, checksums: Value, first: int, part: Category) -> Value:
        if not part.delimiter:
            self._graph.refuse(checksums < 0, f"{part.column}: a CRC-32 must be unsigned")
        return checksums % part.size + first

    def _members(self, first: int, part: Category) -> Entries:
        graph, inputs, name = self._graph, self.inputs, part.column
        shape, lookup = ["rows", f"members of {name}"], category_lookup(part, first)
        if part.buckets:
            form = "the CRC-32 of each member in UTF-8; padded with -1"
            checksums = inputs.get(name, "crc32", (INTEGER, shape, form))
            graph.refuse(checksums < -1, f"{name}: a CRC-32 must be unsigned")
            ids = graph.where(checksums < 0, -1, self._hashed(checksums, first, part))
        elif part.part == "words":
            pieces = self._pieces(part, "words in lower case, with only spaces between them")
            table = lookup.table([*part.levels, ""])
            cause = f"{name}: the text must be words in lower case, without punctuation"
            found = graph.look_up(pieces, table, UNSEEN)
            ids = inputs.known_or_default(found, pieces, lookup.default, _NOT_A_WORD, cause)
        elif any(str(part.delimiter) in level for level in part.levels):
            form = "a text for each member; padded with empty text"
            ids = inputs.text_ids(inputs.get(name, "members", (TEXT, shape, form)), lookup)
        else:
            form = f"members with {part.delimiter!r} between them; empty if none"
            ids = inputs.text_ids(self._pieces(part, form), lookup)
        ids, is_repeat = sorted_with_repeats(ids)
        ids = graph.where(is_repeat, -1, ids)
        is_real = (ids >= 0).astype(DOUBLE)
        counts = graph.op("Max", is_real.sum(1, keepdims=True), np.float64(1))
        values = (is_real / graph.op("Sqrt", counts)).astype(FLOAT)
        return Entries(ids, values, None, min(part.size, USUAL_MOST))

    def _pieces(self, part: Category, form: str) -> Value:
        graph, inputs = self._graph, self.inputs
        texts = inputs.trimmed(inputs.get(part.column, "members", (TEXT, ["rows"], form)))
        if part.rules > 1:
            texts = graph.where(inputs.is_among(texts, READ_AS_NAN), "", texts)
        bracketed = graph.op("RegexFullMatch", texts, pattern=r"(?s)\[.*\]|\(.*\)|\{.*\}|set\(\)")
        graph.refuse(bracketed, f"{part.column}: give {form}, and no brackets")
        return inputs.split(inputs.with_spare_row([texts], "x"), str(part.delimiter)).slice(
            0, 0, -1
        )

    def _side(self, side: Side) -> tuple[Value, Rows]:
        keys = Column(side.key, [*side.keys, "\0"])  # no table has the last
        table = Table([side.key], len(keys), lambda _: keys, text=True)
        lookup = Lookup(side.key, side.keys, partial(_ids_by, side.rows, side.key), len(side.keys))
        is_date = any(
            p.column == side.key and p.part in DATE_PARTS for _, p in self._of_type(Category)
        )
        is_iso = is_date and all(key[4:5] == key[7:8] == "-" for key in side.keys)
        at = self.inputs.ids(lookup, "date" if is_iso else "text")
        return at, self._encoder.only(side.columns)(table).x


def _is_given_as_number(part: Any) -> bool:
    """Fractions have too many spellings, even if they are the levels of a category."""
    if isinstance(part, Category):
        return part.value_type == "float" and any("." in level for level in part.levels)
    return isinstance(part, Number)


def category_lookup(part: Category, first: int) -> Lookup:
    """Gives global ids, and −1 for a value or member without a feature."""
    default = first if part.rare else -1

    def ids(column: Column) -> np.ndarray:
        if not part.delimiter:
            local = _ids_by(part.encode, part.column, column)[0]
            return np.where(local < 0, -1, first + local.astype(INTEGER))
        members = tokens(column.values)
        local = part.ids(members).astype(INTEGER)
        return np.where(list(map(bool, members)), np.where(local < 0, default, first + local), -1)

    return Lookup(part.column, part.levels, ids, default)


def _ids_by(encode: Any, name: str, column: Column) -> Any:
    return encode(Table([name], len(column), lambda _: column))


def sparse_entries(graph: Graph, encoder: SparseEncoder) -> tuple[Entries, Value]:
    """(the entries, the values as they were given). An id past the model's is left out."""
    shape = ["rows", "entries"]
    ids = graph.input("ids", INTEGER, shape, "each row's distinct feature ids")
    given = graph.input("values", FLOAT, shape, "their values; 0 is padding")
    graph.refuse(~(graph.op("Abs", given) < np.inf), "a value is not finite")
    is_padding = given.equals(0)
    graph.refuse((ids < 0) & ~is_padding, "an id is negative")
    ids = graph.where(is_padding, -1, ids)
    ordered, is_repeat = sorted_with_repeats(ids)
    graph.refuse(is_repeat & (ordered >= 0), "an id is twice in a row; add up its values")
    is_unknown = ids >= encoder.features
    ids, values = graph.where(is_unknown, -1, ids), graph.where(is_unknown, 0, given)
    if encoder.scale is not None:
        values = values * graph.take(encoder.scale, ids)
    return Entries(ids, values, None, max(2 * USUAL_MOST, len(encoder.columns))), given
