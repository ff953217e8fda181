"""fmjax's side of each case, through its public interfaces."""

import os
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, product

import numpy as np
from timing import log_loss, serve, timed, timed_process
from workloads import Workload, column_of, dense_rows, grouped_scores, quality, real

import fmjax


def _rows(work: Workload) -> tuple:
    arrays, n = work.arrays(), work.rows
    ids, values, features = arrays["ids"], arrays.get("values"), int(arrays["dims"].sum())
    if "starts" in arrays:
        rows = fmjax.Rows.from_ragged(ids, values, arrays["starts"], features=features)
    else:
        rows = fmjax.Rows.from_ids(ids, values, features=features)
    return rows[:n], arrays["y"][:n], rows[n:], arrays["y"][n:]


def _own_model(name: str) -> fmjax.Model:
    """A researcher's variant of the FM, written as a pool or as a score."""
    import jax
    import jax.numpy as jnp

    def init(key, features, fields, rank):
        return {"w0": jnp.zeros(()), "v": 0.01 * jax.random.normal(key, (features, rank))}

    def score(params, x, fields):
        return params["w0"] + jnp.tanh(fmjax.interaction(params["v"], x)).sum()

    def head(shared, sums):
        return shared["w0"] + jnp.tanh((sums[0] ** 2 - sums[1]) / 2).sum()

    pool = fmjax.Pool(lambda row: (row["v"], row["v"] ** 2), head)
    return (
        fmjax.make_model(init, score) if name == "own score" else fmjax.make_model(init, pool=pool)
    )


def _train(
    x: fmjax.Rows,
    y: np.ndarray,
    rank: int = 16,
    model: str = "fm",
    optimizer: str | None = None,
    hidden: tuple[int, ...] = (16, 16),  # the network of torchfm's examples
    **options: object,
):
    import jax
    import optax

    built = _own_model(model) if model.startswith("own") else fmjax.get_model(model, hidden=hidden)
    transformation = optimizer and (getattr(fmjax, optimizer, None) or optax.adagrad)(0.03)
    options = {"optimizer": transformation, "l2": 100.0, "task": "binary", "model": built} | options
    options["task"] = "regression" if options.get("loss") == "poisson" else "binary"
    return fmjax.train(
        built.init(jax.random.key(0), x.features, x.ids.shape[-1], rank), x, y, **options
    )


def _epochs(train: Callable) -> dict:
    """`cold` is the first epoch with all that comes before it, such as compiling."""
    began = time.perf_counter()
    later = [epoch["seconds"] for epoch in train().history[1:]]
    return {"cold": time.perf_counter() - began - sum(later), "seconds": np.median(later)}


def epoch(work: Workload, weighted: bool = False, **options: object) -> dict:
    x, y, *_ = _rows(work)
    options["weight"] = np.random.default_rng(0).uniform(0.5, 2, len(y)) if weighted else None
    epochs = 3 if options.get("model") and work.rows >= 10**6 else 6 if work.rows > 10**5 else 12
    return _epochs(lambda: _train(x, y, epochs=epochs, **options))


def converge(work: Workload) -> dict:
    """(seconds so far, validation log loss) after each epoch of four settings, as xLearn has."""
    x, y, *held = _rows(work)
    options, curve = {"validation": tuple(held), "epochs": 2, "early_stopping": False}, []
    options["optimizer"] = "rowwise_adagrad"
    for batch_size, l2 in product((512, 1024), (30.0, 100.0)):
        history = _train(x, y, batch_size=batch_size, l2=l2, **options).history
        seconds = np.cumsum([epoch["seconds"] for epoch in history])
        curve += zip(seconds, [epoch["validation_log_loss"] for epoch in history], strict=True)
    return {"curve": curve}


def parse(work: Workload) -> dict:
    from fmjax.io.sources import as_source

    return timed(lambda: as_source(work.text()))


def _command(*arguments: object, output: str = "--out") -> dict:
    """The first call has an empty cache of compiled code."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FMJAX_CACHE"] = os.environ["NUMBA_CACHE_DIR"] = folder
        more = [output, folder + "/out", *["--overwrite"] * (output == "--out")]
        return timed_process("from fmjax.cli import main; assert not main()", *arguments, *more)


def _model_command(name: str, estimator: object, *arguments: object) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        estimator.save(folder + "/model")
        return _command(name, folder + "/model", *arguments, output="-o")


def fit_command(work: Workload, epochs: int = 1, **options: object) -> dict:
    keys = [f"{'name' if key == 'model' else key}={value}" for key, value in options.items()]
    keys += ["hidden=16,16"] * ("model" in options)
    return _command("fit", work.text(), f"epochs={epochs}", "early_stopping=false", *keys)


def flights_command() -> dict:
    return _command("run", "flights")


def import_allowance() -> dict:
    return {"seconds": 1.5 * timed_process("import jax, optax")["seconds"] + 2, "peak_gb": None}


def on_host(job: str, **options: object) -> dict:
    """Another job, on the CPU kernels beside an accelerator."""
    return globals()[job](executor="fused", **options)


def fit(work: Workload, epochs: int = 1, classes: int = 2, **options: object) -> dict:
    x, y, x_test, y_test = work.matrices()
    options |= {"hidden": (16, 16)} if "model" in options else {}
    model = fmjax.FMClassifier(epochs=epochs, early_stopping=False, **options)
    y = y + np.random.default_rng(0).integers(classes - 1, size=len(y))
    found = timed(lambda: model.fit(x, y))
    if classes > 2:
        return found
    return found | {"log_loss": log_loss(model.predict_proba(x_test)[:, 1], y_test)}


def _small_fit(x: object, y: np.ndarray):
    return fmjax.FMClassifier(epochs=1, early_stopping=False).fit(x, y)


def _reloaded(estimator: object) -> fmjax.Fitted:
    with tempfile.TemporaryDirectory() as folder:
        estimator.save(folder + "/model")
        return fmjax.load(folder + "/model")


def score_function(work: Workload, model: str = "fm", rank: int = 16) -> dict:
    x, y, *_ = _rows(work)
    params = _train(x[:10_000], y[:10_000], rank, model, epochs=1).params
    scorer = fmjax.Scorer(params, model=fmjax.get_model(model, hidden=(16, 16)))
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


def _flights_fit() -> tuple:
    frame = fmjax.load_dataset()
    model = fmjax.FMClassifier().fit(frame.drop(columns="late"), frame.late)
    return model.model_, fmjax.load_dataset("flights", "test").astype({"date": str})


ONNX_REQUEST = """
import sys
sys.modules["jax"] = None
import numpy as np, onnxruntime
row = {name: np.array([value]) for name, value in eval(sys.argv[2]).items()}
onnxruntime.InferenceSession(sys.argv[1]).run(None, row)
"""


def onnx_start() -> dict:
    model, test = _flights_fit()
    row = test.drop(columns="late").astype({"hour": float}).iloc[0].to_dict()
    with tempfile.TemporaryDirectory() as folder:
        fmjax.export_model(model, folder + "/model", "onnx")
        return timed_process(ONNX_REQUEST, folder + "/model", row)


def onnx_rows(count: int) -> dict:
    """From arrays of raw values. The AUC is that of the graph, on all the test rows."""
    import onnxruntime

    model, test = _flights_fit()
    with tempfile.TemporaryDirectory() as folder:
        fmjax.export_model(model, folder + "/model", "onnx")
        session = onnxruntime.InferenceSession(folder + "/model")
    kinds = {each.name: float if "double" in each.type else object for each in session.get_inputs()}
    every = {name: test[name].to_numpy(kind) for name, kind in kinds.items()}
    request = {name: column[:count] for name, column in every.items()}
    found = timed(lambda: session.run(None, request)) | {"peak_gb": None}
    return found | quality(session.run(None, every)[0], test.late)


def candidates(count: int) -> dict:
    model, test = _flights_fit()
    request = test.iloc[0].to_dict() | {"tailnum": test.tailnum.unique()[:count].tolist()}
    return timed(lambda: model.predict_proba(request))


def one_user(as_frame: bool = False, visit: int = 0, **options: object) -> dict:
    """On ML-1M, for one user after another; or for a visit to the first items of each."""
    log = real("ml-1m")[0]
    model = _reloaded(fmjax.FMRanker(**options).fit(log))
    asked = cycle([(user, list(own[:visit])) for user, own in log.groupby("user").item])

    def request() -> None:
        user, items = next(asked)
        model.recommend(None if visit else user, 10, history=items or None, as_frame=as_frame)

    return timed(request)


def dense(rows: int, features: int, batch_size: int) -> dict:
    import jax
    import optax

    params = fmjax.init(jax.random.key(0), features=features, rank=16)
    options = {"optimizer": optax.adagrad(0.01), "epochs": 7, "batch_size": batch_size}
    x, y = dense_rows(rows, features)
    return _epochs(lambda: fmjax.train(params, x, y, task="regression", **options))


def gibbs_function(work: Workload, rank: int, sweeps: int) -> dict:
    import jax

    x, y, *_ = _rows(work)
    params = fmjax.init(jax.random.key(0), features=x.features, rank=rank, scale=0.1)
    init, step = fmjax.gibbs_solver("binary")

    def sample() -> None:
        data = fmjax.sweep_data(x, y, task="binary", executor="auto")
        state = init(params, data)
        for _ in range(sweeps):
            state, _ = step(state, data)

    return timed(sample)


def gibbs(work: Workload, rank: int, sweeps: int, **options: object) -> dict:
    x, y, x_test, y_test = work.matrices()
    model = fmjax.FMClassifier(rank, solver="gibbs", epochs=sweeps, **options)
    found = timed(lambda: model.fit(x, y))
    return found | {"log_loss": log_loss(model.predict_proba(x_test)[:, 1], y_test)}


def gibbs_command(work: Workload, rank: int, sweeps: int) -> dict:
    return _command("fit", work.text(), "target=y", "solver=gibbs", f"{rank=}", f"epochs={sweeps}")


def gibbs_real(data: str, rank: int, sweeps: int, sets: bool = False, **options: object) -> dict:
    x, y, x_test, y_test = real(data)
    options["implicit"] = [("user", "item"), ("item", "user")] if sets else None
    kind = fmjax.FMClassifier if y.max() == 1 else fmjax.FMRegressor
    model = kind(rank, solver="gibbs", epochs=sweeps, categorical=list(x), **options)
    found = timed(lambda: model.fit(x, y))
    predicted = model.predict_proba(x_test)[:, 1] if y.max() == 1 else model.predict(x_test)
    return found | quality(predicted, y_test)


def rank(work: Workload | None = None, data: str = "", **options: object) -> dict:
    model = fmjax.FMRanker(**{"loss": "als"} | options)
    if work:
        table = work.table()[["user", "item"]]
        return timed(lambda: model.fit(table))
    x, _, test, _ = real(data)
    return timed(lambda: model.fit(x)) | {"ndcg": model.score(test)}


def rank_command(work: Workload) -> dict:
    return _command("fit", work.text(), "task=ranking", "rank=32", "loss=als")


def _ranker(work: Workload) -> tuple:
    table = work.table()[["user", "item"]]
    return fmjax.FMRanker(loss="als", epochs=1).fit(table), table


def top_k(work: Workload) -> dict:
    """For every user; and the share of a sample that equals brute force."""
    model, table = _ranker(work)
    users = np.unique(table.user)
    found = timed(lambda: model.recommend(users, 10))
    finder, some = model.model_.recommender(), users[:30]
    ids, vectors = finder.item_vectors()
    scores = finder.query_vectors(some) @ vectors.T
    for row, user in zip(scores, some, strict=True):
        row[np.isin(ids, table.item[table.user == user])] = -np.inf
    best = np.argsort(-scores)[:, :10]
    best = ids[best][np.take_along_axis(scores, best, 1) > -np.inf]
    return found | {"exact": np.mean(best == model.recommend(some, 10).item)}


def top_k_command(work: Workload) -> dict:
    return _model_command("recommend", _ranker(work)[0])


def _flights_model():
    x, y, *_ = real("flights")
    return fmjax.FMClassifier(epochs=1, early_stopping=False, categorical=list(x)).fit(x, y)


def explain(work: Workload) -> dict:
    model, x = _flights_model(), work.table()
    return timed(lambda: model.explain(x).values)


def explain_command(work: Workload) -> dict:
    return _model_command("explain", _flights_model(), work.text())


def encode(work: Workload) -> dict:
    model, x = _flights_model(), work.table()
    return timed(lambda: model.model_.encode(x))


def encode_column(kind: str, count: int) -> dict:
    frame = column_of(kind, count)
    model = fmjax.FMRegressor(epochs=1, early_stopping=False, **{kind: ["cell"]})
    fitted = model.fit(frame[:5000], np.arange(len(frame[:5000]))).model_
    return timed(lambda: fitted.encode(frame))


def group_auc(count: int) -> dict:
    scores, y, groups = grouped_scores(count)
    return timed(lambda: fmjax.metrics.group_auc(scores, y, groups))


def read_table(work: Workload, suffix: str = ".csv") -> dict:
    from fmjax.io.sources import as_source

    path = work.table_file(suffix)
    return timed(lambda: [table[name] for table in [as_source(path)] for name in table.names])


def save_and_load(work: Workload) -> dict:
    x, y, *_ = work.matrices()
    model = _small_fit(x, y)
    return timed(lambda: _reloaded(model))


def predict_command(work: Workload) -> dict:
    x, y, *_ = work.matrices()
    return _model_command("predict", _small_fit(x[:10_000], y[:10_000]), work.text())


def stream(work: Workload, copies: int = 1) -> dict:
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
