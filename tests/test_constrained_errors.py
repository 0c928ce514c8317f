"""Error bars under a projection, against fits that spell the constraint out, and scatter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from optax import projections
from problems import X, line

import jaxgd
from jaxgd import fit
from jaxgd.prox import projection

both_precisions = pytest.mark.parametrize("dtype", ["float32", "float64"])
POSITIVE = projection(lambda p: jnp.maximum(p, 0))  # which is not known to be a box


@both_precisions
def test_fractions_on_a_simplex_have_the_errors_of_a_fit_that_spells_it_out(dtype):
    spectra = np.exp(-((X[:, None] - np.quantile(X, [0.2, 0.5, 0.8])) ** 2)) * [1, 0.1, 1]
    y = np.random.default_rng(0).normal(spectra @ [0.4, 0.6, -0.05], 0.01)
    simplex = projection(projections.projection_simplex)
    known = {"sigma": 0.01, "absolute_sigma": True}
    f = fit(lambda p, a: a @ p, spectra, y, [0.3, 0.3, 0.4], prox=simplex, dtype=dtype, **known)
    one = fit(lambda p, a: p * a[:, 0] + (1 - p) * a[:, 1], spectra, y, 0.5, **known)
    assert (f.at_bound.tolist(), f.dof) == ([False, False, True], one.dof - 1)
    assert_allclose(f.stderr, [one.stderr, one.stderr, np.nan], rtol=1e-3)
    assert_allclose(f.band(spectra), one.band(spectra), atol=1e-4)


@pytest.mark.parametrize("slope", [-1, 1])
@pytest.mark.parametrize("positive", [projection(projections.projection_non_negative), POSITIVE])
def test_a_projection_onto_a_box_gives_the_errors_of_bounds(positive, slope):
    y = np.random.default_rng(0).normal(20 + slope * X)
    f, g = fit(line, X, y, [1, 1], prox=positive), fit(line, X, y, [1, 1], bounds=(0, None))
    assert (f.at_bound.tolist(), f.dof) == (g.at_bound.tolist(), g.dof)
    assert_allclose(f.stderr, g.stderr, rtol=1e-5)


@pytest.mark.parametrize(
    ("box", "wall"),
    [
        (projection(projections.projection_non_negative), 0),
        (projection(projections.projection_box, np.array([-1, 0]), upper=np.array([0, 9])), -1),
        (projection(projections.projection_hypercube, scale=5), 0),
        (projection(projections.projection_linf_ball, 2), -2),
    ],
)
def test_covariance_in_a_box_holds_the_variable_on_a_wall(box, wall):
    def nll(x):
        error = x - np.array([-3, 2])
        return error @ np.array([[4, 3], [3, 9]]) @ error / 2

    r = jaxgd.minimize(nll, [0.5, 0.5], prox=box)
    assert_allclose(r.x, [wall, 2 - (wall + 3) / 3], atol=1e-6)
    for prox in (None, box):
        assert_allclose(jaxgd.covariance(nll, r, prox=prox).stderr, [np.nan, 1 / 3])


@pytest.mark.parametrize("highest", [0.99e7, 1e9])
def test_a_wall_is_found_in_large_units_and_a_far_one_leaves_small_units_alone(highest):
    def decay(p, t):
        return p[0] * jnp.exp(-p[1] * t)

    def nll(p):
        return jnp.sum(jnp.square((decay(p, t) - y) / 1e5)) / 2

    t, upper = np.linspace(0, 1000, 60), np.array([highest, 1])
    y = np.random.default_rng(0).normal(1e7 * np.exp(-t / 300), 1e5)
    box = projection(lambda p: jnp.clip(p, 0, upper))
    options = {"sigma": 1e5, "absolute_sigma": True}
    bounded = fit(decay, t, y, [9e6, 0.003], bounds=(0, upper), **options)
    assert bounded.at_bound.tolist() == [highest < 1e7, False]
    f = fit(decay, t, y, bounded.params, prox=box, tol=np.inf, **options)
    assert_allclose(f.stderr, bounded.stderr, rtol=1e-4)
    r = jaxgd.minimize(nll, [9e6, 0.003], bounds=(0, upper))
    assert_allclose(jaxgd.covariance(nll, r, prox=box).stderr, bounded.stderr, rtol=0.01)


@both_precisions
@pytest.mark.parametrize("radius", [0.1, 0.5, 5.0])
def test_errors_on_a_ball_match_the_scatter(radius, dtype):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(40, 3)) * [1, 2, 0.5]
    y = rng.normal(a @ [0.4, 0.3, 0.5], 0.05, (2000, 40))
    options = {"sigma": 0.05, "absolute_sigma": True, "dtype": dtype}
    ball = projection(projections.projection_l2_ball, radius)
    f = jaxgd.fit_many(lambda p, a: a @ p, a, y, np.zeros(3), prox=ball, **options)
    assert f.success.all()
    assert_allclose(np.median(f.stderr, axis=0), np.std(f.params, axis=0), rtol=0.05)


@both_precisions
@pytest.mark.parametrize("groups", [4, 40])
def test_effects_that_add_up_to_zero_have_the_errors_of_a_one_way_anova(groups, dtype):
    def centre(p):
        return p | {"effect": p["effect"] - p["effect"].mean()}

    def model(p, group):
        return p["mean"] + p["effect"][group]

    group = np.repeat(np.arange(groups), 5)
    y = np.random.default_rng(0).normal(3 + np.sin(group))
    start = {"mean": 0.0, "effect": np.zeros(groups), "unused": 1.0}
    f = fit(model, group, y, start, prox=projection(centre), dtype=dtype)
    variance = y.reshape(groups, 5).var(axis=1, ddof=1).mean()
    assert f.stderr["unused"] == np.inf
    assert f.dof == 4 * groups - 1
    variance *= 4 * groups / f.dof
    assert_allclose(f.stderr["mean"] ** 2, variance / len(y), rtol=1e-3)
    assert_allclose(f.stderr["effect"] ** 2, variance / 5 * (1 - 1 / groups), rtol=1e-3)
    assert np.isfinite(f.band(group)).all()


@both_precisions
def test_covariance_on_a_simplex_is_that_of_a_multinomial(dtype):
    counts = np.array([20.0, 50, 130, 0])

    def nll(p):
        return -jnp.sum(counts[:3] * jnp.log(p[:3]))

    simplex = projection(projections.projection_simplex)
    r = jaxgd.minimize(nll, np.full(4, 0.25), prox=simplex, dtype=dtype)
    c, p = jaxgd.covariance(nll, r, prox=simplex, dtype=dtype), counts[:3] / 200
    assert_allclose(c.cov[:3, :3], (np.diag(p) - np.outer(p, p)) / 200, rtol=2e-3)
    assert np.isnan(c.stderr[3])
    with pytest.raises(ValueError, match="pass it as prox"):
        jaxgd.covariance(nll, r)


def ridge_on_a_ball(radius, intercept=1.0):
    """The errors of a fit, of its likelihood, and the fit's degrees of freedom."""

    def model(p, a):
        return a @ p["w"] + p["b"]

    def nll(p):
        return jnp.sum(jnp.square((model(p, a) - y) / 0.5)) / 2

    rng = np.random.default_rng(0)
    a = rng.normal(size=(100, 3))
    a -= a.mean(axis=0)
    y = rng.normal(a @ [0.5, 0.3, -0.4], 0.5) + intercept
    ball = projection(lambda p: p | {"w": projections.projection_l2_ball(p["w"], radius)})
    start = {"w": np.zeros(3), "b": intercept}
    f = fit(model, a, y, start, sigma=0.5, absolute_sigma=True, prox=ball)
    c = jaxgd.covariance(nll, jaxgd.minimize(nll, start, prox=ball), prox=ball)
    return f.stderr["w"], c.stderr["w"], f.dof


def test_errors_on_a_ball_do_not_depend_on_a_large_intercept():
    for large, small in zip(ridge_on_a_ball(0.2, 1e6), ridge_on_a_ball(0.2)):
        assert_allclose(large, small, rtol=0.01)


def test_derivative_of_the_errors_by_the_radius():
    def errors(radius):
        return jnp.stack(ridge_on_a_ball(radius)[:2])

    with jax.enable_x64():
        assert_allclose(jax.jacrev(errors)(0.2), (errors(0.201) - errors(0.199)) / 0.002, rtol=1e-3)


@pytest.mark.parametrize("side", [-1, 1])
def test_errors_beside_a_parameter_that_l1_holds_on_a_bound_of_zero(side):
    rng = np.random.default_rng(0)
    a = rng.normal(rng.normal(size=(50, 1)), 0.15, (50, 2))
    y = rng.normal(2 * a[:, 0], 0.3)
    bounds = np.sort([[-np.inf, 0], [np.inf, side * np.inf]], axis=0)
    prox = jaxgd.prox.l1([0, 2])
    f = fit(lambda p, a: a @ p, a * [1, -side], y, [0, 0], bounds=tuple(bounds), prox=prox)
    assert_allclose(f.stderr, [np.sqrt(f.chi2 / f.dof / np.sum(a[:, 0] ** 2)), np.nan])


def test_covariance_of_a_direction_comes_from_the_curve_of_the_sphere():
    def errors(total):
        def nll(direction):
            return -direction @ total

        ball = projection(projections.projection_l2_ball)
        return jaxgd.covariance(nll, jaxgd.minimize(nll, jnp.zeros(3), prox=ball), prox=ball).cov

    mean = np.array([2, 1, 2]) / 3
    expected = (np.eye(3) - np.outer(mean, mean)) / 400  # von Mises and Fisher's
    assert_allclose(jax.jit(errors)(400 * mean), expected, rtol=0.02)


def test_a_far_wall_leaves_the_errors_of_small_units_alone():
    def decay(p, t):
        return p[0] * jnp.exp(-p[1] * t) + p[2]

    t, start = np.linspace(0, 10, 60), [8e5, 0.5, 2e5]
    y = np.random.default_rng(0).normal(1e6 * np.exp(-0.7 * t) + 1e5, 1e4)
    positive = projection(projections.projection_non_negative)
    f, free = fit(decay, t, y, start, prox=positive), fit(decay, t, y, start)
    assert_allclose(f.stderr, free.stderr, rtol=1e-4)


def test_a_wall_is_found_in_large_units():
    def decay(p, t):
        return p[0] * jnp.exp(-p[1] * t)

    t, upper = np.linspace(0, 1000, 60), np.array([0.99e7, 1])
    y = np.random.default_rng(0).normal(1e7 * np.exp(-t / 300), 1e5)
    f = fit(
        decay, t, y, [9e6, 0.003], prox=projection(projections.projection_box, 0 * upper, upper)
    )
    bounded = fit(decay, t, y, [9e6, 0.003], bounds=(0, upper))
    assert f.at_bound.tolist() == [True, False]
    assert_allclose(f.stderr, bounded.stderr, rtol=1e-4)


def test_covariance_refuses_what_is_not_a_prox():
    with pytest.raises(TypeError, match="prox must come from"):
        jaxgd.covariance(jnp.cosh, jaxgd.minimize(jnp.cosh, 1.0), prox=abs)
