"""The units of a regression's variables, read from its matrix of features.

Where the objective depends on z = Xw, its curvature along wⱼ is about h Σᵢ Xᵢⱼ² plus that of any
penalty, with h the mean curvature along an entry of z. That costs about one evaluation to find,
and a quasi-Newton method dozens to learn.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from . import _jaxpr, _kernel
from ._linalg import scattered
from ._moves import MOVES

# With fewer entries an evaluation takes no longer than the rest of a tick.
_LARGE = 2**13
# These have second derivatives, which are quick to compile.
_PLAIN = {*_jaxpr.ARITHMETIC, *_jaxpr.FUNCTIONS, *MOVES, "custom_jvp_call", "dot_general", "jit"}
_PLAIN |= {"cumlogsumexp", "cumsum", "gather", "reduce_max", "reduce_sum", "scatter-add"}


class Guess(NamedTuple):
    """The diagonal of the inverse Hessian at the start, as `rate` times `widths` squared."""

    widths: Array
    """All ones if they are unclear or much alike."""
    rate: Array
    """Infinite if it is unclear."""


def may_be_regression(eqns: list[JaxprEqn]) -> bool:
    """From the equations that depend on the variables."""
    return any(map(_is_large_product, eqns)) and all(e.primitive.name in _PLAIN for e in eqns)


def _is_large_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general" or any(v.aval.dtype.kind != "f" for v in eqn.invars):
        return False
    return any(v.aval.ndim > 1 and _jaxpr.size(v) >= _LARGE for v in eqn.invars)


def guess(value: Callable[[Array], Array], x: Array) -> Guess | None:
    program = jax.make_jaxpr(_jaxpr.rewritten(value))(x)
    products = _feature_products(program)
    if not products:
        return None

    def apart(x: Array, shift: Array) -> tuple[Array, Array]:
        return _apart(program, products, x, shift)

    def slope_along_z(shift: Array) -> Array:
        return jax.jvp(lambda shift: apart(x, shift)[0], (shift,), (zero + 1,))[1]

    def uncoupled(x: Array) -> Array:
        rest, squares = apart(x, zero)
        return rest + jnp.abs(total_curvature) * squares / 2

    zero = jnp.zeros((), x.dtype)
    total_curvature = jax.jvp(slope_along_z, (zero,), (zero + 1,))[1]
    times = jax.linearize(jax.grad(uncoupled), x)[1]
    # Any two probes agree on a variable that nothing else couples to the others.
    one, other = (jnp.abs(times(v) / v) for v in (jnp.sign(scattered(x)), 1 + scattered(x) / 2))
    curvature = jnp.maximum(one, other)
    is_clear = jnp.mean(jnp.minimum(one, other) >= 0.8 * curvature) > 0.7
    log_widths = -jnp.log(curvature) / 2
    is_known = jnp.isfinite(log_widths)
    middle = jnp.mean(log_widths, where=is_known)
    log_widths = jnp.where(is_known, jnp.clip(log_widths - middle, -20, 20), 0)
    # Small differences would only scatter the eigenvalues that lie together.
    widths = jnp.where(is_clear & (jnp.ptp(log_widths) > math.log(1.7)), jnp.exp(log_widths), 1)
    return Guess(widths, jnp.where(is_clear & is_known.any(), jnp.exp(2 * middle), jnp.inf))


def _feature_products(program: ClosedJaxpr) -> dict[int, int]:
    """By the id of each large product, which operand is the data. Empty for a network of layers."""
    eqns = list(_jaxpr.downstream(program.jaxpr, [True]))
    varying = {id(v) for v in (*program.jaxpr.invars, *(v for e in eqns for v in e.outvars))}
    fixed = {
        id(eqn): [side for side, v in enumerate(eqn.invars) if id(v) not in varying]
        for eqn in filter(_is_large_product, eqns)
    }
    return {key: sides[0] for key, sides in fixed.items()} if all(fixed.values()) else {}


def _apart(
    program: ClosedJaxpr, products: dict[int, int], x: Array, shift: Array
) -> tuple[Array, Array]:
    """The objective with each z held still but for ±`shift`, and the mean of Σⱼ (Xᵢⱼ δwⱼ)²."""
    squares, sizes = [], []

    def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if id(eqn) not in products:
            return _jaxpr.bind(eqn, operands)
        side, held = products[id(eqn)], lax.stop_gradient(operands)
        kept = [axis for axes in eqn.params["dimension_numbers"] for axis in axes[side]]
        rows = [axis for axis in range(held[side].ndim) if axis not in kept]
        factors = [jnp.square(a - b) for a, b in zip(operands, held)]
        factors[side] = jnp.expand_dims(_kernel.total(jnp.square(held[side]), rows), rows)
        (z,) = _jaxpr.bind(eqn, held)
        squares.append(_jaxpr.bind(eqn, factors)[0].sum())
        sizes.append(z.size)
        # Of both signs, since a softmax ignores a shift that its entries share.
        return [z + shift.astype(z.dtype) * jnp.sign(scattered(z.ravel())).reshape(z.shape)]

    (value,) = _jaxpr.interpret(program, [x], apply)
    return value, jnp.stack(squares).sum() / sum(sizes)
