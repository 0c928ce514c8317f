"""A fitted model at new predictors, with the standard error of that curve."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _covariance, _device, _precision
from ._covariance import Errors
from ._data import Discrete, as_array, discrete_types, is_data, is_number, is_pandas
from ._gaps import depends_on_filler, filled, predicted_gaps
from ._indices import call_with_indices, with_most_floats
from ._losses import Loss
from ._objective import Squares, Traits
from ._params import Layout, is_flag, is_parameter
from ._precision import Precision
from ._predictors import Model, paths, read_predictors, without_each
from ._pytree import PyTree, is_traced, split
from ._table import Table, with_columns
from ._trace import run_traced, trace


def predict(
    model: Model, params: PyTree, errors: Errors | None, x: PyTree, batch_dims: int
) -> tuple[Any, Any]:
    """The curve of each fit and, given their `errors`, its standard error."""
    leaves, (flags, with_flags) = split(params, is_parameter)[0], split(params, is_flag)
    x, marked = without_each(x)
    x = jax.tree.map_with_path(functools.partial(_as_data, model), x, is_leaf=is_data)

    def build(precision: Precision) -> tuple[Any, None]:
        arrays, join_x = read_predictors(x, precision)
        curve = _Curve(model, x, arrays, join_x)

        def one(leaves: list[Any], errors: Any, arrays: list[Any], flags: list[Any]) -> Any:
            layout, join = Layout.of(leaves), split(with_flags(flags), is_parameter)[1]

            def at(vector: Array) -> Array:
                return curve(join(layout.unflatten(vector)), arrays)

            vector = layout.flatten(leaves)
            return at(vector), errors and _covariance.propagate(errors, _gradients(at, vector))

        mapped: Any = one
        x_axes = [0 if any(p[: len(m)] == m for m in marked) else None for p in curve.paths]
        for level in reversed(range(batch_dims)):
            axes = [0 if a.ndim - n > level else None for a, n in zip(flags, model.flag_dims)]
            mapped = jax.vmap(mapped, (0, 0, x_axes, axes))
        numbers = [
            a if path in model.flags or a.dtype != bool else precision.cast(a)
            for path, a in zip(curve.paths, arrays)
        ]
        inputs = leaves, errors, numbers, flags
        with _device.exact_products():
            return (trace(mapped, *inputs), *inputs), None

    precision, work, _ = _precision.prepare(build, leaves, x, None)
    with precision.scope():
        if is_traced(work):
            return run_traced(*work)
        with jax.core.eval_context():  # even inside the caller's jit
            return precision.deliver(run_traced(*work))


class _Curve:
    """One fit's model on the arrays of an x. It is NaN wherever a gap leaves it unknown."""

    def __init__(self, model: Model, x: PyTree, arrays: list[Any], join_x: Callable) -> None:
        self.model, self.join_x, self.paths = model, join_x, paths(join_x(arrays))
        self.rows = dict(zip(model.reads, model.rows))
        self.types = tuple(map(dict(model.discrete).get, self.paths))
        # A gap makes floats of flags, though the fit may have seen only booleans.
        self.floated = tuple(
            bool if to is bool and a.dtype != bool else None
            for a, to in zip(arrays, discrete_types(x))
        )
        self.may_spread_gaps = model.may_mix_rows and (
            is_traced(arrays) or any(np.isnan(np.asarray(a)).any() for a in arrays)
        )

    def __call__(self, params: PyTree, arrays: list[Array]) -> Array:
        arrays = [
            jnp.where(a % 1 == 0, a, np.nan) if to is int else a
            for a, to in zip(arrays, self.types)
        ]
        y = self._call(params, arrays)
        # A comparison or an index in the model would hide a gap, in its own row and in others.
        unknown: Any = self.may_spread_gaps and self._reached_by_gaps(params, arrays, y)
        for path, leaf in zip(self.paths, arrays):
            unknown |= path in self.rows and predicted_gaps(leaf, self.rows[path], y.shape)
        return jnp.where(unknown, complex(np.nan, np.nan) if jnp.iscomplexobj(y) else np.nan, y)

    def _reached_by_gaps(self, params: PyTree, arrays: list[Array], y: Array) -> Array:
        def curve(level: Array) -> Array:
            return self._call(params, self._filled(arrays, level))

        return lax.cond(
            jnp.any(jnp.array([jnp.isnan(a).any() for a in arrays])),
            lambda: depends_on_filler(curve, y, float(jnp.finfo(y.dtype).eps)),
            lambda: jnp.zeros(y.shape, bool),
        )

    def _filled(self, arrays: list[Array], level: Array) -> list[Array]:
        def fill(leaf: Array, rows: Any) -> Array:
            if not rows or rows.ndims[0] != leaf.ndim or leaf.dtype == bool or not leaf.size:
                return leaf
            return jnp.where(jnp.isnan(leaf), filled(leaf, rows, level), leaf)

        return list(map(fill, arrays, map(self.rows.get, self.paths)))

    def _call(self, params: PyTree, arrays: list[Array]) -> Array:
        def model(arrays: list[Array]) -> Array:
            x = with_columns(self.join_x(arrays), self.model.columns, keeps_others=False)
            return jnp.asarray(self.model.function(params, x))

        def attempt(restored: Discrete) -> Array:
            types = tuple(to or other for to, other in zip(self.types, restored))
            return call_with_indices(model, arrays, types)

        return with_most_floats(attempt, self.floated)[0]


def _as_data(model: Model, path: Any, node: Any) -> Any:
    """A number where the fit had an array, or a row where it had a DataFrame."""
    names = [name for columns in model.columns for name in columns if isinstance(name, str)]
    if is_pandas(node) and node.ndim == 1 and (found := [n for n in names if n in node.index]):
        return Table({name: as_array(node[name], "x") for name in found})
    return float(node) if is_number(node) and path in model.reads else node


def _gradients(curve: Callable[[Array], Array], vector: Array) -> Array:
    """As `jacfwd`, but for any model that can be fitted, such as an ODE or a power of 0."""
    traced = trace(curve, vector)
    flat = Squares(lambda v: traced(v).ravel(), Loss(), Traits.of(traced, Layout.of([vector])))
    columns = flat.at_solution().jacobian(vector, compiled=False)[1]
    return jnp.asarray(columns).T.reshape(*traced.outputs.shape, len(vector))
