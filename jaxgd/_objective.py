"""What the loop minimises, as a function of the flat vector: a scalar, or a sum over residuals."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from . import _asymptotes, _gram, _jaxpr, _kernel, _linalg, _powers, _products, _regression, _series
from ._bounds import Box
from ._columns import value_and_columns
from ._linalg import Factor, dot, each_row, norm, reciprocal
from ._linearity import Linearity, find_linear
from ._losses import Loss
from ._params import Layout
from ._trace import Traced

_CHOICES = {
    "abs",
    "clamp",
    "ge",
    "gt",
    "le",
    "lt",
    "max",
    "min",
    "reduce_max",
    "reduce_min",
    "sign",
}


class Traits(NamedTuple):
    """What a traced function's equations say about how to differentiate and judge it."""

    eps: float
    """The rounding error of the coarsest arithmetic between the parameters and the output."""
    forward_only: bool
    reverse_only: bool
    overrides_gradient: bool
    """Whether the gradient may differ from the slope of the value."""
    takes_roots: bool
    """Or powers or logarithms, whose slope at 0 can be infinite."""
    confines_nan: bool
    """Whether a NaN in the Jacobian is sure to stay in the columns of the parameters at fault."""
    speedups: tuple[_jaxpr.Rule, ...]
    """The rules that have a faster form for one of its operations."""
    picks: bool
    """Whether it indexes or multiplies by a matrix, so that its data may leave parameters out."""
    has_kinks: bool
    may_be_regression: bool
    find_linear: Callable[[], Linearity]

    @classmethod
    def of(cls, fun: Traced, layout: Layout) -> Traits:
        """`fun` takes the parameter leaves first."""
        first, jaxpr = len(fun.constants), fun.program.jaxpr
        sources = [first <= i < first + len(layout.shapes) for i in range(len(jaxpr.invars))]
        eqns = list(_jaxpr.downstream(jaxpr, sources))
        dtypes = {v.aval.dtype for eqn in eqns for v in eqn.outvars if _jaxpr.is_inexact(v.aval)}
        used = {eqn.primitive.name for eqn in eqns}
        takes_roots = bool(used & _asymptotes.ROOTS) or any(
            eqn.primitive.name == "log" for eqn in _jaxpr.equations(jaxpr)
        )
        nested = {eqn.primitive.name for eqn in eqns if any(jaxprs_in_params(eqn.params))}
        return cls(
            eps=max(float(jnp.finfo(dtype).eps) for dtype in {*dtypes, *layout.dtypes}),
            forward_only="while" in used and not used & {*_jaxpr.CUSTOM_RULES, "jaxgd_solve"},
            reverse_only="custom_vjp_call" in used,
            overrides_gradient=any(map(_jaxpr.overrides_gradient, eqns)),
            takes_roots=takes_roots,
            confines_nan=takes_roots and nested <= {"jit", "custom_jvp_call"},
            speedups=_speedups(eqns) if jax.default_backend() == "cpu" else (),
            picks=bool(used & {"gather", "dot_general"}),
            has_kinks=bool(used & _CHOICES) or _has_root_of_square(eqns),
            may_be_regression=_regression.may_be_regression(eqns),
            find_linear=functools.cache(lambda: find_linear(fun, layout)),
        )

    def tuned(self, fun: Callable[[Array], Any], *rules: _jaxpr.Rule) -> Callable[[Array], Any]:
        useful = [rule for rule in rules if rule in self.speedups]
        return _jaxpr.rewritten(fun, *useful) if useful else fun


def _has_root_of_square(eqns: list[JaxprEqn]) -> bool:
    squares = {id(e.outvars[0]) for e in eqns if e.primitive.name in ("integer_pow", "square")}
    return any(e.primitive.name == "sqrt" and id(e.invars[0]) in squares for e in eqns)


def _speedups(eqns: list[JaxprEqn]) -> tuple[_jaxpr.Rule, ...]:
    rules = _powers.faster, _series.faster, _products.faster, _gram.joined_apart
    return tuple(rule for rule in rules if any(map(rule, eqns)))


class Linearisation(NamedTuple):
    """The Gauss-Newton model at a point. `factor` is of the free columns, scaled to length 1."""

    length: Array
    """The square root of twice the objective, which neither overflows nor underflows."""
    norms: Array
    factor: Factor


class Point(NamedTuple):
    x: Array
    value: Array
    grad: Array
    model: Linearisation | None = None

    @property
    def linearised(self) -> Linearisation:
        """The `model` of a point that is known to have one."""
        return cast(Linearisation, self.model)


class Objective:
    def __init__(self, value: Callable[[Array], Array], traits: Traits) -> None:
        self.value = value
        self.traits = traits

    def evaluate(self, x: Array) -> Point:
        fun = self.traits.tuned(self.value, _powers.faster, _series.faster)
        if self.traits.forward_only:
            grad, value = jax.jacfwd(lambda x: (fun(x),) * 2, has_aux=True)(x)
            return Point(x, value, grad)
        return Point(x, *self.traits.tuned(jax.value_and_grad(fun), _products.faster)(x))

    def trial(self, x: Array) -> Point:
        """`evaluate` for a search, which does not differentiate the result."""
        return self.evaluate(x)

    def guess(self, x: Array) -> _regression.Guess | None:
        """The curvature along each variable, if the objective's form shows it."""
        return _regression.guess(self.value, x) if self.traits.may_be_regression else None

    def at_solution(self) -> Objective:
        """The form to differentiate once the minimum is found."""
        return self

    def hessian_times(self, x: Array) -> Callable[[Array], Array]:
        def grad(x: Array) -> Array:
            return self.evaluate(x).grad

        if self.traits.reverse_only:
            pull_back = jax.vjp(grad, x)[1]
            return lambda v: pull_back(v)[0]
        return jax.linearize(grad, x)[1]

    def hessian(self, x: Array) -> Array:
        return jax.vmap(self.hessian_times(x))(jnp.eye(len(x), dtype=x.dtype))


class Squares(Objective):
    def __init__(self, residual: Callable[[Array], Array], loss: Loss, traits: Traits) -> None:
        super().__init__(lambda x: loss.value(residual(x)), traits)
        self.residual = residual
        self.loss = loss

    def trial(self, x: Array) -> Point:
        """A NaN in a row that is left out spoils reverse mode, but not forward mode."""
        point = self.evaluate(x)
        if len(x) > _linalg.SMALL or self.traits.reverse_only or self.traits.forward_only:
            return point

        def mended(is_needed: Array) -> Array:
            forward = jax.jacfwd(self.value)(jnp.where(is_needed, x, 0))
            return jnp.where(jnp.isnan(point.grad), forward, point.grad)

        is_spoiled = jnp.isfinite(point.value) & jnp.isnan(_linalg.length(point.grad))
        return point._replace(grad=_kernel.rarely(is_spoiled, mended, point.grad))

    def at_solution(self) -> Squares:
        if not self.traits.takes_roots:
            return self
        residual = _jaxpr.rewritten(self.residual, _asymptotes.flat_at_limits)
        return Squares(residual, self.loss, self.traits)

    def jacobian(self, x: Array, compiled: bool = True) -> tuple[Array, list[Array] | Array]:
        """The residuals, and their derivative by each parameter."""
        if self.traits.reverse_only:
            return self.residual(x), jax.jacrev(self.residual)(x).T
        apart = compiled and len(x) <= _linalg.SMALL
        rules, takes_roots = self.traits.speedups if apart else (), self.traits.takes_roots
        fun = _jaxpr.rewritten(self.residual, *rules) if rules or takes_roots else self.residual
        return value_and_columns(fun, x, apart, takes_roots, self.traits.confines_nan)

    def linearise(
        self, x: Array, box: Box | None, careful: bool = False, unroll: Callable | None = None
    ) -> Point:
        """Evaluate, with a Gauss-Newton model. `careful` is slower and can be differentiated."""
        raw, columns = self.jacobian(x)
        weight, residual = self.loss.reweigh(raw)
        rows = _weighted_rows(columns, weight, residual, box and box.fixed)
        n, eps = len(x), self.traits.eps

        def by_qr(rows: Array) -> Point:
            if self.traits.confines_nan:
                rows = rows.at[:n].set(_asymptotes.mended_columns(rows[:n]))
            norms = each_row(norm, rows)
            rows = rows * reciprocal(norms)[:, None]
            slope = dot(rows, rows[n])[:n]
            used = jnp.append(_free(box, x, slope), True)
            factor = _linalg.qr(jnp.where(used[:, None], rows, 0), eps)
            factor = factor._replace(qtr=factor.qtr * norms[n])
            model = Linearisation(self.loss.length(raw, norms[n]), norms[:n], factor)
            return Point(x, self.loss.value(raw), slope * norms[n] * norms[:n], model)

        if careful:
            return by_qr(_linalg.stack(rows))

        gram, rows, extra = _gram.gram(rows, [] if weight is None else [raw])
        raw = extra[0] if extra else rows[n]
        value, by_cholesky = self.loss.value(raw, gram[n, n]), functools.partial(_by_cholesky, eps)
        is_accurate, grad, model = (unroll or operator.call)(by_cholesky, gram, value, x, box)
        return _kernel.rarely(
            ~is_accurate,
            lambda is_needed: by_qr(jnp.where(is_needed, jnp.asarray(rows), 0)),
            Point(x, value, grad, model),
        )


def _free(box: Box | None, x: Array, slope: Array) -> Array:
    return ~box.holds(x, slope) if box else jnp.ones(len(x), bool)


def _by_cholesky(
    eps: float, gram: Array, value: Array, x: Array, box: Box | None
) -> tuple[Array, Array, Linearisation]:
    """Whether the normal equations are accurate enough here, and their gradient and model."""
    n, limits = len(x), jnp.finfo(x.dtype)
    grad, least = gram[n, :n], limits.tiny / limits.eps
    norms, factor = _linalg.cholesky(gram, _free(box, x, grad))
    in_range = jnp.all((norms > least**0.5) | (box.fixed if box else False)) & (gram[n, n] > least)
    is_accurate = in_range & (jnp.sum(jnp.square(factor.inverse)) < 40 / eps**0.5 + 100 * n)
    return is_accurate, grad, Linearisation(jnp.sqrt(2 * value), norms, factor)


def as_real_vector(residuals: Array) -> Array:
    flat = jnp.ravel(residuals)
    if not jnp.iscomplexobj(flat):
        return flat
    flat = lax.optimization_barrier(flat)  # or XLA evaluates the model for each part
    return jnp.concatenate([flat.real, flat.imag])


def _weighted_rows(
    columns: list[Array] | Array, weight: Array | None, residual: Array, fixed: Array | None
) -> _gram.Rows:
    """The weighted columns of the Jacobian, and then the residuals."""

    def weigh(column: Array, index: Any) -> Array:
        column = column if weight is None else column * weight
        return column if fixed is None else jnp.where(fixed[index], 0, column)

    if isinstance(columns, list):
        return [*(weigh(column, i) for i, column in enumerate(columns)), residual]
    return jnp.vstack([weigh(columns, np.s_[:, None]), residual])
