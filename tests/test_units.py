"""Variables in mixed units, far from their origin, or collinear."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgd


def times(matrix, vector):
    """A product that does not show the units, so that the method has to learn them."""
    return jnp.sum(matrix * vector, axis=1)


@pytest.mark.parametrize(("dtype", "decades"), [("float64", 8), ("float32", 4)])
@pytest.mark.parametrize("n", [10, 210])
def test_newton_takes_few_steps_in_any_units(n, dtype, decades):
    rng = np.random.default_rng(0)
    mixing = (np.eye(n) + rng.normal(size=(n, n)) / 3 / n**0.5).astype(dtype)
    units = (10 ** rng.uniform(-decades, decades, n)).astype(dtype)
    r = jaxgd.minimize(
        lambda x: jnp.sum(jnp.sqrt(1 + (mixing @ (x / units - 1)) ** 2)), 2 * units, method="newton"
    )
    assert r.success
    assert r.nit < 30
    assert_allclose(r.x / units, 1, atol=10 * np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize(
    ("origin", "span", "dtype"), [(2010, 10, "float32"), (1.7e9, 86_400, "float64")]
)
def test_regression_on_years_or_timestamps(origin, span, dtype):
    def slope(t, y):
        def loss(w):
            return jnp.mean(jnp.logaddexp(0, -y * (w[0] + w[1] * t)))

        return jaxgd.minimize(loss, jnp.zeros(2, t.dtype)).x[1]

    rng = np.random.default_rng(0)
    centred = rng.uniform(-0.5, 0.5, (50, 100))
    labels = np.sign(3 * centred + rng.logistic(size=centred.shape))
    found = jaxgd.batch(slope)((origin + span * centred).astype(dtype), labels.astype(dtype))
    assert_allclose(found * span, jaxgd.batch(slope)(centred, labels), atol=0.1)


def test_variable_in_large_units_moves_under_a_float32_constant():
    units, start = np.float32([1e3, 1, 1e-3, 1]), np.float32([0.6, 2.5, 1.4, 1.7])
    r = jaxgd.minimize(lambda x: jnp.sum((x / units - 1) ** 2) + 1000, start)
    assert_allclose(r.x, units, rtol=0.02)


@pytest.mark.parametrize(("dtype", "decades"), [("float64", 9), ("float32", 3)])
def test_coupled_variables_in_very_different_units(dtype, decades):
    def miss(units, start):
        r = jaxgd.minimize(lambda x: jnp.sum((mixing @ (x / units - 1)) ** 2), start * units)
        return jnp.where(r.success, jnp.abs(r.x / units - 1).max(), jnp.inf)

    rng = np.random.default_rng(0)
    mixing = (np.eye(12) + rng.normal(size=(12, 12)) / 12).astype(dtype)
    units, starts = 10 ** rng.uniform(-decades, decades, (200, 12)), rng.normal(size=(200, 12))
    assert jaxgd.batch(miss)(units.astype(dtype), starts.astype(dtype)).max() < 0.01


@pytest.mark.parametrize("n", [30, 150])
def test_features_in_their_own_units_cost_few_more_evaluations(n):
    def logistic(w, margins):
        return jnp.mean(jax.nn.softplus(-times(margins, w)))

    rng = np.random.default_rng(0)
    features, units = rng.normal(size=(1000, n)), 10 ** rng.uniform(-2, 2, n)
    margins = features * np.sign(features[:, :3].sum(1) + rng.logistic(size=1000))[:, None]
    even, mixed = (jaxgd.minimize(logistic, np.zeros(n), (m,)) for m in (margins, margins * units))
    assert_allclose(mixed.x * units, even.x, atol=1e-6)
    assert mixed.nfev < 4 * even.nfev


@pytest.mark.parametrize(
    ("n", "dtype", "ratio", "constant", "centre", "distance"),
    [
        (2, "float32", 1e7, 0, 1, -1),  # from zeros
        (120, "float32", 1e5, 1000, 1, 0.05),
        (120, "float64", 1e12, 0, 1e6, 1),
    ],
)
def test_all_variables_but_one_in_far_larger_units(n, dtype, ratio, constant, centre, distance):
    rng = np.random.default_rng(0)
    mixing = (np.eye(n) + 0.3 * rng.normal(size=(n, n)) / n**0.5).astype(dtype)
    units = (rng.uniform(1, 2, n) * np.where(np.arange(n), ratio, 1)).astype(dtype)
    r = jaxgd.minimize(
        lambda x: constant + jnp.sum(times(mixing, x / units - centre) ** 2),
        units * (centre + distance),
    )
    assert r.success
    assert_allclose(r.x / units, centre, rtol=0, atol=0.02)


@pytest.mark.parametrize(("dtype", "slack"), [("float64", 1e-5), ("float32", 0.02)])
@pytest.mark.parametrize("bounds", [None, (0, np.inf)])
def test_many_variables_in_very_different_units(bounds, dtype, slack):
    rng = np.random.default_rng(0)
    units, rotation = 10 ** rng.uniform(-4, 4, 150), np.linalg.qr(rng.normal(size=(150, 150)))[0]
    weights = np.geomspace(1, 100, 150)
    r = jaxgd.minimize(
        lambda x: 1 + weights @ times(rotation, x * units - 1) ** 2,
        np.zeros(150, dtype),
        bounds=bounds,
    )
    assert r.success
    assert_allclose(r.x * units, 1, atol=slack)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_collinear_variables_are_not_dragged_along(dtype):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 200, 5)).astype(dtype)
    features[..., 1] = features[..., 0] + features[..., 2]
    labels = np.sign(features[..., 0] + rng.logistic(size=(200, 200))).astype(dtype)
    solve = jaxgd.batch(
        lambda start, x, y: jaxgd.minimize(lambda w: jnp.logaddexp(0, -y * (x @ w)).sum(), start)
    )
    cold = solve(np.zeros((200, 5), dtype), features, labels)
    for r in (cold, solve(cold.x, features, labels)):
        assert r.success.all()
        assert np.abs(r.x).max() < 10


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("n", [4, 20])
def test_good_fit_with_a_repeated_feature_stays_near_the_shortest_answer(n, dtype):
    def solve(features, targets):
        return jaxgd.minimize(lambda w: jnp.sum((features @ w - targets) ** 2), np.zeros(n, dtype))

    rng = np.random.default_rng(0)
    features = rng.normal(size=(100, 100, n))
    features[..., 0] = features[..., 1]
    targets = features.sum(-1) + rng.normal(size=(100, 100)) / 1000
    r = jaxgd.batch(solve)(features.astype(dtype), targets.astype(dtype))
    assert r.success.all()
    assert_allclose(r.x, 1, atol=1)


def test_column_of_years_among_many_float32_features():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(8, 400, 120))
    features[..., 0], features[..., 1] = 1, rng.integers(2010, 2021, (8, 400))
    targets = features[..., 1] / 3 - 671 + features[..., 2] + rng.normal(size=(8, 400))
    least = [np.linalg.lstsq(a, y)[1][0] for a, y in zip(features, targets)]
    solve = jaxgd.batch(
        lambda a, y: jaxgd.minimize(lambda w: jnp.sum((a @ w - y) ** 2), jnp.zeros(120)),
        dtype="float32",
    )
    assert_allclose(solve(features, targets).fun, least, rtol=0.01)


def test_lbfgs_goes_on_while_short_steps_beside_an_offset_still_gain():
    def roughness(x, y):
        return jnp.sum((x - y) ** 2) + 1600 * jnp.sum(jnp.diff(x, 2) ** 2)

    y = np.random.default_rng(0).normal(1000 + np.sin(np.linspace(0, 6, 400)), 0.3).astype("f4")
    bends = np.diff(np.eye(400), 2, axis=0)
    smooth = np.linalg.solve(np.eye(400) + 1600 * bends.T @ bends, y)
    r = jaxgd.minimize(roughness, y, (y,))
    assert r.success
    assert r.fun < 1.02 * roughness(smooth, y)
