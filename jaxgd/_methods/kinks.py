"""Levenberg-Marquardt for a model with kinks, such as a line with a breakpoint.

The best fit often has a kink exactly on a data point. No Gauss-Newton model holds on both sides of
that, so the trust region would close on it before the other parameters arrive. BFGS follows kinks,
and takes over once a short step has failed across one.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import reciprocal
from .._objective import Point
from .._pytree import record, select
from .._regression import Guess
from .._stopping import Scales
from .._task import Task
from . import bfgs
from .base import Outcome, Proposal, Step
from .lm_stopping import rounding_length
from .revival import Reviving


class State(NamedTuple):
    smooth: Any
    kinked: bfgs.State
    is_kinked: Array


@record
class FollowingKinks(Reviving):
    def init(self, task: Task) -> Any:
        smooth = super().init(task)
        if not task.objective.traits.has_kinks or task.settings.tol is not None:
            return smooth
        x = task.start
        return State(smooth, bfgs.State.at(task, x, Guess(x, x[0])), jnp.bool_(False))

    def accepts(self, task: Task, state: Any, step: Step, scales: Scales) -> Array:
        if not isinstance(state, State):
            return super().accepts(task, state, step, scales)
        return lax.cond(
            state.is_kinked,
            lambda: bfgs.BFGS().accepts(task, state.kinked, step, scales),
            lambda: Reviving.accepts(self, task, state.smooth, step, scales),
        )

    def terms(self, task: Task, step: Step, scales: Scales) -> Array:
        if not task.objective.traits.has_kinks:
            return scales.terms
        return step.trial.linearised.length * rounding_length(task, step.trial) / task.eps

    def propose(self, task: Task, state: Any, outcome: Outcome) -> tuple[Any, Proposal]:
        if not isinstance(state, State):
            return super().propose(task, state, outcome)
        step, now, scales = outcome.step, outcome.now, outcome.scales
        is_short = (step.curvature < now.value / 1000) & ~self.is_idle(task, step, scales)
        begins = ~state.is_kinked & ~outcome.accepted & is_short & step.crosses_a_kink

        def smooth() -> tuple[State, Proposal]:
            inner, proposal = Reviving.propose(self, task, state.smooth, outcome)
            return state._replace(smooth=inner), proposal

        def kinked() -> tuple[State, Proposal]:
            first = Outcome(Step.between(now, now), now, begins, begins, scales)
            before = select(begins, (_handed_over(task, now), first), (state.kinked, outcome))
            inner, proposal = bfgs.BFGS().propose(task, *before)
            return State(state.smooth, inner, jnp.bool_(True)), proposal

        return lax.cond(state.is_kinked | begins, kinked, smooth)


def _handed_over(task: Task, now: Point) -> bfgs.State:
    """BFGS with the Gauss-Newton model, and a diagonal one where that has dropped a column."""
    _, norms, factor = now.linearised
    widths, dropped = reciprocal(norms), jnp.all(factor.inverse == 0, axis=0)
    root = widths[:, None] * jnp.where(dropped & jnp.eye(len(norms), dtype=bool), 1, factor.inverse)
    state = bfgs.State.at(
        task, now.x, Guess(jnp.where(norms > 0, widths, 1), jnp.ones_like(now.value))
    )
    return state._replace(root=root, scaled=jnp.bool_(True))
