"""Where an epoch's rows come from, a part at a time: memory, or shards on disk."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import jax
import numpy as np

from fmjax.data.shards import Shards
from fmjax.errors import InputError
from fmjax.executors.counting import feature_counts
from fmjax.rows import Dataset, Rows, entry_count

ENTRIES_PER_PART = 2**23  # between two chances for Ctrl-C, a checkpoint and the progress bar
# From this many rows on, the batches are drawn once, and each epoch only takes them in a new order.
FIXED_BATCH_ROWS = 50_000
# Equal runs of a shard's rows. A batch draws on all alike, and a host reads only its own.
LANES = 64


class Part(NamedTuple):
    """A stretch of an epoch. The first three are the arguments of `Trainer.run`."""

    data: Dataset
    order: np.ndarray
    batches: np.ndarray | None
    done: float  # the share of the epoch that is done after it


class Batches(NamedTuple):
    """How an epoch's rows are ordered and cut. `redraw` makes new batches however many the rows."""

    size: int
    shuffle: bool
    seed: int
    redraw: bool = False


class Feed(Protocol):
    """`sample` is the rows, or a uniform sample. `rows` and `weight` are an epoch's totals."""

    sample: Dataset
    rows: int
    weight: float

    def counts(self) -> np.ndarray:
        """[n]: the weight of the rows that hold each feature."""

    def parts(self, batches: Batches, epoch: int, skip: int) -> Iterator[Part]:
        """Those of an epoch after the first `skip`."""


class InMemory:
    def __init__(self, data: Dataset) -> None:
        self.sample = data
        self._used = np.arange(len(data.y)) if data.weight is None else np.flatnonzero(data.weight)
        if len(data.y) < 2**31:  # half the memory to shuffle
            self._used = self._used.astype(np.int32)
        self._fixed: np.ndarray | None = None
        self.rows = len(self._used)
        self.weight = float(self.rows if data.weight is None else data.weight.sum(dtype=np.float64))

    def counts(self) -> np.ndarray:
        x = self.sample.x
        return (
            feature_counts(x, self.sample.weight)
            if isinstance(x, Rows)
            else np.full(x.shape[1], self.weight)
        )

    def parts(self, batches: Batches, epoch: int, skip: int) -> Iterator[Part]:
        x = self.sample.x
        rows = ENTRIES_PER_PART * len(x) // max(entry_count(x), len(x))
        steps = max(rows // batches.size, 1)
        rng = np.random.default_rng([batches.seed, epoch])
        if batches.shuffle and (batches.redraw or self.rows < FIXED_BATCH_ROWS):
            order, size = rng.permutation(self._used), steps * batches.size
            for first in range(skip * size, self.rows, size):
                done = min((first + size) / self.rows, 1)
                yield Part(self.sample, order[first : first + size], None, done)
            return
        numbers = np.arange(-(-self.rows // batches.size))
        if batches.shuffle:
            rng.shuffle(numbers[: self.rows // batches.size])  # a short batch stays last
            if self._fixed is None:
                self._fixed = np.random.default_rng([batches.seed, 0]).permutation(self._used)
        order = self._used if self._fixed is None else self._fixed
        for first in range(skip * steps, len(numbers), steps):
            done = min((first + steps) / len(numbers), 1)
            yield Part(self.sample, order, numbers[first : first + steps], done)


class OnDisk:
    """Each shard is a uniform sample of the rows, and the next is read while this one trains."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self.sample = shards, shards.read(0)
        self.rows, self.weight = sum(shards.sizes), shards.weight
        if jax.process_count() > LANES:
            raise InputError(f"at most {LANES} hosts can share the rows")

    def counts(self) -> np.ndarray:
        return self._shards.counts()

    def parts(self, batches: Batches, epoch: int, skip: int) -> Iterator[Part]:
        count = len(self._shards.sizes)
        turns = np.random.default_rng([batches.seed, epoch]).permutation(count)
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for turn in range(skip, count):
                this = ahead or reader.submit(self._read, batches, epoch, turns[turn])
                if turn + 1 < count:
                    ahead = reader.submit(self._read, batches, epoch, turns[turn + 1])
                yield Part(*this.result(), None, (turn + 1) / count)

    def _read(self, batches: Batches, epoch: int, shard: int) -> tuple[Dataset, np.ndarray]:
        """With several hosts, this one's rows, and [steps, rows] of them padded with −1."""
        rows = self._shards.sizes[shard]
        rng = np.random.default_rng([batches.seed, epoch, shard + 1])
        ends = np.arange(LANES + 1) * rows // LANES
        table = np.full((-(-rows // LANES), LANES), -1)
        for lane in range(LANES):
            own = ends[lane] + rng.permutation(ends[lane + 1] - ends[lane])
            table[: len(own), lane] = own
        order = table[table >= 0]
        hosts = jax.process_count()
        host = jax.process_index()
        if hosts == 1:
            return self._shards.read(shard), order
        first = ends[LANES * host // hosts]
        end = ends[LANES * (host + 1) // hosts]
        order = np.where((first <= order) & (order < end), order - first, -1)
        steps = np.append(order, np.full(-rows % batches.size, -1)).reshape(-1, batches.size)
        most = (-(-batches.size // LANES) + 1) * -(-LANES // hosts)
        return self._shards.read(shard, first, end), -np.sort(-steps)[:, :most]
