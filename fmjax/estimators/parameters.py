"""An estimator's parameters are the config's keys that its solvers take. Each is declared once."""

import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fmjax.config import TABLE_OF, TABLES, Config, DataConfig, Reading, descriptions
from fmjax.training.solver_table import SOLVERS, takes

RENAMED = {"name": "model", "options": "model_options"}
# These concern files and run folders, or are arguments of `fit`, or follow from the class.
_LEFT_OUT = {
    *Reading.__struct_fields__,
    *("train", "validation", "test", "target", "weight", "task", "columns", "join", "stream"),
    *("test_fraction", "split_seed", "seed", "start", "checkpoint_seconds", "time"),
}
LISTS = [key for key in DataConfig.__struct_fields__ if getattr(DataConfig(), key) == ()]
# The parameters that are no key of a config; and what some others take beyond their key's values.
_OWN = {
    "ordinal": "fit a regressor's target by ordered probit, with the solver `gibbs` or `als`.",
    "side_tables": "frames to join, by their key column. They are saved with the model.",
    "callback": "a function that gets an `Epoch` after each one. Returning True stops training.",
    "random_state": "the random seed of training and of the validation split.",
    "verbose": "whether to print the inferred column types, and show a progress bar.",
}
_ALSO = {
    "model": " It may also be a `Model` of your own.",
    "optimizer": " It may also be any optax transformation.",
    "loss": " It may also be an objective from `make_loss`, or a function of (score, target).",
}


def documented(cls: Any) -> Any:
    """Add each parameter's description, and the base's attributes, to an estimator's docstring."""
    known = {
        RENAMED.get(key, key): text
        for kind in TABLES.values()
        for key, text in descriptions(kind).items()
    } | _OWN
    entries = (
        f"{name}: {known.get(name, '')}{_ALSO.get(name, '')}"
        for name in inspect.signature(cls).parameters
    )
    lines = (
        textwrap.fill(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for entry in entries
    )
    own, inherited = (inspect.cleandoc(each.__doc__ or "") for each in (cls, cls.__bases__[-1]))
    summary, *rest = re.split(r"\n\n(?=Attributes:|Examples:)", own, maxsplit=1)
    attributes = re.findall(r"(?s)Attributes:.*", inherited)
    cls.__doc__ = "\n\n".join([summary, "\n".join(["Args:", *lines]), *attributes, *rest])
    return cls


def with_parameters(ranks: bool) -> Callable[[Any], Any]:
    """Make a dataclass, with a keyword for each key that the class does not declare itself."""
    solvers = [solver for solver in SOLVERS.values() if solver.ranks == ranks]

    def decorate(cls: Any) -> Any:
        declared, defaults = dict(cls.__annotations__), Config()
        for key, table in TABLE_OF.items():
            name, default = RENAMED.get(key, key), getattr(getattr(defaults, table), key)
            applies = any(takes(solver, key) for solver in solvers) and not (
                ranks and key == "solver"
            )
            if applies and key not in _LEFT_OUT and name not in declared:
                declared[name] = Any
                default = None if key in (*LISTS, "date_parts") else default
                setattr(cls, name, field(default=default, kw_only=True))
        cls.__annotations__ = declared
        return dataclass(eq=False, repr=False)(cls)

    return decorate
