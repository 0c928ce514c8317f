"""The compiled part of `train`: a loop over epochs, around a scan over minibatches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._jaxpr import is_inexact
from ._kernel import put
from ._pytree import PyTree, record, select, static
from ._status import Status
from ._trace import Traced
from ._training_step import Training


class Record(NamedTuple):
    """Means over the rows, for each epoch."""

    loss: Any
    validation_loss: Any
    aux: PyTree


class Best(NamedTuple):
    leaves: list[Any]
    model_state: list[Any]
    loss: Any
    epoch: Any

    def status(self, epoch: Array, patience: Array) -> Array:
        """A run ends once its patience has run out, and fails if no epoch had a finite loss."""
        ending = jnp.where(self.epoch > 0, Status.CONVERGED, Status.NON_FINITE)
        return jnp.where(epoch - self.epoch >= patience, ending, Status.RUNNING).astype(jnp.int32)


class Growth(NamedTuple):
    """Whether the loss has grown a millionfold, or a hundredfold and is still rising."""

    has_blown_up: Any
    early_loss: Any
    """The largest mean of the first two epochs."""
    first_loss: Any
    """The largest in the first quarter of the first epoch."""
    first_size: Any

    def after(self, before: State, leaves: list[Array], mean: Array, losses: Array) -> Growth:
        def size(leaves: list[Array]) -> Any:
            return sum(jnp.sum(jnp.abs(a), dtype=self.first_size.dtype) for a in leaves)

        opening = losses[: max(len(losses) // 4, 1 + (len(losses) > 3))]
        first = jnp.abs(opening).max(), size(before.leaves)
        first_loss, first_size = select(before.epoch == 0, first, self[2:])
        early = jnp.maximum(self.early_loss, jnp.where(before.epoch < 2, jnp.abs(mean), 0))
        # The first steps may have met an exact fit or only easy rows, so it takes more signs.
        runs_off = (size(leaves) > 10 * first_size) & (losses[-2:].max() >= mean) & (mean >= early)
        # One hard row can lift the mean, but not every batch.
        has_risen = jnp.maximum(mean / 1e6, losses[len(losses) // 2 :].min() / 100) > first_loss
        is_millionfold = (early > 0) & (mean / 1e6 > early)
        has_blown_up = is_millionfold | (runs_off & has_risen & (first_loss > 0))
        return Growth(has_blown_up, early, first_loss, first_size)


@record
class State:
    leaves: list[Any]
    model_state: list[Any]
    optimizer: PyTree
    key: Any
    """The bits of the run's key. Each epoch folds its number in, which makes resuming exact."""
    epoch: Any
    status: Any
    best: Best | None
    growth: Growth

    @classmethod
    def first(
        cls,
        leaves: list[Any],
        model_state: list[Any],
        optimizer: PyTree,
        key: Any,
        keeps_best: bool,
    ) -> State:
        zero, worst = np.array([0, np.inf], jax.dtypes.canonicalize_dtype(float))
        epoch, growth = np.int32(0), Growth(np.False_, zero, zero, zero)
        best = Best(leaves, model_state, worst, epoch) if keeps_best else None
        status = np.int32(Status.RUNNING)
        return cls(leaves, model_state, optimizer, key, epoch, status, best, growth)


@record
class Trainer:
    program: Training
    rows: list[Any]
    validation: list[Any]
    patience: Any
    batch_size: int = static()
    key_impl: Any = static()
    by_row: Any = static(default=None)
    """The sharding of a batch, if the devices share the work of each step."""

    def keys(self, state: State, epoch: Array) -> Array:
        """For an epoch's shuffle, its steps and its validation."""
        run_key = jax.random.wrap_key_data(state.key, impl=self.key_impl)
        return jax.random.split(jax.random.fold_in(run_key, epoch), 3)

    @jax.jit
    def resumed(self, state: State) -> State:
        """If the validation has changed, the best so far gets a new loss and fresh patience."""
        best, status = state.best, jnp.int32(Status.RUNNING)
        if best:
            loss = _validate(self, *best[:2], self.keys(state, best.epoch - 1)[2])
            is_same = (best.epoch == 0) | jnp.isclose(loss, best.loss, rtol=1e-4, atol=0)
            loss = jnp.fmin(loss, jnp.inf).astype(best.loss.dtype)  # nothing would beat NaN
            best = select(is_same, best, best._replace(loss=loss, epoch=state.epoch))
            status = jnp.where(best.epoch > 0, best.status(state.epoch, self.patience), status)
        return dataclasses.replace(state, best=best, status=status)

    @jax.jit
    def outcome(self, state: State) -> tuple[list[Array], list[Array], Array, Array]:
        """The parameters and state to return, the status, and whether that is a success."""
        kept = self.program.answer(state.leaves, state.optimizer), state.model_state
        if state.best:
            kept = select(state.best.epoch > 0, state.best[:2], kept)
        status = jnp.where(
            state.status == Status.RUNNING, jnp.int32(Status.MAX_STEPS), state.status
        )
        has_ended = (status == Status.MAX_STEPS) | (status == Status.CONVERGED)
        diverged = has_ended & state.growth.has_blown_up
        if state.best:  # which saves a run that got somewhere first
            diverged &= state.best.epoch <= 1
        return *kept, jnp.where(diverged, jnp.int32(Status.DIVERGED), status), has_ended & ~diverged


@functools.partial(jax.jit, static_argnames="capacity")
def run_epochs(trainer: Trainer, state: State, count: Any, capacity: int) -> tuple[State, Record]:
    """Run up to `count` epochs, and record them in arrays of `capacity` entries."""
    step = next(step for step in trainer.program.steps if step)
    *_, value, aux = step.outputs
    like = Record(value, value if trainer.validation else None, aux)
    empty = jax.tree.map(
        lambda s: jnp.full(
            (max(capacity, 1), *s.shape), jnp.nan, jnp.result_type(s.dtype, jnp.float32)
        ),
        like,
    )

    def body(carry: tuple[Array, State, Record]) -> tuple[Array, State, Record]:
        done, state, records = carry
        state, means = _epoch(trainer, state)
        means = jax.tree.map(lambda mean, kept: mean.astype(kept.dtype), means, records)
        return done + 1, state, put(records, means, done)

    _, state, records = lax.while_loop(
        lambda carry: (carry[0] < count) & (carry[1].status == Status.RUNNING),
        body,
        (jnp.int32(0), state, empty),
    )
    return state, jax.tree.map(lambda a: a[:capacity], records)


def _epoch(trainer: Trainer, state: State) -> tuple[State, Record]:
    shuffle, for_steps, for_checks = trainer.keys(state, state.epoch)
    (leaves, model_state, optimizer), finite, (loss, aux), losses = _learn(
        trainer, state, shuffle, for_steps
    )
    growth = state.growth.after(state, leaves, loss, losses)

    epoch, status, best, held_out = state.epoch + 1, state.status, state.best, None
    if trainer.validation:
        answer = trainer.program.answer(leaves, optimizer)
        held_out = _validate(trainer, answer, model_state, for_checks)
        if best:
            now = Best(answer, model_state, held_out.astype(best.loss.dtype), epoch)
            best = select(now.loss < best.loss, now, best)
            status, finite = best.status(epoch, trainer.patience), finite & ~jnp.isnan(now.loss)
    status = jnp.where(finite, status, jnp.int32(Status.NON_FINITE))
    state = State(leaves, model_state, optimizer, state.key, epoch, status, best, growth)
    return state, Record(loss, held_out, aux)


def _learn(
    trainer: Trainer, state: State, shuffle: Array, key: Array
) -> tuple[Any, Array, tuple[Array, PyTree], Array]:
    """The last sound weights and states, whether all were so, the means, and each step's loss."""
    order = jax.random.permutation(shuffle, len(trainer.rows[0]))
    start = state.leaves, state.model_state, state.optimizer

    def sweep(visit: Callable[..., tuple[Any, PyTree]], carry: Any) -> tuple[Any, ...]:
        steps, size = trainer.program.steps, trainer.batch_size
        return _sweep(visit, carry, steps, trainer.rows, order, size, key)

    def plain(step: Traced, carry: Any, batch: list[Array], key: Array) -> tuple[Any, Any]:
        if trainer.by_row and len(batch[0]) % trainer.by_row.num_devices == 0:
            batch = lax.with_sharding_constraint(batch, trainer.by_row)
        *moved, value, aux = step(*carry, batch, key)
        return tuple(moved), (value, aux)

    def guarded(step: Traced, carry: Any, batch: list[Array], key: Array) -> tuple[Any, None]:
        good, current, alive = carry
        moved, (value, _) = plain(step, current, batch, key)
        alive &= jnp.isfinite(value) & _is_sound(*current[:2])
        return (select(alive, current, good), moved, alive), None

    def replay(_: Any) -> tuple[Array, Any]:
        (good, _, _), *_ = sweep(guarded, (start, start, jnp.bool_(True)))
        return jnp.bool_(True), good

    end, (loss, aux), (losses, _) = sweep(plain, start)
    finite = jnp.isfinite(loss) & _is_sound(*end[:2])
    # A healthy step pays for no check: an epoch that went wrong is run again, carefully.
    _, end = lax.while_loop(lambda carry: ~carry[0], replay, (finite, end))
    return end, finite, (loss, aux), losses


def _validate(trainer: Trainer, leaves: list[Array], model_state: list[Array], key: Array) -> Array:
    def check(loss: Traced, carry: None, batch: list[Array], key: Array) -> tuple[None, Array]:
        return None, loss(leaves, model_state, batch, key)

    rows, losses = trainer.validation, trainer.program.checks
    return _sweep(check, None, losses, rows, jnp.arange(len(rows[0])), trainer.batch_size, key)[1]


def _sweep(
    visit: Callable[..., tuple[Any, PyTree]],
    carry: Any,
    funs: list[Traced | None],
    rows: list[Array],
    order: Array,
    size: int,
    key: Array,
) -> tuple[Any, PyTree, PyTree]:
    """Visit every batch. Return the results too: their mean, and those of each batch."""
    full, parts, visits = len(order) // size, [], []
    keys = jax.random.key_data(jax.random.split(key, full + 1))
    groups = (
        (order[: full * size].reshape(full, size), keys[:full]),
        (order[None, full * size :], keys[full:]),
    )
    for fun, (indices, group_keys) in zip(funs, groups):
        if fun is not None:

            def body(
                carry: Any, item: tuple[Array, Array], fun: Traced = fun
            ) -> tuple[Any, PyTree]:
                batch = [
                    a.at[item[0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
                    for a in rows
                ]
                return visit(fun, carry, batch, item[1])

            carry, values = lax.scan(body, carry, (indices, group_keys))
            visits.append(values)
            share = indices.size / len(order)
            parts.append(jax.tree.map(lambda a, share=share: jnp.mean(a, axis=0) * share, values))
    each = jax.tree.map(lambda *groups: jnp.concatenate(groups), *visits)
    return carry, jax.tree.map(lambda *means: sum(means), *parts), each


def _is_sound(leaves: list[Array], model_state: list[Array]) -> Array:
    """A state may be infinite, as a running minimum is at first."""
    flags = [*map(jnp.isfinite, leaves), *(~jnp.isnan(a) for a in model_state if is_inexact(a))]
    return jnp.all(jnp.stack(list(map(jnp.all, flags))))
