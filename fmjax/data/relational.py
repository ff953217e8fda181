"""Encode a table with its side tables as blocks, and make implicit sets into side tables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fmjax.blocks import Block, Blocked
from fmjax.config import Name
from fmjax.data.encoder import TableEncoder
from fmjax.data.sides import Side
from fmjax.data.sparse import Encoded
from fmjax.data.table import Table
from fmjax.data.values import token
from fmjax.rows import Rows


def implicit_sides(table: Table, pairs: Sequence[tuple[Name, Name]]) -> list[Side]:
    """For each (key, member): the members that each key occurs with, such as a user's items."""
    sides = []
    for key, member in (map(table.resolve, pair) for pair in pairs):
        (keys, of_key), (members, of_member) = (_levels(table, name) for name in (key, member))
        owners, found = np.divmod(np.unique(of_key * len(members) + of_member), len(members))
        sets = np.split(members[found], np.searchsorted(owners, np.arange(1, len(keys))))
        known = [
            (k, [m for m in s.tolist() if m]) for k, s in zip(keys.tolist(), sets, strict=True) if k
        ]
        sides.append(
            Side(key, [k for k, _ in known], {f"{member} of {key}": [s for _, s in known]})
        )
    return sides


def _levels(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    column = table[name].distinct()
    levels, codes = np.unique(
        np.array([token(v) for v in column.values], object), return_inverse=True
    )
    return levels, column.spread(codes).astype(np.int64)


def encode_blocked(encoder: TableEncoder, table: Table) -> Encoded:
    """As `encoder.encode`, with a block for each key that side tables join on."""
    table = encoder.aligned(table)
    key_of = {name: side.key for side in encoder.sides for name in side.columns}
    main, unseen = _encode_some(encoder, table, None, key_of)
    blocks = []
    for key in dict.fromkeys(side.key for side in encoder.sides):
        column = table[key].distinct()
        codes = column.spread(np.arange(len(column.values)))
        _, first, index = np.unique(codes, return_index=True, return_inverse=True)
        blocks.append(Block(index, _encode_some(encoder, table.take(first), key, key_of)[0]))
    for side in encoder.sides:
        unseen[f"{side.key} (side table)"] = side.join(table)[1]
    return Encoded(Blocked(main, tuple(blocks)), unseen)


def _encode_some(
    encoder: TableEncoder, table: Table, key: str | None, key_of: dict[str, str]
) -> tuple[Rows, dict[str, int]]:
    """Only the parts that come through `key`, or through none, with their usual ids."""
    chosen = np.array([key_of.get(part.column) == key for part in encoder.parts], bool)
    parts = [part for part, own in zip(encoder.parts, chosen, strict=True) if own]
    sides = [side for side in encoder.sides if side.key == key]
    rows, unseen = TableEncoder(encoder.inputs, parts, {}, sides).encode(table)
    ids = np.flatnonzero(np.append(chosen, False)[encoder.groups]).astype(np.int32)[rows.ids]
    return replace(rows, ids=ids, features=encoder.features, fields=encoder.fields), unseen
