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


def _move(swarm: Swarm, key: Array) -> Swarm:
    raise NotImplementedError
