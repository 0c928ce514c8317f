"""The adapter between lists of leaves and optax, which `minimize` and `train` share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ._params import Parameters
from ._pytree import PyTree

_REFUSED = {
    "DifferentiallyPrivateAggregateState": "it needs a gradient for each example",
    "LookaheadState": "it needs a fast and a slow copy of the parameters",
}


def is_transformation(value: Any) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))


class Optimizer:
    """Shows optax the user's own tree: masks, Muon, LAMB and Adafactor all depend on it."""

    def __init__(self, transformation: Any, start: Parameters, name: str) -> None:
        self.transformation = optax.with_extra_args_support(transformation)
        self.structure = start.structure
        self.kinds = {
            type(node).__name__ for node in _nodes(jax.eval_shape(self.init, start.leaves))
        }
        for kind in self.kinds & _REFUSED.keys():
            raise ValueError(f"{name}: this optax transformation cannot be used: {_REFUSED[kind]}")

    @property
    def is_schedule_free(self) -> bool:
        return "ScheduleFreeState" in self.kinds

    def init(self, leaves: list[Array]) -> PyTree:
        state = self.transformation.init(self.structure.unflatten(leaves))
        return jax.tree.map(jnp.asarray, state)

    def step(
        self,
        leaves: list[Array],
        state: PyTree,
        value: Array,
        grads: list[Array],
        objective: Callable[[list[Array]], Array],
    ) -> tuple[list[Array], PyTree]:
        """`grads` point uphill, so for a complex leaf they are the conjugate of JAX's."""
        params, grad = self.structure.unflatten(leaves), self.structure.unflatten(grads)

        def value_fn(tree: PyTree) -> Array:
            return objective(jax.tree.leaves(tree))

        # No one set of extra arguments suits every transformation.
        extra: dict[str, Any] = {"value": value}
        if "HutchinsonState" in self.kinds:
            extra["obj_fn"] = value_fn
        elif "SAMState" in self.kinds:
            extra = {"grad_fn": lambda tree, _: jax.grad(value_fn)(tree)}
        elif "MultiStepsState" not in self.kinds:
            extra |= {"grad": grad, "value_fn": value_fn}
        updates, new = self.transformation.update(grad, state, params, **extra)
        new = jax.tree.map(
            lambda a, old: a if a.dtype == old.dtype else a.astype(old.dtype),
            jax.tree.map(jnp.asarray, new),
            state,
        )
        return jax.tree.leaves(optax.apply_updates(params, updates)), new

    def answer(self, leaves: list[Array], state: PyTree) -> list[Array]:
        """The parameters to report: for a schedule-free optimiser, not those that it steps."""
        for node in _nodes(state):
            if type(node).__name__ == "ScheduleFreeState":
                tree = optax.contrib.schedule_free_eval_params(
                    node, self.structure.unflatten(leaves)
                )
                return [a.astype(leaf.dtype) for a, leaf in zip(jax.tree.leaves(tree), leaves)]
        return leaves


def _nodes(state: PyTree) -> list[Any]:
    """All the containers in an optax state. Their types say which transformations it has."""
    children = jax.tree.leaves(state, is_leaf=lambda node: node is not state)
    return [state, *(node for child in children if child is not state for node in _nodes(child))]
