"""fmjax's side of each case, through its public interfaces."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from timing import log_loss, serve, timed
from workloads import Workload, dense_rows, flights_csv, interactions, quality, real

import fmjax

XLEARN_BEST = 0.499  # on the click log that `--clicks` gives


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
    history = _train(*_rows(work)[:2], epochs=3, **options).history
    return {
        "cold": history[0]["seconds"],
        "seconds": np.median([h["seconds"] for h in history[1:]]),
    }


def converge(work: Workload) -> dict:
    """The time to xLearn's best test log loss, with the test rows scored after each epoch."""
    x, y, *test = _rows(work)
    history = _train(x, y, validation=tuple(test), epochs=4).history
    losses = np.array([h["validation_log_loss"] for h in history])
    needed = history[: np.argmax(losses <= max(XLEARN_BEST, losses.min())) + 1]
    return {"seconds": sum(h["seconds"] for h in needed), "log_loss": losses.min()}


def parse(work: Workload) -> dict:
    from fmjax.data.sources import as_source

    return timed(lambda: as_source(work.text()))


def _process(*arguments: str) -> dict:
    return timed(
        lambda: subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True),
        6,
    ) | {"peak_gb": None}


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


def rank(data: str, **options: object) -> dict:
    (x, _, test, _), model = real(data), fmjax.FMRanker(**options)
    return timed(lambda: model.fit(x)) | {"ndcg": model.score(test)}


def top_k(users: int, items: int) -> dict:
    """The ratio to the matrix product alone, and the share of a sample that equals brute force."""
    table = interactions(users, items)
    model = fmjax.FMRanker(epochs=1).fit(table).model_
    found = timed(lambda: model.recommend(np.arange(users), 10))
    (ids, p), q = (
        model.recommender().item_vectors(),
        model.recommender().query_vectors(np.arange(users)),
    )
    scores = q[:50] @ p.T
    for user in range(50):
        scores[user, np.isin(ids, table["item"][table["user"] == user])] = -np.inf
    same = ids[np.argsort(-scores)[:, :10]].ravel() == model.recommend(np.arange(50), 10).item
    some, out = min(users, 256), np.empty((min(users, 256), min(items, 4096)), "f4")
    tile = timed(lambda: np.matmul(q[:some], p[:4096].T, out=out), 0.5)["seconds"]
    return found | {
        "exact": same.mean(),
        "over_product": found["seconds"] / (tile * users * items / out.size),
    }


def _flights_model(rows: int) -> tuple:
    x, y, *_ = real("flights")
    return fmjax.FMClassifier(epochs=1, early_stopping=False, categorical=list(x)).fit(x, y), x[
        :rows
    ]


def explain(rows: int) -> dict:
    model, x = _flights_model(rows)
    return timed(lambda: model.explain(x).values)


def encode(rows: int) -> dict:
    model, x = _flights_model(rows)
    return timed(lambda: model.model_.encode(x))


def read_table(rows: int) -> dict:
    from fmjax.data.sources import as_source

    with flights_csv(rows) as path:
        return timed(lambda: [table[name] for table in [as_source(path)] for name in table.names])


def save_and_load(work: Workload) -> dict:
    x, y, *_ = work.matrices()
    model = _small_fit(x, y)
    return timed(lambda: _reloaded(model))


def predict_command(work: Workload) -> dict:
    x, y, *_ = work.matrices()
    with tempfile.TemporaryDirectory() as folder:
        _small_fit(x[:10_000], y[:10_000]).save(folder + "/model")
        del x, y
        return _process(
            "-m", "fmjax", "predict", folder + "/model", work.text(), "-o", folder + "/out"
        )


def stream(work: Workload, copies: int) -> dict:
    """Seconds an epoch for each copy of the file, so that it compares with an epoch in memory."""
    with tempfile.TemporaryDirectory(dir=work.stem.parent) as folder:
        os.environ["FMJAX_CACHE"] = folder + "/cache"
        for copy in range(copies):
            os.link(work.text(), f"{folder}/{copy}.svm")
        began = time.perf_counter()
        run = fmjax.run(
            {"data": {"train": folder + "/*.svm"}},
            stream=copies > 1,
            epochs=2,
            early_stopping=False,
        )
        before = time.perf_counter() - began - run.metrics["train_seconds"]
    return {"seconds": run.history[-1]["seconds"] / copies, "seconds_to_read": before}


if __name__ == "__main__":
    serve(globals())
