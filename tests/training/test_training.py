"""The solver and the loop, on both executors, against `jax.grad` and dense optax."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from planted import ROUNDING, dense, field_rows, fm_scores, ragged_rows, random_params
from sklearn import metrics as reference

import fmjax
from fmjax import losses, metrics
from fmjax.executors.xla import rows_of
from fmjax.kernels import plan, step
from fmjax.rows import Dataset
from fmjax.training import feeds

EXECUTORS = ["fused", "xla"]
OPTIMIZERS = {
    "sgd": optax.sgd(0.01),
    "adagrad": optax.adagrad(0.1),
    "rowwise_adagrad": fmjax.rowwise_adagrad(0.1),
    "rmsprop": optax.rmsprop(0.003),
    "adam": optax.adam(0.01, eps=1e-4),
    "clip": optax.chain(optax.clip(0.2), optax.adagrad(0.1)),
    "schedule": optax.sgd(optax.cosine_decay_schedule(0.02, 9)),
    "ftrl": fmjax.ftrl(0.1, l1=0.02),
}
LAZY = {"rmsprop", "adam"}
SETTINGS = {"task": "binary", "epochs": 2, "batch_size": 16, "shuffle": False, "l2": 0.7}


def problem(rng, rows, rank=5):
    y, weight = rng.integers(0, 2, len(rows)), rng.integers(1, 4, len(rows)).astype(np.float32)
    return random_params(rng, rows.features, rank, 0.1), rows, y, weight


def oracle(params, x, y, weight, optimizer, *, epochs, batch_size, l2, **_):
    """The stated objective, by the O(n²) definition and dense optax."""
    share = weight[:, None] * (x != 0)
    share = share / np.maximum(share.sum(0), 1)[None]

    def objective(p, x, y, weight, share):
        scores = jax.vmap(fmjax.score_pairwise, (None, 0))(p, x)
        norms = p.w**2 + jnp.sum(p.v**2, 1)
        return weight @ losses.logistic(scores, y) + l2 * share.sum(0) @ norms / 2

    @jax.jit
    def step(p, state, *batch):
        change, state = optimizer.update(jax.grad(objective)(p, *batch), state, p)
        return optax.apply_updates(p, change), state

    state = optimizer.init(params)
    for first in list(range(0, len(y), batch_size)) * epochs:
        params, state = step(
            params, state, *(a[first:][:batch_size] for a in (x, y, weight, share))
        )
    return params


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_executors_agree_with_each_other_and_with_dense_optax(name, rng):
    params, rows, y, weight = problem(rng, field_rows(rng, 72, values=True))
    options = SETTINGS | {"optimizer": OPTIMIZERS[name], "weight": weight}
    fused, xla = (fmjax.train(params, rows, y, executor=e, **options) for e in EXECUTORS)
    assert_close(fused.state[:2], xla.state[:2], 2e-5 + ROUNDING)
    assert fused.history[1]["loss"] == pytest.approx(xla.history[1]["loss"], 1e-5)
    if name in LAZY:
        xla = fmjax.train(params, rows, y, updates="dense", **options)
    assert_close(xla.params, oracle(params, dense(rows), y, **options))


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("layout", "rank"), [("ragged", 19), ("ones", 1)])
def test_every_layout_trains_and_scores_as_the_definition(executor, layout, rank, rng):
    rows = ragged_rows(rng, 48) if layout == "ragged" else field_rows(rng, 48)
    params, rows, y, weight = problem(rng, rows, rank)
    options = SETTINGS | {"optimizer": OPTIMIZERS["adagrad"], "weight": weight}
    result = fmjax.train(params, rows, y, executor=executor, **options)
    assert_close(result.params, oracle(params, dense(rows), y, **options))
    scores = fmjax.Scorer(params, executor=executor)(rows)
    np.testing.assert_allclose(scores, fm_scores(params, dense(rows)), atol=1e-5)


@pytest.mark.parametrize("gradient", ["autodiff", "hand"])
@pytest.mark.parametrize("sparse", [False, True])
def test_dense_input_and_hand_gradients_take_the_same_steps(gradient, sparse, rng):
    x = rng.normal(size=(32, 6)).astype(np.float32)
    params, rows, y, weight = problem(rng, fmjax.Rows.from_dense(x))
    options = SETTINGS | {"optimizer": OPTIMIZERS["sgd"], "weight": weight}
    result = fmjax.train(params, rows if sparse else x, y, gradient=gradient, **options)
    assert_close(result.params, oracle(params, x, y, **options))
    assert sparse or "matrix products" in result.reason


def test_an_optimizer_that_couples_rows_gets_dense_updates_and_says_so(rng):
    params, rows, y, weight = problem(rng, field_rows(rng, 32))
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.01, eps=1e-4))
    options = SETTINGS | {"optimizer": optimizer, "weight": weight}
    result = fmjax.train(params, rows, y, **options)
    assert result.executor == "xla" and "couples rows" in result.reason
    assert_close(result.params, oracle(params, dense(rows), y, **options))
    for coupled in (optax.lamb(0.1), optax.adafactor(0.1), optax.MultiSteps(optax.sgd(0.1), 2)):
        with pytest.raises(fmjax.InputError, match="impossible"):
            fmjax.train(params, rows, y, task="binary", optimizer=coupled, updates="rows")


def test_an_optimizer_that_takes_no_scalar_is_refused_with_a_remedy(rng):
    params, rows, y, _ = problem(rng, field_rows(rng, 32))
    with pytest.raises(fmjax.InputError, match=r"shapes \[\].*optax.partition"):
        fmjax.train(params, rows, y, task="binary", optimizer=optax.sm3(0.1))


def test_the_public_solver_is_pure_and_takes_any_loss(rng):
    params, rows, y, _ = problem(rng, field_rows(rng, 16))
    init, step = fmjax.optax_solver(optax.sgd(0.01), optax.huber_loss)
    batch = fmjax.Batch(rows.ids, None, np.float32(y))
    stacked = jax.tree.map(lambda a: np.stack([a] * 3), batch)
    state, each = jax.lax.scan(step, init(params), stacked)
    result = fmjax.train(
        params, rows, y, task="regression", optimizer=optax.sgd(0.01), loss=optax.huber_loss,
        epochs=3, batch_size=16,
    )  # fmt: skip
    assert result.executor == "fused" and each[2] < each[0]
    assert_close(state.params, result.params)


@pytest.mark.parametrize("ragged", [False, True])
def test_the_same_seed_gives_the_same_bits_at_any_thread_count(ragged, rng):
    rows = ragged_rows(rng, 900, 300) if ragged else field_rows(rng, 900, dims=[30] * 26)
    params, rows, y, _ = problem(rng, rows)
    options = {"task": "binary", "epochs": 2, "batch_size": 256, "l2": 1.0}
    one, *others = (fmjax.train(params, rows, y, threads=n, **options) for n in (1, 2, 4))
    assert "4 threads" in others[1].reason
    for other in others:
        assert_close(other.params, one.params, 0)
    assert not np.array_equal(
        fmjax.train(params, rows, y, seed=1, **options).params.v, one.params.v
    )


def test_a_weight_is_so_many_copies_of_its_row(rng):
    params, rows, y, weight = problem(rng, field_rows(rng, 40))
    weight[:5] = 0
    copies = np.repeat(np.arange(40), weight.astype(int))
    options = {"task": "binary", "epochs": 3, "batch_size": 1000, "l2": 2.0}
    weighted = fmjax.train(params, rows, y, weight=weight, **options)
    assert_close(weighted.params, fmjax.train(params, rows[copies], y[copies], **options).params)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_early_stopping_restores_the_best_state(executor, rng):
    params, rows, y, _ = problem(rng, field_rows(rng, 120))
    options, epochs = {"task": "binary", "executor": executor}, []
    result = fmjax.train(
        params, rows[:80], y[:80], validation=(rows[80:], y[80:]), epochs=50, patience=2,
        callback=epochs.append, progress=True, **options,
    )  # fmt: skip
    curve = [row["validation_log_loss"] for row in result.history]
    assert result.best_epoch == np.argmin(curve) + 1 == len(curve) - 2
    assert_close(result.params, epochs[result.best_epoch - 1].params, 0)
    shorter = fmjax.train(params, rows[:80], y[:80], epochs=result.best_epoch, **options)
    assert_close(result.state[:2], shorter.state[:2], ROUNDING)


def test_averaging_weights_the_late_epochs_and_a_callback_can_stop(rng):
    params, rows, y, _ = problem(rng, field_rows(rng, 40))
    seen = []

    def callback(epoch):
        seen.append(epoch.params.v)
        return epoch.number == 3

    result = fmjax.train(params, rows, y, task="binary", average=True, callback=callback)
    assert_close(result.params.v, np.average(seen, 0, [1, 4, 10]))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_divergence_names_the_step_and_a_remedy(executor, rng):
    params, rows, y, _ = problem(rng, field_rows(rng, 64))
    with pytest.raises(fmjax.DivergenceError, match=r"step \d+.*learning rate"):
        fmjax.train(params, rows, y, task="regression", optimizer=optax.sgd(9.0), executor=executor)


def test_ftrl_follows_the_paper_and_zeroes_weak_weights(rng):
    alpha, l1, l2 = 0.3, 0.8, 0.2
    optimizer, theta, z, n = fmjax.ftrl(alpha, l1=l1, l2=l2), np.zeros(30), 0, 0
    params = jnp.zeros(30)
    state = optimizer.init(params)
    for g in rng.normal(0, 0.4, (6, 30)):
        z, n = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / alpha * theta, n + g**2
        theta = np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((1 + np.sqrt(n)) / alpha + l2))
        change, state = optimizer.update(jnp.asarray(g), state, params)
        params = optax.apply_updates(params, change)
    assert_close(params, theta)
    assert 0 < np.sum(params == 0) == np.sum(theta == 0) < 30


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fmjax.Rows.from_fields([[0, 3]], [2, 3]), "row 0, column 1: id 3 is outside 0..2"),
        (lambda: fmjax.Rows.from_ids([[1], [-1]], features=4), "row 1, column 0: id -1"),
        (lambda: fmjax.Rows.from_ids([[2**32]], features=4), "id 4294967296"),
        (lambda: fmjax.Rows.from_ids([[0]], [[np.inf]], features=4), "row 0, column 0: inf"),
        (lambda: fmjax.Rows.from_ids([[0]], features=3 * 10**9), "hash"),
    ],
)
def test_bad_ids_are_refused_on_the_host(build, message):
    with pytest.raises(fmjax.InputError, match=message):
        build()


def test_a_repeated_id_is_summed():
    rows = fmjax.Rows.from_ids([[2, 0, 2]], [[1.0, 5.0, 2.0]], features=3)
    assert (rows.ids.ravel().tolist(), rows.values.ravel().tolist()) == ([0, 2], [5, 3])


def test_the_metrics_match_scikit_learn(rng):
    scores, y, weight = rng.normal(size=200).round(1), rng.integers(0, 2, 200), rng.random(200)
    for ours, theirs, predicted in [
        (metrics.auc, reference.roc_auc_score, scores),
        (metrics.log_loss, reference.log_loss, 1 / (1 + np.exp(-scores))),
        (metrics.accuracy, reference.accuracy_score, scores > 0),
        (metrics.rmse, reference.root_mean_squared_error, scores),
        (metrics.mae, reference.mean_absolute_error, scores),
    ]:
        assert ours(scores, y, weight) == pytest.approx(theirs(y, predicted, sample_weight=weight))


def test_the_core_needs_only_the_jax_stack():
    code = """if True:
        import sys
        for name in "numba llvmlite pyarrow pandas sklearn matplotlib safetensors".split():
            sys.modules[name] = None
        import fmjax, jax
        rows = fmjax.Rows.from_fields([[0, 1], [1, 0]], [2, 2])
        params = fmjax.init(jax.random.key(0), features=4, rank=2)
        print(fmjax.train(params, rows, [0, 1], task="binary", epochs=1).reason)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.strip() == "llvmlite is not installed", done.stderr


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("unrolled", [False, True])
def test_fixed_batches_are_planned_once_and_give_the_steps_of_xla(
    ragged, unrolled, monkeypatch, rng
):
    monkeypatch.setattr(feeds, "FIXED_BATCH_ROWS", 0)
    monkeypatch.setattr(feeds, "ENTRIES_PER_PART", 2**14)
    monkeypatch.setattr(step, "UNROLLED_ENTRIES", 0 if unrolled else 2**30)
    rows = ragged_rows(rng, 1500, 150) if ragged else field_rows(rng, 1500, True, [9] * 13)
    params, rows, y, weight = problem(rng, rows)
    weight[::7], planned, make = 0, [], plan._planner
    monkeypatch.setattr(plan, "_planner", lambda form: planned.append(form) or make(form))
    options = {"task": "binary", "batch_size": 200, "l2": 1.0, "weight": weight, "threads": 2}
    fmjax.train(params, rows, y, epochs=2, **options)
    first, planned[:] = len(planned), []
    fused, xla = (fmjax.train(params, rows, y, epochs=4, executor=e, **options) for e in EXECUTORS)
    assert "2 threads" in fused.reason and len(planned) == first
    assert_close(fused.params, xla.params, 1e-4 + ROUNDING)
    one = fmjax.train(params, rows, y, epochs=4, **options | {"threads": 1})
    assert_close(one.params, fused.params, 0)


def test_fixed_batches_hold_every_row_once_in_a_new_sequence_each_epoch(monkeypatch, rng):
    monkeypatch.setattr(feeds, "FIXED_BATCH_ROWS", 0)
    feed = feeds.InMemory(Dataset(field_rows(rng, 205), np.zeros(205, np.float32)))
    [a], [b] = (feed.parts(feeds.Batches(10, True, 0), epoch, 0) for epoch in (1, 2))
    assert a.order is b.order and a.batches.tolist() != b.batches.tolist()
    assert sorted(rows_of(b.order, b.batches, 10)) == list(range(205)) != b.order.tolist()


def test_slots_past_sixteen_bits_stay_apart(rng):
    rows = fmjax.Rows.from_fields(rng.integers(0, 10**5, (50_000, 2)), [10**5] * 2)
    params, rows, y, _ = problem(rng, rows, 1)
    options = {"task": "binary", "epochs": 1, "batch_size": 50_000}
    assert len(np.unique(rows.ids)) > 2**16
    fused, xla = (fmjax.train(params, rows, y, executor=e, **options) for e in EXECUTORS)
    assert_close(fused.params[1:], xla.params[1:])


def test_rowwise_adagrad_follows_its_formula(rng):
    optimizer, theta, total = fmjax.rowwise_adagrad(0.3), np.zeros((4, 3, 2)), 0.1
    params = jnp.zeros(theta.shape)
    state = optimizer.init(params)
    for g in rng.normal(size=(3, *theta.shape)):
        total = total + np.mean(g**2, (1, 2), keepdims=True)
        theta = theta - 0.3 * g / np.sqrt(total)
        change, state = optimizer.update(jnp.asarray(g), state)
        params = optax.apply_updates(params, change)
    assert_close(params, theta)
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(4,)]
