"""Limited-memory BFGS in compact form: two passes over the history per step."""

import math
import numbers
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._kernel import put
from .._linalg import dot, length, reciprocal
from .._pytree import record, select, static
from .._stopping import Nearness, confirmed, nearness
from .._task import Task
from . import line_search
from .audit import stir
from .base import Outcome, Proposal
from .line_search import LineSearchMethod, Search


class Pairs(NamedTuple):
    """Small products of the stored steps S and gradient changes Y. An empty slot is all zeros."""

    inverse: Array
    """The inverse of the triangle of SᵀY in which each step is no newer than the change."""
    yy: Array
    sy: Array


class State(NamedTuple):
    history: Array
    """Rows 2i and 2i + 1 are a step and its change of gradient, in a ring."""
    pairs: Pairs
    along: Array
    """The history times the gradient."""
    stored: Array
    gamma: Array
    softest: Array
    """The largest recent γ."""
    unit: Array
    """Gradients are multiplied by this, which keeps their squares in range."""
    search: Search
    was_settled: Array
    flattest: Array
    """The shortest gradient so far."""
    since_flattest: Array
    stirs: Array
    """How many steps off a supposed minimum have been tried."""


@record
class LBFGS(LineSearchMethod):
    """Limited-memory BFGS, for many variables.

    It steps along −H∇f, where H is γI changed by the BFGS updates of the last `memory` steps, and
    γ = sᵀy / yᵀy for the latest step s and change of gradient y. It holds 2·`memory`·n numbers.

    >>> import jax.numpy as jnp, numpy as np, jaxgd
    >>> f = lambda x: jnp.sum(jnp.cosh(x - 1))
    >>> r = jaxgd.minimize(f, np.zeros(1000), method=jaxgd.LBFGS(memory=5))
    >>> bool(r.success), np.allclose(r.x, 1)
    (True, True)
    """

    memory: int = static(default=10)
    name = "L-BFGS"
    patience = math.inf  # idle steps may still shorten the gradient, so it counts its own

    def __post_init__(self) -> None:
        if not isinstance(self.memory, numbers.Integral) or self.memory < 0:
            raise ValueError(f"memory must be a whole number of steps, not {self.memory!r}")

    def workspace(self, n: int, residuals: int) -> float:
        return 2 * self.memory * n + 4 * self.memory**2

    def init(self, task: Task) -> State:
        x, m = task.start, max(self.memory, 1)
        square, one = jnp.zeros((m, m), x.dtype), jnp.ones((), x.dtype)
        return State(
            history=jnp.zeros((2 * m, len(x)), x.dtype),
            pairs=Pairs(square, square, jnp.zeros(m, x.dtype)),
            along=jnp.zeros(2 * m, x.dtype),
            stored=jnp.int32(0),
            gamma=one,
            softest=one,
            unit=one,
            search=Search.empty(x),
            was_settled=jnp.bool_(False),
            flattest=one * jnp.inf,
            since_flattest=jnp.int32(0),
            stirs=jnp.int32(0),
        )

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        before, now, scales = outcome.step.before, outcome.now, outcome.scales
        failed = lax.cond(
            outcome.accepted,
            lambda: jnp.bool_(False),
            lambda: line_search.has_failed(task, state.search, outcome.step),
        )
        fresh = outcome.first | (outcome.accepted & (state.stirs > 0))
        restart = fresh | (failed & (state.stored > 0))

        grad = task.free(now, now.grad)
        steepness = length(grad)
        unit = jnp.where(restart, reciprocal(steepness), state.unit)
        rate = lax.cond(
            fresh,
            lambda: line_search.first_rate(task, now),
            lambda: state.gamma * state.unit,
        )
        gamma = jnp.where(restart, rate * steepness, state.gamma)
        grad *= unit
        step, change = outcome.step.delta, task.free(now, now.grad - before.grad) * unit
        sy, yy = dot(step, change), dot(change, change)
        learned = outcome.accepted & ~restart & (sy > 0) & (yy > 0)
        gamma = jnp.where(learned, sy / yy, gamma)
        count = jnp.where(restart, 0, state.stored + learned)
        state = state._replace(
            pairs=Pairs(*(jnp.where(restart, 0, part) for part in state.pairs)), gamma=gamma
        )
        direction = -gamma * grad
        if self.memory:
            state = _remember(task, state, step, change, grad, learned)
            direction = task.free(now, direction + _correction(state))

        # With no memory, γ alone must stand for the softest direction too.
        softest = jnp.maximum(gamma, jnp.where(count > 1, 0.97 * state.softest, 0))
        way = direction if self.memory else -softest * grad
        near = nearness(now, way, jnp.abs(dot(now.grad, way)) / 2, scales, task.eps)
        near = confirmed(near, task, now, scales)
        is_flat = steepness == 0
        # One short step may be luck, since the model knows few directions; two are evidence.
        settled = near.settled & learned & state.was_settled
        was_settled = jnp.where(learned, near.settled, state.was_settled)
        close = near.close & ((count > 0) | failed)
        # A long sum soon hides each step's gain in rounding, while the gradient still shows it.
        since_flattest = jnp.where(steepness < 0.9 * state.flattest, 0, state.since_flattest + 1)
        flattest = jnp.where(since_flattest == 0, steepness, state.flattest)
        fruitless = jnp.minimum(scales.idle, since_flattest)
        stuck = (failed & ~restart) | (fruitless >= jnp.where(close, 5, 50))

        concave = outcome.accepted & ~fresh & ~learned
        onward = line_search.begin(direction, state.search, outcome, concave)
        # Where the curvature dies away, the model's minimum may be only an inflection, as in x³.
        overshoots = learned & near.settled & ~state.was_settled & (gamma > state.softest)
        onward = onward._replace(alpha=onward.alpha * jnp.where(overshoots, 8, 1))
        back = line_search.backtrack(task, state.search, outcome.step)
        search = select(outcome.accepted | restart, onward, back)

        stirs = jnp.where(outcome.accepted, 0, state.stirs)
        settled |= is_flat | (stuck & close) | (stirs > 0)
        if task.settings.tol is None:
            search, stirring = lax.cond(
                settled, lambda: stir(task, outcome, stirs), lambda: (search, False)
            )
            stirs, settled, stuck = stirs + stirring, settled & ~stirring, stuck & ~stirring
        state = state._replace(
            stirs=stirs,
            stored=count,
            softest=softest,
            unit=unit,
            search=search,
            was_settled=was_settled,
            flattest=flattest,
            since_flattest=since_flattest,
        )
        near = Nearness(settled, close | is_flat)
        return state, Proposal(search.point(task, now.x), near, stuck)


def _remember(
    task: Task, state: State, step: Array, change: Array, grad: Array, learned: Array
) -> State:
    """Replace the oldest pair, by nothing unless `learned`, and project the new gradient."""
    m = len(state.pairs.sy)
    slot, history = state.stored % m, state.history
    for row, vector in ((2 * slot, step), (2 * slot + 1, change)):
        history = put(history, jnp.where(learned, vector, 0), row)
    along = dot(history, grad)
    # Without bounds, y is the difference of two gradients that are both projected already.
    products = (dot(history, change) if task.box else along - state.along).reshape(m, 2)

    here = jnp.arange(m) == slot
    sy = jnp.where(learned, dot(step, change), 0)
    inverse = jnp.where(here | here[:, None], 0, state.pairs.inverse)
    column = (here - dot(inverse, products[:, 0])) * reciprocal(sy)
    yy = jnp.where(learned, jnp.where(here, dot(change, change), products[:, 1]), 0)
    pairs = Pairs(
        jnp.where(here, column[:, None], inverse),
        jnp.where(here, yy[:, None], jnp.where(here[:, None], yy, state.pairs.yy)),
        jnp.where(here, sy, state.pairs.sy),
    )
    return state._replace(history=history, pairs=pairs, along=along)


def _correction(state: State) -> Array:
    """What the pairs add to −γ∇f (Byrd, Nocedal and Schnabel's form)."""
    (inverse, yy, sy), gamma = state.pairs, state.gamma
    along_s, along_y = state.along.reshape(-1, 2).T
    p = dot(inverse, along_s)
    q = dot(sy * p + gamma * (dot(yy, p) - along_y), inverse)
    return dot(jnp.stack([-q, gamma * p], axis=1).ravel(), state.history)
