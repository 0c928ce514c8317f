"""Linear regression by gradient descent, and what normalising the inputs does to the rate."""

import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_diabetes

import jaxgd


def squared_errors(p, features, target):
    return jnp.sum((features @ p["weights"] + p["bias"] - target) ** 2)


raw, target = load_diabetes(return_X_y=True, scaled=False)
start = {"weights": np.zeros(raw.shape[1]), "bias": 0.0}
least = np.linalg.lstsq(np.c_[raw, np.ones(len(raw))], target)[1][0]

figure, axes = pyplot.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, name, features in zip(axes, ("raw", "normalised"), (raw, (raw - raw.mean(0)) / raw.std(0))):
    sweep = jaxgd.sweep_learning_rate(squared_errors, start, (features, target), steps=5000)
    r = jaxgd.minimize(
        squared_errors, start, (features, target), method=jaxgd.GD(sweep.best), max_steps=5000
    )
    excess = r.fun / least - 1
    print(f"{name}: best rate {sweep.best:.1e}, {excess:.2%} above the least after {r.nit} steps")
    jaxgd.plot.learning_rates(sweep, ax=ax).set_title(f"{name} inputs")
figure.savefig("regression.png")
assert r.fun < least * (1 + 1e-6)
