"""Projections with a gradient that presses hard on the set, and with long valleys inside it."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from optax import projections

import jaxgd
from jaxgd import prox

SIMPLEX = prox.projection(projections.projection_simplex)
DTYPES = pytest.mark.parametrize(("dtype", "slack"), [("float32", 5e-3), ("float64", 1e-6)])


def mean_variance(w, covariance, means):
    return w @ covariance @ w - means @ w


def solve(covariance, means, constraint, dtype):
    args = covariance.astype(dtype), means.astype(dtype)
    start = np.full(len(means), 1 / len(means), dtype)
    return jaxgd.minimize(mean_variance, start, args, prox=constraint)


@DTYPES
def test_a_kelly_portfolio_of_gross_returns(dtype, slack):
    def loss(w, gross):
        return -jnp.mean(jnp.log(gross @ w))

    rng, start = np.random.default_rng(0), np.full(10, 0.1)
    for volatility in [0.01, 0.05, 0.2] * 3:
        net = np.expm1(rng.normal(0, volatility, (500, 10)))
        best = scipy.optimize.minimize(
            lambda w, net: -1e3 * np.mean(np.log1p(net @ w)),
            start,
            (net,),
            jac=lambda w, net: -1e3 * (1 / (1 + net @ w)) @ net / len(net),
            method="SLSQP",
            bounds=[(0, 1)] * 10,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-14,
        ).x
        r = jaxgd.minimize(loss, start.astype(dtype), ((1 + net).astype(dtype),), prox=SIMPLEX)
        assert r.success
        assert_allclose(r.x, best, atol=slack)
        gains = np.mean((1 + net) / (1 + net @ best)[:, None], axis=0)  # 1 for each asset held
        assert not r.x[gains < 1 - 1e-5].any()
        assert abs(r.x.sum() - 1) < 10 * np.finfo(dtype).eps


@DTYPES
@pytest.mark.parametrize(
    "constraint",
    [
        prox.projection(projections.projection_halfspace, np.ones(6, "float32"), 1.0),
        prox.projection(projections.projection_l1_ball),
    ],
    ids=["halfspace", "l1 ball"],
)
def test_a_gradient_that_presses_on_the_set(constraint, dtype, slack):
    rng = np.random.default_rng(1)
    for _ in range(10):
        covariance, best = np.cov(rng.normal(size=(6, 30))), rng.dirichlet(np.full(6, 5))
        r = solve(covariance, 2 * covariance @ best + 1e3, constraint, dtype)
        assert r.success
        assert_allclose(r.x, best, atol=slack)


@DTYPES
def test_volatilities_from_cash_to_crypto(dtype, slack):
    rng, covariance = np.random.default_rng(2), np.diag([0.002, 0.003, 0.004, 0.2, 0.8]) ** 2
    for level in [0, 0.03] * 5:
        best = rng.dirichlet(np.full(5, 5))
        r = solve(covariance, 2 * covariance @ best + level, SIMPLEX, dtype)
        assert r.success
        assert_allclose(r.x, best, atol=slack)


@DTYPES
def test_a_hedge_whose_terms_cancel(dtype, slack):
    rng = np.random.default_rng(3)
    for _ in range(10):
        returns, best = rng.normal(size=(6, 8)), rng.dirichlet(np.full(6, 5))
        returns -= best @ returns  # so that this mix has no risk
        r = solve(returns @ returns.T, np.zeros(6), SIMPLEX, dtype)
        assert r.success
        assert_allclose(r.x, best, atol=slack)


def test_the_apex_of_a_cone_whose_projection_is_undefined_there():
    def onto_cone(v):
        height, radius = v[0], jnp.linalg.norm(v[1:])
        side = jnp.maximum(radius + height, 0) / 2 * jnp.append(1, v[1:] / radius)
        return jnp.where(radius < height, v, side)

    cone = prox.projection(onto_cone)
    r = jaxgd.minimize(lambda x: x @ np.array([3, 1, 0.5]), [2, 1, 0.3], prox=cone)
    assert r.success
    assert_allclose(r.x, 0)
