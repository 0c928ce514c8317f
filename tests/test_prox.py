import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNet, LassoLars

import jaxgd
from jaxgd import prox

RNG = np.random.default_rng(0)
A = RNG.normal(size=(60, 12)) + 0.5 * RNG.normal(size=(60, 1))
B = A[:, :3] @ [2, -1, 0.5] + 0.3 * RNG.normal(size=60) + 4


def squares(w):
    return jnp.mean((A @ w - B) ** 2) / 2


@pytest.mark.parametrize(
    "method", [None, "lbfgs", "gd", jaxgd.GD(0.1), jaxgd.GD(0.05, momentum=0.5)]
)
@pytest.mark.parametrize("ratio", [1.0, 0.6])
def test_matches_scikit_learn_with_exact_zeros(ratio, method):
    truth = ElasticNet(0.2, l1_ratio=ratio, tol=1e-14, max_iter=10**5).fit(A, B)
    r = jaxgd.minimize(
        lambda p: jnp.mean((A @ p["w"] + p["b"] - B) ** 2) / 2,
        {"w": np.zeros(12), "b": 0},
        prox=prox.elastic_net({"w": 0.2 * ratio}, {"w": 0.2 * (1 - ratio)}),
        method=method,
    )
    assert r.success
    assert_allclose([*r.x["w"], r.x["b"]], [*truth.coef_, truth.intercept_], atol=1e-6)
    assert np.array_equal(r.x["w"] == 0, truth.coef_ == 0)
    assert np.any(truth.coef_ == 0)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_fun_includes_the_penalty_at_any_scale(scale):
    r = jaxgd.minimize(
        lambda x: scale * (x - 3) ** 2 / 2, 0.0, prox=prox.l1(scale), bounds=(None, 1.5)
    )
    assert r.success
    assert_allclose([r.x, r.fun / scale], [1.5, 1.5**2 / 2 + 1.5])


def test_group_lasso_meets_its_optimality_conditions():
    r = jaxgd.minimize(squares, np.zeros(12), prox=prox.group_lasso(1.2, np.arange(12) // 3))
    norms = np.linalg.norm(r.x.reshape(4, 3), axis=1)
    assert 0 < np.sum(norms == 0) < 4
    for x, grad, norm in zip(r.x.reshape(4, 3), r.grad.reshape(4, 3), norms):
        assert (
            np.linalg.norm(grad) <= 1.2
            if norm == 0
            else np.allclose(grad, -1.2 * x / norm, atol=1e-6)
        )


@pytest.mark.parametrize("method", [None, optax.sgd(0.1)])
def test_projection_matches_nnls(method):
    positive = prox.projection(optax.projections.projection_non_negative)
    r = jaxgd.minimize(squares, -np.ones(12), prox=positive, method=method)
    assert_allclose(r.x, scipy.optimize.nnls(A, B)[0], atol=1e-6)


@pytest.mark.parametrize(("dtype", "slack"), [("float64", 1e-6), ("float32", 1e-3)])
def test_lasso_on_features_in_their_own_units(dtype, slack):
    rng = np.random.default_rng(0)
    features, units = rng.normal(size=(100, 20)), 10 ** rng.uniform(-2, 2, 20)
    targets = features[:, :8].sum(1) + rng.normal(size=100)
    expected = (
        ElasticNet(0.1, l1_ratio=1, fit_intercept=False, tol=1e-14).fit(features, targets).coef_
    )
    r = jaxgd.minimize(
        lambda w, a, b: jnp.mean((a @ w - b) ** 2) / 2,
        np.zeros(20),
        (features * units, targets),
        prox=prox.l1(0.1 * units),
        dtype=dtype,
    )
    assert r.success
    assert r.nfev < 500
    assert_allclose(r.x * units, expected, atol=slack)
    assert np.array_equal(r.x == 0, expected == 0)


@pytest.mark.parametrize(
    ("n", "dtype", "slack"), [(4, "float64", 1e-6), (4, "float32", 0.01), (120, "float64", 1e-5)]
)
def test_lasso_with_an_intercept_and_a_column_of_years(n, dtype, slack):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, n))
    features[:, 0] = rng.integers(2010, 2021, 200)
    targets = features[:, 0] - 2015 + features[:, 1] + rng.normal(size=200)
    expected = ElasticNet(0.1, l1_ratio=1, tol=1e-14).fit(features, targets).coef_
    r = jaxgd.minimize(
        lambda p, a, b: jnp.mean((a @ p["w"] + p["b"] - b) ** 2) / 2,
        {"w": np.zeros(n), "b": 0},
        (features, targets),
        prox=prox.l1({"w": 0.1}),
        dtype=dtype,
    )
    assert r.success
    assert_allclose(r.x["w"], expected, atol=slack)
    assert np.array_equal(r.x["w"] == 0, expected == 0)


@pytest.mark.parametrize("method", ["bfgs", "lbfgs", "gd"])
def test_l1_with_bounds_and_fixed_entries_from_the_wrong_signs(method):
    rng = np.random.default_rng(0)
    centres, starts = rng.normal(0, 2, (2, 100, 6))
    lower, upper = np.array([[-9, 0, -9, 0.5, -1, -9], [9, 9, 0, 9, 1, 9]])
    fixed = np.arange(6) == 5

    def solve(centre, start):
        options = {"bounds": (lower, upper), "fixed": fixed, "method": method}
        penalty = prox.elastic_net(1.0, 0.5)
        return jaxgd.minimize(
            lambda x: jnp.sum((x - centre) ** 2) / 2, start, prox=penalty, **options
        )

    r = jaxgd.batch(solve)(centres, starts)
    shrunk = np.sign(centres) * np.maximum(np.abs(centres) - 1, 0) / 1.5
    expected = np.where(fixed, starts, np.clip(shrunk, lower, upper))
    assert r.success.all()
    assert_allclose(r.x, expected, atol=1e-7)
    assert np.array_equal(r.x == 0, expected == 0)


@pytest.mark.parametrize(("dtype", "slack"), [("float64", 1e-6), ("float32", 2e-3)])
def test_groups_in_their_own_units(dtype, slack):
    def solve(units):
        def loss(groups):
            return squares(jnp.concatenate([w * unit for w, unit in zip(groups, units)]))

        penalty = prox.group_lasso(tuple(1.2 * unit for unit in units))
        return jaxgd.minimize(loss, (np.zeros(3),) * 4, prox=penalty, dtype=dtype)

    units = (100.0, 0.01, 1.0, 3000.0)
    r = solve(units)
    assert r.success
    assert r.nfev < 500
    assert_allclose(np.array(r.x) * np.c_[list(units)], solve((1.0,) * 4).x, atol=slack)


def in_mixed_units(penalty, ratio, start, dtype):
    """A regression whose first feature is `ratio` times as large, with its weights scaled back."""
    units = np.array([ratio, *np.ones(11)])
    r = jaxgd.minimize(
        lambda w, a, b: jnp.mean((a @ w - b) ** 2) / 2,
        (start / units).astype(dtype),
        ((A * units).astype(dtype), B.astype(dtype)),
        prox=penalty,
    )
    return r, r.x * units


@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_variable_is_left_behind_in_mixed_units(dtype):
    labels, weight = np.arange(12) // 2, 0.05
    for ratio, start in ((1e3, 1), (1e5, 0), (1e7, 1), (1e10, 0)):
        positive = prox.projection(optax.projections.projection_non_negative)
        r, scaled = in_mixed_units(positive, ratio, start, dtype)
        assert r.success
        assert_allclose(scaled, scipy.optimize.nnls(A, B)[0], atol=2e-3)

        r, scaled = in_mixed_units(prox.group_lasso(weight, labels), ratio, start, dtype)
        slopes = A.T @ (A @ scaled - B) / len(B)
        norms = np.sqrt(np.bincount(labels, np.square(r.x, dtype=float)))[labels]
        assert r.success
        assert abs(slopes[0]) < 2e-3
        used = (norms > 0) & (labels > 0)  # the first group is all but 0
        assert_allclose(slopes[used], -weight * r.x[used] / norms[used], atol=2e-3)
        assert np.all(np.bincount(labels, ~used * slopes**2) <= weight**2)

        ball = prox.projection(optax.projections.projection_l2_ball, 100)
        r, scaled = in_mixed_units(ball, ratio, start, dtype)
        assert not r.success or np.allclose(scaled, np.linalg.lstsq(A, B)[0], atol=2e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_ball_holds_a_linear_or_concave_objective(dtype):
    ball = prox.projection(optax.projections.projection_l2_ball)
    rows, moments = A.astype(dtype), (A.T @ A).astype(dtype)
    r = jaxgd.batch(lambda c: jaxgd.minimize(lambda x: c @ x, 0 * c, prox=ball))(rows)
    assert r.success.all()
    assert_allclose(r.fun, -np.linalg.norm(A, axis=1), rtol=1e-5)
    r = jaxgd.batch(lambda x0: jaxgd.minimize(lambda x: -x @ moments @ x, x0, prox=ball))(rows)
    assert r.success.all()
    assert_allclose(r.fun, -np.linalg.eigvalsh(A.T @ A)[-1], rtol=1e-5)


def test_a_warm_start_on_the_simplex_converges():
    simplex = prox.projection(optax.projections.projection_simplex)
    solve = jaxgd.batch(
        lambda x0, c: jaxgd.minimize(lambda x: squares(x) + c @ x, x0, prox=simplex)
    )
    first = solve(np.zeros(A.shape, "float32"), A.astype("float32"))
    again = solve(first.x, A.astype("float32"))
    assert again.success.all()
    assert_allclose(again.x, solve(0 * A, A).x, atol=1e-3)


def test_a_float32_path_moves_on_from_each_warm_start():
    labels, units = np.arange(12) // 3, 10 ** np.random.default_rng(0).uniform(-3, 3, (32, 1, 12))

    @jaxgd.batch
    def solve(a, x0, weight):
        penalty = prox.group_lasso(weight, labels)
        return jaxgd.minimize(lambda w: jnp.mean((a @ w - B) ** 2) / 2, x0, prox=penalty)

    features, zeros, weights = A * units, np.zeros((32, 12)), np.full(32, 0.02)
    first = solve(*(a.astype("float32") for a in (features, zeros, 2 * weights)))
    r = solve(*(a.astype("float32") for a in (features, first.x, weights)))
    assert r.x.dtype == "float32"
    assert r.success.all()
    assert_allclose(r.fun, solve(features, zeros, weights).fun, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_group_lasso_comes_down_an_exponential_wall(dtype):
    counts = np.array([3, 5, 2, 8, 0.25, 4], dtype)
    penalty = prox.group_lasso(0.5, np.arange(6))
    r = jaxgd.batch(
        lambda x0: jaxgd.minimize(lambda x: jnp.sum(jnp.exp(x) - counts * x), x0, prox=penalty)
    )(np.random.default_rng(0).uniform(-30, 30, (64, 6)).astype(dtype))
    assert r.success.all()
    # Along the softest variable, this distance changes the value by about twice its noise.
    slack = 20 * np.finfo(dtype).eps ** 0.5
    assert_allclose(r.x - np.log(counts - 0.5 * np.sign(counts - 1)), 0, atol=slack)


def test_group_lasso_on_features_that_are_not_centred():
    r = jaxgd.minimize(
        lambda w: jnp.mean(((A + 10) @ w - B) ** 2) / 2,
        np.zeros(12),
        prox=prox.group_lasso(0.01, np.arange(12) // 3),
    )
    directions = r.x.reshape(4, 3) / np.linalg.norm(r.x.reshape(4, 3), axis=1, keepdims=True)
    assert r.success
    assert_allclose(r.grad, -0.01 * directions.ravel(), atol=1e-6)


def test_an_empty_box_is_refused():
    box = prox.projection(optax.projections.projection_box, {"w": np.ones(2)}, upper={"w": 0.0})
    with pytest.raises(ValueError, match="bounds are crossed"):
        jaxgd.minimize(lambda p: p["w"].sum(), {"w": np.ones(2)}, prox=box)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mixture_weights_leave_the_edge_of_the_simplex(dtype):
    rng, means = np.random.default_rng(0), 3.0 * np.arange(5)
    densities = np.exp(-((rng.normal(rng.choice(means, (500, 1))) - means) ** 2) / 2)
    weights = np.full(5, 0.2)
    for _ in range(500):  # expectation-maximisation
        weights *= np.mean(densities.T / (densities @ weights), axis=1)
    simplex = prox.projection(optax.projections.projection_simplex)
    r = jaxgd.batch(
        lambda x0: jaxgd.minimize(
            lambda w: -jnp.sum(jnp.log(densities.astype(dtype) @ w)), x0, prox=simplex
        )
    )(rng.random((200, 5)).astype(dtype))
    assert r.success.all()
    assert_allclose(r.x - weights, 0, atol=1e-3)


def test_a_wide_float32_lasso_does_not_stop_early():
    rng = np.random.default_rng(1)
    a = rng.normal(size=(80, 400)) + 2 * rng.normal(size=(80, 1))
    b = a[:, :5].sum(1) + rng.normal(size=80)
    truth = LassoLars(0.01, fit_intercept=False, max_iter=5000).fit(a, b).coef_
    r = jaxgd.minimize(
        lambda w, a, b: jnp.mean((a @ w - b) ** 2) / 2,
        np.zeros(400),
        (a, b),
        prox=prox.l1(0.01),
        dtype="float32",
    )
    assert r.success
    assert_allclose(r.x, truth, atol=5e-3 * abs(truth).max())


def test_a_sparse_group_lasso_in_equal_units_takes_few_evaluations():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(1000, 1000))
    a += 0.7 * np.roll(a, 1, axis=1)
    r = jaxgd.minimize(
        lambda w, a, b: jnp.mean((a @ w - b) ** 2) / 2,
        np.zeros(1000),
        (a, a[:, :10].sum(1) + rng.normal(size=1000)),
        prox=prox.group_lasso(0.07, np.arange(1000) // 5),
        dtype="float32",
    )
    assert r.success
    assert r.nfev < 100


@pytest.mark.parametrize(("dtype", "slack"), [("float64", 1e-5), ("float32", 0.02)])
def test_a_weak_group_lasso_with_more_features_than_rows(dtype, slack):
    rng, weight = np.random.default_rng(0), 0.003
    features = rng.normal(size=(6, 60, 300))
    y = rng.normal(features[..., :15] @ rng.normal(size=15))
    prox = jaxgd.prox.group_lasso(weight, np.arange(300) // 5)

    def solve(a, y):
        return jaxgd.minimize(lambda w: jnp.mean((a @ w - y) ** 2) / 2, np.zeros(300), prox=prox)

    r = jaxgd.batch(solve, dtype=dtype)(features, y)
    assert r.success.all()
    groups, pulls = (np.reshape(a, (-1, 5)) for a in (r.x, -r.grad / weight))
    sizes = np.linalg.norm(groups, axis=1)
    assert_allclose(pulls[sizes > 0], groups[sizes > 0] / sizes[sizes > 0, None], atol=slack)
    assert np.linalg.norm(pulls[sizes == 0], axis=1).max() <= 1 + slack
