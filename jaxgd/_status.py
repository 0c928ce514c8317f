"""How a run can end, and what to tell the user about it."""

import enum
from typing import Any

import numpy as np

from ._pytree import is_traced


class Status(enum.IntEnum):
    """How a run ended. Results hold these as integer arrays, which compare equal to the members.

    >>> import jaxgd
    >>> r = jaxgd.minimize(lambda x: (x - 2) ** 2, 0.0)
    >>> jaxgd.Status(r.status).name
    'CONVERGED'
    """

    CONVERGED = 0
    STALLED = 1
    MAX_STEPS = 2
    DIVERGED = 3
    NON_FINITE = 4
    STOPPED = 5
    TOO_FEW_POINTS = 6
    BAD_INPUT = 7
    RUNNING = 8


class ConvergenceWarning(UserWarning):
    """An eager call ended without converging. The text is the result's `message`."""


# The share of steps that reverse the gradient, beyond which a rate is too large and not too small.
OSCILLATING = 0.25

_MESSAGES = {
    Status.CONVERGED: "Converged.",
    Status.STALLED: (
        "Stalled: no step lowers the objective, yet this point cannot be shown to be a minimum. "
        "Try a better start, float64 or a looser tol, and check that the objective is smooth "
        "and depends on every parameter here. If it is undefined just beyond, as a Poisson fit is "
        "where the model falls below 0, add bounds."
    ),
    Status.MAX_STEPS: "Used up max_steps.",
    Status.DIVERGED: (
        "Diverged: the objective has no minimum in this direction, or the learning rate is too "
        "large. Add bounds or a penalty, or lower the rate."
    ),
    Status.NON_FINITE: (
        "Met a NaN or infinite value or gradient and could not step around it. Check the data, "
        "and use a start and bounds that keep the objective defined."
    ),
    Status.STOPPED: "Stopped by the callback or by Ctrl-C.",
    Status.TOO_FEW_POINTS: "There are fewer usable data points than free parameters.",
    Status.BAD_INPUT: (
        "Unusable input: infinite data, a sigma of zero or less, a negative count, a start that "
        "is not finite, crossed bounds, or a gap in x that the model's other rows depend on."
    ),
    Status.RUNNING: "Still running.",
}


def describe(status: Any, oscillation: Any = np.nan) -> str:
    """Say what happened to one run and what to try, or count the statuses of a batch."""
    if not getattr(status, "is_fully_addressable", True):
        local = {shard.index[0].start: np.ravel(shard.data) for shard in status.addressable_shards}
        return f"{describe(np.concatenate(list(local.values())))} in this process"
    if np.ndim(status):
        counts = np.bincount(np.ravel(status), minlength=len(Status))
        return ", ".join(f"{counts[s]:,} {s.name.lower()}" for s in Status if counts[s])
    message = _MESSAGES[Status(int(status))]
    if status != Status.MAX_STEPS:
        return message
    if is_traced(oscillation) or np.isnan(oscillation):
        return f"{message} Raise it, or continue from this result."
    if oscillation > OSCILLATING:
        return f"{message} The steps oscillate: lower the learning rate or let it decay."
    return f"{message} The steps crawl: raise the learning rate or max_steps."
