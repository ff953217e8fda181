"""Rows with their targets and weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmjax.config import Name
from fmjax.data.number_formats import read_own_numbers
from fmjax.errors import InputError
from fmjax.io.concatenate import join_columns, join_sources
from fmjax.io.frames import as_column
from fmjax.io.sources import as_source
from fmjax.io.table import Column, Source, Sparse


@dataclass(frozen=True, eq=False)
class Examples:
    """Input that is not yet encoded. Rows of weight 0 have been left out.

    `rejected` are the rows of a ranking task whose label is not positive.
    """

    x: Source
    y: Column
    weight: np.ndarray | None = None
    rejected: Source | None = None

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
        numbers = read_own_numbers(weight, decimal)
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

    @property
    def weights(self) -> np.ndarray:
        """`weight`, written out even if all are ones."""
        return np.ones(len(self), np.float32) if self.weight is None else self.weight

    def take(self, rows: np.ndarray) -> Examples:
        weight = None if self.weight is None else self.weight[rows]
        return Examples(self.x.take(rows), self.y.take(rows), weight, self.rejected)


def _column(values: Any, name: str) -> Column:
    if not isinstance(values, Column):
        values = values if hasattr(values, "dtype") else np.asarray(values)
        if len(values.shape) != 1:
            raise InputError(f"{name} must have one value a row, not the shape {values.shape}")
    return as_column(values, name)


def concatenate(parts: Sequence[Examples]) -> Examples:
    """The rows of all the parts, end to end."""
    if len(parts) == 1:
        return parts[0]
    rejected = [part.rejected for part in parts if part.rejected]
    weighted = any(part.weight is not None for part in parts)
    return Examples(
        join_sources([part.x for part in parts]),
        join_columns([part.y for part in parts]),
        np.concatenate([part.weights for part in parts]) if weighted else None,
        join_sources(rejected) if rejected else None,
    )
