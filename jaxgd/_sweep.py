"""`sweep_learning_rate`: gradient descent at many rates, in one batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import _precision
from ._data import as_array
from ._linalg import length
from ._loop import Solution
from ._methods.gd import GD
from ._methods.line_search import first_rate
from ._minimize import Minimisation, as_result, build_job
from ._params import Parameters
from ._precision import Precision
from ._pytree import PyTree, is_traced, record
from ._result import Result
from ._settings import Options, whole_number
from ._solve import solve
from ._status import OSCILLATING, Status
from ._trace import run_traced, trace

VERDICTS = np.array(["crawls", "converges", "oscillates", "diverges"])


@record
class Sweep:
    """`runs` holds a `Result`, with its history, for each of `rates`.

    `best` is the rate that converged in the fewest steps or, if none did, that ended lowest.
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
        return "\n".join([f"Sweep: the best learning rate is {self.best:.3g}", *lines])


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

    By default there are 49 rates, from 10⁻⁴ to 10² times the inverse curvature near the start.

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
            by_value = jnp.argmin(jnp.where(jnp.isfinite(runs.fun), runs.fun, jnp.inf))
            # Runs that are only near enough when the steps run out all tie.
            nit = jnp.where(runs.success, runs.nit, steps + 1)
            slope = runs.history.grad_norm[:, -1]  # type: ignore[union-attr]
            by_steps = jnp.argmin(jnp.where(nit == jnp.min(nit), slope, jnp.inf))
            return tried[jnp.where(jnp.any(runs.success), by_steps, by_value)], tried, runs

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


def _default_rates(job: Minimisation) -> Array:
    task = job.task()
    here = task.complete(task.objective.evaluate(task.start))
    rate = first_rate(task, here)
    near = task.complete(task.objective.evaluate(task.feasible(here.x - rate / 10 * here.grad)))
    inverse_curvature = length(near.x - here.x) / length(near.grad - here.grad)
    middle = jnp.where(
        (inverse_curvature > 0) & jnp.isfinite(inverse_curvature), inverse_curvature, rate
    )
    return middle * np.logspace(-4, 2, 49, dtype=here.x.dtype)
