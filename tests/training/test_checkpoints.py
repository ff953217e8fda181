import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from planted import ROUNDING, clicks

import fmjax
from fmjax.training import checkpoints
from fmjax.training.checkpoints import Checkpoints

FIT = "fit train.csv --target rating rank=2"


@pytest.fixture
def bench(command, monkeypatch):
    """`bench.interrupted(n, …)` presses Ctrl-C just before the nth chance to save."""
    clicks(400).drop(columns="clicked").to_csv("train.csv", index=False)

    def interrupted(count, *arguments):
        offer, calls = Checkpoints.offer, []

        def pressed(self, saved):
            calls.append(1)
            if len(calls) == count:
                os.kill(os.getpid(), signal.SIGINT)
            offer(self, saved)

        with monkeypatch.context() as patch:
            patch.setattr(Checkpoints, "offer", pressed)
            return command(*arguments, fails=True)

    command.interrupted = interrupted
    return command


def assert_same(a, b, tolerance=ROUNDING):
    for x, y in zip(*(jax.tree.leaves(fmjax.load(run).params) for run in (a, b)), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("line", "stops"),
    [
        (f"{FIT} epochs=6", [3, 5]),  # during cross-validation, then during the refit
        (f"{FIT} epochs=4 stream=true optimizer=adam schedule=cosine", [2]),
        (f"{FIT} solver=gibbs epochs=8 chains=2 validation_fraction=0.2 refit=false", [6, 5]),
        (f"{FIT} name=nfm dropout=0.3 batch_norm=true dense_optimizer=adamw l2=1 epochs=3", [2]),
        ("fit train.csv task=ranking loss=bpr rank=2 epochs=4", [2]),
    ],
)
def test_ctrl_c_leaves_a_checkpoint_that_resumes_to_the_same_bits(bench, line, stops):
    bench(line, "--out", "whole")
    for count in stops:
        assert "add --resume" in bench.interrupted(count, line, "--out", "run", "--resume")
    assert "unfinished run" in bench(line, "--out", "run", fails=True)
    for _ in range(2):  # a finished run is left as it is
        bench(line, "--out", "run", "--resume")
    assert_same("whole", "run")
    a, b = (
        [row.rpartition(",")[0] for row in Path(r, "history.csv").read_text().split()]
        for r in ("whole", "run")
    )
    assert a == b and not Path("run/checkpoints").exists()


def test_a_changed_config_or_data_set_is_refused(bench):
    bench.interrupted(1, FIT, "--out", "run")
    assert "train.seed changed" in bench(FIT, "seed=1", "--out", "run", "--resume", fails=True)
    clicks(401).drop(columns="clicked").to_csv("train.csv", index=False)
    assert "the data changed" in bench(FIT, "--out", "run", "--resume", fails=True)


@pytest.mark.skipif(jax.device_count() < 4, reason="it needs four devices")
def test_it_resumes_on_another_number_of_devices(bench):
    line = f"{FIT} epochs=4 l2=1 refit=false"
    bench(line, "--out", "whole")
    bench.interrupted(2, line, "devices=4", "shard_tables=true", "--out", "run")
    bench.interrupted(1, line, "devices=2", "--out", "run", "--resume")
    bench(line, "--out", "run", "--resume")
    assert_same("whole", "run", 1e-4)


def test_a_full_disk_is_a_clear_error_and_keeps_the_last_checkpoint(bench, monkeypatch):
    line = f"{FIT} epochs=4 checkpoint_seconds=0"
    bench(line, "--out", "whole")
    bench.interrupted(2, line, "--out", "run")
    real = checkpoints._checkpointer

    def full():
        def save(path, _):
            path.mkdir()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        checkpointer = real()
        checkpointer.save = save
        return checkpointer

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_checkpointer", full)
        assert "the disk is full" in bench(line, "--out", "run", "--resume", fails=True)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["2"]
    bench(line, "--out", "run", "--resume")
    assert_same("whole", "run")


def test_a_killed_process_resumes_to_the_same_bits(bench):
    line = f"{FIT} epochs=60 l2=1 early_stopping=false"
    bench(line, "--out", "whole")
    arguments = [
        sys.executable,
        "-m",
        "fmjax",
        *line.split(),
        "checkpoint_seconds=0",
        "--out",
        "run",
    ]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(Path("run/checkpoints").glob("[3-9]*")):
            time.sleep(0.01)
        process.kill()
    assert not Path("run/metrics.json").exists()
    bench(line, "--out", "run", "--resume")
    assert_same("whole", "run")
