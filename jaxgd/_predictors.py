"""A model's `x`. Integers become floats, which cannot wrap, unless the model indexes with them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from ._data import as_arrays, column_names, holds_integers, is_number
from ._jaxpr import is_inexact
from ._precision import Precision
from ._pytree import PyTree, is_array, record, split
from ._trace import shape_of

T = TypeVar("T")


class Model(NamedTuple):
    """A model, with the paths of the leaves of `x` that it reads, and that it needs as integers."""

    fun: Callable[..., Any]
    reads: tuple[Any, ...]
    indices: tuple[Any, ...]
    columns: tuple[Any, ...]
    """The order of any DataFrame's columns."""

    @classmethod
    def of(cls, fun: Any, x: PyTree, reads: Sequence[bool], indices: Sequence[bool]) -> "Model":
        found = paths(x)
        read, indexed = (tuple(itertools.compress(found, mask)) for mask in (reads, indices))
        return cls(fun, read, indexed, column_names(x))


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


def read_predictors(
    x: PyTree, precision: Precision
) -> tuple[list[Any], tuple[bool, ...], Callable[..., PyTree]]:
    """The arrays in x as floats, which of them held integers, and a way to put them back."""
    integers = holds_integers(x)
    leaves, join = split(as_arrays(x, "x"), lambda leaf: is_array(leaf) or isinstance(leaf, float))
    floats = [a if is_array(a) and a.dtype == bool else precision.cast(a) for a in leaves]
    return floats, integers, join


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


def call_with_indices(
    fun: Callable[[list[Array]], T], leaves: Sequence[Array], indices: Sequence[bool]
) -> T:
    """`fun(leaves)`, with the marked ones as integers. One that is out of range picks out NaN."""
    leaves = [
        jnp.nan_to_num(leaf, nan=2**30).astype(int) if index else leaf
        for leaf, index in zip(leaves, indices)
    ]
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(leaves)
    labels = {v for v, index in zip(closed.jaxpr.invars, indices) if index}
    for eqn in closed.jaxpr.eqns:
        is_cast = eqn.primitive.name == "convert_element_type" and _reads(eqn, closed.jaxpr.invars)
        if is_cast and eqn.params["new_dtype"].kind in "iu":
            labels.update(eqn.outvars)
    if labels:
        closed = _unclamped(_unwrapped(closed, labels))
    outputs = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *leaves)
    return jax.tree.structure(shapes).unflatten(outputs)


def _reads(eqn: JaxprEqn, variables: Any) -> bool:
    return any(atom is v for atom in eqn.invars for v in variables)


def _unwrapped(closed: ClosedJaxpr, labels: set[Any]) -> ClosedJaxpr:
    """pandas codes a missing category as −1, which JAX would count from the end.

    It does so by `select_n(i < 0, i, i + n)`, where this puts a number past the end for n.
    """
    choices = [e for e in closed.jaxpr.eqns if e.primitive.name == "select_n" and _reads(e, labels)]

    def rewrite(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name != "add" or not _reads(eqn, labels):
            return eqn
        index, n = eqn.invars
        if isinstance(n, Literal) and any(e.invars[1:] == [index, *eqn.outvars] for e in choices):
            return eqn.replace(invars=[index, Literal(np.asarray(2**30, n.aval.dtype), n.aval)])
        return eqn

    jaxpr = closed.jaxpr.replace(eqns=list(map(rewrite, closed.jaxpr.eqns)))
    return ClosedJaxpr(jaxpr, closed.consts)


def _unclamped(closed: ClosedJaxpr) -> ClosedJaxpr:
    """By default JAX gives the last entry for any index beyond it."""

    def rewrite(eqn: JaxprEqn) -> JaxprEqn:
        params = eqn.params
        if eqn.primitive.name == "dynamic_slice" and is_inexact(eqn.outvars[0].aval):
            checked = jax.jit(functools.partial(_checked_slice, params["slice_sizes"]))
            (call,) = jax.make_jaxpr(checked)(*(shape_of(v.aval) for v in eqn.invars)).eqns
            return call.replace(invars=eqn.invars, outvars=eqn.outvars)
        if eqn.primitive.name in ("jit", "scan"):
            params = params | {"jaxpr": _unclamped(params["jaxpr"])}
        if eqn.primitive.name == "gather" and is_inexact(eqn.outvars[0].aval) and _clamps(eqn):
            params = params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": math.nan}
        return eqn.replace(params=params)

    jaxpr = closed.jaxpr.replace(eqns=list(map(rewrite, closed.jaxpr.eqns)))
    return ClosedJaxpr(jaxpr, closed.consts)


def _clamps(gather: JaxprEqn) -> bool:
    """Whether it does so unasked. `vmap` turns a plain index into a clipped window of one entry."""
    mode, axes = gather.params["mode"].name, gather.params["dimension_numbers"]
    is_mapped = "vmap(" in str(gather.source_info.name_stack) and not axes.collapsed_slice_dims
    return mode == "PROMISE_IN_BOUNDS" or (mode == "CLIP" and is_mapped)


def _checked_slice(sizes: Sequence[int], array: Array, *starts: Array) -> Array:
    fits = jnp.all(jnp.array([i <= n - size for i, n, size in zip(starts, array.shape, sizes)]))
    return jnp.where(fits, lax.dynamic_slice(array, starts, sizes), jnp.nan)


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
