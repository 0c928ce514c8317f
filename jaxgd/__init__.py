from . import prox
from ._methods.bfgs import BFGS
from ._methods.gd import GD
from ._methods.lbfgs import LBFGS
from ._methods.newton import Newton
from ._minimize import least_squares, minimize
from ._result import History, Result
from ._status import ConvergenceWarning, Status
from ._batch import batch
from ._fit import fit
from ._fit_many import each, fit_many
from ._fit_result import FitResult
