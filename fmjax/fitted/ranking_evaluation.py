"""How good a model's top-k lists are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fmjax import metrics, objectives
from fmjax.config import Config
from fmjax.data.examples import Examples
from fmjax.errors import InputError
from fmjax.fitted.item_lists import Lists
from fmjax.fitted.recommend import Recommender
from fmjax.io.table import Table
from fmjax.tasks import call_metric


def ranking_metric_names(config: Config) -> list[str]:
    """Those that `evaluate_ranking` gives. With a list of k, each ends in `@k`."""
    coverage = ["coverage"] * (config.data.sampled_negatives is None)
    names = [*metrics.RANKING, *coverage, *_own_metrics(config)]
    return [name + suffix for suffix in _cutoffs(config) for name in names]


def full_metric_name(config: Config, name: str) -> str:
    """A name without `@k` means the first k."""
    return name if "@" in name else name + next(iter(_cutoffs(config)))


def longest_list(config: Config) -> int:
    return max(_cutoffs(config).values())


def evaluate_ranking(finder: Recommender, examples: Examples, config: Config) -> dict[str, Any]:
    """Metrics at each k, beside popularity's, by the protocol of `config.data`.

    Each distinct user and context is a query. Unless `repeats` is set, an item that the user had in
    training is neither offered nor counted. One that is not in the catalogue counts as a miss.
    """
    table: Any = examples.x
    keys = np.column_stack([table[name].levels()[1] for name in [finder.user, *finder.context]])
    _, first, query = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    queries, at = table.take(first), finder.positions(table)
    count = len(finder.items)
    skip = finder.skipped(queries, finder.catalogue, not config.data.repeats, rejected=False)
    width = count + len(table)  # a pair is the number query · width + item
    item = np.where(at < 0, count + table[finder.item].levels()[1], at)
    seen = np.repeat(np.arange(len(first)), np.diff(skip[0])) * width + skip[1]
    wanted = np.setdiff1d(query.ravel() * width + item, seen)
    if not len(wanted):
        raise InputError("every pair to evaluate on was in training too; see data.repeats")
    relevant = np.bincount(wanted // width, minlength=len(first))
    popularity = finder.popularity()
    longest = longest_list(config)

    found: dict[str, Any] = {"rows": len(table), "calibration": []}
    if config.data.sampled_negatives:
        positives = np.append(0, np.cumsum(relevant)), wanted % width
        places = _places_among_negatives(finder, queries, positives, skip, popularity, config)
        for name, place in zip(["metrics", *popularity], places.T, strict=True):
            hits = place[:, None] == np.arange(longest)[None]
            found[name] = list_metrics(config, hits, np.ones(len(hits), int))
    else:
        lists = {"metrics": finder.top(queries, finder.catalogue, longest, skip)}
        for name, counts in popularity.items():
            lists[name] = finder.search(np.ones((len(first), 1)), counts[:, None], longest, skip)
        for name, (best, _) in lists.items():
            best = np.pad(best, [(0, 0), (0, longest - best.shape[1])], constant_values=-1)
            hits = np.isin(np.arange(len(first))[:, None] * width + best, wanted) & (best >= 0)
            counted = relevant > 0
            found[name] = list_metrics(
                config, hits[counted], relevant[counted], (best[counted], count)
            )
    unknown = {finder.user: finder.user_ids(table) < 0, finder.item: at < 0}
    return found | {"unseen": {name: float(mask.mean()) for name, mask in unknown.items()}}


def _places_among_negatives(
    finder: Recommender,
    queries: Table,
    positives: Lists,
    skip: Lists,
    popularity: dict[str, np.ndarray],
    config: Config,
) -> np.ndarray:
    """Each positive's place from 0 among its own negatives, by the model and by each count.

    The negatives are distinct, uniform, and neither skipped nor relevant. Ties fall at random.
    """
    rng, count = np.random.default_rng(config.data.split_seed), len(finder.items)
    left, right = finder.query_vectors(queries), finder.item_vectors()[1]
    sparse = finder.sparse_scores(finder.user_ids(queries))
    places = np.full((len(positives[1]), 1 + len(popularity)), np.iinfo(np.int32).max)
    for query in np.flatnonzero(np.diff(positives[0])):
        own, skipped = (
            items[starts[query] : starts[query + 1]] for starts, items in (positives, skip)
        )
        barred = np.union1d(own[own < count], skipped)
        free, free_below = count - len(barred), barred - np.arange(len(barred))
        for i in np.flatnonzero(own < count):
            drawn = rng.choice(free, min(config.data.sampled_negatives or 0, free), replace=False)
            items = np.append(own[i], drawn + free_below.searchsorted(drawn, "right"))
            ours = np.sum(right[items] * left[query][None], 1) + sparse(0 * items + query, items)
            scores = np.stack([ours, *(counts[items] for counts in popularity.values())])
            above, level = (
                np.sum(test(scores, scores[:, :1]), 1) for test in (np.greater, np.equal)
            )
            places[positives[0][query] + i] = above + (rng.random() * level).astype(int)
    return places


def list_metrics(config: Config, hits: np.ndarray, relevant: np.ndarray, lists: Any = None) -> Any:
    """`lists` is ([queries, k] positions in the catalogue or −1, its size), for the coverage."""
    found: dict[str, float] = {}
    for suffix, k in _cutoffs(config).items():
        values = metrics.ranking(hits[:, :k], relevant)
        if lists:
            values["coverage"] = float(np.sum(np.unique(lists[0][:, :k]) >= 0) / lists[1])
        values |= {name: own(hits[:, :k], relevant) for name, own in _own_metrics(config).items()}
        found |= {name + suffix: value for name, value in values.items()}
    return found


def _cutoffs(config: Config) -> dict[str, int]:
    """Each k, by the suffix of its metrics' names."""
    k = config.data.k
    return {"": k} if isinstance(k, int) else {f"@{each}": each for each in k}


def _own_metrics(config: Config) -> dict[str, Callable[..., float]]:
    settings = config.train
    named = (name.partition("@")[0] for name in (*(settings.metrics or ()), settings.monitor or ""))
    return {
        name: partial(call_metric, name, settings.metric_options or {})
        for name in named
        if name in objectives.METRICS
    }
