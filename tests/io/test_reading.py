import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import dense
from sklearn.datasets import load_svmlight_file

from fmjax import InputError
from fmjax.config import Reading
from fmjax.data.dates import read_dates
from fmjax.data.number_formats import read_own_numbers
from fmjax.io import sparse_text
from fmjax.io.frames import to_frame
from fmjax.io.layout import Expected
from fmjax.io.sources import read
from fmjax.io.table import Column

CLEAN = "name,price,y\nÅsa,1.5,1\nBo,,0\n007,3,1\n"
ROWS = [["Åsa", "1.5", "1"], ["Bo", "", "0"], ["007", "3", "1"]]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "data[1].txt"

    def load(content, wanted=(), buckets=None, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path, Reading(**options), Expected(wanted, buckets=buckets))

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", mark) for mark in [";", "\t", "|", "::"]),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
        "Sales, third quarter\n\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("Bo", '"Bo"'),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(load, content):
    frame = to_frame(load(content))
    assert (list(frame), frame.to_numpy().tolist()) == (["name", "price", "y"], ROWS)


def test_headers_encodings_and_parquet(load):
    body = CLEAN.partition("\n")[2]
    assert load(body).names == ["0", "1", "2"] and len(load(body)) == 3
    assert to_frame(load(body, names=("a", "b", "c")))["a"].tolist() == ["Åsa", "Bo", "007"]
    assert load("2019,2020,y\n1,2,3\n", wanted=["Y"]).names == ["2019", "2020", "y"]
    assert to_frame(load("1  2 3\n4 5  6\n")).to_numpy().tolist() == [list("123"), list("456")]
    for encoding in ("cp1252", "utf-16"):
        assert to_frame(load(CLEAN.encode(encoding), encoding=encoding))["name"][0] == "Åsa"
        with pytest.raises(InputError, match=r"data\.encoding"):
            load(CLEAN.encode(encoding))
    parquet = to_frame(load(CLEAN)).to_parquet()
    for content in (parquet, gzip.compress(parquet)):
        assert to_frame(load(content)).to_numpy().tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN + "\na,b\n", r"txt:6: 2 cells where 3"),
        (CLEAN + 'a,1,"0\nb,2,1\n', r"txt:5: a quote is not closed"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
        (b"PAR1 and no more", "damaged Parquet"),
        (b"PK\x03\x04", "workbook"),
        ("1 2:1\n0 -3:1\n", r"txt:2: '-3:1' has a negative id"),
        ("1 2:1\n# note\n\n0 3:x\n", r"txt:4: '3:x' has a value that is not a finite number"),
        ("1 2:1\n0 3:inf\n", r"txt:2: '3:inf'"),
        ("1 2:1\n0 3:1e39\n", "too large"),
        ("1 2:1\nyes 3:1\n", r"txt:2: 'yes' is not a number"),
        ("1 2:1\n0 3:1 4\n", r"txt:2: '4' is not id:value"),
        ("1 2:1\n0 1:3:1\n", "mixes"),
    ],
)
def test_a_bad_file_names_its_line_and_cause(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_a_bad_cell_is_found_through_titles_blank_rows_and_quoted_lines(load):
    table = load('Title\n\nname,price\n"a\nb",1\n\n,\nc,oops\n')
    with pytest.raises(InputError, match=r"txt:8, column price: 'oops' is not a number"):
        read_own_numbers(table.take(np.array([1]))["price"], None)


def test_sparse_text_takes_all_that_people_write(load):
    text = "\ufeff# head\r\n+1 qid:3 4:2 1:.5 4:1e0 # tail\r\n\r\n-1\r\n0\t2:-1.5E+1"
    found = load(text)
    assert found.labels.values.tolist() == [1, -1, 0]
    assert dense(found.rows).tolist() == [[0, 0.5, 0, 0, 3], [0] * 5, [0, 0, -15, 0, 0]]
    assert np.isnan(load("1:1 2:1\n3:1\n").labels.values).all()
    fielded = load("1 0:1:1 5:2:0.5\n0 5:0:1\n")
    assert (fielded.rows.fields.tolist(), dense(fielded.rows)[0, 2]) == ([5, 0, 5], 0.5)


def test_one_long_row_does_not_inflate_the_others(load):
    found = load("1 " + " ".join(f"{i}:1" for i in range(5000)) + "\n" + "0 7:1\n" * 5000)
    assert found.rows.ids.size == 10_000


def test_huge_ids_can_be_hashed(load):
    found = load("1 3000000000:1\n0 18000000000000000000:1\n1 3000000000:1\n", buckets=1000)
    first, second, again = found.rows.ids.ravel()
    assert first == again != second and found.rows.features == 1000


numbers = st.floats(-1e6, 1e6, width=32)
entries = st.dictionaries(st.integers(0, 50), numbers, min_size=1, max_size=6)


@given(st.lists(st.tuples(numbers, entries), min_size=1), st.sampled_from(["r", "e", "f", "g"]))
def test_the_scanner_equals_scikit_learns_reader(load, rows, style):
    spell = repr if style == "r" else lambda x: format(x, style)
    text = "".join(
        spell(y) + "".join(f" {i}:{spell(x)}" for i, x in sorted(row.items())) + "\n"
        for y, row in rows
    )
    expected, labels = load_svmlight_file(io.BytesIO(text.encode()), zero_based=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_text, "BLOCK", 64)
        found = load(text)
    np.testing.assert_allclose(dense(found.rows), expected.toarray(), 1e-6, 1e-38)
    np.testing.assert_allclose(found.labels.values, labels, 1e-14)


@given(
    st.text(' \t\n\r,;:#"-.e019aq\x00é', max_size=40), st.sampled_from(["", CLEAN, "1 2:1\n" * 9])
)
def test_any_text_is_read_or_refused(load, noise, start):
    try:
        assert len(load(start + noise)) <= len((start + noise).splitlines())
    except InputError as error:
        assert "data[1].txt" in str(error)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "1.234,5", "2"], [1.5, 1234.5, 2]),
        (["1,500", "2,000,000", "0.5"], [1500, 2e6, 0.5]),
        (["$5", "(3)", "−2", "50%", "1\u00a0000", "4-"], [5, -3, -2, 0.5, 1000, -4]),
        (["NA", "", " 4 ", None], [np.nan, np.nan, 4, np.nan]),
    ],
)
def test_numbers_as_people_write_them(cells, expected):
    np.testing.assert_array_equal(read_own_numbers(Column("x", cells), None), expected)


def test_ambiguous_numbers_and_dates_ask():
    with pytest.raises(InputError, match=r"'1,500' .*data\.decimal"):
        read_own_numbers(Column("x", ["1,500", "2"]), None)
    assert read_own_numbers(Column("x", ["1,500"]), ",") == 1.5
    with pytest.raises(InputError, match=r"data\.date_format"):
        read_dates(Column("x", ["01/02/2024"]), None, 2)
    assert read_dates(Column("x", ["01/02/2024"]), "%d/%m/%Y", 2).days.values[0].month == 2


@pytest.mark.parametrize(
    "text", ["2024-02-13", "13/02/2024", "2/13/2024", "13.02.2024", "13-Feb-2024", "Feb 13, 2024"]
)
def test_dates_as_people_write_them(text):
    assert str(read_dates(Column("x", [text]), None, 2).days.values[0]) == "2024-02-13"
