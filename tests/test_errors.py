"""Bad input is refused before any compiling, with the argument's name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from problems import line

import jaxgd
from jaxgd import each, fit, fit_many, minimize

X = np.arange(5.0)
SERIES = pd.Series(X)
FRAME = pd.DataFrame({"a": X, "b": X})


def bowl(x):
    return jnp.sum(x**2)


CASES = [
    (
        "args holds integers",
        lambda: minimize(lambda x, t: bowl(x - t), np.ones(1, "f4"), np.array([2**40])),
    ),
    ("data holds integers", lambda: jaxgd.train(jnp.dot, np.ones(1, "f4"), np.array([2**40]))),
    ("an argument holds integers", lambda: jaxgd.batch(jnp.sin, dtype="f4")(np.array([2**40]))),
    ("first or the last", lambda: fit(jnp.outer, [np.nan, 1], np.ones((2, 2)), [1, 1])),
    ("x holds dates", lambda: fit(line, list(pd.date_range("2020", periods=5)), X, [1, 1])),
    ("x holds dates", lambda: fit(line, pd.date_range("2020", periods=5, tz="UTC"), X, [1, 1])),
    (
        "y and x: two pandas objects have the same labels",
        lambda: fit_many(jnp.multiply, each(SERIES[::-1]), pd.DataFrame(np.eye(5)), 1.0),
    ),
    ("fun must return a scalar", lambda: minimize(lambda x: x**2, [1, 2])),
    ("has_aux", lambda: minimize(lambda x: (x, x), 1.0)),
    ("fun passes.*jax.numpy", lambda: minimize(lambda x: np.sum(np.sin(x)), [1, 2])),
    ("fun branches", lambda: minimize(lambda x: x if x > 0 else -x, 1.0)),
    ("x0 is empty", lambda: minimize(bowl, [])),
    (r"x0\['a'\] is not finite", lambda: minimize(bowl, {"a": np.nan})),
    ("method 'simplex'", lambda: minimize(bowl, 1.0, method="simplex")),
    ("method must be", lambda: minimize(bowl, 1.0, method=optax.adam)),
    ("learning_rate", lambda: jaxgd.GD(-1)),
    ("tol", lambda: minimize(bowl, 1.0, tol=-1)),
    ("max_steps", lambda: minimize(bowl, 1.0, max_steps=1.5)),
    ("bounds are crossed", lambda: minimize(bowl, 1.0, bounds=(2, 1))),
    ("unknown key 'b'", lambda: minimize(lambda p: p["a"] ** 2, {"a": 1}, bounds=({"b": 0}, None))),
    ("unknown key 'b'", lambda: minimize(lambda p: p["a"] ** 2, {"a": 1}, fixed=["b"])),
    ("ambiguous.*arrays", lambda: minimize(bowl, [1, 2], bounds=[(0, 1), (2, 3)])),
    (r"lower bound has shape \(3,\)", lambda: minimize(bowl, [1, 2], bounds=(np.zeros(3), None))),
    ("fixed takes booleans", lambda: minimize(bowl, [1, 2], fixed=[0, 1])),
    ("BFGS on 1,000,000.*lbfgs", lambda: minimize(bowl, np.ones(10**6), method="bfgs")),
    ("history=True would need", lambda: minimize(bowl, np.ones(10**6), history=True)),
    ("prox needs", lambda: minimize(bowl, 1.0, method="newton", prox=jaxgd.prox.l1(1))),
    ("args has masked", lambda: minimize(lambda x, a: x, 1.0, (np.ma.masked_equal(X, 1),))),
    ("callback", lambda: jax.jit(lambda x: minimize(bowl, x, callback=print))(1.0)),
    ("index 2 is out of range", lambda: fit(lambda p, x: p[0] + p[2] * x, X, X, [0, 0])),
    ("index -3 is out of range", lambda: minimize(lambda x: x[-3] ** 2, [0, 0])),
    ("weight must be finite", lambda: jaxgd.prox.l1([0, np.inf])),
    ("validation must hold arrays, not 0.2", lambda: jaxgd.train(jnp.dot, 1.0, X, validation=0.2)),
    ("loss must be", lambda: fit(line, X, X, [0, 0], loss="l1")),
    (r"shape \(4,\), but y has shape \(5,\)", lambda: fit(line, X[:4], X, [0, 0])),
    (r"shape \(5, 5\), but y", lambda: fit(lambda p, x: p * x + x[:, None], X, X, 1.0)),
    ("y is infinite in row 2", lambda: fit(line, X, [0, 1, np.inf, 3, 4], [0, 0])),
    ("x is infinite in row 0", lambda: fit(line, [np.inf, 1, 2, 3, 4], X, [0, 0])),
    ("sigma is zero or less in row 0", lambda: fit(line, X, X, [0, 0], sigma=X)),
    ("sigma has shape", lambda: fit(line, X, X, [0, 0], sigma=[1, 2])),
    ("negative count in row 0", lambda: fit(line, X, X - 1, [1, 1], loss="poisson")),
    ("too few points: 1 usable", lambda: fit(line, [0, 1], [1, np.nan], [0, 0])),
    ("different orders", lambda: fit(line, SERIES, SERIES[::-1], [0, 0])),
    ("x holds dates", lambda: fit(line, pd.Series(pd.date_range("2020", periods=5)), X, [0, 0])),
    ("y holds text", lambda: fit(line, X, list("abcde"), [0, 0])),
    ("p0: each", lambda: fit_many(line, X, np.ones((3, 5)), each(np.ones((2, 2))))),
    ("sigma has shape.*each", lambda: fit_many(line, X, np.ones((3, 5)), [0, 0], sigma=np.ones(3))),
    ("batch_dims", lambda: fit_many(line, X, X, [0, 0])),
    ("in_axes", lambda: jaxgd.batch(jnp.add)(X, X[:3])),
    ("bounds must.*finite", lambda: jaxgd.multistart(bowl, 8, bounds=(0, np.inf))),
    ("same number of rows", lambda: jaxgd.train(lambda p, b: p, 1.0, (X, X[:3]))),
    ("its rows or its columns", lambda: jaxgd.train(lambda p, b: p, 1.0, [list(X), list(X)])),
    ("resume must be", lambda: jaxgd.train(lambda p, b: p, 1.0, X, resume=True)),
    ("args: two pandas", lambda: minimize(jnp.add, 1.0, (SERIES, SERIES[::-1]))),
    ("arguments: two pandas", lambda: jaxgd.batch(jnp.add)(SERIES, SERIES[::-1])),
    ("y: two pandas", lambda: fit_many(line, X, [SERIES, SERIES[::-1]], [0, 0])),
    ("y and sigma: two", lambda: fit(line, X, FRAME, [0, 0], sigma=FRAME[["b", "a"]])),
    ("need validation", lambda: jaxgd.train(lambda p, b: p, 1.0, X, patience=2)),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_bad_input(message, call, compilations):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()
    assert not compilations
