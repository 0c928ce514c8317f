"""The columns of a Jacobian, each computed from only the terms that its parameter enters.

Forward mode pushes a unit vector through the whole linearised model, and XLA may not drop a
product with zero. For a sum of three peaks that is several times the needed work, and a NaN in one
column would spread to all.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from ._asymptotes import mended_sum
from ._jaxpr import bind
from ._moves import MOVES, PICKS

_SUMS = "add", "add_any", "sub"


def value_and_columns(
    fun: Callable[[Array], Array], x: Array, apart: bool, takes_roots: bool, confines_nan: bool
) -> tuple[Array, list[Array] | Array]:
    """A root has an infinite slope at 0, which must not count if its argument stays there.

    That is seen only outside an inner `jit`. Columns that are computed `apart` each have code of
    their own, which suits only a few.
    """
    value, push = jax.linearize(fun, x)
    linear = jax.make_jaxpr(push)(x)

    def column(unit: Any) -> Array:
        pushed = _push(linear, unit, takes_roots, confines_nan)
        return jnp.zeros_like(value) if pushed is None else jnp.asarray(pushed)

    if apart:
        return value, list(map(column, np.eye(len(x), dtype=x.dtype)))
    return value, jax.vmap(column)(jnp.eye(len(x), dtype=x.dtype))


def _push(linear: Jaxpr, unit: Any, zero_wins: bool, has_limits: bool) -> Any:
    """Evaluate a linear map, with None for a tangent that is known to be zero."""
    constants = dict(zip(linear.constvars, linear.consts))
    tangents: dict[Any, Any] = {linear.invars[0]: unit}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else tangents.get(atom, constants.get(atom))

    for eqn in linear.eqns:
        operands = list(map(read, eqn.invars))
        moving = [read(a) for a in eqn.invars if not isinstance(a, Literal) and a in tangents]
        if not moving:
            constants.update(zip(eqn.outvars, bind(eqn, operands)))
        elif all(tangent is None for tangent in moving):
            tangents.update(dict.fromkeys(eqn.outvars))
        elif zero_wins and eqn.primitive.name in ("mul", "div"):
            tangents[eqn.outvars[0]] = jnp.where(moving[0] == 0, 0, _apply(eqn, operands)[0])
        elif has_limits and eqn.primitive.name in _SUMS and all(a is not None for a in operands):
            tangents[eqn.outvars[0]] = mended_sum(eqn, operands)
        else:
            tangents.update(zip(eqn.outvars, _apply(eqn, operands)))
    return read(linear.outvars[0])


def _apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    name, known = eqn.primitive.name, [a for a in operands if a is not None]
    if name in PICKS and isinstance(operands[0], np.ndarray):
        pieces = MOVES[name](operands[0], **eqn.params)
        return [np.asarray(piece) if piece.any() else None for piece in pieces]
    if name in ("add", "add_any") and len(known) == 1:
        return [jnp.broadcast_to(known[0], eqn.outvars[0].aval.shape)]
    if name == "div" and eqn.outvars[0].aval.dtype.itemsize >= 4:
        # The columns then share one division, often of a single number.
        return [operands[0] * jnp.reciprocal(operands[1])]
    zeros = (
        jnp.zeros(atom.aval.shape, atom.aval.dtype) if a is None else a
        for a, atom in zip(operands, eqn.invars)
    )
    return bind(eqn, list(zeros))
