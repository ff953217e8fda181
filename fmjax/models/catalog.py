"""The models that configs and estimators choose by name. A new one is one line here."""

from collections.abc import Callable

from fmjax.config import ModelConfig
from fmjax.errors import InputError
from fmjax.models.fm import fm
from fmjax.models.interface import Model

CUSTOM = "custom"  # the name under which a user's own model is saved

MODELS: dict[str, Callable[[ModelConfig], Model]] = {
    "fm": lambda c: fm(c.initializer, c.init_scale),
}


def build(config: ModelConfig, custom: Model | None = None) -> Model:
    if custom is not None:
        return custom
    if config.name == CUSTOM:
        raise InputError("the model is a custom one, whose code is not saved; pass it as model=")
    if config.name not in MODELS:
        raise InputError(f"model.name must be one of {', '.join(MODELS)}, not {config.name!r}")
    return MODELS[config.name](config)
