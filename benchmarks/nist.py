"""Default `fit` on NIST's 54 cases (27 problems, two starts), beside its peers."""

import warnings

import jax
import jaxopt
import nist_problems as nist
import numpy as np
import optimistix
import scipy.optimize
from harness import machine, print_table

import jaxgd

MOVED = 25


def with_jaxgd(problem, starts):
    y = np.broadcast_to(problem.y, (len(starts), len(problem.y)))
    f = jaxgd.fit_many(problem.model, problem.x, y, jaxgd.each(starts))
    return np.where(f.success[:, None], f.params, np.nan), f.stderr


def with_scipy(problem, starts):
    value, jacobian = jax.jit(problem.model), jax.jit(jax.jacfwd(problem.model))

    def one(start):
        try:
            params, cov = scipy.optimize.curve_fit(
                lambda x, *p: np.array(value(np.array(p), x)),
                problem.x,
                problem.y,
                start,
                jac=lambda x, *p: np.array(jacobian(np.array(p), x)),
            )
        except RuntimeError:
            return np.full((2, len(start)), np.nan)
        return params, np.sqrt(cov.diagonal())

    return np.array(list(map(one, starts))).swapaxes(0, 1)


def with_optimistix(problem, starts):
    def one(start):
        solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
        return optimistix.least_squares(
            lambda p, _: problem.model(p, problem.x) - problem.y,
            solver,
            start,
            max_steps=5000,
            throw=False,
        ).value

    return np.asarray(jax.lax.map(one, starts)), None


def with_jaxopt(problem, starts):
    solver = jaxopt.LevenbergMarquardt(
        lambda p: problem.model(p, problem.x) - problem.y,
        tol=1e-8,
        maxiter=5000,
        solver="qr",
        materialize_jac=True,
    )
    return np.asarray(jax.lax.map(lambda start: solver.run(start).params, starts)), None


def solved(problem, params):
    with jax.enable_x64():
        residuals = jax.vmap(problem.model, (0, None))(params, problem.x.copy()) - problem.y.copy()
        return problem.is_solved(params, np.sum(np.square(residuals), axis=1))


def row(solve):
    rng, counts, moved = np.random.default_rng(0), np.zeros(4, int), []
    for problem in map(nist.load, nist.MODELS):
        scaled = problem.in_random_units(rng)
        with jax.enable_x64(solve is not with_jaxgd):
            params, stderr = solve(
                problem, np.vstack([problem.starts, problem.moved_starts(rng, MOVED)])
            )
            in_units = solve(scaled, scaled.starts)[0]
        right = solved(problem, params)
        counts += [
            right[:2].sum(),
            np.sum(nist.digits(params[:2], problem.params) >= 6),
            0 if stderr is None else np.sum(nist.digits(stderr[:2], problem.stderr) >= 4),
            solved(scaled, in_units).sum(),
        ]
        moved.append(right[2:])
    return [*(count or "none given" for count in counts), f"{np.mean(moved):.1%}"]


def main():
    warnings.simplefilter("ignore")
    solvers = {
        "jaxgd, defaults": with_jaxgd,
        "scipy `curve_fit`, defaults": with_scipy,
        "optimistix, 1e-8, 5,000 steps": with_optimistix,
        "jaxopt with QR, 1e-8, 5,000 steps": with_jaxopt,
    }
    print(f"{machine()}\n")
    header = [
        "",
        "solved",
        "6 digits",
        "errors to 4 digits",
        "in random units",
        "from moved starts",
    ]
    print_table(header, ([name, *row(solve)] for name, solve in solvers.items()))


if __name__ == "__main__":
    main()
