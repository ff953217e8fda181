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
    Case("file", "70 features", "save_and_load", "modern_fm_pickle", pairs(SMALL)),
    Case("file", "120,000 features", "save_and_load", "modern_fm_pickle", work(MEDIUM, "two")),
    Case("file", "1.17 M features", "save_and_load", "modern_fm_pickle", work(MEDIUM)),
    Case("serve", "ONNX, new process to first prediction", "onnx_start", "lightgbm_start", {}),
    Case("serve", "ONNX, one row", "onnx_rows", "lightgbm_rows", {"count": 1}),
    Case("serve", "ONNX, 500 rows", "onnx_rows", "lightgbm_rows", {"count": 500}),
    Case("serve", "500 candidates from a dict", "candidates", "lightgbm_rows", {"count": 500}),
    *(
        Case("serve", name, "one_user", "implicit_one_user", options, peer_options)
        for name, options, peer_options in [
            ("one user's top-10, ALS", {"loss": "als"}, {"rank": 32}),
            ("the same as a frame", {"loss": "als", "as_frame": True}, {"rank": 32}),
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
    Case("shapes", "DeepFM, 100,000 rows", "epoch", "torch_deepfm", work(MEDIUM, model="deepfm")),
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
    scaling("third order", "epoch", work(model="hofm"), work()),
    scaling("ten times the features", "epoch", work(shape="vocabulary"), work()),
    *(
        scaling(f"{copies} M rows streamed, each million", "stream", work(copies=copies), work())
        for copies in (2, 20)
    ),
]

NETWORKS = [("NFM", "nfm"), ("FwFM", "fwfm"), ("DeepFM", "deepfm")]

# For release.py, which times each against an earlier release as well.
RELEASE_CASES = [
    Case("release", name, ours, peer, options)
    for name, ours, peer, options in [
        ("FM epoch", "epoch", "xlearn_epoch", work()),
        ("FM epoch, plain Adagrad", "epoch", None, work(optimizer="adagrad")),
        ("`fit`, one epoch", "fit", None, work()),
        ("FFM epoch, rank 4", "epoch", "xlearn_epoch", work(model="ffm", rank=4)),
        *(
            (f"{title} {what}, 250,000 rows", job, None, work(250_000, model=name, hidden=[64]))
            for what, job in [("epoch", "epoch"), ("scoring", "score_function")]
            for title, name in NETWORKS
        ),
        ("command, 5 epochs", "fit_command", "xlearn_fit", work(epochs=5)),
        ("epoch, rank 64", "epoch", "xlearn_epoch", work(rank=64)),
        ("epoch, uniform ids, 100,000 rows", "epoch", "xlearn_epoch", work(MEDIUM, "uniform")),
        ("epoch, 200 fields, 100,000 rows", "epoch", "xlearn_epoch", work(MEDIUM, "wide")),
        ("epoch, ragged text, 100,000 rows", "epoch", "xlearn_epoch", sparse(MEDIUM)),
        ("epoch, real values, 250,000 rows", "epoch", None, work(250_000, "valued")),
        ("epoch, weights, 250,000 rows", "epoch", None, work(250_000, weighted=True)),
        ("epoch, four classes, 100,000 rows", "multiclass_epoch", None, work(MEDIUM, classes=4)),
        ("epoch, streamed, 2 × 250,000 rows", "stream", None, work(250_000, copies=2)),
        ("empty cache: command, 1,000 rows", "first_command", None, fitting(SMALL)),
        ("empty cache: `fit`, 2,000 flights", "first_fit", None, {}),
        ("Gibbs `fit`, 1,000 rows", "gibbs", "myfm_fit", sampling(SMALL)),
        ("ranker `fit`, 1,000 rows", "rank", "implicit_rank", pairs(SMALL)),
    ]
]

# For an accelerator. PyTorch uses it too.
DEVICE_CASES = [
    *(
        Case("device", f"click log, batch {n:,}", "epoch", "torch_fm", work(batch_size=n))
        for n in (1024, 8192)
    ),
    Case("device", "2 fields, 10 M rows", "epoch", "torch_fm", sparse(LARGE, batch_size=4096)),
    Case("device", "DeepFM", "epoch", "torch_deepfm", work(model="deepfm")),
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
