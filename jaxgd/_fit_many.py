"""`fit_many`: one model fitted to many data sets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from . import _precision, _settings
from ._batch import ROW, fill, row_shape, run_rows
from ._data import (
    Discrete,
    as_array,
    discrete_type,
    discrete_types,
    is_data,
    is_pandas,
    refuse_misaligned,
)
from ._fit import FitOptions, as_fit_result, build_job
from ._fit_result import FitResult
from ._loop import Solution
from ._params import broadcasts_to
from ._precision import Precision
from ._predictors import each, is_each
from ._pytree import PyTree, is_array, is_traced, split
from ._settings import Options
from ._snapshot import reuse
from ._solve import solve
from ._trace import Traced, trace


def fit_many(
    model: Callable[[PyTree, PyTree], Any],
    x: PyTree,
    y: Any,
    p0: PyTree,
    *,
    batch_dims: int = 1,
    sigma: Any = None,
    absolute_sigma: bool = False,
    loss: str = "linear",
    loss_scale: Any = 1.0,
    method: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    prox: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool = False,
    progress: bool | None = None,
    dtype: Any = None,
) -> FitResult:
    """`fit` each of the data sets along the first `batch_dims` axes of `y`, on every core.

    Every other argument is shared unless it is wrapped in `each`, except `sigma`, which broadcasts
    against `y`. Each data set gets the answer that it would get alone, and where `fit` would raise
    for its data, a status. `y` may be memory-mapped. The other options are those of `fit`.

    >>> import numpy as np, jaxgd
    >>> x = np.arange(5.0)
    >>> y = np.outer([1.0, 2.0, 3.0], x)
    >>> f = jaxgd.fit_many(lambda p, x: p["slope"] * x, x, y, {"slope": 0})
    >>> print(f.params["slope"].round(6), f.message)
    [1. 2. 3.] 3 converged
    """
    batch_dims = _settings.whole_number(batch_dims, "batch_dims", least=1)
    named = {"sigma": sigma, "x": x, "p0": p0, "bounds": bounds, "fixed": fixed}
    named |= {"loss_scale": loss_scale, "tol": tol}
    y = y.value if isinstance(y, each) else y
    _refuse_misaligned(y, named)
    y = _lazy_array(y, "y")
    if y.ndim <= batch_dims:
        raise ValueError(
            f"y has shape {y.shape}, which leaves no axis of data after batch_dims={batch_dims}"
        )
    shape = y.shape[:batch_dims]
    named |= {"sigma": _read_sigma(sigma, y.shape, batch_dims), "y": each(y)}
    arrays: list[tuple[str, Any]] = []
    shared = {name: _extract(named[name], name, shape, arrays) for name in sorted(named)}
    given = _discrete_types(x)

    def build(precision: Precision) -> tuple[Traced, Any]:
        extras = []

        def one(rows: list[Array]) -> tuple[Solution, list[Array]]:
            own = fill(shared, rows)
            solver = Options(
                method, own["bounds"], own["fixed"], prox, own["tol"], max_steps, history
            )
            options = FitOptions(own["sigma"], absolute_sigma, loss, own["loss_scale"], solver)
            job, (start, predictor) = build_job(
                model, own["x"], own["y"], own["p0"], options, precision, given
            )
            # A flag in the start is not fitted, but may differ between the data sets.
            flags, with_flags = split(start.join([ROW] * len(start.leaves)), is_traced)
            extras.append((with_flags, predictor, job.settings.method.name, options.known_noise))
            return solve(job)._replace(grad=[], at_bound=None, fixed=None), flags

        _precision.refuse_wrapping([a for name, a in arrays if name == "x"], "x")
        shapes = [row_shape(a, batch_dims, precision, _is_float(name, a)) for name, a in arrays]
        choices = method, prox, max_steps, history, absolute_sigma, loss, precision, given
        return reuse(lambda: (trace(one, shapes), extras[-1]), model, shared, shapes, *choices)

    precision, traced, (with_flags, predictor, *rest) = _precision.prepare(
        build, (p0, x, y, sigma), (), dtype
    )
    solution, flags = run_rows(traced, [a for _, a in arrays], batch_dims, precision, progress)
    join = functools.partial(fill, with_flags(flags))
    result = as_fit_result(solution, join, predictor._replace(function=model), *rest)
    _settings.warn_if_failed(result, max_steps)
    return result


def _refuse_misaligned(y: Any, named: dict[str, PyTree]) -> None:
    """What `each` marks runs down the rows of `y`, and a shared `x` or `sigma` across them."""

    def parts(name: str, marked: bool) -> tuple[Any, ...]:
        nodes = jax.tree.leaves(named[name], lambda node: is_each(node) or is_data(node))
        is_full = name == "sigma" and np.ndim(named[name]) == 2
        return tuple(node for node in nodes if (is_full or is_each(node)) == marked)

    def columns(tree: PyTree) -> tuple[Any, ...]:
        leaves = jax.tree.leaves(tree, is_data)
        return tuple(a.iloc[:0].T for a in leaves if is_pandas(a) and a.ndim == 2)

    refuse_misaligned(y=y, **{name: parts(name, True) for name in named})
    across = {name: (columns(parts(name, True)), parts(name, False)) for name in ("x", "sigma")}
    refuse_misaligned(y=columns(y), **across)


def _discrete_types(x: PyTree) -> Discrete:
    """A frame under `each` is one array, where any other is a table of columns."""

    def outline(leaf: Any) -> Any:
        return np.empty(0, discrete_type(leaf)) if is_data(leaf) else leaf

    def visit(node: Any) -> Any:
        return jax.tree.map(outline, node.value, is_leaf=is_data) if is_each(node) else node

    return discrete_types(jax.tree.map(visit, x, is_leaf=lambda a: is_each(a) or is_data(a)))


def _is_float(name: str, array: Any) -> bool:
    """Whether a data set's part of this argument is read as floats, as NaN for a gap must be."""
    return np.ma.is_masked(array) or not (name in ("x", "fixed") or array.dtype == bool)


def _lazy_array(value: Any, name: str) -> Any:
    """As `as_array`, but masked and byte-swapped arrays are converted later, a chunk at a time."""
    return value if is_array(value) and value.dtype.kind in "biufc" else as_array(value, name)


def _read_sigma(sigma: Any, shape: tuple[int, ...], batch_dims: int) -> Any:
    if sigma is None or isinstance(sigma, each):
        return sigma
    sigma = _lazy_array(sigma, "sigma")
    if not broadcasts_to(sigma.shape, shape):
        raise ValueError(
            f"sigma has shape {sigma.shape}, which does not broadcast against y's {shape}. "
            "For one value per data set, pass jaxgd.each(sigma)."
        )
    if sigma.ndim <= len(shape) - batch_dims:
        return sigma
    sigma = sigma.reshape((1,) * (len(shape) - sigma.ndim) + sigma.shape)
    full = shape[:batch_dims] + sigma.shape[batch_dims:]
    if sigma.shape != full:
        sigma = as_array(sigma, "sigma")
        sigma = sigma.__array_namespace__().broadcast_to(sigma, full)
    return each(sigma)


def _extract(
    tree: PyTree, name: str, shape: tuple[int, ...], arrays: list[tuple[str, Any]]
) -> PyTree:
    """Move what `each` marks into `arrays`, and leave markers in its place."""

    def move(leaf: Any) -> Any:
        if not is_data(leaf) and not np.isscalar(leaf):
            return leaf
        array = _lazy_array(leaf, name)
        if array.shape[: len(shape)] != shape:
            raise ValueError(
                f"{name}: each(...) holds shape {array.shape}, "
                f"which does not begin with the batch shape {shape}. "
                "If that is one data set's part of a list, pass each(np.stack(...))."
            )
        arrays.append((name, array))
        return ROW

    def visit(node: Any) -> Any:
        if not isinstance(node, each):
            return node
        is_table = (
            is_pandas(node.value)
            and node.value.ndim == 2
            and all(isinstance(c, str) for c in node.value.columns)
        )
        value = (
            {c: node.value[c] for c in node.value.columns}
            if is_table and name != "x"
            else node.value
        )
        return jax.tree.map(move, value, is_leaf=is_data)

    return jax.tree.map(visit, tree, is_leaf=is_each)
