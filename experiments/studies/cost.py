"""The cost of an FM against logistic regression, as rows and features grow.

Each is the time of one more epoch of its estimator, over one-hot rows of 20 fields.
"""

import numpy as np
from common import one_hot, seconds, show, sizes, table
from sklearn.linear_model import SGDClassifier

import fmjax

FIELDS, EPOCHS = 20, 5


def measure(rows: int, features: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    x, y = one_hot(rng, rows, [features // FIELDS] * FIELDS)[0], rng.integers(0, 2, rows)

    def ours(model: str) -> float:
        estimator = fmjax.FMClassifier(
            model=model, epochs=EPOCHS, early_stopping=False, average=False
        )
        return min(epoch["seconds"] for epoch in estimator.fit(x, y).history_)

    def theirs(epochs: int) -> float:
        return seconds(lambda: SGDClassifier("log_loss", max_iter=epochs, tol=None).fit(x, y), 2)

    return {
        "FM, rank 16": ours("fm"),
        "logistic, fmjax": ours("linear"),
        "logistic, scikit-learn SGD": (theirs(EPOCHS + 1) - theirs(1)) / EPOCHS,
    }


by_rows = {n: measure(n, 100_000) for n in sizes(10_000, 100_000, 1_000_000)}
by_features = {
    n: measure(*sizes(10_000, 200_000)[-1:], n) for n in sizes(1000, 30_000, 10**6, 10**7)
}
panels = {
    "seconds an epoch, 100,000 features": table("rows", by_rows),
    "seconds an epoch, 200,000 rows": table("features", by_features),
}
show("cost", panels, log_y=True)
