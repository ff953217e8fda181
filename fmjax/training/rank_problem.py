"""From a table of interactions to what a ranker's solvers take."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax.config import Config
from fmjax.data.catalogue import Catalogue
from fmjax.data.encoder import TableEncoder
from fmjax.data.examples import Examples
from fmjax.data.interactions import feature_sides, key_columns
from fmjax.data.relational import implicit_sides
from fmjax.data.schema import infer_encoder
from fmjax.data.sides import Side
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.fitted.model import Fitted, to_arrays, without_paths
from fmjax.fitted.record import Progress, Record
from fmjax.io.table import Table
from fmjax.machine import check_fits
from fmjax.models import registry
from fmjax.models.interface import Tree


class RankProblem:
    """
    Attributes:
        start: the initial parameters.
        taken: the position of each row's item in the catalogue, or −1.
        weight: of each row; 0 where the item is not in the catalogue.
    """

    def __init__(
        self,
        train: Examples,
        validation: Examples | None,
        config: Config,
        sides: Sequence[Side],
        rules: int,
    ) -> None:
        assert isinstance(train.x, Table)
        self.table, self.validation, self.config = train.x, validation, config
        self.encoder, self.catalogue = _encoder(self.table, config, sides, rules)
        features, rank = self.encoder.features, config.model.rank
        check_fits(features, rank, lambda: f"there are {features:,} features")
        key = jax.random.key(config.train.seed)
        self.start = registry.build(config.model).init(key, features, 0, rank)
        self.finder = self.model(self.start).recommender()
        self.taken = self.finder.positions(self.table)
        known = self.taken >= 0
        self.weight = known.astype(np.float32) if train.weight is None else train.weight * known
        if np.count_nonzero(np.bincount(self.taken[known])) < 2:
            raise InputError("ranking needs interactions with two items or more")

    def model(self, params: Tree, progress: Progress | None = None) -> Fitted:
        record = Record(
            config=without_paths(self.config),
            encoder=self.encoder,
            target=Target("interaction", "ranking"),
            params=to_arrays(params),
            baseline=None,
            progress=progress,
            catalogue=self.catalogue,
        )
        return Fitted(record)

    def evaluate(self, params: Tree) -> dict[str, Any] | None:
        """On the validation rows, if there are any."""
        if self.validation is None:
            return None
        return self.model(params).evaluate_parts([self.validation])


def _encoder(
    table: Table, config: Config, sides: Sequence[Side], rules: int
) -> tuple[TableEncoder, Catalogue]:
    data = config.data
    user, item = key_columns(table, config.data)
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
    if data.hash_buckets or data.min_count > 1:
        raise InputError(
            "ranking lists every user and item, so it takes no hash_buckets or min_count"
        )
    options = msgspec.structs.replace(
        data, categorical=(user, item, *data.categorical), user=user, item=item
    )
    chosen = replace(table.select(used), positional=False)
    encoder = infer_encoder(chosen, options, sides, rules)
    ignored = {name: "not named as context" for name in table.names if name not in spoken_for}
    encoder.dropped |= ignored
    catalogue = Catalogue.of(encoder, chosen, options)
    assert catalogue is not None
    return encoder, catalogue
