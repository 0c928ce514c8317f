"""The norms of groups of entries, and their proximal map with a step size for each entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._linalg import reciprocal
from ._pytree import record, static

_MOST_STEPS = 50


@record
class Groups:
    member: Any
    """The number of each entry's group."""
    count: int = static()

    @classmethod
    def of(cls, labels: np.ndarray) -> Groups:
        names, member = np.unique(labels, return_inverse=True)
        return cls(member.reshape(labels.shape), len(names))

    def _sums(self, a: Array) -> Array:
        return jax.ops.segment_sum(a.ravel(), self.member.ravel(), self.count)

    def norms(self, x: Array) -> Array:
        squares = self._sums((x * jnp.conj(x)).real)
        return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)

    @jax.jit  # an eager solve traces its prox in every call
    def shrink(self, x: Array, amounts: Array) -> Array:
        """x·r / (r + amounts), where r is the norm of the result in each group."""

        def newton(norm: Array, x: Array, amounts: Array) -> Array:
            """On 1 / ‖x / (r + amounts)‖ = 1, which is linear in r if the amounts are equal."""
            inverse = reciprocal(norm[self.member] + amounts)
            size = self.norms(x * inverse)
            slope = self._sums((x * inverse * jnp.conj(x * inverse)).real * inverse)
            return jnp.maximum(norm + size**2 * (size - 1) * reciprocal(slope), 0)

        def goes_on(carry: tuple) -> Array:
            last, norm, count = carry
            return jnp.any(norm > last * (1 + jnp.finfo(norm.dtype).eps ** 0.5)) & (count > 0)

        known = lax.stop_gradient((x, amounts))
        excess = jnp.maximum(jnp.abs(known[0]) - known[1], 0)
        widest, is_even = known[1].max(), known[1].min() == known[1].max()
        # Both are lower bounds, and with equal amounts the second is exact.
        least = jnp.maximum(self.norms(excess), self.norms(known[0]) - widest)
        _, norm, _ = lax.while_loop(
            goes_on,
            lambda carry: (carry[1], newton(carry[1], *known), carry[2] - 1),
            (jnp.where(is_even, least, -1), least, _MOST_STEPS),
        )
        norm = newton(norm, x, amounts)[self.member]  # which carries the derivative
        keeps = (norm > 0) | (amounts == 0)
        return jnp.where(keeps, x - x * (amounts * reciprocal(norm + amounts)), 0)
