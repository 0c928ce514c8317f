"""Accelerated proximal gradient with its own step size and restarts.

FISTA evaluates the gradient at an extrapolated point, which may be infeasible. Extrapolating the
gradient along with x is the same for a quadratic, and every trial is then an output of the prox.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import dot, every, length, reciprocal
from .._pytree import record
from .._stopping import Nearness, Scales, noise_over
from .._task import Task
from . import line_search
from .base import Method, Outcome, Proposal, Step
from .secant import Secant
from .units import Tally, catch_up, guessed_inverse, visible


class State(NamedTuple):
    rate: Array
    metric: Array
    """Each variable's multiple of the rate, or 1 if the prox needs one rate for all."""
    tally: Tally | None
    streak: Array
    """Steps since the momentum was last dropped."""
    overshoots: Array
    """How often a step with momentum has been rejected, up to 10."""
    origin: Array
    """The extrapolated point that the trial came from."""
    rejections: Array
    secant: Secant
    peak: Array
    """The largest size that each entry of the gradient has had."""
    checking: Array
    """Whether the trial is from `_check`. If it gains nothing, the run has converged."""


@record
class Proximal(Method):
    momentum: Any = 1.0
    """A cap on the momentum, which otherwise rises towards 1."""
    name = "accelerated proximal gradient"

    def init(self, task: Task) -> State:
        x, prox = task.start, task.settings.prox
        one, count = jnp.ones((), x.dtype), jnp.int32(0)
        # Only a penalty takes a step size for each variable.
        has_units = prox and not prox.is_projection and task.settings.layout.is_real
        metric, tally = (jnp.ones_like(x), Tally.empty(x)) if has_units else (one, None)
        secant, peak = Secant.empty(x), jnp.zeros_like(x)
        return State(one, metric, tally, count, count, x, count, secant, peak, jnp.bool_(False))

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        is_stable = state.rate * step.curvature <= 1.5 * dot(step.delta, step.delta / state.metric)
        hidden = noise_over(step.delta, step.before.value, scales, task.eps)
        usual = jnp.where(jnp.abs(step.rise) <= hidden, is_stable, step.rise < 0)
        return jnp.where(state.checking, step.rise < -visible(step, scales, task.eps), usual)

    def is_idle(self, task: Task, step: Step, scales: Scales) -> Array:
        # Momentum builds the gradient's rounding up into steps of many roundings of x.
        is_short = length(step.delta) <= 100 * task.eps * scales.reach
        return line_search.is_rounding(task, step) | is_short & super().is_idle(task, step, scales)

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        before, now, accepted = outcome.step.before, outcome.now, outcome.accepted
        step, change = now.x - before.x, now.grad - before.grad
        uphill = dot(state.origin - now.x, step / state.metric) > 0
        restarts = ~accepted | uphill | outcome.first | state.checking
        streak = jnp.where(restarts, 0, state.streak + 1)
        rate, (metric, tally) = _rate(task, state, outcome), _metric(task, state, outcome)

        momentum = jnp.minimum(streak / (streak + 3), self.momentum).astype(step.dtype)
        origin, rates = now.x + momentum * step, rate * metric
        x = task.feasible(origin - rates * (now.grad + momentum * change), rates)
        state = state._replace(
            rate=rate,
            metric=metric,
            tally=tally,
            streak=streak,
            overshoots=jnp.minimum(state.overshoots + (~accepted & (state.streak > 0)), 10),
            origin=origin,
            rejections=jnp.where(accepted, 0, state.rejections + 1),
            secant=state.secant.observe(task, outcome, metric),
            peak=jnp.maximum(state.peak, jnp.abs(now.grad)),
        )
        return _judge(task, state, outcome, x)


def _judge(task: Task, state: State, outcome: Outcome, x: Array) -> tuple[State, Proposal]:
    """Propose `x` or, where the run seems to be over, a check."""
    now, idle, rates = outcome.now, outcome.scales.idle, state.rate * state.metric
    stuck = (state.rejections > 2 * line_search.MAX_TRIALS) | ((idle >= 30) & every(x == now.x))
    has_passed = state.checking & ~outcome.accepted
    if task.settings.tol is None:
        near = state.secant.nearness(task, outcome, state.metric)
        checks = near.settled | (near.close & (stuck | (idle >= Proximal.patience)))
        x = lax.cond(checks, lambda: _check(task, outcome, rates, state.peak), lambda: x)
        state, stuck = state._replace(checking=checks), stuck & ~checks
    return state, Proposal(x, Nearness(has_passed, has_passed), stuck, task.slope(now, rates))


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
    rate = jnp.where(state.checking, state.rate, rate)
    return jnp.where(outcome.first, line_search.first_rate(task, outcome.now), rate)


def _metric(task: Task, state: State, outcome: Outcome) -> tuple[Array, Tally | None]:
    if state.tally is None:
        return state.metric, None
    step = outcome.step
    change, counts = step.trial.grad - step.before.grad, outcome.accepted & (step.curvature > 0)
    tally = state.tally.plus(step.delta, change, step.curvature, counts)
    guessed = guessed_inverse(outcome, state.peak) / state.rate
    metric = jnp.maximum(state.metric, jnp.where(state.checking & outcome.accepted, guessed, 0))
    # In a valley the steps are alike, so it takes more of them to tell the units.
    return lax.cond(
        tally.pairs >= 5 + 2 * state.overshoots,
        lambda: (tally.rescale(metric, task.eps * outcome.now.x), Tally.empty(step.delta)),
        lambda: (metric, tally),
    )


def _check(task: Task, outcome: Outcome, rates: Array, peak: Array) -> Array:
    """A step in the variables that lag behind, as those in large units do."""
    now = outcome.now
    # Their part of the usual step may be lost in the rounding of x.
    rates = jnp.maximum(rates, task.eps**0.5 * length(now.x) * reciprocal(length(now.grad)))
    slope = (now.x - task.feasible(now.x - rates * now.grad, rates)) / rates
    search, _ = catch_up(task, outcome._replace(now=now._replace(grad=slope)), peak)
    return search.point(task, now.x)
