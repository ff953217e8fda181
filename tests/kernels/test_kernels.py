"""The lowering, primitive by primitive, against XLA."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fmjax.errors import Unsupported
from fmjax.executors import implicit
from fmjax.io.sources import as_source
from fmjax.kernels import compiler, lowering, threads
from fmjax.kernels.builder import Kernel

SPECIAL = [0, 1, -1, np.inf, -np.inf, np.nan, 1e-30, 1e30, -1e-8, 88, -80, 0.5, 3e-5]
UNARY = (
    "neg abs sqrt rsqrt floor ceil sin cos tanh expm1 erf erfc exp log log1p logistic square sign"
)
BINARY = "add sub mul div max min lt le gt ge eq ne"
OTHERS = {
    "pow": lambda x, y: abs(x) ** jnp.clip(y, -1, 1),
    "integer_pow": lambda x, y: jnp.clip(x, -9, 9) ** 3 + y**-1,
    "select": lambda x, y: jnp.where((x > 0) & ~(y > 1) | (x == y) ^ (y < 0), x, y),
    "clamp": lambda x, y: lax.clamp(-1.0, x, 2.0),
    "is_finite": lambda x, y: jnp.isfinite(x),
    "convert": lambda x, y: ((x > 0).astype(jnp.int32) * 3 - 1).astype(jnp.float32),
    "stop_gradient": lambda x, y: lax.stop_gradient(x),
    "logaddexp": lambda x, y: jnp.logaddexp(x, 0),
}
SHAPED = {
    "sum": lambda x, y: x.sum(),
    "sum of an axis": lambda x, y: x.reshape(3, 7).sum(0) * y.reshape(7, 3).sum(1),
    "max and min": lambda x, y: x.max() - y.min(),
    "transpose": lambda x, y: x.reshape(3, 7).T,
    "slice": lambda x, y: x[2:9] * y[3],
    "broadcast": lambda x, y: x[:3, None] * y[None, :5],
    "concatenate": lambda x, y: jnp.concatenate([x[:2], y, x[5:]]),
    "iota": lambda x, y: x * jnp.arange(21, dtype=jnp.float32),
}


def fused(function, *arrays):
    k = Kernel()
    result = k.apply(function, *k.table("inputs", arrays)[0])
    out = np.zeros((1, *result.shape), result.dtype)
    k.table("out", out)[0] = result
    k.finish().bind(inputs=arrays, out=out)(0)
    return out[0]


def check(function, x, y):
    def as_floats(x, y):
        return function(x, y).astype(jnp.float32)

    x, y = np.float32(x), np.float32(y)
    found = fused(as_floats, x[None], y[None])
    np.testing.assert_allclose(found, as_floats(jnp.asarray(x), jnp.asarray(y)), 2e-6, 1e-37)


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split(), *OTHERS])
def test_an_elementwise_primitive_equals_xla_even_at_nan_and_infinity(name, rng):
    x = np.append(SPECIAL, rng.normal(0, 2, 8))
    function = OTHERS.get(name) or getattr(lax, name)
    check((lambda x, y: function(x)) if name in UNARY.split() else function, x, np.roll(x, 3))


@pytest.mark.parametrize("name", SHAPED)
def test_a_change_of_shape_equals_xla(name, rng):
    check(SHAPED[name], rng.random(21) + 1, rng.random(21) - 2)


def test_what_cannot_be_lowered_is_named():
    with pytest.raises(Unsupported, match="sort"):
        fused(jnp.sort, np.ones((1, 4), np.float32))
    with pytest.raises(Unsupported, match="float64"):
        lowering.trace(jnp.sum, [np.ones(3)])


def test_a_damaged_cache_only_costs_a_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("FMJAX_CACHE", str(tmp_path))
    x = np.float32([[1, 2, 3]])
    for _ in range(2):
        compiler.compile_text.cache_clear()
        assert fused(lambda x: x.sum() * 2, x) == 12
        [stored] = (tmp_path / "kernels").iterdir()
        stored.write_bytes(stored.read_bytes()[:-9])


def test_a_new_rate_needs_no_new_code():
    compiler.compile_text.cache_clear()
    for rate in (0.1, 0.3):
        found = fused(jax.jit(lambda x, rate=rate: x * rate), np.ones((1, 2), np.float32))
        np.testing.assert_allclose(found, rate)
    assert compiler.compile_text.cache_info().misses == 1


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.run_on(2, lambda number: 1 / (1 - number))


def test_the_scanner_needs_no_numba(tmp_path):
    (path := tmp_path / "rows.svm").write_text("1 3:0.5\n")
    assert as_source(path).rows.flat_values.tolist() == [0.5]
    code = f"""if True:
        import sys
        sys.modules["numba"] = None
        from fmjax.io.sources import as_source
        print(as_source({str(path)!r}).rows.flat_values)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0.5]\n"


@pytest.mark.parametrize(("rank", "count"), [(1, 1), (5, 1), (32, 3)])
def test_implicit_als_converges_to_the_least_squares_solution(rank, count, monkeypatch, rng):
    monkeypatch.setattr(implicit, "WORK_PER_THREAD", 1)
    taken = rng.random((20, 30)) < 0.2
    taken[-2:] = False
    matrix = implicit.confidences(*np.nonzero(taken), rng.integers(1, 4, taken.sum()), taken.shape)
    side, b = implicit.Half(matrix, 2.0, 0.4), rng.uniform(0.5, 1.5, 30).astype("f4")
    own, other = (rng.normal(0, 0.3, (n, rank)).astype("f4") for n in taken.shape)
    side.solver(own, other, b, rank + 2, count)()
    for u, c in enumerate(matrix.toarray()):
        weight = np.where(taken[u], c, side.weight[u] * b)
        normal = other.T @ (weight[:, None] * other) + side.l2[u] * np.eye(rank)
        np.testing.assert_allclose(own[u], np.linalg.solve(normal, other.T @ c), atol=1e-4)
