"""A pickle with bytecode of another Python keeps its data, and never runs that bytecode."""

import json
import pickle
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fmjax
from fmjax import code_pickles

# Release 0.2.0 pickled these on Python 3.11, with the rows and the code below.
FOLDER = Path(__file__).parent / "stored/0.2.0/python-3.11"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
X = np.random.default_rng(0).normal(size=(200, 3))
Y = X[:, 0] * X[:, 1] > 0


class Weights(NamedTuple):
    w0: object
    v: object


def init(key, features, fields, rank):
    return Weights(jnp.zeros(()), 0.1 * jax.random.normal(key, (features, rank)))


def score(p, x, fields):
    return p.w0 + jnp.tanh(fmjax.interaction(p.v, x)).sum()


def loss(s, t):
    return optax.sigmoid_binary_cross_entropy(s, t)


@pytest.mark.parametrize("kind", ["model", "loss", "optimizer"])
def test_an_estimator_of_an_older_python_goes_on_once_it_has_its_code_again(kind, tmp_path):
    estimator = pickle.loads((FOLDER / f"{kind}.pickle").read_bytes())
    with pytest.raises(fmjax.InputError, match="another version of Python"):
        estimator.partial_fit(X, Y)
    if kind == "optimizer":
        estimator = pickle.loads(pickle.dumps(estimator)).set_params(optimizer=optax.adam(0.01))
    else:
        estimator.save(tmp_path / "model")
        code = fmjax.make_model(init, score) if kind == "model" else loss
        estimator = fmjax.FMClassifier.load(tmp_path / "model", **{kind: code})
    np.testing.assert_allclose(estimator.decision_function(X[:5]), EXPECTED[kind], atol=1e-5)
    updated = estimator.partial_fit(X, Y).decision_function(X[:5])
    np.testing.assert_allclose(updated, EXPECTED[f"{kind} updated"], atol=1e-3)


def test_code_runs_only_under_the_python_that_pickled_it():
    step = 2
    closure = lambda xs: sum(x + step for x in xs)  # noqa: E731
    stamped = code_pickles.dumps(closure)
    for content in (stamped, cloudpickle.dumps(closure)):
        assert code_pickles.loads(content)([1, 2]) == 7
    foreign = code_pickles.loads(b"3.99\n" + stamped.partition(b"\n")[2])
    with pytest.raises(fmjax.InputError, match="another version of Python"):
        foreign([1, 2])


def test_a_jump_of_python_3_11_is_not_taken_for_the_start_of_a_later_function():
    resume, load, jump_if_not_none, return_value = b"\x97\0", b"\x7c\0", b"\x80\0", b"\x53\0"
    assert code_pickles._python_of(resume + load + jump_if_not_none + return_value) is None
