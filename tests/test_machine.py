"""Machines with few cores, no home folder, a damaged cache, or several hosts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import joblib
import platformdirs
import pytest

from fmjax import machine
from fmjax.files import cache_folder


def python(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", "if True:" + code, *arguments],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    machine._quota.cache_clear()
    yield
    machine._quota.cache_clear()


@pytest.mark.parametrize(
    ("asked", "expected"),
    {"1": 1, " 3 ": 3, "4,2": 4, "64": 6, "": 6, "0": 6, "-2": 6, "many": 6, "2.5": 6}.items(),
)
def test_cores_are_limited_by_the_quota_and_by_openmp(asked, expected, eight_cores, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", iter([6]).__next__)  # it may be asked only once
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert machine.available_cores() == machine.available_cores() == expected


def test_cores_are_counted_without_joblib(eight_cores, monkeypatch):
    monkeypatch.setitem(sys.modules, "joblib", None)
    assert machine.available_cores() == 8


@pytest.mark.parametrize("usual", [lambda _: "~/.cache", lambda _: Path("~no one").expanduser()])
def test_without_a_home_the_cache_is_temporary(usual, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FMJAX_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_dir", usual)
    assert cache_folder().is_dir() and cache_folder() == cache_folder()
    assert list(tmp_path.iterdir()) == []


def test_a_read_only_cache_still_serves_to_read(tmp_path, monkeypatch):
    monkeypatch.setenv("FMJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda _, mode: not mode & os.W_OK)  # root may write anywhere
    assert cache_folder(writable=False) == tmp_path != cache_folder()


def test_a_temporary_cache_is_removed_at_exit(tmp_path):
    (tmp_path / "file").touch()
    code = """
        from fmjax.files import cache_folder
        (cache_folder() / "entry").touch()
        print(cache_folder().parent)
    """
    run = python(code, FMJAX_CACHE=str(tmp_path / "file/cache"), TMPDIR=str(tmp_path))
    assert run.communicate() == (f"{tmp_path}\n", "")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_a_damaged_entry_of_xla_is_written_again_in_silence(tmp_path):
    code = """
        import jax, numpy as np, warnings
        from fmjax.files import cache_folder
        from fmjax.xla_cache import enable_xla_cache

        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        enable_xla_cache()

        def run():
            jax.clear_caches(), hits.clear()
            return float(jax.jit(lambda x: x * 2)(np.float32(3))), sum(hits)

        assert run() == (6, 0)
        [entry] = (cache_folder() / "xla").iterdir()
        sound = entry.read_bytes()
        for damaged in [b"", sound[:-9], bytes(len(sound)), b"garbage", b"garbage"]:
            entry.write_bytes(damaged)
            assert [run(), run()] == [(6, 0), (6, 1)]
        warnings.warn("others still show")
    """
    _, errors = python(code, FMJAX_CACHE=str(tmp_path)).communicate()
    assert errors.count("Warning") == 1 and "UserWarning: others still show" in errors, errors


def test_hosts_wait_for_the_first_and_stop_if_any_fails(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = """
        import os, sys, time, jax
        from fmjax.experiment.streaming import _first_host_first

        address, host, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
        jax.distributed.initialize(
            address, 2, host, coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        with _first_host_first():
            if host == 0:
                time.sleep(1.5)  # more than one heartbeat
                os.mkdir(folder + "/built")
            print("saw", *os.listdir(folder))
        for failing in (0, 1):
            try:
                with _first_host_first():
                    if host == failing:
                        raise OSError("disk full")
            except Exception as error:
                print("saw", error)
    """
    hosts = [python(code, address, host, str(tmp_path)) for host in "01"]
    try:
        printed = [host.communicate(timeout=200)[0].splitlines() for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    other = "host {} could not prepare the data; see its error".format
    assert [[line[4:] for line in lines if line.startswith("saw ")] for lines in printed] == [
        ["built", "disk full", other(1)],
        ["built", other(0), "disk full"],
    ]
