"""The user's parameters as a pytree, and as the flat real vector that the methods work on."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._data import as_array, is_data, is_number, is_pandas
from ._jaxpr import is_inexact
from ._precision import Precision
from ._pytree import PyTree, is_array, split


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf lies in the vector. A complex leaf is its real, then its imaginary part."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, leaves: Sequence[Any]) -> Layout:
        return cls(tuple(a.shape for a in leaves), tuple(np.dtype(a.dtype) for a in leaves))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("f8" if any(d.char in "dD" for d in self.dtypes) else "f4")

    @property
    def is_real(self) -> bool:
        return all(dtype.kind != "c" for dtype in self.dtypes)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(s) * (1 + (d.kind == "c")) for s, d in zip(self.shapes, self.dtypes)]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def flatten(self, leaves: Sequence[Any]) -> Array:
        """Real values for a complex leaf, such as masks and bounds, apply to both of its parts."""
        pieces = []
        for leaf, shape, dtype in zip(leaves, self.shapes, self.dtypes):
            leaf = jnp.broadcast_to(leaf, shape).ravel()
            parts = [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf, leaf]
            pieces += [part.astype(self.dtype) for part in parts[: 1 + (dtype.kind == "c")]]
        return jnp.concatenate(pieces)

    def unflatten(self, vector: Array) -> list[Array]:
        """Leading axes of `vector` become leading axes of every leaf."""
        leaves, end = [], 0
        for shape, dtype, size in zip(self.shapes, self.dtypes, self.sizes):
            start, end = end, end + size
            piece = lax.slice_in_dim(vector, start, end, axis=-1)
            if dtype.kind == "c":
                piece = lax.complex(piece[..., : size // 2], piece[..., size // 2 :])
            leaves.append(piece.reshape(vector.shape[:-1] + shape).astype(dtype))
        return leaves

    def unflatten_mask(self, mask: Array) -> list[Array]:
        return [leaf != 0 for leaf in self.unflatten(mask.astype(self.dtype))]


class Parameters:
    """A start, split into the `leaves` to optimise and the rest, which `join` puts back."""

    def __init__(self, start: PyTree, name: str, precision: Precision) -> None:
        self.name = name
        refuse_running_state(start, name)
        if is_data(start):
            self.tree = precision.cast(as_array(start, name))
        else:
            self.tree = with_float_numbers(start, name, precision)
        leaves, self.join = split(self.tree, is_parameter)
        self.leaves = [precision.cast(as_array(leaf, name)) for leaf in leaves]
        self.layout = Layout.of(self.leaves)
        if not self.layout.size:
            raise ValueError(f"{name} is empty: it holds no floating-point number to optimise")

    @property
    def structure(self) -> Any:
        """The user's tree with only the parameters in it, as optax and a prox want it."""
        only = jax.tree.map(lambda leaf: leaf if is_parameter(leaf) else None, self.tree)
        return jax.tree.structure(only)

    def require_finite(self) -> None:
        for i, leaf in enumerate(self.leaves):
            if not isinstance(leaf, jax.core.Tracer) and not np.isfinite(np.asarray(leaf)).all():
                raise ValueError(f"{self.name}{self.paths()[i]} is not finite: it holds NaN or inf")

    def paths(self) -> list[str]:
        pairs = jax.tree.leaves_with_path(self.tree)
        return [jax.tree_util.keystr(path) for path, leaf in pairs if is_parameter(leaf)]


def is_parameter(leaf: Any) -> bool:
    return is_array(leaf) and is_inexact(leaf)


def is_flag(leaf: Any) -> bool:
    """Whether this is an array in a start that is not optimised, such as a mask or an index."""
    return is_array(leaf) and not is_inexact(leaf)


def is_integer(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)


def with_float_numbers(node: Any, name: str, precision: Precision) -> PyTree:
    """Make arrays of the numbers in containers that the user wrote, but not in model classes."""
    if is_array(node) and not isinstance(node, np.number):
        return node
    if is_number(node):
        return precision.cast(node)
    if is_data(node) or is_pandas(node):
        array = as_array(node, name)
        is_typed = not isinstance(node, list) or any(map(is_array, node))
        return precision.cast(array if is_typed else array.tolist())
    if isinstance(node, dict | frozendict | list | tuple):
        if jax.tree_util.all_leaves([node]):
            raise TypeError(
                f"{name} holds a {type(node).__name__}, which JAX cannot look into. "
                "Convert it to a plain dict, list or tuple."
            )
        return jax.tree.map(
            lambda child: with_float_numbers(child, name, precision),
            node,
            is_leaf=lambda child: child is not node,
        )
    return node


def flat_batch(tree: PyTree, batch_dims: int, xp: Any = np, like: PyTree = None) -> Any:
    """The flat vectors of a batch of parameter trees, or of trees of masks shaped `like` them."""
    parts = []
    for leaf, model in zip(jax.tree.leaves(tree), jax.tree.leaves(tree if like is None else like)):
        if is_parameter(model):
            shape = *model.shape[:batch_dims], math.prod(model.shape[batch_dims:])
            rows = xp.asarray(leaf).reshape(shape)
            parts += [rows.real, rows.imag] if model.dtype.kind == "c" else [rows]
    return xp.concatenate(parts, axis=-1)


def names(tree: PyTree, root: str = "p") -> tuple[str, ...]:
    """A name for each entry of the flat vector, such as `peak.width` or `p[2]`."""
    result = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        if is_parameter(leaf):
            stem = "".join(
                f"[{key.idx}]"
                if hasattr(key, "idx")
                else "." + jax.tree_util.keystr((key,), simple=True)
                for key in path
            )
            stem = stem[1:] if stem.startswith(".") else root + stem
            entries = [
                stem + (str(list(index)) if index else "") for index in np.ndindex(leaf.shape)
            ]
            parts = (".real", ".imag") if leaf.dtype.kind == "c" else ("",)
            result += [entry + part for part in parts for entry in entries]
    return tuple(result)


def refuse_running_state(tree: PyTree, name: str) -> None:
    """Running statistics and counters look like weights, but must never be optimised."""

    def remedy(node: Any) -> str | None:
        if isinstance(node, Mapping) and "batch_stats" in node:
            return "pass variables['params'] alone"
        kinds = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(node).__mro__}
        if ("flax", "Variable") in kinds and ("flax", "Param") not in kinds:
            return "split it with `graph, params, state = nnx.split(model, nnx.Param, ...)`"
        holds_state = ("equinox", "StateIndex") in kinds and jax.tree.leaves(node.init)
        if ("equinox", "State") in kinds or (holds_state and any(map(is_array, holds_state))):
            return "build it with `model, state = eqx.nn.make_with_state(Model)(...)`"
        return None

    if is_data(tree):
        return
    for node in jax.tree.leaves(tree, is_leaf=lambda node: remedy(node) is not None):
        if how := remedy(node):
            raise ValueError(
                f"{name} holds running state (such as BatchNorm statistics or RNG counters) beside "
                f"its weights: {how}, and pass the state in args, or to train as model_state."
            )


def spread(spec: Any, tree: PyTree, name: str, default: Any) -> list[Any]:
    """One array for each parameter leaf of `tree`, from a prefix of it.

    `None`, and the keys that a dict leaves out, stand for `default`.
    """
    leaves = [leaf for leaf in jax.tree.leaves(tree) if is_parameter(leaf)]
    if spec is None or not leaves:
        return [np.asarray(default)] * len(leaves)
    if is_array(tree) or np.isscalar(spec) or (is_array(spec) and not spec.shape):
        if isinstance(spec, Mapping):
            raise ValueError(f"{name} has keys {list(spec)}, but the parameters there are an array")
        if isinstance(spec, list | tuple):
            spec = [default if item is None else item for item in spec]
        value = as_array(spec, name)
        for leaf in leaves:
            if not broadcasts_to(value.shape, leaf.shape):
                raise ValueError(
                    f"{name} has shape {value.shape}, but its parameter has {leaf.shape}"
                )
        return [value] * len(leaves)

    children = _children(tree)
    if is_pandas(spec):
        spec = spec.to_dict()
    if is_array(spec) or isinstance(spec, list | tuple):
        if not isinstance(tree, list | tuple) or len(spec) != len(children):
            raise ValueError(
                f"{name} has {len(spec)} entries in a row, but the parameters are a "
                f"{type(tree).__name__} of {list(children)}: give it the same form"
            )
        given = dict(zip(children, spec))
    else:
        given = dict(spec) if isinstance(spec, dict) else _children(spec)
    if unknown := [key for key in given if key not in children]:
        raise ValueError(
            f"{name} has the unknown key {unknown[0]!r}; the keys are {list(children)}"
        )
    return [
        value
        for key, child in children.items()
        for value in spread(given.get(key), child, f"{name}[{key!r}]", default)
    ]


def _children(node: PyTree) -> dict[Any, PyTree]:
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    labels = ("key", "name", "idx")
    return {
        next(getattr(path[0], label) for label in labels if hasattr(path[0], label)): child
        for path, child in pairs
        if path
    }


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    fits = all(have in (1, want) for have, want in zip(shape[::-1], target[::-1]))
    return len(shape) <= len(target) and fits
