"""Rows with their targets and weights, and the ways to split them."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from fmjax.config import DataConfig, Name
from fmjax.data.frames import as_column
from fmjax.data.sources import Source, as_source
from fmjax.data.sparse import Sparse
from fmjax.data.table import Column
from fmjax.data.values import looks_like_date
from fmjax.errors import InputError


@dataclass(frozen=True, eq=False)
class Examples:
    """Input that is not yet encoded. Rows of weight 0 have been left out."""

    x: Source
    y: Column
    weight: np.ndarray | None = None

    @classmethod
    def of(cls, x: Any, y: Any, weight: Any = None, decimal: str | None = None) -> Examples:
        """From separate inputs, targets and weights."""
        x, y = as_source(x), _column(y, "y")
        weight = None if weight is None else _column(weight, "sample_weight")
        for column in filter(lambda c: c is not None, (y, weight)):
            if len(column) != len(x):
                raise InputError(f"{column.name} has {len(column)} values for {len(x)} rows")
        if not len(x):
            raise InputError(f"{x.source} has no rows")
        if weight is None:
            return cls(x, y)
        numbers = weight.numbers(decimal)
        if (bad := ~((numbers >= 0) & (numbers <= 1e30))).any():
            raise weight.at_row(bad.argmax(), f"the weight is {numbers[bad][0]}, not 0 to 1e30")
        if not numbers.any():
            raise InputError("every sample weight is zero")
        found = cls(x, y, numbers.astype(np.float32))
        return found if numbers.all() else found.take(np.flatnonzero(numbers))

    @classmethod
    def within(
        cls, source: Source, target: Name | None, weight: Name | None, decimal: str | None = None
    ) -> Examples:
        """From a table that holds its target, or from sparse text."""
        if isinstance(source, Sparse):
            if source.labels is None or weight is not None:
                raise InputError(f"{source.source} has no column of targets or weights")
            return cls.of(source, source.labels)
        if target is None:
            names = ", ".join(source.names)[:300]
            raise InputError(f"name the target with --target or data.target: one of {names}")
        taken = [source.resolve(name) for name in (target, weight) if name is not None]
        x = source.select([name for name in source.names if name not in taken])
        return cls.of(x, source[taken[0]], None if weight is None else source[taken[1]], decimal)

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> Examples:
        weight = None if self.weight is None else self.weight[rows]
        return Examples(self.x.take(rows), self.y.take(rows), weight)


def _column(values: Any, name: str) -> Column:
    if not isinstance(values, Column):
        values = values if hasattr(values, "dtype") else np.asarray(values)
        if len(values.shape) != 1:
            raise InputError(f"{name} must have one value a row, not the shape {values.shape}")
    return as_column(values, name)


def held_out(
    x: Source, fraction: float, config: DataConfig, salt: int, classes: np.ndarray | None = None
) -> np.ndarray:
    """A mask of about `fraction` of the rows: random ones, the latest, or whole groups.

    Rows with the same time stay together. A random split keeps the shares of `classes`.
    """
    rng = np.random.default_rng([config.split_seed, salt])
    if config.split == "random":
        order = _shuffled(rng, len(x), classes)
        count, mask = round(fraction * len(x)), np.zeros(len(x), bool)
        mask[order[((np.arange(count) + 0.5) * len(x) / max(count, 1)).astype(int)]] = True
        return mask
    keys = split_keys(x, config)
    if config.split == "last":
        return _last_of_each_user(x, keys, config)
    if config.split == "group":
        keys = rng.permutation(keys.max() + 1)[keys]
    later = 1 - np.cumsum(np.bincount(keys))[:-1] / len(keys)  # the share after each key
    if not len(later):
        raise InputError(f"a {config.split} split needs two values of {config.split_column}")
    return keys > np.argmin(abs(later - fraction)) if fraction else np.zeros(len(x), bool)


def assign_folds(
    x: Source, count: int, config: DataConfig, classes: np.ndarray | None = None
) -> np.ndarray:
    """The fold of each row: at random, keeping the shares of `classes`, or by group."""
    rng = np.random.default_rng([config.split_seed, 2])
    folds = np.empty(len(x), int)
    if config.split in ("time", "last"):
        raise InputError("k-fold cross-validation would train on the future of a time split")
    if config.split == "group":
        keys = split_keys(x, config)
        return (rng.permutation(keys.max() + 1) % count)[keys]
    folds[_shuffled(rng, len(x), classes)] = np.arange(len(x)) % count
    return folds


def _shuffled(rng: np.random.Generator, rows: int, classes: np.ndarray | None) -> np.ndarray:
    """Row numbers in a random order, class by class."""
    order = rng.permutation(rows)
    if classes is None:
        return order
    return order[np.argsort(classes[order].astype(np.int16), kind="stable")]


def split_keys(x: Source, config: DataConfig) -> np.ndarray:
    """For each row, the rank of its time or the number of its group."""
    timed = config.split in ("time", "last")
    name = config.time if timed and config.split_column is None else config.split_column
    if name is None and timed:
        return np.arange(len(x))  # the rows are taken to be in order
    if name is None or isinstance(x, Sparse):
        raise InputError(f"a {config.split} split needs a table, and data.split_column")
    column = x[x.resolve(name)]
    return time_ranks(column, config) if timed else column.levels()[1]


def _last_of_each_user(x: Source, times: np.ndarray, config: DataConfig) -> np.ndarray:
    """Among equal times, the later row. A user's only row stays in training."""
    if isinstance(x, Sparse):
        raise InputError("the split 'last' needs a table with a column of users")
    users = x[x.resolve("user" if config.user is None else config.user)].levels()[1]
    order = np.lexsort((times, users))
    counts = np.bincount(users)
    mask = np.zeros(len(x), bool)
    mask[order[(np.cumsum(counts) - 1)[counts > 1]]] = True
    return mask


def _seconds(moment: datetime | None) -> float:
    return np.nan if moment is None else moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def time_ranks(column: Column, config: DataConfig) -> np.ndarray:
    """For each row, the rank of its date or number. Equal times have equal ranks."""
    if isinstance(column.values, list) and any(map(looks_like_date, column.values[:20])):
        dates = column.dates(config.date_format)[0]
        times: Any = dates.spread(np.array([_seconds(moment) for moment in dates.values]))
    else:
        times = column.numbers(config.decimal)
    if (missing := np.isnan(times)).any():
        raise column.at_row(missing.argmax(), "the time is missing")
    return np.unique(times, return_inverse=True)[1]
