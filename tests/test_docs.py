"""Each page's `python`, `sh` and `toml` examples run, in order, in a scratch folder."""

import ast
import inspect
import re
import shlex
import tomllib
from operator import attrgetter
from pathlib import Path

import pytest

import fmjax
from fmjax.config import DataConfig, ModelConfig, TrainConfig
from fmjax.experiment.settings import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run_and_the_links_lead_somewhere(page, command):
    text, names = page.read_text(), {"__name__": "example"}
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


def test_every_key_is_documented():
    text = (ROOT / "docs/config.md").read_text()
    for table in (DataConfig, ModelConfig, TrainConfig):
        assert [key for key in table.__struct_fields__ if f"`{key}`" not in text] == []


def test_the_reference_has_every_name_with_its_true_parameters():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in fmjax.__all__ if not re.search(rf"`{name}[`(.]", text)] == []
    for name, listed in re.findall(r"`([\w.]+)\(([^`]*)\)`", text):
        if name.partition(".")[0] in fmjax.__all__:
            true = dict(inspect.signature(attrgetter(name)(fmjax)).parameters)
            true.pop("self", None)
            shown = [part.partition("=") for part in listed.split(", ") if part not in ("", "…")]
            keywords = False
            for key, _, default in shown:
                if key != "*":
                    parameter = true.pop(key.lstrip("*"))
                    assert parameter.default == (
                        ast.literal_eval(default) if default else parameter.empty
                    ), name
                    assert (parameter.kind == parameter.KEYWORD_ONLY) == keywords, name
                keywords |= key.startswith("*")
            assert "…" in listed or not true, name
