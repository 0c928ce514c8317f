"""The one ratio test, which Newton and Levenberg-Marquardt share."""

import jax.numpy as jnp
from jax import Array


def agreement(actual: Array, predicted: Array, noise: Array) -> Array:
    """The actual gain over the predicted one. It tends to 1 where both are lost in rounding."""
    return jnp.where(predicted > 0, (actual + noise) / (predicted + noise), -1)


def is_acceptable(ratio: Array) -> Array:
    return ratio > 1e-4


def resize(radius: Array, length: Array, ratio: Array) -> Array:
    """The next radius, after a step of this `length`. A NaN ratio shrinks it."""
    growth = jnp.where(jnp.abs(ratio - 1) < 0.01, 4, jnp.where(ratio > 0.75, 2, 1))
    shrinkage = jnp.where(ratio > -1, 0.5, 0.25)
    return jnp.where(
        ratio > 0.25, jnp.maximum(radius, growth * length), shrinkage * jnp.minimum(radius, length)
    )
