"""The path that a GPU takes, here on whatever device there is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import START, X, noisy_peaks, peak, peak_numpy
from scipy.optimize import curve_fit

import jaxgd
from jaxgd import _chunks, _device, _engine, _jaxpr

TILE_BYTES = 2**20


@pytest.fixture(autouse=True)
def tiles(monkeypatch):
    """The rows in use and the capacity of each chunk that is run."""
    seen, chunk, solve_all = [], _chunks._chunk, _engine.solve_all

    def counted(fun, rows, count, mapped):
        seen.append((count, len(rows[0])))
        return chunk(fun, rows, count, mapped)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(_device, "is_cpu", lambda: False)
    monkeypatch.setattr(_engine, "solve_all", lambda *job: solve_all(*job[:3], False))
    monkeypatch.setattr(_chunks, "_TILE_BYTES", TILE_BYTES)
    monkeypatch.setattr(_chunks, "_chunk", counted)
    return seen


def test_fits_run_in_full_tiles_and_match_scipy(tiles, compilations):
    jaxgd.fit_many(peak, X, noisy_peaks(3), START)
    tiles.clear(), compilations.clear()
    y = noisy_peaks(2000)
    y[0] = np.nan
    f = jaxgd.fit_many(peak, X, y, START)
    assert sum(count < capacity for count, capacity in tiles) == 1 < len(tiles)
    assert not compilations
    assert f.message == "1,999 converged, 1 too_few_points"
    for i in (1, 1000, 1999):
        params, cov = curve_fit(peak_numpy, X, y[i], START, xtol=1e-14, ftol=1e-14)
        assert_allclose(f.params[i], params, rtol=1e-6)
        assert_allclose(f.stderr[i], np.sqrt(np.diag(cov)), rtol=1e-4)


@pytest.mark.parametrize(("method", "columns"), [("bfgs", 1), ("newton", 10)])
def test_tile_makes_room_for_the_objective_but_not_for_shared_data(tiles, method, columns):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(1000, 10)), rng.normal(size=1000)
    m = jaxgd.multistart(
        lambda w: jnp.sum(jnp.abs(a @ w - b) ** 2), rng.normal(size=(5, 10)), method=method
    )
    assert_allclose(m.runs.x, np.tile(np.linalg.lstsq(a, b)[0], (5, 1)), atol=1e-7)
    assert 0.4 < tiles[0][1] * columns * b.nbytes / TILE_BYTES <= 1


@pytest.mark.parametrize(("chosen", "used"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_products_are_exact_unless_the_user_chooses(chosen, used):
    seen = []

    def model(p, x):
        product = jax.make_jaxpr(jnp.matmul)(x, p)
        seen.extend(e.params["precision"][0].name for e in _jaxpr.equations(product))
        return x @ p

    x, start = np.vander(np.arange(4, dtype="float32"), 2), np.zeros(2, "float32")
    with jax.default_matmul_precision(chosen):
        jaxgd.fit(model, x, x[:, 0] ** 2, start).band(x)
        jaxgd.minimize(lambda p: jnp.sum((model(p, x) - 1) ** 2), start)
    assert set(seen) == {used}
