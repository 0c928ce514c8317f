"""Arrays from data as people hold it: lists, pandas objects and masked arrays."""

import datetime
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._pytree import PyTree, is_array, is_traced
from ._table import Table, mark_rivals

type Discrete = tuple[type | None, ...]


def widened(arrays: Iterable[Any]) -> list[Any]:
    """Small integers, such as pixels, as ones that a difference or a square does not wrap."""

    small = "int8", "uint8", "int16", "uint16"
    return [a.astype(np.int32) if str(getattr(a, "dtype", "")) in small else a for a in arrays]


def is_pandas(value: Any) -> bool:
    return type(value).__module__.startswith("pandas") and hasattr(value, "ndim")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool)


def _is_gap(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType"


def _is_time(item: Any) -> bool:
    return isinstance(item, datetime.date | datetime.timedelta) or type(item).__name__ == "Period"


def is_numeric_list(value: Any) -> bool:
    """Whether this is a list of numbers, or of such lists, which stands for one array."""

    def is_entry(item: Any) -> bool:
        is_scalar = isinstance(item, numbers.Number) or (is_array(item) and not item.shape)
        return is_scalar or _is_gap(item) or _is_time(item) or is_numeric_list(item)

    if type(value) is not list or not all(map(is_entry, value)):
        return False
    return not value or any(item is not None for item in value)


def is_data(value: Any) -> bool:
    """Whether a node of a tree stands for one array."""
    return is_array(value) or is_pandas(value) or is_numeric_list(value) or type(value) is range


def as_array(value: Any, name: str) -> Any:
    """A NumPy or JAX array of numbers, with NaN for missing entries. It seldom copies."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    if is_pandas(value):
        value = _from_pandas(value)
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        value = np.ma.stack(value)
    if np.ma.is_masked(value):
        return value.astype(np.result_type(value.dtype, 1.0)).filled(np.nan)
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(map(_is_time, array.flat)):
            array = np.where(np.vectorize(_is_gap, [bool])(array), np.nan, array).astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "mMO":
        raise TypeError(
            f"{name} holds dates or durations, whose unit is ambiguous. Convert them to numbers, "
            "as in (t - t[0]) / np.timedelta64(1, 's')."
        )
    if array.dtype.kind in "SUT":
        raise TypeError(f"{name} holds text, not numbers")
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array.view()  # JAX reuses its last conversion of an array object, whatever the dtype


def _from_pandas(value: Any) -> np.ndarray:
    if np.any(value.isna()) and not any(d.kind in "mMO" for d in _dtypes(value)):
        return value.astype("Float64").to_numpy(float, na_value=np.nan)
    return value.to_numpy()


def _dtypes(value: Any) -> list[Any]:
    return list(value.dtypes) if value.ndim == 2 else [value.dtype]


def _tables(tree: PyTree) -> PyTree:
    def convert(value: Any) -> Any:
        if is_pandas(value) and value.ndim == 2:
            # A column of numbers that was built with pd.NA in it holds objects.
            columns = {k: c.convert_dtypes() if c.dtype == object else c for k, c in value.items()}
        elif isinstance(value, np.ndarray) and value.dtype.names:
            columns = {name: value[name] for name in value.dtype.names}
        else:
            return value
        numeric = {key: column for key, column in columns.items() if _is_numeric(column.dtype)}
        return Table(numeric, tuple(key for key in columns if key not in numeric))

    tree = jax.tree.map(convert, tree, is_leaf=is_data)
    mark_rivals(tree)
    return tree


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """Convert the data in a tree. A DataFrame or a record array becomes a `Table`."""
    return jax.tree.map(
        lambda a: as_array(a, name) if is_data(a) else a, _tables(tree), is_leaf=is_data
    )


def discrete_types(tree: PyTree) -> Discrete:
    """`discrete_type` for each array or float in `as_arrays(tree)`."""
    leaves = jax.tree.leaves(_tables(tree), is_leaf=is_data)
    return tuple(discrete_type(a) for a in leaves if is_data(a) or isinstance(a, float))


def discrete_type(value: Any) -> type | None:
    """`int` or `bool` if the data were given as such, although a gap turns them into floats."""
    if isinstance(value, list | range):
        types = (discrete_type(item) for item in value if not _is_gap(item))
        first = next(types, None)
        return first if first and all(other is first for other in types) else None
    if is_pandas(value) and value.ndim == 2:
        series = type(value.dtypes)
        value = series(value.to_numpy().ravel("K"), copy=False).infer_objects()
    if is_pandas(value) and value.dtype.kind in "fO" and value.isna().any():
        value = value.dropna().infer_objects()
        if value.dtype.kind == "f":
            return int if (value % 1 == 0).all() else None
    if hasattr(value, "dtype"):
        kind = getattr(value.dtype, "categories", value).dtype.kind
        return {"i": int, "u": int, "b": bool}.get(kind)
    return type(value) if type(value) in (int, bool) else None


def _is_numeric(dtype: Any) -> bool:
    return getattr(dtype, "categories", np.empty(0, object)).dtype.kind in "iuf" or (
        dtype.kind in "biufc"
    )


def refuse_gaps(tree: PyTree, name: str) -> None:
    """Refuse masked entries and pandas gaps, where nothing says what they should mean."""
    for leaf in jax.tree.leaves(tree):
        if np.ma.is_masked(leaf) or (is_pandas(leaf) and leaf.ndim == 1 and leaf.isna().any()):
            raise ValueError(
                f"{name} has masked or missing entries. Drop or fill them, or use jaxgd.fit, "
                "which leaves such rows out."
            )


def refuse_misaligned(**named: PyTree) -> None:
    """Refuse pandas objects that hold the same labels in different orders.

    The columns of two frames in one argument may differ, as long as they are read by name.
    """

    def holds_no_labels(node: Any) -> bool:
        return type(node) is list and not (node and is_pandas(node[0]))

    firsts: dict[tuple[int, ...], tuple[str, Any]] = {}
    for name, tree in named.items():
        for leaf in filter(is_pandas, jax.tree.leaves(tree, is_leaf=holds_no_labels)):
            for axis, labels in enumerate(getattr(leaf, "axes", ())):
                kind = axis, len(labels), labels.nlevels
                first_name, first = firsts.setdefault(kind, (name, labels))
                if (
                    not labels.equals(first)
                    and not (axis and name == first_name)
                    and labels.isin(first).all()
                    and first.isin(labels).all()
                ):
                    where = name if name == first_name else f"{first_name} and {name}"
                    raise ValueError(
                        f"{where}: two pandas objects have the same labels in different orders, "
                        "so they could pair by label or by position. Use .reindex(...) for the "
                        "first, or .to_numpy() for the second."
                    )
