"""Minimisation and curve fitting on JAX: right by default, and fast on many problems at once."""

from . import plot, prox
from ._batch import batch
from ._fit import fit
from ._fit_many import fit_many
from ._fit_result import FitResult
from ._likelihood import Covariance, covariance
from ._methods.bfgs import BFGS
from ._methods.gd import GD
from ._methods.lbfgs import LBFGS
from ._methods.newton import Newton
from ._minimize import least_squares, minimize
from ._multistart import Minima, MultistartResult, multistart
from ._predictors import each
from ._result import History, Result
from ._status import ConvergenceWarning, Status
from ._swarm import particle_swarm
from ._sweep import Sweep, sweep_learning_rate
from ._train import TrainResult, train

__all__ = [
    "BFGS",
    "GD",
    "LBFGS",
    "ConvergenceWarning",
    "Covariance",
    "FitResult",
    "History",
    "Minima",
    "MultistartResult",
    "Newton",
    "Result",
    "Status",
    "Sweep",
    "TrainResult",
    "batch",
    "covariance",
    "each",
    "fit",
    "fit_many",
    "least_squares",
    "minimize",
    "multistart",
    "particle_swarm",
    "plot",
    "prox",
    "sweep_learning_rate",
    "train",
]
