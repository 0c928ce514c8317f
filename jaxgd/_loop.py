"""The one tick: evaluate a trial, let the method advance, commit, and choose the status."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ._kernel import put
from ._linalg import length
from ._methods.base import Outcome, Proposal, Step
from ._objective import Point
from ._pytree import PyTree, select
from ._result import History
from ._status import Status
from ._stopping import Scales
from ._task import Job, Task


class Run(NamedTuple):
    here: Point
    trial: Array
    state: Any
    scales: Scales
    status: Array
    nit: Array
    nfev: Array
    history: History | None


class Solution(NamedTuple):
    """The end of a run, with `x` and `grad` as lists of leaves."""

    x: list[Array]
    fun: Array
    grad: list[Array]
    report: PyTree
    success: Array
    status: Array
    nit: Array
    nfev: Array
    history: History | None
    at_bound: list[Array] | None
    fixed: list[Array] | None
    oscillation: Array


def start(task: Task) -> Run:
    """Nothing is evaluated yet, so starting is cheap and the objective is compiled once."""
    x, method, entries = task.start, task.settings.method.suited_to(task), task.settings.history
    zero, count = jnp.zeros((), x.dtype), jnp.int32(0)
    here = Point(x, zero + jnp.nan, jnp.zeros_like(x), method.empty_model(x))
    history = None
    if entries:
        history = History(*(jnp.zeros((entries, *a.shape), x.dtype) for a in (x, zero, zero)))
    scales = Scales(zero, zero, count, zero, zero, zero, zero)
    return Run(here, x, method.init(task), scales, task.status, count, count, history)


def is_running(run: Run) -> Array:
    return run.status == Status.RUNNING


def tick(task: Task, run: Run) -> Run:
    method, before, first = task.settings.method.suited_to(task), run.here, run.nfev == 0
    trial = task.complete(method.evaluate(task, run.trial))
    step = Step.between(before, trial)
    accepted = first | (step.finite & method.accepts(task, run.state, step, run.scales))
    now = select(accepted, trial, before)
    idle = jnp.where(method.is_idle(task, step, run.scales), run.scales.idle + 1, 0)
    counts = run.scales.glides, run.scales.glided, run.scales.gainful_reach
    glides, glided, gainful_reach = select(accepted, _count_glides(task, step, run.scales), counts)
    scales = Scales(
        first_value=jnp.where(first, trial.value, run.scales.first_value),
        reach=jnp.maximum(run.scales.reach, length(now.x)),
        idle=jnp.where(accepted, idle, run.scales.idle),
        glides=glides,
        glided=glided,
        gainful_reach=gainful_reach,
        terms=jnp.where(accepted, method.terms(task, step, run.scales), run.scales.terms),
    )
    outcome = Outcome(step, now, first, accepted, scales)
    state, proposal = method.propose(task, run.state, outcome)

    stepped = accepted
    if task.settings.tol is not None:
        # tol=0 runs every step, so where a search has nowhere to go it takes steps of no length.
        waits = (task.settings.tol == 0) & proposal.stuck & step.finite
        stepped, proposal = accepted | waits, proposal._replace(stuck=proposal.stuck & ~waits)
    nit = run.nit + (stepped & ~first)
    # `max_steps` counts no rejected trial, and a compiled loop cannot be interrupted.
    is_circling = run.nfev >> 10 > nit + 10 + len(now.x) // 100
    proposal = proposal._replace(stuck=proposal.stuck | is_circling)
    slope = task.slope(now) if proposal.slope is None else proposal.slope
    history = run.history and put(run.history, History(now.x, now.value, slope), nit)
    status = _judge(task, outcome, proposal, slope, nit)
    return Run(now, proposal.x, state, scales, status, nit, run.nfev + 1, history)


def _count_glides(task: Task, step: Step, scales: Scales) -> tuple[Array, Array, Array]:
    distance, tiny = length(step.delta), jnp.finfo(step.delta.dtype).tiny
    # exp(−x) lasts until x = −log(tiny), and is followed in steps of about 1.
    glides = (distance > 0.15 / -math.log(tiny) * scales.reach) & (step.end_slope <= 0)
    if task.box:
        glides &= jnp.isinf(task.box.room(step.trial.x, step.delta))
    gains_nothing = -step.slope < task.eps**2 * (scales.first_value - step.trial.value)
    counts = scales.glides + glides, scales.glided + glides * distance, scales.gainful_reach
    return select(gains_nothing, counts, (jnp.int32(0), jnp.zeros_like(distance), scales.reach))


def _levels_off(task: Task, outcome: Outcome) -> Array:
    """Steps shrink towards a minimum, but stay as long on a slope that fades away, as exp(−x)."""
    step, scales, value = outcome.step, outcome.scales, outcome.now.value
    faintest = jnp.finfo(value.dtype).tiny / task.eps
    keeps_pace = length(step.delta) * scales.glides >= 0.7 * scales.glided
    has_faded = outcome.accepted & keeps_pace & (jnp.abs(step.end_slope) <= faintest)
    # Among many variables the last steps may be short, and then the way so far must tell.
    has_come_far = (value > 0) & (value <= faintest) & (scales.reach > 1.5 * scales.gainful_reach)
    return (scales.glides >= 6) & (has_faded | has_come_far)


def _judge(task: Task, outcome: Outcome, proposal: Proposal, slope: Array, nit: Array) -> Array:
    """The only place that chooses a status."""
    now, trial, scales, tol = outcome.now, outcome.step.trial, outcome.scales, task.settings.tol
    out_of_steps = nit >= task.settings.max_steps
    if tol is None:
        # Long steps may be idle only because a large constant in the objective hides their gain.
        is_short = outcome.accepted & (length(outcome.step.delta) <= task.eps**0.6 * scales.reach)
        patience = task.settings.method.patience
        is_idle = (scales.idle >= 20 * patience) | (is_short & (scales.idle >= patience))
        ending = proposal.stuck | out_of_steps | is_idle
        converged = proposal.nearness.settled | (proposal.nearness.close & ending)
    else:
        converged = (slope <= tol) & ((tol > 0) | out_of_steps) & proposal.may_be_minimum
    levels_off = tol is None and _levels_off(task, outcome)
    most = jnp.finfo(now.x.dtype).max
    # A little further x² overflows, and that wall could pass for a minimum.
    far = jnp.maximum(most**0.45, length(task.start) / task.eps**1.5)
    # Steps only creep towards a value of -inf, so one near it is enough.
    bottom = jnp.minimum(-most / 100, -100 * jnp.abs(scales.first_value))
    ran_away = (scales.reach > far) | (now.value < bottom)
    is_lost = ~outcome.step.finite | (outcome.accepted & (outcome.step.end_slope == 0))
    blew_up = (trial.value == -jnp.inf) | (is_lost & (now.value > scales.first_value))

    status = jnp.int32(Status.RUNNING)
    for condition, verdict in (  # a later row overrides an earlier one
        (out_of_steps, Status.MAX_STEPS),
        (proposal.stuck, Status.STALLED),
        (proposal.stuck & ~outcome.step.finite, Status.NON_FINITE),
        (converged, Status.CONVERGED),
        ((proposal.stuck & blew_up) | ran_away | levels_off, Status.DIVERGED),
        (outcome.first & ~outcome.step.finite, Status.NON_FINITE),
    ):
        status = jnp.where(condition, jnp.int32(verdict), status)
    return status


def finish(job: Job, task: Task, run: Run) -> Solution:
    layout, box, here, history = task.settings.layout, task.box, run.here, run.history
    success = run.status == Status.CONVERGED
    here = select(success, task.settings.method.conclude(task, here), here)
    if history is not None:
        rows = jnp.minimum(jnp.arange(len(history.fun)), run.nit)
        history = History(
            layout.unflatten(history.x[rows]), history.fun[rows], history.grad_norm[rows]
        )
    return Solution(
        x=layout.unflatten(here.x),
        fun=here.value,
        grad=layout.unflatten(here.grad),
        report=job.report(task, here, run.status),
        success=success,
        status=run.status,
        nit=run.nit,
        nfev=run.nfev,
        history=history,
        at_bound=box and layout.unflatten_mask(box.touches(here.x) & ~box.fixed),
        fixed=box and layout.unflatten_mask(box.fixed),
        oscillation=jnp.asarray(task.settings.method.oscillation(run.state), here.x.dtype),
    )


def solve_one(job: Job, unroll: Callable[..., PyTree] | None = None) -> Solution:
    task = dataclasses.replace(job.task(), unroll=unroll)
    return finish(job, task, lax.while_loop(is_running, lambda run: tick(task, run), start(task)))
