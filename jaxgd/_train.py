"""`train`: shuffled minibatch descent. The host checks the input and runs the compiled epochs."""

import dataclasses
import reprlib
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from . import _precision
from ._bounds import read_fixed
from ._data import as_arrays, is_numeric_list, refuse_gaps, refuse_misaligned
from ._epochs import Record, State, Trainer, run_epochs
from ._methods.gd import GD
from ._optimizer import is_transformation
from ._params import Parameters, with_float_numbers
from ._precision import Precision
from ._progress import SLICE_SECONDS, bar, deferred_interrupt
from ._pytree import PyTree, is_array, is_traced, record, split
from ._region import as_key
from ._settings import whole_number
from ._snapshot import reuse
from ._status import ConvergenceWarning, Status, describe
from ._table import column_names, with_columns
from ._trace import run_traced, shape_of
from ._training_step import Recipe, trace_training

_SLICE_EPOCHS = 256

_MESSAGES = {
    Status.CONVERGED: "Stopped early: the validation loss no longer improves.",
    Status.MAX_STEPS: "Ran every epoch.",
    Status.NON_FINITE: (
        "The loss, model state or validation loss became NaN or infinite. These are the last (or "
        "best) parameters with a finite loss. Lower the learning rate or clip the gradients, and "
        "check the data."
    ),
    Status.DIVERGED: "The loss grew out of hand. Lower the learning rate or clip the gradients.",
    Status.STOPPED: "Stopped by Ctrl-C. Pass this result as resume= to go on.",
}


@record
class TrainResult:
    """The end of `train`. It is a pytree, and under `vmap` every field gains the leading axes.

    Attributes:
        params: The trained parameters; with `patience`, the best on `validation`.
        model_state: The state that goes with them.
        history: For each epoch, the mean `loss`, `validation_loss` and `aux`. Under `jit` or
            `vmap`, the epochs after a stop are NaN.
        epochs: How many epochs have run, resumed ones included.
        status: `MAX_STEPS` if every epoch ran, `CONVERGED` if `patience` ran out, `DIVERGED`,
            `NON_FINITE` or `STOPPED`.
        success: Whether it is one of the first two.
        state: All that `resume=` needs.
    """

    params: PyTree
    model_state: PyTree
    history: Record
    epochs: Any
    status: Any
    success: Any
    state: State

    @property
    def message(self) -> str:
        """What happened and what to try. For a batch, a count of the statuses."""
        return (
            describe(self.status) if np.ndim(self.status) else _MESSAGES[Status(int(self.status))]
        )

    def __repr__(self) -> str:
        if is_traced(self) or not is_array(self.status):
            return "TrainResult(...)"
        if np.ndim(self.status) or not len(self.history.loss):
            return f"TrainResult: {self.message}"
        return (
            f"TrainResult: {self.message} Loss {self.history.loss[-1]:.6g} in epoch {self.epochs}."
        )


def train(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree,
    *,
    optimizer: Any = None,
    batch_size: int = 32,
    epochs: int = 1,
    key: Any = None,
    validation: PyTree = None,
    validation_loss: Callable[..., Any] | None = None,
    patience: int | None = None,
    fixed: Any = None,
    has_aux: bool = False,
    model_state: PyTree = None,
    resume: TrainResult | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> TrainResult:
    """Descend on `loss(params, batch)`, one optimiser step for each shuffled minibatch.

    Every row is used once in each epoch, the last batch being shorter if need be. It works under
    `jit` and `vmap`, and is data-parallel on arrays that are sharded by row.

    Args:
        loss: Returns the mean loss of a batch. If it has a parameter named `key`, it gets a fresh
            one in each step. With `model_state` it gets that too, and returns `(value, new_state)`;
            with `has_aux` it returns `(value, aux)`; with both, `(value, (new_state, aux))`.
        params: Any pytree, such as an Equinox or Flax model.
        data: Any pytree of arrays, whose first axis is the rows.
        optimizer: An optax transformation, or `GD` with a rate. The default is `optax.adam(1e-3)`.
        batch_size: Rows in each step.
        epochs: Passes over the data; with `resume`, further passes.
        key: A random key or a seed, for the shuffles and for `loss`. None is seed 0.
        validation: Data like `data`, on which the loss is found, in batches, after each epoch.
        validation_loss: Used there in place of `loss`, say to turn dropout off.
        patience: Stop after this many epochs with no new best validation loss, and return the best.
        fixed: Booleans shaped like `params`, or a list of its keys, for what is frozen.
        has_aux: Whether `loss` returns metrics, whose means go into the history.
        model_state: State that is not learned, such as BatchNorm's statistics.
        resume: An earlier result to continue exactly, given the same data and options. With new
            `validation`, the best so far is judged afresh and `patience` starts again.
        progress: Whether to show a bar with the loss. None shows one for long work on a terminal.
        dtype: float32 or float64, to override the precision that follows from `params`.

    >>> import jax.numpy as jnp, numpy as np, optax, jaxgd
    >>> x = np.linspace(-1, 1, 100)
    >>> loss = lambda w, batch: jnp.mean((w * batch[0] - batch[1]) ** 2)
    >>> t = jaxgd.train(loss, 0.0, (x, 3 * x), optimizer=optax.sgd(0.5), epochs=20)
    >>> print(f"{t.params:.3f}")
    3.000
    """
    batch_size = whole_number(batch_size, "batch_size", 1)
    epochs = whole_number(epochs, "epochs", 0)
    if validation is None and (patience is not None or validation_loss is not None):
        raise ValueError("patience and validation_loss need validation data")
    patience = None if patience is None else whole_number(patience, "patience", 1)
    optimizer = optax.adam(1e-3) if optimizer is None else optimizer
    if isinstance(optimizer, GD) and optimizer.learning_rate is not None:
        optimizer = optimizer.as_optax()
    if not is_transformation(optimizer):
        raise TypeError(
            f"optimizer must be an optax transformation such as optax.adam(1e-3), not {optimizer!r}"
        )
    if not isinstance(resume, TrainResult | None):
        raise TypeError(f"resume must be the result of an earlier train, not {resume!r}")
    if resume is not None and (validation is None) != (resume.history.validation_loss is None):
        raise ValueError("resume needs validation if the earlier run had it, and only then")
    if resume is not None and model_state is None:
        model_state = resume.model_state

    def build(precision: Precision) -> tuple[tuple[Trainer, State], Any]:
        start = Parameters(params, "params", precision)
        start.require_finite()
        carried = with_float_numbers(model_state, "model_state", precision)
        rows = _read_rows(data, "data", precision)
        held_out = None if validation is None else _read_rows(validation, "validation", precision)
        held_out = with_columns(held_out, column_names(rows), keeps_others=True)
        seed = as_key(key)
        recipe = Recipe(
            loss,
            validation_loss,
            optimizer,
            read_fixed(fixed, start.tree),
            has_aux,
            batch_size,
            str(jax.random.key_impl(seed)),
        )
        bits = jax.random.key_data(seed)
        shapes = jax.tree.map(
            lambda a: shape_of(a) if is_array(a) else a, (carried, rows, held_out, bits)
        )
        outline = start.join(list(map(shape_of, start.leaves)))
        program = reuse(lambda: trace_training(recipe, start, *shapes), recipe, outline, shapes)

        state_leaves, join_state = split(carried)
        trainer = Trainer(
            program, split(rows)[0], split(held_out)[0], patience, batch_size, recipe.key_impl
        )
        state = State.first(
            start.leaves, state_leaves, program.init.outputs, bits, patience is not None
        )
        if resume is None:
            state = dataclasses.replace(state, optimizer=run_traced(program.init, start.leaves))
        elif _outline(resume.state) != _outline(state):
            raise ValueError(
                "resume is from a run with other params, model_state, optimizer, patience or dtype"
            )
        return (trainer, resume.state if resume else state), (start, join_state)

    precision, (trainer, state), (start, join_state) = _precision.prepare(
        build, params, data, dtype
    )
    with precision.scope():
        if not is_traced((trainer, state)):
            trainer, state = jax.tree.map(_placed, (trainer, state))
        earlier, state = ([resume.history], trainer.resumed(state)) if resume else ([], state)
        if is_traced((trainer, state)):
            state, records = run_epochs(trainer, state, epochs, epochs)
            history = jax.tree.map(lambda *parts: jnp.concatenate(parts), *earlier, records)
        else:
            state, slices = _run_from_host(trainer, state, epochs, progress)
            history = jax.tree.map(
                lambda *parts: jax.device_put(np.concatenate(parts)), *earlier, *slices
            )
        leaves, kept_state, status, success = trainer.outcome(state)
        result = precision.deliver(
            TrainResult(
                start.join(leaves),
                join_state(kept_state),
                history,
                state.epoch,
                status,
                success,
                state,
            )
        )
    if not is_traced(status) and not success:
        warnings.warn(result.message, ConvergenceWarning, stacklevel=2)
    return result


def _run_from_host(
    trainer: Trainer, state: State, epochs: int, progress: bool | None
) -> tuple[State, list[Record]]:
    """Run as many epochs in each call as fit in a moment, so the bar moves and Ctrl-C is heard."""
    slices: list[Record] = []
    done, count = 0, 1
    sharding = trainer.rows[0].sharding
    if isinstance(sharding, NamedSharding):
        trainer = dataclasses.replace(trainer, by_row=sharding.update(spec=sharding.spec[:1]))
    with bar(epochs, progress, "epoch") as shown, deferred_interrupt() as stop:
        while not slices or (
            done < epochs and state.status == Status.RUNNING and not stop.is_set()
        ):
            began, before = time.perf_counter(), int(state.epoch)
            state, records = run_epochs(trainer, state, min(count, epochs - done), _SLICE_EPOCHS)
            ran = int(state.epoch) - before
            slices.append(jax.tree.map(lambda a, ran=ran: np.asarray(a)[:ran], records))
            done += ran
            pace = count / (time.perf_counter() - began)
            count = int(np.clip(pace * SLICE_SECONDS, 1, _SLICE_EPOCHS))
            if ran:
                shown.set_postfix(loss=float(slices[-1].loss[-1]), refresh=False)
                shown.update(ran)
    if stop.is_set() and done < epochs and state.status == Status.RUNNING:
        state = dataclasses.replace(state, status=np.int32(Status.STOPPED))
    return state, slices


def _placed(value: Any) -> Any:
    """On a device. An explicit mesh becomes automatic, so that XLA plans the shuffle's traffic."""
    sharding = getattr(value, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return value if sharding else jax.device_put(value)
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    return jax.device_put(value, NamedSharding(mesh, sharding.spec))


def _read_rows(data: PyTree, name: str, precision: Precision) -> PyTree:
    refuse_gaps(data, name)
    refuse_misaligned(**{name: data})
    leaves, join = split(as_arrays(data, name))
    _precision.refuse_wrapping(leaves, name)
    if not leaves:
        raise TypeError(f"{name} must hold arrays, not {reprlib.repr(data)}")
    if is_numeric_list(data) and leaves[0].ndim > 1 and len(data) < min(leaves[0].shape[1], 4):
        raise ValueError(
            f"{name} is a list of {len(data)} lists, which could be its rows or its columns. "
            f"For rows pass np.array({name}), and for columns tuple({name})."
        )
    lengths = {a.shape[0] if a.ndim else 0 for a in leaves}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            f"{name} must hold arrays with the same number of rows, not {sorted(lengths)}"
        )
    return join([precision.cast(a) if jnp.issubdtype(a.dtype, jnp.inexact) else a for a in leaves])


def _outline(state: State) -> Any:
    parts = state.leaves, state.model_state, state.optimizer, state.best
    return jax.tree.structure(parts), [(a.shape, a.dtype) for a in jax.tree.leaves(parts)]
