"""Small data with a known signal."""

import jax
import numpy as np
import pandas as pd

import fmjax

# The order of an accelerator's additions is not fixed, so only a CPU repeats XLA's bits.
ROUNDING = 0 if jax.default_backend() == "cpu" else 1e-4
DIMS = [12, 9, 5, 7, 3, 4]


def random_params(rng, features, rank, scale=0.3, dtype=np.float32):
    shapes = [(), (features,), (features, rank)]
    return fmjax.Params(*(rng.normal(0, scale, shape).astype(dtype) for shape in shapes))


def fm_scores(params, x):
    """The definition, in float64."""
    w0, w, v = (np.asarray(a, np.float64) for a in params)
    return w0 + x @ w + np.einsum("ri,ij,rj->r", x, np.triu(v @ v.T, 1), x)


def field_rows(rng, rows, values=False, dims=DIMS):
    ids = np.column_stack([rng.integers(0, size, rows) for size in dims])
    return fmjax.Rows.from_fields(ids, dims, rng.normal(size=ids.shape) if values else None)


def ragged_rows(rng, rows, features=40):
    x = rng.normal(size=(rows, features)) * (
        rng.random((rows, features)) < rng.random((rows, 1)) / 2
    )
    x[0], x[1] = 0, 0.1  # one empty row, and one full
    return fmjax.Rows.from_dense(x.astype(np.float32))


def dense(rows):
    return rows.to_sparse().toarray()


def clicks(rows=1500, seed=0):
    """A frame whose `clicked` and `rating` depend on a pair of categories and on a price."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    user, item = rng.integers(0, 12, rows), rng.integers(0, 8, rows)
    taste = fixed.normal(size=(12, 2)) @ fixed.normal(size=(2, 8))
    price = rng.lognormal(8, 1, rows).round(2)
    score = 2 * taste[user, item] - (np.log(price) - 8)
    return pd.DataFrame(
        {
            "user": user + 100,
            "item": np.array(list("abcdefgh"))[item],
            "price": price,
            "clicked": (rng.random(rows) < 1 / (1 + np.exp(-score))).astype(int),
            "rating": (50 + 10 * score + rng.normal(size=rows)).round(3),
        }
    )


FEATURES = ["user", "item", "price"]
