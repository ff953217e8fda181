import gc
import os
import signal
import tempfile

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
gc.set_threshold(50_000)  # tracing makes many objects, and collecting them often is slow

# Before JAX starts. Most of the tests' time is compilation, which needs no optimising here.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share a GPU
_cache = tempfile.TemporaryDirectory(prefix="fmjax-tests-")
os.environ.setdefault("FMJAX_CACHE", _cache.name)

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from fmjax import metrics, objectives
from fmjax.cli import main
from fmjax.models import registry

jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(  # for `make fuzz`
    "long", settings.get_profile("quick"), max_examples=3000, derandomize=False
)
settings.load_profile("quick")


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Run `fmjax …` in a scratch folder, and return its output; or its one line if it `fails`."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, fails=False):
        capfd.readouterr()
        status = main([*line.split(), *map(str, more)])
        run.out, run.err = capfd.readouterr()
        assert bool(status) == fails, run.err
        if fails:
            assert run.err.startswith("fmjax: error: ") and run.err.count("\n") == 1, run.err
        return run.err if fails else run.out

    return run


@pytest.fixture(autouse=True)
def forget_registered_names():
    tables = objectives.OBJECTIVES, objectives.METRICS, registry.MODELS, metrics.HIGHER_IS_BETTER
    before = [table.copy() for table in tables]
    yield
    for table, content in zip(tables, before, strict=True):
        table.clear()
        table.update(content)
