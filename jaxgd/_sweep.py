"""`sweep_learning_rate`: gradient descent at many rates, in one batch."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _precision
from ._data import as_array
from ._linalg import dot, length
from ._loop import Solution
from ._methods.gd import GD
from ._methods.line_search import first_rate
from ._minimize import Minimisation, as_result, build_job
from ._objective import Point
from ._params import Parameters
from ._precision import Precision
from ._pytree import PyTree, is_traced, record
from ._result import History, Result
from ._settings import Options, whole_number
from ._solve import solve
from ._status import OSCILLATING, Status
from ._trace import run_traced, trace

VERDICTS = np.array(["crawls", "converges", "oscillates", "diverges"])


@record
class Sweep:
    """`runs` holds a `Result`, with its history, for each of `rates`.

    `best` is the rate that converged in the fewest steps or, if none did, that ended lowest.
    A leap onto a plateau, above where other rates get to, does not count. It is NaN if every
    rate ends above the start.
    """

    best: Any
    rates: Any
    runs: Result

    @property
    def verdicts(self) -> np.ndarray:
        """For each rate: "crawls", "converges", "oscillates" or "diverges"."""
        runs = jax.tree.map(np.asarray, self.runs)
        values = runs.history.fun
        start, latest = values[..., 0], values[..., -4:].max(axis=-1)
        grows = (latest > start) & (
            latest > 2 * np.abs(values[..., : values.shape[-1] // 2 + 1]).max(axis=-1)
        )
        failed = np.isin(runs.status, [Status.DIVERGED, Status.NON_FINITE]) | grows
        unsteady = (runs.oscillation > OSCILLATING) | (
            np.mean(np.diff(values) > 0, axis=-1) > OSCILLATING
        )
        return VERDICTS[np.select([runs.success, failed, unsteady], [1, 3, 2], 0)]

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.rates) != 1:
            return "Sweep(...)"
        rates, verdicts = np.asarray(self.rates), self.verdicts
        chosen = [(verdict, rates[verdicts == verdict]) for verdict in VERDICTS]
        lines = [
            f"  {v:<10} {r.min():.3g} to {r.max():.3g} ({len(r)} rates)"
            for v, r in chosen
            if len(r)
        ]
        verdict = f"the best learning rate is {self.best:.3g}"
        return "\n".join([f"Sweep: {verdict if self.best > 0 else 'no rate descends'}", *lines])


def sweep_learning_rate(
    fun: Callable[..., Any],
    x0: PyTree,
    args: Any = (),
    *,
    rates: Any = None,
    steps: int = 100,
    momentum: Any = 0.0,
    bounds: Any = None,
    fixed: Any = None,
    has_aux: bool = False,
    tol: Any = None,
    dtype: Any = None,
) -> Sweep:
    """Run `steps` of x ← x − rate·∇fun(x) at each rate, and say how each one fares.

    By default there are 49 rates, from 10⁻⁴ to 10² times the inverse curvature, which is taken
    between the start and where the slope has halved.

    >>> import jaxgd
    >>> s = jaxgd.sweep_learning_rate(lambda x: (x - 1) ** 2, 0.0, rates=[1e-3, 0.4, 1.0, 2.0])
    >>> print(s.best, s.verdicts)
    0.4 ['crawls' 'converges' 'oscillates' 'diverges']
    """
    steps = whole_number(steps, "steps", 1)

    def build(precision: Precision) -> tuple[Any, Parameters]:
        start = Parameters(x0, "x0", precision)
        start.require_finite()

        def job(rate: Any) -> Minimisation:
            options = Options(GD(rate, momentum), bounds, fixed, None, tol, steps, history=True)
            return build_job(fun, start, args, options, precision, has_aux)

        def sweep(given: Array | None) -> tuple[Array, Array, Solution]:
            tried = _default_rates(job(1.0)) if given is None else given
            runs = jax.vmap(lambda rate: solve(job(rate)))(tried)
            return _best(tried, runs), tried, runs

        given = None if rates is None else as_array(rates, "rates").astype(start.layout.dtype)
        if given is not None and (
            given.ndim != 1 or not given.size or not (is_traced(given) or np.all(given > 0))
        ):
            raise ValueError("rates must be a sequence of positive numbers")
        return (trace(sweep, given), given), start

    precision, work, start = _precision.prepare(build, x0, args, dtype)
    with precision.scope():
        best, tried, runs = precision.deliver(run_traced(*work))
    return Sweep(best, tried, as_result(runs, start.join, "gradient descent"))


def _best(rates: Array, runs: Solution) -> Array:
    history = cast(History, runs.history)
    value, slope = jnp.where(jnp.isfinite(runs.fun), runs.fun, jnp.inf), history.grad_norm[:, -1]
    # A large rate may leap onto a plateau, where the gradient vanishes at once.
    has_leapt = jnp.any(history.grad_norm[:, 1:] < 1e-6 * history.grad_norm[:, :-1], axis=1)
    is_beaten = value - value.min() > 1e-3 * (history.fun[0, 0] - value.min())
    counts = runs.success & ~(has_leapt & is_beaten)
    # Runs that are only near enough when the steps run out all tie.
    nit = jnp.where(counts, runs.nit, len(history.fun[0]))
    by_steps = jnp.argmin(jnp.where(nit == nit.min(), slope, jnp.inf))
    lowest = jnp.where(value.min() <= history.fun[0, 0], rates[jnp.argmin(value)], jnp.nan)
    return jnp.where(counts.any(), rates[by_steps], lowest)


def _default_rates(job: Minimisation) -> Array:
    task = job.task()
    here = task.complete(task.objective.evaluate(task.start))
    rate, grad = first_rate(task, here), task.free(here, here.grad)

    def look(rate: Array) -> tuple[Array, Point]:
        return rate, task.complete(task.objective.evaluate(task.feasible(here.x - rate * grad)))

    def is_as_steep(trial: tuple[Array, Point]) -> Array:
        way = grad / length(grad)
        slope = dot(task.free(trial[1], trial[1].grad), way)
        return (slope > dot(grad, way) / 2) & (trial[0] < 1e9 * rate)

    # On a straight slope, as a robust loss has far out, the curvature lies further on.
    _, near = lax.while_loop(is_as_steep, lambda trial: look(2 * trial[0]), look(rate / 10))
    inverse_curvature = length(near.x - here.x) / length(near.grad - here.grad)
    middle = jnp.where(
        (inverse_curvature > 0) & jnp.isfinite(inverse_curvature), inverse_curvature, rate
    )
    return middle * np.logspace(-4, 2, 49, dtype=here.x.dtype)
