"""The schema comes from all the training rows, stops at ambiguous text, and is then applied."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import dense

import fmjax
from fmjax import InputError
from fmjax.config import DataConfig
from fmjax.data import dates, schema, vocabulary
from fmjax.data.schema import infer_encoder
from fmjax.data.splits import time_ranks
from fmjax.data.vocabulary import Vocabulary
from fmjax.io import delimited, sources
from fmjax.io.frames import as_column, as_table

TIMES = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(300) * 40_001, "s")


def infer(cells, name="x", **options):
    table = as_table({name: list(cells), "other": (["p", "q"] * len(cells))[: len(cells)]})
    return infer_encoder(table, DataConfig(**options))


def kind(cells, name="x", **options):
    return dict(infer(cells, name, **options).describe())[name]


def features(encoder, cells):
    return dense(encoder.encode(as_table({"x": list(cells), "other": ["p"] * len(cells)})).x)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_streamed_fit_infers_what_a_fit_in_memory_does(rng, tmp_path, monkeypatch, suffix):
    for module, name, value in [
        (sources, "CHUNK_CELLS", 9000),
        (delimited, "BLOCK", 60_000),
        (schema, "SUMMARY_VALUES", 1),
        (schema, "QUANTILE_CELLS", 1),
        (schema, "QUANTILE_ROWS", (500, 500)),
    ]:
        monkeypatch.setattr(module, name, value)
    rows = np.arange(9000)
    last = rows == rows[-1]
    frame = pd.DataFrame(
        {
            "index": rows,
            "token": [f"t{i:x}" for i in rows],
            "advertiser": rng.permutation(10**7)[:2000][rng.integers(0, 2000, len(rows))],
            "price": np.where(last, np.nan, rng.lognormal(size=len(rows)).round(4)),
            "half_unique": [f"u{i}" if i % 2 else "none" for i in rows],
            "nearly_constant": np.where(last, "b", "a"),
            "rare_flag": last * 1,
            "day": np.where(last, "25/12/2024 10:00", "01/02/2024 10:00"),
            "y": np.where(last, "rare", rng.choice(["no", "yes"], len(rows))),
        }
    )
    getattr(frame, f"to_{suffix}")(tmp_path / "t", index=False)
    config = {"data": {"train": tmp_path / "t", "target": "y"}}
    whole, streamed = (fmjax.run(config, stream=s, epochs=1, l2=1).model for s in (False, True))
    assert streamed.feature_names == whole.feature_names
    assert streamed.describe() == whole.describe()
    assert streamed.classes_.tolist() == ["no", "rare", "yes"]
    assert streamed.encoder.dropped == {"index": "a row id", "token": "a row id"}
    assert {"day.day=2024-02-01", "price=(missing)"} <= set(streamed.feature_names)
    assert "category, 1,9" in dict(streamed.describe())["advertiser"]


def test_a_streamed_regression_has_the_same_scale_and_weights(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_CELLS", 900)
    a = np.sort(rng.integers(0, 9, 2000))
    frame = pd.DataFrame({"a": a.astype(str).astype(object) + "x", "y": a**2, "w": 1e-4 * (1 + a)})
    frame.to_parquet(tmp_path / "t")
    config = {"data": {"train": tmp_path / "t", "target": "y", "weight": "w"}}
    model = fmjax.run(config, stream=True).model
    assert model.target.offset == pytest.approx(np.average(frame.y, weights=frame.w))
    assert model.target.scale == pytest.approx(np.cov(frame.y, aweights=frame.w, ddof=0) ** 0.5)
    assert abs(model.predict(frame) - frame.y).mean() < 2  # small weights are not drowned


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S UTC",
        "%m/%d/%Y %H:%M:%S.000",
        "%d.%m.%Y, %H:%M",
        "%b %d, %Y at %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y-%m-%dT%H:%M:%S.%f+0530",
        "%Y%m%dT%H%M%S",
    ],
)
def test_times_are_read_by_their_own_clock(spelling):
    cells = TIMES.strftime(spelling)
    encoder = infer(cells, dates=("x",) * ("%H%M" in spelling))
    np.testing.assert_array_equal(features(encoder, cells), features(infer(TIMES), TIMES))


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_unix_times_of_any_precision_are_dates_if_asked_and_never_row_ids(per_second):
    cells = TIMES.as_unit("s").astype("int64") * per_second
    found = features(infer(cells, dates=("x",)), cells)
    np.testing.assert_array_equal(found, features(infer(TIMES), TIMES))
    assert kind(cells[0] + np.arange(300) * per_second).startswith("number")


@pytest.mark.parametrize(
    "spell", ["₹{:,.2f}", "{:.2f} kr", "USD {:.2f}", "R$ {:.2f}", "{:.2f}kg", "{:,.2f} €"]
)
def test_prices_and_measures_are_numbers(spell, rng):
    amounts = (rng.random(300) * 1e4).round(2)
    cells = list(map(spell.format, amounts))
    np.testing.assert_allclose(features(infer(cells), cells), features(infer(amounts), amounts))


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        (TIMES.strftime("%a %b %d %H:%M:%S +0000 %Y"), "data.date_format"),
        (TIMES.strftime("%d/%b/%Y:%H:%M:%S"), "data.date_format"),
        ([f"{i}.5 {['kg', 'lb'][i % 2]}" for i in range(50)], "looks like an amount"),
        (["12 45 7", "3", "8 1"], "data.multivalued"),
        (["123 456", "789", "321 654 987"], "data.multivalued"),
        ([f"{100 + i},{200 + i},{300 + i}" for i in range(30)], "data.multivalued"),
        (["1,500", "250"], "data.decimal"),
        (["1.489", "2.310", "4.002", "1.200", "3.775", "850"], "data.decimal"),
    ],
)
def test_ambiguous_text_names_its_row_and_its_remedy(cells, remedy):
    with pytest.raises(InputError, match=rf"row \d+, column x: .*{remedy}"):
        infer(cells)


def test_each_remedy_settles_it():
    odd = "%a %b %d %H:%M:%S +0000 %Y"
    assert kind(TIMES.strftime(odd), date_format=odd) == "date: day, weekday, month, hour"
    assert kind(["12 45 7", "3", "7 3"], multivalued=("x",)) == "multi-valued, 4 levels"
    assert infer(["1.489", "850"], decimal=",").parts[0].centre == 1489
    assert infer(["1 489", "850"]).parts[0].centre == 1489


@pytest.mark.parametrize(
    ("spell", "expected"),
    [
        ("INV-2024-01-{:04}", "dropped: a row id"),
        ("10.0.{0}.{0}", "dropped: a row id"),
        ("user{}@example.org", "dropped: a row id"),
        ("Customer {}", "dropped: a row id"),
        ("555-123-{:04}", "dropped: a row id"),
        ("{}_7", "dropped: a row id"),
        ("{}", "dropped: a row id"),
        ("12:{0:02}:{0:02}", "number"),
        ("19{:02}-03", "date"),
    ],
)
def test_only_ids_are_dropped_as_row_ids(spell, expected):
    assert kind([spell.format(i) for i in range(1, 60)]).startswith(expected)
    assert kind(range(1950, 2020), "year").startswith("number")


@pytest.mark.parametrize(
    ("trained_on", "cell", "others"),
    [
        (["1.5", "2.25", "900.125"], "1.489", ["2,5"]),
        (["1,5", "2,25", "1.200,5"], "1.489", ["2.5"]),
        (["1,500.5", "2.25", "3"], "1,489", ["2,5"]),
        (["13/01/2024", "01/02/2024"], "03/04/2024", ["12/25/2024"]),
    ],
)
def test_other_rows_never_change_what_a_cell_means(trained_on, cell, others):
    encoder = infer(trained_on)
    alone = features(encoder, [cell])
    np.testing.assert_array_equal(features(encoder, [cell, *trained_on])[:1], alone)
    with pytest.raises(InputError, match=r"row 0, column x: .*data\.(decimal|date_format)"):
        features(encoder, [cell, *others])


def test_points_beside_another_columns_decimal_commas_need_the_key(command):
    Path("t.csv").write_text("price\tweight\ty\n" + "1.489\t2,25\t1\n2.310\t3,5\t0\n" * 9)
    assert "t.csv:2, column price" in command("fit t.csv --target y", fails=True)
    command("fit t.csv --target y data.decimal=, epochs=1 --out run")
    assert {part.column: part.centre for part in fmjax.load("run").encoder.parts}["price"] == 2310


def test_every_command_takes_the_keys_that_its_errors_name(command, rng):
    frame = pd.DataFrame({"user": rng.choice(list("ab"), 90), "item": rng.choice(list("pqé"), 90)})
    frame = frame.assign(day=TIMES[:90].date, price=rng.random(90) * 3e3, y=rng.integers(0, 2, 90))
    frame.to_csv("t.csv", index=False)
    command("fit t.csv --target y epochs=2 l2=1 --out run")
    Path("clean.csv").write_text("user,item,day,price,y\na,é,2024-02-01,1489,1\n")
    Path("new.csv").write_text('user~item~day~price~y~z\na~é~1/2/2024~1.489~1~"\n', "cp1252")
    keys = "encoding=cp1252 separator=~ quote=none decimal=, data.date_format=%d/%m/%Y"
    for name in ("predict", "evaluate", "explain", "recommend"):
        assert (
            command(f"{name} run new.csv {keys}").split()[-1]
            == command(f"{name} run clean.csv").split()[-1]
        )
    for name, more in [("new", keys), ("clean", "")]:
        command(f"fit {name}.csv --from run --out {name} {more}")
    np.testing.assert_array_equal(*(fmjax.load(name).params.v for name in ("new", "clean")))
    model = fmjax.load("run")
    row = pd.read_csv(io.StringIO("user,item,day,price\na,é,1/2/2024,1489"))
    assert model.with_reading(date_format="%d/%m/%Y").decision_function(row) == pytest.approx(
        model.decision_function("clean.csv")
    )
    assert "only these keys" in command("predict run clean.csv rank=2", fails=True)


def test_times_that_differ_in_their_last_digit_keep_their_order():
    nanoseconds = 1_700_000_000 * 10**9 + np.array([2, 0, 1, 1])
    stamps = pd.to_datetime(nanoseconds)
    zoned = [stamps[0].tz_localize("UTC").tz_convert("America/Lima"), *stamps[1:]]
    for cells in (nanoseconds, list(map(str, nanoseconds)), stamps, list(map(str, zoned))):
        assert time_ranks(as_column(cells), DataConfig()).tolist() == [2, 0, 1, 1]


def test_each_day_is_parsed_once(monkeypatch):
    cells, calls, parse = TIMES.strftime("%d/%m/%Y %H:%M:%S"), [], dates._parse
    encoder = infer(cells)
    monkeypatch.setattr(dates, "_parse", lambda *args: calls.append(args) or parse(*args))
    features(encoder, cells)
    assert len(calls) == len(set(TIMES.date))


@pytest.mark.parametrize("count", [12, 300])
def test_a_new_amount_scores_like_its_neighbours(rng, count):
    amounts = np.append(0, np.sort(rng.choice(50_000, count, replace=False)))
    gain = np.where(rng.random(9000) < 0.6, 0, rng.choice(amounts, 9000))
    model = fmjax.FMRegressor(2).fit({"gain": gain}, np.sqrt(gain) + rng.normal(size=9000))
    known = amounts[3:]
    np.testing.assert_allclose(*(model.predict({"gain": known + d}) for d in (0, 1)), atol=12)


def test_sparse_codes_keep_their_identity_and_can_be_recommended(rng):
    codes, taste = rng.choice(10**6, (2, 90), replace=False), rng.normal(size=(2, 90))
    a, b = rng.integers(0, 90, (2, 3000))
    frame = pd.DataFrame({"viewer": codes[0][a], "film": codes[1][b]})
    model = fmjax.FMRegressor(2).fit(frame, taste[0][a] + taste[1][b])
    top = model.recommend(codes[0][0], 3, user="viewer", item="film", exclude_seen=False)
    assert top.film[0] == codes[1][taste[1].argmax()]
    np.testing.assert_allclose(top.score, model.predict(top[["viewer", "film"]]), atol=1e-4)


def test_vectors_and_text_are_learnt_from_saved_updated_and_explained(rng, tmp_path):
    vectors, vocabulary = rng.normal(size=(1500, 24)), [f"w{i}" for i in range(40)] + ["Free!"]
    titles = [" ".join(rng.choice(vocabulary, 8)) for _ in vectors]
    x = pd.DataFrame({"embedding": list(vectors), "title": titles})
    y = vectors[:, 0] + 2 * x.title.str.contains("Free") > 0.5
    fmjax.FMClassifier(4).fit(x[:1000], y[:1000]).save(tmp_path / "m")
    model = fmjax.FMClassifier.load(tmp_path / "m")
    assert [kind for _, kind in model.model_.describe()[:2]] == [
        "vector of 24 numbers",
        "text, 41 words",
    ]
    assert model.score(x[1000:], y[1000:]) > 0.92
    explained = model.explain(x[:5])
    assert explained.columns == ["embedding", "title"]
    np.testing.assert_allclose(explained.scores, model.decision_function(x[:5]), atol=1e-4)
    model.partial_fit(x[:9].assign(title="a new word"), y[:9])
    assert "title=new" in model.model_.feature_names
    with pytest.raises(InputError, match=r"row 0, column embedding: .* not a vector of 24"):
        model.predict({"embedding": [1.0, 2.0], "title": "free"})


def test_vectors_and_text_can_be_declared_and_joined():
    assert kind([[1, 2], [3, 4], [5, 6]], vectors=("x",)) == "vector of 2 numbers"
    assert kind(["0.5 1.5 2", "0.1 0.2 0.3", ""]) == "vector of 3 numbers"
    assert kind(["Red shoe", "red, RED", "shoe"], text=("x",)) == "text, 2 words"
    items = {"item": list("abcd"), "look": [[0.5, 0.1], [0.4, 0.2], [-0.5, 0.3], [0.45, 0.15]]}
    log = {"user": [1, 1, 2, 2, 3] * 9, "item": list("ababc") * 9}
    ranker = fmjax.FMRanker(rank=2, side_tables={"item": items}).fit(log)
    assert dict(ranker.model_.describe())["look"] == "vector of 2 numbers"
    assert ranker.recommend(1, 1).item.tolist() == ["d"]  # it is only in the side table


names = st.text("aAbB0-é", max_size=3)


@given(st.sets(names, min_size=1), st.lists(names, unique=True), st.lists(names), names)
def test_searching_a_vocabulary_finds_what_its_dict_does(ordered, appended, asked, first):
    levels = list(dict.fromkeys([first, *sorted(ordered), *appended]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary, "EXACT_COST", 1e-9)
        patch.setattr(vocabulary, "CASELESS_COST", 1e-9)
        searched = Vocabulary(levels, 1)
    exact = {level: i for i, level in enumerate(levels, 1)}
    lower = {level.lower(): i for level, i in exact.items()}
    asked += levels
    assert searched.ids(asked) == list(map(exact.get, asked))
    assert list(map(searched.find_caseless, asked)) == [lower.get(a.lower()) for a in asked]
