"""Many problems at once. Speed is checked by counting work, never by timing."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import START, TRUTH, X, line, noisy_peaks, peak, peak_numpy, rosenbrock

import jaxgd
from jaxgd import Status, _chunks, _lanes, each, fit, fit_many
from jaxgd._trace import trace


def test_bad_data_sets_get_a_status_and_spoil_nothing():
    y, sigma = noisy_peaks(1000), np.ones((1000, 1))
    clean = fit_many(peak, X, y, START, sigma=sigma)
    y[0], y[1, 3], sigma[2] = np.nan, np.inf, 0
    f = fit_many(peak, X, y, START, sigma=sigma)
    assert f.status[:3].tolist() == [Status.TOO_FEW_POINTS, Status.BAD_INPUT, Status.BAD_INPUT]
    assert np.isnan(f.stderr[:3]).all()
    assert_array_equal(f.params[3:], clean.params[3:])
    assert "997 converged" in repr(f)


def test_each_data_set_gets_the_answer_it_would_get_alone():
    rng = np.random.default_rng(0)
    x = X + rng.normal(0, 0.01, (4, 1))
    x[1, 5] = np.nan
    y = np.ma.masked_greater(noisy_peaks(4), 5.9)
    lower = np.array([[0, -1, 0, 1.1]]) * rng.uniform(0.8, 1.2, (4, 1))
    options = {"loss": "soft_l1", "loss_scale": 2.0, "fixed": [False, False, True, False]}

    def guess(x, y):
        return [jnp.nanmax(y), x[jnp.nanargmax(y)], 1.2, jnp.nanmin(y)]

    sigma = np.arange(1, 5) / 10
    many = fit_many(
        peak, each(x), y, guess, sigma=each(sigma), bounds=(each(lower), None), **options
    )
    for i in range(4):
        one = fit(peak, x[i], y[i], guess, sigma=sigma[i], bounds=(lower[i], None), **options)
        assert (many.dof[i], many.nit[i], many.success[i]) == (one.dof, one.nit, True)
        assert_allclose(many.params[i], one.params)
        assert_allclose(many.cov[i], one.cov, atol=1e-12)
        assert_allclose(many.band(X)[0][i], one.band(X)[0])
        assert_allclose(many.predict(each(x))[i], one.predict(x[i]))


def test_memory_mapped_uint16_cube(tmp_path):
    cube = np.lib.format.open_memmap(tmp_path / "cube.npy", "w+", np.uint16, (len(X), 3, 4))
    cube[:] = np.moveaxis(100 * noisy_peaks(3, 4), -1, 0)
    f = fit_many(peak, X, np.moveaxis(cube, 0, -1), [400, 0, 1, 50], batch_dims=2)
    assert f.cov.shape == (3, 4, 4, 4)
    assert_allclose(f.params[2, 1], fit(peak, X, cube[:, 2, 1] * 1.0, [400, 0, 1, 50]).params)


def test_dataframe_of_data_sets_with_gaps():
    y = noisy_peaks(3)
    y[1, 2] = np.nan
    f = fit_many(line, X, pd.DataFrame(y, dtype="Float64"), [0, 0])
    assert f.dof.tolist() == [38, 37, 38]
    assert_allclose(f.params[0], np.polyfit(X, y[0], 1)[::-1])


@pytest.mark.parametrize("kind", ["weighted", "relative", "poisson", "huber"])
def test_intervals_cover_the_truth(kind):
    rng, truth = np.random.default_rng(0), TRUTH * [10, 1, 1, 10]
    clean, sigma = np.tile(peak_numpy(X, *truth), (10_000, 1)), np.linspace(0.5, 2, len(X))
    y, options = {
        "weighted": (rng.normal(clean, sigma), {"sigma": sigma, "absolute_sigma": True}),
        "relative": (rng.normal(clean, sigma), {"sigma": 7 * sigma}),
        "poisson": (rng.poisson(clean), {"loss": "poisson"}),
        "huber": (clean + rng.standard_t(4, clean.shape), {"loss": "huber", "loss_scale": 1.5}),
    }[kind]
    f = fit_many(peak, X, y, truth * 0.9, **options)
    quantile = 1.96 if f.known_noise else 2.028  # Student's t with 36 degrees of freedom
    assert f.success.all()
    assert_allclose(
        np.mean(np.abs(f.params - truth) < quantile * f.stderr, axis=0), 0.95, atol=0.01
    )


def test_new_batch_size_compiles_nothing(compilations):
    solve = jaxgd.batch(lambda x0: jaxgd.minimize(rosenbrock, x0))

    def run(size):
        assert fit_many(peak, X, noisy_peaks(size), START).params.shape == (size, 4)
        assert_allclose(solve(np.zeros((size, 2))).x, np.ones((size, 2)))

    run(10)
    compilations.clear()
    for size in (0, 1, 333, 20_000):
        run(size)
    assert not compilations


@pytest.mark.parametrize("mapper", [jax.vmap, jaxgd.batch])
@pytest.mark.usefixtures("on_cpu")
def test_slow_problem_does_not_hold_up_the_rest(mapper):
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return (x - 1) ** 2

    rates = np.where(np.arange(1000) == 500, 0.001, 0.4).astype("float32")
    r = mapper(lambda rate: jaxgd.minimize(counted, 0.0, method=jaxgd.GD(rate), tol=1e-3))(rates)
    assert r.nfev[500] > 100 * r.nfev[0]
    assert len(calls) == r.nfev.sum()


@pytest.mark.parametrize("method", ["bfgs", "lbfgs"])
@pytest.mark.parametrize("size", [3, 70])
def test_problems_that_share_a_large_matrix(size, method):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2000, 40)), rng.normal(size=2000)
    penalties = np.geomspace(1, 1e4, size)

    def ridge(penalty):
        return jaxgd.minimize(
            lambda w: jnp.sum((a @ w - b) ** 2) + penalty * w @ w, np.zeros(40), method=method
        )

    r = jaxgd.batch(ridge)(penalties)
    assert r.success.all()
    assert_allclose(
        r.x, [np.linalg.solve(a.T @ a + p * np.eye(40), a.T @ b) for p in penalties], atol=1e-8
    )


def test_chunks_fill_the_lanes_that_share_a_matrix_even_if_one_row_is_slow():
    program = trace(lambda matrix, y: y @ matrix, np.ones((20_000, 50)), np.ones(20_000)).program
    plan, sizes = _chunks._Plan(program, 1, on_cpu=True), []
    for _ in range(5):
        sizes.append(plan.next_size(left=1000, total=1000, workers=2))
        plan.record(sizes[-1], seconds=np.ceil(sizes[-1] / _lanes.WIDTH))
    assert sizes[-1] >= 2 * _lanes.WIDTH


def test_objective_with_a_scatter_under_vmap():
    index, targets = np.array([0, 0, 1, 2]), jnp.arange(1.0, 51)
    r = jax.vmap(
        lambda t: jaxgd.minimize(lambda x: jnp.sum(jnp.cosh(x[index] - t / 10)), jnp.zeros(3))
    )(targets)
    assert_allclose(r.x, np.tile(targets[:, None] / 10, 3), atol=1e-3)


def test_nested_vmap_and_padded_history():
    def solve(rate, target):
        return jaxgd.minimize(
            lambda x: (x - target) ** 2, 0.0, method=jaxgd.GD(rate), max_steps=30, history=True
        )

    rates, targets = jnp.array([0.01, 0.5]), jnp.array([1.0, 2, 3])
    r = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))(rates, targets)
    steps = np.arange(31)
    assert_allclose(
        r.history.x, targets[:, None] * (1 - (1 - 2 * rates[:, None, None]) ** steps), rtol=1e-4
    )
    assert r.message == "3 converged, 3 max_steps"


def test_batch_is_like_vmap():
    def fn(key, tree, shared):
        return {"draw": jax.random.normal(key) * tree["a"] + shared, "key": key, "fixed": 1.0}

    args = jax.random.split(jax.random.key(0), 5), {"a": jnp.arange(10.0).reshape(2, 5)}, 3.0
    in_axes = 0, {"a": 1}, None
    ours, theirs = jaxgd.batch(fn, in_axes)(*args), jax.vmap(fn, in_axes)(*args)
    assert_allclose(ours["draw"], theirs["draw"], rtol=1e-6)
    assert_array_equal(ours["fixed"], theirs["fixed"])
    assert jnp.all(ours["key"] == theirs["key"])


def test_batch_of_a_jitted_solve_with_a_bar(capsys):
    solve = jax.jit(lambda t: jaxgd.minimize(lambda x: (x - t) ** 2, 0.0).x)
    assert_allclose(jaxgd.batch(solve, progress=True)([1, 2.5, 3]), [1, 2.5, 3])
    assert "3/3" in capsys.readouterr().err


def run_script(name, *args):
    return subprocess.Popen(
        [sys.executable, "-W", "error", Path(__file__).parent / "scripts" / name, *args]
    )


@pytest.mark.usefixtures("on_cpu")
def test_several_devices():
    assert run_script("sharded.py").wait(timeout=600) == 0


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    processes = [run_script("distributed.py", port, str(rank)) for rank in (0, 1)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_keywords_are_mapped_as_by_vmap():
    sums = jaxgd.batch(lambda a, b: a + b, in_axes=(None,))(10.0, b=np.arange(3.0))
    assert_allclose(sums, [10, 11, 12])
