"""A trained model: it predicts from the same raw input that it was trained on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax import markup, objectives, user_code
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
from fmjax.objectives import Objective, Task
from fmjax.rows import Dataset, Rows
from fmjax.user_code import UserCode


class Fitted(RequestReader):
    """What `fmjax.load` returns, and what an estimator or a run holds. Threads may share it.

    Wherever a method takes `X`, that may be a path, a frame, a dict, an array or a sparse matrix.

    Attributes:
        model: the `Model` that scores with them.
        is_fm: that is the second-order FM, over the encoder's features alone.
        derived: the blocks of crosses and leaves that `auto` added to those features.
        encoder: turns raw input into rows.
        target: the task, the classes, and the scaling of a regression.
        reading: the keys given to `with_reading`.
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
        """Read-only NumPy arrays; a regression's are for the standardised target."""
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
        kind = predictors.NormalizedPredictor if self.record.normalized else predictors.Predictor
        kind = predictors.PosteriorPredictor if self.record.posterior else kind
        return kind(self.record, self.model, self._params, lambda: self.task)

    @property
    def rank(self) -> int:
        """The config's, or the one that a ranker chose."""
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
        """The ids and values that the model sees; a matrix for the dense form."""
        x = self.encoded(X, blocked=False).x
        return x[0] if self.record.normalized else with_derived(x, self.derived)

    def unseen(self, X: Any) -> dict[str, int]:
        """For each column, the number of rows with a value that training did not meet."""
        return self.encoded(X, count=True).unseen

    def decision_function(self, X: Any) -> np.ndarray:
        """Raw scores: logits or probits, [rows] or [rows, classes]; or numbers before any link."""
        return self._output(X, "score")

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
        if not len(self.classes_):
            raise InputError("a regression has no probabilities; use predict")
        return self._output(X, "probability")

    def predict(self, X: Any) -> np.ndarray:
        """Labels, or the predictions of a regression."""
        return self._output(X, "label" if self.target.classes else "prediction")

    def _output(self, X: Any, kind: str) -> np.ndarray:
        return self.predictor.outputs(self.encoded_once(X, self._sums_apart), kind)[kind]

    @cached_property
    def _sums_apart(self) -> bool:
        """Whether the score is a function of sums over the row, to which each column adds."""
        adds_features = self.derived or self.crosses or self.target.task == "ranking"
        return bool(self.model.pool and not self.model.pairs and not adds_features)

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """[rows, 2]: where a new observation falls with probability `level`, noise included.

        For a binary target it is an interval of the probability. It needs `solver="gibbs"`.
        """
        if not 0 < level < 1:
            raise InputError(f"the level must be between 0 and 1, such as 0.9, not {level}")
        ends = self.predictor.draws.interval(self.encoded(X).x, level, bool(self.target.classes))
        target = self.target
        return target.labels[ends] if target.levels else ends * target.scale + target.offset

    def predict_std(self, X: Any) -> np.ndarray:
        """[rows]: the standard deviation of what `predict_interval` bounds."""
        return self.target.scale * self.predictor.draws.spread(
            self.encoded(X).x, bool(self.target.classes)
        )

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Metrics, a constant baseline's, calibration, and each column's share of unseen values.

        Without `y`, the targets are those in `X`.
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

    def recommend(self, users: Any = None, k: int = 10, **options: Any) -> Any:
        """The k best items for each user, as a frame.

        The options are `history`, `context`, `candidates`, `exclude_seen` and `exclude`, as in
        docs/recommending.md;
        and `user` and `item`, to name those columns where training did not show them.
        """
        columns = [options.pop(name, None) for name in ("user", "item")]
        return self.recommender(*columns).recommend(users, k, **options)

    def similar_items(self, items: Any, k: int = 10, candidates: Any = None, **columns: Any) -> Any:
        """The k items whose vectors are nearest by cosine, as a frame."""
        return self.recommender(**columns).similar_items(items, k, candidates)

    def recommender(self, user: Any = None, item: Any = None) -> Recommender:
        """`user` and `item` name the columns, where training did not show them."""
        self._check_unchanged()
        if (user, item) not in self._recommenders:
            self._recommenders[user, item] = Recommender(self, user, item)
        return self._recommenders[user, item]

    def fold_in(self, interactions: Any) -> Fitted:
        """A model that has learnt the users of these rows. Nothing else in it changes."""
        if self.target.task == "ranking" and is_path(interactions):
            interactions = self.recommender().read(interactions, self.recommender().user)
        source = join_sources(list(self.example_sources(interactions, whole=True)))
        record, unused = fold_in(self, self.examples(source))
        folded = Fitted(record, self.code, self.reading)
        folded.unused_rows = unused
        return folded

    def explain(self, X: Any, background: Any = None, label: Any = None) -> Explanation:
        """Each column's Shapley value in each row, from the training means or `background`'s.

        With several classes, `label` names the one whose score is explained.
        """
        source, rows = self.source(X), None if background is None else self.encode(background)
        return Explanation(self, self.encode(source), rows, label, self.schema.offsets(source))

    def parameters(self) -> Any:
        """A pandas frame of a second-order FM's w and v, with a row for each feature name."""
        import pandas as pd

        _, w, v = self.fm_params()
        columns = ["w", *(f"v{f}" for f in range(v.shape[1]))]
        return pd.DataFrame(np.column_stack([w, v]), pd.Index(self.feature_names), columns)

    def fm_params(self) -> Params:
        """The `Params` with which `score_sparse` on the encoded rows gives `decision_function`.

        The mean score of D draws is itself an FM's, with their factors side by side over √D. For an
        ordinal target it is the latent score, less the mean of the cuts. A ranker leaves out the
        pairs within the query and within the item.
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
        """Write one file that holds everything, atomically."""
        self._check_unchanged()
        storage.write(self.record, path)

    def describe(self) -> list[tuple[str, str]]:
        """The name and the inferred type of each column and the target; and what `auto` chose."""
        chosen = [("(model)", self.record.blend.describe())] if self.record.blend else []
        return [*self.encoder.describe(), (self.target.column, self.target.describe()), *chosen]

    def __repr__(self) -> str:
        model = self.config.model
        size = f"rank {self.rank}, {self.encoder.features:,} features"
        name = f"auto: {self.record.blend.describe()}" if self.record.blend else model.name
        return f"<fmjax {name}, {self.target.task}, {size}>"

    def _repr_html_(self) -> str:
        return markup.table([("column", "taken for"), *self.describe()], repr(self)[1:-1])

    def __reduce__(self) -> Any:
        return _unpickled, (
            storage.to_bytes(self.record),
            user_code.dumps(self.code),
            self.reading,
        )


def _unpickled(stored: bytes | Record, code: bytes, reading: Any = None) -> Fitted:
    """Pickles name this function. Those of release 0.2.0 hold a record, and a model or None."""
    record = storage.from_bytes(stored) if isinstance(stored, bytes) else storage.migrated(stored)
    found = user_code.loads(code)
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
