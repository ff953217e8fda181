"""Data that outgrows memory: encoded once into shards on disk, keyed by content and options."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import jax
import msgspec
import numpy as np

from fmjax import __version__
from fmjax.config import Config, DataConfig
from fmjax.data.cache import cached_folder
from fmjax.data.examples import Examples
from fmjax.data.schema import Schema, infer_schema
from fmjax.data.shards import ENTRIES_PER_SHARD, Shards, ShardWriter
from fmjax.data.sides import unmatched_only
from fmjax.errors import InputError
from fmjax.experiment.inputs import Reader, fingerprint
from fmjax.fitted import storage
from fmjax.fitted.record import Record
from fmjax.io.concatenate import join_rows
from fmjax.io.sources import is_large
from fmjax.io.table import Sparse
from fmjax.rows import Dataset, as_rows, entry_count
from fmjax.training.method import Method
from fmjax.training.problem import Problem, needs_tuning_rows, tuning_fraction, validation_fraction
from fmjax.training.solver_table import takes

VALIDATION_ROWS = 200_000  # at most


def streams(method: Method) -> bool:
    """Whether the training rows stay on disk."""
    config = method.config
    data, train = config.data, config.train
    obstacles = {
        "the model auto": config.model.name == "auto",
        "this solver": not takes(method.solver, "stream"),
        "poly2": config.model.name == "poly2",
        "going on from a model": train.start is not None,
        "data.auc_group": data.auc_group is not None,
        "data.implicit": bool(data.implicit),
        f"a {data.split} split; give files for validation and test": data.split != "random",
    }
    obstacle = next((name for name, holds in obstacles.items() if holds), None)
    if data.stream is True and obstacle:
        raise InputError(f"data.stream cannot be used with {obstacle}")
    if data.stream == "auto":
        return (
            not obstacle and bool(data.train) and (jax.process_count() > 1 or is_large(data.train))
        )
    return data.stream


def stream_problem(method: Method) -> tuple[Problem, Reader, Shards | None]:
    """(the problem, the reader of its files, the test rows that were split off)."""
    data, reader = method.config.data, Reader(method.config.data, streamed=True)
    options = msgspec.structs.replace(data, train="", validation=None, test=None)
    choices = [method.data_choices, bool(data.validation)]
    with _first_host_first():  # hashing too: hosts must first meet within 30 s of each other
        content = fingerprint(msgspec.structs.replace(data, validation=None, test=None))
        key = hashlib.sha256(msgspec.json.encode([__version__, options, choices, content]))
        folder = cached_folder(key.hexdigest()[:24], lambda new: _build(new, method, reader))
    record = storage.read(folder / "encoder")
    schema = Schema(record.encoder, record.target)
    train, held, test, tuning = (
        Shards(folder / split, schema.encoder.fields)
        for split in ("train", "validation", "test", "tuning")
    )
    given = held.read(0) if held.sizes else None
    if data.validation:
        given = _sample(schema.encode(part)[0] for part in reader.chunks(data.validation))
    unmatched = json.loads((folder / "unmatched.json").read_text())
    problem = Problem(
        *schema,
        train.read(0),
        unmatched,
        given=given,
        tuning_rows=tuning.read(0) if tuning.sizes else None,
        shards=train,
    )
    return problem, reader, test if test.sizes else None


def _build(folder: Path, method: Method, reader: Reader) -> None:
    """Infer the schema, and write the encoded rows of each split as shards."""
    data, totals = method.config.data, Counter[str]()

    def training_rows() -> Iterator[Examples]:
        totals.clear()
        for part, test in _with_test(reader, data):
            if not test.all():
                kept = part.take(np.flatnonzero(~test)) if test.any() else part
                entries = entry_count(kept.x.rows) if isinstance(kept.x, Sparse) else 0
                totals.update(rows=len(kept), entries=entries)
                yield kept

    encoder, target = infer_schema(
        training_rows, data, objective=method.objective, sides=reader.sides(), rules=method.rules
    )
    share = 0 if data.validation else validation_fraction(method, totals["rows"])
    share = min(share, VALIDATION_ROWS / totals["rows"])
    tunes = (share or data.validation) and needs_tuning_rows(
        method, encoder, share * totals["rows"]
    )
    tuning_share = (1 - share) * tuning_fraction(totals["rows"]) if tunes else 0
    # The seed alone gives the draws of `_with_test`, which a checkpoint under the first rules had.
    rng = np.random.default_rng([data.split_seed, int(method.rules > 1)])
    unmatched = Counter[str]()
    writers: list[ShardWriter] = []
    for part, test in _with_test(reader, data):
        encoded, unseen = Schema(encoder, target).encode(part)
        unmatched.update(unmatched_only(unseen))
        if not writers:  # a table's rows are taken to be as long as those of its first part
            entries = totals["entries"] or entry_count(encoded.x) / len(part) * totals["rows"]
            entries = max(entries, totals["rows"])
            tested = data.test_fraction / (1 - data.test_fraction)
            writers = [
                ShardWriter(
                    folder / split, int(size // ENTRIES_PER_SHARD) + 1, encoder.features, rng
                )
                for split, size in [
                    ("train", entries),
                    ("validation", 0),
                    ("test", entries * tested),
                    ("tuning", 0),
                ]
            ]
        draws = np.where(test, np.nan, rng.random(len(part)))
        held, trains = draws < share, draws >= share + tuning_share
        for writer, mask in zip(
            writers, (trains, held, test, ~(trains | held | test)), strict=True
        ):
            if mask.any():
                writer.add(encoded.take(mask))
    for writer in writers:
        writer.close()
    record = Record(config=Config(), encoder=encoder, target=target, params={}, baseline=None)
    storage.write(record, folder / "encoder")
    (folder / "unmatched.json").write_text(json.dumps(unmatched))


def _with_test(reader: Reader, data: DataConfig) -> Iterator[tuple[Examples, np.ndarray]]:
    rng = np.random.default_rng([data.split_seed, 0])
    return (
        (part, rng.random(len(part)) < data.test_fraction) for part in reader.chunks(data.train)
    )


def _sample(parts: Iterable[Dataset]) -> Dataset:
    """Keep each row with one chance, which is halved whenever there are too many."""
    rng, chance, kept = np.random.default_rng(0), 1.0, list[Dataset]()
    for part in parts:
        kept.append(part.take(rng.random(len(part.y)) < chance))
        while sum(len(part.y) for part in kept) > VALIDATION_ROWS:
            chance /= 2
            kept = [part.take(rng.random(len(part.y)) < 0.5) for part in kept]
    if len(kept) == 1:
        return kept[0]
    rows = [as_rows(part.x) for part in kept]
    x = replace(join_rows(rows), fields=rows[0].fields)
    return Dataset(
        x,
        *(np.concatenate(arrays) for arrays in zip(*((p.y, p.weights) for p in kept), strict=True)),
    )


@contextmanager
def _first_host_first() -> Iterator[None]:
    """Run the block on the first host, and then on the others, which find what it has cached.

    One collective would time out in a build of hours, so the hosts exchange their states every
    second instead: a host that is in the block does so from a thread.
    """
    if jax.process_count() == 1:
        yield
        return
    from jax.experimental.multihost_utils import process_allgather

    idle, busy, failed = range(3)
    state, left = busy, threading.Event()

    def wait_for_all(own: Callable[[], int]) -> None:
        while (states := process_allgather(np.int32(own()))).max() == busy:
            left.wait(1 if own() == busy else 0)
        if states.max() == failed and own() != failed:
            raise InputError(f"host {states.argmax()} could not prepare the data; see its error")

    if jax.process_index():
        wait_for_all(lambda: idle)
    with ThreadPoolExecutor(1) as pool:
        heartbeat = pool.submit(wait_for_all, lambda: state)
        try:
            yield
            state = idle
        except BaseException:
            state = failed
            raise
        finally:
            left.set()
    heartbeat.result()
    if not jax.process_index():
        wait_for_all(lambda: idle)
