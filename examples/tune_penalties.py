"""Tune ridge and lasso penalties by the gradient of a validation loss, taken through the fit."""

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import jaxgd

features, target = load_diabetes(return_X_y=True)
features, target = features / features.std(0), (target - target.mean()) / target.std()
training, validation = (features[:60], target[:60]), (features[60:], target[60:])


def error(w, features, target):
    return jnp.mean((features @ w - target) ** 2)


def ridge(penalty):
    return jaxgd.minimize(lambda w: error(w, *training) + penalty * w @ w, np.zeros(10)).x


def lasso(penalty):
    return jaxgd.minimize(error, np.zeros(10), training, prox=jaxgd.prox.l1(penalty)).x


def validation_error(log_penalty, fitter):
    return error(fitter(jnp.exp(log_penalty)), *validation)


for fitter in (ridge, lasso):
    r = jaxgd.minimize(validation_error, -3.0, (fitter,), bounds=(-8, 1), tol=1e-5, max_steps=20)
    untuned = error(fitter(1e-8), *validation)
    print(f"{fitter.__name__}: penalty {np.exp(r.x):.3f}, error {untuned:.4f} -> {r.fun:.4f}")
    assert r.fun < untuned
