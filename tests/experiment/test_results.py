"""The table of each method's best setting, and sweeps side by side."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from planted import clicks
from scipy import stats

import fmjax
from fmjax.experiment.workers import side_by_side
from fmjax.fitted.shuffling import shuffling_effects


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("results") / "train.csv"
    clicks(500).drop(columns="clicked").to_csv(path, index=False)
    return {
        "data": {"train": str(path), "target": "rating", "test_fraction": 0.2},
        "train": {"epochs": 3},
        "sweep": {"seeds": [0, 1, 2], "space": {"name": ["linear", "fm"], "l2": [1e3, 1.0]}},
    }


@pytest.fixture(scope="module")
def sweep(config):
    return fmjax.sweep(config, jobs=1)


def test_each_method_has_its_best_setting_an_interval_and_a_paired_test(sweep):
    def rmse(split, name, l2):
        mine = [r for r in sweep.records if r["config"]["model"]["name"] == name]
        return [r["metrics"][split]["rmse"] for r in mine if r["config"]["train"]["l2"] == l2]

    table, chosen = fmjax.compare(sweep, baseline="linear").set_index("method"), {}
    for name, row in table.iterrows():
        l2 = min([1e3, 1.0], key=lambda l2: np.mean(rmse("validation", name, l2)))
        chosen[name] = rmse("test", name, l2)
        low, high = stats.t.interval(0.95, 2, np.mean(chosen[name]), stats.sem(chosen[name]))
        assert row.setting == f"l2={l2}" and row.test_rmse_ci == pytest.approx((high - low) / 2)
    assert table.p["fm"] == pytest.approx(stats.ttest_rel(*chosen.values()).pvalue)
    features = sweep.best.metrics["features"]
    assert table.parameters.tolist() == [1 + features, 1 + 17 * features]


def test_the_best_is_bold_in_the_chosen_columns(sweep):
    head, _, linear, fm = fmjax.compare(sweep, columns="test_rmse", format="markdown").splitlines()
    assert head == "| method | test rmse |" and "**" in fm and "**" not in linear
    assert fmjax.compare(sweep, columns="test_rmse", format="latex").count(r"\textbf") == 1


def test_side_by_side_gives_the_same_records_and_calls_back(config, sweep):
    ended = []

    def slowly(run):  # until the worker has started, this process would do every run
        time.sleep(0.5 * (len(ended) < 8))
        ended.append(run.flat_config["train.seed"])

    other = fmjax.sweep(config, jobs=2, callback=slowly)
    for ours, theirs in zip(sweep.records, other.records, strict=True):
        assert ours["metrics"]["test"] == theirs["metrics"]["test"]
    assert sorted(ended) == [0] * 4 + [1] * 4 + [2] * 4


def test_the_task_of_a_worker_that_dies_is_done_here(tmp_path):
    home, mark = os.getpid(), str(tmp_path / "mark")

    def work(number):
        if os.getpid() != home:
            Path(mark).touch()
            os._exit(1)
        deadline = time.monotonic() + 60
        while not Path(mark).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return number**2

    assert dict(side_by_side(work, [(2,), (3,)], 2)) == {0: 4, 1: 9} and Path(mark).exists()


def test_the_report_finds_the_planted_pair(sweep):
    found = shuffling_effects(sweep.best.model, sweep.best.sample)
    pair = np.unravel_index(found.pairs.argmax(), found.pairs.shape)
    assert {found.columns[at] for at in pair} == {"user", "item"}
    page = sweep._repr_html_()
    assert "strength of each pair" in page and "rmse by l2" in page
