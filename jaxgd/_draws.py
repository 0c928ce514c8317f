"""The random numbers that a key gives in 32-bit mode, for a program traced in 64-bit mode.

`jax.random` makes a float64 from other bits than a float32, so a function with a fixed key would
be one function to its caller and another to a float64 solve.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from ._jaxpr import bind, equations, interpret
from ._precision import is_widened


def _has_draws(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name in ("random_bits", "random_gamma") for eqn in equations(jaxpr))


def with_callers_draws(jaxpr: Jaxpr) -> Jaxpr:
    if not is_widened() or not _has_draws(jaxpr):
        return jaxpr
    return jaxpr.replace(eqns=list(map(_rewritten, jaxpr.eqns)))


def _rewritten(eqn: JaxprEqn) -> JaxprEqn:
    def visit(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(visit, param))
        return with_callers_draws(param) if isinstance(param, Jaxpr) else param

    draw = _DRAWS.get(eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name)
    if draw is None or eqn.outvars[0].aval.dtype.itemsize < 8:
        return eqn.replace(params={name: visit(param) for name, param in eqn.params.items()})
    narrow = jax.jit(functools.partial(draw, eqn))
    (call,) = jax.make_jaxpr(narrow)(*(atom.aval for atom in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _bits(eqn: JaxprEqn, *operands: Any) -> list[jax.Array]:
    """A float is made from the high half, and a cast to 32 bits keeps the low one."""
    return [bits.astype(jnp.uint64) * (2**32 + 1) for bits in _in_uint32(eqn, list(operands))]


def _gamma(eqn: JaxprEqn, key: jax.Array, shape: jax.Array) -> list[jax.Array]:
    return [a.astype(shape.dtype) for a in bind(eqn, [key, shape.astype(jnp.float32)])]


def _integers(eqn: JaxprEqn, *operands: Any) -> list[jax.Array]:
    """`randint` takes remainders of its bits, so all its unsigned arithmetic must be in 32."""

    def halved(value: Any, aval: Any) -> Any:
        if aval.dtype != np.uint64:
            return value
        return np.uint32(2**16 if value == 2**32 else value)  # the root of the number of values

    results = interpret(eqn.params["jaxpr"], operands, _in_uint32, halved)
    return [a.astype(v.aval.dtype) for a, v in zip(results, eqn.outvars)]


def _in_uint32(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if eqn.primitive.name == "random_bits":
        eqn = eqn.replace(params=eqn.params | {"bit_width": 32})
    return [a.astype(jnp.uint32) if a.dtype == np.uint64 else a for a in bind(eqn, operands)]


_DRAWS: dict[str, Callable[..., list[jax.Array]]] = {
    "random_bits": _bits,
    "random_gamma": _gamma,
    "_randint": _integers,
}
