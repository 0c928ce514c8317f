"""Map a lifetime over an image, from the photon counts in each pixel."""

import jax.numpy as jnp
import numpy as np

import jaxgd


def decay(p, t):
    return p["rate"] * jnp.exp(-t / p["lifetime"])


t = np.linspace(0, 10, 32)
row, column = np.mgrid[-1:1:128j, -1:1:128j]
lifetime = 2 + np.exp(-8 * ((row - 0.2) ** 2 + column**2)) + 0.4 * column
counts = np.random.default_rng(0).poisson(300 * np.exp(-t / lifetime[..., None])).astype(np.uint16)

f = jaxgd.fit_many(
    decay, t, counts, lambda t, y: {"rate": y[0], "lifetime": 2}, batch_dims=2, loss="poisson"
)
covered = np.mean(np.abs(f.params["lifetime"] - lifetime) < 1.96 * f.stderr["lifetime"])
print(f"{f.message}; the 95% intervals hold the truth in {covered:.1%} of the pixels")
jaxgd.plot.maps(f, "lifetime").figure.savefig("image_cube.png")
assert 0.94 < covered < 0.96
