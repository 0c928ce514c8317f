"""Data as people hold it gives the clean result, through each entry point."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxgd

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
Y = 2 * FRAME.a - 3 * FRAME.b


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: jnp.dot(x, p),
        lambda p, x: p[0] * x[:, 0] + p[1] * x[..., 1],
        lambda p, x: jnp.sum(p * (x - 1) + p, axis=1),
        lambda p, x: p @ (np.ones(2) * x).T * (x.shape[1] - 1),
        lambda p, x: jax.vmap(lambda row: p @ row)(x),
    ],
)
def test_a_frame_is_also_a_matrix_whose_columns_keep_their_order(model):
    f = jaxgd.fit(model, FRAME, Y, [0, 0])
    assert_allclose(f.params, [2, -3])
    assert_allclose(f.predict(FRAME[["b", "a"]]), Y)


def test_rows_of_a_frame_in_a_batch():
    nearest = jaxgd.batch(lambda row: jaxgd.minimize(lambda z: jnp.sum((z - row) ** 2), [0, 0]).x)
    assert_allclose(nearest(FRAME), FRAME, atol=1e-9)


def test_validation_columns_follow_those_of_the_data():
    t = jaxgd.train(
        lambda w, batch: jnp.mean((batch[0] @ w - batch[1]) ** 2),
        np.array([2.0, -3]),
        (FRAME, Y),
        optimizer=optax.sgd(0.1),
        validation=(FRAME[["b", "a"]], Y),
    )
    assert_allclose(t.history.validation_loss, 0, atol=1e-20)


def test_small_integers_do_not_wrap():
    def loss(w, pixels):
        return jnp.mean((w - (pixels - 128)) ** 2)

    pixels = np.arange(100, dtype="uint8")
    assert_allclose(jaxgd.minimize(loss, 0.0, (pixels,)).x, -78.5)
    t = jaxgd.train(loss, 0.0, pixels, optimizer=optax.sgd(0.5), batch_size=100)
    assert_allclose(t.params, -78.5)


def test_an_integer_from_a_guess_is_fitted():
    def model(p, x):
        return p["height"] * jnp.exp(-((x - p["centre"]) ** 2) / 8)

    def guess(x, y):
        return {"height": y.max(), "centre": jnp.argmax(y)}

    x = np.arange(20)
    y = 5 * np.exp(-((x - 7.4) ** 2) / 8)
    assert_allclose(jaxgd.fit(model, x, y, guess).params["centre"], 7.4)
    assert_allclose(jaxgd.fit_many(model, x, [y, 2 * y], guess).params["centre"], 7.4)
    assert jaxgd.fit(model, x, y, {"height": 1, "centre": np.array([7])}).stderr["centre"] == 0


@pytest.mark.parametrize(
    "model",
    [
        lambda p, g: p[g],
        lambda p, g: p[g.astype(int)],
        jax.jit(lambda p, g: p[g]),
        jnp.take,
        jax.checkpoint(jax.jit(lambda p, g: jnp.take(p * np.ones(2), g))),
        jax.vmap(jax.jit(lambda p, g: p[g]), (None, 0)),
        lambda p, g: jax.lax.map(lambda i: p[i], g),
        lambda p, g: jax.lax.map(lambda i: p[i], g, batch_size=2),
        lambda p, g: p[g[:, None]][:, 0],
    ],
)
@pytest.mark.parametrize("label", [-1, 2])
def test_a_label_out_of_range_is_not_taken_for_another(model, label):
    with pytest.raises(ValueError, match=r"row 2.*index in x"):
        jaxgd.fit(model, np.array([0, 1, label, 1], "int8"), [1, 2, 9, 2], [0, 0])


def test_groups_with_no_rows_are_undetermined():
    labels = pd.Series(pd.Categorical([*"ddgg", None], categories=[*"abcdefg"]))
    codes = labels.cat.codes.where(labels.notna())
    y = pd.Series([1, 3, 5, 7, 99], dtype="Sparse[float]")
    f = jaxgd.fit(lambda p, g: p[g], codes.repeat(2), y.repeat(2), np.zeros(7))
    assert_allclose(f.params[[3, 6]], [2, 6])
    assert np.flatnonzero(np.isfinite(f.stderr)).tolist() == [3, 6]


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_an_index_of_minus_one_that_the_model_writes_is_the_last(dtype):
    def model(p, g):
        return p[g.astype(dtype)] - p[jnp.pad(g[:-1], (1, 0), constant_values=-1)] / 2

    g = np.array([0, 1, 2, 1, 0])
    assert_allclose(jaxgd.fit(model, g, model(np.arange(1.0, 4), g), [0, 0, 0]).params, [1, 2, 3])


def test_integer_arithmetic_that_is_no_index_is_left_alone():
    def model(p, x):
        return p[0] * jax.lax.select(x < 0, x + 12, x) + p[1] * (x & 1)

    months = np.arange(-3, 4)
    assert_allclose(jaxgd.fit(model, months, 2 * (months % 12), [1, 1]).params, [2, 0], atol=1e-9)


def test_a_bootstrap_sample_is_not_misaligned():
    r = jaxgd.minimize(lambda m, a, b: jnp.sum((m - a - b) ** 2), 0.0, (Y, Y.iloc[[1, 0] * 20]))
    assert_allclose(r.x, Y.mean() + Y[:2].mean())


@pytest.mark.parametrize("from_guess", [True, False])
def test_a_flag_in_the_start_stays_a_flag(from_guess):
    def model(p, x):
        return jnp.where(~p["rises"], -x, x) * p["slope"]

    def guess(x, y):
        return {"slope": 1, "rises": y[-1] > y[0]}

    x, slopes = np.arange(5), np.array([2, -3, 4])
    start = guess if from_guess else {"slope": 1, "rises": jaxgd.each(slopes > 0)}
    f = jaxgd.fit_many(model, x, np.outer(slopes, x), start)
    assert_allclose(f.params["slope"], [2, 3, 4])
    assert f.params["rises"].tolist() == [True, False, True]
    assert f.dof.tolist() == [4] * 3
    assert_allclose(f.band(x[:3])[0], np.outer(slopes, x[:3]), atol=1e-9)


@pytest.mark.parametrize("name", ["x", "sigma"])
def test_a_shared_series_is_not_paired_with_columns_in_another_order(name):
    x = pd.Series([1.0, 2.0, 4.0], [*"abc"])
    y, given = pd.DataFrame([2 * x, 3 * x]), {"x": x, "sigma": x}
    assert_allclose(jaxgd.fit_many(jnp.multiply, y=y, p0=1, **given).params, [2, 3])
    with pytest.raises(ValueError, match=f"y and {name}: two pandas"):
        jaxgd.fit_many(jnp.multiply, y=y, p0=1, **given | {name: x[::-1]})


def test_frames_with_columns_in_different_orders_are_read_only_by_name():
    def misfit(k, one, other):
        return jnp.sum((k * one.a - other.a) ** 2) + jnp.sum((one - other[["a", "b"]] / k) ** 2)

    frames = FRAME[["a", "b"]], 2 * FRAME[["b", "a"]]
    with pytest.raises(ValueError, match="same columns in different orders"):
        jaxgd.minimize(misfit, 1.0, frames)
    r = jaxgd.minimize(lambda k, one, other: misfit(k, one[["a", "b"]], other), 1.0, frames)
    assert_allclose(r.x, 2)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (lambda p, x: p[x[0]] * x[1], "Int64"),
        (lambda p, x: (p[0] * ~x[0] + p[1] * x[0]) * x[1], "boolean"),
    ],
)
def test_labels_and_flags_with_a_gap(model, dtype):
    t, labels = np.arange(6.0), pd.Series([0, 1, None, 1, 0, 1]).astype(dtype)
    y = np.where(t == 2, 99, np.tile([2, 3], 3) * t)
    masked = np.ma.array(labels.fillna(labels[0]).tolist(), mask=t == 2)
    for held in labels, labels.astype(object), labels.tolist(), masked:
        f = jaxgd.fit(model, (held, t), y, [1, 1])
        assert_allclose(f.predict((held, t)), np.where(t == 2, np.nan, y))
    for rows in pd.DataFrame([labels] * 2), [labels.tolist()] * 2, np.ma.stack([masked] * 2):
        f = jaxgd.fit_many(model, (jaxgd.each(rows), t), [y, 2 * y], [1, 1])
        assert_allclose(f.params, [[2, 3], [4, 6]])


@pytest.mark.parametrize(
    "jump",
    [lambda on: jnp.where(on, 1, 0), lambda on: on > 0.5, lambda on: jnp.arange(2.0)[1 * (on > 0)]],
)
def test_no_prediction_where_the_model_would_hide_a_gap(jump):
    x = pd.DataFrame({"on": [False, True, False, True], "unused": np.nan})
    f = jaxgd.fit(lambda p, x: p[0] + p[1] * jump(x["on"]), x, [1, 3, 2, 4], [0, 0])
    new = pd.DataFrame({"on": pd.array([True, None, False], "boolean"), "unused": np.nan})
    assert_allclose(f.predict(new), [3.5, np.nan, 1.5])
    assert np.isnan(f.band(new)).tolist() == [[False, True, False]] * 2


def test_gaps_in_a_prediction_whose_axes_happen_to_be_alike():
    x = np.random.default_rng(0).normal(size=(2, 20))
    f = jaxgd.fit(lambda p, x: p[0] * x[0] + p[1] * x[1], x, 2 * x[0] + 3 * x[1], [1, 1])
    assert_allclose(f.predict([[1, np.nan], [1, 1]]), [5, np.nan])
    gains = np.array([[1], [2], [1j]])
    f = jaxgd.fit(lambda p, x: p * gains * (x > 0), x[0], 2 * gains * (x[0] > 0), 1.0)
    curves = f.predict([1, np.nan, -1])
    for part in (np.real, np.imag):
        assert_allclose(part(curves), part(gains) * [2, np.nan, 0])


def test_missing_flag_on_a_grid_of_predictions():
    t, on = np.arange(1.0, 7), np.arange(6) % 2 == 0
    f = jaxgd.fit(lambda p, x: (p[0] * ~x[0] + p[1] * x[0]) * x[1], (on, t), (2 + on) * t, [1, 1])
    flags = np.ma.array([True, False, False], mask=[False, True, False])
    expected = np.outer([3, np.nan, 2], t[:2])
    assert_allclose(f.predict((flags[:, None], t[:2])), expected)
    assert_allclose(f.predict((flags, t[:2, None])), expected.T)


def test_frozendict_is_read_as_a_dict():
    start = {"slope": 0, "rest": frozendict(offset=0, flat=[0])}

    def model(p, x):
        return p["slope"] * x["t"] + p["rest"]["offset"] + p["rest"]["flat"][0]

    x, fixed = frozendict(t=[0, 1, 2]), frozendict(rest={"flat": True})
    f = jaxgd.fit(model, x, [1, 3, 5], start, fixed=fixed)
    assert_allclose([f.params["slope"], f.params["rest"]["offset"]], [2, 1])


def test_container_that_jax_cannot_open_is_named():
    class Settings(dict):
        pass

    with pytest.raises(TypeError, match="x0 holds a Settings"):
        jaxgd.minimize(lambda p: p["a"] ** 2, Settings(a=1.0))


def test_frames_of_predictors_with_their_points_in_different_orders():
    frame = pd.DataFrame(np.arange(6.0).reshape(2, 3), columns=["a", "b", "c"])
    x = jaxgd.each(frame), jaxgd.each(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="x: two pandas objects"):
        jaxgd.fit_many(lambda p, x: p * x[0] * x[1], x, np.ones((2, 3)), 1.0)


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize(
    "read",
    [lambda x: x.values[:, 1], lambda x: x[:, -1], lambda x: x.iloc[:, 1], lambda x: x.T[1]],
)
def test_positions_are_refused_where_a_text_column_would_shift_them(read, position):
    def model(p, x):
        return p * read(x)

    named = FRAME.copy()
    named.insert(position, "id", "text")
    with pytest.raises(ValueError, match=r"columns \['id'\] do not hold numbers"):
        jaxgd.fit(model, named, Y, 1.0)
    with pytest.raises(ValueError, match=r"columns \['id'\] do not hold numbers"):
        jaxgd.minimize(lambda p, x: jnp.sum(model(p, x) ** 2), 1.0, (named,))

    f = jaxgd.fit(lambda p, x: model(p, x[["a", "b"]]) * x.shape[0], named, 80 * FRAME.b, 1.0)
    assert_allclose(f.params, 2)


def test_a_prediction_lacks_only_the_rows_that_a_gap_decides():
    t = np.arange(6.0)
    gappy = np.where(t == 3, np.nan, t)
    f = jaxgd.fit(lambda p, t: p * (t - jnp.nanmin(t)), gappy, 2 * t, 1.0)
    assert_allclose(f.predict(gappy), 2 * gappy)
    assert_allclose(jax.jit(f.predict)(gappy), 2 * gappy)
    assert np.isnan(f.band(gappy)).tolist() == [list(t == 3)] * 2
    f = jaxgd.fit(lambda p, t: p * jnp.cumsum(t > 0), t, 2 * t, 1.0)
    assert_allclose(f.predict(gappy), np.where(t < 3, 2 * t, np.nan))
    assert_allclose(f.predict([1, np.nan, 1]), [2, np.nan, np.nan])


def test_a_prediction_is_a_constant_inside_a_transformation():
    t = np.arange(6.0)
    f = jaxgd.fit(lambda p, t: jnp.exp(-p * t), t, np.exp(-t / 2), 1.0)
    half_life = jaxgd.minimize(lambda s: (f.predict(s) / f.predict(0.0) - 0.5) ** 2, 1.0)
    assert_allclose(half_life.x, 2 * np.log(2), rtol=1e-6)
    assert_allclose(jax.jit(lambda s: s * f.band(t)[0])(2.0), 2 * np.exp(-t / 2), rtol=1e-5)


def test_a_prediction_matches_columns_by_name():
    f = jaxgd.fit(lambda p, x: x @ p, FRAME[["b", "a"]], Y, [0, 0])
    assert_allclose(f.predict(FRAME.iloc[0]), Y[0])
    assert_allclose(f.predict(FRAME.assign(y=Y)), Y)
    with pytest.raises(ValueError, match=r"\['b'\] .* are missing"):
        f.predict(FRAME.rename(columns={"b": "B"}))


def test_a_prediction_reads_flags_and_labels_as_the_fit_did():
    f = jaxgd.fit(lambda p, x: p * (x[0] + x[1]), ([0, 1, 1], [1, 0, 1]), [2, 2, 4], 1.0)
    assert_allclose(f.predict((np.array([True]),) * 2), [4])
    f = jaxgd.fit(lambda p, i: p[i], [0, 1, 1], [3, 5, 5], [1, 1])
    assert_allclose(f.predict([1, 0.9]), [5, np.nan])


def test_prediction_at_an_x_of_which_a_part_is_shared():
    t, doses = np.arange(4.0), np.array([1.0, 2, 4])
    x, y = {"t": t, "dose": jaxgd.each(doses)}, 3 * doses[:, None] * t
    f = jaxgd.fit_many(lambda p, x: p * x["dose"] * x["t"], x, y, 1.0)
    assert_allclose(f.predict(x), y)


@pytest.mark.parametrize("options", [{"method": "bfgs"}, {"prox": jaxgd.prox.l1(1e-9)}])
def test_a_row_that_is_left_out_may_be_outside_the_models_domain(options):
    up, down = np.arange(1.0, 7), np.array([np.nan, 1.5, 2, 2.5, 3, 3.5])
    y = 3 * np.sqrt(np.nan_to_num(up - down))
    f = jaxgd.fit(lambda p, x: p[0] * (x[0] - x[1]) ** p[1], (up, down), y, [1, 1.1], **options)
    assert_allclose(f.params, [3, 0.5], rtol=1e-6)


def test_data_whose_squares_overflow_are_refused():
    t = np.arange(6, dtype=np.float32)
    with pytest.raises(ValueError, match="overflows float32"):
        jaxgd.fit(lambda p, t: p * t, t, 2e20 * t, np.float32(1e20))


def test_padding_that_no_earlier_row_depends_on():
    x = np.array([1, 3, 2, 5, np.nan, np.nan])
    f = jaxgd.fit(lambda p, x: p * np.tri(6) @ x, x, 2 * np.cumsum(x), 1.0)
    assert_allclose(f.params, 2)


def test_a_fixed_parameter_with_no_slope_does_not_stop_bfgs():
    t = np.arange(6.0)
    start, y = {"a": 1.0, "tau": 1.5, "beta": 0.6}, 2 * np.exp(-np.sqrt(t / 1.5))

    def stretched(p, t):
        return p["a"] * jnp.exp(-((t / p["tau"]) ** p["beta"]))

    f = jaxgd.fit(stretched, t, y, start, fixed=["tau"], method="bfgs")
    assert_allclose([f.params["a"], f.params["beta"]], [2, 0.5], rtol=1e-6)
