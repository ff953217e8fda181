"""The models that configs and estimators choose by name. A new one is one line here."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from fmjax.config import ModelConfig, check_options, convert
from fmjax.errors import InputError
from fmjax.models.ffm import FFM
from fmjax.models.fm import FM
from fmjax.models.fwfm import FWFM
from fmjax.models.hofm import hofm
from fmjax.models.initializers import FactorInit
from fmjax.models.interface import Model
from fmjax.models.linear import LINEAR

CUSTOM = "custom"  # the name under which the user's own unregistered code is saved

# Each builds its model. Its parameters are keys of `[model]`, or else of `model.options`.
MODELS: dict[str, Callable[..., Model]] = {
    "fm": lambda: FM,
    "hofm": hofm,
    "ffm": lambda: FFM,
    "fwfm": lambda: FWFM,
    "nfm": lambda hidden: _neural().nfm(hidden),
    "deepfm": lambda hidden: _neural().deepfm(hidden),
    "linear": lambda: LINEAR,
    "poly2": lambda buckets: LINEAR,  # over the rows of `fmjax.data.crosses`
}
BUILT_IN = frozenset(MODELS)
OWN_KEYS = ("order", "hidden", "buckets")  # of `[model]`, which only some models take


def settings_of(name: str) -> list[str]:
    """The names of a model's own settings."""
    if name == CUSTOM:
        return []
    if name not in MODELS:
        raise InputError(
            f"model.name must be one of {', '.join(MODELS)}, not {name!r}; "
            "fmjax.register and --plugin add others"
        )
    return list(inspect.signature(MODELS[name]).parameters)


def build(config: ModelConfig, on_host: bool = False) -> Model:
    """The model that a config names. For `on_host`, see `FactorInit`."""
    if config.name == CUSTOM:
        raise InputError("the model is a custom one, whose code is not saved; pass it as model=")
    taken = settings_of(config.name)
    for key in set(config.options or ()) - set(taken):
        raise InputError(f"model.options: {config.name} has no setting {key}, only {taken}")
    check_options(MODELS[config.name], config.options, "model.options")
    settings = {key: getattr(config, key) for key in OWN_KEYS if key in taken}
    model = MODELS[config.name](**settings | (config.options or {}))
    if config.name not in BUILT_IN:
        return model
    start = FactorInit(config.initializer, config.init_scale, on_host)
    return replace(model, init=partial(model.init, start=start))  # type: ignore[call-arg]


def get_model(name: str, **options: Any) -> Model:
    """A model by its name, for `fmjax.train`, `optax_solver` and `Scorer`.

    Args:
        name: a built-in model's, or one given to `fmjax.register`.
        options: keys of a config's `[model]` table, such as `order` or `hidden`, or the settings
            of a registered model.

    Returns:
        A `Model`, whose `init` and `score` are pure JAX functions.
    """
    keys = {key: options.pop(key) for key in ModelConfig.__struct_fields__ if key in options}
    return build(convert({"name": name, "options": options or None, **keys}, ModelConfig))


def _neural() -> Any:
    return import_module("fmjax.models.neural")  # Flax takes a while to import
