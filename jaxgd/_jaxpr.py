"""Questions about traced programs: what they compute, how precisely and at what cost."""

import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params

# For an equation, a function to call on its operands in its place, if there is a faster one.
type Rule = Callable[[JaxprEqn], Callable[..., Any] | None]

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})

# Elementwise operations that are single instructions, and those that JAX may compute as it likes.
ARITHMETIC = frozenset(
    """
    abs add add_any and ceil clamp convert_element_type div eq floor ge gt integer_pow is_finite le
    lt max min mul ne neg not one_minus_square or reduce_precision rem round rsqrt select_n
    shift_right_arithmetic sign sqrt square sub xor
    """.split()  # noqa: SIM905
)
FUNCTIONS = frozenset(
    """
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh digamma erf erfc exp exp2 expm1 lgamma log
    log1p logistic pow sin sinh tan tanh
    """.split()  # noqa: SIM905
)


class Identity:
    """Hashes by identity, and keeps the object alive so that its identity is never reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    known: Callable[[Any, Any], Any] = lambda value, aval: value,
) -> list[Any]:
    """Run a program with `apply` in place of `bind`, and its constants passed through `known`."""
    values = {v: known(a, v.aval) for v, a in zip(jaxpr.constvars, jaxpr.consts)}
    values.update(zip(jaxpr.invars, inputs))

    def read(atom: Any) -> Any:
        return known(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars)))))
    return list(map(read, jaxpr.outvars))


def rewritten(fun: Callable[[Any], Any], *rules: Rule) -> Callable[[Any], Any]:
    """`fun` with no inner `jit`, and the rules applied to what depends on its argument."""

    def run(x: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(x)
        reached = set(map(id, downstream(jaxpr, [True] * len(jaxpr.in_avals))))

        def apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            if _can_inline(eqn):
                return interpret(eqn.params["jaxpr"], operands, apply)
            form = id(eqn) in reached and next(filter(None, (rule(eqn) for rule in rules)), None)
            return [form(*operands)] if form else bind(eqn, operands)

        return jax.tree.structure(shapes).unflatten(interpret(jaxpr, jax.tree.leaves(x), apply))

    return run


def _can_inline(eqn: JaxprEqn) -> bool:
    """`odeint`'s derivative rule works only inside its own `jit`."""
    return eqn.primitive.name == "jit" and all(
        inner.primitive.name != "custom_vjp_call" for inner in eqn.params["jaxpr"].eqns
    )


def size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def bytes_of(variable: Any) -> int:
    return size(variable) * variable.aval.dtype.itemsize


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """A key that is equal for two traces exactly when they compute the same values.

    Custom derivative rules are left out: they are new closures in every trace.
    """
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {variable: i for i, variable in enumerate(inputs)}

    def operand(atom: Any) -> Hashable:
        return (atom.aval, frozen(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    steps = []
    for eqn in jaxpr.eqns:
        params = eqn.params
        if eqn.primitive.name in CUSTOM_RULES:
            params = {"call_jaxpr": params["call_jaxpr"]}
        steps.append((eqn.primitive, frozen(params), *map(operand, eqn.invars)))
        for variable in eqn.outvars:
            numbers[variable] = len(numbers)
    return tuple(v.aval for v in inputs), tuple(steps), tuple(map(operand, jaxpr.outvars))


def frozen(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        return fingerprint(value), tuple(map(Identity, value.consts))
    if isinstance(value, dict):
        return tuple((name, frozen(item)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(frozen, value))
    if isinstance(value, np.ndarray | np.generic | float):
        return np.shape(value), np.asarray(value).tobytes()
    return value if isinstance(value, Hashable) else Identity(value)


def downstream(jaxpr: Jaxpr, sources: Sequence[bool]) -> Iterator[JaxprEqn]:
    """The equations that the marked inputs reach through floating-point values."""
    reached = {variable for variable, marked in zip(jaxpr.invars, sources) if marked}
    for eqn in jaxpr.eqns:
        marks = [not isinstance(atom, Literal) and atom in reached for atom in eqn.invars]
        if any(marks):
            yield eqn
            reached.update(v for v in eqn.outvars if is_inexact(v.aval))
            for inner in jaxprs_in_params(eqn.params):
                is_call = eqn.primitive.name == "jit"
                yield from downstream(inner, marks if is_call else [True] * len(inner.invars))


def jax_folders(*names: str) -> tuple[str, ...]:
    return tuple(os.path.join(jax.__path__[0], "_src", name, "") for name in names)


def overrides_gradient(eqn: JaxprEqn) -> bool:
    """JAX's own functions, such as `softplus` and `logsumexp`, are known to be right."""
    if eqn.primitive.name == "stop_gradient":
        frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
        own = jax_folders("nn", "ops", "scipy")
        return not any(frame.file_name.startswith(own) for frame in frames)
    if eqn.primitive.name not in CUSTOM_RULES:
        return False
    source = eqn.params["call_jaxpr"].debug_info.func_filename or ""
    return not Path(source).is_relative_to(jax.__path__[0])


def is_inexact(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def work(jaxpr: Jaxpr, ignore: Primitive | None = None) -> float:
    """Roughly how many numbers one evaluation touches; infinite if that is unknown."""
    own = (equation_work(eqn) for eqn in jaxpr.eqns if eqn.primitive is not ignore)
    return math.inf if jaxpr.effects else sum(own)


def equation_work(eqn: JaxprEqn) -> float:
    if eqn.primitive.name in ("while", "pure_callback", "jaxgd_solve"):
        return math.inf
    repeats = eqn.params["length"] if eqn.primitive.name == "scan" else 1
    inner = repeats and repeats * sum(map(work, jaxprs_in_params(eqn.params)))
    return inner or max(map(size, [*eqn.invars, *eqn.outvars]), default=0)
