"""What a trained model is asked about, read as its training data was. Every method reads so."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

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
from fmjax.io.layout import Expected
from fmjax.io.sources import as_source, is_path, read_parts
from fmjax.io.table import Source, Sparse, Table, fold, positions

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

    def broadcast(self, X: Any) -> Any:
        """A dict with each single value repeated beside the lists of values in other columns.

        In a multi-valued or vector column, one list is a single value.
        """
        if not (isinstance(X, Mapping) and isinstance(self.encoder, TableEncoder)):
            return X
        if len({_is_list(cells) for cells in X.values()}) < 2:
            return X
        many = {name: cells for name, cells in X.items() if self.is_many(name, cells)}
        needed = self._folded_names[0]
        rows = [len(cells) for name, cells in many.items() if fold(str(name)) in needed]
        return {n: v if n in many else [v] * rows[0] for n, v in X.items()} if rows else X

    def is_many(self, column: Any, value: Any) -> bool:
        """Whether `value` holds the cells of several rows of this column."""
        if _is_list(value) and fold(str(column)) in self._folded_names[1]:
            return any(map(_is_list, value))
        return _is_list(value)

    @cached_property
    def _folded_names(self) -> tuple[set[str], set[str]]:
        """(the columns that the model reads, those of them whose cells are lists)."""
        assert isinstance(self.encoder, TableEncoder)
        lists = [
            p for p in self.encoder.parts if isinstance(p, Vector) or getattr(p, "delimiter", None)
        ]
        needed = [*self.encoder.needed, self.target.offset_column or ""]
        return set(map(fold, needed)), {fold(part.column) for part in lists}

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
