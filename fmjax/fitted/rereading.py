"""Read a file for a trained model, with what training learnt about its layout."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fmjax.config import Reading
from fmjax.data.encoder import TableEncoder
from fmjax.data.sources import Source, stream
from fmjax.data.table import Table, positions
from fmjax.data.values import MISSING, token
from fmjax.errors import InputError
from fmjax.fitted.record import Record


def reread(record: Record, path: Path, reading: Reading, whole: bool) -> Iterator[Source]:
    """A file without a header has the training file's columns, with or without the target."""
    encoder, data = record.encoder, record.config.data
    if not isinstance(encoder, TableEncoder):
        return stream(path, Reading(encoding=reading.encoding), (), encoder.buckets, whole)
    width = record.headerless
    names = list(reading.names or (positions(width) if width else ()))
    named = any(not name.isdecimal() for name in encoder.needed)
    # A row that holds the model's names is a header; with no names to look for, there is none.
    header = False if width and not named and reading.header is None else reading.header
    options = Reading(separator=reading.separator, encoding=reading.encoding, header=header)
    rest = stream(path, options, encoder.needed, None, whole)
    first = next(rest)
    parts: Iterator[Source] = chain([first], rest)
    guessed = isinstance(first, Table) and first.text and first.positional and header is None
    if guessed and not (named or names) and _starts_with_names(first, encoder.needed, path):
        return stream(path, msgspec.structs.replace(options, header=True), (), None, whole)
    if not (isinstance(first, Table) and first.text and names):
        return parts
    if named and not first.positional:
        if all(name in first for name in encoder.needed):
            return parts
        if reading.header is None:  # a first row of words was taken for a header
            parts = stream(path, msgspec.structs.replace(options, header=False), (), None, whole)
    unlabelled = [name for name in names if name != record.target.column]
    for known in (names, unlabelled, [name for name in unlabelled if name != str(data.weight)]):
        if len(first.names) == len(known):
            return (replace(p.renamed(known), positional=not named) for p in parts)  # type: ignore[union-attr]
    raise InputError(
        f"{first.source} has {len(first.names)} columns, which go by position; the model needs "
        f"{len(names)}, or {len(unlabelled)} without the target"
    )


def _starts_with_names(table: Any, needed: list[str], path: Path) -> bool:
    """For a model whose columns are named by numbers, as those of a frame made from an array."""
    if not (len(table) and needed):
        return False
    cells = [token(table[name].take(np.zeros(1, int)).values[0]) for name in table.names]
    if not set(needed) <= set(cells):
        return False
    worded = any(cell[:1].isalpha() and cell.lower() not in MISSING for cell in cells)
    if not worded and set(needed) <= set(table.names):
        from fmjax.data.delimited import unclear_header

        raise unclear_header(path)
    return True
