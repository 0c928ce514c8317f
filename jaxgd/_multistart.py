"""`multistart`: a local search from each of many starts."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import _precision, _settings
from ._batch import row_shape, run_rows
from ._data import as_arrays, is_data
from ._limits import require_history_memory
from ._loop import Solution
from ._minima import Ends, Merger
from ._minimize import Minimisation, as_result, build_job
from ._params import Parameters, flat_batch, is_parameter
from ._precision import Precision
from ._pytree import PyTree, is_traced, record, split
from ._region import raw_bounds, read_region, sobol_points
from ._result import Result
from ._settings import Options
from ._solve import solve
from ._trace import Traced, shape_of, trace


class Minima(NamedTuple):
    """Distinct minima along the first axis, best first."""

    x: PyTree
    fun: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    """How many runs ended in each."""
    basin: np.ndarray
    """For each run, the index of its minimum, or -1 if it failed or ended on a saddle."""


@record
class MultistartResult(Result):
    """The `Result` of the best converged run, with `starts`, every run in `runs`, and `minima`."""

    starts: PyTree
    runs: Result
    job: Minimisation

    @functools.cached_property
    def minima(self) -> Minima:
        """The distinct minima, without saddles. Ends in one bowl are one minimum."""
        if is_traced(self) or np.ndim(self.status):
            raise TypeError("minima is made on the host for one search, outside jit and vmap")

        flat = functools.partial(flat_batch, batch_dims=1)
        runs, value = self.runs, np.asarray(self.runs.fun)
        best = good = np.flatnonzero(runs.success)
        basin = np.full(len(value), -1)
        if len(good):
            ends = Ends(flat(runs.x), value, flat(runs.grad)).take(good)
            leaders, basin[good] = Merger(
                self.job, ends, np.ptp(flat(self.starts), axis=0)
            ).labels()
            best = good[leaders]
        leaves, join = split(runs.x, is_parameter)
        count = np.bincount(basin[basin >= 0], minlength=len(best))
        return Minima(join([np.asarray(a)[best] for a in leaves]), value[best], count, basin)

    def __getstate__(self) -> dict[str, Any]:
        """A traced program cannot be pickled, so take along what it is kept for."""
        minima = {} if np.ndim(self.status) else {"minima": self.minima}
        return vars(self) | minima | {"job": None}

    def __repr__(self) -> str:
        is_whole = not is_traced(self) and hasattr(self.runs.status, "shape")
        return Result.__repr__(self) + (f"\n runs: {self.runs.message}" if is_whole else "")


def multistart(
    fun: Callable[..., Any],
    starts: PyTree,
    args: Any = (),
    *,
    bounds: Any = None,
    key: Any = None,
    method: Any = None,
    fixed: Any = None,
    prox: Any = None,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
    progress: bool | None = None,
    dtype: Any = None,
) -> MultistartResult:
    """`minimize` from many starts, on every core, and return the best run that converged.

    `starts` is points stacked along a first axis, or how many Sobol points to draw in `bounds`,
    which must then be finite and have the shape of x. `key` is a random key or a seed; None gives
    the same points each time. The other options are those of `minimize`.

    >>> import jax.numpy as jnp, jaxgd
    >>> f = lambda x: jnp.sin(x) + jnp.sin(10 * x / 3)
    >>> m = jaxgd.multistart(f, 64, bounds=(2.7, 7.5))
    >>> print(m.minima.x.round(3))
    [5.146 3.387 7.   ]
    """
    is_count = isinstance(starts, numbers.Integral)

    def build(precision: Precision) -> tuple[Any, Parameters]:
        region = read_region(bounds, precision) if is_count else bounds
        points = (
            sobol_points(region, _settings.whole_number(starts, "starts", 1), key)
            if is_count
            else _stacked(starts)
        )
        stacked = Parameters(points, "starts", precision)
        if len({leaf.shape[:1] for leaf in stacked.leaves} | {()}) != 2 or not all(
            leaf.ndim for leaf in stacked.leaves
        ):
            raise ValueError(
                "starts must be a count, or points stacked along a first axis of one length"
            )
        shapes = [row_shape(leaf, 1, precision) for leaf in stacked.leaves]
        one = Parameters(
            stacked.join([np.zeros(s.shape, s.dtype) for s in shapes]), "starts", precision
        )
        job = build_job(
            fun,
            one,
            args,
            Options(method, region, fixed, prox, tol, max_steps, history),
            precision,
            has_aux,
        )
        require_history_memory(
            len(stacked.leaves[0])
            * job.settings.history
            * one.layout.size
            * one.layout.dtype.itemsize
        )
        return (job, _solver(job), stacked.leaves), one

    main = raw_bounds(bounds) if is_count else starts
    precision, (job, traced, points), one = _precision.prepare(build, main, args, dtype)
    runs = run_rows(traced, points, 1, precision, progress)
    with precision.scope():
        best = _best(runs) if is_traced(runs) else _best_on_host(runs, precision)
        result, every_run = (
            as_result(s, one.join, job.settings.method.name, job.settings.is_constrained)
            for s in (best, runs)
        )
    search = MultistartResult(**vars(result), starts=one.join(points), runs=every_run, job=job)
    _settings.warn_if_failed(search, max_steps)
    return search


def solve_from(job: Minimisation, start: list[Array]) -> Solution:
    return solve(dataclasses.replace(job, settings=dataclasses.replace(job.settings, start=start)))


def _solver(job: Minimisation) -> Traced:
    """`solve_from` for this job, which is traced once for all jobs of its shape."""
    leaves, structure = jax.tree.flatten(job)
    traced = _trace_solver(structure, tuple(map(shape_of, leaves)), jax.enable_x64.value)
    return dataclasses.replace(traced, constants=traced.constants + leaves)


@functools.lru_cache(maxsize=256)
def _trace_solver(structure: Any, shapes: tuple[Any, ...], x64: bool) -> Traced:
    job = structure.unflatten(shapes)
    return trace(solve_from, job, job.settings.start)


def _stacked(starts: PyTree) -> PyTree:
    if isinstance(starts, list) and starts and not is_data(starts):
        stack: Any = jnp.stack if is_traced(starts) else np.stack
        points = [
            list(p) if isinstance(p, tuple) and all(map(np.isscalar, p)) else p for p in starts
        ]
        return jax.tree.map(lambda *leaves: stack(leaves), *as_arrays(tuple(points), "starts"))
    return starts


def _best(runs: Solution, xp: Any = jnp) -> Solution:
    """A run that diverged often has the lowest value, so it counts only if none converged."""
    counts = xp.where(xp.any(runs.success), runs.success, xp.isfinite(runs.fun))
    index = xp.argmin(xp.where(counts, runs.fun, np.inf))
    return jax.tree.map(lambda a: a[index], runs)


def _best_on_host(runs: Solution, precision: Precision) -> Solution:
    # On the device, each new number of starts would compile the search for the best.
    best = _best(jax.tree.map(np.asarray, runs), np)
    return best if precision.to_numpy else jax.device_put(best)
