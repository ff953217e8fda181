"""What this machine has: cores, memory, and perhaps an accelerator."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import jax

from fmjax.errors import InputError
from fmjax.rows import MAX_FEATURES

# Of the parameters: the start, the result, a snapshot, and the optimiser's state of each.
COPIES = 6
BYTES_BESIDE = 64  # for each feature: counts, penalties, fields
_SHARERS = ContextVar("the processes that share the cores", default=1)


def available_cores() -> int:
    """Count the cores to use: the least of the affinity, a CPU quota and `OMP_NUM_THREADS`."""
    cores = os.process_cpu_count()
    with contextlib.suppress(ValueError):  # in a list, the first is for the outermost threads
        asked = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])
        cores = min(cores or 1, asked) if asked > 0 else cores
    return max(min(cores, _quota()) // _SHARERS.get(), 1) if cores and cores > 1 else 1


@contextlib.contextmanager
def sharing_cores(processes: int) -> Iterator[None]:
    """Within it, this thread's work takes one process's share of the cores."""
    from threadpoolctl import threadpool_limits

    token = _SHARERS.set(processes)
    try:
        with threadpool_limits(available_cores()):
            yield
    finally:
        _SHARERS.reset(token)


@cache
def _quota() -> int:
    """Count the cores that a container allows. The functional core must work without joblib."""
    try:
        from joblib import cpu_count
    except ImportError:
        return os.cpu_count() or 1
    return int(cpu_count())


def accelerator() -> str | None:
    """Such as "GPU", if that is JAX's default device."""
    return None if jax.default_backend() == "cpu" else jax.default_backend().upper()


def check_fits(features: int, floats_each: int, cause: Callable[[], str]) -> None:
    """Refuse a model that cannot fit, before any of it is allocated."""
    need = features * (4 * COPIES * floats_each + BYTES_BESIDE)
    if features >= MAX_FEATURES or need > _memory():
        raise InputError(
            f"{cause()}, so the model needs about {need / 1e9:,.0f} GB, and this machine has "
            f"{_memory() / 1e9:,.0f} GB; hash the ids with data.hash_buckets, or lower the rank"
        )


def _memory() -> float:
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(ValueError, OSError):  # a container's own limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
