"""Either kind of input through either kind of encoder."""

import numpy as np

from fmjax.arrays import finite_floats
from fmjax.data.encoder import TableEncoder
from fmjax.data.number_formats import NumberFormat, read_numbers
from fmjax.data.relational import encode_blocked
from fmjax.data.sparse import Encoded, SparseEncoder
from fmjax.errors import InputError
from fmjax.io.table import Source, Sparse, Table
from fmjax.rows import Rows

Encoder = TableEncoder | SparseEncoder


def encode(encoder: Encoder, source: Source, count: bool = False, blocked: bool = False) -> Encoded:
    """With `blocked`, side tables stay blocks."""
    if isinstance(encoder, TableEncoder):
        if isinstance(source, Sparse):
            raise InputError(f"{source.source} is sparse, but the model was trained on a table")
        if blocked and encoder.sides:
            return encode_blocked(encoder, source)
        return encoder.encode(source, count)
    return encoder.encode(as_sparse(source), count)


def as_sparse(source: Source) -> Sparse:
    """An array of numbers may stand for a sparse matrix."""
    if isinstance(source, Sparse):
        return source
    if source.text and not len(source):
        return Sparse(Rows(np.zeros((0, 1), np.int32), None, None, 1), fixed_width=False)
    if source.text or not source.positional:
        raise InputError(f"{source.source} is a table, but the model was trained on sparse rows")
    return Sparse(Rows.from_dense(finite_floats(_numbers(source), "X")))


def _numbers(table: Table) -> np.ndarray:
    if table.matrix is not None:
        return table.matrix
    return np.column_stack([read_numbers(table[name], NumberFormat()) for name in table.names])
