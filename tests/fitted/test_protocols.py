"""Group AUC, the protocols of ranking, and rankers with other models and losses."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from planted import FEATURES, clicks
from scipy.stats import hypergeom
from sklearn.metrics import roc_auc_score
from test_recommending import DAYS, ITEMS, TEST, TRAIN

import fmjax


@pytest.fixture(scope="module")
def ranker():
    return fmjax.FMRanker(rank=4).fit(DAYS)


def test_group_auc_is_the_mean_over_groups_and_stops_training(rng):
    train, test = clicks(600), clicks(300, seed=1)
    test.loc[test.user == 100, "clicked"] = 1  # a group of one class does not count
    model = fmjax.FMClassifier(2, auc_group="user", monitor="group_auc", epochs=6)
    model.fit(train[FEATURES], train.clicked, eval_set=(test[FEATURES], test.clicked))
    test = test.assign(score=model.decision_function(test), weight=rng.random(300))
    groups = [group for user, group in test.groupby("user") if user != 100]
    each = [roc_auc_score(g.clicked, g.score, sample_weight=g.weight) for g in groups]
    found = model.model_.evaluate(test, test.clicked, test.weight)["metrics"]["group_auc"]
    assert found == pytest.approx(np.average(each, weights=[g.weight.sum() for g in groups]))
    assert model.best_epoch_ == 1 + np.argmax([r["validation_group_auc"] for r in model.history_])


@pytest.mark.parametrize("repeats", [False, True])
def test_each_k_has_the_hit_rate_and_coverage_of_the_lists(ranker, repeats):
    pairs = TEST[["user", "item"]].drop_duplicates()
    wanted = pairs if repeats else pd.concat([pairs, DAYS, DAYS]).drop_duplicates(keep=False)
    found = ranker.evaluate(pairs, [1, 3], repeats=repeats)
    for k in (1, 3):
        lists = ranker.recommend(wanted.user.unique(), k, exclude_seen=not repeats)
        hits = lists.merge(wanted).user.nunique() / wanted.user.nunique()
        assert found[f"hit_rate@{k}"] == pytest.approx(hits)
        assert found[f"coverage@{k}"] == pytest.approx(lists.item.nunique() / DAYS.item.nunique())


def test_the_hit_rate_among_sampled_negatives_is_the_hypergeometric_one(ranker):
    lists = ranker.recommend(range(45), 99)
    wanted = lists.merge(TEST[["user", "item"]].drop_duplicates())
    chances = []
    for user, _, score in wanted.to_numpy():
        others = lists[(lists.user == user) & ~lists.item.isin(wanted.item[wanted.user == user])]
        chances.append(hypergeom.cdf(2, len(others), np.sum(others.score > score), 20))
    found = ranker.evaluate(wanted, 3, sampled_negatives=20)
    assert found["hit_rate"] == pytest.approx(np.mean(chances), abs=0.04)


def test_a_ranking_metric_of_ones_own_is_monitored():
    fmjax.register("first", lambda hits, relevant: hits[:, 0].mean(), higher_is_better=True)
    model = fmjax.FMRanker(rank=4, monitor="first", epochs=3).fit(DAYS, eval_set=TEST)
    best = max(row["validation_first"] for row in model.history_)
    assert best == model.evaluate(TEST, 1)["precision"]


@pytest.mark.parametrize(
    "options",
    [{"model": "ffm"}, {"model": "hofm"}, {"loss": lambda s, y: jnp.maximum(y - s, 0) ** 2}],
    ids=["ffm", "hofm", "own loss"],
)
def test_other_models_and_losses_rank_exactly(options, tmp_path):
    epochs = []
    model = fmjax.FMRanker(context="when", side_tables={"item": ITEMS}, rank=4, **options)
    model.set_params(callback=lambda epoch: epochs.append(epoch.number)).fit(TRAIN)
    found = model.recommend(range(45), 3, context={"when": "day"})
    assert np.mean(found.item % 3 == found.user % 3) > 0.8 and len(epochs) == len(model.history_)
    model.save(tmp_path / "m")
    np.testing.assert_allclose(fmjax.load(tmp_path / "m").predict(found), found.score, atol=1e-4)


def test_a_model_that_cannot_rank_says_why():
    with pytest.raises(fmjax.InputError, match="deepfm cannot rank: it is not linear"):
        fmjax.FMRanker(model="deepfm").fit(DAYS)
