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
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from . import _engine, _implicit, _jaxpr, _kernel
from ._engine import Axis
from ._jaxpr import is_inexact
from ._limits import require_history_memory
from ._loop import Solution
from ._task import Job
from ._trace import Traced

solve_p = Primitive("jaxgd_solve")
solve_p.multiple_results = True


def solve(job: Job) -> Solution:
    leaves, structure = jax.tree.flatten(job)
    outputs = solve_p.bind(*leaves, structure=structure, axes=())
    return jax.tree.structure(_shapes(structure, map(jax.typeof, leaves), ())).unflatten(outputs)


# `solve` for a job with no tracer in it, by the shortest way.
solve_now = jax.jit(solve, compiler_options=_kernel.COMPILER_OPTIONS)
solve_unoptimised = jax.jit(solve, compiler_options={"xla_backend_optimization_level": 0})


def _shapes(structure: PyTreeDef, avals: Any, axes: tuple[Axis, ...]) -> Solution:
    return _engine.solution_shapes(
        structure, _engine.one_problem(avals, axes), jax.enable_x64.value
    )


@functools.partial(
    jax.jit, static_argnames=("structure", "axes"), compiler_options=_kernel.COMPILER_OPTIONS
)
def _compiled(*leaves: Array, structure: PyTreeDef, axes: tuple[Axis, ...]) -> Sequence[Array]:
    return solve_p.bind(*leaves, structure=structure, axes=axes)


def _abstract(
    *avals: Any, structure: PyTreeDef, axes: tuple[Axis, ...]
) -> tuple[list[Any], set[Any]]:
    shapes, batch = _shapes(structure, avals, axes), tuple(axis.size for axis in axes)
    history = sum(s.size * s.dtype.itemsize for s in jax.tree.leaves(shapes.history))
    require_history_memory(math.prod(batch) * history)
    return [
        jax.core.ShapedArray(batch + s.shape, s.dtype) for s in jax.tree.leaves(shapes)
    ], _effects(structure)


def _effects(structure: PyTreeDef) -> set[Any]:
    """Those of the job's traced functions, such as a `jax.debug.print` in the objective."""
    nodes = jax.tree.leaves(
        structure.unflatten([0] * structure.num_leaves), lambda a: isinstance(a, Traced)
    )
    return {
        effect
        for node in nodes
        if isinstance(node, Traced)
        for effect in node.program.jaxpr.effects
    }


def largest_array(eqn: JaxprEqn) -> int:
    """The bytes in the largest array that an equation makes, inside its loop if it is a solve."""
    largest = max(map(_jaxpr.bytes_of, eqn.outvars), default=0)
    if eqn.primitive is not solve_p:
        return largest
    structure, axes = eqn.params["structure"], eqn.params["axes"]
    job = structure.unflatten(_engine.one_problem([v.aval for v in eqn.invars], axes))
    return max(largest, _engine.largest_in_tick(job) * math.prod(axis.size for axis in axes))


def _lowering(on_cpu: bool) -> Any:
    def run(*leaves: Array, structure: PyTreeDef, axes: tuple[Axis, ...]) -> list[Array]:
        return jax.tree.leaves(_engine.solve_all(structure, leaves, axes, on_cpu))

    return mlir.lower_fun(run, multiple_results=True)


def _add_axis(
    leaves: Sequence[Array],
    dims: Sequence[int | None],
    *,
    structure: PyTreeDef,
    axes: tuple[Axis, ...],
) -> tuple[Sequence[Array], list[int]]:
    moved = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(leaves, dims)]
    mapped = tuple(d is not None for d in dims)

    rows = max(
        (jax.typeof(a) for a, m in zip(moved, mapped) if m), key=lambda a: a.sharding.mesh.size
    )
    mesh = rows.sharding.mesh
    names = rows.sharding.spec[0] if mesh.explicit_axes else mesh.axis_names
    if names and not mesh.manual_axes and (mesh.explicit_axes or rows.shape[0] % mesh.size == 0):
        outputs = _on_each_device(
            moved, mapped, structure, axes, NamedSharding(mesh, PartitionSpec(names))
        )
    else:
        outputs = _bind_mapped(moved, mapped, structure, axes)
    return outputs, [0] * len(outputs)


def _bind_mapped(
    leaves: list[Array], mapped: tuple[bool, ...], structure: PyTreeDef, axes: tuple[Axis, ...]
) -> Sequence[Array]:
    outer = Axis(len(leaves[mapped.index(True)]), mapped)
    return solve_p.bind(*leaves, structure=structure, axes=(outer, *axes))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _on_each_device(
    leaves: list[Array],
    mapped: tuple[bool, ...],
    structure: PyTreeDef,
    axes: tuple[Axis, ...],
    rows: NamedSharding,
) -> Sequence[Array]:
    """Give each device its own rows of a sharded batch. Left to itself, XLA would gather them."""
    specs = [rows.spec if m else PartitionSpec() for m in mapped]
    if rows.mesh.explicit_axes:
        leaves = [jax.reshard(a, rows.update(spec=spec)) for a, spec in zip(leaves, specs)]
    local = functools.partial(_bind_mapped, mapped=mapped, structure=structure, axes=axes)
    return jax.shard_map(
        local, mesh=rows.mesh, in_specs=(specs,), out_specs=rows.spec, check_vma=False
    )(leaves)


def _jvp(
    leaves: Sequence[Array],
    tangents: Sequence[Any],
    *,
    structure: PyTreeDef,
    axes: tuple[Axis, ...],
) -> tuple[Sequence[Array], list[Any]]:
    outputs = solve_p.bind(*leaves, structure=structure, axes=axes)
    given = [None if isinstance(t, ad.Zero) else t for t in tangents]
    moved = iter(_tangents(list(leaves), given, outputs, structure=structure, axes=axes))
    return outputs, [
        next(moved) if is_inexact(a) else ad.Zero(jax.typeof(a).to_tangent_aval()) for a in outputs
    ]


@functools.partial(jax.jit, static_argnames=("structure", "axes"))
def _tangents(
    leaves: list[Array],
    tangents: list[Any],
    outputs: Sequence[Array],
    *,
    structure: PyTreeDef,
    axes: tuple[Axis, ...],
) -> list[Array]:
    result = jax.tree.structure(_shapes(structure, map(jax.typeof, leaves), axes))

    def one(pairs: list[tuple[Array, Any]], outputs: Sequence[Array]) -> list[Array]:
        given = {i: tangent for i, (_, tangent) in enumerate(pairs) if tangent is not None}
        moved = _implicit.tangent(
            structure, [leaf for leaf, _ in pairs], given, result.unflatten(outputs)
        )
        return [t for t in jax.tree.leaves(moved) if is_inexact(t)]

    return _engine.over_axes(one, axes, extra=1)(list(zip(leaves, tangents)), outputs)


solve_p.def_impl(_compiled)
solve_p.def_effectful_abstract_eval(_abstract)
mlir.register_lowering(solve_p, _lowering(on_cpu=False))
mlir.register_lowering(solve_p, _lowering(on_cpu=True), platform="cpu")
batching.primitive_batchers[solve_p] = _add_axis
ad.primitive_jvps[solve_p] = _jvp
