"""Factor a Jacobian, for the steps of Levenberg-Marquardt and for error bars.

Small matrices go through loops that XLA compiles into the solver's own kernel: a LAPACK call
costs more than their whole factorisation. Jacobians are held as one row per parameter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

TINY = 8
SMALL = 32


class Factor(NamedTuple):
    """J = QR and Qᵀr. A dependent column of J has a zero row in R and a zero column in R⁻¹."""

    r: Array
    inverse: Array
    qtr: Array


def dot(a: Array, b: Array) -> Array:
    """A vector or matrix product.

    XLA's sums are scalar loops while its products use SIMD, but a tiny sum fuses with its
    neighbours and maps well over lanes.
    """
    if a.ndim + b.ndim == 4 and a.size * b.shape[1] <= 15**3:  # so small that it needs no library
        return jnp.sum(a[:, :, None] * b, axis=1)
    if a.ndim + b.ndim < 4 and max(*a.shape, *b.shape) <= TINY:
        return jnp.sum(a[:, None] * b, axis=0) if b.ndim == 2 else jnp.sum(a * b, axis=-1)
    return jnp.matmul(a, b, precision="highest")  # a GPU's default would round to 10 bits


def total(x: Array) -> Array:
    return jnp.sum(x) if len(x) <= TINY else dot(x, jnp.ones_like(x))


def length(x: Array) -> Array:
    """The 1-norm, which is cheap and has the range of x itself."""
    return total(jnp.abs(x))


def every(mask: Array) -> Array:
    return jnp.all(mask) if len(mask) <= TINY else total((~mask).astype(jnp.float32)) == 0


def largest(x: Array) -> Array:
    return jnp.max(jnp.abs(x))


def norm(x: Array) -> Array:
    """The Euclidean norm along the last axis, where the squares may overflow or underflow."""
    scale = lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1))
    nonzero = scale != 0
    squares = jnp.sum(jnp.square(x / jnp.where(nonzero, scale, 1)[..., None]), axis=-1)
    return scale * jnp.sqrt(jnp.where(nonzero, squares, 1))


def reciprocal(x: Array) -> Array:
    """1 / x, with 0 for 0."""
    return jnp.where(x != 0, 1 / jnp.where(x != 0, x, 1), 0)


def gram(rows: Sequence[Array] | Array) -> Array:
    """The inner products of all pairs of rows."""
    if isinstance(rows, Array):
        return dot(rows, rows.T)
    n, stacked = len(rows), jnp.stack(rows)
    lower = jnp.stack([jnp.pad(dot(stacked[: i + 1], rows[i]), (0, n - 1 - i)) for i in range(n)])
    return jnp.where(jnp.tri(n, dtype=bool), lower, lower.T)


def cholesky(jtj: Array, jtr: Array) -> Factor:
    """Factor from the normal equations. It is fast, and loses twice the digits that `qr` does."""
    n = len(jtr)
    eye = jnp.eye(n, dtype=jtj.dtype)
    if n > SMALL:
        lower = jnp.linalg.cholesky(jtj)
        inverse = jax.scipy.linalg.solve_triangular(lower, eye, lower=True)
        return Factor(lower.T, inverse.T, dot(inverse, jtr))

    # Row operations take [JᵀJ | I | Jᵀr] to [R | R⁻ᵀ | Qᵀr], once each row is scaled.
    table = jnp.concatenate([jtj, eye, jtr[:, None]], axis=1)
    for k in range(n - 1):
        multiples = jnp.where(jnp.arange(n) > k, table[k, :n], 0) * (1 / table[k, k])
        table = table - multiples[:, None] * table[k]
    table = table * (1 / jnp.sqrt(jnp.sum(table[:, :n] * eye, axis=1)))[:, None]
    return Factor(table[:, :n], table[:, n:-1].T, table[:, -1])


def qr(rows: Array, residual: Array, eps: float) -> Factor:
    """Factor a Jacobian whose columns have a norm of about 1, dropping those that are dependent."""
    n = len(rows)
    tolerance = 8 * eps
    eye = jnp.eye(n, dtype=rows.dtype)
    if n > SMALL:
        padding = max(n - len(residual), 0)
        q, r, order = jax.scipy.linalg.qr(
            jnp.pad(rows.T, ((0, padding), (0, 0))), mode="economic", pivoting=True
        )
        kept = jnp.abs(jnp.diagonal(r)) > tolerance * n
        inverse = jax.scipy.linalg.solve_triangular(jnp.where(kept[:, None], r, eye), eye) * kept
        back = jnp.argsort(order)
        qtr = dot(jnp.pad(residual, (0, padding)), q) * kept
        return Factor((r * kept[:, None])[back][:, back], inverse[back][:, back], qtr[back])

    def orthogonalise(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # Modified Gram-Schmidt. `mixture` records each vector in terms of the original rows.
        vectors, mixture, r = carry
        products = dot(vectors, vectors[k])
        independent = products[k] > tolerance**2 * n * jnp.sum(jnp.square(mixture[k]))
        scale = independent / jnp.sqrt(jnp.where(independent, products[k], 1))
        index = jnp.arange(n + 1)
        multiples = jnp.where(index > k, products * scale * scale, 0)[:, None]
        here = (index == k)[:, None]
        return (
            vectors - multiples * vectors[k],
            jnp.where(here, mixture * scale, mixture - multiples * mixture[k]),
            jnp.where(here[:n] & (index >= k), products * scale, r),
        )

    vectors = jnp.concatenate([rows, residual[None]])
    start = vectors, jnp.eye(n + 1, n, dtype=rows.dtype), jnp.zeros((n, n + 1), rows.dtype)
    _, mixture, r = lax.fori_loop(0, n, orthogonalise, start)
    return Factor(r[:, :n], mixture[:n].T, r[:, n])
