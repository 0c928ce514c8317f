"""Error bars: from a fit's Jacobian, or from the Hessian of a negative log-likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ._linalg import dot, norm, reciprocal
from ._objective import Linearisation


class Errors(NamedTuple):
    stderr: Array
    """A flat vector."""
    root: Array
    """L, with LLᵀ the covariance of all that is determined. It keeps digits that LLᵀ would lose."""


def from_jacobian(model: Linearisation, free: Array, sigma: Array, eps: float) -> Errors:
    """The errors of sigma² (JᵀJ)⁻¹: infinite for a parameter that takes part in a dependence."""
    r, inverse, _ = model.factor
    eye = jnp.eye(len(free), dtype=r.dtype)
    dropped = free & (jnp.sum(jnp.abs(inverse), axis=0) == 0)
    # Column k of R⁻¹R says which of the kept columns add up to column k.
    mixture = jnp.abs(jnp.sum(inverse[:, :, None] * r, axis=1) - eye) if len(free) <= 12 else jnp.abs(dot(inverse, r) - eye)
    undetermined = jnp.sum(jnp.where(dropped, mixture, 0), axis=1) > eps**0.5
    scale = sigma * reciprocal(model.norms)
    stderr = jnp.where(undetermined, jnp.inf, scale * norm(inverse))
    return Errors(stderr, scale[:, None] * inverse)


def matrix(stderr: Any, root: Any) -> Any:
    """The covariance matrix. An infinite or NaN error fills its parameter's row and column."""
    xp = np if isinstance(root, np.ndarray) else jnp
    cov = xp.sum(root[..., :, None, :] * root[..., None, :, :], axis=-1) if xp is jnp and root.shape[-1] < 8 else root @ xp.swapaxes(root, -1, -2)
    odd = xp.where(xp.isfinite(stderr), 0, stderr)
    odd = odd[..., :, None] + odd[..., None, :]
    return xp.where(xp.isfinite(odd), cov, odd)
