"""Integer predictors that a model indexes with, where JAX would hide one that is out of range."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from ._data import Discrete
from ._jaxpr import equations, is_inexact, rewritten
from ._moves import MOVES
from ._trace import shape_of


def call_with_indices[T](
    fun: Callable[[list[Array]], T], leaves: Sequence[Array], types: Discrete
) -> T:
    """`fun(leaves)`, as these types. An index that is missing or out of range picks out NaN."""
    leaves = [jnp.nan_to_num(a, nan=2**30).astype(to) if to else a for a, to in zip(leaves, types)]
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(leaves)
    if _labels(_inlined(closed), types):
        closed = _inlined(_unclamped(closed))
        closed = _unwrapped(closed, _labels(closed, types))
    return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(closed)(*leaves))


def _inlined(closed: ClosedJaxpr) -> ClosedJaxpr:
    """With no inner `jit`, such as that of `jnp.take`."""
    if any(eqn.primitive.name == "custom_vjp_call" for eqn in equations(closed.jaxpr)):
        return closed  # `odeint` can be differentiated only inside its own
    flat = rewritten(lambda leaves: jaxpr_as_fun(closed)(*leaves))
    return jax.make_jaxpr(flat)(list(map(shape_of, closed.in_avals)))


def _labels(closed: ClosedJaxpr, types: Discrete) -> set[Any]:
    """The inputs that are integers, and the casts of the others that become an index."""
    inputs = closed.jaxpr.invars
    casts = [e for e in _indexing(closed) if e.primitive.name == "convert_element_type"]
    integers = {v for v, to in zip(inputs, types) if to is int}
    return integers | {eqn.outvars[0] for eqn in casts if _reads(eqn, inputs)}


def _indexing(closed: ClosedJaxpr) -> list[JaxprEqn]:
    """The equations that turn an integer array into the index of a lookup."""
    found, wanted = [], set[int]()
    for eqn in reversed(closed.jaxpr.eqns):
        name = eqn.primitive.name
        if name in ("gather", "dynamic_slice"):
            wanted.update(map(id, eqn.invars[1:]))
        elif name in (*MOVES, "convert_element_type", "select_n") and id(eqn.outvars[0]) in wanted:
            wanted.update(map(id, eqn.invars))
            found.append(eqn)
    return found


def _reads(eqn: JaxprEqn, variables: Any) -> bool:
    return any(atom is v for atom in eqn.invars for v in variables)


def _unwrapped(closed: ClosedJaxpr, labels: set[Any]) -> ClosedJaxpr:
    """pandas codes a missing category as −1, which JAX would count from the end.

    It does so by `select_n(i < 0, i, i + n)`, where this puts a number past the end for n.
    """
    choices = [e for e in _indexing(closed) if e.primitive.name == "select_n" and _reads(e, labels)]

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


def with_most_floats[T](attempt: Callable[[Discrete], T], given: Discrete) -> tuple[T, Discrete]:
    """Call `attempt`, keeping as integers or booleans only the leaves that it fails without."""
    types, result = given, None
    for i in [i for i, discrete in enumerate(given) if discrete]:
        fewer = (*types[:i], None, *types[i + 1 :])
        try:
            result, types = attempt(fewer), fewer
        except TypeError, ValueError, IndexError:
            continue
    return attempt(types) if result is None else result, types
