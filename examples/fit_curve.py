"""Fit a line profile with gaps and a bound, print the report, and draw it."""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxgd


def profile(p, x):
    return p["height"] / (1 + ((x - p["centre"]) / p["width"]) ** 2) + p["floor"]


def guess(x, y):
    return {"height": jnp.nanmax(y), "centre": x[jnp.nanargmax(y)], "width": 1, "floor": 0}


truth = {"height": 8, "centre": 656.3, "width": 0.6, "floor": 1}
table = pd.DataFrame({"wavelength (nm)": np.linspace(652, 660, 45)})
x = table["wavelength (nm)"]
table["flux"] = np.random.default_rng(0).normal(profile(truth, x), 0.4)
table.loc[8:11, "flux"] = np.nan

f = jaxgd.fit(
    profile, x, table["flux"], guess, sigma=0.4, absolute_sigma=True, bounds=({"width": 0}, None)
)
print(f)
jaxgd.plot.fit(f, x, table["flux"], sigma=0.4).figure.savefig("fit_curve.png")
assert abs(f.params["centre"] - truth["centre"]) < 3 * f.stderr["centre"]
