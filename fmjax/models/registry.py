"""The models that configs and estimators choose by name. A new one is one line here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from fmjax.config import ModelConfig, convert
from fmjax.errors import InputError
from fmjax.models.ffm import FFM
from fmjax.models.fm import FM
from fmjax.models.fwfm import FWFM
from fmjax.models.hofm import hofm
from fmjax.models.initializers import FactorInit
from fmjax.models.interface import Model
from fmjax.models.linear import LINEAR

CUSTOM = "custom"  # the name under which a user's own model is saved

MODELS: dict[str, Callable[[ModelConfig], Model]] = {
    "fm": lambda config: FM,
    "hofm": lambda config: hofm(config.order),
    "ffm": lambda config: FFM,
    "fwfm": lambda config: FWFM,
    "nfm": lambda config: _neural().nfm(config.hidden),
    "deepfm": lambda config: _neural().deepfm(config.hidden),
    "linear": lambda config: LINEAR,
    "poly2": lambda config: LINEAR,  # over the rows of `fmjax.data.crosses`
}


def build(config: ModelConfig, custom: Model | None = None) -> Model:
    if custom is not None:
        if not isinstance(custom, Model):
            raise InputError(f"{custom!r} is not a model; fmjax.make_model makes one")
        return custom
    if config.name == CUSTOM:
        raise InputError("the model is a custom one, whose code is not saved; pass it as model=")
    if config.name not in MODELS:
        raise InputError(f"model.name must be one of {', '.join(MODELS)}, not {config.name!r}")
    model = MODELS[config.name](config)
    start = FactorInit(config.initializer, config.init_scale)
    return replace(model, init=partial(model.init, start=start))  # type: ignore[call-arg]


def get_model(name: str, **options: Any) -> Model:
    """A built-in model, for `fmjax.train`, `optax_solver` and `Scorer`.

    Args:
        options: keys of a config's `[model]` table, such as `order` or `hidden`.
    """
    return build(convert({"name": name, **options}, ModelConfig))


def _neural() -> Any:
    return import_module("fmjax.models.neural")  # Flax takes a while to import
