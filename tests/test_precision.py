"""The precision rule, and the cache that must neither recompile nor serve stale data."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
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
