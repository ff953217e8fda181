"""Streaming, several devices and hosts, and lowering for accelerators."""

import gc
import io
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from planted import clicks, field_rows, ragged_rows, random_params

import fmjax
from fmjax.executors import large_tables, mesh
from fmjax.executors.choice import make_trainer
from fmjax.executors.mesh import _batches
from fmjax.experiment import streaming
from fmjax.fitted import evaluation
from fmjax.io import delimited, sources, sparse_text, writers
from fmjax.rows import Dataset
from fmjax.solvers.sgd import Sgd
from fmjax.training import fit_sgd

FRAME = clicks(3001).drop(columns="rating")
FIT = "fit train.csv --target clicked stream=true epochs=3"
four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="it needs four devices")


@pytest.fixture
def small_parts(monkeypatch, tmp_path):
    monkeypatch.setenv("FMJAX_CACHE", str(tmp_path / "cache"))
    for module, name, value in [
        (sources, "CHUNK_CELLS", 1500),
        (delimited, "BLOCK", 2000),
        (sparse_text, "BLOCK", 2000),
        (streaming, "ENTRIES_PER_SHARD", 3000),
        (streaming, "VALIDATION_ROWS", 700),
        (evaluation, "SAMPLE", 2000),
    ]:
        monkeypatch.setattr(module, name, value)


def test_a_sorted_glob_streams_shuffled_and_is_encoded_once(command, small_parts, monkeypatch):
    ordered = FRAME.sort_values("clicked").assign(item=lambda f: [*f.item[:-1], "once"])
    ordered[:1000].to_csv("part-1.csv.gz", index=False)
    ordered[1000:].iloc[:, ::-1].to_csv("part-2.csv", index=False)
    clicks(seed=1).to_parquet("test.parquet")
    config = {"data": {"train": "part-*", "test": "test.parquet", "target": "clicked"}}
    whole, streamed = (fmjax.run(config, stream=stream) for stream in (False, True))
    assert streamed.metrics["test"]["auc"] > whole.metrics["test"]["auc"] - 0.015
    assert streamed.metrics["rows"]["train"] + streamed.metrics["rows"]["validation"] == 3001
    assert "item=once" in streamed.model.feature_names
    shards = [np.fromfile(path, np.float32) for path in Path("cache").glob("data/*/train/*.y")]
    assert len(shards) > 3 and all(abs(y.mean() - FRAME.clicked.mean()) < 0.08 for y in shards)

    with monkeypatch.context() as patch:
        patch.setattr(streaming, "_build", None)
        assert fmjax.run(config, stream=True).metrics["test"] == streamed.metrics["test"]
    ordered[:999].to_csv("part-1.csv.gz", index=False)
    fmjax.run(config, stream=True, epochs=1)
    assert len(list(Path("cache/data").iterdir())) == 2


def test_sparse_text_streams_with_every_row_in_one_split(command, small_parts, rng):
    lines = [
        f"{i % 2} {i % 2}:1 {2 + i // 100}:{1 if i < 900 else 50}" + " 99:1" * (i % 7 == 0)
        for i in range(2000)
    ]
    Path("train.svm").write_text("\n".join(lines))
    for executor in ("fused", "xla"):
        found = fmjax.run(
            {"data": {"train": "train.svm"}},
            stream=True,
            test_fraction=0.2,
            epochs=2,
            executor=executor,
        )
        assert sum(found.metrics["rows"].values()) == 2000 and found.metrics["test"]["auc"] == 1
    Path("bad.svm").write_text("\n".join([*lines, "1 x"]))
    assert "bad.svm:2001" in command("fit bad.svm stream=true", fails=True)


def test_predict_and_evaluate_go_part_by_part(command, small_parts):
    FRAME.to_csv("train.csv", index_label="id")
    command("fit train.csv --target clicked epochs=2 --out run")
    model = fmjax.load("run")
    assert len(list(model.sources("train.csv"))) > 5
    lines = command("predict run train.csv --keep id").splitlines()
    np.testing.assert_allclose(
        np.loadtxt(lines[1:], delimiter=",")[:, :2].T,
        [range(3001), model.predict_proba(FRAME)[:, 1]],
    )
    whole, parts = model.evaluate(FRAME)["metrics"], model.evaluate("train.csv")["metrics"]
    assert parts["log_loss"] == pytest.approx(whole["log_loss"], 1e-12)
    assert parts["auc"] == pytest.approx(whole["auc"], abs=0.02)


@four_devices
@pytest.mark.parametrize(("shard", "ragged"), [(False, False), (True, False), (True, True)])
def test_four_devices_match_one_when_nothing_divides_evenly(shard, ragged, rng):
    rows = ragged_rows(rng, 103, 41) if ragged else field_rows(rng, 103, dims=[12, 9, 20])
    params, y = random_params(rng, 41, 3), rng.integers(0, 2, 103)
    options = {"task": "binary", "epochs": 3, "batch_size": 18, "l2": 0.5, "validation": (rows, y)}
    options |= {"optimizer": optax.adam(0.01, eps=1e-3), "weight": rng.random(103)}
    one = fmjax.train(params, rows, y, **options)
    four = fmjax.train(params, rows, y, devices=4, shard_tables=shard, **options)
    for a, b in zip(jax.tree.leaves(one.state[:2]), jax.tree.leaves(four.state[:2]), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)
    assert four.history[-1] | {"seconds": 0} == pytest.approx(
        one.history[-1] | {"seconds": 0}, 1e-4
    )


@four_devices
@pytest.mark.parametrize("shard", [False, True])
def test_nothing_of_the_vocabularys_size_crosses_between_devices(shard, rng):
    rows, sgd = (
        field_rows(rng, 8, dims=[20_000, 20_000]),
        Sgd(optax.adagrad(0.1), fmjax.losses.squared),
    )
    data, state = (
        Dataset(rows, np.zeros(8, np.float32)),
        sgd.init(random_params(rng, 40_000, 2)),
    )
    trainer = make_trainer(sgd, state, data, 8, "xla", None, 4, shard)[0]
    assert trainer._state.params.v.addressable_data(0).shape == (10_000 if shard else 40_000, 2)
    text = (
        trainer.steps.lower(trainer._state, _batches(data, np.arange(8)[None], 2), 1)
        .compile()
        .as_text()
    )
    crossing = re.findall(r"= (.*) (?:all-\w+|reduce-scatter|collective-permute)\(", text)
    assert crossing and max(int(n) for shapes in crossing for n in re.findall(r"\d+", shapes)) <= 64


def start_hosts(*arguments):
    """Two processes on loopback, for which any sharded table counts as large."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = """if True:
        import functools, sys, jax, fmjax.cli, fmjax.training.fit_sgd
        join = functools.partial(jax.distributed.initialize, heartbeat_timeout_seconds=10)
        jax.distributed.initialize = join  # a survivor may otherwise wait for 100 s
        fmjax.training.fit_sgd.SHARDED_FLOATS = 0
        sys.exit(fmjax.cli.main())
    """
    line = [sys.executable, "-c", code, *arguments, "--coordinator", address, "--hosts", "2"]
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}}
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [subprocess.Popen([*line, "--host-id", i], **options) for i in "01"]


def finish(hosts):
    try:
        return [(host.communicate(timeout=200)[0], host.returncode) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


@four_devices
def test_two_processes_match_one_after_one_is_lost_and_they_resume(command, monkeypatch):
    monkeypatch.setattr(fit_sgd, "SHARDED_FLOATS", 0)
    FRAME.to_csv("train.csv", index=False)
    line = FIT.replace("epochs=3", "epochs=6 patience=6 shard_tables=true")
    command(line, "--out", "one")
    arguments = [*line.split(), "checkpoint_seconds=0", "--out", "two", "--resume"]
    hosts = start_hosts(*arguments)
    while not list(Path("two/checkpoints").glob("[2-9]/sharded/best.*")):
        assert hosts[0].poll() is None
        time.sleep(0.005)
    hosts[1].kill()
    assert all(status for _, status in finish(hosts)) and not Path("two/metrics.json").exists()

    (printed, first), (_, second) = finish(start_hosts(*arguments))
    assert (first, second) == (0, 0) and "4 devices" in printed
    np.testing.assert_allclose(
        *(fmjax.load(run).decision_function(FRAME) for run in ("one", "two")), atol=2e-4
    )


@four_devices
def test_large_tables_are_drawn_by_block_and_come_back_mapped(monkeypatch, tmp_path):
    monkeypatch.setenv("FMJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(fit_sgd, "SHARDED_FLOATS", 0)
    for module in (fit_sgd, large_tables, mesh):
        monkeypatch.setattr(module, "BLOCK_ROWS", 7)
    options = {"shard_tables": True, "epochs": 2, "early_stopping": False, "average": False}
    x, y = FRAME.drop(columns="clicked"), FRAME.clicked
    three, four = (fmjax.FMClassifier(2, devices=n, **options).fit(x, y) for n in (3, 4))
    np.testing.assert_allclose(three.predict_proba(x), four.predict_proba(x), atol=1e-4)
    assert len(np.unique(four.model_.params.v, axis=0)) == len(four.model_.params.v)
    assert isinstance(four.model_.record.params["v"].base, np.memmap)
    del three, four
    gc.collect()
    assert not list(tmp_path.glob("tables/*"))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_and_the_sweep_lower_for_accelerators(platform, rng):
    rows, y = field_rows(rng, 16), np.arange(16) % 2
    params, (init, step) = (
        random_params(rng, 40, 4),
        fmjax.optax_solver(optax.adagrad(0.1), fmjax.losses.logistic),
    )
    cases = [(step, init(params), fmjax.Batch(rows.ids, None, np.float32(y)))]
    for task in ("regression", "binary"):
        data, (init, step) = fmjax.sweep_data(rows, y, task=task), fmjax.gibbs_solver(task)
        cases.append((step, init(params, data), data))
    for step, *arguments in cases:
        text = jax.export.export(jax.jit(step), platforms=[platform])(*arguments).mlir_module()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert "callback" not in text and all("HIGHEST" in line for line in products)


def test_explaining_part_by_part_gives_the_same_file(command, monkeypatch):
    clicks(300).to_parquet("rows.parquet")
    command("fit rows.parquet --target clicked epochs=1 --out run")
    whole = command("explain run rows.parquet --keep user")
    monkeypatch.setattr(sources, "CHUNK_CELLS", 500)
    monkeypatch.setattr(writers, "LINES", 32)
    parts = command("explain run rows.parquet --keep user")
    pd.testing.assert_frame_equal(*(pd.read_csv(io.StringIO(t)) for t in (whole, parts)), atol=1e-5)
