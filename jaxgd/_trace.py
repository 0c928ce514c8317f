"""Turn a Python function into a program and the values that it closes over.

JAX caches a trace by the function's identity, so a rebound global comes back stale, and a new
lambda compiles again. Here the compiled code is keyed on what the function computes, and all that
it reads, Python floats included, travels as data.
"""

import functools
import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, valid_jaxtype

from . import _jaxpr
from ._draws import with_callers_draws
from ._precision import is_widened, mixes_widths
from ._pytree import PyTree, record, static
from ._snapshot import MOST_BYTES

_LIBRARY = _jaxpr.jax_folders("lax", "nn", "ops", "scipy")
# Where traces have failed although JAX's caches were empty, so that emptying them is no use.
_incurable: set[Hashable] = set()


class Program:
    """A jaxpr whose leading inputs are the constants. Equal programs are one object."""

    def __init__(self, jaxpr: Jaxpr, outputs: PyTree, key: Hashable) -> None:
        self.jaxpr = jaxpr
        self.outputs = outputs
        self._key = key
        self._hash = hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __repr__(self) -> str:
        return f"Program({len(self.jaxpr.eqns)} equations)"

    @functools.cached_property
    def work(self) -> float:
        return _jaxpr.work(self.jaxpr)

    @functools.cached_property
    def largest_mixed(self) -> int:
        """The size of the largest array that it uses in any way but entry by entry."""
        entrywise = _jaxpr.ARITHMETIC.union(_jaxpr.FUNCTIONS, _jaxpr.CUSTOM_RULES, ["jit"])
        others = (e for e in _jaxpr.equations(self.jaxpr) if e.primitive.name not in entrywise)
        return max((_jaxpr.size(atom) for eqn in others for atom in eqn.invars), default=0)

    @functools.cached_property
    def read(self) -> list[bool]:
        """For each input, whether the program looks at it."""
        atoms = [*self.jaxpr.outvars, *(atom for eqn in self.jaxpr.eqns for atom in eqn.invars)]
        seen = {atom for atom in atoms if not isinstance(atom, Literal)}
        return [variable in seen for variable in self.jaxpr.invars]


@record
class Traced:
    """A function as a pytree: it can be an argument of `jit`, and be mapped and differentiated."""

    constants: list[Any]
    program: Program = static()

    def __call__(self, *args: PyTree) -> PyTree:
        values = jax.core.eval_jaxpr(
            self.program.jaxpr, [], *self.constants, *jax.tree.leaves(args)
        )
        return jax.tree.structure(self.outputs).unflatten(values)

    @property
    def outputs(self) -> PyTree:
        """The shapes and dtypes that a call returns."""
        return self.program.outputs


@jax.jit
def run_traced(fun: Traced, *args: PyTree) -> PyTree:
    return fun(*args)


def trace(fun: Callable[..., PyTree], *args: PyTree) -> Traced:
    """Trace `fun` afresh on arguments with the shapes and dtypes of `args`."""
    try:
        jaxpr, outputs = _with_fresh_constants(fun, jax.tree.map(shape_of, args))
    except TypeError as error:
        if is_widened() and mixes_widths(error):  # a trace in float32 may follow
            _release(tuple(filter(_is_wide_wrapper, gc.get_objects())))
        raise
    _refuse_overrun(jaxpr)
    wrappers = [weakref.ref(a) for a in _constants(jaxpr) if is_widened() and _is_wide_wrapper(a)]
    jaxpr, constants = _hoist(jaxpr)
    if cached := tuple(a for wrapper in wrappers if (a := wrapper()) is not None):
        _release(cached)
    jaxpr = with_callers_draws(jaxpr)
    key = _jaxpr.fingerprint(jaxpr), _rules_fingerprint(jaxpr), jax.tree.structure(outputs)
    return Traced(constants, _intern(Program(jaxpr, outputs, key)))


@functools.lru_cache(maxsize=512)
def _intern(program: Program) -> Program:
    return program


def shape_of(value: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(value) if isinstance(value, float | complex | int | jax.Array) else value
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return _shape(aval.shape, dtype, weak_type=getattr(aval, "weak_type", False))


_shape = functools.lru_cache(maxsize=512)(jax.ShapeDtypeStruct)


@jax.tree_util.register_static
class _Static(_jaxpr.Identity):
    """Carries an output that is not an array, such as a model's activation function."""


def _make_jaxpr(fun: Callable[..., PyTree], shapes: PyTree) -> tuple[Jaxpr, PyTree]:
    def fresh(*args: PyTree) -> PyTree:  # a new function has no cached trace
        return jax.tree.map(lambda a: a if valid_jaxtype(a) else _Static(a), fun(*args))

    return jax.make_jaxpr(fresh, return_shape=True)(*shapes)


def restore(outputs: PyTree) -> PyTree:
    """Unwrap the outputs of a traced function that are not arrays."""
    return jax.tree.map(
        lambda a: a.value if isinstance(a, _Static) else a,
        outputs,
        is_leaf=lambda a: isinstance(a, _Static),
    )


def _with_fresh_constants(fun: Callable[..., PyTree], shapes: PyTree) -> tuple[Jaxpr, PyTree]:
    """JAX reuses its 32-bit copy of a NumPy array, which rounds data and breaks indexing."""
    place = None
    try:
        jaxpr, outputs = _make_jaxpr(fun, shapes)
        if not _has_stale_constant(jaxpr, fun, shapes):
            return jaxpr, outputs
        del jaxpr
    except TypeError as error:
        place = tuple((f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__))
        if not jax.enable_x64.value or not mixes_widths(error) or place in _incurable:
            raise
    jax.clear_caches()
    try:
        jaxpr, outputs = _make_jaxpr(fun, shapes)
    except TypeError:
        _incurable.add(place)
        raise
    if _has_stale_constant(jaxpr, fun, shapes):
        raise TypeError(
            "the function closes over a 64-bit NumPy array that JAX has already converted to "
            "32 bits and will not convert again. Pass the array in args, or close over a copy."
        )
    return jaxpr, outputs


def _has_stale_constant(jaxpr: Jaxpr, fun: Callable[..., PyTree], shapes: PyTree) -> bool:
    """Whether a 64-bit trace was handed the 32-bit copy of an array that an earlier `jit` made.

    Such a copy has no owner but JAX, and unlike a temporary it is there again in a second trace.
    """

    def orphans(traced: Jaxpr) -> set[int]:
        return {
            id(value)
            for value in _constants(traced)
            if isinstance(value, np.ndarray)
            and value.dtype.name in ("float32", "int32", "uint32", "complex64")
            and sys.getrefcount(value.base) <= 2
        }

    suspects = orphans(jaxpr) if jax.enable_x64.value else set()
    return bool(suspects and suspects & orphans(_make_jaxpr(fun, shapes)[0]))


def _refuse_overrun(jaxpr: Jaxpr) -> None:
    """JAX reads `p[2]` of two parameters as `p[1]`."""
    indices = {
        eqn.outvars[0]: eqn.invars[1].val  # the choice between i and i + n, for an i below 0
        for eqn in jaxpr.eqns
        if eqn.primitive.name == "select_n" and isinstance(eqn.invars[1], Literal)
    }
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dynamic_slice" and eqn.invars[0] in jaxpr.invars:
            shape = eqn.invars[0].aval.shape
            for start, n in zip(eqn.invars[1:], shape):
                if (
                    isinstance(start, Var)
                    and n
                    and not -n <= (index := int(indices.get(start, 0))) < n
                ):
                    raise IndexError(f"index {index} is out of range for an input of shape {shape}")


def _hoist(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Make inputs of the closed-over arrays and of the floats written into the equations."""
    inputs, constants = list(jaxpr.constvars), list(jaxpr.consts)

    def lift(atom: Any, is_exponent: bool) -> Any:
        if not isinstance(atom, Literal) or not _jaxpr.is_inexact(atom.aval):
            return atom
        if is_exponent and np.isreal(atom.val) and (2 * atom.val).real % 1 == 0:
            return atom  # these powers have fast forms, if they can be seen
        inputs.append(Var(atom.aval))
        constants.append(np.asarray(atom.val, atom.aval.dtype))
        return inputs[-1]

    eqns = []
    for eqn in jaxpr.eqns:
        is_power = eqn.primitive.name == "pow"
        operands = [lift(atom, is_power and i == 1) for i, atom in enumerate(eqn.invars)]
        eqns.append(eqn.replace(invars=operands))
    outvars = [lift(atom, False) for atom in jaxpr.outvars]
    jaxpr = jaxpr.replace(constvars=[], invars=inputs + jaxpr.invars, outvars=outvars, eqns=eqns)
    if jax.enable_x64.value:
        for inner in _called(jaxpr):
            inner.consts[:] = map(_detached, inner.consts)
    return jaxpr, list(map(_detached, constants))


def _detached(value: Any) -> Any:
    """While JAX's wrapper of an array lives, the user's next `jit` would get it in this dtype."""
    if not isinstance(value, np.ndarray) or type(value) is np.ndarray:
        return value
    # A trace with only small arrays may be reused, after the user has overwritten them.
    return np.array(value) if value.nbytes <= MOST_BYTES else np.asarray(value).view()


def _is_wide_wrapper(value: Any) -> bool:
    kind = type(value)
    is_wrapper = issubclass(kind, np.ndarray) and kind.__module__.startswith("jax.")
    return is_wrapper and value.dtype.name in ("float64", "int64", "uint64", "complex128")


def _release(wrappers: tuple[Any, ...]) -> None:
    """Detach the constants of JAX's cached traces, as of a `scan`'s body, to which no path leads.

    Emptying the caches would do so too, but every solve would then compile again.
    """
    views = {id(a): np.asarray(a).view() for a in wrappers}
    for holder in gc.get_referrers(*wrappers):
        if type(holder) is list:
            holder[:] = [views.get(id(a), a) for a in holder]


def _constants(jaxpr: Jaxpr) -> list[Any]:
    return [value for holder in [jaxpr, *_called(jaxpr)] for value in holder.consts]


def _called(jaxpr: Jaxpr) -> list[Jaxpr]:
    """The jitted functions inside a program, which hold their own constants."""
    return [eqn.params["jaxpr"] for eqn in _jaxpr.equations(jaxpr) if eqn.primitive.name == "jit"]


def _library_rule(eqn: JaxprEqn) -> str | None:
    """Where a custom derivative rule is written, if that is in JAX's own mathematical functions."""
    info = getattr(eqn.params.get("jvp_jaxpr_fun"), "debug_info", None)
    source = str(getattr(info, "func_src_info", ""))
    return source if any(folder in source for folder in _LIBRARY) else None


def _rules_fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Tell apart programs that differ only in their custom derivative rules."""
    custom = [e for e in _jaxpr.equations(jaxpr) if e.primitive.name in _jaxpr.CUSTOM_RULES]
    rules, sources = {eqn.primitive.name for eqn in custom}, tuple(map(_library_rule, custom))
    if all(sources):  # tracing a rule takes milliseconds
        return sources

    def derivative(*inputs: Any) -> PyTree:
        floats = {i: value for i, value in enumerate(inputs) if _jaxpr.is_inexact(value)}

        def run(varied: dict[int, jax.Array]) -> list[jax.Array]:
            values = jax.core.eval_jaxpr(jaxpr, [], *(varied.get(*p) for p in enumerate(inputs)))
            return [jnp.asarray(value) for value in values if _jaxpr.is_inexact(value)]

        if "custom_vjp_call" in rules:
            values, pull_back = jax.vjp(run, floats)
            return pull_back(values)
        return jax.jvp(run, (floats,), (floats,))

    try:
        rule = jax.make_jaxpr(derivative)(*(shape_of(v.aval) for v in jaxpr.invars))
    except TypeError, ValueError, NotImplementedError:
        return object()  # the rules cannot be read, so share this program with no other
    return _jaxpr.fingerprint(rule), tuple(np.asarray(c).tobytes() for c in rule.consts)
