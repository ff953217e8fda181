"""A trained model: it predicts from the same raw input that it was trained on."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax import code_pickles, markup, objectives
from fmjax.arrays import all_finite
from fmjax.config import READING_KEYS, USUAL_RANK, Config, DataConfig, convert
from fmjax.data.derived import Leaves, with_derived
from fmjax.data.examples import Examples, concatenate
from fmjax.data.groups import auc_groups
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.fitted import predictors, storage
from fmjax.fitted.evaluation import Tally
from fmjax.fitted.explain import Explanation
from fmjax.fitted.fold_in import fold_in
from fmjax.fitted.ranking_evaluation import evaluate_ranking
from fmjax.fitted.recommend import Recommender
from fmjax.fitted.record import Record, from_arrays, to_arrays
from fmjax.fitted.requests import RequestReader
from fmjax.io.concatenate import join_sources
from fmjax.io.sources import is_path
from fmjax.io.table import Table
from fmjax.models import registry
from fmjax.models.fm import FM
from fmjax.models.forms import Params
from fmjax.models.hofm import hofm
from fmjax.models.interface import Model, Tree, stacked
from fmjax.objectives import Objective
from fmjax.rows import Dataset, Rows
from fmjax.tasks import Task
from fmjax.user_code import UserCode


class Fitted(RequestReader):
    """A trained model with its encoder, so it predicts from the raw input that it was trained on.

    `fmjax.load` returns one, an estimator has one as `model_`, and a run as `model`. It never
    changes, and threads may share it.

    Attributes:
        model: the `Model` whose score it computes.
        is_fm: whether that is the second-order FM, over the encoder's features alone.
        derived: the crosses and tree leaves that `auto` added to those features.
        encoder: what turns raw input into rows of features.
        target: the task, the classes, and the scaling of a regression.
        reading: the keys that were given to `with_reading`.
        unused_rows: after `fold_in`, how many rows it could not use, by cause.
    """

    def __init__(
        self, record: Record, code: UserCode | None = None, reading: dict[str, Any] | None = None
    ) -> None:
        super().__init__(record, reading or {})
        self.code = UserCode(*(code or ())[:2])  # the model and the loss
        if record.blend:
            model = hofm(3) if "v3" in record.params else FM
        else:
            model = self.code.model or registry.build(self.config.model)
        self.derived = record.blend.derived if record.blend else []
        self.is_fm = model == FM and not self.derived and self.code.model is None
        self.model = with_outputs(model.current(), self.target)
        if record.posterior is not None:
            self.model = stacked(FM, record.posterior.noise.size)
        self._params = from_arrays(record.params, self.model.tables)
        self._shown: Tree = None
        self.unused_rows: dict[str, int] = {}
        self._recommenders: dict[Any, Recommender] = {}

    @property
    def params(self) -> Tree:
        """The parameters, as read-only arrays. A regression's are for the standardised target."""
        if self._shown is None:
            self._shown = jax.tree.map(_read_only, self._params)
            self._shown_leaves = list(map(id, leaves := jax.tree.leaves(self._shown))), leaves
        return self._shown

    @params.setter
    def params(self, params: Tree) -> None:
        raise AttributeError("a fitted model does not change; with_params gives a new one")

    def _check_unchanged(self) -> None:
        """The arrays refuse writes, but a dict cannot refuse a new entry and still be a pytree."""
        if (
            self._shown is not None
            and list(map(id, jax.tree.leaves(self._shown))) != self._shown_leaves[0]
        ):
            self._shown = None
            raise InputError("params was changed in place, which has no effect; use with_params")

    def with_params(self, params: Tree, *, target_units: bool = False) -> Fitted:
        """A model with the same encoder and target, and other parameters.

        Args:
            params: a pytree like `self.params`. It is copied.
            target_units: they are like `fm_params()`, for a target that is not standardised.

        Returns:
            A new `Fitted`. Its `explain` needs `background=`, as the training means are unknown.
        """
        if target_units:
            if self.record.posterior or not isinstance(params, Params):
                raise InputError("target_units is for the Params of one second-order FM")
            (w0, w, v), scale = params, self.target.scale
            params = Params((w0 - self.target.offset) / scale, w / scale, v / scale**0.5)
        given = to_arrays(from_arrays(to_arrays(params), self.model.tables))
        for name, old in self.record.params.items():
            if given[name].shape != old.shape:
                raise InputError(f"{name} has the shape {given[name].shape}, not {old.shape}")
            given[name] = np.array(given[name], old.dtype)
            if not all_finite(given[name]):
                raise InputError(f"{name} is not all finite")
        record = msgspec.structs.replace(self.record, params=given, background=None)
        return Fitted(record, self.code, self.reading)

    @cached_property
    def task(self) -> Task:
        """The objective that was trained; InputError if it is the user's and is not at hand."""
        settings, objective = self.config.train, self.code.loss
        if objective is None and settings.loss == registry.CUSTOM:  # raw scores need no code
            objective = Objective(registry.CUSTOM, _missing_loss, bare=True)
        elif settings.loss is not None:
            objective = objective or objectives.find_objective(settings.loss)
            objective = objective.with_options(settings.loss_options)
        task = task_of(self.config, self.target, objective)
        if task.objective.function is not _missing_loss:
            task.check_probe(self.record.loss_probe)
        known = {"group_auc", *objectives.METRICS, *objectives.TASK_METRICS[task.kind]}
        return replace(task, extra=tuple(name for name in task.extra if name in known))

    @property
    def predictor(self) -> predictors.Predictor:
        self._check_unchanged()
        return self._predictor

    @cached_property
    def _predictor(self) -> predictors.Predictor:
        if self.target.task == "ranking":
            return predictors.RankingPredictor(self.record, self.recommender)
        owner = weakref.proxy(self)  # a cycle would delay freeing the parameters
        kind = predictors.NormalizedPredictor if self.record.normalized else predictors.Predictor
        kind = predictors.PosteriorPredictor if self.record.posterior else kind
        return kind(self.record, self.model, self._params, lambda: owner.task)

    @property
    def rank(self) -> int:
        """The length of each feature's vector."""
        rank = self.config.model.rank
        if rank == "auto":
            return int(self.record.params["v"].shape[-1]) if self.is_fm else USUAL_RANK
        return rank

    @property
    def classes_(self) -> np.ndarray:
        """The labels, or the values of an ordinal target."""
        return self.target.labels

    @property
    def feature_names(self) -> list[str]:
        """The name of each row of the tables, such as `carrier=UA`."""
        added = [f"cross #{i}" for i in range(self.crosses)]
        for block in self.derived:
            kind = "leaf" if isinstance(block, Leaves) else "cross"
            added += [f"{kind} #{len(added) + i}" for i in range(len(block.groups))]
        return self.encoder.feature_names() + added

    def encode(self, X: Any) -> Rows | np.ndarray:
        """Encode raw input as the features that the model sees.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            `Rows`, whose ids `feature_names` names; or a [rows, features] matrix for a dense model.
        """
        x = self.encoded(X, blocked=False).x
        return x[0] if self.record.normalized else with_derived(x, self.derived)

    def unseen(self, X: Any) -> dict[str, int]:
        """Count the values that did not occur in training.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            For each column, the number of rows with such a value.
        """
        return self.encoded(X, count=True).unseen

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the raw scores, before any link.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            An array of shape [rows], or [rows, classes] for more than two classes. A classifier's
            scores are logits, or probits after Gibbs sampling or ALS.
        """
        return self._output(X, "score")

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            An array of shape [rows, classes], in the order of `classes_`.
        """
        if not len(self.classes_):
            raise InputError("a regression has no probabilities; use predict")
        return self._output(X, "probability")

    def predict(self, X: Any) -> np.ndarray:
        """Predict a label or a number for each row.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path. In a dict, a single value beside lists is repeated for each row.

        Returns:
            An array of shape [rows], with a classifier's labels, a regression's predictions or a
            ranker's scores.
        """
        return self._output(X, "label" if self.target.classes else "prediction")

    def _output(self, X: Any, kind: str) -> np.ndarray:
        return self.predictor.outputs(self.encoded_once(X, self._sums_apart), kind)[kind]

    @cached_property
    def _sums_apart(self) -> bool:
        """Whether the score is a function of sums over the row, to which each column adds."""
        adds_features = self.derived or self.crosses or self.target.task == "ranking"
        return bool(self.model.pool and not self.model.pairs and not adds_features)

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Compute central posterior predictive intervals, for a model from Gibbs sampling.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.
            level: the probability that an interval covers.

        Returns:
            The lower and upper ends, of shape [rows, 2]. They bound a new observation, noise
            included; or for a binary target, its probability.
        """
        if not 0 < level < 1:
            raise InputError(f"the level must be between 0 and 1, such as 0.9, not {level}")
        ends = self.predictor.draws.interval(self.encoded(X).x, level, bool(self.target.classes))
        target = self.target
        return target.labels[ends] if target.levels else ends * target.scale + target.offset

    def predict_std(self, X: Any) -> np.ndarray:
        """Compute the posterior predictive standard deviation, for a model from Gibbs sampling.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.

        Returns:
            An array of shape [rows], in the target's units and with the noise included. For a
            binary target it is the standard deviation of the probability.
        """
        return self.target.scale * self.predictor.draws.spread(
            self.encoded(X).x, bool(self.target.classes)
        )

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Measure the model on labelled rows.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.
            y: [rows] targets. By default they are read from the target column of `X`.
            sample_weight: [rows] weights, if `y` is given.

        Returns:
            A dict with the `metrics`, those of the best constant as `baseline`, the `calibration`,
            and each column's share of `unseen` values.
        """
        if y is not None:
            return self.evaluate_parts([Examples.of(self.source(X), y, sample_weight)])
        return self.evaluate_parts(map(self.examples, filter(len, self.example_sources(X))))

    def evaluate_parts(self, parts: Iterable[Examples]) -> dict[str, Any]:
        if self.target.task == "ranking":
            return evaluate_ranking(self.recommender(), concatenate(list(parts)), self.config)
        tally = Tally(self.task, self.record.baseline)
        for part in parts:
            x, unseen, _ = self.encoded(part.x, count=True)
            rows = Dataset(None, self.schema.targets(part), part.weight, self._auc_groups(part))
            tally.add(self.predictor.for_metrics(x), rows, unseen)
        return tally.result()

    def _auc_groups(self, part: Examples) -> np.ndarray | None:
        """None if the rows lack that column, which they may if it is no feature."""
        name, table = self.config.data.auc_group, part.x
        if name is None or not isinstance(table, Table):
            return None
        table = table if str(name) in table else self.encoder.aligned(table)  # type: ignore[union-attr]
        return auc_groups(table, name) if str(name) in table else None

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        context: Mapping[Any, Any] | None = None,
        candidates: Any = None,
        exclude_seen: Any = True,
        exclude: Any = None,
        as_frame: bool = True,
        user: Any = None,
        item: Any = None,
    ) -> Any:
        """Find the best items for each user, exactly.

        Args:
            users: one id, a list of ids, or a frame or path with the user and context columns.
            k: the number of items for each user.
            history: the items of a visit or a basket, oldest first. With one user, they are that
                user's newest items.
            context: for each other column that the model uses, a value for every user, or a list
                with one for each.
            candidates: a list of items to choose among, in place of the catalogue; or a frame,
                whose other columns describe each item. If it has a user column, each user chooses
                among their own rows.
            exclude_seen: whether to leave out each user's items in training; or a frame of the
                pairs to leave out.
            exclude: further items to leave out, as a list for all users or a frame of pairs.
            as_frame: if false, return a dict of NumPy arrays, which is quicker.
            user, item: the names of those columns, if training did not identify them.

        Returns:
            A pandas frame with the user, any context, the item and its `score`. Each user's rows
            are together, best first.
        """
        return self.recommender(user, item).recommend(
            users,
            k,
            history=history,
            context=context,
            candidates=candidates,
            exclude_seen=exclude_seen,
            exclude=exclude,
            as_frame=as_frame,
        )

    def similar_items(self, items: Any, k: int = 10, candidates: Any = None, **columns: Any) -> Any:
        """Find the items whose vectors are nearest by cosine similarity.

        Args:
            items: one id, or a list of ids.
            k: the number of neighbours of each.
            candidates: the items to choose among, in place of the catalogue.
            columns: `user` and `item`, as for `recommend`.

        Returns:
            A pandas frame with the item, the `similar` item and their cosine as `score`.
        """
        return self.recommender(**columns).similar_items(items, k, candidates)

    def recommender(self, user: Any = None, item: Any = None) -> Recommender:
        """View the model as query vectors and item vectors, such as for a nearest-neighbour index.

        Args:
            user, item: the names of those columns, if training did not identify them.

        Returns:
            A `Recommender`, with `item_vectors` and `query_vectors`.
        """
        self._check_unchanged()
        if (user, item) not in self._recommenders:
            self._recommenders[user, item] = Recommender(self, user, item)
        return self._recommenders[user, item]

    def fold_in(self, interactions: Any) -> Fitted:
        """Learn new users from a few rows each, with all other parameters fixed.

        Args:
            interactions: a frame, dict or path with the training columns. For a classifier or a
                regressor they include the target.

        Returns:
            A new `Fitted` that knows these users. Its `unused_rows` counts the rows that it could
            not use.
        """
        if self.target.task == "ranking" and is_path(interactions):
            interactions = self.recommender().read(interactions, self.recommender().user)
        source = join_sources(list(self.example_sources(interactions, whole=True)))
        record, unused = fold_in(self, self.examples(source))
        folded = Fitted(record, self.code, self.reading)
        folded.unused_rows = unused
        return folded

    def explain(self, X: Any, background: Any = None, label: Any = None) -> Explanation:
        """Compute each column's exact Shapley value in each row, for a second-order FM.

        Args:
            X: rows with the training columns, as a frame, a dict, an array, a sparse matrix or a
                path.
            background: rows whose means are the reference; by default, those of training.
            label: the class whose score is explained, if there are more than two.

        Returns:
            An `Explanation`, whose `values` is a [rows, columns] frame.
        """
        source, rows = self.source(X), None if background is None else self.encode(background)
        return Explanation(self, self.encode(source), rows, label, self.schema.offsets(source))

    def parameters(self) -> Any:
        """Tabulate the weights and factors of a second-order FM.

        Returns:
            A pandas frame with a row for each feature name, and the columns `w`, `v0`, `v1`, ….
        """
        import pandas as pd

        _, w, v = self.fm_params()
        columns = ["w", *(f"v{f}" for f in range(v.shape[1]))]
        return pd.DataFrame(np.column_stack([w, v]), pd.Index(self.feature_names), columns)

    def fm_params(self) -> Params:
        """Express the model as one second-order FM, in the target's units.

        The mean score of D draws is itself an FM's, with their factors side by side over √D. For an
        ordinal target it is the latent score, less the mean of the cuts. A ranker leaves out the
        pairs within the query and within the item.

        Returns:
            The `Params` with which `score_sparse` on the encoded rows gives `decision_function`.
        """
        if self.record.blend and not self.is_fm:
            raise InputError(
                f"auto chose {self.record.blend.describe()}, which does not split by column: "
                "explaining, recommending and exporting need model='fm'"
            )
        if not self.is_fm or self.target.task == "multiclass":
            raise InputError("this needs a second-order FM (model.name = 'fm') with one output")
        w0, w, v = self._params
        scale = self.target.scale
        if self.record.posterior is not None:
            w0, w, v = w0.mean(), w.mean(1), v.reshape(len(v), -1) / len(w0) ** 0.5
            if self.record.posterior.levels is not None:
                return Params(w0 - np.float32(self.record.posterior.cuts.mean()), w, v)
        return Params(np.asarray(w0 * scale + self.target.offset), w * scale, v * scale**0.5)  # type: ignore[arg-type]

    def with_reading(self, **keys: Any) -> Fitted:
        """The same model, for input that is written differently from the training data.

        Args:
            keys: any of the config's `separator`, `encoding`, `header`, `names`, `quote`,
                `decimal` and `date_format`. They are not saved with the model.

        Returns:
            A `Fitted` that shares this one's parameters.
        """
        for key in keys.keys() - set(READING_KEYS):
            raise InputError(
                f"{key} does not apply to a trained model; {', '.join(READING_KEYS)} do"
            )
        checked = convert(keys, DataConfig)
        reading = self.reading | {key: getattr(checked, key) for key in keys}
        return Fitted(self.record, self.code, reading) if keys else self

    def save(self, path: StrPath) -> None:
        """Write the model and its encoder to one file, atomically.

        Args:
            path: the file, which `fmjax.load` opens. Its format is safetensors.
        """
        self._check_unchanged()
        storage.write(self.record, path)

    def describe(self) -> list[tuple[str, str]]:
        """Describe the inferred type of each column and of the target, and what `auto` chose.

        Returns:
            A list of (name, description) pairs.
        """
        chosen = [("(model)", self.record.blend.describe())] if self.record.blend else []
        return [*self.encoder.describe(), (self.target.column, self.target.describe()), *chosen]

    def __repr__(self) -> str:
        model = self.config.model
        size = f"rank {self.rank}, {self.encoder.features:,} features"
        name = f"auto: {self.record.blend.describe()}" if self.record.blend else model.name
        return f"<fmjax {name}, {self.target.task}, {size}>"

    def _repr_html_(self) -> str:
        return markup.table([("column", "type"), *self.describe()], repr(self)[1:-1])

    def __reduce__(self) -> Any:
        return _unpickled, (
            storage.to_bytes(self.record),
            code_pickles.dumps(self.code),
            self.reading,
        )


def _unpickled(stored: bytes | Record, code: bytes, reading: Any = None) -> Fitted:
    """Pickles name this function. Those of release 0.2.0 hold a record, and a model or None."""
    record = storage.from_bytes(stored) if isinstance(stored, bytes) else storage.migrated(stored)
    found = code_pickles.loads(code)
    return Fitted(record, found if isinstance(found, UserCode) else UserCode(found), reading)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _missing_loss(score: Any, y: Any) -> Any:
    return objectives.find_objective(registry.CUSTOM)


def task_of(config: Config, target: Target, objective: Objective | None) -> Task:
    """`objective` is None for the default of the target's task."""
    settings = config.train
    return Task(
        objective or objectives.OBJECTIVES[objectives.DEFAULT_LOSS[target.task]],
        target.task,
        len(target.classes),
        target.offset,
        target.scale,
        (*(settings.metrics or ()), *filter(None, [settings.monitor])),
        settings.metric_options or {},
        config.data.auc_group is not None,
    )


def with_outputs(model: Model, target: Any) -> Model:
    return stacked(model, len(target.classes)) if target.task == "multiclass" else model
