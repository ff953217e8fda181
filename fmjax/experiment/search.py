"""The trials of a sweep."""

import itertools
import math
from typing import Any

import msgspec
import numpy as np

from fmjax.config import TABLE_OF, Config, Settings, SweepConfig, changed, convert, with_keys
from fmjax.errors import InputError
from fmjax.experiment.settings import full_key, load_config
from fmjax.models.registry import MODELS
from fmjax.training.method import idle_settings

MAX_TRIALS = 100_000


class Range(Settings, frozen=True):
    """Uniform between the ends, or uniform in the logarithm. Whole ends give whole values."""

    low: int | float
    high: int | float
    log: bool = False

    def draw(self, rng: np.random.Generator) -> float:
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        ends = np.array([self.low, self.high + whole], float)
        value = np.exp(rng.uniform(*np.log(ends))) if self.log else rng.uniform(*ends)
        return min(math.floor(value), self.high) if whole else float(f"{value:.4g}")


def trials(config: Config) -> list[Config]:
    """The config of each trial, all checked before any is trained."""
    sweep = config.sweep or SweepConfig()
    space = _space(sweep.space)
    base = msgspec.structs.replace(config, sweep=None)
    if sweep.method == "random":
        rng = np.random.default_rng(sweep.search_seed)
        points: Any = (
            [
                v.draw(rng) if isinstance(v, Range) else v[rng.integers(len(v))]
                for v in space.values()
            ]
            for _ in range(sweep.trials)
        )
    elif ranges := [key for key, values in space.items() if isinstance(values, Range)]:
        raise InputError(f"sweep.space: {ranges[0]} is a range, which needs method = 'random'")
    elif math.prod(map(len, space.values())) > MAX_TRIALS:
        raise InputError(f"the grid has more than {MAX_TRIALS:,} points; use method = 'random'")
    else:
        points = itertools.product(*space.values())
    configs = (load_config(base, dict(zip(space, point, strict=True))) for point in points)
    found = list({repr(trial): trial for trial in configs}.values())
    for name in {trial.model.name for trial in found} - {*MODELS, "custom"}:
        raise InputError(f"model.name must be one of {', '.join(MODELS)}, not {name!r}")
    return found


def numbered(configs: list[Config]) -> dict[int, Config]:
    """The trials by their numbers, each without the settings that apply only to other trials.

    A grid over models and `order` so has one trial for a model that takes no order.
    """
    idle = [idle_settings(config) for config in configs]
    everywhere, found = set.intersection(*idle), dict[str, tuple[int, Config]]()
    for number, (config, keys) in enumerate(zip(configs, idle, strict=True), 1):
        for key, _, option in (key.partition(".") for key in keys - everywhere):
            value = getattr(getattr(Config(), TABLE_OF[key]), key)
            if option:
                value = {
                    k: v for k, v in changed(config).get(key, {}).items() if k != option
                } or None
            config = with_keys(config, **{key: value})
        found.setdefault(repr(config), (number, config))
    return dict(found.values())


def _space(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By full key. TOML reads an unquoted `model.rank` as a table within a table."""
    space: dict[str, Any] = {}
    for name, value in values.items():
        key = ".".join(full_key(prefix + name))
        if isinstance(value, dict) and name in ("data", "model", "train") and not prefix:
            space |= _space(value, name + ".")
        elif isinstance(value, dict) and key.endswith("options"):
            space |= _space(value, key + ".")
        elif key in ("train.seed", "data.split_seed"):
            raise InputError(f"sweep.space: a search over {key} would pick luck; use sweep.seeds")
        elif isinstance(value, dict):
            space[key] = bounds = convert(value, Range, f"sweep.space: {key}")
            if not (0 if bounds.log else -np.inf) < bounds.low <= bounds.high < np.inf:
                raise InputError(f"sweep.space: {key} needs low ≤ high, and low > 0 for log")
        elif isinstance(value, list | tuple) and value:
            space[key] = list(value)
        else:
            raise InputError(f"sweep.space: {key} must be a list of values, or {{low, high, log}}")
    return space
