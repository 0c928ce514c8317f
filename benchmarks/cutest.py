"""Default `minimize` on CUTEst problems, beside scipy, jaxopt and optimistix.

`$JAXGD_DATA/cutest-best.json` maps each problem's name in `sif2jax` to its best known value.
"""

import argparse
import json
import os
import warnings
from pathlib import Path

import jax
import jaxopt
import numpy as np
import optimistix
import scipy.optimize
from harness import machine, print_table

import jaxgd


def with_jaxgd(fun, x0, bounds):
    r = jaxgd.minimize(fun, x0, bounds=bounds)
    return r.x, r.success, r.nfev


def with_scipy(fun, x0, bounds):
    evaluate = jax.jit(jax.value_and_grad(fun))
    r = scipy.optimize.minimize(
        lambda x: tuple(map(np.array, evaluate(x))),
        x0,
        jac=True,
        bounds=bounds and scipy.optimize.Bounds(*bounds),
    )
    return r.x, r.success, r.nfev


def with_jaxopt(fun, x0, bounds):
    solver = (jaxopt.LBFGSB if bounds else jaxopt.LBFGS)(fun, tol=1e-8, maxiter=5000)
    x, state = solver.run(np.clip(x0, *bounds), bounds) if bounds else solver.run(x0)
    return x, state.error <= solver.tol, state.num_fun_eval


def with_optimistix(fun, x0, bounds):
    if bounds:
        return None
    r = optimistix.minimise(
        lambda x, _: fun(x), optimistix.BFGS(1e-8, 1e-8), x0, max_steps=5000, throw=False
    )
    return r.value, r.result == optimistix.RESULTS.successful, r.stats["num_steps"]


SOLVERS = {
    "jaxgd, defaults": with_jaxgd,
    "scipy, defaults, exact gradient": with_scipy,
    "jaxopt L-BFGS and L-BFGS-B, 1e-8, 5,000 steps": with_jaxopt,
    "optimistix BFGS (no bounds), 1e-8, 5,000 steps": with_optimistix,
}


def polish(derivatives, x, bounds):
    """The value after projected Newton steps, written here so that no contestant is the judge."""
    lower, upper = bounds or (-np.inf, np.inf)
    for _ in range(50):
        value, grad, hessian = map(np.asarray, derivatives(x))
        free = ~(((x <= lower) & (grad >= 0)) | ((x >= upper) & (grad <= 0)))
        if not free.any() or not np.isfinite(hessian).all():
            break
        values, vectors = np.linalg.eigh(hessian[free][:, free])
        step = np.zeros(len(x))
        step[free] = vectors @ (
            grad[free] @ vectors / (np.abs(values) + 1e-16 * np.abs(values).max() + 1e-300)
        )
        trials = (np.clip(x - step / 2**k, lower, upper) for k in range(40))
        if (lower_point := next((t for t in trials if derivatives(t)[0] < value), None)) is None:
            break
        x = lower_point
    return float(derivatives(x)[0])


def outcomes(problem, best, solvers):
    """For each solver: solved, falsely successful, evaluations."""
    x0, args, bounds = np.asarray(problem.y0, float), problem.args, getattr(problem, "bounds", None)
    bounds = bounds and tuple(np.asarray(side, float) for side in bounds)

    def fun(x):
        return problem.objective(x, args)

    derivatives = jax.jit(lambda x: (*jax.value_and_grad(fun)(x), jax.hessian(fun)(x)))
    for solve in solvers.values():
        if (result := solve(fun, x0, bounds)) is None:
            yield False, False, np.nan
            continue
        x, success, evaluations = map(np.asarray, result)
        value = float(jax.jit(fun)(x))
        solved = value - best <= 1e-6 * max(1, abs(best))
        false = (
            success
            and not solved
            and value - polish(derivatives, x, bounds) > 1e-3 * max(1, abs(value))
        )
        yield solved, false, evaluations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true")
    solvers = dict(list(SOLVERS.items())[:1]) if parser.parse_args().no_peers else SOLVERS
    jax.config.update("jax_enable_x64", True)
    import sif2jax  # only now, since it makes some problems' data as it is imported

    warnings.simplefilter("ignore")
    best = json.loads((Path(os.environ["JAXGD_DATA"]) / "cutest-best.json").read_text())
    problems = {
        p.name: p
        for p in (
            *sif2jax.bounded_minimisation_problems,
            *sif2jax.unconstrained_minimisation_problems,
            *sif2jax.bounded_quadratic_problems,
        )
    }
    table = np.array([list(outcomes(problems[name], best[name], solvers)) for name in best], float)
    print(f"{machine()}. {len(best)} problems.\n")
    print_table(
        ["", "solved", "false successes", "median evaluations where solved"],
        [
            [name, int(solved.sum()), int(false.sum()), f"{np.median(evaluations[solved > 0]):.0f}"]
            for name, (solved, false, evaluations) in zip(solvers, table.transpose(1, 2, 0))
        ],
    )
    print("jaxgd missed:", ", ".join(np.array(list(best))[table[:, 0, 0] == 0]))


if __name__ == "__main__":
    main()
