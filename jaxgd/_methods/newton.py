"""Newton's method in a trust region."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg import dot, largest, norm, reciprocal
from .._objective import Point
from .._pytree import record
from .._stopping import Scales, nearness, noise, noise_over
from .._task import Task
from . import trust_region
from .base import Method, Outcome, Proposal, Step

DENSE_LIMIT = 200


class State(NamedTuple):
    radius: Array
    length: Array
    predicted: Array
    was_close: Array
    overshooting: Array


class Steps(NamedTuple):
    inside: Array
    """The best step in the trust region."""
    undamped: Array
    convex: Array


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
        return State(zero, zero, zero, no, no)

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        is_acceptable = trust_region.is_acceptable(_agreement(task, state, step, scales))
        still_falls = (step.end_slope < 0) & (step.rise <= noise(step.before.value, task.eps))
        return jnp.where(state.overshooting, still_falls, is_acceptable)

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        now, scales, eps = outcome.now, outcome.scales, task.eps
        ratio = _agreement(task, state, outcome.step, scales)
        radius = trust_region.resize(
            state.radius, state.length, jnp.where(outcome.step.finite, ratio, jnp.nan)
        )
        radius = jnp.where(state.overshooting, state.radius, radius)
        radius = jnp.where(outcome.first, jnp.where(scales.reach > 0, norm(now.x), 1), radius)
        grad = task.free(now, now.grad)
        # Newton's steps land exactly on minima, where abs(z)**2 has no second derivative.
        beside = task.feasible(
            now.x + 16 * eps * jnp.abs(now.x) + jnp.finfo(grad.dtype).tiny ** 0.4
        )

        if len(grad) <= DENSE_LIMIT:
            free = task.free(now, jnp.ones_like(grad))
            hessian = jnp.where(jnp.outer(free, free) > 0, task.objective.hessian(beside), 0)
            known = jnp.all(jnp.isfinite(hessian))
            hessian = jnp.where(known, hessian, 0)
            times: Callable[[Array], Array] = hessian.__matmul__
            steps = _exact(hessian, grad, radius, eps)
            steps = steps._replace(convex=steps.convex & (known | jnp.all(grad == 0)))
        else:
            product = task.objective.hessian_times(beside)
            times = lambda v: task.free(now, product(v))  # noqa: E731
            steps = _truncated(task, now, times, radius, scales)

        def gain(x: Array) -> Array:
            return -jnp.sum((x - now.x) * (grad + times(x - now.x) / 2))

        x = task.feasible(now.x + steps.inside)
        if task.box:  # at a saddle either sign descends, and a bound may block one
            mirrored = task.feasible(now.x - steps.inside)
            x = jnp.where(gain(mirrored) > gain(x), mirrored, x)
        near = nearness(now, steps.undamped, -jnp.sum(grad * steps.undamped) / 2, scales, eps)
        near = near.provided(steps.convex)
        # The model's minimum may be only an inflection, as in x³, so one trial goes well beyond it.
        overshooting = near.close & ~state.was_close & (task.settings.tol is None)
        x = jnp.where(overshooting, task.feasible(now.x + 8 * steps.undamped), x)
        near = near._replace(settled=near.settled & ~overshooting)
        exhausted = ~outcome.accepted & jnp.all(jnp.abs(x - now.x) <= eps * jnp.abs(now.x))
        stuck = exhausted | ~(radius > eps**2 * scales.reach) | (scales.idle >= 60)
        state = State(radius, norm(steps.inside), gain(x), near.close, overshooting)
        return state, Proposal(x, near, stuck, None, steps.convex)


def _agreement(task: Task, state: State, step: Step, scales: Scales) -> Array:
    hidden = noise_over(step.delta, step.before.value, scales, task.eps)
    return trust_region.agreement(-step.rise, state.predicted, hidden)


def _exact(hessian: Array, grad: Array, radius: Array, eps: float) -> Steps:
    # Scaling to a unit diagonal keeps small eigenvalues accurate, whatever the units.
    diagonal = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scale = jnp.where(
        diagonal > 0,
        reciprocal(diagonal),
        jnp.where(largest(hessian) > 0, lax.rsqrt(largest(hessian)), 1),
    )
    values, vectors = jnp.linalg.eigh(hessian * scale * scale[:, None])
    floor = 4 * eps * largest(values) + jnp.finfo(grad.dtype).tiny
    undamped = -scale * dot(vectors, dot(grad * scale, vectors) / jnp.maximum(values, floor))
    convex = values[0] >= -(eps**0.5) * largest(values)

    values, vectors = jnp.linalg.eigh(hessian)
    along, gaps = dot(grad, vectors) / radius, values - jnp.minimum(values[0], 0)

    def tighten(_: Array, shift: Array) -> Array:
        # Newton's method on 1/‖step‖ rises to the root from below.
        inverse = reciprocal(gaps + shift)
        squares = jnp.square(along * inverse)
        size = jnp.sqrt(jnp.sum(squares))
        return shift + jnp.where(size > 1, (size - 1) * size**2 / jnp.sum(squares * inverse), 0)

    shift = lax.fori_loop(0, 12, tighten, jnp.maximum(jnp.max(jnp.abs(along) - gaps), 0))
    step = -along * reciprocal(gaps + shift)
    # At a saddle the gradient has no part along the way down, so add that by hand.
    spare = jnp.sqrt(jnp.maximum(1 - jnp.sum(jnp.square(step)), 0))
    step += jnp.where(~convex & (jnp.arange(len(step)) == 0) & (shift == 0), spare, 0)
    inside = jnp.where(convex & (norm(undamped) <= radius), undamped, radius * dot(vectors, step))
    return Steps(inside, undamped, convex)


def _truncated(
    task: Task, now: Point, times: Callable[[Array], Array], radius: Array, scales: Scales
) -> Steps:
    grad = task.free(now, now.grad)
    step, interior = _steihaug(times, grad, radius, 1e-3)

    def look_around() -> tuple[Array, Array]:
        # The gradient may have no part along a way down. A random vector has.
        probe = task.free(now, jax.random.normal(jax.random.key(0), grad.shape, grad.dtype))
        push = probe * task.eps**2 * norm(times(probe)) * radius / jnp.sum(jnp.square(probe))
        escape, convex = _steihaug(times, push, radius, 1e-6)
        convex |= (
            jnp.sum(escape * times(escape)) >= -(task.eps**0.5) * norm(push) * radius / task.eps**2
        )
        return jnp.where(
            convex, step, escape * jnp.where(jnp.sum(escape * grad) > 0, -1, 1)
        ), convex

    near = nearness(now, step, -jnp.sum(grad * step) / 2, scales, task.eps)
    inside, convex = lax.cond(interior & near.close, look_around, lambda: (step, interior))
    return Steps(inside, step, convex)


def _steihaug(
    times: Callable[[Array], Array], grad: Array, radius: Array, tolerance: float
) -> tuple[Array, Array]:
    """Conjugate gradients, stopped at the region's edge. Also says whether they ended inside."""
    size = norm(grad)

    def iterate(carry: tuple) -> tuple:
        step, residual, direction, squares, _, count = carry  # the step is in units of the radius
        curved = times(direction)
        curvature = jnp.sum(direction * curved)
        alpha = squares / curvature
        a, b = jnp.sum(direction * direction), jnp.sum(step * direction)
        to_edge = (jnp.sqrt(b * b + a * (1 - jnp.sum(step * step))) - b) / a
        inside = (curvature > 0) & (alpha * size / radius < to_edge)
        step += jnp.where(inside, alpha * size / radius, to_edge) * direction
        residual -= alpha * curved
        new_squares = jnp.sum(residual * residual)
        return (
            step,
            residual,
            residual + new_squares / squares * direction,
            new_squares,
            inside,
            count + 1,
        )

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return carry[4] & (carry[3] > tolerance**2) & (carry[5] < min(2 * len(grad), 1000))

    downhill = -grad * reciprocal(size)
    start = (
        jnp.zeros_like(grad),
        downhill,
        downhill,
        jnp.sum(downhill**2),
        jnp.bool_(True),
        jnp.int32(0),
    )
    step, *_, inside, _ = lax.while_loop(unfinished, iterate, start)
    return step * radius, inside
