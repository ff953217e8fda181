"""A column means one thing, whichever way it comes in and however its rows are batched."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import dense
from scipy.special import ndtri

import fmjax
from fmjax.config import DataConfig
from fmjax.data.schema import infer_encoder
from fmjax.io.sources import as_source

pl = pytest.importorskip("polars")
ROWS = 120
WORDS = np.array("the a new best cheap red big free how why top shoe lamp car trip".split())


def gaps(values, rng):
    """A series in which about a tenth of the values are missing."""
    return pd.Series(values).mask(rng.random(len(values)) < 0.1)


def levels(rng, count=6):
    return rng.integers(0, count, ROWS)


def times(rng, **options):
    start = pd.Timestamp("2024-01-01", **options)
    return start + pd.to_timedelta(rng.integers(0, 10**16, ROWS), "ns")


def lists(rng, kind):
    return [kind(rng.choice(9, rng.integers(0, 4), replace=False).tolist()) for _ in range(ROWS)]


# A fixed bell shape, as a few random counts can look as flat as ids do.
COUNTS = np.round(9 + 3 * ndtri((np.arange(ROWS) + 0.5) / ROWS)).astype(int)
COLUMNS = {  # name → (how to draw it, the type that it must be given)
    "words": (lambda r: gaps(r.choice(["red", "dark, blue", 'say "hi"', "Åsa"], ROWS), r), "cat"),
    "NA as a word": (lambda r: r.choice(["NA", "EU", "AS"], ROWS), "category, 3"),
    "several NAs": (
        lambda r: gaps(r.choice(["NA", "null", "red", "none"], ROWS), r),
        "category, 3",
    ),
    "bools": (lambda r: gaps(pd.array(r.random(ROWS) < 0.5, "boolean"), r), "category"),
    "floats": (lambda r: gaps(r.normal(size=ROWS) * 1e3, r), "number"),
    "three decimals": (lambda r: (r.random(ROWS) * 50).round(3), "number"),
    "float32": (lambda r: r.normal(size=ROWS).astype("f4"), "number"),
    "decimals": (lambda r: [decimal.Decimal(int(x)) / 100 for x in levels(r, 9999)], "number"),
    "integers": (lambda r: gaps(pd.array(r.permutation(COUNTS), "Int64"), r), "number"),
    "amounts": (lambda r: r.choice([0, 114, 594, 7298, 15024], ROWS), "number, 5 knots"),
    "long ids": (lambda r: pd.array(2**62 + levels(r), "Int64"), "category, 6"),
    "unsigned ids": (lambda r: np.uint64(2**63) + levels(r).astype("u8"), "category, 6"),
    "nanoseconds": (lambda r: 1_700_000_000 * 10**9 + r.permutation(ROWS) * 10**12 + 1, "number"),
    "categorical": (lambda r: pd.Categorical(gaps(r.choice(list("abc"), ROWS), r)), "category"),
    "dates": (lambda r: gaps(times(r).date, r), "date"),
    "timestamps": (lambda r: gaps(times(r), r), "date: day, weekday, month, hour"),
    "zoned": (lambda r: times(r, tz="America/New_York"), "date: day, weekday, month, hour"),
    "clock": (lambda r: [datetime.time(h, 30) for h in levels(r)], "category, 6"),
    "months": (
        lambda r: gaps(pd.period_range("2024-01", periods=6, freq="M")[levels(r)], r),
        "cat",
    ),
    "days": (lambda r: pd.period_range("2024-01-29", periods=6, freq="D")[levels(r)], "date"),
    "cut": (lambda r: pd.cut(r.random(ROWS), 4), "category, 4"),
    "intervals": (lambda r: pd.interval_range(0, 60, 6)[levels(r)], "category, 6"),
    "durations": (lambda r: gaps(pd.to_timedelta(r.random(ROWS) * 99, "h").round("ms"), r), "num"),
    "whole days": (lambda r: pd.to_timedelta(levels(r, 30), "D"), "number"),
    "lists": (lambda r: lists(r, list), "multi-valued, 9"),
    "tuples": (lambda r: lists(r, tuple), "multi-valued, 9"),
    "word lists": (lambda r: lists(r, lambda xs: [f"a, {x}" for x in xs]), "multi-valued, 9"),
    "vectors": (lambda r: gaps(list(r.normal(size=(ROWS, 12)).astype("f4")), r), "vector of 12"),
    "points": (lambda r: list(map(tuple, r.normal(size=(ROWS, 2)).tolist())), "vector of 2"),
    "sentences": (lambda r: gaps([" ".join(r.choice(WORDS, 6)) for _ in range(ROWS)], r), "text"),
}


def saved(write):
    def way(frame, folder):
        write(frame, folder / "rows")
        return folder / "rows"

    return way


def as_json(frame, path):
    spelt = {"M": str, "O": lambda x: x if isinstance(x, list | tuple | np.ndarray) else str(x)}
    plain = frame.apply(
        lambda c: c.map(spelt[c.dtype.kind], "ignore") if c.dtype.kind in spelt else c
    )
    plain.to_json(path, orient="records", lines=True, date_format="iso", double_precision=15)


def through_csv(frame, folder):
    frame.to_csv(folder / "rows", index=False)
    return pd.read_csv(folder / "rows")


WAYS = {
    "pandas": lambda frame, _: frame,
    "objects": lambda frame, _: frame.astype(object),
    "records": lambda frame, _: frame.to_dict("records"),
    "columns": lambda frame, _: frame.to_dict("list"),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
    "polars": lambda frame, _: pl.from_arrow(pa.Table.from_pandas(frame, preserve_index=False)),
    "csv": saved(lambda frame, path: frame.to_csv(path, index=False)),
    "german csv": saved(
        lambda f, path: f.to_csv(path, index=False, sep=";", decimal=",", na_rep="NA")
    ),
    "pandas from csv": through_csv,
    "parquet": saved(lambda frame, path: frame.to_parquet(path)),
    "feather": saved(lambda frame, path: frame.reset_index(drop=True).to_feather(path)),
    "json lines": saved(as_json),
}
UNWRITABLE = {("cut", "parquet"), ("cut", "feather")}  # pandas cannot write and read these


def draw(kind, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x": COLUMNS[kind][0](rng), "other": rng.choice(["p", "q"], ROWS)})


def features(encoder, x):
    return dense(encoder.encode(as_source(x)).x)


@pytest.mark.parametrize("kind", COLUMNS)
@settings(max_examples=max(settings().max_examples // 20, 2))
@given(st.integers(0, 2**32 - 1))
def test_every_way_in_gives_the_same_schema_and_the_same_rows(tmp_path_factory, kind, seed):
    frame, folder = draw(kind, seed), tmp_path_factory.mktemp("way")
    encoder = infer_encoder(as_source(frame), DataConfig())
    expected = features(encoder, frame)
    assert dict(encoder.describe())["x"].startswith(COLUMNS[kind][1])
    for name, way in WAYS.items():
        if (kind, name) not in UNWRITABLE:
            x = way(frame, folder)
            own = infer_encoder(as_source(x), DataConfig())
            assert own.describe() == encoder.describe(), name
            for found in (features(encoder, x), features(own, x), features(own, frame)):
                np.testing.assert_allclose(found, expected, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("kind", COLUMNS)
@settings(max_examples=max(settings().max_examples // 20, 2))
@given(st.integers(0, 2**32 - 1), st.integers(0, ROWS - 1), st.sampled_from([1, 3, 40]))
def test_a_row_is_encoded_alike_alone_and_in_any_batch(tmp_path_factory, kind, seed, first, size):
    frame, folder = draw(kind, seed), tmp_path_factory.mktemp("batch")
    encoder = infer_encoder(as_source(frame), DataConfig())
    expected, some = features(encoder, frame)[first : first + size], frame[first : first + size]
    for name in ("pandas", "records", "arrow", "polars", "csv", "pandas from csv"):
        found = features(encoder, WAYS[name](some, folder))
        np.testing.assert_allclose(found, expected, atol=2e-3, err_msg=name)
    np.testing.assert_allclose(
        features(encoder, some.to_dict("records")[0]), expected[:1], atol=2e-3
    )


@pytest.mark.parametrize("names", [["2021", "2022", "2023"], [2, 0, 1], [1, 2, 3], [0, 1, 2]])
def test_names_made_of_digits_are_names(names, rng, tmp_path):
    x = pd.DataFrame(rng.normal(size=(60, 3)), columns=names)
    model = fmjax.FMRegressor(2, epochs=2, early_stopping=False).fit(x, x[names[0]]).model_
    x[names[::-1]].assign(note="a").to_csv(tmp_path / "x.csv", index=False)
    for other in (x[names[::-1]], x[sorted(names)], x.to_numpy(), tmp_path / "x.csv"):
        np.testing.assert_allclose(model.predict(other), model.predict(x), atol=1e-5)
    with pytest.raises(fmjax.InputError, match="no column"):
        model.predict(x.set_axis([7, 8, 9], axis=1))


def test_codes_that_pandas_strips_of_their_zeros_still_match(tmp_path):
    frame = pd.DataFrame({"zip": ["02134", "10001", "00501"] * 3, "other": list("pqr") * 3})
    stripped = through_csv(frame, tmp_path)
    for trained, given_rows in [(frame, stripped), (stripped, frame)]:
        encoder = infer_encoder(as_source(trained), DataConfig())
        np.testing.assert_array_equal(features(encoder, given_rows), features(encoder, trained))
