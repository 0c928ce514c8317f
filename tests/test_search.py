"""Global searches and the sweep of learning rates."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import swarm
from numpy.testing import assert_allclose
from problems import wavy

import jaxgd
from jaxgd import multistart, particle_swarm


@pytest.mark.parametrize(
    ("options", "unit", "scale"),
    [({}, 1.0, 1.0), ({}, 1e-9, 1e12), ({"method": jaxgd.GD(0.05), "tol": 1e-3}, 1.0, 1.0)],
)
def test_every_minimum_of_the_wavy_curve(options, unit, scale):
    grid = np.linspace(-2.7, 7.5, 200_001)
    values = np.pad(np.sin(grid) + np.sin(10 * grid / 3), 1, constant_values=np.inf)
    dips = np.flatnonzero((values[1:-1] < values[:-2]) & (values[1:-1] < values[2:]))
    m = multistart(
        lambda x: scale * wavy(x / unit), 200, bounds=(-2.7 * unit, 7.5 * unit), **options
    )
    assert_allclose(m.x / unit, 5.146, atol=1e-3)
    assert_allclose(m.minima.x / unit, grid[dips[np.argsort(values[1:-1][dips])]], atol=1e-3)
    assert pickle.loads(pickle.dumps(m)).minima.count.sum() == 200


def test_equal_minima_stay_apart_and_saddles_are_left_out():
    starts = {"a": np.array([0.0, 0.5, -0.5, 2, 0]), "b": np.array([1.0, 1, -1, 3, 0])}
    m = multistart(
        lambda p: (p["a"] ** 2 - 1) ** 2 + p["b"] ** 2, starts, method=jaxgd.GD(0.02), tol=1e-9
    )
    assert_allclose(np.sort(m.minima.x["a"]), [-1, 1])
    assert m.minima.basin[[0, 4]].tolist() == [-1, -1]


@pytest.mark.parametrize("options", [{"method": "newton"}, {"tol": 1e-3}])
def test_a_minimum_beside_a_lower_one_is_no_saddle(options):
    starts = np.random.default_rng(0).uniform(-5, 5, (400, 2))
    m = multistart(lambda x: jnp.sum(x**2 - 10 * jnp.cos(2 * np.pi * x)), starts, **options)
    assert len(m.minima.fun) == len(np.unique(np.round(m.runs.x[m.runs.success]) + 0.0, axis=0))


def test_thousands_of_minima():
    m = multistart(
        lambda x: -jnp.sum(jnp.cos(2 * np.pi * x)), 20_000, bounds=(-20.2, np.full(2, 20.2))
    )
    assert len(m.minima.fun) == len(np.unique(np.round(m.runs.x[m.runs.success]) + 0.0, axis=0))


def test_collapsed_runs_do_not_win():
    rng = np.random.default_rng(0)
    data = np.r_[rng.normal(-2, 1, 15), rng.normal(2, 1, 15)]

    def nll(p):
        densities = jax.scipy.stats.norm.logpdf(data[:, None], p[:2], jnp.exp(p[2:]))
        return -jnp.sum(jax.nn.logsumexp(densities, axis=1))

    starts = np.c_[rng.choice(data, (500, 2)), rng.uniform(-6, 1, (500, 2))]
    m = multistart(nll, starts)
    assert m.success
    assert np.nanmin(m.runs.fun) < m.fun == m.runs.fun[m.runs.success].min()
    assert m.x[2:].min() > -8
    assert np.abs(m.grad).max() < 1e-3


def test_multistart_under_jit_and_vmap():
    def search(shift, key):
        return multistart(lambda x: wavy(x - shift), 32, bounds=(2.7, 7.5), key=key)

    keys = jax.random.split(jax.random.key(0))
    assert_allclose(jax.vmap(search)(jnp.array([0, 0.2]), keys).x, [5.146, 5.346], atol=2e-3)
    assert_allclose(jax.jit(search)(0.0, keys[0]).minima.x[:3], [5.146, 3.387, 7.0], atol=2e-3)


@pytest.mark.parametrize("name", ["Rastrigin", "Ackley", "rotated Levy"])
def test_swarm_finds_the_global_minimum(name):
    assert swarm.score(swarm.searches(name)["particle_swarm"], name, 5, seeds=4)[0] == 4


def test_swarm_copes_with_nan_and_useless_gradients():
    def stairs(x):
        return jnp.where(x[0] < 0, jnp.nan, jnp.sum(jnp.floor(4 * jnp.abs(x - 2))))

    def opaque(x):
        return jax.pure_callback(
            lambda x: np.sum((x - 2) ** 2, axis=-1), x[0], x, vmap_method="expand_dims"
        )

    for fun in (stairs, opaque):
        r = particle_swarm(fun, (jnp.full(3, -5.0), 5))
        assert r.success
        assert_allclose(r.x, 2, atol=0.25)
    with pytest.warns(jaxgd.ConvergenceWarning, match="NaN"):
        assert not particle_swarm(lambda x: x * jnp.nan, (0, 1)).success


def test_swarm_under_jit_vmap_and_grad():
    def best(shift):
        return particle_swarm(lambda p: wavy(p["x"] - shift), ({"x": -2.7}, {"x": 7.5})).x["x"]

    x, slope = jax.jit(jax.vmap(jax.value_and_grad(best)))(jnp.array([0, 0.2]))
    assert_allclose([x, slope], [[5.146, 5.346], [1, 1]], atol=2e-3)


@pytest.mark.parametrize("scale", [1e-9, 1.0])
def test_sweep_matches_the_theory_of_a_quadratic(scale):
    s = jaxgd.sweep_learning_rate(lambda x: scale * (1 + x[0] ** 2 / 2 + x[1] ** 2), [1, 1])
    rates = s.rates * scale
    assert 0.45 < s.best * scale < 0.9  # the optimum is 2 / (1 + 2)
    assert set(s.verdicts[rates < 0.05]) == {"crawls"}
    assert set(s.verdicts[rates > 1.1]) == {"diverges"}
    assert "converges" in repr(s)


def test_best_rate_among_those_that_only_just_converge():
    assert jaxgd.sweep_learning_rate(lambda x: x**2, 1.0, rates=[0.1, 0.2, 0.15]).best == 0.2


def test_swarm_without_polish_settles_at_a_minimum_of_zero():
    r = particle_swarm(lambda z: (z - 1) ** 2, (0, 3), polish=False)
    assert r.success
    assert_allclose(r.x, 1, atol=1e-5)


def test_multistart_with_a_penalty():
    m = multistart(lambda x: (x**2 - 4) ** 2, [1.0, -1.0], prox=jaxgd.prox.l1(0.1))
    assert_allclose(np.abs(m.minima.x), [np.roots([4, 0, -16, 0.1]).max()] * 2, rtol=1e-6)


def test_mirror_images_with_a_valley_between_stay_apart():
    m = multistart(
        lambda x: jnp.sum(x**2 - 10 * jnp.cos(2 * np.pi * x)), 5000, bounds=([-5] * 2, 5)
    )
    assert len(m.minima.fun) == len(np.unique(np.round(m.runs.x) + 0.0, axis=0))
    assert_allclose(m.minima.x[m.minima.basin], m.runs.x, atol=1e-6)


@pytest.mark.parametrize(
    ("fun", "minima"),
    [
        (lambda p: (p["a"] ** 2 - 1) ** 2 + 9 * p["b"] ** 2, [-1, 1]),
        (lambda p: jnp.cosh(p["a"] - 0.3) + (p["b"] - 1) ** 2, [0.3]),
    ],
)
def test_minima_with_a_fixed_variable(fun, minima):
    m = multistart(fun, {"a": np.linspace(-2, 2, 50), "b": np.full(50, 0.5)}, fixed=["b"])
    assert_allclose(np.sort(m.minima.x["a"]), minima, atol=1e-7)


T = np.linspace(0.1, 2.1, 30)


@pytest.mark.parametrize(
    ("fun", "start", "lowest"),
    [
        (lambda x: -jnp.exp(-(x**2)), 1.0, -1),
        (lambda p: jnp.mean((p[0] * jnp.exp(-p[1] * T) - 2 * np.exp(-3 * T)) ** 2), [1, 1], 0),
        (lambda p: jnp.mean((jax.nn.relu(p[0] * T + p[1]) - T) ** 2), [2, 2], 0),
        (lambda x: jnp.log(jnp.cosh(x - 10)), 0.0, 0),
        (lambda x: jnp.sqrt(1 + (x - 100) ** 2), 0.0, 1),
    ],
)
def test_sweep_over_plateaus_and_straight_slopes(fun, start, lowest):
    s = jaxgd.sweep_learning_rate(fun, start)
    assert_allclose(s.runs.fun[s.rates == s.best], lowest, atol=1e-4)


def test_a_leap_uphill_onto_a_plateau_has_diverged():
    with pytest.warns(jaxgd.ConvergenceWarning, match="Diverged"):
        assert not jaxgd.minimize(lambda x: -jnp.exp(-(x**2)), 1.0, method=jaxgd.GD(50)).success


def test_no_rate_is_best_if_none_descends():
    s = jaxgd.sweep_learning_rate(lambda x: (x - 1) ** 2, 0.0, rates=[5, 50])
    assert np.isnan(s.best)
    assert "no rate descends" in repr(s)


@pytest.mark.parametrize("fun", [jnp.log, lambda x: -1 / x])
def test_a_swarm_that_gathers_at_a_pole_has_not_converged(fun):
    with pytest.warns(jaxgd.ConvergenceWarning):
        m = jaxgd.particle_swarm(fun, (0, 1))
    assert not m.success


@pytest.mark.parametrize("weight", [0, 0.8])
def test_minima_on_bounds_behind_a_narrow_hill(weight):
    def fun(x):
        return jnp.sum(jnp.cos(2 * x) + (0.8 - weight) * x)

    prox = jaxgd.prox.l1(weight) if weight else None
    m = jaxgd.multistart(fun, 256, bounds=(np.full(2, 0.1), np.full(2, 3)), prox=prox)
    ends = 0.1, (np.pi - np.arcsin(0.4)) / 2
    assert_allclose(
        sorted(m.minima.x.round(6).tolist()), [[a, b] for a in ends for b in ends], 1e-5
    )


def test_jax_scalars_as_bounds_under_jit():
    bounds = jnp.array(-5.0), jnp.array(5.0)
    best = jax.jit(lambda s: jaxgd.multistart(lambda x: (x - s) ** 2, 8, bounds=bounds).x)
    assert_allclose(best(0.5), 0.5)


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-3), ("float64", 1e-7)])
def test_minima_where_the_objective_cancels_to_zero(dtype, tol):
    starts = np.random.default_rng(0).uniform(-5, 5, (300, 2)).astype(dtype)
    m = multistart(lambda x: jnp.sum(1 - jnp.cos(x)), starts, tol=tol)
    periods = np.round(m.runs.x / (2 * np.pi)).astype(int)
    assert sorted(m.minima.count) == sorted(np.unique(periods, axis=0, return_counts=True)[1])
