"""Model files: those of each released format open whole, and a forged one is refused cleanly."""

import json
import pickle
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import fmjax
from fmjax.fitted import storage

# Never write these again: add a folder for a new release. v1 holds the files of release 0.1.0.
STORED = Path(__file__).parents[1] / "stored"
MODELS = sorted(STORED.glob("*/*.safetensors"))
PICKLES = sorted(STORED.glob("*/*.pickle"))


def use(model, folder, name):
    rows = folder / ("rows.svm" if name in ("sparse", "xlearn") else "rows.csv")
    found = {"scores": model.decision_function(rows)}
    if name == "recommender":
        found["visit"] = model.recommend(history=["a", "b"], k=2).score.to_numpy()
    if model.config.model.name == "fm" and name not in ("multiclass", "xlearn"):
        found["values"] = model.explain(rows).array
    if name == "gibbs":
        found["interval"] = model.predict_interval(rows)
    if name == "ranker":
        found["best"] = model.recommend([100, 101], 2).score.to_numpy()
    if model.target.classes:
        model.predict(rows), model.predict_proba(rows)
    return found


@pytest.mark.parametrize("path", MODELS + PICKLES, ids=lambda p: f"{p.parent.name}-{p.name}")
def test_a_released_file_still_gives_what_it_gave(path):
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    model = pickle.loads(path.read_bytes()) if path in PICKLES else fmjax.load(path)
    found = use(getattr(model, "model_", model), path.parent, path.stem)
    assert found.keys() == expected.keys()
    if path.parent.name == "0.2.0" and path.stem in ("ranker", "softmax"):
        # The first row's user is unknown, whom every method now takes for the average one.
        assert getattr(model, "model_", model).unseen({"user": 102, "item": "a"})["user"] == 1
        found["values"], expected["values"] = found["values"][1:], expected["values"][1:]
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], 1e-4, 1e-4)


def test_a_released_model_with_a_loss_of_its_own_does_not_go_on_with_another():
    folder, rows = STORED / "0.2.0/code", {"u": ["a", "b"], "v": ["a", "a"]}
    expected = json.loads((folder / "expected.json").read_text())
    loaded = fmjax.FMRegressor.load(folder / "counts.safetensors")
    np.testing.assert_allclose(loaded.predict(rows), expected["counts"], 1e-5)
    with pytest.raises(fmjax.InputError, match="pass it as loss="):
        loaded.partial_fit(rows, [20, 20])
    again = loaded.load(folder / "counts.safetensors", loss=fmjax.losses.poisson)
    np.testing.assert_allclose(again.partial_fit(rows, [20, 20]).predict(rows), np.log(20), 0.2)


def test_a_released_pickle_with_a_model_object_opens():
    folder, rows = STORED / "0.2.0/code", {"u": ["a", "b"], "v": ["a", "a"]}
    model = pickle.loads((folder / "fwfm.pickle").read_bytes())
    expected = json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose(model.predict(rows), expected["fwfm"], 1e-5)


def test_a_released_pickle_goes_on_training_and_fits_afresh():
    frame = pd.read_csv(STORED / "0.2.0/train.csv")[["user", "item", "stars"]]
    model = pickle.loads((STORED / "0.2.0/sides.pickle").read_bytes())
    before = model.score(frame, frame.stars)
    assert model.partial_fit(frame, frame.stars).score(frame, frame.stars) > before
    assert model.fit(frame[["user", "item"]], frame.stars).score(frame, frame.stars) > 0


LINE = "fit train.csv --target clicked ignore=stars,grade rank=2 epochs=6 validation_fraction=0"


@pytest.mark.parametrize("folder", ["finished", "unfinished"])
def test_a_released_run_ends_as_it_would_have(command, folder):
    shutil.copytree(STORED / "0.2.0", ".", dirs_exist_ok=True)
    command(LINE, "--out", folder, "--resume")
    expected = json.loads(Path("expected.json").read_text())["finished"]["scores"]
    np.testing.assert_allclose(fmjax.load(folder).decision_function("rows.csv"), expected, 0, 1e-4)
    assert not Path(folder, "checkpoints").exists()


def test_a_checkpoint_of_version_2_resumes(command):
    shutil.copytree(STORED / "0.3.0", ".", dirs_exist_ok=True)
    command(
        LINE.replace("ignore=stars,grade", "columns=user,item,price average=true"),
        "--out",
        "unfinished",
        "--resume",
    )
    expected = json.loads(Path("expected.json").read_text())["finished"]
    np.testing.assert_allclose(
        fmjax.load("unfinished").decision_function("rows.csv"), expected["scores"], 0, 1e-4
    )
    assert pd.read_csv("unfinished/history.csv").seconds[0] == pytest.approx(
        expected["seconds"], 1e-4
    )


def test_a_released_run_resumes_without_a_setting_that_had_no_effect(command):
    shutil.copytree(STORED / "0.2.0", ".", dirs_exist_ok=True)
    config = Path("finished/config.toml")
    assert "order = 3" in config.read_text()
    config.write_text(config.read_text().replace("order = 3", "order = 4"))
    assert "kept epoch 6" in command(LINE, "--out", "finished", "--resume")


def test_a_released_sweep_resumes_with_its_trials(command):
    shutil.copytree(STORED / "0.2.0", ".", dirs_exist_ok=True)
    marker = Path("sweep/sweep.toml")
    marker.write_text(marker.read_text().replace("/data/", f"{Path.cwd()}/"))
    before = fmjax.compare("sweep")
    command("sweep s.toml --out sweep")
    pd.testing.assert_frame_equal(fmjax.compare("sweep"), before)
    assert len(before) == 2


def test_a_released_ranking_sweep_goes_on_with_plain_als(command):
    shutil.copytree(STORED / "0.2.0-ranking-sweep", ".", dirs_exist_ok=True)
    marker = Path("sweep/sweep.toml")
    marker.write_text(marker.read_text().replace("/data/", f"{Path.cwd()}/"))
    trial = Path("sweep/trials/00002-seed0.json")
    before = pd.DataFrame(json.loads(trial.read_text())["history"]).drop(columns="seconds")
    trial.unlink()
    command("sweep s.toml --out sweep")
    after = pd.DataFrame(json.loads(trial.read_text())["history"])
    pd.testing.assert_frame_equal(after[before.columns], before, rtol=1e-4)
    assert fmjax.load("sweep/best/model.safetensors").record.neighbours is None


def test_a_released_file_goes_on_training():
    frame = pd.read_csv(STORED / "v1/rows.csv")
    model = fmjax.FMClassifier.load(STORED / "v1/table.safetensors")
    before = model.model_.record.progress.counts.sum()
    assert model.partial_fit(frame, frame.clicked).model_.record.progress.counts.sum() > before


def test_a_released_checkpoint_resumes(command):
    shutil.copytree(STORED / "v1/unfinished", "run")
    line = "fit --target clicked rank=2 epochs=6 validation_fraction=0"
    for folder in ("run", "whole"):
        command(
            line.replace("fit", "fit " + shutil.copy(STORED / "v1/rows.csv", ".")),
            "--out",
            folder,
            "--resume",
        )
    saved = pd.read_csv("run/history.csv")
    assert len(saved) == 6 and saved.seconds[0] == pytest.approx(
        0.002060685
    )  # it did not start afresh
    np.testing.assert_allclose(*(fmjax.load(f).params.v for f in ("run", "whole")), atol=1e-5)


def forge(tensors, record, path):
    tensors[storage.RECORD] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    save_file(
        tensors, path, {"format": "fmjax", "version": "1", "crc32": storage._checksum(tensors)}
    )
    return path


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["headerless"], 2**31 - 1),
        (["target", "scale"], -1),
        (["encoder", "parts", -1, "delimiter"], ""),
        (["progress", "counts"], "params.w0"),
        (["progress", "l2"], "params.w"),
    ],
)
def test_an_impossible_value_is_refused_on_loading(keys, value, tmp_path):
    tensors = load_file(STORED / "v1/ranker.safetensors")
    record = json.loads(tensors.pop(storage.RECORD).tobytes())
    reduce(getitem, keys[:-1], record)[keys[-1]] = value
    with pytest.raises(fmjax.InputError, match="forged"):
        fmjax.load(forge(tensors, record, tmp_path / "forged"))


# The parts of a record that scores depend on. A change to any other must leave them as they were.
SCORING = "config encoder target params posterior link clip normalized headerless catalogue".split()


def places(node):
    for key in node if isinstance(node, dict) else range(min(len(node), 3)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(max_examples=max(300, settings().max_examples))
@given(st.sampled_from(MODELS), st.integers(0, 2**32 - 1))
def test_a_forged_file_is_refused_or_scores_as_its_arrays_say(tmp_path_factory, path, seed):
    rng, tensors = np.random.default_rng(seed), load_file(path)
    record = json.loads(tensors.pop(storage.RECORD).tobytes())
    scoring = json.dumps({key: record.get(key) for key in SCORING})
    if seed % 3:
        options = [p for part in record.values() if isinstance(part, dict) for p in places(part)]
        node, key = [*options, *((record, key) for key in record)][
            rng.integers(len(options) + len(record))
        ]
        values = [None, -1, 0, 3, 2**31 - 1, 1e300, "", "x", [], [1.0], {}, True, *tensors]
        node[key] = values[rng.integers(len(values))]
    else:
        name = list(tensors)[rng.integers(len(tensors))]
        a = tensors[name]
        forms = [
            a.ravel()[1:],
            a[None],
            np.clip(a.astype(float), -6e4, 6e4).astype(np.float16),
            a.astype(np.int64) * 99 - 5,
            a.astype(bool),
        ]
        tensors[name] = np.array(forms[rng.integers(len(forms))], order="C")
    forged = forge(tensors, record, tmp_path_factory.getbasetemp() / "forged")
    try:
        with np.errstate(all="ignore"):
            scores = use(fmjax.load(forged), path.parent, path.stem)["scores"]
    except fmjax.InputError as error:
        assert "\n" not in str(error)
        return
    assert len(scores) == 6
    if seed % 3 and scoring == json.dumps({key: record.get(key) for key in SCORING}):
        whole = use(fmjax.load(path), path.parent, path.stem)["scores"]
        np.testing.assert_allclose(scores, whole, 1e-4, 1e-4)
