"""An l1 penalty for the quasi-Newton methods, which already know how to keep to bounds.

While no variable changes sign the penalty is smooth. So each step is taken within one orthant,
whose walls are bounds at 0. A variable on a wall passes to the other side if that leads down.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._bounds import Box
from .._objective import Point
from .._pytree import record
from .._stopping import Scales
from .._task import Task
from .base import Method, Outcome, Proposal, Step


class _Orthant:
    """The smooth, bounded problem that holds around a point."""

    def __init__(self, task: Task, point: Point) -> None:
        # JAX takes the slope of |x| at 0 from the right, so these are the penalty's two weights.
        zeros = jnp.zeros_like(point.x)
        weight, self.l2 = jax.jvp(jax.grad(task.penalty), (zeros,), (zeros + 1,))
        is_negative = (point.x < 0) | ((point.x == 0) & (point.grad > weight))
        self.l1 = jnp.where(is_negative, -weight, weight)
        lower, upper = task.box or (zeros - jnp.inf, zeros + jnp.inf)
        box = Box(
            jnp.where((weight > 0) & ~is_negative, jnp.maximum(lower, 0), lower),
            jnp.where((weight > 0) & is_negative, jnp.minimum(upper, 0), upper),
        )
        settings = dataclasses.replace(task.settings, prox=None)
        self.task = dataclasses.replace(task, settings=settings, box=box)

    def point(self, point: Point) -> Point:
        slope = self.l1 + self.l2 * point.x
        return self.task.complete(point._replace(grad=point.grad + slope))

    def step(self, step: Step) -> Step:
        return Step.between(self.point(step.before), self.point(step.trial))


def _as_taken(task: Task, step: Step) -> tuple[Task, Step]:
    orthant = _Orthant(task, step.before)
    return orthant.task, orthant.step(step)


@record
class Orthantwise(Method):
    inner: Method

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"orthant-wise {self.inner.name}"

    @property
    def patience(self) -> float:  # type: ignore[override]
        return self.inner.patience

    def workspace(self, n: int, residuals: int) -> float:
        return self.inner.workspace(n, residuals)

    def init(self, task: Task) -> Any:
        return self.inner.init(_Orthant(task, Point(task.start, task.start[0], task.start)).task)

    def accepts(self, task: Task, state: Any, step: Step, scales: Scales) -> Array:
        task, step = _as_taken(task, step)
        return self.inner.accepts(task, state, step, scales)

    def is_idle(self, task: Task, step: Step, scales: Scales) -> Array:
        return self.inner.is_idle(*_as_taken(task, step), scales)

    def terms(self, task: Task, step: Step, scales: Scales) -> Array:
        return self.inner.terms(*_as_taken(task, step), scales)

    def propose(self, task: Task, state: Any, outcome: Outcome) -> tuple[Any, Proposal]:
        orthant, step = _Orthant(task, outcome.now), outcome.step
        # The slopes are those on the way, but a change of gradient must not hold the jump at 0.
        step = _as_taken(task, step)[1]._replace(
            before=orthant.point(step.before), trial=orthant.point(step.trial)
        )
        now = orthant.point(outcome.now)
        state, proposal = self.inner.propose(
            orthant.task, state, outcome._replace(step=step, now=now)
        )
        return state, proposal._replace(slope=orthant.task.slope(now))
