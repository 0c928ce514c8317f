"""Limited-memory BFGS in compact form, on a diagonal that learns the scale of each variable."""

import math
import numbers
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import dot, length, reciprocal, scattered
from .._pytree import record, select, static
from .._regression import Guess
from .._stopping import Nearness, Scales, coarsest, confirmed, nearness, noise, visible
from .._task import Task
from . import line_search
from .audit import MOST_LOOKS, is_soft, look, stir
from .base import Outcome, Proposal, Step
from .line_search import LineSearchMethod, Search
from .pairs import Pair, Pairs
from .units import Units, catch_up, guessed_inverse
from .wrong_gradient import retrace


class Model(NamedTuple):
    pairs: Pairs | None
    units: Units | None
    stored: Array
    gamma: Array
    unit: Array
    """Gradients are multiplied by this, which keeps their squares in range."""
    peak: Array
    """The largest size that each entry of the gradient has had."""


class Flattest(NamedTuple):
    """A long sum soon hides each step's gain in rounding, while the gradient still shows it."""

    steepness: Array
    """The length of the shortest gradient so far."""
    value: Array
    """The last that was lower by more than rounding, which several steps may be together."""
    age: Array

    def after(self, steepness: Array, value: Array, eps: float) -> Flattest:
        is_flatter = steepness < 0.9 * self.steepness
        is_lower = value < self.value - noise(value, eps)
        return Flattest(
            jnp.where(is_flatter, steepness, self.steepness),
            jnp.where(is_lower, value, self.value),
            jnp.where(is_flatter | is_lower, 0, self.age + 1),
        )


class Check(NamedTuple):
    """The step off a supposed minimum that is on trial, and how many of its kind came before."""

    kind: Array
    failures: Array


# The kinds, in the order in which they are tried.
_NONE, _CATCH_UP, _RETRACE, _STIR, _LOOK = range(5)


class State(NamedTuple):
    model: Model
    search: Search
    softest: Array
    """The largest recent γ."""
    was_settled: Array
    flattest: Flattest
    check: Check
    guess: Guess | None


@record
class LBFGS(LineSearchMethod):
    """Limited-memory BFGS, for many variables.

    It steps along −H∇f, where H is γD changed by the BFGS updates of the last `memory` steps, and
    γ = sᵀy / yᵀDy for the latest step s and change of gradient y. Each s is made conjugate to the
    last, so on a parabola the method keeps pace with conjugate gradients. The diagonal D learns the
    scale of each variable, if those differ. It holds 2·`memory`·n numbers.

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
        x = task.start
        guess = task.objective.guess(x) if self.memory else None
        guess = guess and guess.unless_collinear(lambda v: task.objective.hessian_times(x)(v))
        one, count = jnp.ones((), x.dtype), jnp.int32(0)
        # Variables that start equal take uneven steps, or a symmetry may hold them on a saddle.
        diagonal = 1 + jnp.where((x == jnp.roll(x, 1)) & (x != 0), scattered(x) / 100, 0)
        diagonal *= guess.widths**2 if guess else 1
        pairs = Pairs.empty(x, self.memory) if self.memory else None
        model = Model(pairs, pairs and Units.of(diagonal), count, one, one, jnp.zeros_like(x))
        flattest, check = Flattest(one * jnp.inf, one * jnp.inf, count), Check(count, count)
        return State(model, Search.empty(x), one, jnp.bool_(False), flattest, check, guess)

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        value, kind = step.before.value, state.check.kind
        least = visible(value, scales, task.eps)
        least += jnp.where(kind == _RETRACE, coarsest(value, scales, task.eps), 0)
        usual = super().accepts(task, state, step, scales)
        return jnp.where((kind == _LOOK) | (kind == _RETRACE), step.rise < -least, usual)

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        now, scales = outcome.now, outcome.scales
        failed = lax.cond(
            outcome.accepted,
            lambda: jnp.bool_(False),
            lambda: line_search.has_failed(task, state.search, outcome.step),
        )
        fresh = outcome.first | (outcome.accepted & (state.check.kind > _CATCH_UP))
        restart = fresh | jnp.where(
            failed, state.model.stored > 0, outcome.accepted & (state.check.kind == _CATCH_UP)
        )
        model, direction, learned = _learn(task, state, outcome, fresh, restart)

        # With no memory, γ alone must stand for the softest direction too.
        softest = jnp.maximum(model.gamma, jnp.where(model.stored > 1, 0.97 * state.softest, 0))
        grad = task.free(now, now.grad)
        way = direction if self.memory else -softest * (grad * model.unit)
        gain = jnp.abs(dot(now.grad, way)) / 2
        near = confirmed(nearness(now, way, gain, scales, task.eps), task, now, scales)
        # Beside a large offset in x every step is short, however much it gains.
        is_slight = gain <= task.eps**0.8 * jnp.abs(now.value) + task.eps**1.6 * scales.drop(
            now.value
        )
        near = near._replace(settled=near.settled & is_slight)
        # A model that began again in new units has yet to see how the variables are coupled.
        is_ripe = model.units is None or ~model.units.are_mixed | (model.stored >= 10)
        # One short step may be luck, since the model knows few directions; two are evidence.
        settled = near.settled & learned & state.was_settled & is_ripe
        was_settled = jnp.where(learned, near.settled, state.was_settled)
        close, is_flat = near.close & ((model.stored > 0) | failed), length(grad) == 0
        flattest = state.flattest.after(length(grad), now.value, task.eps)
        is_short = length(direction) <= task.eps**0.4 * scales.reach
        # A run that took long is ill-conditioned, and may be about to find one more valley.
        patience = jnp.maximum(model.stored // 3, jnp.where(close & is_short & is_ripe, 5, 50))
        fruitless = jnp.minimum(scales.idle, flattest.age) >= patience
        stuck = (failed & ~restart) | fruitless

        concave = outcome.accepted & ~restart & ~learned
        onward = line_search.begin(direction, state.search, outcome, concave)
        # Where the curvature dies away, the model's minimum may be only an inflection, as in x³.
        overshoots = learned & near.settled & ~state.was_settled & (model.gamma > state.softest)
        onward = onward._replace(alpha=onward.alpha * jnp.where(overshoots, 8, 1))
        back = line_search.backtrack(task, state.search, outcome)
        search = select(outcome.accepted | restart, onward, back)

        check = state.check._replace(kind=jnp.where(outcome.accepted, _NONE, state.check.kind))
        settled |= is_flat | (stuck & close) | (check.kind != _NONE)
        if task.settings.tol is None:
            search, check = lax.cond(
                settled, lambda: _next_check(task, model, outcome, check), lambda: (search, check)
            )
            settled, stuck = settled & (check.kind == _NONE), stuck & (check.kind == _NONE)
        state = State(model, search, softest, was_settled, flattest, check, state.guess)
        return state, Proposal(search.point(task, now.x), Nearness(settled, settled), stuck)


def _next_check(task: Task, model: Model, outcome: Outcome, last: Check) -> tuple[Search, Check]:
    def count(kind: int) -> Array:
        return jnp.where(last.kind == kind, last.failures + 1, 0)

    catching_up, lags = catch_up(task, outcome, model.peak)
    trials = {
        _LOOK: _look(task, model, outcome, last, count(_LOOK)),
        _STIR: stir(task, outcome, count(_STIR)),
        _CATCH_UP: (catching_up, lags & (last.kind == _NONE)),
    }
    if task.objective.traits.overrides_gradient:
        trials[_RETRACE] = retrace(task, outcome, count(_RETRACE))
    chosen = trials[_STIR][0], Check(jnp.int32(_NONE), last.failures)
    for kind, (search, is_worth_it) in sorted(trials.items(), reverse=True):
        check = Check(jnp.int32(kind), count(kind))
        chosen = select(is_worth_it & (last.kind <= kind), (search, check), chosen)
    return chosen


def _look(
    task: Task, model: Model, outcome: Outcome, last: Check, count: Array
) -> tuple[Search, Array]:
    """A long step along the last stir or else the recent drift, and whether that is soft."""
    way, curvature = outcome.step.delta, outcome.step.curvature
    if model.pairs is not None:
        drift, change = (jnp.sum(rows, axis=0) for rows in model.pairs[:2])
        recent = drift, dot(drift, change) / model.unit
        way, curvature = select(last.kind >= _STIR, (way, curvature), recent)
    way = jnp.where(count > 0, -way, way)
    alpha = look(outcome, way, count)
    is_worth_it = jnp.where(count > 0, count < MOST_LOOKS, is_soft(task, outcome, way, curvature))
    return Search(way, alpha, jnp.int32(0)), is_worth_it & (alpha > 0)


def _learn(
    task: Task, state: State, outcome: Outcome, fresh: Array, restart: Array
) -> tuple[Model, Array, Array]:
    """The model after this trial, its step from the current point, and whether it gained a pair."""
    now, step, (pairs, units, stored, gamma, unit, peak) = outcome.now, outcome.step, state.model
    grad, peak = task.free(now, now.grad), jnp.maximum(peak, jnp.abs(now.grad))
    rate = lax.cond(
        fresh, lambda: line_search.first_rate(task, now, state.guess), lambda: gamma * unit
    )
    gamma, unit = select(restart, (rate * length(grad), reciprocal(length(grad))), (gamma, unit))
    grad, change = grad * unit, task.free(now, now.grad - step.before.grad) * unit
    pair = Pair(step.delta, change, dot(step.delta, change))
    learned = outcome.accepted & ~restart & (pair.curvature > 0)
    stored = jnp.where(restart, 0, stored)

    # From a start at the minimum no step is accepted, so the first trial must give the scale.
    excess = step.curvature / -step.slope / state.search.alpha
    is_first_trial = (now.value == outcome.scales.first_value) & (state.search.rejections == 0)
    was_too_long = is_first_trial & ~outcome.accepted & (excess > 1) & (excess < jnp.inf)
    gamma = jnp.where(was_too_long, gamma / excess, gamma)
    if pairs is None or units is None:
        yy = dot(change, change)
        gamma = jnp.where(learned & (yy > 0), pair.curvature / yy, gamma)
        return Model(None, None, stored + learned, gamma, unit, peak), -gamma * grad, learned

    pairs, pair = pairs.plus(pair, stored, grad, learned, is_masked=bool(task.box))
    units = units.plus(pair, stored, now.x, task.eps)
    caught_up = outcome.accepted & (state.check.kind == _CATCH_UP)
    units = units.at_least(lambda: guessed_inverse(outcome, peak) / rate, caught_up)
    yy = dot(pair.change, units.diagonal * pair.change)
    gamma = jnp.where(yy > 0, pair.curvature / yy, gamma)
    model = Model(pairs, units, stored + learned, gamma, unit, peak)
    return model, task.free(now, pairs.direction(gamma * units.diagonal, grad)), learned
