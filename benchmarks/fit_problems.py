"""Models for the batched-fit benchmark, each also with hand-written derivatives for ndoptimize."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np


def peak(p, x):
    return p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]


def peak_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        z = (x[i, 0] - p[1]) / p[2]
        e = math.exp(-0.5 * z * z)
        f[i] = p[0] * e + p[3]
        jacobian[i, 0], jacobian[i, 3] = e, 1.0
        jacobian[i, 1] = p[0] * e * z / p[2]
        jacobian[i, 2] = jacobian[i, 1] * z


def decay(p, x):
    return p[0] * jnp.exp(-p[1] * x)


def decay_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        e = math.exp(-p[1] * x[i, 0])
        f[i] = p[0] * e
        jacobian[i, 0], jacobian[i, 1] = e, -x[i, 0] * f[i]


def ringing(p, x):
    return p[0] * jnp.exp(-p[1] * x) * jnp.sin(p[2] * x + p[3]) + p[4]


def ringing_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        t = x[i, 0]
        e, s, c = math.exp(-p[1] * t), math.sin(p[2] * t + p[3]), math.cos(p[2] * t + p[3])
        f[i] = p[0] * e * s + p[4]
        jacobian[i, 0], jacobian[i, 1], jacobian[i, 4] = e * s, -t * p[0] * e * s, 1.0
        jacobian[i, 2], jacobian[i, 3] = t * p[0] * e * c, p[0] * e * c


def spectrum(p, x):
    peaks = sum(p[k] * jnp.exp(-0.5 * ((x - p[k + 1]) / p[k + 2]) ** 2) for k in (0, 3, 6))
    return peaks + p[9] + p[10] * x + p[11] * x**2


def spectrum_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        t = x[i, 0]
        f[i] = p[9] + p[10] * t + p[11] * t * t
        jacobian[i, 9], jacobian[i, 10], jacobian[i, 11] = 1.0, t, t * t
        for k in (0, 3, 6):
            z = (t - p[k + 1]) / p[k + 2]
            e = math.exp(-0.5 * z * z)
            f[i] += p[k] * e
            jacobian[i, k], jacobian[i, k + 1] = e, p[k] * e * z / p[k + 2]
            jacobian[i, k + 2] = jacobian[i, k + 1] * z


def lorentzian(p, x):
    return p[0] / (1 + ((x - p[1]) / p[2]) ** 2) + p[3]


def lorentzian_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        z = (x[i, 0] - p[1]) / p[2]
        shape = 1 / (1 + z * z)
        f[i] = p[0] * shape + p[3]
        jacobian[i, 0], jacobian[i, 3] = shape, 1.0
        jacobian[i, 1] = 2 * p[0] * shape * shape * z / p[2]
        jacobian[i, 2] = jacobian[i, 1] * z


def sigmoid(p, x):
    return p[0] + p[1] / (1 + jnp.exp(p[2] * (p[3] - x)))


def sigmoid_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        s = 1 / (1 + math.exp(p[2] * (p[3] - x[i, 0])))
        slope = p[1] * s * (1 - s)
        f[i] = p[0] + p[1] * s
        jacobian[i, 0], jacobian[i, 1] = 1.0, s
        jacobian[i, 2], jacobian[i, 3] = slope * (x[i, 0] - p[3]), -slope * p[2]


def two_decays(p, x):
    return p[0] * jnp.exp(-p[1] * x) + p[2] * jnp.exp(-p[3] * x) + p[4] + p[5] * x


def two_decays_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        t = x[i, 0]
        fast, slow = math.exp(-p[1] * t), math.exp(-p[3] * t)
        f[i] = p[0] * fast + p[2] * slow + p[4] + p[5] * t
        jacobian[i, 0], jacobian[i, 1], jacobian[i, 4] = fast, -t * p[0] * fast, 1.0
        jacobian[i, 2], jacobian[i, 3], jacobian[i, 5] = slow, -t * p[2] * slow, t


def saturation(p, x):
    return p[0] * x / (p[1] + x) + p[2]


def saturation_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        share = x[i, 0] / (p[1] + x[i, 0])
        f[i] = p[0] * share + p[2]
        jacobian[i, 0], jacobian[i, 2] = share, 1.0
        jacobian[i, 1] = -p[0] * share / (p[1] + x[i, 0])


def doublet(p, x):
    return sum(p[k] / (1 + ((x - p[k + 1]) / p[k + 2]) ** 2) for k in (0, 3)) + p[6] + p[7] * x


def doublet_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        t = x[i, 0]
        f[i], jacobian[i, 6], jacobian[i, 7] = p[6] + p[7] * t, 1.0, t
        for k in (0, 3):
            z = (t - p[k + 1]) / p[k + 2]
            shape = 1 / (1 + z * z)
            f[i] += p[k] * shape
            jacobian[i, k], jacobian[i, k + 1] = shape, 2 * p[k] * shape * shape * z / p[k + 2]
            jacobian[i, k + 2] = jacobian[i, k + 1] * z


def recovery(p, x):
    return p[0] * (1 - p[1] * jnp.exp(-x / p[2]))


def recovery_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        e = math.exp(-x[i, 0] / p[2])
        f[i] = p[0] * (1 - p[1] * e)
        jacobian[i, 0], jacobian[i, 1] = 1 - p[1] * e, -p[0] * e
        jacobian[i, 2] = -p[0] * p[1] * e * x[i, 0] / (p[2] * p[2])


def fano(p, x):
    e = (x - p[2]) / p[3]
    return p[0] * (p[1] + e) ** 2 / (1 + e**2) + p[4]


def fano_by_hand(x, p, f, jacobian):
    for i in range(len(f)):
        e = (x[i, 0] - p[2]) / p[3]
        ratio = (p[1] + e) / (1 + e * e)
        f[i] = p[0] * ratio * (p[1] + e) + p[4]
        jacobian[i, 0], jacobian[i, 1], jacobian[i, 4] = ratio * (p[1] + e), 2 * p[0] * ratio, 1.0
        jacobian[i, 2] = -2 * p[0] * ratio * (1 - ratio * e) / p[3]
        jacobian[i, 3] = jacobian[i, 2] * e


@dataclass
class Problem:
    model: Callable
    by_hand: Callable | None
    x: np.ndarray
    start: list
    spread: list
    """The true parameters are uniform within this of the start."""
    count: int
    noise: float = 0.1
    lower: list | None = None
    gaps: float = 0.0
    loss: str = "linear"

    @property
    def options(self):
        return {"loss": self.loss, "bounds": self.lower and (np.array(self.lower), None)}

    def data(self, count):
        rng = np.random.default_rng(0)
        truth = self.start + rng.uniform(-1, 1, (count, len(self.start))) * self.spread
        clean = np.asarray(self.model(truth.T[..., None], self.x), float)
        y = rng.poisson(clean) if self.loss == "poisson" else rng.normal(clean, self.noise)
        return np.where(rng.random(y.shape) < self.gaps, np.nan, y)


grid = np.linspace
PROBLEMS = {
    "Gaussian peak, 4 × 64": Problem(
        peak, peak_by_hand, grid(-5, 5, 64), [5, 0, 1, 1], [1, 0.5, 0.2, 0.5], 100_000
    ),
    "decay, 2 × 16": Problem(decay, decay_by_hand, grid(0, 4, 16), [5, 1], [2, 0.4], 100_000),
    "damped sine, 5 × 200": Problem(
        ringing,
        ringing_by_hand,
        grid(0, 6, 200),
        [3, 0.4, 4, 0.5, 0],
        [1, 0.1, 0.2, 0.3, 0.5],
        4096,
    ),
    "three peaks, 12 × 1000": Problem(
        spectrum,
        spectrum_by_hand,
        grid(-10, 10, 1000),
        [5, -5, 1, 3, 0, 0.8, 4, 5, 1.2, 1, 0, 0],
        [1, 0.3, 0.2] * 3 + [0.5, 0.02, 0.002],
        1024,
    ),
    "bounded peak, 4 × 40": Problem(
        peak,
        peak_by_hand,
        grid(-5, 5, 40),
        [5, 0, 1, 0.02],
        [1, 0.5, 0.2, 0.02],
        32_768,
        lower=[0, -np.inf, 0.1, 0],
    ),
    "Lorentzian with gaps, 4 × 100": Problem(
        lorentzian,
        lorentzian_by_hand,
        grid(-8, 8, 100),
        [5, 0, 1, 1],
        [1, 0.5, 0.2, 0.5],
        16_384,
        gaps=0.1,
    ),
    "Poisson peak, 4 × 48": Problem(
        peak, None, grid(-5, 5, 48), [100, 0, 1, 10], [30, 0.5, 0.2, 3], 16_384, loss="poisson"
    ),
    "dose response, 4 × 24": Problem(
        sigmoid, sigmoid_by_hand, grid(-4, 4, 24), [1, 8, 1.5, 0], [0.5, 2, 0.4, 0.7], 32_768
    ),
    "two decays, 6 × 300": Problem(
        two_decays,
        two_decays_by_hand,
        grid(0, 10, 300),
        [6, 4, 4, 0.6, 1, 0],
        [1, 0.8, 1, 0.1, 0.3, 0.02],
        4096,
        noise=0.03,
    ),
    "saturation, 3 × 50": Problem(
        saturation, saturation_by_hand, grid(0.1, 20, 50), [10, 2, 1], [3, 0.8, 0.5], 32_768
    ),
    "doublet, 8 × 150": Problem(
        doublet,
        doublet_by_hand,
        grid(-8, 8, 150),
        [5, -2, 1, 4, 2.5, 0.8, 1, 0],
        [1, 0.3, 0.2] * 2 + [0.5, 0.05],
        4096,
    ),
    "inversion recovery, 3 × 37": Problem(
        recovery, recovery_by_hand, grid(0.05, 6, 37), [8, 1.8, 1.2], [2, 0.2, 0.4], 32_768
    ),
    # Added after nearly all of the tuning.
    "Fano resonance, 5 × 90": Problem(
        fano, fano_by_hand, grid(-6, 6, 90), [2, 1.5, 0, 1, 1], [0.5, 0.3, 0.3, 0.2, 0.5], 16_384
    ),
}
