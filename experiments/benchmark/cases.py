"""What the benchmark times. A job names a function of ours.py or peers.py."""

from typing import NamedTuple


class Case(NamedTuple):
    group: str
    name: str
    ours: str
    peer: str | None  # or "ours:JOB", to compare with another job of our own
    options: dict
    peer_options: dict | None = None


def clicks(rows: int = 1_000_000, shape: str = "clicks", **more: object) -> dict:
    return {"shape": shape, "rows": rows, **more}


def epoch(name: str, options: dict) -> Case:
    return Case("epoch", name, "epoch", "xlearn_epoch", options)


def gibbs(name: str, **options: object) -> Case:
    return Case("gibbs", name, "gibbs", "myfm_gibbs", options)


def case(group: str, name: str, ours: str, peer: str | None, **options: object) -> Case:
    return Case(group, name, ours, peer, options)


SMALL, MEDIUM, LARGE = 1000, 100_000, 10_000_000
CASES = [
    epoch("click log, rank 16", clicks()),
    Case("epoch", "to xLearn's best test log loss", "converge", "xlearn_converge", clicks()),
    *(epoch(f"rank {rank}", clicks(rank=rank)) for rank in (4, 10, 64)),
    epoch("rank 7, 100,000 rows", clicks(MEDIUM, rank=7)),
    epoch("real values", clicks(shape="valued")),
    epoch("uniform ids, 100,000 rows", clicks(MEDIUM, "uniform")),
    epoch("200 fields, 100,000 rows", clicks(MEDIUM, "wide")),
    epoch("ragged text, 100,000 rows", clicks(MEDIUM, "text")),
    epoch("2 fields, 10 M rows", clicks(LARGE, "two")),
    *(
        Case(
            "vocabulary",
            f"ten times the features, {e}",
            "epoch",
            "ours:epoch",
            clicks(n, "vocabulary", executor=e),
            clicks(n, executor=e),
        )
        for e, n in [("fused", 1_000_000), ("xla", 1_000_000)]
    ),
    Case(
        "device",
        "XLA, batch 8192",
        "epoch",
        "torch_sparse",
        clicks(executor="xla", batch_size=8192),
    ),
    *(
        case(
            "dense",
            f"{n} features",
            "dense",
            "torch_dense",
            rows=200_000,
            features=n,
            batch_size=1024,
        )
        for n in (20, 100, 1000)
    ),
    Case("models", "third order", "epoch", "ours:epoch", clicks(model="hofm"), clicks()),
    Case("models", "FFM, rank 4", "epoch", "xlearn_epoch", clicks(model="ffm", rank=4)),
    Case("models", "DeepFM, 100,000 rows", "epoch", "torch_deepfm", clicks(MEDIUM, model="deepfm")),
    Case("fit", "1,000 rows, 200 fields", "fit", "modern_fm_fit", clicks(SMALL, "wide", epochs=3)),
    Case(
        "fit",
        "100,000 rows, Adam",
        "fit",
        "modern_fm_fit",
        clicks(MEDIUM, epochs=3, optimizer="adam"),
    ),
    Case("fit", "click log, 3 epochs", "fit", "modern_fm_fit", clicks(epochs=3)),
    Case("fit", "2 fields, 10 M rows, 1 epoch", "fit", "modern_fm_fit", clicks(LARGE, "two")),
    Case("command", "fit, 1,000 rows", "command", "xlearn_command", clicks(SMALL, "two", epochs=5)),
    Case("command", "fit, click log, 5 epochs", "command", "xlearn_command", clicks(epochs=5)),
    Case("command", "predict, click log", "predict_command", "xlearn_predict", clicks()),
    case("command", "run flights", "flights_command", "ours:import_allowance"),
    *(
        Case(
            "stream",
            f"{n} M rows, for each million",
            "stream",
            "ours:stream",
            clicks(copies=n),
            clicks(copies=1),
        )
        for n in (2, 20)
    ),
    Case("read", "libsvm, click log", "parse", "xlearn_parse", clicks()),
    *(
        case("read", f"CSV, {n:,} rows", "read_table", "pandas_read", rows=n)
        for n in (SMALL, 10**6)
    ),
    *(
        case("encode", f"{n:,} flights", "encode", "sklearn_encode", rows=n)
        for n in (SMALL, MEDIUM)
    ),
    Case("score", "function, click log", "score_function", "modern_fm_score", clicks()),
    Case("score", "estimator, click log", "score", "modern_fm_score", clicks()),
    Case("score", "1,000 rows, 200 fields", "score", "modern_fm_score", clicks(SMALL, "wide")),
    Case("score", "one sparse row", "score", "modern_fm_score", clicks(MEDIUM, "two", first=1)),
    case("score", "one row of 20 numbers", "score_array", None, features=20),
    case("score", "one dict of flights", "score_dict", None),
    Case("file", "save and load", "save_and_load", "modern_fm_pickle", clicks(MEDIUM)),
    gibbs("ML-1M, rank 32, 100 sweeps", data="ml-1m", rank=32, sweeps=100),
    gibbs("flights, rank 16, 100 sweeps", data="flights", rank=16, sweeps=100),
    gibbs("ML-100K, rank 10, 200 sweeps", data="u1", rank=10, sweeps=200),
    gibbs("the same with implicit sets as blocks", data="u1", rank=10, sweeps=200, sets=True),
    case("rank", "ML-100K ua", "rank", "implicit_rank", data="ua"),
    case("rank", "ML-1M", "rank", "implicit_rank", data="ml-1m"),
    case("rank", "ML-1M, softmax", "rank", "lightfm_rank", data="ml-1m", loss="softmax"),
    *(
        case("top-k", f"{n:,} users and items", "top_k", "implicit_top_k", users=n, items=n)
        for n in (SMALL, MEDIUM)
    ),
    case("explain", "100,000 flights", "explain", None, rows=MEDIUM),
]
