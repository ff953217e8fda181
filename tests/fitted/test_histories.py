"""The default ranker: order, item-item weights, histories, features and nightly updates."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import fmjax
from fmjax.fitted.histories import Histories
from fmjax.kernels.topk import SparseTerm, top_k
from fmjax.training import ranker_search, recommender

ITEMS = 600  # more than one tile of the search


def walks(users=500, steps=8, seed=0):
    """Each user mostly takes the item after their last one, in a shuffled log."""
    rng = np.random.default_rng(seed)
    moves = np.where(rng.random((users, steps)) < 0.8, 1, rng.integers(0, ITEMS, (users, steps)))
    items = (rng.integers(0, ITEMS, (users, 1)) + np.cumsum(moves, 1)) % ITEMS
    user, step = np.indices(items.shape).reshape(2, -1)
    log = pd.DataFrame({"user": user, "item": items.ravel(), "t": step})
    return log.drop_duplicates(["user", "item"]).sample(frac=1, random_state=0)


LOG = walks()
TRAIN, TEST = LOG[LOG.t < 7], LOG[LOG.t == 7]


@pytest.fixture(scope="module")
def ranker():
    return fmjax.FMRanker(time="t", rank=8).fit(TRAIN)


def test_order_is_found_and_used(ranker):
    chosen = ranker.diagnostics_["chosen"]
    assert chosen["decay"] < 1 and chosen["mix"] > 0
    assert ranker.evaluate(TEST, 1)["hit_rate"] > 0.6
    assert fmjax.FMRanker(rank=8).fit(TRAIN).evaluate(TEST, 1)["hit_rate"] < 0.4
    assert ranker.recommend(history=[300, 40], k=1).item[0] == 41
    assert ranker.recommend(history=[40, 300], k=1).item[0] == 301
    assert "recent_baseline" in ranker.model_.evaluate(TEST)


def test_no_query_of_the_search_holds_a_later_row(ranker):
    known = Histories.of(ranker.model_.record.catalogue)
    search = ranker_search._Search(known, ITEMS, None, ranker.model_.config, 1)
    last = known.times[known.starts[1:] - 1]
    assert len(search._known.items) == len(known.items) - known.users
    assert (search._known.times < last[search._known.owners]).all()


def test_every_way_to_score_agrees_after_saving(ranker, tmp_path):
    ranker.save(tmp_path / "m")
    model, users = fmjax.load(tmp_path / "m"), [3, 4, 9999]
    every = pd.MultiIndex.from_product([users, TRAIN.item.unique()], names=["user", "item"])
    every = every.to_frame(index=False).pipe(lambda f: f.assign(score=model.predict(f)))
    some = every[every.item % 3 == 0].sample(frac=1, random_state=0)
    for pairs, candidates in [(every, None), (some, some.item), (some, some[["user", "item"]])]:
        found = model.recommend(users, 5, candidates=candidates, exclude_seen=False)
        best = pairs.sort_values(["user", "score"], ascending=[True, False]).groupby("user").head(5)
        np.testing.assert_allclose(found.score, best.score, atol=1e-4)
    explained = model.explain(found)
    np.testing.assert_allclose(
        explained.base + explained.values.sum(axis=1), found.score, atol=1e-4
    )


def test_a_history_scores_as_the_same_user_folded_in(ranker):
    own = TRAIN[TRAIN.user == 3].sort_values("t").item.tolist()
    later = pd.DataFrame({"user": 3, "item": [77, 200], "t": [8, 9]})
    pairs = [
        (ranker.recommend(history=own), ranker.recommend(3)),
        (ranker.recommend(3, history=[77, 200]), ranker.model_.fold_in(later).recommend(3)),
    ]
    for anonymous, known in pairs:
        pd.testing.assert_frame_equal(anonymous, known[["item", "score"]], atol=1e-4)


def test_top_k_with_a_sparse_term_equals_sorting_the_whole_sum(rng):
    left, right = rng.integers(-3, 4, (200, 2)), rng.integers(-3, 4, (700, 2))
    a, b = (rng.integers(1, 4, s) * (rng.random(s) < 0.02) for s in [(200, 900), (900, 900)])
    positions = np.append([-1, -1], np.sort(rng.permutation(900)[:698])).astype(np.int32)
    places = np.full(900, -1, np.int32)
    places[positions[2:]] = np.arange(2, 700)
    parts = [(np.int64(m.indptr), m.indices, np.float32(m.data)) for m in map(csr_array, (a, b))]
    nothing = np.zeros(201, np.int64), np.zeros(0, np.int32)
    best, _ = top_k(left, right, 6, nothing, 2, SparseTerm(*parts, positions, places))
    scores = left @ right.T + (a @ b)[:, positions] * (positions >= 0)[None]
    np.testing.assert_array_equal(best, np.argsort(-scores, 1, kind="stable")[:, :6])


def test_the_weights_are_the_strongest_normalised_cooccurrences(rng, monkeypatch):
    monkeypatch.setattr(recommender, "NEIGHBOURS", (5, 5))
    x = rng.random((80, 30)) < 0.2
    m = csr_array(x)
    known = Histories(np.int64(m.indptr), m.indices, np.ones(m.nnz, "f4"), np.zeros(m.nnz, int))
    starts, items, weights = recommender.Interactions(known, 30, None, 2).neighbours(1, 2.0).arrays
    counts = x.sum(0) + recommender.SHRINKAGE
    together = x.T / np.maximum(x.sum(1), 1)[None] ** recommender.USER_POWER @ x * (1 - np.eye(30))
    together /= np.outer(counts**recommender.SOURCE_POWER, counts**recommender.TARGET_POWER)
    expected = 2 * together**recommender.FLATTENING
    np.testing.assert_allclose(
        weights, expected[np.repeat(range(30), np.diff(starts)), items], 1e-4
    )
    np.testing.assert_allclose(np.sort(weights.reshape(30, 5)), np.sort(expected)[:, -5:], 1e-4)


def test_features_change_no_warm_score(ranker):
    sides = {
        "item": pd.DataFrame(
            {"item": range(ITEMS + 5), "shelf": [f"s{i // 50}" for i in range(605)]}
        ),
        "user": pd.DataFrame(
            {"user": range(500), "kind": ["a", "b"] * 250, "age": np.linspace(18, 80, 500)}
        ),
    }
    model = fmjax.FMRanker(time="t", rank=8, side_tables=sides).fit(TRAIN)
    warm = TEST[TEST.item.isin(TRAIN.item)]
    np.testing.assert_allclose(model.predict(warm), ranker.predict(warm), atol=1e-4)
    new = {"user": [3], "item": [77], "t": [8]}
    np.testing.assert_allclose(
        *(m.model_.fold_in(new).predict(warm) for m in (model, ranker)), atol=1e-3
    )


def test_a_nightly_update_learns_new_users_and_items(ranker, tmp_path):
    ranker.save(tmp_path / "m")
    night = pd.DataFrame(
        [(user, item, t) for user in range(900, 920) for t, item in enumerate([50, 7000, 7001])],
        columns=["user", "item", "t"],
    )
    fmjax.FMRanker.load(tmp_path / "m").partial_fit(night).save(tmp_path / "m")
    model = fmjax.FMRanker.load(tmp_path / "m")
    assert model.diagnostics_ == ranker.diagnostics_
    assert model.recommend(history=[7000], k=1).item[0] == 7001
    assert not {50, 7000, 7001} & set(model.recommend(900).item)
    assert model.score(TEST) > 0.95 * ranker.score(TEST)
    with pytest.raises(fmjax.InputError, match="keeps the mix"):
        model.set_params(mix=5.0).partial_fit(night)


def test_rejected_and_excluded_items_are_not_offered(ranker):
    first, second, third, fourth = ranker.recommend(3, 4).item
    refusal = pd.DataFrame({"user": [3], "item": [first], "t": 7, "liked": 0})
    log = pd.concat([TRAIN.assign(liked=1), refusal])
    model = fmjax.FMRanker(time="t", rank=8, label="liked").fit(log)
    assert model.recommend(3, 1, exclude=[second]).item[0] == third
    assert (
        model.recommend(3, 1, exclude={"user": [3, 3], "item": [second, third]}).item[0] == fourth
    )
    assert set(model.similar_items(5, candidates=[5, 9, 400]).similar) == {9, 400}


def test_a_half_life_is_chosen_when_tastes_have_moved(rng):
    t, user = np.arange(20_000), rng.integers(0, 6000, 20_000)
    item = 200 * (user % 2) + 40 * (t // 4000) + rng.integers(0, 40, 20_000)
    log = pd.DataFrame({"user": user, "item": item, "t": t})
    train, test = log[:19_000], log[19_000:]
    chosen, never = (fmjax.FMRanker(time="t", rank=8, half_life=h).fit(train) for h in (None, 1e9))
    assert chosen.diagnostics_["chosen"]["half_life"] and chosen.score(test) > 1.1 * never.score(
        test
    )
