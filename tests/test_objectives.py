"""Each loss finds what it should, and everything afterwards uses the loss that was trained."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fmjax

_rng = np.random.default_rng(0)
X = pd.DataFrame({name: _rng.choice(list("abcd"), 6000) for name in ("user", "item")})
X["log_days"] = _rng.normal(size=len(X))
RATE = np.where(X.user < "c", 4.0, 1.0)
COUNTS = _rng.poisson(RATE * np.exp(X.log_days))
IDS = X[["user", "item"]]
GAMMA = fmjax.make_loss(lambda s, y: s + y * jnp.exp(-s), link=jnp.exp, name="gamma")


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5)])
def test_a_rate_is_found_under_exposure(loss, power):
    model = fmjax.FMRegressor(rank=2, loss=loss, offset="log_days").fit(X, COUNTS)
    predicted = model.predict(X)
    assert model.executor_ == "fused"
    np.testing.assert_allclose(predicted, RATE * np.exp(X.log_days), 0.15)
    days = np.exp(X.log_days)  # the best constant is one rate for all
    flat = days * np.sum(COUNTS * days ** (1 - power)) / np.sum(days ** (2 - power))
    ours, base = (metrics.mean_tweedie_deviance(COUNTS, p, power=power) for p in (predicted, flat))
    assert model.score(X, COUNTS) == pytest.approx(1 - ours / base, 1e-3)
    found = model.model_.evaluate(X, COUNTS)["metrics"]
    assert 2 * found["loss"] == pytest.approx(
        metrics.mean_tweedie_deviance(COUNTS, predicted, power=power), 1e-4
    )
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(COUNTS, predicted), 1e-4)
    np.testing.assert_allclose(model.explain(X[:9]).scores, np.log(predicted[:9]), atol=1e-4)
    found = model.explain(X[:9])
    np.testing.assert_allclose(found.base + found.values.sum(axis=1), found.scores)
    assert found.plot().axes and found.plot(0).axes
    top = model.recommend("a", 3, context={"log_days": 1.0}, exclude_seen=False)
    np.testing.assert_allclose(top.score, model.predict(top), 1e-5)


def test_an_offset_streams_as_it_fits_in_memory(command):
    X.assign(n=COUNTS).to_csv("t.csv", index=False)
    for stream in ("true", "false"):
        command(
            f"fit t.csv --target n loss=poisson offset=log_days stream={stream}", "--out", stream
        )
        command(f"predict {stream} t.csv -o p.csv")
        np.testing.assert_allclose(pd.read_csv("p.csv").prediction, RATE * np.exp(X.log_days), 0.15)


def test_a_quantile_and_a_robust_mean_are_found(rng):
    y = 1000 * (RATE + rng.normal(size=len(X)))
    model = fmjax.FMRegressor(rank=2, loss="quantile", loss_options={"quantile": 0.9}).fit(IDS, y)
    assert np.mean(y < model.predict(IDS)) == pytest.approx(0.9, abs=0.015)
    assert model.score(IDS, y) == pytest.approx(
        metrics.d2_pinball_score(y, model.predict(IDS), alpha=0.9), 1e-3
    )
    y[::100] = 1e9
    robust = fmjax.FMRegressor(rank=2, loss="huber").fit(IDS, y)
    np.testing.assert_allclose(robust.predict(IDS), 1000 * RATE, atol=250)
    assert model.executor_ == robust.executor_ == "fused"


def test_the_focal_loss_gives_calibrated_probabilities(rng):
    model = fmjax.FMClassifier(rank=2, loss="focal").fit(IDS, rng.random(len(X)) < RATE / 20)
    np.testing.assert_allclose(model.predict_proba(IDS)[:, 1], RATE / 20, atol=0.05)
    assert model.executor_ == "fused"


def test_a_target_that_the_loss_cannot_take_is_refused():
    with pytest.raises(fmjax.InputError, match="-1 is below 0"):
        fmjax.FMRegressor(loss="poisson").fit(IDS, COUNTS - 1)


def test_a_saved_objective_is_used_or_asked_for(tmp_path):
    model, y = fmjax.FMRegressor(rank=2, loss=GAMMA, epochs=3), RATE * 10
    model.fit(IDS, y).save(tmp_path / "m")
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(IDS), y, 0.1)
    with pytest.raises(fmjax.InputError, match="pass it as loss="):
        fmjax.load(tmp_path / "m").predict(IDS)
    with pytest.raises(fmjax.InputError, match="trained with the loss custom:gamma"):
        fmjax.load(tmp_path / "m", loss=fmjax.losses.squared)
    loaded = fmjax.FMRegressor.load(tmp_path / "m", loss=GAMMA).partial_fit(IDS, y)
    np.testing.assert_allclose(loaded.predict(IDS), y, 0.1)
    loaded.fold_in(pd.DataFrame({"user": "new", "item": list("abcd") * 200, "y": 100.0}))
    assert loaded.predict({"user": "new", "item": "a"}) == pytest.approx(100, 0.1)


def test_a_bare_function_reports_its_own_loss_and_is_asked_for_again(command):
    IDS.assign(y=RATE).to_csv("t.csv", index=False)
    config = {
        "data": {"train": "t.csv", "target": "y", "task": "regression"},
        "train": {"epochs": 2},
    }
    runs = [fmjax.run(config, loss=lambda s, y, p=p: abs(s - y) ** p, out=f"r{p}") for p in (1, 2)]
    assert list(runs[0].metrics["validation"]) == ["loss"]
    assert fmjax.compare(runs).n.tolist() == fmjax.compare("r1", "r2").n.tolist() == [1, 1]
    assert "pass it as loss=" in command("run r1/config.toml", fails=True)


PLUGIN = """
import jax, jax.numpy as jnp, numpy as np, fmjax

def scaled(gain=1.0):
    init = lambda key, n, fields, k: {"w0": jnp.zeros(()), "w": jnp.zeros(n)}
    return fmjax.make_model(init, lambda p, x, fields: p["w0"] + gain * p["w"] @ x)

fmjax.register("scaled", scaled)
fmjax.register("power", lambda score, y, p=2.0: abs(score - y) ** p)
within = lambda p, y, weight=None, by=1.0: np.mean(abs(p - y) < by)
fmjax.register("within", within, higher_is_better=True)
"""
SWEEP = """
data = {train = "t.csv", target = "y", task = "regression"}
train = {epochs = 3, loss = "power", l2 = 1.0, metric_options = {by = 0.2}}
sweep.metric = "within"
sweep.space = {name = ["scaled", "linear"], "model.options.gain" = [0.0, 1.0]}
"""


def test_a_plugin_names_code_whose_settings_are_swept(command):
    IDS.assign(y=RATE).to_csv("t.csv", index=False)
    Path("mine.py").write_text(PLUGIN), Path("s.toml").write_text(SWEEP)
    assert "--plugin" in command("fit t.csv --target y loss=power", fails=True)
    command("sweep s.toml --plugin mine.py --out s")
    table = fmjax.compare("s")
    assert table["model.name"].tolist() == ["scaled", "scaled", "linear"]
    assert table.validation_within_mean.tolist() == [0, 1, 1]
    assert fmjax.load("s/best").config.model.options == {"gain": 1.0}
    Path("mine.py").write_text(PLUGIN.replace("gain * p", "2 * gain * p"))
    assert "other code" in command("sweep s.toml --plugin mine.py --out s", fails=True)
    Path("mine.py").write_text("\n1 / 0")
    assert "mine.py:2: ZeroDivisionError" in command(
        "predict s/best t.csv --plugin mine.py", fails=True
    )


def test_different_losses_are_compared_by_a_common_metric(command):
    IDS.assign(y=COUNTS).to_csv("t.csv", index=False)
    config = {"data": {"train": "t.csv", "target": "y"}, "train": {"epochs": 2}}
    space = {"loss": ["poisson", "huber"]}
    assert fmjax.sweep(config, space=space, rank=2).metric == "rmse"
    with pytest.raises(fmjax.InputError, match="different losses"):
        fmjax.sweep(config, space=space, metric="loss")


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_an_offset_may_explain_nearly_all_of_the_target(loss, rng):
    table = IDS.assign(last_year=1e4 * X.log_days)
    y = table.last_year + RATE + rng.normal(0, 0.3, len(X))
    model = fmjax.FMRegressor(rank=2, loss=loss, offset="last_year").fit(table, y)
    np.testing.assert_allclose(model.predict(table) - table.last_year, RATE, atol=0.1)


def test_other_code_or_settings_under_the_same_name_are_refused(tmp_path):
    model = fmjax.FMRegressor(rank=2, loss=GAMMA, epochs=1).fit(IDS, RATE)
    model.save(tmp_path / "m")
    unlinked = fmjax.make_loss(GAMMA.function, name="gamma")
    with pytest.raises(fmjax.InputError, match="not the one that the model was trained with"):
        fmjax.load(tmp_path / "m", loss=unlinked)
    with pytest.raises(fmjax.InputError, match="not the one that the model was trained with"):
        model.set_params(loss=unlinked).partial_fit(IDS, RATE)
    with pytest.raises(fmjax.InputError, match=r"fixes the .model. table"):
        model.set_params(loss=GAMMA, rank=3).partial_fit(IDS, RATE)
    model.set_params(loss="quantile").fit(IDS, RATE).set_params(loss_options={"quantile": 0.1})
    with pytest.raises(fmjax.InputError, match="loss_options"):
        model.partial_fit(IDS, RATE)


def test_a_bad_setting_or_metric_is_one_line(command):
    IDS.assign(y=COUNTS).to_csv("t.csv", index=False)
    line = "fit t.csv --target y loss=quantile"
    assert "must be a number" in command(line, "loss_options.quantile=0.1,0.9", fails=True)
    fmjax.register("each", lambda p, y, weight=None: p - y)
    assert "the metric each gave no number" in command(line, "metrics=each", fails=True)


def test_an_error_in_a_plugins_loss_names_its_line(command):
    IDS.assign(y=COUNTS).to_csv("t.csv", index=False)
    Path("mine.py").write_text(
        "import fmjax\nfmjax.register('l', lambda s, y: s or y, kind='loss')"
    )
    assert "mine.py:2: Tracer" in command(
        "fit t.csv --target y --plugin mine.py loss=l", fails=True
    )
