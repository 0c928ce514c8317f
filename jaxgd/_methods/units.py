"""How the methods that keep no matrix find the units of each variable."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import centred, dot, largest, reciprocal
from .._pytree import select
from .._stopping import noise
from .._task import Task
from .base import Outcome
from .line_search import Search
from .pairs import Pair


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

    def plus(self, pair: Pair) -> Tally:
        step, change, w = pair.step, pair.change, reciprocal(pair.curvature)
        moved, changed = self.moved + w * step * step, self.changed + w * change * change
        return Tally(moved, changed, self.weight + w, self.pairs + (w > 0))

    def misfit(self, diagonal: Array) -> Array:
        """A measure of the condition number that this diagonal leaves."""
        return dot(self.moved, 1 / diagonal) * dot(self.changed, diagonal)

    def factors(self, diagonal: Array, rounding: Array) -> tuple[Array, Array]:
        """Those that take the diagonal to each variable's ratio of s to y, and cautious ones."""
        moved = self.moved + self.weight * rounding * rounding  # which hides a step far too short
        error = jnp.log(jnp.sqrt(moved) / jnp.sqrt(self.changed) / diagonal)
        # Chance puts the worst of n variables this far out.
        chance = 0.1 + math.log(len(error)) / jnp.minimum(self.pairs, 10).astype(error.dtype)
        full, cautious = jnp.exp(beyond(0, error)), jnp.exp(beyond(chance, error))
        return jnp.clip(full, 1e-10, 1e10), jnp.clip(cautious, 0.01, 100)


class Units(NamedTuple):
    """The inverse curvature along each variable, up to a common factor.

    Where the units are alike, the noise in an estimate would double the length of a run: it
    scatters clusters of eigenvalues, and stirs directions in which the gradient has no part. So
    none is used until one has proved itself, on the steps that came after it.
    """

    diagonal: Array
    estimate: Array
    are_mixed: Array
    tally: Tally

    @classmethod
    def of(cls, diagonal: Array) -> Units:
        return cls(diagonal, diagonal, jnp.bool_(False), Tally.empty(diagonal))

    def plus(self, pair: Pair, stored: Array, x: Array, eps: float) -> Units:
        """After a step to `x`, whose pair follows `stored` others and may be all zeros."""

        def is_full(tally: Tally, stored: Array) -> Array:
            # In a long run the steps are alike, so it takes more of them to tell the units.
            return tally.pairs >= 8 + stored // 16

        is_spent = (stored == 0) | is_full(self.tally, stored)
        tally = select(is_spent, Tally.empty(self.diagonal), self.tally).plus(pair)

        def revised() -> tuple[Array, Array, Array]:
            last, (full, cautious) = self.diagonal, tally.factors(self.diagonal, eps * x)
            helps = tally.misfit(last) > 4 * tally.misfit(self.estimate)
            # A variable that has hardly moved adds little to the misfit.
            stands_out = jnp.any(jnp.minimum(full, self.estimate / last) > 30)
            are_mixed = self.are_mixed | helps | stands_out
            return jnp.where(are_mixed, last * cautious, last), last * full, are_mixed

        is_due = is_full(tally, stored + (pair.curvature > 0))
        diagonal, estimate, are_mixed = lax.cond(is_due, revised, lambda: self[:3])
        return Units(diagonal, estimate, are_mixed, tally)

    def at_least(self, guess: Callable[[], Array], has_lagged: Array) -> Units:
        """With the diagonal raised to a `guess`, if some variable `has_lagged`."""
        last = self.diagonal
        diagonal = lax.cond(has_lagged, lambda: jnp.maximum(last, guess()), lambda: last)
        return self._replace(diagonal=diagonal, are_mixed=self.are_mixed | has_lagged)


def beyond(chance: Array | float, error: Array) -> Array:
    """By how much more than `chance` each error differs from their mean, or 0 if it is unknown."""
    error, _ = centred(error)
    return error - jnp.clip(error, -chance, chance)


def guessed_inverse(outcome: Outcome, peak: Array) -> Array:
    """The inverse curvatures, if each variable's `peak` slope gave an equal share of the drop."""
    return outcome.scales.drop(outcome.now.value) / len(peak) * reciprocal(peak) * reciprocal(peak)


def catch_up(task: Task, outcome: Outcome, peak: Array) -> tuple[Search, Array]:
    """A step in the variables whose slope has not fallen, and whether it could gain anything."""
    now, drop, eps = outcome.now, outcome.scales.drop(outcome.now.value), task.eps
    grad = task.free(now, now.grad)
    left = grad * reciprocal(peak)
    # Cubed, since the variables that have arrived would spoil the step for the one that has not.
    way = left * jnp.square(left * reciprocal(largest(left)))
    lag = dot(way, left)
    gain = lag * drop / len(peak)
    # Aim at a gain that shows above the rounding of the value and of x, and at best of the drop.
    least = 4 * noise(jnp.abs(now.value) + dot(jnp.abs(now.x), jnp.abs(grad)), eps) + eps**2 * drop
    ample = least + 30 * eps * drop
    aim = jnp.where(gain > ample, ample, least)
    return Search(-way * reciprocal(peak) * aim, 1 / lag, jnp.int32(0)), (lag > 0) & (aim > 0)
