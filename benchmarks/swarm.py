"""`particle_swarm` against scipy's global optimisers, all with default settings."""

import time

import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.stats
from harness import duration, geometric_mean, machine, print_table

import jaxgd

SEEDS = 4


def rastrigin(xp, z):
    return xp.sum(z**2 + 10 - 10 * xp.cos(2 * np.pi * z))


def ackley(xp, z):
    ripple = xp.exp(xp.mean(xp.cos(2 * np.pi * z)))
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt(xp.mean(z**2))) - ripple


def griewank(xp, z):
    return 1 + xp.sum(z**2) / 4000 - xp.prod(xp.cos(z / np.sqrt(np.arange(1, len(z) + 1))))


def levy(xp, z):
    w = z / 4
    chain = xp.sum(w[:-1] ** 2 * (1 + 10 * xp.sin(np.pi * w[:-1] + 1) ** 2))
    return xp.sin(np.pi * w[0]) ** 2 + chain + w[-1] ** 2 * (1 + xp.sin(2 * np.pi * w[-1]) ** 2)


def styblinski_tang(xp, z):
    x = z - 2.903534027771177
    return xp.sum((x**4 - 16 * x**2 + 5 * x) / 2 + 39.16616570377142)


def salomon(xp, z):
    radius = xp.sqrt(xp.sum(z**2))
    return 1 - xp.cos(2 * np.pi * radius) + 0.1 * radius


# Each function is 0 at z = 0. The entries are the function, the box's half width, and whether it is
# rotated, so that no variable can be searched alone.
FUNCTIONS = {
    "Rastrigin": (rastrigin, 5.12, False),
    "Ackley": (ackley, 32.768, False),
    "Griewank": (griewank, 600, False),
    "Styblinski-Tang": (styblinski_tang, 8, False),
    "rotated Levy": (levy, 10, True),
    "rotated Rastrigin": (rastrigin, 5.12, True),
    "rotated Ackley": (ackley, 32.768, True),
    "Salomon": (salomon, 20, False),
}


def instance(name, n, seed):
    """The shift of the minimum, the rotation and the bounds."""
    _, width, is_rotated = FUNCTIONS[name]
    rng = np.random.default_rng(seed)
    rotation = scipy.stats.ortho_group.rvs(n, random_state=rng) if is_rotated else None
    return (rng.uniform(-width / 2, width / 2, n), rotation), scipy.optimize.Bounds(
        [-width] * n, [width] * n
    )


def objective(name, xp):
    def fun(x, shift, rotation):
        return FUNCTIONS[name][0](xp, x - shift if rotation is None else rotation @ (x - shift))

    return fun


def score(search, name, n, seeds=SEEDS):
    """How many runs found the global minimum, and the median time of one."""
    found, seconds = 0, []
    for seed in range(seeds):
        args, bounds = instance(name, n, seed)
        began = time.perf_counter()
        found += float(search(bounds, args, seed).fun) < 1e-4
        seconds.append(time.perf_counter() - began)
    return found, np.median(seconds)


def searches(name):
    ours, theirs = objective(name, jnp), objective(name, np)
    return {
        "particle_swarm": lambda bounds, args, seed: jaxgd.particle_swarm(
            ours, bounds, args, key=seed
        ),
        "differential_evolution": lambda bounds, args, seed: scipy.optimize.differential_evolution(
            theirs, bounds, args, rng=seed
        ),
        "dual_annealing": lambda bounds, args, seed: scipy.optimize.dual_annealing(
            theirs, bounds, args, rng=seed
        ),
    }


def main():
    print(f"{machine()}. Runs of {SEEDS} that found the minimum, and the median time.\n")
    rows, totals, ratios = [], np.zeros(3, int), []
    for name in FUNCTIONS:
        for n in (2, 5, 10):
            scores = [score(search, name, n) for search in searches(name).values()]
            better = max(scores[1:], key=lambda s: (s[0], -s[1]))
            totals += [found for found, _ in scores]
            ratios.append(better[1] / scores[0][1])
            rows.append(
                [
                    name,
                    n,
                    *(f"{found} in {duration(t)}" for found, t in scores),
                    f"{ratios[-1]:.0f}×",
                ]
            )
    rows.append(["all", "", *totals, f"{geometric_mean(ratios):.0f}×"])
    print_table(["function", "n", *searches("Ackley"), "speed against the better"], rows)


if __name__ == "__main__":
    main()
