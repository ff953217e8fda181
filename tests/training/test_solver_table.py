"""Every setting takes effect or is refused, with every solver; and a new solver is one entry."""

import numpy as np
import optax
import pandas as pd
import pytest

import fmjax
from fmjax.config import ModelConfig, TrainConfig
from fmjax.training.driver import ModelLearner
from fmjax.training.epochs import Plan, prefixed
from fmjax.training.solver_table import SOLVERS, Solver

_rng = np.random.default_rng(0)
X = pd.DataFrame({name: _rng.choice(list("abcdefghijkl"), 120) for name in ("user", "item")})
Y = (X.user < "f") * (X.item < "d") + _rng.normal(0, 0.3, len(X))

BASES = {
    "optax": {"solver": "optax", "l2": 1.0, "average": False, "epochs": 3},
    "the model auto": {"model": "auto", "early_stopping": True, "epochs": 3},
    "gibbs": {"solver": "gibbs", "epochs": 12},
    "als": {"solver": "als", "epochs": 3},
    "ranking with item-item weights": {"epochs": 3},
    "ranking by ALS": {"loss": "als", "epochs": 3},
    "ranking by sampled negatives": {"loss": "bpr", "epochs": 3},
}
# Another value for each key that should change the parameters, or else be refused.
OTHER = {
    "model": "linear",
    "rank": 3,
    "order": 4,
    "hidden": (3,),
    "buckets": 9,
    "dropout": 0.3,
    "batch_norm": True,
    "weight_decay": 0.5,
    "dense_optimizer": "adam",
    "dense_learning_rate": 0.5,
    "dense_weight_decay": 0.5,
    "initializer": "xavier",
    "init_scale": 0.3,
    "model_options": {"depth": 2},
    "epochs": 20,
    "random_state": 5,
    "optimizer": "rmsprop",
    "learning_rate": 0.02,
    "schedule": "cosine",
    "clip": 1e-3,
    "l2": 0.123,
    "l1": 0.5,
    "loss_options": {"delta": 1.0},
    "metric_options": {"top": 1},
    "batch_size": 60,
    "shuffle": False,
    "average": True,
    "negatives": 3,
    "burn_in": 7,
    "draws": 2,
    "max_megabytes": 1e-3,
    "chains": 2,
}
# These choose how or where the same result is computed, or act on validation rows.
ELSEWHERE = "solver loss early_stopping patience monitor metrics refit start gradient updates "
ELSEWHERE += (
    "executor threads devices shard_tables checkpoint_seconds half_life decay mix name options seed"
)


def vectors(solver, **keys):
    kind, data = (fmjax.FMRanker, [X]) if "ranking" in solver else (fmjax.FMRegressor, [X, Y])
    base = {"rank": 2, "early_stopping": False} | BASES[solver]
    return kind(**base | keys).fit(*data).model_.record.params.get("v", np.zeros(0))


def test_every_solver_and_key_is_listed():
    keys = {*ModelConfig.__struct_fields__, *TrainConfig.__struct_fields__}
    assert keys - {*OTHER, *ELSEWHERE.split()} == set() and BASES.keys() == SOLVERS.keys()


@pytest.mark.parametrize("solver", BASES)
def test_a_key_changes_the_model_or_is_refused(solver):
    usual, ignored = vectors(solver), []
    offered = (fmjax.FMRanker if "ranking" in solver else fmjax.FMRegressor)().get_params()
    for key in OTHER.keys() & offered:
        try:
            ignored += [key] * np.array_equal(vectors(solver, **{key: OTHER[key]}), usual)
        except fmjax.InputError as error:
            assert key.removeprefix("model_") in str(error)
    assert ignored == []


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": optax.sgd(0.01), "learning_rate": 5.0},
        {"solver": "gibbs", "gradient": "hand"},
        {"solver": "gibbs", "patience": 9},
        {"early_stopping": False, "patience": 9},
        {"solver": "als", "updates": "dense"},
        {"solver": "als", "loss": "huber"},
        {"solver": "gibbs", "offset": "user"},
    ],
)
def test_a_key_without_effect_is_named(keys):
    with pytest.raises(fmjax.InputError, match=f"{list(keys)[1]} does not apply"):
        fmjax.FMRegressor(**keys).fit(X, Y)


def test_hand_gradients_train_the_same_model():
    np.testing.assert_allclose(vectors("optax", gradient="hand"), vectors("optax"), atol=1e-5)


class Landweber(ModelLearner):
    """Full-batch steps on the weights alone."""

    executor, reason = "numpy", "it is an example"

    def __init__(self, problem, method, state, epochs):
        self.problem, self.method, self.w = problem, method, np.zeros(problem.features, "f4")
        self.plan = Plan(epochs or 200, "validation_rmse", method.config.train.patience)

    def steps(self, epoch, skip):
        rows = self.problem.train
        residuals = rows.weights * (rows.x.to_sparse() @ self.w - rows.y)
        self.w -= rows.x.to_sparse().T @ residuals / len(residuals)
        yield np.array([np.mean(residuals**2)]), 1.0

    def measure(self, epoch, loss):
        found = self.problem.evaluate(self.model()) or {"metrics": {}}
        return {"epoch": epoch, "loss": loss} | prefixed("validation", found["metrics"])

    def snapshot(self):
        self.best = self.w.copy()

    def finish(self, restore):
        self.w = self.best if restore else self.w
        return self.w

    def model(self):
        v = np.zeros((len(self.w), self.method.config.model.rank), "f4")
        return self.problem.fitted(self.method, fmjax.Params(np.float32(0), self.w, v))


def test_a_new_solver_gets_splitting_stopping_and_refit(monkeypatch):
    entry = Solver(f"{__name__}:Landweber", frozenset(["target", "patience"]), holds_out=True)
    monkeypatch.setitem(SOLVERS, "landweber", entry)
    y = (X.user < "f") + 2.0 * (X.item < "d") + np.random.default_rng(1).normal(0, 0.3, len(X))
    model = fmjax.FMRegressor(solver="landweber").fit(X, y)
    assert model.score(X, y) > 0.85 and model.validation_["rows"] == 24
    assert model.best_epoch_ == len(model.history_) - 3 < 197
    with pytest.raises(fmjax.InputError, match="l2 does not apply to the solver landweber"):
        model.set_params(l2=1.0).fit(X, y)
