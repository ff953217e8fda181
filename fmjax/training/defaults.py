"""The batch size and the optimiser of gradient descent, where the user names none."""

import jax
import numpy as np

from fmjax.machine import accelerator
from fmjax.models.interface import Model, Tree, split

# Row-wise Adagrad is faster where the tables outgrow the cache, and as accurate up to this rank.
ROWWISE_ROWS, ROWWISE_FLOATS, ROWWISE_RANK = 50_000, 2**18, 32


def default_batch_size(rows: int) -> int:
    """About 128 steps an epoch, within 16 to 1024 rows: larger batches cost accuracy.

    An accelerator idles on so few, so where the rows are many it takes up to 8192.
    """
    most = 8192 if accelerator() else 1024
    size = min(max(1 << int(rows // 128).bit_length(), 16), 1024)
    return max(size, min(1 << int(rows // 4096).bit_length(), most))


def default_optimizer(model: Model, params: Tree, features: int, rows: int) -> str:
    """The name of the Adagrad to train on sparse rows with. `params` may have tables of any length.

    Classes and dense layers keep an accumulator for each number.
    """
    shared, tables = map(jax.tree.leaves, split(model.tables, params))
    floats = features * sum(np.size(table) // len(table) for table in tables)
    low_rank = all(table.ndim == 1 or table.shape[-1] <= ROWWISE_RANK for table in tables)
    plain = model.pool is not None and not any(map(np.ndim, shared))
    large = rows >= ROWWISE_ROWS and floats >= ROWWISE_FLOATS
    return "rowwise_adagrad" if plain and low_rank and large else "adagrad"
