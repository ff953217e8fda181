import io
from itertools import combinations, product
from math import factorial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from planted import FEATURES, clicks
from sklearn.metrics import ndcg_score

import fmjax
from fmjax import FMClassifier, FMRanker, FMRegressor, InputError, metrics
from fmjax.config import DataConfig
from fmjax.data.splits import held_out
from fmjax.io.frames import as_table
from fmjax.kernels.topk import top_k

ITEMS = pd.DataFrame({"item": range(66), "genre": [f"g{i % 3}" for i in range(66)]})


def tastes(seed):
    """User u takes the items of genre u % 3; at night, of genre 0. Items 60 up are never taken."""
    rng = np.random.default_rng(seed)
    user, night = rng.integers(0, 45, 700), rng.random(700) < 0.3
    item = 3 * rng.integers(0, 20, 700) + user * ~night % 3
    return pd.DataFrame({"user": user, "item": item, "when": np.where(night, "night", "day")})


TRAIN, TEST = tastes(0), tastes(1)
DAYS = TRAIN[TRAIN.when == "day"][["user", "item"]]


@pytest.fixture(scope="module")
def ranker():
    return FMRanker(context="when", side_tables={"item": ITEMS}, rank=4).fit(TRAIN)


def test_top_k_equals_sorting_the_whole_product(rng):
    queries, items = rng.integers(-3, 4, (400, 5)), rng.integers(-3, 4, (1100, 5))  # with many ties
    skipped = np.sort(rng.permuted(np.tile(np.arange(1100), (400, 1)), axis=1)[:, :300])
    scores = np.float32(queries @ items.T)
    np.put_along_axis(scores, skipped, -np.inf, 1)
    best, found = top_k(queries, items, 7, (np.arange(401) * 300, np.int32(skipped.ravel())), 2)
    np.testing.assert_array_equal(best, np.argsort(-scores, 1, kind="stable")[:, :7])
    np.testing.assert_array_equal(found, np.take_along_axis(scores, best, 1))


@pytest.mark.parametrize("loss", ["als", "softmax", "bpr"])
def test_each_loss_learns_tastes_and_folds_in_a_new_user(loss, tmp_path):
    model = FMRanker(loss=loss, rank=4).fit(DAYS)
    found = model.recommend(range(45), 3)
    assert list(found) == ["user", "item", "score"] and found.item.dtype == int
    assert np.mean(found.item % 3 == found.user % 3) > 0.9 and found.merge(DAYS).empty
    assert (model.similar_items([4], 5).similar % 3 == 1).all()
    model.fold_in(pd.DataFrame({"user": 99, "item": [2, 5, 8]})).save(tmp_path / "m")
    loaded = fmjax.load(tmp_path / "m")
    new = loaded.recommend(99, 5)
    assert (new.item % 3 == 2).all() and not {2, 5, 8} & set(new.item)
    pd.testing.assert_frame_equal(loaded.recommend(range(45), 3), found)


def test_context_is_needed_and_an_item_with_only_features_is_ranked(ranker):
    with pytest.raises(InputError, match="uses the column when"):
        ranker.recommend([0])
    for when, own in [("day", 1), ("night", 0)]:
        found = ranker.recommend(range(45), 2, context={"when": when}, candidates=range(60, 66))
        assert np.mean(found.item % 3 == found.user * own % 3) > 0.7
    assert len(ranker.recommend([0], 99, context={"when": "day"}, exclude_seen=False)) == 66


def test_an_unknown_user_gets_the_popular_items():
    table = pd.concat([DAYS, pd.DataFrame({"user": range(45), "item": 7})])
    for loss in ("als", "softmax"):
        assert FMRanker(loss=loss, rank=4).fit(table).recommend("nobody", 1).item[0] == 7


@pytest.mark.parametrize("solver", ["optax", "gibbs"])
def test_any_fm_recommends_what_scoring_every_item_would(solver):
    train = clicks(60)
    model = FMRegressor(3, solver=solver, epochs=12).fit(train[FEATURES], train.rating)
    every = pd.DataFrame(product([100, 105], "abcdefgh", [900.0]), columns=FEATURES)
    every["score"] = model.predict(every)
    unseen = every[
        ~every.set_index(["user", "item"]).index.isin(train.set_index(["user", "item"]).index)
    ]
    expected = (
        unseen.sort_values(["user", "score"], ascending=[True, False]).groupby("user").head(2)
    )
    found = model.recommend([100, 105], 2, context={"price": 900.0})
    assert found.item.tolist() == expected.item.tolist()
    np.testing.assert_allclose(found.score, expected.score, 1e-5)
    finder = model.model_.recommender()
    products = finder.query_vectors([100, 105], {"price": 900.0}) @ finder.item_vectors()[1].T
    np.testing.assert_allclose(products.ravel(), every.score, 1e-4)
    priced = model.recommend(100, 8, candidates=every[:8][["item", "price"]], exclude_seen=train)
    assert priced.item.tolist()[:2] == found.item.tolist()[:2]


def test_a_regressor_folds_in_a_user_from_their_ratings():
    train = clicks()
    old, new = train[train.user != 103], train[train.user == 103]
    model = FMRegressor(4).fit(old[FEATURES], old.rating.rename("y"))
    before = model.predict(old)
    model.fold_in(new[:40].rename(columns={"rating": "y"}))
    assert model.score(new[40:], new.rating[40:]) > 0.9
    np.testing.assert_array_equal(model.predict(old), before)


def test_the_metrics_match_their_definitions():
    found = metrics.ranking([[0, 1, 0, 1], [0, 0, 0, 0]], [3, 1])
    ndcg = ndcg_score([[0, 1, 0, 1, 1]], [[5, 4, 3, 2, 1]], k=4)
    expected = {"ndcg": ndcg, "recall": 2 / 3, "precision": 1 / 2, "map": 1 / 3, "mrr": 1 / 2}
    expected["hit_rate"] = 1
    assert found == pytest.approx({name: value / 2 for name, value in expected.items()})


def test_leave_last_out_takes_the_later_row_of_a_tie_and_no_only_row():
    table = as_table({"user": list("aaabcc"), "t": [5, 9, 9, 1, 7, 2]})
    mask = held_out(table, 0, DataConfig(split="last", user="user", time="t"), 0)
    assert np.flatnonzero(mask).tolist() == [2, 4]


def test_a_ranking_config_and_the_command(command):
    TRAIN.merge(ITEMS).assign(liked=["yes"] * 690 + ["no"] * 10, note="x").to_csv(
        "log.csv", index=False
    )
    options = "task=ranking split=last context=when item_features=genre label=liked rank=4"
    printed = command(f"fit log.csv {options} validation_fraction=0.1 --out run")
    assert "not named as context" in printed and "popularity baseline" in printed
    TEST.to_csv("test.csv", index=False)
    found = fmjax.load("run").evaluate("test.csv")
    assert found["metrics"]["ndcg"] > 1.5 * found["baseline"]["ndcg"]
    lists = pd.read_csv(io.StringIO(command("recommend run -k 2 --context when=day")))
    assert list(lists) == ["user", "when", "item", "score"] and len(lists) == 90
    assert command("recommend run --vectors").startswith("item,v0,")
    assert "it is context" in command("fit log.csv task=ranking user_features=when", fails=True)


@pytest.mark.parametrize("solver", ["optax", "gibbs"])
def test_shapley_values_equal_brute_force_enumeration(solver):
    train = clicks(9).assign(tags=["a|b", "b", "a|c"] * 3, price=[1, 2, 4, 8, 9, np.nan, 3, 5, 7.5])
    columns = ["item", "price", "tags"]
    options = {"solver": solver, "epochs": 20, "init_scale": 0.3} | (
        {} if solver == "gibbs" else {"l2": 0.1}
    )
    model, row = FMRegressor(3, **options).fit(train[columns], train.rating), train.iloc[4]

    def worth(known):
        choices = [[row[c]] if c in known else train[c] for c in columns]
        return model.predict(pd.DataFrame(product(*choices), columns=columns)).mean()

    def shapley(c):
        rest = [other for other in columns if other != c]
        subsets = [s for n in range(3) for s in combinations(rest, n)]
        return sum(
            factorial(len(s)) * factorial(2 - len(s)) / 6 * (worth([*s, c]) - worth(s))
            for s in subsets
        )

    found = model.explain(train)
    assert found.base == pytest.approx(worth([]), 1e-5)
    np.testing.assert_allclose(found.values.loc[4, columns], list(map(shapley, columns)), atol=1e-3)
    np.testing.assert_allclose(
        found.base + found.values.sum(axis=1), model.predict(train), atol=1e-4
    )
    a, b, value = found.pairs(4).iloc[0]
    assert value == pytest.approx(worth([a, b]) - worth([a]) - worth([b]) + worth([]), abs=1e-3)


def test_the_explain_command_gives_tables_and_plots(command):
    train = clicks().rename(columns={"price": "$price$"})
    train.to_csv("train.csv", index=False)
    FMClassifier().fit(train.iloc[:, :3], train.clicked).save("m")
    values = pd.read_csv(io.StringIO(command("explain m train.csv --plot all.png")))
    np.testing.assert_allclose(
        values.iloc[:, :4].sum(axis=1), fmjax.load("m").decision_function(train), atol=1e-4
    )
    pairs = pd.read_csv(
        io.StringIO(command("explain m train.csv --table interactions")), index_col=0
    )
    assert set(pairs.stack().idxmax()) == {"user", "item"}
    command("explain m train.csv --table importance --row 3 --plot row.svg")
    assert Path("all.png").stat().st_size and "$price$" in Path("row.svg").read_text()


def test_one_class_of_several_is_explained():
    train = clicks(300)
    model = FMClassifier(2, epochs=3).fit(train[FEATURES], np.digitize(train.rating, [45, 55]))
    np.testing.assert_allclose(
        model.explain(train, label=2).scores, model.decision_function(train)[:, 2], atol=1e-5
    )
    with pytest.raises(InputError, match="name the class"):
        model.explain(train)


def test_a_new_candidate_is_scored_from_the_features_that_it_comes_with(ranker):
    new, options = (
        pd.DataFrame({"item": [900, 901, 902], "genre": ["g0", "g1", "g2"]}),
        {"context": {"when": "day"}},
    )
    found = ranker.recommend(range(6), 3, candidates=new, **options)
    np.testing.assert_allclose(
        found.score, ranker.recommend(range(6), 3, candidates=[60, 61, 62], **options).score
    )


@pytest.mark.parametrize("loss", ["als", "softmax"])
def test_folding_in_again_adds_to_a_users_history(loss):
    model = FMRanker(loss=loss, rank=4).fit(DAYS).model_
    steps = model.fold_in({"user": [99], "item": [9999]})
    pd.testing.assert_frame_equal(steps.recommend(99), model.recommend(99))
    for items in ([2], [5, 8]):
        steps = steps.fold_in(pd.DataFrame({"user": 99, "item": items}))
    at_once = model.fold_in(pd.DataFrame({"user": 99, "item": [2, 5, 8]}))
    np.testing.assert_allclose(steps.recommend(99).score, at_once.recommend(99).score, atol=0.02)


def test_a_file_of_ids_needs_no_header(tmp_path):
    model = FMRanker(rank=2).fit(DAYS.assign(user="u" + DAYS.user.astype(str)))
    for text in ("u1\nu2\n", "user\nu1\nu2\n"):
        (tmp_path / "ids").write_text(text)
        assert model.recommend(tmp_path / "ids", 1).user.tolist() == ["u1", "u2"]


def test_a_rankers_lists_predictions_and_explanations_agree(ranker):
    found = ranker.recommend([3, 4], 70, context={"when": "day"})
    np.testing.assert_allclose(ranker.predict(found), found.score, atol=1e-5)
    np.testing.assert_allclose(ranker.explain(found).scores, found.score, atol=1e-4)
    assert ranker.explain(found).interactions().loc["item", "genre"] == 0


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(6) + 2**60,
        np.arange(6, dtype=np.uint64) + 2**63,
        np.arange(6, dtype=np.float32) / 10,
        pd.date_range("2024-01-01", periods=6),
    ],
    ids=lambda ids: str(ids.dtype),
)
def test_an_id_of_any_type_is_known_alone_and_in_a_list(ids, rng):
    table = pd.DataFrame({"user": rng.integers(0, 9, 60), "item": ids[np.arange(60) % 6]})
    model = FMRanker(rank=3, threads=1).fit(table)
    whole = model.recommend(1, exclude_seen=False)
    listed = model.recommend(1, candidates=list(ids), exclude_seen=False)
    np.testing.assert_allclose(listed.score, whole.score, atol=1e-6)
    assert len(model.similar_items(ids[1], 2)) == 2
    assert ids.dtype.kind not in "iu" or sorted(whole.item) == ids.tolist()
    with pytest.raises(InputError, match="exclude_seen is"):
        model.recommend(1, exclude_seen=[3, 4])
