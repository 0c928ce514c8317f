"""The shape of a `projection`'s set at a minimum, for error bars."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._balance import Linear, inverse_curvature
from ._linalg import dot, length, reciprocal


def just_outside(x: Array, grad: Array, longest: Array) -> tuple[Array, Array]:
    """A point downhill of x, past any constraint that holds x, and the step size that led there."""
    eps = jnp.finfo(x.dtype).eps
    # A short step, or a leftover gradient would carry small units to a wall.
    short = eps**0.35 * length(x) * reciprocal(length(grad))
    step = lax.stop_gradient(jnp.where((short > 0) & (short < longest), short, longest))
    least = 4 * eps * jnp.abs(x)  # which rounding cannot hide
    return x - jnp.where(jnp.abs(step * grad) < least, jnp.sign(grad) * least, step * grad), step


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
    def at(cls, project: Callable, x: Array, grad: Array, hessian_times: Linear) -> Constraint:
        """Only the rough size of f's Hessian matters."""
        eps, rate = jnp.finfo(x.dtype).eps, lax.stop_gradient(inverse_curvature(hessian_times, x))
        outside, step = just_outside(x, grad, rate)
        along = jax.jacfwd(project)(outside)

        kept, directions = jnp.linalg.eigh(lax.stop_gradient(along))
        is_normal, is_curved = kept < eps**0.5, 1 - kept > 8 * eps * len(x)
        pulls = jnp.sqrt(jnp.where(is_normal, 1 / rate, is_curved * kept * (1 - kept) / step))
        springs = (directions * pulls).T * (jnp.diagonal(along) != 1)
        # Equal eigenvalues have no derivative, so that enters by a factor whose value is I.
        bend, units = (along - dot(along, along)) / step, directions * reciprocal(pulls)
        change = dot(units.T, dot(bend - lax.stop_gradient(bend), units))
        factor = jnp.linalg.cholesky(jnp.eye(len(x), dtype=x.dtype) + change, upper=True)
        return cls(along, dot(factor, springs), jnp.sum(is_normal, dtype=jnp.int32))

    @property
    def walls(self) -> Array:
        """The variables that cannot move at all."""
        return jnp.diagonal(self.along) < jnp.finfo(self.along.dtype).eps ** 0.5
