"""`minimize` and `least_squares`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import _device, _precision, _settings
from ._arguments import explained, read_args
from ._data import widened
from ._loop import Solution
from ._losses import Loss, Robust, check_loss
from ._objective import Objective, Point, Squares, Traits, as_real_vector
from ._params import Parameters
from ._precision import Precision
from ._pytree import PyTree, record, static
from ._result import Result
from ._settings import Options
from ._snapshot import reuse
from ._task import Settings, Task
from ._trace import Traced, restore, shape_of, trace
from .prox import Prox


@record
class Minimisation:
    settings: Settings
    fun: Traced
    """(leaves, args) -> (a value or a vector of residuals, aux)"""
    args: list[Any]
    loss_scale: Any
    loss: str | None = static()
    """None for a scalar objective."""

    @property
    def work(self) -> float:
        return self.fun.program.work * (self.settings.layout.size if self.loss else 1)

    @property
    def traits(self) -> Traits:
        return Traits.of(self.fun, self.settings.layout)

    def call(self, x: Array) -> tuple[Array, PyTree]:
        output, aux = self.fun(self.settings.layout.unflatten(x), self.args)
        return output.astype(x.dtype), aux

    def task(self) -> Task:
        def output(x: Array) -> Array:
            return self.call(x)[0]

        if self.loss is None:
            return Task.of(Objective(output, self.traits), self.settings)
        loss = Loss() if self.loss == "linear" else Robust(self.loss, self.loss_scale)
        return Task.of(Squares(output, loss, self.traits), self.settings)

    def report(self, task: Task, end: Point, status: Array) -> PyTree:
        return self.call(end.x)[1] if jax.tree.leaves(self.fun.outputs[1]) else self.fun.outputs[1]


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    args: Any = (),
    *,
    method: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    prox: Prox | None = None,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
    progress: bool | None = False,
    callback: Callable[[Result], Any] | None = None,
    dtype: Any = None,
) -> Result:
    """Find a local minimum of `fun(x, *args)`, starting from `x0`.

    It works eagerly and under `jit`, `vmap` and `grad`. A numerical failure is a status, never an
    exception, and an eager call that fails warns with `ConvergenceWarning`.

    Args:
        fun: A JAX-traceable function that returns a real scalar.
        x0: A number, a list of numbers, an array or any pytree, such as a model.
        args: Further arguments of `fun`.
        method: None (BFGS up to 100 variables, then L-BFGS; for a group lasso or a projection,
            accelerated proximal gradient), "gd", "bfgs", "lbfgs", "newton", one of the classes of
            those names, or an optax transformation.
        bounds: `(lower, upper)`, each a number, None or a tree like `x0`; or scipy's `Bounds` or
            `(lo, hi)` pairs. A start outside is moved in, and `fun` is never evaluated outside.
        fixed: Booleans shaped like `x0`, or a list of its keys. Those entries keep their start.
        prox: A penalty or a constraint from `jaxgd.prox`.
        has_aux: Whether `fun` returns `(value, aux)`.
        tol: A limit on the gradient's largest entry. None stops where a model of the curvature
            predicts no further gain, whatever the units. 0 runs every step.
        max_steps: A limit on accepted steps: by default 10,000 (Newton 5,000).
        history: Whether to keep every accepted point.
        progress: Whether an eager call shows a bar.
        callback: Gets the `Result` after each step of an eager call. A true return stops the run.
        dtype: float32 or float64, to override the precision that follows from the arrays.

    >>> import jaxgd
    >>> rosenbrock = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    >>> r = jaxgd.minimize(rosenbrock, [-1.2, 1])
    >>> print(r.success, r.x.round(6))
    True [1. 1.]
    """
    options = Options(method, bounds, fixed, prox, tol, max_steps, history)
    result = _solve_function(fun, x0, args, options, has_aux, progress, callback, dtype)
    _settings.warn_if_failed(result, max_steps)
    return result


def least_squares(
    residual: Callable[..., Any],
    x0: PyTree,
    args: Any = (),
    *,
    loss: str = "linear",
    loss_scale: Any = 1.0,
    method: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    prox: Prox | None = None,
    has_aux: bool = False,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
    progress: bool | None = False,
    callback: Callable[[Result], Any] | None = None,
    dtype: Any = None,
) -> Result:
    """Minimise ½ Σ s² ρ(r² / s²) over the entries r of `residual(x, *args)`, with s = `loss_scale`.

    The residuals are any pytree of arrays, in which a complex number counts as two entries.
    `loss` names ρ(z): "linear" is z, "huber" is z up to 1 and then 2√z − 1, "soft_l1" is
    2(√(1 + z) − 1), "cauchy" is log(1 + z) and "arctan" is arctan z. The default method is
    Levenberg-Marquardt ("lm", up to 2,000 steps). The other options are those of `minimize`.

    >>> import jaxgd
    >>> r = jaxgd.least_squares(lambda p: [p[0] + p[1] - 3, p[0] * p[1] - 2], [0, 5])
    >>> print(r.x.round(6))
    [1. 2.]
    """
    check_loss(loss, loss_scale)
    options = Options(method, bounds, fixed, prox, tol, max_steps, history)
    result = _solve_function(
        residual, x0, args, options, has_aux, progress, callback, dtype, loss, loss_scale
    )
    _settings.warn_if_failed(result, max_steps)
    return result


def _solve_function(
    fun: Callable[..., Any],
    x0: PyTree,
    args: Any,
    options: Options,
    has_aux: bool = False,
    progress: bool | None = False,
    callback: Callable[[Result], Any] | None = None,
    dtype: Any = None,
    loss: str | None = None,
    loss_scale: Any = 1.0,
) -> Result:
    def build(precision: Precision) -> tuple[Minimisation, Parameters]:
        start = Parameters(x0, "x0", precision)
        start.require_finite()
        return build_job(fun, start, args, options, precision, has_aux, loss, loss_scale), start

    precision, job, start = _precision.prepare(build, x0, args, dtype)

    def present(solution: Solution) -> Result:
        name = job.settings.method.name
        return as_result(precision.deliver(solution), start.join, name, job.settings.is_constrained)

    with precision.scope():
        result = present(_settings.run(job, progress, callback, present))
        if loss:
            _settings.explain_start(job, result, "residual")
        return result


def build_job(
    fun: Callable[..., Any],
    start: Parameters,
    args: Any,
    options: Options,
    precision: Precision,
    has_aux: bool,
    loss: str | None = None,
    loss_scale: Any = None,
) -> Minimisation:
    traced, arrays = trace_objective(fun, start, args, precision, has_aux, is_scalar=loss is None)
    scale = _settings.loss_scale(loss, loss_scale, start)
    residuals = traced.outputs[0].size if loss else 0
    return _settings.configure(
        lambda s: Minimisation(s, traced, arrays, scale, loss), start, options, residuals
    )


def trace_objective(
    fun: Callable[..., Any],
    start: Parameters,
    args: Any,
    precision: Precision,
    has_aux: bool,
    is_scalar: bool,
) -> tuple[Traced, list[Any]]:
    """Trace `fun` as (leaves, arrays) -> (value or residuals, aux), and return the arrays too."""
    name = "fun" if is_scalar else "residual"
    arrays, join_args = read_args(args, precision)
    join = start.join

    def call(leaves: list[Array], arrays: list[Any]) -> tuple[Array, PyTree]:
        output = fun(join(leaves), *join_args(widened(arrays)))
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(f"with has_aux=True, {name} must return a pair (value, aux)")
        output, aux = output if has_aux else (output, None)
        return (as_scalar(output, name) if is_scalar else as_residuals(output)), aux

    with explained(name, fun), _device.exact_products():
        shapes = jax.tree.map(shape_of, (start.leaves, arrays))
        reads = fun, join(shapes[0]), join_args(shapes[1]), has_aux, is_scalar
        return reuse(lambda: trace(call, *shapes), *reads), arrays


def as_scalar(value: Any, name: str) -> Array:
    if isinstance(value, tuple | list | dict | frozendict) or value is None:
        raise TypeError(
            f"{name} must return a scalar, not a {type(value).__name__}. "
            "If it returns (value, aux), pass has_aux=True."
        )
    if jnp.size(value) != 1:
        raise ValueError(
            f"{name} must return a scalar, not an array of shape {jnp.shape(value)}. "
            "Sum it, or use least_squares for residuals."
        )
    if jnp.iscomplexobj(value):
        raise TypeError(
            f"{name} must return a real scalar, not a complex one: take its .real or abs"
        )
    return jnp.reshape(value, ())


def as_residuals(tree: PyTree) -> Array:
    pieces = [as_real_vector(leaf) for leaf in jax.tree.leaves(tree)]
    if not sum(piece.size for piece in pieces):
        raise ValueError("residual returned no numbers")
    return jnp.concatenate(pieces)


def as_result(
    solution: Solution, join: Callable[..., PyTree], method: str, constrained: bool = False
) -> Result:
    return Result(
        x=join(solution.x),
        fun=solution.fun,
        grad=join(solution.grad),
        aux=restore(solution.report),
        success=solution.success,
        status=solution.status,
        nit=solution.nit,
        nfev=solution.nfev,
        history=_settings.as_history(solution, join),
        at_bound=solution.at_bound and join(solution.at_bound),
        fixed=solution.fixed and join(solution.fixed),
        oscillation=solution.oscillation,
        method=method,
        constrained=constrained,
    )
