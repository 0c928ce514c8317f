"""Solve a batch so that finished problems stop costing time."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import PyTreeDef

from . import _jaxpr, _kernel, _lanes, _loop, _simd
from ._linalg import TINY
from ._loop import Solution
from ._task import Job


class Axis(NamedTuple):
    """One `vmap` around a solve. The mapped leaves carry such axes first, outermost first."""

    size: int
    mapped: tuple[bool, ...]


@functools.lru_cache(maxsize=256)
def solution_shapes(structure: PyTreeDef, leaves: tuple[Any, ...], x64: bool) -> Solution:
    """The shapes of one job's solution, found without tracing the tick."""

    def unsolved(job: Job) -> Solution:
        task = job.task()
        return _loop.finish(job, task, _loop.start(task))

    return jax.eval_shape(unsolved, structure.unflatten(leaves))


def one_problem(avals: Any, axes: tuple[Axis, ...]) -> tuple[Any, ...]:
    """The shapes of a job's leaves without their batch axes."""
    return tuple(
        jax.ShapeDtypeStruct(
            a.shape[sum(axis.mapped[i] for axis in axes) :], a.dtype, weak_type=a.weak_type
        )
        for i, a in enumerate(avals)
    )


def largest_in_tick(job: Job) -> int:
    """The bytes per problem of the largest array in a batch's tick, for a job made of shapes."""
    many = 2**20  # beside so many, what the problems share is small

    def ticks(job: Job) -> Any:
        task = job.task()
        runs = jax.vmap(lambda: _loop.start(task), axis_size=many)()
        return jax.vmap(functools.partial(_loop.tick, task))(runs)

    eqns = _jaxpr.equations(jax.make_jaxpr(ticks)(job))
    return max(_jaxpr.bytes_of(v) for eqn in eqns for v in eqn.outvars) // many


def solve_all(
    structure: PyTreeDef, leaves: Sequence[Any], axes: tuple[Axis, ...], on_cpu: bool
) -> Solution:
    batch = _Batch(structure, leaves, axes)
    if not on_cpu:
        return batch.in_lockstep()
    if not axes:
        return _kernel.fuse(_loop.solve_one, structure.unflatten(leaves))
    one = one_problem(map(jax.typeof, leaves), axes)
    solutions = batch.run(one, solution_shapes(structure, one, jax.enable_x64.value))
    return jax.tree.map(lambda a: a.reshape(batch.shape + a.shape[1:]), solutions)


class _Batch:
    def __init__(self, structure: PyTreeDef, leaves: Sequence[Any], axes: tuple[Axis, ...]) -> None:
        self.structure, self.leaves, self.axes = structure, leaves, axes
        self.shape = tuple(axis.size for axis in axes)
        self.size = math.prod(self.shape)
        self.varies = tuple(map(any, zip(*(axis.mapped for axis in axes))))

    def job(self, number: Any) -> Job:
        leaves = list(self.leaves)
        for level, axis in enumerate(self.axes):
            index = lax.div(jnp.int32(number), jnp.int32(math.prod(self.shape[level + 1 :])))
            index = lax.rem(index, jnp.int32(axis.size)) if level else index
            leaves = [_kernel.take(a, index) if m else a for a, m in zip(leaves, axis.mapped)]
        return self.structure.unflatten(leaves)

    def in_lockstep(self) -> Solution:
        """An accelerator has room for the whole batch at once."""

        def solve(leaves: list[Any]) -> Solution:
            return _loop.solve_one(self.structure.unflatten(leaves))

        return over_axes(solve, self.axes)(list(self.leaves))

    def run(self, one: tuple[Any, ...], shapes: Solution) -> Solution:
        if not self.size:
            return jax.tree.map(lambda s: jnp.zeros((0, *s.shape), s.dtype), shapes)
        count = jnp.int32(self.size)
        if self.axes[0].mapped[0]:
            count = jnp.sum(self.leaves[0], dtype=jnp.int32) * (self.size // self.shape[0])
        packing = _Packing(shapes)
        rows = [jnp.zeros((self.size, width), dtype) for dtype, width in packing.widths.items()]
        is_large = self.size >= _lanes.WIDTH
        lanes = is_large and _lanes.choose(self.structure, list(one), self.varies, packing.pack)

        def run(leaves: list[Any], count: Array, rows: list[Array]) -> list[Array]:
            batch = _Batch(self.structure, leaves, self.axes)
            if lanes:
                return _lanes.solve(lanes, batch.leaves_of, count, rows)
            return batch.in_turn(count, rows, packing)

        return packing.unpack(_kernel.fuse(run, list(self.leaves), count, rows))

    def in_turn(self, count: Array, rows: list[Array], packing: _Packing) -> list[Array]:
        def packed(job: Job) -> list[Array]:
            is_tiny = job.settings.layout.size <= TINY and self.size >= _lanes.WIDTH
            return packing.pack(_loop.solve_one(job, _simd.unrolled if is_tiny else None))

        def solve(number: Array, rows: list[Array]) -> list[Array]:
            return _kernel.put(rows, _kernel.fuse(packed, self.job(number)), number)

        return lax.fori_loop(0, count, solve, rows)

    def leaves_of(self, numbers: Array) -> list[Any]:
        """The leaves of several jobs. Only those that vary gain an axis."""
        axes = [0 if flag else None for flag in self.varies]
        return jax.vmap(lambda number: jax.tree.leaves(self.job(number)), out_axes=axes)(numbers)


class _Packing:
    """A solution as one row of each dtype. XLA will not fuse a loop that writes to many arrays."""

    def __init__(self, shapes: Solution) -> None:
        self.shapes, self.structure = jax.tree.flatten(shapes)
        self.widths: dict[Any, int] = {}
        self.places = []
        carrier = shapes.fun.dtype
        held_exactly = ("bool", "int32") if carrier == jnp.float64 else ("bool",)
        for shape in self.shapes:
            dtype = carrier if str(shape.dtype) in held_exactly else shape.dtype
            self.places.append((dtype, self.widths.get(dtype, 0)))
            self.widths[dtype] = self.places[-1][1] + shape.size

    def pack(self, solution: Solution) -> list[Array]:
        rows = {dtype: jnp.zeros(width, dtype) for dtype, width in self.widths.items()}
        for leaf, (dtype, start) in zip(jax.tree.leaves(solution), self.places):
            entries = jnp.ravel(leaf).astype(dtype)
            rows[dtype] = lax.dynamic_update_slice(rows[dtype], entries, (start,))
        return list(rows.values())

    def unpack(self, rows: list[Array]) -> Solution:
        by_dtype = dict(zip(self.widths, rows))
        return self.structure.unflatten(
            by_dtype[dtype][:, start : start + s.size]
            .reshape(len(rows[0]), *s.shape)
            .astype(s.dtype)
            for s, (dtype, start) in zip(self.shapes, self.places)
        )


def over_axes(fun: Any, axes: tuple[Axis, ...], extra: int = 0) -> Any:
    """Map `fun(leaves, *rest)` over the axes. The `extra` further arguments have all of them."""
    for axis in reversed(axes):
        in_axes = [0 if mapped else None for mapped in axis.mapped]
        fun = jax.vmap(fun, (in_axes, *[0] * extra), axis_size=axis.size)
    return fun
