"""From the user's `method` argument to the method that runs."""

from collections.abc import Callable
from typing import Any

from .._limits import require_memory
from .._optimizer import Optimizer, is_transformation
from .._params import Parameters
from .._pytree import record, static
from .._snapshot import reuse
from .._task import Job, Task
from .._trace import shape_of
from ..prox import Prox
from .base import Method
from .bfgs import BFGS
from .gd import GD, SteepestDescent
from .kinks import FollowingKinks
from .lbfgs import LBFGS
from .lm import LevenbergMarquardt
from .newton import Newton
from .orthants import Orthantwise
from .proximal import Proximal
from .revival import Reviving, has_components
from .update_rule import UpdateRule

# Beyond this, BFGS's n² work per step and n-step audit cost more than its better model saves.
BFGS_LIMIT = 100

_BY_NAME: dict[str, Callable[[], Any]] = {"gd": GD, "bfgs": BFGS, "lbfgs": LBFGS, "newton": Newton}


@record
class LeastSquares(LevenbergMarquardt):
    """Levenberg-Marquardt, with the additions that the model's form calls for."""

    residuals: int = static(default=1)

    def suited_to(self, task: Task) -> Method:
        smooth = Reviving(self.takes_last_step, self.residuals) if has_components(task) else self
        follows_kinks = task.objective.traits.has_kinks and task.settings.tol is None
        return FollowingKinks(smooth=smooth) if follows_kinks else smooth


def choose_method(
    method: Any, start: Parameters, prox: Prox | None, residuals: int, job: Job
) -> Method:
    """`residuals` is their number, or 0 for a scalar objective."""
    n = start.layout.size
    named = (
        _default(start, prox, residuals, job.work) if method is None else _named(method, residuals)
    )
    chosen = _resolve(named, start, prox, job.task)
    require_memory(
        chosen.workspace(n, residuals) * start.layout.dtype.itemsize,
        f"method: {chosen.name} on {n:,} variables",
        "Use method='lbfgs', with a smaller memory if need be, or an optax optimiser.",
    )
    return chosen


def _has_orthants(start: Parameters, prox: Prox) -> bool:
    return prox.is_separable and start.layout.is_real


def _default(start: Parameters, prox: Prox | None, residuals: int, work: float) -> Method:
    n = start.layout.size
    if prox is not None and not _has_orthants(start, prox):
        return Proximal()
    if residuals and prox is None:
        return LeastSquares(residuals=residuals)
    if n <= BFGS_LIMIT:
        return BFGS()
    # A long history saves evaluations. It costs more than a cheap one, above all outside the cache.
    if work > 150 * n and n <= 100_000:
        return LBFGS(40)
    return LBFGS(5) if n > 10_000 and work < 50 * n else LBFGS()


def _named(method: Any, residuals: int) -> Any:
    if isinstance(method, str):
        known = _BY_NAME | ({"lm": lambda: LeastSquares(residuals=residuals)} if residuals else {})
        name = method.lower().replace("-", "")
        if name not in known:
            raise ValueError(
                f"method {method!r} is unknown: use one of {', '.join(known)}, an object such as "
                "jaxgd.GD(0.1), or an optax transformation such as optax.adam(1e-3)"
            )
        return known[name]()
    return method


def _fixed_rate(gd: GD, start: Parameters, task: Callable[[], Task]) -> Method:
    return UpdateRule.of(
        Optimizer(gd.as_optax(), start, "method"),
        start.layout,
        task,
        "gradient descent",
        gd.prox_step,
    )


def _resolve(method: Any, start: Parameters, prox: Prox | None, task: Callable[[], Task]) -> Method:
    if isinstance(method, GD):
        if method.learning_rate is not None:
            shapes = start.structure.unflatten(map(shape_of, start.leaves))
            return reuse(lambda: _fixed_rate(method, start, task), method, shapes)
        if method.has_momentum:
            return Proximal(method.momentum)
        return SteepestDescent() if prox is None else Proximal()
    if is_transformation(method) and (prox is None or prox.is_projection):
        return UpdateRule.of(Optimizer(method, start, "method"), start.layout, task, "optax")
    if prox is not None and isinstance(method, BFGS | LBFGS) and _has_orthants(start, prox):
        return Orthantwise(method)
    if prox is not None and not isinstance(method, Proximal):
        raise ValueError(
            "prox needs method=None or jaxgd.GD. A real l1 or elastic_net also works with "
            "BFGS and L-BFGS, and a projection with an optax method."
        )
    if not isinstance(method, Method):
        raise TypeError(
            "method must be None, a name, an object such as jaxgd.BFGS() or an optax "
            f"transformation such as optax.adam(1e-3), not {method!r}"
        )
    return method
