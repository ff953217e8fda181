"""libsvm, libFM and libffm files: `label id:value …` or `label field:id:value …`.

Spaces, tabs or, as xLearn allows, commas separate the entries.
"""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fmjax.errors import InputError
from fmjax.io.locations import DataFile
from fmjax.io.streams import open_bytes, open_text
from fmjax.io.table import Column, Sparse
from fmjax.machine import available_cores
from fmjax.rows import MAX_FEATURES, Rows

BLOCK = 2**21  # bytes scanned at a time
_ENTRY = re.compile(r"(?:\S+\s+)?(?:qid:\S+\s+)?-?\d+:[^\s,;|:]+(?::[^\s,;|:]+)?(?:\s|$)")
_WITH_COMMAS = re.compile(
    r"(?:[-+\d.eE]+, *|[-+]?[\d.]+\s+)?\d+:[-+\d.:eE]+(?:[,\s]\s*\d+:[-+\d.:eE]+)*,?"
)
_CLOCK_TIMES = re.compile(r"(?:[-+\d.]+,)?(?:\d\d?:\d\d(?::\d\d)?,?)+")
_CAUSES = [
    "",
    "is not a number, as a label must be",
    "is not id:value",
    "has a negative id",
    "has a value that is not a finite number",
    "has a value too large for float32",
]


class Piece(NamedTuple):
    """Some rows of a file, as CSR arrays. `values` is None for all ones."""

    labels: np.ndarray
    lengths: np.ndarray
    ids: np.ndarray
    values: np.ndarray | None
    fields: np.ndarray | None


def looks_sparse(head: list[str]) -> bool:
    """Most lines that hold more than a label hold `id:value`, and are not the rows of a table."""
    if not any(":" in line for line in head):
        return False
    lines = [line.partition("#")[0].strip() for line in head]
    full = [line for line in lines if re.search(r"[\s,;|:]", line)]
    if not full or (":" not in full[0] and re.search(r"[\t,]", full[0])):
        return False  # a header, above a column of times
    if all(map(_CLOCK_TIMES.fullmatch, full)):
        return False

    def is_sparse(line: str) -> bool:
        if "," in line:
            return bool(_WITH_COMMAS.fullmatch(line))
        return bool(_ENTRY.match(line)) and not re.search(r"[;|]", line)

    return 2 * sum(map(is_sparse, full)) >= len(full)


def read_sparse(file: DataFile, buckets: int | None, cells: int | None) -> Iterator[Sparse]:
    """In parts of about `cells` entries. Ids are as written, or hashed into `buckets`."""
    pieces, first = list[Piece](), 0
    for piece in _pieces(file, buckets):
        if cells and sum(len(p.ids) + len(p.labels) for p in pieces) >= cells:
            yield (part := _assembled(file, pieces, buckets, first))
            first += len(part)
        pieces.append(piece)
    yield _assembled(file, pieces, buckets, first)


def _assembled(file: DataFile, pieces: list[Piece], buckets: int | None, first: int) -> Sparse:
    labels, lengths, ids = (np.concatenate([p[i] for p in pieces]) for i in range(3))
    values = fields = None
    if any(p.values is not None for p in pieces):
        ones = np.ones(max(len(p.ids) for p in pieces), np.float32)
        values = np.concatenate(
            [ones[: len(p.ids)] if p.values is None else p.values for p in pieces]
        )
    starts = np.append(0, np.cumsum(lengths))
    features = buckets or int(ids.max(initial=0)) + 1
    if features > MAX_FEATURES:  # no model has such a feature; training refuses, prediction skips
        features = MAX_FEATURES
        np.minimum(ids, MAX_FEATURES - 1, out=ids)
    elif any(p.fields is not None for p in pieces):
        if any(p.fields is None and len(p.ids) for p in pieces):
            raise InputError(f"{file.name} mixes id:value with field:id:value")
        fields = np.zeros(features, np.int32)
        for piece in reversed(pieces):  # an id keeps the first field that it is seen in
            if piece.fields is not None:
                fields[piece.ids[::-1]] = piece.fields[::-1]
    pieces.clear()
    try:
        rows = replace(Rows.from_ragged(ids, values, starts, features=features), fields=fields)
    except InputError:  # each value was checked, so only the sum of a repeated id's can be wrong
        totals = np.bincount(np.repeat(np.arange(len(lengths)), lengths), np.abs(values))  # type: ignore[arg-type]
        place = _place(file, first + int(totals.argmax()))
        raise InputError(
            f"{place}: a repeated id's values add up to too much for float32"
        ) from None
    label = Column("label", labels, None, lambda row: _place(file, first + row))
    return Sparse(rows, label, file.name, fixed_width=False, buckets=buckets)


def _pieces(file: DataFile, buckets: int | None) -> Iterator[Piece]:
    threads = available_cores()
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Any] = deque()
        for offset, block in _blocks(file):
            waiting.append(pool.submit(_scan, file, offset, block, buckets or 0))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _blocks(file: DataFile) -> Iterator[tuple[int, bytearray]]:
    """(offset, whole lines). The scanner relies on the newline at the end."""
    with open_bytes(file) as stream:
        offset = 0
        while True:
            block = bytearray(BLOCK + 2**14)
            size = stream.readinto(memoryview(block)[:BLOCK])
            block[size:] = stream.readline() + b"\n"
            yield offset, block
            offset += len(block) - 1
            if size < BLOCK:
                return


def _scan(file: DataFile, offset: int, block: bytearray, buckets: int) -> Piece:
    from fmjax.io import scanner  # which imports LLVM

    if len(block) >= 2**31:
        raise InputError(f"{file.name} has a line of more than 2 GB")
    out = np.zeros(6, np.int64)
    given = {"text": np.frombuffer(block, np.uint8), "size": len(block), "out": out}
    scanner.counter().bind(**given)(0)
    lines, room = out[:2].tolist()
    labels = np.empty(lines)
    starts = np.empty(lines + 1, np.int64)
    ids, values, fields = (np.empty(room, kind) for kind in (np.int32, np.float32, np.int32))
    out[:] = 0
    given |= {"labels": labels, "starts": starts, "ids": ids, "values": values, "fields": fields}
    scanner.scanner().bind(**given, buckets=buckets, powers=scanner.POWERS)(0)
    status, at, rows, entries, with_field, not_one = out.tolist()
    if status:
        with open_bytes(file) as stream:
            before = sum(
                stream.read(min(BLOCK, offset - done)).count(b"\n")
                for done in range(0, offset, BLOCK)
            )
        line = before + len((block[:at] + b".").splitlines())
        token = (block[at : at + 60].split() or [block[at : at + 1]])[0].decode(errors="replace")
        raise InputError(f"{file.name}:{line}: {token!r} {_CAUSES[status]}")
    if 0 < with_field < entries:
        raise InputError(f"{file.name} mixes id:value with field:id:value")
    return Piece(
        labels[:rows],
        np.diff(starts[: rows + 1]),
        ids[:entries],
        values[:entries] if not_one else None,
        fields[:entries] if with_field else None,
    )


def _place(file: DataFile, row: int) -> str:
    with open_text(file, "latin-1") as text:
        lines = (n for n, line in enumerate(text, 1) if line.partition("#")[0].strip())
        return f"{file.name}:{next(islice(lines, row, None), 0)}"
