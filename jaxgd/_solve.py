"""A solve as one JAX primitive: `vmap` sends it to the engine, and `grad` to the implicit rule.

The loop is traced only when the primitive is compiled, by which time every `vmap` around it is
known. `custom_vmap` would trace it once per level, and `custom_jvp` loses its rule inside `scan`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from . import _engine, _implicit, _kernel
from ._engine import Axis
from ._jaxpr import is_inexact
from ._limits import require_history_memory
from ._loop import Solution
from ._task import Job

solve_p = Primitive("jaxgd_solve")
solve_p.multiple_results = True


def solve(job: Job) -> Solution:
    leaves, structure = jax.tree.flatten(job)
    outputs = solve_p.bind(*leaves, structure=structure, axes=())
    return jax.tree.structure(_shapes(structure, map(jax.typeof, leaves), ())).unflatten(outputs)


@functools.partial(jax.jit, compiler_options=_kernel.COMPILER_OPTIONS)
def solve_now(job: Job) -> Solution:
    """`solve` for a job with no tracer in it, by the shortest way."""
    return solve(job)


def _shapes(structure: PyTreeDef, avals: Any, axes: tuple[Axis, ...]) -> Solution:
    return _engine.solution_shapes(structure, _engine.one_problem(avals, axes), jax.enable_x64.value)


@functools.partial(jax.jit, static_argnames=("structure", "axes"), compiler_options=_kernel.COMPILER_OPTIONS)
def _compiled(*leaves: Array, structure: PyTreeDef, axes: tuple[Axis, ...]) -> Sequence[Array]:
    return solve_p.bind(*leaves, structure=structure, axes=axes)


def _abstract(*avals: Any, structure: PyTreeDef, axes: tuple[Axis, ...]) -> list[Any]:
    shapes, batch = _shapes(structure, avals, axes), tuple(axis.size for axis in axes)
    history = sum(s.size * s.dtype.itemsize for s in jax.tree.leaves(shapes.history))
    require_history_memory(math.prod(batch) * history)
    return [jax.core.ShapedArray(batch + s.shape, s.dtype) for s in jax.tree.leaves(shapes)]


def _lowering(on_cpu: bool) -> Any:
    def run(*leaves: Array, structure: PyTreeDef, axes: tuple[Axis, ...]) -> list[Array]:
        return jax.tree.leaves(_engine.solve_all(structure, leaves, axes, on_cpu))

    return mlir.lower_fun(run, multiple_results=True)


def _add_axis(
    leaves: Sequence[Array], dims: Sequence[int | None], *, structure: PyTreeDef, axes: tuple[Axis, ...]
) -> tuple[Sequence[Array], list[int]]:
    size = next(a.shape[d] for a, d in zip(leaves, dims) if d is not None)
    moved = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(leaves, dims)]
    outer = Axis(size, tuple(d is not None for d in dims))
    outputs = solve_p.bind(*moved, structure=structure, axes=(outer, *axes))
    return outputs, [0] * len(outputs)


def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Any], *, structure: PyTreeDef, axes: tuple[Axis, ...]
) -> tuple[Sequence[Array], list[Any]]:
    outputs = solve_p.bind(*leaves, structure=structure, axes=axes)
    given = [None if isinstance(t, ad.Zero) else t for t in tangents]
    moved = iter(_tangents(list(leaves), given, outputs, structure=structure, axes=axes))
    return outputs, [next(moved) if is_inexact(a) else ad.Zero(jax.typeof(a).to_tangent_aval()) for a in outputs]


@functools.partial(jax.jit, static_argnames=("structure", "axes"))
def _tangents(
    leaves: list[Array], tangents: list[Any], outputs: Sequence[Array], *, structure: PyTreeDef, axes: tuple[Axis, ...]
) -> list[Array]:
    result = jax.tree.structure(_shapes(structure, map(jax.typeof, leaves), axes))

    def one(pairs: list[tuple[Array, Any]], outputs: Sequence[Array]) -> list[Array]:
        given = {i: tangent for i, (_, tangent) in enumerate(pairs) if tangent is not None}
        moved = _implicit.tangent(structure, [leaf for leaf, _ in pairs], given, result.unflatten(outputs))
        return [t for t in jax.tree.leaves(moved) if is_inexact(t)]

    return _engine.over_axes(one, axes, extra=1)(list(zip(leaves, tangents)), outputs)


solve_p.def_impl(_compiled)
solve_p.def_abstract_eval(_abstract)
mlir.register_lowering(solve_p, _lowering(on_cpu=False))
mlir.register_lowering(solve_p, _lowering(on_cpu=True), platform="cpu")
batching.primitive_batchers[solve_p] = _add_axis
ad.primitive_jvps[solve_p] = _jvp
