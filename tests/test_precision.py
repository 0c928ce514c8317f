"""The precision rule, and the cache that must neither recompile nor serve stale data."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from problems import rosenbrock

import jaxgd
from jaxgd._methods.lm import LevenbergMarquardt

TARGET = 1.0


def distance(x, target=1.0):
    return jnp.sum((x - target) ** 2)


@pytest.mark.parametrize(
    ("start", "args", "options", "dtype", "kind"),
    [
        ([0, 0], (), {}, "float64", np.ndarray),
        (np.zeros(2), (), {}, "float64", np.ndarray),
        (np.zeros(2, int), (), {}, "float64", np.ndarray),
        (np.zeros(2, "float32"), (), {}, "float32", jax.Array),
        (jnp.zeros(2), (np.ones(2),), {}, "float32", jax.Array),
        ([0, 0], (jnp.ones(2),), {}, "float32", jax.Array),
        (jnp.zeros(2), (), {"dtype": "float64"}, "float64", np.ndarray),
        (np.zeros(2), (), {"dtype": "float32"}, "float32", jax.Array),
    ],
)
def test_precision_follows_the_arrays(start, args, options, dtype, kind):
    r = jaxgd.minimize(distance, start, args, **options)
    assert isinstance(r.x, kind)
    assert r.x.dtype == dtype
    assert_allclose(r.x, 1, rtol=1e-5)


def test_tracer_in_a_closure_sets_the_precision():
    x = jax.jit(lambda t: jaxgd.minimize(lambda x: distance(x, t), np.zeros(2)).x)(3.0)
    assert x.dtype == "float32"
    assert_allclose(x, 3, rtol=1e-5)


def test_float32_rosenbrock():
    r = jaxgd.minimize(rosenbrock, jnp.array([-1.2, 1]))
    assert r.success
    assert_allclose(r.x, 1, atol=1e-4)


def test_float32_start_stays_float32_under_x64(x64):
    r = jaxgd.minimize(distance, jnp.zeros(2, "float32"), (jnp.ones(2, "float64"),))
    assert r.success
    assert r.x.dtype == "float32"


def test_float32_hidden_in_the_objective():
    r = jaxgd.minimize(lambda x: 3 + rosenbrock(x.astype("float32")), np.array([-1.2, 1]))
    assert r.success
    assert_allclose(r.x, 1, atol=2e-3)


def test_changed_global_gives_the_new_answer_without_compiling(compilations, monkeypatch):
    def fun(x):
        return (x - TARGET) ** 2

    assert_allclose(jaxgd.minimize(fun, 0.0).x, 1)
    compilations.clear()
    monkeypatch.setitem(globals(), "TARGET", 5.0)
    assert_allclose(jaxgd.minimize(fun, 0.0).x, 5)
    assert not compilations


def test_global_behind_a_subclass_of_int_or_an_annotation_is_seen(monkeypatch):
    class Mode(int):
        def target(self):
            return TARGET

    def annotated(x):
        class Spring:
            rest: TARGET

        return (x - Spring.__annotations__["rest"]) ** 2

    mode = Mode()
    funs = annotated, lambda x: (x - mode.target()) ** 2
    for target in (2.0, 3.0):
        monkeypatch.setitem(globals(), "TARGET", target)
        assert_allclose([jaxgd.minimize(fun, 0.0).x for fun in funs], target)


def test_data_changed_in_place_or_behind_an_object_is_seen():
    array, box, holder = np.ones(3), {"shift": [0.0]}, types.SimpleNamespace(shift=0.0)
    funs = (
        lambda x: distance(x, array.mean() + box["shift"][0]),
        lambda x: distance(x, holder.shift),
    )
    assert_allclose([jaxgd.minimize(fun, 9.0).x for fun in funs], [1, 0], atol=1e-9)
    array[:], holder.shift = 2, 7.0
    assert_allclose([jaxgd.minimize(fun, 9.0).x for fun in funs], [2, 7])
    box["shift"][0] = 1.0
    assert_allclose(jaxgd.minimize(funs[0], 9.0).x, 3)


def test_overwritten_buffer_is_not_served_to_a_later_call():
    def solve(data):
        return jaxgd.minimize(lambda x: distance(x, data), 0.0).x

    buffer = np.ones(3)
    solve(buffer)
    buffer[:] = 5
    assert_allclose(solve(np.ones(3)), 1)


def test_functions_that_differ_only_in_a_derivative_rule_are_told_apart():
    def first_step(factor):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
        return jaxgd.minimize(scaled, 0.0, method=jaxgd.GD(1.0), max_steps=1).x

    assert [first_step(2.0), first_step(3.0)] == [-2, -3]


def test_methods_never_share_a_program():
    methods = [jaxgd.BFGS(), jaxgd.Newton(), jaxgd.LBFGS(1), LevenbergMarquardt(True)]
    for one, other in itertools.combinations(map(jax.tree.structure, methods), 2):
        assert one != other


def test_new_data_rates_and_limits_compile_nothing(compilations):
    def solve(k):
        data = np.full(3, k)
        return jaxgd.minimize(
            lambda x: distance(x, data),
            np.zeros(3),
            method=optax.sgd(0.1 * k),
            tol=k * 1e-9,
            max_steps=int(500 * k),
            bounds=(-k, 9 * k),
        )

    solve(1.0)
    compilations.clear()
    assert_allclose(solve(2.0).x, 2)
    assert not compilations


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("users_jit_first", [True, False])
def test_closed_over_timestamps_survive_the_users_own_jit(users_jit_first, wrap):
    times = 1.7e9 + np.arange(5.0)

    def fun(t):
        return jnp.sum((times - t) ** 2)

    own = jax.jit(fun)
    if users_jit_first:
        own(1.0)
    assert_allclose(jaxgd.minimize(wrap(lambda t: fun(t)), 1.7e9).x - 1.7e9, 2, atol=1e-3)
    assert own(jnp.ones(())).dtype == "float32"


KEY = jax.random.key(0)
SAMPLERS = {
    "uniform": lambda key: jax.random.uniform(key, (50,), minval=2, maxval=5),
    "normal": lambda key: jax.random.normal(key, (50,)),
    "bernoulli": lambda key: jax.random.bernoulli(key, 0.8, (50,)),
    "randint": lambda key: jax.random.randint(key, (50,), -3, 1000),
    "wide randint": lambda key: jax.random.randint(key, (50,), 0, 10**9) % 1000,
    "choice": lambda key: jax.random.choice(key, 70, (50,)),
    "weighted choice": lambda key: jax.random.choice(key, 4, (50,), p=jnp.arange(4) / 6),
    "permutation": lambda key: jax.random.permutation(key, 50),
    "categorical": lambda key: jax.random.categorical(key, jnp.zeros((50, 9))),
    "gamma": lambda key: jax.random.gamma(key, 0.7, (50,)),
    "poisson": lambda key: jax.random.poisson(key, 30.0, (50,)),
    "vmap": lambda key: jax.vmap(lambda k, n: jax.random.randint(k, (5,), 0, n))(
        jax.random.split(key, 3), jnp.array([7, 11, 13])
    ),
    "scan": lambda key: jax.lax.map(jax.random.normal, jax.random.split(key, 5)),
    "cond": lambda key: jax.lax.cond(True, jax.random.normal, jax.random.uniform, key),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_key_gives_the_draws_of_the_callers_own_call(name):
    keys = jax.random.split(KEY, 3)
    own = jax.vmap(SAMPLERS[name])(keys)
    assert_allclose(jaxgd.batch(SAMPLERS[name])(keys), own, rtol=1e-4, atol=1e-5)


def test_a_fixed_key_gives_one_objective_in_either_mode():
    def fun(x):
        return distance(x, jax.random.normal(KEY, (16,)))

    for x64 in (False, True):
        with jax.enable_x64(x64):
            r = jaxgd.minimize(fun, 0.0)
            assert r.x.dtype == "float64"
            assert_allclose(r.fun, fun(r.x), rtol=1e-5)


def test_a_simulated_model_fits_timestamps_and_predicts_with_the_same_draws():
    def model(p, t):
        return p[0] * (t - 1.7e9) + p[1] * jax.random.normal(KEY, t.shape)

    t = 1.7e9 + np.arange(10.0)
    y = 2 * np.arange(10.0) + 3 * np.array(jax.random.normal(KEY, (10,)), float)
    for f in (jaxgd.fit(model, t, y, [1, 1]), jaxgd.fit_many(model, t, y[None], [1, 1])):
        assert_allclose(f.params.ravel(), [2, 3], rtol=1e-5)
        assert_allclose(f.predict(t).ravel(), y, atol=1e-4)


def scan_from_float32(data):
    start, order = jnp.zeros(len(data)), np.arange(len(data))[::-1]

    def step(total, x):
        return total + (x - data)[order] ** 2, None

    return lambda x: jnp.sum(jax.lax.scan(step, start, jnp.stack([x, x]))[0])


def test_scan_from_a_closed_over_float32_array(compilations):
    for i, mean in enumerate([1.0, 2.0, 3.0]):
        fun = scan_from_float32(mean + np.array([-1.0, 0, 1]))
        compilations.clear()
        for _ in range(2):
            r = jaxgd.minimize(fun, 0.0)
        assert i < 2 or not compilations
        assert isinstance(r.x, np.float32)
        assert_allclose([r.x, fun(r.x)], [mean, 4], rtol=1e-5)


def test_ode_from_a_closed_over_float32_array():
    def model(k, t):
        return odeint(lambda y, t, k: -k * y, start, t, k)[:, 0]

    start, t = jnp.ones(1), np.linspace(0, 2, 9)
    f = jaxgd.fit(model, t, np.exp(-0.5 * t), 1.0)
    assert_allclose(f.params, 0.5, rtol=1e-4)
    assert_allclose(f.predict(t), np.exp(-0.5 * t), rtol=1e-4)


@pytest.mark.parametrize("times", [1.7e9 + np.arange(3.0), 6e4 + np.arange(3.0) / 100])
def test_float32_is_not_forced_on_timestamps(times):
    scan = scan_from_float32(np.zeros(3))
    with pytest.raises(TypeError, match="the data need float64"):
        jaxgd.minimize(lambda x, t: scan(x) + distance(x, t), 0.0, (times,))
    with pytest.raises(TypeError, match="the data need float64"):
        jaxgd.minimize(scan_from_float32(times), 0.0)


def test_a_faulty_function_raises_its_own_error():
    scan = scan_from_float32(np.zeros(3))
    with pytest.raises(TypeError, match="same dtypes, got float32, int32"):
        jaxgd.minimize(lambda x: scan(x) + jax.lax.add(x, x.astype(int)), 0.0)
    with pytest.raises(TypeError, match="carry"):
        jaxgd.minimize(scan, 0.0, dtype="float64")


def in_scan(fun):
    def step(_, x):
        return None, fun(x)

    return lambda x: jax.lax.scan(step, None, x[None])[1][0]


INSIDE = {
    "jit": jax.jit,
    "scan": in_scan,
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, f, x),
    "checkpoint": jax.checkpoint,
}


@pytest.mark.parametrize("wrap", INSIDE)
@pytest.mark.parametrize("called_first", [True, False])
def test_closed_over_indices_serve_the_solve_and_the_users_own_call(called_first, wrap):
    group, y = np.array([0, 1, 2, 0]), np.arange(4.0)
    fun = INSIDE[wrap](lambda x: distance(x[group], y))
    if called_first:
        fun(np.zeros(3))
    r = jaxgd.minimize(fun, np.zeros(3))
    assert r.x.dtype == "float64"
    assert_allclose(r.x, [1.5, 1, 2])
    assert_allclose(fun(r.x), 4.5)
