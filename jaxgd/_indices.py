"""Integer predictors that a model indexes with, where JAX would hide one that is out of range."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from ._data import Discrete
from ._jaxpr import equations, is_inexact, rewritten
from ._moves import MOVES
from ._trace import shape_of

_CALLS = "jit", "remat2", "scan"


def call_with_indices[T](
    fun: Callable[[list[Array]], T], leaves: Sequence[Array], types: Discrete
) -> T:
    """`fun(leaves)`, as these types. An index that is missing or out of range picks out NaN."""
    leaves = [jnp.nan_to_num(a, nan=2**30).astype(to) if to else a for a, to in zip(leaves, types)]
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(leaves)
    if int in types or any(map(_makes_integers, equations(jaxpr))):
        checked = _inlined(_unclamped(jaxpr))
        casts = [e for e in _indexing(checked) if _makes_integers(e) and _reads(e, checked.invars)]
        labels = [v for v, to in zip(checked.invars, types) if to is int]
        if labels := labels + [eqn.outvars[0] for eqn in casts]:
            jaxpr = _unwrapped(checked, labels)
    return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(jaxpr)(*leaves))


def _makes_integers(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "convert_element_type" and eqn.outvars[0].aval.dtype.kind in "iu"


def _inlined(jaxpr: Jaxpr) -> Jaxpr:
    """With no inner `jit`, such as that of `jnp.take`."""
    flat = rewritten(lambda leaves: jaxpr_as_fun(jaxpr)(*leaves))
    return jax.make_jaxpr(flat)(list(map(shape_of, jaxpr.in_avals)))


def _indexing(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that turn an integer array into the index of a lookup."""
    found, wanted = [], set[int]()
    for eqn in reversed(jaxpr.eqns):
        name = eqn.primitive.name
        if name in ("gather", "dynamic_slice"):
            wanted.update(map(id, eqn.invars[1:]))
        elif name in (*MOVES, "convert_element_type", "select_n") and id(eqn.outvars[0]) in wanted:
            wanted.update(map(id, eqn.invars))
            found.append(eqn)
    return found


def _is_among(atom: Any, variables: Sequence[Var]) -> bool:
    return any(atom is v for v in variables)


def _reads(eqn: JaxprEqn, variables: Sequence[Var]) -> bool:
    return any(_is_among(atom, variables) for atom in eqn.invars)


def _unwrapped(jaxpr: Jaxpr, labels: list[Var]) -> Jaxpr:
    """pandas codes a missing category as −1, which JAX would count from the end.

    It does so by `select_n(i < 0, i, i + n)`, where this puts a number past the end for n.
    """
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in MOVES and all(_is_among(atom, labels) for atom in eqn.invars):
            labels = labels + eqn.outvars
    choices = [e.invars[1:] for e in _indexing(jaxpr) if e.primitive.name == "select_n"]

    def rewrite(eqn: JaxprEqn) -> JaxprEqn:
        if not _reads(eqn, labels):
            return eqn
        if eqn.primitive.name in _CALLS:
            body = eqn.params["jaxpr"]
            # A checkpoint cannot hold the constants that inlining may bring.
            body = body if eqn.primitive.name == "remat2" else _inlined(body)
            inner = [v for v, atom in zip(body.invars, eqn.invars) if _is_among(atom, labels)]
            return eqn.replace(params=eqn.params | {"jaxpr": _unwrapped(body, inner)})
        if eqn.primitive.name == "add" and [eqn.invars[0], *eqn.outvars] in choices:
            index, n = eqn.invars
            if isinstance(n, Literal):
                far = np.asarray(np.iinfo(n.aval.dtype).max, n.aval.dtype)
                return eqn.replace(invars=[index, Literal(far, n.aval)])
        return eqn

    return jaxpr.replace(eqns=list(map(rewrite, jaxpr.eqns)))


def _unclamped(jaxpr: Jaxpr, is_mapped: bool = False) -> Jaxpr:
    """By default JAX gives the last entry for any index beyond it."""

    def rewrite(eqn: JaxprEqn) -> JaxprEqn:
        name, params = eqn.primitive.name, eqn.params
        in_vmap = is_mapped or "vmap(" in str(eqn.source_info.name_stack)
        if name == "dynamic_slice" and is_inexact(eqn.outvars[0].aval):
            checked = jax.jit(functools.partial(_checked_slice, params["slice_sizes"]))
            (call,) = jax.make_jaxpr(checked)(*(shape_of(v.aval) for v in eqn.invars)).eqns
            return call.replace(invars=eqn.invars, outvars=eqn.outvars)
        if name in _CALLS:
            params = params | {"jaxpr": _unclamped(params["jaxpr"], in_vmap)}
        if name == "gather" and is_inexact(eqn.outvars[0].aval) and _clamps(eqn, in_vmap):
            params = params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": math.nan}
        return eqn.replace(params=params)

    return jaxpr.replace(eqns=list(map(rewrite, jaxpr.eqns)))


def _clamps(gather: JaxprEqn, in_vmap: bool) -> bool:
    """Whether it does so unasked. `vmap` turns a plain index into a clipped window of one entry."""
    mode, axes = gather.params["mode"].name, gather.params["dimension_numbers"]
    return mode == "PROMISE_IN_BOUNDS" or (
        mode == "CLIP" and in_vmap and not axes.collapsed_slice_dims
    )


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
