"""An exported graph gives what the model gives, or fails with the cause."""

import json
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pandas as pd
import pytest
from planted import ragged_rows

import fmjax
from fmjax.exchange.onnx import graph as graphs
from fmjax.models.registry import BUILT_IN

pytest.importorskip("onnxruntime")
from serving import run, session

QUICK = {"epochs": 2, "early_stopping": False, "init_scale": 0.2, "l2": 0.1}
GENRES = np.array(["Drama", "Sci-Fi", "War", "Noir", "Film 2"])


def shop(rows, seed):
    """Every column has missing values. Another seed has some new ones."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "user": [f"U{i}x" for i in rng.integers(0, 20 + 3 * seed, rows)],
            "item": rng.zipf(1.5, rows).clip(0, 30 + seed).astype(float),
            "price": rng.lognormal(3, 1 + seed, rows),
            "stock": rng.choice([0, 3, 40, 41, 500, 9000 + seed], rows).astype(float),
            "when": (np.datetime64("2020-02-25T00") + rng.integers(0, 200 + 900 * seed, rows)),
            "genres": [
                "|".join(rng.choice(GENRES[: 4 + seed], n)) for n in rng.integers(0, 4, rows)
            ],
        }
    )
    frame["when"] = frame["when"].dt.strftime("%Y-%m-%d %H:30" if seed else "%Y-%m-%dT%H:00:00")
    y = (frame.item % 3 + rng.integers(0, 2, rows)).to_numpy(int) % 3
    return frame.mask(rng.random(frame.shape) < 0.08), y


(TRAIN, Y), (NEW, _) = shop(400, 0), shop(60, 1)
SINGLES = ["user", "item", "price"]


@pytest.fixture
def exported(tmp_path):
    def export(model, **options):
        fmjax.export_model(getattr(model, "model_", model), tmp_path / "m.onnx", "onnx", **options)
        onnx.checker.check_model(tmp_path / "m.onnx")
        return session(tmp_path / "m.onnx")

    return export


def assert_same(graph, model, X, given=None):
    fitted, found = getattr(model, "model_", model), run(graph, X if given is None else given)
    if not fitted.target.classes:
        expected = {"prediction": fitted.predict(X)}
    else:
        chances = fitted.predict_proba(X)
        chances = chances[:, 1] if chances.shape[1] == 2 else chances
        expected = {"probability": chances, "score": fitted.decision_function(X)}
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert np.ptp(values) > 1e-3
        np.testing.assert_allclose(found[name], values, 1e-5, 1e-5)


@pytest.mark.parametrize("name", sorted(BUILT_IN - {"auto"}))
def test_every_model_on_rows_of_one_length_and_of_many(name, exported):
    more = {"batch_norm": True, "dropout": 0.1} if name == "deepfm" else {}
    more |= {"init_scale": 0.05} if name == "hofm" else {}
    start = fmjax.FMClassifier(3, model=name, **QUICK | more)
    for columns in (SINGLES, [*SINGLES, "genres"])[name != "fwfm" :]:
        model = start.set_params(multivalued=columns[3:]).fit(TRAIN[columns], Y > 0)
        assert_same(exported(model), model, NEW)


@pytest.mark.parametrize(
    "kind, options",
    [
        (fmjax.FMClassifier, {"min_count": 4}),
        (fmjax.FMClassifier, {"solver": "gibbs", "implicit": [("user", "when")]}),
        (fmjax.FMRegressor, {"solver": "gibbs", "ordinal": True}),
        (fmjax.FMRegressor, {"solver": "gibbs"}),
        (fmjax.FMRegressor, {"loss": "poisson", "offset": "exposure"}),
        (fmjax.FMClassifier, {"loss": "focal"}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_every_column_type_and_link(kind, options, exported, monkeypatch):
    monkeypatch.setattr("fmjax.exchange.onnx.prediction.LONG_ROWS", 5)
    train, new = (frame.assign(exposure=np.arange(len(frame)) % 7 / 9) for frame in (TRAIN, NEW))
    y = Y > 0 if kind is fmjax.FMClassifier and "min_count" not in options else Y
    model = kind(
        3, multivalued="genres", **({"epochs": 6} if "solver" in options else QUICK), **options
    )
    graph = exported(model.fit(train, y))
    assert_same(graph, model, new)
    assert all(len(array) == 0 for array in run(graph, new[:0]).values())
    assert np.isfinite(next(iter(run(graph, new[:1].mask(new[:1] != 0)).values()))).all()


def test_vectors_words_hashes_and_side_tables(exported, rng):
    def table(frame):
        vectors = rng.normal(size=(len(frame), 4))
        vectors[::9] = np.nan
        notes = [" ".join(rng.choice(["très", "good", "bad", "new", "7"], 3)) for _ in vectors]
        codes = [f"c{i}" for i in rng.integers(0, 99, len(frame))]
        return frame[SINGLES].assign(
            look=list(vectors), note=notes, code=codes, score=Y[: len(frame)] / 2
        )

    items = pd.DataFrame({"item": range(1, 20), "made": "Jan 5, 2001", "tags": TRAIN.genres[:19]})
    items.loc[::2, "made"] = "Mar 9, 2004"
    options = {"vectors": ["look"], "text": ["note"], "multivalued": "tags", "hash_buckets": 40}
    model = fmjax.FMClassifier(
        3, side_tables={"item": items}, categorical="code", **options, **QUICK
    )
    graph, new = exported(model.fit(table(TRAIN), Y > 0)), table(NEW)
    given = new.assign(code_crc32=[zlib.crc32(code.encode()) for code in new.code])
    given = given.rename(columns={"score": "score_number"})
    assert_same(graph, model, new, given)
    with pytest.raises(Exception, match="note: the text must be words in lower case"):
        run(graph, given.assign(note="Good, new"))


def test_what_auto_chooses(exported, monkeypatch):
    frame, y = shop(2500, 0)
    y = (frame.price > 20) ^ (frame.user.str.len() > 3) ^ (frame.stock > 40) ^ (y > 1)
    model = fmjax.FMClassifier(model="auto", multivalued="genres").fit(frame, y)
    assert model.model_.derived
    assert_same(exported(model), model, NEW)


def test_other_spellings_match_and_the_rest_fail(exported):
    model = fmjax.FMClassifier(3, multivalued="genres", min_count=2, **QUICK).fit(TRAIN, Y > 0)
    graph, rows = exported(model), NEW[:6].assign(item=["3.0", "3", " 4 ", "NULL", "03", "77.0"])
    rows["user"] = ["u1x", "U1X", " U2x", "n/a", "Zürich", "NaN"]
    rows["genres"] = ["drama | WAR", "War|War||new", "nan", " ", "Noir.", "|"]
    rows["when"] = [
        "2020-02-29",
        "2020-03-01T23:59:59.5+02:00",
        "NaT",
        "1999-12-31 07:00Z",
        "",
        "-",
    ]
    assert_same(graph, model, rows)
    for column, value, cause in [
        ("user", "U1x\t", "plain spelling"),
        ("item", "3.00", "plain spelling"),
        ("genres", "['War']", "no brackets"),
        ("when", "29.02.2020", "ISO 8601"),
        ("when", "2021-02-29", "ISO 8601"),
        ("price", np.inf, "infinite"),
    ]:
        with pytest.raises(Exception, match=cause):
            run(graph, rows.assign(**{column: value}))


def test_sparse_rows_dense_rows_and_an_imported_model(exported, rng, tmp_path):
    x = ragged_rows(rng, 200, 12)
    model = fmjax.FMRegressor(3, **QUICK).fit(x.to_sparse() * 3, Y[:200])
    given = dict(zip(["ids", "values"], x.padded(), strict=True))
    graph = exported(model)
    assert_same(graph, model, x, given)
    with pytest.raises(Exception, match="twice in a row"):
        run(graph, {"ids": [[1, 2, 1]], "values": [[1, 1, 1]]})
    (tmp_path / "x.txt").write_text("bias: 0.5\ni_0: 1\ni_1: -2\nv_0: 0.1 0.2\nv_1: 0.3 0.4\n")
    (tmp_path / "x.svm").write_text("0 0:2 1:1 5:3\n0 1:1\n")
    imported = fmjax.import_model(tmp_path / "x.txt", "xlearn", link="probit", normalized=True)
    given = {"ids": [[0, 1, 5], [1, 0, 0]], "values": [[2, 1, 3], [1, 0, 0]]}
    assert_same(exported(imported), imported, tmp_path / "x.svm", given)
    dense = rng.normal(size=(200, 3))
    model = fmjax.FMRegressor(3, numbers="scaled", **QUICK).fit(dense, Y[:200])
    assert_same(exported(model), model, dense, dict(zip("012", dense.T, strict=True)))


def own_model(head):
    def init(key, features, fields, rank):
        return {"v": jax.random.normal(key, (features, rank)), "a": jnp.ones((3, rank, rank)) / 3}

    return fmjax.make_model(init, lambda params, x, fields: head(params["a"], x @ params["v"]))


def test_a_researchers_model_and_link(exported):
    def head(layers, h):
        h, each = jax.lax.scan(lambda h, a: (jax.nn.gelu(a @ h) - h[::-1], h.max()), h, layers)
        top = jax.lax.top_k(h, 2)[0].sum() + jnp.sort(h)[1] + h[jnp.argmin(h)]
        return jnp.tanh(top + jax.nn.logsumexp(jnp.cumsum(each)) * jnp.std(h + jnp.arange(len(h))))

    loss = fmjax.make_loss(lambda s, y: (jax.nn.softplus(s) - y) ** 2, link=jax.nn.softplus)
    model = fmjax.FMRegressor(3, model=own_model(head), loss=loss, epochs=1).fit(TRAIN[SINGLES], Y)
    assert_same(exported(model), model, NEW)


def test_a_score_that_depends_on_the_order_of_the_entries(exported):
    def score(params, x, fields):
        e = x[:, None] * params["v"]
        return jnp.triu(e @ e[:, ::-1].T * jnp.array(0.3) + e[:, :1] * e[:, 1:].T, 1).sum()

    def init(key, features, fields, rank):
        return {"v": jax.random.normal(key, (features, 2)) / 3}

    model = fmjax.FMRegressor(model=fmjax.make_model(init, score), multivalued="genres", epochs=1)
    assert_same(exported(model.fit(TRAIN, Y)), model, NEW)


def test_numbers_and_times_that_are_levels(exported):
    rows = np.arange(300)
    frame = pd.DataFrame(
        {"dose": np.float32([0.1, 0.5, 2])[rows % 3], "text": ["0.5", "1.5"] * 150}
    )
    frame["at"] = np.array(["08:00:00", "2023-12-20 07:00:00"])[rows // 2 % 2]
    model = fmjax.FMRegressor(2, categorical=list(frame), **QUICK).fit(frame, Y[:300] + rows % 3)
    new = pd.DataFrame(
        {"dose": [0.1, 0.5, 2.0000000001, 0.3, np.nan, 0], "text": ["0.5", "2.5"] * 3}
    )
    new["at"] = ["08:00", "8:00", "2023-12-20T07:00:00", "09:00:00", "8:00:00", ""]
    assert_same(graph := exported(model), model, new)
    with pytest.raises(Exception, match="plain spelling"):
        run(graph, new.assign(text="0.50"))


def test_what_cannot_be_converted_is_refused_and_writes_nothing(exported, tmp_path):
    odd = own_model(lambda layers, h: jnp.sum(jax.lax.lgamma(h**2 + 1)))
    with pytest.raises(fmjax.InputError, match="lgamma has no conversion"):
        exported(fmjax.FMRegressor(2, model=odd, epochs=1).fit(TRAIN[SINGLES], Y))
    loss = fmjax.make_loss(lambda s, y: (s - y) ** 2, link=np.cbrt)
    with pytest.raises(fmjax.InputError, match="link cannot be exported"):
        exported(fmjax.FMRegressor(2, loss=loss, epochs=1).fit(TRAIN[SINGLES], Y))
    assert not list(tmp_path.iterdir())


def assert_same_lists(found, expected):
    for items, scores, frame in zip(found["top_items"], found["top_scores"], expected, strict=True):
        np.testing.assert_allclose(scores[: len(frame)], frame.score, 1e-4, 1e-5)
        assert list(items) == [*map(str, frame["item"]), *[""] * (len(items) - len(frame))]


LOG = TRAIN.dropna().astype({"item": int})


def test_a_ranker_takes_a_user_a_history_or_both(exported):
    model = fmjax.FMRanker(rank=4, time="when", decay=0.8, mix=0.5, l2=1).fit(
        LOG[["user", "item", "when"]]
    )
    users, visits = ["U1x", "new", "", "U2x", "u3x", ""], [[], [], [3, 1, 3], [1, 99], [30], [99]]
    history = [[*map(str, visit), *[""] * (3 - len(visit))] for visit in visits]
    graph = exported(model, k=27)
    pairs = zip(users, visits, strict=True)
    expected = [model.recommend(user or None, 27, history=visit or None) for user, visit in pairs]
    assert_same_lists(run(graph, {"user": users, "history": history}), expected)
    assert_same_lists(run(graph, {"user": users[:2], "history": [[], []]}), expected[:2])


@pytest.mark.parametrize("name", ["fm", "ffm"])
def test_a_ranker_with_context_and_features(name, exported):
    items = pd.DataFrame({"item": range(40), "size": np.arange(40) ** 0.5})
    options = {"context": ["price", "genres"], "multivalued": "genres", "init_scale": 0.3}
    model = fmjax.FMRanker(rank=3, model=name, side_tables={"item": items}, epochs=1, **options)
    queries = NEW[["user", "price", "genres"]][:8]
    model.fit(LOG[["item", *queries]])
    expected = [model.recommend(queries[i : i + 1], 10) for i in range(8)]
    assert_same_lists(run(exported(model), queries), expected)


def test_the_command_with_external_data_and_a_process_without_jax(command, monkeypatch):
    flights, test = fmjax.load_dataset()[::50], fmjax.load_dataset("flights", "test")[::20]
    model = fmjax.FMClassifier(**QUICK).fit(flights.drop(columns="late"), flights.late)
    test = test.assign(
        tailnum=test.tailnum.mask(test.hour == 8), hour=test.hour.mask(test.late == 1)
    )
    assert all(model.unseen(test)[name] for name in ("flight", "tailnum"))
    model.save("model")
    monkeypatch.setattr(graphs, "MAX_BYTES", 400_000)
    assert "hour: double [rows]" in command("export model --format onnx -o m.onnx")
    assert len(list(Path().glob("m.onnx.*.data"))) == 1
    assert "exists" in command("export model --format onnx -o m.onnx", fails=True)
    assert "only for a ranker" in command("export model --format onnx -k 3 -o n.onnx", fails=True)
    code = f"""
import json, sys
sys.modules["jax"] = sys.modules["fmjax"] = None
sys.path.append({str(Path(__file__).parent)!r})
from serving import run, session
print(run(session("m.onnx"), json.load(sys.stdin))["probability"].tolist())"""
    request = json.dumps(test.to_dict("list"), default=str)
    found = subprocess.check_output([sys.executable, "-c", code], input=request, text=True)
    np.testing.assert_allclose(json.loads(found), model.predict_proba(test)[:, 1], atol=1e-5)
