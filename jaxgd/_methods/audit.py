"""The gradient probes with which the quasi-Newton methods check a minimum.

BFGS probes along each column of Z, the root of its inverse Hessian, which makes its model exact.
With many variables a survey comes first: conjugate gradients on the true Hessian, for a random
vector. They cannot remove that vector's part along a flat or downward direction, so if they remove
nearly all of it, there is no such direction.

L-BFGS cannot afford either, and only stirs the variables that its gradient has never moved.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._linalg import TINY, dot, length, reciprocal
from .._objective import Point
from .._task import Task
from .base import Outcome
from .line_search import Search

SEARCHING = -1
# About the chance that a random vector hides a given direction from the survey.
_RISK = 1e-3
_MOST_STIRS = 10


class Survey(NamedTuple):
    unseen: Array
    """The share of the random vector that is left."""
    probes_left: Array


class Audit(NamedTuple):
    column: Array
    """The column that is being probed: `SEARCHING` before the audit, 0 in a survey, and n after."""
    survey: Survey | None

    @classmethod
    def empty(cls, x: Array) -> "Audit":
        survey = Survey(jnp.zeros((), x.dtype), jnp.int32(0))
        return cls(jnp.int32(SEARCHING), survey if len(x) > TINY else None)

    def advance(
        self, task: Task, now: Point, whitened: Array, rest: Array, is_sound: Array
    ) -> tuple["Audit", Array]:
        """The next stage, and the unit vector that Z maps onto its probe.

        `whitened` is Zᵀ∇f. `rest` is what the last probe left of its vector, if it `is_sound`.
        """
        n = len(rest)
        if self.survey is None:
            column = _next_column(task, now, self.column)
            return Audit(column, None), _axis(column, rest)

        begins, (unseen, probes_left) = self.column == SEARCHING, self.survey
        rest = jnp.where(begins, _first_vector(task, now, whitened), rest)
        share = jnp.sqrt(dot(rest, rest))
        unseen = jnp.where(begins, 1, unseen * share)
        was_surveying = ~begins & (probes_left > 0)
        passed = was_surveying & is_sound & (unseen < _RISK / n**0.5)
        gets_on = was_surveying & is_sound & (unseen < 3)
        goes_on = jnp.where(begins, _can_survey(task, now), gets_on) & (share > 0)
        probes_left = goes_on * jnp.where(begins, n, probes_left - 1)

        column = _next_column(task, now, jnp.where(was_surveying, SEARCHING, self.column))
        column = jnp.where(passed, n, jnp.where(probes_left > 0, 0, column))
        way = jnp.where(probes_left > 0, rest / share, _axis(column, rest))
        return Audit(column, Survey(unseen, probes_left)), way


def _first_vector(task: Task, now: Point, whitened: Array) -> Array:
    """Half of it points to the model's minimum, so that the probe passes that."""
    return task.free(now, _unit(scattered(whitened)) - _unit(whitened))


def scattered(like: Array) -> Array:
    """Numbers between −1 and 1 with no pattern that a problem is likely to share."""
    index = jnp.arange(1, len(like) + 1, dtype=jnp.int32)
    return (index * index * 1640531527).astype(like.dtype) / 2.0**31  # by overflow


def _unit(vector: Array) -> Array:
    vector *= reciprocal(length(vector))
    return vector * reciprocal(jnp.sqrt(dot(vector, vector)))


def _can_survey(task: Task, now: Point) -> Array | bool:
    """Not where a variable is about to leave its bound, since it may be probed only one way."""
    box = task.box
    return box is None or ~jnp.any(box.touches(now.x) & ~box.holds(now.x, now.grad))


def _axis(column: Array, like: Array) -> Array:
    return (jnp.arange(len(like)) == column).astype(like.dtype)


def _next_column(task: Task, now: Point, column: Array) -> Array:
    if task.box is None:
        return column + 1
    index = jnp.arange(len(now.x), dtype=column.dtype)
    skipped = task.box.holds(now.x, now.grad) | (index <= column)
    return jnp.min(jnp.where(skipped, len(index), index))


def probe(
    task: Task, root: Array, way: Array, outcome: Outcome, size: Array, settled: Array
) -> tuple[Search, Array]:
    """A short step along Z times `way`: downhill, unless a bound is in the way."""
    now, reach = outcome.now, outcome.scales.reach
    direction = dot(root, way)
    size = jnp.where(size > 0, size, jnp.where(reach > 0, reach, 1))
    # Long enough to rise above the rounding of x, and of the terms in the gradient. The value
    # suggests their size, unless it is mostly a constant.
    terms = jnp.minimum(jnp.abs(now.value), jnp.abs(outcome.scales.first_value - now.value))
    alpha = jnp.maximum(task.eps**0.5 / length(direction / size), task.eps**0.4 * jnp.sqrt(terms))
    # It also passes well beyond the model's minimum, which may be only an inflection, as in x³.
    slope = dot(direction, now.grad)
    alpha = jnp.maximum(alpha, jnp.where(settled, 8 * jnp.abs(slope), 0))
    sign = jnp.where(slope > 0, -1, 1).astype(root.dtype)
    if task.box:
        ahead, behind = (task.box.room(now.x, side * direction) for side in (sign, -sign))
        sign = jnp.where((ahead < alpha) & (behind > ahead), -sign, sign)
        alpha = jnp.minimum(alpha, jnp.maximum(ahead, behind))
    return Search(sign * direction, alpha, jnp.int32(0)), sign * way


def met_a_cliff(task: Task, search: Search, outcome: Outcome) -> Array:
    """Whether a short probe found a jump, which no curvature can describe."""
    step, value = outcome.step, outcome.now.value
    size = jnp.abs(value) + jnp.abs(outcome.scales.first_value - value)
    is_smooth = step.rise <= 100 * jnp.abs(step.end_slope) + task.eps**0.35 * size
    return (search.rejections == 0) & ~(step.finite & is_smooth)


def stir(task: Task, outcome: Outcome, count: Array) -> tuple[Search, Array]:
    """A step in the variables that a symmetry may hold on a saddle, and whether to try it.

    The `count` earlier ones found nothing lower, so it turns from where the last met resistance.
    """
    now, step, reach = outcome.now, outcome.step, outcome.scales.reach
    dormant = (now.x == task.start) & (now.grad == 0)
    if task.box:
        dormant &= ~task.box.fixed
    resistance = jnp.where(dormant, step.trial.grad, 0)
    way = jnp.where(count > 0, _unit(step.delta) - _unit(resistance) / 2, scattered(now.x))
    way = jnp.where(dormant, way, 0)
    alpha = task.eps**0.25 * jnp.where(reach > 0, reach, len(way)) / length(way)
    is_worth_it = (count < _MOST_STIRS) & (length(jnp.where(count > 0, resistance, way)) > 0)
    return Search(way, alpha, jnp.int32(0)), is_worth_it & jnp.isfinite(alpha)
