"""The shape of a `projection`'s set at a minimum, for error bars."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._linalg import length, reciprocal


class Constraint(NamedTuple):
    """Near the minimum x, the best point of the set is x + Du for the u that minimises
    f(x + Du) + ½‖Su‖², where D is `along` and S is `springs`.
    """

    along: Array
    """The derivative of the projection, which removes the directions that leave the set."""
    springs: Array
    """They hold u in those directions. In the rest they are the pull of a curved surface."""
    normals: Array
    """How many directions leave the set."""

    @classmethod
    def at(
        cls, project: Callable[[Array], Array], x: Array, grad: Array, rate: Array
    ) -> Constraint:
        """`rate` is about the inverse of f's largest curvature."""
        eps = jnp.finfo(x.dtype).eps
        # A short step, and a stable one, or a leftover gradient would carry small units to a wall.
        short = eps**0.35 * length(x) * reciprocal(length(grad))
        step, rate = lax.stop_gradient((jnp.where((short > 0) & (short < rate), short, rate), rate))
        along = lax.stop_gradient(jax.jacfwd(project)(x - step * grad))
        kept, directions = jnp.linalg.eigh(along)
        bend = jnp.where(1 - kept > 4 * eps * len(x), 1 - kept, 0)
        stiffness = jnp.where(kept < 0.5, 1 / rate, bend / step)
        springs = (directions * jnp.sqrt(stiffness)).T * (jnp.diagonal(along) != 1)
        return cls(along, springs, jnp.sum(kept < 0.5, dtype=jnp.int32))

    @property
    def walls(self) -> Array:
        """The variables that cannot move at all."""
        return jnp.diagonal(self.along) < jnp.finfo(self.along.dtype).eps ** 0.5
