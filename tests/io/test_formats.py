"""Every format gives the same rows, every line is accounted for, and output follows its name."""

import bz2
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from planted import clicks, dense

import fmjax
from fmjax import InputError
from fmjax.config import Reading
from fmjax.io import delimited, json_lines, sources
from fmjax.io.frames import to_frame
from fmjax.io.layout import Expected
from fmjax.io.sources import as_source
from fmjax.io.writers import inert

FRAME = clicks(300).drop(columns="rating")
FIT = "--target clicked epochs=2 l2=1"


@pytest.fixture
def load(tmp_path):
    def load(content, wanted=(), **options):
        (tmp_path / "t").write_text(content)
        return sources.read(tmp_path / "t", Reading(**options), Expected(wanted))

    return load


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_CELLS", 300)
    monkeypatch.setattr(delimited, "BLOCK", 1000)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


WRITERS = {
    "bz2": lambda path: path.write_bytes(bz2.compress(FRAME.to_csv(index=False).encode())),
    "zstd": lambda path: path.write_bytes(zstd(FRAME.to_csv(index=False).encode())),
    "json lines": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "zstd json": lambda path: path.write_bytes(
        zstd(FRAME.to_json(orient="records", lines=True).encode())
    ),
    "feather": lambda path: FRAME.to_feather(path, chunksize=50),
    "joined by cat": lambda path: path.write_text(
        FRAME[:100].to_csv(index=False) + FRAME[100:].to_csv(index=False)
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_trains_and_predicts_as_csv_does(command, name, small_parts):
    FRAME.to_csv("a.csv", index=False)
    WRITERS[name](Path("b"))
    command(f"fit a.csv {FIT} --out a")
    command(f"fit b {FIT} --out from-b")
    expected = command("predict a a.csv")
    assert command("predict a b") == command("predict from-b a.csv") == expected


def test_standard_input_is_a_file(command, monkeypatch):
    FRAME.to_csv("a.csv", index=False)
    command(f"fit a.csv {FIT} --out a")
    outputs = []
    for line in (f"fit - {FIT} stream=false", "predict runs/stdin -", "predict a a.csv"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("a.csv").read_bytes())))
        outputs.append(command(line))
    assert outputs[1] == outputs[2] and outputs[1].count("\n") == 301


@pytest.mark.parametrize("name", ["parts", "parts/*/*/*.parquet"])
def test_partition_folders_give_their_columns(tmp_path, name):
    frame = FRAME.assign(item=FRAME.item.map({"a": "a/b c=é", "b": None, "c": "007"}).fillna("d"))
    frame = frame.assign(item=frame.item.mask(frame.index < 5), row=frame.index)
    frame.to_parquet(tmp_path / "parts", partition_cols=["item", "user"])
    (tmp_path / "parts/_SUCCESS").touch()
    found = to_frame(sources.as_source(tmp_path / name)).sort_values("row", ignore_index=True)
    found = found.assign(item=found.item.mask(found.item.isna()))  # pandas 2 gives None for NaN
    pd.testing.assert_frame_equal(found[frame.columns], frame, check_dtype=False)


def test_json_lines_keep_long_ids_local_times_and_absent_keys(tmp_path, small_parts):
    rows = [{"id": 2**64 - 1, "at": "2024-01-01T23:30:00-05:00", "x": float("nan")}] * 200
    lines = [*map(json.dumps, rows), "", json.dumps({"id": 2**64 - 2, "late": 1})]
    (tmp_path / "t").write_text("\n".join(lines))
    first, *_, last = sources.read_parts(tmp_path / "t", Reading(), Expected())
    assert first.names == last.names == ["id", "at", "x", "late"]
    assert [first[name].cell(0) for name in ("id", "at", "late")] == [
        2**64 - 1,
        rows[0]["at"],
        None,
    ]
    assert last["id"].cell(-1) == 2**64 - 2 and last["id"].place(len(last) - 1).endswith("t:202")


@pytest.mark.parametrize("last", [7, "seven"])
def test_json_lines_that_are_read_in_pieces_keep_every_row(load, monkeypatch, last):
    monkeypatch.setattr(json_lines, "PIECE", 100)
    rows = [{"city": f"Zürich {i % 9}", "n": i} for i in range(99)] + [{"city": "Bern", "n": last}]
    table = load("\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    assert to_frame(table).to_dict("records") == rows


@pytest.mark.parametrize("piece", [9 * 1000 - 1, 2**20])
def test_a_json_line_that_is_null_is_refused(load, monkeypatch, piece):
    monkeypatch.setattr(json_lines, "PIECE", piece)
    with pytest.raises(InputError, match=r":1001: .* it is not an object"):
        load('{"a": 1}\n' * 1000 + 'null\n{"a": 2}\n')


def test_the_smallest_sparse_values_are_not_rounded_to_zero(load):
    assert load("1 0:1e-40\n").rows.flat_values.tolist() == [np.float32(1e-40)]


@pytest.mark.parametrize("after_label", [",", " ", "\t"])
def test_xlearns_commas_separate_sparse_entries(load, after_label):
    found = load(f"1{after_label}0:1,3:0.5\n0{after_label}2:1,\n")
    assert dense(found.rows).tolist() == [[1, 0, 0, 0.5], [0, 0, 1, 0]]
    assert load("1,0:1:1,5:2:0.5\n0,5:0:1\n").rows.fields.tolist() == [5, 0, 5]
    assert load("1,12:30,13:45\n0,09:15,10:00\n").names == ["0", "1", "2"]  # clock times


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("1 |f a:0.9 b:0.1\n-1 |f a:0.2\n", "Vowpal Wabbit"),
        ("1 | 1:0.9 2:0.1\n0 2.5 'tag| 1:0.2\n", "Vowpal Wabbit"),
        ("1 |user u1 |item i7\n-1 |user u2 |item i9\n", "Vowpal Wabbit"),
        ("|a x y\n|a z\n", "Vowpal Wabbit"),
        ("% note\n@RELATION r\n@attribute a numeric\n@data\n1\n", "ARFF"),
        ("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 2\n", "Matrix Market"),
        ("__label__a some words\n", "fastText"),
        ('[\n {"a": 1}\n]', "JSON array"),
        ('{"a": 1}\n{"a": \n', "t:2: JSON lines"),
    ],
)
def test_another_tools_format_is_refused_by_name(load, content, name):
    with pytest.raises(InputError, match=name):
        load(content)


def test_a_table_with_bars_is_not_taken_for_vowpal_wabbit(load):
    assert len(load("1|Toy Story (1995)|Comedy\n2|Heat (1995)|Crime\n")) == 2
    assert load("id | name\n1 | Ann\n2 | Bo\n").names == ["id", "name"]


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("column", [0, 1, 2])
@pytest.mark.parametrize("closed_at", [4, 30, None])
def test_a_stray_quote_never_swallows_rows(load, separator, column, closed_at):
    rows = [[f"a{i}", f"b{i}", f"c{i}"] for i in range(40)]
    rows[3][column] = '"Dawn'
    if closed_at:
        rows[closed_at][column] = '12"'
    content = "\n".join(map(separator.join, [list("xyz"), *rows]))
    with pytest.raises(InputError, match=r't:5: .*data\.quote="none"'):
        load(content)
    assert to_frame(load(content, quote="none")).to_numpy().tolist() == rows


def test_a_cell_may_span_lines_or_escape_its_quotes(load):
    assert load('a,b,c\n1,"x, y\nz, w, v",2\n3,q,4\n')["b"].cell(0) == "x, y\nz, w, v"
    assert load('a,b\n"C:\\",1\n"{""k"": ""\\""""}",2\n')["a"].values == ["C:\\", '{"k": "\\""}']
    for cell in ['Say \\"Hi\\"', '5\\" disk, new', '12\\"']:
        content = f'a,b\n"{cell}",1\n"plain",2\n'
        with pytest.raises(InputError, match=r't:2: .*data\.quote="backslash"'):
            load(content)
        assert load(content, quote="backslash")["a"].cell(0) == cell.replace("\\", "")


@pytest.mark.parametrize(
    ("content", "kinds"),
    [
        ("a,y\nb,n\nkind,y\nb,n\n", ["a", "b", "kind", "b"]),
        ("kind,5\na,3\n", ["kind", "a"]),
        ("a,n\nkind,y\nb,n\n", ["a", "kind", "b"]),
        ("kind,y\na,1\nb,2\n", ["a", "b"]),
        ("Y,Kind\n1,a\n2,b\n", ["a", "b"]),
        ("sort,y\na,1\nb,2\n", ["a", "b"]),
    ],
)
def test_given_names_never_turn_a_data_row_into_a_header(load, content, kinds):
    assert (
        to_frame(load(content, ["y"], names=("kind", "y")).select(["kind"])).kind.tolist() == kinds
    )


def test_a_title_that_names_the_target_is_not_the_header(load):
    assert load("Sales,,\nshop,area,sales\na,1,2\nb,3,4\n", ["sales"]).names[0] == "shop"


SHOPS = pd.DataFrame({"shop": list("abc") * 50, "area": np.arange(150) % 37, "y": np.arange(150.0)})
SUMS = [SHOPS.area.sum(), SHOPS.y.sum()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("above", "below", "rows"),
    [
        ([], [["Total", *SUMS]], 150),
        ([], [["", *SUMS]], 150),
        ([], [["Yhteensä", "", SUMS[1]]], 150),
        ([], [["", "", ""], ["Grand total:", SUMS[0], ""]], 150),
        ([], [["Sum", *SUMS], ["Average", *np.divide(SUMS, 150).round(2)]], 150),
        ([["TOTAL", *SUMS]], [], 150),
        ([], [["Total", 20, 30]], 151),  # a shop of that name
        ([], [["a", 999, 99999]], 151),
    ],
)
def test_totals_are_not_trained_on(command, small_parts, stream, above, below, rows):
    pd.DataFrame([*above, *SHOPS.to_numpy(), *below], columns=SHOPS.columns).to_csv(
        "t", index=False
    )
    config = {"data": {"train": "t", "target": "y", "stream": stream, "validation_fraction": 0}}
    run = fmjax.run(config, epochs=1, l2=1)
    assert run.metrics["rows"]["train"] == run.model.evaluate("t")["rows"] == rows


@pytest.mark.parametrize("cells", ["9999,99999", "17.7667,74.5", "18,74", ",74.5"])  # or means
def test_totals_that_do_not_add_up_are_refused(command, cells):
    Path("t").write_text(SHOPS.to_csv(index=False) + f"Total,{cells}\n")
    assert "t:152 looks like a row of totals" in command("fit t --target y", fails=True)


def test_every_row_gets_a_result_even_if_all_its_cells_are_empty(command):
    Path("two.csv").write_text("a,b,y\n" + "p,1.5,1\n,,\nq,,0\n,2.5,1\n" * 9)
    command("fit two.csv --target y epochs=1 --out two")
    command("fit two.csv --target y epochs=1 columns=a --out one")
    assert json.loads(Path("two/metrics.json").read_text())["rows"]["train"] == 27
    for run, content in [("two", "a,b\n,\np,1\n\n,\n"), ("one", 'a\n\np\n""\n')]:
        Path("new.csv").write_text(content)
        scores = pd.read_csv(io.StringIO(command(f"predict {run} new.csv"))).score
        empty = fmjax.load(run).decision_function({"a": None, "b": None})[0]
        assert scores[[0, 2]].tolist() == pytest.approx([empty] * 2) and len(scores) == 3


def test_a_column_that_only_a_later_file_has_is_not_lost(command):
    FRAME.drop(columns="price").to_csv("1.csv", index=False)
    FRAME.to_csv("2.csv", index=False)
    assert "2.csv has a column price" in command(f"fit ?.csv {FIT}", fails=True)
    assert "600 rows" in command(f"fit ?.csv {FIT} columns=user,item")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("p.csv.gz", pd.read_csv),
        ("p.CSV.bz2", pd.read_csv),
        ("p.csv.zst", lambda path: pd.read_csv(pa.input_stream(path))),
        ("p.tsv", lambda path: pd.read_csv(path, sep="\t")),
        ("p.parquet", pd.read_parquet),
        ("p.feather", pd.read_feather),
        ("p.jsonl.gz", lambda path: pd.read_json(path, lines=True)),
    ],
)
def test_output_has_the_format_of_its_name(command, small_parts, name, read):
    FRAME.assign(note=["=1+1", "a\tb,c", "x"] * 100).to_parquet("t.parquet")
    command(f"fit t.parquet {FIT} --out run")
    command(f"predict run t.parquet --keep user,note -o {name}")
    found, expected = read(name), fmjax.load("run").predict_proba("t.parquet")[:, 1]
    assert list(found) == ["user", "note", "probability", "score", "label"]
    np.testing.assert_allclose(found.probability, expected)
    escaped = "'" * ("sv" in name.lower())  # only a spreadsheet's formats are
    assert found.note[:2].tolist() == [escaped + "=1+1", "a\tb,c"] and found.user.equals(FRAME.user)
    assert "does not write .xlsx" in command("predict run t.parquet -o p.xlsx", fails=True)


def test_plain_ids_pass_through_and_formulas_are_escaped():
    plain = ["-Kx9a", "@bo_b", "-", "--x", "_a", "-1.5", "+7", "a=b"]
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =x", "\t1", "-cmd|' /C'!A0", "@a\n=1"]
    assert list(map(inert, plain + risky)) == plain + ["'" + text for text in risky]


def test_sparse_text_with_a_padded_exponent_a_negative_id_or_an_overflowing_sum(tmp_path):
    path = tmp_path / "rows.svm"
    path.write_text("1 0:5e-0000000001 1:2e+0000000000001\n")
    assert as_source(path).rows.flat_values.tolist() == [0.5, 20]
    for line, cause in [("0 1:-2:1", "negative id"), ("0 1:3e38 1:3e38", "repeated id")]:
        path.write_text(f"1 0:1 1:1\n1 0:1 1:1\n\n{line}\n")
        with pytest.raises(fmjax.InputError, match=f"rows.svm:4: .*{cause}"):
            as_source(path)
