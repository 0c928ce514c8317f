"""How the methods that keep no matrix find the units of each variable."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._linalg import dot, reciprocal
from .._pytree import select
from .._stopping import noise
from .._task import Task
from .base import Outcome
from .line_search import Search


class Tally(NamedTuple):
    """Sums over steps s, and changes of gradient y, each with a weight of 1 / sᵀy."""

    moved: Array
    """Of s²."""
    changed: Array
    """Of y²."""
    weight: Array
    pairs: Array

    @classmethod
    def empty(cls, x: Array) -> Tally:
        return cls(jnp.zeros_like(x), jnp.zeros_like(x), jnp.zeros((), x.dtype), jnp.int32(0))

    def plus(self, step: Array, change: Array, curvature: Array, counts: Array) -> Tally:
        w = 1 / curvature
        moved, changed = self.moved + w * step * step, self.changed + w * change * change
        return select(counts, Tally(moved, changed, self.weight + w, self.pairs + 1), self)

    def rescale(self, diagonal: Array, rounding: Array) -> Array:
        """The inverse curvatures, moved towards each variable's own ratio of s to y."""
        moved = self.moved + self.weight * rounding * rounding  # which hides a step far too short
        error = jnp.log(jnp.sqrt(moved) / jnp.sqrt(self.changed) / diagonal)
        # Chance puts the worst of n variables this far out. To follow it slows a well-scaled run.
        chance = 0.4 + math.log(len(error)) / jnp.minimum(self.pairs, 10).astype(error.dtype)
        return diagonal * jnp.clip(jnp.exp(beyond(chance, error)), 0.01, 100)


def beyond(chance: Array, error: Array) -> Array:
    """By how much more than `chance` each error differs from their mean, or 0 if it is unknown."""
    is_known = jnp.isfinite(error)
    error = jnp.where(is_known, error - jnp.mean(error, where=is_known), 0)
    return error - jnp.clip(error, -chance, chance)


def guessed_inverse(outcome: Outcome, peak: Array) -> Array:
    """The inverse curvatures, if each variable's `peak` slope gave an equal share of the drop."""
    return outcome.scales.drop(outcome.now.value) / len(peak) * reciprocal(peak) * reciprocal(peak)


def catch_up(task: Task, outcome: Outcome, peak: Array) -> tuple[Search, Array]:
    """A step in the variables whose slope has not fallen, and whether it could gain anything."""
    now, drop, eps = outcome.now, outcome.scales.drop(outcome.now.value), task.eps
    grad = task.free(now, now.grad)
    left = grad * reciprocal(peak)
    lag = dot(left, left)
    gain = lag * drop / len(peak)
    # Aim at a gain that shows above the rounding of the value and of x, and at best of the drop.
    least = 4 * noise(jnp.abs(now.value) + dot(jnp.abs(now.x), jnp.abs(grad)), eps) + eps**2 * drop
    ample = least + 30 * eps * drop
    aim = jnp.where(gain > ample, ample, least)
    # After a warm start the drop says little, and after a far one it hides what is left.
    is_worth_it = (gain > ample) | (lag > 0.01) | (gain > least - 100 * outcome.step.slope)
    return Search(-left * reciprocal(peak) * aim, 1 / lag, jnp.int32(0)), is_worth_it & (aim > 0)
