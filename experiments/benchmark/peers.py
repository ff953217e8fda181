"""The peers' side of each case. It runs in the peers' own environment."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import log_loss, serve, timed
from workloads import Workload, dense_rows, flights_csv, interactions, quality, real

CORES = len(os.sched_getaffinity(0))
XLEARN = """
import json, sys, xlearn
sys.path.insert(0, {here!r})
from timing import peak_gb
model = xlearn.create_{kind}()
model.setTrain({train!r})
if {test!r}: model.setValidate({test!r})
model.disableEarlyStop(); model.disableNorm()
model.fit({settings}, {out!r})
print("peak", peak_gb())
"""


def _xlearn(work: Workload, kind: str, test: bool, cached: bool, **settings: float) -> dict:
    """Without row normalisation and with a small rate, where it is most accurate."""
    settings = {"task": "binary", "opt": "adagrad", "lr": 0.02, "lambda": 2e-5} | settings
    if not cached:  # it keeps the rows that it has parsed beside the file
        Path(work.text() + ".bin").unlink(missing_ok=True)
    code = XLEARN.format(
        here=str(Path(__file__).parent),
        kind=kind,
        train=work.text("train", kind == "ffm"),
        test=work.text("test", kind == "ffm") if test else "",
        settings=settings | {"nthread": CORES, "init": 0.1},
        out=f"{work.stem}.model",
    )
    began, environment = time.perf_counter(), {"USER": "benchmark"} | os.environ
    text = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    whole, text = time.perf_counter() - began, re.sub(r"\x1b\[\d+m", "", text)
    epochs = np.array([row.split() for row in re.findall(r"% +\] +(.*)", text)], float)
    return {
        "whole": whole,
        "epochs": epochs,
        "parse": float(re.search(r"reading problem: ([\d.]+)", text)[1]),
        "peak_gb": float(text.split()[-1]),
    }


def xlearn_epoch(work: Workload, rank: int = 16, model: str = "fm", **_: object) -> dict:
    """From its own log, which counts in hundredths of a second."""
    found = _xlearn(work, model, False, True, k=rank, epoch=3 if work.rows > 10**5 else 20)
    return {"seconds": float(np.mean(found["epochs"][1:, -1])), "peak_gb": found["peak_gb"]}


def xlearn_converge(work: Workload) -> dict:
    """Its best test log loss over two rates, and the training time until then."""
    runs = [_xlearn(work, "fm", True, True, k=16, epoch=4, lr=lr) for lr in (0.02, 0.05)]
    epochs = min((run["epochs"] for run in runs), key=lambda e: e[:, 2].min())
    best = epochs[:, 2].argmin()
    seconds = (best + 1) * xlearn_epoch(work)["seconds"]
    return {"seconds": seconds, "log_loss": epochs[best, 2], "peak_gb": None}


def xlearn_parse(work: Workload) -> dict:
    return {"seconds": _xlearn(work, "fm", False, False, k=4, epoch=1)["parse"], "peak_gb": None}


def xlearn_command(work: Workload, epochs: int) -> dict:
    found = _xlearn(work, "fm", False, False, k=16, epoch=epochs)
    return {"seconds": found["whole"], "peak_gb": found["peak_gb"]}


def _modern_fm(rank: int = 16, epochs: int = 1, optimizer: str = "adagrad"):
    from modern_fm import FMClassifier

    rate = {"adagrad": 0.02, "adam": 0.001}[optimizer]
    return FMClassifier(
        rank, optimizer=optimizer, learning_rate=rate, max_iter=epochs, random_state=0
    )


def modern_fm_fit(work: Workload, **options: object) -> dict:
    (x, y, x_test, y_test), model = work.matrices(), _modern_fm(**options)
    found = timed(lambda: model.fit(x, y))
    return found | {"log_loss": log_loss(model.predict_proba(x_test)[:, 1], y_test)}


def modern_fm_score(work: Workload, first: int | None = None) -> dict:
    x, y, *_ = work.matrices()
    model, part = _modern_fm().fit(x[:10_000], y[:10_000]), x[:first]
    return timed(lambda: model.predict_proba(part))


def torch_dense(rows: int, features: int, batch_size: int) -> dict:
    import torch

    x, y = map(torch.from_numpy, dense_rows(rows, features))
    w0, w, v = params = [torch.zeros(()), torch.zeros(features), 0.01 * torch.randn(features, 16)]
    optimizer = torch.optim.Adagrad([p.requires_grad_() for p in params], 0.01)

    def epoch() -> None:
        for at in torch.randperm(rows).split(batch_size):
            batch = x.index_select(0, at)
            scores = w0 + batch @ w + ((batch @ v) ** 2 - batch**2 @ v**2).sum(1) / 2
            optimizer.zero_grad()
            (((scores - y[at]) ** 2).sum() / 2).backward()
            optimizer.step()

    return timed(epoch)


def torch_deepfm(work: Workload, **_: object) -> dict:
    """An epoch, from the time of its first 20 batches: with its Adam, a whole one takes minutes."""
    import torch
    from torchfm.model.dfm import DeepFactorizationMachineModel

    arrays, size = work.arrays(), 20 * 1024
    dims, y = arrays["dims"], torch.from_numpy(arrays["y"][:size])
    ids = torch.from_numpy(arrays["ids"][:size] - (np.cumsum(dims) - dims))
    np.long = np.int64  # torchfm predates its removal
    model = DeepFactorizationMachineModel(dims, 16, (16, 16), 0.0)
    optimizer = torch.optim.Adam(model.parameters(), 0.001)

    def steps() -> None:
        for at in torch.randperm(size).split(1024):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy(model(ids[at]), y[at]).backward()
            optimizer.step()

    return {"seconds": timed(steps)["seconds"] * work.rows / size}


def myfm_gibbs(data: str, rank: int, sweeps: int, sets: bool = False) -> dict:
    import myfm
    from scipy.sparse import csr_matrix
    from sklearn.preprocessing import OneHotEncoder, normalize

    x, y, x_test, y_test = real(data)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(x.astype(str))
    sizes = [len(levels) for levels in encoder.categories_]
    train, test = (csr_matrix(encoder.transform(f.astype(str))) for f in (x, x_test))
    blocks: list[list] = [[], []]
    if sets:  # each user's items, and each item's users, with a last row for the unknown
        sides = [slice(sizes[0]), slice(sizes[0], None)]
        for own, other in (sides, sides[::-1]):
            members = normalize(train[:, own].T @ train[:, other]).tocsr()
            members.resize(members.shape[0] + 1, members.shape[1])
            sizes.append(members.shape[1])
            for found, rows in zip(blocks, (train[:, own], test[:, own]), strict=True):
                index = np.where(rows.getnnz(1), np.ravel(rows.argmax(1)), members.shape[0] - 1)
                found.append(myfm.RelationBlock(index, members))
    model = (myfm.MyFMClassifier if y.max() == 1 else myfm.MyFMRegressor)(rank)
    began = time.perf_counter()
    model.fit(train, y, blocks[0], n_iter=sweeps, n_kept_samples=sweeps - 5, group_shapes=sizes)
    seconds = time.perf_counter() - began
    predict = model.predict_proba if y.max() == 1 else model.predict
    return {"seconds": seconds} | quality(predict(test, blocks[1]), y_test)


def _pairs(*tables: dict) -> list:
    from scipy.sparse import csr_matrix

    shape = [max(table[name].max() for table in tables) + 1 for name in ("user", "item")]
    return [
        csr_matrix((np.ones(len(t["user"]), "f4"), (t["user"], t["item"])), shape) for t in tables
    ]


def _ndcg(scores: np.ndarray, train, test) -> float:
    from sklearn.metrics import ndcg_score

    scores[train.nonzero()], some = -1e9, test.getnnz(1) > 0
    return ndcg_score(test[some].toarray(), scores[some], k=10, ignore_ties=True)


def _implicit(sweeps: int):
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # as it asks
        return AlternatingLeastSquares(32, 10, 2, iterations=sweeps, random_state=0)


def implicit_rank(data: str, **_: object) -> dict:
    from threadpoolctl import threadpool_limits

    (train, test), models = _pairs(*real(data)[::2]), []
    with threadpool_limits(1, "blas"):
        found = timed(lambda: models.append(_implicit(15)) or models[-1].fit(train, False))
    return found | {"ndcg": _ndcg(models[-1].user_factors @ models[-1].item_factors.T, train, test)}


def lightfm_rank(data: str, **_: object) -> dict:
    from lightfm import LightFM

    (train, test), model = _pairs(*real(data)[::2]), LightFM(32, loss="warp", random_state=0)
    began = time.perf_counter()
    model.fit(train, epochs=30, num_threads=CORES)
    seconds, scores = time.perf_counter() - began, model.user_embeddings @ model.item_embeddings.T
    return {"seconds": seconds, "ndcg": _ndcg(scores + model.item_biases, train, test)}


def implicit_top_k(users: int, items: int) -> dict:
    [train], model = _pairs(interactions(users, items)), _implicit(1)
    model.fit(train, False)
    return timed(lambda: model.recommend(np.arange(users), train, 10))


def sklearn_encode(rows: int) -> dict:
    from sklearn.preprocessing import OneHotEncoder

    x = real("flights")[0]
    encoder, part = OneHotEncoder(handle_unknown="ignore").fit(x), x[:rows]
    return timed(lambda: encoder.transform(part))


def pandas_read(rows: int) -> dict:
    import pandas as pd

    with flights_csv(rows) as path:
        return timed(lambda: pd.read_csv(path, dtype="category"))


def modern_fm_pickle(work: Workload) -> dict:
    x, y, *_ = work.matrices()
    model = _modern_fm().fit(x, y)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        return timed(
            lambda: path.write_bytes(pickle.dumps(model)) and pickle.loads(path.read_bytes())
        )


def xlearn_predict(work: Workload) -> dict:
    _xlearn(work, "fm", False, True, k=16, epoch=1)
    Path(work.text() + ".bin").unlink()
    code = f"import xlearn; m = xlearn.create_fm(); m.setTest({work.text()!r}); m.setSigmoid(); "
    code += f"m.predict('{work.stem}.model', '{work.stem}.out')"
    began, environment = time.perf_counter(), {"USER": "benchmark"} | os.environ
    subprocess.check_output([sys.executable, "-c", code], env=environment)
    return {"seconds": time.perf_counter() - began, "peak_gb": None}


def torch_sparse(work: Workload, batch_size: int, **_: object) -> dict:
    """An FM with sparse Adagrad, on a GPU if there is one. An epoch, from 20 batches."""
    import torch

    device, arrays, size = (
        "cuda" if torch.cuda.is_available() else "cpu",
        work.arrays(),
        20 * batch_size,
    )
    ids, y = (torch.from_numpy(arrays[name][:size]).to(device) for name in ("ids", "y"))
    w, v = (
        torch.nn.Embedding(arrays["dims"].sum(), k, sparse=True, device=device) for k in (1, 16)
    )
    optimizer = torch.optim.Adagrad(
        [torch.nn.init.normal_(t.weight, 0, 0.01) for t in (w, v)], 0.03
    )

    def steps() -> None:
        for at in torch.randperm(size, device=device).split(batch_size):
            vectors = v(ids[at])
            scores = w(ids[at]).sum((1, 2)) + (vectors.sum(1) ** 2 - (vectors**2).sum(1)).sum(1) / 2
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                scores, y[at], reduction="sum"
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the device

    return {"seconds": timed(steps)["seconds"] * work.rows / size}


if __name__ == "__main__":
    serve(globals())
