"""The settings of a fit. Configs, the command and the estimators all fill in these structures.

Each key is declared and described here, once. The estimators' docstrings and the tables of
docs/config.md are made from these descriptions.
"""

import difflib
import inspect
import re
from numbers import Real
from typing import Annotated, Any, Literal, get_args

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
    """How to read a delimited file.

    Attributes:
        separator: the text between cells. By default it is inferred from the file.
        encoding: the text encoding; any that Python knows.
        header: whether the file has a header row. By default it is inferred.
        names: the columns' names, for a file without a header.
        quote: how cells are quoted: `double`, `backslash` or `none`. By default, as in RFC 4180.
    """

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
    """The table `[data]`. A column is given by its name, or by its position from 0.

    Attributes:
        train: the training data: a file, a glob, a folder, or `-` for standard input.
        validation: the data for early stopping. By default, training rows are held out.
        test: data that is only evaluated.
        target: the column to predict. Sparse text has its own labels.
        weight: a column of sample weights.
        offset: a column that is added to each raw score, such as the logarithm of exposure.
        negative_rate: the share of negatives that down-sampling kept. The probabilities are
            corrected for it.
        task: `binary`, `multiclass`, `regression`, `ordinal` or `ranking`; `auto` infers it from
            the target.
        columns: the columns to use; all by default.
        ignore: columns to leave out.
        categorical: columns to treat as categories.
        numeric: columns to treat as numbers.
        multivalued: columns whose cells are sets of categories.
        dates: columns to treat as dates or Unix times.
        vectors: columns whose cells are vectors of one length, such as embeddings.
        text: columns of free text, which become bags of words.
        numbers: `scaled` only standardises a number, and `binned` adds a piecewise-linear encoding.
            `auto` bins up to 100 numeric columns.
        decimal: the decimal mark, `.` or `,`. By default it is inferred.
        date_format: the `strptime` format of dates. By default it is inferred.
        date_parts: which of `day`, `weekday`, `month` and `hour` become features, where they vary.
        min_count: categories that occur less often share one feature, which unseen ones use too.
        hash_buckets: hash each larger vocabulary into this many features.
        join: side tables, each with `path`, `key`, `side_key`, `columns`, and its own keys for
            reading the file.
        implicit: pairs of columns, such as `[["user", "item"]]`, which gives each user the set of
            their items in training, as in SVD++.
        groups: a libFM group file, for the priors of Gibbs sampling on sparse input.
        stream: whether to keep the rows on disk. `auto` does so for large files.
        user: the column of user ids, for recommending.
        item: the column of item ids, for recommending.
        context: for ranking, columns that belong to the interaction. `recommend` then needs them.
        user_features: for ranking, columns that describe the user.
        item_features: for ranking, columns that describe the item.
        time: for ranking, a column that orders the rows, so that recent items count most.
        label: for ranking, a column that says whether a row is a positive. Only those are trained
            on.
        k: the length of the lists on which ranking is evaluated, or several lengths.
        sampled_negatives: evaluate each relevant item among this many others, in place of the whole
            catalogue.
        repeats: whether ranking's evaluation offers and counts items that a user had in training.
            By default it does not.
        auc_group: a column, such as the user, that adds the metric `group_auc`.
        split: how rows are held out: `random`, `time`, `group` or `last`.
        split_column: the column of times for the splits `time` and `last`, or of groups for
            `group`. `last` takes its users from `user`.
        test_fraction: the share of the training data that is held out as a test set.
        validation_fraction: the share of the training rows that is held out for validation. By
            default a fifth below 10,000 rows, and else a tenth, up to 50,000 rows.
        split_seed: the random seed of the splits.
    """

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
    """The table `[model]`.

    Attributes:
        name: the model: `fm`, `hofm`, `ffm`, `fwfm`, `fmfm`, `afm`, `nfm`, `deepfm`, `xdeepfm`,
            `dcnv2`, `linear`, `poly2`, `auto`, or a registered name.
        rank: the length of each feature's vector. For ranking without a `loss` it is `auto`, which
            chooses it on held-out rows.
        order: the highest order of interaction in `hofm`, up to 10.
        hidden: the widths of the hidden layers of `nfm`, `deepfm`, `xdeepfm` and `dcnv2`.
        buckets: the number of features that `poly2` hashes pairs into. By default over 16 for
            each pair, up to 2²².
        dropout: the dropout rate of the networks and `afm`; 0 by default.
        batch_norm: whether the networks normalise their hidden layers. By default they do not.
        initializer: how the factors are drawn: `normal`, or `xavier`, which has a scale of its own.
        init_scale: the standard deviation of the initial factors.
        options: the settings of `afm`, `xdeepfm`, `dcnv2` or a registered model, by name.
    """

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
    """The table `[train]`.

    Attributes:
        solver: `optax` for gradient descent, `gibbs` for Gibbs sampling, or `als` for alternating
            least squares.
        epochs: the most passes over the rows. By default 100 with early stopping and 20 without;
            200 sweeps for `gibbs`, and 30 for `als`.
        early_stopping: whether to stop when the validation metric stops improving, and keep the
            best epoch.
        patience: how many epochs without an improvement end training.
        monitor: the metric for early stopping: `rmse`, `mae`, `log_loss`, `auc`, `group_auc`,
            `accuracy`, a ranking metric or a registered one. By default it is the loss.
        metrics: further metrics to report.
        metric_options: the settings of registered metrics, by name.
        refit: whether to train again with the held-out rows. `auto` does so up to 10 M entries.
        seed: the random seed of the initial factors and the shuffling.
        start: a saved model to go on training. `--from` sets it.
        half_life: the number of later rows after which a row counts half as much, in a ranker and
            in updates. Any other first fit only saves it for its updates.
        decay: the default ranker's discount for each step back in a user's history. By default it
            is tuned.
        mix: the weight of the default ranker's item-item term. By default it is tuned.
        optimizer: `adagrad`, `rowwise_adagrad`, `adam`, `adamw`, `rmsprop`, `sgd` or `ftrl`. `auto`
            is Adagrad, row-wise on large data.
        learning_rate: the step size, for gradients that are summed over the batch. By default 0.15
            for Adagrad, less on long rows; other optimisers have their own.
        weight_decay: the decay of `adamw`; 0.01 by default.
        dense_optimizer: an optimiser for the dense layers alone, with its own default rate:
            `adagrad`, `adam`, `adamw`, `rmsprop` or `sgd`.
        dense_learning_rate: the step size of the dense layers; by default the embeddings'.
        dense_weight_decay: each step subtracts rate · decay · θ from the dense layers. By default
            0.01 for `adamw`, and else 0.
        schedule: how the rate falls over `epochs`: `linear` or `cosine` to 0, or `exponential` to
            1%. By default it is `constant`, and `linear` for ranking.
        clip: a bound on each entry of the gradient.
        l2: the L2 penalty λ, which each feature pays once an epoch. `auto` tunes it on held-out
            rows.
        l1: the L1 penalty of `ftrl`, which sets parameters exactly to zero.
        loss: `poisson`, `tweedie`, `quantile`, `huber`, `focal`, `hinge` or a registered name, in
            place of the task's own. For ranking: `als`, `softmax`, `bpr` or a pairwise loss.
        loss_options: the loss's settings by name, such as `quantile`.
        batch_size: the rows in a step. By default about a 128th of all, from 16 to 1,024.
        shuffle: whether each epoch has a new random order. From 50,000 rows on, the batches are
            drawn once and only their order changes.
        average: whether to average the parameters over the late epochs. `auto` does, unless the
            embedding tables are larger than the data, or there is a schedule, a callback, FTRL or
            your own optimiser.
        gradient: `autodiff`, or `hand` for the model's hand-derived gradient.
        updates: `rows` updates only the batch's features, and `dense` all of them. `auto` takes
            `rows` if the optimiser allows it.
        executor: `fused` for the CPU kernels, `xla` for JAX's default device, or `auto` for the
            faster one.
        threads: the most threads to use; all available cores by default.
        devices: how many devices share each batch, or `all`; one by default.
        shard_tables: whether to split the embedding tables among the devices, by row.
        checkpoint_seconds: the time between checkpoints.
        negatives: the items that are sampled for each batch of a ranking task. By default 128 for
            `softmax`, and 32 for `bpr`.
        burn_in: the first sweeps of `gibbs`, which are not kept. By default a tenth of all.
        draws: the most posterior draws that the model keeps.
        max_megabytes: the most memory that those draws may take.
        chains: the number of chains of `gibbs`.
    """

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
    """The table `[sweep]`.

    Attributes:
        method: `grid` or `random` search.
        space: for any key, a list of values, or a range such as `{low = 0.1, high = 100.0, log =
            true}`. A range with whole ends gives whole values.
        trials: the number of points that a random search draws.
        search_seed: the random seed of those points.
        seeds: the training seeds of each trial; `train.seed` by default. The split stays the same.
        folds: the number of folds for cross-validation, at random or by `data.split = "group"`.
            Early stopping never sees the test fold.
        metric: the validation metric that picks the best trial. By default it is `train.monitor`,
            or the loss.
    """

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


def convert[S: Settings](values: Any, kind: type[S], source: str = "") -> S:
    """Check plain values against a structure. An error names the key, and what may stand there."""
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        keys = re.findall(r"[a-z_]\w*", path)
        expected = _type_at(kind, keys)
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
            known = [f.name for f in expected.fields]
            bare = TABLE_OF if kind is Config and not keys else ()  # a key needs no table's name
            close = difflib.get_close_matches(unknown[1], [*known, *bare], 1)
            close = [f"{TABLE_OF[key]}.{key}" if key not in known else key for key in close]
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            keys, message = [*keys, unknown[1]], f"unknown key; {hint}"
        elif choices := [v for t in _options(expected) for v in getattr(t, "values", ())]:
            message += f" (choices: {', '.join(choices)})"
        place = ": ".join(filter(None, [source, ".".join(keys)]))
        raise InputError(f"{place}: {message[0].lower()}{message[1:]}") from None


TABLES: dict[str, Any] = {"data": DataConfig, "model": ModelConfig, "train": TrainConfig}
TABLE_OF = {key: table for table, kind in TABLES.items() for key in kind.__struct_fields__}


def descriptions(kind: type[Settings]) -> dict[str, str]:
    """What each key of a table does, from the docstrings of its structure."""
    sections = (
        inspect.cleandoc(base.__doc__ or "").partition("Attributes:") for base in kind.__mro__[::-1]
    )
    entries = re.findall(
        r"^    (\w+): (.*(?:\n {8}.*)*)", "".join(s[2] for s in sections), re.MULTILINE
    )
    return {key: " ".join(text.split()) for key, text in entries}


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
