"""Gradient descent, which is one of the other methods with the right settings."""

import dataclasses
import numbers
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from .._pytree import record, static
from .lbfgs import LBFGS


@dataclasses.dataclass(frozen=True)
class GD:
    """Gradient descent: v ← ∇f(x) + momentum·v, then x ← x − learning_rate·v.

    With `nesterov` the step is learning_rate·(∇f(x) + momentum·v). The rate is a number, a traced
    value or an optax schedule. With no rate, a line search finds each step, starting from
    sᵀy / yᵀy; `momentum` is then a cap on that of an accelerated method with restarts.

    >>> import jaxgd
    >>> r = jaxgd.minimize(lambda x: x**2, 1.0, method=jaxgd.GD(0.25), max_steps=3)
    >>> float(r.x)
    0.125
    """

    learning_rate: Any = None
    momentum: Any = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        rate, momentum = self.learning_rate, self.momentum
        if rate is not None and not callable(rate):
            if isinstance(rate, str) or jnp.ndim(rate):
                raise ValueError("learning_rate must be one number or a schedule; vmap for many")
            if isinstance(rate, numbers.Real) and not 0 < float(rate) < float("inf"):
                raise ValueError(f"learning_rate must be positive and finite, not {rate}")
        if isinstance(momentum, numbers.Real) and not 0 <= float(momentum) < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, not {momentum}")

    @property
    def has_momentum(self) -> bool:
        return not (isinstance(self.momentum, numbers.Real) and self.momentum == 0)

    def as_optax(self) -> optax.GradientTransformation:
        return optax.sgd(
            self.learning_rate, self.momentum if self.has_momentum else None, self.nesterov
        )

    def prox_step(self, count: Array) -> Any:
        """The total distance that one gradient is followed for, which a prox must match."""
        rate = self.learning_rate(count) if callable(self.learning_rate) else self.learning_rate
        return rate / (1 - self.momentum)


@record
class SteepestDescent(LBFGS):
    memory: int = static(default=0)
    name = "gradient descent"
