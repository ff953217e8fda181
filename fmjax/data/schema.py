"""The schema: what each column means. It is inferred here, once, and afterwards only applied.

Inference makes two passes over the training rows, whether they are one table in memory or many
parts on disk. The first summarises each column, which decides its type. The second counts the
levels and takes the quantiles for that type.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from fmjax.config import DataConfig
from fmjax.data import column_names
from fmjax.data.column_types import Facts, declared_kinds, fitter_for, kind_of_few
from fmjax.data.encoder import TableEncoder, in_id_order
from fmjax.data.encoding import Encoder, encode
from fmjax.data.examples import Examples
from fmjax.data.fitters import ColumnPart, Fitter
from fmjax.data.number_formats import read_own_numbers
from fmjax.data.rules import RULES, BadValue
from fmjax.data.sides import Side, joined
from fmjax.data.sparse import SparseEncoder
from fmjax.data.summary import MAX_VALUES, Summary, plain, uniform
from fmjax.data.target import Target, TargetFitter
from fmjax.errors import InputError
from fmjax.io.cells import LISTS
from fmjax.io.table import Column, Source, Sparse, Table
from fmjax.machine import check_fits
from fmjax.objectives import Objective
from fmjax.rows import Dataset

MAX_BINNED = 100  # columns of numbers; a wider table is only scaled, unless the user says otherwise
SUMMARY_VALUES = 2**21  # distinct ones, shared among the columns
QUANTILE_CELLS, QUANTILE_ROWS = 2**24, (2**13, 2**20)  # sampled for all columns; and for each

Passes = Callable[[], Iterable[Examples]]  # each call goes over all the training rows again


class Schema(NamedTuple):
    """How to encode the inputs and the target. A model's file holds both."""

    encoder: Encoder
    target: Target

    def encode(self, examples: Examples, blocked: bool = False) -> tuple[Dataset, dict[str, int]]:
        """(the encoded rows, each column's count of unseen values)."""
        x, unseen = encode(self.encoder, examples.x, blocked=blocked)
        return Dataset(x, self.targets(examples), examples.weight), unseen

    def targets(self, examples: Examples) -> np.ndarray:
        """The `y` of a `Dataset`."""
        y, offsets = self.target.encode(examples.y), self.offsets(examples.x)
        return y if offsets is None else np.column_stack([y, offsets]).astype(np.float32)

    def offsets(self, source: Source) -> np.ndarray | None:
        """What is added to each row's score, on the scale of training; None if nothing is."""
        if (name := self.target.offset_column) is None:
            return None
        if not (isinstance(source, Table) and isinstance(self.encoder, TableEncoder)):
            raise InputError(f"{source.source} has no named columns, so it has no offset {name}")
        column = self.encoder.aligned(source)[name]
        offsets = read_own_numbers(column, self.target.decimal)
        if (missing := np.isnan(offsets)).any():
            raise column.at_row(missing.argmax(), "the offset is missing")
        return offsets / self.target.scale


def infer_schema(
    passes: Passes,
    config: DataConfig,
    *,
    objective: Objective | None = None,
    sides: Sequence[Side] = (),
    target: Target | None = None,
    keep_all: bool = False,
    rules: int = RULES,
) -> Schema:
    """Infer the schema from all the training rows.

    Args:
        objective: the loss, which may set the task and the scaling of the target.
        target: if it is known already.
        keep_all: drop no column, as later rows may give it a use.
        rules: see `fmjax.data.rules`.

    Raises:
        InputError: for a cell that is ambiguous, or that does not fit its column's type.
    """
    encoder: Any = None
    tables = labels = None
    for part in passes():
        if isinstance(part.x, Sparse):  # it has no types to choose, so one pass is enough
            check_fits(part.x.rows.features, 1, part.x.largest_id)
            found = SparseEncoder.fit(part.x)
            encoder = found if encoder is None else encoder.merged(found)
        else:
            tables = tables or _TableInference(part.x, config, sides, keep_all, rules)
            tables.summarise(part.x)
        if target is None:
            labels = labels or TargetFitter(part.y.name, config, objective, rules)
            labels.summarise(part)
    if encoder is None and tables is None:
        raise InputError(f"{config.train or 'the data'} has no rows")
    if labels:
        with _naming_the_row(lambda: (part.y for part in passes())):
            labels.choose_task()
    if tables:
        tables.choose_types(lambda: (cast(Table, part.x) for part in passes()))
        for part in passes():
            tables.fit(cast(Table, part.x))
            if labels:
                labels.fit(part)
        encoder = tables.encoder()
    target = labels.target() if labels else cast(Target, target)
    if config.offset is not None:
        if tables is None or target.task == "multiclass":
            raise InputError("data.offset needs a table, and a regression or two classes")
        target = replace(target, offset_column=tables.offset)
    return Schema(encoder, target)


def infer_encoder(
    table: Table, config: DataConfig, sides: Sequence[Side] = (), rules: int = RULES
) -> TableEncoder:
    """As `infer_schema`, for a table in memory that has no target."""
    inference = _TableInference(table, config, sides, False, rules)
    inference.summarise(table)
    inference.choose_types(lambda: [table])
    inference.fit(table)
    return inference.encoder()


class _TableInference:
    """Call `summarise` on each part, `choose_types`, `fit` on each part, and then `encoder`."""

    def __init__(
        self, first: Table, config: DataConfig, sides: Sequence[Side], keep_all: bool, rules: int
    ) -> None:
        self._inputs, self._config, self._sides = list(first.names), config, list(sides)
        self._keep_all, self._rules = keep_all, rules
        table = joined(first, sides)[0]
        names = table.names if config.columns is None else map(table.resolve, config.columns)
        self.offset = None if config.offset is None else first.resolve(config.offset)
        ignored = {*map(table.resolve, config.ignore), self.offset}
        used = [name for name in dict.fromkeys(names) if name not in ignored]
        declared = declared_kinds(table, config)
        keys = {table.resolve(name) for name in (config.user, config.item) if name is not None}
        # A side column's type is judged in its own table, which has a row for each key.
        self._homes = {name: side.table() for side in sides for name in side.columns}
        limit = int(np.clip(SUMMARY_VALUES // max(len(used), 1), 2**10, MAX_VALUES))
        self._summaries = {name: Summary(name, limit, column_names.is_id(name)) for name in used}
        self._facts = {
            name: Facts(
                config,
                rules,
                declared.get(name),
                is_key=name in keys,
                in_matrix=first.matrix is not None and name not in self._homes,
                is_alone=len(self._homes.get(name, first).names) == 1,
            )
            for name in used
        }
        self._fitters: dict[str, Fitter] = {}
        self._dropped = {self.offset: "it is the offset"} if self.offset else {}
        self._rows = self._fitted_rows = 0

    def summarise(self, table: Table) -> None:
        self._rows += len(table)
        for name, summary in self._summaries.items():
            if name not in self._homes and self._facts[name].declared != "categorical":
                summary.add(table[name])

    def choose_types(self, tables: Callable[[], Iterable[Table]]) -> None:
        for name, facts in self._facts.items():
            summary, home = self._summaries.pop(name), self._homes.get(name)
            if home:
                summary.add(home[name])
            elif summary.is_partial:
                summary = Summary(name, summary.limit, every_value=True)
                for table in tables():
                    summary.add(table[name])
            with _naming_the_row(lambda: (t[name] for t in ([home] if home else tables()))):  # noqa: B023
                found = fitter_for(summary, facts)
                if isinstance(found, str) and self._keep_all:
                    found = fitter_for(summary, facts._replace(declared=kind_of_few(summary)))
            if isinstance(found, str):
                self._dropped[name] = found
            else:
                self._fitters[name] = found

    def fit(self, table: Table) -> None:
        sampled, first = None, self._fitted_rows
        self._fitted_rows += len(table)
        wanted = np.clip(QUANTILE_CELLS // max(len(self._fitters), 1), *QUANTILE_ROWS)
        if self._rows > wanted and self._rules > 1:  # by row number, so however the parts are cut
            chances = uniform(np.arange(first, self._fitted_rows))
            sampled = np.flatnonzero(chances < wanted / self._rows)
        whole = joined(table, self._sides)[0]
        for name, fitter in self._fitters.items():
            fitter.add(ColumnPart(whole[name], sampled, table.text or name in self._homes))

    def encoder(self) -> TableEncoder:
        config, fitters = self._config, self._fitters.values()
        binned = config.numbers == "binned"
        if config.numbers == "auto":
            few = len(fitters) <= MAX_BINNED
            binned = few or sum(getattr(f, "is_quantity", False) for f in fitters) <= MAX_BINNED
        parts = in_id_order(part for fitter in fitters for part in fitter.parts(binned))
        dense = not binned and TableEncoder.only_numbers(parts)
        return TableEncoder(
            self._inputs, parts, self._dropped, self._sides, dense, config.min_count
        )


@contextmanager
def _naming_the_row(columns: Callable[[], Iterable[Column]]) -> Iterator[None]:
    """Turn a complaint about a summary's value into an error at the first row that holds it."""
    try:
        yield
    except BadValue as bad:
        value, cause = bad.args
        for column in map(Column.distinct, columns()):
            for at, cell in enumerate(column.values):
                cell = None if isinstance(cell, LISTS) else plain(cell)
                if cell == value or (isinstance(cell, str) and cell.strip() == value):
                    raise column.error(at, cause) from None
        raise InputError(f"{value!r} {cause}") from None
