"""Kernels at the edges: extreme integers, a damaged cache, and several callers at once."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from jax import lax
from threadpoolctl import threadpool_info

from fmjax.kernels import topk
from fmjax.kernels.builder import Kernel
from fmjax.kernels.numba_cache import cached_njit

LOW, HIGH = -(2**31), 2**31 - 1
INTEGERS = np.int32([0, 1, -1, 5, -7, 31, 32, 33, -32, 256, 2**24 + 1, LOW, HIGH])
FLOATS = np.float32(
    [0, -0.0, 0.9, -1.9, 2**31 - 128, 2**31, LOW, LOW - 256, 1e30, -1e30, np.inf, -np.inf, np.nan]
)
BINARY = (
    "add sub mul max min lt le gt ge eq ne shift_left shift_right_arithmetic "
    "bitwise_and bitwise_or bitwise_xor"
)
OTHERS = {
    "neg": lambda x, y: -x,
    "not": lambda x, y: ~x,
    "sign": lambda x, y: lax.sign(x),
    "square": lambda x, y: lax.square(x),
    "cube": lambda x, y: x**3,
    "clamp": lambda x, y: lax.clamp(y, x, np.int32(32)),
    "literals": lambda x, y: (x + HIGH) ^ (y * (2**24 + 1)) ^ LOW,
    "literal shifts": lambda x, y: (x << 32) + (x >> 40) + (y << -1),
    "to bool": lambda x, y: x.astype(bool),
    "to float and back": lambda x, y: x.astype(np.float32).astype(np.int32),
    "order of bools": lambda x, y: lax.max(x > 0, y > 0) ^ ((x > 1) < (y > 1)),
}


def check(function, *arrays):
    def as_integers(*xs):
        return function(*xs).astype(jnp.int32)

    k, inputs = Kernel(), tuple(array[None] for array in arrays)
    result = k.apply(as_integers, *k.table("inputs", inputs)[0])
    out = np.zeros((1, *result.shape), np.int32)
    k.table("out", out)[0] = result
    k.finish().bind(inputs=inputs, out=out)(0)
    np.testing.assert_array_equal(out[0], jax.jit(as_integers)(*arrays))


@pytest.mark.parametrize("dtype", [np.int32, bool])
def test_a_cast_of_floats_equals_xla(dtype):
    check(lambda x: x.astype(dtype), FLOATS)


@pytest.mark.parametrize("name", [*BINARY.split(), *OTHERS])
def test_an_integer_primitive_equals_xla_on_each_pair_of_edges(name):
    check(OTHERS.get(name) or getattr(lax, name), *map(np.ravel, np.meshgrid(INTEGERS, INTEGERS)))


def double(x):
    return 2 * x


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:-9],
    "zeroed": lambda data: bytes(len(data)),
    "garbage": lambda data: data[::-1],
    "flipped": lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
}


def run_afresh(x):
    """Return the result, and whether its code came from the cache."""
    kernel = cached_njit()(double)
    return kernel(x), bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_numba_code_is_written_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("FMJAX_CACHE", str(tmp_path))
    before = numba.config.CACHE_DIR
    assert run_afresh(3) == (6, False)
    [stored] = (tmp_path / "kernels").iterdir()
    stored.write_bytes(DAMAGE[damage](stored.read_bytes()))
    assert [run_afresh(3), run_afresh(3), run_afresh(0.25)] == [(6, False), (6, True), (0.5, False)]
    assert before == numba.config.CACHE_DIR


def test_numba_code_runs_where_nothing_can_be_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("FMJAX_CACHE", str(tmp_path))
    (tmp_path / "kernels").touch()
    assert [run_afresh(3), run_afresh(3)] == [(6, False), (6, False)]


def test_concurrent_searches_leave_blas_as_it_was(monkeypatch, rng):
    queries, items = rng.normal(size=(2 * topk.QUERIES + 1, 4)), rng.normal(size=(30, 4))
    skip = np.zeros(len(queries) + 1, np.int64), np.zeros(0, np.int32)
    topk.top_k(queries, items, 1, skip, 1)  # loads the BLAS
    share, during = topk.share, []

    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def slow_share(*arguments):
        time.sleep(0.02)  # lets the other callers in, if anything does
        during.extend(blas_threads())
        share(*arguments)

    monkeypatch.setattr(topk, "share", slow_share)
    before = blas_threads()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: topk.top_k(queries, items, 1, skip, 2), range(8)))
    assert blas_threads() == before
    assert set(during) == {1} or sys.platform == "darwin"  # Accelerate has no limit to set
    for best, _ in results:
        np.testing.assert_array_equal(best[:, 0], (queries @ items.T).argmax(1))
