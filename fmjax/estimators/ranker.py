"""The ranker."""

import logging
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np

from fmjax.data.interactions import interactions
from fmjax.errors import InputError
from fmjax.estimators.base import BaseFM, checked
from fmjax.estimators.parameters import with_parameters
from fmjax.fitted.ranking_evaluation import evaluate_ranking
from fmjax.training.method import choose_method


@with_parameters(ranks=True)
class FMRanker(BaseFM):
    """A factorization machine that ranks items, from a table of interactions.

    The parameters are keys of the config; docs/recommending.md explains them. A column that none of
    them names is ignored, with a notice.

    Args:
        context: columns that belong to the interaction, and that `recommend` must then be given.
        user_features, item_features: columns that describe the user or the item.
        side_tables: {key column: frame}. An item that is only there is scored from its features.
        label: a column; only the rows in which it is positive count.
        loss: "als", "softmax" (sampled) or "bpr". By default ALS, or with features softmax.
    """

    user: Any = "user"
    item: Any = "item"
    _: KW_ONLY
    rank: int = 32
    k: int = 10
    side_tables: Any = None
    weight: Any = None
    time: Any = None
    random_state: Any = 0
    verbose: bool = False

    _task: ClassVar[str] = "ranking"

    def fit(self, table: Any, y: None = None, eval_set: Any = None) -> Self:
        """`eval_set` is a table of other interactions, to stop early on."""
        if y is not None:
            raise InputError("a ranker takes no y; give validation rows as eval_set=")
        method = choose_method(*self._settings(), has_sides=bool(self.side_tables))
        data = method.config.data
        train = interactions(checked(table, fitting=True), data, training=True)
        held = None if eval_set is None else interactions(checked(eval_set), data, False)
        self.model_ = self._train(method, train, held)
        if dropped := getattr(self.model_.encoder, "dropped", None):
            logging.getLogger("fmjax").warning("FMRanker ignores these columns: %s", dropped)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The score of each row's user, item and context."""
        return self._fitted().predict(X)

    def evaluate(self, table: Any, k: int | None = None) -> dict[str, float]:
        """NDCG, recall, precision, MAP and MRR at k, over the whole catalogue."""
        model = self._fitted()
        examples = model.examples(model.source(table))
        return evaluate_ranking(model.recommender(), examples, k or self.k)["metrics"]

    def score(self, table: Any, y: None = None) -> float:
        return self.evaluate(table)["ndcg"]
