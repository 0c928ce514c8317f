"""Small problems with known answers."""

import jax.numpy as jnp
import numpy as np


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def wavy(x):
    return jnp.sin(x) + jnp.sin(10 * x / 3)


def peak(p, x):
    return p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]


def peak_numpy(x, height, centre, width, floor):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def line(p, x):
    return p[0] + p[1] * x


X = np.linspace(-5, 5, 40)
TRUTH = np.array([5.0, 0.3, 1.2, 1.0])
START = [4, 0, 1, 0.5]


def noisy_peaks(*shape, noise=0.1, seed=0):
    return np.random.default_rng(seed).normal(peak_numpy(X, *TRUTH), noise, (*shape, len(X)))
