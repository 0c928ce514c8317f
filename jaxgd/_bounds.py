"""Bounds and fixed parameters. A fixed entry is one whose two bounds are its start."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._data import is_number
from ._params import Layout, Parameters, spread
from ._pytree import PyTree, is_array, is_traced, record


class Box(NamedTuple):
    lower: Array
    upper: Array

    @property
    def fixed(self) -> Array:
        return self.lower == self.upper

    def clip(self, x: Array) -> Array:
        return jnp.minimum(jnp.maximum(x, self.lower), self.upper)

    def touches(self, x: Array) -> Array:
        return (x <= self.lower) | (x >= self.upper)

    def holds(self, x: Array, grad: Array) -> Array:
        """The entries that cannot move: fixed, or pressed against a bound by the gradient."""
        return ((x <= self.lower) & (grad > 0)) | ((x >= self.upper) & (grad < 0)) | self.fixed

    def room(self, x: Array, direction: Array) -> Array:
        """How many times `direction` fits before it first meets a bound."""
        wall = jnp.where(direction > 0, self.upper, self.lower)
        return jnp.min(jnp.where(direction != 0, (wall - x) / direction, jnp.inf))


@record
class Limits:
    """The user's `bounds` and `fixed`, as one array for each parameter leaf."""

    lower: list[Any]
    upper: list[Any]
    fixed: list[Any]

    def box(self, layout: Layout, start: Array) -> Box:
        fixed = layout.flatten(self.fixed) != 0
        sides = (jnp.where(fixed, start, layout.flatten(s)) for s in (self.lower, self.upper))
        return Box(*sides)

    def count_free(self, layout: Layout) -> int:
        """On the host, so the limits must not be traced."""
        leaves = zip(*jax.tree.map(np.asarray, (self.lower, self.upper, self.fixed)), layout.sizes)
        return sum(
            round(size * np.mean((low < high) & ~fixed)) for low, high, fixed, size in leaves
        )


def read_limits(bounds: Any, fixed: Any, start: Parameters, pairs: bool) -> Limits | None:
    """Check and spread `bounds` and `fixed`. `pairs` admits scipy's sequence of `(lo, hi)`."""
    if bounds is None and fixed is None:
        return None
    # A list of tuples is how `scipy.optimize.minimize` spells pairs, even if this is a fit.
    is_scipys = type(bounds) is list and all(type(row) is tuple for row in bounds)
    lower, upper = sides(bounds, start.tree, pairs or is_scipys)
    limits = Limits(
        spread(lower, start.tree, "the lower bound", -np.inf),
        spread(upper, start.tree, "the upper bound", np.inf),
        read_fixed(fixed, start.tree),
    )
    for i, (low, high, leaf) in enumerate(zip(limits.lower, limits.upper, start.leaves)):
        limits.lower[i], limits.upper[i] = (_as_float(side, leaf) for side in (low, high))
        if is_traced((low, high)):
            continue
        low, high = np.broadcast_arrays(low, high)
        if leaf.dtype.kind == "c" and np.isfinite([low, high]).any():
            raise ValueError(
                f"bounds: {start.name}{start.paths()[i]} is complex, so it has no order"
            )
        if not np.all(low <= high):
            index = tuple(np.argwhere(~(low <= high))[0].tolist())
            raise ValueError(
                f"bounds are crossed or NaN for {start.name}{start.paths()[i]}"
                f"{list(index) or ''}: lower {low[index]}, upper {high[index]}"
            )
    return limits


def _as_float(side: Any, leaf: Any) -> Any:
    return side.astype(jnp.finfo(leaf.dtype).dtype)


def read_fixed(fixed: Any, tree: PyTree) -> list[Any]:
    """A boolean array for each parameter leaf, from booleans or from a list of keys."""
    if isinstance(fixed, str):
        fixed = [fixed]
    if isinstance(fixed, list | tuple | set | frozenset) and all(isinstance(k, str) for k in fixed):
        fixed = dict.fromkeys(fixed, True) or None
    masks = spread(fixed, tree, "fixed", False)
    if any(mask.dtype != bool for mask in masks):
        raise TypeError(
            "fixed takes booleans shaped like the start, or a list of its keys. "
            "Fixed entries keep the value that they have in the start."
        )
    return masks


def sides(bounds: Any, tree: PyTree, pairs: bool) -> tuple[Any, Any]:
    """`(lower, upper)`, from any spelling of bounds. `tree` is the start, or None if unknown."""
    if bounds is None:
        return None, None
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    rows = list(bounds) if isinstance(bounds, list | tuple) or np.ndim(bounds) else []
    if pairs and rows and all(map(_is_pair, rows)) and _reads_as_pairs(bounds, rows, tree):
        lower, upper = _with_infinities(rows, axis=1).T
        is_scalar = is_array(tree) and not tree.shape and len(rows) == 1
        return (lower[0], upper[0]) if is_scalar else (lower, upper)
    if len(rows) != 2:
        raise ValueError(
            "bounds must be (lower, upper), each a number, None or a tree like the start"
            + (", or one (lo, hi) pair for each variable" if pairs else "")
        )
    return rows[0], rows[1]


def _is_pair(row: Any) -> bool:
    if isinstance(row, np.ndarray):
        return row.shape == (2,)
    is_side = (
        [item is None or is_number(item) for item in row] if type(row) in (list, tuple) else []
    )
    return is_side == [True, True]


def _with_infinities(rows: list[Any], axis: int) -> np.ndarray:
    """The rows as floats, with None as -inf first along `axis` and as inf second."""
    table = np.array([[item is None for item in row] for row in rows])
    infinities = np.expand_dims([-np.inf, np.inf], 1 - axis)
    return np.where(table, infinities, np.array([list(row) for row in rows], dtype=float))


def _reads_as_pairs(bounds: Any, rows: list[Any], tree: PyTree) -> bool:
    if len(rows) != 2:
        return True
    is_two_arrays = not is_array(bounds) and any(map(is_array, rows))
    if is_two_arrays or (is_array(tree) and tree.shape != (2,)):
        return False
    as_sides, as_pairs = _with_infinities(rows, axis=0), _with_infinities(rows, axis=1).T
    sides_valid, pairs_valid = (np.all(lower <= upper) for lower, upper in (as_sides, as_pairs))
    # A reading that fixes both variables leaves nothing to solve.
    sides_valid &= list(rows[0]) != list(rows[1])
    pairs_valid &= any(low != high for low, high in rows)
    if sides_valid and pairs_valid and not np.array_equal(as_sides, as_pairs):
        raise ValueError(
            f"bounds={bounds!r} is ambiguous: it could be (lower, upper) or a (lo, hi) pair for "
            "each variable. Pass lower and upper as arrays: "
            "bounds=(np.array([lo0, lo1]), np.array([hi0, hi1]))."
        )
    return bool(pairs_valid and not sides_valid)
