"""JᵀJ, which is most of a fit's work beside the model, in the form that XLA runs fastest."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from . import _jaxpr
from ._linalg import TINY, dot, each_row, stack

type Rows = list[Array] | Array

# LLVM unrolls a loop over this many blocks and sums, and then vectorises across each block.
_BLOCKS = 8
_SUMS = 16
# Blocks read each row many times, which with many rows pays only near the processor.
_CACHE_BYTES = 2**16


def gram(rows: Rows, extra: list[Array]) -> tuple[Array, Rows, list[Array]]:
    """The product of every two rows.

    It also returns the rows, and the `extra` vectors that share terms with them. Use those copies
    afterwards, or XLA computes the shared terms again.
    """
    n, m = len(rows), len(rows[0])
    if n * n * m <= 400:
        matrix = jnp.asarray(rows)
        return dot(matrix, matrix.T), matrix, extra
    is_cached = n * m * rows[0].dtype.itemsize <= _CACHE_BYTES
    if n - 1 > (2 * TINY if is_cached else TINY) or not isinstance(rows, list):
        matrix = stack(rows)
        return each_row(lambda row: dot(matrix, row), matrix), matrix, extra
    vectors = _computed_together(rows + extra)
    return _in_blocks(vectors[:n]), vectors[:n], vectors[n:]


def joined_apart(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """Fused with what makes its pieces, a model's `stack` of curves keeps all that from SIMD."""
    if eqn.primitive.name in ("concatenate", "stack") and max(map(_jaxpr.size, eqn.invars)) > TINY:
        return lambda *pieces: _jaxpr.bind(eqn, list(map(lax.optimization_barrier, pieces)))[0]
    return None


def _computed_together(vectors: list[Array]) -> list[Array]:
    """A reduction that changes nothing, which XLA compiles as one loop and fuses into no other."""
    zero = np.zeros((), vectors[0].dtype)
    below_zeros = [lax.pad(a[None], zero, ((1, 0, 0), (0, 0, 0))) for a in vectors]
    # To add the two rows, LLVM keeps an inner loop around a long model, and so loses SIMD.
    return _last_rows(below_zeros) if _reduces_in_order() else _sums(below_zeros)


def _last_rows(arrays: list[Array]) -> list[Array]:
    return lax.reduce(arrays, [np.zeros((), a.dtype) for a in arrays], lambda _, row: row, (0,))


@functools.cache
def _reduces_in_order() -> bool:
    """XLA's CPU back end does, but makes no promise."""
    with jax.core.eval_context():
        arrays = [np.arange(64, dtype=np.float32).reshape(2, -1)] * 2
        rows = jax.default_backend() == "cpu" and jax.jit(_last_rows)(arrays)
        return np.array_equal(rows, [a[-1] for a in arrays])


def _in_blocks(rows: list[Array]) -> Array:
    """A sum along a vector is slow, so add its blocks first."""
    n, m, register = len(rows), len(rows[0]), 64 // rows[0].dtype.itemsize
    least = register * max(-(-(m // register) // _BLOCKS), 1)
    width = min(m, min(range(least, 2 * least, 8), key=lambda width: m % width + width / 8))
    whole, pairs = m - m % width, [(i, j) for i in range(n) for j in range(i + 1)]
    short = []
    for first in range(0, len(pairs), _SUMS):
        products = [rows[i] * rows[j] for i, j in pairs[first : first + _SUMS]]
        short += _sums([a[:whole].reshape(-1, width) for a in products])
    totals = dot(jnp.stack(short), jnp.ones(width, rows[0].dtype))
    places = [pairs.index((max(i, j), min(i, j))) for i, j in np.ndindex(n, n)]
    ends = stack([row[whole:] for row in rows])
    return totals[np.reshape(places, (n, n))] + jnp.sum(ends[:, None] * ends, axis=2)


def _sums(arrays: list[Array]) -> list[Array]:
    """The sum of each over its first axis, all in one loop."""
    zeros = [np.zeros((), a.dtype) for a in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), (0,))
