"""Tick several problems side by side, and start a waiting one wherever one has ended."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from . import _jaxpr, _kernel, _loop, _simd
from ._loop import Run, Solution
from ._methods.lm import LevenbergMarquardt
from ._objective import Point
from ._pytree import PyTree, select
from ._status import Status

WIDTH = 16
# With more state, or more data in the objective, moving it through memory costs what SIMD gains.
_MOST_SIMD_STATE = {"float32": 130, "float64": 110}
_MOST_SIMD_FIT_STATE = 72  # a fit's damped steps run in one lane at a time
_MOST_SIMD_WORK = 400


class Lanes(NamedTuple):
    """The stages of a solve. Each takes the active lanes, their jobs' leaves and their runs."""

    restart: Callable[..., Run]
    tick: Callable[..., Run]
    finish: Callable[..., list[Array]]
    blank: Callable[[], Run]
    idle: int
    """How many lanes end before they are refilled, which costs about as much as a tick."""


def choose(
    structure: PyTreeDef,
    one: list[Any],
    varies: tuple[bool, ...],
    pack: Callable[[Solution], list[Array]],
) -> Lanes | None:
    """Lanes for jobs with leaves shaped like `one`, or None if they are better solved in turn."""
    job = structure.unflatten(one)
    if job.settings.history or math.isinf(job.work):
        return None

    def start(leaves: list[Any]) -> Run:
        return _loop.start(structure.unflatten(leaves).task())

    def restart(leaves: list[Any], run: Run, is_free: Array) -> Run:
        return select(is_free, start(leaves), run)

    def tick(leaves: list[Any], run: Run) -> Run:
        ticked = _loop.tick(structure.unflatten(leaves).task(), run)
        # A run that has ended need keep only what `finish` reads.
        kept = select(_loop.is_running(run), ticked, run)._replace(scales=ticked.scales)
        return kept if job.settings.method.may_oscillate else kept._replace(state=ticked.state)

    def finish(leaves: list[Any], run: Run) -> list[Array]:
        job = structure.unflatten(leaves)
        return pack(_loop.finish(job, job.task(), run))

    run = jax.eval_shape(start, one)
    state = sum(a.size for a in jax.tree.leaves(run))
    is_fit = isinstance(job.settings.method, LevenbergMarquardt)
    most = _MOST_SIMD_FIT_STATE if is_fit else _MOST_SIMD_STATE[run.trial.dtype.name]
    if state <= most and job.work <= _MOST_SIMD_WORK and _simd.is_available():
        with _simd.suppress_unsuitable():
            return Lanes(
                _simd.over_lanes(restart, one, run, np.True_),
                _simd.over_lanes(tick, one, run),
                _simd.over_lanes(finish, one, run),
                lambda: jax.tree.map(_blank_entries, run),
                idle=6,
            )
    if is_fit or not _gains_from_vmap(structure, one, varies):
        return None

    def mapped(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        axes = [0 if flag else None for flag in varies]
        return lambda _, leaves, *rest: jax.vmap(fun, (axes, *[0] * len(rest)))(leaves, *rest)

    def blank() -> Run:
        return jax.tree.map(lambda a: jnp.zeros((WIDTH, *a.shape), a.dtype), run)

    return Lanes(mapped(restart), mapped(tick), mapped(finish), blank, idle=1)


def _blank_entries(like: Any) -> _simd.Entries:
    return _simd.Entries([jnp.zeros(WIDTH, like.dtype)] * like.size, like.shape)


def _gains_from_vmap(structure: PyTreeDef, one: list[Any], varies: tuple[bool, ...]) -> bool:
    """It reads a large shared matrix only once, and spreads the cost of dispatching operations."""

    def evaluate(x: Array, leaves: list[Any]) -> Point:
        return structure.unflatten(leaves).task().objective.evaluate(x)

    settings = structure.unflatten(one).settings
    layout = settings.layout
    x = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    alone = jax.make_jaxpr(evaluate)(x, one)
    if (work := _jaxpr.work(alone)) > 50_000:
        axes = [0 if flag else None for flag in varies]
        stacked = [a.update(shape=(WIDTH, *a.shape)) if v else a for a, v in zip(one, varies)]
        mapped = jax.make_jaxpr(jax.vmap(evaluate, (0, axes)))
        per_lane = _jaxpr.work(mapped(x.update(shape=(WIDTH, *x.shape)), stacked)) / WIDTH
        # Lanes copy the method's whole state in each tick.
        return per_lane + 5 * settings.method.workspace(layout.size, 0) < work / 4
    # What depends on the data alone is computed before the loop.
    in_loop = _jaxpr.downstream(alone, [True, *[False] * len(one)])
    return work < 10_000 and layout.size <= 32 and not all(map(_kernel.is_inline, in_loop))


def solve(
    lanes: Lanes, leaves_of: Callable[[Array], list[Any]], count: Array, rows: list[Array]
) -> list[Array]:
    """Put the first `count` solutions in `rows`. `leaves_of` gives the jobs with these numbers."""

    def cycle(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        started, numbers, free, runs, rows = carry
        free_before = jnp.sum(free & np.tri(WIDTH, k=-1, dtype=bool), axis=1, dtype=jnp.int32)
        numbers = jnp.where(free, started + free_before, numbers)
        started += jnp.sum(free, dtype=jnp.int32)
        used, leaves = numbers < count, leaves_of(jnp.minimum(numbers, count - 1))

        def running(runs: Run) -> Array:
            return used & (_simd.as_array(runs.status) == Status.RUNNING)

        enough = jnp.where(started < count, WIDTH - lanes.idle, 0)
        runs = lax.while_loop(
            lambda runs: jnp.sum(running(runs)) > enough,
            lambda runs: lanes.tick(running(runs), leaves, runs),
            lanes.restart(free & used, leaves, runs, free),
        )
        free = ~running(runs)
        ends = list(map(_simd.as_array, lanes.finish(free & used, leaves, runs)))

        def store(lane: Array, rows: list[Array]) -> list[Array]:
            return _kernel.put(rows, *_kernel.take((ends, numbers), lane))

        return started, numbers, free, runs, _simd.for_each_lane(free & used, store, rows)

    carry = jnp.int32(0), jnp.zeros(WIDTH, jnp.int32), jnp.ones(WIDTH, bool), lanes.blank(), rows
    return lax.while_loop(lambda carry: carry[0] < count, cycle, carry)[-1]
