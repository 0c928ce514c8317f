"""Every method, through every driver, in both precisions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd

METHODS = {
    "gd": "gd",
    "gd-accelerated": jaxgd.GD(momentum=0.9),
    "gd-fixed": jaxgd.GD(0.1, momentum=0.5, nesterov=True),
    "bfgs": None,
    "lbfgs": "LBFGS",
    "newton": jaxgd.Newton(),
    "adam": optax.adam(optax.exponential_decay(0.1, 100, 0.8)),
    "optax-lbfgs": optax.lbfgs(),
}
CENTRE = np.array([1.0, -2.0, 0.5])
COUPLING = np.array([[2.0, 0.8, 0.0], [0.8, 1.5, 0.4], [0.0, 0.4, 1.0]])


def bowl(x):
    d = x - CENTRE.astype(x.dtype)
    return 1 + d @ COUPLING.astype(x.dtype) @ d / 2 + jnp.sum(jnp.log(jnp.cosh(d))) / 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", METHODS)
def test_every_driver_gives_the_same_minimum(name, dtype):
    starts = np.random.default_rng(0).uniform(-3, 3, (5, 3)).astype(dtype)
    tolerance = 10 * np.finfo(dtype).eps ** 0.5

    def solve(x0):
        return jaxgd.minimize(lambda x: (bowl(x), 2 * x), x0, method=METHODS[name], has_aux=True)

    with jax.enable_x64(dtype == "float64"):
        eager, jitted = solve(starts[0]), jax.jit(solve)(starts[0])
        mapped, batched = jax.vmap(solve)(starts), jaxgd.batch(solve)(starts)
        for r in (eager, jitted, mapped, batched):
            assert np.all(r.success)
            assert r.x.dtype == r.fun.dtype == r.grad.dtype == dtype
            assert_allclose(r.x, np.broadcast_to(CENTRE, r.x.shape), atol=tolerance)
            assert_allclose(r.aux, 2 * r.x)
        assert_allclose(eager.grad, jax.grad(bowl)(eager.x), atol=50 * np.finfo(dtype).eps)
    assert_allclose(mapped.nit, batched.nit, atol=3)
    assert abs(int(mapped.nit[0]) - int(eager.nit)) <= 3


@pytest.mark.parametrize("name", METHODS)
def test_bounds_hold_and_are_never_crossed(name):
    seen = []

    def watched(x):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x)
        return 1 + (x - CENTRE) @ COUPLING @ (x - CENTRE) / 2

    lower, upper = np.array([-5, -1, -5.0]), np.full(3, 5.0)
    r = jaxgd.minimize(
        watched, [9, 4, 2], method=METHODS[name], bounds=(lower, upper), fixed=[False, False, True]
    )
    assert r.success
    assert_allclose(r.x, [1 - 0.8 / 2, -1, 2], atol=1e-6)
    assert r.at_bound.tolist() == [False, True, False]
    assert np.all((seen >= lower) & (seen <= upper))
    assert np.all(np.array(seen)[:, 2] == 2)


@pytest.mark.parametrize("name", METHODS)
def test_warm_start_succeeds_at_once(name):
    first = jaxgd.minimize(bowl, np.zeros(3), method=METHODS[name])
    again = jaxgd.minimize(bowl, first.x, method=METHODS[name])
    assert again.success
    assert again.nit <= 6


@pytest.mark.parametrize("name", METHODS)
def test_tol_limits_the_gradient_and_zero_runs_every_step(name):
    def solve(tol):
        return jaxgd.minimize(
            bowl, np.zeros(3), method=METHODS[name], tol=tol, max_steps=300, history=True
        )

    r = solve(1e-3)
    assert r.success
    assert np.abs(r.grad).max() == r.history.grad_norm[-1] <= 1e-3 < r.history.grad_norm[-2]
    assert len(r.history.x) == r.nit + 1
    assert_allclose(r.history.x[0], 0)
    assert solve(0).nit == 300


@pytest.mark.parametrize("name", METHODS)
def test_complex_parameters(name):
    target = np.array([1 + 2j, -0.5j])
    r = jaxgd.minimize(
        lambda z: 1 + jnp.sum(jnp.abs(z - target) ** 2), np.ones(2, complex), method=METHODS[name]
    )
    assert r.success
    assert_allclose(r.x, target, atol=1e-6)
