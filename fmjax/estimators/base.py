"""What the estimators share."""

import os
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array, check_random_state

from fmjax import code_pickles
from fmjax.config import TABLES, Config, Reading, convert
from fmjax.data.column_types import KINDS
from fmjax.data.examples import Examples
from fmjax.data.sides import Side
from fmjax.errors import InputError
from fmjax.estimators.parameters import LISTS, RENAMED
from fmjax.files import StrPath
from fmjax.fitted.model import Fitted
from fmjax.io.layout import Expected
from fmjax.io.sources import as_source, is_path, read
from fmjax.io.table import Source, Table
from fmjax.training.driver import fit
from fmjax.training.method import Method
from fmjax.training.problem import prepare
from fmjax.training.progress import print_problem
from fmjax.training.warm_start import passes
from fmjax.user_code import UserCode

_LISTS = {*KINDS, *LISTS, "date_parts", "metrics"}
CODE = ("model", "loss", "optimizer", "callback")  # each may be an object of the user's own


class BaseFM(BaseEstimator):
    """Parameters to a config, and calls to the fitted model."""

    _task: ClassVar[str]
    model_: Fitted
    side_tables: Any
    verbose: bool

    def save(self, path: StrPath) -> None:
        """Write the model and its encoder to one file, atomically.

        Args:
            path: the file, which `load` and `fmjax.load` open.
        """
        self._fitted().save(path)

    def recommend(self, users: Any = None, k: int = 10, **options: Any) -> Any:
        """Find the best items for each user, exactly.

        Args:
            users: one id, a list of ids, or a frame with the user and context columns.
            k: the number of items for each user.
            options: `history`, `context`, `candidates`, `exclude_seen`, `exclude` and `as_frame`,
                as for `Fitted.recommend`.

        Returns:
            A pandas frame with the user, any context, the item and its `score`, best first.
        """
        return self._fitted().recommend(users, k, **options)

    def similar_items(self, items: Any, k: int = 10, **options: Any) -> Any:
        """Find the items whose vectors are nearest by cosine similarity.

        Args:
            items: one id, or a list of ids.
            k: the number of neighbours of each.
            options: `candidates`, as for `Fitted.similar_items`.

        Returns:
            A pandas frame with the item, the `similar` item and their cosine as `score`.
        """
        return self._fitted().similar_items(items, k, **options)

    def fold_in(self, interactions: Any) -> Self:
        """Learn new users from a few rows each, with all other parameters fixed.

        Args:
            interactions: a frame or dict with the training columns, and with any target as `y`.

        Returns:
            The estimator, which now knows these users.
        """
        self.model_ = self._fitted().fold_in(interactions)
        self.__dict__.pop("_first_rows", None)  # starting again from those would lose these users
        return self

    def explain(self, X: Any, **options: Any) -> Any:
        """Compute each column's exact Shapley value in each row, for a second-order FM.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.
            options: `background` and `label`, as for `Fitted.explain`.

        Returns:
            An `Explanation`, whose `values` is a [rows, columns] frame.
        """
        return self._fitted().explain(X, **options)

    def __getstate__(self) -> dict[str, Any]:
        """Models and optax transformations are closures, which the standard pickle refuses."""
        state = dict(super().__getstate__())
        code = {name: state.pop(name) for name in CODE if name in state}
        return state | {"_code": code_pickles.dumps(code)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        code = code_pickles.loads(state.pop("_code")) if "_code" in state else {}
        super().__setstate__(code | state)

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        """scikit-learn inspects the long signature anew for each fit."""
        return super()._get_param_names()

    @classmethod
    def _with_settings_of(cls, fitted: Fitted, model: Any, loss: Any) -> Self:
        config, names = fitted.config, cls._get_param_names()
        tables = [getattr(config, table) for table in TABLES]
        values = {n: getattr(t, n) for t in tables for n in t.__struct_fields__}
        values |= {"model": model or config.model.name, "random_state": config.train.seed}
        values |= {"loss": loss or config.train.loss, "model_options": config.model.options}
        values["ordinal"] = config.data.task == "ordinal"
        return cls(**{name: value for name, value in values.items() if name in names})

    def _settings(self, update: bool = False) -> tuple[Config, UserCode]:
        values = {name: plain(value) for name, value in self.get_params(deep=False).items()}
        code = {n: values.pop(n) for n in CODE if not isinstance(values.get(n), str | None)}
        seed = values["random_state"]
        seed = seed if isinstance(seed, int) else int(check_random_state(seed).randint(2**31))
        values |= {key: values.get(name) for key, name in RENAMED.items()}
        values |= {"seed": seed, "split_seed": seed}
        for name in _LISTS:
            values.setdefault(name, None)
            values[name] = [values[name]] if isinstance(values[name], str | int) else values[name]
        if values.get("ordinal") and self._task != "regression":
            raise InputError("ordinal targets are for FMRegressor")
        values["task"] = "ordinal" if values.get("ordinal") else self._task
        values["groups"] = values.get("groups") and os.fspath(values["groups"])
        if update:
            if values["solver"] != "optax" or values["name"] == "auto":
                raise InputError("partial_fit needs solver='optax', and a model other than 'auto'")
            values["epochs"] = passes(values["half_life"])
        tables = {
            table: {
                key: values[key] for key in kind.__struct_fields__ if values.get(key) is not None
            }
            for table, kind in TABLES.items()
        }
        return convert(tables, Config), UserCode(**{name: getattr(self, name) for name in code})

    def _train(
        self, method: Method, train: Examples, validation: Examples | None, **options: Any
    ) -> Fitted:
        """Fit, and keep what training reports. The options are those of `prepare`."""
        sides = sides_of(train.x, self.side_tables)
        problem = prepare(train, validation, method, sides=sides, **options)
        if self.verbose:
            print_problem(problem)
        found = fit(problem, method, progress=bool(self.verbose))
        self.history_, self.best_epoch_ = found.history, found.best_epoch
        self.validation_, self.executor_ = found.validation, found.executor
        self.diagnostics_ = found.diagnostics
        return found.model

    def _fitted(self) -> Fitted:
        if not hasattr(self, "model_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self.model_


def checked(X: Any, fitting: bool = False) -> Source:
    if is_path(X):
        raise InputError("an estimator trains on frames and arrays; for files, use fmjax.run")
    source = as_source(X)
    if fitting and (not len(source) or (isinstance(source, Table) and not source.names)):
        check_array(np.empty((len(source), len(getattr(source, "names", "x")))))  # it says which
    return source


def sides_of(source: Source, frames: Any) -> list[Side]:
    sides: list[Side] = []
    for key, frame in (frames or {}).items():
        table = read(frame, Reading(), Expected([str(key)])) if is_path(frame) else as_source(frame)
        if not (isinstance(source, Table) and isinstance(table, Table)):
            raise InputError("side tables join only to a table")
        taken = [*source.names, *(name for side in sides for name in side.columns)]
        sides.append(Side.of(table, source.resolve(key), None, None, taken, str(key)))
    return sides


def plain(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's, which a config takes."""
    if isinstance(value, list | range | set):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
