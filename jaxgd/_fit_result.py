"""What `fit` and `fit_many` return."""

import html
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import scipy.special

from . import _covariance
from ._covariance import Errors
from ._params import flat_batch, is_integer, is_parameter, names
from ._prediction import predict
from ._predictors import Model
from ._pytree import PyTree, is_traced, record, split, static
from ._result import Array, History
from ._status import describe


@record
class FitResult:
    """The end of a fit. It is a pytree, and in a batch every field gains the leading axes.

    It prints as a table of names, values and errors, in notebooks too.

    Attributes:
        params: The fitted parameters, shaped like `p0`.
        stderr: Their standard errors: inf where the data do not determine a parameter, 0 where it
            is fixed, and NaN where it sits on a bound or the fit failed.
        chi2: Twice the minimised objective: χ², its robust form, or the Poisson deviance.
        dof: The number of usable data points less the number of free parameters.
        at_bound: Booleans shaped like `params`.
        cov_root: L with LLᵀ = `cov` among the parameters that are determined.
        success, status, nit, nfev, history, oscillation, method: As in `Result`.
    """

    params: PyTree
    stderr: PyTree
    cov_root: Array
    chi2: Array
    dof: Array
    at_bound: PyTree
    success: Array
    status: Array
    nit: Array
    nfev: Array
    history: History | None
    oscillation: Array
    method: str = static()
    model: Model = static()
    known_noise: bool = static()

    @property
    def message(self) -> str:
        """What happened and what to try. For a batch, a count of the statuses."""
        return describe(self.status, self.oscillation)

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters' names, in the order of `cov`."""
        leaves, join = split(self.params, is_parameter)
        return names(
            join([jax.ShapeDtypeStruct(a.shape[np.ndim(self.status) :], a.dtype) for a in leaves])
        )

    @property
    def cov(self) -> Array:
        """The covariance matrix, in the order of `names`."""
        return _covariance.matrix(self._flat(self.stderr), self.cov_root)

    def predict(self, x: PyTree) -> Array:
        """The fitted model at `x`, which the fits of a batch share, apart from what is in `each`.

        It is NaN in a row where `x` has a gap, and in any row that depends on that one.
        """
        return predict(self.model, self.params, None, x, np.ndim(self.status))[0]

    def band(self, x: PyTree, level: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)`: the pointwise confidence band of the fitted curve, not of new data.

        It is predict(x) ± q·√(gᵀ cov g), where g is the gradient by the parameters, and q is a
        quantile of Student's t, or of the normal distribution where the noise is known.
        It is infinite where the data do not determine the curve. Parameters on a bound count as
        fixed.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}")
        errors = Errors(self._flat(self.stderr), self.cov_root)
        curve, deviation = predict(self.model, self.params, errors, x, np.ndim(self.status))
        if np.iscomplexobj(curve):
            raise TypeError("a complex curve has no lower and upper band")
        xp, tail = np if isinstance(self.cov_root, np.ndarray) else jnp, (1 + level) / 2
        quantile = scipy.special.ndtri(tail)
        if not self.known_noise:
            quantile = _student_quantile(self.dof, tail, self.cov_root.dtype)
        quantile = xp.where(self.success, quantile, np.nan).astype(curve.dtype)
        half = quantile.reshape(quantile.shape + (1,) * (curve.ndim - quantile.ndim)) * deviation
        return curve - half, curve + half

    def _flat(self, tree: PyTree) -> Array:
        xp = np if isinstance(self.cov_root, np.ndarray) else jnp
        return flat_batch(tree, np.ndim(self.status), xp, like=self.params)

    def _table(self) -> tuple[str, list[tuple[str, str, str]]]:
        """A heading, and a row for each parameter."""
        if is_traced(self) or not isinstance(self.status, jax.Array | np.ndarray | np.generic):
            return f"FitResult(method={self.method!r}, chi2={self.chi2!r}, ...)", []
        if np.ndim(self.status):
            return (
                f"FitResult of {self.method}, batch shape {np.shape(self.status)}: {self.message}",
                [],
            )
        heading = (
            f"FitResult of {self.method}: {self.message}\nchi2 = {self.chi2:.6g}, dof = {self.dof}"
        )
        if self.dof > 0:
            heading += f", chi2/dof = {self.chi2 / self.dof:.4g}"
        for path, leaf in jax.tree.leaves_with_path(self.params):
            if is_integer(leaf):
                heading += f"\np0{jax.tree_util.keystr(path)} holds integers, so it was not fitted."
        columns = (
            np.asarray(self._flat(tree)) for tree in (self.params, self.stderr, self.at_bound)
        )
        rows = [(name, *_format(*entry)) for name, *entry in zip(self.names, *columns)]
        return heading, [("name", "value", "error"), *rows]

    def __repr__(self) -> str:
        heading, rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = (
            f"  {name:<{widths[0]}}  {value:>{widths[1]}}  {error}" for name, value, error in rows
        )
        return "\n".join([heading, *lines])

    def _repr_html_(self) -> str:
        heading, rows = self._table()
        body = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for row, tag in zip(rows, ["th", *["td"] * len(rows)])
        )
        # The class keeps MathJax from reading a name with dollar signs as a formula.
        text = html.escape(heading).replace("\n", "<br>")
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{text}</p><table>{body}</table></div>'
        )


def _format(value: float, error: float, at_bound: bool) -> tuple[str, str]:
    """The error to two digits, and the value to the same decimal place."""
    if at_bound or not 0 < error < math.inf:
        note = (
            "at bound"
            if at_bound
            else {0: "± 0", math.inf: "± inf (undetermined)"}.get(error, "± nan")
        )
        return f"{value:.7g}", note
    place = math.floor(math.log10(float(f"{error:.1e}"))) - 1
    digits = math.floor(math.log10(abs(value))) - place if value else 0
    if -7 <= place <= 0:
        return f"{value:.{-place}f}", f"± {error:.{-place}f}"
    return f"{value:.{min(max(digits, 1), 15)}e}", f"± {error:.1e}"


def _student_quantile(dof: Any, tail: float, dtype: np.dtype) -> Any:
    if not is_traced(dof):
        return np.asarray(scipy.special.stdtrit(dof, tail), dtype)

    def as_bytes(dof: Any) -> np.ndarray:
        # A callback's thread is outside any `jax.enable_x64` scope, and would return float32.
        return _student_quantile(dof, tail, dtype)[..., None].view(np.uint8)

    shape = jax.ShapeDtypeStruct((*dof.shape, dtype.itemsize), np.uint8)
    return jax.pure_callback(as_bytes, shape, dof, vmap_method="expand_dims").view(dtype)[..., 0]
