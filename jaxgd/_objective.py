"""What the loop minimises, as a function of the flat vector: a scalar, or a sum over residuals."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import _jaxpr, _linalg
from ._bounds import Box
from ._columns import value_and_columns
from ._linalg import Factor, norm, reciprocal
from ._losses import Loss
from ._params import Layout
from ._trace import Traced


class Traits(NamedTuple):
    """What a traced function's equations say about how to differentiate and judge it."""

    eps: float
    """The rounding error of the coarsest arithmetic between the parameters and the output."""
    forward_only: bool
    reverse_only: bool

    @classmethod
    def of(cls, fun: Traced, layout: Layout) -> "Traits":
        """`fun` takes the parameter leaves first."""
        first, jaxpr = len(fun.constants), fun.program.jaxpr
        sources = [first <= i < first + len(layout.shapes) for i in range(len(jaxpr.invars))]
        eqns = list(_jaxpr.downstream(jaxpr, sources))
        dtypes = {v.aval.dtype for eqn in eqns for v in eqn.outvars if _jaxpr.is_inexact(v.aval)}
        used = {eqn.primitive.name for eqn in eqns}
        return cls(
            eps=max(float(jnp.finfo(dtype).eps) for dtype in {*dtypes, *layout.dtypes}),
            forward_only="while" in used and not used & {*_jaxpr.CUSTOM_RULES, "jaxgd_solve"},
            reverse_only="custom_vjp_call" in used,
        )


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


class Objective:
    def __init__(self, value: Callable[[Array], Array], traits: Traits) -> None:
        self.value = value
        self.traits = traits

    def evaluate(self, x: Array) -> Point:
        if self.traits.forward_only:
            grad, value = jax.jacfwd(lambda x: (self.value(x),) * 2, has_aux=True)(x)
            return Point(x, value, grad)
        return Point(x, *jax.value_and_grad(self.value)(x))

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

    def jacobian(self, x: Array) -> tuple[Array, list[Array] | Array]:
        """The residuals, and their derivative by each parameter."""
        n = len(x)
        if self.traits.reverse_only:
            return self.residual(x), jax.jacrev(self.residual)(x).T
        if n > _linalg.SMALL:
            residual, push = jax.linearize(self.residual, x)
            return residual, jax.vmap(push)(jnp.eye(n, dtype=x.dtype))
        return value_and_columns(self.residual, x)

    def linearise(self, x: Array, box: Box | None, careful: bool = False) -> Point:
        """Evaluate, with a Gauss-Newton model. `careful` is slower and can be differentiated."""
        raw, rows = self.jacobian(x)
        weight, residual = self.loss.reweigh(raw)
        rows = _weigh(rows, weight, None if box is None else box.fixed)
        n, eps = len(x), self.traits.eps

        def held(slope: Array) -> Array:
            return jnp.zeros(n, bool) if box is None else box.holds(x, slope)

        def by_qr() -> Point:
            stacked = jnp.asarray(rows)
            norms, size = norm(stacked), norm(residual)
            unit_rows = stacked * reciprocal(norms)[:, None]
            slope = _linalg.dot(unit_rows, residual)
            free_rows = jnp.where(held(slope)[:, None], 0, unit_rows)
            factor = _linalg.qr(free_rows, residual * reciprocal(size), eps)
            model = Linearisation(self.loss.length(raw, size), norms, factor._replace(qtr=factor.qtr * size))
            return Point(x, self.loss.value(raw), slope * norms, model)

        if careful:
            return by_qr()

        products = _linalg.gram(
            [*rows, residual] if isinstance(rows, list) else jnp.vstack([rows, residual])
        )
        squares = jnp.sum(products * jnp.eye(n + 1, dtype=x.dtype), axis=1)
        norms, grad = jnp.sqrt(squares[:n]), products[n, :n]
        stays = held(grad)
        scale = jnp.where(stays, 0, 1 / norms)
        factor = _linalg.cholesky(
            jnp.where(jnp.eye(n, dtype=bool), 1, products[:n, :n] * scale * scale[:, None]),
            grad * scale,
        )
        if box is not None:
            factor = Factor(factor.r * ~stays, factor.inverse * ~stays, factor.qtr)
        value = self.loss.value(raw, squares[n])
        quick = Point(x, value, grad, Linearisation(jnp.sqrt(2 * value), norms, factor))

        limits = jnp.finfo(x.dtype)
        in_range = (squares > limits.tiny / limits.eps) & (squares < limits.max)
        if box is not None:
            in_range |= jnp.append(box.fixed, False)
        accurate = jnp.all(in_range) & (jnp.sum(jnp.square(factor.inverse)) < 10 * n / eps**0.5)
        # Under vmap a loop that no lane enters is skipped, where a cond would run both branches.
        return lax.while_loop(
            lambda carry: ~carry[0], lambda _: (True, by_qr()), (accurate, quick)
        )[1]


def as_real_vector(residuals: Array) -> Array:
    flat = jnp.ravel(residuals)
    return jnp.concatenate([flat.real, flat.imag]) if jnp.iscomplexobj(flat) else flat


def _weigh(
    rows: list[Array] | Array, weight: Array | None, fixed: Array | None
) -> list[Array] | Array:
    def weigh(row: Array, is_fixed: Array | None) -> Array:
        row = row if weight is None else row * weight
        return row if is_fixed is None else jnp.where(is_fixed, 0, row)

    if isinstance(rows, list):
        return [weigh(row, None if fixed is None else fixed[i]) for i, row in enumerate(rows)]
    return weigh(rows, None if fixed is None else fixed[:, None])
