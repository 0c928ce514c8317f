"""The compiled flight of a particle swarm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._kernel import put
from ._stopping import noise
from ._task import Task


class Flight(NamedTuple):
    x: Array
    settled: Array
    history: tuple[Array, Array] | None


class Swarm(NamedTuple):
    """Each particle's best point, in the unit cube, and the habits that found it."""

    points: Array
    values: Array
    stride: Array
    share: Array


def fly(task: Task, key: Array, steps: Array, count: int, entries: int) -> Flight:
    assert task.box is not None
    (lower, upper), n, dtype = task.box, len(task.start), task.start.dtype

    def place(points: Array) -> Array:
        return jnp.clip(lower + points * (upper - lower), lower, upper)

    def evaluate(points: Array) -> Array:
        values = jax.vmap(task.objective.value)(place(points))
        return jnp.where(jnp.isfinite(values), values, jnp.inf)

    def step(i: Array, carry: tuple) -> tuple:
        swarm, best, best_value, last_gain, history = carry
        trial = _move(swarm, jax.random.fold_in(key, i))
        trial = trial._replace(values=evaluate(trial.points))
        better = trial.values <= swarm.values
        swarm = Swarm(*(jnp.where(better.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(trial, swarm)))
        leader = jnp.argmin(swarm.values)
        value = swarm.values[leader]
        last_gain = jnp.where(best_value - value > task.eps**0.5 * jnp.abs(value), i, last_gain)
        best, best_value = jnp.where(value < best_value, swarm.points[leader], best), jnp.minimum(value, best_value)
        # A swarm that has gathered in one place has nothing more to find, so it starts again.
        gathered = jnp.max(swarm.values) - value <= task.eps**0.5 * jnp.abs(value)
        swarm = swarm._replace(values=jnp.where(gathered, jnp.inf, swarm.values))
        return swarm, best, best_value, last_gain, history and put(history, (place(best), best_value), i)

    half, worst = jnp.full(count, 0.5, dtype), jnp.full(count, jnp.inf, dtype)
    swarm = Swarm(jnp.zeros((count, n), dtype), worst, half, half)
    history = (jnp.zeros((entries, n), dtype), jnp.zeros(entries, dtype)) if entries else None
    start = swarm, jnp.full(n, 0.5, dtype), worst[0], jnp.zeros_like(steps), history
    _, best, value, last_gain, history = lax.fori_loop(0, steps + 1, step, start)
    return Flight(place(best), jnp.isfinite(value) & (last_gain < 0.8 * steps), history)


import os
K = [float(v) for v in os.environ.get("K", "0.1,0.1,2,0.5").split(",")]
def _move(swarm: Swarm, key: Array) -> Swarm:
    """A trial point for each particle, with the habits that made it."""
    points, values, (count, n) = swarm.points, swarm.values, swarm.points.shape
    draws = jax.random.uniform(key, (n + 9, count), jnp.float32).astype(points.dtype)
    (habit, stride, share, jump, place, axis), others, chance = draws[:6], draws[6:9], draws[9:].T
    stride = jnp.where(habit < K[0], 0.2 + 0.8 * stride, swarm.stride)
    share = jnp.where(habit < K[0], jnp.clip(2 * share - 0.5, 0, 1), swarm.share)

    a, b, c = (others * count).astype(jnp.int32)
    leader = jnp.where(values[c] < values, c, jnp.arange(count))
    leader = jnp.where(values[a] < values[leader], a, leader) if K[2] > 1 else leader
    moved = points + stride[:, None] * (points[leader] - points + points[b] - points[(b + 1 + a % (count - 1)) % count]) if K[3] > 0 else points[leader] + stride[:, None] * (points[b] - points[(b + 1 + a % (count - 1)) % count])
    is_axis = jnp.arange(n) == (axis * n).astype(jnp.int32)[:, None]
    moved = jnp.where(is_axis | (chance < share[:, None]), moved, points)
    moved = jnp.where((jump < K[1])[:, None], jnp.where(is_axis, place[:, None], points), moved)
    moved = jnp.where(moved < 0, points / 2, jnp.where(moved > 1, (points + 1) / 2, moved))
    return Swarm(jnp.where(jnp.isinf(values)[:, None], chance, moved), values, stride, share)
