"""JAX's operations that only move entries about, for NumPy arrays that hold anything."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def _broadcast(a: np.ndarray, shape: Sequence[int], broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, a.shape))
    return [np.broadcast_to(a.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)]


def _pad(a: np.ndarray, filler: np.ndarray, padding_config: Any) -> Any:
    for axis, (low, high, between) in enumerate(padding_config):
        places = low + np.arange(a.shape[axis]) * (between + 1)
        order = np.full(places[-1] + 1 + high, -1)
        kept = (places >= 0) & (places < len(order))
        order[places[kept]] = np.flatnonzero(kept)
        a = np.insert(a, a.shape[axis], filler, axis).take(order, axis)
    return [a]


def _window(shape: Sequence[int], starts: Sequence[int], sizes: Sequence[int]) -> Any:
    corner = (min(max(start, 0), n - size) for start, n, size in zip(starts, shape, sizes))
    return (*(slice(start, start + size) for start, size in zip(corner, sizes)), ...)


def _update(a: np.ndarray, patch: np.ndarray, *starts: int) -> Any:
    a = a.copy()
    a[_window(a.shape, starts, patch.shape)] = patch
    return [a]


# Each takes the primitive's operands and parameters, and returns a list of its results.
MOVES: dict[str, Callable[..., list[np.ndarray]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: [np.concatenate(arrays, dimension)],
    "copy": lambda a: [a],
    "dynamic_slice": lambda a, *starts, slice_sizes: [a[_window(a.shape, starts, slice_sizes)]],
    "dynamic_update_slice": _update,
    "optimization_barrier": lambda *arrays: list(arrays),
    "pad": _pad,
    "reshape": lambda a, new_sizes, dimensions, **_: [
        np.transpose(a, dimensions or range(a.ndim)).reshape(new_sizes)
    ],
    "rev": lambda a, dimensions: [np.asarray(np.flip(a, dimensions))],
    "slice": lambda a, start_indices, limit_indices, strides: [
        a[(*map(slice, start_indices, limit_indices, strides or [1] * a.ndim), ...)]
    ],
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions: [np.squeeze(a, dimensions)],
    "stack": lambda *arrays, axis: [np.stack(arrays, axis)],
    "stop_gradient": lambda a: [a],
    "tile": lambda a, reps: [np.tile(a, reps)],
    "transpose": lambda a, permutation: [np.transpose(a, permutation)],
    "unstack": lambda a, axis: [np.moveaxis(a, axis, 0)[i, ...] for i in range(a.shape[axis])],
}
# Those that pick parameters out of a vector.
PICKS = ("reshape", "slice", "split", "squeeze", "unstack")
