"""How residuals add up to an objective, and the weights that give it a Gauss-Newton model."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ._linalg import norm, root

# rho(z) for z = (residual / loss_scale)², with scipy's names. Each is z near 0.
ROBUST: dict[str, Callable[[Array], Array]] = {
    "huber": lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.maximum(z, 1)) - 1),
    "soft_l1": lambda z: 2 * z / (jnp.sqrt(1 + z) + 1),
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}


class Loss:
    """Half the sum of squares."""

    def value(self, residual: Array, sum_of_squares: Array | None = None) -> Array:
        return (jnp.sum(jnp.square(residual)) if sum_of_squares is None else sum_of_squares) / 2

    def length(self, residual: Array, norm: Array) -> Array:
        return norm

    def excludes(self, residual: Array) -> Array:
        """Which finite residuals have no finite loss."""
        return jnp.zeros(residual.shape, bool)

    def reweigh(self, residual: Array) -> tuple[Array | None, Array]:
        """Row weights w and residuals s: the gradient is (wJ)ᵀs and the Hessian near (wJ)ᵀ(wJ)."""
        return None, residual


class _Weighted(Loss):
    def length(self, residual: Array, norm: Array) -> Array:
        return jnp.sqrt(2 * self.value(residual))


class Robust(_Weighted):
    """The sum of scale² rho((residual / scale)²) / 2."""

    def __init__(self, name: str, scale: Array) -> None:
        self.rho = ROBUST[name]
        self.scale = scale

    def value(self, residual: Array, sum_of_squares: Array | None = None) -> Array:
        return jnp.sum(self.rho(jnp.square(residual / self.scale))) * jnp.square(self.scale) / 2

    def derivatives(self, residual: Array) -> tuple[Array, Array]:
        """For each term: its slope over the residual, and its second derivative."""

        def slope(z: Array) -> Array:
            return jax.jvp(self.rho, (z,), (jnp.ones_like(z),))[1]

        z = jnp.square(residual / self.scale)
        first, second = jax.jvp(slope, (z,), (2 * z,))
        return first, first + second

    def sigma(self, residual: Array, present: Array, dof: Array, known: bool) -> Array:
        """The σ for which σ²(JᵀJ)⁻¹ is the covariance of this estimate, by Huber's formula."""
        slope, curvature = self.derivatives(residual)[0], self._curvature(residual, present, dof)
        points = jnp.sum(present, dtype=residual.dtype)
        mean = jnp.sum(curvature, where=present) / points
        if known:
            sigma = 1 / jnp.sqrt(mean)
        else:
            variance = jnp.sum(jnp.square(curvature - mean), where=present) / points
            correction = 1 + (1 - dof / points) * variance / jnp.square(mean)
            sigma = correction * norm(slope * residual) / (jnp.sqrt(dof.astype(mean.dtype)) * mean)
        return jnp.where(mean > 0, sigma, jnp.inf)

    def _curvature(self, residual: Array, present: Array, dof: Array) -> Array:
        """A scale below the noise holds more than its share of residuals, drawn there by the fit.

        Then, as for a median, the curvature comes from the slopes on either side of a window.
        """
        logs = jnp.log(jnp.maximum(jnp.abs(residual), self.scale / 10))
        middle = logs.max()
        for _ in range(5):  # outliers count as if they were nearer; a median would need a sort
            middle = jnp.mean(jnp.minimum(logs, middle + 1), where=present)
        typical = jnp.exp(middle)
        excess = 1 - jnp.square(self.scale / (2 * typical))
        is_needed = excess > 1e-3
        window = 4.5 * typical * jnp.sqrt(jnp.where(is_needed, excess, 1))
        window *= jnp.maximum(dof, 1).astype(logs.dtype) ** (-1 / 3)
        above, below = (r * self.derivatives(r)[0] for r in (residual + window, residual - window))
        return jnp.where(is_needed, (above - below) / (2 * window), self.derivatives(residual)[1])

    def reweigh(self, residual: Array) -> tuple[Array, Array]:
        slope, curvature = self.derivatives(residual)
        # Outliers have no positive curvature of their own; lend them some.
        weight = jnp.sqrt(jnp.maximum(curvature, slope / 4))
        return weight, jnp.where(weight > 0, slope * residual / weight, 0)


class Poisson(_Weighted):
    """Half the deviance of `counts`. Its "residuals" are the expected counts."""

    def __init__(self, counts: Array) -> None:
        self.counts = counts

    def value(self, residual: Array, sum_of_squares: Array | None = None) -> Array:
        seen = self.counts > 0
        # The second term is 0, but gives an empty bin its derivative by the count.
        empty = residual - self.counts * jnp.log(jnp.where(seen | (residual <= 0), 1, residual))
        counts = jnp.where(seen, self.counts, 1)
        ratio = jnp.where(seen, residual, 1) / counts
        # With the rounded ratio in both places, its rounding error cancels.
        terms = jnp.where(seen, counts * (ratio - 1 - jnp.log(ratio)), empty)
        return jnp.sum(jnp.where(residual < 0, jnp.nan, terms))

    def excludes(self, residual: Array) -> Array:
        return (residual < 0) | ((residual == 0) & (self.counts > 0))

    def reweigh(self, residual: Array) -> tuple[Array, Array]:
        # Fisher's weight 1 / expected would make a wall of an empty bin that expects nothing.
        # All the bins below this floor expect a thousandth of a count, so error bars can ignore it.
        seen = self.counts > 0
        variance = jnp.where(seen, residual, jnp.maximum(residual, 1e-3 / len(residual)))
        weight = 1 / root(variance)
        return weight, jnp.where(seen, residual - self.counts, variance) * weight


def check_loss(name: str, scale: float, extra: tuple[str, ...] = ()) -> None:
    if name not in (known := ("linear", *ROBUST, *extra)):
        raise ValueError(f"loss must be one of {', '.join(known)}, not {name!r}")
    if jnp.ndim(scale) or not (isinstance(scale, jax.core.Tracer) or 0 < scale < float("inf")):
        raise ValueError(f"loss_scale must be one positive number, not {scale!r}")
