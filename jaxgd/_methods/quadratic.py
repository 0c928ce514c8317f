"""Minimise gᵀs + ½sᵀHs over the unit ball: from the matrix H, or from its products alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._balance import Linear
from .._linalg import dot, largest, norm, reciprocal


class Steps(NamedTuple):
    inside: Array
    """The best step in the ball."""
    undamped: Array
    convex: Array


def exact(hessian: Array, grad: Array, eps: float) -> Steps:
    # Scaling to a unit diagonal keeps small eigenvalues accurate, whatever the units.
    diagonal, most = jnp.sqrt(jnp.abs(jnp.diagonal(hessian))), largest(hessian)
    scale = jnp.where(diagonal > 0, reciprocal(diagonal), jnp.where(most > 0, lax.rsqrt(most), 1))
    values, vectors = jnp.linalg.eigh(hessian * scale * scale[:, None])
    floor = 4 * eps * largest(values) + jnp.finfo(grad.dtype).tiny
    undamped = -scale * dot(vectors, dot(grad * scale, vectors) / jnp.maximum(values, floor))
    convex = values[0] >= -(eps**0.5) * largest(values)

    values, vectors = jnp.linalg.eigh(hessian)
    along, gaps = dot(grad, vectors), values - jnp.minimum(values[0], 0)

    def tighten(_: Array, shift: Array) -> Array:
        # Newton's method on 1/‖step‖ rises to the root from below.
        inverse = reciprocal(gaps + shift)
        squares = jnp.square(along * inverse)
        size = jnp.sqrt(jnp.sum(squares))
        return shift + jnp.where(size > 1, (size - 1) * size**2 / jnp.sum(squares * inverse), 0)

    shift = lax.fori_loop(0, 12, tighten, jnp.maximum(jnp.max(jnp.abs(along) - gaps), 0))
    step = -along * reciprocal(gaps + shift)
    # At a saddle the gradient has no part along the way down, so add that by hand.
    spare = jnp.sqrt(jnp.maximum(1 - jnp.sum(jnp.square(step)), 0))
    step += jnp.where(~convex & (jnp.arange(len(step)) == 0) & (shift == 0), spare, 0)
    inside = jnp.where(convex & (norm(undamped) <= 1), undamped, dot(vectors, step))
    return Steps(inside, undamped, convex)


def truncated(times: Linear, grad: Array, eps: float, is_last: Callable[[Array], Array]) -> Steps:
    """Conjugate gradients. If their step `is_last`, a search for negative curvature follows."""
    step, interior = _steihaug(times, grad, 1e-3)

    def look_around() -> tuple[Array, Array]:
        # The gradient may have no part along a way down. A random vector has.
        probe = jax.random.normal(jax.random.key(0), grad.shape, grad.dtype)
        stiffness = norm(times(probe)) / dot(probe, probe)
        escape, convex = _steihaug(times, probe * eps**2 * stiffness, 1e-6)
        convex |= dot(escape, times(escape)) >= -(eps**0.5) * stiffness * norm(probe)
        return jnp.where(convex, step, jnp.where(dot(escape, grad) > 0, -escape, escape)), convex

    inside, convex = lax.cond(interior & is_last(step), look_around, lambda: (step, interior))
    return Steps(inside, step, convex)


class _Search(NamedTuple):
    step: Array
    residual: Array
    direction: Array
    squares: Array
    is_inside: Array
    products: Array


def _steihaug(times: Linear, grad: Array, tolerance: float) -> tuple[Array, Array]:
    """Conjugate gradients, stopped at the ball's edge. Also says whether they ended inside."""
    size = norm(grad)

    def iterate(search: _Search) -> _Search:
        step, residual, direction, squares, _, products = search
        curved = times(direction)
        alpha = squares / dot(direction, curved)
        a, b = dot(direction, direction), dot(step, direction)
        to_edge = (jnp.sqrt(b * b + a * (1 - dot(step, step))) - b) / a
        is_inside = (alpha > 0) & (alpha * size < to_edge)
        step += jnp.where(is_inside, alpha * size, to_edge) * direction
        residual -= alpha * curved
        left = dot(residual, residual)
        direction = residual + left / squares * direction
        return _Search(step, residual, direction, left, is_inside, products + 1)

    def goes_on(search: _Search) -> Array:
        has_time = search.products < min(2 * len(grad), 1000)
        return search.is_inside & (search.squares > tolerance**2) & has_time

    down = -grad * reciprocal(size)
    start = _Search(
        jnp.zeros_like(grad), down, down, dot(down, down), jnp.bool_(True), jnp.int32(0)
    )
    end = lax.while_loop(goes_on, iterate, start)
    return end.step, end.is_inside
