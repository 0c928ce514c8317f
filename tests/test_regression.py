"""Regressions, whose matrix of features shows the units of their variables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import _regression


def sample(columns, rows=1000):
    """Features of size 1, labels of ±1, and units for the features that span six decades."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, columns))
    labels = np.sign(features[:, :4].sum(axis=1) / 2 + rng.logistic(size=rows))
    return features, labels, 10 ** rng.uniform(-3, 3, columns)


def logistic(p, features, labels):
    return jnp.mean(jax.nn.softplus(-labels * (features @ p["w"] + p["b"])))


def logistic_by_newton(features, labels):
    margins = labels[:, None] * np.c_[features, np.ones(len(labels))]
    w = np.zeros(margins.shape[1])
    for _ in range(20):
        miss = scipy.special.expit(-margins @ w)
        w += np.linalg.solve(margins.T * miss * (1 - miss) @ margins, miss @ margins)
    return w[:-1]


@pytest.mark.parametrize("form", ["tall", "wide", "einsum", "twice"])
def test_the_guess_is_the_diagonal_of_a_ridge_regression_s_hessian(form, x64):
    features, y, units = sample(20)
    features *= units

    def loss(p):
        w, matrix = p[1:], jnp.asarray(features)
        residuals = {
            "tall": lambda: matrix @ w - y,
            "wide": lambda: w @ matrix.T - y,
            "einsum": lambda: jnp.einsum("abj,j->ab", matrix.reshape(10, 100, 20), w).ravel() - y,
            "twice": lambda: (matrix @ w + matrix @ w) / 2 - y,
        }[form]()
        return jnp.sum((residuals + p[0]) ** 2) + 7 * w @ w

    widths, rate = _regression.guess(loss, jnp.ones(21))
    diagonal = 2 * np.r_[len(y), np.sum(features**2, axis=0) + 7]
    assert_allclose(1 / (rate * widths**2), diagonal, rtol=1e-9)


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-6), ("float32", 2e-3)])
@pytest.mark.parametrize("columns", [30, 120])
def test_the_units_of_the_features_cost_few_evaluations(columns, dtype, error):
    features, labels, units = sample(columns)
    start = {"w": np.zeros(columns), "b": 0.0}
    plain, mixed = (
        jaxgd.minimize(logistic, start, (features * u, labels), dtype=dtype) for u in (1, units)
    )
    assert mixed.success
    assert_allclose(mixed.x["w"] * units, logistic_by_newton(features, labels), atol=error)
    assert mixed.nfev < 1.5 * plain.nfev


def test_a_softmax_with_intercepts_does_not_feel_the_units_either():
    features, _, units = sample(30)
    labels = np.argmax(features[:, :4] + np.random.default_rng(1).gumbel(size=(1000, 4)), axis=1)

    def loss(w, units):
        logits = (features * units) @ w[1:] + w[0]
        ridge = jnp.sum((w[1:] * units[:, None]) ** 2) + w[0] @ w[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum() + ridge

    plain, mixed = (jaxgd.minimize(loss, np.zeros((31, 4)), (u,)) for u in (units**0, units))
    assert_allclose(mixed.x[1:] * units[:, None], plain.x[1:], atol=1e-6)
    assert mixed.nfev < 1.5 * plain.nfev


@pytest.mark.parametrize("size", [1, 5])
def test_a_sparse_regression_in_mixed_units_meets_its_conditions_of_optimality(size):
    features, y, units = sample(60)
    features *= units ** (2 / 3)
    groups = np.arange(60) // size
    prox = jaxgd.prox.l1(0.02) if size == 1 else jaxgd.prox.group_lasso(0.02, groups)
    r = jaxgd.minimize(lambda w: jnp.mean((features @ w - y) ** 2) / 2, np.zeros(60), prox=prox)
    w, pull = r.x.reshape(-1, size), ((y - features @ r.x) @ features / 1000).reshape(-1, size)
    norms = np.linalg.norm(w, axis=1)
    assert_allclose(pull[norms > 0], 0.02 * w[norms > 0] / norms[norms > 0, None], atol=1e-5)
    assert np.all(np.linalg.norm(pull[norms == 0], axis=1) <= 0.02)
    assert r.success
    assert r.nfev < 60


def test_each_problem_in_a_batch_has_its_own_units_and_may_have_an_empty_column():
    features, labels, units = sample(10)
    units = np.stack([np.roll(units, shift) for shift in range(20)])
    units[3, 9] = 0
    start = {"w": np.zeros(10), "b": 0.0}
    r = jaxgd.batch(lambda f: jaxgd.minimize(logistic, start, (f, labels)))(
        features * units[:, None]
    )
    best = np.tile(logistic_by_newton(features, labels), (20, 1))
    best[3] = *logistic_by_newton(features[:, :9], labels), 0
    assert r.success.all()
    assert_allclose(r.x["w"] * units, best, atol=1e-6)
    assert r.nfev.max() < 30


@pytest.mark.parametrize("shape", [(50, 300), (1000, 200)])
def test_a_ridge_on_features_of_low_rank_stays_quick(shape):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(shape[0], 20)) @ rng.normal(size=(20, shape[1]))
    features, y = features * 10 ** rng.uniform(-1, 1, shape[1]), rng.normal(size=shape[0])
    r = jaxgd.minimize(lambda w: jnp.sum((features @ w - y) ** 2) + w @ w, np.zeros(shape[1]))
    best = np.linalg.solve(features.T @ features + np.eye(shape[1]), y @ features)
    assert_allclose(r.x, best, atol=1e-9)
    assert r.nfev < 50


@pytest.mark.parametrize(
    "model",
    [
        lambda w, a: a @ jax.nn.sigmoid(10 * w),
        lambda w, a: 1e-6 * w[0] * jnp.tanh(a @ w),
        lambda w, a: a @ w + w[0] * jnp.sin(w[1] * a[:, 0]),
        lambda w, a: jnp.tanh(a @ jnp.outer(w, w)) @ w,
    ],
)
def test_no_guess_is_made_where_the_start_s_curvature_may_mislead(model):
    features, y, _ = sample(20)
    assert not _regression.guess(lambda w: jnp.sum((model(w, features) - y) ** 2), jnp.ones(20))


@pytest.mark.usefixtures("on_cpu")
def test_problems_that_share_their_features_hold_no_copies_of_them():
    features, labels, units = (a.astype("float32") for a in sample(200, rows=5000))
    start = {"w": jnp.zeros(200), "b": 0.0}
    solve = jax.vmap(lambda *data: jaxgd.minimize(logistic, start, data).x, (None, 0))
    compiled = jax.jit(solve).lower(features * units, np.tile(labels, (32, 1))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * features.nbytes


def test_a_loss_with_no_second_derivative_needs_none():
    features, y, _ = sample(20)

    square = jax.custom_jvp(lambda r: r * r)
    square.defjvp(lambda r, dr: (square(*r), dr[0] * jax.pure_callback(np.add, *r, *r, *r)))
    r = jaxgd.minimize(lambda w: square(features @ w - y).sum(), np.zeros(20), dtype="float32")
    assert_allclose(r.x, np.linalg.lstsq(features, y)[0], atol=1e-3)
