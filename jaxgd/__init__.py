from . import prox
from ._methods.bfgs import BFGS
from ._methods.gd import GD
from ._methods.lbfgs import LBFGS
from ._methods.newton import Newton
from ._minimize import least_squares, minimize
from ._result import History, Result
from ._status import ConvergenceWarning, Status
