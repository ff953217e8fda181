"""What the studies share: timing, planted data, and the way to show a result."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.sparse import csr_array

import fmjax

_parser = argparse.ArgumentParser()
_parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
_parser.add_argument("--out", type=Path, default=Path("runs/studies"), help="for the figure")
ARGS = _parser.parse_args()


def sizes(*values: Any) -> tuple[Any, ...]:
    return values[:1] if ARGS.quick else values


def seconds(job: Callable[[], Any], repeats: int = 5) -> float:
    """The least of several calls, after one that compiles."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        jax.block_until_ready(job())
        times.append(time.perf_counter() - began)
    return min(times[1:])


def random_params(rng: np.random.Generator, features: int, rank: int, scale: float) -> Any:
    return fmjax.Params(*(rng.normal(0, scale, s) for s in [(), features, (features, rank)]))


def one_hot(rng: np.random.Generator, rows: int, dims: list[int]) -> tuple[csr_array, np.ndarray]:
    """Uniform ids, as a matrix and as global ids."""
    encoded = fmjax.Rows.from_fields(rng.integers(0, dims, (rows, len(dims))), dims)
    x = encoded.to_sparse()
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)  # for libsvm
    return x, encoded.ids


def show(name: str, panels: dict[str, pd.DataFrame], log_y: bool = False) -> None:
    """Print each frame, and plot its columns against its index."""
    figure = Figure((4.6 * len(panels), 4.2), layout="constrained")
    for axes, (title, frame) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        print(f"\n{title}\n{frame.to_string(float_format='{:.4g}'.format)}")
        frame.plot(ax=axes, title=title, marker="o", logx=True, logy=log_y, grid=True)
        axes.set_xticks([], minor=True)
        if np.max(frame.index) < 1000 * np.min(frame.index):  # too few powers of ten to label
            axes.set_xticks(frame.index, [f"{x:,}" for x in frame.index])
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False)
    ARGS.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(ARGS.out / f"{name}.png", dpi=80)
    print(f"\nsaved {ARGS.out / name}.png")


def table(index: str, rows: dict[Any, dict[str, float]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(index)
