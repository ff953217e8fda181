"""Hand gradients in training, float64, and gradients through training."""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from planted import dense, field_rows, fm_scores, random_params

import fmjax


def test_a_hand_gradient_with_fields_trains_the_same_model_and_a_wrong_one_is_refused(rng):
    model = fmjax.get_model("fmfm", init_scale=0.3)
    given = model.init(jax.random.key(0), 40, 6, 2), field_rows(rng, 60), rng.integers(0, 2, 60)
    options = {"task": "binary", "epochs": 2, "optimizer": optax.sgd(0.01)}
    hand, auto = (
        fmjax.train(*given, model=model, gradient=how, **options).params
        for how in ("hand", "autodiff")
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), hand, auto)
    wrong = replace(model, grad=lambda p, x, fields: model.grad(p, x, fields) | {"w": x * 1.01})
    with pytest.raises(fmjax.InputError, match="hand gradient of w differs"):
        fmjax.train(*given, model=wrong, gradient="hand", **options)


PLUGIN = """
import jax.numpy as jnp, fmjax
init = lambda key, n, fields, k: {"w": jnp.zeros(n)}
score = lambda p, x, fields: jnp.sin(p["w"]) @ x
fmjax.register("right", fmjax.make_model(init, score, grad=lambda p, x: {"w": jnp.cos(p["w"]) * x}))
fmjax.register("wrong", fmjax.make_model(init, score, grad=lambda p, x: {"w": x}))
"""


def test_the_command_checks_a_plugins_model(command, capfd):
    Path("mine.py").write_text(PLUGIN)
    assert "ok" in command("check-gradients --model right --plugin mine.py")
    assert fmjax.cli.main(["check-gradients", "--model", "wrong", "--plugin", "mine.py"]) == 1
    assert "WRONG" in capfd.readouterr().out


def test_float64_stays_float64_through_training_and_scoring(rng):
    ids, values = field_rows(rng, 30).ids, rng.normal(size=(30, 6))
    rows = fmjax.Rows.from_ids(ids, values, features=40, dtype=np.float64)
    params, y, x = random_params(rng, 40, 3, dtype=np.float64), rng.normal(size=30), dense(rows)
    with jax.enable_x64(True):
        scores = jax.vmap(fmjax.score_dense, (None, 0))
        grads = jax.grad(lambda p: jax.vmap(fmjax.losses.squared)(scores(p, x), y).sum())(params)
        options = {"epochs": 1, "batch_size": 30, "optimizer": optax.sgd(0.01)}
        for given in (rows, x, rows.to_sparse()):
            np.testing.assert_allclose(fmjax.Scorer(params)(given), fm_scores(params, x), 1e-11)
            found = fmjax.train(params, given, y, task="regression", **options).params
            for after, before, grad in zip(found, params, grads, strict=True):
                np.testing.assert_allclose(after, before - 0.01 * grad, 0, 1e-13)


def test_a_hypergradient_through_ftrl_matches_a_finite_difference(rng):
    params = random_params(rng, 50, 2, dtype=np.float64)  # ten features never occur
    batch = fmjax.Batch(field_rows(rng, 20).ids, None, rng.normal(size=20))

    @jax.jit
    def last_loss(rate):
        init, step = fmjax.optax_solver(fmjax.ftrl(rate), fmjax.losses.squared, updates="dense")
        return jax.lax.scan(lambda state, _: step(state, batch), init(params), length=3)[1][-1]

    with jax.enable_x64(True):
        numeric = (last_loss(jnp.float64(0.1 + 1e-6)) - last_loss(jnp.float64(0.1 - 1e-6))) / 2e-6
        assert float(jax.grad(last_loss)(0.1)) == pytest.approx(float(numeric), 1e-5)
