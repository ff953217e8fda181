"""NDCG@10 and seconds to fit, for the default ranker and its peers, on the data under FMJAX_DATA.

    python experiments/recommenders.py METHOD DATA … [--epochs N]

METHOD is fmjax, ease, implicit or sasrec. A peer needs only its own package, pandas and SciPy.
`million` is synthetic: 10 M rows of walks over a million items, scored on 1,000 users.
"""

import argparse
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

K = 10
EASE_PENALTY = {"citeulike": 30, "ml-1m": 1000}  # and else 100
Recommend = Callable[[np.ndarray], Any]  # users → [users, K] items


def split(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`beauty-without-validation` also leaves each user's last item but one out of training."""
    if name.startswith("million"):
        items, rng = 10**6 // int(name.partition("/")[2] or 1), np.random.default_rng(0)
        moves = np.where(rng.random((items, 11)) < 0.5, 1, rng.integers(0, items, (items, 11)))
        moves[:, 0] = np.arange(items)
        user, step = np.indices(moves.shape, np.int32).reshape(2, -1)
        log = pd.DataFrame({"user": user, "item": moves.cumsum(1).ravel() % items, "step": step})
        return log[log.step < 10], log[log.step == 10][:1000]
    folder = Path(os.environ["FMJAX_DATA"], name.removesuffix("-without-validation"))
    if not name.startswith("beauty"):
        parts = (pd.read_csv(folder / f"{part}.csv.gz") for part in ("train", "test"))
        return tuple(part.iloc[:, :2].set_axis(["user", "item"], axis=1) for part in parts)
    users = pd.read_csv(folder / "log.csv.gz").groupby("user")
    return users.head(-1 if name == "beauty" else -2), users.tail(1)


def matrix(train: pd.DataFrame) -> csr_matrix:
    return csr_matrix((np.ones(len(train), np.float32), (train.user, train.item)))


def fmjax(train: pd.DataFrame, name: str, epochs: int) -> Recommend:
    from fmjax import FMRanker

    model = FMRanker(time="step" if "step" in train else None).fit(train)
    if name.endswith("without-validation"):  # as in the papers, the query still holds that item
        last = split("beauty")[0].groupby("user").tail(1)
        return lambda users: model.fold_in(last).recommend(users, K).item
    return lambda users: model.recommend(users, K).item


def ease(train: pd.DataFrame, name: str, epochs: int) -> Recommend:
    """Steck (2019), by a Cholesky inverse in float32."""
    from scipy.linalg import lapack

    x = matrix(train)
    gram = (x.T @ x).toarray(order="F")
    gram[np.diag_indices(len(gram))] += EASE_PENALTY.get(name, 100)
    inverse = lapack.spotri(lapack.spotrf(gram, overwrite_a=True)[0], overwrite_c=True)[0]
    weights = inverse + inverse.T
    weights /= -inverse.diagonal()

    def best(rows: csr_matrix) -> np.ndarray:
        return np.argsort(1e9 * rows.toarray() - rows @ weights)[:, :K]

    weights = np.ascontiguousarray(weights)
    return lambda users: np.vstack([best(x[some]) for some in np.array_split(users, 30)])


def implicit(train: pd.DataFrame, name: str, epochs: int) -> Recommend:
    from implicit.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")
    model, x = AlternatingLeastSquares(random_state=0), matrix(train)
    model.fit(x, show_progress=False)
    return lambda users: model.recommend(users, x[users], K)[0]


def sasrec(train: pd.DataFrame, name: str, epochs: int) -> Recommend:
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    rows = train.rename(columns={"user": "user_id", "item": "item_id"})
    data = Dataset.construct(rows.assign(datetime=pd.to_datetime(rows.step, unit="D"), weight=1))
    options = {"n_factors": 64, "n_heads": 2, "session_max_len": 50, "n_negatives": 256}
    model = SASRecModel(loss="sampled_softmax", epochs=epochs, **options).fit(data)
    return lambda users: model.recommend(users, data, K, filter_viewed=True).item_id


def ndcg(recommend: Recommend, train: pd.DataFrame, test: pd.DataFrame) -> float:
    wanted = test[test.user.isin(train.user)].groupby("user").item.agg(set)
    lists = np.asarray(recommend(wanted.index.to_numpy())).reshape(-1, K)
    gains = 1 / np.log2(np.arange(K) + 2)
    pairs = zip(lists, wanted, strict=True)
    return np.mean(
        [np.isin(top, list(own)) @ gains / gains[: len(own)].sum() for top, own in pairs]
    )


if __name__ == "__main__":
    methods = {method.__name__: method for method in (fmjax, ease, implicit, sasrec)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=methods)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--epochs", type=int, default=100, help="of SASRec")
    arguments = parser.parse_args()
    fit = methods[arguments.method]
    if arguments.method != "sasrec":  # imports and compiles
        fit(split("million/1000")[0], "", 1)
    for name in arguments.data:
        train, test = split(name)
        began = time.perf_counter()
        recommend = fit(train, name, arguments.epochs)
        seconds, score = time.perf_counter() - began, ndcg(recommend, train, test)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{arguments.method} {name}: {score:.4f}, {seconds:.2f} s, {peak:.1f} GB", flush=True)
