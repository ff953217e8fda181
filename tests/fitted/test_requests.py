"""A request means the same in every method."""

import datetime

import numpy as np
import pandas as pd
import pytest

import fmjax

_rng = np.random.default_rng(0)
LOG = pd.DataFrame({"user": _rng.integers(0, 90, 900), "item": _rng.integers(0, 30, 900)}).map(
    "n{}".format
)


@pytest.fixture(scope="module")
def ranker():
    return fmjax.FMRanker(rank=4).fit(LOG)


def test_a_single_value_beside_lists_is_repeated():
    table = LOG.assign(tags=[["x", "y"], ["y"], ["z", "x"]] * 300)
    model = fmjax.FMRegressor(rank=2, epochs=2).fit(table, np.arange(900) % 3 + 0.5)
    rows = pd.DataFrame({"user": "n1", "item": ["n1", "n2"], "tags": [["x", "y"]] * 2})
    short = {"user": "n1", "item": ["n1", "n2"], "tags": ["x", "y"]}
    np.testing.assert_allclose(model.predict(short), model.predict(rows), rtol=1e-5)
    only_sequences = short | {"user": ["n1", "n1"], "tags": {"x", "y"}}
    np.testing.assert_allclose(model.predict(only_sequences), model.predict(rows), 1e-6)
    np.testing.assert_allclose(model.explain(short).scores, model.predict(rows), 1e-5)
    np.testing.assert_allclose(model.predict(short | {"item": "n1"}), model.predict(rows[:1]), 1e-5)


@pytest.mark.parametrize("exclude", [True, False])
def test_each_user_chooses_among_their_own_candidates(ranker, exclude):
    lists, users = (
        pd.concat([LOG[:200], LOG[:300].assign(item=LOG.item[::-1][:300].values)]),
        ["n3", "x", "n1"],
    )
    top = ranker.recommend(users, 2, candidates=lists, exclude_seen=exclude)
    each = [
        ranker.recommend(
            u, 2, candidates=lists.item[lists.user == u].tolist(), exclude_seen=exclude
        )
        for u in ("n3", "n1")
    ]
    assert len(top) > 1
    pd.testing.assert_frame_equal(top, pd.concat(each, ignore_index=True), atol=1e-5)


def test_a_stranger_scores_alike_everywhere(ranker):
    top = ranker.recommend("stranger", 3)
    assert top.score.min() > 0
    np.testing.assert_allclose(ranker.predict(top), top.score, atol=1e-5)
    np.testing.assert_allclose(ranker.explain(top).scores, top.score, atol=1e-5)


def test_an_ordinal_model_recommends_by_what_it_predicts(rng):
    model = fmjax.FMRegressor(rank=2, solver="gibbs", ordinal=True, epochs=10)
    top = model.fit(LOG, rng.integers(1, 6, 900)).recommend(["n1", "n2"], 3)
    np.testing.assert_allclose(model.predict(top), top.score)


def test_user_and_item_are_never_taken_by_position(rng):
    table = pd.DataFrame({"first": LOG.item, "second": LOG.user})
    model = fmjax.FMRegressor(rank=2, epochs=1).fit(table, rng.random(900))
    with pytest.raises(fmjax.InputError, match="user= and item="):
        model.recommend("n1")
    top = model.recommend("n1", 30, user="second", item="first")
    assert set(top["first"]) == set(LOG.item) - set(LOG.item[LOG.user == "n1"])


@pytest.mark.parametrize(
    "kind",
    [
        lambda n: n / 2,
        int,
        lambda n: datetime.date(2020, 1, n + 1),
        lambda n: n if n % 7 else f"sku{n}",
    ],
)
def test_ids_come_back_in_their_type(kind):
    items = [kind(int(name[1:])) for name in LOG.item]
    top = fmjax.FMRanker(rank=2).fit(LOG.assign(item=items)).recommend("n1", 3)
    assert len(top) == 3 and set(top.item) <= set(items)


def test_fold_in_keeps_weights_and_counts_what_it_cannot_use(rng, caplog):
    log = LOG.assign(plays=np.exp(2 * rng.normal(size=900)))
    model = fmjax.FMRanker(rank=4, weight="plays").fit(log).model_
    more = pd.concat([log.groupby("user").head(1), log[:2].assign(item="?")]).assign(plays=1e-6)
    folded = model.fold_in(more).fold_in(more)
    assert np.corrcoef(model.predict(LOG), folded.predict(LOG))[0, 1] > 0.97
    assert folded.unused_rows == {"unknown item": 2} and "could not use 2 rows" in caplog.text


def test_xlearn_counts_unknown_ids_in_the_norm(tmp_path):
    (tmp_path / "m").write_text("bias: 0.5\ni_0: 1\ni_1: -2\nv_0: 0.1 0.2\nv_1: 0.3 0.4\n")
    (tmp_path / "r.svm").write_text("1 0:1 1:2 7:2\n")
    model = fmjax.import_model(tmp_path / "m", "xlearn", link="identity", normalized=True)
    assert model.predict(tmp_path / "r.svm") == pytest.approx(0.5 - 3 / 3 + 2 * 0.11 / 81)


def test_an_export_tells_what_libfm_needs(command, rng):
    model = fmjax.FMRegressor(rank=1, epochs=1).fit(LOG, rng.random(900))
    model.save("m")
    said = command("export m --format libfm -o m.txt")
    assert "-task r -dim 1,1,2" in said and "the width is 120 features" in said
    again = fmjax.import_model("m.txt", "libfm", link="identity")
    np.testing.assert_allclose(
        again.predict(model.model_.encode(LOG).to_sparse()), model.predict(LOG), 1e-5
    )
    assert "plain text" in command("export m --format libfm -o m.txt.gz", fails=True)


def test_context_is_one_value_or_one_for_each_user(rng):
    table = LOG.assign(hour=rng.choice(["am", "pm"], 900))
    model = fmjax.FMRegressor(rank=2, epochs=3).fit(table, 3.0 * (table.hour == "am"))
    top = model.recommend(["n1", "n2"], 1, context={"hour": ["am", "pm"]})
    np.testing.assert_allclose(top.score, [3, 0], atol=0.3)
    with pytest.raises(fmjax.InputError, match="one for each user"):
        model.recommend("n1", context={"hour": ["am", "pm"]})
    with pytest.raises(fmjax.InputError, match="both in the context"):
        model.recommend("n1", context={"hour": "pm"}, candidates=table[["item", "hour"]])


@pytest.mark.parametrize(
    "model",
    [
        fmjax.FMRanker(rank=4, mix=0.5),
        fmjax.FMRegressor(2, epochs=1, user="user", item="item", min_count=8),
    ],
    ids=["ranker", "regressor"],
)
def test_one_user_gets_what_a_list_of_one_gets_also_as_arrays(model, monkeypatch):
    monkeypatch.setattr("fmjax.fitted.known_users.BLOCK", 16)
    log = LOG.assign(user=LOG.user.str[1:].astype(int))
    model.fit(log, *[np.arange(900) % 3 + 0.5] * isinstance(model, fmjax.FMRegressor))
    for user in [*range(0, 95, 4), "7", np.int32(8)]:
        for options in ({"k": 3}, {"k": 40}, {"exclude_seen": False}):
            expected = model.recommend([user], **options)
            found = model.recommend(user, **options)
            pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-6)
            arrays = model.recommend(user, as_frame=False, **options)
            assert all(type(array) is np.ndarray for array in arrays.values())
            pd.testing.assert_frame_equal(pd.DataFrame(arrays), found, check_dtype=False)
    assert model.model_.recommender()._known_users._blocks


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "nfm"}, {"model": "ffm"}, {"solver": "gibbs"}, {"executor": "xla"}],
    ids=str,
)
def test_candidates_with_one_context_score_as_whole_rows_do(options):
    items = pd.DataFrame({"item": LOG.item.unique(), "size": np.arange(30) ** 0.5})
    table = LOG.assign(tags=[["x", "y"], ["y"], ["z", "x"]] * 300, price=_rng.random(900))
    model = fmjax.FMRegressor(2, epochs=2, init_scale=0.1, side_tables={"item": items}, **options)
    model.fit(table, np.arange(900) % 3 + 0.5)
    request = {"USER": "n1", "item": ["n2", "new", None, "n2"], "tags": ["x", "y"], "price": 0.3}
    for more in ({}, {"price": np.arange(4) / 4}, {"size": 3.0}, {"item": []}):
        rows = pd.DataFrame(model.model_.broadcast(request | more))
        np.testing.assert_allclose(model.predict(request | more), model.predict(rows), 1e-5)


def test_many_candidates_of_a_ranker_score_as_each_does_alone():
    model = fmjax.FMRanker(rank=4, mix=0.5).fit(LOG)
    pairs = pd.DataFrame(
        {"user": np.repeat(["n1", "n2", "new"], 32), "item": [*LOG.item[:31], "x"] * 3}
    )
    apart = np.arange(96).reshape(3, 32).T.ravel()
    np.testing.assert_allclose(model.predict(pairs)[apart], model.predict(pairs.iloc[apart]), 1e-6)
