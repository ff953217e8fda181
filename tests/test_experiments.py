"""The notebooks and the studies run."""

import ast
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
STUDIES = sorted(set(EXPERIMENTS.glob("studies/*.py")) - {EXPERIMENTS / "studies/common.py"})


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*/*.ipynb")), ids=lambda path: path.stem)
def test_each_cell_of_a_notebook_runs_and_its_result_displays(path, monkeypatch):
    monkeypatch.delenv("FMJAX_DATA", raising=False)
    names = {"__name__": "notebook"}
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            tree = ast.parse("".join(cell["source"]))
            last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, path.name, "exec"), names)
            shown = last and eval(compile(ast.Expression(last), path.name, "eval"), names)
            if hasattr(shown, "_repr_html_"):
                assert "<table" in shown._repr_html_()
            assert not re.search(r"\bnan\b", repr(shown))
    assert "fmjax" in names


def recorded(panels):
    from common import show

    return lambda name, given, **more: (panels.update(given), show(name, given, **more))


def are_times(*frames):
    return all((frame > 0).all(axis=None) for frame in frames)


# What each study's panels must show, even at its smallest size.
FINDINGS = {
    "cost": lambda *frames: are_times(*(frame.iloc[:, :2] for frame in frames)),
    "density": lambda full, low_rank: (full["quadratic SVM"] > np.maximum(full.FM, 0.6)).all(),
    "gradients": lambda errors, times: (
        (errors.filter(like="float32") < 1e-5).all(axis=None)
        and (errors.filter(like="float64") < 1e-13).all(axis=None)
        and are_times(times)
    ),
    "identity": lambda by_n, by_k, gaps: (
        (gaps.float32 < 1e-5).all() and (gaps.float64 < 1e-13).all() and are_times(by_n, by_k)
    ),
    "sparsity": lambda every, seen, unseen: (seen.crossed > unseen.crossed + 0.1).all(),
}


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_a_study_finds_its_result_and_draws_it(path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.delitem(sys.modules, "common", raising=False)
    monkeypatch.setattr(sys, "argv", [path.name, "--quick", "--out", str(tmp_path)])
    monkeypatch.setattr("common.show", recorded(panels := {}))
    runpy.run_path(str(path))
    assert FINDINGS[path.stem](*panels.values()), panels
    colours = imread(tmp_path / f"{path.stem}.png")[..., :3]
    assert np.mean(np.ptp(colours, axis=2) > 0.2) > 1e-4  # curves or bars, and not only axes
