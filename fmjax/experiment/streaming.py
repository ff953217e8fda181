"""Data that outgrows memory: encoded once into shards on disk, keyed by content and options.

A first pass draws a sample, from which the columns' kinds, the knots and the classes are taken. For
a table, a second counts every category. The last encodes.
"""

import hashlib
import itertools
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np

from fmjax import __version__
from fmjax.config import Config, DataConfig
from fmjax.data.encoder import TableEncoder
from fmjax.data.encoding import Encoder, encode
from fmjax.data.examples import Examples
from fmjax.data.sampling import Sampler
from fmjax.data.shards import ENTRIES_PER_SHARD, Shards, ShardWriter
from fmjax.data.sources import is_large
from fmjax.data.sparse import Sparse, SparseEncoder
from fmjax.data.table import Table
from fmjax.data.target import Target
from fmjax.errors import InputError
from fmjax.experiment.inputs import Reader, fingerprint
from fmjax.files import cache_folder
from fmjax.fitted import storage
from fmjax.fitted.record import Record
from fmjax.machine import check_fits
from fmjax.rows import Dataset, entry_count
from fmjax.training.problem import Problem, validation_fraction

SAMPLE_ROWS = 200_000  # at most: for the encoder, and of the validation rows


def streams(config: Config) -> bool:
    """Whether the training rows stay on disk."""
    data, train = config.data, config.train
    obstacles = {
        f"the solver {train.solver}": train.solver != "optax",
        "poly2": config.model.name == "poly2",
        "ranking": data.task == "ranking",
        "going on from a model": train.start is not None,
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


def stream_problem(config: Config, standardise: bool) -> tuple[Problem, Reader, Shards | None]:
    """(the problem, the reader of its files, the test rows that were split off)."""
    data, reader = config.data, Reader(config.data, streamed=True)
    options = msgspec.structs.replace(data, train="", validation=None, test=None)
    described = [
        __version__,
        options,
        config.train.early_stopping,
        standardise,
        bool(data.validation),
    ]
    content = fingerprint(msgspec.structs.replace(data, validation=None, test=None))
    key = hashlib.sha256(msgspec.json.encode([*described, content])).hexdigest()[:24]
    folder = cache_folder() / "data" / key
    with _first_host_first():
        if not folder.exists():
            _build(folder, config, reader, standardise)
    record = storage.read(folder / "encoder")
    encoder, target = record.encoder, record.target
    train, held, test = (
        Shards(folder / s, encoder.fields) for s in ("train", "validation", "test")
    )
    given = held.read(0) if held.sizes else None
    if data.validation:
        sampler = Sampler(SAMPLE_ROWS)
        for part in reader.chunks(data.validation):
            sampler.add(part)
        given = _encoded(encoder, target, sampler.sample())
    problem = Problem(encoder, target, train.read(0), None, given, {}, shards=train)
    return problem, reader, test if test.sizes else None


def _build(folder: Path, config: Config, reader: Reader, standardise: bool) -> None:
    data = config.data
    sampler = Sampler(SAMPLE_ROWS, config.data.split_seed)
    encoder: Any = None
    for part in _without_test(reader, data):
        sampler.add(part)
        if isinstance(part.x, Sparse):
            check_fits(part.x.rows.features, 1, part.x.largest_id)
            found = SparseEncoder.fit(part.x)
            encoder = found if encoder is None else encoder.merged(found)
    if not sampler.rows:
        raise InputError(f"{data.train} has no rows")
    sample = sampler.sample()
    target = Target.fit(sample.y, data.task, sample.weight, data.decimal)
    target = target if standardise else msgspec.structs.replace(target, offset=0.0, scale=1.0)
    if isinstance(sample.x, Table):
        table = replace(sample.x, sampled=sampler.rows > len(sample))
        encoder = TableEncoder.fit(table, data, reader.sides())
        counts: list[Counter[str]] = [Counter() for _ in encoder.parts]
        for part in _without_test(reader, data) if table.sampled else ():
            encoder.count(part.x, counts, data.hash_buckets)
        encoder = encoder.recounted(counts, data.hash_buckets) if table.sampled else encoder
    x = encode(encoder, sample.x).x
    entries = max(entry_count(x) / len(x), 1) * sampler.rows
    share = 0 if data.validation else validation_fraction(config, sampler.rows, False)
    share = min(share, SAMPLE_ROWS / sampler.rows)
    tested = data.test_fraction / (1 - data.test_fraction)
    sizes = {"train": entries, "validation": 0, "test": entries * tested}
    del sampler, sample, x

    scratch = folder.with_name(f"partial-{uuid.uuid4().hex}")
    rng = np.random.default_rng(data.split_seed)
    try:
        writers = {
            split: ShardWriter(
                scratch / split, int(size // ENTRIES_PER_SHARD) + 1, encoder.features, rng
            )
            for split, size in sizes.items()
        }
        for part, test in _with_test(reader, data):
            encoded = _encoded(encoder, target, part)
            held = rng.random(len(part)) < share
            for writer, mask in zip(
                writers.values(), (~test & ~held, ~test & held, test), strict=True
            ):
                if mask.any():
                    writer.add(encoded.take(mask))
        for writer in writers.values():
            writer.close()
        record = Record(config=Config(), encoder=encoder, target=target, params={}, baseline=None)
        storage.write(record, scratch / "encoder")
        if not folder.exists():  # else another run has made the same meanwhile
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _with_test(reader: Reader, data: DataConfig) -> Iterator[tuple[Examples, np.ndarray]]:
    rng = np.random.default_rng([data.split_seed, 0])
    return (
        (part, rng.random(len(part)) < data.test_fraction) for part in reader.chunks(data.train)
    )


def _without_test(reader: Reader, data: DataConfig) -> Iterator[Examples]:
    for part, test in _with_test(reader, data):
        if not test.all():
            yield part.take(np.flatnonzero(~test)) if test.any() else part


def _encoded(encoder: Encoder, target: Target, examples: Examples) -> Dataset:
    return Dataset(encode(encoder, examples.x).x, target.encode(examples.y), examples.weight)


@contextmanager
def _first_host_first() -> Iterator[None]:
    """Hosts that share a cache then find what the first has made."""

    def meet() -> None:
        if jax.process_count() > 1:
            from jax._src.distributed import global_state  # collectives would time out in minutes

            global_state.client.wait_at_barrier(f"cache-{next(_MEETINGS)}", 24 * 3600 * 1000)  # type: ignore[union-attr]

    if jax.process_index():
        meet()
    yield
    if not jax.process_index():
        meet()


_MEETINGS = itertools.count()
