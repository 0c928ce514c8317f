"""Factor a Jacobian, for the steps of Levenberg-Marquardt and for error bars.

Small matrices go through loops that XLA compiles into the solver's own kernel: a LAPACK call
costs more than their whole factorisation. Jacobians are held as one row per parameter.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._device import exact_precision
from ._kernel import put, take

_FEW = 4
TINY = 8
SMALL = 32


class Factor(NamedTuple):
    """J = QR and Qᵀr. A dependent column of J has a zero row in R and a zero column in R⁻¹."""

    r: Array
    inverse: Array
    qtr: Array

    @property
    def dropped(self) -> Array:
        return jnp.sum(jnp.abs(self.inverse), axis=0) == 0


def _total(a: Array) -> Array:
    """The sum of a vector. A reduction would cost three allocations in every call of a program."""
    return functools.reduce(lax.add, a) if 0 < len(a) <= _FEW else jnp.sum(a)


def dot(a: Array, b: Array) -> Array:
    """A vector or matrix product. A tiny one is a plain sum, which fuses with its neighbours."""
    if a.ndim + b.ndim == 4 and a.size * b.shape[1] < 4096:
        return jnp.sum(a[:, :, None] * b, axis=1)
    if a.ndim + b.ndim == 2:
        return _total(a * b)
    if max(*a.shape, *b.shape) <= TINY:
        return jnp.sum(a[:, None] * b, axis=0) if b.ndim == 2 else jnp.sum(a * b, axis=-1)
    return jnp.matmul(a, b, precision=exact_precision() or "default")


def length(x: Array) -> Array:
    """The 1-norm. XLA finds it much faster than a maximum, and no square can overflow."""
    return _total(jnp.abs(x))


def every(mask: Array) -> Array:
    """As `jnp.all`, which is slower than a sum."""
    return jnp.all(mask) if mask.size <= TINY else jnp.sum(~mask, dtype=jnp.float32) == 0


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


def centred(x: Array) -> tuple[Array, Array]:
    """The finite entries less their mean, with 0 for the others, and that mean."""
    is_known = jnp.isfinite(x)
    mean = jnp.mean(x, where=is_known)
    return jnp.where(is_known, x - mean, 0), mean


def root(x: Array) -> Array:
    """As `sqrt`. XLA turns a division by that into a call which only AVX-512 can vectorise."""
    return jnp.abs(jnp.sqrt(x))


def stack(rows: list[Array] | Array) -> Array:
    """As `jnp.stack`, whose fused form XLA does not vectorise."""
    if not isinstance(rows, list):
        return rows
    stacked = jnp.zeros((len(rows), *rows[0].shape), rows[0].dtype)
    for i, row in enumerate(rows):
        stacked = put(stacked, row, i)
    return stacked


def each_row(fun: Callable[[Array], Array], rows: Array) -> Array:
    """Map over a few rows in a loop, which keeps each operation small enough for one kernel."""
    return jax.vmap(fun)(rows) if len(rows) > SMALL + 1 else lax.map(fun, rows)


def cholesky(gram: Array, free: Array) -> tuple[Array, Factor]:
    """Column norms, and the factor of the `free` columns at unit length, from [J r]ᵀ[J r].

    It is faster than `qr`, and loses twice as many digits.
    """
    n = len(free)
    eye, used = jnp.eye(n + 1, dtype=bool), jnp.append(free, True)
    norms = jnp.sqrt(jnp.sum(jnp.where(eye, gram, 0), axis=1))[:n]
    table = jnp.where(used & used[:, None], gram, eye)
    scale = jnp.where(free, norms, 0)
    if n > SMALL:
        unit = jnp.where(free, 1 / norms, 1)
        lower = jnp.linalg.cholesky(table[:n, :n] * unit * unit[:, None])
        inverse = jax.scipy.linalg.solve_triangular(
            lower, eye[:n, :n].astype(gram.dtype), lower=True
        )
        return norms, Factor(lower.T * free, inverse.T * free, dot(inverse, table[n, :n] * unit))

    def eliminate(k: Array, table: Array) -> Array:
        # JᵀJ = LDLᵀ. In place, DLᵀ grows on and above the diagonal, and L⁻¹ below it.
        index, row = jnp.arange(n + 1), take(table, k)
        multiples = jnp.where(index > k, row, 0) * (1 / take(row, k))
        return jnp.where(
            (index == k) & (index > k)[:, None],
            -multiples[:, None],
            table - multiples[:, None] * row,
        )

    table = lax.fori_loop(0, n - 1, eliminate, table)
    rows = lax.rsqrt(jnp.sum(jnp.where(eye, table, 0), axis=1)[:n])
    square, below = table[:n, :n], jnp.tri(n, k=-1, dtype=bool)
    return norms, Factor(
        r=jnp.where(below, 0, square) * rows[:, None] * reciprocal(scale),
        inverse=jnp.where(below.T, square.T, eye[:n, :n]) * rows * scale[:, None],
        qtr=table[:n, n] * rows,
    )


def qr(vectors: Array, eps: float) -> Factor:
    """Factor [J r]ᵀ, whose columns of J have a norm of about 1, dropping any that are dependent."""
    rows, residual, n = vectors[:-1], vectors[-1], len(vectors) - 1
    if n <= SMALL:
        return gram_schmidt(vectors, eps)
    eye, padding = jnp.eye(n, dtype=rows.dtype), max(n - len(residual), 0)
    q, r, order = jax.scipy.linalg.qr(
        jnp.pad(rows.T, ((0, padding), (0, 0))), mode="economic", pivoting=True
    )
    kept = jnp.abs(jnp.diagonal(r)) > 8 * eps * n
    inverse = jax.scipy.linalg.solve_triangular(jnp.where(kept[:, None], r, eye), eye) * kept
    back = jnp.argsort(order)
    qtr = dot(jnp.pad(residual, (0, padding)), q) * kept
    return Factor((r * kept[:, None])[back][:, back], inverse[back][:, back], qtr[back])


def gram_schmidt(vectors: Array, eps: float) -> Factor:
    """`qr` with no call to LAPACK."""
    n, tolerance, dtype = len(vectors) - 1, 8 * eps, vectors.dtype

    def orthogonalise(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # The modified form. `mixture` records each vector in terms of the original rows.
        vectors, mixture, r = carry
        vector, recipe = take((vectors, mixture), k)
        products = dot(vectors, vector)
        independent = take(products, k) > tolerance**2 * n * jnp.sum(jnp.square(recipe))
        scale = independent / jnp.sqrt(jnp.where(independent, take(products, k), 1))
        index = jnp.arange(n + 1)
        multiples = jnp.where(index > k, products * scale * scale, 0)[:, None]
        here = (index == k)[:, None]
        return (
            vectors - multiples * vector,
            jnp.where(here, mixture * scale, mixture - multiples * recipe),
            jnp.where(here[:n] & (index >= k), products * scale, r),
        )

    start = vectors, jnp.eye(n + 1, n, dtype=dtype), jnp.zeros((n, n + 1), dtype)
    _, mixture, r = lax.fori_loop(0, n, orthogonalise, start)
    return Factor(r[:, :n], mixture[:n].T, r[:, n])


def scattered(like: Array) -> Array:
    """Numbers between −1 and 1 with no pattern that a problem is likely to share."""
    index = jnp.arange(1, len(like) + 1, dtype=jnp.int32)
    return (index * index * 1640531527).astype(like.dtype) / 2.0**31  # by overflow
