"""The target: which task it makes, and the way between the user's labels and the model's scores."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from fmjax.data.table import Column
from fmjax.data.values import MISSING, to_floats, token
from fmjax.errors import InputError
from fmjax.tasks import TASKS, Task, multiclass

MAX_CLASSES = 1000


class Target(msgspec.Struct, dict=True, eq=False):
    """
    Attributes:
        classes: the labels in sorted order. With two, the second is the positive one.
        dtype: the NumPy type that the labels came in.
        offset, scale: a regression is trained on (y − offset) / scale.
        levels: the values of an ordinal target, which is otherwise a regression's.
    """

    column: str
    task: Literal["binary", "multiclass", "regression", "ranking"]
    classes: list[Any] = []
    dtype: str | None = None
    offset: float = 0.0
    scale: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    decimal: str | None = None
    levels: list[float] = []

    @classmethod
    def fit(
        cls, y: Column, task: str, weight: np.ndarray | None, decimal: str | None = None
    ) -> Target:
        """`task` may be "auto": two values are binary, and more numbers than that a regression."""
        if task not in ("regression", "ordinal"):
            found = _labels(y, decimal)
            if task != "auto" or len(found) == 2 or any(isinstance(label, str) for label in found):
                return cls.of_classes(y.name, found, task)
            if len(found) == 1:
                raise InputError(f"the target {y.name} is always {found[0]}: it has one class")
        if isinstance(y.values, list):
            with y.naming_rows():
                decimal = to_floats(y.values, decimal)[2]
        values = cls(y.name, "regression", decimal=decimal).numbers(y)
        size = abs(values).max() or 1.0  # the squares must not overflow
        mean = np.average(values / size, weights=weight)
        spread = np.average((values / size - mean) ** 2, weights=weight) ** 0.5
        scale = spread * size if spread > 1e-14 else 1.0
        levels = np.unique(values).tolist() if task == "ordinal" else []
        return cls(
            y.name, "regression", [], None, float(mean * size), float(scale), decimal, levels
        )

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

    @cached_property
    def objective(self) -> Task:
        """The task as the model sees it, with metrics in the user's units."""
        if self.task == "multiclass":
            return multiclass(len(self.classes))
        task = TASKS[self.task]
        if self.task == "binary":
            return task
        scaled = {
            name: lambda *args, metric=metric: self.scale * metric(*args)
            for name, metric in task.metrics.items()
        }
        return task._replace(metrics=dict(scaled))

    def check(self) -> None:
        """For one that came from a file."""
        counted = {"regression": len(self.levels), "ranking": 0, "binary": 2}.get(
            self.task, max(len(self.classes), 3)
        )
        try:
            if self.labels.shape == (counted,):
                return
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError("the classes do not match the task")

    def describe(self) -> str:
        if self.task == "binary":
            return f"target, binary: {self.classes[1]} against {self.classes[0]}"
        if self.levels:
            return f"target, ordinal: {len(self.levels)} values"
        return f"target, {self.task}" + f": {len(self.classes)} classes" * bool(self.classes)

    def numbers(self, y: Column) -> np.ndarray:
        values = y.numbers(self.decimal)
        if (missing := np.isnan(values)).any():
            raise y.at_row(missing.argmax(), "the target is missing (NaN or empty)")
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


def _labels(y: Column, decimal: str | None) -> list[Any]:
    """The distinct labels, sorted: numbers if they all are; else words, whatever their case."""
    if not isinstance(y.values, list):
        return _plain(np.unique(Target(y.name, "regression").numbers(y)))
    counts = y.counts()
    for at, value in enumerate(y.values):
        if counts[at] and token(value).lower() in MISSING - {"none", "-"}:
            raise y.error(at, "is a missing target")
    if all(isinstance(value, bool | np.bool_) for value in y.values):
        return sorted(set(map(bool, y.values)))
    with y.naming_rows():
        floats, words, _ = to_floats(y.values, decimal)
    words |= np.isnan(floats)
    if not words.any():
        return _plain(np.unique(y.numbers(decimal)))
    strays = counts[words].sum()
    if strays < len(y) / 2 and (strays <= max(2, len(y) / 10) or len(y.values) > 20):
        raise y.error(words.argmax(), "stands among the target's numbers")
    spellings = Counter[str]()
    for value, count in zip(y.values, counts.tolist(), strict=True):
        spellings[_key(value)] += count
    commonest = {text.lower(): text for text, _ in reversed((+spellings).most_common())}
    return sorted(commonest.values(), key=str.lower)


def _plain(numbers: np.ndarray) -> list[Any]:
    return [int(x) if x.is_integer() else x for x in numbers[: MAX_CLASSES + 1].tolist()]
