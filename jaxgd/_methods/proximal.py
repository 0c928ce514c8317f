"""Accelerated proximal gradient with its own step size and restarts.

FISTA evaluates the gradient at an extrapolated point, which may be infeasible. Extrapolating the
gradient along with x is the same for a quadratic, and every trial is then an output of the prox.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import dot, every, length, reciprocal
from .._objective import Point
from .._pytree import record
from .._regression import Guess
from .._stopping import Nearness, Scales, noise, noise_over, visible
from .._task import Task
from . import line_search, stiffness
from .base import Method, Outcome, Proposal, Step
from .secant import Secant


class State(NamedTuple):
    rate: Array
    metric: Array
    """Each variable's multiple of the rate, or 1 if the prox needs one rate for all."""
    streak: Array
    """Steps since the momentum was last dropped."""
    overshoots: Array
    """How often a step with momentum has been rejected, up to 10."""
    origin: Array
    """The extrapolated point that the trial came from."""
    rejections: Array
    secant: Secant
    stiffness: Array
    checking: Array
    """Whether the trial is from `_check`. If it gains nothing, the run has converged."""
    guess: Guess | None

    @property
    def rates(self) -> Array:
        return self.rate * self.metric


@record
class Proximal(Method):
    momentum: Any = 1.0
    """A cap on the momentum, which otherwise is 1 with a projection, or rises towards it."""
    name = "accelerated proximal gradient"

    def init(self, task: Task) -> State:
        x = task.start
        one, count = jnp.ones((), x.dtype), jnp.int32(0)
        metric, guess = one, None
        # Only a penalty takes a step size for each variable.
        if task.settings.is_penalised and task.settings.layout.is_real:
            guess = task.objective.guess(x)
            metric = guess.widths**2 if guess else jnp.ones_like(x)
        secant, unknown, no = Secant.empty(x), jnp.zeros_like(x), jnp.bool_(False)
        return State(one, metric, count, count, x, count, secant, unknown, no, guess)

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        # After a long streak a stiff step is a zigzag, which momentum would keep up for ever.
        most = jnp.where(state.streak > 20, 0.5, 1.5) * dot(step.delta, step.delta / state.metric)
        is_stable = state.rate * step.curvature <= most
        size = stiffness.magnitude(task, step.before)
        hidden = noise_over(step.delta, size, scales, task.eps)
        if task.settings.is_constrained:
            # A rise that no convex function has may be the rounding of a quadratic form's terms.
            terms = dot(state.stiffness, step.before.x**2)
            hidden += jnp.where(step.rise > step.end_slope, noise(terms, task.eps), 0)
        usual = jnp.where(jnp.abs(step.rise) <= hidden, is_stable, step.rise < 0)
        is_lower = step.rise < -visible(size, scales, task.eps)
        return jnp.where(
            state.checking, is_lower & (stiffness.rise_by_slopes(task, step) < 0), usual
        )

    def is_idle(self, task: Task, step: Step, scales: Scales) -> Array:
        is_short, size = _is_short(task, step.delta, scales), stiffness.magnitude(task, step.before)
        hidden = noise(size, task.eps)
        if task.settings.is_constrained:  # there the gradient stays large, and so does its rounding
            grad, hidden = step.before.grad, noise_over(step.delta, size, scales, task.eps)
            is_short |= length(step.trial.grad - grad) <= noise(length(grad), task.eps)
        return line_search.is_rounding(task, step) | is_short & (-step.rise <= hidden)

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        before, now, accepted = outcome.step.before, outcome.now, outcome.accepted
        step, change = now.x - before.x, now.grad - before.grad
        uphill = dot(state.origin - now.x, step / state.metric) > 0
        restarts = ~accepted | uphill | outcome.first | state.checking
        streak = jnp.where(restarts, 0, state.streak + 1)
        state = _with_step_sizes(task, state, outcome)

        # One rate for all leaves long valleys, which full momentum crosses in half the steps.
        ramp = streak > 0 if task.settings.is_constrained else streak / (streak + 3)
        momentum = jnp.minimum(ramp, self.momentum).astype(step.dtype)
        origin, rates = now.x + momentum * step, state.rates
        x = _landing(task, origin - rates * (now.grad + momentum * change), rates)
        state = state._replace(
            streak=streak,
            overshoots=jnp.minimum(state.overshoots + (~accepted & (state.streak > 0)), 10),
            origin=origin,
            rejections=jnp.where(accepted, 0, state.rejections + 1),
            secant=state.secant.observe(task, outcome, state.metric),
        )
        return _judge(task, state, outcome, x, momentum < 1)


def _is_short(task: Task, step: Array, scales: Scales) -> Array:
    """Momentum builds the gradient's rounding up into steps of many roundings of x."""
    return length(step) <= 100 * task.eps * scales.reach


def _landing(task: Task, target: Array, rates: Array | float) -> Array:
    """The prox. A projection from afar is rounded off the set, so it is repeated from nearer."""

    def is_far(ray: tuple[Array, Array]) -> Array:
        size, distance = map(length, ray)
        return (distance > 4 * size) & (size > 0)

    def nearer(ray: tuple[Array, Array]) -> tuple[Array, Array]:
        x, out = ray
        # In one leap, the correction would lift entries off their exact zeros.
        source = x + out * jnp.minimum(0.25, length(x) / length(out) / task.eps)
        return (x := task.feasible(source)), source - x

    x = task.feasible(target, rates)
    if task.settings.is_constrained:
        x, _ = lax.while_loop(is_far, nearer, (x, target - x))
    return x


def _judge(
    task: Task, state: State, outcome: Outcome, x: Array, is_damped: Array
) -> tuple[State, Proposal]:
    """Propose `x` or, where the run seems to be over, a check."""
    now, idle, rates = outcome.now, outcome.scales.idle, state.rates
    stuck = (state.rejections > 2 * line_search.MAX_TRIALS) | ((idle >= 30) & every(x == now.x))
    has_passed = state.checking & ~outcome.accepted
    if task.settings.tol is None:
        near = state.secant.nearness(task, outcome, state.metric)
        checks = near.settled | (near.close & (stuck | (idle >= 10)))
        if task.settings.is_constrained:
            # Steep sides can hide a valley's slope, which shows once momentum has built up.
            has_waited = stuck | (idle >= 10) | ~_is_short(task, x - now.x, outcome.scales)
            is_circling = (idle >= 30) & line_search.is_rounding(task, outcome.step)
            checks &= is_damped & has_waited | is_circling | every(x == now.x)
        checks &= ~stiffness.meets_a_wall(task, outcome.step)
        x = lax.cond(checks, lambda: _check(task, state, outcome), lambda: x)
        state, stuck = state._replace(checking=checks), stuck & ~checks
    return state, Proposal(x, Nearness(has_passed, has_passed), stuck, task.slope(now, rates))


def _with_step_sizes(task: Task, state: State, outcome: Outcome) -> State:
    seen = stiffness.observed(task, state.stiffness, state.rates, outcome)
    state = state._replace(rate=_rate(task, state, outcome), stiffness=seen)
    if not state.metric.ndim:
        return state
    factors = stiffness.factors(task, state.rates, seen, outcome.step, state.secant.steps)
    metric = state.metric * jnp.where(outcome.accepted, factors, 1)
    # Otherwise the metric may creep up to infinity, and the rate down to 0.
    return state._replace(rate=state.rate * metric.max(), metric=metric / metric.max())


def _rate(task: Task, state: State, outcome: Outcome) -> Array:
    """It grows until it meets the inverse of the curvature along the step."""
    step, rate = outcome.step, state.rate
    unit = step.delta / length(step.delta)
    safe = dot(unit, step.delta / state.metric) / dot(unit, step.trial.grad - step.before.grad)
    # Steps along a valley hide its steep sides, and each overshoot loses the momentum.
    is_far_too_low = (safe <= 0) | ((safe > 20 * rate) & (state.overshoots == 0))
    grown = rate * jnp.where(is_far_too_low, 4, 1 + 0.1 / (1 + state.overshoots**2))
    grown = jnp.where(safe > 0, jnp.minimum(grown, safe), grown).astype(rate.dtype)
    rate = jnp.where(outcome.accepted, grown, rate / jnp.where(state.streak > 0, 1.5, 4))
    has_left_a_wall = outcome.accepted & stiffness.meets_a_wall(task, step)
    rate = jnp.maximum(rate, jnp.where(has_left_a_wall, _least_rate(task, outcome.now), 0))
    rate = jnp.where(state.checking, state.rate, rate)
    return jnp.where(outcome.first, line_search.first_rate(task, outcome.now, state.guess), rate)


def _least_rate(task: Task, point: Point) -> Array:
    """One whose step is not lost in the rounding of x."""
    return task.eps**0.5 * length(point.x) * reciprocal(length(point.grad))


def _check(task: Task, state: State, outcome: Outcome) -> Array:
    """A step in the units of each variable, just long enough for a gain to show."""
    now, eps = outcome.now, task.eps
    rates = jnp.maximum(state.rates, _least_rate(task, now))
    if state.metric.ndim:
        rates = jnp.maximum(rates, reciprocal(state.stiffness * len(now.x)))
    slope = (now.x - task.feasible(now.x - rates * now.grad, rates)) / rates
    way = slope * jnp.where(state.stiffness > 0, 1 / state.stiffness, rates)
    rounding = noise(dot(jnp.abs(now.x), jnp.abs(slope)), eps)
    aim = 4 * (visible(stiffness.magnitude(task, now), outcome.scales, eps) + rounding)
    return _landing(task, now.x - way * (aim * reciprocal(dot(way, slope))), 0.0)
