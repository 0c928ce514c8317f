"""The units of the variables, as a symmetric matrix such as a Hessian shows them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._linalg import length, reciprocal

type Linear = Callable[[Array], Array]

_PROBES = 8
_MOST_SWEEPS = 8


def stiffness(row_norms: Callable[[Array], Array], like: Array) -> Array:
    """Scales d for which each row of H / ddᵀ has a norm near 1, by Ruiz's iteration.

    `row_norms(w)` gives those of H·diag(w). A row of zeros has a scale of 0.
    """

    def sweep(carry: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        scales, _, count = carry
        error = jnp.log(row_norms(reciprocal(scales)) / scales) / 2
        is_known = jnp.isfinite(error)
        # Following every small difference would only pass on the noise of an estimate.
        ignored = jnp.clip(error - jnp.mean(error, where=is_known), -0.3, 0.3)
        scales = jnp.where(is_known, scales * jnp.exp(error - ignored), 0)
        return scales, jnp.any(is_known & (jnp.abs(error) > 1)), count + 1

    start = jnp.ones_like(like), jnp.bool_(True), 0
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < _MOST_SWEEPS), sweep, start)[0]


def estimated_row_norms(times: Linear, weights: Array) -> Array:
    """Those of H·diag(weights), from its products with a few vectors of random signs."""

    def add(count: Array, total: Array) -> Array:
        signs = jax.random.rademacher(jax.random.key(count), weights.shape, weights.dtype)
        return jnp.hypot(total, times(weights * signs))

    return lax.fori_loop(0, _PROBES, add, jnp.zeros_like(weights)) / _PROBES**0.5


def inverse_curvature(hessian_times: Linear, like: Array, held: Array | bool = False) -> Array:
    """Roughly, among the variables that are not `held`; 1 if there is none."""
    probe = jnp.where(held, 0, jnp.cos(jnp.arange(len(like), dtype=like.dtype)))
    rate = length(probe) / length(jnp.where(held, 0, hessian_times(probe)))
    return jnp.where(jnp.isfinite(rate) & (rate > 0), rate, 1)
