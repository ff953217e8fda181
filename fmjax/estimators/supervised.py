"""The classifier and the regressor."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import cloudpickle
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from fmjax.data.examples import Examples
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.estimators.base import CODE, TABLES, BaseFM, checked, sides_of
from fmjax.files import StrPath
from fmjax.fitted.loading import load
from fmjax.fitted.model import Fitted
from fmjax.io.frames import as_column
from fmjax.io.table import Sparse, Table
from fmjax.training.driver import fit
from fmjax.training.problem import prepare
from fmjax.training.progress import print_problem


@dataclass(eq=False, repr=False)
class _Estimator(BaseFM):
    """The parameters are the config's keys, and docs/config.md describes them. These differ:

    Args:
        model: a name, or a `Model` of your own.
        optimizer: a name, or any optax transformation.
        loss: a name, or a function of (score, target).
        ordinal: fit a regressor's target by ordered probit, with the solver "gibbs" or "als".
        side_tables: {key column: frame}, joined by that column and saved with the model.
        callback: called with an `Epoch` after each one.
        random_state: the seed of training and of the validation split.
        verbose: print what each column was taken for, and show a progress bar.

    Attributes:
        model_: the `Fitted` model.
        history_: a row for each epoch.
        best_epoch_: the epoch that was kept.
        validation_: the evaluation on the validation rows, beside a constant baseline's.
        diagnostics_: a Gibbs sampler's number of draws, and R-hat.
    """

    rank: int = 16
    _: KW_ONLY
    model: Any = "fm"
    order: int = 3
    hidden: Any = (64,)
    buckets: int | None = None
    solver: str = "optax"
    optimizer: Any = None
    loss: Any = None
    learning_rate: float | None = None
    schedule: str | None = None
    clip: float | None = None
    l2: float | str = "auto"
    l1: float = 0.0
    initializer: str = "normal"
    init_scale: float = 0.01
    epochs: int | None = None
    batch_size: int | None = None
    shuffle: bool = True
    average: bool | str = "auto"
    early_stopping: bool = True
    patience: int = 3
    monitor: str | None = None
    burn_in: int | None = None
    draws: int = 500
    max_megabytes: float = 256.0
    chains: int = 1
    ordinal: bool = False
    groups: Any = None
    implicit: Any = None
    validation_fraction: float | None = None
    split: str = "random"
    split_column: Any = None
    refit: bool | str = "auto"
    categorical: Any = None
    numeric: Any = None
    multivalued: Any = None
    dates: Any = None
    vectors: Any = None
    text: Any = None
    ignore: Any = None
    numbers: str = "auto"
    date_parts: Any = None
    date_format: str | None = None
    decimal: str | None = None
    min_count: int = 1
    hash_buckets: int | None = None
    side_tables: Any = None
    user: Any = None
    item: Any = None
    devices: int | str | None = None
    shard_tables: bool = False
    executor: str = "auto"
    threads: int | None = None
    callback: Any = None
    random_state: Any = 0
    verbose: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, eval_set: Any = None) -> Self:
        """Train afresh.

        Args:
            X: a pandas or polars frame, an array, or a SciPy sparse matrix.
            eval_set: (X, y) or (X, y, weight) to stop early on. Without it, rows are held out.
        """
        return self._fit(X, y, sample_weight, eval_set, None, None, update=False)

    @classmethod
    def load(cls, path: StrPath, model: Any = None) -> Self:
        """A saved model as an estimator, which `partial_fit` can go on training."""
        fitted = load(path, model)
        if (fitted.target.task == "regression") != (cls._task == "regression"):
            raise InputError(f"{path} holds a {fitted.target.task} model")
        config, names = fitted.config, cls._get_param_names()
        tables = [getattr(config, table) for table in TABLES]
        values = {n: getattr(t, n) for t in tables for n in t.__struct_fields__ if n in names}
        values |= {"model": model or config.model.name, "random_state": config.train.seed}
        values["ordinal"] = config.data.task == "ordinal"
        return cls(**values)._adopt(fitted, getattr(fitted.encoder, "inputs", None))

    def predict(self, X: Any) -> np.ndarray:
        """Labels, or the predictions of a regression."""
        return self._fitted().predict(self._input(X))

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """[rows, 2], with `solver="gibbs"`: of a new observation, or of a probability."""
        return self._fitted().predict_interval(self._input(X), level)

    def predict_std(self, X: Any) -> np.ndarray:
        """[rows]: the standard deviation of the same."""
        return self._fitted().predict_std(self._input(X))

    def unseen(self, X: Any) -> dict[str, int]:
        """For each column, the number of rows with a value that training did not meet."""
        return self._fitted().unseen(self._input(X))

    def _fit(
        self, X: Any, y: Any, weight: Any, eval_set: Any, classes: Any, start: Any, update: bool
    ) -> Self:
        config, custom = self._settings(update)
        source = self._input(X, update) if start else checked(X, fitting=True)
        train = Examples.of(source, _targets(y), weight)
        if isinstance(eval_set, list) and len(eval_set) == 1:  # as gradient-boosting tools take it
            eval_set = eval_set[0]
        validation = None
        if eval_set is not None:
            if not isinstance(eval_set, tuple | list) or len(eval_set) not in (2, 3):
                raise InputError("eval_set must be (X, y) or (X, y, sample_weight)")
            validation = Examples.of(checked(eval_set[0]), _targets(eval_set[1]), *eval_set[2:])
        target = None if start else self._target(_targets(y), classes)
        sides = sides_of(source, self.side_tables)
        problem = prepare(
            train,
            validation,
            config,
            sides=sides,
            target=target,
            start=start,
            update=update,
            standardise=custom.loss is None,
        )
        if self.verbose:
            print_problem(problem)
        found = fit(problem, config, custom, start=start, progress=bool(self.verbose))
        self.history_, self.best_epoch_ = found.history, found.best_epoch
        self.validation_, self.executor_ = found.validation, found.executor
        self.diagnostics_ = found.diagnostics
        return self._adopt(found.model, getattr(problem.encoder, "inputs", None))

    def _target(self, y: np.ndarray, classes: Any) -> Target | None:
        return None

    def _adopt(self, fitted: Fitted, names: list[str] | None) -> Self:
        self.model_ = fitted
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
        source = checked(X)
        if isinstance(source, Table):  # `set_params` may state a format after the fit
            now, then = (self.decimal, self.date_format), (trained.decimal, trained.date_format)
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

    def __getstate__(self) -> dict[str, Any]:
        """optax transformations are closures, which the standard pickle refuses."""
        state = dict(super().__getstate__())
        code = {name: state.pop(name) for name in CODE}
        return state | {"_code": cloudpickle.dumps(code)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        super().__setstate__(cloudpickle.loads(state.pop("_code")) | state)


class FMClassifier(ClassifierMixin, _Estimator):
    __doc__ = f"A factorization machine for two or more classes.\n\n{_Estimator.__doc__}"
    _task = "auto"

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more pass, over these rows. New categories get new rows of the tables.

        The first call needs `classes` if `y` lacks some.
        """
        start = getattr(self, "model_", None)
        if start and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise InputError(f"classes={classes} differs from the first call's {self.classes_}")
        return self._fit(X, y, sample_weight, None, classes, start, update=True)

    def decision_function(self, X: Any) -> np.ndarray:
        """Logits: [rows] for the second of two classes, else [rows, classes]."""
        return self._fitted().decision_function(self._input(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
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


class FMRegressor(RegressorMixin, _Estimator):
    __doc__ = f"A factorization machine for a numeric target.\n\n{_Estimator.__doc__}"
    _task = "regression"

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One more pass, over these rows. New categories get new rows of the tables."""
        return self._fit(
            X, y, sample_weight, None, None, getattr(self, "model_", None), update=True
        )


def _targets(y: Any) -> np.ndarray:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None")
    return column_or_1d(np.asarray(y), warn=True)
