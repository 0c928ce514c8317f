import _thread

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import ConvergenceWarning, Status, train

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 3)).astype("float32")
DATA = X, X @ np.array([1, -2, 3], "float32")
START = jnp.zeros(3)


def loss(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def dropout_loss(w, batch, key):
    return loss(w * jax.random.bernoulli(key, 0.9, w.shape) / 0.9, batch)


def test_every_row_once_an_epoch_in_a_new_order_with_fresh_keys():
    rows, keys = [], []

    def watched(w, batch, key):
        jax.debug.callback(
            lambda b, k: (rows.extend(b.tolist()), keys.append(float(k))),
            batch,
            jax.random.uniform(key),
            ordered=True,
        )
        return w * jnp.mean(batch)

    t = train(
        watched, jnp.ones(()), np.arange(10), batch_size=4, epochs=2, optimizer=optax.sgd(0.0)
    )
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]
    assert len(set(keys)) == 6
    assert_allclose(t.history.loss, 4.5, rtol=1e-6)


def test_resuming_is_exact():
    options = {
        "optimizer": optax.adam(optax.cosine_decay_schedule(0.1, 30)),
        "key": 3,
        "validation": DATA,
        "patience": 50,
    }
    whole = train(dropout_loss, START, DATA, epochs=7, **options)
    part = train(dropout_loss, START, DATA, epochs=3, **options)
    rest = train(dropout_loss, START, DATA, epochs=4, resume=part, **options)
    assert rest.epochs == 7
    assert_array_equal(rest.params, whole.params)
    assert_array_equal(rest.history.loss, whole.history.loss)


def test_patience_returns_the_best_on_validation():
    validation = X, DATA[1] / 2
    t = train(
        loss, START, DATA, optimizer=optax.sgd(0.02), epochs=500, validation=validation, patience=3
    )
    curve = np.asarray(t.history.validation_loss)
    assert (t.status, t.epochs, len(curve)) == (
        Status.CONVERGED,
        curve.argmin() + 4,
        curve.argmin() + 4,
    )
    assert_allclose(loss(t.params, validation), curve.min(), rtol=1e-5)


def test_state_aux_frozen_parameters_and_dataframes():
    frame = pd.DataFrame({"x": X[:, 0], "y": 2 * X[:, 0] + 1})

    def stateful(p, batch, model_state):
        error = p["a"] * batch["x"] + p["b"] - batch["y"]
        return jnp.mean(error**2), (
            {"seen": model_state["seen"] + len(error)},
            {"mean": jnp.mean(batch["x"])},
        )

    t = train(
        stateful,
        {"a": 0, "b": 1},
        frame,
        optimizer=optax.adamw(0.1, weight_decay=1e-3),
        epochs=60,
        fixed=["b"],
        has_aux=True,
        model_state={"seen": 0},
    )
    assert (t.params["b"], t.model_state["seen"]) == (1, 60 * 70)
    assert_allclose(t.params["a"], 2, atol=0.02)
    assert_allclose(t.history.aux["mean"], X[:, 0].mean(), atol=1e-6)


def test_nan_returns_the_last_finite_parameters():
    with pytest.warns(ConvergenceWarning, match="NaN"):
        t = train(
            lambda w, batch: w + 0 * jnp.log(w),
            jnp.array(6.5),
            np.zeros(4),
            optimizer=optax.sgd(1.0),
            batch_size=1,
            epochs=9,
        )
    assert (t.status, t.params) == (Status.NON_FINITE, 0.5)


@pytest.mark.usefixtures("keyboard")
def test_ctrl_c_keeps_the_work(monkeypatch, capsys):
    monkeypatch.setattr("tqdm.std.tqdm.update", lambda *_: _thread.interrupt_main())
    with pytest.warns(ConvergenceWarning, match="Ctrl-C"):
        t = train(loss, START, DATA, epochs=10**5, progress=True)
    assert t.status == Status.STOPPED
    assert_array_equal(t.params, train(loss, START, DATA, epochs=int(t.epochs)).params)
    assert "loss=" in capsys.readouterr().err


@pytest.mark.parametrize("mapper", [jax.vmap, jaxgd.batch])
def test_mapped_over_seeds_and_rates(mapper):
    def run(seed, rate):
        return train(
            dropout_loss, START, DATA, optimizer=optax.sgd(rate), key=jax.random.key(seed), epochs=8
        )

    t = mapper(run)(jnp.arange(3), jnp.array([0.01, 0.1, 1e9]))
    assert t.status.tolist() == [Status.MAX_STEPS, Status.MAX_STEPS, Status.NON_FINITE]
    assert_allclose(t.params[1], run(1, 0.1).params, rtol=1e-4)


def test_second_call_compiles_nothing(compilations):
    train(loss, START, DATA, optimizer=optax.adam(0.1), epochs=2)
    compilations.clear()
    t = train(loss, START, (X, -DATA[1]), optimizer=optax.adam(0.2), epochs=80, key=1)
    assert not compilations
    assert_allclose(t.params, [-1, 2, -3], atol=0.01)


def test_validation_loss_of_nan_is_no_success():
    with pytest.warns(ConvergenceWarning, match="validation loss"):
        t = train(loss, START, DATA, validation=(X, DATA[1] * np.nan), patience=3, epochs=20)
    assert t.status == Status.NON_FINITE


def test_model_state_of_nan_is_no_success():
    def spread(w, batch, model_state):
        return loss(w, batch), model_state + jnp.var(batch[1], ddof=1)

    with pytest.warns(ConvergenceWarning):
        t = train(spread, START, DATA, batch_size=23, model_state=0.0)  # the last batch has 1 row
    assert np.isfinite(t.model_state)


def test_a_run_that_stopped_early_resumes_only_with_more_patience():
    options = {"optimizer": optax.adam(0.3), "validation": DATA, "epochs": 100}
    t = train(dropout_loss, START, DATA, patience=2, **options)
    again = train(dropout_loss, START, DATA, patience=2, resume=t, **options)
    assert (again.epochs, again.status) == (t.epochs, Status.CONVERGED)
    assert_array_equal(again.history.loss, t.history.loss)
    assert train(dropout_loss, START, DATA, patience=3, resume=t, **options).epochs > t.epochs


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_resuming_on_new_validation_data_forgets_the_old_best_loss(wrap):
    options = {"optimizer": optax.sgd(0.05), "epochs": 200, "patience": 3, "batch_size": 70}
    first = train(loss, START, DATA, validation=(X, DATA[1] / 2), **options)
    assert first.status == Status.CONVERGED
    shifted = X, DATA[1] + 10 * np.random.default_rng(1).normal(size=70).astype("float32")
    t = wrap(lambda: train(loss, START, shifted, validation=shifted, resume=first, **options))()
    assert_allclose(t.params, np.linalg.lstsq(*shifted)[0], atol=0.05)


def test_resume_with_other_options_is_refused():
    t = train(loss, START, DATA)
    with pytest.raises(ValueError, match="resume needs validation"):
        train(loss, START, DATA, resume=t, validation=DATA)
    with pytest.raises(ValueError, match="dtype"):
        train(loss, np.zeros(3), DATA, resume=t)


def test_state_or_aux_of_the_wrong_form_is_refused():
    with pytest.raises(ValueError, match="kinds of number"):
        train(lambda w, _, model_state: (w**2, model_state / 2), 1.0, X, model_state=np.array(0))
    with pytest.raises(ValueError, match="aux of means"):
        train(lambda w, batch: (w**2, batch), 1.0, X, has_aux=True)


def test_a_loss_that_blows_up_is_no_success():
    def run(rate):
        return train(loss, START, DATA, optimizer=optax.sgd(rate), epochs=10)

    with pytest.warns(ConvergenceWarning, match="grew"):
        assert run(1.5).status == Status.DIVERGED
    assert jax.vmap(run)(jnp.array([0.1, 1.5])).success.tolist() == [True, False]


@pytest.mark.parametrize("options", [{}, {"epochs": 9, "validation": DATA, "patience": 2}])
def test_a_blow_up_in_the_first_epoch_is_no_success(options):
    with pytest.warns(ConvergenceWarning, match="grew"):
        t = train(loss, START, DATA, optimizer=optax.sgd(1.5), batch_size=4, **options)
    assert t.status == Status.DIVERGED


@pytest.mark.parametrize(("rate", "patience"), [(100.0, None), (1.3, 3)])
def test_a_short_run_that_ends_far_above_its_start_is_no_success(rate, patience):
    data = jax.tree.map(lambda a: a[:70], DATA)
    options = {"validation": data, "patience": patience, "epochs": 50 if patience else 1}
    with pytest.warns(ConvergenceWarning, match="grew"):
        t = train(loss, START, data, optimizer=optax.sgd(rate), **options)
    assert t.status == Status.DIVERGED


def test_an_outlier_in_the_last_batch_is_no_blow_up():
    x = np.random.default_rng(0).normal(size=(330, 3)).astype("float32")
    y = np.where(np.arange(330) < 3, 30, x[:, 0] / 10)
    assert jax.vmap(lambda key: train(loss, START, (x, y), key=key))(jnp.arange(100)).success.all()


@pytest.mark.parametrize("epochs", [1, 2, 6])
@pytest.mark.parametrize("batch_size", [8, 100])
def test_adam_leaving_an_exact_fit_has_not_diverged(epochs, batch_size):
    x = np.linspace(-1, 1, 100, dtype="float32")

    def error(w, batch):
        return jnp.mean((w * batch[0] - batch[1]) ** 2)

    data = x, (x.astype(float) * np.pi).astype("float32")
    t = train(error, np.float32(np.pi), data, epochs=epochs, batch_size=batch_size)
    assert t.success
    assert_allclose(t.params, np.pi, atol=0.01)


@pytest.mark.parametrize("epochs", [1, 3])
def test_easy_first_rows_do_not_make_a_run_diverge(epochs):
    x = np.linspace(-1, 1, 200, dtype="float32")
    data = np.vander(x, 3), np.exp(-200 * x**2)

    def run(key):
        return train(loss, START, data, batch_size=1, epochs=epochs, key=key)

    assert jax.vmap(run)(jax.random.split(jax.random.key(0), 100)).success.all()
