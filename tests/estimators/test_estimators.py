import pickle
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from planted import FEATURES, clicks, field_rows
from scipy import sparse
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator

import fmjax
from fmjax import FMClassifier, FMRegressor, InputError
from fmjax.data.examples import Examples
from fmjax.training.method import choose_method
from fmjax.training.problem import prepare

TRAIN, TEST = clicks(), clicks(seed=1)
X, NEW = TRAIN[FEATURES], TEST[FEATURES]


@pytest.fixture(scope="module")
def classifier():
    return FMClassifier().fit(X, TRAIN.clicked)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [FMClassifier, FMRegressor])
def test_scikit_learns_checks_pass(kind):
    skipped = [f"check_sample_weight_equivalence_on_{x}_data" for x in ("dense", "sparse")]
    results = check_estimator(
        kind(l2=1.0, epochs=5),
        expected_failed_checks=dict.fromkeys(skipped, "mini-batches differ"),
        on_fail=None,
    )
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_the_defaults_learn_an_interaction_beside_a_large_price(classifier):
    ideal = roc_auc_score(TEST.clicked, TEST.rating)  # the rating is the true score, with noise
    assert roc_auc_score(TEST.clicked, classifier.decision_function(NEW)) > ideal - 0.02
    assert FMRegressor().fit(X, TRAIN.rating).score(NEW, TEST.rating) > 0.98


def test_the_penalty_is_learnt_for_each_field(rng):
    frame = X.assign(noise=[f"n{i}" for i in rng.integers(0, 300, len(X))])
    model = FMRegressor().fit(frame, TRAIN.rating).model_
    factors = dict(
        zip([p.column for p in model.encoder.parts], model.record.progress.l2[1], strict=True)
    )
    assert factors["noise"] > 5 * factors["user"]


@pytest.mark.parametrize("labels", [[-1, 1], [1, 2], ["no", "yes"], [False, True]])
def test_any_two_labels_are_the_same_binary_task(labels, classifier):
    other = FMClassifier().fit(X, np.array(labels)[TRAIN.clicked])
    np.testing.assert_array_equal(other.predict_proba(NEW), classifier.predict_proba(NEW))
    assert other.predict(NEW).tolist() == [labels[i] for i in classifier.predict(NEW)]


def test_three_labels_are_three_classes(tmp_path):
    def grades(frame):
        return pd.cut(frame.rating, [-np.inf, 42, 58, np.inf], labels=["low", "mid", "high"])

    model = FMClassifier().fit(X, grades(TRAIN))
    assert model.executor_ == "fused" and model.score(NEW, grades(TEST)) > 0.85
    model.save(tmp_path / "m")
    loaded = fmjax.load(tmp_path / "m")
    assert loaded.classes_.tolist() == ["high", "low", "mid"]
    np.testing.assert_array_equal(loaded.predict_proba(NEW), model.predict_proba(NEW))


@pytest.mark.parametrize("x", [np.zeros((1000, 2)), sparse.csr_array((1000, 2))])
def test_a_bias_alone_predicts_the_share_of_positives(x):
    model = FMClassifier().fit(x, np.arange(1000) < 300)
    assert model.predict_proba(x[:1])[0, 1] == pytest.approx(0.3, abs=1e-4)


def test_an_empty_row_or_an_unmet_feature_scores_the_bias(rng):
    x = sparse.hstack([field_rows(rng, 200).to_sparse(), sparse.csr_array((200, 1))])
    model = FMRegressor().fit(x, rng.normal(size=200))
    rows = np.zeros((2, x.shape[1]))
    rows[1, -1] = 5
    np.testing.assert_allclose(
        model.predict(sparse.csr_array(rows)), model.model_.fm_params().w0, 1e-5
    )
    assert model.unseen(rows) == {"features": 1}


def test_weight_zero_leaves_a_row_out_of_everything(classifier):
    junk = pd.DataFrame({"user": [1], "item": ["new"], "price": [1e12], "clicked": [1]})
    frame, weight = pd.concat([junk, TRAIN]), np.append(0, np.ones(len(TRAIN)))
    model = FMClassifier().fit(frame[FEATURES], frame.clicked, weight)
    np.testing.assert_array_equal(model.predict_proba(NEW), classifier.predict_proba(NEW))


def test_a_validation_set_of_one_class_does_not_break_the_run():
    ones = TEST[TEST.clicked == 1]
    model = FMClassifier(monitor="auc").fit(X, TRAIN.clicked, eval_set=(ones, ones.clicked))
    assert model.validation_["metrics"]["auc"] is None and model.score(NEW, TEST.clicked) > 0.6


def test_held_out_rows_are_refitted_on():
    frame = X.assign(user=np.arange(len(X)) // 2)
    options = {"validation_fraction": 0.5, "epochs": 2}
    for refit, all_learnt in [("auto", True), (False, False)]:
        w = FMRegressor(refit=refit, **options).fit(frame, TRAIN.rating).model_.parameters().w
        assert (w.filter(like="user=") != 0).all() == all_learnt


def test_a_missing_target_and_a_huge_model_are_refused():
    for model in (FMClassifier(), FMRegressor()):
        with pytest.raises(InputError, match=r"row 7, column y: .*missing"):
            model.fit(X, TRAIN.clicked.where(TRAIN.index != 7))
        for features in (2 * 10**9, 3 * 10**9):
            with pytest.raises(InputError, match="hash"):
                model.fit(sparse.csr_array(([1, 1], [0, 9], [0, 1, 2]), (2, features)), [0, 1])


def test_pipelines_grid_search_and_pickle():
    fm = FMClassifier(optimizer=optax.adam(0.02), l2=1.0, epochs=8, early_stopping=False)
    search = GridSearchCV(make_pipeline(OneHotEncoder(), fm), {"fmclassifier__rank": [1, 4]}, cv=2)
    search.fit(X[["user", "item"]], TRAIN.clicked)
    again, new = pickle.loads(pickle.dumps(search)), NEW[["user", "item"]]
    assert search.best_params_ == {"fmclassifier__rank": 4}
    np.testing.assert_array_equal(again.predict_proba(new), search.predict_proba(new))


@pytest.mark.parametrize("min_count", [1, 3])
def test_growth_alone_changes_no_prediction(min_count):
    first = pd.concat([TRAIN[TRAIN.user < 106], TRAIN[TRAIN.user == 111][:2]])
    model = FMClassifier(min_count=min_count).fit(first[FEATURES], first.clicked)
    before, size = model.predict_proba(NEW), model.model_.encoder.features
    model.set_params(learning_rate=1e-30).partial_fit(X, TRAIN.clicked)
    assert model.model_.encoder.features > size
    np.testing.assert_allclose(model.predict_proba(NEW), before, atol=1e-6)


def test_partial_fit_learns_new_users_and_goes_on_alike_after_saving(tmp_path):
    old, later = TRAIN[TRAIN.user < 106], TEST[TEST.user >= 106]
    model = FMRegressor().fit(old[FEATURES], old.rating)
    before, state = model.score(later, later.rating), model.model_.record.progress.state
    model.save(tmp_path / "m")
    loaded = FMRegressor.load(tmp_path / "m")
    for each in [model, loaded] * 6:
        each.partial_fit(X, TRAIN.rating)
    assert before < 0.5 < 0.9 < model.score(later, later.rating)
    np.testing.assert_array_equal(model.predict(NEW), loaded.predict(NEW))
    [squares] = [name for name in state if name.endswith(".v")]
    assert (model.model_.record.progress.state[squares][0] > state[squares][0]).all()


def test_a_sparse_model_grows_with_a_wider_matrix(rng):
    x, y = field_rows(rng, 100).to_sparse(), rng.integers(0, 2, 100)
    model = FMClassifier().partial_fit(x[:, :30], y, classes=[0, 1]).partial_fit(x, y)
    assert model.n_features_in_ == 40 and model.model_.params.w[30:].all()


def test_a_loaded_model_scores_dicts_from_several_threads(classifier, tmp_path):
    classifier.save(tmp_path / "m")
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(fmjax.load(tmp_path / "m").predict_proba, NEW.to_dict("records")))
    np.testing.assert_array_equal(np.vstack(found), classifier.predict_proba(NEW))


def test_a_notebook_reaches_every_layer(classifier):
    model = classifier.model_
    ids, values = model.encode(NEW[:1]).padded()
    score = fmjax.score_sparse(model.params, ids[0], values[0])
    assert score == pytest.approx(classifier.decision_function(NEW[:1])[0], abs=1e-5)
    assert f"item={NEW.item[0]}" in model.parameters().index[ids[0]]


def test_the_encoder_never_sees_validation_rows():
    method = choose_method(*FMRegressor()._settings())
    held = Examples.of(NEW.assign(item="leak"), TEST.rating)
    names = prepare(Examples.of(X, TRAIN.rating), held, method).encoder.feature_names()
    assert "item=a" in names and "item=leak" not in names


def test_a_model_of_one_feature_leaves_no_trace_in_later_fits(rng):
    y = rng.integers(0, 2, 300)
    for x in (y, y + rng.normal(0, 0.1, 300)):
        frame = pd.DataFrame({"a": x})
        assert FMClassifier(rank=32).fit(frame, y).score(frame, y) == 1


def test_a_first_partial_fit_of_one_row_drops_no_column():
    model = FMClassifier().partial_fit(X[:1], TRAIN.clicked[:1], classes=[0, 1])
    assert sorted(model.model_.encoder.columns) == sorted(FEATURES)


def test_a_users_loss_gets_the_target_as_it_is(rng):
    counts = rng.poisson(np.where(X.item == "a", 20, 4))
    model = FMRegressor(loss=lambda s, y: jnp.exp(s) - y * s).fit(X[["item"]], counts)
    np.testing.assert_allclose(np.exp(model.predict({"item": ["a", "b"]})), [20, 4], 0.1)
    with pytest.raises(InputError, match="only gradients and parameters"):
        FMRegressor(optimizer=optax.contrib.reduce_on_plateau()).fit(X[["item"]], counts)


def test_a_header_of_numbers_is_never_scored_as_a_row(tmp_path, rng):
    path, ids = tmp_path / "rows.csv", pd.DataFrame(rng.integers(0, 4, (40, 3)))
    for names, extra in [([5, 2, 9], {}), ([0, 1, 2], {"y": 1}), ([0, 1, 2], {})]:
        X = ids.set_axis(names, axis=1)
        model = FMRegressor(2, epochs=1, early_stopping=False).fit(X, ids[0] + 0.5)
        X.assign(**extra).to_csv(path, index=False)
        if extra or names[0]:
            np.testing.assert_allclose(model.predict(path), model.predict(X))
    with pytest.raises(InputError, match=r"data\.header"):
        model.predict(path)
    with pytest.raises(InputError, match=r"data\.header"):
        fmjax.run({"data": {"train": str(path), "target": 2}})
    path.write_text("1,0,2,3.5\n3,3,1,0.5\n")  # data, whose first row happens to hold the names
    with pytest.raises(InputError, match=r"data\.header"):
        model.predict(path)


def test_lists_and_durations_score_alike_from_any_source(tmp_path, rng):
    ids = rng.integers(0, 9, 40)
    lists = {
        "numbers": [np.array([i, 99]) for i in ids],
        "words": [np.array([f"a {i}", "b"]) for i in ids],
    }
    frame = pd.DataFrame(lists | {"wait": pd.to_timedelta(rng.random(40) * 100, "h").round("s")})
    model = FMRegressor(2, epochs=1, early_stopping=False).fit(frame, ids)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.assign(wait=frame.wait.dt.total_seconds()).to_csv(tmp_path / "a.csv", index=False)
    arrow = pd.read_parquet(tmp_path / "a.parquet", dtype_backend="pyarrow")
    for X in (arrow, tmp_path / "a.csv", frame.to_dict("records")):
        np.testing.assert_allclose(model.predict(X), model.predict(frame), 1e-6)
