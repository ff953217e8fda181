"""The XLA paths on JAX's default device, within a tolerance of the CPU kernels."""

import jax
import numpy as np
import pytest
from planted import FEATURES, clicks, field_rows, random_params

import fmjax
from fmjax.executors import choice, sweeps


def test_training_and_scoring_match_the_cpu_kernels(rng):
    rows, y = field_rows(rng, 3000, values=True), rng.integers(0, 2, 3000)
    params, options = random_params(rng, 40, 16, 0.1), {"task": "binary", "epochs": 2, "l2": 1.0}
    on_cpu = fmjax.train(params, rows, y, executor="fused", **options).params
    result = fmjax.train(params, rows, y, executor="xla", devices="all", **options)
    found = fmjax.Scorer(result.params, executor="xla")(rows)
    np.testing.assert_allclose(found, fmjax.Scorer(on_cpu, executor="fused")(rows), atol=2e-3)


def test_a_sweep_matches_the_cpu_kernels(rng):
    rows, y = field_rows(rng, 3000), rng.normal(size=3000)
    params, (init, step) = random_params(rng, 40, 4), fmjax.als_solver()
    on_cpu, on_device = (fmjax.sweep_data(rows, y, executor=e) for e in ("fused", "xla"))
    found = jax.jit(step)(init(params, on_device), on_device)[0].scores
    np.testing.assert_allclose(found, step(init(params, on_cpu), on_cpu)[0].scores, atol=2e-3)


@pytest.mark.parametrize("options", [{}, {"model": "ffm"}, {"solver": "als"}], ids=str)
def test_an_accelerator_is_used_once_the_data_is_large(options, monkeypatch):
    frame = clicks(600)

    def fitted():
        model = fmjax.FMRegressor(4, epochs=3, early_stopping=False, **options)
        return model.fit(frame[FEATURES], frame.rating)

    for module in (choice, sweeps):
        monkeypatch.setattr(module, "accelerator", lambda: "GPU")
    small = fitted()
    monkeypatch.setattr(choice, "ACCELERATED_WORK", 0)
    monkeypatch.setattr(sweeps, "ACCELERATED_ENTRIES", 0)
    large = fitted()
    assert (small.executor_, large.executor_) == ("fused", "xla")
    np.testing.assert_allclose(large.predict(frame), small.predict(frame), atol=0.05)
