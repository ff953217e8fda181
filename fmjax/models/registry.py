"""The models that configs and estimators choose by name. A new one is one line here."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from fmjax.config import ModelConfig, check_options, convert
from fmjax.errors import InputError
from fmjax.models.afm import afm
from fmjax.models.dcnv2 import dcnv2
from fmjax.models.deepfm import deepfm
from fmjax.models.ffm import FFM
from fmjax.models.fm import FM
from fmjax.models.fmfm import FMFM
from fmjax.models.fwfm import FWFM
from fmjax.models.hofm import hofm
from fmjax.models.initializers import FactorInit
from fmjax.models.interface import Model
from fmjax.models.linear import LINEAR
from fmjax.models.nfm import nfm
from fmjax.models.xdeepfm import xdeepfm

CUSTOM = "custom"  # the name under which the user's own unregistered code is saved

AUTO = "auto"


def _chosen_in_training() -> Model:
    raise InputError("auto is chosen while an estimator or a config fits a classifier or regressor")


# Each builds its model. Its parameters are keys of `[model]`, or else of `model.options`.
MODELS: dict[str, Callable[..., Model]] = {
    "fm": lambda: FM,
    "hofm": hofm,
    "ffm": lambda: FFM,
    "fwfm": lambda: FWFM,
    "fmfm": lambda: FMFM,
    "afm": afm,
    "nfm": nfm,
    "deepfm": deepfm,
    "xdeepfm": xdeepfm,
    "dcnv2": dcnv2,
    "linear": lambda: LINEAR,
    "poly2": lambda buckets=None: LINEAR,  # over the rows of `fmjax.data.crosses`
    AUTO: _chosen_in_training,
}
BUILT_IN = frozenset(MODELS)
# The keys of `[model]` that only some models take.
OWN_KEYS = ("order", "hidden", "buckets", "dropout", "batch_norm")


def settings_of(name: str) -> list[str]:
    """The names of a model's own settings."""
    if name == CUSTOM:
        return []
    if name not in MODELS:
        raise InputError(
            f"model.name must be one of {', '.join(MODELS)}, not {name!r}; "
            "fmjax.register and --plugin add others"
        )
    return list(_parameters(MODELS[name]))


@lru_cache(maxsize=128)
def _parameters(builder: Callable[..., Model]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(builder).parameters


def build(config: ModelConfig, on_host: bool = False) -> Model:
    """The model that a config names. For `on_host`, see `FactorInit`."""
    if config.name == CUSTOM:
        raise InputError("the model is a custom one, whose code is not saved; pass it as model=")
    taken = settings_of(config.name)
    for key in set(config.options or ()) - set(taken):
        raise InputError(f"model.options: {config.name} has no setting {key}, only {taken}")
    check_options(MODELS[config.name], config.options, "model.options")
    settings = {key: getattr(config, key) for key in OWN_KEYS if key in taken}
    settings = {key: value for key, value in settings.items() if value is not None}
    if config.name not in BUILT_IN:
        return MODELS[config.name](**settings | (config.options or {}))
    model = MODELS[config.name](**settings | _typed_options(config))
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


def _typed_options(config: ModelConfig) -> dict[str, Any]:
    """The options of a built-in model, checked against the annotations of its parameters."""
    parameters, typed = _parameters(MODELS[config.name]), {}
    for key, value in (config.options or {}).items():
        if key in OWN_KEYS:
            raise InputError(f"model.options.{key}: set model.{key} instead")
        try:
            typed[key] = msgspec.convert(value, parameters[key].annotation)
        except msgspec.ValidationError as error:
            raise InputError(f"model.options.{key}: {error}") from None
    return typed
