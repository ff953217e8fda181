import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import fm_scores, random_params

import fmjax
from fmjax.models.fm import FM

FORMS = ["pairwise", "dense", "fields", "sparse"]


def arguments(form, ids, values, features):
    x = np.zeros(features, values.dtype)
    x[ids] = 1 if form == "fields" else values
    return {"fields": (ids,), "sparse": (ids, values)}.get(form, (x,)), x


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_each_form_and_its_hand_gradient_match_the_definition(form, dtype, tolerance):
    score, by_hand = getattr(fmjax, f"score_{form}"), getattr(fmjax, f"grad_{form}")
    compiled = jax.jit(lambda *args: (score(*args), by_hand(*args), jax.grad(score)(*args)))

    @given(st.integers(0, 2**32 - 1))
    def check(seed):
        rng = np.random.default_rng(seed)
        params, values = random_params(rng, 9, 3, 1, dtype), rng.normal(size=4).astype(dtype)
        args, x = arguments(form, rng.permutation(9)[:4], values, 9)
        found, hand, auto = compiled(params, *args)
        assert found.dtype == dtype
        np.testing.assert_allclose(found, fm_scores(params, x[None])[0], tolerance, tolerance)
        for a, b in zip(hand, auto, strict=True):
            np.testing.assert_allclose(a, b, tolerance, tolerance)

    with jax.enable_x64(dtype == np.float64):
        check()


def test_padding_changes_neither_score_nor_gradient(rng):
    params = random_params(rng, 6, 2)
    plain = np.array([0, 4]), np.float32([2, -1])
    padded = np.array([0, 4, 0, 0]), np.float32([2, -1, 0, 0])
    for function in (fmjax.score_sparse, fmjax.grad_sparse):
        found, expected = (jax.tree.leaves(function(params, *row)) for row in (padded, plain))
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-6)


def test_an_id_outside_the_table_scores_nan(rng):
    scores = jax.vmap(fmjax.score_fields, (None, 0))(
        random_params(rng, 6, 2), np.array([[0, 5], [0, 6], [-1, 2]])
    )
    assert np.isnan(scores).tolist() == [False, True, True]


def test_the_trainable_model_is_the_same_function(rng):
    params, x = random_params(rng, 7, 3), rng.normal(size=7).astype(np.float32)
    assert abs(FM.score(params, x, None) - fmjax.score_dense(params, x)) < 1e-6


def test_initialisers_have_their_stated_spread():
    key = jax.random.key(0)
    assert fmjax.init(key, features=500, rank=20, scale=0.1).v.std() == pytest.approx(0.1, 0.03)
    v = fmjax.init(key, features=500, rank=20, initializer="xavier").v
    assert abs(v).max() == pytest.approx((6 / 520) ** 0.5, 0.01)


def test_the_dense_module_wraps_the_dense_form(rng):
    module, x = fmjax.DenseFM(rank=3), rng.normal(size=(2, 5, 7)).astype(np.float32)
    params = random_params(rng, 7, 3)
    assert jax.tree.map(np.shape, module.init(jax.random.key(0), x)["params"])["v"] == (7, 3)
    found = module.apply({"params": params._asdict()}, x)
    np.testing.assert_allclose(found.ravel(), fm_scores(params, x.reshape(10, 7)), atol=1e-5)


def test_the_field_module_takes_local_ids_and_never_reads_the_next_field(rng):
    w0, w, v = params = random_params(rng, 7, 3)
    variables = {"params": {"linear": {"w0": w0, "w": w}, "embedding": {"v": v}}}
    module, ids = fmjax.FieldFM((3, 4), rank=3), np.array([[2, 1], [3, 0], [0, -1], [2**32, 0]])
    assert jax.tree.structure(module.init(jax.random.key(0), ids)) == jax.tree.structure(variables)
    found = module.apply(variables, ids)
    assert abs(found[0] - fmjax.score_fields(params, np.array([2, 4]))) < 1e-6
    assert np.isnan(found[1:]).all()


def test_the_interaction_can_stay_a_vector(rng):
    v = rng.normal(size=(2, 3, 4)).astype(np.float32)
    expected = v[:, 0] * v[:, 1] + v[:, 0] * v[:, 2] + v[:, 1] * v[:, 2]
    found = fmjax.Interaction(reduce_sum=False).apply({}, v)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_command_checks_all_four_forms(command):
    table = command("check-gradients")
    assert all(table.count(f"score_{form}") == 3 for form in FORMS)
    assert table.count(" ok") == 12
    assert not jax.config.jax_enable_x64


def test_a_researchers_gradient_is_checked_in_float64():
    params, x = {"a": np.float32([1, 2]), "b": [3.0]}, np.float32([0.5, -1])

    def f(p, x):
        assert p["a"].dtype == x.dtype == np.float64
        return jnp.sum(jnp.sin(p["a"]) * x) * p["b"][0]

    def gradient(p, x, error=0.0):
        return {"a": jnp.cos(p["a"]) * x * p["b"][0] + error, "b": [jnp.sum(jnp.sin(p["a"]) * x)]}

    assert fmjax.check_gradients(f, gradient, params, x).passed
    for error in (1e-6, np.nan):
        with pytest.raises(fmjax.GradientError) as caught:
            fmjax.check_gradients(f, lambda p, x, error=error: gradient(p, x, error), params, x)
        assert [row.leaf for row in caught.value.report.rows if not row.passed] == ["a"]


def test_finite_differences_catch_a_wrong_custom_derivative():
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvp(lambda x, dx: (x[0] ** 2, 3 * x[0] * dx[0]))
    with pytest.raises(fmjax.GradientError):
        fmjax.check_gradients(square, lambda x: 3 * x, 2.0)
