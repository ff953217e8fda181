"""Train every config in configs/frappe/ with three seeds, and print the table beside BARS's.

    python experiments/frappe/run.py [--out DIR] [--fuxictr PYTHON]

Run it again to resume. With a Python that has FuxiCTR, it also times each network's epoch in both.
"""

import argparse
import subprocess
import tomllib
from pathlib import Path

import numpy as np

import fmjax
from fmjax.markup import markdown_table

HERE = Path(__file__).parent
CONFIGS = HERE.parents[1] / "configs/frappe"
BARS = {  # test AUC in the BARS benchmark (Zhu et al. 2022)
    "fm": 0.9671,
    "afm": 0.9697,
    "hofm": 0.9742,
    "fmfm": 0.9749,
    "fwfm": 0.9776,
    "ffm": 0.9786,
    "nfm": 0.9804,
    "deepfm": 0.9842,
    "xdeepfm": 0.9845,
    "dcnv2": 0.9845,
}
NETWORKS = ("afm", "nfm", "deepfm", "xdeepfm", "dcnv2")
ROUNDS = 3  # of timing


def clipped_rmse(predictions: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> float:
    """As He and Chua (2017) measure it, on labels of ±1."""
    return fmjax.metrics.rmse(np.clip(predictions, -1, 1), y, weight)


def print_accuracy(out: Path) -> None:
    sweeps = [fmjax.sweep(CONFIGS / f"{name}.toml", out=out / "auc" / name) for name in BARS]
    columns = ["test_auc", "p", "parameters", "seconds"]
    head, rule, *rows = fmjax.compare(
        sweeps, baseline="fm", columns=columns, format="markdown"
    ).splitlines()
    print(head, "BARS |", f"\n{rule}--:|")
    for row, published in zip(rows, BARS.values(), strict=True):
        print(row, published, "|")
    fmjax.register("clipped_rmse", clipped_rmse)
    nfm = fmjax.sweep(CONFIGS / "nfm-rmse.toml", out=out / "rmse", monitor="clipped_rmse")
    print("\n" + fmjax.compare(nfm, columns="test_clipped_rmse", format="markdown"))
    print("The training file has the published positives, with resampled negatives.", flush=True)


def our_epoch_seconds(path: Path) -> float:
    """Of an epoch after the first, with its validation."""
    config = tomllib.loads(path.read_text())
    del config["sweep"]
    return float(np.median([row["seconds"] for row in fmjax.run(config, epochs=4).history[1:]]))


def print_epochs(python: str) -> None:
    rows = [["model", "fmjax", "FuxiCTR", "ratio"]]
    for name in NETWORKS:
        path = CONFIGS / f"{name}.toml"
        peer = [python, HERE / "fuxictr_epoch.py", path]
        times = [
            (our_epoch_seconds(path), float(subprocess.check_output(peer).split()[-1]))
            for _ in range(ROUNDS)
        ]
        ours, theirs = np.median(times, 0)
        rows.append([name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}×"])
    print("\n" + markdown_table(rows, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/frappe"))
    parser.add_argument("--fuxictr", metavar="PYTHON")
    arguments = parser.parse_args()
    print_accuracy(arguments.out)
    if arguments.fuxictr:
        print_epochs(arguments.fuxictr)
