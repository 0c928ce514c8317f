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


def exact_products() -> AbstractContextManager[Any]:
    """A GPU rounds the factors of a float32 matrix product to 10 bits, unless told otherwise.

    A CPU's default is exact, and any other setting loses its SIMD.
    """
    chosen = jax.default_matmul_precision.value
    return jax.default_matmul_precision(chosen or (None if is_cpu() else "highest"))
