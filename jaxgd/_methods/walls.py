"""What bounds do to BFGS's steps, and to Z, the root of its inverse Hessian."""

import jax.numpy as jnp
from jax import Array, lax

from .._kernel import rarely
from .._linalg import dot, every, gram_schmidt, length, reciprocal
from .._objective import Point
from .._pytree import select
from .._task import Task
from .base import Outcome, Step
from .line_search import Search


def is_straight(task: Task, search: Search, step: Step) -> Array | bool:
    """Whether the step went where it was meant to. BFGS can learn from no other."""
    if task.box is None:
        return True
    meant = search.alpha * search.direction
    rounding = 8 * task.eps * (jnp.abs(step.before.x) + jnp.abs(meant))
    return every(jnp.abs(step.delta - meant) <= rounding)


def straightened(
    task: Task, root: Array, search: Search, way: Array, outcome: Outcome, may_learn: Array
) -> tuple[Search, Array]:
    """In place of a step that was bent across a kink: its chord, and what Z maps onto that.

    This takes a linear solve. But among kinks most steps are bent, and Z must learn from them.
    """
    step = outcome.step

    def solve(is_needed: Array) -> tuple[Search, Array]:
        # These sums are products, which can stay in the loop's kernel.
        chord, ones = step.delta / search.alpha, jnp.full_like(way, is_needed)
        units = reciprocal(dot(jnp.abs(root), ones))
        columns = root.T * units
        lengths = reciprocal(dot(jnp.abs(columns), ones))
        factor = gram_schmidt(jnp.vstack([columns * lengths[:, None], chord * units]), task.eps)
        source = dot(factor.inverse, factor.qtr) * lengths
        # A rejected step must shrink H, or it could be tried for ever.
        counts = outcome.accepted | (step.curvature > 1.1 * search.alpha * dot(source, source))
        counts &= length((dot(root, source) - chord) * units) < length(chord * units) / 100
        return select(counts, (search._replace(direction=chord), source), (search, way))

    is_lopsided = jnp.abs(step.meeting - step.curvature / 2) > step.curvature / 6
    is_due = may_learn & (step.curvature > 0) & is_lopsided & ~is_straight(task, search, step)
    return rarely(is_due, solve, (search, way))


def decoupled(
    task: Task, root: Array, pinned: Array | None, now: Point, learned: Array
) -> tuple[Array, Array | None]:
    """Decouple the variables on a bound, so that ZZᵀ inverts the Hessian of the others."""
    if task.box is None or pinned is None:
        return root, None
    touching, index = task.box.touches(now.x), jnp.arange(len(root))

    def decouple(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # A reflection puts all of row i into column i, which is then dropped.
        root, pinned, waiting = carry
        axis = index == jnp.min(jnp.where(waiting, index, len(root)))
        row = dot(axis.astype(root.dtype), root)
        width = jnp.sqrt(dot(row, row))
        mirror = row * reciprocal(width) + axis * jnp.where(row < 0, -1, 1)
        root -= jnp.outer(dot(root, mirror), mirror * (2 / dot(mirror, mirror)))
        width = jnp.maximum(width, jnp.finfo(root.dtype).tiny)
        return (
            jnp.where(axis | axis[:, None], 0, root),
            jnp.where(axis, width, pinned),
            waiting & ~axis,
        )

    is_released = dot(jnp.where(index == index[:, None], root, 0), jnp.ones_like(pinned)) != 0
    was_free = (pinned == 0) | (learned & is_released)
    root, pinned, _ = lax.while_loop(
        lambda carry: jnp.any(carry[2]), decouple, (root, pinned, touching & was_free)
    )
    pinned = jnp.where(touching, pinned, 0)
    return jnp.where((index == index[:, None]) & touching, task.free(now, pinned), root), pinned
