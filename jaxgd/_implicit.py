"""Derivatives of a solution by the implicit function theorem. They know nothing of the method.

A minimum satisfies x = P(x − t∇f(x, θ), θ), where P applies any projection and the bounds. With
D = ∂P and the Hessian H, a change in θ moves it by (I − D + tDH) dx = b, where b is the change in
the right-hand side at fixed x. A penalty is part of f, and its zeros are held like bounds. As part
of P its curvature would be lost in the rounding of I − D, for a variable in large units.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import cg
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from ._balance import Linear, estimated_row_norms, inverse_curvature, stiffness
from ._jaxpr import is_inexact
from ._linalg import dot, length, norm, reciprocal
from ._loop import Solution
from ._objective import Objective
from ._pytree import PyTree
from ._task import Task

DENSE_LIMIT = 100


def tangent(
    structure: PyTreeDef, leaves: Sequence[Any], tangents: dict[int, Array], solution: Solution
) -> PyTree:
    """The tangent of one problem's solution, given those of some of its job's leaves."""
    inputs = {i: leaves[i] for i in tangents}

    def job_with(inputs: dict[int, Array]) -> Any:
        return structure.unflatten(inputs.get(i, leaf) for i, leaf in enumerate(leaves))

    def task_with(inputs: dict[int, Array]) -> Task:
        task = job_with(inputs).task()
        return dataclasses.replace(task, objective=task.objective.at_solution())

    task = task_with(inputs)
    layout = task.settings.layout
    x, grad = layout.flatten(solution.x), layout.flatten(solution.grad)
    on_bound, zeroed = task.held(x, grad), _zeroed(task, x, grad)
    task, held = _with_smooth_penalty(task), on_bound | zeroed
    hessian_times = task.objective.hessian_times(x)
    if task.objective.traits.reverse_only and len(x) <= DENSE_LIMIT:
        # JAX cannot transpose a product that goes through `odeint`.
        hessian_times = functools.partial(dot, task.objective.hessian(x))
    # Any t gives the same derivative. This one loses the fewest digits.
    rate = lax.stop_gradient(inverse_curvature(hessian_times, x, held))

    def project(task: Task, point: Array) -> Array:
        point = jnp.where(zeroed, 0, task.prox(point, rate))
        if task.box:
            walls = jnp.where(x <= task.box.lower, task.box.lower, task.box.upper)
            point = jnp.where(on_bound, walls, point)
        return point

    def forward(task: Task) -> Array:
        return x - rate * jnp.where(held, 0, task.objective.evaluate(x).grad)

    projection = jax.linearize(lambda point: project(task, point), forward(task))[1]

    def curvature(v: Array) -> Array:
        return rate * jnp.where(held, 0, hessian_times(v))

    def system(v: Array) -> Array:
        return v - projection(v) + projection(curvature(v))

    def transposed(v: Array) -> Array:
        # JAX's own transpose would add the small term first, and lose it.
        return v - projection(v) + rate * hessian_times(projection(v))

    if len(x) <= DENSE_LIMIT:
        solve, solve_transposed, regular = _dense(system, x, task.eps)
        if task.eps > np.finfo(float).eps:
            solve = _refined(solve, system)
            solve_transposed = _refined(solve_transposed, transposed)
    else:
        solve, solve_transposed, regular = _matrix_free(projection, curvature, x, task.eps)

    def newton(grad: Array) -> Array:
        return solve(projection(-rate * grad))

    # A failed problem takes no part in the arithmetic, so a caller who masks it out gets no NaN ...
    ok = solution.success & regular
    if task.settings.tol is None:
        ok &= _is_smooth(task, solution.fun, x, held, hessian_times, newton)
    masked = {i: jnp.where(ok, t, 0) for i, t in tangents.items()}

    def fixed_point(inputs: dict[int, Array]) -> Array:
        task = _with_smooth_penalty(task_with(inputs))
        return project(task, forward(task))

    b = jax.jvp(fixed_point, (inputs,), (masked,))[1]
    dx = lax.custom_linear_solve(system, b, lambda _, b: solve(b), lambda _, b: solve_transposed(b))

    def outputs(x: Array, inputs: dict[int, Array]) -> Solution:
        task = task_with(inputs)
        end = task.complete(task.objective.evaluate(x))
        report = job_with(inputs).report(task, end, solution.status)
        return solution._replace(
            x=layout.unflatten(x), fun=end.value, grad=layout.unflatten(end.grad), report=report
        )

    result = jax.jvp(outputs, (x, inputs), (dx, masked))[1]

    # ... and one who does not gets NaN. The path of a run has no derivative at all.
    anything = sum(jnp.sum(t).real.astype(x.dtype) for t in tangents.values())

    def spoil(tree: PyTree, ok: Array) -> PyTree:
        return jax.tree.map(
            lambda t: t + _nan_unless(ok, anything, t) if is_inexact(t) else t, tree
        )

    path = spoil((result.history, result.oscillation), jnp.bool_(False))
    result = spoil(result._replace(history=None, oscillation=None), ok)
    return result._replace(history=path[0], oscillation=path[1])


def _zeroed(task: Task, x: Array, grad: Array) -> Array:
    """The entries that a penalty holds at 0."""
    if not task.settings.is_penalised:
        return jnp.zeros(len(x), bool)
    change = jax.jvp(lambda point: task.prox(point, 1.0), (x - grad,), (jnp.ones_like(x),))[1]
    return (x == 0) & (change == 0)


def _with_smooth_penalty(task: Task) -> Task:
    if not task.settings.is_penalised:
        return task
    objective = Objective(
        lambda x: task.objective.value(x) + task.penalty(x), task.objective.traits
    )
    settings = dataclasses.replace(task.settings, prox=None)
    return dataclasses.replace(task, objective=objective, settings=settings)


def _is_smooth(
    task: Task, value: Array, x: Array, held: Array, hessian_times: Linear, newton: Linear
) -> Array:
    """Whether the Hessian foretells the slope after Newton's step, as it does not across a kink."""

    def free(vector: Array) -> Array:
        return lax.stop_gradient(jnp.where(held, 0, vector))

    grad = free(task.objective.evaluate(x).grad)
    end = x + free(newton(grad))
    end = task.box.clip(end) if task.box else end
    step, size = end - x, jnp.abs(x) + jnp.abs(task.start)
    foretold, terms = free(hessian_times(step)), free(hessian_times(x))
    surprise = dot(step, free(task.objective.evaluate(end).grad) - grad - foretold)
    # A solve inside the objective leaves noise in the eighth digit.
    digits = max(1e-7, 10 * task.eps)
    noise = digits * (dot(size, jnp.abs(foretold)) + length(step * terms))
    noise += (30 * digits) ** 2 * jnp.abs(value)
    return jnp.abs(surprise) <= jnp.abs(dot(step, foretold)) / 2 + noise


def _refined(solve: Linear, system: Linear) -> Linear:
    """In float32 a Hessian's own rounding costs digits that a product with it does not lose."""

    def refined(b: Array) -> Array:
        x = solve(b)
        return x + solve(b - system(x))

    return refined


def _dense(system: Linear, x: Array, eps: float) -> tuple[Linear, Linear, Array]:
    matrix = lax.stop_gradient(jax.vmap(system, out_axes=1)(jnp.eye(len(x), dtype=x.dtype)))
    # On a unit diagonal, the condition number does not depend on the units of the parameters.
    scale = reciprocal(jnp.sqrt(jnp.abs(jnp.diagonal(matrix))))
    inverse = jnp.linalg.inv(matrix * scale * scale[:, None])
    regular = jnp.max(jnp.abs(jnp.diagonal(inverse))) < eps**-0.75
    regular &= jnp.all(jnp.isfinite(inverse))
    inverse = jnp.where(regular, inverse * scale * scale[:, None], 0)
    return lambda b: dot(inverse, b), lambda b: dot(b, inverse), regular


def _matrix_free(
    projection: Linear, curvature: Linear, x: Array, eps: float
) -> tuple[Linear, Linear, Array]:
    def symmetric(v: Array) -> Array:
        """The system times D, which conjugate gradients can solve: D − D² + tDHD."""
        v = projection(v)
        return v - projection(v) + projection(curvature(v))

    units = stiffness(lambda weights: lax.stop_gradient(estimated_row_norms(symmetric, weights)), x)
    scale = 1 / jnp.where(units > 0, units, 1)

    def balanced(v: Array) -> Array:
        return scale * symmetric(scale * v)

    def reduced(b: Array) -> Array:
        b = scale * projection(b)
        size = norm(b)
        b *= reciprocal(size)
        v = cg(balanced, b, tol=eps**0.75, maxiter=10 * len(x))[0]
        return jnp.where(norm(balanced(v) - b) <= eps**0.4, projection(scale * v) * size, jnp.nan)

    def solve(b: Array) -> Array:
        return b + reduced(b - curvature(b))

    def solve_transposed(b: Array) -> Array:
        v = reduced(b)
        return b + v - jax.linear_transpose(curvature, x)(v)[0]

    # A singular system has no solution for a random right-hand side.
    probe = jax.random.normal(jax.random.key(0), x.shape, x.dtype) / scale
    return solve, solve_transposed, jnp.all(jnp.isfinite(lax.stop_gradient(reduced(probe))))


def _nan_unless(ok: Array, scalar: ArrayLike, like: Array) -> Array:
    """A linear map that gives zero if `ok`, and otherwise NaN except for a cotangent of zero."""
    return lax.custom_linear_solve(
        lambda v: v,
        jnp.broadcast_to(scalar, like.shape).astype(like.dtype),
        lambda _, v: jnp.where(ok, jnp.zeros_like(v), jnp.nan),
        lambda _, v: jnp.where(ok | (v == 0), jnp.zeros_like(v), jnp.nan),
    )
