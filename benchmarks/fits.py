"""`fit_many`, with error bars, against ndoptimize, jaxopt and optimistix."""

import jax
import jax.numpy as jnp
import jaxopt
import lineax
import ndoptimize
import numpy as np
import optimistix
from fit_problems import PROBLEMS
from harness import Comparison, at_loosest_tolerance, best, evaluation_time, mapped_forms, measure

import jaxgd

# A fit is right if it is within this many standard errors of the minimum, in every parameter.
SLACK = {"float64": 1e-3, "float32": 3e-2}
TOLERANCES = [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8]
# The JAX peers are several times slower, so they are timed on this share of the data sets.
SAMPLE = 8


def residuals(problem, x):
    def residual(p, y):
        expected = problem.model(p, x)
        if problem.loss == "poisson":  # deviance residuals
            deviance = 2 * (expected - y - jax.scipy.special.xlogy(y, expected / y.clip(1)))
            return jnp.sign(expected - y) * jnp.sqrt(deviance.clip(jnp.finfo(y.dtype).eps))
        return (
            jnp.where(jnp.isnan(y), 0, expected - jnp.nan_to_num(y))
            if problem.gaps
            else expected - y
        )

    return residual


def jax_peers(residual, start):
    def with_jaxopt(y, tol):
        solver = jaxopt.LevenbergMarquardt(
            residual, tol=tol, maxiter=100, solver="cholesky", materialize_jac=True
        )
        return solver.run(start, y).params

    def with_optimistix(y, tol):
        solver = optimistix.LevenbergMarquardt(
            tol, tol, linear_solver=lineax.Normal(lineax.Cholesky())
        )
        return optimistix.least_squares(
            residual, solver, start, y, max_steps=100, throw=False
        ).value

    for name, solve in (("jaxopt", with_jaxopt), ("optimistix", with_optimistix)):
        for form, mapped in mapped_forms(solve).items():
            yield f"{name} {form}", mapped


def checker(problem, x, y, start, dtype):
    """The share of right fits, among the first `len(y)`."""
    options = {**problem.options, "dtype": "float64"}
    exact = jaxgd.fit_many(problem.model, x, y, start, tol=0, max_steps=15, **options)
    usual = jaxgd.fit_many(problem.model, x, y, start, **options)
    slack = SLACK[dtype] * np.nanmedian(usual.stderr, axis=0)

    def check(params):
        errors = np.asarray(params)[: len(y)] - exact.params[: len(params)]
        return np.mean(np.all(np.abs(errors) <= slack, axis=1))

    return check


def compare(name, dtype):
    problem = PROBLEMS[name]
    x, y = problem.x.astype(dtype), problem.data(problem.count).astype(dtype)
    start, lower, options = np.array(problem.start, dtype), problem.lower, problem.options
    check = checker(problem, x, y, start, dtype)
    jax.clear_caches()  # so that the first call below is a cold one
    ours = measure(
        "jaxgd",
        lambda: jaxgd.fit_many(problem.model, x, y, start, **options),
        lambda f: check(f.params),
    )
    enough, peers = ours.right - 0.005, []
    if problem.by_hand:
        names = tuple(f"p{i}" for i in range(len(start)))
        model = ndoptimize.model(parameters=names, inputs=("x",), cache=False)(problem.by_hand)

        def with_ndoptimize(tol):
            bound = -np.inf if lower is None else np.array(lower)
            return ndoptimize.least_squares(
                model, x[:, None], y, problem.noise**2, start, bound, tolerance=tol
            ).parameters

        peers.append(
            at_loosest_tolerance("ndoptimize", with_ndoptimize, check, TOLERANCES[1:], enough)
        )
    with jax.enable_x64(dtype == "float64"):
        residual, sample = residuals(problem, jnp.asarray(x)), jnp.asarray(y[: len(y) // SAMPLE])
        for peer, solve in jax_peers(residual, jnp.asarray(start)) if lower is None else ():
            timing = at_loosest_tolerance(
                peer, lambda tol, solve=solve: solve(sample, tol), check, TOLERANCES, enough
            )
            peers.append(timing.scaled(len(y) / len(sample)))
        evaluation = evaluation_time(
            lambda p: (residual(p, sample[0]), jax.jacfwd(residual)(p, sample[0]).T), start
        )
    evaluations = jaxgd.fit_many(problem.model, x, y, start, **options).nfev.sum()
    return Comparison(
        f"{name}, {dtype}", ours, best(peers), evaluation * int(evaluations) / ours.cores
    )


def rows(wanted):
    for name in PROBLEMS:
        for dtype in SLACK:
            if wanted(f"{name}, {dtype}"):
                yield "fit_many", compare(name, dtype)
