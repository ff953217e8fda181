"""Names for a researcher's own models, losses and metrics."""

import importlib.util
import inspect
import os
import pickle
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fmjax import metrics, objectives
from fmjax.errors import InputError
from fmjax.files import StrPath
from fmjax.models import registry
from fmjax.models.interface import Model
from fmjax.objectives import Objective

_PREFIX = "fmjax_plugin_"  # of the names of their modules
Kind = Literal["model", "loss", "metric"]
_RESERVED = {
    "model": registry.BUILT_IN,
    "loss": {*objectives.BUILT_IN, "bpr", "als"},
    "metric": {
        "loss",
        *metrics.HIGHER_IS_BETTER,
        *(m for t in objectives.TASK_METRICS.values() for m in t),
    },
}


def register(
    name: str, code: Any, *, kind: Kind | None = None, higher_is_better: bool = False
) -> None:
    """Give a model, a loss or a metric a name in configs, sweep spaces, estimators and commands.

    Registering a name again replaces its code, as running a notebook's cell again would.

    Args:
        name: letters, digits, `_` and `-`. It must not be a built-in one's.
        code: one of the following. Settings need defaults, and can be swept.
            A `Model`, or a function from its settings (`model.options`) to one.
            An objective from `make_loss`, or a bare function of (score, target, …), whose further
            parameters are its settings (`train.loss_options`).
            A metric of NumPy arrays, (scores, targets, weight=None, …) → a float, with settings
            in `train.metric_options`. It gets a regression's predictions, or a classifier's logits.
            A ranking metric, (hits, relevant, …) → a float: whether each of the [queries, k] places
            holds a relevant item, and how many such items each query has.
        kind: which of the three it is, where its parameters do not show that.
        higher_is_better: for a metric, which way early stopping and sweeps select.

    Examples:
        >>> fmjax.register("median_error", lambda p, y, weight=None: np.median(abs(p - y)))
    """
    kind = kind or ("metric" if higher_is_better else _kind_of(code))
    if kind not in _RESERVED:
        raise InputError(f"kind must be one of {', '.join(_RESERVED)}, not {kind!r}")
    if name in {*_RESERVED[kind], registry.CUSTOM} or not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"{name!r} is a built-in name, or is not made of letters and digits")
    if kind == "model":
        registry.MODELS[name] = (lambda: code) if isinstance(code, Model) else code
    elif kind == "loss":
        objective = code if isinstance(code, Objective) else Objective(name, code, bare=True)
        objectives.OBJECTIVES[name] = replace(objective, name=name)
    else:
        objectives.METRICS[name] = code
        (metrics.HIGHER_IS_BETTER.add if higher_is_better else metrics.HIGHER_IS_BETTER.discard)(
            name
        )


def import_plugin(path: StrPath) -> None:
    """Run a Python file that calls `register`. Only `--plugin` does this, never a config."""
    file = Path(path)
    file.open("rb").close()  # for the usual error if it is missing
    spec = importlib.util.spec_from_file_location(_PREFIX + file.stem, file)
    if spec is None or spec.loader is None:
        raise InputError(f"{path}: a plugin is a .py file")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.resolve().parent))  # it may import the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # it is the user's code, so it may raise anything
        place = f"{path}:{getattr(error, 'lineno', 0)}"  # a syntax error is in no frame
        raise InputError(blame(error) or f"{place}: {type(error).__name__}: {error}") from None


def blame(error: BaseException) -> str | None:
    """If the error arose within a plugin's code, one line that gives the place and the cause."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith(_PREFIX):
            file, cause = os.path.relpath(frame.f_code.co_filename), str(error).partition("\n")[0]
            return f"{file}:{line}: {type(error).__name__}: {cause}"
    return None


def pickled_with_registered(value: Any) -> bytes:
    """A pickle for another process, with all that is registered here."""
    import cloudpickle

    for name in [name for name in sys.modules if name.startswith(_PREFIX)]:
        cloudpickle.register_pickle_by_value(sys.modules[name])  # no other process can import it
    models = {n: code for n, code in registry.MODELS.items() if n not in registry.BUILT_IN}
    losses = {n: code for n, code in objectives.OBJECTIVES.items() if n not in objectives.BUILT_IN}
    return cloudpickle.dumps((value, models, losses, objectives.METRICS, metrics.HIGHER_IS_BETTER))


def unpickled_with_registered(content: bytes) -> Any:
    """The value, once the rest is registered here too."""
    value, *registered = pickle.loads(content)
    tables: Any = (
        registry.MODELS,
        objectives.OBJECTIVES,
        objectives.METRICS,
        metrics.HIGHER_IS_BETTER,
    )
    for table, entries in zip(tables, registered, strict=True):
        table.update(entries)
    return value


def _kind_of(code: Any) -> Kind:
    if isinstance(code, Model | Objective):
        return "model" if isinstance(code, Model) else "loss"
    if not callable(code):
        raise InputError(f"{code!r} is not a model, a loss or a metric")
    parameters = inspect.signature(code).parameters
    required = [p for p in parameters.values() if p.default is p.empty and p.kind < p.KEYWORD_ONLY]
    if len(required) < 2:
        if not isinstance(None if required else code(), Model):
            raise InputError("a function of settings needs defaults, and must return a model")
        return "model"
    if "weight" in parameters or "hits" in parameters:
        return "metric"
    try:  # a metric sums up its rows, where a loss has a value for each
        return "loss" if np.ndim(code(np.array([0.3, 0.8]), np.array([0.0, 1.0]))) else "metric"
    except Exception:
        raise InputError("it is not clear what this is; give kind='loss' or 'metric'") from None
