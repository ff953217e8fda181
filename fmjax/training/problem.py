"""From raw examples to encoded training and validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from fmjax.config import Config
from fmjax.data.catalogue import Catalogue
from fmjax.data.crosses import with_crosses
from fmjax.data.encoder import TableEncoder
from fmjax.data.encoding import Encoder, as_sparse, encode
from fmjax.data.examples import Examples
from fmjax.data.relational import implicit_sides
from fmjax.data.rules import RULES
from fmjax.data.schema import infer_schema
from fmjax.data.shards import Shards
from fmjax.data.sides import Side, unmatched_only
from fmjax.data.sparse import SparseEncoder
from fmjax.data.splits import assign_folds, held_out
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.fitted.model import Fitted
from fmjax.io.table import Sparse
from fmjax.machine import check_fits
from fmjax.rows import Dataset, entry_count
from fmjax.training.folds import FOLDS

MIN_ROWS_TO_HOLD_OUT = 40
MAX_HELD_OUT = 50_000  # rows, by default
FOLDED_ROWS = 10_000  # up to here, every row validates in its turn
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
        crosses: the features after the encoder's, into which pairs are hashed.
        shards: the training rows, if they stay on disk. `everything` is then a sample of them.
        catalogue: the users and items, if the columns show them.
    """

    encoder: Encoder
    target: Target
    everything: Dataset
    mask: np.ndarray | None
    given: Dataset | None
    unmatched: dict[str, int]
    folds: np.ndarray | None = None
    origin: np.ndarray | None = None
    crosses: int = 0
    shards: Shards | None = None
    catalogue: Catalogue | None = None

    @property
    def rows(self) -> int:
        return sum(self.shards.sizes) if self.shards else len(self.everything.y)

    @property
    def features(self) -> int:
        return self.encoder.features + self.crosses

    @property
    def groups(self) -> np.ndarray:
        """The features that share a penalty or a prior."""
        groups = self.encoder.groups
        return np.append(groups, np.full(self.crosses, groups.max() + 1, groups.dtype))

    def crossed(self, buckets: int) -> "Problem":
        def add(data: Any) -> Any:
            return data and data._replace(x=with_crosses(data.x, buckets))

        return replace(
            self, everything=add(self.everything), given=add(self.given), crosses=buckets
        )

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
        return self.everything.take(self.mask)

    @property
    def entries(self) -> int:
        x = getattr(self.everything.x, "main", self.everything.x)
        return entry_count(x) * self.rows // len(x)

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
    update: bool = False,
    standardise: bool = True,
    rules: int = RULES,
) -> Problem:
    """Infer the schema from `train` alone, or grow that of `start`, and encode.

    Args:
        update: these are some rows of a stream, so none is held out.
        standardise: a regression's target. A loss of the user's own gets it as it is.
        rules: see `fmjax.data.rules`.
    """
    source, data, origin = train.x, config.data, None
    encoder: Encoder
    sweeps = config.train.solver != "optax"
    if data.split == "random" and data.split_column is not None:
        raise InputError("data.split_column needs data.split = 'time' or 'group'")
    if start is None:
        if data.implicit if isinstance(source, Sparse) else data.groups:
            raise InputError("data.implicit is for tables, and data.groups for sparse input")
        if not isinstance(source, Sparse):
            sides = [*sides, *implicit_sides(source, data.implicit)]
        encoder, target = infer_schema(
            lambda: [train], data, sides=sides, target=target, keep_all=update, rules=rules
        )
        if not standardise:
            target = msgspec.structs.replace(target, offset=0.0, scale=1.0)
        if config.train.solver == "gibbs" and isinstance(encoder, TableEncoder):
            encoder = encoder.with_oov_buckets()  # drawn from the prior, they serve unseen values
    elif isinstance(start.encoder, SparseEncoder):
        target, rows = start.target, as_sparse(source)
        check_fits(rows.rows.features, 1, rows.largest_id)
        encoder, origin = start.encoder.grown(rows)
    elif isinstance(source, Sparse):
        raise InputError(f"{source.source} is sparse, but the model was trained on a table")
    else:
        target = start.target
        encoder, origin = start.encoder.grown(source, sides)

    x, unseen = encode(encoder, source, blocked=sweeps)
    everything = Dataset(x, target.encode(train.y), train.weight)
    given = mask = folds = None
    if validation is not None:
        given = Dataset(
            encode(encoder, validation.x, blocked=sweeps).x,
            target.encode(validation.y),
            validation.weight,
        )
    elif fraction := validation_fraction(config, len(train), update):
        classes = everything.y if target.classes else None
        mask = held_out(source, fraction, data, 1, classes)
        mask = mask if 0 < mask.sum() < len(mask) else None
        if (
            len(train) <= FOLDED_ROWS
            and data.split == "random"
            and data.validation_fraction is None
        ):
            folds = assign_folds(source, FOLDS, data, classes)
    unmatched = unmatched_only(unseen)
    catalogue = Catalogue.of(encoder, source, data, start and start.record.catalogue)
    parts = everything, mask, given, unmatched, folds, origin
    return Problem(encoder, target, *parts, catalogue=catalogue)


def validation_fraction(config: Config, rows: int, update: bool) -> float:
    if update:
        return 0
    if config.data.validation_fraction is not None:
        return config.data.validation_fraction
    if (
        not config.train.early_stopping
        or config.train.solver != "optax"
        or rows < MIN_ROWS_TO_HOLD_OUT
    ):
        return 0
    return min(0.2 if rows < 10_000 else 0.1, MAX_HELD_OUT / rows)
