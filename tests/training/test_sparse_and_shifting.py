"""Ids with few rows, streams that shift or start small, and down-sampled negatives."""

import pickle

import numpy as np
import pandas as pd
import pytest
from planted import FEATURES, clicks

import fmjax
from fmjax.metrics import auc, log_loss


def planted(ids, rows, seed=0, scale=1.2):
    """(a frame of users and items, labels) from a planted FM of rank 3."""
    world, rng = np.random.default_rng(seed), np.random.default_rng([seed, rows])
    w, v = world.normal(0, 0.5, (2, ids)), world.normal(0, scale, (2, ids, 3))
    user, item = rng.integers(0, ids, (2, rows))
    scores = w[0, user] + w[1, item] + np.sum(v[0, user] * v[1, item], 1)
    frame = pd.DataFrame({"user": user, "item": item}).map("#{}".format)
    return frame, rng.logistic(size=rows) < scores


@pytest.mark.parametrize("solver", ["optax", "gibbs"])
@pytest.mark.parametrize("scale", [1.2, 0], ids=["factors", "noise"])
def test_the_defaults_find_factors_wherever_a_tuned_penalty_does(solver, scale):
    train, (x, y) = (planted(375, rows, scale=scale) for rows in (6000, 5000))
    tuned = fmjax.FMClassifier(l2=2.0 if scale else 8.0, early_stopping=False)
    tuned, default = (
        auc(model.fit(*train).decision_function(x), y)
        for model in (tuned, fmjax.FMClassifier(solver=solver))
    )
    assert default > tuned - 0.015 and tuned > 0.6


def test_gibbs_sampling_does_not_overfit_a_wide_table_of_numbers(rng):
    x = rng.normal(size=(2000, 60))
    y = rng.logistic(size=2000) < x[:, :3].sum(1)
    gibbs, descent = (
        fmjax.FMClassifier(solver=solver, epochs=40).fit(x[:1000], y[:1000]).model_
        for solver in ("gibbs", "optax")
    )
    gibbs, descent = (
        m.evaluate(x[1000:], y[1000:])["metrics"]["log_loss"] for m in (gibbs, descent)
    )
    assert gibbs < 1.1 * descent


def test_with_a_half_life_three_updates_follow_a_shift():
    x, y = planted(25, 14_000, seed=1, scale=0.7)
    model = fmjax.FMClassifier(half_life=3000).fit(*planted(25, 20_000, scale=0.7))
    fresh = fmjax.FMClassifier().fit(x[:9000], y[:9000])

    def excess():
        ours, best = (log_loss(m.decision_function(x[9000:]), y[9000:]) for m in (model, fresh))
        return ours - best

    stale = excess()
    for day in range(3):
        model.partial_fit(x[3000 * day :][:3000], y[3000 * day :][:3000])
    assert excess() < stale / 10


@pytest.mark.parametrize("half_life", [None, 5000])
def test_a_stream_may_start_with_one_row(half_life):
    train, test = clicks(3000), clicks(500, seed=1)
    model = fmjax.FMRegressor(half_life=half_life)
    ends = [0, 1, 2, 3, *range(100, 3001, 100)]
    for rows in map(slice, ends[:-1], ends[1:], strict=True):
        model.partial_fit(train[FEATURES][rows], train.rating[rows])
        model = pickle.loads(pickle.dumps(model)) if rows.stop == 3 else model
    assert model.score(test, test.rating) > 0.9 and model._first_rows is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_of_sampled_negatives_gives_true_probabilities(stream, command, rng):
    frame = pd.DataFrame({"ad": rng.choice(["a", "b"], 200_000), "site": "s"})
    frame["click"] = rng.random(len(frame)) < np.where(frame.ad == "a", 0.01, 0.05)
    kept = frame[frame.click | (rng.random(len(frame)) < 0.05)]
    kept.to_csv("t.csv", index=False)
    config = {"data": {"train": "t.csv", "target": "click", "test_fraction": 0.2}}
    run = fmjax.run(config, negative_rate=0.05, stream=stream, out="run")
    whole = run.model.evaluate(frame)["metrics"]["log_loss"]
    for split in ("validation", "test"):
        assert run.metrics[split]["log_loss"] == pytest.approx(whole, 0.15)
    loaded = fmjax.FMClassifier.load("run")
    for model in (run.model, loaded.partial_fit(kept[["ad", "site"]], kept.click)):
        np.testing.assert_allclose(model.predict_proba({"ad": ["a", "b"]})[:, 1], [0.01, 0.05], 0.2)
    assert "negative_rate" in command("run run/config.toml solver=gibbs stream=false", fails=True)


def test_a_bad_cell_among_the_first_rows_does_not_block_the_stream(caplog):
    train, model = clicks(900), fmjax.FMRegressor()
    x, y = train[FEATURES], train.rating
    model.partial_fit(x[:1], y[:1]).partial_fit(x[1:2].assign(price="oops"), y[1:2])
    assert model.partial_fit(x[2:], y[2:]).score(x, y) > 0.5 and "'oops'" in caplog.text


def test_the_scale_of_the_weights_does_not_change_a_half_life():
    x, y = planted(10, 3000)
    counts = [
        fmjax.FMClassifier(half_life=500, l2=1.0, early_stopping=False, epochs=1)
        .fit(x, y, np.full(3000, weight))
        .partial_fit(x[:500], y[:500], sample_weight=np.full(500, weight))
        .model_.record.progress.counts
        for weight in (1, 20)
    ]
    np.testing.assert_allclose(counts[1], 20 * counts[0], 1e-4)
