"""Sparse data: the FM against logistic regression, crossed features and a quadratic SVM.

Labels come from a planted FM over (user, item), which favours the FM. The rows stay as many while
the vocabulary grows. Every model chooses its penalty on validation rows.
"""

import warnings

import numpy as np
from common import ARGS, one_hot, random_params, show, sizes, table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVC

import fmjax

TRAIN, VALIDATION, TEST = (300, 100, 2000) if ARGS.quick else (6000, 1500, 10_000)
warnings.filterwarnings("ignore", "'C' was deprecated")  # its successor is not in older releases
PEERS = {
    "logistic": lambda c: LogisticRegression(C=c, max_iter=500),
    "crossed": lambda c: make_pipeline(
        PolynomialFeatures(interaction_only=True), LogisticRegression(C=c, max_iter=500)
    ),
    "quadratic SVM": lambda c: SVC(C=c / 4, kernel="poly", degree=2, gamma=1, coef0=1),
}


def measure(size: int) -> dict[str, dict[str, float]]:
    rng = np.random.default_rng(size)
    x, ids = one_hot(rng, TRAIN + VALIDATION + TEST, [size, size])
    _, w, v = random_params(rng, 2 * size, 3, 1.2)
    y = rng.logistic(size=len(ids)) < 0.4 * w[ids].sum(1) + v[ids].prod(1).sum(1)
    train, held, test = slice(TRAIN), slice(TRAIN, -TEST), slice(-TEST, None)
    models = {"FM": fmjax.FMClassifier(8).fit(x[train], y[train], eval_set=(x[held], y[held]))}
    for name, make in PEERS.items():
        fitted = [make(c).fit(x[train], y[train]) for c in (0.1, 1, 10)]
        models[name] = max(
            fitted, key=lambda m: roc_auc_score(y[held], m.decision_function(x[held]))
        )
    pairs = ids[:, 0] * 2 * size + ids[:, 1]
    seen = np.isin(pairs[test], pairs[train])
    scores = {name: model.decision_function(x[test]) for name, model in models.items()}
    parts = {"all pairs": seen | True, "pairs seen in training": seen, "pairs never seen": ~seen}
    return {
        title: {
            n: roc_auc_score(y[test][at], s[at]) if at.sum() >= 100 else np.nan
            for n, s in scores.items()
        }
        for title, at in parts.items()
    }


found = {size: measure(size) for size in sizes(20, 40, 80, 160, 320, 640)}
show(
    "sparsity",
    {
        f"test AUC, {title}": table("users = items", {n: f[title] for n, f in found.items()})
        for title in found[20]
    },
)
