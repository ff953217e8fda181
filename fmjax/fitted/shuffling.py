"""What any model has learnt, from how its scores change when columns are shuffled among rows."""

from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fmjax.blocks import Blocked
from fmjax.rows import Dataset, Rows, as_rows

ROWS, ENTRIES = 200, 20_000  # of the sample, at most
ROUNDING = 1e-5  # a share of the scores, below which a difference of four of them means nothing
MAX_COLUMNS, SHOWN = 200, 12


class Effects(NamedTuple):
    """Of the most important columns, in the units of the raw score.

    Attributes:
        importance: [columns], the mean of |s − s_c|, where s_c is the score with column c shuffled.
        pairs: [columns, columns], the mean of |s − s_c − s_d + s_cd|. It is 0 if the two only add.
    """

    columns: list[str]
    importance: np.ndarray
    pairs: np.ndarray


def sample_of(data: Dataset) -> Any:
    """A few random rows, in random order."""
    x = data.x[np.random.default_rng(0).choice(len(data.y), min(len(data.y), ROWS), replace=False)]
    return x.flat() if isinstance(x, Blocked) else x


def shuffling_effects(model: Any, x: Rows | np.ndarray) -> Effects | None:
    """None if the rows show no columns, or too many, or hold the hashed pairs of `poly2`."""
    from scipy.sparse import csr_array, vstack

    names, fields = list(model.encoder.columns), model.encoder.fields
    if not 2 <= len(names) <= MAX_COLUMNS or model.crosses:
        return None
    rows = as_rows(x)
    rows = rows[: max(ENTRIES * len(rows) // max(rows.ids.size, 1), 20)]
    matrix, rng = rows.to_sparse(), np.random.default_rng(0)
    changes = []
    for column in range(len(names)):
        own = matrix.copy()
        own.data *= fields[own.indices] == column
        own.eliminate_zeros()
        changes.append((own, own[rng.permutation(len(rows))]))

    def scores(choices: list[tuple[int, ...]]) -> np.ndarray:
        """[choices, rows × outputs], with each choice of columns shuffled."""
        shuffled = []
        for chosen in choices:
            shuffled.append(matrix)
            for before, after in map(changes.__getitem__, chosen):
                shuffled[-1] = shuffled[-1] - before + after
        together = csr_array(vstack(shuffled))
        given = replace(Rows.from_sparse(together), fields=fields)
        found = model.predictor.scores(given if isinstance(x, Rows) else together.toarray())
        return found.reshape(len(choices), -1) * model.target.scale

    plain, *single = scores([(), *((column,) for column in range(len(names)))])
    importance = np.mean(abs(np.array(single) - plain[None]), 1)
    top = np.argsort(-importance, kind="stable")[:SHOWN].tolist()
    both, pairs = list(combinations(top, 2)), np.zeros((len(names), len(names)))
    for (c, d), score in zip(both, scores(list(both)), strict=True):
        pairs[c, d] = pairs[d, c] = np.mean(abs(plain - single[c] - single[d] + score))
    pairs[pairs < ROUNDING * abs(plain).mean()] = 0
    return Effects([names[c] for c in top], importance[top], pairs[np.ix_(top, top)])
