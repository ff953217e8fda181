"""Read the files that a config names."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fmjax.config import DataConfig, Join
from fmjax.data.column_types import KINDS
from fmjax.data.examples import Examples, concatenate
from fmjax.data.interactions import interactions
from fmjax.data.sides import Side
from fmjax.data.splits import held_out
from fmjax.data.totals import example_parts
from fmjax.errors import InputError
from fmjax.files import content_hash
from fmjax.fitted.model import Fitted
from fmjax.io.layout import Expected
from fmjax.io.locations import files
from fmjax.io.sources import read
from fmjax.io.table import Column, Source, Table, fold


class Inputs(NamedTuple):
    """`headerless` is the number of columns of a training file without a header."""

    train: Examples
    validation: Examples | None
    test: Examples | None
    sides: list[Side]
    headerless: int | None


class Reader:
    """Reads every file as the start of the training file shows them to be laid out."""

    def __init__(
        self, data: DataConfig, start: Fitted | None = None, streamed: bool = False
    ) -> None:
        if not data.train:
            raise InputError("data.train is not set: it names the file to train on")
        if data.test and data.test_fraction:
            raise InputError("give data.test or data.test_fraction, not both")
        self.data, self._start, self._streamed = data, start, streamed
        self._headerless: list[str] | None = None
        rest = self._sources(data.train)
        first = next(rest)
        self._pending: Iterator[Source] | None = chain([first], rest)
        self._first: Source = first.take(np.zeros(0, int))  # its columns, without its memory
        self._target, self._weight = data.target, data.weight
        if isinstance(first, Table):  # positions are those of the training file
            self._first = Table(first.names, 0, _no_rows, first.source, first.positional)
            if data.task != "ranking":
                self._target, self._weight = (
                    n if n is None else first.resolve(n) for n in (data.target, data.weight)
                )
            for key in ("columns", *KINDS):
                if self._target in [
                    first.resolve(n) for n in getattr(data, key) or () if str(n) in first
                ]:
                    raise InputError(
                        f"data.{key} lists the target, {self._target}; data.task sets its kind"
                    )
            if first.positional:
                self._headerless = first.names

    @property
    def headerless(self) -> int | None:
        return len(self._headerless) if self._headerless else None

    def chunks(self, path: str) -> Iterator[Examples]:
        """A file at a time, or a part of one if the reader is `streamed`."""
        sources, count = self._sources(path), 0
        if path == self.data.train and self._pending is not None:
            sources, self._pending = self._pending, None
        for source in filter(len, sources):
            count += 1
            yield self._examples(source, path)
        if not count:
            raise InputError(f"{path} has no rows")

    def whole(self, path: str) -> Examples:
        return concatenate(list(self.chunks(path)))

    def sides(self) -> list[Side]:
        sides: list[Side] = []
        for join in self.data.join:
            table = _read_side_table(join)
            if not (isinstance(self._first, Table) and isinstance(table, Table)):
                raise InputError(f"{join.path}: only tables can be joined")
            taken = [*self._first.names, *(name for side in sides for name in side.columns)]
            key = self._first.resolve(join.key)
            prefix = Path(join.path).name
            sides.append(Side.of(table, key, join.side_key, join.columns, taken, prefix))
        return sides

    def _sources(self, path: str) -> Iterator[Source]:
        if self._start:
            return self._start.example_sources(path, whole=True)
        named = self.data.target, self.data.weight, self.data.user, self.data.item

        def expected() -> Expected:  # the first file shows whether the others have a header
            wanted = [str(name) for name in named if name is not None]
            return Expected(wanted, (), self._headerless, self.data.hash_buckets)

        return example_parts(path, self.data, expected, not self._streamed)

    def _examples(self, source: Source, path: str) -> Examples:
        first, weight, training = self._first, self._weight, path == self.data.train
        if type(source) is not type(first):
            raise InputError(f"{source.source} and {first.source} are not of one format")
        if isinstance(source, Table) and isinstance(first, Table):
            if training and self.data.columns is None and source.names != first.names:
                for name in set(map(fold, source.names)) - set(map(fold, first.names)):
                    raise InputError(
                        f"{source.source} has a column {name} that {first.source} lacks; "
                        "list those to train on in data.columns"
                    )
            weight = weight if training or str(weight) in source else None
        if self.data.task == "ranking":
            return interactions(source, self.data, training)
        return Examples.within(source, self._target, weight, self.data.decimal)


def read_inputs(data: DataConfig, start: Fitted | None = None) -> Inputs:
    reader = Reader(data, start)
    train = reader.whole(data.train)
    validation, test = (reader.whole(p) if p else None for p in (data.validation, data.test))
    if data.test_fraction or (data.split == "last" and test is None):
        mask = held_out(train.x, data.test_fraction, data, 0)
        if mask.all() or not mask.any():
            raise InputError(f"{data.train} has too few rows to split off a test set")
        train, test = train.take(np.flatnonzero(~mask)), train.take(np.flatnonzero(mask))
    return Inputs(train, validation, test, reader.sides(), reader.headerless)


def data_names(data: DataConfig) -> list[str]:
    """The paths, globs and folders of all the data that a config reads."""
    names = [data.train, data.validation, data.test, data.groups, *(j.path for j in data.join)]
    return [name for name in names if name]


def fingerprint(data: DataConfig) -> str:
    """A short hash of the content of the files, and of the columns that their folders add."""
    listed = [file for name in data_names(data) for file in files(name)]
    partitions = repr([file.partition for file in listed]) * any(f.partition for f in listed)
    return content_hash((file.path for file in listed), partitions)


def _read_side_table(join: Join) -> Source:
    try:
        return read(
            join.path, join, Expected([str(join.key if join.side_key is None else join.side_key)])
        )
    except InputError as error:  # a side table has its own keys for reading
        message = re.sub(
            r"data\.(separator|encoding|header|names|quote)\b",
            r"its [[data.join]]'s \1",
            str(error),
        )
        raise InputError(message) from None


def _no_rows(position: int) -> Column:
    return Column("", [])
