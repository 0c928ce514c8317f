"""What the loop asks of a method. A method never evaluates, loops or decides success."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._linalg import dot
from .._objective import Linearisation, Point
from .._stopping import Nearness, Scales, noise
from .._task import Task


class Step(NamedTuple):
    """The way from the current point to a trial."""

    before: Point
    trial: Point
    delta: Array
    slope: Array
    """The derivative along `delta` at its start."""
    end_slope: Array

    @classmethod
    def between(cls, before: Point, trial: Point) -> Step:
        delta = trial.x - before.x
        return cls(before, trial, delta, dot(before.grad, delta), dot(trial.grad, delta))

    @property
    def rise(self) -> Array:
        return self.trial.value - self.before.value

    @property
    def mean_slope(self) -> Array:
        """The rise by the trapezoid rule, which is exact on a parabola."""
        return (self.slope + self.end_slope) / 2

    @property
    def curvature(self) -> Array:
        return self.end_slope - self.slope

    @property
    def meeting(self) -> Array:
        """How far along its two tangents meet, times `curvature`. A parabola's meet halfway."""
        return self.end_slope - self.rise

    @property
    def crosses_a_kink(self) -> Array:
        """Whether it ends uphill, and its tangents meet early."""
        return (self.end_slope > 0) & (self.meeting > 0) & (self.meeting < self.curvature / 3)

    @property
    def finite(self) -> Array:
        """A NaN or an infinity in x or in the gradient shows in the slope."""
        return jnp.isfinite(self.trial.value) & jnp.isfinite(self.end_slope)


class Outcome(NamedTuple):
    """How the last trial turned out. The first trial is the start, and is always accepted."""

    step: Step
    now: Point
    first: Array
    accepted: Array
    scales: Scales


class Proposal(NamedTuple):
    x: Array
    nearness: Nearness
    stuck: Array
    """The method has nothing left to try."""
    slope: Array | None = None
    """The largest entry of the projected gradient, from methods that take a prox."""
    may_be_minimum: Array | bool = True
    """False where the method has seen negative curvature."""


class Method:
    name: ClassVar[str]
    default_max_steps: ClassVar[int] = 10_000
    patience: ClassVar[float] = 3
    """After this many idle steps, a run that is close to a minimum ends."""
    may_oscillate: ClassVar[bool] = False
    """Whether `oscillation` reads the state, which must then outlast the run."""

    def workspace(self, n: int, residuals: int) -> float:
        """How many numbers the method holds, beyond a few copies of the `n` variables."""
        return 0

    def suited_to(self, task: Task) -> Method:
        """The method that takes the steps, where that depends on the objective's form."""
        return self

    def init(self, task: Task) -> Any:
        raise NotImplementedError

    def empty_model(self, x: Array) -> Linearisation | None:
        """A stand-in for the `model` of the points that `evaluate` returns."""
        return None

    def evaluate(self, task: Task, x: Array) -> Point:
        return task.objective.trial(x)

    def accepts(self, task: Task, state: Any, step: Step, scales: Scales) -> Array:
        """Whether to move to the trial, if it is finite."""
        raise NotImplementedError

    def is_idle(self, task: Task, step: Step, scales: Scales) -> Array:
        return -step.rise <= noise(step.before.value, task.eps)

    def terms(self, task: Task, step: Step, scales: Scales) -> Array:
        """`scales.terms` after this step, for a method that needs it."""
        return scales.terms

    def propose(self, task: Task, state: Any, outcome: Outcome) -> tuple[Any, Proposal]:
        raise NotImplementedError

    def conclude(self, task: Task, end: Point) -> Point:
        """The point to report for a run that converged at `end`."""
        return end

    def oscillation(self, state: Any) -> Array | float:
        return jnp.nan
