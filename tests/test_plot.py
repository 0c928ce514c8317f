import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from problems import START, X, noisy_peaks, peak, rosenbrock

import jaxgd
from jaxgd import plot

NOT_A_FORMULA = r"_cost in $\oops$"


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()


def test_import_leaves_matplotlib_alone():
    code = "import sys, jaxgd; jaxgd.plot.path; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_path_is_the_history_and_names_stay_text(ax):
    def fun(p):
        return rosenbrock(jnp.stack([p[NOT_A_FORMULA], p["b"]]))

    r = jaxgd.minimize(fun, {NOT_A_FORMULA: -1.2, "b": 1}, history=True)
    assert plot.path(r, fun, ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), r.history.x["b"])
    assert ax.get_xlabel() == NOT_A_FORMULA


def test_convergence_labels_stay_text(ax):
    r = jaxgd.minimize(rosenbrock, [-1.2, 1], history=True)
    plot.convergence(r, labels=[NOT_A_FORMULA], ax=ax)
    assert ax.get_legend().get_texts()[0].get_text() == NOT_A_FORMULA
    assert_allclose(ax.lines[0].get_ydata()[0], 24.2)


def test_no_history_says_what_to_pass():
    r = jaxgd.minimize(rosenbrock, [-1.2, 1])
    for draw in (lambda: plot.path(r, rosenbrock), lambda: plot.convergence(r)):
        with pytest.raises(ValueError, match="history=True"):
            draw()


def test_fit_draws_its_residuals(ax):
    y = pd.Series(noisy_peaks(), name=NOT_A_FORMULA)
    f = jaxgd.fit(peak, X, y, START)
    plot.fit(f, X, y, sigma=0.1, ax=ax)
    assert_allclose(ax.figure.axes[1].lines[1].get_ydata().astype(float), y - f.predict(X))
    assert ax.get_ylabel() == NOT_A_FORMULA


def test_map_greys_out_failed_fits(ax):
    cube = noisy_peaks(3, 4)
    cube[1, 2] = np.nan
    f = jaxgd.fit_many(peak, X, cube, START, batch_dims=2)
    image = plot.maps(f, "p[1]", ax=ax).images[0].get_array()
    assert np.argwhere(image.mask).tolist() == [[1, 2]]
    assert image[0, 0] == f.params[0, 0, 1]


def test_basins_show_every_start(ax):
    plot.basins(
        jaxgd.multistart(lambda x: jnp.sum((x**2 - 1) ** 2), 64, bounds=([-2, -2], 2)), ax=ax
    )
    sizes = [len(points.get_offsets()) for points in ax.collections]
    assert (sum(sizes[:-1]), sizes[-1]) == (64, 4)


def test_fit_finds_its_column_and_suits_a_log_axis(ax):
    frame = pd.DataFrame({"name": 1.0, "dose": np.logspace(-3, 3, 13)})
    y = frame.dose / (frame.dose + 0.05)
    f = jaxgd.fit(lambda p, x: x.dose / (x.dose + p), frame, y, 0.1)
    plot.fit(f, frame, y, sigma=np.eye(13) / 100, ax=ax)
    (curve,) = (line for line in ax.lines if line.get_label() == "fit")
    assert np.diff(curve.get_ydata()).max() < 0.02
    assert ax.figure.axes[1].get_xlabel() == "dose"


def test_convergence_is_not_flattened_by_a_run_that_diverges(ax):
    runs = [
        jaxgd.minimize(jnp.square, 1.0, method=jaxgd.GD(rate), max_steps=30, history=True)
        for rate in (0.1, 5)
    ]
    plot.convergence(*runs, ax=ax)
    assert ax.get_ylim()[1] < 1e4
    assert len({text.get_text() for text in ax.get_legend().get_texts()}) == 2


def test_convergence_of_a_run_that_only_rises(ax):
    with pytest.warns(jaxgd.ConvergenceWarning):
        r = jaxgd.minimize(jnp.square, 1.0, method=jaxgd.GD(1.5), history=True)
    plot.convergence(r, ax=ax).figure.canvas.draw()
    assert ax.get_ylim()[1] < 1e14


@pytest.mark.parametrize(
    "shape", [jnp.cumsum, lambda t: t - t.mean(), lambda t: t * np.arange(20), jnp.sqrt]
)
def test_fit_draws_the_curve_that_was_fitted(ax, shape):
    t = np.random.default_rng(0).lognormal(size=20)
    y = 2 * np.asarray(shape(t))
    plot.fit(jaxgd.fit(lambda p, t: p * shape(t), t, y, 1.0), t, y, ax=ax)
    (grid, curve), is_pointwise = ax.lines[-1].get_data(), shape is jnp.sqrt
    assert_allclose(np.interp(t, grid, curve), y, rtol=1e-4)
    assert (len(grid) > len(t)) == is_pointwise


def test_convergence_beside_runs_that_failed(ax):
    with pytest.warns(jaxgd.ConvergenceWarning):
        failed = [jaxgd.minimize(f, -1.0, history=True) for f in (jnp.log, lambda x: x)]
    r = jaxgd.minimize(rosenbrock, [-1.2, 1], history=True)
    plot.convergence(*failed, r, ax=ax)
    assert_allclose(ax.lines[2].get_ydata()[0], 24.2)
    assert np.isfinite(ax.lines[2].get_ydata()).sum() > 10


@pytest.mark.parametrize("residual", [lambda x: x**2 - 2, lambda x: [x - 1, x**2]])
def test_path_of_least_squares_is_on_its_objective(ax, residual):
    r = jaxgd.least_squares(residual, 0.3, history=True)
    plot.path(r, residual, ax=ax)
    assert_allclose(ax.lines[1].get_ydata(), r.history.fun, atol=1e-12)
