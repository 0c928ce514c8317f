"""An MLP on handwritten digits: Adam on minibatches, then an L-BFGS polish on all the rows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgd


def loss(model, batch):
    images, labels = batch
    errors = optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(images), labels)
    return errors.mean() + 1e-4 * sum(jnp.sum(layer.weight**2) for layer in model.layers)


images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)
model = eqx.nn.MLP(64, 10, 64, depth=1, activation=jnp.tanh, key=jax.random.key(0))

trained = jaxgd.train(loss, model, (x, y), optimizer=optax.adam(3e-3), epochs=30)
polished = jaxgd.minimize(loss, trained.params, ((x, y),), method="lbfgs", max_steps=200)
for name, model in (("Adam", trained.params), ("L-BFGS", polished.x)):
    accuracy = jnp.mean(jax.vmap(model)(x_test).argmax(axis=1) == y_test)
    print(f"after {name}: loss {loss(model, (x, y)):.4f}, {accuracy:.1%} right on held-out rows")
jaxgd.plot.convergence(trained).figure.savefig("digits.png")
assert accuracy >= 0.96
