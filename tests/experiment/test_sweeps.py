import json
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from planted import clicks

import fmjax
from fmjax.experiment.search import trials
from fmjax.experiment.settings import load_config
from fmjax.experiment.trial_runner import TrialRunner
from fmjax.kernels import lowering

CONFIG = """
[data]
train = "train.csv"
target = "rating"
test_fraction = 0.2
[train]
optimizer = "sgd"
epochs = 3
l2 = 1
[sweep]
seeds = [1, 2]
space.train.learning_rate = [0.0001, 0.005, 50]
"""


@pytest.fixture
def bench(command):
    frame = clicks(500).drop(columns="clicked")
    frame.rename(columns={"item": "<script>&item"}).to_csv("train.csv", index=False)
    Path("s.toml").write_text(CONFIG)
    return command


def test_a_sweep_selects_on_validation_counts_failures_and_reports(bench):
    assert "the best by validation rmse is trial 2" in bench("sweep s.toml --out s")
    found = fmjax.compare("s")
    assert (found.n.tolist(), found.failures.tolist()) == ([2, 2, 0], [0, 0, 2])
    each = [json.loads(p.read_text())["metrics"] for p in Path("s/trials").glob("00002-*")]
    values = [m["test"]["rmse"] for m in each]
    assert found.test_rmse_mean[1] == pytest.approx(np.mean(values))
    assert (
        found.test_rmse_std[1] == pytest.approx(np.std(values, ddof=1)) and values[0] != values[1]
    )
    assert each[0]["baseline"] == each[1]["baseline"]  # the split did not move with the seed
    assert fmjax.run("s/best/config.toml").metrics["test"]["rmse"] in values

    bench("compare s -o table.csv")
    pd.testing.assert_frame_equal(pd.read_csv("table.csv"), found, check_dtype=False)
    assert r"train.learning\_rate" in bench("compare s --format latex") and r"$\pm$" in bench.out
    for page in ("s/report.html", "s/best/report.html"):
        tags, parser = set(), HTMLParser()
        parser.handle_starttag = lambda tag, _, tags=tags: tags.add(tag)
        parser.feed(text := Path(page).read_text())
        assert {"svg", "table", "pre"} <= tags and not {"script", "link", "img"} & tags
        assert "calibration" in text and "&lt;script&gt;" in text


def test_a_sweep_resumes_and_refuses_other_settings_or_data(bench, monkeypatch):
    record, calls = TrialRunner.record, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return record(*args)

    monkeypatch.setattr(TrialRunner, "record", interrupted)
    assert "interrupted" in bench("sweep s.toml", fails=True)
    bench("sweep s.toml")
    assert len(calls) == 7 and len(list(Path("runs/s-sweep/trials").iterdir())) == 6
    assert "other settings" in bench("sweep s.toml epochs=2", fails=True)
    Path("train.csv").write_text(Path("train.csv").read_text().replace("101,", "102,"))
    assert "other settings or data" in bench("sweep s.toml", fails=True)


@pytest.mark.parametrize("executor", ["fused", "xla"])
def test_trials_of_one_shape_share_their_compiled_code(bench, executor, monkeypatch, caplog):
    record, counts, traced = TrialRunner.record, [], []
    lower = lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *args: traced.append(1) or lower(*args))

    def counting(*args):
        found = record(*args)
        counts.append(len(traced) + caplog.text.count("Compiling"))
        return found

    monkeypatch.setattr(TrialRunner, "record", counting)
    space = {"learning_rate": [0.001, 0.002], "l2": [1, 2], "init_scale": [0.01, 0.02]}
    with jax.log_compiles():
        fmjax.sweep(
            "s.toml", space=space, executor=executor, jobs=1, loss=lambda s, y: (s - y) ** 2
        )
    assert len(counts) == 16 and counts[0] == counts[-1] > 0


def test_folds_validate_on_every_row_once(bench):
    done = fmjax.sweep("s.toml", folds=3, seeds=[0], space={"rank": [2]})
    assert [record["fold"] for record in done.records] == [0, 1, 2]
    assert all(r["metrics"].keys() & {"validation", "test"} == {"validation"} for r in done.records)
    assert done.best.metrics["rows"]["train"] == 400 and "<svg" in done._repr_html_()


def test_a_random_search_is_seeded_and_keeps_to_its_ranges():
    space = {"rank": {"low": 2, "high": 5}, "train.l2": {"low": 0.1, "high": 1e3, "log": True}}
    config = load_config({"sweep": {"method": "random", "trials": 200, "space": space}})
    found = trials(config)
    assert found == trials(config) and {trial.model.rank for trial in found} == {2, 3, 4, 5}
    assert 3 < np.median([trial.train.l2 for trial in found]) < 30
    for bad, message in [({"rnak": [1]}, "unknown key"), ({"seed": [1, 2]}, "sweep.seeds")]:
        with pytest.raises(fmjax.InputError, match=message):
            trials(load_config({"sweep": {"space": bad}}))


def test_a_model_that_cannot_stream_says_so_in_a_sweep_too(bench):
    message = bench("sweep s.toml stream=true model.name=poly2", fails=True)
    assert "data.stream cannot be used with poly2" in message
