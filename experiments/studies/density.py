"""Dense data: where does the quadratic kernel SVM overtake the FM?

Labels come from a quadratic form over 40 features. The left panel fills the rows, with a form of
full rank and with squares, which only the SVM can express. The right one keeps the rows dense and
raises the rank of a form without squares past the FM's own, 8.
"""

import numpy as np
from common import ARGS, show, sizes, table
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC

import fmjax

FEATURES = 40
TRAIN, VALIDATION, TEST = (200, 100, 200) if ARGS.quick else (3000, 1000, 4000)


def measure(filled: int, rank: int, squares: bool, seed: int) -> dict[str, float]:
    rng, rows = np.random.default_rng(seed), TRAIN + VALIDATION + TEST
    present = rng.permuted(np.tile(np.arange(FEATURES) < filled, (rows, 1)), axis=1)
    x = rng.normal(size=(rows, FEATURES)) * present
    v = np.linalg.qr(rng.normal(size=(FEATURES, rank)))[0]
    form = v * rng.choice([-1, 1], rank) @ v.T if squares else np.triu(v @ v.T, 1)
    score = np.einsum("ri,ij,rj->r", x, form, x)
    y = rng.logistic(size=rows) < 6 * (score - np.median(score)) / score.std()
    train, held, test = slice(TRAIN), slice(TRAIN, -TEST), slice(-TEST, None)

    def auc(model: object, rows: slice) -> float:
        return roc_auc_score(y[rows], model.decision_function(x[rows]))

    svms = [
        SVC(C=c, kernel="poly", degree=2, gamma=1 / filled, coef0=1).fit(x[train], y[train])
        for c in (0.1, 1, 10)
    ]
    fm = fmjax.FMClassifier(8, numbers="scaled").fit(
        x[train], y[train], eval_set=(x[held], y[held])
    )
    return {"FM": auc(fm, test), "quadratic SVM": auc(max(svms, key=lambda m: auc(m, held)), test)}


def mean(*args: object) -> dict[str, float]:
    each = [measure(*args, seed) for seed in sizes(0, 1)]
    return {name: np.mean([found[name] for found in each]) for name in each[0]}


by_fill = {n: mean(n, FEATURES, True) for n in sizes(2, 4, 10, 20, 40)}
by_rank = {r: mean(FEATURES, r, False) for r in sizes(2, 4, 8, 12, 16, 24, 32)}
panels = {
    "test AUC, any quadratic form": table("features present, of 40", by_fill),
    "test AUC, dense rows, low-rank pairs": table("true rank", by_rank),
}
show("density", panels)
