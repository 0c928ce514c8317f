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


class State(NamedTuple):
    radius: Array
    """Of the trust region, as the square root of a change in value."""
    length: Array
    """Of the step on trial, in the same terms."""
    leap: Array
    """The furthest that a step may go in x, since a plateau shows nothing of its units."""
    predicted: Array
    was_close: Array
    overshooting: Array


@record
class Newton(Method):
    """Newton's method: each step s minimises ∇fᵀs + ½sᵀ∇²f s within a trust region.

    Up to 200 variables it uses the exact Hessian, and beyond that conjugate gradients on
    Hessian-vector products. It follows negative curvature, so it leaves saddles. The objective
    needs second derivatives.

    >>> import jaxgd
    >>> saddle = lambda p: p[0] ** 2 + (p[1] ** 2 - 1) ** 2
    >>> r = jaxgd.minimize(saddle, [0, 0], method=jaxgd.Newton())
    >>> print(abs(r.x).round(6))
    [0. 1.]
    """

    name = "Newton"
    default_max_steps = 5_000

    def init(self, task: Task) -> State:
        zero, no = jnp.zeros((), task.start.dtype), jnp.bool_(False)
        return State(zero + jnp.inf, zero, zero, zero, no, no)

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        is_acceptable = trust_region.is_acceptable(_agreement(task, state, step, scales))
        still_falls = (step.end_slope < 0) & (step.rise <= noise(step.before.value, task.eps))
        return jnp.where(state.overshooting, still_falls, is_acceptable)

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        now, scales, eps = outcome.now, outcome.scales, task.eps
        radius, leap = _limits(task, state, outcome)
        grad, hessian = task.free(now, now.grad), _Hessian(task, now)
        stiffness = _balance.stiffness(hessian.row_norms, grad)
        # A region far larger than the steps would be shaped by the leap alone, and hide the units.
        likely = jnp.maximum(state.length, norm(grad * reciprocal(stiffness)))
        ample = 10 * likely + eps**0.4 * jnp.sqrt(jnp.abs(now.value) + scales.drop(now.value))
        radius = jnp.clip(radius, jnp.finfo(grad.dtype).tiny, jnp.where(ample > 0, ample, jnp.inf))
        extent = 1 / (stiffness / radius + jnp.abs(grad) / radius / radius + 1 / leap)
        extent = task.free(now, extent)

        def judge(step: Array) -> Nearness:
            return nearness(now, extent * step, -dot(grad, extent * step) / 2, scales, eps)

        def gain(x: Array) -> Array:
            return -dot(x - now.x, grad + hessian.times(x - now.x) / 2)

        steps = hessian.steps(extent, grad, lambda step: judge(step).close)
        step = extent * steps.inside
        x = task.feasible(now.x + step)
        if task.box:  # at a saddle either sign descends, and a bound may block one
            mirrored = task.feasible(now.x - step)
            x = jnp.where(gain(mirrored) > gain(x), mirrored, x)
        near = judge(steps.undamped).provided(steps.convex)
        # The model's minimum may be only an inflection, as in x³, so one trial goes well beyond it.
        overshooting = near.close & ~state.was_close & (task.settings.tol is None)
        x = jnp.where(overshooting, task.feasible(now.x + 8 * extent * steps.undamped), x)
        near = near._replace(settled=near.settled & ~overshooting)
        moves = jnp.abs(x - now.x) > eps * (jnp.abs(now.x) + eps * scales.reach)
        stuck = (~outcome.accepted & ~moves.any()) | (scales.idle >= 60)
        length = jnp.maximum(norm(stiffness * step), jnp.sqrt(norm(grad * step)))
        state = State(radius, length, leap, gain(x), near.close, overshooting)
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


def _limits(task: Task, state: State, outcome: Outcome) -> tuple[Array, Array]:
    """The radius and the leap after this trial."""
    step, size = outcome.step, norm(outcome.now.x)
    ratio = jnp.where(step.finite, _agreement(task, state, step, outcome.scales), jnp.nan)
    radius = trust_region.resize(state.radius, state.length, ratio)
    leap = jnp.fmax(state.leap, trust_region.resize(state.leap, norm(step.delta), ratio))
    limits = select(state.overshooting, (state.radius, state.leap), (radius, leap))
    return select(outcome.first, (state.radius, jnp.where(size > 0, size, 1)), limits)


def _agreement(task: Task, state: State, step: Step, scales: Scales) -> Array:
    hidden = noise_over(step.delta, step.before.value, scales, task.eps)
    return trust_region.agreement(-step.rise, state.predicted, hidden)
