"""What the benchmark times. A job names a function of ours.py or peers.py."""

from collections.abc import Iterator
from typing import NamedTuple


class Case(NamedTuple):
    """Both jobs get `options`, unless the peer has its own."""

    group: str
    name: str
    ours: str
    peer: str | None  # or "ours:JOB", to compare with another job of our own
    options: dict
    peer_options: dict | None = None

    @property
    def key(self) -> str:
        return f"{self.group}: {self.name}"


SMALL, MEDIUM, LARGE = 1000, 100_000, 10_000_000
SIZES = {SMALL: "1,000", MEDIUM: "100,000", LARGE: "10 M"}
SHAPES = {SMALL: "wide", MEDIUM: "text", LARGE: "two"}
SWEEPS = {SMALL: 50, MEDIUM: 20, LARGE: 4}


def work(rows: int = 1_000_000, shape: str = "clicks", **more: object) -> dict:
    return {"shape": shape, "rows": rows, **more}


def sparse(rows: int, **more: object) -> dict:
    return work(rows, SHAPES[rows], **more)


def pairs(rows: int, **more: object) -> dict:
    return work(rows, "pairs", **more)


def flights(rows: int) -> dict:
    return work(rows, "flights")


def fitting(rows: int) -> dict:
    return sparse(rows, epochs=1 if rows == LARGE else 3)


def sampling(rows: int) -> dict:
    return pairs(rows, rank=8, sweeps=SWEEPS[rows])


GRID = [  # feature, interface, our job, the peer's, rows → options
    ("train", "function", "epoch", "xlearn_epoch", sparse),
    ("train", "estimator", "fit", "modern_fm_fit", fitting),
    ("train", "command", "fit_command", "xlearn_fit", fitting),
    ("score", "function", "score_function", "modern_fm_score", sparse),
    ("score", "estimator", "score", "modern_fm_score", sparse),
    ("score", "command", "predict_command", "xlearn_predict", sparse),
    ("read", "libsvm", "parse", "xlearn_parse", sparse),
    ("read", "CSV", "read_table", "pandas_read", flights),
    ("encode", "frame", "encode", "sklearn_encode", flights),
    ("gibbs", "function", "gibbs_function", "myfm_fit", sampling),
    ("gibbs", "estimator", "gibbs", "myfm_fit", sampling),
    ("gibbs", "command", "gibbs_command", "myfm_command", sampling),
    ("rank", "estimator", "rank", "implicit_rank", pairs),
    ("rank", "command", "rank_command", "implicit_rank_command", pairs),
    ("top-k", "estimator", "top_k", "implicit_top_k", pairs),
    ("top-k", "command", "top_k_command", "implicit_top_k_command", pairs),
    ("explain", "estimator", "explain", None, flights),
    ("explain", "command", "explain_command", None, flights),
]


def grid() -> Iterator[Case]:
    for feature, interface, ours, peer, options in GRID:
        for rows, size in SIZES.items():
            yield Case(feature, f"{interface}, {size}", ours, peer, options(rows))


def models() -> Iterator[Case]:
    """On twelve fields at rank 10, a shape that no code was tuned to."""
    for rows, size in [(SMALL, "1,000"), (300_000, "300,000")]:
        for name in ("afm", "nfm", "deepfm", "xdeepfm"):
            options = work(rows, "twelve", model=name, rank=10)
            yield Case(name, f"function, {size}", "epoch", "torchfm_epoch", options)
        options = work(rows, "twelve", model="deepfm", rank=10)
        yield Case("deepfm", f"scoring, {size}", "score_function", "torchfm_score", options)
        yield Case("deepfm", f"estimator, {size}", "fit", "torchfm_fit", options)
        yield Case("deepfm", f"command, {size}", "fit_command", "torchfm_command", options)


def variants() -> Iterator[Case]:
    """What no peer has, beside our own plain FM on the same rows."""
    for rows, size in [(SMALL, "1,000"), (300_000, "300,000")]:
        plain = work(rows, "twelve", rank=10)
        for name in ("hofm", "fwfm", "fmfm", "dcnv2", "own pool", "own score"):
            yield scaling(
                f"{name}, function, {size}", "epoch", plain | {"model": name}, plain, "variants"
            )
        for interface, job in [
            ("function", "epoch"),
            ("estimator", "fit"),
            ("command", "fit_command"),
        ]:
            loss = "focal" if interface != "function" else "poisson"
            yield scaling(
                f"{loss} loss, {interface}, {size}", job, plain | {"loss": loss}, plain, "variants"
            )
    yield scaling(
        "weights, function, 300,000", "epoch", plain | {"weighted": True}, plain, "variants"
    )
    yield scaling(
        "four classes, estimator, 300,000", "fit", plain | {"classes": 4}, plain, "variants"
    )


def tables() -> Iterator[Case]:
    for rows, size in [(SMALL, "1,000"), (1_000_000, "1 M")]:
        for name, suffix in [
            ("Parquet", ".parquet"),
            ("JSON lines", ".jsonl"),
            ("CSV in gzip", ".csv.gz"),
        ]:
            yield Case(
                "read",
                f"{name}, {size}",
                "read_table",
                "pandas_read",
                flights(rows) | {"suffix": suffix},
            )
    for rows, size in [(SMALL, "1,000"), (MEDIUM, "100,000")]:
        for kind in ("text", "vectors"):
            yield Case(
                "encode",
                f"{kind}, {size}",
                "encode_column",
                "sklearn_column",
                {"kind": kind, "count": rows},
            )
        yield Case(
            "metric", f"group AUC, {size}", "group_auc", "sklearn_group_auc", {"count": rows}
        )


def epoch(name: str, options: dict) -> Case:
    return Case("shapes", name, "epoch", "xlearn_epoch", options)


def real(name: str, job: str, peer: str, **options: object) -> Case:
    return Case("real data", name, job, peer, options)


def gibbs(name: str, **options: object) -> Case:
    return real(f"Gibbs, {name}", "gibbs_real", "myfm_real", **options)


def dense(group: str, features: int) -> Case:
    options = {"rows": 200_000, "features": features, "batch_size": 1024}
    return Case(group, f"dense, {features:,} features", "dense", "torch_dense", options)


def scaling(name: str, job: str, larger: dict, usual: dict, group: str = "scaling") -> Case:
    return Case(group, name, job, f"ours:{job}", larger, usual)


CASES = [
    Case("click log", "an epoch", "epoch", "xlearn_epoch", work()),
    Case("click log", "to xLearn's best log loss", "converge", "xlearn_converge", work()),
    Case("click log", "estimator, 3 epochs", "fit", "modern_fm_fit", work(epochs=3)),
    Case("click log", "command, 5 epochs", "fit_command", "xlearn_fit", work(epochs=5)),
    Case("click log", "score", "score", "modern_fm_score", work()),
    Case("click log", "predict command", "predict_command", "xlearn_predict", work()),
    *grid(),
    *tables(),
    *models(),
    Case("file", "70 features", "save_and_load", "modern_fm_pickle", pairs(SMALL)),
    Case("file", "120,000 features", "save_and_load", "modern_fm_pickle", work(MEDIUM, "two")),
    Case("file", "1.17 M features", "save_and_load", "modern_fm_pickle", work(MEDIUM)),
    Case("serve", "ONNX, new process to first prediction", "onnx_start", "lightgbm_start", {}),
    Case("serve", "ONNX, one row", "onnx_rows", "lightgbm_rows", {"count": 1}),
    Case("serve", "ONNX, 500 rows", "onnx_rows", "lightgbm_rows", {"count": 500}),
    *(
        Case(
            "serve",
            f"ONNX, {name}, beside encoded rows",
            "onnx_rows",
            "lightgbm_rows",
            {"count": n},
            {"count": n, "encoded": True},
        )
        for name, n in [("one row", 1), ("500 rows", 500)]
    ),
    Case("serve", "500 candidates from a dict", "candidates", "lightgbm_rows", {"count": 500}),
    *(
        Case("serve", name, "one_user", "implicit_one_user", options, peer_options)
        for name, options, peer_options in [
            ("one user's top-10, ALS", {"loss": "als"}, {"rank": 32}),
            ("one user's top-10, as a frame", {"loss": "als", "as_frame": True}, {"rank": 32}),
            ("one user's top-10, default ranker", {}, {"rank": 128}),
            ("top-10 for a history, default ranker", {"visit": 5}, {"rank": 128, "visit": 5}),
        ]
    ),
    Case("one row", "sparse", "score", "modern_fm_score", work(MEDIUM, "two", first=1)),
    Case("one row", "20 numbers", "score_array", None, {"features": 20}),
    Case("one row", "a dict of flights", "score_dict", None, {}),
    *(epoch(f"rank {rank}", work(rank=rank)) for rank in (4, 10, 64)),
    epoch("rank 7, 100,000 rows", work(MEDIUM, rank=7)),
    epoch("real values", work(shape="valued")),
    epoch("uniform ids, 100,000 rows", work(MEDIUM, "uniform")),
    epoch("200 fields, 100,000 rows", work(MEDIUM, "wide")),
    epoch("FFM, rank 4", work(model="ffm", rank=4)),
    Case("shapes", "DeepFM, 100,000 rows", "epoch", "torchfm_epoch", work(MEDIUM, model="deepfm")),
    Case("shapes", "Adam, 100,000 rows", "fit", "modern_fm_fit", work(MEDIUM, optimizer="adam")),
    *(dense("shapes", features) for features in (20, 100, 1000)),
    Case("real data", "fmjax run flights", "flights_command", "ours:import_allowance", {}),
    gibbs("ML-1M, rank 32, 100 sweeps", data="ml-1m", rank=32, sweeps=100),
    gibbs("flights, rank 16, 100 sweeps", data="flights", rank=16, sweeps=100),
    gibbs("ML-100K, rank 10, 200 sweeps", data="u1", rank=10, sweeps=200),
    gibbs("the same with implicit sets", data="u1", rank=10, sweeps=200, sets=True),
    real("rank, ML-100K ua", "rank", "implicit_rank", data="ua"),
    real("rank, ML-1M", "rank", "implicit_rank", data="ml-1m"),
    real("rank, ML-1M, softmax", "rank", "lightfm_rank", data="ml-1m", loss="softmax"),
    *variants(),
    scaling("ten times the features", "epoch", work(shape="vocabulary"), work()),
    *(
        scaling(f"{copies} M rows streamed, each million", "stream", work(copies=copies), work())
        for copies in (2, 20)
    ),
]

# The rows that lead the page and make its chart, with a title for each.
HEADLINES = {
    "click log: an epoch": "An FM epoch on 1 M clicks",
    "click log: to xLearn's best log loss": "Training to xLearn's best log loss",
    "click log: command, 5 epochs": "The whole command, 5 epochs from text",
    "click log: score": "Scoring 1 M clicks",
    "shapes: FFM, rank 4": "An FFM epoch on 1 M clicks",
    "shapes: DeepFM, 100,000 rows": "A DeepFM epoch on 100,000 clicks",
    "real data: Gibbs, ML-1M, rank 32, 100 sweeps": "Gibbs sampling on ML-1M",
    "real data: rank, ML-1M": "Ranking by ALS on ML-1M",
    "top-k: estimator, 10 M": "Top-10 for 100,000 users",
    "serve: one user's top-10, ALS": "Top-10 for one user",
    "serve: ONNX, 500 rows": "500 raw rows through ONNX",
    "train: command, 1,000": "The whole command on 1,000 rows",
}

# For an accelerator. PyTorch uses it too.
DEVICE_CASES = [
    *(
        Case("device", f"click log, batch {n:,}", "epoch", "torch_fm", work(batch_size=n))
        for n in (1024, 8192)
    ),
    Case("device", "2 fields, 10 M rows", "epoch", "torch_fm", sparse(LARGE, batch_size=4096)),
    Case("device", "DeepFM", "epoch", "torchfm_epoch", work(model="deepfm")),
    dense("device", 1000),
    scaling("ten times the features", "epoch", work(shape="vocabulary"), work(), "device"),
    *(
        Case("device", name, job, "ours:on_host", options, options | {"job": job})
        for name, job, options in [
            ("click log", "epoch", work()),
            ("FFM, rank 4", "epoch", work(model="ffm", rank=4)),
            ("Gibbs, flights", "gibbs_real", {"data": "flights", "rank": 16, "sweeps": 200}),
            ("Gibbs, 10 M rows", "gibbs", pairs(LARGE, rank=8, sweeps=20)),
        ]
    ),
]
