"""Trace a user's function of parameters and arguments, with errors that say what went wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ._data import as_arrays, refuse_gaps, refuse_misaligned
from ._precision import Precision, refuse_wrapping
from ._pytree import PyTree, is_array, split


def read_args(args: Any, precision: Precision) -> tuple[list[Any], Callable[..., PyTree]]:
    """The arrays and floats in `args`, which become data, and a function that puts them back."""
    args = args if isinstance(args, tuple) else (args,)
    refuse_gaps(args, "args")
    refuse_misaligned(args=args)
    leaves, join = split(as_arrays(args, "args"), lambda a: is_array(a) or isinstance(a, float))
    refuse_wrapping(leaves, "args")
    cast = precision.cast if precision.uniform else lambda a: a
    return [
        cast(a) if is_array(a) and jnp.issubdtype(a.dtype, jnp.inexact) else a for a in leaves
    ], join


@contextlib.contextmanager
def explained(name: str, fun: Any) -> Iterator[None]:
    """Name the argument when a function cannot be traced."""
    if not callable(fun):
        raise TypeError(f"{name} must be a function, not {type(fun).__name__}")
    try:
        yield
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"{name} branches on a traced value with Python's if, while, min or max. "
            "Use jnp.where, jnp.minimum or lax.cond."
        ) from error
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"{name} passes a traced value to NumPy, math or float(), which JAX cannot "
            "differentiate. Write it with jax.numpy (jnp.exp, not np.exp), and pass a NumPy "
            "array through jnp.asarray before indexing it."
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        if "string indexing" in str(error):
            error.add_note("A pandas Series is read as an array. For its labels, pass .to_dict().")
        error.add_note(f"This was raised while jaxgd traced {name}.")
        raise
