"""The curvature along each variable, from which the proximal method takes its units.

For a step s that changes the gradient by y, yᵢ² / sᵀy is at most the curvature along variable i.
It comes near that whenever i moves too far, so its largest value corrects itself.
"""

import math

import jax.numpy as jnp
from jax import Array

from .._linalg import dot, length
from .._objective import Point
from .._pytree import select
from .._stopping import noise
from .._task import Task
from .base import Outcome, Step
from .secant import is_lost_in_rounding
from .units import beyond


def observed(task: Task, stiffness: Array, rates: Array, outcome: Outcome) -> Array:
    """The estimate after this trial. It forgets the past as fast as the curvature changes."""
    step, drift = outcome.step, _drift(task, outcome.step)
    change = step.trial.grad - step.before.grad
    # Over a short step a drift is only rounding.
    faded = jnp.exp(-jnp.minimum(drift, 100 * length(step.delta) / length(step.trial.x)))
    bound = change * (change / step.curvature)
    # A far wall shows only whose step must be shorter.
    at_a_wall = stiffness, 4 * (bound / jnp.max(bound * rates))
    seen = select(
        ~outcome.accepted & meets_a_wall(task, step), at_a_wall, (stiffness * faded, bound)
    )
    counts = step.finite & (step.curvature > 0) & ~outcome.first
    counts &= ~is_lost_in_rounding(task, step.before.x, step.delta)
    return jnp.where(counts, jnp.fmax(*seen), stiffness)


def meets_a_wall(task: Task, step: Step) -> Array:
    """Then the curvature along the step is not that at its lower end."""
    return _drift(task, step) > 1


def rise_by_slopes(task: Task, step: Step) -> Array:
    """It is spared the rounding of the value."""
    penalty = task.penalty(step.trial.x) - task.penalty(step.before.x) if task.settings.prox else 0
    return step.mean_slope + penalty


def magnitude(task: Task, point: Point) -> Array:
    """The size at which the value is rounded. A gradient against a set magnifies that of x."""
    pressure = dot(jnp.abs(point.x), jnp.abs(point.grad)) if task.settings.is_constrained else 0
    return jnp.abs(point.value) + pressure


def _drift(task: Task, step: Step) -> Array:
    """By what share the curvature changes along a step."""
    error = jnp.abs(step.rise - rise_by_slopes(task, step))
    drift = 12 * (error - 10 * noise(magnitude(task, step.before), task.eps)) / step.curvature
    # No convex function gives more than 6, so that is the rounding of terms which cancel.
    return jnp.where((drift > 0) & (drift < 7), drift, 0)


def factors(task: Task, rates: Array, stiffness: Array, step: Step, steps: Array) -> Array:
    """For the rates. Only what chance does not explain, or a well-scaled run would be slower."""
    chance = 1 + (2 + 2 * math.log(len(rates))) / jnp.maximum(steps, 1).astype(rates.dtype)
    load = stiffness * rates
    wanted = jnp.exp(beyond(chance, -jnp.log(load)))
    # The bound is far too low for a variable with little to do, so its slope must also lag.
    moved = jnp.abs(step.delta) + task.eps * jnp.abs(step.trial.x)
    lag = moved / (rates * jnp.abs(step.trial.grad - step.before.grad))
    # Far from a parabola, one variable's gain would hide that the others are sent astray.
    most = jnp.where(_drift(task, step) > 0.05, 1, jnp.fmin(jnp.maximum(lag / 10, 1), 4))
    # The stiffest variable keeps its step, so that the rate stays right.
    return jnp.minimum(wanted / wanted[jnp.argmax(load)], most)
