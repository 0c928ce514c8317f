"""Which entries of y a gap in x belongs to, and what the model sees in its place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._kernel import take
from ._linalg import length
from ._params import broadcasts_to
from ._pytree import is_traced

# Values beyond the range show in a maximum or a sum, but count only if NaN does too, as it does not
# in `nanmax`. Those within it are for a threshold, a median or a category.
_LEVELS = 1, -1, 2, np.nan, 0, 0.21, 0.42, 0.63, 0.84


class Rows(NamedTuple):
    """How a leaf of x lines up with y, whatever their lengths."""

    ndims: tuple[int, int]
    axes: tuple[int, ...]
    """The leaf's axes that run along those of y."""
    leads: bool
    """Whether they run along y's first axes, and not its last."""

    @classmethod
    def of(cls, leaf: tuple[int, ...], y: tuple[int, ...]) -> Rows | None:
        axes = _row_axes(leaf, y)
        if axes is None or _fits_both_ends(leaf, y):
            return None
        lengths = tuple(leaf[axis] for axis in axes)
        leads = lengths == y[: len(axes)] or not broadcasts_to(lengths, y)
        return cls((len(leaf), len(y)), axes, leads)

    def in_y(self, flags: Any) -> Any:
        """A mask of y, from one of the leaf."""
        rows = flags.any(axis=tuple(axis for axis in range(flags.ndim) if axis not in self.axes))
        return rows.reshape(rows.shape + (1,) * (self.ndims[1] - rows.ndim) * self.leads)


def predicted_gaps(leaf: Any, rows: Rows | None, shape: tuple[int, ...]) -> Any:
    """The entries of a prediction that a leaf's gaps belong to, by the `rows` that the fit saw.

    The shapes of a prediction would mislead, as with two predictors at two points.
    """
    gaps = leaf != leaf
    if rows and rows.ndims == (leaf.ndim, len(shape)):
        gaps = rows.in_y(gaps)
    elif not (rows and rows.ndims[0] == rows.ndims[1]) and leaf.shape not in ((), shape):
        return False  # only a leaf that went with y entry by entry is sure to broadcast like it
    return broadcasts_to(gaps.shape, shape) and gaps


def clean_predictor(x: Any, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Fill the gaps of one leaf of x.

    Also returns the entries of y, which has this `shape`, where the leaf is missing or infinite.
    """
    xp = jnp if is_traced(x) else np
    leaf, none = xp.asarray(x), np.False_
    if xp is np and np.isfinite(leaf).all():
        return x, none, none
    rows = Rows.of(leaf.shape, shape)
    if rows is None and not _fits_both_ends(leaf.shape, shape):
        if xp is np and np.isnan(leaf).any():
            raise ValueError(
                f"x has NaN in an array of shape {leaf.shape}, which has no rows of y's {shape}"
            )
        return x, none, none
    if rows is None:
        if xp is np and np.isnan(leaf).any():
            raise ValueError(
                f"x has NaN in an array of shape {leaf.shape}, which could run along the first or "
                f"the last axes of y's {shape}. Give it as many axes as y."
            )
        return x, none, ~xp.isfinite(leaf).all()
    return filled(leaf, rows), rows.in_y(xp.isnan(leaf)), rows.in_y(xp.isinf(leaf))


def filled(leaf: Any, rows: Rows, level: Any = None) -> Any:
    """With its largest value in each gap, or one at this `level`: 0 and 1 span its range."""
    xp = jnp if is_traced((leaf, level)) else np
    finite = xp.isfinite(leaf)

    def largest(values: Any, allowed: Any) -> Any:
        return xp.max(xp.where(allowed, values, -np.inf), axis=rows.axes, keepdims=True)

    filler = most = largest(leaf.real, finite)
    if level is not None:
        least = -largest(-leaf.real, finite)
        within = largest(leaf.real, finite & (leaf.real <= least + level * (most - least)))
        edge = xp.where(level < 0, least, most)
        beyond = edge + level * xp.where(edge == 0, 1, abs(edge))  # never from above 0 to below
        filler = xp.where((level >= 0) & (level <= 1), within, beyond)
    return xp.where(finite, leaf, xp.where(xp.isfinite(most), filler, 1))


def depends_on_filler(curve: Callable[[Array], Array], like: Array, eps: float) -> Array:
    """The entries of `curve(level)` that change with the level at which the gaps are `filled`."""
    levels = jnp.array(_LEVELS, like.real.dtype)

    def compare(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (first, found), level = carry, take(levels, i)
        new = curve(level).astype(like.dtype)
        first = jnp.where(i == 0, new, first)
        size = length(jnp.where(jnp.isfinite(new), new, 0).ravel()) / max(new.size, 1)
        differs = ~jnp.isclose(new, first, 100 * eps, 100 * eps * size, equal_nan=True)
        return first, jnp.where(jnp.isnan(level), found & differs, found | differs)

    return lax.fori_loop(0, len(levels), compare, (like, jnp.zeros(like.shape, bool)))[1]


def _fits_both_ends(leaf: tuple[int, ...], y: tuple[int, ...]) -> bool:
    return len(leaf) < len(y) and leaf == y[: len(leaf)] == y[-len(leaf) :]


def _row_axes(leaf: tuple[int, ...], y: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes of a leaf of x that run along those of y: its first, or else its last."""
    if not leaf or not y:
        return None
    shared = min(len(leaf), len(y))
    if leaf[:shared] == y[:shared] or broadcasts_to(leaf, y):
        return tuple(range(shared))
    if leaf[-len(y) :] == y:
        return tuple(range(len(leaf) - len(y), len(leaf)))
    return (0,) if leaf[0] == y[0] else None
