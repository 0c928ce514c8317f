"""Which parameters a model is linear in, as it is in amplitudes and offsets."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from . import _jaxpr
from ._moves import MOVES, PICKS
from ._params import Layout
from ._trace import Traced

LINEAR = {*MOVES, "add", "add_any", "convert_element_type", "gather", "neg", "reduce_sum", "sub"}


class Linearity(NamedTuple):
    linear: np.ndarray
    """A mask of entries in which the function is linear all at once."""
    amplitudes: np.ndarray
    """Those of them that multiply a function of other entries."""
    sets_size: bool
    """Whether an amplitude multiplies each other entry's term, unlike b's in a·f + exp(b)."""


def find_linear(fun: Traced, layout: Layout) -> Linearity:
    """`fun` takes the parameter leaves first.

    Each value is followed as the set of entries that it depends on, held as the bits of an integer.
    """
    products: list[tuple[int, int]] = []

    def union(*values: Any) -> int:
        return functools.reduce(operator.or_, (a for value in values for a in np.ravel(value)), 0)

    def follow(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        return _jaxpr.interpret(jaxpr, inputs, apply, lambda value, aval: _bits(0))

    def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "jit":
            return follow(eqn.params["jaxpr"], operands)
        if name in PICKS and operands[0].shape == eqn.invars[0].aval.shape:
            return MOVES[name](*operands, **eqn.params)
        every = union(*operands)
        if name in ("mul", "dot_general"):
            products.append((union(operands[0]), union(operands[1])))
        elif name in ("div", "select_n"):
            products.append((every, union(operands[name == "div"])))
        elif name not in LINEAR:
            products.append((every, every))
        return [_bits(every)] * len(eqn.outvars)

    jaxpr, n = fun.program.jaxpr, layout.size
    entries = np.split(_bits([1 << i for i in range(n)]), np.cumsum(layout.sizes)[:-1])
    leaves = [
        a.reshape(s) if layout.is_real else _bits(union(a)) for a, s in zip(entries, layout.shapes)
    ]
    inputs = [_bits(0)] * len(jaxpr.invars)
    inputs[len(fun.constants) : len(fun.constants) + len(leaves)] = leaves
    follow(jaxpr, inputs)

    return _choose([pair for pair in dict.fromkeys(products) if all(pair)], n)


def _choose(products: list[tuple[int, int]], n: int) -> Linearity:
    """A model such as a·(1 − b·f) is linear in a or in b. The outer factor sets its size."""
    factors = [min(pair, key=int.bit_count) for pair in products]

    def last_use(i: int) -> int:
        return max((k for k, factor in enumerate(factors) if factor >> i & 1), default=-1)

    chosen, linear, amplitudes = 0, np.zeros(n, bool), np.zeros(n, bool)
    for i in sorted(range(n), key=last_use, reverse=True):
        more = chosen | 1 << i
        if not any(a & more and b & more for a, b in products):
            chosen, linear[i] = more, True
            amplitudes[i] = any((a | b) >> i & 1 for a, b in products)
    terms = (a | b for a, b in products if (a | b) & chosen)
    scaled = functools.reduce(operator.or_, terms, chosen)
    return Linearity(linear, amplitudes, scaled.bit_count() == n)


def _bits(value: Any) -> np.ndarray:
    return np.array(value, object)
