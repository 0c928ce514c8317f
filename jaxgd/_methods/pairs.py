"""The memory of L-BFGS: recent steps s, each with the change y that it made to the gradient."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._kernel import put, take
from .._linalg import dot, reciprocal


class Pair(NamedTuple):
    step: Array
    change: Array
    curvature: Array
    """sᵀy"""


class Pairs(NamedTuple):
    """S and Y, as rows in a ring, in Byrd, Nocedal and Schnabel's compact form."""

    steps: Array
    changes: Array
    inverse: Array
    """The inverse of the triangle of SYᵀ in which each step is no newer than the change."""
    curvatures: Array
    """The diagonal of SYᵀ."""
    along: Array
    """S times the gradient."""

    @classmethod
    def empty(cls, x: Array, count: int) -> Pairs:
        rows, vector = jnp.zeros((count, len(x)), x.dtype), jnp.zeros(count, x.dtype)
        return cls(rows, rows, jnp.zeros((count, count), x.dtype), vector, vector)

    def plus(
        self, pair: Pair, stored: Array, grad: Array, counts: Array, is_masked: bool
    ) -> tuple[Pairs, Pair]:
        """Put this pair, or zeros unless it `counts`, over the oldest. Also return what was put.

        `grad` is the new gradient. Unless bounds have masked it, y is its change since last time.
        """
        size = len(self.steps)
        slot, newest, along = stored % size, (stored + size - 1) % size, dot(self.steps, grad)
        products = dot(self.steps, pair.change) if is_masked else along - self.along
        last = take(Pair(self.steps, self.changes, self.curvatures), newest)
        pair, share = _conjugate(pair, last, take(products, newest), counts & (stored > 0))
        # Or XLA, which is to write it into the arrays that it came from, would copy those whole.
        pair = lax.optimization_barrier(Pair(*(jnp.where(counts, a, 0) for a in pair)))

        here, (step, change, curvature) = jnp.arange(size) == slot, pair
        inverse = jnp.where(here | here[:, None] | (stored == 0), 0, self.inverse)
        # `products` is of y before it lost that share, which changes one entry of the column.
        taken = jnp.where((jnp.arange(size) == newest) & ~here, share, 0)
        column = (here + taken - dot(inverse, products)) * reciprocal(curvature)
        return Pairs(
            put(self.steps, step, slot),
            put(self.changes, change, slot),
            jnp.where(here, column[:, None], inverse),
            jnp.where(here, curvature, self.curvatures),
            jnp.where(here, dot(step, grad), along),
        ), pair

    def direction(self, diagonal: Array, grad: Array) -> Array:
        """−H∇f, where H is this diagonal changed by the BFGS update of each pair."""
        p = dot(self.inverse, self.along)
        rest = diagonal * (grad - dot(p, self.changes))
        q = dot(self.curvatures * p - dot(self.changes, rest), self.inverse)
        return -(rest + dot(q, self.steps))


def _conjugate(pair: Pair, last: Pair, overlap: Array, is_allowed: Array) -> tuple[Pair, Array]:
    """The pair less the share of the last that makes them conjugate, and that share.

    On a parabola this is the pair that an exact line search would have given, so the method keeps
    pace with conjugate gradients at no further evaluation (after Vlček and Lukšan). There the
    `overlap`, the last s times this y, equals this s times the last y.
    """
    share, mirrored = overlap / last.curvature, dot(pair.step, last.change)
    left, asymmetry = pair.curvature - share * mirrored, overlap - mirrored
    is_parabola = asymmetry / last.curvature * asymmetry < pair.curvature / 100
    is_allowed &= is_parabola & (left > pair.curvature / 1000)
    share = jnp.where(is_allowed, share, 0)
    step, change = pair.step - share * last.step, pair.change - share * last.change
    return Pair(step, change, jnp.where(is_allowed, left, pair.curvature)), share
