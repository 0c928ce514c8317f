"""Trace the user's loss and optimiser into the steps that `train` runs."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arguments import explained
from ._data import widened
from ._jaxpr import is_inexact
from ._minimize import as_scalar
from ._optimizer import Optimizer
from ._params import Parameters
from ._pytree import PyTree, is_array, is_traced, split
from ._trace import Traced, trace


class Recipe(NamedTuple):
    loss: Callable[..., Any]
    validation_loss: Callable[..., Any] | None
    optimizer: Any
    frozen: list[Any]
    has_aux: bool
    batch_size: int
    key_impl: str


class Training(NamedTuple):
    """`steps` and `checks` each hold a function for the full batches and one for the short one."""

    init: Traced
    steps: list[Traced | None]
    """(leaves, model state, optimiser state, batch, key) -> (the first three, value, aux)"""
    checks: list[Traced | None]
    """(leaves, model state, batch, key) -> the validation loss"""
    answer: Traced


def trace_training(
    recipe: Recipe,
    start: Parameters,
    model_state: PyTree,
    data: PyTree,
    validation: PyTree,
    key: Any,
) -> Training:
    """The arrays in the last four arguments are only shapes."""
    optimizer = Optimizer(recipe.optimizer, start, "optimizer")
    state, join_state = split(model_state)
    init = trace(optimizer.init, start.leaves)

    def call(
        fun: Any,
        like: PyTree,
        leaves: list[Array],
        state: list[Array],
        batch: list[Array],
        key: Array,
    ) -> Any:
        extra = {} if model_state is None else {"model_state": join_state(state)}
        if "key" in inspect.signature(fun).parameters:
            extra["key"] = jax.random.wrap_key_data(key, impl=recipe.key_impl)
        return fun(start.join(leaves), split(like)[1](widened(batch)), **extra)

    def step(
        leaves: list[Array], state: list[Array], tuned: PyTree, batch: list[Array], key: Array
    ) -> Any:
        def objective(leaves: list[Array]) -> tuple[Array, tuple[list[Array], PyTree]]:
            output = call(recipe.loss, data, leaves, state, batch, key)
            value, new_state, aux = _unpack(output, model_state is not None, recipe.has_aux)
            if _form(new_state) != _form(model_state):
                raise ValueError(
                    "loss must return a new state with the keys, shapes and kinds of number of "
                    f"model_state: {_form(model_state)}, not {_form(new_state)}"
                )
            return as_scalar(value, "loss"), (split(new_state)[0], aux)

        (value, (new_state, aux)), grads = jax.value_and_grad(objective, has_aux=True)(leaves)
        grads = [_unless(mask, jnp.conj(grad), 0) for mask, grad in zip(recipe.frozen, grads)]
        moved, tuned = optimizer.step(leaves, tuned, value, grads, lambda a: objective(a)[0])
        moved = list(map(_unless, recipe.frozen, moved, leaves))
        return (
            moved,
            [new.astype(old.dtype) for new, old in zip(new_state, state)],
            tuned,
            value,
            aux,
        )

    def check(*inputs: Any) -> Array:
        output = call(recipe.validation_loss or recipe.loss, validation, *inputs)
        return as_scalar(output[0] if isinstance(output, tuple) else output, "validation_loss")

    with explained("loss", recipe.loss):
        steps = [
            batch and trace(step, start.leaves, state, init.outputs, batch, key)
            for batch in _batches(data, recipe.batch_size)
        ]
    if len({tuple(_form(step.outputs[-1])) for step in steps if step}) > 1:
        raise ValueError("loss must return an aux of means, whose shape is the same for any batch")
    with explained("validation_loss", recipe.validation_loss or recipe.loss):
        batches = [] if validation is None else _batches(validation, recipe.batch_size)
        checks = [batch and trace(check, start.leaves, state, batch, key) for batch in batches]
    return Training(init, steps, checks, trace(optimizer.answer, start.leaves, init.outputs))


def _form(tree: PyTree) -> list[tuple[str, tuple[int, ...], str]]:
    return [
        (jax.tree_util.keystr(path, simple=True), a.shape, "float" if is_inexact(a) else "int")
        for path, a in jax.tree.leaves_with_path(tree)
        if is_array(a)
    ]


def _batches(data: PyTree, size: int) -> list[Any]:
    """The shapes of a full batch and of the short one, or None where there is none."""
    rows = split(data)[0]
    full, rest = divmod(rows[0].shape[0], size)
    return [
        [jax.ShapeDtypeStruct((n, *a.shape[1:]), a.dtype) for a in rows] if n else None
        for n in (size if full else 0, rest)
    ]


def _unpack(output: Any, has_state: bool, has_aux: bool) -> tuple[Any, PyTree, PyTree]:
    if not (has_state or has_aux):
        return output, None, None
    if not isinstance(output, tuple) or len(output) != 2:
        raise TypeError("with model_state or has_aux, loss must return a pair (value, ...)")
    value, rest = output
    if has_state and has_aux:
        return value, *rest
    return (value, rest, None) if has_state else (value, None, rest)


def _unless(frozen: Any, value: Array, otherwise: Any) -> Array:
    return jnp.where(frozen, otherwise, value) if is_traced(frozen) or np.any(frozen) else value
