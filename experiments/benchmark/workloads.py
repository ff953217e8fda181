"""Synthetic rows for the benchmark, written once to a scratch folder."""

import os
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

# The field sizes of the click log: Criteo's 13 binned counts and 26 categories, 1.17 M features.
CLICK_FIELDS = np.array(
    "50 100 120 50 220 110 80 70 90 10 30 40 55 1460 560 250000 130000 300 20 12000 630 3 50000 "
    "5200 220000 3200 26 11000 180000 10 4700 2000 4 200000 17 15 58000 85 42000".split(),
    int,
)
SHAPES = {  # field sizes, Zipf exponent
    "clicks": (CLICK_FIELDS, 1.1),
    "valued": (CLICK_FIELDS, 1.1),
    "vocabulary": (10 * CLICK_FIELDS, 1.1),
    "uniform": (CLICK_FIELDS, 0.0),
    "two": (np.array([100_000, 20_000]), 0.8),
    "twelve": (np.array([3, 7, 24, 31, 90, 250, 900, 2500, 7000, 11_000, 30_000, 45_000]), 0.9),
    "wide": (np.full(200, 1000), 1.1),
    "text": (np.array([200_000]), 1.05),
    "pairs": (np.array([100_000, 25_000]), 0.8),  # users and items; fewer where the rows are few
}


class Workload:
    """`rows` training rows, and a fifth as many test rows, labelled by a planted FM of rank 4.

    The shape "flights" is instead that many rows drawn from the bundled flights, as a table.
    """

    def __init__(self, folder: str, shape: str, rows: int) -> None:
        self.shape, self.rows = shape, rows
        self.stem = Path(folder) / f"{shape}-{rows}"
        self.path = self.stem.with_suffix(".npz")

    def make(self) -> None:
        if self.path.exists() or self.shape == "flights":
            return
        (dims, exponent), rng = SHAPES[self.shape], np.random.default_rng(0)
        if self.shape == "pairs":
            dims = np.minimum(dims, self.rows // np.array([20, 50]))
        total = self.rows + self.rows // 5

        def draw(size: int, count: int) -> np.ndarray:
            chances = np.arange(1, size + 1) ** -exponent
            return rng.permutation(size)[rng.choice(size, count, p=chances / chances.sum())]

        arrays = {"dims": dims}
        if self.shape == "text":
            starts = np.append(0, np.cumsum(1 + rng.lognormal(3.2, 0.9, total).astype(int)))
            x = csr_array((np.ones(starts[-1], "f4"), draw(dims[0], starts[-1]), starts))
            x.sum_duplicates()
            x.data = np.repeat(np.diff(x.indptr), np.diff(x.indptr)).astype("f4") ** -0.5
            arrays |= {"ids": x.indices.astype("i4"), "values": x.data, "starts": x.indptr}
        else:
            arrays["ids"] = ids = np.empty((total, len(dims)), np.int32)
            for field, end in enumerate(np.cumsum(dims)):
                ids[:, field] = end - 1 - draw(dims[field], total)
            if self.shape == "valued":
                arrays["values"] = rng.uniform(0.5, 1, ids.shape).round(3).astype("f4")
        x, theta = _matrix(arrays), rng.standard_normal((dims.sum(), 5), "f4")
        sums = x @ theta
        pairs = np.sum(sums[:, 1:] ** 2, 1) - x.power(2) @ np.sum(theta[:, 1:] ** 2, 1)
        logit = sum(0.8 * (part - part.mean()) / part.std() for part in (sums[:, 0], pairs))
        arrays["y"] = (rng.logistic(size=total) < logit - 1.3).astype("f4")
        np.savez(self.path, **arrays)

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.path))

    def matrices(self) -> tuple[csr_array, np.ndarray, csr_array, np.ndarray]:
        arrays, n = self.arrays(), self.rows
        x, y = _matrix(arrays), arrays["y"]
        return x[:n], y[:n], x[n:], y[n:]

    def table(self):
        """A pandas frame: of flights, or of the pairs as a user, an item and a target."""
        import pandas as pd

        if self.shape == "flights":
            return real("flights")[0].sample(self.rows, replace=True, random_state=0)
        arrays, n = self.arrays(), self.rows
        user, item = (arrays["ids"][:n] - [0, arrays["dims"][0]]).T
        return pd.DataFrame({"user": user, "item": item, "y": arrays["y"][:n].astype(int)})

    def text(self, split: str = "train", fields: bool = False) -> str:
        """The path of the rows as libsvm text, or libffm with `fields`; or of a table as CSV."""
        if self.shape in ("flights", "pairs"):
            return self.table_file()
        path = Path(f"{self.stem}-{split}.{'ffm' if fields else 'svm'}")
        if not path.exists():
            x, y = self.matrices()[2 * (split == "test") :][:2]
            owners = np.repeat(np.arange(len(self.arrays()["dims"])), self.arrays()["dims"])
            names = np.array(
                [f"{f}:{i}" if fields else str(i) for i, f in enumerate(owners)], object
            )
            ones = (x.data == 1).all()
            with path.with_suffix(".partial").open("w") as file:
                for label, a, b in zip(y, x.indptr, x.indptr[1:], strict=False):
                    row = names[x.indices[a:b]].tolist()
                    if ones:
                        file.write(f"{label:.0f} {':1 '.join(row)}:1\n")
                    else:
                        tokens = map("{}:{:.4g}".format, row, x.data[a:b].tolist(), strict=True)
                        file.write(f"{label:.0f} {' '.join(tokens)}\n")
            path.with_suffix(".partial").rename(path)
        return str(path)

    def table_file(self, suffix: str = ".csv") -> str:
        path = Path(f"{self.stem}{suffix}")
        if not path.exists():
            frame, partial = self.table(), path.with_name(f"partial{suffix}")
            if suffix == ".parquet":
                frame.to_parquet(partial, index=False)
            elif suffix == ".jsonl":
                frame.astype({"date": str}).to_json(partial, orient="records", lines=True)
            else:
                frame.to_csv(partial, index=False)
            partial.rename(path)
        return str(path)


def _matrix(arrays: dict[str, np.ndarray]) -> csr_array:
    ids = arrays["ids"]
    starts = arrays.get("starts", np.arange(len(ids) + 1) * ids.shape[-1]).astype(np.int32)
    values = arrays["values"].ravel() if "values" in arrays else np.ones(ids.size, "f4")
    return csr_array((values, ids.ravel(), starts), (len(starts) - 1, arrays["dims"].sum()))


def dense_rows(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, features), "f4")
    return x, x[:, 0] * x[:, 1] + x[:, 2]


def column_of(kind: str, rows: int):
    """A frame whose column `cell` holds sentences of 12 words, or vectors of 48 numbers."""
    import pandas as pd

    rng = np.random.default_rng(0)
    if kind == "vectors":
        return pd.DataFrame({"cell": list(rng.standard_normal((rows, 48), "f4"))})
    words = np.array([f"word{i}" for i in range(20_000)], object)[
        rng.zipf(1.2, (rows, 12)) % 20_000
    ]
    return pd.DataFrame({"cell": [" ".join(row).capitalize() + "." for row in words]})


def grouped_scores(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.normal(size=rows), rng.integers(0, 2, rows), rng.integers(0, rows // 100, rows)


def real(name: str) -> tuple:
    """(training frame, its targets, test frame, its targets). MovieLens is under FMJAX_DATA."""
    import pandas as pd

    folder = Path(os.environ.get("FMJAX_DATA", "."))
    if name == "flights":
        folder = Path(__file__).parents[2] / "fmjax/io/datasets"
        frames = [pd.read_parquet(folder / f"flights-{s}.parquet") for s in ("train", "test")]
    elif name == "ml-1m":
        frames = [
            pd.read_csv(folder / f"ml-1m/{s}.csv.gz").rename(columns={"movie": "item"})
            for s in ("train", "test")
        ]
    else:
        options = {"sep": "\t", "names": ["user", "item", "rating"], "usecols": [0, 1, 2]}
        frames = [pd.read_csv(folder / f"ml-100k/{name}.{s}", **options) for s in ("base", "test")]
    return tuple(part for f in frames for part in (f.iloc[:, :-1], f.iloc[:, -1].to_numpy()))


def quality(predicted: np.ndarray, y: np.ndarray) -> dict[str, float]:
    from sklearn.metrics import roc_auc_score, root_mean_squared_error

    if y.max() == 1:
        return {"auc": roc_auc_score(y, predicted)}
    return {"rmse": root_mean_squared_error(y, predicted)}
