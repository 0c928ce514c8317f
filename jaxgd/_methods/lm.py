"""Levenberg-Marquardt as a trust region on scaled parameters, after Moré.

All that is compared here is a length or a ratio of lengths, so no choice of units can overflow.
A `move` is a step with each entry multiplied by the norm of its Jacobian column.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from .. import _linalg
from .._bounds import Box
from .._linalg import Factor, dot, reciprocal
from .._objective import Linearisation, Point, Squares
from .._pytree import record, select, static
from .._stopping import Nearness, Scales
from .._task import Task
from . import folds, linear_part, trust_region
from .base import Method, Outcome, Proposal, Step
from .lm_stopping import (
    digits,
    is_adrift,
    is_blind,
    is_exact,
    is_within,
    nearness,
    rank_of,
    rounding_length,
)

EARLY = 20
_LAST_STEP = 100
_LEAP = 20


class State(NamedTuple):
    scale: Array
    """The largest norm that each column has had: the shape of the trust region."""
    rank: Array
    """The most columns that have been clearly independent."""
    radius: Array
    distance: Array
    """The length of the step on trial, in that shape."""
    predicted: Array
    """Its gain, as a share of the objective."""
    share: Array
    first_length: Array
    correcting: Array
    ticks: Array
    stage: Array
    """What the step on trial is to `linear_part.opening`."""
    nudging: Array
    """Whether the step on trial is from `folds.nudged`."""
    vain_nudges: Array
    crossed: Array
    """The parameters that `folds.closes_in` has found on a fold."""


@record
class LevenbergMarquardt(Method):
    takes_last_step: bool = static(default=False)
    """End with a step that is too short to need checking, which saves one evaluation in six.

    The gradient is then not that of the point returned, so this is for fits, which report none.
    """
    name = "Levenberg-Marquardt"
    default_max_steps = 2_000

    def workspace(self, n: int, residuals: int) -> float:
        return 12 * n * n + n * residuals

    def init(self, task: Task) -> State:
        zero = jnp.zeros((), task.start.dtype)
        scale, no, count = jnp.zeros_like(task.start), jnp.bool_(False), jnp.int32(0)
        none = jnp.zeros(len(scale), bool)
        return State(scale, zero, zero, zero, zero, zero, zero, no, count, count, no, count, none)

    def empty_model(self, x: Array) -> Linearisation:
        vector, square = jnp.zeros_like(x), jnp.zeros((len(x), len(x)), x.dtype)
        return Linearisation(jnp.zeros((), x.dtype), vector, Factor(square, square, vector))

    def evaluate(self, task: Task, x: Array) -> Point:
        return cast(Squares, task.objective).linearise(x, task.box, unroll=task.unroll)

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        ratio = _agreement(task, state, step)
        # The first long steps choose the basin, so they must be ones that the model foresaw.
        is_bold = (state.ticks < EARLY) & (state.predicted > 0.01)
        is_foreseen = jnp.where(is_bold, ratio > 0.6, trust_region.is_acceptable(ratio))
        is_allowed = linear_part.allows(state.stage, state.predicted, ratio, is_foreseen)
        is_good = is_allowed & ~_has_leapt(state, step)
        return lax.cond(state.nudging, lambda: folds.leads_down(task, step), lambda: is_good)

    def is_idle(self, task: Task, step: Step, scales: Scales) -> Array:
        change = step.trial.linearised.length - step.before.linearised.length
        return jnp.abs(change) <= rounding_length(task, step.before)

    def conclude(self, task: Task, end: Point) -> Point:
        if not self.takes_last_step:
            return end
        length, norms, factor = end.linearised
        step, share = -dot(factor.inverse, factor.qtr), _size(factor.qtr * reciprocal(length))
        is_safe = is_within(_LAST_STEP * digits(task), end, step) & (share < 0.01)
        x = task.feasible(end.x + jnp.where(is_safe, step * reciprocal(norms), 0))
        return end._replace(x=x, value=end.value * jnp.where(is_safe, 1 - share**2, 1))

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        now, step = outcome.now, outcome.step
        length, norms, _ = now.linearised
        woke = state.nudging & outcome.accepted
        seen = jnp.where(_has_leapt(state, step), step.trial.linearised.norms, norms)
        scale = jnp.maximum(state.scale, lax.cond(woke, lambda: folds.reach(step), lambda: seen))
        ratio = jnp.where(outcome.accepted, _agreement(task, state, step), jnp.nan)
        radius = trust_region.resize(
            state.radius, state.distance, jnp.where(state.nudging, 1, ratio)
        )
        retries = linear_part.is_retried(state.stage, state.predicted, outcome)
        begins = outcome.first | woke | ((state.stage != linear_part.OVER) & ~retries)
        radius = jnp.where(begins, jnp.maximum(_linalg.norm(scale * now.x), length), radius)

        # A long step along a curved valley ends on its wall. Before giving it up, slide down from
        # there: the effect of geodesic acceleration, for one evaluation and no second derivative.
        is_late = (state.ticks >= EARLY) & ~state.nudging
        correcting = ~outcome.accepted & step.finite & ~state.correcting & is_late
        origin, allowed = select(correcting, (step.trial, 0.3 * state.distance), (now, radius))
        stage, shape, box = linear_part.opening(task, outcome, state.stage, retries, scale)
        shape = linear_part.projected(task, shape, state.ticks, correcting)
        shape = folds.narrowed(shape, state.crossed)
        room = _room(task, state, outcome) if task.box else 1.0
        x, predicted, distance = _step(task, origin, shape, allowed, box, room)
        radius, distance, predicted = select(
            correcting,
            (state.radius, state.distance, state.predicted),
            (radius, distance, predicted),
        )
        state = state._replace(
            scale=scale,
            radius=radius,
            distance=distance,
            predicted=predicted,
            first_length=jnp.where(outcome.first, length, state.first_length),
            correcting=correcting,
            stage=stage,
            vain_nudges=jnp.where(woke, 0, state.vain_nudges + state.nudging),
        )
        return self._judge(task, state, outcome, x)

    def _judge(
        self, task: Task, state: State, outcome: Outcome, x: Array
    ) -> tuple[State, Proposal]:
        """Say how near the minimum is, beside the proposal of `x`."""
        now, first_length = outcome.now, state.first_length
        scale, radius = state.scale, state.radius
        length, rounding = now.linearised.length, rounding_length(task, now)
        # The part of the residual's length that a Gauss-Newton step would remove.
        share = _size(now.linearised.factor.qtr * reciprocal(length))
        # The error after one more step is that step times the rate of convergence.
        slack = jnp.clip(state.share / share, 1, _LAST_STEP) if self.takes_last_step else 1
        rank = lax.cond(
            state.ticks & 7 == 0, lambda: rank_of(now, task.eps**0.5), lambda: state.rank
        )
        rank = jnp.maximum(rank, state.rank)
        slight = digits(task) * length + rounding
        is_narrow = ~state.nudging & (radius <= length / 100 + 30 * slight)
        crossed, at_fold = lax.cond(
            is_narrow & ~outcome.accepted,
            lambda: folds.closes_in(task, outcome.step, state.crossed, scale, slight),
            lambda: (state.crossed, False),
        )
        idle = outcome.scales.idle
        at_fold |= lax.cond(
            # Hidden rounding turns the columns too, but it shows in the value.
            is_narrow & (idle > 0) & self.is_idle(task, outcome.step, outcome.scales),
            lambda: folds.straddles(task, outcome.step, idle * slight),
            lambda: False,
        )
        near = nearness(task, now, share, slack, first_length)
        near = Nearness(near.settled | at_fold, near.close | at_fold)
        # A root may be singular, and then the rank falls just before the residuals are rounding.
        is_root = length <= jnp.minimum(task.eps * first_length, 100 * rounding)

        def examine() -> tuple[Array, Array, Array]:
            blind = is_blind(task, now, scale, rank, radius) | is_adrift(task, now, first_length)
            nudges, nudged = folds.nudged(task, now, state.vain_nudges)
            nudges &= ~is_exact(task, now)
            return blind, nudges, jnp.where(nudges, nudged, x)

        blind, nudges, x = lax.cond(near.close & ~is_root, examine, lambda: (False, False, x))
        stuck = (idle >= 20) | (blind & near.settled & ~nudges)
        stuck |= ~outcome.accepted & ~(radius > task.eps * rounding)
        state = state._replace(
            rank=rank, share=share, ticks=state.ticks + 1, nudging=nudges, crossed=crossed
        )
        return state, Proposal(x, near.provided(~blind & ~nudges), stuck)


def _size(vector: Array) -> Array:
    return jnp.sqrt(jnp.sum(jnp.square(vector)))


def _has_leapt(state: State, step: Step) -> Array:
    """Whether a step that gained was far longer than meant, by the columns at its end.

    The angle of a round ellipse has a column of mere rounding, which would send it to 1e15.
    """
    excess = dot(jnp.abs(step.delta), step.trial.linearised.norms - _LEAP * state.scale)
    return (step.rise < 0) & (excess > _LEAP * step.before.linearised.length)


def _room(task: Task, state: State, outcome: Outcome) -> Array:
    """How much of the way to its bounds each parameter may go.

    On its bound a width has no effect, and an amplitude takes away that of others. So a bold step
    stops short, unless the parameter's effect stays the same, as a background's does.
    """
    before, after = outcome.step.before.linearised.norms, outcome.step.trial.linearised.norms
    is_bold = outcome.first | ((state.ticks < EARLY) & (state.predicted > 0.1))
    is_steady = jnp.abs(after - before) < before / 100
    is_steady &= ~task.objective.traits.find_linear().amplitudes
    return jnp.where(is_bold & ~is_steady, 0.75, 1).astype(before.dtype)


def _step(
    task: Task, origin: Point, scale: Array, radius: Array, box: Box | None, room: Array | float
) -> tuple[Array, Array, Array]:
    """The best point in the trust region, its predicted gain and its distance."""
    length, norms, factor = origin.linearised
    # Here lengths are in units of the residual's.
    inverse_norms, per_length = reciprocal(norms), reciprocal(length)
    qtr, stretch = factor.qtr * per_length, scale * inverse_norms
    # A little beyond the bounds, or rounding could stop every step just short of them.
    unit = room * (1 + 8 * task.eps) * norms * per_length
    walls = box and Box(*(jnp.where(unit > 0, (at - origin.x) * unit, 0) for at in box))
    move = _restrict(task, factor._replace(qtr=qtr), stretch, radius * per_length, walls)
    x = task.feasible(origin.x + move * length * inverse_norms)
    change = dot(factor.r, move)
    return x, -dot(change, 2 * qtr + change), jnp.minimum(_size(stretch * move) * length, radius)


def _agreement(task: Task, state: State, step: Step) -> Array:
    length = step.before.linearised.length
    actual = 1 - jnp.square(step.trial.linearised.length / length)
    noise = 2 * rounding_length(task, step.before) / length
    # Where rounding hides the gain, the slopes still show a step that overshoots.
    by_slopes = -step.mean_slope / step.before.value
    is_hidden = (jnp.abs(actual) <= noise) & jnp.isfinite(by_slopes)
    hidden = by_slopes, noise * jnp.sqrt(state.predicted)
    actual, noise = select(is_hidden, hidden, (actual, noise))
    return trust_region.agreement(actual, state.predicted, noise)


def _restrict(
    task: Task, factor: Factor, stretch: Array, radius: Array, walls: Box | None
) -> Array:
    """Minimise ‖qtr + R·move‖ with ‖stretch·move‖ near `radius` at most, inside the `walls`."""
    qtr, newton = factor.qtr, -dot(factor.inverse, factor.qtr)
    n, tiny = len(newton), jnp.finfo(newton.dtype).tiny

    def confine(move: Array, fits: Array) -> tuple[Array, Array]:
        """Once a move fits the region, its entries that cross a wall are pinned to that."""
        if walls is None:
            return move, jnp.zeros(n, bool)
        # Not by comparing it with the clipped move: XLA may round two copies differently.
        crosses = fits & ((move < walls.lower) | (move > walls.upper))
        return jnp.where(crosses, walls.clip(move), move), crosses

    def improve(carry: tuple) -> tuple:
        _, move, damping, low, high, pinned, count = carry
        # In terms of u = stretch·move the region is a ball, and the damping a multiple of I.
        # Few ticks get here, and the use of `count` keeps XLA from doing this in all of them.
        rows = factor.r.T * reciprocal(jnp.where(count < 0, 0, stretch))[:, None]
        high = jnp.where(count > 0, high, _size(dot(rows, qtr)) / radius)
        kept = jnp.where(pinned, move, 0)
        system = jnp.concatenate(
            [jnp.where(pinned[:, None], 0, rows), jnp.sqrt(damping) * jnp.eye(n, dtype=move.dtype)],
            axis=1,
        )
        column_scale = reciprocal(_linalg.norm(system))
        target = jnp.pad(qtr + dot(factor.r, kept), (0, n))
        damped = _linalg.qr(jnp.vstack([system * column_scale[:, None], target]), task.eps)
        u = -dot(damped.inverse, damped.qtr) * column_scale
        size, move = _size(u), jnp.where(pinned, kept, u * reciprocal(stretch))

        fits = (size <= 1.1 * radius) & ((size >= 0.9 * radius) | (damping == 0))
        low, high = jnp.where(size > radius, damping, low), jnp.where(size > radius, high, damping)
        # Newton's method on 1/size, which is close to linear in the damping.
        bend = jnp.sum(jnp.square(dot(u / size * column_scale, damped.inverse)))
        guess = damping + (size / radius - 1) / bend
        guess = jnp.where(
            (guess > low) & (guess < high),
            guess,
            jnp.maximum(high / 1e3, jnp.sqrt(low) * jnp.sqrt(high)),
        )
        fits |= pinned.any()
        move, crossing = confine(move, fits)
        done = (fits & ~crossing.any()) | (count >= 20)
        damping = jnp.where(fits, damping, jnp.maximum(guess, tiny))
        return done, move, damping, low, high, pinned | crossing, count + 1

    fits, zero = _size(stretch * newton) <= 1.1 * radius, jnp.zeros((), newton.dtype)
    # The walls of an opening step can wait for the loop, since its region is too narrow to fit.
    move, pinned = confine(newton, fits) if task.box else (newton, jnp.zeros(n, bool))
    start = (fits & ~pinned.any()) | ~(_size(qtr) > 0), move, zero, zero, zero, pinned, jnp.int32(0)
    return lax.while_loop(lambda carry: ~carry[0], improve, start)[1]
