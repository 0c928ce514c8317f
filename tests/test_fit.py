"""Fits against scipy and closed forms, and inputs of the kinds that break other fitters."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from problems import START, TRUTH, X, line, noisy_peaks, peak, peak_numpy

import jaxgd
from jaxgd import fit

Y = noisy_peaks()
SIGMA = np.linspace(0.05, 0.2, len(X))
TIGHT = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}


def assert_same_fit(f, g):
    assert f.success
    assert f.dof == g.dof
    assert_allclose(f.params, g.params, rtol=1e-6)
    assert_allclose(f.stderr, g.stderr, rtol=1e-4)


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("sigma", [None, SIGMA, 0.01 * 0.5 ** np.abs(X - X[:, None])])
def test_matches_curve_fit(sigma, absolute):
    params, cov = scipy.optimize.curve_fit(peak_numpy, X, Y, START, sigma, absolute, **TIGHT)
    f = fit(peak, X, Y, START, sigma=sigma, absolute_sigma=absolute)
    assert_allclose(f.params, params, rtol=1e-6)
    assert_allclose(f.cov, cov, rtol=1e-4, atol=1e-4 * cov.diagonal().min())
    assert_allclose(f.stderr, np.sqrt(cov.diagonal()), rtol=1e-4)
    assert (f.dof, f.names) == (36, ("p[0]", "p[1]", "p[2]", "p[3]"))


@pytest.mark.parametrize("method", ["bfgs", "newton", "lbfgs"])
def test_other_methods_give_the_same_fit(method):
    assert_same_fit(fit(peak, X, Y, START, method=method), fit(peak, X, Y, START))


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_losses_match_scipy(loss):
    y = Y + 4 * (np.arange(len(X)) % 13 == 5)
    truth = scipy.optimize.least_squares(
        lambda p: peak_numpy(X, *p) - y, TRUTH, loss=loss, f_scale=0.2, **TIGHT
    )
    f = fit(peak, X, y, START, loss=loss, loss_scale=0.2)
    r = jaxgd.least_squares(lambda p: peak(p, X) - y, START, loss=loss, loss_scale=0.2)
    assert_allclose([f.params, r.x], [truth.x] * 2, rtol=1e-5)
    assert_allclose([f.chi2 / 2, r.fun], truth.cost)


def test_random_bounded_problems_match_scipy():
    rng = np.random.default_rng(0)
    for _ in range(30):
        a, b = rng.normal(size=(9, 6)) + rng.normal(size=(9, 1)), rng.normal(size=9) * 3
        r = jaxgd.least_squares(lambda x, a, b: a @ x - b, np.zeros(6), (a, b), bounds=(0, 1))
        assert r.success
        assert_allclose(r.x, scipy.optimize.lsq_linear(a, b, (0, 1), "bvls").x, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_never_stops_a_step_short_of_its_bound(dtype):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(20_000, 9, 6)) + rng.normal(size=(20_000, 9, 1))
    b = rng.normal(size=(20_000, 9)) * 3
    r = jaxgd.batch(
        lambda a, b: jaxgd.least_squares(lambda x: a @ x - b, jnp.zeros(6), bounds=(0, 1)),
        dtype=dtype,
    )(a, b)
    assert r.success.all()
    assert r.nfev.max() < 15


def test_no_absolute_constant():
    r = jaxgd.least_squares(lambda x: x - 1e-12, 1.1e-12, bounds=(0, None))
    assert_allclose(r.x, 1e-12, rtol=1e-9)


def test_start_on_a_bound():
    assert_allclose(
        jaxgd.least_squares(lambda a: (a - 1) * np.arange(10), -0.5, bounds=(-0.5, 5)).x, 1
    )


@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.filterwarnings("ignore::jaxgd.ConvergenceWarning")
def test_plateau_is_not_a_fit(width):
    f = fit(peak, X + 6, Y, [4, -50, width, 0])
    assert not f.success or abs(f.params[1] - 6.3) < 0.1 or f.stderr[1] > 10


def test_models_nan_is_a_rejected_step_and_not_missing_data():
    x = np.linspace(1, 5, 20)
    f = fit(lambda p, x: p[0] * jnp.sqrt(x - p[1]), x, 2 * np.sqrt(x - 0.99), [0.5, -3])
    assert_allclose(f.params, [2, 0.99])
    assert f.dof == 18


def test_fitted_value_of_zero():
    x = np.linspace(-1, 1, 20)
    f = fit(lambda p, x: p[0] + p[1] * x**2, x, 1 + 0.01 * x**3, [0.5, 0.5])
    design = np.stack([x**0, x**2], axis=1)
    assert_allclose(f.params, [1, 0], atol=1e-12)
    assert_allclose(f.cov, np.sum((0.01 * x**3) ** 2) / 18 * np.linalg.inv(design.T @ design))


def test_unix_timestamps():
    f, g = fit(peak, 1.7e9 + X, Y, [4, 1.7e9, 1, 0.5]), fit(peak, X, Y, START)
    assert_allclose(f.params - [0, 1.7e9, 0, 0], g.params, atol=1e-5)
    assert_allclose(f.stderr, g.stderr, rtol=1e-4)


def test_ill_conditioned_fits_keep_their_digits():
    t = 1_700_000_000 + np.arange(40)
    f, g = fit(line, t, Y, [0, 0]), fit(line, t - t[0], Y, [0, 0])
    assert_allclose([f.params[1], f.stderr[1]], [g.params[1], g.stderr[1]], rtol=1e-5)
    assert_allclose(f.band(t), g.band(t - t[0]), rtol=1e-5)
    x = np.linspace(3, 9, 40)
    many = jaxgd.fit_many(jnp.polyval, x, noisy_peaks(3), np.zeros(9))
    assert_allclose(many.params, np.polyfit(x, noisy_peaks(3).T, 8).T, rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-25, 1e12])
def test_float32_in_extreme_units(unit):
    f = fit(peak, X, Y * unit, START * np.array([unit, 1, 1, unit]), dtype="float32")
    g = fit(peak, X, Y, START)
    assert_allclose(
        np.array([f.params, f.stderr]) / [unit, 1, 1, unit], [g.params, g.stderr], rtol=2e-3
    )


@pytest.mark.parametrize(
    "held",
    [
        lambda a: a.tolist(),
        lambda a: a[:, None],
        lambda a: a.astype(">f8"),
        lambda a: pd.Series(a, index=np.arange(len(a))[::-1] * 3),
    ],
)
def test_data_as_people_hold_it(held):
    clean = fit(peak, X, Y, START, sigma=SIGMA)
    assert_same_fit(fit(peak, held(X), held(Y), START, sigma=held(SIGMA)), clean)
    assert_same_fit(fit(peak, X, held(Y), START, sigma=SIGMA), clean)


@pytest.mark.parametrize("where", ["x", "y", "sigma"])
@pytest.mark.parametrize(
    "with_gaps",
    [
        lambda a, gaps: np.where(gaps, np.nan, a),
        lambda a, gaps: np.ma.array(np.where(gaps, -999, a), mask=gaps),
        lambda a, gaps: pd.Series(a, dtype="Float64").mask(gaps),
        lambda a, gaps: [None if gap else value for value, gap in zip(a, gaps)],
    ],
)
def test_gaps_are_left_out(with_gaps, where):
    gaps, data = np.arange(len(X)) % 7 == 0, {"x": X, "y": Y, "sigma": SIGMA}
    f = fit(peak, p0=START, **data | {where: with_gaps(data[where], gaps)})
    assert_same_fit(f, fit(peak, p0=START, **{name: a[~gaps] for name, a in data.items()}))


def test_missing_row_may_have_any_sigma():
    counts = np.ma.masked_equal([9.0, 4, 0, 2, 1], 0)
    f = fit(line, range(5), counts, [0, 0], sigma=np.sqrt(counts.data))
    assert_allclose(
        f.params[::-1],
        np.polyfit([0, 1, 3, 4], counts.compressed(), 1, w=counts.compressed() ** -0.5),
    )


def test_integers_do_not_wrap():
    x, y = np.arange(0, 250, 10, dtype=np.uint8), np.arange(100, 350, 10, dtype=np.uint16)
    f = fit(lambda p, x: p[0] + p[1] * (x - 100), x, y, lambda x, y: [y[0] - y[-1], 1], max_steps=0)
    assert f.params[0] == -240
    assert_allclose(fit(lambda p, x: p * x**9, x, x.astype(float) ** 9, 2.0).params, 1)


def test_dataframe_with_a_parameter_shared_between_curves():
    curve = np.arange(len(X)) % 2
    frame = pd.DataFrame({"t": X, "curve": curve, "note": "text", "unused": np.nan})
    frame["curve"] = frame["curve"].astype("Int64").mask(np.arange(len(X)) == 3)
    y = 2 * X + np.array([1, 5])[curve]
    f = fit(
        lambda p, x: p["slope"] * x.t + p["level"][x["curve"]],
        frame,
        y,
        {"slope": 0, "level": [0, 0]},
    )
    assert (f.names, f.dof) == (("level[0]", "level[1]", "slope"), 36)
    assert_allclose(f.params["level"], [1, 5])
    assert_allclose(f.predict(frame[:3]), y[:3])


def test_vector_and_complex_data_are_their_real_parts():
    z = (2 - 1j) * np.exp(0.7j * X) + 0.1 * (Y - Y[::-1] * 1j)
    f = fit(lambda p, x: p["a"] * jnp.exp(1j * p["w"] * x), X, z, {"a": 1 + 0j, "w": 0.6})

    def parts(p, x):
        value = (p[0] + 1j * p[1]) * jnp.exp(1j * p[2] * x)
        return jnp.stack([value.real, value.imag], axis=1)

    g = fit(parts, X, np.stack([z.real, z.imag], axis=1), [1, 0, 0.6])
    assert (f.names, f.dof) == (("a.real", "a.imag", "w"), 77)
    assert_allclose([f.params["a"].real, f.params["a"].imag, f.params["w"]], g.params, rtol=1e-6)
    assert_allclose(f.cov, g.cov, atol=1e-9)


@pytest.mark.parametrize("rows", [2, 12])
def test_tree_with_a_matrix_is_as_when_flattened(rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, rows)), rng.normal(size=(60, 3))
    f = fit(lambda p, x: x @ p["w"] + p["b"], x, y, {"w": np.zeros((rows, 3)), "b": np.zeros(3)})
    design = np.c_[np.ones(60), x]
    assert_allclose(
        np.vstack([f.params["b"], f.params["w"]]), np.linalg.lstsq(design, y)[0], atol=1e-9
    )
    assert_allclose(f.stderr["b"] ** 2, f.chi2 / f.dof * np.linalg.inv(design.T @ design)[0, 0])


def test_infinite_slope_names_the_row():
    def onset(p, x):
        return p[0] * jnp.sqrt(x - p[1])

    x = np.arange(1.0, 6)
    with pytest.raises(ValueError, match=r"derivative of model.*row 0.*leave the row out"):
        fit(onset, x, np.sqrt(x), [2, 1])
    with pytest.raises(ValueError, match="derivative of model"):
        fit(lambda p, x: p[0] * x + 1 / (1 + x / p[1]), x, np.sqrt(x), [2, 0])


@pytest.mark.parametrize(
    "odds",
    [
        lambda p, dose: (p[1] / dose) ** p[2],
        lambda p, dose: (dose / p[1]) ** -p[2],
        lambda p, dose: 10 ** ((jnp.log10(p[1]) - jnp.log10(dose)) * p[2]),
        lambda p, dose: jnp.exp(jnp.log(p[1] / dose) * p[2]),
    ],
)
def test_a_dose_of_zero_gives_the_fit_of_a_tiny_dose(odds):
    def hill(dose, top, ec50, slope, bottom):
        return bottom + (top - bottom) / (1 + (ec50 / np.maximum(dose, 1e-30)) ** slope)

    dose, start = np.r_[0, 0, np.geomspace(0.02, 50, 10)], [8, 2, 0.8, 0]
    y = np.random.default_rng(0).normal(hill(dose, 10, 1, 1.2, 1), 0.1)
    truth, cov = scipy.optimize.curve_fit(hill, dose, y, [10, 1, 1.2, 1], xtol=1e-12, ftol=1e-12)

    @jax.jit
    def model(p, dose):
        p = jnp.sinh(jnp.arcsinh(p))  # so that no zero in a column is known when it is traced
        return p[3] + (p[0] - p[3]) / (1 + odds(p, dose))

    f = fit(model, dose, y, start)
    assert_allclose(f.params, truth, rtol=1e-6)
    assert_allclose(f.cov, cov, rtol=1e-3)
    half = scipy.stats.t.ppf(0.975, 8) * cov[3, 3] ** 0.5
    assert_allclose(f.band(0.0), truth[3] + np.array([-half, half]), rtol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_term_at_its_limit_does_not_hide_the_slope_of_another(sign):
    def model(p, dose):
        rise, offset = p[0] / (1 + (p[1] / dose) ** p[2]), 0.3 * p[1]
        return rise + offset if sign > 0 else offset - rise

    dose, start = np.repeat([0, 0.1, 0.3, 1, 3, 10, 30], 3), [4, 1, 1]
    tiny = np.maximum(dose, 1e-30)
    y = np.random.default_rng(0).normal(model([5, 2, 1.2], tiny), 0.1)
    truth, cov = scipy.optimize.curve_fit(lambda x, *p: model(p, x), tiny, y, start, **TIGHT)
    f = fit(model, dose, y, start)
    assert_allclose(f.params, truth, rtol=1e-6)
    assert_allclose(f.cov, cov, rtol=1e-3)


@pytest.mark.parametrize("start", [[1, 0], [1, -0.5]])
def test_a_start_that_counts_rule_out_names_the_row(start):
    with pytest.raises(ValueError, match=r"model is negative, or 0 where y has counts.*row 2"):
        fit(lambda p, x: p[0] * x + p[1], [2, 1, 0], [5, 2, 1], start, loss="poisson")


@pytest.mark.parametrize("odds", [lambda k, d, h: (d / k) ** h, lambda k, d, h: (k / d) ** h])
def test_derivatives_of_a_fit_with_a_dose_of_zero(odds):
    def model(p, dose):
        return p[0] / (1 + odds(p[1], dose, p[2]))

    def outputs(y):
        f = fit(model, dose, y, np.array([90.0, 1, 1]))
        return jnp.stack([f.params[1], f.stderr[1]])

    dose, change = np.array([0, 0.1, 0.3, 1, 3, 10, 30, 100]), np.linspace(1, -1, 8)
    with jax.enable_x64():
        y = np.random.default_rng(0).normal(model([100, 2, 0.8], jnp.asarray(dose)))
        expected = (outputs(y + 1e-3 * change) - outputs(y - 1e-3 * change)) / 2e-3
        assert_allclose(jax.jacrev(outputs)(y) @ change, expected, rtol=1e-3)


def test_a_rejected_step_inside_its_bounds_is_shortened():
    def price(volatility, strike):
        spread, cdf = volatility * 0.5**0.5, jax.scipy.special.ndtr
        d = jnp.log(100 / strike) / spread + spread / 2
        return 100 * cdf(d) - strike * cdf(d - spread)

    strikes = np.linspace(120, 145, 26)[:, None]
    prices = np.asarray(price(0.8, strikes), float)
    f = jaxgd.fit_many(price, jaxgd.each(strikes), prices, 0.2, bounds=(0.001, 5))
    assert_allclose(f.params, 0.8, rtol=1e-4)
    assert np.all(f.nfev < 15)


@pytest.mark.parametrize(("dtype", "degree"), [("float32", 2), ("float64", 4)])
def test_a_polynomial_in_calendar_years(dtype, degree):
    year = np.arange(1990, 2021, dtype=dtype)
    y = np.random.default_rng(0).normal((year - 2000) ** 2 / 100).astype(dtype)
    f = fit(jnp.polyval, year, y, np.zeros(degree + 1, dtype))
    assert f.success
    assert_allclose(f.chi2, np.polyfit(np.arange(31), y, degree, full=True)[1][0], rtol=0.01)


@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 36), ("float64", 76)])
def test_a_start_that_is_exponentially_too_high_is_not_taken_for_an_exact_fit(dtype, exponent):
    x = np.linspace(0, 4, 20, dtype=dtype)
    start = np.array([exponent, 0.3], dtype)
    f = fit(lambda p, x: jnp.exp(p[0] - p[1] * x), x, np.exp(4 - x), start)
    assert f.success
    assert_allclose(f.params, [4, 1], rtol=1e-4)


def test_growth_from_a_start_of_ones_that_reaches_exp_100():
    x = np.linspace(0, 100, 30)
    f = fit(lambda p, x: p[0] * jnp.exp(p[1] * x), x, 2 * np.exp(0.03 * x), [1, 1])
    assert f.success
    assert_allclose(f.params, [2, 0.03])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_singular_root_of_powell_is_a_success(dtype):
    def powell(p):
        a, b, c, d = p
        return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]

    r = jaxgd.least_squares(powell, np.array([3, -1, 0, 1], dtype))
    assert r.success
    assert_allclose(r.x, 0, atol=100 * np.finfo(dtype).eps)


def ellipse(p, xy, xp=jnp):
    height, x0, y0, width, ratio, angle = p
    x, y, cos, sin = xy[0] - x0, xy[1] - y0, xp.cos(angle), xp.sin(angle)
    squared = (x * cos + y * sin) ** 2 + ((y * cos - x * sin) / ratio) ** 2
    return height * xp.exp(-squared / width**2 / 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_ellipse_that_starts_round_keeps_its_angle_in_range(dtype):
    rng, xy = np.random.default_rng(0), np.indices((15, 15)).astype(dtype)
    truths = np.c_[np.tile([100, 7.4, 6.6, 3, 0.6], (12, 1)), rng.uniform(0, 3, 12)]
    clean = np.array([ellipse(p, xy, np) for p in truths])
    y, start = rng.normal(clean).astype(dtype), np.array([50, 7.1, 7, 2, 1, 0.5], dtype)
    at_truth = np.sum((y - clean) ** 2, axis=(1, 2))
    f = jaxgd.fit_many(ellipse, xy, y, start)
    assert np.all(f.success & (f.chi2 < at_truth) & (abs(f.params[:, 5]) < 100))
    # A ratio of at most 1 can hold the start round, and the angle without effect, for many steps.
    f = jaxgd.fit_many(ellipse, xy, y, start, bounds=(None, np.r_[[np.inf] * 4, 1, np.inf]))
    assert f.success.any()
    assert np.all((f.chi2 < at_truth) | f.at_bound[:, 4] | ~f.success)


def test_report_rounds_to_the_error_and_keeps_names_as_text():
    f = fit(lambda p, x: p["<b>"], [0, 1], [1.2345, 1.2545], {"<b>": 0})
    assert repr(f).splitlines()[-1].split()[0::2] == ["<b>", "±"]
    assert repr(f).endswith("± 0.010")
    assert "&lt;b&gt;" in f._repr_html_()
    assert "<b>" not in f._repr_html_()


CURVES = pd.DataFrame({"unused": 0.5, "t": np.tile([1.0, 2, 3, 4], 2), "c": np.repeat([0, 1], 4)})
SLOPED = CURVES.t * np.repeat([2, 5], 4)


def slopes(p, x):
    return p[x["c"]] * x["t"]


def slopes_by_row(p, x):
    return jax.vmap(lambda t, c: p[c] * t)(x["t"], x["c"])


@pytest.mark.parametrize("model", [slopes, jax.jit(slopes), slopes_by_row])
def test_index_past_the_end_is_refused(model):
    with pytest.raises(ValueError, match=r"row 4.*index in x"):
        fit(model, CURVES.assign(c=CURVES.c + 1), SLOPED, [1, 1])
    labels = np.stack([CURVES.c, CURVES.c + 1])
    f = jaxgd.fit_many(model, {"t": CURVES.t, "c": jaxgd.each(labels)}, [SLOPED] * 2, [1, 1])
    assert f.success.tolist() == [True, False]


def test_tuple_of_numbers_for_x_is_explained():
    x, y = zip((0, 1.0), (1, 2.0), (2, 3.1))
    with pytest.raises(TypeError, match=r"pass list\(x\)"):
        fit(lambda p, x: p[0] * x + p[1], x, y, [1, 1])


def test_predict_finds_indices_by_name():
    f = fit(slopes, CURVES, SLOPED, [1, 1])
    new = pd.DataFrame({"c": pd.array([1, 0, pd.NA, 2]), "t": 3.0})
    assert_allclose(f.predict(new), [15, 6, np.nan, np.nan])


def test_gaps_written_as_pandas_na():
    x, y = [pd.NA, *X[1:]], [*Y[:-1], pd.NA]
    clean = fit(peak, X[1:-1], Y[1:-1], START)
    assert_same_fit(fit(peak, x, y, START), clean)
    frame = pd.DataFrame({"x": x, "y": y})
    assert_same_fit(fit(lambda p, t: peak(p, t.x), frame, frame.y, START), clean)


def test_record_array_as_predictors():
    table = np.rec.fromarrays([X, ["a"] * len(X)], names="x,note")
    assert_same_fit(fit(lambda p, t: peak(p, t["x"]), table, Y, START), fit(peak, X, Y, START))


def test_index_that_is_one_number_or_a_list_with_a_gap():
    f = fit(slopes, {"t": CURVES.t, "c": [None, *CURVES.c[1:].tolist()]}, SLOPED, [1, 1])
    assert_allclose([f.predict({"t": 1.0, "c": c}) for c in (1, 2)], [5, np.nan])


def test_stretched_exponential_from_time_zero():
    def model(t, height, tau, beta, xp=np):
        return height * xp.exp(-((t / tau) ** beta))

    t = np.linspace(0, 10, 60)
    y = np.random.default_rng(0).normal(model(t, 5, 2, 0.6), 0.05)
    f = fit(lambda p, t: model(t, *p, jnp), t, y, [4, 1, 1])
    params, cov = scipy.optimize.curve_fit(model, t, y, [5, 2, 0.6], **TIGHT)
    assert_allclose(f.params, params, rtol=1e-6)
    assert_allclose(f.cov, cov, rtol=1e-4)


def test_float32_fits_where_gauss_newton_overshoots():
    def model(p, x):
        return sum(p[k] * jnp.exp(-0.5 * ((x - p[k + 1]) / p[k + 2]) ** 2) for k in (0, 3)) + p[6]

    x, start = np.linspace(0, 10, 60), [8, 4, 1, 8, 6, 1, 0]
    y = np.random.default_rng(0).normal(model([10, 4.3, 0.7, 6, 5.8, 0.8, 1], x), 0.6, (300, 60))
    single, double = (jaxgd.fit_many(model, x, y, start, dtype=d) for d in ("f4", "f8"))
    assert single.success.all()
    assert_allclose(single.chi2, double.chi2, rtol=1e-4)


@pytest.mark.parametrize("lower", [0, 1e-6])
def test_a_bound_at_zero_is_no_trap_for_a_time_constant(lower):
    t = np.linspace(0, 20, 50)
    y = 10 * (1 - np.exp(-t / 2))
    starts = np.array([[a, tau] for a in (1.0, 2, 3, 5) for tau in (1, 2, 3, 5, 10)])

    def rise(p, t):
        return p[0] * (1 - jnp.exp(-t / p[1]))

    f = jaxgd.fit_many(rise, t, np.tile(y, (20, 1)), jaxgd.each(starts), bounds=(lower, None))
    assert f.success.all()
    assert_allclose(f.params, [[10, 2]] * 20, rtol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lambda p, t: p[0] + p[1] * (t - t.mean()),
        lambda p, t: p[0] + p[1] * jnp.cumsum(t**2),
        lambda p, t: p[0] + p[1] * jnp.cumsum(t > X[3]),
        lambda p, t: p[0] + p[1] * t / t.max(),
    ],
)
def test_gap_that_other_rows_depend_on_is_refused(model):
    gappy = np.where(np.arange(len(X)) == 7, np.nan, X)
    with pytest.raises(ValueError, match="x has gaps"):
        fit(model, gappy, Y, [0, 0])
    f = jaxgd.fit_many(model, jaxgd.each(np.stack([gappy, X])), np.stack([Y, Y]), [0, 0])
    assert list(f.status) == [jaxgd.Status.BAD_INPUT, jaxgd.Status.CONVERGED]


@pytest.mark.parametrize("curves", [2, 40])
def test_zero_dose_in_the_fit_and_in_its_band(curves):
    x = {"dose": np.tile([0, 0.1, 1, 3, 10], curves), "curve": np.repeat(np.arange(curves), 5)}

    def hill(p, x):
        return p["top"] / (1 + (x["dose"] / p["ec50"][x["curve"]]) ** p["slope"])

    noise = np.tile([1e-6, -1e-6, 1e-6, -1e-6, 1e-6], curves)
    y = 5 / (1 + (x["dose"] / (1 + x["curve"] / curves)) ** 0.8) + noise
    f = fit(hill, x, y, {"top": 4, "slope": 1, "ec50": np.ones(curves)})
    assert_allclose([f.params["top"], f.params["slope"]], [5, 0.8], rtol=1e-4)
    lower, upper = f.band(x)
    half = scipy.stats.t.ppf(0.975, f.dof) * f.stderr["top"]
    assert_allclose((upper - lower)[0] / 2, half, rtol=1e-5)


def test_labels_that_a_gap_made_floats():
    table = pd.DataFrame({"group": [0, 0, None, 1, 1]})
    f = fit(lambda p, x: p[x.group], table, [1, 3, 9, 4, 6], [0, 0])
    assert_allclose(f.params, [2, 5])


def test_covariance_matrix_that_is_symmetric_only_to_rounding():
    banded = np.eye(len(X)) + 0.4 * (np.eye(len(X), k=1) + np.eye(len(X), k=-1))
    rounded = banded + 1e-16 * np.eye(len(X), k=5)
    assert_same_fit(*(fit(peak, X, Y, START, sigma=sigma) for sigma in (rounded, banded)))


def test_bounds_that_are_never_met_do_not_turn_a_stall_into_nan():
    t = np.linspace(0, 10, 30)
    y = 2 + np.maximum(t - 5.1, 0) + np.random.default_rng(0).normal(0, 0.3, (50, 30))
    f = jaxgd.fit_many(
        lambda p, t: p[0] + p[1] * jnp.maximum(t - p[2], 0), t, y, [1, 1.5, 4], bounds=(0, None)
    )
    assert jaxgd.Status.NON_FINITE not in f.status


def test_exact_fit_with_bounds_runs_every_step():
    f = fit(lambda a, x: a * x, X, 2 * X, 2.0, bounds=(0, None), tol=0, max_steps=3)
    assert (f.success, f.nit, f.params) == (True, 3, 2)


def test_a_valley_that_leads_to_infinity_is_no_minimum():
    t, start = jnp.linspace(0, 10, 100), [-99, -0.01, 205]
    y, bounds = 5 * jnp.exp(-t / 2) + 100, (None, [0, None, None])
    with pytest.warns(jaxgd.ConvergenceWarning, match="Stalled"):
        fit(lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], t, y, start, bounds=bounds)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rise_and_a_decay_are_found_or_else_no_success(dtype):
    def model(p, t):
        return p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t)

    t = np.linspace(0, 10, 100)
    rates = np.random.default_rng(0).uniform([0.1, 1.5], [0.6, 4], (100, 2))
    y = np.exp(-rates[:, :1] * t) - np.exp(-rates[:, 1:] * t)

    def outcome(start):
        f = jaxgd.fit_many(model, t, y, start, dtype=dtype)
        return f.success, np.isclose(np.sort(f.params[:, 1::2]), rates, rtol=1e-3).all(axis=1)

    assert np.all(outcome([1, 1, 1, 1]))
    success, is_right = outcome([1, 0.1, 1, 0.2])  # from here many end with one rate
    assert np.all(is_right[success])


@pytest.mark.parametrize("loss", ["poisson", "soft_l1", "cauchy"])
def test_a_start_of_ones_under_other_losses(loss):
    t = np.linspace(0, 10, 60)
    y = 8000 * np.exp(-t / 3) + 1000
    f = fit(lambda p, t: p[0] * jnp.exp(-t / p[1]) + p[2], t, y, [1, 1, 1], loss=loss)
    assert_allclose(f.params, [8000, 3, 1000], rtol=1e-6)


def test_a_plateau_is_not_taken_for_groups_with_no_rows():
    def model(p, x):
        return p["height"][x["group"]] * jnp.exp(-(((x["nm"] - p["centre"]) / p["width"]) ** 2))

    x = {"nm": np.linspace(400, 700, 100), "group": np.arange(100) % 2}
    y = 5 * np.exp(-(((x["nm"] - 550) / 10) ** 2))
    with pytest.warns(jaxgd.ConvergenceWarning, match="Stalled"):
        fit(model, x, y, {"height": [1, 1], "centre": 1, "width": 1})


def test_a_far_start_whose_amplitude_is_already_right():
    t = np.linspace(0, 10, 60)
    f = fit(lambda p, t: p[0] * jnp.sin(p[1] * t + p[2]), t, np.sin(2.1 * t + 1.2), [1, 2, 0])
    assert_allclose(f.params, [1, 2.1, 1.2])


def test_a_minimum_with_a_singular_jacobian():
    i = np.arange(1, 11)  # Jennrich and Sampson's problem
    r = jaxgd.least_squares(lambda p: 2 + 2 * i - jnp.exp(i * p[0]) - jnp.exp(i * p[1]), [0.3, 0.4])
    assert r.success
    assert_allclose(2 * r.fun, 124.362, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "low", "high"),
    [
        (lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], [1, 0.2, -1000], [100, 2, 1000]),
        (lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], [-100, 0.5, 10], [-1, 2, 1000]),
        (lambda p, t: p[1] * (1 - p[0] * jnp.exp(-t / p[2])), [1, 10, 0.5], [2, 1000, 3]),
        (lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], [1, -0.5, 10], [100, -0.1, 1000]),
        (lambda p, t: p[0] * (t + 0.1) ** p[1] + p[2], [1, -1, 1], [1000, -0.2, 100]),
        (lambda p, t: p[0] * t / (p[1] + t), [10, 0.5], [10_000, 10]),
        (lambda p, t: p[0] / (1 + jnp.exp(p[1] - t)) + p[2], [1, 2, 10], [100, 6, 1000]),
    ],
)
def test_a_start_of_ones_finds_amplitudes_and_offsets_of_any_size(model, low, high):
    t, truth = np.linspace(0, 10, 60), np.random.default_rng(0).uniform(low, high, (15, len(low)))
    with jax.enable_x64():
        y = np.asarray(jax.vmap(model, (0, None))(truth, t))
    assert_allclose(jaxgd.fit_many(model, t, y, np.ones(len(low))).params, truth, rtol=1e-6)


def test_bounds_as_a_list_of_tuples_are_not_misread():
    f = fit(peak, X, Y, START, bounds=[(0, 1), (None, None), (0.1, None), (None, None)])
    assert f.params[0] == 1
    with pytest.raises(ValueError, match="ambiguous"):
        fit(line, X, Y, [1, 1], bounds=[(0, None), (0.1, None)])


def test_report_names_integers_that_were_not_fitted():
    f = fit(lambda p, x: p["a"] * (x - p["at"]), X, Y, {"a": 1, "at": np.array([3])})
    assert "p0['at'] holds integers" in repr(f)


def test_a_model_that_indexes_and_solves_an_ode():
    def model(p, x):
        return p[x["curve"]] * odeint(lambda u, t: -p[3] * u, p[0] ** 0, x["t"])

    x = {"curve": np.arange(30) % 3, "t": np.linspace(0, 2, 30)}
    f = fit(model, x, (1 + x["curve"]) * np.exp(-x["t"] / 2), np.ones(4))
    assert_allclose(f.params, [1, 2, 3, 0.5], rtol=1e-5)
    assert np.isnan(f.predict(x | {"curve": x["curve"] - 1})[::3]).all()
