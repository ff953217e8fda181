"""Default settings on real tables: the plain FM and `auto`, beside CatBoost and LightGBM.

    python experiments/tables.py LOADER [--chart FILE] [NAME …]

LOADER is a Python file with `TABLES`, the tables' names, and `load(name)`, which gives (X_train,
y_train, X_test, y_test, is_classification). Everything runs on one thread, in one process.
"""

import argparse
import runpy
import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import fmjax
from fmjax.markup import markdown_table


def predictions(model: Any, x: pd.DataFrame, classes: bool) -> np.ndarray:
    return model.predict_proba(x) if classes else model.predict(x)


def ours(name: str, x: pd.DataFrame, y: Any, test: pd.DataFrame, classes: bool) -> np.ndarray:
    model = (fmjax.FMClassifier if classes else fmjax.FMRegressor)(model=name, threads=1)
    return predictions(model.fit(x, y), test, classes)


def categories(x: pd.DataFrame) -> list[str]:
    return [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]


def catboost(x: pd.DataFrame, y: Any, test: pd.DataFrame, classes: bool) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    names = categories(x)
    x, test = (
        f.assign(**{name: f[name].map(str).astype(object) for name in names}) for f in (x, test)
    )
    kind = CatBoostClassifier if classes else CatBoostRegressor
    model = kind(thread_count=1, verbose=False, allow_writing_files=False)
    return predictions(model.fit(x, y, cat_features=names), test, classes)


def lightgbm(x: pd.DataFrame, y: Any, test: pd.DataFrame, classes: bool) -> np.ndarray:
    """At rate 0.05. It stops early on a tenth of the rows, and is refitted on all."""
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    both = pd.concat([x, test]).astype(dict.fromkeys(categories(x), "category"))
    both.columns = [f"c{i}" for i in range(both.shape[1])]
    x, test = both[: len(x)], both[len(x) :]
    kind = LGBMClassifier if classes else LGBMRegressor
    model = kind(learning_rate=0.05, n_estimators=5000, n_jobs=1, verbose=-1)
    rest, held, y_rest, y_held = train_test_split(x, y, test_size=0.1, random_state=0)
    model.fit(
        rest, y_rest, eval_X=held, eval_y=y_held, callbacks=[early_stopping(50, verbose=False)]
    )
    return predictions(
        model.set_params(n_estimators=model.best_iteration_).fit(x, y), test, classes
    )


METHODS = {
    "CatBoost": catboost,
    "LightGBM": lightgbm,
    "fm": partial(ours, "fm"),
    "auto": partial(ours, "auto"),
}


def measure(method: str, table: tuple[Any, ...]) -> tuple[float, float]:
    """(the test log loss or RMSE, the CPU seconds to fit and predict)."""
    x, y, x_test, y_test, classes = table
    began = time.process_time()
    found = METHODS[method](x, y, x_test, classes)
    seconds = time.process_time() - began
    if classes:
        return log_loss(y_test, found, labels=np.unique(y)), seconds
    return root_mean_squared_error(y_test, found), seconds


def draw(ratios: pd.DataFrame, path: str) -> None:
    ratios = ratios.sort_values("auto", ascending=False)
    figure = Figure((6.4, 1.2 + 0.25 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="black", linewidth=0.8)
    for name in ratios:
        axes.plot(100 * (ratios[name] - 1), ratios.index, "o", label=name)
    axes.set_xscale("symlog", linthresh=10)
    ticks = [-50, -20, -10, -5, 0, 5, 10]
    axes.set_xticks(ticks, [f"{tick:+}%" if tick else "0" for tick in ticks])
    axes.set_xlabel("test loss against the better of CatBoost and LightGBM; left is better")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--chart", metavar="FILE")
    arguments = parser.parse_intermixed_args()
    loader, found = runpy.run_path(arguments.loader), {}
    for name in arguments.names or loader["TABLES"]:
        table = loader["load"](name)
        found[name] = {method: measure(method, table) for method in METHODS}
    losses, seconds = (pd.DataFrame(found).T.map(lambda pair, i=i: pair[i]) for i in (0, 1))
    ratios = losses[["fm", "auto"]].div(losses[["CatBoost", "LightGBM"]].min(axis=1), axis=0)
    rows = [["Table", *METHODS, "Ratio of fm", "Ratio of auto", "CPU seconds"]]
    for name in found:
        figures = [*map("{:.4g}".format, losses.loc[name]), *map("{:.3f}".format, ratios.loc[name])]
        rows.append([name, *figures, " / ".join(map("{:.1f}".format, seconds.loc[name]))])
    wins = [f"{count} wins" for count in (ratios < 1).sum()]
    rows.append(["all", *[""] * 4, *wins, " / ".join(map("{:.0f}".format, seconds.sum()))])
    print(markdown_table(rows, 1))
    if arguments.chart:
        draw(ratios, arguments.chart)


if __name__ == "__main__":
    main()
