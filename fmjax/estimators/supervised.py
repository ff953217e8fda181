"""The classifier and the regressor."""

import logging
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from fmjax.data.examples import Examples
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.estimators.base import BaseFM, checked
from fmjax.estimators.first_rows import ENOUGH_ROWS, FirstRows
from fmjax.estimators.parameters import documented, with_parameters
from fmjax.files import StrPath
from fmjax.fitted.loading import load
from fmjax.fitted.model import Fitted
from fmjax.io.frames import as_column
from fmjax.io.table import Sparse, Table
from fmjax.objectives import BUILT_IN
from fmjax.training.method import Method, choose_method


@with_parameters(ranks=False)
class _Estimator(BaseFM):
    """What the classifier and the regressor share.

    Attributes:
        model_: the `Fitted` model.
        history_: a dict of metrics for each epoch.
        best_epoch_: the epoch that was kept.
        validation_: the evaluation on the validation rows, beside a constant baseline's.
        executor_: "fused" or "xla", whichever ran.
        diagnostics_: a Gibbs sampler's number of draws and R-hat, or what `auto` chose.
    """

    rank: int = 16
    _: KW_ONLY
    optimizer: Any = None
    ordinal: bool = False
    side_tables: Any = None
    decimal: str | None = None
    date_format: str | None = None
    callback: Any = None
    random_state: Any = 0
    verbose: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Infer the columns' types, and train a new model.

        Args:
            X: [rows, columns], as a pandas or polars frame, an array or a SciPy sparse matrix.
            y: [rows] labels or numbers.
            sample_weight: [rows] frequency weights.
            eval_set: (X, y) or (X, y, sample_weight) for early stopping. Without it, some training
                rows are held out.

        Returns:
            The estimator.
        """
        method = choose_method(*self._settings())
        train = Examples.of(checked(X, fitting=True), _targets(y), sample_weight)
        if isinstance(eval_set, list) and len(eval_set) == 1:  # as gradient-boosting tools take it
            eval_set = eval_set[0]
        validation = None
        if eval_set is not None:
            if not isinstance(eval_set, tuple | list) or len(eval_set) not in (2, 3):
                raise InputError("eval_set must be (X, y) or (X, y, sample_weight)")
            validation = Examples.of(checked(eval_set[0]), _targets(eval_set[1]), *eval_set[2:])
        self._adopt(self._train(method, train, validation, target=self._target(_targets(y), None)))
        self._first_rows: FirstRows | None = None
        return self

    @classmethod
    def load(cls, path: StrPath, model: Any = None, loss: Any = None) -> Self:
        """Open a saved model as an estimator, which `partial_fit` can go on training.

        Args:
            path: a model file, or a run's folder.
            model, loss: your own, if it was trained with them.

        Returns:
            The fitted estimator.
        """
        fitted = load(path, model, loss)
        if (fitted.target.task == "regression") != (cls._task == "regression"):
            raise InputError(f"{path} holds a {fitted.target.task} model")
        return cls._with_settings_of(fitted, model, loss)._adopt(fitted)

    def predict(self, X: Any) -> np.ndarray:
        """Predict a label or a number for each row.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            An array of shape [rows].
        """
        return self._fitted().predict(self._input(X))

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Compute posterior predictive intervals. It needs `solver="gibbs"`.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.
            level: the probability that an interval covers.

        Returns:
            The lower and upper ends, of shape [rows, 2], for a new observation or a probability.
        """
        return self._fitted().predict_interval(self._input(X), level)

    def predict_std(self, X: Any) -> np.ndarray:
        """Compute the posterior predictive standard deviation. It needs `solver="gibbs"`.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            An array of shape [rows], for a new observation or a probability.
        """
        return self._fitted().predict_std(self._input(X))

    def unseen(self, X: Any) -> dict[str, int]:
        """Count the values that did not occur in training.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            For each column, the number of rows with such a value.
        """
        return self._fitted().unseen(self._input(X))

    def _update(self, X: Any, y: Any, weight: Any, classes: Any) -> Self:
        """Go on from the model; or start again, if its schema is from far fewer rows than now."""
        start, y = getattr(self, "model_", None), _targets(y)
        method = choose_method(*self._settings(update=True), start)
        source = self._input(X, may_grow=True) if start else checked(X, fitting=True)
        train, first = Examples.of(source, y, weight), getattr(self, "_first_rows", None)
        if start and start.config.data.negative_rate != method.config.data.negative_rate:
            first = None  # the earlier rows were sampled otherwise

        def trained(method: Method, rows: Examples, classes: Any) -> Fitted:
            target = None if method.start else self._target(y, classes)
            return self._train(method, rows, None, target=target, update=True)

        given = start.broadcast(X) if start else X, y, weight
        first = (first or FirstRows()).added(*given) if first or not start else None
        if start and first and first.inferred == first.rows:
            afresh = method._replace(start=None)
            try:
                model = trained(afresh, first.examples(start.encoder), start.classes_)
            except InputError as error:  # if these rows are sound, an earlier call's were not
                model, first = trained(afresh, train, start.classes_), FirstRows().added(*given)
                logging.getLogger("fmjax").warning("partial_fit drops its earlier rows: %s", error)
        else:
            model = trained(method, train, classes)
        self._adopt(model)
        self._first_rows = first if first and first.inferred < ENOUGH_ROWS else None
        return self

    def _target(self, y: np.ndarray, classes: Any) -> Target | None:
        return None

    def _adopt(self, fitted: Fitted) -> Self:
        self.model_, names = fitted, getattr(fitted.encoder, "inputs", None)
        self.n_features_in_ = fitted.encoder.features if names is None else len(names)
        self.__dict__.pop("feature_names_in_", None)
        if names and not all(map(str.isdecimal, names)):
            self.feature_names_in_ = np.array(names, object)
        if fitted.target.classes:
            self.classes_ = fitted.classes_
        return self

    def _input(self, X: Any, may_grow: bool = False) -> Any:
        trained = self._fitted().config.data
        if isinstance(X, str | os.PathLike):
            return X
        now, then = (self.decimal, self.date_format), (trained.decimal, trained.date_format)
        if isinstance(X, Mapping) and now == then and not may_grow:
            return X
        source = checked(self._fitted().broadcast(X))
        if isinstance(source, Table):  # `set_params` may state a format after the fit
            source = source.stating(
                *(a if a != b else None for a, b in zip(now, then, strict=True))
            )
        if isinstance(source, Table) and not source.positional:
            return source
        width = source.rows.features if isinstance(source, Sparse) else len(source.names)
        grows = may_grow and isinstance(source, Sparse) and width > self.n_features_in_
        if width != self.n_features_in_ and not grows:
            raise InputError(
                f"X has {width} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        return source

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        model, loss = state.get("model_"), self.__dict__["loss"]
        if model and callable(loss) and model.config.train.loss == "custom" and not model.code.loss:
            model.code = model.code._replace(loss=loss).checked()  # release 0.2.0 kept it only here


@documented
class FMClassifier(ClassifierMixin, _Estimator):
    """A factorization machine for two or more classes, as a scikit-learn estimator.

    Examples:
        >>> flights = fmjax.load_dataset("flights")[:500]
        >>> model = fmjax.FMClassifier(epochs=2).fit(flights[["carrier", "dest"]], flights["late"])
        >>> model.predict_proba({"carrier": "UA", "dest": ["MIA", "ORD", "LAX"]}).shape
        (3, 2)
    """

    _task = "auto"

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update the model with one pass over new rows. New categories get new parameters.

        Args:
            X: a frame, an array or a sparse matrix, with the columns of the first call.
            y: [rows] labels.
            classes: all the labels. The first call needs them if `y` lacks some.
            sample_weight: [rows] frequency weights.

        Returns:
            The estimator.
        """
        start = getattr(self, "model_", None)
        if start and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise InputError(f"classes={classes} differs from the first call's {self.classes_}")
        return self._update(X, y, sample_weight, classes)

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the logits, or the probits after Gibbs sampling or ALS.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            An array of shape [rows] for the second of two classes, and else [rows, classes].
        """
        return self._fitted().decision_function(self._input(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            An array of shape [rows, classes], in the order of `classes_`.
        """
        return self._fitted().predict_proba(self._input(X))

    def _target(self, y: np.ndarray, classes: Any) -> Target:
        column = as_column(y, "y")
        if y.dtype.kind == "f":
            Target("y", "regression").numbers(column)  # for the position of a NaN
        elif y.dtype.kind == "O":
            for at in [i for i, v in enumerate(column.values) if v is None or v != v][:1]:
                raise column.error(at, "is a missing target")
        labels = np.unique(y if classes is None else classes)
        if len(labels) > 2:  # any two labels are binary
            check_classification_targets(labels.repeat(3))
        return Target.of_classes("y", labels)


@documented
class FMRegressor(RegressorMixin, _Estimator):
    """A factorization machine for a numeric target, as a scikit-learn estimator."""

    _task = "regression"

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measure the model by the loss that it was trained with. Higher is better.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.
            y: [rows] targets.
            sample_weight: [rows] weights.

        Returns:
            R² for the squared loss. For the other built-in losses it is D², the share of the best
            constant's loss that the model removes. For a loss of your own it is minus the mean
            loss.
        """
        model = self._fitted()
        task = model.task
        if "loss" not in task.metrics:
            return float(super().score(X, y, sample_weight))
        rows = Examples.of(model.source(self._input(X)), _targets(y), sample_weight)
        targets, mean_loss = (
            model.schema.targets(rows),
            lambda s: task.evaluate(s, targets, rows.weight)["loss"],
        )
        loss = mean_loss(model.predictor.scores(model.encoded(rows.x).x))
        if model.config.train.loss not in BUILT_IN:
            return -loss
        constant = mean_loss(np.full(len(rows), task.best_constant(targets, rows.weight)))
        return 1 - loss / constant if constant > 0 else float(loss <= 0)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update the model with one pass over new rows. New categories get new parameters.

        Args:
            X: a frame, an array or a sparse matrix, with the columns of the first call.
            y: [rows] targets.
            sample_weight: [rows] frequency weights.

        Returns:
            The estimator.
        """
        return self._update(X, y, sample_weight, None)


def _targets(y: Any) -> np.ndarray:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None")
    return column_or_1d(np.asarray(y), warn=True)
