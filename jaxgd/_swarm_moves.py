"""The compiled flight of a particle swarm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._kernel import put, take
from ._linalg import largest
from ._task import Task

_ONE_PLACE = 1e-5  # of the box
_HABITS = 9  # random numbers that a particle needs in each step, beside one for each variable


class Swarm(NamedTuple):
    """Each particle's best point, in the unit cube, and the habits that found it."""

    points: Array
    values: Array
    stride: Array
    share: Array


class Flight(NamedTuple):
    swarm: Swarm
    best: Array
    best_value: Array
    first_value: Array
    """The first best value that was finite."""
    last_gain: Array
    """The step in which the best value last fell by much."""
    history: tuple[Array, Array] | None


def fly(task: Task, key: Array, steps: Array, count: int, entries: int) -> tuple[Array, Flight]:
    """Points that are worth a polish, the best first, and the end of the flight."""
    assert task.box is not None
    (lower, upper), n, dtype = task.box, len(task.start), task.start.dtype

    def place(points: Array) -> Array:
        return jnp.clip(lower + points * (upper - lower), lower, upper)

    # Fresh numbers would cost more than a cheap objective, so each step reads a window of a table.
    needed = (n + _HABITS) * count
    table = jax.random.uniform(key, (max(8 * needed, 8192) + needed,), jnp.float32).astype(dtype)

    def step(i: Array, flight: Flight) -> Flight:
        offset = (i.astype(jnp.uint32) * jnp.uint32(2654435761)) % (len(table) - needed)
        draws = lax.dynamic_slice_in_dim(table, offset, needed, allow_negative_indices=False)
        trial = _move(flight.swarm, draws.reshape(-1, count))
        # Without the barrier, XLA evaluates the objective again for each use of its value.
        values = lax.optimization_barrier(jax.vmap(task.objective.value)(place(trial.points)))
        trial = trial._replace(values=jnp.where(jnp.isfinite(values), values, jnp.inf))
        better = trial.values <= flight.swarm.values
        swarm = Swarm(*(jnp.where(better, new.T, old.T).T for new, old in zip(trial, flight.swarm)))

        point, value = take((swarm.points, swarm.values), jnp.argmin(swarm.values))
        margin = task.eps**0.5 * jnp.abs(value)
        best = jnp.where(value < flight.best_value, point, flight.best)
        best_value = jnp.minimum(value, flight.best_value)
        # Near a minimum of 0 every gain is large beside the value, though the point stays put.
        gains = (flight.best_value - value > margin) & (largest(point - flight.best) > _ONE_PLACE)
        # A swarm that has gathered in one place has nothing more to find, so it starts again.
        gathered = (jnp.max(swarm.values) - value <= margin) | (
            largest(swarm.points - point) < _ONE_PLACE
        )
        return Flight(
            swarm._replace(values=jnp.where(gathered, jnp.inf, swarm.values)),
            best,
            best_value,
            jnp.where(flight.first_value < jnp.inf, flight.first_value, value),
            jnp.where(gains, i, flight.last_gain),
            flight.history and put(flight.history, (place(best), best_value), i),
        )

    half, worst = jnp.full(count, 0.5, dtype), jnp.full(count, jnp.inf, dtype)
    swarm = Swarm(jnp.zeros((count, n), dtype), worst, half, half)
    history = (jnp.zeros((entries, n), dtype), jnp.zeros(entries, dtype)) if entries else None
    centre = jnp.full(n, 0.5, dtype)
    start = Flight(swarm, centre, worst[0], worst[0], jnp.zeros_like(steps), history)
    end = lax.fori_loop(0, steps + 1, step, start)
    # Between steep basins of like depth a swarm chooses by luck, where scattered starts try all.
    scattered = table[: min(count, 32) * n].reshape(-1, n)
    return place(jnp.vstack([end.best, end.swarm.points, scattered])), end


def _move(swarm: Swarm, draws: Array) -> Swarm:
    """A trial point for each particle, with the habits that made it."""
    points, values, (count, n) = swarm.points, swarm.values, swarm.points.shape
    (rethink, stride, share, jump, target, axis), chance = draws[:6], draws[_HABITS:].T
    stride = jnp.where(rethink < 0.1, 0.2 + 0.8 * stride, swarm.stride)
    share = jnp.where(rethink < 0.1, jnp.clip(2 * share - 0.5, 0, 1), swarm.share)

    # A particle's neighbourhood is two others, drawn afresh. It follows the best of the three.
    a, b, c = (draws[6:_HABITS] * count).astype(jnp.int32)
    leader = jnp.where(values[a] < values, a, jnp.arange(count))
    leader = jnp.where(values[b] < values[leader], b, leader)
    spread = points[c] - points[(c + 1 + a % (count - 1)) % count]
    moved = points + stride[:, None] * (points[leader] - points + spread)

    is_axis = jnp.arange(n) == (axis * n).astype(jnp.int32)[:, None]
    moved = jnp.where(is_axis | (chance < share[:, None]), moved, points)
    moved = jnp.where((jump < 0.1)[:, None], jnp.where(is_axis, target[:, None], points), moved)
    moved = jnp.where(moved < 0, points / 2, jnp.where(moved > 1, (points + 1) / 2, moved))
    return Swarm(jnp.where(jnp.isinf(values)[:, None], chance, moved), values, stride, share)
