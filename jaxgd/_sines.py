"""Sine, cosine and tangent from one pair of series.

A derivative needs both a sine and a cosine, which XLA's CPU back end computes apart, in two to
three times as long. These err by a few roundings, and for a huge angle by one rounding of that.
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

# The last power of each series that is above rounding at an eighth of a turn.
_DEGREES = {"float32": 9, "float64": 16}


def faster(eqn: JaxprEqn) -> Callable[[Array], Array] | None:
    form = {
        "sin": lambda x: _sine_and_cosine(x)[0],
        "cos": lambda x: _sine_and_cosine(x)[1],
        "tan": lambda x: operator.truediv(*_sine_and_cosine(x)),
    }.get(eqn.primitive.name)
    return form if form and eqn.outvars[0].aval.dtype.name in _DEGREES else None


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


def _polynomial(coefficients: list[float], x: Array) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
