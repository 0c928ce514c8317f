"""`fit`: check a model, data and a start, and make a job of them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import _device, _precision, _settings
from ._arguments import explained
from ._bounds import read_fixed
from ._data import Discrete, discrete_types, refuse_misaligned
from ._fit_result import FitResult
from ._fitting import Fitting
from ._gaps import clean_predictor
from ._indices import call_with_indices, with_most_floats
from ._loop import Solution
from ._losses import check_loss
from ._methods.lm import LevenbergMarquardt
from ._observations import Observations, shaped_like_y
from ._params import Parameters, is_integer, is_parameter
from ._precision import Precision
from ._predictors import Model, explained_tuple, read_predictors
from ._pytree import PyTree, is_array, is_traced, split
from ._settings import Options
from ._snapshot import reuse
from ._status import Status
from ._trace import Traced, restore, run_traced, shape_of, trace
from .prox import Prox


class FitOptions(NamedTuple):
    sigma: Any
    absolute_sigma: bool
    loss: str
    loss_scale: Any
    solver: Options

    @property
    def known_noise(self) -> bool:
        return bool(self.absolute_sigma) or self.loss == "poisson"


def fit(
    model: Callable[[PyTree, PyTree], Any],
    x: PyTree,
    y: Any,
    p0: PyTree,
    *,
    sigma: Any = None,
    absolute_sigma: bool = False,
    loss: str = "linear",
    loss_scale: Any = 1.0,
    method: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    prox: Prox | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
    progress: bool | None = False,
    callback: Callable[[FitResult], Any] | None = None,
    dtype: Any = None,
) -> FitResult:
    """Fit `model(params, x)` to `y` by minimising χ² = Σ ((model − y) / sigma)², with error bars.

    The covariance is (JᵀJ)⁻¹ for the Jacobian J of the weighted residuals, times χ² / dof unless
    `absolute_sigma` is set. NaN and masked entries of `y`, `sigma` and `x` are left out.

    Args:
        model: A JAX-traceable function that returns an array shaped like `y`.
        x: The predictors: an array, any pytree of them, or a DataFrame.
        y: The data, real or complex, of any shape.
        p0: The start, as any pytree, or a traceable `guess(x, y)` that returns one. A guess sees
            missing entries as NaN.
        sigma: Standard deviations that broadcast against `y`, or the covariance matrix of 1-D data.
        absolute_sigma: Whether `sigma` is the true noise, and not only relative weights.
        loss: A loss of `least_squares`, or "poisson" for maximum likelihood on counts.
        loss_scale: The weighted residual beyond which a robust loss discounts a point.

    The other options are those of `least_squares`.

    >>> import jax.numpy as jnp, jaxgd
    >>> decay = lambda p, t: p["height"] * jnp.exp(-p["rate"] * t)
    >>> f = jaxgd.fit(decay, [0, 1, 2, 3], [10.1, 6.0, 3.7, 2.2], {"height": 1, "rate": 1})
    >>> print(f"{f.params['rate']:.3f} ± {f.stderr['rate']:.3f}")
    0.508 ± 0.006
    """
    refuse_misaligned(x=x, y=y, sigma=sigma)
    solver = Options(method, bounds, fixed, prox, tol, max_steps, history)
    options = FitOptions(sigma, absolute_sigma, loss, loss_scale, solver)
    precision, job, (start, predictor) = _precision.prepare(
        lambda precision: build_job(model, x, y, p0, options, precision),
        (p0, x, y, sigma),
        (),
        dtype,
    )

    def present(solution: Solution) -> FitResult:
        return as_fit_result(
            precision.deliver(solution),
            start.join,
            predictor,
            job.settings.method.name,
            options.known_noise,
        )

    with precision.scope():
        result = present(_settings.run(job, progress, callback, present))
        if job.unfilled and not is_traced(job) and int(result.status) == Status.BAD_INPUT:
            raise ValueError(
                "x has gaps, and the model's other rows depend on them, as with a difference, a "
                "mean or an ODE. Drop those rows, or fill in x there and set y to NaN."
            )
        _settings.explain_start(job, result, "model", job.data.y.shape)
    _settings.warn_if_failed(result, max_steps)
    return result


def build_job(
    model: Callable[..., Any],
    x: PyTree,
    y: Any,
    p0: PyTree,
    options: FitOptions,
    precision: Precision,
    given: Discrete = (),
) -> tuple[Fitting, tuple[Parameters, Model]]:
    """`given` has the `discrete_types` of x, if it has already lost them."""
    check_loss(options.loss, options.loss_scale, extra=("poisson",))
    data = Observations.read(y, options.sigma, precision, options.loss == "poisson")
    raw, join_x = read_predictors(x, precision)
    given = tuple(None if a.dtype == bool else to for a, to in zip(raw, given or discrete_types(x)))
    if is_guess(p0):
        p0 = _detached(_guess(p0, raw, given, join_x, data, precision), options.solver.fixed)
    start = Parameters(p0, "p0", precision)
    start.require_finite()

    def trace_model(types: Discrete) -> Traced:
        def call(leaves: list[Array], x: list[Array]) -> Array:
            return call_with_indices(
                lambda x: shaped_like_y(model(start.join(leaves), join_x(x)), data.y), x, types
            )

        return trace(call, start.leaves, raw)

    with explained("model", model), explained_tuple(x), _device.exact_products():
        shapes = start.join(_shapes(start.leaves)), join_x(_shapes(raw)), shape_of(data.y)
        reads = model, shapes, given
        traced, types = reuse(lambda: with_most_floats(trace_model, given), *reads)

    cleaned, gaps, infinities = [], np.False_, np.False_
    read, unfilled = traced.program.read[-len(raw) :], {}
    for i, (leaf, is_read) in enumerate(zip(raw, read)):
        if is_read and leaf.dtype != bool:
            leaf, missing, infinite = clean_predictor(leaf, data.y.shape)
            gaps, infinities = gaps | missing, infinities | infinite
        if leaf is not raw[i] and leaf.size <= traced.program.largest_mixed:
            unfilled[i] = raw[i]
        cleaned.append(leaf)
    data = dataclasses.replace(data, x_missing=gaps, x_infinite=infinities)
    data.require_usable()

    scale = _settings.loss_scale(options.loss, options.loss_scale, start)
    job = _settings.configure(
        lambda s: Fitting(
            s, traced, cleaned, unfilled, data, scale, options.loss, options.known_noise
        ),
        start,
        options.solver,
        residuals=data.y.size,
    )
    _require_enough_points(job)
    settings = job.settings
    if isinstance(settings.method, LevenbergMarquardt) and settings.tol is None:
        method = dataclasses.replace(settings.method, takes_last_step=not settings.history)
        job = dataclasses.replace(job, settings=dataclasses.replace(settings, method=method))
    return job, (start, Model.of(model, traced.program, start.tree, join_x(raw), data.y, types))


def _require_enough_points(job: Fitting) -> None:
    layout, limits = job.settings.layout, job.settings.limits
    if is_traced((job.data, limits)):
        return
    points = np.count_nonzero(~job.data.missing(np)) * (2 if job.data.y.dtype.kind == "c" else 1)
    free = layout.size if limits is None else limits.count_free(layout)
    if points < free or not points:
        raise ValueError(f"y has too few points: {points} usable for {free} free parameters")


def is_guess(p0: Any) -> bool:
    """A model that is itself the parameters is callable too, but is not a leaf."""
    return callable(p0) and not any(map(is_array, jax.tree.leaves(p0)))


def _shapes(arrays: list[Any]) -> list[Any]:
    return list(map(shape_of, arrays))


def _guess(
    guess: Callable[..., PyTree],
    x: list[Any],
    given: Discrete,
    join_x: Callable[..., PyTree],
    data: Observations,
    precision: Precision,
) -> PyTree:
    def trace_guess(types: Discrete) -> Traced:
        def call(x: list[Array], data: Observations) -> PyTree:
            y = jnp.where(data.missing(), jnp.nan, data.y)
            start = guess(join_x([a.astype(to) if to else a for a, to in zip(x, types)]), y)
            # An integer such as `jnp.argmax(y)` is a start here, not a setting to leave alone.
            start = jax.tree.map(
                lambda a: precision.cast(a) if is_traced(a) and is_integer(a) else a, start
            )
            return Parameters(start, "p0", precision).tree

        return trace(call, x, data)

    with explained("the guess in p0", guess):
        reads = guess, join_x(_shapes(x)), jax.tree.map(shape_of, data), given, precision
        traced, _ = reuse(lambda: with_most_floats(trace_guess, given), *reads)
    return restore(run_traced(traced, x, data))


def _detached(start: PyTree, fixed: Any) -> PyTree:
    """A guess moves the fit only where it is `fixed`, and its own derivative is often NaN."""
    if not is_traced(start):
        return start
    leaves, join = split(start, is_parameter)
    matters = [is_traced(mask) or np.any(np.asarray(mask)) for mask in read_fixed(fixed, start)]
    return join([a if m else jax.lax.stop_gradient(a) for a, m in zip(leaves, matters)])


def as_fit_result(
    solution: Solution, join: Callable[..., PyTree], model: Model, method: str, known_noise: bool
) -> FitResult:
    report = solution.report
    return FitResult(
        params=join(solution.x),
        # An integer array in the start is not fitted, so it has the error of a fixed one.
        stderr=jax.tree.map(lambda a: 0 * a if is_integer(a) else a, join(report.stderr)),
        cov_root=report.root,
        chi2=report.chi2,
        dof=report.dof,
        at_bound=join(report.at_bound),
        success=solution.success,
        status=solution.status,
        nit=solution.nit,
        nfev=solution.nfev,
        history=_settings.as_history(solution, join),
        oscillation=solution.oscillation,
        method=method,
        model=model,
        known_noise=known_noise,
    )
