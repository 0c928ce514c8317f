"""The gradient probes with which the quasi-Newton methods check a minimum.

BFGS probes along each column of Z, the root of its inverse Hessian, which makes its model exact.
With many variables a survey comes first: conjugate gradients on the true Hessian, for a random
vector. They cannot remove that vector's part along a flat or downward direction, so if they remove
nearly all of it, there is no such direction. An early audit only mends the model: it takes the
columns once, finds nothing and proves nothing.

A variable is dormant if the gradient has never moved it: it is unused, or a symmetry holds it on a
saddle. Those are kept out of the survey, which would drag them along. L-BFGS probes only those
that a symmetry may hold, and those that lag because of their units (see `units`).

Next to no curvature is also what an inflection shows, as in x³. So along a soft direction both
methods look to either side, far enough for the value to tell.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._kernel import take
from .._linalg import TINY, dot, largest, length, reciprocal, scattered
from .._objective import Point
from .._stopping import grain, terms
from .._task import Task
from .base import Outcome, Step
from .line_search import Search, landing
from .wrong_gradient import missed_slope

SEARCHING = -1
# About the chance that a random vector hides a given direction from the survey.
_RISK = 1e-3
_MOST_STIRS = 12
MOST_LOOKS = 4


class Survey(NamedTuple):
    unseen: Array
    """The share of the random vector that is left."""
    probes_left: Array


class Audit(NamedTuple):
    column: Array
    """The column that is being probed: `SEARCHING` before the audit, 0 in a survey, and n after."""
    survey: Survey | None

    @classmethod
    def empty(cls, x: Array) -> Audit:
        survey = Survey(jnp.zeros((), x.dtype), jnp.int32(0))
        return cls(jnp.int32(SEARCHING), survey if len(x) > TINY else None)

    def is_probing(self, n: int) -> Array:
        return (self.column > SEARCHING) & (self.column < n)

    def doubts(self, task: Task, last: Search, outcome: Outcome, is_early: Array) -> Array:
        """Whether this probe is to be repeated further out."""
        step, is_first = outcome.step, last.rejections == 0
        is_flat = ~curves_up(task, outcome)
        has_room = last.alpha < landing(task, outcome.now.x, last.direction)
        # Z has learned from the first probe, so it foretells the next along a true parabola.
        is_parabola = (last.rejections == 1) & (jnp.abs(step.curvature / last.alpha**2 - 1) < 0.5)
        softest = jnp.minimum(step.curvature, last.alpha**2)
        is_suspect = is_soft(task, outcome, step.delta, softest) | (step.slope == 0)
        may_hide = jnp.where(is_first, is_suspect, ~is_parabola)
        if self.survey is not None:
            may_hide &= (self.survey.probes_left == 0) & ~is_early
        may_hide |= is_first & (missed_slope(task, outcome) != 0)
        return jnp.where(is_flat, has_room, may_hide) & step.finite & (last.rejections < MOST_LOOKS)

    def trusts(self, search: Search, step: Step) -> Array:
        """Whether Z may learn from this probe."""
        # A lengthened probe may run into a far wall, which says nothing of the curvature here.
        trusted = (search.rejections == 0) | (step.curvature <= search.alpha**2)
        if self.survey is None:
            return trusted
        # A survey closes in on a flat direction, and would stretch Z along it without end.
        return trusted & ((self.survey.probes_left == 0) | (step.curvature > search.alpha**2 / 10))

    def advance(
        self,
        task: Task,
        outcome: Outcome,
        root: Array,
        whitened: Array,
        rest: Array,
        is_sound: Array,
        is_early: Array,
    ) -> tuple[Audit, Array]:
        """The next stage, and the unit vector that Z maps onto its probe.

        `whitened` is Zᵀ∇f. `rest` is what the last probe left of its vector, if it `is_sound`.
        """
        now = outcome.now
        n, held = len(rest), task.box and task.box.holds(now.x, now.grad)
        if self.survey is None:
            column = _next_column(self.column, held)
            return Audit(column, None), _axis(column, rest)

        begins, (unseen, probes_left) = self.column == SEARCHING, self.survey
        was_surveying, dormant = ~begins & (probes_left > 0), task.unmoved(now)
        # Half of the first vector points to the model's minimum, so that the probe passes that.
        first = _unit(jnp.where(dormant, 0, task.free(now, scattered(rest)))) - _unit(whitened)
        rest = jnp.where(begins, first, rest)
        share = jnp.sqrt(dot(rest, rest))
        unseen = jnp.where(begins, 1, unseen * jnp.where(was_surveying & is_sound, share, 1))
        passed = unseen < _RISK / n**0.5
        goes_on = jnp.where(begins, _can_survey(task, now) & ~is_early, was_surveying & is_sound)
        probes_left = (goes_on & ~passed & (share > 0)) * jnp.where(begins, n, probes_left - 1)

        skipped = lax.cond(
            passed, lambda: ~(dormant | _softest(task, outcome, root)), lambda: jnp.zeros(n, bool)
        )
        skipped = skipped if held is None else held | skipped
        column = _next_column(jnp.where(was_surveying, SEARCHING, self.column), skipped)
        column = jnp.where(is_early & (column == n), SEARCHING, column)
        way = jnp.where(probes_left > 0, rest / share, _axis(column, rest))
        return Audit(jnp.where(probes_left > 0, 0, column), Survey(unseen, probes_left)), way


def uneven_scales(start: Array) -> Array:
    """A first scale for each variable, which parts those that a symmetry would move as one."""
    has_twin = dot(jnp.ones_like(start), (start == start[:, None]).astype(start.dtype)) > 1
    return 1 + jnp.where(has_twin, scattered(start) / 10, 0)


def _held_by_symmetry(task: Task, now: Point) -> Array:
    """The dormant variables, or else all if two neighbours have moved as one."""
    dormant, free = task.unmoved(now), task.free(now, jnp.ones_like(now.x)) > 0
    twins = (now.x[1:] == now.x[:-1]) & (task.start[1:] == task.start[:-1]) & free[1:]
    return jnp.where(dormant.any(), dormant, free & twins.any())


def _softest(task: Task, outcome: Outcome, root: Array) -> Array:
    """A mask of the longest column of Z, if that is soft."""
    longest = jnp.argmax(dot(jnp.ones_like(root[0]), jnp.abs(root)))
    return (jnp.arange(len(root)) == longest) & is_soft(task, outcome, take(root.T, longest), 1.0)


def _unit(vector: Array) -> Array:
    vector *= reciprocal(length(vector))
    return vector * reciprocal(jnp.sqrt(dot(vector, vector)))


def _can_survey(task: Task, now: Point) -> Array | bool:
    """Not where a variable is about to leave its bound, since it may be probed only one way."""
    box = task.box
    return box is None or ~jnp.any(box.touches(now.x) & ~box.holds(now.x, now.grad))


def _axis(column: Array, like: Array) -> Array:
    return (jnp.arange(len(like)) == column).astype(like.dtype)


def _next_column(column: Array, skipped: Array | None) -> Array:
    if skipped is None:
        return column + 1
    index = jnp.arange(len(skipped), dtype=column.dtype)
    return jnp.min(jnp.where(skipped | (index <= column), len(index), index))


def _inward(task: Task, x: Array, way: Array) -> Array:
    """The way without the entries that would leave the box at once."""
    return jnp.where(task.box.holds(x, -way), 0, way) if task.box else way


def curves_up(task: Task, outcome: Outcome) -> Array:
    """Whether a probe met more upward curvature than the rounding of the gradient would give."""
    step, value = outcome.step, jnp.abs(outcome.now.value)
    size = terms(outcome.now.value, outcome.scales)
    # From a warm start the value has not fallen, and is the only guide.
    size = jnp.where(size > 100 * task.eps * value, size, value)
    share = jnp.minimum(length(step.delta) * reciprocal(outcome.scales.reach), 1)
    return step.curvature > 100 * task.eps * size * share


def _relative(outcome: Outcome, step: Array) -> Array:
    """The largest entry of a step, beside the mean size of a variable."""
    reach = outcome.scales.reach
    return largest(step) * jnp.where(reach > 0, len(step) / reach, 1)


def is_soft(task: Task, outcome: Outcome, step: Array, curvature: Array | float) -> Array:
    """Whether a step met as little curvature as there is where a run settles on x³."""
    size = outcome.scales.span(outcome.now.value)
    return (curvature < task.eps**0.25 * size * _relative(outcome, step) ** 2) | (size == 0)


def look(outcome: Outcome, direction: Array, count: Array) -> Array:
    """How far to go in `direction` after `count` looks, which take each side in turn."""
    share = jnp.where(count < 2, 0.03, 0.3).astype(direction.dtype)
    return share * reciprocal(_relative(outcome, direction))


def _lengthening(task: Task, outcome: Outcome) -> Array:
    """For a probe that met no upward curvature: enough for its drop to show, and not far more."""
    step, reach = outcome.step, outcome.scales.reach
    visible, distance = 30 * grain(step.before.value, outcome.scales, task.eps), length(step.delta)
    factor = jnp.where(step.curvature < 0, jnp.maximum(jnp.sqrt(visible / -step.curvature), 3), 100)
    # Far beyond x the value is rounded more coarsely, which would pass for a drop. But where the
    # slope is exactly zero, no rounding went into the curvature.
    limited = jnp.minimum(factor, jnp.minimum(100, reach / 10 / distance))
    # Nor is x a limit for variables that have yet to leave 0, as those in very large units.
    own_size = dot(jnp.abs(step.delta) / distance, jnp.abs(step.before.x))
    is_behind = own_size < task.eps**0.25 * reach / len(step.delta)
    needed = jnp.minimum(visible / -step.slope, jnp.where(step.curvature < 0, factor, jnp.inf))
    limited = jnp.where(is_behind, jnp.maximum(limited, needed), limited)
    return jnp.where(step.slope == 0, factor, limited)


def probe(
    task: Task, root: Array, way: Array, outcome: Outcome, size: Array, settled: Array
) -> tuple[Search, Array]:
    """A short step along Z times `way`: downhill, unless a bound is in the way."""
    now, reach = outcome.now, outcome.scales.reach
    direction = dot(root, way)
    size = jnp.where(size > 0, size, jnp.where(reach > 0, reach, 1))
    # Long enough to rise above the rounding of x, and of the terms in the gradient.
    for_terms = task.eps**0.4 * jnp.sqrt(terms(now.value, outcome.scales))
    # From a start at an exact fit the value is all rounding, and only the gradient shows the terms.
    pull = dot(jnp.abs(now.x), jnp.abs(task.free(now, now.grad)))
    for_fit = pull * jnp.sqrt(reciprocal(pull + jnp.abs(now.value) / task.eps))
    alpha = jnp.maximum(task.eps**0.5 / length(direction / size), jnp.maximum(for_terms, for_fit))
    # It also passes well beyond the model's minimum, which may be only an inflection, as in x³.
    slope = dot(direction, now.grad)
    alpha = jnp.maximum(alpha, jnp.where(settled, 8 * jnp.abs(slope), 0))
    sign = jnp.where(slope > 0, -1, 1).astype(root.dtype)
    if task.box:
        ahead, behind = (task.box.room(now.x, side * direction) for side in (sign, -sign))
        sign = jnp.where((ahead < alpha) & (behind > ahead), -sign, sign)
        alpha = jnp.minimum(alpha, jnp.maximum(ahead, behind))
    return Search(sign * direction, alpha, jnp.int32(0)), sign * way


def repeated(
    task: Task, root: Array, last: Search, way: Array, outcome: Outcome, change: Array
) -> tuple[Search, Array]:
    """The last probe, further out: on the other side if it curved up, and else on the same.

    `change` is Zᵀ times what it did to the gradient.
    """
    step = outcome.step
    # Curvature lost in rounding may be that of a variable in large units, so go on downhill.
    is_downhill = (step.slope != 0) & (last.rejections < MOST_LOOKS - 1)
    crosses = jnp.where(is_downhill, curves_up(task, outcome), step.curvature > 0)
    # Where the values belie the gradient, go to the minimum that they show.
    missed = missed_slope(task, outcome)
    is_belied = (missed != 0) & (last.rejections == 0)
    crosses = jnp.where(is_belied, missed > 0, crosses)
    # A saddle such as that of xy is flat along each dormant axis, so turn to where it pulled.
    turn = jnp.where(step.slope == 0, reciprocal(length(change)), 0)
    turns = (turn > 0) & (step.curvature == 0)
    # That of xyz does not pull until they all move.
    way += jnp.where(task.unmoved(outcome.now) & (length(change) == 0), scattered(way), 0)
    way = _inward(task, step.before.x, jnp.where(crosses, -way, way - turn * change))
    direction = dot(root, way)
    further = last.alpha * jnp.where(turns, 1, _lengthening(task, outcome))
    alpha = jnp.where(crosses, look(outcome, direction, last.rejections), further)
    alpha = jnp.where(is_belied, jnp.abs(missed), alpha)
    return Search(direction, alpha, last.rejections + 1), way


def met_a_cliff(task: Task, search: Search, outcome: Outcome) -> Array:
    """Whether a short probe found a jump, which no curvature can describe."""
    step, size = outcome.step, outcome.scales.span(outcome.now.value)
    is_smooth = step.rise <= 100 * jnp.abs(step.end_slope) + task.eps**0.35 * size
    return (search.rejections == 0) & ~(step.finite & is_smooth)


def stir(task: Task, outcome: Outcome, count: Array) -> tuple[Search, Array]:
    """A step in the variables that a symmetry may hold, after `count`, and whether to try it."""
    now, step, reach = outcome.now, outcome.step, outcome.scales.reach
    held, first = _held_by_symmetry(task, now), scattered(now.x)
    first = jnp.where(_inward(task, now.x, first) == 0, -first, first)
    resistance = jnp.where(held, step.trial.grad - now.grad, 0)
    way = jnp.where(count > 0, _unit(step.delta) - _unit(resistance) / 2, first)
    way = _inward(task, now.x, jnp.where(held, way, 0))
    distance = jnp.where(
        count > 0,
        length(step.delta) * jnp.where(step.curvature > 0, 1, _lengthening(task, outcome)),
        task.eps**0.5 * jnp.where(reach > 0, reach, 1),
    )
    alpha = distance / length(way)
    is_worth_it = (count < _MOST_STIRS) & ((count == 0) | (length(resistance) > 0))
    return Search(way, alpha, jnp.int32(0)), is_worth_it & jnp.isfinite(alpha)
