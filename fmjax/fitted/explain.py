"""Exact Shapley values of a second-order FM, with the columns taken as independent.

With column c's pooled vector s_c, its own score g_c, and their training means s̄_c and ḡ_c:

    φ_c = g_c − ḡ_c + ½ ⟨s_c − s̄_c, Σ_{d≠c} (s_d + s̄_d)⟩
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from fmjax.blocks import Blocked, narrowed, pooled
from fmjax.errors import InputError
from fmjax.fitted.record import Background
from fmjax.models.forms import Params
from fmjax.rows import Rows, as_rows

FLOATS = 2**21  # rows × columns × rank, in memory at once
MEAN_WORK = 2**23  # rows × columns × rank for the training means; more rows are sampled
MIN_MEAN_ROWS = 200
MAX_PLAYERS = 1000  # features, for sparse input that shows no fields


class Explanation:
    """For each row, `base` and its `values` add up to its `scores`.

    Attributes:
        base: the mean score, were the columns independent.
        values: a frame of each row's Shapley value for each column.
        offsets: each row's `data.offset`, or a ranker's item-item term, which is then also a
            column of `values`; or 0.
        scores: as `decision_function`; for an ordinal target, the latent score.
    """

    def __init__(
        self, model: Any, x: Any, background: Any = None, output: Any = None, offsets: Any = None
    ) -> None:
        self._x = _as_rows(x)
        self.columns = _players(model)[1]
        self._model = model
        outputs = _outputs(model)
        labels = list(map(str, model.target.classes))
        if len(outputs) > 1 and str(output) not in labels:
            raise InputError(f"name the class to explain, one of {', '.join(labels)[:200]}")
        if len(outputs) == 1 and output is not None and [str(output)] != labels[1:]:
            raise InputError(
                "this model has one score, of the positive class if any; give no label"
            )
        at = labels.index(str(output)) if len(outputs) > 1 else 0
        means = (
            model.record.background
            if background is None
            else background_of(model, background, None)
        )
        if means is None or model.record.normalized:
            raise InputError("the model holds no training means; pass some rows as background=")
        shape = len(outputs), len(self.columns), outputs[0].v.shape[1]
        if (means.own.shape, means.vectors.shape) != (shape[:2], shape):
            raise InputError("the model's training means do not match its columns")
        self._params, self._own, self._vectors = outputs[at], means.own[at], means.vectors[at]
        self._paired = 1 - np.eye(len(self.columns), dtype=np.float32)
        self._within = _within(model)
        if not self._within:
            of_item = model.recommender().of_item
            self._paired = (of_item[:, None] != of_item[None]).astype(np.float32)
        pairs = np.sum(self._vectors * (self._paired @ self._vectors.astype(float))) / 2
        self.base = float(self._params.w0 + self._own.sum(dtype=float) + pairs)
        self.offsets = 0.0 if offsets is None else offsets * model.target.scale
        self._offset_name = model.target.offset_column
        if model.record.neighbours and model.record.neighbours.mix:
            self.offsets, self._offset_name = (
                model.recommender().sparse_scores_of(self._x),
                "(history)",
            )

    @cached_property
    def array(self) -> np.ndarray:
        """`values` as [rows, columns], without any offset."""
        parts = [np.zeros((0, len(self.columns)))]
        for own, vectors in _by_column(self._x, self._model, self._params):
            both = vectors + self._vectors[None]
            apart = vectors - self._vectors[None]
            others = both.sum(1, keepdims=True) - both if self._within else self._paired @ both
            shared = np.einsum("rck,rck->rc", apart, others)
            parts.append(own - self._own[None] + shared / 2)
        return np.concatenate(parts)

    @property
    def values(self) -> Any:
        """A [rows, columns] pandas frame of the Shapley values."""
        frame, name = _pandas().DataFrame(self.array, columns=self.columns), self._offset_name
        return frame if name is None else frame.assign(**{name: self.offsets})

    @property
    def scores(self) -> np.ndarray:
        return self.base + self.array.sum(1) + self.offsets

    def importance(self) -> Any:
        """Rank the columns by their mean absolute Shapley value.

        Returns:
            A pandas series, largest first.
        """
        return self.values.abs().mean().sort_values(ascending=False).rename("importance")

    def pairs(self, row: int = 0, top: int = 10) -> Any:
        """Find one row's strongest interactions, ⟨s_c − s̄_c, s_d − s̄_d⟩ for columns c and d.

        Args:
            row: its position, from 0.
            top: how many pairs to return.

        Returns:
            A pandas frame with a row for each pair of columns.
        """
        if not 0 <= row < len(self._x):
            raise InputError(f"there is no row {row} among {len(self._x)}")
        [[strengths]] = self._pairs(self._x[row : row + 1])
        i, j = np.triu_indices(len(self.columns), 1)
        order = np.argsort(-abs(strengths[i, j]), kind="stable")[:top]
        names = np.array(self.columns)
        i, j = i[order], j[order]
        return _pandas().DataFrame(
            {"first": names[i], "second": names[j], "value": strengths[i, j]}
        )

    def interactions(self) -> Any:
        """Compute the mean absolute interaction of each two columns.

        Returns:
            A [columns, columns] pandas frame.
        """
        total = sum(abs(part).sum(0, dtype=float) for part in self._pairs(self._x))
        strength = total / max(len(self._x), 1)
        return _pandas().DataFrame(strength, self.columns, self.columns)

    def plot(self, row: int | None = None) -> Any:
        """Draw the importance and the interactions, or one row's values and pairs.

        Args:
            row: the position of that row, or None for all rows.

        Returns:
            A matplotlib figure.
        """
        from fmjax.fitted.drawing import draw_explanation

        return draw_explanation(self, row)

    def __repr__(self) -> str:
        return f"Shapley values; base {self.base:.4g}\n{self.values}"

    def _repr_html_(self) -> str:
        return f"<p>Shapley values; base {self.base:.4g}</p>{self.values._repr_html_()}"

    def _pairs(self, x: Rows) -> Iterator[np.ndarray]:
        for _, vectors in _by_column(x, self._model, self._params, len(self.columns)):
            apart = vectors - self._vectors[None]
            yield apart @ apart.swapaxes(1, 2) * self._paired[None]


def background_of(model: Any, x: Any, weight: np.ndarray | None) -> Background | None:
    """The means over the rows `x`, or over a random sample of them if they are many."""
    try:
        names = _players(model)[1]
        # `fm_params` would copy the tables, to put them in the target's units.
        as_trained = model.target.task != "multiclass" and model.record.posterior is None
        outputs = [model.params] if as_trained else _outputs(model)
    except InputError:
        return None
    scale = model.target.scale if as_trained else 1
    size = len(names) * outputs[0].v.shape[1] * len(outputs)
    count = max(MEAN_WORK // max(size, 1), MIN_MEAN_ROWS)
    rows = (
        np.arange(len(x))
        if len(x) <= count
        else np.random.default_rng(0).choice(len(x), count, False)
    )
    x = _as_rows(x[rows])
    shares = np.ones(len(rows)) if weight is None else weight[rows]
    shares, means = (shares / shares.sum()).astype(np.float32), []
    for params in outputs:
        done = 0
        sums = [np.zeros(len(names)), np.zeros((len(names), params.v.shape[1]))]
        for parts in _by_column(x, model, params):
            for total, part in zip(sums, parts, strict=True):
                total += np.einsum("r,r...->...", shares[done : done + len(part)], part)
            done += len(parts[0])
        means.append([sums[0] * scale, sums[1] * scale**0.5])
    return Background(*(np.array(arrays, np.float32) for arrays in zip(*means, strict=True)))


def _by_column(x: Rows, model: Any, params: Params, least: int = 0) -> Iterator[tuple[Any, Any]]:
    """([rows, columns] own scores, [rows, columns, rank] pooled vectors), some rows at a time.

    The caller may make `least` numbers for each row and column.
    """
    from scipy.sparse import csr_array

    (players, names), within = _players(model), _within(model)
    count, rank = len(names), params.v.shape[1]
    step = max(FLOATS // max(count * max(rank, least), 1), 1)
    for first in range(0, len(x), step):
        part = x[first : first + step]
        ids = part.ids.ravel()
        values = part.flat_values
        cells = np.repeat(np.arange(len(part)) * count, part.lengths) + players[ids]
        ids, w, v = narrowed(ids, params.w, params.v)
        matrix = csr_array((values, (cells, ids)), (len(part) * count, len(w)))
        own, vectors = pooled(matrix, w, v) if within else (matrix @ w, matrix @ v)
        vectors = vectors.reshape(len(part), count, rank)
        if not within:
            towers = model.recommender()
            vectors[:, names.index(towers.user)] += towers.stand_ins(part)
        yield own.reshape(len(part), count), vectors


def _players(model: Any) -> tuple[np.ndarray, list[str]]:
    """(each feature's column, the columns' names). Without fields, each feature is a column."""
    encoder = model.encoder
    if getattr(encoder, "field_of", True) is not None:
        return encoder.fields, list(encoder.columns)
    if encoder.features > MAX_PLAYERS:
        raise InputError(
            f"sparse rows that show no fields are explained up to {MAX_PLAYERS} features"
        )
    return np.arange(encoder.features), encoder.feature_names()


def _within(model: Any) -> bool:
    """Whether all pairs count. A ranker has only those between the query and the item."""
    return bool(model.target.task != "ranking")


def _outputs(model: Any) -> list[Params]:
    if model.target.task != "multiclass" or not model.is_fm:
        return [model.fm_params()]
    w0, w, v = model.params
    return [Params(w0[c], w[:, c], v[:, c]) for c in range(len(w0))]


def _as_rows(x: Any) -> Rows:
    return x.flat() if isinstance(x, Blocked) else as_rows(x)


def _pandas() -> Any:
    import pandas

    return pandas
