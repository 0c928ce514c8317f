"""What `fit` and `fit_many` return."""

import html
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import scipy.special

from . import _covariance, _device, _precision
from ._covariance import Errors
from ._data import Discrete, discrete_types, is_data, is_number
from ._gaps import predicted_gaps
from ._indices import call_with_indices, with_most_floats
from ._losses import Loss
from ._objective import Squares, Traits
from ._params import Layout, flat_batch, is_flag, is_integer, is_parameter, names
from ._predictors import Model, each, paths, read_predictors
from ._pytree import PyTree, is_traced, record, split, static
from ._result import Array, History
from ._status import describe
from ._table import with_column_order
from ._trace import trace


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
        """The fitted model at `x`, which the fits of a batch share unless it is in `each`.

        It is NaN in a row where `x` has a gap.
        """
        return self._evaluate(x, spread=False)[0]

    def band(self, x: PyTree, level: float = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)`: the pointwise confidence band of the fitted curve, not of new data.

        It is predict(x) ± q·√(gᵀ cov g), where g is the gradient by the parameters, and q is a
        quantile of Student's t, or of the normal distribution where the noise is known.
        It is infinite where the data do not determine the curve. Parameters on a bound count as
        fixed.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}")
        curve, deviation = self._evaluate(x, spread=True)
        if np.iscomplexobj(curve):
            raise TypeError("a complex curve has no lower and upper band")
        xp, tail = np if isinstance(self.cov_root, np.ndarray) else jnp, (1 + level) / 2
        quantile = scipy.special.ndtri(tail)
        if not self.known_noise:
            quantile = _student_quantile(self.dof, tail, self.cov_root.dtype)
        quantile = xp.where(self.success, quantile, np.nan).astype(curve.dtype)
        half = quantile.reshape(quantile.shape + (1,) * (curve.ndim - quantile.ndim)) * deviation
        return curve - half, curve + half

    def _evaluate(self, x: PyTree, spread: bool) -> tuple[Array, Array]:
        leaves = split(self.params, is_parameter)[0]
        flags, with_flags = split(self.params, is_flag)
        x, x_axis = (x.value, 0) if isinstance(x, each) else (x, None)
        x = jax.tree.map_with_path(
            lambda path, a: float(a) if is_number(a) and path in self.model.reads else a,
            x,
            is_leaf=is_data,
        )
        precision = _precision.choose(leaves, x)
        with precision.scope(), _device.exact_products():
            arrays, join_x = read_predictors(x, precision)
            found = paths(join_x(arrays))
            types = tuple(map(dict(self.model.discrete).get, found))
            # A gap makes floats of flags, though the fit may have seen only booleans.
            floated = tuple(
                bool if to is bool and a.dtype != bool else None
                for a, to in zip(arrays, discrete_types(x))
            )
            rows = dict(zip(self.model.reads, self.model.rows))

            def model(params: PyTree, arrays: list[jax.Array]) -> jax.Array:
                x = with_column_order(join_x(arrays), self.model.columns)
                return jnp.asarray(self.model.fun(params, x))

            def one(leaves: list[Any], errors: Errors, arrays: list[Any], flags: list[Any]) -> Any:
                layout, join = Layout.of(leaves), split(with_flags(flags), is_parameter)[1]

                def curve(vector: jax.Array) -> jax.Array:
                    params = join(layout.unflatten(vector))

                    def call(restored: Discrete) -> jax.Array:
                        kinds = tuple(to or other for to, other in zip(types, restored))
                        return call_with_indices(lambda x: model(params, x), arrays, kinds)

                    y, _ = with_most_floats(call, floated)
                    # A comparison or an index in the model would hide a gap.
                    gaps = False
                    for path, leaf in zip(found, arrays):
                        gaps |= path in rows and predicted_gaps(leaf, rows[path], y.shape)
                    unknown = complex(np.nan, np.nan) if jnp.iscomplexobj(y) else np.nan
                    return jnp.where(gaps, unknown, y)

                vector = layout.flatten(leaves)
                if not spread:
                    return curve(vector), None
                return curve(vector), _covariance.propagate(errors, _gradients(curve, vector))

            mapped: Any = one
            for level in reversed(range(np.ndim(self.status))):
                axes = [
                    0 if a.ndim - n > level else None for a, n in zip(flags, self.model.flag_dims)
                ]
                mapped = jax.vmap(mapped, (0, 0, x_axis, axes))
            errors = Errors(self._flat(self.stderr), self.cov_root)
            inputs = jax.tree.map(jnp.asarray, (leaves, errors, arrays))
            return precision.deliver(mapped(*inputs, flags))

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


def _gradients(curve: Callable[[jax.Array], jax.Array], vector: jax.Array) -> jax.Array:
    """As `jacfwd`, but for any model that can be fitted, such as an ODE or a power of 0."""
    traced = trace(curve, vector)
    flat = Squares(lambda v: traced(v).ravel(), Loss(), Traits.of(traced, Layout.of([vector])))
    columns = flat.at_solution().jacobian(vector, compiled=False)[1]
    return jnp.asarray(columns).T.reshape(*traced.outputs.shape, len(vector))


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
