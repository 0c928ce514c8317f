"""Newton's method in a trust region."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .. import _balance
from .._linalg import dot, norm, reciprocal
from .._objective import Point
from .._pytree import record, select
from .._stopping import Nearness, Scales, nearness, noise, noise_over
from .._task import Task
from . import quadratic, trust_region
from .base import Method, Outcome, Proposal, Step

DENSE_LIMIT = 200


class Region(NamedTuple):
    radius: Array
    """The square root of a change in value, so that it suits any units."""
    leap: Array
    """The furthest that a step may go in x, since a plateau shows nothing of its units."""


class State(NamedTuple):
    region: Region
    predicted: Array
    was_close: Array
    overshooting: Array


@record
class Newton(Method):
    """Newton's method: each step s minimises ∇fᵀs + ½sᵀ∇²f s within a trust region.

    Up to 200 variables it uses the exact Hessian, and beyond that conjugate gradients on
    Hessian-vector products. The region is scaled to the units of each variable. It follows
    negative curvature, so it leaves saddles. The objective needs second derivatives.

    >>> import jaxgd
    >>> saddle = lambda p: p[0] ** 2 + (p[1] ** 2 - 1) ** 2
    >>> r = jaxgd.minimize(saddle, [0, 0], method=jaxgd.Newton())
    >>> print(abs(r.x).round(6))
    [0. 1.]
    """

    name = "Newton"
    default_max_steps = 5_000

    def init(self, task: Task) -> State:
        size, zero, no = norm(task.start), jnp.zeros((), task.start.dtype), jnp.bool_(False)
        return State(Region(zero + jnp.inf, jnp.where(size > 0, size, 1)), zero, no, no)

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        is_acceptable = trust_region.is_acceptable(_agreement(task, state, step, scales))
        still_falls = (step.end_slope < 0) & (step.rise <= noise(step.before.value, task.eps))
        return jnp.where(state.overshooting, still_falls, is_acceptable)

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        now, scales, eps = outcome.now, outcome.scales, task.eps
        grad, hessian = task.free(now, now.grad), _Hessian(task, now)
        stiffness = _balance.stiffness(hessian.row_norms, grad)
        region = radius, leap = _region(task, state, outcome, stiffness)
        # A variable may go as far as it takes for its curvature or its slope to fill the radius.
        resistance = (stiffness + jnp.abs(grad) / radius) / radius
        extent = task.free(now, 1 / (resistance + 1 / leap))

        def judge(step: Array) -> Nearness:
            return nearness(now, extent * step, -dot(grad, extent * step) / 2, scales, eps)

        def gain(x: Array) -> Array:
            return -dot(x - now.x, grad + hessian.times(x - now.x) / 2)

        steps = hessian.steps(extent, grad, lambda step: judge(step).close)
        step = extent * steps.inside
        # With no slope the model cannot tell the sides apart, so a rejected one is not tried again.
        repeats = ~outcome.accepted & (dot(step, outcome.step.delta) > 0)
        step = jnp.where(repeats & (dot(grad, step) == 0), -step, step)
        x = task.feasible(now.x + step)
        if task.box:  # at a saddle either sign descends, and a bound may block one
            mirrored = task.feasible(now.x - step)
            x = jnp.where(gain(mirrored) > gain(x), mirrored, x)
        # A rejection brings the point no nearer, though a region that shrinks away suggests it.
        near = judge(steps.undamped).provided(steps.convex & (outcome.accepted | state.was_close))
        # The model's minimum may be only an inflection, as in x³, so one trial goes well beyond it.
        overshooting = near.close & ~state.was_close & (task.settings.tol is None)
        x = jnp.where(overshooting, task.feasible(now.x + 8 * extent * steps.undamped), x)
        near = near._replace(settled=near.settled & ~overshooting)
        moves = jnp.abs(x - now.x) > eps * (jnp.abs(now.x) + eps * scales.reach)
        stuck = (~outcome.accepted & ~moves.any()) | (scales.idle >= 60)
        state = State(region, gain(x), near.close, overshooting)
        return state, Proposal(x, near, stuck, None, steps.convex)


class _Hessian:
    """Of the variables that no bound holds. It is a matrix only if that is small."""

    def __init__(self, task: Task, now: Point) -> None:
        self.eps, self.free = task.eps, task.free(now, jnp.ones_like(now.x)) > 0
        # Newton's steps land exactly on minima, where abs(z)**2 has no second derivative.
        aside = 16 * task.eps * jnp.abs(now.x) + jnp.finfo(now.x.dtype).tiny ** 0.4
        x, self.matrix = task.feasible(now.x + aside), None
        if len(x) > DENSE_LIMIT:
            self.product = task.objective.hessian_times(x)
            return
        matrix = jnp.where(self.free & self.free[:, None], task.objective.hessian(x), 0)
        self.is_known = jnp.all(jnp.isfinite(matrix))
        self.matrix = jnp.where(self.is_known, matrix, 0)
        self.product = self.matrix.__matmul__

    def times(self, vector: Array) -> Array:
        return jnp.where(self.free, self.product(vector), 0)

    def row_norms(self, weights: Array) -> Array:
        if self.matrix is not None:
            return norm(self.matrix * weights)
        return _balance.estimated_row_norms(self.times, self.free * weights)

    def steps(
        self, extent: Array, grad: Array, is_last: Callable[[Array], Array]
    ) -> quadratic.Steps:
        """In units of each variable's `extent`."""
        if self.matrix is None:
            return quadratic.truncated(
                lambda v: extent * self.times(extent * v), extent * grad, self.eps, is_last
            )
        steps = quadratic.exact(self.matrix * extent * extent[:, None], extent * grad, self.eps)
        return steps._replace(convex=steps.convex & (self.is_known | jnp.all(grad == 0)))


def _region(task: Task, state: State, outcome: Outcome, stiffness: Array) -> Region:
    """The trust region after this trial."""
    now, step, (radius, leap) = outcome.now, outcome.step, state.region
    grad = task.free(now, now.grad)
    length = jnp.maximum(norm(stiffness * step.delta), jnp.sqrt(norm(grad * step.delta)))
    ratio = jnp.where(step.finite, _agreement(task, state, step, outcome.scales), jnp.nan)
    resized = (
        trust_region.resize(radius, length, ratio),
        jnp.fmax(leap, trust_region.resize(leap, norm(step.delta), ratio)),
    )
    radius, leap = select(outcome.first | state.overshooting, (radius, leap), resized)
    # A region far larger than the steps would be shaped by the leap alone, and hide the units.
    likely = jnp.maximum(length, norm(grad * reciprocal(stiffness)))
    ample = 10 * likely + task.eps**0.4 * jnp.sqrt(outcome.scales.span(now.value))
    least = jnp.finfo(grad.dtype).tiny
    return Region(jnp.clip(radius, least, jnp.where(ample > 0, ample, jnp.inf)), leap)


def _agreement(task: Task, state: State, step: Step, scales: Scales) -> Array:
    hidden = noise_over(step.delta, step.before.value, scales, task.eps)
    return trust_region.agreement(-step.rise, state.predicted, hidden)
