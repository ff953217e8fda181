from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from planted import FEATURES, clicks, dense, field_rows, fm_scores, ragged_rows, random_params
from scipy import sparse, stats

import fmjax
from fmjax import Block, Blocked, FMClassifier, FMRegressor, InputError, Rows
from fmjax.solvers import backends, probit
from fmjax.solvers.backends import OnDevice, OnHost
from fmjax.training.chains import one_hot_groups, r_hat, recentred

TRAIN, TEST = clicks(1000), clicks(1500, seed=1)
X = TRAIN[FEATURES]


def chain(solver, params, data, sweeps, state=None):
    state = solver.init(params, data) if state is None else state
    for _ in range(sweeps):
        state, _ = solver.step(state, data)
        yield state


def last(*args):
    return list(chain(*args))[-1]


def slow_als(params, x, y, weight, l2, order):
    """Each parameter in turn, with h found from the definition of the score."""
    w0, theta = float(params.w0), np.column_stack(params[1:]).astype(float)

    def scores():
        return fm_scores((w0, theta[:, 0], theta[:, 1:]), x)

    w0 += np.average(y - scores(), weights=weight)
    for at in order:
        theta[at] = 0
        g = scores()
        theta[at] = 1
        h = scores() - g
        theta[at] = weight @ (h * (y - g)) / (weight @ h**2 + l2)
    return theta


@pytest.mark.parametrize("executor", ["fused", "xla"])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_sweep_is_exact_coordinate_descent(executor, ragged, rng):
    rows = ragged_rows(rng, 60) if ragged else field_rows(rng, 60, values=True)
    params, y, weight = random_params(rng, 40, 2), rng.normal(size=60), rng.random(60)
    data = fmjax.sweep_data(rows, y, weight=weight, executor=executor)
    init, step = fmjax.als_solver(l2=0.5)
    state, _ = (jax.jit(step) if executor == "xla" else step)(init(params, data), data)
    expected = slow_als(params, dense(rows), y, weight, 0.5, np.ndindex(40, 3))
    np.testing.assert_allclose(np.column_stack(state.params[1:]), expected, atol=2e-4)
    np.testing.assert_allclose(state.scores, fm_scores(state.params, dense(rows)), atol=2e-4)


def test_als_never_raises_its_objective(rng):
    rows, y = ragged_rows(rng, 200), rng.normal(size=200)
    data = fmjax.sweep_data(rows, y, executor="fused")
    objectives = [
        np.sum((fm_scores(s.params, dense(rows)) - y) ** 2)
        + 2 * sum(np.sum(t**2) for t in s.params[1:])
        for s in chain(fmjax.als_solver(l2=2), random_params(rng, 40, 3), data, 25)
    ]
    assert (np.diff(objectives) < 1e-4).all() and objectives[-1] < objectives[0]


def relational(rng):
    main = field_rows(rng, 80, dims=[4, 6])
    main, own = Rows(main.ids, None, None, 20), ragged_rows(rng, 7, 10)
    return Blocked(
        main, (Block(rng.integers(0, 7, 80), Rows(own.ids + 10, own.values, own.starts, 20)),)
    )


def test_blocked_equals_flat(rng):
    x, params, y = relational(rng), random_params(rng, 20, 2), rng.normal(size=80)
    weight = rng.integers(1, 4, 80)
    data = fmjax.sweep_data(x, y, weight=weight, executor="fused")
    order = [*np.ndindex(10, 3), *((i, f) for f in range(3) for i in range(10, 20))]
    expected = slow_als(params, dense(x.flat()), y, weight, 0.5, order)
    found = last(fmjax.als_solver(l2=0.5), params, data, 1).params
    np.testing.assert_allclose(np.column_stack(found[1:]), expected, atol=2e-4)

    [(index, rows)] = x.blocks  # the sampler too, with the block written out for each row
    flat = Blocked(x.main, (Block(np.arange(80), rows[index]),))
    pair = data, fmjax.sweep_data(flat, y, weight=weight, executor="fused")
    a, b = (last(fmjax.gibbs_solver(), params, each, 3).params.v for each in pair)
    np.testing.assert_allclose(a, b, atol=2e-3)


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_the_sampler_passes_gewekes_joint_distribution_test(task, rng):
    """Drawing targets from the parameters, and sweeping, in turn, must keep to the prior."""
    rows = field_rows(rng, 4, values=True, dims=[2, 2])
    prior, x = fmjax.Prior(shape=6, rate=3, noise_rate=3, bias=2, small=0), dense(rows)
    init, step = fmjax.gibbs_solver(task, prior)
    data = fmjax.sweep_data(rows, np.zeros(4), task=task, executor="fused")
    state, seen = init(random_params(rng, 4, 1), data), []
    for _ in range(5000):
        z = fm_scores(state.params, x) + rng.normal(size=4) / state.alpha**0.5
        data.y[:] = z if task == "regression" else z > 0
        state, _ = step(state, data)
        w0, w, v = state.params
        seen.append([w0**2, w @ w / 4, v[:, 0] @ v[:, 0] / 4, state.precisions.mean(), state.alpha])
    variance = 2 * prior.rate / (prior.shape - 1)  # half from the mean, half from around it
    expected = [1 / prior.bias, variance, variance, 2, 2 if task == "regression" else 1]
    batches = np.mean(np.reshape(seen, (25, -1, 5)), 1)
    errors = batches.std(0, ddof=1) / 5
    assert (abs(batches.mean(0) - expected) <= 3.5 * errors).all() and (errors < 0.1).all()


@pytest.mark.parametrize("backend", [OnHost, OnDevice])
def test_latents_follow_the_truncated_normal_even_far_out(backend):
    b, cuts = backend(np.uint32([1, 2]), 0), np.float32([0, 1])
    for score, y, low, high in [
        (0.3, 1, 0, 1),
        (-2, 2, 1, np.inf),
        (30, 0, -np.inf, 0),
        (9, 1, 0, 1),
    ]:
        law = stats.truncnorm(low - score, high - score, score)
        given = b.xp.full(4000, score, np.float32), b.xp.full(4000, y), b.xp.asarray(cuts)
        assert stats.kstest(np.asarray(probit.latents(b, *given, True)), law.cdf).pvalue > 0.01
        assert abs(probit.latents(b, *given, False)[0] - law.mean()) < 0.05 * law.std()


def test_the_cuts_match_their_posterior_by_quadrature(rng):
    scores, y, weight = np.float32(rng.normal(size=12)), np.arange(12) % 3, np.ones(12, np.float32)
    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, 161)] * 2), -1).reshape(-1, 2)
    grid = grid[grid[:, 0] < grid[:, 1]]
    edges = np.pad(grid, [(0, 0), (1, 1)], constant_values=(-99, 99))
    each = stats.norm.cdf(edges[:, y + 1] - scores) - stats.norm.cdf(edges[:, y] - scores)
    density = each.prod(1) * np.exp(-probit.CUT_PRIOR * np.sum(grid**2, 1) / 2)
    draws = [np.float32([-1, 1])]
    for sweep in range(2000):
        draws.append(probit.new_cuts(OnHost([0], sweep), scores, y, weight, draws[-1], True, False))
    mean = np.average(grid, 0, density)
    np.testing.assert_allclose(np.mean(draws, 0), mean, atol=0.05)
    np.testing.assert_allclose(np.var(draws, 0), np.average((grid - mean) ** 2, 0, density), 0.2)


def test_a_probit_weight_is_so_many_copies_or_is_refused():
    x, y, weight = sparse.csr_array((2, 1)), np.array([0, 1]), np.array([10, 30])
    options = {"rank": 1, "solver": "gibbs", "epochs": 1500, "draws": 1500}
    weighted = FMClassifier(**options).fit(x, y, weight).model_.params.w0
    grid = np.linspace(-2, 3, 500)
    density = stats.norm.cdf(grid) ** 30 * stats.norm.cdf(-grid) ** 10
    mean = np.average(grid, weights=density)
    spread = np.average((grid - mean) ** 2, weights=density) ** 0.5
    np.testing.assert_allclose([weighted.mean(), weighted.std()], [mean, spread], 0.07)
    with pytest.raises(InputError, match="whole numbers"):
        FMClassifier(**options).fit(x, y, weight + 0.5)


def test_ten_runs_of_one_sweep_equal_one_of_ten_at_any_thread_count(rng):
    rows, y = field_rows(rng, 30_000, dims=[50, 70]), rng.integers(0, 3, 30_000)
    params, solver = random_params(rng, 120, 16), fmjax.gibbs_solver("ordinal")

    def data(threads):
        return fmjax.sweep_data(rows, y, task="ordinal", executor="fused", threads=threads)

    state = None
    for _ in range(10):
        state = last(solver, params, data(1), 1, state)
    jax.tree.map(np.testing.assert_array_equal, state, last(solver, params, data(2), 10))


def test_recentring_keeps_every_score(rng):
    rows, groups = field_rows(rng, 30, dims=[3, 4, 5]), np.repeat([0, 1, 2], [3, 4, 5])
    rows = Rows(rows.ids, np.float32(np.tile([1, 1, 0.5], (30, 1))), None, 12)
    data = fmjax.sweep_data(rows, rng.normal(size=30), groups=groups, executor="fused")
    state = last(fmjax.gibbs_solver(), random_params(rng, 12, 2), data, 2)
    assert one_hot_groups(rows, groups).tolist() == [True, True, False]
    found = fm_scores(recentred(state, groups, one_hot_groups(rows, groups)), dense(rows))
    np.testing.assert_allclose(found, state.scores, atol=1e-5)


def test_intervals_cover_and_widen_for_the_unknown_and_survive_saving(command):
    model = FMRegressor(4, solver="gibbs", epochs=120, chains=2).fit(X, TRAIN.rating)
    assert (
        model.score(TEST, TEST.rating) > 0.98 and model.diagnostics_["r_hat"]["median_score"] < 1.1
    )
    low, high = model.predict_interval(TEST, 0.9).T
    assert 0.86 < np.mean((low < TEST.rating) & (TEST.rating < high)) < 0.94
    known, unknown = model.predict_std(TEST[:1].iloc[[0, 0]].assign(user=[100, -1]))
    assert unknown > 3 * known
    model.save("m")
    TEST.to_csv("new.csv", index=False)
    command("predict m new.csv --interval 0.9 --std -o out.csv")
    found = pd.read_csv("out.csv")
    np.testing.assert_allclose(
        found[["prediction", "lower", "upper"]].T, [model.predict(TEST), low, high]
    )
    ids, values = model.model_.encode(TEST[:1]).padded()
    mean = fmjax.score_sparse(model.model_.fm_params(), ids[0], values[0])
    assert float(mean) == pytest.approx(found.prediction[0], 1e-4)


@pytest.mark.parametrize(
    ("solver", "executor"), [("gibbs", "auto"), ("gibbs", "xla"), ("als", "auto")]
)
def test_probit_learns_two_classes_and_ordered_ones(solver, executor):
    options = {"rank": 4, "solver": solver, "epochs": 40, "executor": executor}
    if executor == "auto":
        assert FMClassifier(**options).fit(X, TRAIN.clicked).score(TEST, TEST.clicked) > 0.73
    stars, truth = (np.digitize(frame.rating, [40, 50, 60]) * 10 for frame in (TRAIN, TEST))
    model = FMRegressor(ordinal=True, **options).fit(X, stars)
    assert model.score(TEST, truth) > 0.85 and model.model_.classes_.tolist() == [0, 10, 20, 30]
    np.testing.assert_allclose(
        model.model_.predict_proba(TEST) @ [0, 10, 20, 30], model.predict(TEST), atol=1e-4
    )


@pytest.mark.parametrize("solver", ["gibbs", "als"])
def test_degenerate_data_gives_no_nan(solver, rng):
    x = sparse.hstack([field_rows(rng, 100).to_sparse(), sparse.csr_array((100, 2))]).tocsr()
    options = {"rank": 3, "solver": solver, "epochs": 100}
    np.testing.assert_allclose(FMRegressor(**options).fit(x, np.full(100, 7.0)).predict(x), 7, 0.01)
    separable = x[:, :6].sum(1) > 0
    assert FMClassifier(**options).fit(x, separable).score(x, separable) == 1


def test_the_draws_keep_within_their_stated_size():
    model = FMRegressor(solver="gibbs", epochs=60, max_megabytes=0.02).fit(X, TRAIN.rating).model_
    assert 10_000 < model.params.w.nbytes + model.params.v.nbytes <= 20_000


def test_implicit_sets_train_as_blocks_and_predict_alike_either_way(command):
    clicks(2500).drop(columns="clicked").to_csv("train.csv", index=False)
    command(
        "fit train.csv --target rating solver=gibbs epochs=12 chains=2 rank=2 --out run",
        'implicit=[["user","item"]]',
    )
    assert "item of user" in command.out and "R-hat" in command.out
    model, frame = fmjax.load("run"), pd.read_csv("train.csv")
    assert isinstance(model.encoded(frame).x, Blocked)
    np.testing.assert_allclose(model.predict(frame)[:50], model.predict(frame[:50]), 1e-5)
    assert np.corrcoef(model.predict(frame), frame.rating)[0, 1] > 0.8
    assert "chain 1" in Path("run/report.html").read_text()


def test_a_group_file_sets_the_priors(command):
    Path("train.libfm").write_text("1 0:1 2:1\n3 1:1\n2 1:1 2:1\n" * 9)
    Path("short").write_text("0\n0\n")
    Path("groups").write_text("0\n0\n1\n")
    Path("one").write_text("7\n7\n7\n")
    assert "2 of the 3" in command("fit train.libfm solver=gibbs groups=short", fails=True)
    for out, more in [("a", []), ("b", ["groups=groups"]), ("c", ["groups=one"])]:
        command("fit train.libfm solver=gibbs epochs=60 --out", out, *more)
    none, two, one = (command("predict", run, "train.libfm") for run in "abc")
    assert none == one != two
    np.testing.assert_allclose(fmjax.load("b").predict("train.libfm")[:3], [1, 3, 2], atol=0.5)


def test_r_hat_tells_chains_apart(rng):
    traces = rng.normal(size=(3, 400))
    assert r_hat(traces) < 1.01 < 1.3 < r_hat(traces + np.arange(3)[:, None])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "gibbs", "model": "ffm"}, "only the model fm"),
        ({"solver": "gibbs", "learning_rate": 0.1}, "does not apply"),
        ({"ordinal": True}, "need the solver gibbs or als"),
    ],
)
def test_what_does_not_fit_a_solver_is_said_before_training(options, message):
    with pytest.raises(InputError, match=message):
        FMRegressor(**options).fit(X, TRAIN.rating)


@pytest.mark.parametrize("task", ["binary", "ordinal"])
def test_latents_drawn_in_pieces_are_those_drawn_at_once(task, monkeypatch, rng):
    rows, y = field_rows(rng, 500), rng.integers(0, 2 if task == "binary" else 4, 500)
    data = fmjax.sweep_data(rows, y, task=task, executor="fused", threads=2)
    init, step = fmjax.gibbs_solver(task)
    state = init(random_params(rng, 40, 3), data)
    whole, loss = step(state, data)
    monkeypatch.setattr(backends, "PIECE", 64)
    pieces, same = step(state, data)
    np.testing.assert_allclose(pieces.scores, whole.scores, atol=1e-4)
    assert same == pytest.approx(loss, 1e-5)


def test_the_weights_of_many_ids_leave_zero_in_the_first_sweeps(rng):
    effects, ids = rng.normal(size=2000), rng.integers(0, 2000, 20_000)
    x, y = fmjax.Rows.from_fields(ids[:, None], [2000]), effects[ids] + rng.normal(size=20_000)
    model = FMRegressor(1, solver="gibbs", epochs=4).fit(x.to_sparse(), y)
    assert np.polyfit(effects[ids], model.predict(x.to_sparse()), 1)[0] > 0.15
