"""Rewrite a program on small arrays as a graph of operations on single numbers.

Slices, masks and short loops vanish on the way. An array is a NumPy array of `Scalar`s.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from . import _jaxpr, _kernel
from ._linalg import root
from ._moves import MOVES

# A larger graph takes seconds to compile, and no longer fits the processor's nearest cache.
_MOST_NODES = 4000
_DTYPES = ("bool", "int32", "int64", "float32", "float64")
_FOLDS = {
    "reduce_and": lax.and_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_or": lax.or_p,
    "reduce_prod": lax.mul_p,
    "reduce_sum": lax.add_p,
}
# These are done at once on constants, which is what turns masks and indices into plain choices.
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "eq", "ne", "lt", "le", "gt", "ge")
} | {"convert_element_type": lambda a: a, "not": np.invert}
# For each commutative operation: the operand that changes nothing, and one that decides alone.
# A factor of 0 does not, because of NaN.
_NEUTRAL_AND_ABSORBING = {"add": (0, None), "mul": (1, None), "and": (1, 0), "or": (0, 1)}
_ROOTS = {"sqrt": root, "rsqrt": lambda x: 1 / root(x)}


class UnsuitableError(Exception):
    """The program is too large, or has an operation with no rule here."""


@dataclasses.dataclass(eq=False)
class Scalar:
    dtype: np.dtype
    operands: tuple[Any, ...] = ()
    apply: Callable[..., Any] | None = None
    """None for a constant, an input, and a result of the `RareLoop` that is the one operand."""
    constant: Any = None


@dataclasses.dataclass(eq=False)
class RareLoop:
    """A `while` loop, left as it is. Its results count only where it is `needed`."""

    eqn: JaxprEqn
    needed: Scalar
    arguments: list[np.ndarray]
    results: list[np.ndarray]

    @property
    def operands(self) -> list[Scalar]:
        return [self.needed, *entries(self.arguments)]


def entries(arrays: Sequence[np.ndarray]) -> list[Scalar]:
    return [scalar for array in arrays for scalar in array.flat]


class Graph:
    """`nodes` are those that the `outputs` need, in order. An output has None among its `users`."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._nodes: dict[Hashable, Any] = {}
        self.inputs = list(map(self._unknown, jaxpr.in_avals))
        self.outputs = self._evaluate(jaxpr, self.inputs)
        self.users: dict[Any, list[Any]] = {scalar: [None] for scalar in entries(self.outputs)}
        for node in reversed(self._nodes.values()):
            for operand in node.operands if node in self.users else ():
                self.users.setdefault(operand, []).append(node)
        self.nodes = [node for node in self._nodes.values() if node in self.users]

    def _add(self, node: Any, key: Hashable = None) -> Any:
        if len(self._nodes) > _MOST_NODES:
            raise UnsuitableError
        return self._nodes.setdefault(key or node, node)

    def _unknown(self, aval: Any, *maker: RareLoop) -> np.ndarray:
        _require_plain(aval)
        return _each(lambda _: self._add(Scalar(aval.dtype, maker)), np.empty(aval.shape))

    def _constant(self, value: Any, dtype: np.dtype) -> Scalar:
        value = np.asarray(value, dtype)
        return self._add(Scalar(dtype, constant=value[()]), (dtype, value.tobytes()))

    def _known(self, array: Any, aval: Any) -> np.ndarray:
        _require_plain(aval)
        if isinstance(array, jax.core.Tracer):
            raise UnsuitableError
        return _each(lambda value: self._constant(value, aval.dtype), np.asarray(array))

    def _apply(self, primitive: Primitive, dtype: Any, *operands: Scalar, **params: Any) -> Scalar:
        name, constants = primitive.name, [a.constant for a in operands]
        if name == "select_n" and (constants[0] is not None or len(set(operands[1:])) == 1):
            return operands[1 + int(constants[0] or 0)]
        if name == "convert_element_type" and operands[0].dtype == dtype:
            return operands[0]
        if name in _ON_CONSTANTS and None not in constants:
            with np.errstate(all="ignore"):
                return self._constant(_ON_CONSTANTS[name](*constants), dtype)
        order: Hashable = operands
        if name in ("add", "mul") or (name in ("and", "or") and dtype.kind == "b"):
            order, (neutral, absorbing) = frozenset(operands), _NEUTRAL_AND_ABSORBING[name]
            for a, b in (operands, operands[::-1]):
                if a.constant is not None and a.constant in (neutral, absorbing):
                    return b if a.constant == neutral else a
        apply = _ROOTS.get(name, functools.partial(primitive.bind, **params))
        node = Scalar(dtype, operands, apply)
        return self._add(node, (name, order, *params.values()))

    def _map(self, primitive: Primitive, dtype: Any, *arrays: Any, **params: Any) -> np.ndarray:
        return _each(functools.partial(self._apply, primitive, dtype, **params), *arrays)

    def _evaluate(self, jaxpr: Jaxpr, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return _jaxpr.interpret(jaxpr, inputs, self._rewrite, self._known)

    def _rewrite(self, eqn: JaxprEqn, arrays: list[Any]) -> list[np.ndarray]:
        name, params = eqn.primitive.name, eqn.params
        for variable in eqn.outvars:
            _require_plain(variable.aval)
        if name == "jit" or name in _jaxpr.CUSTOM_RULES:
            return self._evaluate(params["jaxpr" if name == "jit" else "call_jaxpr"], arrays)
        if name == "while":
            return self._rare_loop(eqn, arrays)
        if name == "scan" and 0 < params["length"] < 100:
            return self._unrolled(eqn, arrays)
        if name == "cond" and np.isfinite(_jaxpr.equation_work(eqn)):
            cases = [self._evaluate(branch, arrays[1:]) for branch in params["branches"]]
            return self._select(eqn, arrays[0], cases)
        if name in MOVES:
            count = arrays[0].ndim if name.startswith("dynamic") else 0
            starts = [a.item().constant for a in arrays[len(arrays) - count :]]
            if None not in starts:
                return MOVES[name](*arrays[: len(arrays) - count], *starts, **params)
        # A library call in the lanes' loop would abort the process.
        if name in _jaxpr.ARITHMETIC or (name in _jaxpr.FUNCTIONS and _kernel.is_inline(eqn)):
            primitive = lax.add_p if name == "add_any" else eqn.primitive
            return [self._map(primitive, eqn.outvars[0].aval.dtype, *arrays, **params)]
        if name in _FOLDS:
            return [self._fold(_FOLDS[name], arrays[0], params["axes"])]
        if name == "iota":
            return [
                self._known(np.indices(params["shape"])[params["dimension"]], eqn.outvars[0].aval)
            ]
        if name == "dot_general":
            return [self._product(eqn, *arrays)]
        raise UnsuitableError

    def _fold(self, primitive: Primitive, array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        apply = functools.partial(self._apply, primitive, array.flat[0].dtype)
        for axis in sorted(axes, reverse=True):
            array = np.asarray(np.frompyfunc(apply, 2, 1).reduce(array, axis), object)
        return array

    def _product(self, eqn: JaxprEqn, *arrays: np.ndarray) -> np.ndarray:
        contracted, (batched, _) = eqn.params["dimension_numbers"]
        dtype, *others = {v.aval.dtype for v in (*eqn.invars, *eqn.outvars)}
        if batched or others or dtype.kind == "b":
            raise UnsuitableError
        a, b = map(_contracted_last, arrays, contracted)
        products = self._map(lax.mul_p, dtype, np.expand_dims(a, tuple(range(-b.ndim, -1))), b)
        return self._fold(lax.add_p, products, [-1])

    def _select(self, eqn: JaxprEqn, index: np.ndarray, cases: list[Any]) -> list[np.ndarray]:
        return [
            self._map(lax.select_n_p, variable.aval.dtype, index, *options)
            for variable, *options in zip(eqn.outvars, *cases)
        ]

    def _rare_loop(self, eqn: JaxprEqn, arrays: list[np.ndarray]) -> list[np.ndarray]:
        carry, condition = arrays[-len(eqn.outvars) :], eqn.params["cond_jaxpr"]
        (needed,) = self._evaluate(condition, arrays[: eqn.params["cond_nconsts"]] + carry)
        loop = self._add(RareLoop(eqn, needed.item(), arrays, []))
        loop.results = [self._unknown(v.aval, loop) for v in eqn.outvars]
        return self._select(eqn, needed, [carry, loop.results])

    def _unrolled(self, eqn: JaxprEqn, arrays: list[np.ndarray]) -> list[np.ndarray]:
        body, order = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
        carried = sum(a.ndim == v.aval.ndim for a, v in zip(body.out_avals, eqn.outvars))
        whole = sum(a.ndim == v.aval.ndim for a, v in zip(body.in_avals, eqn.invars))
        constants, carry, rows = arrays[: whole - carried], arrays[whole - carried : whole], []
        for i in range(eqn.params["length"])[::order]:
            outputs = self._evaluate(body, constants + carry + [a[i, ...] for a in arrays[whole:]])
            carry = outputs[:carried]
            rows.append(outputs[carried:])
        return carry + [np.stack(column) for column in zip(*rows[::order])]


def _each(fun: Callable[..., Scalar], *arrays: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(fun, len(arrays), 1)(*arrays), object)


def _contracted_last(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    kept = [axis for axis in range(array.ndim) if axis not in axes]
    return array.transpose([*kept, *axes]).reshape(*(array.shape[axis] for axis in kept), -1)


def _require_plain(aval: Any) -> None:
    if aval.dtype.name not in _DTYPES or not 0 < aval.size <= _MOST_NODES:
        raise UnsuitableError
