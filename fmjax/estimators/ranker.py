"""The ranker."""

import logging
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fmjax.data.interactions import interactions
from fmjax.errors import InputError
from fmjax.estimators.base import BaseFM, checked, sides_of
from fmjax.fitted.ranking_evaluation import evaluate_ranking
from fmjax.training.rank import fit_ranker


@dataclass(eq=False, repr=False)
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
    context: Any = None
    user_features: Any = None
    item_features: Any = None
    side_tables: Any = None
    weight: Any = None
    time: Any = None
    label: Any = None
    rank: int = 32
    loss: str | None = None
    negatives: int | None = None
    optimizer: str = "adagrad"
    learning_rate: float | None = None
    l2: float | str = "auto"
    epochs: int | None = None
    batch_size: int | None = None
    early_stopping: bool = True
    validation_fraction: float | None = None
    split: str = "random"
    k: int = 10
    categorical: Any = None
    numeric: Any = None
    multivalued: Any = None
    dates: Any = None
    vectors: Any = None
    text: Any = None
    ignore: Any = None
    date_format: str | None = None
    decimal: str | None = None
    threads: int | None = None
    random_state: Any = 0
    verbose: bool = False

    _task: ClassVar[str] = "ranking"

    def fit(self, table: Any, y: None = None, eval_set: Any = None) -> Self:
        """`eval_set` is a table of other interactions, to stop early on."""
        config, custom = self._settings()
        if y is not None:
            raise InputError("a ranker takes no y; give validation rows as eval_set=")
        if custom.given:
            raise InputError("a ranker takes its loss and optimizer by name")
        train = interactions(checked(table, fitting=True), config.data, training=True)
        held = None if eval_set is None else interactions(checked(eval_set), config.data, False)
        found = fit_ranker(
            train, held, config, sides_of(train.x, self.side_tables), progress=self.verbose
        )
        self.model_, self.history_, self.validation_ = found.model, found.history, found.validation
        if dropped := getattr(found.model.encoder, "dropped", None):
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
