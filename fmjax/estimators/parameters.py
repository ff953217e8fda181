"""An estimator's parameters are the config's keys that its solvers take. Each is declared once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fmjax.config import TABLE_OF, Config, DataConfig, Reading
from fmjax.training.solver_table import SOLVERS, takes

RENAMED = {"name": "model", "options": "model_options"}
# These concern files and run folders, or are arguments of `fit`, or follow from the class.
_LEFT_OUT = {
    *Reading.__struct_fields__,
    *("train", "validation", "test", "target", "weight", "task", "columns", "join", "stream"),
    *("test_fraction", "split_seed", "seed", "start", "checkpoint_seconds", "time"),
}
LISTS = [key for key in DataConfig.__struct_fields__ if getattr(DataConfig(), key) == ()]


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
