"""A fit as a job for the loop: its residuals, the faults in its data, and its error bars."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from . import _covariance
from ._bounds import Box
from ._constraint import Constraint
from ._gaps import Rows, depends_on_filler, filled
from ._linalg import every
from ._losses import Loss, Poisson, Robust
from ._objective import Point, Squares, Traits
from ._observations import Observations
from ._pytree import record, static
from ._status import Status
from ._task import Settings, Task
from ._trace import Traced


class Report(NamedTuple):
    stderr: list[Array]
    root: Array
    chi2: Array
    dof: Array
    at_bound: list[Array]


@record
class Fitting:
    settings: Settings
    model: Traced
    """(leaves, x) -> an array shaped like y"""
    x: list[Any]
    """With its gaps filled, so that the model never sees NaN."""
    unfilled: dict[int, Any]
    """The leaves of x that may have gaps on which other rows depend, as they were."""
    data: Observations
    loss_scale: Any
    loss: str = static()
    known_noise: bool = static()

    @property
    def work(self) -> float:
        return self.model.program.work * self.settings.layout.size

    def residuals(self, x: Array) -> Array:
        prediction = self.model(self.settings.layout.unflatten(x), self.x)
        return self.data.residuals(prediction).astype(x.dtype)

    def dof(self, box: Box | None) -> Array:
        n = self.settings.layout.size
        return jnp.sum(self.data.present(), dtype=jnp.int32) - (
            n if box is None else jnp.sum(~box.fixed, dtype=jnp.int32)
        )

    def task(self) -> Task:
        dtype, loss = self.settings.layout.dtype, Loss()
        if self.loss == "poisson":
            loss = Poisson(jnp.where(self.data.missing(), 0, self.data.y).ravel().astype(dtype))
        elif self.loss != "linear":
            loss = Robust(self.loss, self.loss_scale)
        traits = Traits.of(self.model, self.settings.layout)
        task = Task.of(Squares(self.residuals, loss, traits), self.settings)
        faulty = ~every(~functools.reduce(jnp.logical_or, self.data.faults().values()).ravel())
        if self.unfilled:
            faulty |= lax.cond(
                self.data.x_missing.any(), lambda: self._reads_gaps(task), lambda: False
            )
        status = jnp.where(self.dof(task.box) < 0, Status.TOO_FEW_POINTS, task.status)
        return dataclasses.replace(
            task, status=jnp.where(faulty, Status.BAD_INPUT, status).astype(jnp.int32)
        )

    def _reads_gaps(self, task: Task) -> Array:
        """Whether the rows that are there change with what fills the gaps in x."""
        # A factor that starts at 0 would hide it.
        start = task.feasible(jnp.where(task.start == 0, task.eps**0.1, task.start))

        def curve(level: Any) -> Array:
            x = list(self.x)
            for i, leaf in self.unfilled.items():
                x[i] = filled(leaf, cast(Rows, Rows.of(leaf.shape, self.data.y.shape)), level)
            prediction = self.model(self.settings.layout.unflatten(start), x)
            return jnp.where(self.data.missing(), 0, prediction)

        return ~every(~depends_on_filler(curve, self.data.y, task.eps).ravel())

    def report(self, task: Task, end: Point, status: Array) -> Report:
        layout, x, dof = self.settings.layout, end.x, self.dof(task.box)
        objective = cast(Squares, task.objective)
        model = end.model
        held = task.held(x, end.grad)
        at_bound = task.box.touches(x) & ~task.box.fixed if task.box else jnp.zeros_like(held)
        robust = objective.loss if isinstance(objective.loss, Robust) else None
        if model is None or robust:
            plain = Squares(objective.residual, Loss(), objective.traits) if robust else objective
            model = plain.linearise(
                x, Box(jnp.where(held, x, -jnp.inf), jnp.where(held, x, jnp.inf)), careful=True
            ).model
        assert model is not None
        constraint = None
        if self.settings.is_constrained:
            constraint = Constraint.at(task.feasible, x, end.grad, lambda v: model.norms**2 * v)
            at_bound |= constraint.walls
            # An equality saves a degree of freedom. A wall, like a bound, does not.
            dof += constraint.normals - jnp.sum(at_bound, dtype=dof.dtype)

        known = self.known_noise
        sigma = (
            jnp.ones((), x.dtype)
            if known
            else model.length / jnp.sqrt(jnp.maximum(dof, 1).astype(x.dtype))
        )
        if robust:
            sigma = robust.sigma(objective.residual(x), self.data.present(), dof, known)
        if constraint is None:
            stderr, root = _covariance.from_jacobian(model, ~held, sigma, task.eps)
        else:
            stderr, root = _covariance.from_constrained_jacobian(model, constraint, sigma, task.eps)
        stderr = jnp.where(held, 0, jnp.where(known | (dof > 0), stderr, jnp.inf))
        converged = status == Status.CONVERGED
        stderr = jnp.where(at_bound | ~converged, jnp.nan, stderr)
        chi2 = 2 * (objective.value(x) if self.settings.prox else end.value)
        return Report(
            layout.unflatten(stderr),
            jnp.where(converged, root, 0),
            chi2,
            jnp.maximum(dof, 0),
            layout.unflatten_mask(at_bound),
        )
