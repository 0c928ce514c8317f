"""The fast elementary functions, against long doubles, scipy and JAX's own derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from jaxgd import _jaxpr, _series


def fast(name):
    return jax.jit(_jaxpr.rewritten(getattr(jax.lax, name), _series.faster))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_digits_even_beside_a_zero(name, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000) * 10 ** rng.uniform(-9, 2.5, 20_000)
    x = np.concatenate([x, np.arange(-8, 9) * np.pi / 2 + 1e-5]).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        values = np.asarray(fast(name)(x))
    assert_allclose(values, getattr(np, name)(x.astype(np.longdouble)), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_huge_angle_is_off_by_no_more_than_its_rounding(dtype):
    x = np.geomspace(100, np.finfo(dtype).max / 2, 20_000).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        sines = np.asarray(fast("sin")(x))
        assert np.isnan(fast("sin")(np.array([np.inf, -np.inf, np.nan], dtype))).all()
    assert np.all(np.abs(sines - np.sin(x)) <= np.finfo(dtype).eps * x)
    assert np.all(np.abs(sines) <= 1)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("truth", [np.sinh, np.cosh, scipy.special.erf])
def test_all_digits_from_zero_to_infinity(truth):
    sizes = np.concatenate([np.geomspace(1e-300, 700, 5000), np.linspace(0, 7, 5000), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]])
    assert_allclose(fast(truth.__name__)(x), truth(x), 4 * np.finfo(float).eps)


@pytest.mark.usefixtures("x64")
def test_a_complex_exponential_and_its_slope():
    z = np.random.default_rng(0).normal(size=(1000, 2)) @ [5, 50j]
    assert_allclose(jax.jvp(fast("exp"), (z,), (z,)), [np.exp(z), z * np.exp(z)], 2e-15)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["sin", "cos", "tan", "sinh", "cosh", "erf"])
def test_the_first_derivatives_are_those_of_jax(name):
    ours, plain, x = fast(name), getattr(jax.lax, name), jnp.linspace(-7, 7, 29)
    assert f" {name} " not in str(jax.make_jaxpr(jax.grad(ours))(1.0))
    for _ in range(3):
        ours, plain = jax.grad(ours), jax.grad(plain)
        assert_allclose(jax.vmap(ours)(x), jax.vmap(plain)(x), rtol=1e-14)
