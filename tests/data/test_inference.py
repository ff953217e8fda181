"""Columns that look like one type and are another."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from planted import dense
from test_schema import features, infer, kind

import fmjax
from fmjax import InputError
from fmjax.io.frames import as_table


@pytest.mark.parametrize("step", [2, 5])
@pytest.mark.parametrize("values", [40, 150])
def test_amounts_that_heap_on_round_numbers_keep_their_size(rng, step, values):
    amounts = rng.integers(20, 20 + values, 20_000)
    amounts = np.where(rng.random(20_000) < 0.3, amounts // step * step, amounts)
    encoder = infer(amounts[amounts != 33])
    size = features(encoder, [32, 33, 34])[:, 0]
    assert size[0] < size[1] == pytest.approx((size[0] + size[2]) / 2)


def test_jagged_counts_are_ids_unless_they_trend_or_the_name_is_a_measure(rng):
    jagged = np.ceil(30 * rng.lognormal(size=100)).astype(int)
    ids = np.arange(100).repeat(jagged)
    assert kind(ids) == "category, 100 levels"
    assert kind(ids, "age").startswith("number")
    trend = np.ceil(jagged**0.5 * 1.05 ** np.arange(100)).astype(int)
    assert kind(np.arange(100).repeat(trend)).startswith("number")


@pytest.mark.parametrize("repeats", [1, 2, 9])
def test_times_of_day_are_seconds_since_midnight(rng, repeats):
    minutes = rng.choice(1440, 200, replace=False).repeat(repeats).tolist()
    times = [datetime.time(*divmod(minute, 60)) for minute in minutes]
    expected = (minutes - np.mean(minutes)) / np.std(minutes)
    for cells in (times, list(map(str, times)), [f"{time:%H:%M}" for time in times]):
        encoder = infer(cells)
        np.testing.assert_allclose(features(encoder, cells)[:, 0], expected, atol=1e-5)
        typed = encoder.encode(as_table(pa.table({"x": times, "other": ["p"] * len(times)})))
        np.testing.assert_array_equal(dense(typed.x), features(encoder, cells))


def test_distinct_quarters_and_weeks_are_their_first_days():
    quarters = pd.period_range("1920Q1", periods=300, freq="Q")
    mondays = pd.date_range("2014-12-29", periods=300, freq="7D")
    for cells, days in [
        (quarters, quarters.start_time),
        (quarters.strftime("Q%q %Y"), quarters.start_time),
        (mondays.strftime("%G-W%V"), mondays),
    ]:
        np.testing.assert_array_equal(features(infer(cells), cells), features(infer(days), days))


def test_durations_are_read_or_refused_and_never_dropped(rng):
    seconds = rng.choice(10**6, 300, replace=False) - 10**5
    cells = [f"{'-' * int(s < 0)}PT{abs(s)}S" for s in seconds]
    typed = infer(pd.to_timedelta(seconds, "s"))
    for encoder in (typed, infer(cells)):
        np.testing.assert_array_equal(features(encoder, cells), features(typed, seconds))
    spelt = features(typed, ["P1DT2H", "PT1M0.5S", "P0D"])
    np.testing.assert_array_equal(spelt, features(typed, [93600, 60.5, 0]))
    for spell in ("{}h {}m", "{} hours {} min", "P{}Y{}M"):
        with pytest.raises(InputError, match=r"column x: .* a date or a time.*data\.ignore"):
            infer([spell.format(*divmod(i, 12)) for i in range(300)])


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", ["1.2.10", "1.3.14", "2.1.20"], "category, 3"),
        ("x", ["1.2.10", "1.3.14", "2.1.20", "2.1.21", "2.0.1"], "category, 5"),
        ("app_version", ["15.2.10", "16.3.14", "3.100.200"], "category, 3"),
        ("x", ["192.168.100.101", "172.217.160.110", "192.168.100.102"], "category, 3"),
        ("x", ["01.02.10", "01.03.14", "02.01.20"], "date"),
        ("x", ["1.2.10", "25.3.14", "2.1.20"], "date"),
        ("order_date", ["1.2.10", "1.3.14", "2.1.20"], "date"),
        ("x", ["1.200.000.000", "2.150.100.200", "3.100.100.100"], "number"),
    ],
)
def test_versions_and_addresses_are_not_dates_or_numbers(name, cells, expected):
    assert kind(cells * 30, name).startswith(expected)


def test_distinct_versions_that_could_be_days_need_a_key():
    cells = [f"1.{month}.{year}" for month in range(1, 13) for year in range(10, 20)]
    with pytest.raises(InputError, match=r"a date or a version; .*data\.dates"):
        infer(cells)
    for key in ({"dates": ("x",)}, {"date_format": "%d.%m.%y"}):
        assert kind(cells, **key) == "date: day, weekday, month"


def test_vectors_that_numpy_abbreviated_are_refused(rng):
    vectors, message = rng.normal(size=(30, 1536)), r'row \d+, column x: .*"\.\.\." cut short'
    for spell in (str, repr, lambda vector: str((vector * 99).astype(int))):
        for key in ({}, {"vectors": ("x",)}):
            with pytest.raises(InputError, match=message):
                infer(list(map(spell, vectors)), **key)
    with pytest.raises(InputError, match=message):
        features(infer(vectors), [str(vectors[0])])
    assert kind(["wait 1 ... 2", "[to do] ... 3"] * 9) == "category, 2 levels"


def test_a_json_key_that_no_row_has_is_a_missing_column(rng, tmp_path):
    x = {"a": rng.choice(["p", "q"], 50), "b": rng.random(50)}
    model, path = fmjax.FMRegressor(2, epochs=1, l2=1).fit(x, x["b"]).model_, tmp_path / "t.jsonl"
    for lines in ('{"a": "p"}\n{"a": "q", "b": 1}\n', '{"a": "p", "b": null}\n'):
        path.write_text(lines)
        assert model.predict(path)[0] == pytest.approx(model.predict({"a": "p", "b": None})[0])
    path.write_text('{"a": "p"}\n')
    with pytest.raises(InputError, match="has no column b"):
        model.predict(path)
