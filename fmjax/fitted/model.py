"""A trained model: it predicts from the same raw input that it was trained on."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax import markup
from fmjax.config import READING_KEYS, DataConfig, convert
from fmjax.data.crosses import with_crosses
from fmjax.data.encoder import TableEncoder
from fmjax.data.encoding import encode
from fmjax.data.examples import Examples, concatenate
from fmjax.data.interactions import interactions
from fmjax.data.sparse import Encoded
from fmjax.data.totals import example_parts
from fmjax.errors import InputError
from fmjax.executors.scoring import Scorer
from fmjax.files import StrPath
from fmjax.fitted import storage
from fmjax.fitted.evaluation import Tally
from fmjax.fitted.explain import Explanation
from fmjax.fitted.fold_in import fold_in
from fmjax.fitted.ranking_evaluation import evaluate_ranking
from fmjax.fitted.recommend import Recommender
from fmjax.fitted.record import Arrays, Record
from fmjax.io.concatenate import join_sources
from fmjax.io.layout import Expected
from fmjax.io.sources import as_source, is_path, read_parts
from fmjax.io.table import Source, Sparse, Table, positions
from fmjax.models import registry
from fmjax.models.fm import FM
from fmjax.models.forms import Params
from fmjax.models.interface import Model, Tree, stacked
from fmjax.rows import Rows
from fmjax.tasks import LINKS

MIN_BLOCKED_ROWS = 2000  # fewer are scored sooner written out


class Fitted:
    """What `fmjax.load` returns, and what an estimator or a run holds. Threads may share it.

    Wherever a method takes `X`, that may be a path, a frame, a dict, an array or a sparse matrix.

    Attributes:
        params: the parameters, as NumPy arrays. A regression's are for the standardised target.
        model: the `Model` that scores with them.
        encoder: turns raw input into rows.
        target: the task, the classes, and the scaling of a regression.
        reading: the keys given to `with_reading`.
    """

    def __init__(
        self, record: Record, custom: Model | None = None, reading: dict[str, Any] | None = None
    ) -> None:
        self.record, self.custom, self.reading = record, custom, reading or {}
        self.config, self.encoder, self.target = record.config, record.encoder, record.target
        self.model = with_outputs(registry.build(self.config.model, custom).current(), self.target)
        if record.posterior is not None:
            self.model = stacked(FM, record.posterior.noise.size)
        self._recommenders: dict[Any, Recommender] = {}
        self.crosses = (self.config.model.buckets or 1) if self.config.model.name == "poly2" else 0
        self.params = from_arrays(record.params, self.model.tables)

    @property
    def classes_(self) -> np.ndarray:
        """The labels, or the values of an ordinal target."""
        return self.target.labels

    @property
    def feature_names(self) -> list[str]:
        """The name of each row of the tables, such as `carrier=UA`."""
        return self.encoder.feature_names() + [f"cross #{i}" for i in range(self.crosses)]

    def encode(self, X: Any) -> Rows | np.ndarray:
        """The ids and values that the model sees; a matrix for the dense form."""
        return self.encoded(X, blocked=False).x

    def unseen(self, X: Any) -> dict[str, int]:
        """For each column, the number of rows with a value that training did not meet."""
        return self.encoded(X, count=True).unseen

    def decision_function(self, X: Any) -> np.ndarray:
        """Raw scores: logits or probits, [rows] or [rows, classes]; or the predicted numbers."""
        return self.outputs(self.encoded(X).x, "score")["score"]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
        if not len(self.classes_):
            raise InputError("a regression has no probabilities; use predict")
        return self.outputs(self.encoded(X).x, "probability")["probability"]

    def predict(self, X: Any) -> np.ndarray:
        """Labels, or the predictions of a regression."""
        kind = "label" if self.target.classes else "score"
        return self.outputs(self.encoded(X).x, kind)[kind]

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """[rows, 2]: where a new observation falls with probability `level`, noise included.

        For a binary target it is an interval of the probability. It needs `solver="gibbs"`.
        """
        if not 0 < level < 1:
            raise InputError(f"the level must be between 0 and 1, such as 0.9, not {level}")
        ends = self._sampled().interval(self.encoded(X).x, level, bool(self.target.classes))
        return self.target.labels[ends] if self.target.levels else self.in_units(ends)

    def predict_std(self, X: Any) -> np.ndarray:
        """[rows]: the standard deviation of what `predict_interval` bounds."""
        return self.target.scale * self._sampled().spread(
            self.encoded(X).x, bool(self.target.classes)
        )

    def in_units(self, scores: Any) -> Any:
        """From the standardised scale of a regression to the target's own."""
        return scores if self.target.classes else scores * self.target.scale + self.target.offset

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Metrics, a constant baseline's, calibration, and each column's share of unseen values.

        Without `y`, the targets are those in `X`.
        """
        if y is not None:
            return self.evaluate_parts([Examples.of(self.source(X), y, sample_weight)])
        return self.evaluate_parts(map(self.examples, filter(len, self.example_sources(X))))

    def evaluate_parts(self, parts: Iterable[Examples]) -> dict[str, Any]:
        if self.target.task == "ranking":
            return evaluate_ranking(
                self.recommender(), concatenate(list(parts)), self.config.data.k
            )
        tally = Tally(self.target, self.record.baseline)
        for part in parts:
            x, unseen = self.encoded(part.x, count=True)
            tally.add(self.scores(x), self.target.encode(part.y), part.weight, unseen)
        return tally.result()

    def recommend(self, users: Any, k: int = 10, **options: Any) -> Any:
        """The k best items for each user, as a frame.

        The options are `context`, `candidates` and `exclude_seen`, as in docs/recommending.md;
        and `user` and `item`, to name those columns where training did not show them.
        """
        columns = [options.pop(name, None) for name in ("user", "item")]
        return self.recommender(*columns).recommend(users, k, **options)

    def similar_items(self, items: Any, k: int = 10, **columns: Any) -> Any:
        """The k items whose vectors are nearest by cosine, as a frame."""
        return self.recommender(**columns).similar_items(items, k)

    def recommender(self, user: Any = None, item: Any = None) -> Recommender:
        """`user` and `item` name the columns, where training did not show them."""
        if (user, item) not in self._recommenders:
            self._recommenders[user, item] = Recommender(self, user, item)
        return self._recommenders[user, item]

    def fold_in(self, interactions: Any) -> Fitted:
        """A model that has learnt the users of these rows. Nothing else in it changes."""
        if self.target.task == "ranking" and is_path(interactions):
            interactions = self.recommender().read(interactions, self.recommender().user)
        source = join_sources(list(self.example_sources(interactions, whole=True)))
        return Fitted(fold_in(self, self.examples(source)), self.custom, self.reading)

    def explain(self, X: Any, background: Any = None, label: Any = None) -> Explanation:
        """Each column's Shapley value in each row, from the training means or `background`'s.

        With several classes, `label` names the one whose score is explained.
        """
        return Explanation(
            self, self.encode(X), None if background is None else self.encode(background), label
        )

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
        if self.config.model.name != "fm" or self.target.task == "multiclass":
            raise InputError("this needs a second-order FM (model.name = 'fm') with one output")
        w0, w, v = self.params
        scale = self.target.scale
        if self.record.posterior is not None:
            w0, w, v = w0.mean(), w.mean(1), v.reshape(len(v), -1) / len(w0) ** 0.5
            if self.record.posterior.levels is not None:
                return Params(w0 - np.float32(self.record.posterior.cuts.mean()), w, v)
        return Params(np.asarray(self.in_units(w0)), w * scale, v * scale**0.5)  # type: ignore[arg-type]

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
        return Fitted(self.record, self.custom, reading) if keys else self

    def save(self, path: StrPath) -> None:
        """Write one file that holds everything, atomically."""
        storage.write(self.record, path)

    def describe(self) -> list[tuple[str, str]]:
        """The name and the inferred type of each column, and of the target."""
        return [*self.encoder.describe(), (self.target.column, self.target.describe())]

    def __repr__(self) -> str:
        model = self.config.model
        size = f"rank {model.rank}, {self.encoder.features:,} features"
        return f"<fmjax {model.name}, {self.target.task}, {size}>"

    def _repr_html_(self) -> str:
        return markup.table([("column", "taken for"), *self.describe()], repr(self)[1:-1])

    def __reduce__(self) -> Any:
        import cloudpickle  # a custom model is made of closures

        return _unpickled, (
            storage.to_bytes(self.record),
            cloudpickle.dumps(self.custom),
            self.reading,
        )

    def source(self, X: Any) -> Source:
        """`X` as a table or sparse rows."""
        return (
            join_sources(list(self.sources(X, whole=True)))
            if is_path(X)
            else self.stated(as_source(X))
        )

    def sources(self, X: Any, whole: bool = False) -> Iterator[Source]:
        """Every row of `X`, in parts that fit in memory. A file is read as in training."""
        parts = read_parts(X, *self._file_options, whole) if is_path(X) else [as_source(X)]
        return map(self.stated, parts)

    def example_sources(self, X: Any, whole: bool = False) -> Iterator[Source]:
        """As `sources`, without a file's empty rows and totals."""
        if not is_path(X):
            return self.sources(X)
        reading, expected = self._file_options
        return map(self.stated, example_parts(X, reading, lambda: expected, whole))

    def stated(self, source: Source) -> Source:
        """With the decimal mark and date format that `with_reading` was given."""
        if not (self.reading and isinstance(source, Table)):
            return source
        return source.stating(self.reading.get("decimal"), self.reading.get("date_format"))

    @cached_property
    def _file_options(self) -> tuple[DataConfig, Expected]:
        """A file without a header has the training file's columns, with or without the target."""
        encoder, data, width = self.encoder, self.config.data, self.record.headerless
        if not isinstance(encoder, TableEncoder):
            encoding = self.reading.get("encoding", data.encoding)
            return DataConfig(encoding=encoding), Expected(buckets=encoder.buckets)
        if data.names and data.header is False:  # a row that holds those names is still a header
            data = msgspec.structs.replace(data, header=None)
        optional = [self.target.column, str(data.weight)]
        expected = Expected(
            encoder.needed, optional, positions(width) if width else None, literal=True
        )
        return msgspec.structs.replace(data, **self.reading), expected

    def examples(self, source: Source) -> Examples:
        """The rows of `source` with their own targets, and weights if it has them."""
        if self.target.task == "ranking":
            return interactions(source, self.config.data, training=False)
        weight = self.config.data.weight
        if isinstance(source, Sparse) or weight is None or str(weight) not in source:
            weight = None
        return Examples.within(source, self.target.column, weight, self.config.data.decimal)

    def encoded(self, X: Any, count: bool = False, blocked: bool = True) -> Encoded:
        source = self.source(X)
        blocked &= self.record.posterior is not None and len(source) >= MIN_BLOCKED_ROWS
        found = encode(self.encoder, source, count, blocked)
        return found._replace(x=with_crosses(found.x, self.crosses)) if self.crosses else found

    def scores(self, x: Any) -> np.ndarray:
        """The scores of encoded rows as the metrics take them: logits, or standardised."""
        if self.record.link == "logistic" or not self.target.classes:
            return self._raw(x)
        negative, positive = np.log(self.outputs(x, "probability")["probability"].clip(1e-15)).T
        return positive - negative

    def outputs(self, x: Any, *kinds: str) -> dict[str, np.ndarray]:
        """Any of "score", "probability" and "label", for encoded rows."""
        draws, found = self._draws, {}
        if "score" in kinds or draws is None:
            found["score"] = scores = self.in_units(self._raw(x))
        if draws is not None and kinds != ("score",):
            found["probability"] = scores = draws.probabilities(x)
        elif "probability" in kinds:
            found["probability"] = LINKS[self.record.link if scores.ndim == 1 else "softmax"](
                scores
            )
        if "label" in kinds:
            chosen = scores.argmax(1) if scores.ndim == 2 else (scores > 0).view(np.int8)
            found["label"] = self.target.labels[chosen]
        return found

    def _sampled(self) -> Any:
        if self._draws is None or not self._draws.posterior.sampled:
            raise InputError("intervals need a model fitted with the solver gibbs")
        return self._draws

    @cached_property
    def _draws(self) -> Any:
        if self.record.posterior is None:
            return None
        from fmjax.fitted.posterior import Draws

        return Draws(self.params, self.record.posterior, self.config.train.threads)

    def _raw(self, x: Any) -> np.ndarray:
        if self._draws is not None:
            return self._draws.mean(x)
        if self.target.task == "ranking":
            return self.recommender().ranker_scores(x)
        scores = self._scorer(x).astype(np.float64)
        if self.record.normalized:
            scores = _normalized(self.params, x, scores)
        return scores if self.record.clip is None else scores.clip(*self.record.clip)

    @cached_property
    def _scorer(self) -> Scorer:
        train = self.config.train
        executor: Any = "xla" if train.executor == "xla" else "auto"
        return Scorer(self.params, model=self.model, executor=executor, threads=train.threads)


def _unpickled(stored: bytes | Record, custom: bytes, reading: Any = None) -> Fitted:
    """Pickles name this function. Those of release 0.2.0 hold a record, and later ones a file."""
    record = storage.from_bytes(stored) if isinstance(stored, bytes) else stored
    return Fitted(record, pickle.loads(custom), reading)


def _normalized(params: Any, x: Rows, scores: np.ndarray) -> np.ndarray:
    """With S = Σx², xLearn divides the linear term by √S and the pairwise term by S²."""
    matrix = x.to_sparse().astype(np.float64)
    linear, squares = matrix @ params.w, matrix.power(2).sum(1)
    squares[squares == 0] = 1
    return params.w0 + linear / np.sqrt(squares) + (scores - params.w0 - linear) / squares**2


def with_outputs(model: Model, target: Any) -> Model:
    return stacked(model, len(target.classes)) if target.task == "multiclass" else model


def to_arrays(tree: Tree) -> Arrays:
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_arrays(arrays: Arrays, like: Tree) -> Tree:
    names = [_name(path) for path, _ in jax.tree.leaves_with_path(like)]
    if sorted(names) != sorted(arrays):
        raise InputError(f"the saved arrays are {sorted(arrays)}, but {sorted(names)} are needed")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in names])


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def without_paths(config: Any) -> Any:
    """A model's config names no file: it may be shared, and its side tables are inside it."""
    data = msgspec.structs.replace(
        config.data, train="", validation=None, test=None, join=(), groups=None
    )
    train = msgspec.structs.replace(config.train, start=None)
    return msgspec.structs.replace(config, data=data, train=train)
