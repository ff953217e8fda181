"""Choose the default ranker's settings on held-out pairs, one setting at a time."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from fmjax.config import USUAL_RANK, Config
from fmjax.data.catalogue import pair_lists
from fmjax.fitted.histories import Histories
from fmjax.fitted.ranking_evaluation import full_metric_name, list_metrics, longest_list
from fmjax.kernels.topk import SparseTerm, top_k
from fmjax.metrics import sign
from fmjax.training import sparse_ids
from fmjax.training.recommender import Choice, Factors, Interactions

HELD_OUT = 0.1  # of the pairs, where they have no order
LEAST_PAIRS, LEAST_QUERIES = 2000, 100  # with fewer there is no search
QUERIES, QUERY_WORK = (500, 4000), 2**26  # at least and at most; and queries × items
SWEEPS = 6  # of each trial
FIRST_RANK, MAX_RANK, MAX_FLOATS = 64, 256, 2**27
PENALTIES = (1.3, 0.75)  # the factors of a step up, and of a step down
DECAYS = (0.9, 0.7, 0.5)  # after 1, at which order does not count
SHARES = (0.0, 0.05, 0.15, 0.5, 2.0, 8.0, 30.0)  # the sparse term's size, over the factors'
HALF_LIVES = (0.15, 0.05, 0.015)  # as shares of the rows
# Shares of the metric: to take a change, and to try the next rank too.
MIN_GAIN, MIN_GAIN_TO_GO_ON = 0.003, 0.025
Pairs = tuple[np.ndarray, np.ndarray]  # users and items, by their local ids


def choose(
    known: Histories, items: int, given: Pairs | None, config: Config, threads: int
) -> Choice:
    """The settings that `config` leaves open, by its monitor on `given` or on some of `known`."""
    settings, rank = config.train, config.model.rank
    stated = Choice(
        USUAL_RANK if rank == "auto" else rank,
        None if settings.l2 == "auto" else settings.l2,
        settings.decay or 1.0,
        settings.mix or 0.0,
        settings.half_life,
    )
    if len(known.items) < LEAST_PAIRS:
        return stated
    search = _Search(known, items, given, config, threads)
    chosen = search.best(stated) if search.queries.users >= LEAST_QUERIES else stated
    vars(search).clear()  # its caches refer to it, and would hold their tables through the fit
    return chosen


class _Search:
    def __init__(
        self, known: Histories, items: int, given: Pairs | None, config: Config, threads: int
    ) -> None:
        self._config, self._items, self._threads = config, items, threads
        self._metric = full_metric_name(config, config.train.monitor or "ndcg")
        self._ordered = config.data.time is not None
        rng, times = np.random.default_rng(config.data.split_seed), None
        if given is None:
            held = rng.random(len(known.items)) < HELD_OUT
            if self._ordered:  # each user's last item, so that no query holds a later one
                held = np.diff(known.owners, append=-1) != 0
            held &= np.bincount(known.owners, ~held, known.users)[known.owners] > 0
            given, times = (known.owners[held], known.items[held]), known.times[held]
            known = known.where(~held)
        users, most = np.unique(given[0]), int(np.clip(QUERY_WORK // items, *QUERIES))
        users = np.sort(rng.permutation(users)[:most])
        asked = np.isin(given[0], users)
        rows = users.searchsorted(given[0][asked])
        self._known, self.queries = known, known.of_users(users)
        self._skip = (
            pair_lists([], [], len(users), items) if config.data.repeats else self.queries.seen()
        )
        self._wanted = np.unique(rows * items + given[1][asked])
        self._relevant = np.bincount(self._wanted // items, minlength=len(users))
        self._recent = np.ones(len(users), bool)
        if times is not None and len(rows):
            self._recent[rows[times[asked] < np.quantile(times, 0.75)]] = False
        self._judges: Any = slice(None)  # the queries that count
        self._data = lru_cache(1)(self._make_data)
        self._sparse = lru_cache(2)(self._make_sparse)
        self._factors = lru_cache(3)(self._make_factors)
        self._left = lru_cache(3)(self._make_left)
        self._lists = lru_cache(128)(self._make_lists)

    def best(self, stated: Choice) -> Choice:
        settings, is_open = self._config.train, self._config.model.rank == "auto"
        choice = stated._replace(rank=FIRST_RANK) if is_open else stated
        if self._ordered and stated.half_life is None:
            choice = self._with_best_half_life(choice)
        if self._ordered and settings.decay is None:
            choice = self._climb(choice, ({"decay": decay} for decay in DECAYS), self._mixed)
        if self._factors_lead(choice):  # else tuning them would change little
            choice = self._with_best_factors(choice._replace(mix=0.0), is_open)
        return self._mixed(choice)

    def _with_best_half_life(self, choice: Choice) -> Choice:
        """Only the latest queries can judge one. If it is taken, they judge the rest too."""
        self._judges, rows = self._recent, float(self._known.times.max() + 1)
        best = plain = self._mixed(choice)
        for share in HALF_LIVES:
            other = self._mixed(choice._replace(half_life=rows * share))
            if not self._is_better(other, best, 0):
                break
            best = other
        places = 1 / np.log2(np.arange(longest_list(self._config)) + 2)
        gains = (self._hits(best) @ places - self._hits(plain) @ places)[self._recent]
        if sparse_ids.gains(gains, np.ones(len(gains))):
            return choice._replace(half_life=best.half_life)
        self._judges = slice(None)
        return choice

    def _factors_lead(self, choice: Choice) -> bool:
        return self._is_better(choice._replace(mix=0.0), choice._replace(mix=np.inf), 0)

    def _with_best_factors(self, choice: Choice, any_rank: bool) -> Choice:
        if any_rank:
            first, most = choice, MAX_FLOATS // (self._items + self._known.users)
            while 2 * choice.rank <= min(MAX_RANK, most):
                lower, choice = choice, self._climb(choice, [{"rank": 2 * choice.rank}])
                if not self._is_better(choice, lower, MIN_GAIN_TO_GO_ON):
                    break
            if choice == first:
                choice = self._climb(choice, [{"rank": USUAL_RANK}])
        usual = self._factors(*self._of_factors(choice))[1]
        for factor in PENALTIES:
            if choice.l2 is None:
                choice = self._climb(choice, ({"l2": usual * factor**n} for n in (1, 2, 3)))
        return choice

    def _mixed(self, choice: Choice) -> Choice:
        """With the best weight of the sparse term, from the side of the term that leads."""
        if (mix := self._config.train.mix) is not None:
            return choice._replace(mix=mix)
        factors, sparse = (abs(self._lists(choice._replace(mix=mix))[1]) for mix in (0.0, np.inf))
        unit = factors / sparse if factors and sparse else 1.0
        shares = SHARES if self._factors_lead(choice) else SHARES[::-1]
        first, *others = (float(f"{share * unit:.3g}") for share in shares)
        return self._climb(choice._replace(mix=first), ({"mix": x} for x in others), gain=0)

    def _climb(
        self,
        choice: Choice,
        changes: Iterable[dict[str, Any]],
        complete: Callable[[Choice], Choice] = lambda choice: choice,
        gain: float = MIN_GAIN,
    ) -> Choice:
        """Make these changes in turn, for as long as each gains that share of the metric."""
        choice = complete(choice)
        for change in changes:
            other = complete(choice._replace(**change))
            if not self._is_better(other, choice, gain):
                break
            choice = other
        return choice

    def _is_better(self, new: Choice, old: Choice, gain: float) -> bool:
        before = self._value(old)
        return self._value(new) > before + gain * abs(before)

    def _value(self, choice: Choice) -> float:
        """The monitored metric, such that higher is better."""
        each = self._hits(choice), self._relevant, self._lists(choice)[0]
        hits, relevant, best = (array[self._judges] for array in each)
        found = list_metrics(self._config, hits, relevant, (best, self._items))
        return -sign(self._metric) * float(found[self._metric])

    def _hits(self, choice: Choice) -> np.ndarray:
        best = self._lists(choice)[0]
        pairs = np.arange(len(best))[:, None] * self._items + best
        return np.isin(pairs, self._wanted) & (best >= 0)

    def _make_lists(self, choice: Choice) -> tuple[np.ndarray, float]:
        """(each query's best items, their mean score). An infinite mix is the sparse term alone."""
        if choice.mix == np.inf:
            left, right = np.zeros((self.queries.users, 1)), np.zeros((self._items, 1))
        else:
            of_factors = self._of_factors(choice)
            left, right = self._left(of_factors, choice.decay), self._factors(*of_factors)[0]
        sparse = None
        if choice.mix:
            starts, items, weights = self.queries.queries(choice.decay)
            weights *= 1 if choice.mix == np.inf else choice.mix
            places = np.arange(self._items, dtype=np.int32)
            neighbours = self._sparse(choice.half_life, choice.decay)
            sparse = SparseTerm((starts, items, weights), neighbours, places, places)
        best, scores = top_k(
            left, right, longest_list(self._config), self._skip, self._threads, sparse
        )
        return best, float(np.mean(np.where(best < 0, 0, scores)))

    @staticmethod
    def _of_factors(choice: Choice) -> tuple[Any, ...]:
        return choice.half_life, choice.rank, choice.l2

    def _make_data(self, half_life: float | None) -> Interactions:
        return Interactions(self._known, self._items, half_life, self._threads)

    def _make_sparse(self, half_life: float | None, decay: float) -> Any:
        return self._data(half_life).neighbours(decay, 1.0).arrays

    def _make_factors(
        self, half_life: float | None, rank: int, l2: Any
    ) -> tuple[np.ndarray, float]:
        found = Factors.drawn(self._data(half_life), rank, l2, self._config.train.seed).sweep(
            SWEEPS
        )
        return found.items, float(found.l2)

    def _make_left(self, of_factors: Any, decay: float) -> np.ndarray:
        return self._data(of_factors[0]).user_vectors(
            self.queries, *self._factors(*of_factors), decay
        )
