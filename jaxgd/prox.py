"""Penalties and constraints for `minimize(..., prox=...)`, which gives exact zeros.

The solver minimises f(x) + penalty(x), to a point where x = prox(x − t∇f, t), with
prox(v, t) = argmin ½‖x − v‖² + t·penalty(x). A weight is a number, or a tree like the start; the
keys that a dict leaves out are not penalised. Weights may be traced.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from optax import projections

from ._groups import Groups
from ._params import is_parameter, spread
from ._pytree import PyTree, is_traced, split

__all__ = ["Prox", "elastic_net", "group_lasso", "l1", "projection"]

_BOXES: dict[Any, Callable[..., tuple[Any, Any]]] = {
    projections.projection_box: lambda lower, upper: (lower, upper),
    projections.projection_hypercube: lambda scale=1: (0, scale),
    projections.projection_linf_ball: lambda scale=1: (-scale, scale),
    projections.projection_non_negative: lambda: (0, None),
}


@dataclasses.dataclass(frozen=True)
class Prox:
    """A penalty and its proximal map, both on trees like the start."""

    apply: Callable[[PyTree, Any], PyTree]
    """Its steps are a list, with an array for each leaf. A projection has no use for them."""
    penalty: Callable[[PyTree], Any]
    is_separable: bool = False
    is_projection: bool = False
    bounds: tuple[Any, Any] | None = None
    """The sides of a box, which a solve takes as `bounds` in place of the projection."""


def l1(weight: Any) -> Prox:
    """The lasso penalty Σ weight·|x|.

    >>> import jax.numpy as jnp, jaxgd
    >>> f = lambda x: jnp.sum((x - jnp.array([3.0, 0.5])) ** 2) / 2
    >>> print(jaxgd.minimize(f, [0, 0], prox=jaxgd.prox.l1(1.0)).x.round(6))
    [2. 0.]
    """
    return elastic_net(weight, 0.0)


def elastic_net(l1: Any, l2: Any) -> Prox:
    """The penalty Σ l1·|x| + ½ l2·|x|².

    >>> import jaxgd
    >>> r = jaxgd.minimize(lambda x: (x - 3) ** 2 / 2, 0.0, prox=jaxgd.prox.elastic_net(1.0, 1.0))
    >>> print(r.x.round(6))
    1.0
    """
    _require_nonnegative((l1, l2))

    def terms(tree: PyTree) -> Any:
        weights = (spread(w, tree, "the prox weight", 0.0) for w in (l1, l2))
        return zip(split(tree, is_parameter)[0], *weights)

    def apply(tree: PyTree, steps: list[jax.Array]) -> PyTree:
        pairs = zip(terms(tree), steps)
        shrunk = [_shrink(x, t * a) / (1 + t * b) for (x, a, b), t in pairs]
        return split(tree, is_parameter)[1](shrunk)

    def penalty(tree: PyTree) -> Any:
        return sum(jnp.sum(jnp.abs(x) * (a + b * jnp.abs(x) / 2)) for x, a, b in terms(tree))

    return Prox(apply, penalty, is_separable=True)


def group_lasso(weight: Any, groups: Any = None) -> Prox:
    """The penalty Σ weight·‖x_g‖₂ over groups g, which sets whole groups to zero.

    Each leaf of the start is one group, unless `groups` splits it: integer labels that broadcast
    against the leaf, such as `np.arange(n)[:, None]` for the rows of a matrix.

    >>> import jax.numpy as jnp, jaxgd
    >>> f = lambda x: jnp.sum((x - jnp.array([3.0, 4.0, 0.5])) ** 2) / 2
    >>> prox = jaxgd.prox.group_lasso(1.0, groups=[0, 0, 1])
    >>> print(jaxgd.minimize(f, [0, 0, 0], prox=prox).x.round(6))
    [2.4 3.2 0. ]
    """
    _require_nonnegative(weight)

    def terms(tree: PyTree) -> Any:
        """For each leaf: it, its weight and its groups."""
        weights = spread(weight, tree, "the prox weight", 0.0)
        labels = spread(groups, tree, "groups", 0)
        for x, w, label in zip(split(tree, is_parameter)[0], weights, labels):
            if w.shape:
                raise ValueError("group_lasso takes one weight for each leaf, not an array")
            yield x, w, Groups.of(np.broadcast_to(label, x.shape))

    def apply(tree: PyTree, steps: list[jax.Array]) -> PyTree:
        pairs = zip(terms(tree), steps)
        shrunk = [in_leaf.shrink(x, t * w) for (x, w, in_leaf), t in pairs]
        return split(tree, is_parameter)[1](shrunk)

    def penalty(tree: PyTree) -> Any:
        return sum(w * jnp.sum(in_leaf.norms(x)) for x, w, in_leaf in terms(tree))

    return Prox(apply, penalty)


def projection(project: Callable[..., PyTree], *args: Any, **kwargs: Any) -> Prox:
    """Keep x in a convex set, with `project(x, *args, **kwargs)` from `optax.projections`.

    >>> import jax.numpy as jnp, optax, jaxgd
    >>> simplex = jaxgd.prox.projection(optax.projections.projection_simplex)
    >>> f = lambda x: jnp.sum((x - jnp.array([1.0, 0.5, -1.0])) ** 2)
    >>> print(jaxgd.minimize(f, [1, 1, 1], prox=simplex).x.round(6))
    [0.75 0.25 0.  ]
    """
    bounds = next((sides(*args, **kwargs) for box, sides in _BOXES.items() if box is project), None)

    def apply(tree: PyTree, steps: list[jax.Array]) -> PyTree:
        return project(tree, *args, **kwargs)

    return Prox(apply, lambda tree: 0.0, is_projection=True, bounds=bounds)


def _shrink(x: jax.Array, amount: jax.Array) -> jax.Array:
    size = jnp.abs(x)
    keeps = (size > amount) | (amount == 0)
    return jnp.where(keeps, x - amount * x / jnp.where(size > 0, size, 1), 0)


def _require_nonnegative(weights: PyTree) -> None:
    if not is_traced(weights) and not all(
        np.all((np.asarray(w) >= 0) & np.isfinite(w)) for w in jax.tree.leaves(weights)
    ):
        raise ValueError("a prox weight must be finite, and zero or more")
