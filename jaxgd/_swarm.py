"""`particle_swarm`: a global search that needs no gradient, then a local polish."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import _kernel, _precision, _settings
from ._limits import require_history_memory, require_memory
from ._loop import Solution
from ._minimize import Minimisation, as_result, build_job
from ._multistart import solve_from
from ._params import Parameters
from ._precision import Precision
from ._region import as_key, raw_bounds, read_region
from ._result import History, Result
from ._settings import Options, whole_number
from ._status import Status
from ._swarm_moves import fly
from ._trace import shape_of


def particle_swarm(
    fun: Callable[..., Any],
    bounds: Any,
    args: Any = (),
    *,
    particles: int | None = None,
    key: Any = None,
    polish: bool = True,
    max_steps: int | None = None,
    has_aux: bool = False,
    history: bool = False,
    dtype: Any = None,
) -> Result:
    """Search a box for the global minimum of `fun(x, *args)`, without its gradient.

    Each particle remembers its best point p. In each step it tries p + F·(q − p) + F·(a − b) in
    some of its coordinates, where q is a leader's best point and a and b are those of other
    particles, and it keeps the F and the share of coordinates that worked. NaN counts as worse
    than any value. `polish` then runs `minimize` from each particle and from some random points,
    if `fun` has a gradient.

    The result has converged if the polish did, or if the best value had stopped falling and the
    polish gained less than the swarm. That shows a local minimum; no search can prove a global one.

    Args:
        bounds: Finite bounds with the shape of x, spelled as for `minimize`.
        particles: By default 10 + 6n for n variables, up to 190.
        key: A random key or a seed. None is seed 0.
        max_steps: Steps of the swarm, by default 100 + 90n, up to 4,600.
        history: Whether to keep the best point of each step.

    >>> import jax.numpy as jnp, jaxgd
    >>> rastrigin = lambda x: jnp.sum((x - 1) ** 2 - 10 * jnp.cos(2 * jnp.pi * (x - 1)))
    >>> print(jaxgd.particle_swarm(rastrigin, [(-5, 5)] * 3).x.round(6))
    [1. 1. 1.]
    """

    def build(precision: Precision) -> tuple[tuple[Minimisation, Array], tuple[Parameters, bool]]:
        region = read_region(bounds, precision)
        start = Parameters(region[0], "bounds", precision)
        job = build_job(fun, start, args, Options(bounds=region, max_steps=200), precision, has_aux)
        smooth = polish and _has_gradient(job)
        if not smooth:
            job = build_job(
                lambda x, *args: fun(lax.stop_gradient(x), *args),
                start,
                args,
                Options("gd", region, max_steps=0),
                precision,
                has_aux,
            )
        return (job, as_key(key)), (start, smooth)

    precision, (job, seed), (start, smooth) = _precision.prepare(
        build, raw_bounds(bounds), args, dtype
    )
    n, itemsize = start.layout.size, start.layout.dtype.itemsize
    count = 10 + 6 * min(n, 30) if particles is None else whole_number(particles, "particles", 4)
    steps = 100 + 90 * min(n, 50) if max_steps is None else whole_number(max_steps, "max_steps", 1)
    require_memory(8 * count * n * itemsize, f"particles={count:,}", "Use fewer.")
    require_history_memory(history * steps * n * itemsize)
    with precision.scope():
        solution = _search(job, seed, steps, count, smooth, (steps + 1) * history)
        result = as_result(precision.deliver(solution), start.join, "particle swarm")
    _settings.warn_if_failed(result, max_steps)
    return result


@functools.lru_cache(maxsize=128)
def _can_differentiate(structure: Any, shapes: tuple[Any, ...]) -> bool:
    def gradient(job: Minimisation) -> Array:
        task = job.task()
        return task.objective.evaluate(task.start).grad

    try:
        jax.eval_shape(gradient, structure.unflatten(shapes))
    except ValueError, TypeError, NotImplementedError:
        return False
    return True


def _has_gradient(job: Minimisation) -> bool:
    leaves, structure = jax.tree.flatten(job)
    return _can_differentiate(structure, tuple(map(shape_of, leaves)))


@functools.partial(jax.jit, static_argnames=("count", "smooth", "entries"))
def _search(
    job: Minimisation, key: Array, steps: Array, count: int, smooth: bool, entries: int
) -> Solution:
    layout, task = job.settings.layout, lax.stop_gradient(job).task()
    points, flight = fly(task, key, steps, count, entries)
    # Every particle is polished: the best point so far need not lie in the deepest basin.
    starts = layout.unflatten(points if smooth else points[:1])
    runs = jax.vmap(functools.partial(solve_from, job))(starts)
    values = jnp.where(jnp.isfinite(runs.fun) & (runs.status != Status.DIVERGED), runs.fun, jnp.inf)
    is_level = values - jnp.min(values) <= task.eps**0.7 * jnp.abs(values)
    polished = _kernel.take(runs, jnp.argmin(jnp.where(runs.success & is_level, -jnp.inf, values)))
    settled = jnp.isfinite(flight.best_value) & (flight.last_gain < 0.8 * steps)
    # A swarm also settles beside a pole, as that of log x, where the polish then gains far more.
    gain = flight.best_value - polished.fun
    falls_on = smooth & (gain > flight.first_value - flight.best_value)
    converged = (polished.success & smooth) | (settled & ~falls_on)
    failure = jnp.where(falls_on, polished.status, Status.MAX_STEPS)
    failure = jnp.where(jnp.isfinite(polished.fun), failure, Status.NON_FINITE)
    status = jnp.where(converged, Status.CONVERGED, failure)
    history = None
    if flight.history is not None:
        end = layout.flatten(polished.x), polished.fun
        path, values = _kernel.put(flight.history, end, steps)
        history = History(layout.unflatten(path), values, jnp.full_like(values, jnp.nan))
    return polished._replace(
        grad=polished.grad if smooth else [jnp.full_like(g, jnp.nan) for g in polished.grad],
        success=converged,
        status=status.astype(jnp.int32),
        nit=jnp.asarray(steps, jnp.int32),
        nfev=(jnp.sum(runs.nfev) + count * (steps + 1)).astype(jnp.int32),
        history=history,
    )
