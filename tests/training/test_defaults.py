"""What gradient descent does on large data unless it is told otherwise."""

import jax
import numpy as np
import pytest
from planted import FEATURES, clicks, field_rows, ragged_rows, random_params

import fmjax
from fmjax.executors import counting
from fmjax.kernels import layout, plan
from fmjax.models import initializers
from fmjax.training import defaults, feeds

FRAME = clicks(600)
X, Y = FRAME[FEATURES], FRAME.clicked


@pytest.fixture
def all_large(monkeypatch):
    for name in ("ROWWISE_ROWS", "ROWWISE_FLOATS"):
        monkeypatch.setattr(defaults, name, 0)
    monkeypatch.setattr(feeds, "FIXED_BATCH_ROWS", 0)


def optimizer_of(estimator):
    return estimator.model_.record.progress.optimizer


def test_large_data_gets_rowwise_adagrad_and_a_model_keeps_the_one_it_has(request, tmp_path):
    options = {"epochs": 2, "early_stopping": False}
    small = fmjax.FMClassifier(**options).fit(X, Y)
    request.getfixturevalue("all_large")
    large = fmjax.FMClassifier(**options).fit(X, Y)
    assert optimizer_of(small.partial_fit(X, Y)) == "adagrad"
    assert optimizer_of(fmjax.FMClassifier(64, **options).fit(X, Y)) == "adagrad"
    assert optimizer_of(fmjax.FMClassifier(**options).fit(X, np.arange(600) % 3)) == "adagrad"
    large.save(tmp_path / "m")
    again = fmjax.FMClassifier.load(tmp_path / "m").partial_fit(X, Y)
    assert optimizer_of(again) == "rowwise_adagrad"
    before, after = (m.model_.record.progress.state["0.sum_of_squares.v"] for m in (large, again))
    assert before.ndim == 1 and (after >= before).all()


def test_the_loop_goes_on_from_the_state_of_either_adagrad(request, rng):
    given = random_params(rng, 40, 3), field_rows(rng, 99), rng.integers(0, 2, 99)
    options = {"task": "binary", "shuffle": False}
    for shape in [(40, 3), (40,)]:
        first, whole = (fmjax.train(*given, epochs=n, **options) for n in (1, 2))
        request.getfixturevalue("all_large")
        state = first.state.opt_state
        second = fmjax.train(first.params, *given[1:], epochs=1, opt_state=state, **options)
        np.testing.assert_array_equal(second.params.v, whole.params.v)
        assert jax.tree.leaves(second.state.opt_state)[-1].shape == shape


def test_a_sweeps_trials_share_one_plan(all_large, monkeypatch, tmp_path):
    planned, planner = [], plan._planner
    monkeypatch.setattr(plan, "_planner", lambda form: planned.append(form) or planner(form))
    FRAME.drop(columns="rating").to_csv(tmp_path / "rows.csv", index=False)
    config = {"data": {"train": str(tmp_path / "rows.csv"), "target": "clicked"}}
    options = {"epochs": 2, "refit": False, "l2": 1.0, "validation_fraction": 0.2}
    done = fmjax.sweep(config | {"sweep": {"space": {"model.rank": [2, 3, 4]}}}, **options)
    assert len(planned) == 1
    alone = fmjax.run(config, rank=4, **options)
    assert alone.metrics["validation"] == done.records[2]["metrics"]["validation"]


@pytest.mark.parametrize("ragged", [False, True])
def test_the_kernel_counts_as_numpy_does(ragged, monkeypatch, rng):
    monkeypatch.setattr(counting, "KERNEL_ENTRIES", 500)
    rows = ragged_rows(rng, 200) if ragged else field_rows(rng, 200)
    if ragged:
        rows.values[::5] = 0
    for weight in (None, np.float32(rng.random(200) < 0.9), rng.random(200)):
        np.testing.assert_array_equal(counting.feature_counts(rows, weight), rows.counts(weight))


@pytest.mark.parametrize("on_host", [False, True])
def test_many_factors_start_normal_and_independent(on_host):
    start = initializers.FactorInit(on_host=on_host)
    v = np.asarray(start.factors(jax.random.key(0), (2**19 + 1, 8))) / 0.01
    assert v[-1].all() and not np.array_equal(v[0], v[2**15])
    np.testing.assert_allclose([v.mean(), np.mean(v**2), np.mean(v**4) / 3], [0, 1, 1], atol=0.06)
    np.testing.assert_allclose(np.corrcoef(v.T), np.eye(8), atol=0.01)


@pytest.mark.parametrize("rank", [2, 60])
def test_tables_leave_their_records_unchanged(rank, monkeypatch, rng):
    monkeypatch.setattr(layout, "COPIED_BYTES", 2000)
    tables = [np.float32(rng.normal(size=shape)) for shape in [(99, rank), (99,), (99, 2)]]
    views, block = layout.interleave(99, layout.one_row(tables))
    layout.copy_rows(views, tables, 2)
    found = layout.unpacked(views, block, 2)
    jax.tree.map(np.testing.assert_array_equal, found, tables)
    assert np.shares_memory(found[0], block) == (rank == 60)
