"""A fit's data: reading it, finding its gaps and its faults, and weighing residuals by it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._data import as_array
from ._objective import as_real_vector
from ._params import broadcasts_to
from ._precision import Precision
from ._pytree import is_traced, record, static


@record
class Observations:
    y: Any
    sigma: Any
    """None, standard deviations that broadcast against y, or its covariance matrix."""
    x_missing: Any
    """The entries of y whose predictors have a gap."""
    x_infinite: Any
    is_counts: bool = static()

    @classmethod
    def read(cls, y: Any, sigma: Any, precision: Precision, is_counts: bool) -> Observations:
        y = precision.cast(as_array(y, "y"))
        if sigma is not None:
            if is_counts:
                raise ValueError("sigma has no meaning with loss='poisson': counts set their own")
            sigma = precision.cast(as_array(sigma, "sigma"))
            is_covariance = y.ndim == 1 and sigma.shape == (y.size, y.size)
            if _squeezed(sigma.shape) == _squeezed(y.shape):
                sigma = sigma.reshape(y.shape)
            elif not (is_covariance or broadcasts_to(sigma.shape, y.shape)):
                raise ValueError(f"sigma has shape {sigma.shape}, which does not fit y's {y.shape}")
            if sigma.dtype.kind == "c":
                raise TypeError("sigma must be real: it applies to both parts of complex data")
        if not y.size:
            raise ValueError("y is empty")
        return cls(y, sigma, np.False_, np.False_, is_counts)

    @property
    def is_correlated(self) -> bool:
        return self.sigma is not None and self.sigma.ndim > self.y.ndim

    def _deviation(self, xp: Any) -> Any:
        return xp.diagonal(xp.asarray(self.sigma)) if self.is_correlated else xp.asarray(self.sigma)

    def missing(self, xp: Any = jnp) -> Any:
        gaps = xp.isnan(self.y) | self.x_missing
        return gaps if self.sigma is None else gaps | xp.isnan(self._deviation(xp))

    def faults(self, xp: Any = jnp) -> dict[str, Any]:
        """For each kind of fault, the entries that have it. A missing entry has none."""
        faults = {"y is infinite": xp.isinf(self.y), "x is infinite": self.x_infinite}
        if self.sigma is not None:
            faults["sigma is zero or less"] = self._deviation(xp) <= 0
            faults["sigma is infinite"] = xp.isinf(self._deviation(xp))
        if self.is_counts:
            faults["y is a negative count"] = xp.asarray(self.y) < 0
        present = ~self.missing(xp)
        return {fault: entries & present for fault, entries in faults.items()}

    def require_usable(self) -> None:
        """Raise for the first fault, unless the data are traced: then it becomes a status."""
        if is_traced(self):
            return
        for fault, entries in self.faults(np).items():
            if entries.any():
                row = ", ".join(map(str, np.argwhere(np.atleast_1d(entries))[0]))
                raise ValueError(
                    f"{fault} in row {row}. Correct it, or set y to NaN there to leave it out."
                )
        if self.is_correlated:
            present = ~self.missing(np)
            block = np.asarray(self.sigma)[present][:, present]
            deviations = np.sqrt(np.diagonal(block))
            block = block / deviations / deviations[:, None]
            if not (np.allclose(block, block.T, 0, 1e-5) and np.all(np.linalg.eigvalsh(block) > 0)):
                raise ValueError("sigma is a matrix, but not a symmetric, positive definite one")

    def residuals(self, prediction: Array) -> Array:
        """The weighted residuals as a real vector, or for counts the prediction. Gaps give 0."""
        missing = self.missing()
        if self.is_counts:
            return jnp.where(missing, 0, prediction).ravel()
        difference = jnp.where(missing, 0, prediction - self.y)
        if self.is_correlated:
            eye = jnp.eye(len(missing), dtype=difference.dtype)
            root = jnp.linalg.cholesky(jnp.where(missing | missing[:, None], eye, self.sigma))
            difference = jax.scipy.linalg.solve_triangular(root, difference, lower=True)
        elif self.sigma is not None:
            difference *= 1 / jnp.where(self.sigma > 0, self.sigma, 1)  # 0 / NaN is not 0
        return as_real_vector(difference)

    def present(self) -> Array:
        """Which of the `residuals` stand for data."""
        present = ~self.missing().ravel()
        return jnp.tile(present, 2) if jnp.iscomplexobj(self.y) else present


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def shaped_like_y(prediction: Any, y: Any) -> Array:
    """A column and a row of one length are the same data. Only a constant broadcasts."""
    if isinstance(prediction, tuple | list | dict | frozendict) or prediction is None:
        raise TypeError(
            f"model must return one array shaped like y, not a {type(prediction).__name__}"
        )
    shape = jnp.shape(prediction)
    if _squeezed(shape) not in (_squeezed(y.shape), ()):
        raise ValueError(f"model returns shape {shape}, but y has shape {y.shape}")
    if jnp.iscomplexobj(prediction) and not jnp.iscomplexobj(y):
        raise TypeError("model is complex, but y is real: take .real or abs in the model")
    return jnp.broadcast_to(jnp.reshape(prediction, y.shape if _squeezed(shape) else ()), y.shape)
