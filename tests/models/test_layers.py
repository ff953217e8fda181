"""Dropout, batch norm, and the optimiser of dense layers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from planted import FEATURES, ROUNDING, clicks, field_rows

import fmjax
from fmjax.solvers.optimizers import Dense, named_optimizer

TRAIN = clicks(900)


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    keys, ones = jax.random.split(jax.random.key(0), 2000), jnp.ones(50)
    a, b = (
        np.asarray(jax.vmap(lambda key, n=n: fmjax.dropout(key, ones, 0.2, True, n))(keys))
        for n in (0, 1)
    )
    assert set(np.unique(a)) == {0, 1.25} and a.mean() == pytest.approx(1, abs=0.01)
    assert abs(np.corrcoef(np.hstack([a, b]).T) - np.eye(100)).max() < 0.1
    assert fmjax.dropout(keys[0], ones, 0.2, False) is ones


def normed_init(key, features, fields, rank):
    return {"v": 2 + jax.random.normal(key, (features, rank)), "norm": fmjax.BatchNorm.init(rank)}


def normed_score(p, x, fields, training, weight):
    return fmjax.batch_norm(p["norm"], x @ p["v"], weight, training).sum()


def test_batch_norm_uses_the_weighted_moments_of_its_batch_and_keeps_them(rng):
    model, rows = fmjax.make_model(normed_init, normed_score), field_rows(rng, 50)
    params, weight = model.init(jax.random.key(0), 40, 6, 3), rng.integers(0, 3, 50)
    init, step = fmjax.optax_solver(optax.sgd(0.0), lambda s, y: (s - y) ** 2, model=model)
    y = np.float32(rng.normal(size=50))
    state, loss = jax.jit(step)(init(params), fmjax.Batch(rows.ids, None, y, np.float32(weight)))

    sums = np.asarray(params["v"])[rows.ids].sum(1)
    centred = sums - np.average(sums, 0, weight)
    expected = np.sum(centred / np.average(centred**2, 0, weight) ** 0.5, 1)
    assert loss == pytest.approx(weight @ (expected - y) ** 2, 1e-4)
    np.testing.assert_allclose(fmjax.Scorer(state.params, model=model)(rows), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["nfm", "deepfm"])
def test_every_executor_drops_the_same_units_and_finds_the_same_moments(name, rng):
    model = fmjax.get_model(name, hidden=[5], init_scale=0.3, dropout=0.3, batch_norm=True)
    given = model.init(jax.random.key(0), 40, 6, 3), field_rows(rng, 1400), rng.integers(0, 2, 1400)
    options = {"task": "binary", "epochs": 1, "batch_size": 1024, "model": model}
    options["optimizer"] = optax.sgd(1e-3)
    ways = [{"executor": "fused", "threads": n} for n in (1, 2)] + [{"executor": "xla"}]
    ways += [{"devices": 4}] * (jax.device_count() >= 4 and name == "nfm")
    one, two, *others = (
        jax.tree.leaves(fmjax.train(*given, **options, **way).params) for way in ways
    )
    for other, tolerance in [(two, ROUNDING), *((other, 2e-4) for other in others)]:
        for a, b in zip(one, other, strict=True):
            np.testing.assert_allclose(a, b, tolerance, tolerance)


def test_classes_updates_and_saving_work_and_a_prediction_depends_only_on_its_row(tmp_path):
    x, y = TRAIN[FEATURES], np.digitize(TRAIN.rating, [45, 55])
    options = {"model": "deepfm", "dropout": 0.1, "batch_norm": True, "hidden": [8]}
    fmjax.FMClassifier(4, epochs=8, l2=1.0, **options).fit(x, y).save(tmp_path / "m")
    model = fmjax.FMClassifier.load(tmp_path / "m").partial_fit(x, y)
    assert model.score(x, y) > 0.8
    np.testing.assert_array_equal(model.predict_proba(x), model.predict_proba(x))
    np.testing.assert_allclose(model.predict_proba(x[5:6]), model.predict_proba(x)[5:6], atol=1e-5)


def test_a_model_for_a_field_array_with_a_key_trains_on_any_rows():
    def init(key, features, fields, rank):
        v = 0.3 * jax.random.normal(key, (features, rank))
        return {"w0": jnp.zeros(()), "v": v, "r": jnp.ones((fields, fields))}

    def score(p, x, fields, key, training):
        e = fmjax.dropout(key, p["v"], 0.01, training)
        return p["w0"] + jnp.sum(jnp.triu(e @ e.T * p["r"], 1))

    model = fmjax.FMRegressor(4, model=fmjax.make_model(init, score), l2=0.1, epochs=15)
    assert model.fit(TRAIN[FEATURES], TRAIN.rating).score(TRAIN, TRAIN.rating) > 0.9
    p, rows = model.model_.params, model.model_.encode(TRAIN[:1])  # the price has several entries
    (ids,), (x,) = rows.padded()
    e = np.eye(3)[rows.fields[ids]].T @ (x[:, None] * p["v"][ids])
    expected = p["w0"] + np.triu(e @ e.T * p["r"], 1).sum()
    assert fmjax.Scorer(p, model=model.model_.model)(rows)[0] == pytest.approx(expected, 1e-4)


def test_a_score_that_draws_in_prediction_is_refused():
    def noisy(p, x, fields, key, training):
        return jnp.sum(x @ p["v"]) + jax.random.normal(key)

    with pytest.raises(fmjax.InputError, match="depends on its key in prediction"):
        fmjax.make_model(normed_init, noisy)


def test_dense_layers_take_their_own_optimizer_and_decay(rng):
    model = fmjax.get_model("fwfm")
    params = model.init(jax.random.key(0), 5, 3, 2)
    grads = jax.tree.map(lambda a: np.float32(rng.normal(size=np.shape(a))), params)
    ours = named_optimizer("sgd", 0.5, dense=Dense(model, "adamw", 0.1, 0.3))
    labels = {"w0": "rest", "w": "rest", "v": "rest", "r": "dense"}
    theirs = {"rest": optax.sgd(0.5), "dense": optax.adamw(0.1, weight_decay=0.3)}
    a, b = (
        o.update(grads, o.init(params), params)[0] for o in (ours, optax.partition(theirs, labels))
    )
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-5), a, b)


def test_updates_of_one_row_leave_the_running_moments_alone():
    options = {"model": "nfm", "batch_norm": True, "epochs": 3, "l2": 1.0}
    model = fmjax.FMRegressor(4, **options).fit(TRAIN[FEATURES], TRAIN.rating)
    before = model.model_.params["net"]["BatchNorm"].moments
    model.partial_fit(TRAIN[FEATURES][:1], TRAIN.rating[:1])
    np.testing.assert_array_equal(model.model_.params["net"]["BatchNorm"].moments, before)


def test_a_score_that_indexes_fields_asks_for_them(rng):
    def init(key, features, fields, rank):
        return {"v": jax.random.normal(key, (features, rank))}

    model = fmjax.make_model(init, lambda p, x, fields: p["v"][0] @ p["v"][5], by_field=True)
    params, rows = model.init(jax.random.key(0), 40, 6, 3), field_rows(rng, 9, values=True)
    e = np.asarray(params["v"])[rows.ids] * rows.values[..., None]
    expected = np.sum(e[:, 0] * e[:, 5], 1)
    np.testing.assert_allclose(fmjax.Scorer(params, model=model)(rows), expected, atol=1e-5)
