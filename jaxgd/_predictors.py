"""A model's `x`. Integers become floats, which cannot wrap, unless the model indexes with them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from ._data import as_arrays, holds_integers
from ._precision import Precision
from ._pytree import PyTree, is_array, record, split

T = TypeVar("T")


class Model(NamedTuple):
    """A model, and which leaves of its `x` it needs as integers."""

    fun: Callable[..., Any]
    indices: tuple[bool, ...]


@record
class each:
    """Mark an argument of `fit_many`, or a part of one, as having a value for each data set.

    >>> import numpy as np, jaxgd
    >>> x = np.array([[1.0, 2.0, 3.0], [10.0, 20.0, 30.0]])
    >>> f = jaxgd.fit_many(lambda p, x: p * x, jaxgd.each(x), 2 * x, 1.0)
    >>> print(f.params.round(6))
    [2. 2.]
    """

    value: PyTree


def read_predictors(
    x: PyTree, precision: Precision
) -> tuple[list[Any], tuple[bool, ...], Callable[..., PyTree]]:
    """The arrays in x as floats, which of them held integers, and a way to put them back."""
    integers = holds_integers(x)
    leaves, join = split(as_arrays(x, "x"), lambda leaf: is_array(leaf) or isinstance(leaf, float))
    floats = [a if is_array(a) and a.dtype == bool else precision.cast(a) for a in leaves]
    return floats, integers, join


def as_indices(leaves: Sequence[Array], indices: Sequence[bool]) -> list[Array]:
    return [
        jnp.asarray(leaf).astype(int) if index else leaf for leaf, index in zip(leaves, indices)
    ]


def with_fewest_indices(
    attempt: Callable[[tuple[bool, ...]], T], integers: tuple[bool, ...]
) -> tuple[T, tuple[bool, ...]]:
    """Call `attempt`, keeping as integers only the leaves that it fails without."""
    indices, result = integers, None
    for i in [i for i, is_integer in enumerate(integers) if is_integer]:
        fewer = (*indices[:i], False, *indices[i + 1 :])
        try:
            result, indices = attempt(fewer), fewer
        except (TypeError, ValueError, IndexError):
            continue
    return attempt(indices) if result is None else result, indices
