"""The peers' side of each case. It runs in the peers' own environment."""

import os
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
from timing import log_loss, peak_gb, process, serve, timed, timed_process
from workloads import Workload, column_of, dense_rows, grouped_scores, quality, real

CORES = len(os.sched_getaffinity(0))
XLEARN = """
import xlearn
model = xlearn.create_{kind}()
model.setTrain({train!r})
if {test!r}: model.setValidate({test!r})
model.disableEarlyStop(); model.disableNorm()
model.fit({settings}, {out!r})
"""
XLEARN_PREDICT = """
import sys, xlearn
model = xlearn.create_fm()
model.setTest(sys.argv[1]); model.setSigmoid()
model.predict(sys.argv[2] + ".model", sys.argv[2] + ".out")
"""
MYFM = """
import pickle, sys, myfm, numpy as np, pandas as pd, scipy.sparse as sp
table, rank, sweeps = pd.read_csv(sys.argv[1]), int(sys.argv[3]), int(sys.argv[4])
sizes = [table.user.max() + 1, table.item.max() + 1]
ids = np.column_stack([table.user, table.item + sizes[0]]).ravel()
x = sp.csr_matrix((np.ones(len(ids)), ids, np.arange(0, len(ids) + 1, 2)))
options = dict(n_iter=sweeps, n_kept_samples=sweeps - min(5, sweeps // 2), group_shapes=sizes)
model = myfm.MyFMClassifier(rank).fit(x, table.y.to_numpy(), **options)
pickle.dump(model, open(sys.argv[2], "wb"))
"""
IMPLICIT = """
import sys, numpy as np, pandas as pd, scipy.sparse as sp, threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares
threadpoolctl.threadpool_limits(1, "blas")
table = pd.read_csv(sys.argv[1])
x = sp.csr_matrix((np.ones(len(table), "f4"), (table.user, table.item)))
model = AlternatingLeastSquares(32, 10, 2, iterations=int(sys.argv[3]), random_state=0)
model.fit(x, False)
model.save(sys.argv[2] + ".als.npz"); sp.save_npz(sys.argv[2] + ".seen.npz", x, compressed=False)
"""
IMPLICIT_TOP_K = """
import sys, numpy as np, pandas as pd, scipy.sparse as sp, threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares
threadpoolctl.threadpool_limits(1, "blas")
model = AlternatingLeastSquares.load(sys.argv[1] + ".als.npz")
x = sp.load_npz(sys.argv[1] + ".seen.npz")
users = np.arange(x.shape[0])
items, scores = model.recommend(users, x, 10)
frame = pd.DataFrame({"user": users.repeat(10), "item": items.ravel(), "score": scores.ravel()})
frame.to_csv(sys.argv[1] + ".out", index=False)
"""


def _xlearn_code(work: Workload, kind: str = "fm", test: bool = False, **settings: float) -> str:
    """Without row normalisation and with a small rate, where it is most accurate."""
    usual = {"task": "binary", "opt": "adagrad", "lr": 0.02, "lambda": 2e-5, "k": 16, "init": 0.1}
    return XLEARN.format(
        kind=kind,
        train=work.text("train", kind == "ffm"),
        test=work.text("test", kind == "ffm") if test else "",
        settings=usual | settings | {"nthread": CORES},
        out=f"{work.stem}.model",
    )


def _xlearn(work: Workload, **options: object) -> dict:
    """From its own log, which counts in hundredths of a second."""
    text = re.sub(r"\x1b\[\d+m", "", process(_xlearn_code(work, **options)))
    return {
        "epochs": np.array([row.split() for row in re.findall(r"% +\] +(.*)", text)], float),
        "parse": float(re.search(r"reading problem: ([\d.]+)", text)[1]),
        "total": float(re.search(r"Total time cost: ([\d.]+)", text)[1]),
        "peak_gb": peak_gb(text),
    }


def _forget(work: Workload) -> None:
    """xLearn keeps the rows that it has parsed beside the file."""
    Path(work.text() + ".bin").unlink(missing_ok=True)


def xlearn_epoch(work: Workload, rank: int = 16, model: str = "fm") -> dict:
    if work.rows < 10**5:  # too quick for its log
        _, one, many = (_xlearn(work, kind=model, k=rank, epoch=n) for n in (1, 1, 201))
        return {"seconds": (many["total"] - one["total"]) / 200, "peak_gb": many["peak_gb"]}
    found = _xlearn(
        work, kind=model, k=rank, epoch=2 if model == "ffm" else 3 if work.rows > 10**5 else 12
    )
    return {"seconds": float(np.mean(found["epochs"][1:, -1])), "peak_gb": found["peak_gb"]}


def xlearn_converge(work: Workload) -> dict:
    """Its best validation log loss over four settings, and the training time until then."""
    settings = [{"lr": rate, "lambda": l2} for rate in (0.02, 0.05) for l2 in (2e-5, 2e-4)]
    runs = [_xlearn(work, test=True, epoch=3, **setting) for setting in settings]
    epochs = min((run["epochs"] for run in runs), key=lambda e: e[:, 2].min())
    best = epochs[:, 2].argmin()
    seconds = epochs[: best + 1, -1].sum()
    return {"seconds": seconds, "log_loss": epochs[best, 2], "peak_gb": runs[0]["peak_gb"]}


def xlearn_parse(work: Workload) -> dict:
    _forget(work)
    return {"seconds": _xlearn(work, k=4, epoch=1)["parse"], "peak_gb": None}


def xlearn_fit(work: Workload, epochs: int) -> dict:
    return timed_process(_xlearn_code(work, epoch=epochs), before=lambda: _forget(work))


def xlearn_predict(work: Workload) -> dict:
    _xlearn(work, epoch=1)
    return timed_process(XLEARN_PREDICT, work.text(), work.stem, before=lambda: _forget(work))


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


def _torch() -> tuple:
    import torch

    return torch, "cuda" if torch.cuda.is_available() else "cpu"


def _torch_pass(rows: int, batch_size: int, loss_of: Callable, optimizer: object) -> None:
    torch, device = _torch()
    for at in torch.randperm(rows, device=device).split(batch_size):
        optimizer.zero_grad()
        loss = loss_of(at)
        loss.backward()
        optimizer.step()
    loss.item()  # waits for the device


def _torch_epoch(*arguments: object) -> float:
    return timed(lambda: _torch_pass(*arguments), 1)["seconds"]


def torch_dense(rows: int, features: int, batch_size: int) -> dict:
    torch, device = _torch()
    x, y = (torch.from_numpy(array).to(device) for array in dense_rows(rows, features))
    starts = torch.zeros(()), torch.zeros(features), 0.01 * torch.randn(features, 16)
    w0, w, v = params = [start.to(device).requires_grad_() for start in starts]

    def loss_of(at):
        batch = x.index_select(0, at)
        scores = w0 + batch @ w + ((batch @ v) ** 2 - batch**2 @ v**2).sum(1) / 2
        return ((scores - y[at]) ** 2).sum() / 2

    return {"seconds": _torch_epoch(rows, batch_size, loss_of, torch.optim.Adagrad(params, 0.01))}


def torch_fm(work: Workload, batch_size: int) -> dict:
    """The faster of sparse and dense Adagrad. An epoch, from 100 batches."""
    torch, device = _torch()
    arrays, rows = work.arrays(), min(100 * batch_size, work.rows)
    ids, y = (torch.from_numpy(arrays[name][:rows]).to(device) for name in ("ids", "y"))

    def seconds(sparse: bool) -> float:
        features = arrays["dims"].sum()
        w, v = (torch.nn.Embedding(features, k, sparse=sparse, device=device) for k in (1, 16))
        tables = [torch.nn.init.normal_(table.weight, 0, 0.01) for table in (w, v)]

        def loss_of(at):
            vectors = v(ids[at])
            scores = w(ids[at]).sum((1, 2)) + (vectors.sum(1) ** 2 - (vectors**2).sum(1)).sum(1) / 2
            loss = torch.nn.functional.binary_cross_entropy_with_logits
            return loss(scores, y[at], reduction="sum")

        return _torch_epoch(rows, batch_size, loss_of, torch.optim.Adagrad(tables, 0.03))

    return {"seconds": min(map(seconds, (True, False))) * work.rows / rows}


def _torchfm(work: Workload, model: str, rank: int) -> tuple:
    """(the network, in our sizes; the ids, local to each field; the targets)."""
    from torchfm.model import afm, dfm, nfm, xdfm

    torch, device = _torch()
    arrays = work.arrays()
    dims, y = arrays["dims"], torch.from_numpy(arrays["y"][: work.rows]).to(device)
    ids = torch.from_numpy(arrays["ids"][: work.rows] - (np.cumsum(dims) - dims)).to(device)
    np.long = np.int64  # torchfm predates its removal
    network = {
        "afm": lambda: afm.AttentionalFactorizationMachineModel(dims, rank, 16, (0.0, 0.0)),
        "nfm": lambda: nfm.NeuralFactorizationMachineModel(dims, rank, (16, 16), (0.0, 0.0)),
        "deepfm": lambda: dfm.DeepFactorizationMachineModel(dims, rank, (16, 16), 0.0),
        "xdeepfm": lambda: xdfm.ExtremeDeepFactorizationMachineModel(
            dims, rank, (16, 16), 0.0, (16, 16), False
        ),
    }
    return network[model]().to(device), ids, y


def _torchfm_step(network, ids, y) -> tuple:
    """(the loss of some rows, the optimiser)."""
    torch, _ = _torch()

    def loss_of(at):
        return torch.nn.functional.binary_cross_entropy(network(ids[at]), y[at])

    return loss_of, torch.optim.Adam(network.parameters(), 0.001)


def torchfm_epoch(work: Workload, model: str, rank: int = 16) -> dict:
    """From 20 batches at most: with its dense Adam, a whole epoch may take minutes on a CPU."""
    rows, step = min(20 * 1024, work.rows), _torchfm_step(*_torchfm(work, model, rank))
    return {"seconds": _torch_epoch(rows, _batch_size(work), *step) * work.rows / rows}


def torchfm_fit(work: Workload, model: str, rank: int) -> dict:
    def fit() -> None:
        _torch_pass(work.rows, _batch_size(work), *_torchfm_step(*_torchfm(work, model, rank)))

    return timed(fit)


def torchfm_command(work: Workload, model: str, rank: int) -> dict:
    """It is given arrays, as it has no reader for the text that we parse."""
    code = f"""
import sys; sys.path.append({str(Path(__file__).parent)!r})
import torch, peers
work = peers.Workload({str(work.stem.parent)!r}, {work.shape!r}, {work.rows})
network, ids, y = peers._torchfm(work, {model!r}, {rank})
peers._torch_pass(work.rows, peers._batch_size(work), *peers._torchfm_step(network, ids, y))
torch.save(network.state_dict(), {f"{work.stem}.model"!r})"""
    return timed_process(code)


def torchfm_score(work: Workload, model: str, rank: int) -> dict:
    torch, _ = _torch()
    network, ids, _ = _torchfm(work, model, rank)
    with torch.inference_mode():
        return timed(lambda: [network.eval()(part) for part in ids.split(4096)])


def _batch_size(work: Workload) -> int:
    """Our default."""
    return 16 if work.rows <= 2000 else 1024


def myfm_fit(work: Workload, rank: int, sweeps: int) -> dict:
    import myfm
    from scipy.sparse import csr_matrix

    x, y, x_test, y_test = work.matrices()
    x, model = csr_matrix(x, dtype=float), myfm.MyFMClassifier(rank)
    options = {
        "n_kept_samples": sweeps - min(5, sweeps // 2),
        "group_shapes": work.arrays()["dims"],
    }
    found = timed(lambda: model.fit(x, y, n_iter=sweeps, **options))
    return found | {
        "log_loss": log_loss(model.predict_proba(csr_matrix(x_test, dtype=float)), y_test)
    }


def myfm_command(work: Workload, rank: int, sweeps: int) -> dict:
    return timed_process(MYFM, work.text(), f"{work.stem}.model", rank, sweeps)


def myfm_real(data: str, rank: int, sweeps: int, sets: bool = False) -> dict:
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


def _pairs(*tables: dict, like: list | None = None) -> list:
    from scipy.sparse import csr_matrix

    shape = [max(table[name].max() for table in like or tables) + 1 for name in ("user", "item")]
    return [
        csr_matrix((np.ones(len(t["user"]), "f4"), (t["user"], t["item"])), shape) for t in tables
    ]


def _ndcg(scores: np.ndarray, train, test) -> float:
    from sklearn.metrics import ndcg_score

    scores[train.nonzero()], some = -1e9, test.getnnz(1) > 0
    return ndcg_score(test[some].toarray(), scores[some], k=10, ignore_ties=True)


def _implicit(sweeps: int, rank: int = 32):
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # as it asks
        return AlternatingLeastSquares(rank, 10, 2, iterations=sweeps, random_state=0)


def implicit_rank(work: Workload | None = None, data: str = "") -> dict:
    """As ours, from a table."""
    from threadpoolctl import threadpool_limits

    tables, models = [work.table()] if work else real(data)[::2], []

    def fit() -> None:
        models[:] = [_implicit(15)]
        models[0].fit(_pairs(tables[0], like=tables)[0], False)

    with threadpool_limits(1, "blas"):
        found = timed(fit)
    if work:
        return found
    scores = models[0].user_factors @ models[0].item_factors.T
    return found | {"ndcg": _ndcg(scores, *_pairs(*tables))}


def implicit_rank_command(work: Workload) -> dict:
    return timed_process(IMPLICIT, work.text(), work.stem, 15)


def lightfm_rank(data: str, **_: object) -> dict:
    from lightfm import LightFM

    (train, test), model = _pairs(*real(data)[::2]), LightFM(32, loss="warp", random_state=0)
    began = time.perf_counter()
    model.fit(train, epochs=30, num_threads=CORES)
    seconds, scores = time.perf_counter() - began, model.user_embeddings @ model.item_embeddings.T
    return {"seconds": seconds, "ndcg": _ndcg(scores + model.item_biases, train, test)}


def implicit_top_k(work: Workload) -> dict:
    [train], model = _pairs(work.table()), _implicit(1)
    model.fit(train, False)
    return timed(lambda: model.recommend(np.arange(train.shape[0]), train, 10))


def implicit_top_k_command(work: Workload) -> dict:
    process(IMPLICIT, work.text(), work.stem, 1)
    return timed_process(IMPLICIT_TOP_K, work.stem)


def implicit_one_user(rank: int, visit: int = 0) -> dict:
    """Each user's row of the matrix is cut out beforehand."""
    from scipy.sparse import csr_matrix

    log = real("ml-1m")[0]
    [train], model = _pairs(log), _implicit(3, rank)
    model.fit(train, False)
    rows = [(user, train[user]) for user in np.unique(log.user)]
    if visit:
        shape, ones = (1, train.shape[1]), np.ones(visit, "f4")
        rows = [(0, csr_matrix((ones, row.indices[:visit], [0, visit]), shape)) for _, row in rows]
    asked = cycle(rows)
    return timed(lambda: model.recommend(*next(asked), 10, recalculate_user=bool(visit)))


def _lightgbm() -> tuple:
    """With its defaults: (the booster, the test rows as it takes them, their targets)."""
    import lightgbm

    x, y, x_test, y_test = real("flights")
    for name in x.columns.drop("hour"):
        x[name] = x[name].astype(str).astype("category")
        x_test[name] = (
            x_test[name].astype(str).astype("category").cat.set_categories(x[name].cat.categories)
        )
    return lightgbm.LGBMClassifier(verbose=-1).fit(x, y).booster_, x_test, y_test


def _codes(frame) -> np.ndarray:
    return np.column_stack([frame[n] if n == "hour" else frame[n].cat.codes for n in frame]) * 1.0


def lightgbm_rows(count: int, encoded: bool = False) -> dict:
    """From a frame of categories; or from a matrix of their codes, which is its quickest input."""
    booster, test, y = _lightgbm()
    request = _codes(test[:count]) if encoded else test[:count]
    return timed(lambda: booster.predict(request)) | quality(booster.predict(test), y)


def lightgbm_start() -> dict:
    booster, test, _ = _lightgbm()
    code = (
        "import sys, lightgbm; lightgbm.Booster(model_file=sys.argv[1]).predict(eval(sys.argv[2]))"
    )
    with tempfile.TemporaryDirectory() as folder:
        booster.save_model(folder + "/model")
        return timed_process(code, folder + "/model", _codes(test[:1]).tolist())


def sklearn_encode(work: Workload) -> dict:
    from sklearn.preprocessing import OneHotEncoder

    encoder, x = OneHotEncoder(handle_unknown="ignore").fit(real("flights")[0]), work.table()
    return timed(lambda: encoder.transform(x))


def sklearn_column(kind: str, count: int) -> dict:
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.preprocessing import StandardScaler

    cells = column_of(kind, count).cell
    if kind == "text":
        words = CountVectorizer(binary=True, min_df=2).fit(cells[:5000])
        return timed(lambda: words.transform(cells))
    scaler = StandardScaler().fit(np.stack(cells[:5000]))
    return timed(lambda: scaler.transform(np.stack(cells)))


def sklearn_group_auc(count: int) -> dict:
    import pandas as pd
    from sklearn.metrics import roc_auc_score

    frame = pd.DataFrame(dict(zip(["score", "y", "group"], grouped_scores(count), strict=True)))
    return timed(lambda: [roc_auc_score(g.y, g.score) * len(g) for _, g in frame.groupby("group")])


def pandas_read(work: Workload, suffix: str = ".csv") -> dict:
    """Into categories, as ours gives each column's distinct values and their codes."""
    import pandas as pd

    path = work.table_file(suffix)
    if suffix == ".jsonl":
        return timed(lambda: pd.read_json(path, lines=True, engine="pyarrow").astype("category"))
    return timed(
        lambda: (
            pd.read_parquet(path).astype("category")
            if suffix == ".parquet"
            else pd.read_csv(path, dtype="category")
        )
    )


def modern_fm_pickle(work: Workload) -> dict:
    x, y, *_ = work.matrices()
    model = _modern_fm().fit(x, y)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        return timed(
            lambda: path.write_bytes(pickle.dumps(model)) and pickle.loads(path.read_bytes())
        )


if __name__ == "__main__":
    serve(globals())
