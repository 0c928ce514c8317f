"""Levenberg-Marquardt with further attempts, for a sum of components such as decays or peaks.

Such a fit can end with one component lost: its rate has met another's or run off to infinity, or
its amplitude is on a bound of 0. No small step brings it back. So it is put back at a multiple of
its start, with the others left where they are, and a search goes on from there. The run itself
stays put until that search finds a lower point, and resumes if there is none. Two terms that grow
and cancel take a thousand steps to end, so they are not waited for.

A start whose curve dwarfs the data loses components at once, since narrowing or moving one is a
way to shrink it. There the attempt comes first, with the large terms scaled down.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._kernel import take
from .._linalg import SMALL, dot
from .._objective import Point
from .._pytree import record, select, static
from .._stopping import Scales
from .._task import Task
from . import linear_part, lm
from .base import Outcome, Proposal, Step
from .lm_stopping import independent, is_exact

_SCALINGS = 4
# Multiples of a lost component's start, which may itself be where two rates met.
_REVIVALS = 1, 1 / 2, 8
_TICKS = 40


class State(NamedTuple):
    search: lm.State
    origin: Point
    """Where the search stands, which during an attempt is above the run's own point."""
    paused: tuple[lm.State, Array]
    """The search that the attempt interrupted, and its next trial."""
    target: Array
    """The value that the attempt has to beat, or infinity between attempts."""
    scalings: Array
    revivals: Array

    @property
    def scale(self) -> Array:
        return self.search.scale


def has_components(task: Task) -> bool:
    return len(task.start) <= SMALL and task.objective.traits.find_linear().amplitudes.sum() > 1


@record
class Reviving(lm.LevenbergMarquardt):
    residuals: int = static(default=1)

    def init(self, task: Task) -> Any:
        search, x = super().init(task), task.start
        endless = jnp.full((), jnp.inf, x.dtype)
        origin = Point(x, endless, x, self.empty_model(x))
        return State(search, origin, (search, x), endless, jnp.int32(0), jnp.int32(0))

    def accepts(self, task: Task, state: Any, step: Step, scales: Scales) -> Array:
        _, moved = self._own_step(task, state, step.trial, scales)
        return moved & (step.trial.value < state.target)

    def propose(self, task: Task, state: Any, outcome: Outcome) -> tuple[Any, Proposal]:
        target = jnp.where(outcome.accepted, jnp.inf, state.target)
        is_trying = target < jnp.inf
        step, moved = self._own_step(task, state, outcome.step.trial, outcome.scales)
        now, first = select(moved, step.trial, state.origin), state.search.ticks == 0
        scales = outcome.scales._replace(idle=jnp.where(is_trying, 0, outcome.scales.idle))
        own_outcome = Outcome(step, now, first, moved, scales)
        search, proposal = super().propose(task, state.search, own_outcome)
        state = state._replace(search=search, origin=now, target=target)

        is_ending = proposal.stuck | proposal.nearness.close
        gives_up = is_trying & (is_ending | (search.ticks >= _TICKS) | (first & ~step.finite))
        is_early, is_due = first & ~is_ending, is_ending | (search.ticks & 31 == 0)
        may_begin = jnp.where(
            is_early, state.scalings < _SCALINGS, is_due & (state.revivals < len(_REVIVALS))
        )
        begins, seed = lax.cond(
            may_begin & ~is_trying,
            lambda: select(is_early, _scaled_down(task, now), _revived(task, state, is_ending)),
            lambda: (False, now.x),
        )

        def turn() -> tuple[State, Array]:
            paused, trial = state.paused
            resumed = state._replace(search=paused, origin=outcome.now, target=target + jnp.inf)
            fresh, goal = lm.LevenbergMarquardt.init(self, task), self._target(task, now)
            counts = state.scalings + is_early, state.revivals + ~is_early
            begun = State(fresh, now, (search, proposal.x), goal, *counts)
            return select(gives_up, (resumed, trial), (begun, task.feasible(seed)))

        state, x = lax.cond(gives_up | begins, turn, lambda: (state, proposal.x))
        may_end = ~(is_trying | begins)
        return state, Proposal(x, proposal.nearness.provided(may_end), proposal.stuck & may_end)

    def _own_step(
        self, task: Task, state: State, trial: Point, scales: Scales
    ) -> tuple[Step, Array]:
        """The step from where the search stands, and whether the search takes it."""
        step = Step.between(state.origin, trial)
        is_good = step.finite & super().accepts(task, state.search, step, scales)
        return step, is_good | (state.search.ticks == 0)

    def _target(self, task: Task, end: Point) -> Array:
        """A component on its bound may be truly absent, so it must gain more than noise would."""
        is_bounded = jnp.any(task.box.touches(end.x) & ~task.box.fixed) if task.box else False
        return end.value / (1 + jnp.where(is_bounded, 20 / self.residuals, 0) + task.eps**0.5)


def _lost(task: Task, point: Point, scale: Array) -> Array:
    """The nonlinear parameters whose effect has gone, or else the last that repeats another's."""
    norms, tolerance, index = point.linearised.norms, task.eps**0.4, jnp.arange(len(scale))
    shaping = (scale > 0) & ~task.objective.traits.find_linear().linear
    faded = shaping & (norms < tolerance * scale)
    repeats = shaping & ~independent(point, tolerance)
    if task.box:
        repeats &= ~task.box.holds(point.x, point.grad)
    return jnp.where(faded.any(), faded, index == jnp.max(jnp.where(repeats, index, -1)))


def _revived(task: Task, state: State, is_ending: Array) -> tuple[Array, Array]:
    """Whether a component is lost, and a point with it back.

    The opening will fit the linear parameters: first with the signs of the start, then with any.
    """
    x, linear = state.origin.x, task.objective.traits.find_linear().linear
    sizes = jnp.where(state.revivals == 0, 1e-3 * jnp.sign(task.start) * jnp.abs(x), 0)
    shapes = task.start * take(jnp.array(_REVIVALS, x.dtype), state.revivals)
    lost = _lost(task, state.origin, state.search.scale)
    seed = jnp.where(linear, sizes, jnp.where(lost, shapes, x))
    # Where the data are all 0, every component is meant to vanish.
    length = state.origin.linearised.length
    is_zero = length <= task.eps**2 * state.search.first_length
    is_lost = lost.any() & (is_ending | linear_part.cancels(task, state.origin))
    return is_lost & ~is_zero & ~is_exact(task, state.origin), seed


def _scaled_down(task: Task, point: Point) -> tuple[Array, Array]:
    """Whether components dwarf the data, and a point where they are of its size."""
    length, norms, factor = point.linearised
    linear, amplitudes, _ = task.objective.traits.find_linear()
    # The data are the curve less the residuals. Rounding may hide them, and then this is repeated.
    terms = linear * point.x * norms / length
    curve = dot(factor.r, terms)
    squared = 1 + (1 - 2 * dot(curve, factor.qtr / length)) / dot(curve, curve)
    # Under a robust or Poisson loss this is rough, and can be below 0.
    ratio = jnp.sqrt(jnp.maximum(jnp.abs(squared), 100 * task.eps))
    excess = jnp.abs(terms) / (ratio * jnp.sqrt(dot(curve, curve)))
    # A term that is already within its share of the data may have started right.
    factors = jnp.clip(1 / (int(linear.sum()) * excess), ratio, 1)
    is_dwarfed = (ratio < 0.2) & jnp.any(amplitudes & (excess > 2))
    return is_dwarfed, jnp.where(linear, factors * point.x, point.x)
