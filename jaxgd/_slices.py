"""Run one solve from the host in slices, for progress, callbacks and Ctrl-C."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from . import _kernel, _loop
from ._loop import Run, Solution
from ._progress import SLICE_SECONDS, bar, deferred_interrupt
from ._status import Status
from ._task import Job


@jax.jit
def _start(job: Job) -> Run:
    return _loop.start(job.task())


@functools.partial(jax.jit, donate_argnames="run", compiler_options=_kernel.COMPILER_OPTIONS)
def _advance(job: Job, run: Run, nit: Array, nfev: Array) -> Run:
    task = job.task()
    return lax.while_loop(
        lambda run: _loop.is_running(run) & (run.nit < nit) & (run.nfev < nfev),
        lambda run: _loop.tick(task, run),
        run,
    )


@jax.jit
def _finish(job: Job, run: Run) -> Solution:
    return _loop.finish(job, job.task(), run)


def solve_in_slices(
    job: Job, progress: bool | None, callback: Callable[[Solution], Any] | None
) -> Solution:
    job = jax.device_put(job)
    run, steps, ticks, nit, nfev = _start(job), int(job.settings.max_steps), 4, 0, 0
    with bar(steps, progress, "step") as shown, deferred_interrupt() as stop:
        while run.status == Status.RUNNING and not stop.is_set():
            began, last = time.perf_counter(), nit + 1 if callback else steps + 1
            run = _advance(
                job, run, np.int32(min(last, 2**31 - 1)), np.int32(min(nfev + ticks, 2**31 - 1))
            )
            before, nit, nfev = nit, int(run.nit), int(run.nfev)
            pace = ticks / (time.perf_counter() - began)
            ticks = int(np.clip(pace * SLICE_SECONDS, 1, min(16 * ticks, 2**30)))
            shown.set_postfix(fun=float(run.here.value), refresh=False)
            shown.update(nit - before)
            if callback and nit > before and callback(_finish(job, run._replace(history=None))):
                break
    if run.status == Status.RUNNING:
        run = run._replace(status=jax.device_put(np.int32(Status.STOPPED)))
    return _finish(job, run)
