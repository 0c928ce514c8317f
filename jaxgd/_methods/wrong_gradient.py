"""Test the gradient against the values, where a `stop_gradient` or a custom rule may part them.

BFGS reads the difference from the probes of its audit. L-BFGS has none, and retraces its way.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import length
from .._stopping import coarsest, terms
from .._task import Task
from .base import Outcome, Step
from .line_search import Search


def missed_slope(task: Task, outcome: Outcome) -> Array | float:
    """What a wrong gradient hides of a probe's slope, in units where its curvature is 1, or 0."""
    if not task.objective.traits.overrides_gradient:
        return 0.0
    step, size = outcome.step, terms(outcome.now.value, outcome.scales)
    missed = (step.rise - step.mean_slope) * lax.rsqrt(step.curvature)
    # A kink explains a little, and an adaptive solver's gradient is always a little off.
    is_clear = missed**2 > jnp.maximum(4 * step.curvature, task.eps**0.5 * size)
    # After a warm start, terms that cancel may be rounded more coarsely than the value has fallen.
    is_clear &= missed**2 < outcome.scales.drop(outcome.now.value) / 100
    return jnp.where(is_clear & (step.curvature > 0), missed, 0)


def is_proved(task: Task, search: Search, step: Step) -> Array | bool:
    """Whether a repeated probe fell as far as the values foretold, while its slopes rose."""
    if not task.objective.traits.overrides_gradient:
        return False
    errors = jnp.stack([step.curvature, 2 * (step.slope - step.rise)]) / search.alpha**2 - 1
    return (search.rejections == 1) & (length(errors) < 0.3)


def retrace(task: Task, outcome: Outcome, count: Array) -> tuple[Search, Array]:
    """A step along the way that the run came, in case the gradient is wrong, and whether to try it.

    The first goes back. The second goes on, if the first rose by more than its slopes explain.
    """
    now, step = outcome.now, outcome.step
    way = jnp.where(count > 0, 1, -1) * (now.x - task.start)
    is_unexplained = step.rise - step.end_slope > coarsest(now.value, outcome.scales, task.eps)
    is_worth_it = jnp.where(count > 0, (count == 1) & is_unexplained, length(way) > 0)
    return Search(way, jnp.asarray(task.eps**0.25, way.dtype), jnp.int32(0)), is_worth_it
