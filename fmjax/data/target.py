"""The target: which task it makes, and the way between the user's labels and the model's scores."""

from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from fmjax.config import Count, DataConfig
from fmjax.data.examples import Examples
from fmjax.data.number_formats import NumberFormat, read_numbers, read_own_numbers, survey_numbers
from fmjax.data.rules import BadValue
from fmjax.data.summary import Summary
from fmjax.errors import InputError
from fmjax.io.cells import MISSING, token
from fmjax.io.table import Column, Table
from fmjax.objectives import Objective

MAX_CLASSES = 1000


class Target(msgspec.Struct, dict=True, eq=False):
    """The schema of the target.

    Attributes:
        classes: the labels in sorted order. With two, the second is the positive one.
        dtype: the NumPy type that the labels came in.
        offset, scale: a regression is trained on (y − offset) / scale.
        levels: the values of an ordinal target, which is otherwise a regression's.
        decimal, unit, rules: how its text is read as numbers; see `NumberFormat`.
        minimum: the least value that the loss accepts.
        offset_column: the input that is added to each row's raw score.
    """

    column: str
    task: Literal["binary", "multiclass", "regression", "ranking"]
    classes: list[Any] = []
    dtype: str | None = None
    offset: float = 0.0
    scale: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    decimal: str | None = None
    levels: list[float] = []
    unit: str = ""
    rules: Count = 1
    minimum: float | None = None
    offset_column: str | None = None

    @classmethod
    def of_classes(cls, name: str, labels: Any, task: str = "auto") -> Target:
        classes = labels.tolist() if isinstance(labels, np.ndarray) else labels
        shown = ", ".join(map(repr, classes[:5])) + ", …" * (len(classes) > 5)
        if len(classes) < 2:
            raise InputError(f"the target {name} has one class, {shown}; it needs two")
        if len(classes) > (2 if task == "binary" else MAX_CLASSES):
            limit = "a binary task has 2" if task == "binary" else f"the limit is {MAX_CLASSES}"
            raise InputError(f"the target {name} has {len(classes):,} classes ({shown}); {limit}")
        dtype = labels.dtype.str if isinstance(labels, np.ndarray) else None
        return cls(name, "binary" if len(classes) == 2 else "multiclass", classes, dtype)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.array(self.classes or self.levels, self.dtype)

    def check(self) -> None:
        """Validate a deserialised target; raise InputError if it is inconsistent."""
        counted = {"regression": len(self.levels), "ranking": 0, "binary": 2}.get(
            self.task, max(len(self.classes), 3)
        )
        try:
            if self.labels.shape == (counted,):
                return
        except TypeError, ValueError, OverflowError:
            pass
        raise InputError("the classes do not match the task")

    def describe(self) -> str:
        if self.task == "binary":
            return f"target, binary: {self.classes[1]} against {self.classes[0]}"
        if self.levels:
            return f"target, ordinal: {len(self.levels)} values"
        return f"target, {self.task}" + f": {len(self.classes)} classes" * bool(self.classes)

    def numbers(self, y: Column) -> np.ndarray:
        values = read_numbers(y, NumberFormat(self.decimal, self.unit, self.rules))
        if (missing := np.isnan(values)).any():
            raise y.at_row(missing.argmax(), "the target is missing (NaN or empty)")
        if self.minimum is not None and (low := values < self.minimum).any():
            cause = f"{values[low][0]:g} is below {self.minimum:g}, the least that the loss takes"
            raise y.at_row(low.argmax(), cause)
        return values

    def encode(self, y: Column) -> np.ndarray:
        """float32: the standardised number, or the position of the class."""
        if self.task == "regression":
            return ((self.numbers(y) - self.offset) / self.scale).astype(np.float32)
        y = y.distinct()
        index = {_key(c).lower(): i for i, c in enumerate(self.classes)}
        index |= {_key(c): i for i, c in enumerate(self.classes)}
        if self.column == "label" and self.classes in ([0, 1], [-1, 1]):  # sparse text has both
            index |= {"0": 0, "-1": 0} if len(set(map(_key, y.values))) <= 2 else {}
        found = np.array([index.get(k, index.get(k.lower(), -1)) for k in map(_key, y.values)])
        for at in np.flatnonzero((found < 0) & (y.counts() > 0))[:1]:
            if token(y.values[at]).lower() in MISSING:
                raise y.error(at, "is a missing target")
            raise y.error(at, f"is not one of the classes {str(self.classes)[:200]}")
        return y.spread(found).astype(np.float32)


def _key(label: Any) -> str:
    """+1, 1.0 and "1" are one label."""
    text = token(label)
    return token(text[1:]) if text[:1] == "+" and text[1:2].isdigit() else text


class TargetFitter:
    """Infers the target in the two passes of `fmjax.data.schema`."""

    def __init__(
        self, name: str, config: DataConfig, objective: Objective | None, rules: int
    ) -> None:
        self._task, self._decimal, self._offset = config.task, config.decimal, config.offset
        self._scaling = objective.scaling if objective else "standard"
        if self._task == "auto" and objective and objective.task == "regression":
            self._task = "regression"
        self._summary = Summary(name, every_value=config.task in ("binary", "multiclass"))
        self._target = Target(
            name, "regression", rules=rules, minimum=objective.minimum if objective else None
        )
        self._moments: list[tuple[float, float, float]] = []  # each part's weight, mean, deviation
        self._levels: set[float] = set()
        self._typed = True

    def summarise(self, part: Examples) -> None:
        """The first pass. Typed numbers need no format, so it is also their second."""
        self._summary.add(part.y)
        self._typed &= not isinstance(part.y.values, list)
        if self._typed:
            self._measure(part)

    def choose_task(self) -> None:
        """With `auto`, two values are binary, and more numbers than that a regression."""
        summary, target = self._summary, self._target
        form, numbers, words = survey_numbers(summary.values, self._decimal, target.rules)
        self._target = msgspec.structs.replace(target, decimal=form.decimal, unit=form.unit)
        self._moments *= self._typed
        if self._task in ("regression", "ordinal") or summary.fractional:
            return
        labels = _labels(summary, numbers, words)
        if self._task != "auto" or len(labels) == 2 or any(isinstance(x, str) for x in labels):
            self._target = Target.of_classes(target.column, labels, self._task)
        elif len(labels) == 1:
            raise InputError(f"the target {target.column} is always {labels[0]}: it has one class")

    def fit(self, part: Examples) -> None:
        """The second pass."""
        if not (self._typed or self._target.classes):
            self._measure(part)

    def target(self) -> Target:
        if self._target.classes or self._scaling == "none":
            return self._target
        weights, means, deviations = np.array(self._moments).T
        size = max(abs(means).max(), deviations.max()) or 1.0  # the squares must not overflow
        mean = np.average(means / size, weights=weights)
        squares = (deviations / size) ** 2 + (means / size - mean) ** 2
        spread = np.average(squares, weights=weights) ** 0.5
        scale = float(spread * size) if spread > 1e-14 else 1.0
        return msgspec.structs.replace(
            self._target, offset=float(mean * size), scale=scale, levels=sorted(self._levels)
        )

    def _measure(self, part: Examples) -> None:
        values, weight = self._target.numbers(part.y), part.weight
        if self._offset is not None and isinstance(part.x, Table):  # scale what is left to learn
            offsets = read_own_numbers(part.x[part.x.resolve(self._offset)], self._target.decimal)
            values = values - np.nan_to_num(offsets)  # encoding names the row of a missing one
        size = abs(values).max() or 1.0
        mean = np.average(values / size, weights=weight)
        deviation = np.average((values / size - mean) ** 2, weights=weight) ** 0.5
        if self._scaling == "robust":  # outliers must not shrink the other rows to nothing
            mean = np.median(values / size)
            deviation = 1.4826 * np.median(abs(values / size - mean)) or deviation
        total = len(values) if weight is None else weight.sum(dtype=np.float64)
        self._moments.append((total, mean * size, deviation * size))
        if self._task == "ordinal":
            self._levels.update(np.unique(values).tolist())


def _labels(summary: Summary, numbers: np.ndarray, words: np.ndarray) -> list[Any]:
    """The distinct labels, sorted: numbers if they all are; else words, whatever their case."""
    values, counts = summary.values, summary.counts
    if summary.lists:
        raise InputError(f"the target {summary.name} holds lists; it needs one label in each row")
    for value in values:
        if token(value).lower() in MISSING - {"none", "-"}:
            raise BadValue(value, "is a missing target")
    if all(isinstance(value, bool) for value in values):
        return sorted(values)
    words = words | np.isnan(numbers)
    if not words.any():
        distinct = np.unique(numbers)[: MAX_CLASSES + 1].tolist()
        return [int(number) if number.is_integer() else number for number in distinct]
    strays, rows = counts[words].sum(), counts.sum()
    if strays < rows / 2 and (strays <= max(2, rows / 10) or len(values) > 20):
        raise BadValue(values[words.argmax()], "stands among the target's numbers")
    spellings = Counter[str]()
    for value, count in zip(values, counts.tolist(), strict=True):
        spellings[_key(value)] += count
    commonest = {text.lower(): text for text, _ in reversed(spellings.most_common())}
    return sorted(commonest.values(), key=str.lower)
