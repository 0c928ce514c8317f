"""Fits in which a parameter enters as its square, so that its column vanishes at 0."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd

T = np.linspace(-4, 4, 30)
# The instrument alone gives a variance of 0.5, so the narrower peaks are best fitted by s = 0.
PEAKS = np.random.default_rng(0).normal(3 * np.exp(-(T**2) / np.c_[0.5:4:16j]), 0.05)


def least_chi2(y):
    def residual(p):
        return p[0] * np.exp(-(T**2) / 2 / (0.5 + p[1])) - y

    return 2 * scipy.optimize.least_squares(residual, [3, 1], bounds=(0, np.inf)).cost


@pytest.mark.parametrize(
    ("start", "unit", "bounds"),
    [(0, 1, None), (0, 1e-9, None), (0, 1e9, (0, None)), (1, 1, None)],
)
def test_a_width_in_quadrature_ends_at_the_minimum_on_or_off_its_fold(start, unit, bounds):
    def model(p, t):
        return p[0] * jnp.exp(-(t**2) / 2 / (0.5 + (p[1] / unit) ** 2))

    f = jaxgd.fit_many(model, T, PEAKS, np.array([1.0, start]), bounds=bounds)
    assert f.success.all()
    assert_allclose(f.chi2, list(map(least_chi2, PEAKS)), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_position_leaves_the_plane_of_its_beacons(dtype):
    beacons = np.array([[0, 0, 2.5], [10, 0, 2.5], [10, 8, 2.5], [0, 8, 2.5], [5, 0, 2.5]], dtype)
    ranges = np.linalg.norm(beacons - [3, 4, 1], axis=1).astype(dtype)
    below = None, np.array([np.inf, np.inf, 2.5])
    r = jaxgd.least_squares(
        lambda p: jnp.linalg.norm(beacons - p, axis=1) - ranges, beacons.mean(0), bounds=below
    )
    assert r.success
    assert_allclose(r.x, [3, 4, 1], rtol=1e-4)


@pytest.mark.parametrize("slope", [2, -2])
def test_a_product_leaves_zero_and_an_unused_parameter_stays(slope):
    f = jaxgd.fit(lambda p, t: p[0] * p[1] * t + p[2], T, slope * T + 1 + np.cos(T), np.zeros(4))
    assert f.success
    assert_allclose(f.params[0] * f.params[1], slope, rtol=1e-6)
    assert abs(f.params[3]) < 1e-100


def test_a_product_leaves_zero_with_an_unused_parameter_between_its_factors():
    def model(p, t):
        return p[0] * p[2] * t + p[3] + p[4] * t**2 + p[5] * jnp.cos(3 * t)

    f = jaxgd.fit(model, T, 1 - 2 * T + np.cos(T), np.zeros(6))
    assert f.success
    assert_allclose(f.params[0] * f.params[2], -2, rtol=1e-6)


def test_a_width_that_lands_on_its_bound_of_zero_can_leave_it():
    def peak(p, t):
        return p[0] * jnp.exp(-((t - p[2]) ** 2) / 2 / (0.5 + p[1])) + p[3]

    rng, bounds = np.random.default_rng(0), (np.array([-np.inf, 0, -np.inf, -np.inf]), None)
    y = rng.normal(3 * np.exp(-(T**2) / 2 / rng.uniform(0.4, 1, (4000, 1))) + 1, 0.1)
    starts = jaxgd.each(rng.uniform([1, 0.01, -1, 0], [5, 2, 1, 2], (4000, 4)))
    f = jaxgd.fit_many(
        lambda p, t: peak([p[0], p[1] ** 2, p[2], p[3]], t), T, y, starts, bounds=bounds
    )
    by_variance = jaxgd.fit_many(peak, T, y, np.array([3, 0.2, 0, 1]), bounds=bounds)
    assert_allclose(f.chi2, by_variance.chi2, rtol=1e-6)


@pytest.mark.parametrize("slope", [-0.3, -0.01])
def test_squared_coefficients_give_the_non_negative_fit(slope):
    powers = (T[:, None] + 4) ** np.arange(1, 4)
    y = np.random.default_rng(0).normal(1 + slope * T, 0.05, (64, len(T)))
    f = jaxgd.fit_many(lambda p, powers: p[0] + powers @ p[1:] ** 2, powers, y, np.ones(4))
    least = [scipy.optimize.nnls(powers - powers.mean(0), row - row.mean())[1] ** 2 for row in y]
    assert f.success.all()
    assert_allclose(f.chi2, least, rtol=1e-6)


def test_equal_factors_do_not_end_on_their_saddle():
    y = np.random.default_rng(0).normal(1 - np.c_[0.1:3:64j] * T, 0.05)
    f = jaxgd.fit_many(lambda p, t: p[0] + p[1] * p[2] * t, T, y, np.array([0.0, 1, 1]))
    assert f.success.all()
    assert_allclose(f.params[:, 1] * f.params[:, 2], np.polyfit(T, y.T, 1)[0], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("links", [[1, 1], [0.5, 0.45, 0.4, 0.3, 0.2, 0.15]])
def test_a_straight_arm_bends_unless_its_target_is_out_of_reach(links, dtype):
    def reach(target):
        def miss(joints):
            angles = jnp.cumsum(joints)
            return jnp.array([jnp.cos(angles), jnp.sin(angles)]) @ np.array(links, dtype) - target

        return jaxgd.least_squares(miss, np.zeros(len(links), dtype))

    distance, angle = np.r_[0.6:1.98:14j, 2.2, 2.5], np.linspace(-2.5, 2.5, 16)
    r = jaxgd.batch(reach)((distance * [np.cos(angle), np.sin(angle)]).T.astype(dtype))
    assert r.success.all()
    assert_allclose(np.sqrt(2 * r.fun), np.maximum(distance - 2, 0), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_yield_curve_may_be_best_where_two_of_its_columns_coincide(dtype):
    years = np.array([1 / 12, 0.25, 0.5, 1, 2, 3, 5, 7, 10, 20, 30])

    def terms(decay, xp):
        slope = (1 - xp.exp(-years / decay)) * decay / years
        return xp.array([0 * slope + 1, slope, slope - xp.exp(-years / decay)])

    yields = np.random.default_rng(0).normal([4, -2, 0.5] @ terms(2, np), 0.03, (40, 11))
    f = jaxgd.fit_many(
        lambda p, _: p[:3] @ terms(p[3], jnp), None, yields, [3, 0, 0, 1], dtype=dtype
    )
    assert f.success.all()
    assert np.sum(np.abs(f.params[:, 2]) < 1e-3) >= 3
    for y, decay, chi2 in zip(yields, np.array(f.params[:, 3], float), f.chi2):
        nearby = (np.linalg.lstsq(terms(decay * k, np).T, y)[1][0] for k in (0.98, 1, 1.02))
        assert chi2 == pytest.approx(min(nearby), rel=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_two_decays_that_start_as_one_are_no_fit_until_they_part(dtype):
    def model(p, t):
        return p[0] + p[1] * jnp.exp(-p[2] * t) + p[3] * jnp.exp(-p[4] * t)

    t = np.linspace(0, 10, 80)
    y = np.random.default_rng(0).normal(1 + 2 * np.exp(-t / 5) + np.exp(-2 * t), 0.01, (20, 80))
    f = jaxgd.fit_many(model, t, y, np.zeros(5), dtype=dtype)
    assert np.all(~f.success | (f.chi2 < 0.02))


def test_a_penalty_does_not_hold_a_product_on_its_saddle():
    r = jaxgd.least_squares(lambda p: jnp.r_[p[0] * p[1] - 1, p / 10], np.zeros(2))
    assert_allclose(r.x[0] * r.x[1], 0.99, rtol=1e-6)


def test_an_amplitude_keeps_off_its_bound_until_the_phase_has_turned():
    phases = np.array([-2.5, -2.2, 2.2, 2.5])
    waves = 5 + 2 * np.sin(T + phases[:, None])
    f = jaxgd.fit_many(
        lambda p, t: p[0] + p[1] * jnp.sin(t + p[2]),
        T,
        waves,
        np.array([0.0, 1, 0]),
        bounds=(np.array([-np.inf, 0, -np.inf]), None),
    )
    assert_allclose(f.params[:, 1], 2, rtol=1e-6)
