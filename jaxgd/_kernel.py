"""Ask XLA's CPU back end to compile a small loop as one kernel.

Otherwise each of its operations is dispatched on its own, which costs more than a small problem's
arithmetic. XLA does this by itself only for much smaller loops than a solver's.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn

from . import _jaxpr
from ._moves import MOVES
from ._pytree import PyTree

# XLA hands larger reductions, matrix products, sorts and the like to library code, which a single
# kernel cannot call.
REDUCTION_LIMIT = 4096
_ARRAY_LIMIT = 65_536
_PLAIN_OPERATIONS = frozenset(
    """
    abs add and atan2 bitcast_convert broadcast_in_dim case cbrt ceil clamp compare complex
    concatenate constant convert cosine divide dynamic_slice dynamic_update_slice exponential
    exponential_minus_one floor gather imag iota is_finite log log_plus_one logistic maximum minimum
    multiply negate not or pad power real reduce reduce_window remainder reshape return reverse
    round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine slice sqrt subtract tan tanh transpose while xor
    acos acosh asin asinh atan atanh bessel_i1e cosh digamma erf erf_inv erfc exp2 fma lgamma
    optimization_barrier polygamma result_accuracy result_accuracy_mode sinh square zeta
    """.split()  # noqa: SIM905
)
_INLINE = _jaxpr.ARITHMETIC.union(
    MOVES,
    _jaxpr.CUSTOM_RULES,
    """
    clz complex cond conj gather imag iota jit real reduce reduce_window scan while
    xla_metadata_value
    """.split(),  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    "argmax argmin cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum".split()  # noqa: SIM905
)

COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}


def fits_one_kernel(jaxpr: Jaxpr) -> bool:
    return not jaxpr.effects and all(map(is_inline, _jaxpr.equations(jaxpr)))


def is_inline(eqn: JaxprEqn) -> bool:
    """Whether XLA writes code for this operation, and calls no library."""
    if (name := eqn.primitive.name) in _INLINE:
        return True
    sizes = list(map(_jaxpr.size, eqn.invars))
    if name in _REDUCTIONS:
        return sizes[0] < REDUCTION_LIMIT
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        ranks = sorted(v.aval.ndim for v in eqn.invars)
        is_real = all(v.aval.dtype.name in ("float32", "float64") for v in eqn.invars)
        is_small = is_real and ranks in ([1, 1], [1, 2]) and max(sizes) <= _ARRAY_LIMIT
        return is_small or not contracted  # which makes it a plain product
    if name not in _jaxpr.FUNCTIONS and max(sizes, default=0) >= REDUCTION_LIMIT:
        return False
    kind = eqn.primitive, _jaxpr.frozen(eqn.params), *(v.aval for v in eqn.invars)
    return name.startswith("scatter") or _lowers_to_loops(_Operation(kind, eqn))


@dataclasses.dataclass(frozen=True)
class _Operation:
    kind: Hashable
    example: JaxprEqn = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _lowers_to_loops(operation: _Operation) -> bool:
    """Each version of JAX has new primitives, and hands some of the old ones to library code."""
    eqn = operation.example
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
    try:
        traced = jax.jit(lambda *operands: _jaxpr.bind(eqn, operands)).trace(*shapes)
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    except NameError, TypeError, ValueError, NotImplementedError:
        return False  # it makes sense only in its place, as a collective does
    return _PLAIN_OPERATIONS.issuperset(re.findall(r"\b(?:stable|c)hlo\.(\w+)", text))


def fuse(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Call `fun`, as one kernel if it can be. Only for lowering: `vmap` might undo that."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    inputs, count = [*jaxpr.consts, *jax.tree.leaves(args)], len(jaxpr.consts)

    def call(inputs: list[Any]) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:])

    is_plain = all(jnp.size(a) and isinstance(jax.typeof(a).dtype, np.dtype) for a in inputs)
    outputs = _as_kernel(call, inputs) if is_plain and fits_one_kernel(jaxpr) else call(inputs)
    return jax.tree.structure(shapes).unflatten(outputs)


def _as_kernel(call: Callable[[list[Any]], list[Array]], inputs: list[Any]) -> list[Array]:
    # The request reaches the call through one of its results, so barriers keep that from being
    # dropped. Without the one on the inputs, a batch of fits is slower.
    @jax.jit
    def kernel(inputs: list[Array]) -> tuple[list[Array], Array]:
        return call(inputs), lax.optimization_barrier(jnp.float32(0))

    outputs, carrier = kernel(lax.optimization_barrier(inputs))
    carrier = set_xla_metadata(carrier, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier((outputs, carrier))[0]


def rarely[T](is_needed: Array, redo: Callable[[Any], T], usual: T) -> T:
    """A `cond` that under `vmap` neither runs both branches nor copies what the problems share.

    `redo` must use its argument, which is true, or XLA will hoist its work out of this loop.
    """
    carry: tuple[Array | bool, T] = is_needed, usual
    return lax.while_loop(lambda carry: carry[0], lambda carry: (False, redo(carry[0])), carry)[1]


def total(a: Array, axes: list[int]) -> Array:
    """A sum over axes. As a product it can stay inside a kernel, but a large one is slower so."""
    if a.size > _ARRAY_LIMIT:
        return jnp.sum(a, axes)
    ones = jnp.ones([a.shape[axis] for axis in axes], a.dtype)
    return jnp.tensordot(ones, a, ([*range(len(axes))], axes))


def take(tree: PyTree, index: Any) -> PyTree:
    """One row of every leaf. Unlike indexing, this and `put` never become a gather or a scatter."""
    return jax.tree.map(
        lambda a: lax.dynamic_index_in_dim(a, index, 0, False, allow_negative_indices=False), tree
    )


def put(tree: PyTree, rows: PyTree, index: Any) -> PyTree:
    return jax.tree.map(
        lambda a, row: lax.dynamic_update_index_in_dim(
            a, row, index, 0, allow_negative_indices=False
        ),
        tree,
        rows,
    )
