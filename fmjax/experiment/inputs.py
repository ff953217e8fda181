"""Read the files that a config names."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from fmjax.config import DataConfig, Join
from fmjax.data import bundled
from fmjax.data.examples import Examples, held_out
from fmjax.data.kinds import KINDS
from fmjax.data.sides import Side
from fmjax.data.sources import Source, read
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


def read_inputs(data: DataConfig, start: Fitted | None = None) -> Inputs:
    if not data.train:
        raise InputError("data.train is not set: it names the file to train on")
    if data.test and data.test_fraction:
        raise InputError("give data.test or data.test_fraction, not both")
    wanted = [str(name) for name in (data.target, data.weight) if name is not None]

    def source(path: str) -> Source:
        return start.source(path, data) if start else read(path, data, wanted, data.hash_buckets)

    first = source(data.train)
    target, weight = data.target, data.weight
    if isinstance(first, Table):  # positions are those of the training file
        target, weight = (None if n is None else first.resolve(n) for n in (target, weight))
        for key in ("columns", *KINDS):
            if target in [first.resolve(n) for n in getattr(data, key) or () if str(n) in first]:
                raise InputError(f"data.{key} lists the target, {target}; data.task sets its kind")
    headerless = len(first.names) if isinstance(first, Table) and first.positional else None
    if headerless:
        data = msgspec.structs.replace(data, header=False)

    def examples(found: Source) -> Examples:
        if headerless and isinstance(found, Table) and len(found.names) != headerless:
            raise InputError(f"{found.source} has other columns than {first.source}")
        has_weight = found is first or (isinstance(found, Table) and str(weight) in found)
        return Examples.within(found, target, weight if has_weight else None, data.decimal)

    train = examples(first)
    validation, test = (examples(source(p)) if p else None for p in (data.validation, data.test))
    if data.test_fraction:
        mask = held_out(train.x, data.test_fraction, data, 0)
        if mask.all() or not mask.any():
            raise InputError(f"{data.train} has too few rows for data.test_fraction")
        train, test = train.take(np.flatnonzero(~mask)), train.take(np.flatnonzero(mask))
    return Inputs(train, validation, test, _sides(first, data.join), headerless)


def fingerprint(data: DataConfig) -> str:
    """A short hash of the content of the files."""
    names = [
        data.train,
        data.validation,
        data.test,
        data.groups,
        *(join.path for join in data.join),
    ]
    return content_hash([bundled.locate(name) for name in names if name])


def _sides(main: Source, joins: Sequence[Join]) -> list[Side]:
    sides: list[Side] = []
    for join in joins:
        wanted = [str(join.key if join.side_key is None else join.side_key)]
        table = read(join.path, join, wanted, None)
        if not (isinstance(main, Table) and isinstance(table, Table)):
            raise InputError(f"{join.path}: only tables can be joined")
        taken = [*main.names, *(name for side in sides for name in side.columns)]
        key, prefix = main.resolve(join.key), Path(join.path).name
        sides.append(Side.of(table, key, join.side_key, join.columns, taken, prefix))
    return sides
