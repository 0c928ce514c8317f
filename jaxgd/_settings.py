"""Check the options that every solve shares, and run a finished job."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from ._bounds import read_limits
from ._limits import require_history_memory
from ._loop import Solution
from ._losses import ROBUST
from ._methods.choose import choose_method
from ._objective import Squares
from ._params import Parameters
from ._pytree import PyTree, is_traced
from ._result import History
from ._slices import solve_in_slices
from ._solve import solve, solve_now, solve_unoptimised
from ._status import ConvergenceWarning, Status
from ._task import Job, Settings, TracedProx
from ._trace import Traced, trace
from .prox import Prox

# Roughly the arithmetic of a few seconds. A solve that might take more stays open to Ctrl-C.
_UNINTERRUPTED_WORK = 1e9
# With less in a step, optimising the code takes longer than it would save in thousands of solves.
_BRIEF_WORK = 3000


class Options(NamedTuple):
    method: Any = None
    bounds: Any = None
    fixed: Any = None
    prox: Prox | None = None
    tol: Any = None
    max_steps: Any = None
    history: bool = False


def configure[J: Job](
    make_job: Callable[[Settings], J], start: Parameters, options: Options, residuals: int = 0
) -> J:
    """Check the options and build the job. `residuals` is their number, or 0 for a scalar."""
    tol, dtype = options.tol, start.layout.dtype
    if tol is not None:
        if not is_traced(tol) and not (np.ndim(tol) == 0 and np.isreal(tol) and tol >= 0):
            raise ValueError(f"tol must be None or a number that is not negative, not {tol!r}")
        tol = tol.astype(dtype) if is_traced(tol) else np.asarray(tol, dtype)
    pairs = not residuals
    if isinstance(options.prox, Prox) and options.prox.bounds and options.bounds is None:
        options, pairs = options._replace(bounds=options.prox.bounds, prox=None), False
    limits = read_limits(options.bounds, options.fixed, start, pairs)
    prox = trace_prox(options.prox, start, limits is not None)
    settings = Settings(
        np.True_, start.leaves, limits, prox, None, tol, np.int32(0), start.layout, 0
    )
    method = choose_method(options.method, start, options.prox, residuals, make_job(settings))

    steps = method.default_max_steps if options.max_steps is None else options.max_steps
    if is_traced(steps):
        if options.history:
            raise TypeError("history=True needs a max_steps that is not traced")
    else:
        steps = np.int32(min(whole_number(steps, "max_steps", least=0), 2**31 - 2))
    history = int(steps) + 1 if options.history else 0
    require_history_memory(history * (start.layout.size + 2) * dtype.itemsize)
    return make_job(dataclasses.replace(settings, method=method, max_steps=steps, history=history))


def loss_scale(loss: str | None, scale: Any, start: Parameters) -> Any:
    if loss not in ROBUST:
        return None
    return (
        scale.astype(start.layout.dtype)
        if is_traced(scale)
        else np.asarray(scale, start.layout.dtype)
    )


def whole_number(value: Any, name: str, least: int) -> int:
    is_real = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_real and value >= least and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def trace_prox(prox: Prox | None, start: Parameters, limited: bool) -> TracedProx | None:
    if prox is None:
        return None
    if not isinstance(prox, Prox):
        raise TypeError(f"prox must come from jaxgd.prox, as in jaxgd.prox.l1(0.1), not {prox!r}")
    if limited and not prox.is_separable:
        raise ValueError("bounds and fixed combine with the l1 and elastic_net prox, but no other")

    def on_leaves(fun: Callable[..., PyTree], *shapes: Any) -> Traced:
        def call(leaves: list[jax.Array], *steps: Any) -> list[jax.Array]:
            outputs = fun(start.structure.unflatten(leaves), *jax.tree.map(jnp.real, steps))
            return list(map(jnp.asarray, jax.tree.leaves(outputs)))

        return trace(call, start.leaves, *shapes)

    return TracedProx(
        on_leaves(prox.apply, start.leaves), on_leaves(prox.penalty), prox.is_projection
    )


def run(
    job: Job, progress: bool | None, callback: Any, present: Callable[[Solution], Any]
) -> Solution:
    """Solve the job. `present` makes the result that a `callback` sees."""
    if is_traced(job):
        if callback is not None:
            raise TypeError(
                "callback runs on the host, so it cannot be used under jit, vmap or grad"
            )
        return solve(job)
    settings = job.settings
    method, steps = settings.method, int(settings.max_steps)
    work = job.work + method.workspace(settings.layout.size, 0)
    is_brief = work * max(steps / method.default_max_steps, 1) < _BRIEF_WORK
    with jax.core.eval_context():  # a problem with no tracer in it is solved now, even inside jit
        if progress or callback or work * steps > _UNINTERRUPTED_WORK:
            return solve_in_slices(job, progress, callback and (lambda s: callback(present(s))))
        return solve_unoptimised(job) if is_brief else solve_now(job)


def as_history(solution: Solution, join: Callable[..., PyTree]) -> History | None:
    """The history in the user's tree, cut to its length where that is known."""
    history = solution.history
    if history is None:
        return None
    if not is_traced((history, solution.nit)) and not np.ndim(solution.nit):
        history = jax.tree.map(lambda entries: _head(entries, int(solution.nit) + 1), history)
    return History(join(history.x), history.fun, history.grad_norm)


def _head(entries: Any, count: int) -> Any:
    # On the host, because slicing on the device would compile for each new length.
    head = np.array(np.asarray(entries)[:count])
    return jax.device_put(head) if isinstance(entries, jax.Array) else head


def explain_start(job: Job, result: Any, name: str, shape: tuple[int, ...] | None = None) -> None:
    """Raise if a least-squares job could not start, and name the row at fault.

    For a fit, `shape` is that of the data, and a value that is not finite is an error too.
    """
    if is_traced(result.status) or int(result.status) != Status.NON_FINITE:
        return
    if result.nfev != 1 or is_traced(job):
        return
    task = job.task()
    squares = cast(Squares, task.objective)
    values, columns = squares.jacobian(task.start)
    rows = np.where(task.box.fixed[:, None], 0, columns) if task.box else np.asarray(columns)
    bad_values, bad_slopes = ~np.isfinite(np.asarray(values)), ~np.isfinite(rows).all(axis=0)
    too_large = np.abs(np.asarray(values)) > (np.finfo(values.dtype).max / len(values)) ** 0.5
    if (bad_values | too_large).any() and shape is None:
        return
    for bad, what, remedy in (
        (
            bad_values,
            f"{name} is not finite",
            "Choose a start, or bounds, where it is defined. Any index in x must count from 0, "
            "and be less than the length of what it indexes; make a missing one NaN, not -1.",
        ),
        (
            np.asarray(squares.loss.excludes(values)),
            f"{name} is negative, or 0 where y has counts,",
            "Poisson counts rule that out. Start a peak wider, or give it a background above 0.",
        ),
        (
            too_large,
            f"the square of a residual overflows {values.dtype}",
            "Start nearer, scale the data, or pass dtype='float64'.",
        ),
        (
            bad_slopes,
            f"the derivative of {name} is not finite",
            "If it takes a power, root or log of 0 there, leave the row out "
            "or move that 0 slightly, as in jnp.maximum(x, 1e-30).",
        ),
    ):
        if bad.any():
            shape = shape or bad.shape
            row = ", ".join(map(str, np.unravel_index(np.argmax(bad) % np.prod(shape), shape)))
            raise ValueError(f"{what} at the start, in row {row}. {remedy}")


def warn_if_failed(result: Any, max_steps: Any) -> None:
    """Call this straight from an entry point, so that the warning points at the user's line."""
    if is_traced(result.status) or not getattr(result.status, "is_fully_addressable", True):
        return
    status = np.asarray(result.status)  # a batch fails only if all of it does
    failed = (status != Status.CONVERGED) & ((status != Status.MAX_STEPS) | (max_steps is None))
    if failed.size and failed.all():
        warnings.warn(result.message, ConvergenceWarning, stacklevel=3)
