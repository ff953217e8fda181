"""Encoded rows on disk. Each goes to a random shard, which shuffles a sorted file."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np

from fmjax.errors import InputError
from fmjax.rows import Dataset, Rows, as_rows

ENTRIES_PER_SHARD = 2**23
_TYPES = {
    "ids": np.int32,
    "values": np.float32,
    "lengths": np.int32,
    "y": np.float32,
    "offset": np.float32,
    "weight": np.float32,
}


class ShardWriter:
    def __init__(self, folder: Path, count: int, features: int, rng: np.random.Generator) -> None:
        self._folder, self._rng = folder, rng
        self._sizes = np.zeros(count, int)
        self._entries = np.zeros(count, int)
        self._counts = np.zeros(features)
        self._weight = 0.0
        self._valued = False
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, data: Dataset) -> None:
        x = as_rows(data.x)
        weight = data.weights
        self._counts += x.counts(data.weight)
        self._weight += float(weight.sum(dtype=np.float64))
        if x.values is not None and not self._valued:  # all values so far were 1, and unwritten
            self._valued = True
            for shard, entries in enumerate(self._entries):
                self._append(shard, "values", np.ones(entries))
        order = self._rng.permutation(len(x))
        pieces = np.array_split(order, len(self._sizes))
        for shard, rows in zip(self._rng.permutation(len(pieces)), pieces, strict=True):
            part = x[rows]
            arrays = {
                "ids": part.ids,
                "lengths": part.lengths,
                "y": data.targets[rows],
                "weight": weight[rows],
            }
            if data.y.ndim == 2:
                arrays["offset"] = data.y[rows, 1]
            if self._valued:
                arrays["values"] = part.flat_values
            for name, array in arrays.items():
                self._append(shard, name, array)
            self._sizes[shard] += len(rows)
            self._entries[shard] += part.ids.size

    def close(self) -> None:
        np.save(self._folder / "counts.npy", self._counts)
        used = {str(shard): int(size) for shard, size in enumerate(self._sizes) if size}
        summary = {"sizes": used, "weight": self._weight, "valued": self._valued}
        (self._folder / "shards.json").write_text(json.dumps(summary))

    def _append(self, shard: int, name: str, array: np.ndarray) -> None:
        with (self._folder / f"{shard}.{name}").open("ab") as file:
            file.write(np.ascontiguousarray(array, _TYPES[name]).data)


class Shards:
    def __init__(self, folder: Path, fields: np.ndarray) -> None:
        summary = json.loads((folder / "shards.json").read_text())
        self._folder = folder
        self._fields = fields
        self._names = list(summary["sizes"])
        self.sizes = list(summary["sizes"].values())
        self.weight = summary["weight"]
        self._valued = summary["valued"]
        self._factor = np.float32(1)

    def reweighted(self, factor: float) -> Shards:
        """The same rows, with each weight multiplied by `factor`."""
        other = copy.copy(self)
        other._factor, other.weight = self._factor * np.float32(factor), self.weight * factor
        return other

    def counts(self) -> np.ndarray:
        return np.load(self._folder / "counts.npy") * self._factor

    def read(self, shard: int, first: int = 0, end: int | None = None) -> Dataset:
        """The rows `first:end` of a shard."""

        def array(name: str, start: Any, stop: Any) -> np.ndarray:
            path = self._folder / f"{self._names[shard]}.{name}"
            found = np.fromfile(path, _TYPES[name], stop - start, offset=4 * start)
            if len(found) != stop - start:
                raise InputError(f"{path} was damaged during the run; run it again")
            return found

        end = self.sizes[shard] if end is None else end
        starts = np.append(0, np.cumsum(array("lengths", 0, end)))[first:]
        values = array("values", starts[0], starts[-1]) if self._valued else None
        ids = array("ids", starts[0], starts[-1])
        features = len(self._fields)
        x = Rows.from_ragged(ids, values, starts - starts[0], features=features)
        x = Rows(x.ids, x.values, x.starts, features, self._fields)
        y = array("y", first, end)
        if (self._folder / f"{self._names[shard]}.offset").exists():
            y = np.column_stack([y, array("offset", first, end)])
        return Dataset(x, y, array("weight", first, end) * self._factor)
