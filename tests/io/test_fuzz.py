"""Whatever a parser is given, it returns a result or an `InputError`. `make fuzz` tries more."""

import contextlib
import json
import tomllib
from datetime import date
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fmjax
from fmjax.config import DataConfig, Reading
from fmjax.data.dates import read_dates
from fmjax.data.groups import read_groups
from fmjax.data.number_formats import read_own_numbers
from fmjax.data.schema import infer_encoder
from fmjax.experiment.settings import load_config, parse_overrides, to_toml
from fmjax.io import json_lines
from fmjax.io.cells import token, tokens
from fmjax.io.layout import Expected
from fmjax.io.locations import DataFile
from fmjax.io.sources import read
from fmjax.io.table import Column, Table

PIECES = [
    *"\n\r\t ,;:|#\"'-+.e0179_/%$([]{}=\x00é٣²",
    *["", "\r\n", "nan", "inf", "1e999", "1e39", "9" * 25, "NA", "qid:", "true", "\ufeff", "Z"],
]
FILES = {
    "table": 'id,day,price,tags\n7,2024-02-13,"1,500.5",a|b\n8,2024-03-01T10:00,2,b\n9,,3,c|a\n',
    "libsvm": "1 1:0.5 3:1\n-1 2:1 # note\n0 qid:2 4:1e-3\n",
    "libffm": "1 0:1:0.5 1:3:1\n0 0:2:1 1:4:1\n",
    "libfm": "#global bias W0\n0.5\n#unary interactions Wj\n1\n2\n"
    "#pairwise interactions Vj,f\n1 2\n3 4\n",
    "xlearn": "bias: 0.5\ni_0: 1\ni_1: 2\nv_0: 1 2\nv_1: 3 4\n",
    "groups": "0\n0\n1\n",
    "config": '[data]\ntrain = "a.csv"\njoin = [{path = "b", key = 0}]\n[train]\nl2 = 1.5\n',
}
CELLS = [
    "2024-02-13T10:00:00+01:00",
    "13/02/2024 10:00",
    "1700000000",
    "$1,234.50",
    "[a, b]",
    "7.0",
]
OVERRIDES = ["rank=8", "data.ignore=a,b", "l2=.5", "model.hidden=[4,4]", "sweep.space.rank=[1]"]


@st.composite
def mutated(draw, text):
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(PIECES)) + text[at + draw(st.integers(0, 3)) :]
    return text


def variants(texts):
    return st.sampled_from(texts).flatmap(mutated)


def assert_sound(x):
    values = x if isinstance(x, np.ndarray) else x.flat_values
    assert np.isfinite(values).all()
    assert isinstance(x, np.ndarray) or ((x.ids >= 0) & (x.ids < x.features)).all()


def parse(kind, path):
    """Check what was read, and return its number of rows or features, or a config's l2."""
    if kind in ("libfm", "xlearn"):
        model = fmjax.import_model(path, kind, link="logistic", normalized=False)
        assert all(np.isfinite(array).all() for array in model.params)
        return model.encoder.features
    if kind == "groups":
        assert read_groups(path, 3).shape == (3,)
        return 3
    if kind == "config":
        config = load_config(path)
        assert load_config(tomllib.loads(to_toml(config))) == config
        return config.train.l2
    if isinstance(source := read(path, Reading(), Expected()), Table):
        assert_sound(infer_encoder(source, DataConfig()).encode(source).x)
    else:
        assert_sound(source.rows)
    return len(source)


@pytest.mark.parametrize("kind", FILES)
@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, kind, data):
    path = tmp_path_factory.getbasetemp() / kind
    path.write_bytes(data.draw(mutated(FILES[kind])).encode())
    try:
        parse(kind, path)
    except fmjax.InputError as error:
        assert str(error).strip() and "Traceback" not in str(error)


@pytest.mark.parametrize("kind", FILES)
def test_the_files_that_are_damaged_start_out_readable(tmp_path, kind):
    (tmp_path / kind).write_text(FILES[kind])
    assert parse(kind, tmp_path / kind) == {"libfm": 2, "xlearn": 2, "config": 1.5}.get(
        kind, 3 - (kind == "libffm")
    )


@given(st.lists(variants(CELLS), min_size=1, max_size=3))
def test_any_cell_is_a_date_or_a_number_or_is_refused(cells):
    with contextlib.suppress(fmjax.InputError):
        assert len(read_dates(Column("x", cells), None, 2).days) == len(cells)
    with contextlib.suppress(fmjax.InputError):
        assert not np.isinf(read_own_numbers(Column("x", cells), None)).any()


@given(variants(OVERRIDES))
def test_any_override_is_taken_or_refused(text):
    with contextlib.suppress(fmjax.InputError):
        config = load_config({}, parse_overrides([text]))
        assert load_config(config).train == config.train


@given(
    st.lists(st.text("a07 .,\x1f\né-", max_size=4))
    | st.lists(st.integers() | st.booleans())
    | st.lists(st.dates(date(1, 1, 1)) | st.datetimes())
)
def test_tokens_of_many_are_the_token_of_each(values):
    assert tokens(values) == list(map(token, values))


_JSON_VALUES = [
    st.sampled_from(["a", " b ", "", "2024-01-01T00:00+02:00", "é\U0001f600", "\ud800"]),
    st.integers(-(2**65), 2**65) | st.integers(0, 9),
    st.floats() | st.integers(0, 2**60),
    st.booleans(),
]


@given(st.data())
def test_json_lines_through_arrow_equal_those_read_row_by_row(data):
    kinds = data.draw(st.lists(st.sampled_from(_JSON_VALUES), min_size=1, max_size=3))
    row = st.fixed_dictionaries({}, optional={str(i): k | st.none() for i, k in enumerate(kinds)})
    odd = st.sampled_from(
        ["", "null", "[1]", '{"0": [1]}', '{"0": 1, "0": 2}', '{"9": 1}', "{", "7"]
    )
    head, rest = (
        data.draw(st.lists(row, min_size=1)),
        data.draw(st.lists(row.map(json.dumps) | odd, max_size=3)),
    )
    first = "".join(f"{json.dumps(each)}\n" for each in head)
    block = first + "\n".join(rest)
    with mock.patch.object(json_lines, "HEAD", len(first)):
        table = json_lines._typed(iter([block]))
    if table is not None:
        slow = json_lines._row_by_row(DataFile.at(__file__), block, 0)
        assert (table.names, len(table)) == (slow.names, len(slow))
        for name in table.names:
            found, expected = (t[name].levels() for t in (table, slow))
            assert found[0][found[1]].tolist() == expected[0][expected[1]].tolist()
