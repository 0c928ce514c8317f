"""Where uncommitted arrays are computed, and how exactly."""

from contextlib import AbstractContextManager
from typing import Any

import jax


def devices() -> list[Any]:
    """The one that `jax.default_device` names, or else all of the default back end's."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def is_cpu() -> bool:
    return devices()[0].platform == "cpu"


def exact_precision() -> str | None:
    """A GPU rounds the factors of a float32 matrix product to 10 bits, unless told otherwise.

    A CPU's default is exact, and any other setting loses its SIMD. Where there is a GPU, any trace
    may come to run on it.
    """
    return None if jax.default_backend() == "cpu" else "highest"


def exact_products() -> AbstractContextManager[Any]:
    """For tracing a user's function, unless the user has chosen a precision."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or exact_precision())
