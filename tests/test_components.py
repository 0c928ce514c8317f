"""Sums of decays or peaks, in which a fit can lose one of the components."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd

T = np.linspace(0, 10, 80)


def decays(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t)


def peaks(p, t):
    return sum(p[i] * jnp.exp(-(((t - p[i + 1]) / p[i + 2]) ** 2) / 2) for i in (0, 3)) + p[6]


def curves(model, truth):
    with jax.enable_x64():
        return np.asarray(jax.vmap(model, (0, None))(truth, T))


@pytest.mark.parametrize("options", [{}, {"bounds": (0, None)}, {"loss": "soft_l1"}])
def test_two_decays_from_any_start(options):
    rng = np.random.default_rng(0)
    starts = np.vstack([np.ones(4), 10 ** rng.uniform([-2, -1.5] * 2, [3, 1.3] * 2, (100, 4))])
    y = curves(decays, np.tile([0.03, 3, 0.05, 0.5], (len(starts), 1)))
    f = jaxgd.fit_many(decays, T, y, jaxgd.each(starts), **options)
    assert f.success.all()
    assert_allclose(np.sort(f.params) / [0.03, 0.05, 0.5, 3], 1, rtol=1e-6)


def test_a_rise_and_a_decay_from_ones_with_a_history_that_only_falls():
    (y,) = curves(decays, np.array([[60, 0.24, -60, 3]]))
    f = jaxgd.fit(decays, T, y, [1, 1, 1, 1], history=True)
    assert_allclose(np.sort(f.params), [-60, 0.24, 3, 60], rtol=1e-6)
    assert np.diff(f.history.fun).max() < 1e-9


def test_a_weak_peak_comes_back_from_its_bound_and_an_absent_one_stays():
    rng, start = np.random.default_rng(0), [1, 4.8, 1, 1, 6.4, 1, 0]
    truth = rng.uniform([50, 3.5, 0.4, 10, 6, 0.4, 5], [500, 4, 0.9, 40, 7, 0.9, 20], (100, 7))
    f = jaxgd.fit_many(peaks, T, curves(peaks, truth), start, bounds=(0, None))
    assert_allclose(np.sort(f.params), np.sort(truth), rtol=1e-6)

    truth[:, 3] = -truth[:, 3] / 10
    bounds = [0, 3, 0.3, 0, 5.5, 0.3, 0], [np.inf, 5, 1, np.inf, 7.5, 1, np.inf]
    f = jaxgd.fit_many(peaks, T, curves(peaks, truth), start, bounds=bounds)
    assert f.success.all()
    assert (f.params[:, 3] == 0).mean() > 0.5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("model", "truth", "start", "linear"),
    [
        (decays, [1.5, 0.2, 0.8, 2.5], [1, 1, 1, 1], [0, 2]),
        (peaks, [1.5, 3.8, 0.7, 0.6, 6.3, 0.6, 0.2], [1, 4, 1, 1, 6, 1, 1], [0, 3, 6]),
    ],
)
def test_data_far_below_the_start_or_all_zero(model, truth, start, linear, dtype):
    sizes = np.append(np.logspace(-10, 0, 41), 0)
    y = (sizes[:, None] * curves(model, np.array([truth]))).astype(dtype)
    f = jaxgd.fit_many(model, T.astype(dtype), y, np.array(start, dtype))
    assert f.success.all()
    params = np.array(f.params)
    assert np.abs(curves(model, params[-1:])).max() < 1e-15
    params[:-1, linear] /= sizes[:-1, None]
    assert_allclose(np.sort(params[:-1]) / np.sort(truth), 1, rtol=1e-3)


@pytest.mark.parametrize("index", [0, 3, 6])
def test_one_term_far_above_the_data_does_not_cost_the_others_their_start(index):
    rng, truth = np.random.default_rng(0), np.array([2, 3, 0.6, 1, 7, 0.8, 0.3])
    starts = truth * np.exp(0.05 * rng.normal(size=(50, 7)))
    starts[:, index] *= 3000
    f = jaxgd.fit_many(peaks, T, curves(peaks, np.tile(truth, (50, 1))), jaxgd.each(starts))
    assert_allclose(f.params / truth, 1, rtol=1e-6)
    assert f.nfev.max() < 20


def test_amplitudes_keep_their_sign_where_a_term_without_one_starts_too_low():
    def model(p, t):
        return decays(p, t) + jnp.exp(p[4])

    (y,) = curves(model, np.array([[-9, 2, -3, 0.3, 2.2]]))
    f = jaxgd.fit(model, T, y, [-9, 2, -3, 0.2, 1])
    assert_allclose(f.params, [-9, 2, -3, 0.3, 2.2], rtol=1e-6)
