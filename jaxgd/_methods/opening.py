"""Levenberg-Marquardt's first steps, from a start that misses the data by more than its size.

The step in a rate or a width is then wrong by the same factor as the amplitude, and leads astray.
So at first only the linear parameters move, and no amplitude shrinks, or a misplaced peak would
vanish or become a dip. If that held one back, it may turn over next, for a large gain.
"""

from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from .._bounds import Box
from .._linalg import length
from .._objective import Linearisation
from .._task import Task
from .base import Outcome

OVER, _GROWING, _TURNING = range(3)


def plan(
    task: Task, outcome: Outcome, last: Array, scale: Array
) -> tuple[Array, Array, Box | None]:
    """The next step's stage, the shape of its trust region, and its bounds."""
    linear, amplitudes = task.objective.traits.find_linear()
    if linear.all() or not linear.any():
        return last, scale, task.box
    x, model = outcome.now.x, cast(Linearisation, outcome.now.model)
    grows = outcome.first & (model.length > length(linear * x * model.norms))
    box = task.box or Box(jnp.full_like(x, -jnp.inf), jnp.full_like(x, jnp.inf))

    def opening() -> tuple[Array, Array, Box]:
        turns = (last == _GROWING) & jnp.any(amplitudes & (x != 0) & (outcome.step.delta == 0))
        still, kept = (grows | turns) & ~linear, grows & amplitudes
        lower = jnp.where(still | (kept & (x > 0)), x, box.lower)
        upper = jnp.where(still | (kept & (x < 0)), x, box.upper)
        # A narrow region as well, so that the step meets the other bounds with these held still.
        shape = jnp.where(still, 1e4 * scale, scale)
        return jnp.int32(grows * _GROWING + turns * _TURNING), shape, Box(lower, upper)

    return lax.cond(grows | (last == _GROWING), opening, lambda: (jnp.int32(OVER), scale, box))


def allows(stage: Array, gain: Array) -> Array:
    """Whether to take a step that gains this share of the objective."""
    return (stage != _TURNING) | (gain > 0.5)
