"""From raw examples to encoded rows, split into those to train, tune and validate on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fmjax.data.catalogue import Catalogue
from fmjax.data.crosses import default_buckets, with_crosses
from fmjax.data.encoder import TableEncoder
from fmjax.data.encoding import Encoder, as_sparse
from fmjax.data.examples import Examples
from fmjax.data.groups import auc_groups
from fmjax.data.relational import implicit_sides
from fmjax.data.schema import Schema, infer_schema
from fmjax.data.shards import Shards
from fmjax.data.sides import Side, unmatched_only
from fmjax.data.sparse import SparseEncoder
from fmjax.data.splits import assign_folds, held_out
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.fitted.evaluation import measure
from fmjax.fitted.model import Fitted, task_of
from fmjax.fitted.record import Record, to_arrays, without_paths
from fmjax.io.table import Sparse
from fmjax.machine import check_fits
from fmjax.models.interface import shift_bias
from fmjax.rows import Dataset, entry_count
from fmjax.tasks import Task
from fmjax.training.downsampling import check_negative_rate, log_negative_rate, restored
from fmjax.training.folds import FOLDS
from fmjax.training.method import Method
from fmjax.training.rank_problem import RankProblem

MIN_ROWS_TO_HOLD_OUT = 40
MAX_HELD_OUT, MAX_TUNING = 50_000, 10_000  # rows: to validate on by default, and to learn λ from
# With this many validation rows for each penalty, learning the penalties on them changes their
# metrics by less than sampling noise does, so no other rows are set aside.
ROWS_PER_PENALTY = 2000
FOLDED_ROWS = 10_000  # up to here, rows are held out in turn
REFIT_ENTRIES = 10_000_000  # up to here, data is small


@dataclass(frozen=True, eq=False)
class Problem:
    """The encoded rows of a classification or a regression.

    Attributes:
        everything: all the rows given for training; or a sample of them, if they are in `shards`.
        mask: those of them that are held out for validation, if any are.
        given: validation rows that the user gave, or that were set aside while streaming.
        tuning_mask, tuning_rows: the rows that the penalties are learnt from, likewise.
        folds: the fold of each row, if they are few and the split is ours to choose.
        unmatched: for each side table, the number of rows with no key in it.
        origin: when going on from a model, the old feature that each one copies, or −1.
        added_groups: for each feature after the encoder's, such as a cross, its penalty's number.
        catalogue: the users and items, if the columns show them.
    """

    encoder: Encoder
    target: Target
    everything: Dataset
    unmatched: dict[str, int]
    mask: np.ndarray | None = None
    given: Dataset | None = None
    tuning_mask: np.ndarray | None = None
    tuning_rows: Dataset | None = None
    folds: np.ndarray | None = None
    origin: np.ndarray | None = None
    added_groups: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    shards: Shards | None = None
    catalogue: Catalogue | None = None

    @property
    def rows(self) -> int:
        tuning = len(self.tuning_rows.y) if self.tuning_rows else 0
        return sum(self.shards.sizes) + tuning if self.shards else len(self.everything.y)

    @property
    def features(self) -> int:
        return self.encoder.features + len(self.added_groups)

    @property
    def groups(self) -> np.ndarray:
        """The features that share a penalty or a prior."""
        groups = self.encoder.groups
        return np.append(groups, groups.max() + 1 + self.added_groups).astype(groups.dtype)

    @property
    def entries(self) -> int:
        """In all the rows, without those of crosses."""
        x = getattr(self.everything.x, "main", self.everything.x)
        return entry_count(x) * self.rows // len(x)

    @cached_property
    def train(self) -> Dataset:
        """The rows that are held out get weight 0, which spares a copy of the others."""
        masks = [mask for mask in (self.mask, self.tuning_mask) if mask is not None]
        if not masks:
            return self.everything
        return self.everything._replace(weight=self.everything.weights * ~np.any(masks, 0))

    @cached_property
    def validation(self) -> Dataset | None:
        return self.given if self.mask is None else self.everything.take(self.mask)

    @cached_property
    def tuning(self) -> Dataset | None:
        return (
            self.tuning_rows if self.tuning_mask is None else self.everything.take(self.tuning_mask)
        )

    def refits(self, refit: bool | str) -> bool:
        held = self.mask is not None or self.tuning_mask is not None
        return held and (self.entries <= REFIT_ENTRIES if refit == "auto" else bool(refit))

    def whole(self) -> Problem:
        return replace(self, mask=None, given=None, tuning_mask=None, folds=None)

    def extended(self, extend: Callable[[Any], Any], groups: np.ndarray) -> Problem:
        """With the features that `extend` adds to the rows; `groups` are their `added_groups`."""
        everything = self.everything._replace(x=extend(self.everything.x))
        given = self.given and self.given._replace(x=extend(self.given.x))
        return replace(self, everything=everything, given=given, added_groups=groups)

    def evaluate(self, model: Fitted) -> dict[str, Any] | None:
        if (rows := self.validation) is None:
            return None
        rows = restored(rows, rows.targets, model.config)
        return measure(model.task, model.record.baseline, model.predictor.for_metrics(rows.x), rows)

    def measured(self, method: Method, scores: np.ndarray, rows: Dataset) -> dict[str, Any]:
        """As `evaluate`, from the scores that parameters in training give some held-out rows."""
        scores = scores + log_negative_rate(method.config)
        rows = restored(rows, rows.targets, method.config)
        return measure(self.task(method), self._baseline(method), scores, rows)

    def _baseline(self, method: Method) -> list[float]:
        best = self.task(method).best_constant(*self.train[1:3])
        return np.ravel(best + log_negative_rate(method.config)).tolist()

    def sample(self, model: Fitted) -> Dataset:
        return self.everything

    def task(self, method: Method) -> Task:
        task = task_of(method.config, self.target, method.objective)
        check_negative_rate(method.config, task)
        return task

    def fitted(self, method: Method, params: Any, **more: Any) -> Fitted:
        """The model with these parameters. `more` are further fields of its record."""
        if method.config.model.name == "poly2":
            method = method.with_keys(buckets=len(self.added_groups))
        record = Record(
            config=without_paths(method.config),
            encoder=self.encoder,
            target=self.target,
            params=to_arrays(shift_bias(params, log_negative_rate(method.config))),
            baseline=self._baseline(method),
            loss_probe=self.task(method).probe() if method.code.loss else None,
            catalogue=self.catalogue,
            headerless=method.start.record.headerless if method.start else None,
            **more,
        )
        return Fitted(record, method.code)


def prepare(
    train: Examples,
    validation: Examples | None,
    method: Method,
    *,
    sides: Sequence[Side] = (),
    target: Target | None = None,
    update: bool = False,
) -> Problem | RankProblem:
    """Choose the rows to hold out, infer the schema from `train` alone, and encode.

    Args:
        target: if it is known already.
        update: these are some rows of a stream, so none is held out.
    """
    data, start = method.config.data, method.start
    if data.split == "random" and data.split_column is not None:
        raise InputError("data.split_column needs data.split = 'time', 'group' or 'last'")
    fraction = 0 if update or validation is not None else validation_fraction(method, len(train))
    if method.solver.ranks:
        mask = _held_out(train, fraction, method, None)
        if fraction and mask is None:
            raise InputError("there are too few rows for data.validation_fraction")
        return RankProblem(train, mask, validation, method, sides)

    schema, origin = _grown_schema(start, train, sides) if start else (None, None)
    schema = schema or _new_schema(train, method, sides, target, update)
    everything, unseen = schema.encode(train, method.solver.takes_blocks)
    given = None if validation is None else schema.encode(validation, method.solver.takes_blocks)[0]
    if data.auc_group is not None:
        everything = everything._replace(auc_groups=auc_groups(train.x, data.auc_group))
        if given is not None and validation is not None:
            given = given._replace(auc_groups=auc_groups(validation.x, data.auc_group))
    classes = everything.targets if schema.target.classes else None
    problem = Problem(
        *schema[:2],
        everything,
        unmatched_only(unseen),
        _held_out(train, fraction, method, classes),
        given,
        origin=origin,
        catalogue=Catalogue.of(schema.encoder, train.x, data, start and start.record.catalogue),
    )
    is_ours = data.split == "random" and data.validation_fraction is None
    if problem.mask is not None and is_ours and len(train) <= FOLDED_ROWS:
        problem = replace(problem, folds=assign_folds(train.x, FOLDS, data, classes))
    if (
        problem.validation
        and not update
        and needs_tuning_rows(method, problem.encoder, len(problem.validation.y))
    ):
        problem = replace(problem, tuning_mask=_tuning_mask(train, problem.mask, method, classes))
    return _crossed(problem, method) if method.config.model.name == "poly2" else problem


def validation_fraction(method: Method, rows: int) -> float:
    """The share of the training rows to hold out, where the user gave no validation rows."""
    data, settings = method.config.data, method.config.train
    if data.validation_fraction is not None:
        return data.validation_fraction
    if not (settings.early_stopping and method.solver.holds_out) or rows < MIN_ROWS_TO_HOLD_OUT:
        return 0
    return min(0.2 if rows < 10_000 else 0.1, MAX_HELD_OUT / rows)


def tuning_fraction(rows: int) -> float:
    """The share of the rows that are left to train on, from which the penalties are learnt."""
    return min(0.2 if rows < 10_000 else 0.1, MAX_TUNING / rows)


def needs_tuning_rows(method: Method, encoder: Encoder, validation_rows: float) -> bool:
    """Penalties learnt on the validation rows would flatter the metrics that those report.

    A checkpoint under the first rules must go on with the split that it began with.
    """
    few = validation_rows < ROWS_PER_PENALTY * (int(encoder.groups.max(initial=0)) + 1)
    return method.learns_l2 and method.rules > 1 and few


def _held_out(
    rows: Examples, fraction: float, method: Method, classes: Any, salt: int = 1
) -> np.ndarray | None:
    mask = held_out(rows.x, fraction, method.config.data, salt, classes) if fraction else None
    return mask if mask is not None and 0 < mask.sum() < len(mask) else None


def _tuning_mask(train: Examples, mask: Any, method: Method, classes: Any) -> np.ndarray | None:
    """Split off as the validation rows were, from those that are left."""
    rest = np.arange(len(train)) if mask is None else np.flatnonzero(~mask)
    if len(rest) < MIN_ROWS_TO_HOLD_OUT / 2:
        return None
    share, left = tuning_fraction(len(rest)), train.take(rest)
    try:
        chosen = _held_out(left, share, method, None if classes is None else classes[rest], 3)
    except InputError:  # one time or one group is left
        return None
    if chosen is None:
        return None
    tuning = np.zeros(len(train), bool)
    tuning[rest[chosen]] = True
    return tuning


def _new_schema(
    train: Examples, method: Method, sides: Sequence[Side], target: Target | None, keep_all: bool
) -> Schema:
    source, data = train.x, method.config.data
    if data.implicit if isinstance(source, Sparse) else data.groups:
        raise InputError("data.implicit is for tables, and data.groups for sparse input")
    if not isinstance(source, Sparse):
        sides = [*sides, *implicit_sides(source, data.implicit)]
    schema = infer_schema(
        lambda: [train],
        data,
        objective=method.objective,
        sides=sides,
        target=target,
        keep_all=keep_all,
        rules=method.rules,
    )
    if method.solver.draws_unseen and isinstance(schema.encoder, TableEncoder):
        return schema._replace(encoder=schema.encoder.with_oov_buckets())
    return schema


def _grown_schema(start: Fitted, train: Examples, sides: Sequence[Side]) -> tuple[Schema, Any]:
    """(the model's schema with the new levels, the old feature that each one copies)."""
    encoder: Encoder
    if isinstance(start.encoder, SparseEncoder):
        rows = as_sparse(train.x)
        check_fits(rows.rows.features, 1, rows.largest_id)
        encoder, origin = start.encoder.grown(rows)
    elif isinstance(train.x, Sparse):
        raise InputError(f"{train.x.source} is sparse, but the model was trained on a table")
    else:
        encoder, origin = start.encoder.grown(train.x, sides)
    return Schema(encoder, start.target), origin


def _crossed(problem: Problem, method: Method) -> Problem:
    buckets = method.config.model.buckets or default_buckets(problem.everything.x)
    return problem.extended(lambda x: with_crosses(x, buckets), np.zeros(buckets, np.int32))
