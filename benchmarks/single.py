"""One solve at a time: compiled, eager and cold."""

import functools

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix
import scipy.optimize
from fit_problems import PROBLEMS as FITS
from harness import Comparison, Timing, at_loosest_tolerance, best, evaluation_time, measure, once
from starts import double_wells, rosenbrock, three_bumps, wavy

import jaxgd

# An answer is right if it is this near the minimum, beside the minimum's largest entry.
SLACK = {"float64": 1e-6, "float32": 2e-3}
TOLERANCES = [10.0**-k for k in range(1, 12)]


def logistic(w, features, labels):
    return jnp.mean(jax.nn.softplus(-labels * (features @ w))) + 1e-4 * w @ w


def logistic_data(rows, columns):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, columns)) * np.geomspace(1, 0.2, columns)
    return features, np.sign(features @ rng.normal(size=columns) / 4 + rng.logistic(size=rows))


def smoothing(x, signal):
    return jnp.sum(jnp.sqrt(1 + (x - signal) ** 2)) + 2 * jnp.sum((x[1:] - x[:-1]) ** 2)


def poisson_regression(w, features, labels):
    return jnp.mean(jnp.exp(features @ w) - (labels + 1) * (features @ w))


def robust(w, features, labels):
    return jnp.mean(jnp.sqrt(1 + (features @ w - labels) ** 2))


def squared_hinge(w, features, labels):
    return jnp.mean(jnp.maximum(0, 1 - labels * (features @ w)) ** 2) + 1e-3 * w @ w


def problems():
    yield "Rosenbrock, 2", rosenbrock, np.array([-1.2, 1]), ()
    yield "logistic regression, 20,000 × 200", logistic, np.zeros(200), logistic_data(20_000, 200)
    yield (
        "smoothing, 200,000",
        smoothing,
        np.zeros(200_000),
        (np.random.default_rng(0).normal(size=200_000),),
    )
    yield (
        "Poisson regression, 2,000 × 20",
        poisson_regression,
        np.zeros(20),
        logistic_data(2000, 20),
    )
    yield "robust regression, 50,000 × 60", robust, np.zeros(60), logistic_data(50_000, 60)
    # Added after the tuning.
    features, labels = logistic_data(30_000, 150)
    standardised = features / features.std(axis=0), labels
    yield "squared hinge, standardised, 30,000 × 150", squared_hinge, np.zeros(150), standardised


def peers(fun, is_small):
    """Each takes (x0, args, tolerance)."""

    def with_optax(x0, args, tol):
        def value(x):
            return fun(x, *args)

        def step(carry):
            x, state = carry
            f, grad = optax.value_and_grad_from_state(value)(x, state=state)
            updates, state = optax.lbfgs().update(
                grad, state, x, value=f, grad=grad, value_fn=value
            )
            return x + updates, state

        def goes_on(carry):
            count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
            return (count == 0) | ((count < 300) & (jnp.abs(grad).max() > tol))

        return jax.lax.while_loop(goes_on, step, (x0, optax.lbfgs().init(x0)))[0]

    def with_optimistix(x0, args, tol):
        solver = (optimistix.BFGS if is_small else optimistix.LBFGS)(tol, tol)
        return optimistix.minimise(
            lambda x, args: fun(x, *args), solver, x0, args, max_steps=1000, throw=False
        ).value

    def with_jaxopt(x0, args, tol):
        return jaxopt.LBFGS(fun, tol=tol, maxiter=300).run(x0, *args).params

    compiled = {"optax L-BFGS": with_optax, "optimistix": with_optimistix, "jaxopt": with_jaxopt}
    return {name: jax.jit(solve) for name, solve in compiled.items()} | {
        "scipy": scipy_minimizer(fun, "L-BFGS-B")
    }


def scipy_minimizer(fun, method):
    value_and_grad = jax.jit(jax.value_and_grad(fun))

    def solve(x0, args, tol):
        def evaluate(x):
            return tuple(np.asarray(a, float) for a in value_and_grad(x.astype(x0.dtype), *args))

        options = {"gtol": tol} | ({"ftol": 0} if method == "L-BFGS-B" else {})
        return scipy.optimize.minimize(
            evaluate, np.asarray(x0, float), jac=True, method=method, options=options
        ).x

    return solve


def compiled_rows(wanted):
    for name, fun, start, data in filter(lambda problem: wanted(problem[0]), problems()):
        exact = jaxgd.minimize(fun, start, data, method="newton").x
        for dtype, slack in SLACK.items():

            def check(x, slack=slack, exact=exact):
                return np.abs(x - exact).max() <= slack * np.abs(exact).max()

            with jax.enable_x64(dtype == "float64"):
                x0, args = jax.tree.map(lambda a, dtype=dtype: jnp.asarray(a, dtype), (start, data))
                solve = jax.jit(functools.partial(jaxgd.minimize, fun))
                points = jax.jit(lambda x0, args, solve=solve: solve(x0, args).x)
                ours = measure("jaxgd", functools.partial(points, x0, args), check)
                others = [
                    at_loosest_tolerance(
                        peer, functools.partial(run, x0, args), check, TOLERANCES, 1
                    )
                    for peer, run in peers(fun, len(start) <= 100).items()
                ]
                evaluation = evaluation_time(jax.value_and_grad(fun), x0, *args)
                floor = evaluation * int(solve(x0, args).nfev)
            yield "one solve", Comparison(f"{name}, {dtype}", ours, best(others), floor)


SMALL = {
    "sin x + sin(10x/3)": (wavy, np.array([-1.3])),
    "Rosenbrock, 2": (rosenbrock, np.array([-1.2, 1])),
    "three bumps, 3": (three_bumps, np.ones(3)),
    "double wells, 20": (double_wells, np.linspace(0.2, 2, 20)),
}


def first_call(name, run):
    """Each call compiles afresh, in a process that is warm otherwise."""

    def afresh():
        jax.clear_caches()
        return once(run)[:2]

    wall, busy = afresh()
    return Timing(name, wall, wall, busy / wall, 1.0, lambda: afresh()[0])


def eager_minimize(name, fun, x0):
    ours = measure("jaxgd", lambda: jaxgd.minimize(fun, x0))
    with jax.enable_x64():
        forms = {method: scipy_minimizer(fun, method) for method in ("BFGS", "L-BFGS-B")}
        peer = best(
            measure(f"scipy {m}", functools.partial(run, x0, (), 1e-6)) for m, run in forms.items()
        )
        yield "repeated eager call", Comparison(f"minimize: {name}", ours, peer)
        ours = first_call("jaxgd", lambda: jaxgd.minimize(fun, x0))
        peer = first_call(
            "optimistix",
            lambda: optimistix.minimise(
                lambda x, _: fun(x), optimistix.BFGS(1e-8, 1e-8), x0, throw=False
            ),
        )
        yield "first call", Comparison(f"minimize: {name}", ours, peer)


def eager_fit(name):
    model, x, y, start = (
        FITS[name].model,
        FITS[name].x,
        FITS[name].data(1)[0],
        np.array(FITS[name].start, float),
    )
    ours = measure("jaxgd", lambda: jaxgd.fit(model, x, y, start))
    with jax.enable_x64():
        value, jacobian = jax.jit(model), jax.jit(jax.jacfwd(model))

        def curve_fit():
            return scipy.optimize.curve_fit(
                lambda x, *p: np.asarray(value(np.array(p), x)),
                x,
                y,
                start,
                jac=lambda x, *p: np.asarray(jacobian(np.array(p), x)),
            )

        yield (
            "repeated eager call",
            Comparison(f"fit: {name}", ours, measure("scipy curve_fit", curve_fit)),
        )
        solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
        ours = first_call("jaxgd", lambda: jaxgd.fit(model, x, y, start))
        peer = first_call(
            "optimistix",
            lambda: optimistix.least_squares(lambda p, _: model(p, x) - y, solver, start),
        )
        yield "first call", Comparison(f"fit: {name}", ours, peer)


def rows(wanted):
    yield from compiled_rows(wanted)
    for name in filter(wanted, SMALL):
        yield from eager_minimize(name, *SMALL[name])
    for name in filter(wanted, ["Gaussian peak, 4 × 64", "damped sine, 5 × 200"]):
        yield from eager_fit(name)
