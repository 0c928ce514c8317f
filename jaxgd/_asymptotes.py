"""Slopes in a row where a curve has reached a limit, as 1 / (1 + (k / dose) ** h) has at dose 0.

The slope there is 0, but the chain rule makes it 0 × ∞. A search mends the NaN afterwards, which
costs next to nothing and tells such a row from a parameter that is itself singular. What is
differentiated at the solution is rewritten instead, which serves reverse mode and every order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from . import _jaxpr
from ._linalg import each_row

ROOTS = frozenset({"pow", "sqrt", "cbrt"})
_MAY_OVERFLOW = ROOTS.union(
    """
    add atan div erf erfc exp exp2 expm1 integer_pow log log1p logistic mul rsqrt square sub tanh
    """.split()  # noqa: SIM905
)


def mended_columns(columns: Array) -> Array:
    """Where most of a column is NaN, the parameter itself is singular, and the NaN stays."""
    has_slope = each_row(lambda a: jnp.sum(jnp.abs(a) > 0) > jnp.sum(jnp.isnan(a)), columns)
    return jnp.where(jnp.isnan(columns) & has_slope[:, None], 0, columns)


def mended_sum(eqn: JaxprEqn, slopes: list[Any]) -> Array:
    """A term at its limit must not hide the slope of another."""
    (rest,) = _jaxpr.bind(eqn, [jnp.where(jnp.isnan(slope), 0, slope) for slope in slopes])
    return jnp.where(rest == 0, _jaxpr.bind(eqn, slopes)[0], rest)


def flat_at_limits(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """The operation, as a constant wherever it meets an infinity or takes a root of 0."""
    if eqn.primitive.name not in _MAY_OVERFLOW:
        return None
    is_whole_power = isinstance(eqn.invars[-1], Literal) and eqn.invars[-1].val.real % 1 == 0
    return functools.partial(_flat, eqn, eqn.primitive.name in ROOTS and not is_whole_power)


def _flat(eqn: JaxprEqn, is_root: bool, *operands: Any) -> Array:
    (value,) = _jaxpr.bind(eqn, lax.stop_gradient(operands))
    is_limit = functools.reduce(jnp.logical_or, map(jnp.isinf, (value, *operands)))
    is_limit |= is_root & (operands[0] == 0)
    (smooth,) = _jaxpr.bind(eqn, [jnp.where(is_limit, 1, operand) for operand in operands])
    return jnp.where(is_limit, value, smooth)
