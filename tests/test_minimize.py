"""Inputs of the kinds that break other minimisers."""

import _thread
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from problems import rosenbrock, wavy

import jaxgd
from jaxgd import GD, ConvergenceWarning, Status
from jaxgd._methods.base import Proposal
from jaxgd._pytree import record

SEARCHING = ["gd", "bfgs", "lbfgs", "newton"]


@pytest.mark.parametrize(
    ("rate", "momentum", "nesterov"),
    [(0.05, 0, False), (0.02, 0.7, False), (0.02, 0.7, True), (lambda k: 0.05 / (1 + k), 0, False)],
)
def test_fixed_rate_matches_a_numpy_loop(rate, momentum, nesterov):
    x, velocity, path = -1.3, 0.0, [-1.3]
    for k in range(100):
        grad = np.cos(x) + 10 / 3 * np.cos(10 * x / 3)
        velocity = grad + momentum * velocity
        x -= (rate(k) if callable(rate) else rate) * (
            grad + momentum * velocity if nesterov else velocity
        )
        path.append(x)
    r = jaxgd.minimize(
        wavy, -1.3, method=GD(rate, momentum, nesterov), tol=0, max_steps=100, history=True
    )
    assert_allclose(r.history.x, path, rtol=1e-7 if callable(rate) else 1e-13)


def test_value_of_zero_at_the_start_is_not_convergence():
    assert_allclose(jaxgd.minimize(lambda y: y @ y - 2, [1, 1]).x, 0, atol=1e-9)


@pytest.mark.parametrize("method", [None, GD(0.1)])
def test_nan_everywhere_fails(method):
    with pytest.warns(ConvergenceWarning, match="NaN"):
        assert jaxgd.minimize(lambda x: x * jnp.nan, 1.0, method=method).status == Status.NON_FINITE


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_step_is_not_success(dtype):
    with pytest.warns(ConvergenceWarning, match="crawl"):
        r = jaxgd.minimize(lambda x: (x - 1) ** 2, 0.0, method=optax.sgd(1e-9), dtype=dtype)
    assert not r.success


def test_fixed_rate_failures_get_their_own_advice():
    assert "oscillate" in jaxgd.minimize(lambda x: x**2, 1.0, method=GD(1.0), max_steps=50).message
    with pytest.warns(ConvergenceWarning, match="Diverged"):
        r = jaxgd.minimize(lambda x: x**2, 1.0, method=GD(2.0))
    assert np.isfinite([r.x, r.fun]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", SEARCHING)
def test_scale_of_the_objective_does_not_matter(method, dtype):
    for c in (1e-12, 1e-6, 1.0, 1e6, 1e12):
        r = jaxgd.minimize(
            lambda x, c: c * jnp.sum((x - 1) ** 2), [0, 0], (c,), method=method, dtype=dtype
        )
        assert r.success
        assert_allclose(r.x, 1, atol=1e-5)
        r = jaxgd.minimize(
            lambda x, c: c * rosenbrock(x), [-1.2, 1], (c,), method=method, dtype=dtype
        )
        assert r.success
        assert_allclose(r.x, 1, atol=5e-3 if dtype == "float32" else 1e-7)


@pytest.mark.parametrize("method", SEARCHING)
@pytest.mark.parametrize("fun", [lambda x: -x, lambda x: -jnp.log(1 + x**2)])
def test_no_minimum_is_not_success(fun, method):
    with pytest.warns(ConvergenceWarning):
        assert not jaxgd.minimize(fun, 1.0, method=method).success


@pytest.mark.parametrize("method", ["bfgs", "lbfgs"])
def test_the_overflow_of_a_square_is_not_a_minimum(method):
    def solve(start):
        return jaxgd.minimize(
            lambda x: jnp.sum((x[1:] - 1) ** 2) - jnp.log1p(x[0] ** 2), start, method=method
        )

    starts = np.random.default_rng(0).normal(size=(12, 120)).astype("float32")
    assert np.all(jaxgd.batch(solve)(starts).status == jaxgd.Status.DIVERGED)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", [None, "lbfgs", "newton"])
def test_levelling_off_is_not_a_minimum(method, dtype):
    def logistic(w, margins):
        return jnp.sum(jax.nn.softplus(-margins @ w))

    options = {"method": method, "dtype": dtype}
    separable = np.array([[1.0, 1], [1, 2], [2, -1], [1, 0]])
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        jaxgd.minimize(logistic, [1, 0.5], (separable,), **options)
    assert jaxgd.minimize(
        logistic, [1, 0.5], (separable * [[1], [-1], [1], [-1]],), **options
    ).success
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        jaxgd.minimize(lambda x: jnp.exp(-x), 1.0, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", [None, "lbfgs", "newton"])
def test_flat_minima_are_minima(method, dtype):
    def bowl(x, constant, power):
        return constant + jnp.sum(jnp.abs(x - 1) ** power)

    for args in itertools.product([0.0, 1.0, 100.0], [4.0, 6.0, 10.0]):
        r = jaxgd.minimize(bowl, [-1.2, 0.3], args, method=method, dtype=dtype)
        assert r.success
        assert r.fun == pytest.approx(args[0], abs=1e-5)


@pytest.mark.parametrize("method", [None, "lbfgs"])
def test_first_step_is_not_lost_on_a_plateau(method):
    def dip(x, width):
        return x[0] / width * jnp.exp(-x @ x / width**2)

    for width, bound in itertools.product([1.0, 0.01], [10.0, 1e3, 1e100]):
        r = jaxgd.minimize(dip, np.zeros(2), (width,), bounds=(-bound, bound), method=method)
        assert_allclose(r.x / width, [-(0.5**0.5), 0], atol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", [None, "newton"])
def test_long_slopes_that_do_end_are_minima(method, dtype):
    options = {"method": method, "dtype": dtype}
    assert_allclose(jaxgd.minimize(lambda x: jnp.cosh(x - 1), 60.0, **options).x, 1, atol=1e-3)
    assert_allclose(jaxgd.minimize(lambda x: (x - 3) ** 8, 1.0, **options).x, 3, atol=1e-3)
    assert jaxgd.minimize(lambda x: jnp.exp(-x), 1.0, bounds=(0, 70), **options).x == 70


@pytest.mark.parametrize("method", SEARCHING)
def test_backs_off_from_nan(method):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(1000, 3)) * [1, 10, 30]
    labels = rng.random(1000) < scipy.special.expit(a @ [1, -0.1, 0.02])

    def naive(w):
        p = 1 / (1 + jnp.exp(-a @ w))
        return -jnp.sum(labels * jnp.log(p) + ~labels * jnp.log(1 - p))

    root = scipy.optimize.root(lambda w: a.T @ (scipy.special.expit(a @ w) - labels), np.zeros(3))
    r = jaxgd.minimize(naive, np.zeros(3), method=method)
    assert r.success
    assert_allclose(r.x, root.x, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "n"), [(None, 2), (None, 40), (None, 300), ("newton", 2), ("newton", 300)]
)
def test_leaves_a_saddle(method, n):
    r = jaxgd.minimize(lambda x: x[1:] @ x[1:] + (x[0] ** 2 - 1) ** 2, np.zeros(n), method=method)
    assert r.success
    assert r.fun < 1e-12


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("size", [2, 6, 60])
def test_factorises_a_matrix_from_zeros(size, dtype):
    target = np.random.default_rng(0).normal(size=(size, size)).astype(dtype)
    start = [np.zeros((size, 1), dtype)] * 2
    r = jaxgd.minimize(lambda p: jnp.sum((p[0] @ p[1].T - target) ** 2), start)
    assert r.success
    assert_allclose(r.fun, np.sum(np.linalg.svd(target)[1][1:] ** 2), rtol=1e-4)


def test_finds_one_weak_saddle_or_valley_among_many_steep_directions():
    rng, n = np.random.default_rng(0), 30
    rotations = np.linalg.qr(rng.normal(size=(20, n, n)))[0]
    starts = rng.uniform(-1, 1, (20, n)) * (np.arange(n) > 0)

    def soft_coordinate(rotation, start, weights):
        def fun(x):
            z = rotation @ x
            steep = np.geomspace(1, 30, n - 1) @ (z[1:] - 1) ** 2
            return steep + weights[0] * (z[0] ** 2 - 1) ** 2 + weights[1] * (z[0] - 1) ** 2

        return rotation[0] @ jaxgd.minimize(fun, start @ rotation).x

    for weights in np.diag([1e-3, 1e-7]):
        ends = jaxgd.batch(soft_coordinate, (0, 0, None))(rotations, starts, weights)
        assert_allclose(np.abs(ends), 1, atol=1e-4)


def test_checking_a_minimum_takes_few_evaluations_beside_its_variables():
    r = jaxgd.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), np.linspace(0, 2, 100))
    assert r.success
    assert r.nfev < 40


@pytest.mark.parametrize("method", SEARCHING)
def test_inflection_is_not_a_minimum(method):
    assert_allclose(jaxgd.minimize(lambda x: x**4 / 4 - x**3 / 3, -0.7, method=method).x, 1)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("n", [1, 3, 12, 120])
def test_stationary_point_with_no_curvature_is_not_a_minimum(n, dtype):
    def lowest(start, constant, weights):
        def bend(x):
            return weights[0] * (x**3 + x**4) + weights[1] * (x**6 - x**4)

        r = jaxgd.minimize(lambda x: constant + bend(x[0]) + x[1:] @ x[1:], start)
        return r.success, bend(r.x[0])

    starts = np.random.default_rng(0).uniform(0.2, 2, (10, n)).astype(dtype)
    starts[5:, 0] = 0
    for weights, least in (([1, 0], -27 / 256), ([0, 1], -4 / 27)):
        for constant in np.array([0, 1], dtype):
            solve = jaxgd.batch(lowest, (0, None, None))
            success, values = solve(starts, constant, np.array(weights, dtype))
            assert success.all()
            assert_allclose(values, least, rtol=1e-4)


@pytest.mark.parametrize(
    ("fun", "start"),
    [
        (lambda x: x**3, 0),
        (lambda x: -(x**4), 0),
        (lambda x: x[0] ** 3 + x[1] ** 2, [1, 1]),
        (lambda x: x[0] ** 3 - 3 * x[0] * x[1] ** 2, [0, 0]),
    ],
)
def test_endless_fall_beyond_an_inflection_soon_diverges(fun, start):
    with pytest.warns(jaxgd.ConvergenceWarning):
        r = jaxgd.minimize(fun, start)
    assert r.status == jaxgd.Status.DIVERGED
    assert r.nfev < 1000


def test_product_of_three_leaves_zero():
    assert jaxgd.minimize(lambda x: (jnp.prod(x) - 1) ** 2, np.zeros(3)).fun < 1e-20


def test_gradient_descent_does_not_pass_off_a_variable_that_it_cannot_move():
    def solve(start):
        return jaxgd.minimize(lambda x: 1 + jnp.sum((x / units - 1) ** 2), start, method="gd")

    units = np.float32([1e-3, 1, 1e3])
    r = jax.vmap(solve)(units * np.random.default_rng(0).normal(size=(8, 3)).astype("float32"))
    assert not (r.success & (r.fun > 1.001)).any()


def test_values_near_the_end_of_the_range_are_no_divergence():
    r = jaxgd.minimize(lambda x: 1e37 * (jnp.sum((x - 1) ** 2) - 1), np.float32([0.5, 0.7]))
    assert r.success


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_identical_components_come_apart(dtype):
    target = np.random.default_rng(0).normal(size=(40, 40)).astype(dtype)
    start = [np.full((40, 2), 0.1, dtype)] * 2
    r = jaxgd.minimize(lambda p: jnp.sum((p[0] @ p[1].T - target) ** 2), start)
    assert r.success
    assert_allclose(r.fun, np.sum(np.linalg.svd(target)[1][2:] ** 2), rtol=1e-4)


@pytest.mark.parametrize(("dtype", "share"), [("float64", 1), ("float32", 0.95)])
def test_mixture_from_identical_components_finds_both(dtype, share):
    def means(data, start):
        def loss(p):
            each = jax.scipy.stats.norm.logpdf(data[:, None], p[:2], jnp.exp(p[2:]))
            return -jax.nn.logsumexp(each, axis=1).mean()

        return jaxgd.minimize(loss, start).x[:2].sort()

    rng = np.random.default_rng(0)
    data = rng.normal(np.repeat([-2, 2], 100), 0.8, (200, 200)).astype(dtype)
    starts = np.repeat(rng.uniform(-1, 1, (200, 2)), 2, axis=1).astype(dtype)
    errors = np.abs(np.asarray(jaxgd.batch(means)(data, starts)) - [-2, 2])
    assert np.mean(errors.max(axis=1) < 0.4) >= share


@pytest.mark.parametrize("method", [None, "lbfgs", "newton"])
def test_large_constant_does_not_end_a_float32_run(method):
    r = jaxgd.minimize(lambda x: 1e5 + rosenbrock(x), jnp.array([-1.2, 1]), method=method)
    assert r.success
    assert_allclose(r.x, 1, atol=0.01)


def test_unused_argument():
    assert_allclose(jaxgd.minimize(lambda x, a, b: (x - a) ** 2, 0.0, (2.0, np.ones(3))).x, 2)


def test_finds_a_flat_valley_behind_a_steep_one():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    r = jaxgd.minimize(
        lambda x: 5 + np.logspace(-2, 10, 4) @ (rotation @ (x - 3)) ** 2, np.zeros(4)
    )
    assert r.success
    assert_allclose(r.x, 3, atol=1e-4)


@pytest.mark.parametrize("method", [None, "newton"])
def test_many_variables(method):
    r = jaxgd.minimize(rosenbrock, np.full(300, 1.3), method=method)
    assert r.success
    assert r.method == ("Newton" if method else "L-BFGS")
    assert_allclose(r.x, 1, atol=1e-7)


@pytest.mark.parametrize("method", SEARCHING)
def test_wrong_gradient_stalls(method):
    for x0 in np.linspace(0.3, 5, 12):
        with pytest.warns(ConvergenceWarning, match="Stalled"):
            jaxgd.minimize(lambda x: jax.lax.stop_gradient(2 * x**2) - x**2, x0, method=method)


def test_trials_that_are_all_rejected_do_not_go_on_for_ever():
    @record
    class Refusing(jaxgd.BFGS):
        def accepts(self, task, state, step, scales):
            return jnp.bool_(False)

        def propose(self, task, state, outcome):
            state, proposal = super().propose(task, state, outcome)
            return state, Proposal(proposal.x, proposal.nearness.provided(False), jnp.bool_(False))

    with pytest.warns(ConvergenceWarning):
        r = jaxgd.minimize(rosenbrock, [-1.2, 1], method=Refusing())
    assert r.nit == 0
    assert r.nfev < 20_000


def test_objective_with_only_a_first_derivative():
    @jax.custom_vjp
    def fun(x):
        return jax.pure_callback(scipy.optimize.rosen, jax.ShapeDtypeStruct((), x.dtype), x)

    def backward(x, cotangent):
        return (cotangent * jax.pure_callback(scipy.optimize.rosen_der, x, x),)

    fun.defvjp(lambda x: (fun(x), x), backward)
    assert_allclose(jaxgd.minimize(fun, jnp.array([-1.2, 1])).x, 1, atol=1e-3)


def test_objective_with_a_while_loop():
    def fun(x):
        doubled = jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, 2 * c[1]), (0, x))[1]
        return (doubled - 4) ** 2

    assert_allclose(jaxgd.minimize(fun, 3.0).x, 0.5)


@pytest.mark.parametrize("method", SEARCHING)
def test_bound_cases(method):
    r = jaxgd.minimize(lambda p: -p[0], [1, 0], bounds=(-1, 1), method=method)
    assert r.success
    assert r.x.tolist() == [1, 0]
    r = jaxgd.minimize(lambda x: x - jnp.log(x), 10.0, bounds=(1e-3, 10), method=method)
    assert_allclose(r.x, 1, rtol=1e-7)
    r = jaxgd.minimize(jnp.sqrt, 0.5, bounds=(0, 1), method=method)
    assert (r.x, r.success) == (0, True)


@pytest.mark.parametrize("method", SEARCHING)
def test_random_bounded_quadratics_match_scipy(method):
    rng = np.random.default_rng(1)
    for _ in range(20):
        a, b = rng.normal(size=(15, 12)) * rng.uniform(0.3, 3, 12), rng.normal(size=15) * 3
        r = jaxgd.minimize(
            lambda x, a, b: jnp.sum((a @ x - b) ** 2),
            np.zeros(12),
            (a, b),
            bounds=(-0.5, 1),
            method=method,
        )
        assert r.success
        assert_allclose(r.x, scipy.optimize.lsq_linear(a, b, (-0.5, 1), "bvls").x, atol=2e-5)


@pytest.mark.parametrize(
    "bounds",
    [
        [(-5, 5), (-5, 5)],
        ([-5, -5], [5, 5]),
        [(None, 5), (-5, 4)],
        scipy.optimize.Bounds(-5, 5),
        (np.array([-5, -5]), np.array([5, 6])),
    ],
)
def test_spellings_of_bounds(bounds):
    assert jaxgd.minimize(lambda x: x[1] - x[0], [0, 0], bounds=bounds).x.tolist() == [5, -5]


def test_trees_keep_what_is_not_a_parameter():
    start = {"top": 100, "v": [0, 0], "held": 7, "index": np.array([1, 0]), "f": jnp.square}

    def fun(p):
        return p["f"](p["top"] - p["held"]) + jnp.sum((p["v"][p["index"]] - jnp.array([1, 2])) ** 2)

    r = jaxgd.minimize(fun, start, bounds=(None, {"v": [1.5, None]}), fixed=["held"])
    assert_allclose([r.x["top"], r.x["held"], *r.x["v"]], [7, 7, 1.5, 1], atol=1e-8)
    assert r.x["f"] is jnp.square
    assert r.x["index"].tolist() == [1, 0]


def test_callback_sees_each_step_and_can_stop():
    seen = []
    with pytest.warns(ConvergenceWarning, match="Stopped"):
        r = jaxgd.minimize(rosenbrock, [-1.2, 1], callback=lambda r: seen.append(r) or r.nit == 5)
    assert [s.nit for s in seen] == [1, 2, 3, 4, 5]
    assert (r.status, r.fun) == (Status.STOPPED, seen[-1].fun)


def test_progress_shows_a_bar_and_changes_nothing(capsys):
    r = jaxgd.minimize(rosenbrock, [-1.2, 1], progress=True)
    assert "step" in capsys.readouterr().err
    assert_allclose(r.x, jaxgd.minimize(rosenbrock, [-1.2, 1]).x)


@pytest.mark.usefixtures("keyboard")
def test_ctrl_c_keeps_the_work():
    def interrupt(r):
        if r.nit == 3:
            _thread.interrupt_main()

    with pytest.warns(ConvergenceWarning, match="Ctrl-C"):
        r = jaxgd.minimize(
            rosenbrock, [-1.2, 1], method=GD(1e-4), max_steps=10**4, callback=interrupt
        )
    assert r.nit == 3
    assert r.fun < 24.2


def test_own_max_steps_does_not_warn():
    with warnings.catch_warnings(action="error"):
        r = jaxgd.minimize(rosenbrock, [-1.2, 1], max_steps=2)
    assert (r.status, r.nit) == (Status.MAX_STEPS, 2)
    assert "max_steps" in repr(r)


@pytest.mark.parametrize("n", [4, 15, 120])
def test_unused_variable_keeps_its_start(n):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20, 500, n)) * (np.arange(n) != 3)
    labels = np.sign(features[..., 0] + rng.logistic(size=(20, 500)))

    def solve(x, y):
        return jaxgd.minimize(lambda w: jnp.mean(jnp.logaddexp(0, -y * (x @ w))), jnp.zeros(n))

    r = jaxgd.batch(solve)(features, labels)
    assert r.success.all()
    assert not r.x[:, 3].any()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("size", "scale"), [(1, 1), (7, 1), (60, 1), (60, 1e-3)])
def test_non_negative_factors_leave_a_start_of_zeros(size, scale, dtype):
    target = (scale * np.outer(*np.random.default_rng(0).uniform(1, 2, (2, size)))).astype(dtype)
    start = np.zeros((2, size), dtype)
    r = jaxgd.minimize(lambda p: jnp.sum((jnp.outer(*p) - target) ** 2), start, bounds=(0, None))
    assert r.success
    assert_allclose(np.outer(*r.x), target, rtol=1e-3)


def test_one_variable_held_on_a_hill_at_its_bound():
    def solve(index):
        on_hill = jnp.arange(102) == index
        return jaxgd.minimize(
            lambda x: jnp.sum((jnp.where(on_hill, x**2, x) - 1) ** 2), jnp.zeros(102), bounds=(0, 2)
        ).x

    assert_allclose(jaxgd.batch(solve)(np.arange(10)), 1, atol=1e-6)


def test_float32_network_learns_from_zeros():
    t, zeros = np.linspace(-2, 2, 40, dtype="f4"), jnp.zeros(40)

    def error(p):
        return jnp.mean((jnp.tanh(t[:, None] * p[0] + p[1]) @ p[2] + p[3] - np.sin(t + 0.5)) ** 2)

    assert jaxgd.minimize(error, (zeros, zeros, zeros, zeros[0]), max_steps=300).fun < 1e-3


def test_float32_saddle_under_a_constant():
    rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(50, 12, 12)))[0]
    hessians = (rotations * np.r_[-1, np.logspace(0, 2, 11)] @ rotations.mT).astype("f4")

    def lowest(h):
        return jaxgd.minimize(lambda x: x @ h @ x / 2 + jnp.sum(x**4) / 10 + 10, jnp.zeros(12)).fun

    assert np.all(jaxgd.batch(lowest)(hessians) < 9.9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_many_variables_from_the_exact_answer(dtype):
    s = np.logspace(-1, 1, 101, dtype=dtype)
    assert jaxgd.minimize(lambda w: jnp.sum((s * w - 1) ** 2), 1 / s).success


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_start_at_an_exact_fit_with_zeros_in_it(dtype):
    def solve(a, b, start):
        return jaxgd.minimize(lambda x: jnp.sum((a @ x - b) ** 2), start).success

    rng = np.random.default_rng(0)
    a, exact = rng.normal(size=(50, 90, 30)), np.maximum(rng.normal(size=(50, 30, 1)), 0)
    data = a, (a @ exact)[..., 0], (np.linalg.pinv(a) @ (a @ exact))[..., 0]
    assert jaxgd.batch(solve)(*(array.astype(dtype) for array in data)).all()


@pytest.mark.parametrize("method", [None, "lbfgs"])
def test_objective_that_is_infinite_on_its_bound(method):
    def solve(counts):
        def likelihood(rates):
            return jnp.sum(rates - counts * jnp.log(rates))

        return jaxgd.minimize(likelihood, np.ones(3), bounds=(0, None), method=method)

    counts = 10 ** np.random.default_rng(0).uniform(-5, 1, (100, 3))
    r = jaxgd.batch(solve)(counts)
    assert r.nfev.max() < 500
    assert_allclose(r.x, counts, rtol=0.01)


def test_newton_soon_crosses_a_plateau():
    r = jaxgd.minimize(lambda x: -jnp.exp(-jnp.sum((x - 1) ** 2)), [13, 17], method="newton")
    assert r.nfev < 30
    assert_allclose(r.x, 1)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_newton_with_every_step_blocked_does_not_succeed(dtype):
    def blocked(x):
        return jnp.sum((x - 1) ** 2) + jnp.where(x[0] > 0, jnp.nan, 0)

    with pytest.warns(ConvergenceWarning):
        assert not jaxgd.minimize(blocked, np.zeros(2, dtype), method="newton").success


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_factorisation_from_ones_gets_past_rank_one(dtype):
    rng = np.random.default_rng(0)
    table = rng.normal(rng.random((30, 3)) @ rng.random((3, 20)), 0.01)
    r = jaxgd.minimize(
        lambda p, table: jnp.sum((p[0] @ p[1] - table) ** 2),
        (np.ones((30, 3)), np.ones((3, 20))),
        (table,),
        dtype=dtype,
    )
    assert r.success
    assert_allclose(r.fun, np.sum(np.linalg.svd(table)[1][3:] ** 2), rtol=1e-3)
