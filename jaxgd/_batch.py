"""`batch`: `vmap` on every core or device, in bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from . import _precision
from ._chunks import map_rows
from ._data import as_arrays, refuse_misaligned
from ._precision import Precision
from ._pytree import PyTree, is_array, is_traced
from ._snapshot import reuse
from ._trace import Traced, restore, trace


def batch(
    fn: Callable[..., PyTree], in_axes: Any = 0, *, progress: bool | None = None, dtype: Any = None
) -> Callable[..., PyTree]:
    """Map `fn` over an axis of its arguments, like `jax.vmap`, on every core or device.

    The rows run in chunks, so memory stays bounded and the arrays may be memory-mapped. A new
    batch size compiles nothing. Arrays sharded along the mapped axis stay so, with no
    communication. Under `jit`, `vmap` or `grad` this is `jax.vmap`.

    Args:
        fn: Any traceable function, most usefully one that calls `minimize` or `fit`.
        in_axes: As for `jax.vmap`, which maps keyword arguments over their first axis.
        progress: Whether to show a bar. None shows one for long work on a terminal.
        dtype: float32 or float64, to override the precision that follows from the arrays.

    >>> import numpy as np, jaxgd
    >>> root = lambda a: jaxgd.minimize(lambda x: (x**2 - a) ** 2, 1.0).x
    >>> print(jaxgd.batch(root)(np.array([4.0, 9.0, 16.0])).round(6))
    [2. 3. 4.]
    """

    def batched(*args: PyTree, **keywords: PyTree) -> PyTree:
        refuse_misaligned(arguments=(args, keywords))
        leaves, structure = jax.tree.flatten(as_arrays((args, keywords), "an argument"))
        axes = _axes(in_axes, structure.unflatten(leaves))
        arrays = [
            a if axis == 0 else a.__array_namespace__().moveaxis(a, axis, 0)
            for a, axis in zip(leaves, axes)
            if axis is not None
        ]
        shared = structure.unflatten(a if axis is None else ROW for a, axis in zip(leaves, axes))
        if len(sizes := {len(a) for a in arrays}) != 1:
            raise ValueError(
                f"in_axes must map at least one array, and all to one size, not {sorted(sizes)}"
            )

        def build(precision: Precision) -> tuple[Traced, None]:
            def one(rows: list[Array]) -> PyTree:
                args, keywords = fill(shared, rows)
                return fn(*args, **keywords)

            _precision.refuse_wrapping(arrays, "an argument")
            shapes = [row_shape(a, 1, precision) for a in arrays]
            return reuse(lambda: trace(one, shapes), fn, shared, shapes), None

        precision, traced, _ = _precision.prepare(build, leaves, (), dtype)
        return restore(run_rows(traced, arrays, 1, precision, progress))

    return batched


class _Row:
    """Marks where a tree of arguments takes a row of a mapped array."""


ROW = _Row()


def fill(template: PyTree, rows: Sequence[Array]) -> PyTree:
    supply = iter(rows)
    return jax.tree.map(lambda a: next(supply) if a is ROW else a, template)


def _axes(in_axes: Any, args: tuple[tuple[PyTree, ...], dict[str, PyTree]]) -> list[int | None]:
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    try:
        full = jax.tree.broadcast((prefix, 0), args, is_leaf=lambda axis: axis is None)
    except ValueError as error:
        count = len(args[0])
        raise ValueError(f"in_axes={in_axes!r} does not match the {count} arguments") from error
    axes = jax.tree.structure(args).flatten_up_to(full)
    for leaf, axis in zip(jax.tree.leaves(args), axes):
        if axis is not None and not (is_array(leaf) and -leaf.ndim <= axis < leaf.ndim):
            raise ValueError(f"in_axes: an argument of shape {np.shape(leaf)} has no axis {axis}")
    return axes


def row_shape(
    array: Any, batch_dims: int, precision: Precision, as_float: bool = False
) -> jax.ShapeDtypeStruct:
    dtype = array.dtype
    if not _is_key(array):
        dtype = np.dtype(dtype).newbyteorder("=")
        if as_float or jnp.issubdtype(dtype, jnp.inexact):
            dtype = precision.cast(np.empty(0, dtype)).dtype
    return jax.ShapeDtypeStruct(array.shape[batch_dims:], dtype)


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def run_rows(
    fun: Traced, arrays: list[Any], batch_dims: int, precision: Precision, progress: bool | None
) -> PyTree:
    """Map `fun(rows)` over the first axes of the arrays, by the way that suits where they are."""
    with precision.scope():
        if is_traced((fun, arrays)):
            return _mapped(fun, arrays, batch_dims)
        for array in arrays:
            sharding = getattr(array, "sharding", None)
            if isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated:
                spec = PartitionSpec(*[*sharding.spec, *[None] * batch_dims][:batch_dims])
                return _sharded(fun, arrays, sharding.mesh, spec)

        fun, arrays, wrap = _with_raw_keys(fun, arrays)
        host = [np.asarray(a) if isinstance(a, jax.Array) else a for a in arrays]
        outputs = map_rows(fun, host, batch_dims, progress)
        return wrap(outputs if precision.to_numpy else jax.device_put(outputs))


def _mapped(fun: Traced, arrays: list[Any], batch_dims: int) -> PyTree:
    inputs = fun.program.jaxpr.invars[len(fun.constants) :]
    mapped: Callable[..., PyTree] = fun
    for _ in range(batch_dims):
        mapped = jax.vmap(mapped)
    arrays = as_arrays(arrays, "the batch")
    return mapped(
        [a if _is_key(a) else jnp.asarray(a, v.aval.dtype) for a, v in zip(arrays, inputs)]
    )


@functools.partial(jax.jit, static_argnames=("mesh", "spec"))
def _sharded(fun: Traced, arrays: list[Any], mesh: Mesh, spec: PartitionSpec) -> PyTree:
    local = functools.partial(_mapped, batch_dims=len(spec))
    specs = PartitionSpec(), spec
    if mesh.explicit_axes:
        fun, arrays = (jax.reshard(a, NamedSharding(mesh, s)) for a, s in zip((fun, arrays), specs))
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)(
        fun, arrays
    )


def _with_raw_keys(
    fun: Traced, arrays: list[Any]
) -> tuple[Traced, list[Any], Callable[[list[Any]], PyTree]]:
    """Chunks live in NumPy, which holds random keys only as their bits."""
    outputs, structure = jax.tree.flatten(fun.outputs)
    inputs = [v.aval for v in fun.program.jaxpr.invars[len(fun.constants) :]]
    if not any(map(_is_key, inputs + outputs)):
        return fun, arrays, structure.unflatten

    def unwrap(values: list[Any]) -> list[Any]:
        return [jax.random.key_data(a) if _is_key(a) else a for a in values]

    def wrap(values: list[Any], like: list[Any]) -> list[Any]:
        return [
            jax.random.wrap_key_data(a, dtype=b.dtype) if _is_key(b) else a
            for a, b in zip(values, like)
        ]

    shapes = jax.eval_shape(unwrap, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in inputs])
    raw = trace(lambda rows: unwrap(jax.tree.leaves(fun(wrap(rows, inputs)))), shapes)
    return raw, unwrap(arrays), lambda values: structure.unflatten(wrap(values, outputs))
