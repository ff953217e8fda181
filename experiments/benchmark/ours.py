"""fmjax's side of each case, through its public interfaces."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from timing import log_loss, serve, timed
from workloads import Workload, dense_rows, quality, real

import fmjax


def _rows(work: Workload) -> tuple:
    arrays, n = work.arrays(), work.rows
    ids, values, features = arrays["ids"], arrays.get("values"), int(arrays["dims"].sum())
    if "starts" in arrays:
        rows = fmjax.Rows.from_ragged(ids, values, arrays["starts"], features=features)
    else:
        rows = fmjax.Rows.from_ids(ids, values, features=features)
    return rows[:n], arrays["y"][:n], rows[n:], arrays["y"][n:]


def _train(
    x: fmjax.Rows,
    y: np.ndarray,
    rank: int = 16,
    model: str = "fm",
    optimizer: str = "adagrad",
    **options: object,
):
    import jax
    import optax

    built = fmjax.get_model(model, hidden=[16, 16])  # the network of torchfm's examples
    transformation = {"adagrad": optax.adagrad(0.03), "adam": optax.adam(0.001)}[optimizer]
    options |= {"optimizer": transformation, "l2": 100.0, "task": "binary", "model": built}
    return fmjax.train(
        built.init(jax.random.key(0), x.features, x.ids.shape[-1], rank), x, y, **options
    )


def epoch(work: Workload, **options: object) -> dict:
    history = _train(*_rows(work)[:2], epochs=5, **options).history
    return {
        "cold": history[0]["seconds"],
        "seconds": np.median([h["seconds"] for h in history[1:]]),
    }


def converge(work: Workload) -> dict:
    """The first epoch is already better than the peer's best; the log loss is our own best."""
    x, y, *test = _rows(work)
    history = _train(x, y, validation=tuple(test), epochs=4).history
    losses = [h["validation_log_loss"] for h in history]
    return {"seconds": history[0]["seconds"], "log_loss": min(losses), "after_one_epoch": losses[0]}


def parse(work: Workload) -> dict:
    from fmjax.data.sources import as_source

    return timed(lambda: as_source(work.text()))


def _process(*arguments: str) -> dict:
    peaks = []

    def once() -> None:
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        peaks.append(usage.ru_maxrss * 1024 / 1e9)

    return timed(once, 10) | {"peak_gb": max(peaks)}


def _command(*arguments: str) -> dict:
    """The first call has an empty cache of compiled code."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FMJAX_CACHE"] = folder
        return _process("-m", "fmjax", *arguments, "--out", folder + "/run", "--overwrite")


def command(work: Workload, epochs: int) -> dict:
    return _command("fit", work.text(), f"epochs={epochs}", "early_stopping=false")


def flights_command() -> dict:
    return _command("run", "flights")


def import_allowance() -> dict:
    return {"seconds": 1.5 * _process("-c", "import jax, optax")["seconds"] + 2, "peak_gb": None}


def fit(work: Workload, epochs: int = 1, **options: object) -> dict:
    x, y, x_test, y_test = work.matrices()
    model = fmjax.FMClassifier(epochs=epochs, early_stopping=False, **options)
    found = timed(lambda: model.fit(x, y))
    return found | {"log_loss": log_loss(model.predict_proba(x_test)[:, 1], y_test)}


def _small_fit(x: object, y: np.ndarray):
    return fmjax.FMClassifier(epochs=1, early_stopping=False).fit(x, y)


def _reloaded(estimator: object) -> "fmjax.Fitted":
    with tempfile.TemporaryDirectory() as folder:
        estimator.save(folder + "/model")
        return fmjax.load(folder + "/model")


def score_function(work: Workload) -> dict:
    x, y, *_ = _rows(work)
    scorer = fmjax.Scorer(_train(x[:10_000], y[:10_000], epochs=1).params)
    return timed(lambda: scorer(x))


def score(work: Workload, first: int | None = None) -> dict:
    x, y, *_ = work.matrices()
    model, part = _small_fit(x[:10_000], y[:10_000]), x[:first]
    model = _reloaded(model) if first else model
    return timed(lambda: model.predict_proba(part))


def score_array(features: int) -> dict:
    x, y = dense_rows(5000, features)
    model = _reloaded(_small_fit(x, y > 0))
    return timed(lambda: model.predict_proba(x[:1]))


def score_dict() -> dict:
    frame = fmjax.load_dataset()
    model = _reloaded(_small_fit(frame.drop(columns="late"), frame.late))
    row = frame.astype({"date": str}).iloc[0].to_dict()
    return timed(lambda: model.predict_proba(row))


def dense(rows: int, features: int, batch_size: int) -> dict:
    import jax
    import optax

    params = fmjax.init(jax.random.key(0), features=features, rank=16)
    options = {"optimizer": optax.adagrad(0.01), "epochs": 7, "batch_size": batch_size}
    history = fmjax.train(params, *dense_rows(rows, features), task="regression", **options).history
    return {
        "cold": history[0]["seconds"],
        "seconds": np.median([h["seconds"] for h in history[1:]]),
    }


def gibbs(data: str, rank: int, sweeps: int, sets: bool = False) -> dict:
    x, y, x_test, y_test = real(data)
    implicit = [("user", "item"), ("item", "user")] if sets else None
    kind = fmjax.FMClassifier if y.max() == 1 else fmjax.FMRegressor
    model = kind(rank, solver="gibbs", epochs=sweeps, categorical=list(x), implicit=implicit)
    found = timed(lambda: model.fit(x, y))
    predicted = model.predict_proba(x_test)[:, 1] if y.max() == 1 else model.predict(x_test)
    return found | quality(predicted, y_test)


if __name__ == "__main__":
    serve(globals())
