"""What a trained model is asked about, read as its training data was. Every method reads so."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fmjax.blocks import WithContext
from fmjax.config import DataConfig
from fmjax.data.crosses import with_crosses
from fmjax.data.encoder import TableEncoder
from fmjax.data.encoding import as_sparse, encode
from fmjax.data.examples import Examples
from fmjax.data.interactions import interactions
from fmjax.data.schema import Schema
from fmjax.data.totals import example_parts
from fmjax.data.vectors import Vector
from fmjax.fitted.record import Record
from fmjax.io.concatenate import join_sources
from fmjax.io.frames import as_table
from fmjax.io.layout import Expected
from fmjax.io.sources import as_source, is_path, read_parts
from fmjax.io.table import Column, Source, Sparse, Table, fold, positions

MAX_LAYOUTS = 64  # of requests, whose encoders are kept
MAX_UNCODED = 2000  # candidates; for fewer, finding the distinct ones costs more than it saves
MIN_BLOCKED_ROWS = 2000  # fewer are scored sooner written out


class Request(NamedTuple):
    """Encoded rows, for a predictor.

    Attributes:
        x: the rows; for a model that normalises them, with each one's Σx².
        unseen: if they were counted, each column's number of rows with an unseen value.
        offsets: what is added to each row's raw score, if the model has an offset.
    """

    x: Any
    unseen: dict[str, int]
    offsets: np.ndarray | None


class RequestReader:
    """The half of `Fitted` that turns raw input into encoded rows."""

    def __init__(self, record: Record, reading: dict[str, Any]) -> None:
        self.record, self.reading = record, reading
        self.config, self.encoder, self.target = record.config, record.encoder, record.target
        self.schema = Schema(self.encoder, self.target)
        self.crosses = (self.config.model.buckets or 1) if self.config.model.name == "poly2" else 0
        self._encoders: dict[Any, tuple[Any, Any] | None] = {}  # by the keys of a request

    def encoded(self, X: Any, count: bool = False, blocked: bool = True) -> Request:
        source = self.source(X)
        blocked &= self.record.posterior is not None and len(source) >= MIN_BLOCKED_ROWS
        x: Any
        x, unseen = encode(self.encoder, source, count, blocked)
        x = with_crosses(x, self.crosses) if self.crosses else x
        if self.record.normalized:  # xLearn also counts the ids that the model lacks
            rows = as_sparse(source).rows
            owners = np.repeat(np.arange(len(rows)), rows.lengths)
            x = x, np.bincount(owners, rows.flat_values.astype(np.float64) ** 2, len(rows))
        return Request(x, unseen, self.schema.offsets(source))

    def encoded_once(self, X: Any, apart: bool) -> Request:
        """As `encoded`. The single values of a dict that also has lists are encoded only once.

        Args:
            apart: the rows may be `WithContext`, so that those are also summed only once.
        """
        if not (many := self._lists_among_singles(X)):
            return self.encoded(X)
        table = self._repeating(X, many)
        if not apart or not len(table):
            return self.encoded(table)
        if (names := (tuple(X), tuple(many))) not in self._encoders:
            if len(self._encoders) > MAX_LAYOUTS:
                self._encoders = {}
            self._encoders[names] = self._split_encoder(table, set(map(str, many)))
        if not (halves := self._encoders.get(names)):
            return self.encoded(table)
        cells = list(X.values())
        context = Table(table.names, 1, lambda i: Column("", [cells[i]]))
        x = WithContext(halves[0](self.stated(table)).x, halves[1](self.stated(context)).x)
        return Request(x, {}, self.schema.offsets(self.stated(table)))

    def _split_encoder(self, table: Table, many: set[str]) -> tuple[Any, Any] | None:
        """Encoders of (the columns that vary, the others); None if the two depend on each other."""
        encoder: Any = self.encoder
        of_sides = [name for side in encoder.sides for name in side.columns]
        if (
            encoder.dense
            or encoder.aligned(table) is not table
            or any(n in table for n in of_sides)
        ):
            return None
        keys = [name for name in encoder.needed if table.resolve(name) in many]
        varying = {*keys, *(name for key in keys for name in encoder.through(key))}
        halves = varying.intersection(encoder.columns), set(encoder.columns) - varying
        return (encoder.only(halves[0]), encoder.only(halves[1])) if all(halves) else None

    def broadcast(self, X: Any) -> Any:
        """A dict with each single value repeated beside the lists of values in other columns.

        In a multi-valued or vector column, one list is a single value.
        """
        if not (many := self._lists_among_singles(X)):
            return X
        rows = len(X[many[0]])
        return {name: cells if name in many else [cells] * rows for name, cells in X.items()}

    def _lists_among_singles(self, X: Any) -> list[Any]:
        """The keys of a dict that hold several rows, if others hold one. The first is a model's."""
        if not (isinstance(X, Mapping) and isinstance(self.encoder, TableEncoder)):
            return []
        lists = [name for name, cells in X.items() if _is_list(cells)]
        if len(lists) == len(X) and not any(self._is_one_cell(name, X[name]) for name in lists):
            return []
        many = [name for name in lists if self.is_many(name, X[name])]
        needed = [name for name in many if fold(str(name)) in self._folded_names[0]]
        return needed and list(dict.fromkeys(needed + many))

    def _is_one_cell(self, column: Any, cells: Any) -> bool:
        """Whether a sequence cannot be a column: it is a set of members, or a vector of numbers."""
        part = self._folded_names[1].get(fold(str(column)))
        if isinstance(part, Vector):
            return len(cells) == len(part.centre) and all(isinstance(x, Real) for x in cells)
        return part is not None and isinstance(cells, set | frozenset)

    def _repeating(self, X: Mapping[Any, Any], many: list[Any]) -> Table:
        """The table of `broadcast`, in which a single value is read once."""
        lists, keys = as_table({name: X[name] for name in many}), list(X)

        def load(i: int) -> Column:
            cells = X[keys[i]]
            if keys[i] in many and type(cells) is list and len(cells) <= MAX_UNCODED:
                return Column("", cells)
            if keys[i] in many:
                return lists.load(many.index(keys[i]))
            return Column("", [cells] * bool(len(lists)), np.zeros(len(lists), np.int32))

        return Table(list(map(str, keys)), len(lists), load)

    def is_many(self, column: Any, value: Any) -> bool:
        """Whether `value` holds the cells of several rows of this column."""
        if _is_list(value) and fold(str(column)) in self._folded_names[1]:
            return any(map(_is_list, value))
        return _is_list(value)

    @cached_property
    def _folded_names(self) -> tuple[set[str], dict[str, Any]]:
        """(the columns that the model reads, the parts of those whose cells are lists)."""
        assert isinstance(self.encoder, TableEncoder)
        lists = [
            p for p in self.encoder.parts if isinstance(p, Vector) or getattr(p, "delimiter", None)
        ]
        needed = [*self.encoder.needed, self.target.offset_column or ""]
        return set(map(fold, needed)), {fold(part.column): part for part in lists}

    def source(self, X: Any) -> Source:
        """`X` as a table or sparse rows."""
        return (
            join_sources(list(self.sources(X, whole=True)))
            if is_path(X)
            else self.stated(as_source(self.broadcast(X)))
        )

    def sources(self, X: Any, whole: bool = False) -> Iterator[Source]:
        """Every row of `X`, in parts that fit in memory. A file is read as in training."""
        parts = (
            read_parts(X, *self._file_options, whole)
            if is_path(X)
            else [as_source(self.broadcast(X))]
        )
        return map(self.stated, parts)

    def example_sources(self, X: Any, whole: bool = False) -> Iterator[Source]:
        """As `sources`, without a file's empty rows and totals."""
        if not is_path(X):
            return self.sources(X)
        reading, expected = self._file_options
        return map(self.stated, example_parts(X, reading, lambda: expected, whole))

    def stated(self, source: Source) -> Source:
        """With the decimal mark and date format that `with_reading` was given."""
        if not (self.reading and isinstance(source, Table)):
            return source
        return source.stating(self.reading.get("decimal"), self.reading.get("date_format"))

    @cached_property
    def _file_options(self) -> tuple[DataConfig, Expected]:
        """A file without a header has the training file's columns, with or without the target."""
        encoder, data, width = self.encoder, self.config.data, self.record.headerless
        if not isinstance(encoder, TableEncoder):
            encoding = self.reading.get("encoding", data.encoding)
            return DataConfig(encoding=encoding), Expected(buckets=encoder.buckets)
        if data.names and data.header is False:  # a row that holds those names is still a header
            data = msgspec.structs.replace(data, header=None)
        optional = [self.target.column, str(data.weight)]
        expected = Expected(
            [*encoder.needed, *filter(None, [self.target.offset_column])],
            optional,
            positions(width) if width else None,
            literal=True,
        )
        return msgspec.structs.replace(data, **self.reading), expected

    def examples(self, source: Source) -> Examples:
        """The rows of `source` with their own targets, and weights if it has them."""
        if self.target.task == "ranking":
            return interactions(source, self.config.data, training=False)
        weight = self.config.data.weight
        if isinstance(source, Sparse) or weight is None or str(weight) not in source:
            weight = None
        return Examples.within(source, self.target.column, weight, self.config.data.decimal)


def _is_list(value: Any) -> bool:
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return sized and not isinstance(value, str | bytes)
