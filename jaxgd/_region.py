"""The box that a global search draws its points from."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.stats import qmc

from ._bounds import sides
from ._data import as_arrays, is_number
from ._precision import Precision
from ._pytree import PyTree, is_array, is_traced


def read_region(bounds: Any, precision: Precision) -> tuple[PyTree, PyTree]:
    """Finite `(lower, upper)` as two trees of equal shapes, which are the shapes of x."""
    lower, upper = (
        as_arrays(_as_vector(side), "bounds") for side in sides(bounds, None, pairs=True)
    )
    if lower is None or upper is None:
        raise ValueError("bounds must give a finite lower and upper side to draw points between")
    if is_number(lower) or is_array(lower):
        lower = jax.tree.map(lambda _, side=lower: side, upper)
    elif is_number(upper) or is_array(upper):
        upper = jax.tree.map(lambda _, side=upper: side, lower)
    if jax.tree.structure(lower) != jax.tree.structure(upper):
        raise ValueError("bounds: lower and upper must have the same keys, to draw points between")

    def widen(side: Any, other: Any) -> Any:
        shape = np.broadcast_shapes(np.shape(side), np.shape(other))
        if is_traced(side):
            return jnp.broadcast_to(precision.cast(side), shape)
        if not np.isfinite(side).all():
            raise ValueError("bounds must be finite, to draw points between them")
        return np.broadcast_to(precision.cast(np.asarray(side)), shape)

    return jax.tree.map(widen, lower, upper), jax.tree.map(widen, upper, lower)


def _as_vector(side: Any) -> Any:
    return list(side) if isinstance(side, tuple) and all(map(is_number, side)) else side


def raw_bounds(bounds: Any) -> PyTree:
    """The bounds as a tree, for the precision rule."""
    return (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds


def as_key(key: Any) -> jax.Array:
    """A typed key from None, a seed, or a key of either style."""
    if key is None or (jnp.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer)):
        return jax.random.key(0 if key is None else key)
    return key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


@functools.lru_cache(maxsize=4)
def _sobol(count: int, dimension: int) -> np.ndarray:
    return qmc.Sobol(dimension, rng=0).random_base2((count - 1).bit_length())[:count]


def sobol_points(region: tuple[PyTree, PyTree], count: int, key: Any) -> PyTree:
    """`count` stacked points. A key shifts them all, around the box, by one random amount."""
    (lows, structure), highs = jax.tree.flatten(region[0]), jax.tree.leaves(region[1])
    edges = np.cumsum([low.size for low in lows])
    unit = _sobol(count, int(edges[-1]))
    if key is not None:
        shift = jax.random.uniform(as_key(key), unit.shape[1:], np.float32)  # in either mode
        unit = (unit.copy() + (shift if is_traced(shift) else np.asarray(shift))) % 1
    return structure.unflatten(
        (low + (high - low) * unit[:, end - low.size : end].reshape(count, *low.shape)).astype(
            low.dtype
        )
        for low, high, end in zip(lows, highs, edges)
    )
