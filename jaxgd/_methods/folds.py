"""Levenberg-Marquardt at a fold: where a parameter enters as s², and s is 0.

A width added in quadrature has one, and so has a height in the plane of its beacons. The column of
the Jacobian vanishes there, so the Gauss-Newton model cannot tell a saddle from a minimum.
A straight arm has one in a mixture of its joints, whose columns then repeat each other.

A parameter that starts or lands on a fold, or whose slope has been 0 all along, is dormant: no step
would move it. Before the run ends it is nudged, to where its slope shows whether it leads downhill.
"""

import jax.numpy as jnp
from jax import Array

from .._linalg import dot, length, reciprocal
from .._objective import Point
from .._task import Task
from .base import Step
from .linear_part import cancels
from .lm_stopping import independent, rank_of


def nudged(task: Task, now: Point, tries: Array) -> tuple[Array, Array]:
    """Whether a nudge is left after so many `tries`, and the point that it leads to.

    A product of two parameters leads down only one way. So the later nudges take their signs from
    the bits of each one's place among the dormant, which gives every pair opposite signs once.
    """
    x, (size, norms, factor) = now.x, now.linearised
    dropped = factor.dropped
    dormant = (dropped | task.unmoved(now)) & (task.free(now, jnp.ones_like(x)) > 0)
    earlier = dormant & jnp.tri(len(x), k=-1, dtype=bool)  # `cumsum` would lose SIMD
    is_reversed = (2 * jnp.sum(earlier, axis=1, dtype=jnp.int32) >> tries) & 1 == 1
    if task.box:
        is_reversed = (is_reversed & (x > task.box.lower)) | (x >= task.box.upper)
    signs = jnp.where(is_reversed, -1, 1) * dormant.astype(x.dtype)
    # The columns that a dormant one repeats make up for it.
    move = (signs - dot(factor.inverse, dot(factor.r, dropped * signs))) * task.eps**0.2 * size
    slightly = signs * (task.eps**0.5 * jnp.abs(x) + jnp.finfo(x.dtype).tiny ** 0.4)
    moved = x + jnp.where(norms > 0, move * reciprocal(norms), slightly)
    return (2 * jnp.sum(dormant, dtype=jnp.int32) - 1) >> tries > 0, task.feasible(moved)


def leads_down(task: Task, step: Step) -> Array:
    had_none = step.before.linearised.norms == 0
    falls = jnp.any(had_none & (step.trial.grad * jnp.sign(step.delta) < 0))
    # Along the valley of a redundant parameter the curvature is only what convergence left over.
    unfolds = rank_of(step.trial, task.eps**0.5) > rank_of(step.before, 0)
    falls |= (step.curvature < 0) & (unfolds | jnp.any(~had_none & task.unmoved(step.before)))
    return falls & (step.rise <= task.eps**0.5 * step.before.value)


def reach(step: Step) -> Array:
    """The norm that a woken column has where it changes the residuals by their own length."""
    size, norms, _ = step.trial.linearised
    woken = jnp.sqrt(norms * reciprocal(jnp.abs(step.delta))) * jnp.sqrt(size)
    return jnp.where(step.before.linearised.norms == 0, woken, norms)


def narrowed(shape: Array, crossed: Array) -> Array:
    """The trust region, such that the damping which a fold needs does not slow the rest."""
    return jnp.where(crossed, 30 * shape, shape)


def closes_in(
    task: Task, step: Step, crossed: Array, scale: Array, slight: Array
) -> tuple[Array, Array]:
    """The folds that rejected steps have `crossed` uphill, and whether this is a minimum on them.

    It is if no move of `slight` length is left. A fold's column is far below the `scale` that it
    once had, and is judged by that.
    """
    before, trial = step.before, step.trial
    norms, trial_norms = before.linearised.norms, trial.linearised.norms
    turns = (before.grad * jnp.sign(step.delta) <= 0) & (trial.grad * jnp.sign(step.delta) > 0)
    crossed |= turns & (trial_norms > 1.5 * norms)
    crossed &= jnp.maximum(norms, trial_norms) < scale / 100
    crossed &= (trial.grad - before.grad) * jnp.sign(step.delta) >= 0
    # Two folds with parallel columns may be a product, which is a saddle.
    crossed &= (jnp.sum(crossed) == 1) | jnp.all(~crossed | independent(trial, task.eps**0.35))
    limits = slight * jnp.where(crossed, scale, norms)
    return crossed, crossed.any() & _is_level(task, before, limits)


def straddles(task: Task, step: Step, slight: Array) -> Array:
    """Whether a short step has crossed a minimum on a fold that mixes parameters.

    Their columns all but repeat each other, and the Gauss-Newton steps from its two ends meet.
    """
    before, after = (point.linearised.factor for point in (step.before, step.trial))
    meet = dot(dot(before.inverse, before.qtr), dot(after.inverse, after.qtr)) < 0
    repeat = length(before.inverse.ravel()) > task.eps**-0.35
    is_level = _is_level(task, step.before, slight * step.before.linearised.norms)
    return meet & repeat & is_level & ~cancels(task, step.before)


def _is_level(task: Task, point: Point, limits: Array) -> Array:
    return jnp.all(jnp.abs(task.free(point, point.grad)) <= limits)
