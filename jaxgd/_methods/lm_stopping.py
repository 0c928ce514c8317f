"""When a Gauss-Newton model shows a minimum, and when it only seems to."""

import jax.numpy as jnp
from jax import Array

from .. import _linalg
from .._linalg import dot
from .._objective import Point
from .._stopping import Nearness
from .._task import Task
from . import linear_part


def rounding_length(task: Task, point: Point) -> Array:
    """The length of the rounding error in the residuals, from the sizes of the model's terms."""
    length, norms, _ = point.linearised
    return task.eps * (4 * length + jnp.sum(jnp.abs(point.x) * norms))


def digits(task: Task) -> float:
    return max(1e-7, 100 * task.eps)


def is_within(tolerance: Array | float, point: Point, move: Array) -> Array:
    """Whether a move is small beside each parameter or, near 0, beside its error bar."""
    length, norms, _ = point.linearised
    return jnp.all(jnp.abs(move) <= tolerance * jnp.maximum(jnp.abs(point.x) * norms, length))


def is_exact(task: Task, point: Point) -> Array:
    return point.linearised.length <= rounding_length(task, point)


def nearness(
    task: Task, now: Point, share: Array, slack: Array | float, first_length: Array
) -> Nearness:
    length, norms, factor = now.linearised
    eps, rounding, tolerance = task.eps, rounding_length(task, now), slack * digits(task)
    move = dot(factor.inverse, factor.qtr)
    # Where residuals and parameters both tend to 0, only the start gives a scale. The residuals
    # alone would also fall this far from a start such as exp(100).
    is_still = (jnp.abs(move) < tolerance * jnp.abs(task.start) * norms) | (task.start == 0)
    settled = (
        (is_within(tolerance, now, move) & (share <= 100 * tolerance) & (share < 0.01))
        | (share * length <= rounding / 2)
        | ((length <= eps**2 * first_length) & jnp.all(is_still))
    )
    close = (share * length <= 100 * rounding) | (share <= eps**0.35)
    return Nearness(settled, settled | close)


def independent(point: Point, tolerance: float) -> Array:
    """The columns with more than a share `tolerance` of their length outside the earlier ones."""
    r = point.linearised.factor.r
    return jnp.any(jnp.eye(len(r), dtype=bool) & (jnp.abs(r) > tolerance), axis=1)


def rank_of(point: Point, tolerance: float) -> Array:
    return jnp.sum(independent(point, tolerance), dtype=point.x.dtype)


def is_blind(task: Task, now: Point, scale: Array, rank: Array, radius: Array) -> Array:
    """Whether this is a plateau: a parameter has lost its own effect, or most never had any."""
    free = task.movable
    dead = free & (now.linearised.norms == 0)
    # A true minimum may have a lower rank too, but the region closes in on that.
    is_wide = radius > 3 / task.eps**0.5 * rounding_length(task, now)
    # Terms that cancel have merged, even if they started as one.
    due = jnp.where(linear_part.cancels(task, now), jnp.sum(free & ~dead), is_wide * rank)
    has_merged = rank_of(now, 0) < due
    most_are_dead = 2 * jnp.sum(dead) > jnp.sum(free)
    if task.objective.traits.picks:  # they may be groups with no rows, if some rate or width lives
        shaping = free & ~task.objective.traits.find_linear().linear
        most_are_dead &= shaping.any() & ~jnp.any(shaping & ~dead)
    blind = jnp.any(dead & (scale > 0)) | has_merged | most_are_dead
    if task.box:  # an amplitude on its bound of 0 rightly switches off the other parameters
        blind &= ~jnp.any(free & task.box.touches(now.x))
    return blind & ~is_exact(task, now)


def is_adrift(task: Task, now: Point, first_length: Array) -> Array:
    """Whether a parameter went so far, while it had no effect, that it has lost half its digits."""
    _, norms, factor = now.linearised
    travel = _linalg.length(dot(factor.r, (now.x - task.start) * norms))
    return travel * task.eps**0.5 > first_length + dot(jnp.abs(task.start), norms)
