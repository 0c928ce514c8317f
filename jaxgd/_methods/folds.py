"""Levenberg-Marquardt at a fold: where a parameter enters as s², and s is 0.

A width added in quadrature has one, and so has a height in the plane of its beacons. The column of
the Jacobian vanishes there, so the Gauss-Newton model cannot tell a saddle from a minimum.

A parameter that starts or lands on its fold is dormant: no step would move it. Before the run ends
it is nudged a tiny way, where its slope shows whether it leads downhill.
"""

import jax.numpy as jnp
from jax import Array

from .._linalg import reciprocal
from .._task import Task
from .base import Step


def nudged(task: Task, x: Array, dormant: Array, tries: Array) -> tuple[Array, Array]:
    """Whether a nudge is left after so many `tries`, and the point that it leads to.

    A product of two parameters leads down only one way. So the later nudges take their signs from
    the bits of each one's place among the dormant, which gives every pair opposite signs once.
    """
    distance = task.eps**0.5 * jnp.abs(x) + jnp.finfo(x.dtype).tiny ** 0.4
    earlier = dormant & jnp.tri(len(x), k=-1, dtype=bool)  # `cumsum` would lose SIMD
    is_reversed = (2 * jnp.sum(earlier, axis=1, dtype=jnp.int32) >> tries) & 1 == 1
    if task.box:
        is_reversed = (is_reversed & (x > task.box.lower)) | (x >= task.box.upper)
    moved = jnp.where(dormant, x + jnp.where(is_reversed, -distance, distance), x)
    return (2 * jnp.sum(dormant, dtype=jnp.int32) - 1) >> tries > 0, task.feasible(moved)


def leads_down(task: Task, step: Step) -> Array:
    falls = jnp.any(step.trial.grad * jnp.sign(step.delta) < 0)
    return falls & (step.rise <= task.eps**0.5 * step.before.value)


def reach(step: Step) -> Array:
    """The norm that a woken column has where it changes the residuals by their own length."""
    length, norms, _ = step.trial.linearised
    return jnp.sqrt(norms * reciprocal(jnp.abs(step.delta))) * jnp.sqrt(length)


def has_crossed_minimum(task: Task, step: Step, scale: Array, slight: Array) -> Array:
    """Whether a rejected step crossed a fold, from where no move of `slight` length is left.

    Its column is far below the `scale` that it once had, and is judged by that.
    """
    before, trial = step.before, step.trial
    turns = (before.grad * jnp.sign(step.delta) <= 0) & (trial.grad * jnp.sign(step.delta) > 0)
    has_faded = jnp.maximum(before.linearised.norms, trial.linearised.norms) < scale / 100
    is_fold = turns & has_faded & (trial.linearised.norms > 1.5 * before.linearised.norms)
    limits = slight * jnp.where(is_fold, scale, before.linearised.norms)
    is_level = jnp.all(jnp.abs(task.free(before, before.grad)) <= limits)
    return is_level & (jnp.sum(is_fold) == 1)  # two may be a product, which is a saddle
