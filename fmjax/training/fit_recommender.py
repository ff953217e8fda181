"""Fit the default ranker: choose its settings, run ALS, and add the item-item weights."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax.data.catalogue import Catalogue, id_parts
from fmjax.data.encoder import TableEncoder
from fmjax.data.examples import Examples
from fmjax.data.interactions import feature_sides
from fmjax.data.sides import Side
from fmjax.errors import InputError
from fmjax.fitted.histories import Histories, Neighbours
from fmjax.fitted.model import Fitted
from fmjax.fitted.record import to_arrays
from fmjax.fitted.towers import Towers
from fmjax.io.table import Table
from fmjax.machine import available_cores, check_fits
from fmjax.models.forms import Params
from fmjax.training.epochs import TrainState
from fmjax.training.fit_ranking import ImplicitAlsFit
from fmjax.training.method import Method
from fmjax.training.rank_problem import RankProblem
from fmjax.training.ranker_search import choose
from fmjax.training.recommender import Choice, Factors, Interactions

FEATURE_L2 = 3.0  # of the regression from side features to vectors
DIRECT_FEATURES = 4000  # up to here it is solved directly
UPDATE_SWEEPS = 4


class RecommenderFit(ImplicitAlsFit):
    """An epoch is a sweep of the final ALS. A resumed run chooses the same settings again."""

    reason = "ALS over all pairs of a user and an item, beside sparse item-item weights"

    def __init__(
        self, problem: RankProblem, method: Method, state: TrainState, epochs: int | None
    ) -> None:
        known = Histories.of(problem.catalogue)
        threads = method.config.train.threads or available_cores()
        items = id_parts(problem.encoder)[problem.finder.item].size
        if state.first:
            self._choice = Choice(**state.first["diagnostics"]["chosen"])
        else:
            self._choice = choose(known, items, _validation_pairs(problem), method.config, threads)
        self._data = Interactions(known, items, self._choice.half_life, threads)
        l2 = "auto" if self._choice.l2 is None else self._choice.l2
        super().__init__(problem, method.with_keys(rank=self._choice.rank, l2=l2), state, epochs)
        # Drawn apart from the other features, so that those cannot change the result.
        key, rank = jax.random.key(method.config.train.seed), self._choice.rank
        start = problem.model.init(key, known.users + items, 2, rank).v
        self._factors.users[:], self._factors.items[:] = np.split(start, [known.users])

    def diagnostics(self) -> dict[str, Any]:
        return {"chosen": self._choice._replace(l2=self._factors.l2)._asdict()}

    def model(self) -> Fitted:
        factors, decay = self._factors, self._choice.decay
        users = self._data.user_vectors(self._data.histories, factors.items, factors.l2, decay)
        params = _as_params(self._problem.finder, self._problem.encoder, users, factors.items)
        return self._problem.fitted(params, "als", factors.l2, self._neighbours)

    def _matrix(self) -> Any:
        return self._data.matrix

    @cached_property
    def _neighbours(self) -> Neighbours:
        return self._data.neighbours(self._choice.decay, self._choice.mix)


def updated(model: Fitted, rows: Examples, sides: Sequence[Side]) -> Fitted:
    """The ranker with these later rows too, after a few sweeps over all its pairs."""
    record, config = model.record, model.config
    if record.progress is None or record.progress.optimizer != "als":
        raise InputError("partial_fit needs a ranker with the default loss or als; fit it again")
    old, table, encoder = model.recommender(), rows.x, model.encoder
    assert isinstance(table, Table) and isinstance(encoder, TableEncoder)
    described = [(old.user, config.data.user_features), (old.item, config.data.item_features)]
    sides = [
        *sides,
        *(side for key, names in described for side in feature_sides(table, key, names)),
    ]
    encoder = encoder.grown(table, sides)[0]
    catalogue: Any = Catalogue.of(
        encoder, table, config.data, record.catalogue, rows.weights, rows.rejected
    )
    check_fits(encoder.features, model.rank, lambda: f"there are {encoder.features:,} features")
    earlier, threads = record.neighbours, config.train.threads or available_cores()
    decay, mix, half_life = (
        (earlier.decay, earlier.mix, earlier.half_life) if earlier else (1, 0, None)
    )
    data = Interactions(
        Histories.of(catalogue), id_parts(encoder)[old.item].size, half_life, threads
    )
    l2 = float(record.progress.l2[0, 0])
    factors = Factors.drawn(data, model.rank, l2, config.train.seed)
    factors.items[: len(old.trained_items)] = old.trained_items
    factors.sweep(UPDATE_SWEEPS)
    users = data.user_vectors(data.histories, factors.items, l2, decay)

    def with_params(params: Params) -> Fitted:
        progress = msgspec.structs.replace(record.progress, counts=np.zeros_like(params.w))  # type: ignore[type-var]
        changes = {"encoder": encoder, "catalogue": catalogue, "progress": progress}
        return Fitted(
            msgspec.structs.replace(record, **changes, params=to_arrays(params), neighbours=None)
        )

    zeros = Params._make(
        np.zeros(s, np.float32) for s in [(), encoder.features, (encoder.features, 1)]
    )
    found = with_params(_as_params(with_params(zeros).recommender(), encoder, users, factors.items))
    found.record.neighbours = earlier and data.neighbours(decay, mix)
    return found


def _validation_pairs(problem: RankProblem) -> Any:
    """Those whose user and item training knows; None without validation rows."""
    if problem.validation is None:
        return None
    parts, finder = id_parts(problem.encoder), problem.finder
    table: Any = problem.validation.x
    users, items = (parts[name].encode(table)[0] for name in (finder.user, finder.item))
    known = np.minimum(users, items) >= 0
    return users[known].astype(np.int64), items[known]


def _as_params(finder: Towers, encoder: Any, users: np.ndarray, items: np.ndarray) -> Params:
    """An FM in which each known user and item has just its vector from ALS.

    Side features get the vectors that predict those best, and the ids get what is left. So features
    change no score of known ids, and give vectors to cold ones.
    """
    v = np.zeros((encoder.features, items.shape[1]), np.float32)
    for key, vectors in [(finder.user, users), (finder.item, items)]:
        if encoder.through(key):
            x = finder.side_features(key).to_sparse()
            used = np.unique(x.indices)
            v[used] = _regression(x[:, used].astype(np.float64), vectors.astype(np.float64))
            vectors = vectors - x @ v
        v[finder.ids_of(key)] = vectors
    return Params._make([np.zeros((), np.float32), np.zeros(len(v), np.float32), v])


def _regression(x: Any, targets: np.ndarray) -> np.ndarray:
    from sklearn.linear_model import ridge_regression

    if not x.shape[1]:
        return np.zeros((0, targets.shape[1]))
    solver = "cholesky" if min(x.shape) <= DIRECT_FEATURES else "sparse_cg"
    return ridge_regression(x, targets, FEATURE_L2, solver=solver).reshape(-1, x.shape[1]).T
