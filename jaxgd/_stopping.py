"""When a predicted step is too small to matter. No test here has an absolute constant."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ._linalg import dot, every, length
from ._objective import Point
from ._task import Task


class Scales(NamedTuple):
    """What a run has learned about the sizes of things."""

    first_value: Array
    reach: Array
    """The greatest length of any accepted point."""
    idle: Array
    """How many accepted steps in a row lowered the objective by no more than rounding."""
    glides: Array
    """How many long steps down have gained next to nothing, since the last real gain."""
    glided: Array
    """Their total length."""
    gainful_reach: Array
    """The reach at that last gain."""
    terms: Array
    """The size at which the objective's terms are rounded, if that is known to exceed its value."""

    def drop(self, value: Array) -> Array:
        """How far this value is from the first."""
        return jnp.abs(self.first_value - value)

    def span(self, value: Array) -> Array:
        """The range of values that the run has seen, and 0."""
        return jnp.abs(value) + self.drop(value)


class Nearness(NamedTuple):
    settled: Array
    """The minimum is so near that the run should end."""
    close: Array
    """It is near enough to count, should the run be unable to go on."""

    def provided(self, condition: Array) -> Nearness:
        return Nearness(self.settled & condition, self.close & condition)


def noise(value: Array, eps: float) -> Array:
    """The change in the objective that rounding alone may cause."""
    return 8 * eps * jnp.abs(value)


def visible(value: Array, scales: Scales, eps: float) -> Array:
    """The least drop with which a check disproves a minimum."""
    return noise(value, eps) + noise(scales.first_value, eps**2)


def terms(value: Array, scales: Scales) -> Array:
    """The size of the objective's terms. The value suggests it, unless it is mostly a constant."""
    return jnp.minimum(jnp.maximum(jnp.abs(value), scales.terms), scales.drop(value))


def grain(value: Array, scales: Scales, eps: float) -> Array:
    """As `noise`, with the rounding of the terms."""
    return jnp.maximum(noise(value, eps), eps * terms(value, scales))


def coarsest(value: Array, scales: Scales, eps: float) -> Array:
    """The most that rounding is allowed to explain, where the objective's terms cancel."""
    return eps**0.45 * terms(value, scales)


def noise_over(step: Array, value: Array, scales: Scales, eps: float) -> Array:
    """As `noise`, but over a tiny step it allows that the value is a difference of larger terms."""
    is_tiny = length(step) <= eps**0.4 * scales.reach
    return noise(value, eps) + is_tiny * noise(scales.first_value, eps)


def confirmed(near: Nearness, task: Task, point: Point, scales: Scales) -> Nearness:
    """A check for models that may have missed a direction: the ground must have flattened.

    The slope here has to be tiny beside the mean slope on the way, unless there was no way.
    """
    if task.settings.prox:  # there the gradient does not vanish
        return near

    def check() -> Nearness:
        way = jnp.abs(point.x - task.start)
        drop = scales.drop(point.value)
        is_flat = dot(way, jnp.abs(task.free(point, point.grad))) <= task.eps**0.25 * drop + noise(
            point.value, task.eps
        )
        return near.provided(is_flat | (length(way) <= task.eps**0.4 * scales.reach))

    return lax.cond(near.close, check, lambda: near)


def nearness(point: Point, step: Array, gain: Array, scales: Scales, eps: float) -> Nearness:
    """Judge the `step` to the minimum of an undamped model, and the `gain` that it predicts."""
    size, drop, distance = jnp.abs(point.value), scales.first_value - point.value, length(step)
    is_short, is_last = distance <= eps**0.45 * scales.reach, gain <= eps * drop

    def by_entries() -> Nearness:
        x = jnp.abs(point.x)
        is_rounding = gain <= 8 * eps * dot(x, jnp.abs(point.grad))  # what rounding x would change
        close = every(jnp.abs(step) <= eps**0.45 * x) | is_rounding
        return Nearness(every(jnp.abs(step) <= eps**0.8 * x), close)

    no = jnp.bool_(False)
    entries = lax.cond(is_short | is_last, by_entries, lambda: Nearness(no, no))
    settled = (
        ((gain <= eps * size) & (distance <= max(1e-8, 100 * eps) * scales.reach))
        # Where the minimum is 0 the gain is never small beside the value, so look at x ...
        | entries.settled
        # ... and where x is 0 too, only the way that we came gives a scale.
        | ((gain <= eps**3 * drop) & (distance <= eps * scales.reach))
    )
    close = (gain <= eps**0.7 * size) | entries.close | (is_last & is_short)
    return Nearness(settled, settled | close)
