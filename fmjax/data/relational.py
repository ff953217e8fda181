"""Encode a table with its side tables as blocks, and make implicit sets into side tables."""

from collections.abc import Sequence

import numpy as np

from fmjax.blocks import Block, Blocked
from fmjax.config import Name
from fmjax.data.catalogue import pair_lists
from fmjax.data.encoder import TableEncoder
from fmjax.data.sides import Side, joined
from fmjax.data.sparse import Encoded
from fmjax.io.table import Table


def implicit_sides(table: Table, pairs: Sequence[tuple[Name, Name]]) -> list[Side]:
    """For each (key, member): the members that each key occurs with, such as a user's items."""
    sides = []
    for key, member in (map(table.resolve, pair) for pair in pairs):
        (keys, of_key), (members, of_member) = (table[name].levels() for name in (key, member))
        starts, found = pair_lists(of_key, of_member, len(keys), len(members))
        sets = np.split(members[found], starts[1:-1])
        known = {k: list(filter(None, s.tolist())) for k, s in zip(keys, sets, strict=True) if k}
        sides.append(Side(key, list(known), {f"{member} of {key}": list(known.values())}))
    return sides


def encode_blocked(encoder: TableEncoder, table: Table) -> Encoded:
    """As `encoder.encode`, with a block for each key that side tables join on."""
    table = encoder.aligned(table)
    keys = dict.fromkeys(side.key for side in encoder.sides)
    blocks = []
    of_sides = {name for key in keys for name in encoder.through(key)}
    main, unseen = encoder.only(set(encoder.columns) - of_sides)(table)
    for key in keys:
        column = table[key].distinct()
        codes = column.spread(np.arange(len(column.values)))
        _, first, index = np.unique(codes, return_index=True, return_inverse=True)
        blocks.append(Block(index, encoder.only(encoder.through(key))(table.take(first)).x))
    unseen |= joined(table, encoder.sides)[1]
    return Encoded(Blocked(main, tuple(blocks)), unseen)
