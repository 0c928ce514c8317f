"""The fast forms of x**y, against long doubles and against JAX's own derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import _jaxpr, _powers

SPECIAL = np.array([0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1.5, 1e30, -1e30, np.inf, np.nan])


def fast(fun):
    return jax.jit(_jaxpr.rewritten(fun, _powers.faster))


def general(pair):
    return pair[0] ** pair[1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_keeps_its_digits_in_any_units(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    x = np.exp(rng.uniform(-0.98, 0.98, 20_000) * np.log(limits.max)).astype(dtype)
    x[::2] = rng.uniform(0.2, 5, 10_000)
    y = (rng.uniform(-0.9, 0.9, len(x)) * np.log(limits.max) / np.log(x)).astype(dtype)
    y[::3] /= 100
    with jax.enable_x64(dtype == "float64"):
        powers = np.asarray(fast(general)((x, y)))
    errors = np.abs(powers / x.astype(np.longdouble) ** y - 1)
    assert np.all(errors < (4 + 1.5 * np.abs(y)) * limits.eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_powers_and_their_derivatives_are_those_of_jax(dtype):
    with jax.enable_x64(dtype == "float64"):
        pair = tuple(jnp.asarray(a.ravel(), dtype) for a in np.meshgrid(SPECIAL, SPECIAL))
        assert_allclose(fast(general)(pair), general(pair), rtol=1e-6)
        for slopes, expected in zip(
            *(jax.vmap(jax.grad(f))(pair) for f in (fast(general), general))
        ):
            assert_allclose(slopes, expected, rtol=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, 2.5, -3.5, 2.0, 4.0, -1.0, 0.37, 20.0])
@pytest.mark.usefixtures("on_cpu")
def test_a_constant_power_has_the_first_two_derivatives_of_jax(exponent):
    def plain(x):
        return x**exponent

    ours, x = fast(plain), jnp.array([0, 1e-9, 0.3, 1, 7, 1e11, -2])
    assert " pow " not in str(jax.make_jaxpr(jax.grad(ours))(1.0))
    for _ in range(3):
        assert_allclose(jax.vmap(ours)(x), jax.vmap(plain)(x), rtol=3e-15)
        ours, plain = jax.grad(ours), jax.grad(plain)


@pytest.mark.usefixtures("on_cpu")
def test_powers_of_the_data_alone_stay_exact():
    def decades(p, k):
        return p * jnp.floor(1e6 / 10.0**k) + p**3.3

    k = np.arange(7.0)
    f = jaxgd.fit(decades, k, 2 * 10 ** (6 - k) + 2**3.3, 1.0)
    assert_allclose(f.params, 2, rtol=1e-12)


def test_a_batch_of_hill_curves_matches_scipy():
    def hill(p, dose):
        return p[0] + p[1] * dose ** p[3] / (p[2] ** p[3] + dose ** p[3])

    dose, start = np.r_[0, np.geomspace(1e-10, 1e-6, 11)], np.array([1, 8, 1e-8, 1.2])
    y = np.random.default_rng(0).normal(hill(start * 1.2, dose), 0.05, (20, 12))
    f = jaxgd.fit_many(hill, dose, y, start)
    truth, cov = scipy.optimize.curve_fit(
        lambda dose, *p: hill(start * p, dose), dose, y[7], np.ones(4), xtol=1e-13, ftol=1e-13
    )
    assert f.success.all()
    assert_allclose(f.params[7], start * truth, rtol=1e-6)
    assert_allclose(f.stderr[7], start * np.diag(cov) ** 0.5, rtol=1e-4)


@pytest.mark.usefixtures("x64")
def test_reverse_mode_passes_through_a_fitted_power_of_zero():
    t = np.linspace(0, 4, 30)
    y = np.random.default_rng(0).normal(np.exp(-((t / 2) ** 2.6)), 0.02)

    def shape(scale):
        return jaxgd.fit(lambda k, t: jnp.exp(-((t / scale) ** k)), t, y, 2.5).params

    assert_allclose(jax.grad(shape)(2.0), (shape(2.0001) - shape(1.9999)) / 2e-4, rtol=1e-4)
