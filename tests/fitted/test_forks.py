"""A server loads its models, and then forks its workers."""

import json
import socket
import subprocess
import sys
from http.client import HTTPConnection

import numpy as np
import pytest
from planted import FEATURES, clicks

import fmjax

pytest.importorskip("gunicorn")

APP = """
import json, fmjax

MODELS = {name: fmjax.load(name) for name in %r}
ROW = {"user": 101, "item": "a", "price": 20.0, "0": 1.0, "1": 2.0}
if %r:
    MODELS["deepfm"].predict(ROW)

def app(request, respond):
    respond("200 OK", [])
    try:
        return [json.dumps(MODELS[request["PATH_INFO"][1:]].predict(ROW).tolist()).encode()]
    except fmjax.InputError as error:
        return [json.dumps(str(error)).encode()]
"""


def answers(folder, names, starts_jax):
    (folder / "app.py").write_text(APP % (names, starts_jax))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        line = (
            f"-m gunicorn --preload --graceful-timeout 90 --bind fd://{listener.fileno()} app:app"
        )
        server = subprocess.Popen(
            [sys.executable, *line.split()], cwd=folder, pass_fds=[listener.fileno()]
        )
        connection = HTTPConnection(*listener.getsockname(), timeout=60)
    try:
        for name in names:
            connection.request("GET", f"/{name}")
            yield json.load(connection.getresponse())
    finally:
        connection.close()
        server.terminate()
        server.wait(60)  # the worker must also be able to exit


def test_workers_predict_unless_jax_started_before_the_fork(tmp_path, rng):
    frame, expected = clicks(200), {}
    row = {"user": 101, "item": "a", "price": 20.0, "0": 1.0, "1": 2.0}
    tasks = {
        "fm": (fmjax.FMRegressor(2, epochs=1), frame[FEATURES]),
        "deepfm": (fmjax.FMRegressor(2, epochs=1, model="deepfm"), frame[FEATURES]),
        "gibbs": (fmjax.FMRegressor(2, epochs=3, solver="gibbs"), frame[FEATURES]),
        "dense": (fmjax.FMRegressor(2, epochs=1, numbers="scaled"), rng.normal(size=(200, 2))),
    }
    for name, (model, X) in tasks.items():
        model.fit(X, frame.rating).save(tmp_path / name)
        expected[name] = model.model_.predict(row)
    found = list(answers(tmp_path, list(expected), False))
    np.testing.assert_allclose(found, list(expected.values()), 1e-5)
    on_kernels, refusal = answers(tmp_path, ["fm", "deepfm"], True)
    assert on_kernels == found[0] and "without --preload" in refusal
