"""One problem, as the entry points describe it (`Job`) and as the loop sees it (`Task`)."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from ._bounds import Box, Limits
from ._linalg import largest
from ._objective import Objective, Point
from ._params import Layout
from ._pytree import PyTree, record, static
from ._status import Status
from ._trace import Traced


@record
class TracedProx:
    apply: Traced
    """(leaves, steps) -> leaves"""
    penalty: Traced
    is_projection: bool = static()

    def __call__(self, layout: Layout, x: Array, step: Array | float) -> Array:
        steps = layout.unflatten(jnp.full_like(x, step))
        return layout.flatten(self.apply(layout.unflatten(x), steps))


@record
class Settings:
    """What every kind of solve is told, beside its objective."""

    wanted: Any
    """False for the padding at the end of a batch. `batch` finds it as the job's first leaf."""
    start: list[Any]
    limits: Limits | None
    prox: TracedProx | None
    method: Any
    tol: Any
    max_steps: Any
    layout: Layout = static()
    history: int = static()
    """The number of entries to keep, or 0."""

    @property
    def is_constrained(self) -> bool:
        """By a projection. That of a box has become `limits`."""
        return self.prox is not None and self.prox.is_projection

    @property
    def is_penalised(self) -> bool:
        return self.prox is not None and not self.prox.is_projection


class Job(Protocol):
    """A pytree that holds every array of one problem, so it can be mapped and differentiated."""

    @property
    def settings(self) -> Settings: ...

    @property
    def work(self) -> float:
        """Roughly the arithmetic in one evaluation."""

    def task(self) -> Task: ...

    def report(self, task: Task, end: Point, status: Array) -> PyTree:
        """The outputs that are particular to this kind of job."""


@dataclasses.dataclass(frozen=True)
class Task:
    objective: Objective
    settings: Settings
    start: Array
    box: Box | None
    status: Array
    """`RUNNING`, or why the problem cannot be solved."""
    unroll: Callable[..., PyTree] | None = None
    """Calls a function of tiny arrays faster, at a cost to start that only a batch repays."""

    @classmethod
    def of(cls, objective: Objective, settings: Settings, status: Any = Status.RUNNING) -> Task:
        start = settings.layout.flatten(settings.start)
        box = settings.limits.box(settings.layout, start) if settings.limits else None
        status = jnp.where(settings.wanted, status, Status.STOPPED)
        if box:
            status = jnp.where(jnp.all(box.lower <= box.upper), status, Status.BAD_INPUT)
        task = cls(objective, settings, start, box, jnp.asarray(status, jnp.int32))
        return dataclasses.replace(task, start=task.feasible(start))

    @property
    def eps(self) -> float:
        return self.objective.traits.eps

    def prox(self, x: Array, step: Array | float) -> Array:
        prox = self.settings.prox
        return prox(self.settings.layout, x, step) if prox else x

    @property
    def movable(self) -> Array:
        return ~self.box.fixed if self.box else jnp.ones(len(self.start), bool)

    def unmoved(self, point: Point) -> Array:
        """The entries that are at their start and have no slope: unused, or held by a symmetry."""
        return (point.x == self.start) & (point.grad == 0) & self.movable

    def feasible(self, x: Array, step: Array | float = 0.0) -> Array:
        """Apply the prox of `step` times the penalty, then the bounds."""
        x = self.prox(x, step)
        return self.box.clip(x) if self.box else x

    def penalty(self, x: Array) -> Array:
        assert self.settings.prox is not None
        return self.settings.prox.penalty(self.settings.layout.unflatten(x))[0].astype(x.dtype)

    def with_penalty(self, x: Array, grad: Array) -> Array:
        """The gradient of the objective plus that of the penalty."""
        return grad + jax.grad(self.penalty)(x) if self.settings.prox else grad

    def held(self, x: Array, grad: Array) -> Array:
        """The entries that are fixed, or that the objective and penalty press against a bound."""
        if self.box is None:
            return jnp.zeros(len(x), bool)
        # JAX takes the slope of |x| at 0 from the right, which may be outside.
        inside = jnp.where((x == 0) & (self.box.upper == 0), -jnp.finfo(x.dtype).tiny, x)
        return self.box.holds(x, self.with_penalty(inside, grad))

    def complete(self, point: Point) -> Point:
        """Add the penalty, and clear the parts of the gradient that can never be followed."""
        x, value, grad, model = point
        if self.settings.prox:
            value += self.penalty(x)
        if self.box:
            wall = self.box.holds(x, grad) & jnp.isinf(grad)  # as sqrt(x) has at its bound of 0
            grad = jnp.where(wall, jnp.sign(grad) * jnp.finfo(x.dtype).tiny, grad)
            grad = jnp.where(self.box.fixed, 0, grad)
        return Point(x, value, grad, model)

    def free(self, point: Point, vector: Array) -> Array:
        """The vector without the entries that the bounds hold still at this point."""
        return jnp.where(self.box.holds(point.x, point.grad), 0, vector) if self.box else vector

    def slope(self, point: Point, step: Array | None = None) -> Array:
        """The largest entry of the projected gradient. A prox needs a `step` size to define it."""
        if self.settings.prox is None or step is None:
            return largest(self.free(point, point.grad))
        return largest((point.x - self.feasible(point.x - step * point.grad, step)) / step)
