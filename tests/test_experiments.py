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
def test_each_cell_of_a_notebook_runs_and_its_result_displays(path):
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


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_a_study_draws_its_figure(path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.delitem(sys.modules, "common", raising=False)
    monkeypatch.setattr(sys, "argv", [path.name, "--quick", "--out", str(tmp_path)])
    runpy.run_path(str(path))
    colours = imread(tmp_path / f"{path.stem}.png")[..., :3]
    assert np.mean(np.ptp(colours, axis=2) > 0.2) > 1e-4  # curves or bars, and not only axes
