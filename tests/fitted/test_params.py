"""Between `Params`, the Flax modules' trees and a fitted model."""

from pathlib import Path

import numpy as np
import pytest
from planted import DIMS, clicks, dense, field_rows, fm_scores, random_params

import fmjax

TRAIN = clicks(300)
X = TRAIN[["user", "item"]]


def test_the_modules_score_as_the_params_do(rng):
    params, rows = random_params(rng, 40, 3), field_rows(rng, 5)
    local = rows.ids - fmjax.field_offsets(DIMS)[None]
    for module, x in [(fmjax.DenseFM(3), dense(rows)), (fmjax.FieldFM(DIMS, 3), local)]:
        variables = module.to_variables(params)
        np.testing.assert_allclose(module.apply(variables, x), fm_scores(params, dense(rows)), 1e-4)
        assert all(a is b for a, b in zip(module.to_params(variables), params, strict=True))


def test_with_params_gives_a_new_model_that_scores_and_saves_with_them(rng, tmp_path):
    old = fmjax.FMRegressor(3, epochs=2).fit(X, TRAIN.rating).model_
    before, params = old.predict(X), random_params(rng, old.encoder.features, 3)
    old.with_params(params, target_units=True).save(tmp_path / "m")
    expected = fm_scores(params, dense(old.encode(X)))
    np.testing.assert_allclose(fmjax.load(tmp_path / "m").predict(X), expected, atol=1e-4)
    np.testing.assert_array_equal(old.with_params(old.params).predict(X), before)
    with pytest.raises(fmjax.InputError, match="v has the shape"):
        old.with_params(params._replace(v=params.v[:, :2]))


def test_parameters_cannot_be_changed_in_place():
    model = fmjax.FMRegressor(3, model="linear", epochs=1).fit(X, TRAIN.rating).model_
    with pytest.raises(ValueError, match="read-only"):
        model.params["w"][0] = 1
    with pytest.raises(AttributeError, match="with_params"):
        model.params = {}
    model.params["w"] = model.params["w"] * 2
    with pytest.raises(fmjax.InputError, match="use with_params"):
        model.predict(X)


def test_the_documented_nnx_network_has_the_gradient_of_its_fm(rng):
    pytest.importorskip("flax.nnx", exc_type=Exception)
    page = (Path(__file__).parents[2] / "docs/core.md").read_text()
    shown, local = [], rng.integers(0, 3, (5, 2))
    names = {"fmjax": fmjax, "local": local, "price": np.ones((5, 1)), "print": shown.append}
    exec(page.partition("```python nnx")[2].partition("```")[0], names)
    assert shown[0]["fm"]["linear"]["w0"][...] == 5
