"""Records that JAX can carry, and the split of any tree into arrays and everything else."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

type PyTree = Any
_ARRAYS = np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct


def static(**options: Any) -> Any:
    """Mark a field of a `record` as part of its structure, not of its data."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree."""
    own_repr = any("__repr__" in vars(base) for base in cls.__mro__[:-1])
    frozen: Any = dataclasses.dataclass(frozen=True, eq=False, repr=not own_repr)(cls)
    data = [field.name for field in dataclasses.fields(frozen) if not field.metadata]
    fixed = [field.name for field in dataclasses.fields(frozen) if field.metadata]

    def flatten(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(self).__getitem__
        return [*map(values, data)], (*map(values, fixed),)

    def flatten_with_keys(self: T) -> tuple[Any, tuple[Any, ...]]:
        children, structure = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, data), children)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> T:
        self = object.__new__(frozen)  # three times as fast as a frozen class's __init__
        vars(self).update(zip(data + fixed, [*children, *structure]))
        return self

    # With `register_dataclass`, classes with like fields have equal structures, and a cached
    # program for BFGS would be run for Newton.
    jax.tree_util.register_pytree_with_keys(frozen, flatten_with_keys, unflatten, flatten)
    return frozen


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def select[T](condition: jax.Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def split(
    tree: PyTree, keep: Callable[[Any], bool] = is_array
) -> tuple[list[Any], Callable[[Sequence[Any]], PyTree]]:
    """Return the leaves that `keep` picks, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    kept = [keep(leaf) for leaf in leaves]
    rest = [None if picked else leaf for leaf, picked in zip(leaves, kept)]

    def join(replacements: Sequence[Any]) -> PyTree:
        supply = iter(replacements)
        return structure.unflatten(next(supply) if k else leaf for leaf, k in zip(rest, kept))

    return [leaf for leaf, picked in zip(leaves, kept) if picked], join
