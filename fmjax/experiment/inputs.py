"""Read the files that a config names."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from fmjax.config import DataConfig
from fmjax.data.examples import Examples, held_out
from fmjax.data.interactions import interactions
from fmjax.data.kinds import KINDS
from fmjax.data.sampling import concatenate
from fmjax.data.sides import Side
from fmjax.data.sources import Source, files, read, stream
from fmjax.data.table import Table
from fmjax.errors import InputError
from fmjax.files import content_hash
from fmjax.fitted.model import Fitted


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
        self.headerless: int | None = None
        self._pending: Iterator[Source] | None = self._sources(data.train)
        self._first: Source = next(self._pending)
        self._target, self._weight = data.target, data.weight
        if isinstance(first := self._first, Table):  # positions are those of the training file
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
                self.headerless = len(first.names)
                self.data = msgspec.structs.replace(data, header=False)

    def chunks(self, path: str) -> Iterator[Examples]:
        """A file at a time, or a part of one if the reader is `streamed`."""
        sources, count = self._sources(path), 0
        if path == self.data.train and self._pending is not None:
            sources, self._pending = self._pending, None
            if len(self._first):
                count += 1
                yield self._examples(self._first, path)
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
            table = read(
                join.path, join, [str(join.key if join.side_key is None else join.side_key)], None
            )
            if not (isinstance(self._first, Table) and isinstance(table, Table)):
                raise InputError(f"{join.path}: only tables can be joined")
            taken = [*self._first.names, *(name for side in sides for name in side.columns)]
            key = self._first.resolve(join.key)
            prefix = Path(join.path).name
            sides.append(Side.of(table, key, join.side_key, join.columns, taken, prefix))
        return sides

    def _sources(self, path: str) -> Iterator[Source]:
        """A generator, so that `self.data` is read as each file is reached."""
        named = self.data.target, self.data.weight, self.data.user, self.data.item
        wanted = [str(name) for name in named if name is not None]
        for file in files(path):
            if self._start:
                yield from self._start.sources(file, self.data, whole=True)
            else:
                yield from stream(
                    file, self.data, wanted, self.data.hash_buckets, not self._streamed
                )

    def _examples(self, source: Source, path: str) -> Examples:
        first, weight = self._first, self._weight
        if type(source) is not type(first):
            raise InputError(f"{source.source} and {first.source} are not of one format")
        if isinstance(source, Table):
            if self.headerless and len(source.names) != self.headerless:
                raise InputError(f"{source.source} has other columns than {first.source}")
            weight = weight if path == self.data.train or str(weight) in source else None
        if self.data.task == "ranking":
            return interactions(source, self.data, training=path == self.data.train)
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


def fingerprint(data: DataConfig) -> str:
    """A short hash of the content of the files."""
    names = [data.train, data.validation, data.test, data.groups, *(j.path for j in data.join)]
    return content_hash(file for name in names if name for file in files(name))
