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


CASES = [
    epoch("click log, rank 16", clicks()),
    *(epoch(f"click log, rank {rank}", clicks(rank=rank)) for rank in (4, 10, 64)),
    epoch("real values", clicks(shape="valued")),
    Case("epoch", "to the peer's best log loss", "converge", "xlearn_converge", clicks()),
    *(
        Case(
            "vocabulary",
            f"ten times the features, {executor}",
            "epoch",
            "ours:epoch",
            clicks(shape="vocabulary", executor=executor),
            clicks(executor=executor),
        )
        for executor in ("fused", "xla")
    ),
    *(
        Case(
            "dense",
            f"{n} features, batch {b}",
            "dense",
            "torch_dense",
            {"rows": 200_000, "features": n, "batch_size": b},
        )
        for n, b in [(20, 256), (100, 1024), (1000, 1024)]
    ),
    Case("models", "third order", "epoch", "ours:epoch", clicks(model="hofm"), clicks()),
    Case("models", "FFM, rank 4", "epoch", "xlearn_epoch", clicks(model="ffm", rank=4)),
    Case("models", "DeepFM", "epoch", "torch_deepfm", clicks(model="deepfm")),
    gibbs("ML-1M, rank 32, 100 sweeps", data="ml-1m", rank=32, sweeps=100),
    gibbs("flights, rank 16, 100 sweeps", data="flights", rank=16, sweeps=100),
    gibbs("ML-100K, rank 10, 200 sweeps", data="u1", rank=10, sweeps=200),
    gibbs("the same with implicit sets as blocks", data="u1", rank=10, sweeps=200, sets=True),
    Case("fit", "estimator, 3 epochs", "fit", "modern_fm_fit", clicks(epochs=3)),
    Case("command", "text to saved model, 5 epochs", "command", "xlearn_command", clicks(epochs=5)),
    Case("command", "flights", "flights_command", "ours:import_allowance", {}),
    Case("read", "libsvm text", "parse", "xlearn_parse", clicks()),
    Case("score", "function", "score_function", "modern_fm_score", clicks()),
    Case("score", "estimator", "score", "modern_fm_score", clicks()),
    Case("score", "one sparse row", "score", "modern_fm_score", clicks(100_000, first=1)),
    Case("score", "one row of 20 numbers", "score_array", None, {"features": 20}),
    Case("score", "one dict (flights)", "score_dict", None, {}),
]
