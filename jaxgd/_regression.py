"""The units of a regression's variables, read from its matrix of features.

Where the objective depends on z = Xw, its curvature along wⱼ is about h Σᵢ Xᵢⱼ² plus that of any
penalty, with h the mean curvature along an entry of z. That costs about one evaluation to find,
and a quasi-Newton method dozens to learn.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from . import _jaxpr, _kernel
from ._linalg import centred, scattered
from ._linearity import LINEAR
from ._moves import MOVES

# With fewer entries an evaluation takes no longer than the rest of a tick.
_LARGE = 2**13
# These have second derivatives, which are quick to compile.
_PLAIN = {*_jaxpr.ARITHMETIC, *_jaxpr.FUNCTIONS, *MOVES, "dot_general", "jit"}
_PLAIN |= {"cumlogsumexp", "cumsum", "gather", "reduce_max", "reduce_sum", "scatter-add"}


class Guess(NamedTuple):
    """The diagonal of the inverse Hessian at the start, as `rate` times `widths` squared."""

    widths: Array
    """All ones if they are unclear or much alike."""
    rate: Array
    """Infinite if it is unclear."""

    def unless_collinear(self, hessian_times: Callable[[Array], Array]) -> Guess:
        """With no widths if the features are much correlated.

        Then a ridge may be all the curvature in most directions. L-BFGS deals with those in a step
        or two while they are alike, and in thousands once they have been scaled apart.
        """

        def tested(is_needed: Array) -> Array:
            widths = is_needed * self.widths
            scales, probe = widths * jnp.sqrt(self.rate), _signs(widths)
            # This is about the sum of one feature's squared correlations with the others.
            overlap = jnp.mean(jnp.square(scales * hessian_times(scales * probe) - probe))
            return jnp.where(overlap < 0.5, widths, 1)

        return Guess(_kernel.rarely(jnp.any(self.widths != 1), tested, self.widths), self.rate)


def may_be_regression(eqns: list[JaxprEqn]) -> bool:
    """From the equations that depend on the variables."""
    return any(map(_is_large_product, eqns)) and all(map(_is_plain, eqns))


def _is_plain(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return not _jaxpr.overrides_gradient(eqn) if name == "custom_jvp_call" else name in _PLAIN


def _is_large_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general" or any(v.aval.dtype.kind != "f" for v in eqn.invars):
        return False
    return any(v.aval.ndim > 1 and _jaxpr.size(v) >= _LARGE for v in eqn.invars)


def guess(value: Callable[[Array], Array], x: Array) -> Guess | None:
    """None unless `value` is a regression."""
    program = jax.make_jaxpr(_jaxpr.rewritten(value))(x)
    products = _feature_products(program)
    if not products:
        return None
    times = _uncoupled_hessian(functools.partial(_apart, program, products), x)
    # Any two probes agree on a variable that nothing else couples to the others.
    one, other = (jnp.abs(times(v) / v) for v in (_signs(x), 1 + scattered(x) / 2))
    curvature = jnp.maximum(one, other)
    is_clear = jnp.mean(jnp.minimum(one, other) >= 0.8 * curvature) > 0.7
    log_widths, middle = centred(-jnp.log(curvature) / 2)
    limit = -0.4 * math.log(jnp.finfo(x.dtype).eps)  # one wild entry must not freeze its variable
    log_widths = jnp.clip(log_widths, -limit, limit)
    # Small differences would only scatter the eigenvalues that lie together.
    widths = jnp.where(is_clear & (jnp.ptp(log_widths) > math.log(1.7)), jnp.exp(log_widths), 1)
    return Guess(widths, jnp.where(is_clear & jnp.isfinite(middle), jnp.exp(2 * middle), jnp.inf))


def _uncoupled_hessian(
    apart: Callable[[Array, Array], tuple[Array, Array]], x: Array
) -> Callable[[Array], Array]:
    """Products with the Hessian, in which XᵀhX has only its diagonal."""
    zero = jnp.zeros((), x.dtype)

    def slope_along_z(shift: Array) -> Array:
        return jax.jvp(lambda shift: apart(x, shift)[0], (shift,), (zero + 1,))[1]

    def uncoupled(x: Array) -> Array:
        rest, squares = apart(x, zero)
        return rest + jnp.abs(total_curvature) * squares / 2

    total_curvature = jax.jvp(slope_along_z, (zero,), (zero + 1,))[1]
    return jax.linearize(jax.grad(uncoupled), x)[1]


def _feature_products(program: Jaxpr) -> dict[int, int]:
    """By the id of each product z, which operand is X. Empty unless the objective is a regression.

    That is a loss of z plus linear terms, and a penalty, with more rows than coefficients. In other
    forms, such as a·tanh(z) or X·exp(w), the curvature at the start says little of that on the way.
    """
    # What each varying value holds beside linear terms: a function of "z", a "curve" in x, or both.
    products, holds = {}, {id(program.jaxpr.invars[0]): frozenset[str]()}
    for eqn in program.jaxpr.eqns:
        parts = {side: holds[id(v)] for side, v in enumerate(eqn.invars) if id(v) in holds}
        if not parts:
            continue
        result = frozenset[str]().union(*parts.values())
        if _is_large_product(eqn):
            side = min(parts)
            is_tall = _jaxpr.size(eqn.outvars[0]) > _jaxpr.size(eqn.invars[side])
            if len(parts) > 1 or result or not is_tall:
                return {}
            products[id(eqn)], result = 1 - side, frozenset({"z"})
        elif not _is_linear(eqn, list(parts)):
            if "z" in result and set(parts.values()) != {frozenset({"z"})}:
                return {}
            result = result or frozenset({"curve"})
        holds |= {id(v): result for v in eqn.outvars if _jaxpr.is_inexact(v.aval)}
    return products


def _is_linear(eqn: JaxprEqn, varying: list[int]) -> bool:
    name = eqn.primitive.name
    is_scaling = name in ("mul", "dot_general") and len(varying) == 1
    return name in LINEAR or is_scaling or (name == "div" and varying == [0])


def _apart(program: Jaxpr, products: dict[int, int], x: Array, shift: Array) -> tuple[Array, Array]:
    """The objective with each z held still but for ±`shift`, and the mean of Σⱼ (Xᵢⱼ δwⱼ)²."""
    squares, sizes = [], []

    def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if id(eqn) not in products:
            return _jaxpr.bind(eqn, operands)
        side, held = products[id(eqn)], lax.stop_gradient(operands)
        kept = [axis for axes in eqn.params["dimension_numbers"] for axis in axes[side]]
        rows = [axis for axis in range(held[side].ndim) if axis not in kept]
        factors = [jnp.square(a - b) for a, b in zip(operands, held)]
        factors[side] = jnp.expand_dims(_kernel.total(jnp.square(held[side]), rows), rows)
        (z,) = _jaxpr.bind(eqn, held)
        squares.append(_jaxpr.bind(eqn, factors)[0].sum())
        sizes.append(z.size)
        # Of both signs, since a softmax ignores a shift that its entries share.
        return [z + shift.astype(z.dtype) * _signs(z)]

    (value,) = _jaxpr.interpret(program, [x], apply)
    return value, jnp.stack(squares).sum() / sum(sizes)


def _signs(like: Array) -> Array:
    return jnp.sign(scattered(like.ravel())).reshape(like.shape)
