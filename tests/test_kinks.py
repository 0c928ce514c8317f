"""Minima at which the gradient jumps."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd


def regressions(count, rows, columns):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(count, rows, columns))
    return features, features.sum(-1) / 2 + rng.standard_t(3, (count, rows))


def least_largest_error(a, y, bounds=(None, None)):
    walls = np.c_[np.r_[a, -a], -np.ones(2 * len(y))]
    cost = np.append(np.zeros(a.shape[1]), 1)
    return scipy.optimize.linprog(
        cost, walls, np.r_[y, -y], bounds=[bounds] * a.shape[1] + [(0, None)]
    ).fun


@pytest.mark.parametrize(("dtype", "slack"), [("float64", 1e-9), ("float32", 1e-3)])
def test_minimax_regression(dtype, slack):
    features, targets = regressions(8, 300, 30)
    solve = jaxgd.batch(
        lambda a, y: jaxgd.minimize(lambda w: jnp.abs(a @ w - y).max(), np.zeros(30)), dtype=dtype
    )
    r = solve(features, targets)
    assert r.success.all()
    assert_allclose(r.fun, list(map(least_largest_error, features, targets)), rtol=slack)


def test_minimax_regression_with_many_variables_on_bounds():
    def solve(a, y):
        return jaxgd.minimize(lambda w: jnp.abs(a @ w - y).max(), np.zeros(30), bounds=(0, 0.6))

    features, targets = regressions(8, 300, 30)
    r = jaxgd.batch(solve)(features, targets)
    assert r.success.sum() >= 7
    least = [least_largest_error(a, y, (0, 0.6)) for a, y in zip(features, targets)]
    assert_allclose(r.fun, least, rtol=1e-5)


def test_hinge_loss_succeeds_at_its_minimum():
    def hinge(w, margins):
        return jnp.maximum(0, 1 - margins * w).mean() + w * w / 100

    features, targets = regressions(20, 300, 1)
    margins = features[..., 0] * np.sign(targets)
    r = jaxgd.batch(lambda m: jaxgd.minimize(hinge, 0.0, (m,)))(margins)
    assert r.success.all()
    for w, m in zip(r.x, margins):
        left, right = (w / 50 - np.mean(m * (m * (w + side) < 1)) for side in (-1e-6, 1e-6))
        assert left < 0 < right


def test_least_absolute_deviations_on_raw_features():
    rng = np.random.default_rng(0)
    standard = rng.normal(size=(20, 100, 6))
    features = (standard + 30) * 10 ** rng.uniform(-1, 2, (20, 1, 6))
    features[..., 0] = 1
    targets = standard[..., 1:].sum(-1) + rng.normal(size=(20, 100))
    least = [
        -scipy.optimize.linprog(-y, A_eq=a.T, b_eq=np.zeros(6), bounds=(-1, 1)).fun
        for a, y in zip(features, targets)
    ]
    solve = jaxgd.batch(
        lambda a, y: jaxgd.minimize(lambda w: jnp.abs(a @ w - y).sum(), np.zeros(6))
    )
    assert_allclose(solve(features, targets).fun, least, rtol=1e-9)


def segmented(p, x):
    return p[0] + p[1] * x + p[2] * jnp.maximum(x - p[3], 0)


def plateau(p, x):
    return jnp.minimum(p[0] + p[1] * x, p[2])


# For each: its parameters, where its knot is, and the terms in which it is linear at a given knot.
BREAKPOINTS = {
    segmented: ([1, 0.2, 0.8, 14.3], lambda p: p[3], lambda x, t: [x, np.maximum(x - t, 0)]),
    plateau: ([1, 0.4, 6.7], lambda p: (p[2] - p[0]) / p[1], lambda x, t: [np.minimum(x, t)]),
}


@pytest.mark.parametrize(("dtype", "slack"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.parametrize("model", BREAKPOINTS)
def test_breakpoint_on_a_data_point(model, dtype, slack):
    truth, knot, terms = BREAKPOINTS[model]
    x = np.arange(30.0)
    y = np.random.default_rng(0).normal(model(np.array(truth), x), 1, (60, 30))
    f = jaxgd.fit_many(model, x, y, 1.1 * np.array(truth), dtype=dtype)
    knots = knot(np.asarray(f.params, float).T)
    assert f.success.all()
    assert np.isfinite(f.stderr).all()
    assert np.sum(np.abs(knots - knots.round()) < 1e-3) >= 5
    for row, chi2, t in zip(y, f.chi2, knots):
        for nearby in (t - 1e-3, t, t + 1e-3):
            (least,) = np.linalg.lstsq(np.c_[x**0, *terms(x, nearby)], row)[1]
            assert chi2 <= least * (1 + slack)


def test_a_cusped_peak_that_starts_beyond_the_data_is_brought_back():
    def peaks(p, x):
        return sum(p[i] * jnp.exp(-jnp.abs(x - p[i + 1]) / p[i + 2]) for i in (0, 3))

    x, truth, rng = np.linspace(0, 10, 50), np.array([3, 3, 1, 2, 6, 1.5]), np.random.default_rng(1)
    y = rng.normal(peaks(truth, x), 0.15, (200, 50))
    starts = truth * np.exp(0.3 * rng.normal(size=(200, 6)))
    f = jaxgd.fit_many(peaks, x, y, jaxgd.each(starts))
    is_right = f.chi2 < 2 * 0.15**2 * len(x)
    assert is_right[starts[:, 4] > 10].any()
    assert np.isfinite(f.stderr[f.success]).all()


@pytest.mark.parametrize("size", [lambda d: d * jnp.sign(d), lambda d: jnp.sqrt(d**2)])
def test_other_spellings_of_abs(size):
    x = np.linspace(0, 10, 30)
    y = np.random.default_rng(1).normal(1 + np.abs(x - 5.1), 0.4, (60, 30))
    f, plain = (
        jaxgd.fit_many(lambda p, x, a=a: p[0] + p[1] * a(x - p[2]), x, y, [1, 1, 4])
        for a in (size, jnp.abs)
    )
    assert f.success.all()
    assert_allclose(f.chi2, plain.chi2, rtol=1e-9)
