"""Read a file for a trained model, with what training learnt about its layout."""

from dataclasses import replace
from typing import Any

import msgspec

from fmjax.config import Reading
from fmjax.data.encoder import TableEncoder
from fmjax.data.sources import Source, read
from fmjax.data.table import Table, positions
from fmjax.errors import InputError
from fmjax.fitted.record import Record


def reread(record: Record, path: Any, reading: Reading) -> Source:
    """A file without a header has the training file's columns, with or without the target."""
    encoder, data = record.encoder, record.config.data
    if not isinstance(encoder, TableEncoder):
        return read(path, Reading(encoding=reading.encoding), (), encoder.buckets)
    width = record.headerless
    names = list(reading.names or (positions(width) if width else ()))
    named = any(not name.isdecimal() for name in encoder.needed)
    # A row that holds the model's names is a header; with no names to look for, there is none.
    header = False if width and not named and reading.header is None else reading.header
    options = Reading(separator=reading.separator, encoding=reading.encoding, header=header)
    table = read(path, options, encoder.needed, None)
    if not (isinstance(table, Table) and table.text and names):
        return table
    if named and not table.positional:
        if all(name in table for name in encoder.needed):
            return table
        if reading.header is None:  # a first row of words was taken for a header
            table = read(path, msgspec.structs.replace(options, header=False), (), None)
    assert isinstance(table, Table)
    unlabelled = [n for n in names if n not in (record.target.column, str(data.weight))]
    for known in (names, [n for n in names if n != record.target.column], unlabelled):
        if len(table.names) == len(known):
            return replace(table.renamed(known), positional=not named)
    raise InputError(
        f"{table.source} has {len(table.names)} columns, which go by position; the model needs "
        f"{len(names)}, or {len(names) - 1} without the target"
    )
