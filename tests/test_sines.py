"""The fast sine, cosine and tangent, against long doubles and JAX's own derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxgd import _jaxpr, _sines


def fast(name):
    return jax.jit(_jaxpr.rewritten(getattr(jnp, name), _sines.faster))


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
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_the_first_derivatives_are_those_of_jax(name):
    ours, plain, x = fast(name), getattr(jnp, name), jnp.linspace(-7, 7, 29)
    assert f" {name} " not in str(jax.make_jaxpr(jax.grad(ours))(1.0))
    for _ in range(3):
        ours, plain = jax.grad(ours), jax.grad(plain)
        assert_allclose(jax.vmap(ours)(x), jax.vmap(plain)(x), rtol=1e-14)
