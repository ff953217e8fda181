"""The first rows of a stream, from which `partial_fit` infers the schema again as they grow.

A few rows show neither a column's type nor its scale, nor the target's.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fmjax.data.encoder import TableEncoder
from fmjax.data.encoding import Encoder, as_sparse
from fmjax.data.examples import Examples, concatenate
from fmjax.io.sources import as_source

ENOUGH_ROWS = 1000  # for a schema that stays


@dataclass(frozen=True)
class FirstRows:
    """The calls of `partial_fit` so far.

    Attributes:
        parts: (X, y, sample_weight) of each, as they were given, so that they can be pickled.
        rows, inferred: how many rows they hold, and how many of those the schema is from.
    """

    parts: list[tuple[Any, np.ndarray, Any]] = field(default_factory=list)
    rows: int = 0
    inferred: int = 0

    def added(self, X: Any, y: np.ndarray, weight: Any) -> FirstRows:
        """With one more call's rows. The schema is due again whenever they have doubled."""
        rows = self.rows + len(y)
        inferred = rows if rows >= 2 * self.inferred else self.inferred
        part = (X, y, weight) if inferred >= ENOUGH_ROWS else deepcopy((X, y, weight))
        return FirstRows([*self.parts, part], rows, inferred)

    def examples(self, encoder: Encoder) -> Examples:
        """All the rows, with their columns as the present model reads them."""
        align: Any = encoder.aligned if isinstance(encoder, TableEncoder) else as_sparse
        return concatenate([Examples.of(align(as_source(X)), y, w) for X, y, w in self.parts])
