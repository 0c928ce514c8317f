"""Many problems on a GPU: the rate, and the share of right answers, beside the peers' `vmap`."""

import functools
import warnings

import fits
import jax
import jax.numpy as jnp
import numpy as np
import starts
from fit_problems import PROBLEMS
from harness import at_loosest_tolerance, best, machine, measure, print_table

import jaxgd

FITS = {"Gaussian peak, 4 × 64": 2**20, "damped sine, 5 × 200": 2**18}
STARTS = {"Rosenbrock, 2": 2**20, "double wells, 50": 2**14}


def fit_case(name, dtype):
    problem = PROBLEMS[name]
    x, start = problem.x.astype(dtype), np.array(problem.start, dtype)
    y = problem.data(FITS[name]).astype(dtype)
    with jax.default_device("cpu"):
        check = fits.checker(problem, x, y[:4096], start, dtype)
    peers = dict(fits.jax_peers(fits.residuals(problem, jnp.asarray(x)), jnp.asarray(start)))
    solve = functools.partial(jaxgd.fit_many, problem.model, x, p0=start, progress=False)
    return y, solve, lambda f: f.params, check, peers, fits.TOLERANCES


def starts_case(name, dtype):
    fun, n, width, _ = starts.PROBLEMS[name]
    points = np.random.default_rng(0).uniform(-width, width, (STARTS[name], n)).astype(dtype)
    solve = jaxgd.batch(lambda x0: jaxgd.minimize(fun, x0), progress=False)
    check = jax.default_device("cpu")(starts.checker(fun, starts.SLACK[dtype]))
    return points, solve, lambda r: r.x, check, starts.peer_forms(fun), starts.TOLERANCES


def row(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        case = fit_case if name in FITS else starts_case
        data, solve, answer, check, peers, tolerances = case(name, dtype)
        resident, compiled = jnp.asarray(data), jax.jit(solve)
        host = measure("", lambda: solve(data), lambda r: check(answer(r)))
        ours = measure("", lambda: compiled(resident), lambda r: check(answer(r)))
        peer = best(
            at_loosest_tolerance(
                label, functools.partial(run, resident), check, tolerances, ours.right - 0.01
            )
            for label, run in peers.items()
            if "vmap" in label
        )

    def rate(timing):
        return f"{len(data) / timing.warm / 1e6:.3g} ({timing.right:.1%})"

    ratio = f"{peer.cost / ours.cost:.1f}×"
    return [
        f"{name}, {dtype}",
        f"{len(data):,}",
        rate(host),
        rate(ours),
        peer.name,
        rate(peer),
        ratio,
    ]


def main():
    warnings.simplefilter("ignore")  # peers' deprecations
    print(f"{machine()}, {jax.devices()[0].device_kind}\n")
    print_table(
        [
            "Problem",
            "Batch",
            "From NumPy",
            "Under `jit`",
            "Best peer, tolerance",
            "Its rate",
            "Ratio",
        ],
        (row(name, dtype) for name in FITS | STARTS for dtype in fits.SLACK),
    )


if __name__ == "__main__":
    main()
