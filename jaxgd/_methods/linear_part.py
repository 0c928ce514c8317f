"""What Levenberg-Marquardt makes of the parameters that a model is linear in.

The opening. From a start that misses the data by more than its size, the step in a rate or a width
is wrong by the same factor as the amplitude, and leads astray. So at first only the linear
parameters move, and no amplitude shrinks, or a misplaced peak would vanish or become a dip. If that
held one back, it may turn over next, for a large gain, unless a term held still may be at fault.

The long run. An amplitude and an offset run off to infinity as a rate nears 0 from the wrong side.
Variable projection steps across: the linear parameters leave the trust region, and a rejected step
is corrected in them alone. It is only for models with one rate, since it also makes two meet.
"""

from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from .._bounds import Box
from .._linalg import dot, length
from .._losses import Loss
from .._objective import Point, Squares
from .._task import Task
from .base import Outcome

OVER, _GROWING, _TURNING = range(3)
_LATE = 30


def opening(
    task: Task, outcome: Outcome, last: Array, retries: Array, scale: Array
) -> tuple[Array, Array, Box | None]:
    """The next step's stage, the shape of its trust region, and its bounds."""
    linear, amplitudes, sets_size = task.objective.traits.find_linear()
    if linear.all() or not linear.any():
        return last, scale, task.box
    x, model = outcome.now.x, outcome.now.linearised
    grows = retries | (outcome.first & (model.length > length(linear * x * model.norms)))
    box = task.box or Box(jnp.full_like(x, -jnp.inf), jnp.full_like(x, jnp.inf))

    def plan() -> tuple[Array, Array, Box]:
        held = amplitudes & (x != 0) & (outcome.step.delta == 0)
        is_faint = model.length > 2 * length(held * x * model.norms)
        turns = ~grows & sets_size & held.any() & is_faint
        still, kept = (grows | turns) & ~linear, grows & amplitudes
        lower = jnp.where(still | (kept & (x > 0)), x, box.lower)
        upper = jnp.where(still | (kept & (x < 0)), x, box.upper)
        # A narrow region as well, so that the step meets the other bounds with these held still.
        shape = jnp.where(still, 1e4 * scale, scale)
        return jnp.int32(grows * _GROWING + turns * _TURNING), shape, Box(lower, upper)

    return lax.cond(grows | (last == _GROWING), plan, lambda: (jnp.int32(OVER), scale, box))


def allows(stage: Array, gain: Array, ratio: Array, is_foreseen: Array) -> Array:
    """Whether to take a step that got `ratio` of its `gain`, a share of the objective."""
    return jnp.where(stage == _GROWING, ratio > 0, is_foreseen & ((stage == OVER) | (gain > 0.5)))


def is_retried(stage: Array, gain: Array, outcome: Outcome) -> Array:
    """Under a robust or Poisson loss, even a step in the linear parameters can overshoot."""
    return (stage == _GROWING) & ~outcome.accepted & (gain > 0.1)


def cancels(task: Task, point: Point) -> Array:
    """Whether terms far outweigh their sum, as do two decays on the way to one rate."""
    linear, amplitudes, _ = task.objective.traits.find_linear()
    _, norms, factor = point.linearised
    if amplitudes.sum() < 2:
        return jnp.bool_(False)
    terms = point.x * norms
    # An offset may take part.
    sums = (length(dot(factor.r, mask * terms)) for mask in (amplitudes, linear))
    return length(amplitudes * terms) > 8 * jnp.minimum(*sums)


def projected(task: Task, shape: Array, ticks: Array, correcting: Array) -> Array:
    """The shape of the trust region in the long run."""
    linear = task.objective.traits.find_linear().linear
    is_plain = type(cast(Squares, task.objective).loss) is Loss
    if not (is_plain and 0 < linear.sum() == len(linear) - 1):
        return shape
    factors = jnp.where(linear, 1e-4, jnp.where(correcting, 1e3, 1)).astype(shape.dtype)
    return jnp.where(ticks >= _LATE, factors * shape, shape)
