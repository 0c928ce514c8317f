"""Timing and tables that the benchmarks share."""

import itertools
import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import version

import jax
import numpy as np

_TURNS = 6
_TURN_SECONDS = 0.1


@dataclass
class Timing:
    name: str
    warm: float
    """The best of several calls, in seconds."""
    cold: float
    cores: float
    """Processor time over wall time."""
    right: float
    """The share of answers that are right."""
    again: Callable[[], float]
    """Measures `warm` once more."""

    def scaled(self, factor):
        """For `factor` times the work."""
        return replace(self, warm=factor * self.warm, again=lambda: factor * self.again())

    @property
    def cost(self):
        """Seconds per batch of right answers."""
        return self.warm / self.right if self.right else np.inf


def once(run):
    began, busy = time.perf_counter(), time.process_time()
    output = jax.block_until_ready(run())
    return time.perf_counter() - began, time.process_time() - busy, output


def measure(name, run, check=lambda output: 1.0, seconds=0.3):
    """Time `run`, and score its output with `check`."""
    cold, _, output = once(run)
    x64 = jax.enable_x64.value

    def repeat(seconds):
        with jax.enable_x64(x64):
            samples = [once(run)[:2]]
            while sum(wall for wall, _ in samples) < seconds and len(samples) < 500:
                samples.append(once(run)[:2])
        walls, busy = zip(*samples)
        return min(walls), sum(busy) / sum(walls)

    warm, cores = repeat(seconds)
    return Timing(name, warm, cold, cores, float(check(output)), lambda: repeat(_TURN_SECONDS)[0])


def at_loosest_tolerance(name, run, check, tolerances, enough):
    """Time `run(tolerance)` at the first tolerance that gets `enough` right, else at its best."""
    trials = []
    for tolerance in tolerances:
        wall, _, output = once(lambda tolerance=tolerance: run(tolerance))
        trials.append((float(check(output)), wall, tolerance))
        if trials[-1][0] >= enough or (
            trials[-1][0] > 0.5 and len(trials) > 1 and trials[-1][0] < trials[-2][0] + 0.002
        ):
            break
    _, _, tolerance = max(trials, key=lambda trial: (round(trial[0], 2), trial[2]))
    timing = measure(f"{name}, {tolerance:g}", lambda: run(tolerance), check)
    return replace(timing, cold=trials[0][1])


def mapped_forms(solve, chunk=128):
    """The ways to map a peer's `solve(row, tolerance)` over rows."""

    def lax_map(size):
        return jax.jit(
            lambda rows, tol: jax.lax.map(lambda row: solve(row, tol), rows, batch_size=size)
        )

    return {
        "vmap": jax.jit(jax.vmap(solve, (0, None))),
        "chunked map": lax_map(chunk),
        "map": lax_map(None),
    }


@dataclass
class Comparison:
    problem: str
    ours: Timing
    peer: Timing
    floor: float = np.nan
    """Seconds that jaxgd's evaluations of the objective would take alone, on its cores."""

    def __post_init__(self):
        # A shared machine changes its speed within seconds, so the two take turns.
        ours, peer = np.min([(self.ours.again(), self.peer.again()) for _ in range(_TURNS)], axis=0)
        self.ours, self.peer = replace(self.ours, warm=ours), replace(self.peer, warm=peer)

    @property
    def ratio(self):
        return self.peer.cost / self.ours.cost


def best(timings):
    return min(timings, key=lambda timing: timing.cost)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def machine():
    versions = f"Python {platform.python_version()}, JAX {version('jax')}"
    return f"{versions}, {os.cpu_count()} cores ({platform.machine()})"


def evaluation_time(evaluate, x, *args):
    """Seconds for one `evaluate(x, *args)` in a compiled loop, alone or mapped over 64 points."""

    @jax.jit
    def loop(points, args, count):
        def run(points):
            return (
                evaluate(points, *args)
                if points.ndim == np.ndim(x)
                else jax.vmap(lambda x: evaluate(x, *args))(points)
            )

        def step(_, carry):
            # Each input depends on the last output, so that XLA can neither hoist nor drop a call.
            points = carry[0] + 1e-30 * carry[1][0].ravel()[0]
            return points, run(points)

        return jax.lax.fori_loop(1, count, step, (points, run(points)))

    def seconds(points):
        once(lambda: loop(points, args, 1))
        count = max(int(0.2 / once(lambda: loop(points, args, 10))[0]), 10)
        return min(once(lambda: loop(points, args, count))[0] for _ in range(3)) / count

    alone = seconds(x)
    return alone if args else min(alone, seconds(np.stack([x] * 64)) / 64)
