"""From a table of interactions to what a ranker's solvers take."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax.data.catalogue import Catalogue
from fmjax.data.encoder import TableEncoder
from fmjax.data.examples import Examples
from fmjax.data.interactions import feature_sides, key_columns
from fmjax.data.relational import implicit_sides
from fmjax.data.schema import infer_encoder
from fmjax.data.sides import Side
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.fitted.model import Fitted
from fmjax.fitted.recommend import Recommender
from fmjax.fitted.record import Progress, Record, to_arrays, without_paths
from fmjax.io.table import Table
from fmjax.machine import check_fits
from fmjax.models import registry
from fmjax.models.forms import Params
from fmjax.models.interface import Model, Tree
from fmjax.rows import Dataset
from fmjax.training.method import Method
from fmjax.user_code import UserCode

SAMPLE_ROWS = 50_000


class RankProblem:
    """The interactions of a ranking task.

    Its schema comes from the rows that it trains on and not from those that `mask` holds out, as
    a user's items in those are the very labels to predict.

    Attributes:
        table: the rows to train on.
        validation: the rows that were held out, or else those that were `given`.
    """

    target = Target("interaction", "ranking")
    shards = None

    def __init__(
        self,
        everything: Examples,
        mask: np.ndarray | None,
        given: Examples | None,
        method: Method,
        sides: Sequence[Side],
    ) -> None:
        self._everything, self._method, self._sides = everything, method, sides
        self.rows, self.mask, self.given = len(everything), mask, given
        self._train, self.validation = everything, given
        if mask is not None:
            self._train, self.validation = (
                everything.take(np.flatnonzero(m)) for m in (~mask, mask)
            )
        self.table: Any = self._train.x
        self.encoder, self.catalogue = _encoder(self._train, method, sides)
        self.unmatched: dict[str, int] = {}
        features = self.encoder.features
        check_fits(features, method.rank, lambda: f"there are {features:,} features")
        if np.count_nonzero(np.bincount(self.taken[self.taken >= 0])) < 2:
            raise InputError("ranking needs interactions with two items or more")

    @cached_property
    def finder(self) -> Recommender:
        """For its catalogue and its encoding of queries and items. Its parameters are zeros."""
        shapes = (), self.encoder.features, (self.encoder.features, 1)
        plain = self._method.with_keys(name="fm", options=None)._replace(code=UserCode())
        zeros = Params._make(np.zeros(shape, np.float32) for shape in shapes)
        return self.using(plain).fitted(zeros).recommender()

    @property
    def model(self) -> Model:
        return self._method.code.model or registry.build(self._method.config.model, on_host=True)

    @cached_property
    def taken(self) -> np.ndarray:
        """The position of each row's item in the catalogue, or −1."""
        return self.finder.positions(self.table)

    @cached_property
    def weight(self) -> np.ndarray:
        """Of each row; 0 where its item is not in the catalogue."""
        known = (self.taken >= 0).astype(np.float32)
        return known if self._train.weight is None else self._train.weight * known

    def refits(self, refit: bool | str) -> bool:
        return self.mask is not None and refit is not False

    def whole(self) -> RankProblem:
        return RankProblem(self._everything, None, None, self._method, self._sides)

    def using(self, method: Method) -> RankProblem:
        """The same rows, for a method that differs only in how it trains."""
        other = copy.copy(self)
        other._method = method
        return other

    def evaluate(self, model: Fitted) -> dict[str, Any] | None:
        return None if self.validation is None else model.evaluate_parts([self.validation])

    def sample(self, model: Fitted) -> Dataset:
        rows = self._everything if model.encoder is not self.encoder else self._train
        some = rows.take(np.arange(0, len(rows), -(-len(rows) // SAMPLE_ROWS)))
        return Dataset(model.encode(some.x), np.ones(len(some), np.float32), some.weight)

    def initial_params(self) -> Any:
        config = self._method.config
        key, fields = jax.random.key(config.train.seed), len(self.encoder.columns)
        params = self.model.init(key, self.encoder.features, fields, self._method.rank)
        return jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), params)

    def fitted(
        self, params: Tree, optimizer: str = "none", l2: float = 0.0, neighbours: Any = None
    ) -> Fitted:
        """The model with these parameters. `fold_in` needs the method and the penalty."""
        penalties = np.full(
            (sum(jax.tree.leaves(self.model.tables)), len(self.encoder.parts)), float(l2)
        )
        counts = np.zeros(self.encoder.features, np.float32)
        record = Record(
            config=without_paths(self._method.config),
            encoder=self.encoder,
            target=self.target,
            params=to_arrays(params),
            baseline=None,
            progress=Progress(optimizer, {}, counts, penalties, 0.0),
            catalogue=self.catalogue,
            neighbours=neighbours,
        )
        return Fitted(record, self._method.code)


def _encoder(
    rows: Examples, method: Method, sides: Sequence[Side]
) -> tuple[TableEncoder, Catalogue]:
    table, data = rows.x, method.config.data
    assert isinstance(table, Table)
    user, item = key_columns(table, data)
    sides = [*sides, *implicit_sides(table, data.implicit)]
    sides += [
        *feature_sides(table, user, data.user_features),
        *feature_sides(table, item, data.item_features),
    ]
    used = list(
        dict.fromkeys(
            [user, item, *map(table.resolve, data.context), *(side.key for side in sides)]
        )
    )
    named = [
        data.weight,
        data.time,
        data.label,
        data.split_column,
        *data.user_features,
        *data.item_features,
    ]
    spoken_for = {*used, *(table.resolve(name) for name in named if name is not None)}
    options = msgspec.structs.replace(
        data, categorical=(user, item, *data.categorical), user=user, item=item
    )
    chosen = replace(table.select(used), positional=False)
    encoder = infer_encoder(chosen, options, sides, method.rules)
    ignored = {name: "not named as context" for name in table.names if name not in spoken_for}
    encoder.dropped |= ignored
    catalogue = Catalogue.of(
        encoder, replace(table, positional=False), options, None, rows.weights, rows.rejected
    )
    assert catalogue is not None
    return encoder, catalogue
