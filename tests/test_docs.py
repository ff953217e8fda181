"""Each page's `python`, `sh` and `toml` examples run, in order, in a scratch folder."""

import doctest
import inspect
import pkgutil
import re
import runpy
import shlex
import tomllib
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import fmjax
from fmjax.config import TABLES, SweepConfig, descriptions
from fmjax.experiment.settings import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run_and_the_links_lead_somewhere(page, command):
    text, names = page.read_text(), {"__name__": "example"}
    if "import onnxruntime" in text:
        pytest.importorskip("onnxruntime")
    for language, code in re.findall(r"^```(\w[\w ]*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "toml":
            load_config(tomllib.loads(code))
        elif language == "sh":
            for line in code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "fmjax"
                command("", *arguments)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_key_is_described_in_its_page_and_in_the_estimators():
    for kind in (*TABLES.values(), SweepConfig):
        assert sorted(descriptions(kind)) == sorted(kind.__struct_fields__)
    page = runpy.run_path(str(ROOT / "docs/config_tables.py"))["updated_page"]()
    assert page == (ROOT / "docs/config.md").read_text(), "run python docs/config_tables.py"
    for estimator in (fmjax.FMClassifier, fmjax.FMRegressor, fmjax.FMRanker):
        for name in estimator().get_params():
            assert re.search(rf"^    {name}: \S", estimator.__doc__, re.MULTILINE), name


def public_objects():
    text = (ROOT / "docs/api.md").read_text()
    for name, members in re.findall(r":: (\S+)\n(?:   :members: (.*))?", text):
        for member in ["", *filter(None, members.split(", "))]:
            path = f"{name}.{member}".rstrip(".")
            yield path, pkgutil.resolve_name(path)


def test_the_reference_and_the_stub_have_every_public_name():
    listed = {path.split(".")[1] for path, _ in public_objects()}
    stub = re.findall(r"from (\S+) import (\w+) as", (ROOT / "fmjax/__init__.pyi").read_text())
    assert listed >= set(fmjax.__all__) == {name for _, name in stub}
    assert all(
        pkgutil.resolve_name(f"{home}.{name}") is getattr(fmjax, name) for home, name in stub
    )


def test_each_public_function_describes_its_arguments_and_result_and_its_examples_run():
    names, lacking = {"fmjax": fmjax, "jax": jax, "jnp": jax.numpy, "np": np, "optax": optax}, []
    for path, found in public_objects():
        text = inspect.getdoc(found)
        assert text, path
        if inspect.isroutine(found) and not isinstance(found, cached_property):
            signature = inspect.signature(found)
            described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    ([\w, ]+):", text)))
            lacking += [
                f"{path}({n})" for n in signature.parameters if n not in ["self", *described]
            ]
            if signature.return_annotation not in (None, "None") and "Returns:" not in text:
                lacking.append(path)
        examples = doctest.DocTestParser().get_doctest(text, dict(names), path, None, None)
        assert not doctest.DocTestRunner().run(examples).failed
    assert lacking == []
