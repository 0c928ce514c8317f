"""Ask XLA's CPU back end to compile a small loop as one kernel.

Otherwise each of its operations is dispatched on its own, which costs more than a small problem's
arithmetic. XLA does this by itself only for much smaller loops than a solver's.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn

from . import _jaxpr
from ._pytree import PyTree

# XLA hands larger reductions, matrix products, sorts and scatters to library code, which a single
# kernel cannot call: JAX 0.10 fails to compile it. So only what is known to be safe is listed.
_REDUCTION_LIMIT = 4096
_ARRAY_LIMIT = 65_536
_INLINE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh broadcast_in_dim cbrt ceil clamp
    complex concatenate cond conj convert_element_type copy copy_p cos cosh custom_jvp_call
    custom_vjp_call digamma div dynamic_slice dynamic_update_slice eq erf erfc exp exp2 expm1 floor
    gather ge gt imag integer_pow iota is_finite jit le lgamma log log1p logistic lt max min mul ne
    neg not one_minus_square or pad pow real rem reshape rev round rsqrt scan select_n sign sin sinh
    slice split sqrt square squeeze stack stop_gradient sub tan tanh tile transpose unstack while
    xla_metadata_value xor
    """.split()  # noqa: SIM905
)
_REDUCTIONS = frozenset(
    "argmax argmin cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum".split()  # noqa: SIM905
)

COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}


def fits_one_kernel(jaxpr: Jaxpr) -> bool:
    return not jaxpr.effects and all(map(_is_inline, _jaxpr.equations(jaxpr)))


def _is_inline(eqn: JaxprEqn) -> bool:
    name, sizes = eqn.primitive.name, [_jaxpr.size(v) for v in eqn.invars]
    if name in _REDUCTIONS:
        return sizes[0] < _REDUCTION_LIMIT
    if name == "dot_general":
        shapes = [v.aval.shape for v in eqn.invars]
        is_real = all(v.aval.dtype.name in ("float32", "float64") for v in eqn.invars)
        return (
            is_real and sorted(map(len, shapes)) in ([1, 1], [1, 2]) and max(sizes) <= _ARRAY_LIMIT
        )
    return name in _INLINE


def fuse(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Call `fun`, as one kernel if it can be."""
    traced = jax.jit(fun)
    outputs = traced(*args)
    if not fits_one_kernel(traced.trace(*args).jaxpr.jaxpr):
        return outputs
    return jax.tree.map(
        lambda a: set_xla_metadata(a, xla_cpu_small_call="true", inlineable="false"), outputs
    )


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
