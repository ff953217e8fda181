from pathlib import Path

import numpy as np
import pytest
from planted import clicks, dense, fm_scores, ragged_rows, random_params
from safetensors.numpy import load_file
from scipy.special import ndtr

import fmjax
from fmjax import InputError

LIBFM = """#global bias W0
0.5
#unary interactions Wj
1
-2
#pairwise interactions Vj,f
1 2
3 0.5
"""


def test_libfm_text_is_read_with_the_stated_link_and_written_back(command):
    Path("model.txt").write_text(LIBFM)
    assert "link" in command("import model.txt --format libfm -o m", fails=True)
    command("import model.txt --format libfm --link probit -o m")
    x = np.array([[1.0, 0.25]])
    assert fmjax.load("m").predict_proba(x)[0, 1] == pytest.approx(ndtr(0.5 + 1 - 0.5 + 1))
    command("export m --format libfm -o again.txt")
    assert Path("again.txt").read_text() == LIBFM
    assert "exists" in command("export m --format libfm -o again.txt", fails=True)
    assert fmjax.import_model("model.txt", "libfm", link="identity", clip=(0, 1)).predict(x) == 1
    Path("bad.txt").write_text(LIBFM.replace("3 0.5", "3"))
    assert "bad.txt:8" in command("import bad.txt --format libfm --link probit -o n", fails=True)


def test_an_export_folds_in_the_scaling_of_target_and_values(rng, tmp_path):
    x = ragged_rows(rng, 80).to_sparse() * 100
    model = fmjax.FMRegressor(l2=1.0).fit(x, rng.normal(500, 50, 80)).model_
    fmjax.export_model(model, tmp_path / "m.txt", "libfm")
    again = fmjax.import_model(tmp_path / "m.txt", "libfm", link="identity")
    np.testing.assert_allclose(again.predict(x), model.predict(x), 1e-5)


def test_xlearn_normalises_only_if_the_user_says_so(rng, tmp_path):
    w0, w, v = params = random_params(rng, 40, 4)
    lines = [f"bias: {w0}", *(f"i_{i}: {x}" for i, x in enumerate(w))]
    lines += [f"v_{i}: {' '.join(map(str, row))}" for i, row in enumerate(v)]
    (path := tmp_path / "m.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match="normalised"):
        fmjax.import_model(path, "xlearn", link="logistic")
    rows = ragged_rows(rng, 9)[1:]
    x = dense(rows)[dense(rows).any(1)]
    size, pairs = np.sum(x**2, 1), fm_scores(params, x) - w0 - x @ w
    expected = {False: fm_scores(params, x), True: w0 + x @ w / size**0.5 + pairs / size**2}
    for normalized, scores in expected.items():
        fmjax.import_model(path, "xlearn", link="logistic", normalized=normalized).save(
            tmp_path / "m"
        )
        np.testing.assert_allclose(
            fmjax.load(tmp_path / "m").decision_function(x), scores, 1e-4, 1e-5
        )


def test_torchfm_weights_go_out_and_come_back_with_local_ids(tmp_path):
    frame = clicks(300)
    model = fmjax.FMClassifier(l2=1.0).fit(frame[["user", "item"]], frame.clicked).model_
    fmjax.export_model(model, path := tmp_path / "m.safetensors", "torchfm")
    assert {name: a.shape for name, a in load_file(path).items()} == {
        "embedding.embedding.weight": (20, 16),
        "linear.fc.weight": (20, 1),
        "linear.bias": (1,),
    }
    for sizes, message in [(None, "state them"), ([12, 9], "add up to 21")]:
        with pytest.raises(InputError, match=message):
            fmjax.import_model(path, "torchfm", field_sizes=sizes)
    again = fmjax.import_model(path, "torchfm", field_sizes=[12, 8])
    local = model.encode(frame).ids - fmjax.field_offsets([12, 8])[None]
    np.testing.assert_allclose(again.predict_proba(local), model.predict_proba(frame), 1e-6)
