"""Faster forms of the trigonometric, hyperbolic and error functions, for XLA's CPU back end.

A derivative needs both a sine and a cosine, which XLA computes apart, and its float64 `erf` is a
library call. These err by a few roundings, and for a huge angle by one rounding of that.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ._jaxpr import FUNCTIONS

# The last power of each series that is above rounding at an eighth of a turn.
_DEGREES = {"float32": 9, "float64": 16}


def faster(eqn: JaxprEqn) -> Callable[[Array], Array] | None:
    dtype = eqn.outvars[0].aval.dtype.name if eqn.primitive.name in FUNCTIONS else None
    forms: dict[str, Callable[[Array], Array]] = {}
    if dtype in _DEGREES:
        forms["sin"] = lambda x: _sine_and_cosine(x)[0]
        forms["cos"] = lambda x: _sine_and_cosine(x)[1]
        forms["tan"] = lambda x: operator.truediv(*_sine_and_cosine(x))
    if dtype == "float64":
        forms["sinh"] = lambda x: _sinh_and_cosh(x)[0]
        forms["cosh"] = lambda x: _sinh_and_cosh(x)[1]
        forms["erf"] = _erf
    if dtype in ("complex64", "complex128"):
        forms["exp"] = _complex_exp
    return forms.get(eqn.primitive.name)


@jax.custom_jvp
def _sine_and_cosine(x: Array) -> tuple[Array, Array]:
    quarters = lax.round(x * (2 / math.pi), lax.RoundingMethod.TO_NEAREST_EVEN)
    for part in _quarter_turn(x.dtype):
        x -= quarters * part
    x = jnp.clip(x, -1, 1)  # it is further out only if rounding has hidden the angle
    terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(_DEGREES[x.dtype.name] + 1)]
    sine, cosine = x * _polynomial(terms[1::2], x * x), _polynomial(terms[::2], x * x)
    quadrant = quarters - 4 * jnp.floor(quarters / 4)
    sign, is_odd = jnp.where(quadrant < 2, 1, -1).astype(x.dtype), jnp.abs(quadrant - 2) == 1
    return sign * jnp.where(is_odd, cosine, sine), sign * jnp.where(is_odd, -sine, cosine)


@_sine_and_cosine.defjvp
def _sine_and_cosine_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (sine, cosine), (change,) = _sine_and_cosine(*primals), tangents
    return (sine, cosine), (change * cosine, change * -sine)


def _quarter_turn(dtype: np.dtype) -> tuple[float, float, float]:
    """π/2 in three parts. The first two are so short that their multiples are exact."""
    unit = 2.0 ** -(np.finfo(dtype).nmant // 2)
    first, both = (math.pi / 2 // step * step for step in (unit, unit * unit))
    # The cosine is what the float lacks of the true number.
    return first, both - first, math.pi / 2 - both + math.cos(math.pi / 2)


def _complex_exp(z: Array) -> Array:
    size, (sine, cosine) = jnp.exp(z.real), _sine_and_cosine(z.imag)
    return lax.complex(size * cosine, size * sine)


@jax.custom_jvp
def _sinh_and_cosh(x: Array) -> tuple[Array, Array]:
    excess = jnp.expm1(jnp.abs(x))
    inverse = 1 / (excess + 1)
    return jnp.sign(x) * excess * (1 + inverse) / 2, (excess + 1 + inverse) / 2


@_sinh_and_cosh.defjvp
def _sinh_and_cosh_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (sinh, cosh), (change,) = _sinh_and_cosh(*primals), tangents
    return (sinh, cosh), (change * cosh, change * sinh)


@jax.custom_jvp
def _erf(x: Array) -> Array:
    """By its series near 0, where 1 − erfc would lose digits."""
    terms = [2 / math.pi**0.5 * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12)]
    far = jnp.sign(x) * (1 - lax.erfc(jnp.abs(x)))
    return jnp.where(jnp.abs(x) < 0.5, x * _polynomial(terms, x * x), far)


_erf.defjvps(lambda change, _, x: change * (2 / math.pi**0.5 * jnp.exp(-x * x)))


def _polynomial(coefficients: list[float], x: Array) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
