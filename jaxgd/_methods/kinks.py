"""Levenberg-Marquardt for a model with kinks, such as a line with a breakpoint.

The best fit often has a kink exactly on a data point. No Gauss-Newton model holds on both sides of
that, so the trust region would close on it before the other parameters arrive. BFGS follows kinks,
and takes over once a short step has failed across one.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import dot, reciprocal
from .._objective import Point
from .._pytree import record, select, static
from .._regression import Guess
from .._stopping import Scales
from .._task import Task
from . import bfgs, lm
from .base import Outcome, Proposal, Step
from .lm_stopping import independent, rounding_length


class State(NamedTuple):
    smooth: Any
    kinked: bfgs.State
    is_kinked: Array


@record
class FollowingKinks(lm.LevenbergMarquardt):
    smooth: lm.LevenbergMarquardt = static(kw_only=True)

    def init(self, task: Task) -> Any:
        x, smooth = task.start, self.smooth.init(task)
        return State(smooth, bfgs.State.at(task, x, Guess(x, x[0])), jnp.bool_(False))

    def accepts(self, task: Task, state: Any, step: Step, scales: Scales) -> Array:
        return lax.cond(
            state.is_kinked,
            lambda: bfgs.BFGS().accepts(task, state.kinked, step, scales),
            lambda: self.smooth.accepts(task, state.smooth, step, scales),
        )

    def terms(self, task: Task, step: Step, scales: Scales) -> Array:
        return step.trial.linearised.length * rounding_length(task, step.trial) / task.eps

    def propose(self, task: Task, state: Any, outcome: Outcome) -> tuple[Any, Proposal]:
        step, now, scales, scale = outcome.step, outcome.now, outcome.scales, state.smooth.scale
        is_short = dot(jnp.abs(step.delta), scale) < now.linearised.length / 10
        is_short &= (step.curvature < now.value / 1000) & ~self.is_idle(task, step, scales)
        is_due = ~state.is_kinked & ~outcome.accepted & is_short & step.crosses_a_kink
        begins = lax.cond(is_due, lambda: _is_sound(task, now, scale), lambda: False)

        def smooth() -> tuple[State, Proposal]:
            inner, proposal = self.smooth.propose(task, state.smooth, outcome)
            return state._replace(smooth=inner), proposal

        def kinked() -> tuple[State, Proposal]:
            first = Outcome(Step.between(now, now), now, begins, begins, scales)
            before = select(begins, (_handed_over(task, now), first), (state.kinked, outcome))
            inner, proposal = bfgs.BFGS().propose(task, *before)
            near = proposal.nearness.provided(_is_sound(task, now, scale))
            stuck = proposal.stuck | proposal.nearness.settled
            return State(state.smooth, inner, jnp.bool_(True)), Proposal(proposal.x, near, stuck)

        return lax.cond(state.is_kinked | begins, kinked, smooth)


def _is_sound(task: Task, now: Point, scale: Array) -> Array:
    """Whether each parameter has an effect of its own. BFGS would accept a plateau or a runaway."""
    tolerance = task.eps**0.4
    has_effect = independent(now, tolerance) & (now.linearised.norms > tolerance * scale)
    return jnp.all(has_effect | (task.box.holds(now.x, now.grad) if task.box else False))


def _handed_over(task: Task, now: Point) -> bfgs.State:
    """BFGS with the Gauss-Newton model, and a diagonal one for the parameters that bounds hold."""
    _, norms, factor = now.linearised
    widths, dropped = reciprocal(norms), factor.dropped
    root = widths[:, None] * jnp.where(dropped & jnp.eye(len(norms), dtype=bool), 1, factor.inverse)
    guess = Guess(jnp.where(norms > 0, widths, 1), jnp.ones_like(now.value))
    return bfgs.State.at(task, now.x, guess)._replace(root=root, scaled=jnp.bool_(True))
