"""Error bars: from a fit's Jacobian, or from the Hessian of a negative log-likelihood."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._constraint import Constraint
from ._linalg import Factor, dot, norm, qr, reciprocal
from ._objective import Linearisation, Objective


class Errors(NamedTuple):
    stderr: Array
    """A flat vector."""
    root: Array
    """L, with LLᵀ the covariance of all that is determined. It keeps digits that LLᵀ would lose.

    A fit's parameter that others can make up for has a row of zeros, and its column says how.
    """


def from_jacobian(
    model: Linearisation, free: Array, sigma: Array, eps: float, spread: Array | None = None
) -> Errors:
    """The errors of sigma² (JᵀJ)⁻¹: infinite for a parameter that takes part in a dependence.

    A `spread` takes the place of R⁻¹ as the root of that inverse.
    """
    r, inverse, _ = model.factor
    spread = inverse if spread is None else spread
    eye = jnp.eye(len(free), dtype=r.dtype)
    dropped = free & model.factor.dropped
    # Column k of R⁻¹R says which of the kept columns add up to column k.
    mixture = eye - dot(inverse, r)
    mixture = jnp.where(dropped & (jnp.abs(mixture) > eps**0.5), mixture, 0)
    undetermined = jnp.sum(jnp.abs(mixture), axis=1) > 0
    per_norm = reciprocal(model.norms)
    stderr = jnp.where(undetermined, jnp.inf, sigma * per_norm * norm(spread))
    amends = jnp.where(dropped[:, None], 0, mixture * model.norms)
    return Errors(stderr, per_norm[:, None] * (sigma * spread + amends))


def from_constrained_jacobian(
    model: Linearisation, constraint: Constraint, sigma: Array, eps: float
) -> Errors:
    """The errors of sigma² G⁻¹HG⁻¹, with H = JᵀJ along the set and G = H plus the set's springs."""

    def factored(columns: Array) -> Factor:
        return qr(jnp.pad(columns, ((0, 1), (0, 0))), eps * len(columns))

    jacobian = dot(model.factor.r * model.norms, constraint.along)
    columns = jnp.vstack([jacobian, constraint.springs]).T
    norms = norm(columns)
    factor = factored(columns * reciprocal(norms)[:, None])
    root = reciprocal(norms)[:, None] * factor.inverse
    share = factored(dot(jacobian, root).T).r
    kept = jnp.where(jnp.any(root != 0, axis=1), norms, 0)
    spread = kept[:, None] * dot(constraint.along, dot(root, share.T))
    model = Linearisation(model.length, norms, factor)
    return from_jacobian(model, ~constraint.walls, sigma, eps, spread)


def propagate(errors: Errors, gradients: Array) -> Array:
    """The errors of functions with these gradients, along the last axis, by a fit's parameters."""
    stderr, root = errors
    dropped = jnp.isinf(stderr) & jnp.all(root == 0, axis=1)
    directions = root + jnp.diag(dropped).astype(root.dtype)
    changes = jnp.abs(jnp.matmul(gradients, directions, precision="highest"))
    # Generous, because the directions were found one short step before the end.
    rounding = jnp.finfo(root.dtype).eps ** 0.25 * jnp.abs(gradients) @ jnp.abs(directions)
    is_free = jnp.any(dropped & (changes > rounding), axis=-1)
    return jnp.where(is_free, jnp.inf, norm(jnp.where(dropped, 0, changes)))


def from_likelihood(objective: Objective, x: Array, free: Array) -> Errors:
    """The errors of H⁻¹: infinite along a flat direction, and NaN if H is not that of a minimum."""
    eps, eye, fixed_x = objective.traits.eps, jnp.eye(len(x), dtype=x.dtype), lax.stop_gradient(x)
    grad, hessian, is_steady = lax.stop_gradient(_steady_hessian(objective, fixed_x, free))
    free &= is_steady
    hessian = jnp.where(free & free[:, None], hessian, 0)
    scale = reciprocal(jnp.sqrt(jnp.abs(jnp.diagonal(hessian))))
    values, vectors = jnp.linalg.eigh(hessian * scale * scale[:, None])
    axes = (scale[:, None] * vectors).T

    # A curved valley is flat only along its floor, which one more Newton step reaches.
    slopes = dot(axes, jnp.where(free, grad, 0))
    moves = jnp.where((values > eps**0.25) & (slopes**2 < 1e-4 * values), slopes / values, 0)
    floor = x - lax.stop_gradient(dot(moves, axes))
    # Measured along the axes, a small curvature is not lost in the rounding of the large ones.
    products = jnp.where(free, jax.vmap(objective.hessian_times(floor))(axes), 0)
    table = jnp.tril(dot(axes, products.T))
    curvatures = jnp.diagonal(table)

    flat = curvatures <= 4 * eps * len(x)
    table = jnp.where(flat | flat[:, None], eye, table + jnp.tril(table, -1).T)
    lower = jnp.linalg.cholesky(table)
    root = jax.scipy.linalg.solve_triangular(lower, ~flat[:, None] * axes, lower=True).T
    undetermined = jnp.sum(jnp.where(flat, jnp.abs(vectors), 0), axis=1) > eps**0.25
    stderr = jnp.where(undetermined, jnp.inf, norm(root))
    return Errors(jnp.where(curvatures.min() >= -(eps**0.4), stderr, jnp.nan), root)


def from_constrained_likelihood(objective: Objective, x: Array, constraint: Constraint) -> Errors:
    """As `from_likelihood`, for the likelihood on the set."""
    origin, (along, springs, _) = lax.stop_gradient(x), constraint

    def on_the_set(u: Array) -> Array:
        pull = dot(springs, u - origin)
        return objective.value(x + dot(along, u - origin)) + dot(pull, pull) / 2

    reduced = Objective(on_the_set, objective.traits)
    stderr, root = from_likelihood(reduced, origin, ~constraint.walls)
    root = dot(along, root)
    return Errors(jnp.where(jnp.isfinite(stderr), norm(root), stderr), root)


def _steady_hessian(objective: Objective, x: Array, free: Array) -> tuple[Array, Array, Array]:
    """The gradient, the Hessian, and whether each curvature holds over a step too short to matter.

    It does not for a parameter that has run off along a plateau, such as the degrees of freedom of
    Student's t on normal data. That one's curvature is rounding, which would spoil the rest.
    """

    def step(x: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        point, hessian = objective.evaluate(x), objective.hessian(x)
        error = reciprocal(jnp.sqrt(jnp.abs(jnp.diagonal(hessian))))
        rounding = objective.traits.eps * jnp.abs(point.value)
        unseen = jnp.abs(point.grad) * error + 10 * jnp.sqrt(rounding)  # in standard errors
        # Away from 0, where a domain is least likely to end.
        outwards = jnp.sign(x) * jnp.minimum(error * jnp.minimum(unseen, 0.01), jnp.abs(x))
        return x + jnp.where(free, outwards, 0), (point.grad, hessian)

    grads, hessians = lax.scan(step, x, length=3)[1]  # rounding can repeat itself once
    curvatures = jnp.diagonal(hessians, axis1=1, axis2=2)
    has_changed = jnp.abs(jnp.diff(curvatures, axis=0)) > jnp.abs(curvatures[:-1]) / 2
    return grads[0], hessians[0], ~has_changed.any(axis=0)


def matrix(stderr: Any, root: Any) -> Any:
    """The covariance matrix. An infinite or NaN error fills its parameter's row and column."""
    xp = np if isinstance(root, np.ndarray) else jnp
    cov = root @ root.mT if xp is np else jnp.matmul(root, root.mT, precision="highest")
    odd = xp.where(xp.isfinite(stderr), 0, stderr)
    odd = odd[..., :, None] + odd[..., None, :]
    return xp.where(xp.isfinite(odd), cov, odd)
