"""Faster forms of x**y, for which XLA's CPU back end takes as long as for ten exponentials.

Even the derivative of `x**0.5` does. These forms err by a few roundings of the result, and by what
one rounding of x would change.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal

from ._linalg import root

# Each factor of a repeated product adds to its rounding error.
_MOST_FACTORS = 12


def faster(eqn: JaxprEqn) -> Callable[..., Array] | None:
    dtypes = eqn.primitive.name == "pow" and {v.aval.dtype.name for v in eqn.invars}
    if dtypes not in ({"float32"}, {"float64"}):
        return None
    exponent = float(eqn.invars[1].val) if isinstance(eqn.invars[1], Literal) else math.inf
    if exponent % 1 == 0 and abs(exponent) <= _MOST_FACTORS:
        return lambda x, _: lax.integer_pow(x, int(exponent))
    if exponent % 1 == 0.5 and abs(2 * exponent) <= _MOST_FACTORS:
        return lambda x, _: _power_of_root(x, int(2 * exponent))
    return _power


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _power_of_root(x: Array, halves: int) -> Array:
    return lax.integer_pow(root(x), halves)


@_power_of_root.defjvp
def _power_of_root_jvp(halves: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return _power_of_root(x, halves), dx * (halves / 2 * _power_of_root(x, halves - 2))


@jax.custom_jvp
def _power(x: Array, y: Array) -> Array:
    """exp(y·log x), corrected for the rounding of log x, which would depend on the units of x."""
    log, head = jnp.where(x == 0, -jnp.inf, _first_half(_log_size(x))), _first_half(y)
    excess = _if_small(jnp.abs(x) * jnp.exp(-log) - 1)
    rest = _if_small((y - head) * log + y * excess * (1 - excess * (1 / 2 - excess / 3)))
    size = jnp.exp(head * log) * (1 + rest * (1 + rest * (1 / 2 + rest / 6)))
    size = jnp.where((y == 0) | (jnp.abs(x) == 1), 1, size)
    is_whole, is_even = jnp.floor(y) == y, 2 * jnp.floor(y / 2) == y
    return jnp.where((x < 0) & ~is_even, jnp.where(is_whole, -size, jnp.nan), size)


def _log_size(x: Array) -> Array:
    """log |x|, but 0 at 0, where even an unused logarithm would spoil reverse mode."""
    return jnp.log(jnp.where(x == 0, 1, jnp.abs(x)))


def _first_half(a: Array) -> Array:
    """So few of the digits that a product of two such numbers is exact."""
    limits = jnp.finfo(a.dtype)
    return lax.reduce_precision(a, limits.nexp, (limits.nmant - 1) // 2)


def _if_small(correction: Array) -> Array:
    """It is large only at the ends of the range, where it means nothing."""
    return jnp.where(jnp.abs(correction) < 0.1, correction, 0)


@functools.partial(_power.defjvp, symbolic_zeros=True)
def _power_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, y), (dx, dy), value = primals, tangents, _power(*primals)
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(dx * (y * _power(x, y - 1)))
    if not isinstance(dy, SymbolicZero):
        terms.append(dy * (jnp.where(x < 0, jnp.nan, _log_size(x)) * value))
    return value, functools.reduce(lax.add, terms)
