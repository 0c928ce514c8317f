"""A model's `x`. Integers become floats, which cannot wrap, unless the model indexes with them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from ._data import Discrete, as_arrays, is_data, is_number
from ._gaps import Rows
from ._params import is_flag
from ._precision import Precision
from ._pytree import PyTree, is_array, record, split
from ._table import column_names
from ._trace import Program


class Model(NamedTuple):
    """A model, with the paths of the leaves of `x` that it reads."""

    function: Callable[..., Any]
    may_mix_rows: bool
    reads: tuple[Any, ...]
    rows: tuple[Rows | None, ...]
    """How each of them lines up with y."""
    discrete: tuple[tuple[Any, type], ...]
    """The paths of those that it needs as integers or booleans, and which."""
    flags: tuple[Any, ...]
    """The paths of those that it gets as booleans."""
    columns: tuple[tuple[Any, ...], ...]
    """Those of each DataFrame, in order."""
    flag_dims: tuple[int, ...]
    """How many axes each flag among the parameters has in one fit. Any more are a batch's."""

    @classmethod
    def of(
        cls, fun: Any, program: Program, start: PyTree, x: PyTree, y: Any, types: Discrete
    ) -> Model:
        found = paths(x)
        reads = program.read[-len(found) :]
        read = tuple(itertools.compress(found, reads))
        arrays = list(itertools.compress(filter(is_array, jax.tree.leaves(x)), reads))
        rows = tuple(Rows.of(a.shape, y.shape) for a in arrays)
        mixes = any(a.size <= program.largest_mixed for a, r in zip(arrays, rows) if r)
        discrete = tuple((path, to) for path, to in zip(found, types) if to)
        flags = tuple(path for path, a in zip(read, arrays) if a.dtype == bool)
        flag_dims = tuple(a.ndim for a in jax.tree.leaves(start) if is_flag(a))
        return cls(fun, mixes, read, rows, discrete, flags, column_names(x), flag_dims)


def paths(x: PyTree) -> list[Any]:
    return [path for path, leaf in jax.tree.leaves_with_path(x) if is_array(leaf)]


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


def is_each(node: Any) -> bool:
    return isinstance(node, each)


def without_each(x: PyTree) -> tuple[PyTree, list[Any]]:
    """x without its marks, and the paths at which they were."""
    nodes, structure = jax.tree.flatten_with_path(x, lambda node: is_each(node) or is_data(node))
    plain = structure.unflatten(node.value if is_each(node) else node for _, node in nodes)
    return plain, [path for path, node in nodes if is_each(node)]


def read_predictors(x: PyTree, precision: Precision) -> tuple[list[Any], Callable[..., PyTree]]:
    """The arrays in x as floats or booleans, and a way to put them back."""
    leaves, join = split(as_arrays(x, "x"), lambda leaf: is_array(leaf) or isinstance(leaf, float))
    return [a if is_array(a) and a.dtype == bool else precision.cast(a) for a in leaves], join


@contextlib.contextmanager
def explained_tuple(x: PyTree) -> Iterator[None]:
    """`x, y = zip(*points)` makes an x that a model for one predictor cannot use."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(x) is tuple and all(map(is_number, x)):
            raise TypeError(
                "x is a tuple of numbers, which the model gets as separate predictors. "
                "If they are the values of one, pass list(x)."
            ) from error
        raise
