"""One contract for every model."""

from dataclasses import replace
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from planted import FEATURES, clicks, dense, field_rows, ragged_rows

import fmjax
from fmjax.data.crosses import with_crosses
from fmjax.models.interface import taking_fields
from fmjax.models.registry import MODELS

TRAIN, TEST = clicks(2000), clicks(500, seed=1)
FIELDS, RANK = 6, 3
NAMES = [name for name in MODELS if name != "auto"]


def layer(kernel, h):
    return h @ kernel / len(kernel) ** 0.5


def network(p, h):
    first, last = p.values()
    return layer(last["kernel"], np.maximum(layer(first["kernel"], h) + first["bias"], 0))[0]


def pair_vector(name, p, i, j, fields):
    v, f, g = p["v"], fields[i], fields[j]
    if name == "fmfm":
        return v[i] @ (p["m"][f, g] + p["m"][g, f].T) / 2 * v[j]
    if name == "ffm":
        return v[i, g] * v[j, f]
    return v[i] * v[j] * ((p["r"] + p["r"].T)[f, g] / 2 if name == "fwfm" else 1)


def compressed_interactions(net, x0):
    products, sums = [x0[i] * x0[j] for i in range(FIELDS) for j in range(i, FIELDS)], []
    for kernel in net["cin"]:
        maps = layer(kernel, np.transpose(products)).T
        products = [a * b for a in maps for b in x0]
        sums.extend(maps.sum(1))
    return layer(net["out"], np.array(sums))


def crossed(net, x0):
    xl = x0
    for cross in net["cross"]:
        xl = x0 * (layer(cross["w"], xl) + cross["b"]) + xl
    return layer(net["out"], xl)


def definition(name, p, x, fields):
    """Each model as its paper writes it, one pair at a time."""
    total, entries, net = p["w0"] + x @ p["w"], np.flatnonzero(x), p.get("net")
    if "v" not in p:
        return total
    pairs = [pair_vector(name, p, i, j, fields) * x[i] * x[j] for i, j in combinations(entries, 2)]
    pairs = np.reshape(pairs, (-1, RANK))
    if name == "afm":
        attention = np.exp([network(net["attention"], z) for z in pairs])
        return total + attention / attention.sum() @ pairs @ net["p"]
    for order in (3, 4) if name == "hofm" else ():
        for group in map(list, combinations(entries, order)):
            total += np.prod(p[f"v{order}"][group] * x[group, None], 0).sum()
    if net:
        wide = np.eye(FIELDS)[fields].T @ (x[:, None] * p["v"])
        total += network(net["MLP_0"], pairs.sum(0) if name == "nfm" else wide.ravel())
    if name == "xdeepfm":
        return total + compressed_interactions(net, wide)
    return total + (crossed(net, wide.ravel()) if name == "dcnv2" else pairs.sum())


def random_model(name, features, rng):
    model = fmjax.get_model(name, order=4, hidden=[5])
    params = model.init(jax.random.key(0), features, FIELDS, RANK)
    return model, jax.tree.map(lambda a: rng.normal(0, 0.3, a.shape).astype(np.float32), params)


def fielded_rows(rng, count):
    """Ragged, with several features of one field in a row."""
    return replace(ragged_rows(rng, count, 12), fields=rng.integers(0, FIELDS, 12, np.int32))


@pytest.mark.parametrize("name", NAMES)
def test_the_score_is_the_definition_with_any_padding(name, rng):
    rows = fielded_rows(rng, 8)
    model, params = random_model(name, rows.features, rng)
    named = params._asdict() if name == "fm" else params
    expected = [definition(name, named, x, rows.fields) for x in dense(rows)]
    for executor in ("auto", "xla"):  # XLA pads the rows
        found = fmjax.Scorer(params, model=model, executor=executor)(rows)
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_matches_finite_differences(name, rng):
    model, params = random_model(name, 4, rng)
    x, fields = rng.normal(size=4), np.array([0, 2, 2, 5])
    by_hand = model.grad and taking_fields(model.grad)
    assert fmjax.check_gradients(jax.jit(model.score), by_hand, params, x, fields, verbose=False)
    assert bool(by_hand) == (name in ("fm", "hofm", "ffm", "fwfm", "fmfm"))


@pytest.mark.parametrize(("name", "ragged"), [("ffm", False), ("ffm", True), ("hofm", True)])
def test_the_fused_step_equals_xla_and_threads_change_no_bit(name, ragged, rng):
    rows = fielded_rows(rng, 2000) if ragged else field_rows(rng, 2000)
    model, params = random_model(name, rows.features, rng)
    options = {"task": "binary", "l2": 1.0, "epochs": 1, "batch_size": 700, "model": model}
    options |= {"y": rng.integers(0, 2, 2000), "optimizer": optax.sgd(1e-3)}
    one, two, xla = (
        fmjax.train(params, rows, executor=executor, threads=threads, **options).params
        for executor, threads in [("fused", 1), ("fused", 2), ("xla", None)]
    )
    for key in params:
        np.testing.assert_array_equal(one[key], two[key])
        np.testing.assert_allclose(one[key], xla[key], atol=2e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_learns_a_planted_signal_and_survives_saving(name, tmp_path):
    model = fmjax.FMRegressor(model=name, rank=4, epochs=25, numbers="scaled")
    fit = model.fit(TRAIN[FEATURES], TRAIN.rating).score(TEST, TEST.rating)
    assert 0.1 < fit < 0.5 if name == "linear" else fit > 0.85
    model.save(tmp_path / "m")
    np.testing.assert_array_equal(fmjax.load(tmp_path / "m").predict(TEST), model.predict(TEST))


def test_only_a_third_order_model_learns_the_parity_of_three(rng):
    bits = rng.integers(0, 2, (1500, 3))
    x, y = pd.DataFrame(bits).map(["off", "on"].__getitem__), bits.sum(1) % 2
    assert fmjax.FMClassifier(model="hofm", rank=4).fit(x, y).score(x, y) == 1
    assert fmjax.FMClassifier(rank=4).fit(x, y).score(x, y) < 0.9


def test_crosses_give_each_pair_its_own_product(rng):
    rows = ragged_rows(rng, 6, 8)
    with_pairs = dense(with_crosses(rows, 2**16))
    for x, found in zip(dense(rows), with_pairs, strict=True):
        products = sorted(a * b for a, b in combinations(x[x != 0], 2))
        np.testing.assert_allclose(sorted(found[8:][found[8:] != 0]), products, 1e-6)
    np.testing.assert_array_equal(with_pairs[:, :8], dense(rows))


def test_poly2_trains_with_the_hinge_loss():
    model = fmjax.FMClassifier(model="poly2", loss="hinge").fit(TRAIN[FEATURES], TRAIN.clicked)
    assert model.score(TEST, TEST.clicked) > 0.72


def test_a_model_that_does_not_fit_says_so_before_training(rng):
    x, y = ragged_rows(rng, 50).to_sparse(), np.arange(50) % 2
    with pytest.raises(fmjax.InputError, match="ffm needs two fields"):
        fmjax.FMClassifier(model="ffm").fit(x, y)
    with pytest.raises(fmjax.InputError, match="takes the loss squared"):
        fmjax.FMRegressor(loss="hinge").fit(x, y)
    with pytest.raises(fmjax.InputError, match="no hand gradient"):
        fmjax.run("weather", model="linear", gradient="hand")
    with pytest.raises(fmjax.InputError, match="padding"):
        fmjax.make_model(own_init, lambda p, x, fields: p["v"].sum())


def own_init(key, features, fields, rank):
    return {"w0": jnp.zeros(()), "v": 0.1 * jax.random.normal(key, (features, rank))}


@pytest.mark.parametrize("pooled", [False, True])
def test_a_researchers_model_trains_saves_and_is_never_stale(pooled, tmp_path):
    cell = {"gain": lambda: 1.0}  # a helper that the researcher will edit

    def head(shared, sums):
        return shared["w0"] + cell["gain"]() * (jnp.sum(sums[0] ** 2) - sums[1]) / 2

    def score(p, x, fields):
        return head(p, (x @ p["v"], x**2 @ jnp.sum(p["v"] ** 2, 1)))

    pool = fmjax.Pool(lambda row: (row["v"], jnp.sum(row["v"] ** 2)), head)
    own = fmjax.make_model(own_init, pool=pool) if pooled else fmjax.make_model(own_init, score)
    options = {"rank": 4, "l2": 0.01, "early_stopping": False, "epochs": 10}
    model = fmjax.FMRegressor(
        model=own, loss=lambda s, y: (s - y) ** 2 / 200, learning_rate=1.0, **options
    )
    loss = -model.fit(TRAIN[FEATURES], TRAIN.rating).score(TEST, TEST.rating)
    assert loss == pytest.approx(np.mean((model.predict(TEST) - TEST.rating) ** 2) / 200, 1e-4)
    assert loss < 0.15 * TEST.rating.var() / 200
    assert model.executor_ == ("fused" if pooled else "xla")
    model.save(tmp_path / "m")
    with pytest.raises(fmjax.InputError, match="pass it as model="):
        fmjax.load(tmp_path / "m")
    assert (fmjax.load(tmp_path / "m", model=own).predict(TEST) == model.predict(TEST)).all()
    cell["gain"] = lambda: 0.0
    assert np.ptp(fmjax.load(tmp_path / "m", model=own).predict(TEST)) == 0
    assert model.fit(TRAIN[FEATURES], TRAIN.rating).history_[-1]["loss"] > 0.3


@pytest.mark.parametrize("rank", [2, 4, 20])
def test_an_ffms_blocks_are_updated_alike_in_any_grouping(rank, rng):
    rows, model = field_rows(rng, 200, dims=[4] * 7), fmjax.get_model("ffm", init_scale=0.3)
    given = model.init(jax.random.key(0), 28, 7, rank), rows, rng.integers(0, 2, 200)
    options = {"task": "binary", "model": model, "epochs": 1, "l2": 1.0}
    fused, xla = (fmjax.train(*given, executor=e, **options).params for e in ("fused", "xla"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), fused, xla)


def test_an_optimizer_with_a_rate_for_each_field_is_fused_too(rng):
    rates = np.linspace(0.01, 0.1, FIELDS, dtype=np.float32)[None, :, None]
    scaled = optax.stateless(lambda g, _: {**g, "v": g["v"] * rates})
    model, params = random_model("ffm", 40, rng)
    options = {"task": "binary", "model": model, "optimizer": optax.chain(scaled, optax.sgd(0.1))}
    given = params, field_rows(rng, 50), rng.integers(0, 2, 50)
    fused, xla = (fmjax.train(*given, executor=e, **options).params for e in ("fused", "xla"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), fused, xla)
