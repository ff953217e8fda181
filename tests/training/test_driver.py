"""What a fit reports is honest, and what it carries on is whole."""

import numpy as np
import optax
import pandas as pd
import pytest

import fmjax


@pytest.fixture
def x(rng):
    return pd.DataFrame({name: rng.choice(list("abcdefgh"), 2000) for name in "uv"})


@pytest.mark.parametrize("keys", [{}, {"validation_fraction": 0.2}])
def test_coin_flips_validate_as_coin_flips(rng, keys):
    def auc():
        x = pd.DataFrame(rng.integers(0, 100, (3000, 30))).add_prefix("c").map("v{}".format)
        model = fmjax.FMClassifier(rank=4, **keys).fit(x, rng.integers(0, 2, 3000))
        return model.validation_["metrics"]["auc"]

    assert np.mean([auc() for _ in range(6)]) < 0.525


def test_an_undefined_metric_says_why(x):
    found = fmjax.FMClassifier(rank=2, epochs=1).fit(x, x.u < "e").model_.evaluate(x, [True] * 2000)
    assert found["metrics"]["auc"] is None
    assert found["undefined"] == {"auc": "the rows hold only one class"}


@pytest.mark.parametrize("labels", [(-1, 1), (1, 2), ("no", "yes"), (False, True)])
def test_the_metrics_take_any_two_labels(labels):
    scores, y = np.array([-2.0, -1, 1, 2, 0.5, -3]), np.array([0, 0, 1, 1, 0, 0])
    for metric in (fmjax.metrics.auc, fmjax.metrics.log_loss, fmjax.metrics.accuracy):
        assert metric(scores, np.array(labels)[y]) == pytest.approx(metric(scores, y))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(1e9), optax.adam(optax.linear_schedule(0, 0.1, 4))),
        optax.noisy_sgd(1e-3, key=0),
    ],
)
def test_partial_fit_carries_on_any_optimizer_through_a_file(x, optimizer, tmp_path):
    model, y = fmjax.FMClassifier(rank=2, optimizer=optimizer, batch_size=2000, l2=0.0), x.u < "e"
    model.partial_fit(x, y).partial_fit(x, y).save(tmp_path / "m")
    loaded = fmjax.FMClassifier.load(tmp_path / "m")
    with pytest.raises(fmjax.InputError, match="pass it as optimizer="):
        loaded.partial_fit(x, y)
    loaded.set_params(optimizer=optimizer).partial_fit(x, y)
    np.testing.assert_allclose(
        loaded.decision_function(x), model.partial_fit(x, y).decision_function(x), atol=1e-6
    )
    assert model.partial_fit(x, y).partial_fit(x, y).partial_fit(x, y).score(x, y) > 0.95


@pytest.mark.parametrize("epochs", [1, 5])
def test_runaway_scores_are_an_error(x, rng, epochs):
    model = fmjax.FMRegressor(optimizer="sgd", learning_rate=1e3, batch_size=2000, epochs=epochs)
    with pytest.raises(fmjax.DivergenceError):
        model.set_params(early_stopping=False).fit(x, (x.u < "e") + rng.random(2000))
