"""Standard errors and bands, against closed forms and the scatter of repeated fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from problems import X, line, noisy_peaks

import jaxgd
from jaxgd import fit

Y = noisy_peaks()


def test_poisson_matches_the_closed_form():
    exposure, counts = np.array([1.0, 2, 3, 4]), np.array([0, 5, 4, 11], np.uint16)
    f = fit(lambda rate, t: rate * t, exposure, counts, 10.0, loss="poisson")
    assert_allclose([f.params, f.stderr], [2, np.sqrt(20) / 10], rtol=1e-5)


def test_covariance_of_a_normal_likelihood():
    data = np.random.default_rng(0).normal(3, 2, 50)

    def nll(p, data):
        return (
            jnp.sum((data - p["mean"]) ** 2 / (2 * p["sd"] ** 2) + jnp.log(p["sd"])) + 0 * p["idle"]
        )

    r = jaxgd.minimize(nll, {"mean": 0, "sd": 1, "idle": 1, "held": 1}, (data,), fixed=["held"])
    c = jaxgd.covariance(nll, r, (data,))
    assert_allclose([c.stderr["mean"], c.stderr["sd"]], data.std() / np.sqrt([50, 100]))
    assert (c.stderr["idle"], c.stderr["held"]) == (np.inf, 0)
    assert_allclose(c.cov[c.names.index("sd"), c.names.index("sd")], c.stderr["sd"] ** 2)


def test_undetermined_parameters_have_infinite_errors():
    f = fit(lambda p, x: (p[0] + p[1]) * x + p[2], X, Y, [1, 2, 0])
    assert f.success
    assert f.stderr[:2].tolist() == [np.inf, np.inf]
    assert_allclose(f.stderr[2], fit(line, X, Y, [0, 0]).stderr[0], rtol=0.02)
    assert "undetermined" in repr(f)


def test_errors_on_a_bound_and_when_fixed():
    f = fit(lambda mean, x: mean, X, Y - Y.mean() - 1, 1.0, bounds=(0, None))
    assert (f.params, f.at_bound, f.success) == (0, True, True)
    assert np.isnan(f.stderr)
    f = fit(line, X, Y, [1, 0], fixed=[True, False])
    assert (f.params[0], f.stderr[0], f.dof) == (1, 0, 39)


def test_band_is_the_textbook_interval():
    f = fit(line, X, Y, [0, 0])
    at = np.array([-7.0, 0, 2])
    half = scipy.stats.t.ppf(0.95, 38) * np.sqrt(f.chi2 / 38 * (1 / 40 + at**2 / np.sum(X**2)))
    assert_allclose(f.band(at, level=0.9), [f.predict(at) - half, f.predict(at) + half])
    jitted = jax.jit(lambda y: fit(line, X, y, [0, 0]).band(at, level=0.9))(Y)
    assert_allclose(jitted, f.band(at, level=0.9), rtol=1e-4)


def test_band_is_infinite_only_where_the_curve_is_undetermined():
    x = np.arange(8.0)
    y = 2 * x + np.cos(5 * x)
    t = scipy.stats.t.ppf(0.975, 6) * np.sqrt((y @ y - (x @ y) ** 2 / (x @ x)) / 6 / (x @ x))
    plain = np.outer(x @ y / (x @ x) + np.array([-t, t]), [1, 20])
    f = fit(lambda p, x: (p[0] + 1e5 * p[1]) * x, x, y, [1, 0])
    assert_allclose(f.band([1.0, 20.0]), plain)
    for model in (
        lambda p, x: p[0] * x + p[1] * (x > 10),
        lambda p, x: p[0] * x + p[1] * jnp.minimum(x, 10),
    ):
        lower, upper = fit(model, x, y, [1, 1]).band([1.0, 20.0])
        assert_allclose([lower, upper], [[plain[0][0], -np.inf], [plain[1][0], np.inf]])


def test_band_with_two_redundancies():
    t = np.linspace(0, 5, 40)
    y = np.random.default_rng(0).normal(3 * np.exp(-0.7 * t), 0.05, (50, 40))
    start = [1, 0.1, 0.3, 0.2]
    f = jaxgd.fit_many(lambda p, t: p[0] * jnp.exp(p[1] - (p[2] + p[3]) * t), t, y, start)
    plain = jaxgd.fit_many(lambda p, t: p[0] * jnp.exp(-p[1] * t), t, y, [1, 1])
    assert_allclose(f.band([0.0, 1, 9]), plain.band([0.0, 1, 9]), rtol=0.01)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_robust_errors_cover_with_a_scale_far_below_the_noise(loss):
    y = 1 + 2 * X + np.random.default_rng(0).normal(0, 30, (400, len(X)))
    f = jaxgd.fit_many(lambda p, x: p[0] + p[1] * x, X, y, [0, 0], loss=loss)
    assert np.mean(np.abs(f.params - [1, 2]) < 2 * f.stderr) > 0.9
    if loss != "cauchy":  # these two tend to the median, whose error is √(π/2) that of the mean
        assert_allclose(np.median(f.stderr[:, 1]), 30 * 1.253 / X.std() / len(X) ** 0.5, rtol=0.15)


def test_robust_errors_ignore_the_size_of_outliers():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(300, len(X))) * np.where(np.arange(len(X)) % 4, 1, 1e6)
    f = jaxgd.fit_many(lambda p, x: p[0] + p[1] * x, X, y, [0, 0], loss="cauchy", loss_scale=2.4)
    assert_allclose(np.median(f.stderr, axis=0), f.params.std(axis=0), rtol=0.2)


def test_band_of_a_model_that_has_only_a_reverse_derivative():
    t = np.linspace(0, 4, 20)
    y = np.random.default_rng(0).normal(3 * np.exp(-0.7 * t), 0.02)
    solved = fit(lambda p, t: odeint(lambda u, t: -p[1] * u, p[0], t), t, y, [2, 1])
    closed = fit(lambda p, t: p[0] * jnp.exp(-p[1] * t), t, y, [2, 1])
    assert_allclose(solved.band(t), closed.band(t), atol=1e-5)


def test_errors_of_many_correlated_parameters_in_float32():
    group, year = np.repeat(np.arange(300), 3), np.tile(np.arange(2010, 2013, dtype="f4"), 300)
    y = np.random.default_rng(0).normal(0.5 * (year - 2010)).astype("f4")
    x, start = (jnp.asarray(group), year), jnp.zeros(301)
    f = fit(lambda p, x: p[x[0]] + p[-1] * x[1], x, y, start, absolute_sigma=True)
    assert_allclose(f.stderr[-1], 600**-0.5, rtol=0.01)


def test_covariance_tells_a_flat_valley_from_a_narrow_one():
    def errors(nll, start, data):
        return jaxgd.covariance(nll, jaxgd.minimize(nll, start, (data,)), (data,)).stderr

    def product(p, data):
        return jnp.sum((data - p[0] * p[1]) ** 2 / 2 / jnp.exp(2 * p[2]) + p[2])

    for data in np.random.default_rng(0).normal(2, 1, (30, 100)):
        assert_allclose(errors(product, np.ones(3), data), [np.inf, np.inf, 200**-0.5])
    design = np.vander(np.arange(1990.0, 2021), 2)
    y, exact = np.sin(design[:, 0]), np.sqrt(np.linalg.inv(design.T @ design).diagonal())
    found = errors(lambda p, a: jnp.sum((a @ p - y) ** 2) / 2, jnp.zeros(2), jnp.asarray(design))
    assert_allclose(found, exact, rtol=0.01)


@pytest.mark.parametrize(("to_df", "dtype"), [(lambda p: 3 * p, "float64"), (jnp.exp, "float32")])
def test_a_parameter_that_runs_off_leaves_the_other_errors_alone(to_df, dtype):
    def nll(p, data):
        return -jax.scipy.stats.t.logpdf(data, to_df(p[0]), p[1], p[2]).sum()

    # With tails lighter than a normal's, the best t distribution is the normal.
    for data in np.random.default_rng(0).uniform(7, 13, (20, 200)).astype(dtype):
        start = np.array([1.5, 9, 1], dtype)
        r = jaxgd.minimize(nll, start, (data,), bounds=([0, -np.inf, 0], None))
        stderr = jaxgd.covariance(nll, r, (data,)).stderr
        assert stderr[0] > 10 * r.x[0]
        assert_allclose(stderr[1:], data.std() / np.sqrt([200, 400]), rtol=0.01)


def test_covariance_far_from_the_minimum_is_nan():
    def nll(p):
        return 50 * jnp.sum((p - 3) ** 2)

    r = jaxgd.minimize(nll, np.zeros(2), prox=jaxgd.prox.l1(100.0))
    assert np.isnan(jaxgd.covariance(nll, r).stderr).all()


@pytest.mark.parametrize("loss", ["cauchy", "arctan"])
@pytest.mark.parametrize("noise", [2, 3, 5])
def test_robust_errors_cover_with_a_scale_just_below_the_noise(loss, noise):
    y = np.random.default_rng(0).normal(1 + 2 * X, noise, (2000, len(X)))
    f = jaxgd.fit_many(line, X, y, [1, 2], loss=loss)
    assert np.mean(np.abs(f.params - [1, 2]) < 2 * f.stderr) > 0.9


def test_poisson_errors_where_nearly_every_bin_is_empty():
    counts = np.arange(200_000) % 10_000 == 0
    f = fit(lambda rate, x: rate * x, np.ones(len(counts)), counts, 1e-3, loss="poisson")
    assert_allclose([f.params, f.stderr], np.array([20, 20**0.5]) / len(counts), rtol=1e-4)


def test_compiled_derivative_of_a_band_in_a_float64_scope():
    def edge(y):
        return fit(line, X, y, [1, 1]).band(X)[0][3]

    with jax.enable_x64():
        slope = jax.jit(jax.grad(edge))(Y)
    way = np.cos(X) / 1000
    assert_allclose(np.asarray(slope) @ way, (edge(Y + way) - edge(Y - way)) / 2, rtol=1e-4)
