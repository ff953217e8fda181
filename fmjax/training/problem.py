"""From raw examples to encoded training and validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fmjax.config import Config
from fmjax.data.encoder import TableEncoder
from fmjax.data.examples import Examples, assign_folds, held_out
from fmjax.data.sides import Side
from fmjax.data.sparse import Sparse, SparseEncoder
from fmjax.data.target import Target
from fmjax.fitted.model import Fitted, as_sparse, encode
from fmjax.fitted.record import Encoder
from fmjax.rows import Dataset, Rows
from fmjax.training.folds import FOLDS
from fmjax.training.memory import check_fits

MIN_ROWS_TO_HOLD_OUT = 40
MAX_HELD_OUT = 50_000  # rows, by default
FOLDED_ROWS, FOLDED_FEATURES = 10_000, 100_000  # up to here, every row validates in its turn
REFIT_ENTRIES = 10_000_000  # up to here, data is small


@dataclass(frozen=True, eq=False)
class Problem:
    """
    Attributes:
        everything: all the rows given for training.
        mask: those of them that are held out for validation, if any are.
        given: validation rows that the user gave.
        unmatched: for each side table, the number of rows with no key in it.
        folds: the fold of each row, if they are few and the split is ours to choose.
        origin: when going on from a model, the old feature that each one copies, or −1.
    """

    encoder: Encoder
    target: Target
    everything: Dataset
    mask: np.ndarray | None
    given: Dataset | None
    unmatched: dict[str, int]
    folds: np.ndarray | None = None
    origin: np.ndarray | None = None

    @cached_property
    def train(self) -> Dataset:
        """The rows that are held out get weight 0, which spares a copy of the others."""
        x, y, weight = self.everything
        if self.mask is None:
            return self.everything
        return Dataset(x, y, np.where(self.mask, 0, np.float32(1) if weight is None else weight))

    @cached_property
    def validation(self) -> Dataset | None:
        if self.mask is None:
            return self.given
        return Dataset._make(None if a is None else a[self.mask] for a in self.everything)

    @property
    def entries(self) -> int:
        x = self.everything.x
        return (x.ids if isinstance(x, Rows) else x).size

    def refits(self, config: Config) -> bool:
        """Whether to train again with the rows that were held out."""
        refit = config.train.refit
        return self.mask is not None and (
            self.entries <= REFIT_ENTRIES if refit == "auto" else refit
        )


def prepare(
    train: Examples,
    validation: Examples | None,
    config: Config,
    *,
    sides: Sequence[Side] = (),
    target: Target | None = None,
    start: Fitted | None = None,
    hold_out: bool = True,
) -> Problem:
    """Fit the encoder and the target on `train` alone, or grow those of `start`, and encode."""
    source, data, origin = train.x, config.data, None
    encoder: Encoder
    if isinstance(source, Sparse):
        check_fits(source.rows.features, config.model.rank, source.largest_id)
    if start is None:
        target = target or Target.fit(train.y, data.task, train.weight, data.decimal)
        if isinstance(source, Sparse):
            encoder = SparseEncoder.fit(source)
        else:
            encoder = TableEncoder.fit(source, data, sides)
    elif isinstance(start.encoder, SparseEncoder):
        target, (encoder, origin) = start.target, start.encoder.grown(as_sparse(source))
    else:
        if isinstance(source, Sparse):
            encode(start.encoder, source)  # which refuses it
        target, (encoder, origin) = start.target, start.encoder.grown(source, sides)  # type: ignore[arg-type]

    x, unseen = encode(encoder, source)
    everything = Dataset(x, target.encode(train.y), train.weight)
    given = mask = folds = None
    if validation is not None:
        given = Dataset(
            encode(encoder, validation.x).x, target.encode(validation.y), validation.weight
        )
    elif fraction := _validation_fraction(config, len(train), hold_out):
        classes = everything.y if target.classes else None
        mask = held_out(source, fraction, data, 1, classes)
        mask = mask if 0 < mask.sum() < len(mask) else None
        small = len(train) <= FOLDED_ROWS and encoder.features <= FOLDED_FEATURES
        if small and data.split == "random" and data.validation_fraction is None:
            folds = assign_folds(source, FOLDS, data, classes)
    unmatched = {name: count for name, count in unseen.items() if name.endswith("(side table)")}
    return Problem(encoder, target, everything, mask, given, unmatched, folds, origin)


def _validation_fraction(config: Config, rows: int, hold_out: bool) -> float:
    if not hold_out:
        return 0
    if config.data.validation_fraction is not None:
        return config.data.validation_fraction
    if not config.train.early_stopping or rows < MIN_ROWS_TO_HOLD_OUT:
        return 0
    return min(0.2 if rows < 10_000 else 0.1, MAX_HELD_OUT / rows)
