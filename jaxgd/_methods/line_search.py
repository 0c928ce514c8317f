"""The one line search. Each trial is a tick of the main loop, so it has no loop of its own.

It only backtracks. Long steps come from the method's curvature update or, where the objective is
concave and there is none, from lengthening the next first trial.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._linalg import dot, every, length
from .._objective import Point
from .._regression import Guess
from .._stopping import Scales, coarsest, noise_over
from .._task import Task
from .base import Method, Outcome, Step

MAX_TRIALS = 30


class Search(NamedTuple):
    direction: Array
    alpha: Array
    rejections: Array

    @classmethod
    def empty(cls, x: Array) -> Search:
        return cls(jnp.zeros_like(x), jnp.ones((), x.dtype), jnp.int32(0))

    def point(self, task: Task, origin: Array) -> Array:
        return task.feasible(origin + self.alpha * self.direction)


class LineSearchMethod(Method):
    def accepts(self, task: Task, state: Any, step: Step, scales: Scales) -> Array:
        # Where rounding hides the change in value, the slopes still show it. But a long step that
        # should have gained much has only landed at the same height.
        hidden = noise_over(step.delta, step.before.value, scales, task.eps)
        is_short = length(step.delta) <= 1e-3 * scales.reach
        is_hidden = (jnp.abs(step.rise) <= hidden) & (is_short | (-step.slope <= 100 * hidden))
        # Terms that cancel are rounded more coarsely, and give a rise that no convex function has.
        # So does a wrong gradient, but that rise is small only once the step has been cut short.
        allowed = coarsest(step.before.value, scales, task.eps) * jnp.minimum(state.search.alpha, 1)
        is_rough = (step.rise > step.end_slope) & (step.rise - step.slope < allowed)
        return jnp.where(
            is_hidden | (is_rough & is_short),
            (step.slope < 0) & (step.end_slope <= -0.8 * step.slope),
            step.rise < 0.1 * jnp.minimum(step.slope, 0),
        )


def first_rate(task: Task, point: Point, guess: Guess | None = None) -> Array:
    """The multiple of the gradient to step by when no step has shown the curvature.

    It aims at a value of 0, no further than the bounds suggest, or else the size of x. With
    a `guess` it is in those widths, and no longer than the guess suggests.
    """
    widths = guess.widths if guess else 1
    grad, size = task.free(point, point.grad) * widths, length(point.x / widths)
    size, steepness = 0.3 * jnp.where(size > 0, size, len(grad)), length(grad)
    longest = size
    if task.box:
        walls = jnp.where(grad > 0, task.box.lower, task.box.upper)
        room = length(jnp.where(grad != 0, (walls - point.x) / widths, 0))
        longest = jnp.where(room < 100 * size, jnp.maximum(3 * room, size), size)
    steepness = jnp.where(steepness > 0, steepness, 1)
    to_zero = 2 * jnp.abs(point.value) / dot(grad, grad / steepness)
    shortest = task.eps**0.5 * size
    rate = jnp.where(to_zero > 0, jnp.clip(to_zero, shortest, longest), size) / steepness
    return jnp.clip(guess.rate, shortest / steepness, rate) if guess else rate


def begin(direction: Array, last: Search, outcome: Outcome, concave: Array) -> Search:
    """Start along a new direction, after an accepted step."""
    idle = outcome.scales.idle > 0
    alpha = jnp.where(concave, last.alpha * jnp.where(idle, 100, 4), 1)
    # A leap far beyond all that has been seen tends to land on a plateau.
    leap = 2 * outcome.scales.reach / length(direction)
    alpha = jnp.where((leap > 0) & ~idle, jnp.minimum(alpha, leap), alpha)
    return Search(direction, alpha.astype(direction.dtype), jnp.int32(0))


def backtrack(task: Task, search: Search, outcome: Outcome) -> Search:
    """Shorten a rejected step."""
    step = outcome.step
    # The minimum of the cubic through both values and slopes, in units of the first slope.
    mean, end = step.rise / -step.slope, step.end_slope / -step.slope
    bend = end - 1 - 3 * mean
    root = jnp.sqrt(bend * bend + end)
    fraction = (1 + root + bend) / (end + 1 + 2 * root)
    # A far overshoot may be cut harder, but the cubic says little about it.
    least = jnp.where(search.rejections > 2, 1e-3, 0.1)
    fraction = jnp.where(step.finite & (fraction > 0), jnp.clip(fraction, least, 0.6), least)
    # Go just past a kink, to learn it.
    past = (end - mean) / (end + 1) * (1 + 0.5 / end)
    fraction = jnp.where(met_a_kink(search, outcome), jnp.minimum(past, 0.6), fraction)
    alpha = search.alpha * fraction.astype(search.alpha.dtype)
    if task.box:
        # Try the first bound before stopping short of it, or the run only ever creeps towards it.
        wall = landing(task, step.before.x, search.direction)
        alpha = jnp.where(search.alpha > wall, jnp.maximum(alpha, wall), alpha)
        # If the objective is not defined there, as log x is not, go most of the way.
        has_landed = jnp.abs(search.alpha - wall) < search.alpha / 100
        alpha = jnp.where(has_landed & ~step.finite, 0.9 * wall, alpha)
    return Search(search.direction, alpha, search.rejections + 1)


def met_a_kink(search: Search, outcome: Outcome) -> Array:
    """The first guess is often so long that any curve looks like one."""
    is_in_scale = (outcome.scales.drop(outcome.now.value) > 0) | (search.rejections > 2)
    return is_in_scale & outcome.step.crosses_a_kink


def has_failed(task: Task, search: Search, rejected: Step) -> Array:
    return is_rounding(task, rejected) | (search.rejections >= MAX_TRIALS)


def is_rounding(task: Task, step: Step) -> Array:
    """Whether the step is so short that it is mostly the rounding of x."""
    return every(jnp.abs(step.delta) <= 4 * task.eps * jnp.abs(step.before.x))


def landing(task: Task, x: Array, direction: Array) -> Array:
    """The step size that is sure to end on the first bound in the way."""
    return task.box.room(x, direction) * (1 + 4 * task.eps) if task.box else jnp.asarray(jnp.inf)
