"""What `minimize` and `least_squares` return."""

from typing import Any

import jax
import numpy as np

from ._pytree import PyTree, is_array, is_traced, record, static
from ._status import describe

type Array = Any  # NumPy or JAX, by the precision rule


@record
class History:
    """The accepted points of a run, along the first axis after any batch axes.

    Entry 0 is the start. `grad_norm` is the largest entry of the projected gradient, the figure
    that `tol` limits. A single eager run has `nit + 1` entries; any other has `max_steps + 1`,
    padded with the final one.
    """

    x: PyTree
    fun: Array
    grad_norm: Array


@record
class Result:
    """The end of a run. It is a pytree, and in a batch every field gains the leading axes.

    Attributes:
        x: The point reached, shaped like the start.
        fun: The objective at `x`, with any `prox` penalty.
        grad: The gradient of its smooth part at `x`, zero for fixed entries.
        aux: The objective's second output at `x`, with `has_aux`.
        success: Whether `status` is `Status.CONVERGED`.
        status: A `Status`, as an integer.
        nit: Accepted steps.
        nfev: Evaluations of the objective, each with its derivatives.
        history: A `History`, with `history=True`.
        at_bound, fixed: Booleans shaped like `x`, if `bounds`, `fixed` or a box was given.
        oscillation: For a fixed-rate method, the share of recent steps that reversed the
            gradient. NaN for other methods.
        method: The name of the method that ran.
        constrained: Whether a `projection` tied the variables together, as a box does not.
    """

    x: PyTree
    fun: Array
    grad: PyTree
    aux: PyTree
    success: Array
    status: Array
    nit: Array
    nfev: Array
    history: History | None
    at_bound: PyTree
    fixed: PyTree
    oscillation: Array
    method: str = static()
    constrained: bool = static(default=False, kw_only=True)

    @property
    def message(self) -> str:
        """What happened and what to try. For a batch, a count of the statuses."""
        return describe(self.status, self.oscillation)

    def __repr__(self) -> str:
        name = type(self).__name__
        if is_traced(self) or not isinstance(self.status, jax.Array | np.ndarray | np.generic):
            return f"{name}(method={self.method!r}, fun={self.fun!r}, ...)"
        if np.ndim(self.status):
            return f"{name} of {self.method}, batch shape {np.shape(self.status)}: {self.message}"
        return (
            f"{name} of {self.method}: {self.message}\n"
            f"  fun: {self.fun:.10g}\n"
            f"    x: {jax.tree.map(_Brief, self.x)}\n"
            f"  nit: {self.nit}, nfev: {self.nfev}"
        )


class _Brief:
    """Prints a leaf without its dtype, and a large one as its shape."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf

    def __repr__(self) -> str:
        if not is_array(self.leaf):
            return repr(self.leaf)
        return str(self.leaf) if self.leaf.size <= 20 else f"<array of shape {self.leaf.shape}>"
