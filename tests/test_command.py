import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from planted import FEATURES, clicks

import fmjax
from fmjax.experiment.settings import load_config

CONFIGS = Path(__file__).parents[1] / "configs"
FRAME = clicks(600).drop(columns="rating")
FIT = "fit train.csv --target clicked epochs=4 l2=1"


@pytest.fixture
def trained(command):
    FRAME.to_csv("train.csv", index=False)
    command(FIT, "--out", "run")
    return command


def table(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str})


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_flights_runs_offline_in_a_process_of_its_own(tmp_path):
    line = [sys.executable, "-m", "fmjax", "run", "flights"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "constant baseline" in done.stdout, done.stderr
    found = metrics(tmp_path / "runs/flights")
    assert found["test"]["auc"] >= 0.802 and found["executor"] == "fused"
    assert sum(found["rows"].values()) == 327_346
    assert load_config("flights") == load_config(CONFIGS / "flights.toml")


def test_the_dense_config_trains_through_the_matrix_form():
    run = fmjax.run(CONFIGS / "dense.toml", epochs=5)
    assert "matrix products" in run.metrics["executor_reason"]
    assert run.metrics["test"]["rmse"] < run.metrics["baseline"]["test"]["rmse"] / 4
    assert run.model.encode(fmjax.load_dataset("weather", "test")).shape[1] == 7


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.toml")), ids=lambda path: path.stem)
def test_every_config_is_valid(path, monkeypatch):
    monkeypatch.setenv("FMJAX_DATA", "data")
    assert load_config(path).data.train


def test_a_run_reruns_from_its_folder_to_the_same_bits(trained):
    files = "config.toml curves.svg history.csv metrics.json model.safetensors".split()
    assert set(files) <= {file.name for file in Path("run").iterdir()}
    assert "price" in trained.out and "target, binary" in trained.out
    trained("run run/config.toml")
    assert trained("predict run train.csv") == trained("predict runs/config train.csv")
    assert len(pd.read_csv("run/history.csv")) == metrics("run")["epochs"]


def test_no_earlier_run_is_overwritten_unasked(trained):
    before = Path("run/model.safetensors").read_bytes()
    Path("run/notes.txt").write_text("mine")
    assert "--overwrite" in trained(FIT, "--out", "run", fails=True)
    diverging = ["optimizer=sgd", "learning_rate=1e6", "task=regression"]
    assert "diverged" in trained(FIT, "--out", "run", "--overwrite", *diverging, fails=True)
    assert "also an input" in trained("predict run train.csv -o train.csv", fails=True)
    assert Path("run/model.safetensors").read_bytes() == before
    trained(FIT, "--out", "run", "--overwrite", "seed=1")
    assert Path("run/model.safetensors").read_bytes() != before and Path("run/notes.txt").exists()
    for _ in range(2):
        trained(FIT)
    assert sorted(folder.name for folder in Path("runs").iterdir()) == ["train", "train-2"]


def test_predict_gives_each_row_in_order_and_keeps_keys_as_text(trained):
    new = FRAME[:3].assign(id=["007", "=1+1", "a,b"], item=["a", "new", "b"])
    new[["id", "price", "item", "user"]].to_csv("new.csv", sep=";", index=False)
    found = table(trained("predict run/model.safetensors new.csv --keep id"))
    assert "item 1" in trained.err
    assert list(found) == ["id", "probability", "score", "label"]
    assert found.id.tolist() == ["007", "'=1+1", "a,b"]
    np.testing.assert_allclose(found.probability, fmjax.load("run").predict_proba(new)[:, 1])
    new[1:2].to_parquet("one.parquet")
    trained("predict run one.parquet -o one.csv")
    assert pd.read_csv("one.csv").score[0] == found.score[1]
    new[:0].to_csv("none.csv", index=False)
    assert trained("predict run none.csv") == "probability,score,label\n"


def test_the_command_and_the_estimator_are_one_path(trained):
    model = fmjax.FMClassifier(epochs=4, l2=1).fit(FRAME[FEATURES], FRAME.clicked)
    np.testing.assert_array_equal(
        model.predict_proba(FRAME), fmjax.load("run").predict_proba(FRAME)
    )


def test_evaluate_gives_metrics_calibration_and_unseen_shares(trained):
    FRAME.assign(item=["new"] * 60 + list(FRAME.item[60:])).to_csv("new.csv", index=False)
    found = json.loads(trained("evaluate run new.csv --json"))
    assert found["unseen"] == {"user": 0, "item": 0.1}
    assert found["metrics"]["log_loss"] < found["baseline"]["log_loss"]
    observed = sum(part["observed"] * part["rows"] for part in found["calibration"])
    assert observed == pytest.approx(FRAME.clicked.sum())
    assert "10.00%" in trained("evaluate run new.csv")


def test_a_headerless_file_goes_by_position_with_or_without_its_target(command):
    frame = FRAME[["clicked", *FEATURES]]
    frame.to_csv("train.tsv", sep="\t", header=False, index=False)
    frame[FEATURES].to_csv("new.tsv", sep="\t", header=False, index=False)
    for out, names in [("a", "categorical=1"), ("b", "names=clicked,user,item,price")]:
        command("fit train.tsv --target 0 epochs=2 l2=1 --out", out, names)
        assert command(f"predict {out} new.tsv") == command(f"predict {out} train.tsv")
    assert command("predict a new.tsv") == command("predict b new.tsv")


def test_side_tables_are_saved_with_the_model(trained):
    Path("users.psv").write_text("".join(f"{u}|job{u % 3}\n" for u in [*range(101, 112), 500]))
    Path("c.toml").write_text(
        '[data]\ntrain = "train.csv"\ntarget = "clicked"\ntest_fraction = 0.2\n'
        '[[data.join]]\npath = "users.psv"\nkey = "user"\nnames = ["user", "job"]\n'
    )
    assert "match no key" in trained("run c.toml epochs=2 l2=1 --out sided")
    Path("users.psv").unlink()
    scores = fmjax.load("sided").decision_function(
        FRAME[:1].assign(user=500).iloc[[0, 0]].assign(user=[500, 501])
    )
    assert scores[0] != scores[1] and metrics("sided")["rows"]["test"] == 120


def test_training_goes_on_from_a_saved_model(trained):
    FRAME.assign(user=FRAME.user + 50).to_csv("today.csv", index=False)
    trained("fit today.csv --from run --out next")
    assert {"user=100", "user=150"} <= set(fmjax.load("next").feature_names)
    assert "[model]" in trained("fit today.csv --from run rank=3", fails=True)


def test_sparse_text_trains_and_skips_unknown_ids(command):
    Path("train.svm").write_text("1 0:1 2:300\n-1 1:1 2:300\n" * 30)
    Path("new.svm").write_text("0:1\n0:1 9:1\n0:1 3000000000:1\n")
    command("fit train.svm l2=1 --out run")
    found = table(command("predict run new.svm"))
    assert found.score.nunique() == 1 and found.label[0] == 1 and "features 2" in command.err
    Path("huge.svm").write_text("1 0:1\n0 3000000000:1\n")
    message = command("fit huge.svm", fails=True)
    assert "huge.svm:2" in message and "hash_buckets" in message
    command("fit huge.svm hash_buckets=64")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run flights train.epoch=3", "train.epoch: unknown key; did you mean epochs?"),
        ("run flights rnak=3", "did you mean model.rank?"),
        ("run flights k=5", "only to the task ranking"),
        ("run flights model.rank=0", "model.rank: expected `int` >= 1"),
        ("run flights train.optimizer=adm", "adagrad"),
        ("run flights out=x", "out: unknown key"),
        ("run nothing.toml", "nothing.toml: No such file"),
        ("run train.csv", "not valid TOML"),
        ("fit train.csv", "--target"),
        ("fit train.csv --target click", "did you mean clicked?"),
        ("fit train.csv --target item task=binary", "8 classes"),
        ("fit holes.csv --target clicked", "holes.csv:4, column clicked: '' is a missing target"),
        ("predict train.csv train.csv", "not a model file"),
        ("predict cut train.csv", "damaged"),
        ("predict flipped train.csv", "damaged"),
        ("predict newer train.csv", "upgrade"),
        ("predict run few.csv", "few.csv has no column price"),
    ],
)
def test_a_mistake_gets_one_line(trained, line, message):
    saved = Path("run/model.safetensors").read_bytes()
    Path("cut").write_bytes(saved[:-20])
    Path("flipped").write_bytes(saved[:-3000] + bytes([saved[-3000] ^ 1]) + saved[-2999:])
    Path("newer").write_bytes(saved.replace(b'"version":"2"', b'"version":"9"'))
    FRAME.drop(columns="price").to_csv("few.csv", index=False)
    FRAME.assign(clicked=FRAME.clicked.where(FRAME.index != 2)).to_csv("holes.csv", index=False)
    assert message in trained(line, fails=True)
    assert not list(Path().glob("runs/*"))
