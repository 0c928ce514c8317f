"""The precision rule: a solve follows the caller's arrays, and never changes a global setting."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._data import as_arrays, is_pandas
from ._pytree import PyTree, is_array, is_traced

_widened = ContextVar("widened", default=False)


def is_widened() -> bool:
    """Whether 64-bit mode is on only because jaxgd turned it on."""
    return _widened.get()


class Precision(NamedTuple):
    dtype: np.dtype
    """The dtype of Python numbers and integer data."""
    to_numpy: bool
    uniform: bool
    """Whether floating-point arrays are converted to `dtype` too."""

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        if jax.enable_x64.value or self.dtype != np.float64:
            yield
        else:
            with _widened.set(True), jax.enable_x64(True):
                yield

    def cast(self, value: Any) -> Any:
        """The value as an array of floats, or of complex numbers if it holds those."""
        if type(value) is np.ndarray and value.dtype == self.dtype:
            return value
        array = value if is_array(value) else np.asarray(value)
        if is_array(value) and jnp.issubdtype(array.dtype, jnp.inexact) and not self.uniform:
            dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        elif jnp.issubdtype(array.dtype, jnp.complexfloating):
            dtype = np.result_type(self.dtype, np.complex64)
        else:
            dtype = self.dtype
        if array.dtype == dtype and not getattr(array, "weak_type", False):
            return array
        return array.astype(dtype)

    def deliver[T](self, tree: T) -> T:
        """Hand computed arrays back in the caller's kind."""
        return jax.tree.map(_to_numpy, tree) if self.to_numpy else tree


def _to_numpy(leaf: Any) -> Any:
    is_plain = isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)
    return np.array(leaf)[()] if is_plain else leaf


def choose(main: PyTree, other: PyTree = (), dtype: Any = None, traced: bool = False) -> Precision:
    """Decide from the user's own `main` values, or from `other` if they are only Python numbers."""
    traced = traced or is_traced((main, other))
    if dtype is not None:
        dtype = np.dtype(dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {dtype}")
        if dtype == np.float64 and traced and not jax.enable_x64.value:
            raise ValueError(
                "dtype=float64 under jit, vmap or grad needs 64-bit mode around the whole "
                "transformation: use `with jax.enable_x64():`, or jaxgd.batch for vmap."
            )
        return Precision(dtype, to_numpy=dtype == np.float64 and not traced, uniform=True)

    arrays = _arrays(main) or _arrays(other)
    floats = [jnp.finfo(a.dtype).dtype for a in arrays if jnp.issubdtype(a.dtype, jnp.inexact)]
    if not traced and (not arrays or any(map(_needs_float64, arrays))):
        return Precision(np.dtype(np.float64), to_numpy=True, uniform=True)
    widest = np.dtype(np.float64 if np.float64 in floats or not floats else np.float32)
    if traced or not floats:
        widest = jax.dtypes.canonicalize_dtype(widest)
    return Precision(widest, to_numpy=False, uniform=False)


def _arrays(tree: PyTree) -> list[Any]:
    """The leaves that have a say. Masks, random keys and Python numbers have none."""
    leaves = jax.tree.leaves(tree, is_leaf=_is_flat_list)
    arrays = [a for leaf in leaves for a in (_samples(leaf) if is_pandas(leaf) else [leaf])]
    arrays = [a[0] if _is_flat_list(a) else a for a in arrays]
    return [a for a in arrays if is_array(a) and jnp.issubdtype(a.dtype, jnp.number)]


def _is_flat_list(node: Any) -> bool:
    """A long list of numbers is judged by its first entry."""
    return type(node) is list and len(node) > 64 and np.isscalar(node[0])


def _samples(frame: Any) -> list[np.ndarray]:
    dtypes = list(frame.dtypes) if frame.ndim == 2 else [frame.dtype]
    return [np.empty(0, d.type) for d in dtypes if d.kind in "iufc"]


def _needs_float64(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return False
    return not jnp.issubdtype(array.dtype, jnp.inexact) or jnp.finfo(array.dtype).bits >= 64


def refuse_wrapping(leaves: list[Any], name: str) -> None:
    """Outside 64-bit mode, JAX keeps only the low 32 bits of an integer."""
    for a in () if jax.enable_x64.value else leaves:
        if isinstance(a, np.ndarray | np.generic) and a.dtype.kind in "iu" and a.itemsize == 8:
            limits = np.iinfo(f"{a.dtype.kind}4")
            if a.size and not limits.min <= a.min() <= a.max() <= limits.max:
                raise ValueError(
                    f"{name} holds integers that need 64 bits, but this runs in 32. "
                    "Convert them to floats, or pass dtype='float64'."
                )


def mixes_widths(error: Exception) -> bool:
    """Whether JAX has refused to combine a 32-bit array with a 64-bit one."""
    pairs = ("float32", "float64"), ("int32", "int64"), ("complex64", "complex128")
    return any(all(name in str(error) for name in pair) for pair in pairs)


def _is_ruined_by_float32(array: Any) -> bool:
    """Whether rounding would blur the differences along a column, as it does for timestamps."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or array.size < 2:
        return False
    sample = np.ma.masked_invalid(array[:: 1 + len(array) // 1000].astype(float))
    error, spread = abs(sample).max(axis=0) * 2.0**-24, sample.ptp(axis=0)
    return bool(np.ma.filled((error > 0.1) | ((spread > 0) & (error > 1e-4 * spread)), False).any())


def prepare[T](
    build: Callable[[Precision], tuple[PyTree, T]], main: PyTree, other: PyTree, dtype: Any
) -> tuple[Precision, PyTree, T]:
    """Call `build` in the right precision. It returns the traced work, and anything else.

    A tracer in a closure shows only once the function is traced. The work then belongs to the
    caller's transformation, and is built again in the precision of that.

    A function that works only in its caller's 32-bit mode, as one whose `scan` starts from a
    float32 array that it closes over, is built in float32.
    """
    precision = choose(main, other, dtype)
    try:
        with precision.scope():
            work, extra = build(precision)
    except TypeError as error:
        is_ours = dtype is None and precision.to_numpy and not jax.enable_x64.value
        if not is_ours or not mixes_widths(error):
            raise
        precision = precision._replace(dtype=np.dtype(np.float32))
        error.__traceback__ = None  # its frames hold JAX's 64-bit copies of the user's arrays
        work, extra = build(precision)
        data = jax.tree.leaves((work, as_arrays((main, other), "the data")))
        if not is_traced(work) and any(map(_is_ruined_by_float32, data)):
            raise TypeError(
                "the data need float64, but the function works only in float32. If it closes over "
                "a JAX array, such as the start of a scan or an ODE, make that a NumPy array."
            ) from error
    if precision.to_numpy and is_traced(work):
        precision = choose(main, other, dtype, traced=True)
        work, extra = build(precision)
    return precision, work, extra
