"""Implicit derivatives against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from problems import START, X, noisy_peaks, peak

import jaxgd
from jaxgd import minimize

pytestmark = pytest.mark.usefixtures("x64")


def root(theta, method=None):
    return minimize(lambda z: (6 - theta * z) ** 2 / 2, 0.0, method=method).x


def assert_matches_differences(fun, at, direction, step=1e-4, rtol=1e-4):
    """Both modes, against a central difference."""
    fun = jax.jit(fun)
    expected = (fun(at + step * direction) - fun(at - step * direction)) / (2 * step)
    assert np.abs(expected).max() > 0
    floor = rtol * np.abs(expected).max() / 100
    assert_allclose(jax.jvp(fun, (at,), (direction,))[1], expected, rtol=rtol, atol=floor)
    assert_allclose(
        np.sum(jax.grad(lambda a: fun(a).sum())(at) * direction), expected.sum(), rtol=rtol
    )


@pytest.mark.parametrize("method", [None, jaxgd.GD(0.1)])
def test_closure_to_second_order(method):
    def z(theta):
        return root(theta, method)

    orders = z, jax.grad(z), jax.jacfwd(z), jax.hessian(z), jax.grad(jax.grad(z))
    assert_allclose([f(2.0) for f in orders], [3, -1.5, -1.5, 1.5, 1.5], rtol=1e-8)


@pytest.mark.parametrize("mapper", [jax.vmap, jaxgd.batch, lambda f: lambda a: jax.lax.map(f, a)])
def test_any_order_of_transformations(mapper):
    thetas = jnp.array([1.0, 2, 3])
    assert_allclose(mapper(jax.grad(root))(thetas), -6 / thetas**2)

    def total(thetas):
        return mapper(root)(thetas).sum()

    assert_allclose(jax.jit(jax.grad(total))(thetas), -6 / thetas**2)
    assert_allclose(jax.hessian(total)(thetas), np.diag(12 / thetas**3), atol=1e-9)


def test_every_field_moves():
    def fields(t):
        r = minimize(lambda x, t: ((x - t) ** 2 + x**2, x**3), 0.0, (t,), has_aux=True)
        return jnp.stack([r.x, r.fun, r.aux])

    assert_allclose(jax.jacrev(fields)(2.0), [0.5, 2, 1.5])
    assert_allclose(jax.hessian(fields)(2.0), [0, 1, 1.5], atol=1e-9)
    assert np.isnan(
        jax.grad(
            lambda t: minimize(lambda x: (x - t) ** 2, 0.0, history=True, max_steps=9).history.x[1]
        )(2.0)
    )


def test_active_bound_and_fixed_value():
    def p(t, lower):
        return minimize(lambda p: (p - 1 - t) ** 2 / 2, 5.0, bounds=(lower, 10)).x

    assert_allclose(jax.grad(p, (0, 1))(-2.0, 0.0), [0, 1])
    assert_allclose(jax.grad(p, (0, 1))(2.0, 0.0), [1, 0])

    def free(held):
        return minimize(
            lambda p: (p["a"] - p["b"] ** 2) ** 2, {"a": 0.0, "b": held}, fixed=["b"]
        ).x["a"]

    assert_allclose(jax.grad(free)(3.0), 6)


def test_failed_lane_that_is_masked_out_spoils_nothing():
    a = jnp.array([1.0, 0, 4])

    def loss(b, shared, masked):
        r = jax.vmap(lambda a, b: minimize(lambda x: a * x**2 / 2 - b * shared * x, 1.0))(a, b)
        return jnp.sum(jnp.where(r.success | (not masked), r.x, 0))

    by_b, by_shared = jax.grad(loss, (0, 1))(jnp.ones(3), 1.0, True)
    assert_allclose([*by_b, by_shared], [1, 0, 0.25, 1.25])
    assert_allclose(jax.grad(loss)(jnp.ones(3), 1.0, False), [1, np.nan, 0.25])


def test_failed_fit_that_is_masked_out_spoils_nothing():
    y = noisy_peaks(3)
    y[0, 4], y[1] = np.nan, np.nan

    def loss(scale):
        f = jaxgd.fit_many(lambda p, x: scale * peak(p, x), X, y, START)
        return jnp.sum(jnp.where(f.success, f.params[:, 0] + f.stderr[:, 0], 0))

    assert_allclose(jax.grad(loss)(1.0), -loss(1.0), rtol=1e-4)


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_unconverged_or_singular_gives_nan(mode):
    assert np.isnan(
        mode(lambda b: minimize(lambda x: 3 * x**2 / 2 - b * x, 5.0, max_steps=1).x)(1.0)
    )
    for n in (2, 150):
        assert np.isnan(
            mode(lambda b, n=n: minimize(lambda x: (x.sum() - b) ** 2, np.zeros(n)).x[0])(1.0)
        )


@pytest.mark.parametrize("n", [5, 150])
@pytest.mark.parametrize(
    "options",
    [
        lambda w: {"bounds": (-w, None)},
        lambda w: {"prox": jaxgd.prox.elastic_net(w, w / 2)},
        lambda w: {"prox": jaxgd.prox.projection(optax.projections.projection_l2_ball, w)},
    ],
    ids=["bounds", "elastic net", "ball"],
)
def test_constraints_dense_and_matrix_free(options, n):
    rng = np.random.default_rng(0)
    a, b = np.eye(n) + 0.3 * rng.normal(size=(n, n)) / n**0.5, rng.normal(size=n) - 0.3

    def solution(t):
        return minimize(
            lambda x: jnp.sum((a @ x - t[0] * b) ** 2) / 2, np.zeros(n), tol=1e-11, **options(t[1])
        ).x

    assert_matches_differences(solution, jnp.array([1.0, 0.3]), jnp.array([0.7, -0.2]), step=1e-5)


@pytest.mark.parametrize("options", [{}, {"loss": "soft_l1", "loss_scale": 0.3}])
def test_fit_by_its_data(options):
    y = noisy_peaks(noise=0.3)

    def fields(data):
        f = jaxgd.fit(peak, data[0], data[1], START, sigma=data[2], tol=1e-10, **options)
        return jnp.concatenate([f.params, f.stderr, f.cov[0], f.chi2[None]])

    data = jnp.stack([X, y, np.linspace(1, 2, len(X))])
    assert_matches_differences(fields, data, np.random.default_rng(0).normal(size=data.shape) / 10)


def test_poisson_fit_by_an_empty_bin():
    def mean(counts):
        return jaxgd.fit(lambda p, x: p, None, counts, 1.0, loss="poisson").params

    assert_allclose(jax.grad(mean)(jnp.array([9.0, 4, 0, 2])), 0.25, rtol=1e-6)


def test_least_squares_uses_the_full_hessian():
    def solution(t):
        return jaxgd.least_squares(lambda x: jnp.stack([x**2 - t, x - 3]), 2.0, tol=1e-12).x

    x = solution(1.0)
    assert_allclose(jax.grad(solution)(1.0), 2 * x / (6 * x**2 - 1))


def test_eager_gradient_of_a_run_that_crawls_warns_and_is_nan():
    def end(a):
        return jaxgd.minimize(lambda z: a * z**2, 1.0, method=jaxgd.GD(1e-9)).x

    with pytest.warns(jaxgd.ConvergenceWarning):
        assert np.isnan(jax.grad(end)(1.0))


@pytest.mark.parametrize(("dtype", "decades"), [("float32", 1), ("float64", 4)])
def test_matrix_free_derivative_ignores_units(dtype, decades):
    rng = np.random.default_rng(0)
    units = (10 ** rng.uniform(-decades, decades, 101)).astype(dtype)
    matrix = (np.eye(101) + rng.normal(size=(101, 101)) / 30).astype(dtype)

    def solution(t):
        start = jnp.zeros(101, dtype)
        return jaxgd.least_squares(lambda w: matrix @ (units * w - t), start).x * units

    with jax.enable_x64(dtype == "float64"):
        assert_allclose(jax.jacfwd(solution)(1.0), 1, atol=1e-3)
        assert_allclose(jax.grad(lambda t: solution(t).sum())(1.0), 101, rtol=1e-4)


@pytest.mark.parametrize("rows", [200, 3000])
def test_a_kink_in_one_row_of_many_leaves_no_plausible_derivative(rows):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 3))
    signs = np.sign(rng.normal(features @ [1, -1, 0.5]))

    def solve(weight):
        def loss(w):
            return jnp.maximum(0, 1 - signs * (features @ w)).mean() + weight * w @ w

        w = jaxgd.minimize(loss, jnp.zeros(3)).x
        return w, jnp.abs(signs * (features @ w) - 1).min() < 1e-10

    slopes, weights = jax.vmap(jax.jacfwd(solve, has_aux=True)), np.geomspace(0.01, 0.2, 16)
    with jax.enable_x64():
        exact, on_a_kink = map(np.asarray, slopes(weights))
    assert on_a_kink.sum() > 5
    assert np.isnan(exact[on_a_kink]).all()
    assert np.isnan(slopes(weights)[0][on_a_kink]).all()


def test_rounding_in_a_narrow_valley_is_not_taken_for_a_kink():
    def bottom(a):
        return jaxgd.minimize(lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (a - x[0]) ** 2, [0, 0]).x

    a = jnp.linspace(-2, 2, 50)
    assert_allclose(jax.vmap(jax.jacfwd(bottom))(a), np.c_[a**0, 2 * a], atol=0.02)


def test_a_variable_that_only_the_penalty_holds_on_its_bound():
    def solution(lower, weight):
        def distance(w):
            return jnp.sum((w - jnp.array([1.2, 3])) ** 2) / 2

        prox = jaxgd.prox.l1(weight)
        return jaxgd.minimize(distance, jnp.full(2, 2.0), prox=prox, bounds=(lower, None)).x

    assert_allclose(jax.jacfwd(solution, (0, 1))(1.0, 0.5), [[1, 0], [0, -1]], atol=1e-5)


def test_minimum_at_a_kink_has_no_plausible_derivative():
    def solution(weight):
        return jaxgd.minimize(lambda x: (x - 1) ** 2 / 2 + weight * jnp.abs(x), 1.0).x

    assert_allclose(jax.vmap(jax.grad(solution))(jnp.array([0.5, 2.0])), [-1, np.nan], rtol=1e-5)


@pytest.mark.parametrize("fixed", [None, ["height"]])
def test_a_guess_matters_only_where_it_is_fixed(fixed):
    def peak(p, x):
        return p["height"] * jnp.exp(-((x - p["centre"]) ** 2))

    def guess(x, y):
        return {"height": jnp.nanmax(y), "centre": jnp.nansum(x * y) / jnp.nansum(y)}

    x = jnp.linspace(-3, 3, 31)
    y = jnp.exp(-(x**2)).at[10].set(jnp.nan)

    def fitted(shift, scale):
        return jaxgd.fit(peak, x + shift, jnp.where(y > 0, scale, 1) * y, guess, fixed=fixed).params

    slopes = jax.jacrev(fitted, (0, 1))(0.0, 1.0)
    assert_allclose([slopes["centre"], slopes["height"]], np.eye(2), atol=1e-5)


def test_gradient_of_a_fit_that_solves_an_ode():
    def decay(p, t):
        return odeint(lambda u, _: -p[1] * u, p[0], t)

    def fitted_rate(rate):
        t = jnp.linspace(0, 2, 9)
        return jaxgd.fit(decay, t, 2 * jnp.exp(-(rate**2) * t), jnp.ones(2)).params[1]

    with jax.enable_x64():
        assert_allclose(jax.grad(fitted_rate)(0.7), 1.4, rtol=1e-5)


@pytest.mark.parametrize("ratio", [1.0, 1e9])
def test_the_curvature_of_a_penalty_counts_in_any_units(ratio):
    def ridge(l2):
        def distance(w):
            return jnp.sum((w * np.array([ratio, 1, 1]) - np.array([1, 1, 0.01])) ** 2) / 2

        return minimize(distance, np.zeros(3), prox=jaxgd.prox.elastic_net(0.1, l2)).x[1:]

    # The second weight is 0.9 / (1 + l2), and the third is 0.
    assert_allclose(jax.jacrev(ridge)(1.0), [-0.9 / 4, 0], rtol=1e-6)
    assert_allclose(jax.hessian(ridge)(1.0), [1.8 / 8, 0], rtol=1e-6)


@pytest.mark.parametrize("unit", [1.0, 0.6 + 0.8j])
def test_group_lasso_by_its_weight(unit):
    target = unit * np.array([3, 4, 0, 0.1, 0.2])

    def solution(weight):
        prox = jaxgd.prox.group_lasso(weight, groups=[0, 0, 0, 1, 1])
        x = minimize(lambda x: jnp.vdot(x - target, x - target).real / 2, 0 * target, prox=prox).x
        return (x / unit).real

    assert_allclose(jax.jacrev(solution)(1.0), [-0.6, -0.8, 0, 0, 0], atol=1e-7)


def test_float32_slope_by_its_data_over_calendar_years():
    years = 1990 + np.arange(20, dtype=np.float32)

    def slope(y):
        return jaxgd.fit(lambda p, t: p[0] + p[1] * t, years, y, jnp.zeros(2, y.dtype)).params[1]

    y, centred = np.random.default_rng(0).normal(size=20).astype(np.float32), years - years.mean()
    assert_allclose(jax.grad(slope)(y), centred / (centred @ centred), rtol=3e-3)
