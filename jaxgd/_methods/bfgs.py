"""BFGS on a square root of the inverse Hessian, with an audit before it claims a minimum."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._linalg import TINY, dot
from .._pytree import record, select
from .._regression import Guess
from .._stopping import Scales, grain, nearness
from .._task import Task
from . import line_search, walls, wrong_gradient
from .audit import SEARCHING, Audit, curves_up, met_a_cliff, probe, repeated, uneven_scales
from .base import Outcome, Proposal, Step
from .line_search import LineSearchMethod, Search


class Lag(NamedTuple):
    """Steps that keep falling short show an H that is far too small, as in mixed units.

    An early audit mends that in about n evaluations, where the updates take several times as many.
    """

    shortfall: Array
    """The sum of the shares of their slope that recent steps have left, beyond a tenth each."""
    allowance: Array

    @classmethod
    def empty(cls, x: Array) -> Lag:
        return cls(jnp.zeros((), x.dtype), jnp.asarray(2 + len(x) / 10, x.dtype))

    def after(self, outcome: Outcome, learned: Array) -> Lag:
        step = outcome.step
        counts = learned & outcome.accepted & (step.curvature > 0) & (step.slope < 0)
        added = jnp.where(counts, step.end_slope / step.slope - 0.1, 0)
        return self._replace(shortfall=jnp.maximum(self.shortfall + added, 0))

    def mended(self, has_ended: Array) -> Lag:
        # A bend looks the same and cannot be mended, so the next wait is longer.
        return select(has_ended, Lag(0 * self.shortfall, 1.5 * self.allowance), self)


def _is_due(lag: Lag | None) -> Array:
    return jnp.bool_(False) if lag is None else lag.shortfall > lag.allowance


class State(NamedTuple):
    root: Array
    """Z, with ZZᵀ the inverse Hessian."""
    search: Search
    way: Array
    """The vector that Z maps onto the search direction."""
    scaled: Array
    """Whether Z has met any curvature yet."""
    lag: Lag | None
    audit: Audit
    was_close: Array
    """Since the audit. Steps that are lost in rounding can spoil Z afterwards."""
    size: Array
    """The recent magnitude of each variable."""
    pinned: Array | None
    """For a variable on a bound, the length that its row of Z had; otherwise 0."""
    guess: Guess | None

    @classmethod
    def at(cls, task: Task, x: Array, guess: Guess | None) -> State:
        return cls(
            root=jnp.eye(len(x), dtype=x.dtype) * uneven_scales(x) * (guess.widths if guess else 1),
            search=Search.empty(x),
            way=jnp.zeros_like(x),
            scaled=jnp.bool_(False),
            lag=Lag.empty(x) if len(x) > TINY else None,
            audit=Audit.empty(x),
            was_close=jnp.bool_(False),
            size=jnp.abs(x),
            pinned=task.box and jnp.zeros_like(x),
            guess=guess,
        )


@record
class BFGS(LineSearchMethod):
    """The quasi-Newton method of Broyden, Fletcher, Goldfarb and Shanno.

    It steps along −H∇f. After a step s that changes the gradient by y, with ρ = 1 / sᵀy,
    H ← (I − ρsyᵀ) H (I − ρysᵀ) + ρssᵀ. Memory and time per step grow as n².

    H knows nothing about directions that the run has not moved in. So before it claims a minimum,
    the method probes the gradient along conjugate directions, usually no more than n. That shows
    up saddles and flat valleys with no second derivative, and the run goes on if it finds either.
    It also probes on the way if its steps keep falling short, as they do where units are mixed.

    >>> import jaxgd
    >>> r = jaxgd.minimize(lambda x: (x - 2) ** 4 + x**2, 0.0, method=jaxgd.BFGS())
    >>> print(f"{r.x:.4f}")
    1.1649
    """

    name = "BFGS"

    def workspace(self, n: int, residuals: int) -> float:
        return 4 * n * n

    def init(self, task: Task) -> State:
        return State.at(task, task.start, task.objective.guess(task.start))

    def accepts(self, task: Task, state: State, step: Step, scales: Scales) -> Array:
        is_lower = step.rise < -grain(step.before.value, scales, task.eps)
        is_a_find = is_lower & ((step.curvature <= 0) | (state.search.rejections > 0))
        usual = super().accepts(task, state, step, scales)
        return jnp.where(_is_probing(state), is_a_find & ~_is_due(state.lag), usual)

    def is_idle(self, task: Task, step: Step, scales: Scales) -> Array:
        return -step.rise <= grain(step.before.value, scales, task.eps)

    def terms(self, task: Task, step: Step, scales: Scales) -> Array:
        # A good fit's residuals, √f, are rounded like its data, √(xᵀHx). A step samples the latter.
        data = dot(jnp.abs(step.trial.grad - step.before.grad), jnp.abs(step.trial.x))
        product = data * jnp.sqrt(jnp.abs(step.trial.value) / step.curvature)
        is_clear = step.curvature > 1000 * grain(step.before.value, scales, task.eps)
        return jnp.where(is_clear, product, scales.terms)

    def propose(self, task: Task, state: State, outcome: Outcome) -> tuple[State, Proposal]:
        now, scales, eps, n = outcome.now, outcome.scales, task.eps, len(task.start)
        if task.box and task.objective.traits.has_kinks:
            may_learn = outcome.accepted | _is_null_step(state.search, outcome)
            may_learn &= state.scaled & ~_is_probing(state)
            meant = state.search, state.way
            search, way = walls.straightened(task, state.root, *meant, outcome, may_learn)
            state = state._replace(search=search, way=way)
        probed = _is_probing(state) & ~outcome.accepted
        change = dot(outcome.step.trial.grad - outcome.step.before.grad, state.root)
        root, learned = _update(task, state, outcome, probed, change)
        curvature = outcome.step.curvature
        root, pinned = walls.decoupled(task, root, state.pinned, now, learned)
        size = jnp.where(outcome.accepted, jnp.maximum(jnp.abs(now.x), state.size / 2), state.size)

        whitened = dot(now.grad, root)
        newton, twice_gain = -dot(root, whitened), dot(whitened, whitened)
        near = nearness(now, newton, twice_gain / 2, scales, eps)
        concave = ~outcome.first & ~_is_probing(state) & (curvature <= 0) & ~learned
        failed = line_search.has_failed(task, state.search, outcome.step)
        backtracking = ~outcome.accepted & ~probed & ~learned

        lag = state.lag and state.lag.after(outcome, learned & ~_is_probing(state))
        last, column, is_early = state.search, state.audit.column, _is_due(lag)
        repeat = lax.cond(
            probed, lambda: state.audit.doubts(task, last, outcome, is_early), lambda: False
        )

        # An audit holds for as long as the point stays put.
        moved = outcome.accepted & (scales.idle == 0) & ~(near.close & state.was_close)
        column = jnp.where(moved | (outcome.accepted & _is_probing(state)), SEARCHING, column)
        exhausted = (backtracking & failed) | (scales.idle >= jnp.where(column == n, 60, 3))
        begins = (column == SEARCHING) & (near.settled | exhausted | is_early)
        advance = begins | (probed & ~repeat)
        at_a_cliff = probed & ~is_early & met_a_cliff(task, last, outcome)
        is_belied = _is_probing(state) & wrong_gradient.is_proved(task, last, outcome.step)
        stuck = ((column == n) & exhausted) | at_a_cliff | is_belied
        audit = state.audit._replace(column=column)

        def next_stage() -> tuple[Audit, Array]:
            rest = state.way - last.alpha / curvature * change
            is_sound = learned & (last.rejections == 0)
            return audit.advance(task, outcome, root, whitened, rest, is_sound, is_early)

        audit, probe_way = lax.cond(advance & ~stuck, next_stage, lambda: (audit, state.way))

        def onward() -> tuple[Search, Array]:
            return line_search.begin(newton, state.search, outcome, concave), -whitened

        def back() -> tuple[Search, Array]:
            return line_search.backtrack(task, state.search, outcome), state.way

        def examine() -> tuple[Search, Array]:
            return probe(task, root, probe_way, outcome, size, near.settled)

        def again() -> tuple[Search, Array]:
            return repeated(task, root, last, state.way, outcome, change)

        branch = jnp.where(audit.is_probing(n), 2 + repeat, backtracking & ~advance)
        search, way = lax.switch(branch, (onward, back, examine, again))
        near = near._replace(close=near.close | state.was_close).provided(audit.column == n)
        scaled, lag = state.scaled | learned, lag and lag.mended(is_early & ~audit.is_probing(n))
        state = State(root, search, way, scaled, lag, audit, near.close, size, pinned, state.guess)
        return state, Proposal(search.point(task, now.x), near, stuck)


def _is_probing(state: State) -> Array:
    return state.audit.is_probing(len(state.way))


def _is_null_step(search: Search, outcome: Outcome) -> Array:
    """Whether to learn from a rejected step, and start the next from the same point.

    A search closes in on a kink, and its short steps collapse H far from the minimum. The long
    step shrinks H gently.
    """
    # This takes a tenth off the determinant of H, so such steps cannot go on for ever.
    has_turned = outcome.step.end_slope > -outcome.step.slope / 10
    return ~outcome.accepted & has_turned & line_search.met_a_kink(search, outcome)


def _update(
    task: Task, state: State, outcome: Outcome, probed: Array, whitened: Array
) -> tuple[Array, Array]:
    """The BFGS update, which on Z has rank one, and whether the step could be used for it.

    `whitened` is Zᵀ times the step's change of gradient.
    """
    step, now, search = outcome.step, outcome.now, state.search
    is_lesson = probed | _is_null_step(search, outcome)
    usable = step.finite & ~line_search.is_rounding(task, step)
    usable &= walls.is_straight(task, search, step)
    usable &= ~probed | (state.audit.trusts(search, step) & curves_up(task, outcome))
    convex = step.curvature > 0
    fit = jnp.sqrt(step.curvature / dot(whitened, whitened))
    steepens = outcome.accepted & (state.scaled | _is_probing(state)) & (step.end_slope < 0)
    counts = (outcome.accepted | is_lesson) & jnp.isfinite(fit)
    learned = usable & jnp.where(convex, counts, steepens)

    # BFGS is slow to enlarge an H that is too small, and quick to shrink one that is too large.
    # But at about twice the H that fits, the full step in each new direction is rejected, which
    # is dear where there are many.
    margin = 1.1 if len(whitened) > TINY else 2**0.5
    scale = jnp.where(state.scaled, jnp.where(is_lesson, 1, jnp.clip(fit, 1, 10)), margin * fit)
    per_way = lax.rsqrt(dot(state.way, state.way))
    per_bend = lax.rsqrt(jnp.where(convex, step.curvature, -step.end_slope))
    update = per_way * per_bend, scale * per_bend**2
    # Where there is no upward curvature, stretch Z so that the next step is four times as long.
    # That may shrink it instead, but not by so much that only rounding is left.
    old, zero = per_way / search.alpha, jnp.zeros_like(per_way)
    stretch = per_way * (jnp.maximum(2 * per_bend, task.eps**0.75 * old) - old), zero
    # A choice between whole vectors would have XLA compile a slow loop over Z for each case.
    along, across = select(learned, select(convex, update, stretch), (zero, zero))
    weights = along * state.way - across * whitened

    scale = lax.cond(
        outcome.first,
        lambda: jnp.sqrt(line_search.first_rate(task, now, state.guess)),
        lambda: jnp.where(learned & convex, scale, 1),
    )
    # Rounding drops the variables in large units from the real step, which would make Z singular.
    correction = jnp.outer(
        jnp.where(learned, search.alpha * search.direction, 0),
        jnp.where(jnp.isfinite(weights), weights, 0),
    )
    return scale * state.root + correction, learned
