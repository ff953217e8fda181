"""Training on rows of which only a share r of the negatives was kept.

That multiplies the odds by 1/r, so the logit is log r too low for all rows (He et al. 2014). The
fitted model's bias holds the correction, and so every use of the model has it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fmjax.config import Config
from fmjax.errors import InputError
from fmjax.objectives import DEFAULT_LOSS, OBJECTIVES
from fmjax.rows import Dataset
from fmjax.tasks import Task


def log_negative_rate(config: Config) -> float:
    """What turns a logit of the training rows into a true one."""
    return math.log(config.data.negative_rate or 1)


def check_negative_rate(config: Config, task: Task) -> None:
    is_logistic = task.objective.function is OBJECTIVES[DEFAULT_LOSS["binary"]].function
    if config.data.negative_rate and not is_logistic:
        raise InputError("data.negative_rate needs two classes, and the logistic loss")


def restored(rows: Any, labels: np.ndarray, config: Config) -> Any:
    """A `Dataset` or `Examples`, weighted to stand for the rows before they were sampled."""
    if not (rate := config.data.negative_rate):
        return rows
    weight = (np.where(labels, 1, 1 / rate) * rows.weights).astype(np.float32)
    return (
        rows._replace(weight=weight) if isinstance(rows, Dataset) else replace(rows, weight=weight)
    )
