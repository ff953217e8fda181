"""Tables that no host holds whole: drawn, stored and read a block of rows at a time."""

import os
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fmjax.files import cache_folder

BLOCK_ROWS = 2**16


class LargeTable:
    """Stands for a [rows, …] array in a pytree."""

    def __init__(self, rows: int, like: Any) -> None:
        self.shape, self.dtype = (rows, *like.shape[1:]), like.dtype

    def __len__(self) -> int:
        return self.shape[0]


class BlockTable(LargeTable):
    """A table that is made when it is read. `block(number)` gives each `BLOCK_ROWS` of it."""

    def __init__(self, rows: int, like: Any, block: Callable[[int], np.ndarray]) -> None:
        super().__init__(rows, like)
        self._block = block

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Rows within one block."""
        number, first = divmod(rows.start, BLOCK_ROWS)
        return self._block(number)[first:][: rows.stop - rows.start]


class ShardedTable(LargeTable):
    """The first `rows` of an array that is sharded by row among devices."""

    def __init__(self, rows: int, array: jax.Array) -> None:
        super().__init__(rows, array)
        self.array = array

    def create(self, path: Path) -> None:
        """One host makes the .npy file that all then write to."""
        np.lib.format.open_memmap(path, "w+", self.dtype, self.shape)

    def write(self, path: Path) -> None:
        """Write this host's rows, each at its place in the file."""
        start = np.load(path, mmap_mode="r").offset
        with path.open("r+b") as file:
            for shard in self.array.addressable_shards:
                first = shard.index[0].start or 0
                rows = np.asarray(shard.data)[: max(len(self) - first, 0)]
                file.seek(start + first * rows.strides[0])
                file.write(rows.reshape(-1).view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())

    def mapped(self) -> np.ndarray:
        """The whole table, mapped from a file in the shared cache. All hosts must call it."""
        from jax.experimental.multihost_utils import broadcast_one_to_all, sync_global_devices

        name = broadcast_one_to_all(np.frombuffer(uuid.uuid4().bytes, np.int32)).tobytes().hex()
        path = cache_folder() / "tables" / f"{name}.npy"
        if jax.process_index() == 0:
            path.parent.mkdir(exist_ok=True)
            self.create(path)
        sync_global_devices("created")
        self.write(path)
        sync_global_devices("written")
        table = np.load(path, mmap_mode="r")
        if jax.process_index() == 0:  # which saves the model, and so is the last to need it
            weakref.finalize(table.base, _remove, path)
        return np.asarray(table)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
