"""A trained model: it predicts from the same raw input that it was trained on."""

from __future__ import annotations

import os
import pickle
from functools import cached_property
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax import markup
from fmjax.config import Reading
from fmjax.data.crosses import with_crosses
from fmjax.data.encoder import TableEncoder
from fmjax.data.examples import Examples
from fmjax.data.sources import Source, as_source
from fmjax.data.sparse import Encoded, Sparse
from fmjax.data.table import Table
from fmjax.errors import InputError
from fmjax.executors.choice import Scorer
from fmjax.files import StrPath
from fmjax.fitted import storage
from fmjax.fitted.evaluation import measure
from fmjax.fitted.record import Arrays, Encoder, Record
from fmjax.models import catalog
from fmjax.models.forms import Params
from fmjax.models.interface import Model, Tree, stacked
from fmjax.rows import Dataset, Rows, finite_floats
from fmjax.tasks import LINKS


class Fitted:
    """What `fmjax.load` returns, and what an estimator or a run holds. Threads may share it.

    Wherever a method takes `X`, that may be a path, a frame, a dict, an array or a sparse matrix.

    Attributes:
        params: the parameters, as NumPy arrays. A regression's are for the standardised target.
        model: the `Model` that scores with them.
        encoder: turns raw input into rows.
        target: the task, the classes, and the scaling of a regression.
    """

    def __init__(self, record: Record, custom: Model | None = None) -> None:
        self.record, self.custom = record, custom
        self.config, self.encoder, self.target = record.config, record.encoder, record.target
        self.model = with_outputs(catalog.build(self.config.model, custom).current(), self.target)
        self.crosses = (self.config.model.buckets or 1) if self.config.model.name == "poly2" else 0
        self.params = from_arrays(record.params, self.model.tables)

    @property
    def classes_(self) -> np.ndarray:
        return self.target.labels

    @property
    def feature_names(self) -> list[str]:
        """The name of each row of the tables, such as `carrier=UA`."""
        return self.encoder.feature_names() + [f"cross #{i}" for i in range(self.crosses)]

    def encode(self, X: Any) -> Rows | np.ndarray:
        """The ids and values that the model sees; a matrix for the dense form."""
        return self.encoded(X).x

    def unseen(self, X: Any) -> dict[str, int]:
        """For each column, the number of rows with a value that training did not meet."""
        return self.encoded(X, count=True).unseen

    def decision_function(self, X: Any) -> np.ndarray:
        """Raw scores: logits, [rows] or [rows, classes]; or the predictions of a regression."""
        return self.outputs(self.encode(X), "score")["score"]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, classes], in the order of `classes_`."""
        if self.target.task == "regression":
            raise InputError("a regression has no probabilities; use predict")
        return self.outputs(self.encode(X), "probability")["probability"]

    def predict(self, X: Any) -> np.ndarray:
        """Labels, or the predictions of a regression."""
        kind = "score" if self.target.task == "regression" else "label"
        return self.outputs(self.encode(X), kind)[kind]

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Any]:
        """Metrics, a constant baseline's, calibration, and each column's share of unseen values.

        Without `y`, the targets are those in `X`.
        """
        if not isinstance(X, Examples):
            source = self.source(X)
            X = self.examples(source) if y is None else Examples.of(source, y, sample_weight)
        x, unseen = self.encoded(X.x, count=True)
        data = Dataset(x, self.target.encode(X.y), X.weight)
        found = measure(self.target, self.record.baseline, self.scores(x), data)
        return found | {"unseen": {name: count / len(X) for name, count in unseen.items()}}

    def parameters(self) -> Any:
        """A pandas frame of a second-order FM's w and v, with a row for each feature name."""
        import pandas as pd

        _, w, v = self.fm_params()
        columns = ["w", *(f"v{f}" for f in range(v.shape[1]))]
        return pd.DataFrame(np.column_stack([w, v]), pd.Index(self.feature_names), columns)

    def fm_params(self) -> Params:
        """The `Params` with which `score_sparse` on the encoded rows gives `decision_function`."""
        if self.config.model.name != "fm" or self.target.task == "multiclass":
            raise InputError("this needs a second-order FM (model.name = 'fm') with one output")
        (w0, w, v), offset, scale = self.params, self.target.offset, self.target.scale
        return Params(np.asarray(w0 * scale + offset), w * scale, v * scale**0.5)  # type: ignore[arg-type]

    def save(self, path: StrPath) -> None:
        """Write one file that holds everything, atomically."""
        storage.write(self.record, path)

    def describe(self) -> list[tuple[str, str]]:
        """What each column, and the task, were taken for."""
        return [*self.encoder.describe(), (self.target.column, self.target.describe())]

    def __repr__(self) -> str:
        model = self.config.model
        size = f"rank {model.rank}, {self.encoder.features:,} features"
        return f"<fmjax {model.name}, {self.target.task}, {size}>"

    def _repr_html_(self) -> str:
        return markup.table([("column", "taken for"), *self.describe()], repr(self)[1:-1])

    def __reduce__(self) -> Any:
        import cloudpickle  # a custom model is made of closures

        return _unpickled, (self.record, cloudpickle.dumps(self.custom))

    def source(self, X: Any, reading: Reading | None = None) -> Source:
        """`X` as a table or sparse rows. A file is read as the training file was."""
        if not isinstance(X, str | os.PathLike):
            return as_source(X)
        from fmjax.fitted.rereading import reread

        return reread(self.record, X, reading or self.config.data)

    def examples(self, source: Source) -> Examples:
        """The rows of `source` with their own targets, and weights if it has them."""
        weight = self.config.data.weight
        if isinstance(source, Sparse) or weight is None or str(weight) not in source:
            weight = None
        return Examples.within(source, self.target.column, weight, self.config.data.decimal)

    def encoded(self, X: Any, count: bool = False) -> Encoded:
        found = encode(self.encoder, self.source(X), count)
        return found._replace(x=with_crosses(found.x, self.crosses)) if self.crosses else found

    def scores(self, x: Rows | np.ndarray) -> np.ndarray:
        """The scores of encoded rows as the metrics take them: logits, or standardised."""
        scores = self._raw(x)
        if self.record.link == "logistic":
            return scores
        from scipy.special import log_ndtr

        return log_ndtr(scores) - log_ndtr(-scores)

    def outputs(self, x: Rows | np.ndarray, *kinds: str) -> dict[str, np.ndarray]:
        """Any of "score", "probability" and "label", for encoded rows."""
        scores, target, found = self._raw(x), self.target, {}
        if "score" in kinds:
            found["score"] = scores if target.classes else scores * target.scale + target.offset
        if "probability" in kinds:
            found["probability"] = LINKS[self.record.link if scores.ndim == 1 else "softmax"](
                scores
            )
        if "label" in kinds:
            chosen = scores.argmax(1) if scores.ndim == 2 else (scores > 0).view(np.int8)
            found["label"] = target.labels[chosen]
        return found

    def _raw(self, x: Any) -> np.ndarray:
        scores = self._scorer(x).astype(np.float64)
        if self.record.normalized:
            scores = _normalized(self.params, x, scores)
        return scores if self.record.clip is None else scores.clip(*self.record.clip)

    @cached_property
    def _scorer(self) -> Scorer:
        train = self.config.train
        executor: Any = "xla" if train.executor == "xla" else "auto"
        return Scorer(self.params, model=self.model, executor=executor, threads=train.threads)


def load(path: StrPath, model: Model | None = None) -> Fitted:
    """Open a saved model, or a run's folder. No code runs from the file.

    Args:
        model: for a model of your own, its definition.
    """
    record = storage.read(path)
    try:
        fitted = Fitted(record, model)
        _check_shapes(fitted)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return fitted


def _unpickled(record: Record, custom: bytes) -> Fitted:
    return Fitted(record, pickle.loads(custom))


def _normalized(params: Any, x: Rows, scores: np.ndarray) -> np.ndarray:
    """With S = Σx², xLearn divides the linear term by √S and the pairwise term by S²."""
    matrix = x.to_sparse().astype(np.float64)
    linear, squares = matrix @ params.w, matrix.power(2).sum(1)
    squares[squares == 0] = 1
    return params.w0 + linear / np.sqrt(squares) + (scores - params.w0 - linear) / squares**2


def with_outputs(model: Model, target: Any) -> Model:
    return stacked(model, len(target.classes)) if target.task == "multiclass" else model


def encode(encoder: Encoder, source: Source, count: bool = False) -> Encoded:
    if isinstance(encoder, TableEncoder):
        if isinstance(source, Sparse):
            raise InputError(f"{source.source} is sparse, but the model was trained on a table")
        return encoder.encode(source, count)
    return encoder.encode(as_sparse(source), count)


def as_sparse(source: Source) -> Sparse:
    """An array of numbers may stand for a sparse matrix."""
    if isinstance(source, Sparse):
        return source
    if source.text and not len(source):
        return Sparse(Rows(np.zeros((0, 1), np.int32), None, None, 1), fixed_width=False)
    if source.text or not source.positional:
        raise InputError(f"{source.source} is a table, but the model was trained on sparse rows")
    return Sparse(Rows.from_dense(finite_floats(_numbers(source), "X")))


def _numbers(table: Table) -> np.ndarray:
    if table.matrix is not None:
        return table.matrix
    return np.column_stack([table[name].numbers() for name in table.names])


def to_arrays(tree: Tree) -> Arrays:
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_arrays(arrays: Arrays, like: Tree) -> Tree:
    names = [_name(path) for path, _ in jax.tree.leaves_with_path(like)]
    if sorted(names) != sorted(arrays):
        raise InputError(f"the saved arrays are {sorted(arrays)}, but {sorted(names)} are needed")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in names])


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _check_shapes(fitted: Fitted) -> None:
    """The kernels trust these sizes, so a file must not lie about them."""
    encoder, model = fitted.encoder, fitted.model
    encoder.check()
    small = model.init(jax.random.key(0), 1, len(encoder.columns), fitted.config.model.rank)
    trees = map(jax.tree.leaves, (model.tables, small, fitted.params))
    for table, like, array in zip(*trees, strict=True):
        shape = (encoder.features + fitted.crosses, *like.shape[1:]) if table else like.shape
        if array.shape != shape or array.dtype.kind != like.dtype.kind:
            raise InputError(f"an array has the shape {array.shape} where the model has {shape}")
        if array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
            raise InputError("the parameters are not all finite")
    fitted.target.check()


def without_paths(config: Any) -> Any:
    """A model's config names no file: it may be shared, and its side tables are inside it."""
    data = msgspec.structs.replace(config.data, train="", validation=None, test=None, join=())
    train = msgspec.structs.replace(config.train, start=None)
    return msgspec.structs.replace(config, data=data, train=train)
