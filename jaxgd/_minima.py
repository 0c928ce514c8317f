"""Merge the ends of many runs into distinct minima, in near-linear time and in any units."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
lazy import scipy.sparse

from ._batch import row_shape, run_rows
from ._constraint import just_outside
from ._linalg import length, reciprocal
from ._methods.bfgs import BFGS
from ._methods.choose import BFGS_LIMIT
from ._methods.newton import Newton
from ._minimize import Minimisation
from ._precision import Precision
from ._solve import solve
from ._trace import trace

# Where a segment is probed. Irrational, so that no period of the objective hides a hill.
_FRACTIONS = np.array([0.2361, 0.5412, 0.7794])


class Ends(NamedTuple):
    """Flat points along the first axis."""

    x: np.ndarray
    value: np.ndarray
    grad: np.ndarray

    def take(self, index: np.ndarray) -> Ends:
        return Ends(*(field[index] for field in self))


class Merger:
    def __init__(self, job: Minimisation, ends: Ends, spread: np.ndarray) -> None:
        """`spread` is the extent of the starts in each variable."""
        self.job, self.ends, self.spread = job, ends, spread
        self.precision = Precision(job.settings.layout.dtype, to_numpy=True, uniform=True)
        self.eps = job.traits.eps
        self.floor = 100 * self.eps * np.median(np.abs(ends.value)) + 8 * self._flicker()
        if job.settings.limits or job.settings.prox:
            self.ends = ends._replace(grad=self._map(self._slope_left, ends.x, ends.grad))

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The best run of each minimum, best first, and each run's minimum (-1 for a saddle)."""
        leaders = np.argsort(self.ends.value, kind="stable")
        labels, rng = np.argsort(leaders), np.random.default_rng(0)
        while True:
            groups = self._merge_neighbours(self.ends.take(leaders), rng)
            first = np.sort(np.unique(groups, return_index=True)[1])
            if len(first) == len(leaders):
                break
            leaders, labels = leaders[first], np.argsort(groups[first])[groups][labels]
        kept = ~self._is_saddle(self.ends.take(leaders))
        return leaders[kept], np.where(kept, np.cumsum(kept) - 1, -1)[labels]

    def _radius(self, x: np.ndarray) -> np.ndarray:
        """Within this, two points count as one."""
        return self.eps**0.75 * (self.spread + np.abs(x))

    def _flicker(self) -> float:
        """How values differ within that radius, which shows the rounding of terms that cancel."""
        rng = np.random.default_rng(0)
        x, value, _ = self.ends.take(rng.integers(len(self.ends.x), size=64))
        change = self._map(self._value, x + rng.uniform(-1, 1, x.shape) * self._radius(x)) - value
        return np.quantile(np.nan_to_num(np.abs(change), posinf=0), 0.9)

    def _value(self, rows: list[Array]) -> Array:
        task = self._job_from(rows[0]).task()
        return task.complete(task.objective.evaluate(task.start)).value

    def _slope_left(self, rows: list[Array]) -> Array:
        """The gradient without the part that a bound or a prox bears, which shows no doubt."""
        (x, grad), task = rows, self._job_from(rows[0]).task()
        longest = self.eps**0.5 * (length(x) + self.spread.sum()) * reciprocal(length(grad))
        (outside, step), slope = just_outside(x, grad, longest), task.with_penalty(x, grad)
        return jax.jvp(lambda point: task.feasible(point, step), (outside,), (slope,))[1]

    def _merge_neighbours(self, ends: Ends, rng: np.random.Generator) -> np.ndarray:
        """Copies of one minimum lie side by side when sorted by value, or along any direction."""
        count = len(ends.value)
        along = (ends.x / np.where(self.spread > 0, self.spread, 1)) @ rng.normal(
            size=ends.x.shape[1]
        )
        orders = np.arange(count), np.argsort(along)
        a = np.concatenate([order[:-gap] for order in orders for gap in (1, 2)])
        b = np.concatenate([order[gap:] for order in orders for gap in (1, 2)])
        one, other = ends.take(a), ends.take(b)
        same = np.all(np.abs(one.x - other.x) <= self._radius(one.x), axis=1)
        doubtful = np.flatnonzero(~same & self._is_convex(one, other) & self._is_convex(other, one))
        same[doubtful] = self._share_a_bowl(one.take(doubtful), other.take(doubtful))
        graph = scipy.sparse.coo_array((np.ones(same.sum()), (a[same], b[same])), (count, count))
        return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]

    def _noise(self, a: Ends, b: Ends) -> np.ndarray:
        rounding = np.sum(np.abs(a.grad * a.x) + np.abs(b.grad * b.x), axis=1)
        return (
            self.eps**0.7 * np.maximum(np.abs(a.value), np.abs(b.value))
            + 8 * self.eps * rounding
            + self.floor
        )

    def _is_convex(self, a: Ends, b: Ends) -> np.ndarray:
        """Within one bowl, a tangent at `a` passes below `b`."""
        return a.value - b.value <= 2 * np.abs(np.sum(a.grad * (a.x - b.x), axis=1)) + self._noise(
            a, b
        )

    def _share_a_bowl(self, a: Ends, b: Ends) -> np.ndarray:
        """Between them lies no hill, nor a valley deeper than their slopes allow."""
        points = a.x + _FRACTIONS[:, None, None] * (b.x - a.x)
        values = self._map(self._value, np.concatenate(points)).reshape(len(_FRACTIONS), -1)
        slopes = np.sum(a.grad * (b.x - a.x), axis=1), np.sum(b.grad * (a.x - b.x), axis=1)
        lowest = np.minimum(a.value, b.value) + 2 * np.min(slopes, axis=0, initial=0)
        highest, noise = np.maximum(a.value, b.value), self._noise(a, b)
        return np.all((lowest - noise <= values) & (values <= highest + noise), axis=0)

    def _is_saddle(self, ends: Ends) -> np.ndarray:
        """BFGS's audit has left any saddle, but other methods may rest on one."""
        settings = self.job.settings
        audited = isinstance(settings.method, BFGS) and settings.tol is None
        if audited or settings.prox or settings.layout.size > BFGS_LIMIT:
            return np.zeros(len(ends.value), bool)

        # BFGS's first step may leap out of a minimum, but a custom rule may have no derivative.
        method = BFGS() if self.job.traits.reverse_only else Newton()

        def descend(rows: list[Array]) -> tuple[Array, Array]:
            options = {"method": method, "tol": None, "max_steps": np.int32(100), "history": 0}
            end = solve(self._job_from(rows[0], **options))
            return settings.layout.flatten(end.x), end.fun

        x, value = self._map(descend, ends.x)
        return ~self._is_convex(ends, Ends(x, value, np.zeros_like(x)))

    def _job_from(self, x: Array, **options: Any) -> Minimisation:
        """Fixed variables take their values from the start, so that must be `x`."""
        start = self.job.settings.layout.unflatten(x)
        settings = dataclasses.replace(self.job.settings, start=start, **options)
        return dataclasses.replace(self.job, settings=settings)

    def _map(self, fun: Any, *points: np.ndarray) -> Any:
        with self.precision.scope():
            traced = trace(fun, [row_shape(rows, 1, self.precision) for rows in points])
        return run_rows(traced, list(points), 1, self.precision, progress=False)
