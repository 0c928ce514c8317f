"""Any optax transformation as a method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg import dot, length
from .._objective import Point
from .._optimizer import Optimizer
from .._params import Layout
from .._pytree import PyTree, record, select, static
from .._stopping import Scales
from .._task import Task
from .._trace import Traced, trace
from . import secant
from .base import Method, Outcome, Proposal, Step
from .line_search import is_rounding
from .secant import Secant


class State(NamedTuple):
    optimizer: PyTree
    secant: Secant
    probing: Array
    oscillation: Array


@record
class UpdateRule(Method):
    """Takes every step that the transformation gives, for as long as the objective stays finite.

    Its two functions are traced, so that a new learning rate is new data and not new code.
    """

    start: Traced
    step: Traced
    name: str = static()  # type: ignore[misc]
    may_oscillate = True

    @classmethod
    def of(
        cls,
        optimizer: Optimizer,
        layout: Layout,
        task: Callable[[], Task],
        name: str,
        prox_step: Callable[[Array], Any] = lambda count: 0.0,
    ) -> UpdateRule:
        def objective(leaves: list[Array]) -> Array:
            problem = task()
            return problem.objective.value(problem.feasible(layout.flatten(leaves)))

        def start(x: Array) -> PyTree:
            return optimizer.init(layout.unflatten(x)), x if optimizer.is_schedule_free else None

        def step(point: Point, state: PyTree, count: Array) -> tuple[Array, PyTree, Array]:
            inner, hidden = state
            if hidden is not None:  # it steps from one point, and its answer is another
                point = task().objective.evaluate(task().feasible(hidden))
            leaves, inner = optimizer.step(
                layout.unflatten(point.x),
                inner,
                point.value,
                layout.unflatten(point.grad),
                objective,
            )
            hidden = None if hidden is None else task().feasible(layout.flatten(leaves))
            x = layout.flatten(optimizer.answer(leaves, inner))
            return x, (inner, hidden), jnp.asarray(prox_step(count), x.dtype)

        vector, scalar = (jax.ShapeDtypeStruct(s, layout.dtype) for s in [(layout.size,), ()])
        started = trace(start, vector)
        point = Point(vector, scalar, vector)  # type: ignore[arg-type]
        return cls(started, trace(step, point, started.outputs, np.int32(0)), name)

    def init(self, task: Task) -> State:
        x = task.start
        return State(self.start(x), Secant.empty(x), jnp.bool_(False), jnp.zeros((), x.dtype))

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        return ~state.probing

    def is_idle(self, task: Task, step: Step, scales: Scales) -> Array:
        return is_rounding(task, step)

    def oscillation(self, state: State) -> Array:
        return state.oscillation

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        now, estimate = outcome.now, state.secant.observe(task, outcome)
        x, optimizer, prox_step = self.step(
            now._replace(grad=task.free(now, now.grad)), state.optimizer, estimate.steps - 1
        )
        x, probing = task.feasible(x, prox_step), jnp.bool_(False)
        if task.settings.tol is None:
            # With no curvature to judge by, an optimiser such as Adam would leap off a minimum.
            probing = outcome.first
            x, optimizer = select(
                probing, (secant.probe(task, now), state.optimizer), (x, optimizer)
            )
        turned = dot(jnp.sign(now.grad), outcome.step.before.grad) < 0
        oscillation = state.oscillation + (turned - state.oscillation) / jnp.minimum(
            estimate.steps, 20
        )
        near = estimate.nearness(task, outcome)
        near = near._replace(settled=near.settled | (near.close & state.probing))
        # Too large a rate can throw x uphill, onto ground where the gradient underflows.
        is_lost = (now.value > outcome.scales.first_value) & (length(now.grad) == 0)
        is_lost &= length(outcome.step.delta) > outcome.scales.reach / 100
        return State(optimizer, estimate, probing, oscillation), Proposal(
            x,
            near,
            stuck=(~outcome.step.finite & ~state.probing) | is_lost,
            slope=task.slope(now, estimate.step_size(now)),
        )
