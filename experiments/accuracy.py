"""Accuracy with default settings on the real data under FMJAX_DATA. It prints one line for each."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_files
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import fmjax

DATA, CONFIGS = Path(os.environ["FMJAX_DATA"]), Path(__file__).parents[1] / "configs"
PAIR = ["user", "item"]


def show(name: str, **figures: float) -> None:
    print(f"{name}: " + ", ".join(f"{key} {x:.5g}" for key, x in figures.items()), flush=True)


def ratings(name: str) -> pd.DataFrame:
    return pd.read_csv(DATA / "ml-100k" / name, sep="\t", names=[*PAIR, "rating", "time"])


def configs() -> None:
    frappe = {s: DATA / f"frappe/{s}.libfm.gz" for s in ("train", "validation", "test")}
    show("flights", **fmjax.run("flights").metrics["test"])
    show("Frappe", **fmjax.run({"data": frappe}).metrics["test"])
    show("ML-100K, ids", **fmjax.run(CONFIGS / "ml-100k.toml", join=[]).metrics["test"])
    show("ML-100K, side tables", **fmjax.run(CONFIGS / "ml-100k.toml").metrics["test"])


def against_linear_models() -> None:
    x, y, x_test, y_test = load_svmlight_files([DATA / "formats/a9a", DATA / "formats/a9a.t"])
    models = {"fm": fmjax.FMClassifier(), "linear": LogisticRegression(max_iter=500)}
    show(
        "a9a, AUC",
        **{
            n: roc_auc_score(y_test, m.fit(x, y).decision_function(x_test))
            for n, m in models.items()
        },
    )
    frame = pd.read_csv(DATA / "formats/housing.csv").sample(frac=1, random_state=0)
    y, cut = frame.pop("median_house_value"), len(frame) * 4 // 5
    filled = pd.get_dummies(frame).pipe(lambda f: f.fillna(f[:cut].median()))
    pairs = {"fm": (fmjax.FMRegressor(), frame), "linear": (LinearRegression(), filled)}
    predicted = {n: m.fit(x[:cut], y[:cut]).predict(x[cut:]) for n, (m, x) in pairs.items()}
    show("housing, RMSE", **{n: root_mean_squared_error(y[cut:], p) for n, p in predicted.items()})


def daily_updates() -> None:
    """Train on 30% of the flights and update with seven tenths, in random order."""
    train, test = (
        fmjax.load_dataset().sample(frac=1, random_state=0),
        fmjax.load_dataset(split="test"),
    )
    y, tenth = train.pop("late"), -(-len(train) // 10)
    model = fmjax.FMClassifier().fit(train[: 3 * tenth], y[: 3 * tenth])
    found = {"before": roc_auc_score(test.late, model.decision_function(test))}
    for day in range(3, 10):
        model.partial_fit(train[day * tenth :][:tenth], y[day * tenth :][:tenth])
    found["updated"] = roc_auc_score(test.late, model.decision_function(test))
    found["retrained"] = roc_auc_score(test.late, model.fit(train, y).decision_function(test))
    show("flights, seven updates, AUC", **found)


def intervals() -> None:
    """Coverage on u1; then widths, with 20 users cut to one rating and 20 to a hundred."""
    train, test = ratings("u1.base"), ratings("u1.test")
    model = fmjax.FMRegressor(10, solver="gibbs")
    low, high = model.fit(train[PAIR], train.rating).predict_interval(test).T
    covered = np.mean((low <= test.rating) & (test.rating <= high))
    show(
        "ML-100K, Gibbs",
        rmse=root_mean_squared_error(test.rating, model.predict(test)),
        covered=covered,
    )
    users, place = train.user.value_counts().index[:40], train.groupby("user").cumcount()
    groups = {1: users[::2], 100: users[1::2]}
    cut = train[
        ~sum(train.user.isin(some) & (place >= n) for n, some in groups.items()).astype(bool)
    ]
    model.fit(cut[PAIR], cut.rating)
    grids = {
        n: pd.MultiIndex.from_product([some, range(1, 200)], names=PAIR)
        for n, some in groups.items()
    }
    show(
        "width of 90%",
        **{
            f"after_{n}": np.diff(model.predict_interval(g.to_frame())).mean()
            for n, g in grids.items()
        },
    )


def cold_items() -> None:
    """A fifth of the films have no ratings in training, and are ranked by genre and year alone."""
    table = ratings("u1.base")[PAIR]
    raw = pd.read_csv(DATA / "ml-100k/u.item", sep="|", header=None, encoding="latin-1")
    genres = [np.flatnonzero(row).tolist() for row in raw.iloc[:, 5:].to_numpy()]
    items = pd.DataFrame({"item": raw[0], "genres": genres, "year": "y" + raw[2].str[-4:]})
    cold = items.item.sample(frac=0.2, random_state=0)
    test = table[table.item.isin(cold)]
    model = fmjax.FMRanker(side_tables={"item": items}).fit(table[~table.item.isin(cold)])
    counts = test.groupby("user").size()
    lists = model.recommend(counts.index, 10, candidates=cold)
    hits = lists.merge(test.assign(hit=True), how="left").hit.notna().to_numpy().reshape(-1, 10)
    chance = np.random.default_rng(0).random(hits.shape) < counts.to_numpy()[:, None] / len(cold)
    show(
        "cold items, NDCG@10",
        **{
            n: fmjax.metrics.ranking(h, counts)["ndcg"]
            for n, h in [("features", hits), ("random", chance)]
        },
    )


if __name__ == "__main__":
    for study in (configs, against_linear_models, daily_updates, intervals, cold_items):
        study()
