"""Skip a trace when nothing that the function can read has changed.

Tracing takes longer than solving a small problem. A snapshot records the values of all the globals,
closure cells and defaults that a plain function can reach. Anything that it cannot vouch for (an
object, a large array, a call to a random generator) means that the function is traced again.
"""

import builtins
import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from ._jaxpr import Identity
from ._precision import is_widened

_MOST_VALUES = 300
MOST_BYTES = 2**17
_PURE_PACKAGES = frozenset({"jax", "jaxgd", "jaxlib", "math", "optax"})
_BUILTINS = """abs all any bool complex dict enumerate float int isinstance len list map max min pow
range reversed round slice sorted str sum tuple zip"""
_NUMPY = (
    "arange array asarray eye float32 float64 full linspace logspace mean ones stack std sum zeros"
)
_PURE = {
    id(getattr(module, name))
    for module, names in ((builtins, _BUILTINS), (np, _NUMPY))
    for name in names.split()
}
_PLAIN = (type(None), bool, int, str, bytes, range, type(...), jax.ShapeDtypeStruct)


class _Opaque(Exception):
    """The function can read something whose state a snapshot cannot hold."""


def reuse[T](compute: Callable[[], T], *inputs: Any) -> T:
    """`compute()`, or its earlier result if all that it reads, which is `inputs`, is unchanged."""
    try:
        modes = jax.enable_x64.value, is_widened(), jax.default_matmul_precision.value
        key = _Snapshot().of(inputs), modes
    except _Opaque, RecursionError:
        return compute()
    slot = _slot(key)
    if not slot:
        slot.append(compute())
    return slot[0]


@functools.lru_cache(maxsize=128)
def _slot(key: Hashable) -> list[Any]:
    return []


class _Snapshot:
    def __init__(self) -> None:
        self.budget = _MOST_VALUES

    def of(self, value: Any) -> Hashable:
        self.budget -= 1
        kind: Any = type(value)
        if self.budget < 0 or isinstance(value, jax.core.Tracer):
            raise _Opaque
        if kind in _PLAIN or isinstance(value, np.dtype):  # a subclass may have methods of its own
            return kind, value
        if kind in (float, complex):
            return kind, repr(value)
        if kind in (dict, frozendict):
            return kind, self.of(list(value.items()))
        if kind in (list, tuple) or (isinstance(value, tuple) and _is_ours(kind)):
            return kind, *(self.of(item) for item in value)
        if kind is np.ndarray or isinstance(value, np.generic | jax.Array):
            if value.nbytes > MOST_BYTES or value.dtype == object:
                raise _Opaque
            if isinstance(value, jax.Array):
                return Identity(value)
            return value.dtype, value.shape, value.tobytes()
        if kind is types.FunctionType:
            return self.of_function(value)
        if kind is functools.partial:
            return self.of((value.func, value.args, value.keywords))
        if kind is types.ModuleType and _package(value.__name__) in _PURE_PACKAGES:
            return value
        if kind is np.ufunc or id(value) in _PURE:
            return value
        if callable(value) and _is_ours(value) and _is_importable(value):
            return Identity(value)
        if _package(kind.__module__) == "jaxgd" and hasattr(value, "__dict__"):
            return kind, self.of(vars(value))
        raise _Opaque

    def of_function(self, fun: types.FunctionType) -> Hashable:
        if _is_ours(fun) and _is_importable(fun):
            return fun
        try:
            cells = [cell.cell_contents for cell in fun.__closure__ or ()]
        except ValueError:
            raise _Opaque from None
        reads = [fun.__defaults__, fun.__kwdefaults__, vars(fun), *cells]
        if _package(fun.__globals__.get("__name__")) not in _PURE_PACKAGES:
            reads += [_look_up(fun, name, attribute) for name, attribute in _globals(fun.__code__)]
        return fun.__code__, *map(self.of, reads)


def _look_up(fun: types.FunctionType, name: str, attribute: str | None) -> Any:
    """A global or, as in `np.pi` or `config.rate`, the one attribute of a module that is read."""
    unknown = object()
    value = fun.__globals__.get(name, getattr(builtins, name, unknown))
    is_foreign = type(value) is types.ModuleType and _package(value.__name__) not in _PURE_PACKAGES
    return vars(value).get(attribute, unknown) if is_foreign and attribute else value


@functools.lru_cache(maxsize=512)
def _globals(code: types.CodeType) -> tuple[tuple[str, str | None], ...]:
    """The globals that some code loads, each with the attribute that it then reads, if any."""
    found: list[tuple[str, str | None]] = []
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        # A callback would go on using the very objects that the first trace saw.
        if this.opname == "IMPORT_NAME" or "callback" in str(this.argval):
            raise _Opaque
        if this.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            reads_attribute = following.opname == "LOAD_ATTR"
            found.append((this.argval, following.argval if reads_attribute else None))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found += _globals(inner)
    return tuple(dict.fromkeys(found))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_ours(value: Any) -> bool:
    return _package(getattr(value, "__module__", None)) in _PURE_PACKAGES


def _is_importable(value: Any) -> bool:
    """Whether this is a library's own function or class, and not a wrapper around a user's."""
    return getattr(sys.modules.get(value.__module__), getattr(value, "__name__", ""), None) is value
