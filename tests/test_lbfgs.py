"""L-BFGS on ill-conditioned problems: its answers, and its evaluations beside scipy's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import jaxgd


@pytest.mark.parametrize("bounds", [None, (-1e3, 1e3)])
@pytest.mark.parametrize("memory", [2, 10])
def test_it_keeps_pace_with_conjugate_gradients_on_a_parabola(memory, bounds):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(200, 200)))[0]
    hessian, pull = axes * np.repeat(np.arange(1.0, 21) ** 2, 10) @ axes.T, rng.normal(size=200)
    steps = []
    best, _ = scipy.sparse.linalg.cg(hessian, pull, rtol=1e-10, callback=steps.append)
    r = jaxgd.minimize(
        lambda x: x @ hessian @ x / 2 - pull @ x,
        np.zeros(200),
        method=jaxgd.LBFGS(memory),
        bounds=bounds,
    )
    assert_allclose(r.x, best, atol=1e-7)
    assert r.nfev < 1.6 * len(steps)


def test_correlated_features_in_equal_units_take_no_more_evaluations_than_scipy():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(600, 30)) + rng.normal(size=(600, 1)), np.arange(600) % 6
    features[np.arange(600), labels] += 2

    def loss(w):
        logits = features @ w.reshape(30, 6)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum() + w @ w / 2

    with jax.enable_x64():
        theirs = scipy.optimize.minimize(
            jax.jit(jax.value_and_grad(loss)),
            np.zeros(180),
            jac=True,
            method="L-BFGS-B",
            options={"ftol": 1e-15, "gtol": 0},
        )
    r = jaxgd.minimize(loss, np.zeros(180))
    assert_allclose(r.x, theirs.x, atol=1e-5)
    assert r.nfev <= theirs.nfev


def test_a_long_chain_of_springs_hangs_in_a_parabola():
    n = 1000
    r = jaxgd.minimize(
        lambda x: jnp.sum(jnp.diff(x, prepend=0) ** 2) / 2 - jnp.mean(x), np.zeros(n)
    )
    assert r.success
    assert_allclose(r.x, np.cumsum(np.arange(n, 0, -1) / n), rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "tol", "error"), [("float32", None, 0.01), ("float64", 1e-9, 1e-8)]
)
def test_it_follows_the_slopes_where_terms_that_cancel_blur_the_value(dtype, tol, error):
    rng = np.random.default_rng(0)
    times = rng.normal(size=400)
    kernel = (np.exp(-((times[:, None] - times) ** 2)) + np.eye(400) / 100).astype(dtype)
    y = (np.sin(3 * times) + rng.normal(size=400) / 10).astype(dtype)
    r = jaxgd.minimize(lambda w: w @ kernel @ w / 2 - y @ w, 0 * y, tol=tol)
    best = np.linalg.solve(kernel.astype(float), y)
    assert r.success
    assert_allclose(r.x, best, atol=error * np.abs(best).max())


@pytest.mark.parametrize("memory", [10, 40])
def test_one_correlated_feature_in_small_units_is_fitted_from_a_warm_start(memory):
    def squares(w, features, y):
        return jnp.sum((jnp.sum(features * w, axis=1) - y) ** 2)  # a product would show the units

    rng, index = np.random.default_rng(0), np.arange(120)
    mixing = np.linalg.cholesky(0.9 ** np.abs(index - index[:, None])).T
    units = np.where(index == 3, 0.01, 1)
    for _ in range(20):
        features = rng.normal(size=(300, 120)) @ mixing
        y = features @ rng.normal(size=120) + rng.normal(size=300)
        best = np.linalg.lstsq(features, y)[0]
        start, data = (best + rng.normal(size=120) / 10) / units, (features * units, y)
        r = jaxgd.minimize(squares, start, data, method=jaxgd.LBFGS(memory), dtype="float32")
        assert_allclose(r.x * units, best, atol=0.03)  # the standard errors are about 0.2


def test_a_flat_minimum_in_mixed_units_does_not_underflow_float32():
    rng = np.random.default_rng(0)
    units, best, start = 10 ** rng.uniform(-1.5, 1.5, 120), *rng.normal(size=(2, 120))
    r = jaxgd.minimize(lambda x: jnp.sum((x * units - best) ** 4), start / units, dtype="float32")
    assert r.success
    assert_allclose(r.x * units, best, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_logistic_loss_on_separable_data_is_never_a_success(dtype):
    def loss(w, margins):
        return jnp.sum(jax.nn.softplus(-margins @ w))

    solve = jaxgd.batch(lambda margins: jaxgd.minimize(loss, np.zeros(120, dtype), (margins,)))
    r = solve(np.random.default_rng(0).normal(size=(20, 190, 120)).astype(dtype))
    assert r.fun.max() < 1e-20
    assert not r.success.any()


@pytest.mark.parametrize(("dtype", "weight"), [("float64", 1), ("float32", 10)])
@pytest.mark.parametrize(
    ("culprit", "n"), [("stop_gradient", 120), ("custom_jvp", 120), ("stop_gradient", 3)]
)
def test_a_penalty_that_the_gradient_leaves_out_is_no_success(culprit, n, dtype, weight):
    hide = jax.lax.stop_gradient
    if culprit == "custom_jvp":
        hide = jax.custom_jvp(lambda a: a)
        hide.defjvps(lambda tangent, *_: 0 * tangent)

    def solve(features, y):
        return jaxgd.minimize(
            lambda w: jnp.sum((features @ w - y) ** 2) + weight * hide(w @ w), np.zeros(n, dtype)
        )

    rng = np.random.default_rng(0)
    features = rng.normal(size=(8, 300, n)).astype(dtype)
    y = rng.normal(features @ rng.normal(size=n)).astype(dtype)
    r = jaxgd.batch(solve)(features, y)
    assert not r.success.any()
    if r.method == "L-BFGS":  # BFGS may creep on until it runs out of steps
        assert np.all(r.status == jaxgd.Status.STALLED)
