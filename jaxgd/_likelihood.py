"""`covariance`: error bars for a maximum-likelihood estimate."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import _covariance, _precision
from ._constraint import Constraint
from ._limits import require_memory
from ._linalg import dot, norm
from ._minimize import trace_objective
from ._objective import Objective, Traits
from ._params import Layout, Parameters, is_parameter, names
from ._precision import Precision
from ._pytree import PyTree, record, static
from ._result import Result
from ._settings import trace_prox
from ._task import TracedProx
from ._trace import Traced
from .prox import Prox


@record
class Covariance:
    """`stderr` is shaped like the parameters, and `cov` is in the order of `names`."""

    stderr: PyTree
    cov: Any
    names: tuple[str, ...] = static()


def covariance(
    fun: Callable[..., Any],
    r: Result,
    args: Any = (),
    *,
    prox: Prox | None = None,
    dtype: Any = None,
) -> Covariance:
    """The covariance (∇²fun)⁻¹ at `r.x`, where `fun(x, *args)` is a negative log-likelihood.

    As in `fit`, `stderr` is inf for a parameter that the likelihood does not determine, 0 for one
    that was fixed, and NaN for one on a bound or if the run failed. It is NaN too if a penalty held
    `r.x` over one standard error from the minimum. If `r` was found under a projection other than
    a box, pass that as `prox`, and the errors are those of the likelihood on its set.

    >>> import jax.numpy as jnp, numpy as np, jaxgd
    >>> counts = np.array([3, 5, 4, 4])
    >>> nll = lambda rate: jnp.sum(rate - counts * jnp.log(rate))
    >>> r = jaxgd.minimize(nll, 1.0)
    >>> print(f"{r.x:.2f} ± {jaxgd.covariance(nll, r).stderr:.2f}")
    4.00 ± 1.00
    """
    if not isinstance(r, Result):
        raise TypeError(f"r must be the Result of a minimisation, not {type(r).__name__}")
    if jnp.ndim(r.status):
        raise ValueError("r is a batch of results: call covariance inside the mapped function")
    if isinstance(prox, Prox) and not (r.constrained and prox.is_projection):
        prox = None  # a box's walls are in `r.at_bound`
    if r.constrained and prox is None:
        raise ValueError("r was found under a projection, which shapes its errors: pass it as prox")

    def build(precision: Precision) -> tuple[Any, Parameters]:
        point = Parameters(r.x, "r.x", precision)
        n, itemsize = point.layout.size, point.layout.dtype.itemsize
        require_memory(4 * n * n * itemsize, f"r: the covariance of {n:,} variables", "Fit fewer.")
        traced = trace_objective(fun, point, args, precision, r.aux is not None, is_scalar=True)
        return (*traced, trace_prox(prox, point, limited=False)), point

    precision, (traced, arrays, traced_prox), point = _precision.prepare(build, r.x, args, dtype)
    with precision.scope():
        stderr, cov = precision.deliver(
            _errors(
                traced,
                arrays,
                traced_prox,
                point.leaves,
                _of_parameters(r.grad, point),
                [_of_parameters(tree, point) for tree in (r.fixed, r.at_bound)],
                r.success,
                point.layout,
            )
        )
    return Covariance(point.join(stderr), cov, names(point.tree))


def _of_parameters(tree: PyTree, point: Parameters) -> list[Any]:
    if tree is None:
        return [False] * len(point.leaves)
    return [
        entry
        for entry, leaf in zip(jax.tree.leaves(tree), jax.tree.leaves(point.tree))
        if is_parameter(leaf)
    ]


@functools.partial(jax.jit, static_argnames="layout")
def _errors(
    fun: Traced,
    args: list[Any],
    prox: TracedProx | None,
    leaves: list[Array],
    grad: list[Array],
    constrained: Any,
    success: Array,
    layout: Layout,
) -> tuple[list[Array], Array]:
    x = layout.flatten(leaves)
    objective = Objective(
        lambda x: fun(layout.unflatten(x), args)[0].astype(x.dtype), Traits.of(fun, layout)
    )
    fixed, at_bound = (layout.flatten(masks) != 0 for masks in constrained)
    slope = layout.flatten(grad)
    if prox:
        constraint = Constraint.at(
            lambda x: prox(layout, x, 0.0), x, slope, objective.hessian_times(x)
        )
        at_bound = constraint.walls
        stderr, root = _covariance.from_constrained_likelihood(objective, x, constraint)
    else:
        stderr, root = _covariance.from_likelihood(objective, x, ~(fixed | at_bound))
    free = ~(fixed | at_bound)
    # Under a penalty the gradient need not vanish, and the Hessian then says little about errors.
    is_minimum = norm(dot(jnp.where(free, slope, 0), root)) < 1
    stderr = jnp.where(at_bound | ~(success & is_minimum), jnp.nan, jnp.where(fixed, 0, stderr))
    return layout.unflatten(stderr), _covariance.matrix(stderr, root * free[:, None])
