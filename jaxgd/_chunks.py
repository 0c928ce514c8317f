"""Run a traced function over the rows of host arrays, in chunks, on every core or device.

Every chunk has the same shape and a count of the rows in use, so one compiled program serves any
batch size. Workers size their chunks by the time that the last one took.
"""

import functools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, Var

from . import _device, _jaxpr, _kernel, _lanes
from ._data import as_array
from ._progress import bar
from ._solve import largest_array, solve_p
from ._trace import Program, Traced

CHUNK_SECONDS = 0.1
_SMALLEST_CHUNK_SECONDS = 0.005
_BRIEF_SECONDS = 0.001
_CHUNK_BYTES = 2**21
# On an accelerator: the size of a chunk's largest array, and the threads that keep it fed.
_TILE_BYTES = 2**27
_FEEDERS = 4
# Beyond this much work outside its solves, a row is worth a loop step of its own.
_MAPPED_WORK = 20_000

# A new thread costs as much as a thousand small solves. The pool starts one only if none is idle.
_POOL = futures.ThreadPoolExecutor(2**16, "jaxgd")


class _Plan:
    def __init__(self, program: Program, constants: int, on_cpu: bool) -> None:
        jaxpr = program.jaxpr
        self.mapped = not on_cpu or _jaxpr.work(jaxpr, ignore=solve_p) < _MAPPED_WORK
        rows = [*jaxpr.invars[constants:], *jaxpr.outvars]
        row_bytes = max(sum(map(_jaxpr.bytes_of, rows)), 256)
        if on_cpu:
            # Enough rows side by side read a large shared matrix once for all of them.
            shared = sum(map(_jaxpr.bytes_of, jaxpr.invars[:constants]))
            for_lanes = min(shared // row_bytes, 4 * _lanes.WIDTH)
            self.capacity = max(_CHUNK_BYTES // row_bytes, for_lanes, 1)
        else:
            varies = [i >= constants for i in range(len(jaxpr.invars))]
            held = [row_bytes, *map(largest_array, _jaxpr.downstream(jaxpr, varies))]
            self.capacity = max(_TILE_BYTES // max(held), 1)
        self.rows_per_second, self.quickest = 0.0, 0.0

    def record(self, rows: int, seconds: float) -> None:
        """Rows that run side by side take as long as one, so the quickest chunk may be overhead."""
        self.quickest = min(self.quickest or seconds, seconds)
        may_be_overhead = seconds < 2 * self.quickest
        self.rows_per_second = max(rows / seconds, self.rows_per_second * may_be_overhead)

    def next_size(self, left: int, total: int, workers: int) -> int:
        least = self.rows_per_second * max(_SMALLEST_CHUNK_SECONDS, self.quickest)
        most = self.rows_per_second * max(CHUNK_SECONDS, 3 * self.quickest)
        # Chunks shrink towards the end, so that the workers finish together.
        share = max(left / workers, min(least, total / workers))
        return math.ceil(min(most, self.capacity, share)) or 1


_plan = functools.lru_cache(maxsize=256)(_Plan)


def map_rows(
    fun: Traced, arrays: Sequence[Any], batch_dims: int, progress: bool | None
) -> list[np.ndarray]:
    """The flat outputs of `fun` for each index into the first `batch_dims` axes of the arrays."""
    shape, on_cpu = arrays[0].shape[:batch_dims], _device.is_cpu()
    with jax.core.eval_context():
        plan = _plan(fun.program, len(fun.constants), on_cpu)
    total, x64, cursor = math.prod(shape), jax.enable_x64.value, 0
    inputs = [v.aval for v in fun.program.jaxpr.invars[len(fun.constants) :]]
    outputs = [_aligned(np.empty, (total, *s.shape), s.dtype) for s in jax.tree.leaves(fun.outputs)]
    default = jax.default_device.value
    devices = [default] * _cores() if on_cpu else _device.devices() * _FEEDERS
    lock, cancelled = threading.Lock(), threading.Event()

    def claim(workers: int) -> tuple[int, int]:
        nonlocal cursor
        with lock:
            count = plan.next_size(total - cursor, total, workers)
            # An accelerator takes as long over one row of a tile as over all of them.
            start, cursor = cursor, min(cursor + (count if on_cpu else plan.capacity), total)
            return start, cursor

    def work(device: Any, workers: int, report: Callable[[int], Any]) -> None:
        # The rows beyond a chunk's count are computed too, so they must hold numbers.
        buffers = [_aligned(np.zeros, (plan.capacity, *a.shape), a.dtype) for a in inputs]
        with jax.enable_x64(x64), jax.default_device(device), jax.core.eval_context():
            local = jax.tree.map(lambda a: jax.device_put(a) if np.size(a) > 1000 else a, fun)
            while not cancelled.is_set():
                start, stop = claim(workers)
                if start == stop:
                    return
                began = time.perf_counter()
                for buffer, array in zip(buffers, arrays):
                    buffer[: stop - start] = as_array(_rows(array, shape, start, stop), "the batch")
                results = _chunk(local, buffers, np.int32(stop - start), plan.mapped)
                for output, result in zip(outputs, results):
                    output[start:stop] = np.asarray(result)[: stop - start]
                plan.record(stop - start, time.perf_counter() - began)
                report(stop - start)

    if total <= plan.rows_per_second * _BRIEF_SECONDS and not progress:
        work(devices[0], 1, lambda count: None)  # over before a thread could wake
    elif total:
        try:
            with bar(total, progress, "problem") as shown:
                pending = {
                    _POOL.submit(work, device, len(devices), shown.update) for device in devices
                }
                while pending:  # waiting in slices keeps Ctrl-C quick
                    done, pending = futures.wait(pending, CHUNK_SECONDS, futures.FIRST_EXCEPTION)
                    for future in done:
                        future.result()
        finally:
            cancelled.set()
    return [output.reshape(shape + output.shape[1:]) for output in outputs]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _rows(array: Any, shape: tuple[int, ...], start: int, stop: int) -> Any:
    """A range of rows. Reshaping instead might copy the whole of a memory-mapped cube."""
    return (
        array[start:stop]
        if len(shape) == 1
        else array[np.unravel_index(np.arange(start, stop), shape)]
    )


def _aligned(make: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that JAX can use without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = make(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@functools.partial(jax.jit, static_argnames="mapped", compiler_options=_kernel.COMPILER_OPTIONS)
def _chunk(fun: Traced, rows: list[Array], count: Array, mapped: bool) -> list[Array]:
    capacity = len(rows[0])
    if mapped:
        jaxpr = _with_wanted_flag(fun.program.jaxpr)
        return jax.vmap(
            lambda wanted, row: jax.core.eval_jaxpr(jaxpr, [], wanted, *fun.constants, *row)
        )(jnp.arange(capacity) < count, rows)

    def step(i: Array, outputs: list[Array]) -> list[Array]:
        return _kernel.put(outputs, jax.tree.leaves(fun(*_kernel.take(rows, i))), i)

    empty = [jnp.zeros((capacity, *s.shape), s.dtype) for s in jax.tree.leaves(fun.outputs)]
    return lax.fori_loop(0, count, step, empty)


def _with_wanted_flag(jaxpr: Jaxpr) -> Jaxpr:
    """Give the program a first input that tells its solves whether this row is padding."""
    wanted = Var(jax.core.ShapedArray((), np.dtype(bool)))

    def flagged(eqn: Any) -> Any:
        if eqn.primitive is not solve_p or any(axis.mapped[0] for axis in eqn.params["axes"]):
            return eqn
        return eqn.replace(invars=[wanted, *eqn.invars[1:]])

    return jaxpr.replace(invars=[wanted, *jaxpr.invars], eqns=list(map(flagged, jaxpr.eqns)))
