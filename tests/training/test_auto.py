"""`model="auto"`, and its crosses and leaves."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from planted import dense, field_rows, ragged_rows

import fmjax
from fmjax.data.derived import with_derived
from fmjax.data.sparse import SparseEncoder
from fmjax.io.table import Sparse
from fmjax.training import deriving
from fmjax.training.fit_auto import AutoFit


def table(rows, seed):
    """The target has a step in three numbers together, and the parity of three categories."""
    rng = np.random.default_rng(seed)
    x, bits = rng.normal(size=(rows, 3)), rng.integers(0, 2, (rows, 3))
    frame = pd.DataFrame(x, columns=list("xyz")).assign(
        **{name: np.array(["off", "on"])[bit] for name, bit in zip("abc", bits.T, strict=True)}
    )
    return frame, 3 * (x > -0.3).all(1) + 2 * (bits.sum(1) % 2) + rng.normal(0, 0.2, rows)


TRAIN, TEST = table(1500, 0), table(500, 1)


@pytest.fixture(scope="module")
def auto():
    return fmjax.FMRegressor(4, model="auto", epochs=15).fit(*TRAIN)


def test_it_learns_what_the_plain_fm_cannot_and_says_what_it_chose(auto):
    assert auto.score(*TEST) > 0.9 > 0.65 > fmjax.FMRegressor(4, epochs=15).fit(*TRAIN).score(*TEST)
    members = auto.diagnostics_["members"]
    assert sum(member["weight"] for member in members) == pytest.approx(1)
    assert all(member["name"] in repr(auto.model_) for member in members)
    with pytest.raises(fmjax.InputError, match=r"auto chose .* does not split by column"):
        auto.explain(TEST[0])
    with pytest.raises(fmjax.InputError, match="other than 'auto'"):
        auto.partial_fit(*TEST)


def test_it_is_one_saved_model_that_takes_raw_rows(auto, tmp_path):
    auto.save(tmp_path / "m")
    loaded, expected = fmjax.load(tmp_path / "m"), auto.predict(TEST[0])
    np.testing.assert_array_equal(loaded.predict(TEST[0]), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(auto)).predict(TEST[0]), expected)
    assert loaded.predict(TEST[0].iloc[0].to_dict()) == pytest.approx(expected[0], abs=1e-4)
    assert np.isfinite(loaded.predict(TEST[0][:1].assign(a="new", x=np.nan)))
    assert loaded.predict(TEST[0][:0]).shape == (0,)
    assert len(loaded.feature_names) == loaded.encode(TEST[0]).features == len(loaded.params["w"])


def test_its_score_is_the_weighted_mean_of_its_members(monkeypatch):
    model, members = AutoFit.model, []

    def noting(self):
        members.extend(zip(self._weights, self._candidates, self._trained, strict=True))
        return model(self)

    monkeypatch.setattr(AutoFit, "model", noting)
    monkeypatch.setattr("fmjax.training.fit_auto.GOOD", 100)
    x, y = TRAIN[0][:400], np.digitize(TRAIN[1][:400], [1, 2.5])
    fitted = fmjax.FMClassifier(2, model="auto", epochs=2, refit=False).fit(x, y).model_
    total, rows = 0, fitted.encoded(x).x
    for weight, candidate, trained in members:
        own, extended = fmjax.get_model(candidate.model), with_derived(rows, trained.blocks)
        each = [
            {k: a[c] if k == "w0" else a[:, c] for k, a in trained.params.items()} for c in range(3)
        ]
        each = [fmjax.Params(**p) if candidate.model == "fm" else p for p in each]
        total += weight * np.column_stack([fmjax.Scorer(p, model=own)(extended) for p in each])
    assert len(members) == 6
    copy = pickle.loads(pickle.dumps(fitted))  # with every kind of derived feature
    np.testing.assert_allclose(copy.decision_function(x), total, atol=1e-4)


def test_each_combination_that_recurs_has_its_own_feature(rng):
    rows = field_rows(rng, 60, dims=[4, 5, 6])
    slots = deriving.slots_of(SparseEncoder.fit(Sparse(rows)), rows)
    block = deriving.choose_crosses(rows, slots, 2, 1)
    added = dense(with_derived(rows, [block]))[:, rows.features :]
    same = [
        (rows.ids[:, None, p] == rows.ids[None, :, p]).all(2) for p in combinations(range(3), 2)
    ]
    np.testing.assert_array_equal(added @ added.T, sum(s * (s.sum(1) > 1)[None] for s in same))


def test_a_row_reaches_the_leaf_that_walking_the_tree_gives(rng):
    rows = ragged_rows(rng, 300, 8)
    slots = deriving.slots_of(SparseEncoder.fit(Sparse(rows)), rows)
    forest = deriving.Forest(3, 8, 5, 1, 0.3, 1.0, 0.5)
    block = forest.grow(rows, rng.normal(size=(300, 1)), np.ones(300), slots, 0)
    x = np.zeros((300, slots.size))
    x[:, slots.of_feature] = dense(rows)
    leaves = [(t, n) for t in range(3) for n in range(15) if block.children[t, n, 0] == n]
    expected = np.zeros((300, len(leaves)))
    for row, tree in np.ndindex(300, 3):
        node = 0
        while (tree, node) not in leaves:
            is_right = x[row, block.inputs[tree, node]] > block.thresholds[tree, node]
            node = block.children[tree, node, int(is_right)]
        expected[row, leaves.index((tree, node))] = 0.5
    np.testing.assert_array_equal(dense(with_derived(rows, [block]))[:, 8:], expected)


def test_on_noise_the_trees_do_not_flatter_the_validation_rows(rng):
    model = fmjax.FMRegressor(4, model="auto", epochs=15).fit(TRAIN[0], rng.normal(size=1500))
    assert model.validation_["metrics"]["rmse"] > 0.985 * model.validation_["baseline"]["rmse"]
