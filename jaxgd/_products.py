"""Two kinds of matrix product in an objective that XLA's CPU back end has faster forms for.

A vector times a tall matrix, which is half the gradient of a regression, gets only one core. A
product of two tiny matrices is a library call, which keeps the solver from being one kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from . import _jaxpr
from ._kernel import REDUCTION_LIMIT

# A smaller matrix stays in the cache, and one core is through with it before another has woken.
_LARGE = 2**21


def faster(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """It claims every large product, since one that has no faster form may in its derivative."""
    arrays = *eqn.invars, *eqn.outvars
    if eqn.primitive.name != "dot_general" or len({v.aval.dtype for v in arrays}) > 1:
        return None
    if _is_tiny(eqn):
        return functools.partial(_as_sum, eqn)
    is_large = max(map(_jaxpr.size, eqn.invars)) >= _LARGE
    return functools.partial(_in_blocks, eqn) if is_large else None


def _is_tiny(eqn: JaxprEqn) -> bool:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    left, right, result = (v.aval for v in (*eqn.invars, *eqn.outvars))
    terms = result.size * math.prod(left.shape[axis] for axis in contracted)
    return left.ndim + right.ndim > 3 and result.dtype.kind == "f" and 0 < terms < REDUCTION_LIMIT


def _as_sum(eqn: JaxprEqn, left: Array, right: Array) -> Array:
    def arranged(a: Array, summed: Any, batched: Any) -> Array:
        kept = [axis for axis in range(a.ndim) if axis not in (*summed, *batched)]
        sizes = [math.prod(a.shape[axis] for axis in axes) for axes in (batched, summed, kept)]
        return jnp.transpose(a, (*batched, *summed, *kept)).reshape(sizes)

    left, right = map(arranged, (left, right), *eqn.params["dimension_numbers"])
    left, right = map(lax.optimization_barrier, (left, right))  # or each term computes its factors
    return jnp.sum(left[..., None] * right[:, :, None], axis=1).reshape(eqn.outvars[0].aval.shape)


def _in_blocks(eqn: JaxprEqn, *operands: Array) -> Array:
    """XLA shares a batch of products between the cores. Uneven blocks would need a copy."""
    vector, matrix = sorted(operands, key=jnp.ndim)
    rows, contracted = len(matrix), eqn.params["dimension_numbers"][0]
    blocks = next((count for count in (4, 5, 6, 7, 8, 3, 2) if rows % count == 0), 0)
    is_tall = (vector.ndim, matrix.ndim) == (1, 2) and rows >= 8 * matrix.shape[1]
    if not (blocks and is_tall and contracted == ((0,), (0,))):
        return _jaxpr.bind(eqn, operands)[0]
    pieces = vector.reshape(blocks, -1), matrix.reshape(blocks, rows // blocks, -1)
    return jnp.einsum("bi,bij->bj", *pieces, precision=eqn.params["precision"]).sum(0)
