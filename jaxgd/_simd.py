"""Map a function of small arrays over lanes, with one problem in each slot of a SIMD register.

Under `vmap` XLA compiles a loop for every result, and repeats in each what they share. Here the
function's whole arithmetic (see `_scalars`) becomes one loop over the lanes.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _jaxpr
from ._kernel import take
from ._pytree import PyTree, record, static
from ._scalars import Graph, RareLoop, Scalar, UnsuitableError, entries

# LLVM does not vectorise a loop with more than about 125 inputs or outputs.
_MOST_VECTORS = 120


@record
class Entries:
    """An array with lanes first, held as one vector over the lanes for each of its entries."""

    vectors: list[Array]
    shape: tuple[int, ...] = static()


def as_array(value: Entries | Array) -> Array:
    if not isinstance(value, Entries):
        return value
    return jnp.stack(value.vectors).T.reshape(-1, *value.shape)


def over_lanes(fun: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """Turn `fun(*args)` into `mapped(active, *args)`, or raise `UnsuitableError`.

    `active` and the leaves that vary have lanes first. The results are `Entries`, and mean nothing
    in a lane that is not active.
    """
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    graph = Graph(jaxpr)

    def mapped(active: Array, *args: PyTree) -> PyTree:
        vectors = _Vectors(graph, len(active))
        leaves = jax.tree.leaves(args, lambda node: isinstance(node, Entries))
        for scalars, leaf in zip(graph.inputs, leaves, strict=True):
            vectors.supply(scalars, leaf)
        for node in graph.nodes:
            if isinstance(node, RareLoop):
                vectors.run_rare_loop(node, active)
        vectors.compute(entries(graph.outputs))
        return jax.tree.structure(shapes).unflatten(map(vectors.of, graph.outputs))

    return mapped


def unrolled(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fun(*args)` in one lane: straight code, in which loops and masks cost nothing."""
    if is_available():
        with suppress_unsuitable():
            results = over_lanes(fun, *args)(jnp.ones(1, bool), *args)
            return jax.tree.map(
                lambda a: as_array(a)[0], results, is_leaf=lambda a: isinstance(a, Entries)
            )
    return fun(*args)


def suppress_unsuitable() -> contextlib.suppress:
    """The other errors are those of a primitive whose parameters a later JAX has changed."""
    return contextlib.suppress(UnsuitableError, KeyError, TypeError)


class _Vectors:
    """The value in every lane of each scalar that is computed so far."""

    def __init__(self, graph: Graph, width: int) -> None:
        self.graph, self.width = graph, width
        self.known: dict[Scalar, Array] = {}

    def supply(self, scalars: np.ndarray, value: Entries | Array) -> None:
        if isinstance(value, Entries):
            self.known.update(zip(scalars.flat, value.vectors))
            return
        rows = jnp.reshape(value, (-1, scalars.size))
        for i, scalar in enumerate(scalars.flat):
            if scalar in self.graph.users:
                column = lax.index_in_dim(rows, i, 1, keepdims=False)
                self.known[scalar] = jnp.broadcast_to(column, (self.width,))

    def vector(self, scalar: Scalar) -> Array:
        if scalar.constant is None:
            return self.known[scalar]
        return lax.full((self.width,), scalar.constant)

    def of(self, scalars: np.ndarray) -> Entries:
        return Entries(list(map(self.vector, scalars.flat)), scalars.shape)

    def compute(self, wanted: Sequence[Scalar]) -> None:
        missing, waiting = set(), list(wanted)
        while waiting:
            scalar = waiting.pop()
            if scalar.apply and scalar not in missing and scalar not in self.known:
                missing.add(scalar)
                waiting.extend(scalar.operands)
        steps = [node for node in self.graph.nodes if node in missing]
        while steps:
            inputs, run, outputs = _longest_run(steps, self.graph.users)
            steps = steps[len(run) :]
            fun = functools.partial(_evaluate, inputs, run, outputs)
            results = _one_loop(fun, list(map(self.vector, inputs)), outputs, self.width)
            self.known.update(zip(outputs, results))

    def run_rare_loop(self, loop: RareLoop, active: Array) -> None:
        """Only in the lanes that need it, one after another."""
        self.compute(loop.operands)
        needed = active & self.vector(loop.needed)

        def run(columns: list[Array]) -> list[Array]:
            arguments = [as_array(self.of(scalars)) for scalars in loop.arguments]

            def in_lane(lane: Array, columns: list[Array]) -> list[Array]:
                results = _jaxpr.bind(loop.eqn, take(arguments, lane))
                return [
                    lax.dynamic_update_index_in_dim(a, b, lane, -1)
                    for a, b in zip(columns, results)
                ]

            return for_each_lane(needed, in_lane, columns)

        empty = [jnp.zeros((*v.aval.shape, self.width), v.aval.dtype) for v in loop.eqn.outvars]
        for scalars, columns in zip(loop.results, lax.cond(needed.any(), run, list, empty)):
            self.supply(scalars, jnp.moveaxis(columns, -1, 0))


def for_each_lane(mask: Array, body: Callable[[Array, PyTree], PyTree], carry: PyTree) -> PyTree:
    def step(state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        bits, carry = state
        rest = bits & (bits - 1)
        return rest, body(31 - lax.clz(bits ^ rest), carry)

    bits = jnp.sum(jnp.where(mask, 1 << np.arange(len(mask), dtype=np.int32), 0), dtype=jnp.int32)
    return lax.while_loop(lambda state: state[0] != 0, step, (bits, carry))[1]


def _longest_run(
    steps: list[Scalar], users: dict[Any, list[Any]]
) -> tuple[list[Scalar], list[Scalar], list[Scalar]]:
    """As many of the first steps as suit one loop, between their inputs and their outputs."""
    inputs: list[Scalar] = []
    users_left: dict[Scalar, int] = {}
    for count, step in enumerate(steps, 1):
        for operand in step.operands:
            if operand in users_left:
                users_left[operand] -= 1
                if not users_left[operand]:
                    del users_left[operand]
            elif operand.constant is None and operand not in inputs:
                inputs.append(operand)
        users_left[step] = len(users[step])
        if max(len(inputs), len(users_left)) <= _MOST_VECTORS:
            longest = count, inputs.copy(), list(users_left)
    return longest[1], steps[: longest[0]], longest[2]


def _evaluate(
    inputs: list[Scalar], steps: list[Scalar], outputs: list[Scalar], numbers: list[Array]
) -> list[Array]:
    known = {scalar: a.astype(scalar.dtype) for scalar, a in zip(inputs, numbers)}
    for step in steps:
        assert step.apply is not None
        known[step] = step.apply(*(known.get(a, a.constant) for a in step.operands))
    return [known[scalar] for scalar in outputs]


def _one_loop(
    fun: Callable[[list[Array]], list[Array]],
    inputs: list[Array],
    outputs: list[Scalar],
    width: int,
) -> list[Array]:
    """Map a function with many results over vectors, as the reduction of windows of one entry.

    XLA has no other loop with many results. An input and an output of one dtype share a slot.
    """
    # It refuses to reduce floats of two sizes together.
    values: list[Any] = [*inputs, *outputs]
    widest = max((a.dtype for a in values if a.dtype.kind == "f"), default=None)

    def slots(values: Sequence[Any]) -> list[tuple[str, int]]:
        dtypes = [str(widest if a.dtype.kind == "f" else a.dtype) for a in values]
        return [(dtype, dtypes[:i].count(dtype)) for i, dtype in enumerate(dtypes)]

    reads, writes = slots(inputs), slots(outputs)
    operands = {slot: lax.full((width,), 0, slot[0]) for slot in set(writes) - set(reads)}
    operands |= {slot: a.astype(slot[0]) for slot, a in zip(reads, inputs)}

    def combine(_: Any, held: dict[Any, Array]) -> dict[Any, Array]:
        results = fun([held[slot] for slot in reads])
        return held | {slot: a.astype(slot[0]) for slot, a in zip(writes, results)}

    zeros = {slot: np.zeros((), slot[0]) for slot in operands}
    results = lax.reduce_window(operands, zeros, combine, (1,), (1,), "VALID")
    return [results[slot].astype(scalar.dtype) for slot, scalar in zip(writes, outputs)]


@functools.cache
def is_available() -> bool:
    """Whether XLA applies the reducer of `_one_loop` just once, which it does not promise."""
    with jax.core.eval_context():
        ones, outputs = [np.ones(2, np.float32)] * 2, [Scalar(np.dtype("f4"))] * 2
        results = jax.jit(lambda a: _one_loop(lambda a: [a[0] + a[1], -a[0]], a, outputs, 2))(ones)
        return np.array_equal(results, [[2, 2], [-1, -1]])
