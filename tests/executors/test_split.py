"""The split step, against the XLA step."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from planted import FEATURES, ROUNDING, clicks, field_rows, ragged_rows

import fmjax
from fmjax.executors import choice, split
from fmjax.kernels import layout, step


def attention(p, x, fields):
    """It sorts, which no kernel can, and divides by each vector's norm."""
    unit = p["v"] / jnp.linalg.norm(p["v"], axis=1, keepdims=True)
    return p["w0"] + jnp.sort(x @ (unit * p["gain"][fields]))[-1]


def attention_init(key, features, fields, rank):
    v = jax.random.normal(key, (features, rank))
    return {"w0": jnp.zeros(()), "v": v, "gain": jnp.ones((fields, rank))}


def model_named(name):
    if name == "own":
        # The true fields must reach it even if it does not say that it uses them.
        return replace(fmjax.make_model(attention_init, attention), uses_fields=False)
    return fmjax.get_model(name, hidden=[5], init_scale=0.3)


def rows_of(kind, rng, count=300):
    if kind == "ragged":
        return replace(ragged_rows(rng, count, 36), fields=rng.integers(0, 6, 36, np.int32))
    return field_rows(rng, count, values=kind == "valued")


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(split, "GROUP", 32)
    monkeypatch.setattr(step, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(layout, "RAGGED_ENTRIES_PER_PART", 2)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nfm", "ragged"),
        ("fwfm", "ones"),
        ("fwfm", "ragged"),
        ("deepfm", "valued"),
        ("fmfm", "ones"),
        ("afm", "valued"),
        ("xdeepfm", "ones"),
        ("dcnv2", "ragged"),
        ("own", "ragged"),
    ],
)
def test_it_takes_the_steps_of_xla_and_threads_change_no_bit(name, kind, small_groups, rng):
    rows, model = rows_of(kind, rng), model_named(name)
    params = model.init(jax.random.key(0), rows.features, 6, 3)
    # Off the kink of a ReLU, where rounding decides the gradient.
    params = jax.tree.map(lambda a: np.float32(a + rng.normal(0, 0.1, a.shape)), params)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, 9), eps=1e-3)
    options = {"task": "binary", "l2": 1.0, "epochs": 2, "batch_size": 90, "model": model}
    options |= {"y": rng.integers(0, 2, 300), "weight": rng.integers(0, 9, 300)}
    one, two, xla = (
        fmjax.train(params, rows, optimizer=optimizer, executor=executor, threads=n, **options)
        for executor, n in [("fused", 1), ("fused", 2), ("xla", None)]
    )
    assert two.reason == "row updates on 2 threads, and the model's head on XLA"
    assert one.history[1]["loss"] == pytest.approx(xla.history[1]["loss"], 1e-4)
    for a, b, c in zip(*(jax.tree.leaves(r.state[:2]) for r in (one, two, xla)), strict=True):
        np.testing.assert_allclose(a, b, 0, ROUNDING)
        np.testing.assert_allclose(a, c, 1e-3, 1e-4)


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (fmjax.FMClassifier, {"model": "ffm"}),
        (fmjax.FMRegressor, {"model": "nfm", "loss": "poisson", "offset": "exposure"}),
    ],
)
def test_it_serves_classes_offsets_early_stopping_and_updates(estimator, options, monkeypatch):
    monkeypatch.setattr(choice, "SPLIT_ENTRIES", 0)
    frame = clicks(900).assign(exposure=np.linspace(0, 1, 900))
    x = frame[FEATURES + ["exposure"] * ("offset" in options)]
    y = np.digitize(frame.rating, [45, 55])
    fused, xla = (
        estimator(2, epochs=3, batch_size=200, executor=executor, **options).fit(x, y)
        for executor in ("auto", "xla")
    )
    assert fused.executor_ == "fused"
    scores = (model.partial_fit(x, y).model_.decision_function(x) for model in (fused, xla))
    np.testing.assert_allclose(*scores, atol=2e-3)


def test_an_error_in_one_threads_head_stops_the_others(small_groups, monkeypatch, rng):
    run_head = split.SplitStep._run_head

    def failing(self, earlier, batch, group):
        return run_head(self, earlier, batch, group) if group != 1 else 1 / 0

    monkeypatch.setattr(split.SplitStep, "_run_head", failing)
    rows, model = rows_of("ones", rng), model_named("fwfm")
    options = {"task": "binary", "batch_size": 90, "model": model, "executor": "fused"}
    with pytest.raises(ZeroDivisionError):
        fmjax.train(
            model.init(jax.random.key(0), 40, 6, 3), rows, [0, 1] * 150, threads=2, **options
        )


def test_a_row_update_that_reads_a_shared_array_is_not_split(rng):
    scaled = optax.stateless(lambda g, p: {**g, "v": g["v"] * p["r"][0, 0]})
    rows, model = rows_of("ones", rng), model_named("fwfm")
    options = {"task": "binary", "model": model, "optimizer": optax.chain(scaled, optax.sgd(0.1))}
    params = model.init(jax.random.key(0), 40, 6, 3)
    with pytest.raises(fmjax.InputError, match="cannot run this"):
        fmjax.train(params, rows, [0, 1] * 150, executor="fused", **options)
