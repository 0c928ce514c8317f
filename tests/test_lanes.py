"""The fast forms of a batch give what the plain forms give."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax import lax
from numpy.testing import assert_allclose
from problems import rosenbrock

import jaxgd
from jaxgd import _gram, _jaxpr, _kernel, _products, _scalars, _simd

FUNCTIONS = {
    "slices": lambda a: (a[::-1, 1:], a.T.reshape(2, 3), a[1, ::2], jnp.split(a, [1], axis=1), *a),
    "joins": lambda a: (jnp.stack([a, -a], 1), jnp.tile(a[0], 2), jnp.concatenate([a, a * 2], 1)),
    "pads": lambda a: (lax.pad(a, a[0, 0], ((1, 0, 1), (-1, 2, 0))), jnp.pad(a[0], (0, 2))),
    "windows": lambda a: lax.dynamic_update_slice(a, lax.dynamic_slice(a, (5, 0), (1, 2)), (0, 2)),
    "products": lambda a: (a @ a.T, a[0] @ a[1], jnp.outer(*a), jnp.tensordot(a, a)),
    "reductions": lambda a: (a.sum(0), a.max(), a.prod(1), (a > 0).any(1), (a > 0).all()),
    "masks": lambda a: (
        jnp.triu(a),
        jnp.eye(2, 3) * a,
        (a > 0) & True,
        (a > 0) | jnp.eye(2, 3, 1, bool),
    ),
    "precisions": lambda a: (a.astype("float32") * 2, a * 3, (a * 10).astype("int32") & 1),
    "oddities": lambda a: (jnp.flip(a[0, 0]), jax.grad(lambda a: jnp.sqrt(a)[0, 0])(a)),
    "gradient": jax.grad(lambda a: jnp.sum(jax.nn.softplus(a) * jnp.sin(a[:, :1]) ** 3)),
    "branches": lambda a: lax.switch((a[0, 0] * 2).astype(int), [jnp.exp, jnp.sqrt, jnp.abs], a),
    "scan": lambda a: lax.scan(lambda c, row: (c * row + a[0], c), a[1], a, reverse=True),
    "while": lambda a: lax.while_loop(lambda b: b[0, 0] > 0.1, lambda b: b / 2 - a[1] ** 2, a),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_simd_lanes_match_vmap(name):
    assert _simd.is_available()
    fun, rows = FUNCTIONS[name], np.random.default_rng(0).normal(size=(16, 2, 3))
    mapped = _simd.over_lanes(fun, rows[0])

    def run(rows):
        results = mapped(jnp.ones(16, bool), rows)
        return jax.tree.map(_simd.as_array, results, is_leaf=lambda a: isinstance(a, _simd.Entries))

    results, expected = map(jax.tree.leaves, (jax.jit(run)(rows), jax.vmap(fun)(rows)))
    for result, truth in zip(results, expected, strict=True):
        assert_allclose(result, truth, atol=1e-14, strict=True)


@pytest.mark.parametrize(
    "fun",
    [
        jnp.sort,
        lambda a: (a > 0) @ (a < 2),
        lambda a: a[a[0].astype(int)],
        lambda a: jnp.outer(a, jnp.ones(5000)).sum(),
    ],
)
def test_simd_lanes_refuse_what_they_cannot_do(fun):
    with pytest.raises(_scalars.UnsuitableError):
        _simd.over_lanes(fun, np.ones(3, "float32"))


@pytest.mark.parametrize(("n", "m"), [(2, 5), (5, 17), (3, 64), (7, 100), (9, 333), (3, 5001)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gram_matches_numpy(n, m, dtype):
    rows = np.random.default_rng(0).normal(size=(n, m)).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        gram = jax.jit(lambda rows: _gram.gram(list(rows), [])[0])(rows)
    assert_allclose(gram, rows @ rows.T, atol=20 * m * np.finfo(dtype).eps)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ij,ij->i", [(2, 3), (2, 3)]),
        ("jbi,kjb->bik", [(3, 5, 2), (4, 3, 5)]),
        ("ijk,kj", [(2, 3, 4), (4, 3)]),
        ("i,ij", [(2**16 + 4,), (2**16 + 4, 32)]),
        ("ij,i", [(2**16 + 9, 32), (2**16 + 9,)]),
    ],
)
def test_rewritten_products_match_numpy(subscripts, shapes):
    arrays = list(map(np.random.default_rng(0).standard_normal, shapes))
    product = _jaxpr.rewritten(lambda arrays: jnp.einsum(subscripts, *arrays), _products.faster)
    assert_allclose(product(arrays), np.einsum(subscripts, *arrays), atol=1e-10, strict=True)
    assert str(jax.make_jaxpr(product)(arrays)).count("reduce_sum") == 1


def test_a_tall_regression_matches_least_squares():
    rng = np.random.default_rng(0)
    features, y = rng.normal(size=(70_000, 30)), rng.normal(size=70_000)
    r = jaxgd.minimize(lambda w, a: jnp.sum((a @ w - y) ** 2), np.zeros(30), (features,))
    assert_allclose(r.x, np.linalg.lstsq(features, y)[0], atol=1e-9)


def test_fits_with_a_product_of_tiny_matrices_match_scipy():
    points, rng = np.linspace(0, 1, 24).reshape(12, 2) ** [1, 3], np.random.default_rng(0)
    y = np.tanh(points @ rng.uniform(0.3, 1, (20, 2, 2))) + 0.01 * rng.normal(size=(20, 12, 2))
    f = jaxgd.fit_many(lambda p, x: jnp.tanh(x @ p), points, y, np.eye(2))
    truth = scipy.optimize.leastsq(
        lambda p: (np.tanh(points @ p.reshape(2, 2)) - y[7]).ravel(), np.ones(4), xtol=1e-12
    )
    assert_allclose(f.params[7].ravel(), truth[0], atol=1e-5)


@pytest.mark.parametrize(
    ("fun", "fits"),
    [
        (lambda x: jnp.polyval(x, x), True),
        (lambda x: jnp.interp(x, jnp.arange(3.0), jnp.arange(3.0) ** 2), True),
        (lambda x: jax.checkpoint(jax.scipy.stats.norm.logcdf)(x), True),
        (lambda x: x.at[0].mul(2, unique_indices=True)[np.array([0, 0, 2])], None),
        (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (1,), "VALID"), False),
        (jnp.sort, False),
        (lambda x: jnp.linalg.solve(jnp.eye(3) + jnp.outer(x, x), x), False),
    ],
)
def test_any_operation_is_solved_in_one_kernel_or_without(fun, fits):
    def objective(x):
        return jnp.sum((x - jnp.array([0.3, 0.6, 1.4])) ** 2) + jnp.sum(fun(x)) / 100

    jaxpr = jax.make_jaxpr(jax.grad(objective))(jnp.ones(3))
    assert fits in (None, _kernel.fits_one_kernel(jaxpr))
    starts = np.random.default_rng(0).uniform(0.1, 1.5, (20, 3)).astype("float32")
    runs = jaxgd.batch(lambda x0: jaxgd.minimize(objective, x0))(starts)
    assert runs.success.all()
    assert_allclose(jax.vmap(jax.grad(objective))(runs.x), 0, atol=1e-3)


@pytest.mark.parametrize("n", [1, 3, 8])
def test_batched_fits_of_each_size_match_a_linear_solve(n):
    rng = np.random.default_rng(0)
    basis, y = rng.normal(size=(300, n)), rng.normal(size=(20, 300))
    f = jaxgd.fit_many(lambda p, basis: basis @ p, basis, y, np.ones(n))
    assert_allclose(f.params, np.linalg.lstsq(basis, y.T)[0].T, atol=1e-12)


def test_bounded_starts_end_where_they_do_alone():
    def solve(x0):
        return jaxgd.minimize(rosenbrock, x0, bounds=(-2, np.array([0.8, 2, 2])))

    starts = np.random.default_rng(0).uniform(-2, 2, (100, 3))
    runs = jaxgd.batch(solve)(starts)
    assert runs.success.all()
    assert_allclose(runs.x, [solve(x0).x for x0 in starts], atol=1e-7)


def test_tiny_fits_from_a_poor_start_match_scipy():
    t, rng = np.linspace(0, 4, 12), np.random.default_rng(0)
    y = rng.normal(rng.uniform(5, 500, (50, 1)) * np.exp(-rng.uniform(0.3, 2, (50, 1)) * t), 0.1)
    f = jaxgd.fit_many(lambda p, t: p[0] * jnp.exp(-p[1] * t), t, y, [1, 5])
    for row, params, cov in zip(y, f.params, f.cov):
        truth = scipy.optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), t, row, [row[0], 1])
        assert_allclose(params, truth[0], rtol=1e-6)
        assert_allclose(cov, truth[1], rtol=1e-4)


@pytest.mark.parametrize(
    "solve",
    [
        lambda x0: jaxgd.minimize(rosenbrock, x0),
        lambda x0: jaxgd.minimize(rosenbrock, x0, bounds=(-2, 2)),
        lambda x0: jaxgd.fit(lambda p, t: p[0] * t ** p[1], jnp.arange(1.0, 9), jnp.ones(8), x0),
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_tiny_problems_get_simd_lanes(solve, monkeypatch):
    built, over_lanes = [], _simd.over_lanes
    monkeypatch.setattr(_simd, "over_lanes", lambda *a: built.append(over_lanes(*a)) or built[-1])
    jax.jit(jax.vmap(solve)).lower(jnp.ones((32, 2)))
    assert len(built) == 3


@pytest.mark.parametrize(("n", "dtype"), [(7, "float64"), (8, "float32")])
def test_the_largest_problems_in_lanes_reach_their_minimum(n, dtype):
    def solve(centre):
        return jaxgd.minimize(lambda x: jnp.sum(x[::-1] ** 2 - jnp.cos(x - centre)), 0 * centre)

    centres = np.random.default_rng(0).uniform(-2, 2, (40, n)).astype(dtype)
    runs = jaxgd.batch(solve)(centres)
    assert runs.success.all()
    assert_allclose(2 * runs.x, np.sin(centres - runs.x), atol=np.finfo(dtype).eps ** 0.45)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function_runs_in_lanes_or_is_refused(dtype):
    def apply(name, a):
        return getattr(lax, name)(*[a + (name == "acosh")] * (2 if name in ("atan2", "pow") else 1))

    rows, taken = np.random.default_rng(0).uniform(0.1, 0.9, 16).astype(dtype), set()
    with jax.enable_x64(dtype == "float64"):
        for name in _jaxpr.FUNCTIONS:
            with contextlib.suppress(_scalars.UnsuitableError):
                mapped = _simd.over_lanes(functools.partial(apply, name), rows[0])
                results = _simd.as_array(jax.jit(mapped)(jnp.ones(16, bool), rows))
                assert_allclose(results, apply(name, rows), rtol=1e-5)
                taken.add(name)
    assert taken >= _jaxpr.FUNCTIONS - {"digamma", "lgamma"}


def test_a_batch_of_tiny_gamma_likelihoods_matches_scipy():
    def cost(p, sample):
        return -jax.scipy.stats.gamma.logpdf(sample, jnp.exp(p[0]), scale=jnp.exp(p[1])).sum()

    samples = np.random.default_rng(0).gamma(3, 2, (20, 6))
    runs = jaxgd.batch(lambda sample: jaxgd.minimize(cost, np.zeros(2), (sample,)))(samples)
    truth = [scipy.stats.gamma.fit(sample, floc=0)[::2] for sample in samples]
    assert_allclose(np.exp(runs.x), truth, rtol=1e-6)


def test_fits_of_stacked_curves_match_scipy():
    def quadratures(p, t, xp=jnp):
        return p[0] * xp.exp(-p[1] * t) * xp.stack([xp.cos(p[2] * t), xp.sin(p[2] * t)])

    t, start = np.linspace(0, 4, 30), np.array([5, 0.4, 2])
    y = np.random.default_rng(0).normal(quadratures(1.1 * start, t, np), 0.1, (20, 2, 30))
    f = jaxgd.fit_many(quadratures, t, y, start)
    truth, cov = scipy.optimize.curve_fit(
        lambda t, *p: quadratures(p, t, np).ravel(), t, y[7].ravel(), start, xtol=1e-12
    )
    assert_allclose(f.params[7], truth, rtol=1e-6)
    assert_allclose(f.cov[7], cov, rtol=1e-3, atol=1e-9)
