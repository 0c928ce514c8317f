"""A curvature estimate for methods that keep no model, from the gradients that they see anyway."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._linalg import dot, every, length, reciprocal
from .._objective import Point
from .._pytree import select
from .._stopping import Nearness, confirmed, nearness
from .._task import Task
from .base import Outcome


class Secant(NamedTuple):
    """Single steps see the stiff directions. The drift since an old point sees the soft ones."""

    anchor_x: Array
    anchor_grad: Array
    short: Array
    long: Array
    steps: Array

    @classmethod
    def empty(cls, x: Array) -> Secant:
        zero = jnp.zeros((), x.dtype)
        return cls(x, jnp.zeros_like(x), zero, zero + jnp.inf, jnp.int32(0))

    def observe(self, task: Task, outcome: Outcome, metric: Array | float = 1.0) -> Secant:
        # With more features than rows, a penalty is all the curvature in some directions.
        before, trial = (p._replace(grad=task.with_penalty(p.x, p.grad)) for p in outcome.step[:2])
        now = select(outcome.accepted, trial, before)
        seen = outcome.step.finite & ~outcome.first
        short = _curvature(task, before.x, before.grad, trial, metric, self.short)
        long = _curvature(task, self.anchor_x, self.anchor_grad, now, metric, self.long)
        count = self.steps + outcome.accepted
        # The anchor moves at steps 1, 2, 4 ... Just after that, the old estimate is the better one.
        moves = outcome.accepted & (count & (count - 1) == 0)
        long = jnp.where(
            moves, long, jnp.where(long > 0, jnp.minimum(long, jnp.abs(self.long)), long)
        )
        anchor = select(moves, (now.x, now.grad), (self.anchor_x, self.anchor_grad))
        return Secant(*anchor, *select(seen, (short, long), (self.short, self.long)), count)

    def step_size(self, now: Point) -> Array:
        """The inverse of the softest curvature seen, or a step as long as x if there is none."""
        curvature = jnp.minimum(self.short, self.long)
        size, steepest = length(now.x), length(now.grad)
        blind = jnp.where(size > 0, size, 1) / jnp.where(steepest > 0, steepest, 1)
        return jnp.where(curvature > 0, reciprocal(curvature), blind)

    def nearness(self, task: Task, outcome: Outcome, metric: Array | float = 1.0) -> Nearness:
        now = outcome.now
        size = self.step_size(now) * metric
        step = task.feasible(now.x - size * now.grad, size) - now.x
        gain, eps = dot(step, step / size) / 2, task.eps
        near = confirmed(nearness(now, step, gain, outcome.scales, eps), task, now, outcome.scales)
        # A large constant in the objective makes any gain look small, while x still has far to go.
        is_near = (length(step) <= eps**0.4 * outcome.scales.reach) | (
            gain <= eps * jnp.abs(now.value)
        )
        is_held = every(jnp.abs(step) <= 8 * eps * jnp.abs(now.x))  # as by a wall
        return near.provided(is_near & ((jnp.minimum(self.short, self.long) > 0) | is_held))


def _curvature(
    task: Task, x: Array, grad: Array, point: Point, metric: Array | float, otherwise: Array
) -> Array:
    step = point.x - x
    unit = step / length(step)
    change = dot(unit, point.grad - grad)
    if task.settings.is_constrained:  # there the gradient stays large, and so does its rounding
        change += task.eps * dot(jnp.abs(unit), jnp.abs(grad))
    curvature = change / dot(unit, step / metric)
    return jnp.where(is_lost_in_rounding(task, x, step), otherwise, curvature)


def is_lost_in_rounding(task: Task, x: Array, step: Array) -> Array:
    """Whether a step is too short to show any curvature."""
    return every(jnp.abs(step) <= 100 * task.eps * jnp.abs(x))


def probe(task: Task, point: Point) -> Array:
    """A point just downhill, to measure the curvature before any step is taken."""
    grad, size = task.free(point, point.grad), length(point.x)
    step = task.eps**0.5 * jnp.where(size > 0, size, 1) * reciprocal(length(grad))
    return task.feasible(point.x - step * grad)
