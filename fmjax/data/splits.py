"""Choose the rows to hold out: at random, by time, or by group."""

import numpy as np

from fmjax.config import DataConfig
from fmjax.data.dates import infer_date_format, looks_like_date, read_dates
from fmjax.data.number_formats import read_own_numbers
from fmjax.data.rules import RULES, BadValue
from fmjax.errors import InputError
from fmjax.io.cells import INTEGER, MISSING
from fmjax.io.table import Column, Source, Sparse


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


def time_ranks(column: Column, config: DataConfig) -> np.ndarray:
    """For each row, the rank of its date or number. Times tie only if every digit does."""
    if not isinstance(column.values, list) and column.values.dtype.kind in "iu":
        return np.unique(column.spread(column.values), return_inverse=True)[1]
    if isinstance(column.values, list):
        texts = column.tokens().values
        if missing := [at for at, text in enumerate(texts) if text.lower() in MISSING]:
            raise column.error(missing[0], "is a missing time")
        if all(map(INTEGER.fullmatch, texts)) and not config.date_format and config.decimal != ",":
            integers = np.array(list(map(int, texts)), object)  # floats would lose nanoseconds
            return column.spread(np.unique(integers, return_inverse=True)[1])
        if config.date_format or any(map(looks_like_date, texts[:20])):
            try:
                form = infer_date_format(texts, config.date_format)
            except BadValue as bad:
                raise column.error(texts.index(bad.args[0]), bad.args[1]) from None
            days, nanoseconds = read_dates(column, form, RULES).instants().T
            order = np.lexsort((nanoseconds, days))
            later = (np.diff(days[order]) > 0) | (np.diff(nanoseconds[order]) > 0)
            return np.append(0, np.cumsum(later))[np.argsort(order)]
    times = read_own_numbers(column, config.decimal)
    if (unknown := np.isnan(times)).any():
        raise column.at_row(unknown.argmax(), "the time is missing")
    return np.unique(times, return_inverse=True)[1]
