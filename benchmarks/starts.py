"""Many starts: `batch`, `multistart` and the user's own `vmap`, against optimistix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from harness import Comparison, at_loosest_tolerance, best, evaluation_time, mapped_forms, measure

import jaxgd

# A run is right if it ends within this distance of a minimum, by one exact Newton step.
SLACK = {"float64": 1e-6, "float32": 2e-3}
TOLERANCES = [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9]


def wavy(x):
    return jnp.sum(jnp.sin(x) + jnp.sin(10 * x / 3))


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rastrigin(x):
    return jnp.sum(x**2 + 10 - 10 * jnp.cos(2 * np.pi * x))


def double_wells(x):
    return jnp.sum((x**2 - 1) ** 2) + jnp.sum((x[1:] - x[:-1]) ** 2) / 4


def three_bumps(x):
    centres = np.array([[1, 0, -1], [-1, 1, 0], [0, -1.5, 1]], x.dtype)
    return x @ x / 10 - jnp.sum(jnp.exp(-jnp.sum((x - centres) ** 2, axis=1)))


def soft_maximum(x):
    slopes = np.random.default_rng(0).normal(size=(60, 20)).astype(x.dtype)
    return jax.nn.logsumexp(slopes @ x) + x @ x / 100


def himmelblau(x):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2


def springs(x):
    """Four beads in a plane, on a chain of springs of length 1 between two pegs, under gravity."""
    beads = jnp.concatenate([np.zeros(2, x.dtype), x, np.array([3, 0], x.dtype)]).reshape(-1, 2)
    lengths = jnp.sqrt(jnp.sum((beads[1:] - beads[:-1]) ** 2, axis=1))
    return 5 * jnp.sum((lengths - 1) ** 2) + jnp.sum(beads[:, 1])


def beale(x):
    powers = jnp.stack([x[1], x[1] ** 2, x[1] ** 3])
    return jnp.sum((np.array([1.5, 2.25, 2.625], x.dtype) - x[0] * (1 - powers)) ** 2) + x @ x / 100


def rope(x):
    return jnp.sum(jnp.sqrt(1 + (x[1:] - x[:-1]) ** 2)) + jnp.sum(jnp.cosh(x - 0.5)) / 4


def styblinski_tang(x):
    return jnp.sum(x**4 - 16 * x**2 + 5 * x) / 2


def pendulums(x):
    """A row of pendulums under a torque, each tied to the next by a torsion spring."""
    return jnp.sum(1 - jnp.cos(x) - 0.3 * x + x**2 / 20) + jnp.sum((x[1:] - x[:-1]) ** 2) / 2


# The function, its variables, the half width of the box of starts, and their number.
PROBLEMS = {
    "sin x + sin(10x/3)": (wavy, 1, 5, 16_384),
    "Rosenbrock, 2": (rosenbrock, 2, 2, 16_384),
    "Rastrigin, 5": (rastrigin, 5, 5, 8192),
    "Rosenbrock, 10": (rosenbrock, 10, 2, 2048),
    "double wells, 50": (double_wells, 50, 2, 512),
    "three bumps, 3": (three_bumps, 3, 2, 16_384),
    "soft maximum, 20": (soft_maximum, 20, 1, 1024),
    "Himmelblau, 2": (himmelblau, 2, 5, 16_384),
    "springs, 8": (springs, 8, 2, 4096),
    "Beale with a ridge, 2": (beale, 2, 2, 16_384),
    "rope, 32": (rope, 32, 2, 1024),
    # Added after nearly all of the tuning.
    "Styblinski-Tang, 4": (styblinski_tang, 4, 4, 8192),
    "pendulums, 14": (pendulums, 14, 2, 2048),
}


def checker(fun, slack):
    @jax.jit
    def is_right(x):
        values, vectors = jnp.linalg.eigh(jax.hessian(fun)(x))
        return (values[0] > 0) & (
            jnp.abs(vectors @ (jax.grad(fun)(x) @ vectors / values)).max() <= slack
        )

    def check(ends):
        with jax.enable_x64():
            return np.mean(jax.vmap(is_right)(np.asarray(ends[:512], float)))

    return check


def peer_forms(fun):
    def solve(x0, tol):
        solver = optimistix.BFGS(tol, tol)
        r = optimistix.minimise(lambda x, _: fun(x), solver, x0, max_steps=2000, throw=False)
        return r.value

    return {f"optimistix {form}": mapped for form, mapped in mapped_forms(solve).items()}


def compare(name, dtype):
    fun, n, width, count = PROBLEMS[name]
    label, check = f"{name}, {dtype}", checker(fun, SLACK[dtype])
    with jax.enable_x64(dtype == "float64"):
        starts = jnp.asarray(np.random.default_rng(0).uniform(-width, width, (count, n)), dtype)
        batched = jaxgd.batch(lambda x0: jaxgd.minimize(fun, x0))
        mapped = jax.jit(jax.vmap(lambda x0: jaxgd.minimize(fun, x0)))
        ours = measure("jaxgd", lambda: batched(starts), lambda r: check(r.x))
        search = measure("jaxgd", lambda: jaxgd.multistart(fun, starts), lambda m: check(m.runs.x))
        users = measure("jaxgd", lambda: mapped(starts), lambda r: check(r.x))
        enough = ours.right - 0.01
        peers = [
            at_loosest_tolerance(peer, functools.partial(solve, starts), check, TOLERANCES, enough)
            for peer, solve in peer_forms(fun).items()
        ]
        floor = evaluation_time(jax.value_and_grad(fun), starts[0]) * int(mapped(starts).nfev.sum())
    yield "batch", Comparison(label, ours, best(peers), floor / ours.cores)
    yield "multistart", Comparison(label, search, best(peers), floor / search.cores)
    yield (
        "jit(vmap(minimize))",
        Comparison(label, users, best(p for p in peers if "vmap" in p.name), floor),
    )


def stragglers(name, fun, rate):
    """A batch in which one problem in 1,000 takes 100 times the steps, against an even one."""
    steps = np.where(np.arange(64_000) % 1000 == 500, 2000, 20)
    solve = jaxgd.batch(
        lambda steps: jaxgd.minimize(
            fun, np.full(2, 0.5), method=jaxgd.GD(rate), tol=0, max_steps=steps
        )
    )
    uneven = measure("jaxgd", lambda: solve(steps))
    even = measure(
        "an even batch, for the same total steps", lambda: solve(np.full(len(steps), 22))
    )
    return Comparison(name, uneven, even.scaled(steps.mean() / 22))


def rows(wanted):
    for name in PROBLEMS:
        for dtype in SLACK:
            if wanted(f"{name}, {dtype}"):
                yield from compare(name, dtype)
    for fun, rate in ((rosenbrock, 1e-3), (rastrigin, 1e-3), (wavy, 0.01), (double_wells, 0.01)):
        if wanted(fun.__name__):
            yield "slow problems in a batch", stragglers(fun.__name__, fun, rate)
