"""The ranker."""

import logging
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np

from fmjax.config import DataConfig, changed, convert, with_keys
from fmjax.data.interactions import interactions
from fmjax.errors import InputError
from fmjax.estimators.base import BaseFM, checked, plain, sides_of
from fmjax.estimators.parameters import documented, with_parameters
from fmjax.files import StrPath
from fmjax.fitted.explain import background_of
from fmjax.fitted.loading import load
from fmjax.fitted.ranking_evaluation import evaluate_ranking
from fmjax.training.fit_recommender import updated
from fmjax.training.method import choose_method
from fmjax.training.recommender import Choice


@documented
@with_parameters(ranks=True)
class FMRanker(BaseFM):
    """A factorization machine that ranks items, trained on a table of interactions.

    By default it is ALS with sparse item-item weights, and tunes its own settings on held-out rows;
    with context it is trained by sampled softmax. A column that no parameter names is ignored, with
    a notice.

    Attributes:
        model_: the `Fitted` model.
        history_: a dict of metrics for each epoch.
        validation_: the evaluation on the validation rows, beside ranking by popularity.
        diagnostics_: the settings that the default ranker chose.

    Examples:
        >>> log = {"user": ["a", "a", "b", "b", "c"], "item": ["x", "y", "x", "z", "y"]}
        >>> fmjax.FMRanker().fit(log).recommend("a", k=1)["item"].tolist()
        ['z']
    """

    user: Any = "user"
    item: Any = "item"
    _: KW_ONLY
    rank: Any = "auto"
    k: Any = 10
    side_tables: Any = None
    weight: Any = None
    time: Any = None
    callback: Any = None
    random_state: Any = 0
    verbose: bool = False

    _task: ClassVar[str] = "ranking"

    def fit(self, table: Any, y: None = None, eval_set: Any = None) -> Self:
        """Train a new ranker.

        Args:
            table: a frame with a row for each interaction.
            y: must be None. It is there for scikit-learn's pipelines.
            eval_set: a frame of other interactions, for choosing settings or stopping early.

        Returns:
            The estimator.
        """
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

    def partial_fit(self, table: Any, y: None = None) -> Self:
        """Add later interactions, which may have new users and items. The chosen settings stay.

        Args:
            table: a frame of the new interactions. The first call is a `fit`.
            y: must be None.

        Returns:
            The estimator.
        """
        if y is not None or not hasattr(self, "model_"):
            return self.fit(table, y)
        now, then = changed(self._settings()[0]), changed(self.model_.config)
        for key in [key for key in (*Choice._fields, "loss") if now.get(key) != then.get(key)]:
            raise InputError(
                f"partial_fit keeps the {key} of the first fit; fit again to change it"
            )
        rows = interactions(checked(table, fitting=True), self.model_.config.data, training=True)
        model = updated(self.model_, rows, sides_of(rows.x, self.side_tables))
        model.record.background = background_of(model, model.encode(rows.x), rows.weight)
        self.model_ = model
        return self

    @classmethod
    def load(cls, path: StrPath, model: Any = None, loss: Any = None) -> Self:
        """A saved ranker as an estimator, which `partial_fit` can go on training.

        Args:
            path: a model file, or a run's folder.
            model, loss: your own, if it was trained with them.

        Returns:
            The estimator.
        """
        fitted = load(path, model, loss)
        if fitted.target.task != "ranking":
            raise InputError(f"{path} holds a {fitted.target.task} model")
        ranker = cls._with_settings_of(fitted, model, loss)
        ranker.model_, ranker.diagnostics_ = fitted, None
        if (term := fitted.record.neighbours) and (progress := fitted.record.progress):
            choice = Choice(
                fitted.rank, float(progress.l2[0, 0]), term.decay, term.mix, term.half_life
            )
            ranker.diagnostics_ = {"chosen": choice._asdict()}
        return ranker

    def predict(self, X: Any) -> np.ndarray:
        """Score pairs of a user and an item.

        Args:
            X: a frame or dict with the user, the item and any context.

        Returns:
            An array of shape [rows], on the scale of `recommend`.
        """
        return self._fitted().predict(X)

    def evaluate(
        self,
        table: Any,
        k: Any = None,
        *,
        sampled_negatives: int | None = None,
        repeats: bool | None = None,
    ) -> dict[str, float]:
        """NDCG, recall, precision, MAP, MRR, hit rate and coverage at k.

        Args:
            table: the interactions to find.
            k: the length of the lists, or several lengths. Like the others, it is by default the
                estimator's parameter of that name.
            sampled_negatives: rank each item among so many others, and not the whole catalogue.
            repeats: offer and count the items that a user had in training.

        Returns:
            Each metric by its name, which ends in `@k` if `k` is a list.
        """
        model = self._fitted()
        given = {"k": k, "sampled_negatives": sampled_negatives, "repeats": repeats}
        given = {key: plain(getattr(self, key) if x is None else x) for key, x in given.items()}
        data = convert(given, DataConfig)
        config = with_keys(model.config, **{key: getattr(data, key) for key in given})
        examples = model.examples(model.source(table))
        return evaluate_ranking(model.recommender(), examples, config)["metrics"]

    def score(self, table: Any, y: None = None) -> float:
        """Measure the ranker for scikit-learn's model selection.

        Args:
            table: the interactions to find.
            y: is ignored.

        Returns:
            The NDCG at the first `k`.
        """
        return next(iter(self.evaluate(table).values()))  # NDCG at the first k
