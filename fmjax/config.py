"""The settings of a fit. Configs, the command and the estimators all fill in these structures.

docs/config.md says what each key does.
"""

import difflib
import inspect
import re
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, field

from fmjax.errors import InputError

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NotNegative = Annotated[float, Meta(ge=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Cutoff = Annotated[int, Meta(ge=1, le=10_000)]  # the length of a ranked list
Name = str | int  # of a column; or its position, from 0
Names = tuple[Name, ...]
DatePart = Literal["day", "weekday", "month", "hour"]
Auto = Literal["auto"]
Options = dict[str, Any]  # the settings of a model, loss or metric, by their names


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Immutable. An unknown key is an error."""


class Reading(Settings, frozen=True, kw_only=True):
    """How to read a delimited file; None means as the file suggests."""

    separator: Annotated[str, Meta(min_length=1)] | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    names: tuple[str, ...] | None = None
    quote: Literal["double", "backslash", "none"] | None = None


USUAL_RANK = 32  # of a ranker whose rank is "auto", where it does not choose
# The keys that apply to each input anew, so that a trained model can be given them too.
READING_KEYS = (*Reading.__struct_fields__, "decimal", "date_format")


class Join(Reading, frozen=True, kw_only=True):
    """A side table."""

    path: str
    key: Name
    side_key: Name | None = None
    columns: Names | None = None


class DataConfig(Reading, frozen=True, kw_only=True):
    train: str = ""
    validation: str | None = None
    test: str | None = None
    target: Name | None = None
    weight: Name | None = None
    offset: Name | None = None
    negative_rate: Annotated[float, Meta(gt=0, le=1)] | None = None
    task: Literal["auto", "binary", "multiclass", "regression", "ordinal", "ranking"] = "auto"

    columns: Names | None = None
    ignore: Names = ()
    categorical: Names = ()
    numeric: Names = ()
    multivalued: Names = ()
    dates: Names = ()
    vectors: Names | None = None
    text: Names | None = None
    numbers: Literal["auto", "binned", "scaled"] = "auto"
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    date_parts: Annotated[tuple[DatePart, ...], Meta(min_length=1)] = get_args(DatePart)
    min_count: Count = 1
    hash_buckets: Count | None = None
    join: tuple[Join, ...] = ()
    implicit: tuple[tuple[Name, Name], ...] = ()
    groups: str | None = None
    stream: bool | Auto = "auto"

    user: Name | None = None
    item: Name | None = None
    context: Names = ()
    user_features: Names = ()
    item_features: Names = ()
    time: Name | None = None
    label: Name | None = None
    k: Cutoff | Annotated[tuple[Cutoff, ...], Meta(min_length=1, max_length=100)] = 10
    sampled_negatives: Count | None = None
    repeats: bool | None = None
    auc_group: Name | None = None

    split: Literal["random", "time", "group", "last"] = "random"
    split_column: Name | None = None
    test_fraction: Fraction = 0.0
    validation_fraction: Fraction | None = None
    split_seed: Natural = 0


class ModelConfig(Settings, frozen=True, kw_only=True):
    name: str = "fm"
    rank: Annotated[int, Meta(ge=1, le=4096)] | Auto = 16
    order: Annotated[int, Meta(ge=2, le=10)] = 3
    hidden: Annotated[tuple[Annotated[int, Meta(ge=1, le=2**14)], ...], Meta(max_length=32)] = (64,)
    buckets: Annotated[int, Meta(ge=1, le=2**30)] | None = None
    dropout: Fraction | None = None
    batch_norm: bool | None = None
    initializer: Literal["normal", "xavier"] = "normal"
    init_scale: NotNegative = 0.01
    options: Options | None = None


class TrainConfig(Settings, frozen=True, kw_only=True):
    solver: str = "optax"
    epochs: Count | None = None
    early_stopping: bool = True
    patience: Count = 3
    monitor: str | None = None
    metrics: tuple[str, ...] | None = None
    metric_options: Options | None = None
    refit: bool | Auto = "auto"
    seed: Natural = 0
    start: str | None = None
    half_life: Positive | None = None
    decay: Annotated[float, Meta(gt=0, le=1)] | None = None
    mix: NotNegative | None = None

    optimizer: Literal[
        "auto", "adagrad", "rowwise_adagrad", "adam", "adamw", "rmsprop", "sgd", "ftrl", "custom"
    ] = "auto"
    learning_rate: Positive | None = None
    weight_decay: NotNegative | None = None
    dense_optimizer: Literal["adagrad", "adam", "adamw", "rmsprop", "sgd"] | None = None
    dense_learning_rate: Positive | None = None
    dense_weight_decay: NotNegative | None = None
    schedule: Literal["constant", "linear", "cosine", "exponential"] | None = None
    clip: Positive | None = None
    l2: NotNegative | Auto = "auto"
    l1: NotNegative = 0.0
    loss: str | None = None
    loss_options: Options | None = None
    batch_size: Count | None = None
    shuffle: bool = True
    average: bool | Auto = "auto"
    gradient: Literal["autodiff", "hand"] = "autodiff"
    updates: Literal["auto", "rows", "dense"] = "auto"
    executor: Literal["auto", "fused", "xla"] = "auto"
    threads: Count | None = None
    devices: Count | Literal["all"] | None = None
    shard_tables: bool = False
    checkpoint_seconds: NotNegative = 60.0
    negatives: Annotated[int, Meta(ge=1, le=2**16)] | None = None

    burn_in: Natural | None = None
    draws: Count = 500
    max_megabytes: Positive = 256.0
    chains: Annotated[int, Meta(ge=1, le=100)] = 1


class SweepConfig(Settings, frozen=True, kw_only=True):
    """`space` maps a key to a list of values, or to a range {low, high, log}."""

    method: Literal["grid", "random"] = "grid"
    space: dict[str, Any] = field(default_factory=dict)
    trials: Annotated[int, Meta(ge=1, le=100_000)] = 20
    search_seed: Natural = 0
    seeds: tuple[Natural, ...] = ()
    folds: Annotated[int, Meta(ge=2, le=1000)] | None = None
    metric: str | None = None


class Config(Settings, frozen=True, kw_only=True):
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    sweep: SweepConfig | None = None


S = TypeVar("S", bound=Settings)


def convert(values: Any, kind: type[S], source: str = "") -> S:
    """Check plain values against a structure. An error names the key, and what may stand there."""
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        keys = re.findall(r"[a-z_]\w*", path)
        expected = _type_at(kind, keys)
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
            known = [f.name for f in expected.fields]
            close = difflib.get_close_matches(unknown[1], known, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            keys, message = [*keys, unknown[1]], f"unknown key; {hint}"
        elif choices := [v for t in _options(expected) for v in getattr(t, "values", ())]:
            message += f" (choices: {', '.join(choices)})"
        place = ": ".join(filter(None, [source, ".".join(keys)]))
        raise InputError(f"{place}: {message[0].lower()}{message[1:]}") from None


TABLES: dict[str, Any] = {"data": DataConfig, "model": ModelConfig, "train": TrainConfig}
TABLE_OF = {key: table for table, kind in TABLES.items() for key in kind.__struct_fields__}


def changed(config: Config) -> dict[str, Any]:
    """The keys of `[data]`, `[model]` and `[train]` that are not at their defaults."""
    default = Config()
    pairs = ((getattr(config, t), getattr(default, t), key) for key, t in TABLE_OF.items())
    return {key: getattr(a, key) for a, b, key in pairs if getattr(a, key) != getattr(b, key)}


def with_keys(config: Config, **keys: Any) -> Config:
    """A copy with other values for these keys, in whichever tables they are."""
    tables = {
        table: msgspec.structs.replace(
            getattr(config, table), **{k: v for k, v in keys.items() if TABLE_OF[k] == table}
        )
        for table in TABLES
    }
    return msgspec.structs.replace(config, **tables)


def check_options(function: Any, options: Any, key: str) -> None:
    """Raise InputError for a setting that is no number where the function's default is one."""
    for name, value in (options or {}).items():
        default = getattr(inspect.signature(function).parameters.get(name), "default", None)
        if isinstance(default, Real) and not isinstance(value, Real):
            raise InputError(f"{key}.{name} must be a number, such as {default}, not {value!r}")


def _options(info: Any) -> tuple[Any, ...]:
    return getattr(info, "types", (info,))


def _type_at(kind: type, keys: list[str]) -> Any:
    info: Any = msgspec.inspect.type_info(kind)
    for key in keys:
        fields = [f for t in _options(info) for f in getattr(t, "fields", ())]
        info = next((f.type for f in fields if f.name == key), info)
        info = getattr(info, "item_type", info)
    return next((t for t in _options(info) if hasattr(t, "fields")), info)
