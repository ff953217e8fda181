"""How good a model's top-k lists are."""

from typing import Any

import numpy as np

from fmjax import metrics
from fmjax.data.examples import Examples
from fmjax.errors import InputError
from fmjax.fitted.recommend import Recommender


def evaluate_ranking(finder: Recommender, examples: Examples, k: int = 10) -> dict[str, Any]:
    """Metrics at k over the whole catalogue, beside popularity's.

    Each distinct user and context is a query. An item that the user had in training is neither
    offered nor counted. One that is not in the catalogue counts as a miss.
    """
    table: Any = examples.x
    keys = np.column_stack([table[name].levels()[1] for name in [finder.user, *finder.context]])
    _, first, query = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    queries = table.take(first)
    query = query.ravel()
    at = finder.positions(table)
    count = len(finder.items)
    skip = finder.skipped(queries, finder.catalogue, True)
    width = count + len(table)
    item = np.where(at < 0, count + table[finder.item].levels()[1], at)
    seen = np.repeat(np.arange(len(first)), np.diff(skip[0])) * width + skip[1]
    wanted = np.setdiff1d(query * width + item, seen)
    totals = np.bincount(wanted // width, minlength=len(first))
    if not len(wanted):
        raise InputError("every pair to evaluate on was in training too")
    popularity = np.bincount(finder.seen[1], minlength=count).astype(np.float32)[:, None]
    lists = {
        "metrics": finder.top(queries, finder.catalogue, k, skip)[0],
        "baseline": finder.search(np.ones((len(first), 1)), popularity, k, skip)[0],
    }
    found: dict[str, Any] = {"rows": len(table), "calibration": []}
    for name, best in lists.items():
        hits = np.isin(np.arange(len(first))[:, None] * width + best, wanted) & (best >= 0)
        hits = np.pad(hits, [(0, 0), (0, k - hits.shape[1])])
        found[name] = metrics.ranking(hits[totals > 0], totals[totals > 0])
    unknown = {finder.user: finder.user_ids(table) < 0, finder.item: at < 0}
    return found | {"unseen": {name: float(mask.mean()) for name, mask in unknown.items()}}
