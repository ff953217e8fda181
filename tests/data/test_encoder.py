import zlib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import dense

from fmjax import InputError
from fmjax.config import DataConfig
from fmjax.data.schema import infer_encoder
from fmjax.data.sides import Side
from fmjax.data.splits import held_out
from fmjax.io.frames import as_table


def fitted(columns, sides=(), **options):
    return infer_encoder(as_table(columns), DataConfig(**options), sides)


def features(encoder, x):
    """Each row as {feature name: value}."""
    names, rows = encoder.feature_names(), dense(encoder.encode(as_table(x)).x)
    return [{names[i]: round(float(row[i]), 4) for i in np.flatnonzero(row)} for row in rows]


N = 5000
KINDS = {
    "sparse codes": (
        lambda r: r.choice([1001, 1005, 1010, 15704, 20362, 1722], N),
        "number, 6 knots",
    ),
    "dense ids": (lambda r: r.choice(300, N, p=r.dirichlet(np.ones(300))), "category"),
    "heavy-tailed counts": (lambda r: r.pareto(0.8, N).astype(int), "number"),
    "large counts": (lambda r: r.lognormal(7, 0.7, N).round(), "number"),
    "ages": (lambda r: r.normal(40, 12, N).round(), "number"),
    "round prices": (lambda r: r.integers(1, 60, N) * 50, "number"),
    "timestamps": (lambda r: r.integers(8 * 10**8, 9 * 10**8, N), "number"),
    "long ids": (lambda r: r.choice(r.integers(2**60, 2**62, N), N), "category"),
    "postcodes": (lambda r: [f"{x:05}" for x in r.integers(0, 99999, 900).repeat(5)], "category"),
    "hexadecimal": (
        lambda r: [f"{x:08x}" for x in r.integers(0, 2**32, 200).repeat(9)],
        "category",
    ),
    "a running index": (lambda r: np.arange(N), "dropped: a row id"),
    "unique text": (lambda r: [f"t{i}" for i in range(N)], "dropped: a row id"),
    "one value": (lambda r: ["x"] * N, "dropped: constant"),
    "tags": (lambda r: r.choice(["a|b", "b", "c|a"], N), "multi-valued"),
    "days": (lambda r: r.choice(["2024-01-31", "2024-02-01"], N), "date: day, weekday, month"),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_column_is_taken_for_what_it_is(name, rng):
    values, kind = np.asarray(KINDS[name][0](rng)), KINDS[name][1]
    for column in (values, values.astype(str)):  # from a frame, and from a text file
        assert fitted({"x": column, "other": column}).describe()[0][1].startswith(kind)


def test_a_name_or_the_user_overrides_the_values(rng):
    ages = rng.normal(40, 12, 500).round()
    table = {"movieId": ages, "paid": ages, "a": ages, "user": ages, "b": ages}
    found = dict(fitted(table, categorical=("A",), numeric=(3,), ignore=("b",)).describe())
    kinds = {name: kind.split(",")[0] for name, kind in found.items()}
    assert kinds == {"movieId": "category", "paid": "number", "a": "category", "user": "number"}


def test_one_id_in_any_type_is_one_category_and_long_ids_stay_apart():
    long = ["1234567890123456789", "1234567890123456788"]
    encoder = fitted({"id": ["7", "007", *long]})
    same = features(encoder, [{"id": value} for value in (7, 7.0, "7", " 7.0", np.int8(7))])
    assert same == [{"id=7": 1}] * 5
    assert features(encoder, {"id": ["007"]}) == [{"id=007": 1}]
    assert features(encoder, {"id": np.array(long, np.int64)}) == [{f"id={i}": 1} for i in long]


def test_letter_case_is_ignored_unless_it_tells_ids_apart():
    words = fitted({"city": ["Paris", "PARIS", "Paris", "Rome"]})
    assert features(words, {"City": ["paris", "ROME"]}) == [{"city=Paris": 1}, {"city=Rome": 1}]
    assert fitted({"city": ["São Paulo", "Sa\u0303o\u00a0Paulo", "Rome"]}).features == 2
    assert fitted({"city": ["Paris", "Paris.", "Ｐａｒｉｓ", "Rome"]}).features == 2
    assert features(words, {"city": ["Rome.", "Ｒｏｍｅ"]}) == [{"city=Rome": 1}] * 2
    assert fitted({"video": ["aB3", "Ab3", "aB3"]}).features == 2


def test_an_unseen_value_is_nothing_or_the_rare_bucket_and_is_counted():
    train, new = {"a": list("xxxy"), "b": list("ppqq")}, {"a": ["z", "x"], "b": ["r", None]}
    assert features(fitted(train), new) == [{}, {"a=x": 1}]
    assert features(fitted(train, min_count=2), new) == [{"a=(rare)": 1}, {"a=x": 1}]
    assert fitted(train).encode(as_table(new)).unseen == {"a": 1, "b": 1}


def test_hashing_is_stable_and_keeps_to_its_field():
    table = {"a": [f"v{i % 30}" for i in range(60)], "b": ["p", "q"] * 30}
    encoder = fitted(table, hash_buckets=8)
    assert features(encoder, {"a": "new", "b": "q"}) == [
        {f"a=#{zlib.crc32(b'new') % 8}": 1, "b=q": 1}
    ]


def test_sets_dates_and_missing_values():
    encoder = fitted({"g": ["a|b", "c", ""], "d": ["2024-01-01", "2024-01-02", None]})
    assert features(encoder, [{"g": ["b", "a", "a", "new"], "d": "1 Jan 2024"}]) == [
        {"d.day=2024-01-01": 1, "d.weekday=Mon": 1, "g=a": 0.7071, "g=b": 0.7071}
    ]
    assert features(encoder, {"g": None, "d": None}) == [
        {"d.day=(missing)": 1, "d.weekday=(missing)": 1}
    ]


@given(st.integers(0, 2**32 - 1), st.sampled_from([3, 50]))
def test_a_curve_interpolates_between_its_knots(seed, rows):
    rng = np.random.default_rng(seed)
    train = rng.lognormal(size=(300, 2)) * [[1e9, 1]]
    train[0] = np.nan
    x = np.vstack([train[:rows], [[-1e300, 1e300]]])
    encoder = fitted(train)
    found = dense(encoder.encode(as_table(x)).x)
    assert abs(found).max() <= 8
    for column, (curve, first) in enumerate(
        zip(encoder.parts[2:], encoder.offsets[2:], strict=True)
    ):
        own, knots = found[:, first : first + curve.size], curve.knots
        heights = np.arange(len(knots))
        expected = np.nan_to_num(np.interp(x[:, column], knots, heights), nan=-1)
        np.testing.assert_allclose(own @ [*heights[::2], -1, *heights[1::2]], expected, atol=1e-5)
        np.testing.assert_allclose(own.sum(1), 1, atol=1e-6)


def test_every_kind_of_frame_encodes_alike(rng):
    pl = pytest.importorskip("polars")
    frame = pd.DataFrame(
        {
            "user": pd.array(rng.choice([1, 2, None], 60), "Int64"),
            "item": pd.Categorical(rng.choice(["a", "b", None], 60), ["z", "b", "a"]),
            "price": rng.choice([1.5, 2.5, 9, np.nan], 60),
            "flag": rng.random(60) < 0.5,
            "when": pd.to_datetime(rng.choice(["2024-01-01", "2024-03-09", None], 60)),
        }
    )
    encoder = fitted(frame)
    expected = features(encoder, frame)
    for other in (pl.from_pandas(frame), frame.astype(object), frame.to_dict("records")):
        assert features(encoder, other) == features(fitted(other), other) == expected
    assert features(encoder, frame[frame.columns[::-1]].assign(extra=1)) == expected
    assert [features(encoder, frame[i : i + 1])[0] for i in range(5)] == expected[:5]
    with pytest.raises(InputError, match="no column price"):
        features(encoder, frame.drop(columns="price"))


@pytest.mark.parametrize("bad", ["twelve", "inf"])
def test_a_stray_word_or_infinity_is_an_error_with_its_place(bad):
    prices = [f"{i}.5" for i in range(40)]
    with pytest.raises(InputError, match=f"row 3, column price: '{bad}'"):
        fitted({"price": [*prices[:3], bad, *prices]})
    with pytest.raises(InputError, match=f"row 1, column price: '{bad}'"):
        features(fitted({"price": prices}), {"price": ["1", bad]})


def test_a_side_table_joins_by_key_and_counts_the_unmatched():
    users = as_table({"user": [1, 2, 3], "job": ["cook", "poet", "cook"]})
    encoder = fitted({"user": [1, 2, 9]}, [Side.of(users, "user", None, None, ["user"], "users")])
    assert features(encoder, {"user": ["3", "9"]}) == [
        {"job=cook": 1},
        {"user=9": 1, "job=(missing)": 1},
    ]
    assert encoder.encode(as_table({"user": [1, 9, 8]})).unseen["user (side table)"] == 2
    with pytest.raises(InputError, match="row 2, column user: the key 1 is there twice"):
        Side.of(as_table({"user": [1, 2, 1.0], "job": list("abc")}), "user", None, None, [], "")


def test_splits_by_time_and_group_do_not_leak(rng):
    days = pd.date_range("2024-01-20", periods=20)[rng.integers(0, 20, 400)]
    groups = rng.integers(0, 30, 400)
    table = as_table({"day": list(days.strftime("%d/%m/%Y")), "user": groups})
    late = held_out(table, 0.25, DataConfig(split="time", split_column="day"), 0)
    assert days[late].min() > days[~late].max() and 0.2 < late.mean() < 0.3
    apart = held_out(table, 0.25, DataConfig(split="group", split_column="user"), 0)
    assert not set(groups[apart]) & set(groups[~apart]) and 0.2 < apart.mean() < 0.3


def test_one_value_in_another_type_is_the_same_feature():
    local = pd.Series(pd.date_range("2024-01-01", periods=3, freq="5h", tz="America/New_York"))
    frame = pd.DataFrame(
        {"flag": [True, False, True], "when": local, "tags": [["a"], [], ["a", "b"]]}
    )
    other = frame.assign(flag=[1, 0, 1], when=local.dt.tz_localize(None), tags=frame.tags.map(str))
    assert features(fitted(frame), other) == features(fitted(frame), frame)


def test_close_long_ids_and_typed_columns_keep_their_kind(rng):
    few = rng.normal(40, 5, 400).astype(int)
    frame = pd.DataFrame(
        {"a": 2**60 + few, "b": pd.Categorical(few), "c": pd.to_timedelta(few, "s")}
    )
    assert [kind.split(",")[0] for _, kind in fitted(frame).describe()] == [
        *["category"] * 2,
        "number",
    ]
