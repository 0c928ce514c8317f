"""NIST's 27 nonlinear regression problems (Statistical Reference Datasets), read from their files.

The files are at https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml. Put them in
`$JAXGD_DATA/nist-strd`.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


def saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def chwirut(b, x):
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b, x):
    peaks = sum(b[i] * jnp.exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * jnp.exp(-b[1] * x) + peaks


def lanczos(b, x):
    return sum(b[i] * jnp.exp(-b[i + 1] * x) for i in (0, 2, 4))


def rational(b, x):
    degree = len(b) // 2
    above = sum(b[i] * x**i for i in range(degree + 1))
    return above / (1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))


def enso(b, x):
    cycles = ((12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8]))
    angle = 2 * np.pi * x
    return b[0] + sum(c * jnp.cos(angle / t) + s * jnp.sin(angle / t) for t, c, s in cycles)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": rational,
    "Kirby2": rational,
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * jnp.exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": rational,
}


class Problem(NamedTuple):
    model: Callable
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    params: np.ndarray
    stderr: np.ndarray
    chi2: float

    def is_solved(self, params, chi2):
        """Four certified digits in every parameter, or the certified sum of squares."""
        return (digits(params, self.params) >= 4) | (np.abs(chi2 / self.chi2 - 1) <= 1e-6)

    def in_random_units(self, rng):
        """The data scaled by up to 1e±12, and each parameter by up to 1e±9."""
        unit, units = 10 ** rng.uniform(-12, 12), 10 ** rng.uniform(-9, 9, len(self.params))
        scaled = (array * units for array in (self.starts, self.params, self.stderr))

        def model(b, x):
            return unit * self.model(b / units, x)

        return Problem(model, self.x, unit * self.y, *scaled, unit**2 * self.chi2)

    def moved_starts(self, rng, count):
        """`count` copies of each start, with every entry moved by up to 20%."""
        starts = np.repeat(self.starts, count, axis=0)
        return starts * rng.uniform(0.8, 1.2, starts.shape)


def digits(values, certified):
    """How many digits agree in the worst entry."""
    return -np.log10(np.max(np.abs(values / certified - 1), axis=-1) + 1e-16)


def load(name):
    text = (Path(os.environ["JAXGD_DATA"]) / "nist-strd" / f"{name}.dat").read_text()
    table = np.array([row.split() for row in re.findall(r"^ *b\d+ *=(.*)$", text, re.M)], float)
    data = np.loadtxt(text.splitlines()[60:])
    y = np.log(data[:, 0]) if name == "Nelson" else data[:, 0]
    chi2 = float(re.search(r"Residual Sum of Squares: *(\S+)", text)[1])
    return Problem(MODELS[name], data[:, 1:].squeeze(), y, table.T[:2], *table.T[2:], chi2)
