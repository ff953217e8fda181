"""Fit an FM to rank items, from implicit feedback."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax.config import Config, TrainConfig
from fmjax.data.catalogue import Catalogue, id_parts
from fmjax.data.encoder import TableEncoder
from fmjax.data.examples import Examples, held_out
from fmjax.data.interactions import feature_sides, key_columns
from fmjax.data.relational import implicit_sides
from fmjax.data.sides import Side
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.executors import implicit
from fmjax.executors.choice import available_cores
from fmjax.executors.ranking import RankingTrainer
from fmjax.fitted.model import Fitted, to_arrays, without_paths
from fmjax.fitted.record import Progress, Record
from fmjax.metrics import RANKING
from fmjax.models import catalog
from fmjax.models.fm import FM
from fmjax.models.interface import Tree
from fmjax.rows import Dataset, Rows
from fmjax.solvers.descent import State
from fmjax.solvers.optimizers import OPTIMIZERS, named_optimizer
from fmjax.solvers.ranking import RankingDescent, bpr, sampled_softmax
from fmjax.training.checkpoints import Checkpoints
from fmjax.training.epochs import Loop, Plan
from fmjax.training.feeds import InMemory
from fmjax.training.fit import Fit, with_background
from fmjax.training.loop import default_batch_size
from fmjax.training.memory import check_fits

LOSSES = {"softmax": (sampled_softmax, 128, 10.0), "bpr": (bpr, 32, 2.0)}  # negatives, λ
ROWS_TO_SEE, EPOCHS = 4_000_000, (5, 30)  # by default, within these bounds
RATE, POPULARITY = (
    2.0,
    0.5,
)  # times the usual rate; the power of its count that an item is drawn with
ALS_SWEEPS, ALS_STEPS = 15, 3
_OPTAX_KEYS = "optimizer learning_rate schedule clip l1 batch_size negatives".split()
_UNUSED = "solver gradient executor devices shard_tables shuffle start chains burn_in".split()


def fit_ranker(
    train: Examples,
    validation: Examples | None,
    config: Config,
    sides: Sequence[Side] = (),
    *,
    progress: bool = False,
    checkpoints: Checkpoints | None = None,
) -> Fit:
    """Rows are held out to stop early only if the config asks, and are then refitted on."""
    s, data = config.train, config.data
    for key in _changed(s, _UNUSED + _OPTAX_KEYS * (s.loss == "als")):
        raise InputError(
            f"train.{key} does not apply to ranking" + " by ALS" * (key in _OPTAX_KEYS)
        )
    if (
        config.model.name != "fm"
        or s.loss not in (None, "als", *LOSSES)
        or s.monitor not in (None, *RANKING)
    ):
        raise InputError(
            f"ranking takes the model fm, the loss als, softmax or bpr, and a monitor of {RANKING}"
        )
    run = partial(_fit, config=config, sides=sides, progress=progress, checkpoints=checkpoints)
    if validation is not None or not data.validation_fraction:
        return run(train, validation)
    kept = checkpoints.outer if checkpoints else {}
    if "first" not in kept:
        mask = held_out(train.x, data.validation_fraction, data, 1)
        if mask.all() or not mask.any():
            raise InputError("there are too few rows for data.validation_fraction")
        first = run(*(train.take(np.flatnonzero(m)) for m in (~mask, mask)))
        if s.refit is False:
            return first
        kept["first"] = list(first[1:4])
    history, best_epoch, found = kept["first"]
    return run(train, None, stop=best_epoch)._replace(
        history=history, validation=found, refitted=True
    )


def _fit(
    train: Examples,
    validation: Examples | None,
    config: Config,
    sides: Sequence[Side],
    progress: bool,
    checkpoints: Checkpoints | None,
    stop: int | None = None,
) -> Fit:
    s, table = config.train, train.x
    encoder, catalogue = _encoder(table, config, sides)
    check_fits(
        encoder.features, config.model.rank, lambda: f"there are {encoder.features:,} features"
    )
    start = catalog.build(config.model).init(
        jax.random.key(s.seed), encoder.features, 0, config.model.rank
    )

    def model_with(params: Tree, **more: Any) -> Fitted:
        target, arrays = Target("interaction", "ranking"), to_arrays(params)
        parts = {"encoder": encoder, "target": target, "params": arrays, "catalogue": catalogue}
        return Fitted(Record(config=without_paths(config), baseline=None, **parts, **more))  # type: ignore[arg-type]

    finder = model_with(start).recommender()
    taken = finder.positions(table)  # type: ignore[arg-type]
    weight = (np.ones(len(taken), np.float32) if train.weight is None else train.weight) * (
        taken >= 0
    )
    if len(np.unique(taken[weight > 0])) < 2:
        raise InputError("ranking needs interactions with two items or more")

    def evaluate(params: Tree) -> dict[str, Any]:
        assert validation is not None
        return model_with(params).evaluate_parts([validation])

    measure = (lambda params: evaluate(params)["metrics"]) if validation else None
    plain = len(encoder.parts) == 2
    if s.loss == "als" and not plain:
        raise InputError("the loss als takes no features or context; use softmax or bpr")
    if s.loss == "als" or (s.loss is None and plain and not any(_changed(s, _OPTAX_KEYS))):
        name, executor, reason = "als", "fused", "ALS over all pairs of a user and an item"
        params, l2, history, best_epoch = _by_als(
            start, encoder, catalogue, table, weight, s, measure, stop
        )
    else:
        name, executor, reason = "none", "xla", "ranking scores negatives by matrix products"
        data = Dataset(finder.query_rows(table), np.maximum(taken, 0), weight)  # type: ignore[arg-type]
        params, l2, history, best_epoch = _by_descent(
            start, data, finder.item_rows(), s, measure, stop, progress, checkpoints
        )
    penalties, counts = (
        np.full((2, len(encoder.parts)), float(l2)),
        np.zeros(encoder.features, np.float32),
    )
    model = model_with(params, progress=Progress(name, {}, counts, penalties, 0.0))
    some = np.arange(0, len(train), -(-len(train) // 50_000))
    with_background(model, Dataset(model.encode(table.take(some)), some, weight[some]))
    return Fit(
        model,
        history,
        best_epoch,
        evaluate(params) if validation else None,
        False,
        executor,
        reason,
    )


def _by_descent(
    start: Tree,
    data: Dataset,
    items: Rows,
    s: TrainConfig,
    measure: Any,
    stop: int | None,
    progress: bool,
    checkpoints: Checkpoints | None,
) -> tuple[Any, ...]:
    """(the parameters, λ, the history, the best epoch). `data.y` is each row's item."""
    popularity = np.bincount(data.y, data.weight, len(items))
    known = np.flatnonzero(popularity)  # an item that nobody could have taken yet is no negative
    feed = InMemory(data._replace(y=np.searchsorted(known, data.y).astype(np.int32)))
    counts = feed.counts() + items.counts(popularity)
    start.v[counts == 0] = 0

    loss, negatives, l2 = LOSSES[s.loss or "softmax"]
    l2 = min(l2, feed.weight**0.5 / 25) if s.l2 == "auto" else s.l2
    epochs = s.epochs or int(np.clip(ROWS_TO_SEE // feed.rows, *EPOCHS))
    batch_size = min(s.batch_size or default_batch_size(feed.rows), feed.rows)
    rate, steps = (
        s.learning_rate or RATE * OPTIMIZERS[s.optimizer][0],
        epochs * -(-feed.rows // batch_size),
    )
    optimizer = named_optimizer(
        s.optimizer, rate, schedule=s.schedule or "linear", steps=steps, clip=s.clip, l1=s.l1
    )
    descent = RankingDescent(optimizer, loss, FM, updates=s.updates)
    penalty, softmax = partial(descent.penalty, counts=counts), loss is sampled_softmax
    chances = popularity[known] ** (POPULARITY if softmax else 0)
    state = State._make([start, None, penalty(l2), None])
    trainer = RankingTrainer(
        descent, state, batch_size, items[known], chances, s.negatives or negatives, softmax
    )
    patience = s.patience if s.early_stopping else None
    plan = Plan(
        stop or epochs, batch_size, True, s.seed, s.monitor or "ndcg", patience, progress=progress
    )
    evaluate = measure and (lambda _: measure(trainer.params()))
    loop = Loop(trainer, feed, plan, evaluate, penalty, np.flatnonzero(counts), None, checkpoints)
    state, history, best_epoch = loop.run()
    return state.params, l2, history, best_epoch


def _by_als(
    start: Tree,
    encoder: TableEncoder,
    catalogue: Catalogue,
    table: Any,
    weight: np.ndarray,
    s: TrainConfig,
    measure: Any,
    stop: int | None,
) -> tuple[Any, ...]:
    """The same. Its few sweeps neither stop early nor write checkpoints."""
    user, item = (id_parts(encoder)[name] for name in (catalogue.user, catalogue.item))
    ids = [part.encode(table)[0] for part in (user, item)]
    matrix = implicit.confidences(
        np.maximum(ids[0], 0),
        np.maximum(ids[1], 0),
        weight * (np.minimum(*ids) >= 0),
        (user.size, item.size),
    )
    l2, threads = (
        implicit.default_l2(matrix) if s.l2 == "auto" else s.l2,
        s.threads or available_cores(),
    )
    users, items = (
        implicit.Side(matrix, l2, implicit.ACTIVITY),
        implicit.Side(matrix.T.tocsr(), l2, 0),
    )
    p, q = (
        start.v[encoder.offsets[encoder.parts.index(part)] :][: part.size] for part in (user, item)
    )
    history = []
    for sweep in range(1, (stop or s.epochs or ALS_SWEEPS) + 1):
        began = time.perf_counter()
        users.solve(p, q, items.weight, ALS_STEPS, threads)
        items.solve(q, p, users.weight, ALS_STEPS, threads)
        found = {f"validation_{name}": x for name, x in (measure(start) if measure else {}).items()}
        history.append(
            {
                "epoch": sweep,
                "loss": users.loss(p, q),
                **found,
                "seconds": time.perf_counter() - began,
            }
        )
    return start, l2, history, len(history)


def _changed(s: TrainConfig, keys: list[str]) -> list[str]:
    return [key for key in keys if getattr(s, key) != getattr(TrainConfig(), key)]


def _encoder(table: Any, config: Config, sides: Sequence[Side]) -> tuple[TableEncoder, Catalogue]:
    data, (user, item) = config.data, key_columns(table, config.data)
    sides = [*sides, *implicit_sides(table, data.implicit)]
    sides += [
        *feature_sides(table, user, data.user_features),
        *feature_sides(table, item, data.item_features),
    ]
    used = list(
        dict.fromkeys(
            [user, item, *map(table.resolve, data.context), *(side.key for side in sides)]
        )
    )
    named = [
        data.weight,
        data.time,
        data.label,
        data.split_column,
        *data.user_features,
        *data.item_features,
    ]
    spoken_for = {*used, *(table.resolve(name) for name in named if name is not None)}
    if data.hash_buckets or data.min_count > 1:
        raise InputError(
            "ranking lists every user and item, so it takes no hash_buckets or min_count"
        )
    options = msgspec.structs.replace(
        data, categorical=(user, item, *data.categorical), user=user, item=item
    )
    chosen = replace(table.select(used), positional=False)
    encoder = TableEncoder.fit(chosen, options, sides)
    ignored = {name: "not named as context" for name in table.names if name not in spoken_for}
    encoder.dropped |= ignored
    catalogue = Catalogue.of(encoder, chosen, options)
    assert catalogue is not None
    return encoder, catalogue
