"""`train` against hand-written loops, and gradients through solves against the peers'."""

import itertools

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix
from harness import Comparison, best, measure

import jaxgd


def loss(layers, batch):
    h, labels = batch
    for w, b in layers[:-1]:
        h = jax.nn.relu(h @ w + b)
    logits = h @ layers[-1][0] + layers[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def training(name, widths, count, size, epochs):
    rng, optimizer = np.random.default_rng(0), optax.adam(1e-3)
    data = (
        jnp.asarray(rng.normal(size=(count, widths[0])), "float32"),
        jnp.asarray(rng.integers(0, 10, count)),
    )
    params = [
        (jnp.asarray(rng.normal(size=(a, b)) / a**0.5, "float32"), jnp.zeros(b))
        for a, b in itertools.pairwise(widths)
    ]

    @jax.jit
    def step(carry, batch):
        value, grad = jax.value_and_grad(loss)(carry[0], batch)
        updates, state = optimizer.update(grad, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    def python_loop():
        carry, (x, y) = (params, optimizer.init(params)), map(np.asarray, data)
        for _ in range(epochs):
            for rows in rng.permutation(count).reshape(-1, size):
                carry, _ = step(carry, (x[rows], y[rows]))
        return carry

    @jax.jit
    def scan(params, data):
        def epoch(carry, key):
            batches = jax.random.permutation(key, count).reshape(-1, size)
            return jax.lax.scan(
                lambda carry, rows: step(carry, (data[0][rows], data[1][rows])), carry, batches
            )

        return jax.lax.scan(
            epoch, (params, optimizer.init(params)), jax.random.split(jax.random.key(0), epochs)
        )

    ours = measure(
        "jaxgd",
        lambda: (
            jaxgd.train(
                loss, params, data, optimizer=optimizer, batch_size=size, epochs=epochs
            ).params
        ),
    )
    yield (
        "train against a Python loop",
        Comparison(name, ours, measure("jitted step", python_loop)),
    )
    yield (
        "train against lax.scan",
        Comparison(name, ours, measure("lax.scan", lambda: scan(params, data))),
    )


def gradients(n, count):
    """The gradient of a loss on many ridge-logistic fits, by their penalty."""
    rng = np.random.default_rng(0)
    features, labels = (
        jnp.asarray(rng.normal(size=(count, 40, n))),
        jnp.asarray(rng.choice([-1.0, 1], (count, 40))),
    )

    def inner(w, args):
        penalty, x, y = args
        return jnp.mean(jax.nn.softplus(-y * (x @ w))) + penalty * w @ w

    solvers = {
        "jaxgd": lambda args: jaxgd.minimize(inner, jnp.zeros(n), (args,)).x,
        "optimistix": lambda args: (
            optimistix.minimise(
                inner, optimistix.BFGS(1e-7, 1e-7), jnp.zeros(n), args, throw=False
            ).value
        ),
        "jaxopt": lambda args: jaxopt.LBFGS(inner, tol=1e-7).run(jnp.zeros(n), args).params,
    }

    def outer(solve):
        return jax.jit(
            lambda penalty: jnp.sum(
                jax.vmap(lambda x, y: solve((penalty, x, y)))(features, labels) ** 2
            )
        )

    reference = outer(solvers["jaxgd"])
    exact = (reference(0.05 + 1e-5) - reference(0.05 - 1e-5)) / 2e-5
    timings = []
    for name, solve in solvers.items():
        gradient = jax.jit(jax.grad(outer(solve)))
        timings.append(
            measure(name, lambda g=gradient: g(0.05), lambda g: abs(g / exact - 1) < 1e-4)
        )
    return Comparison(f"{count:,} logistic fits of {n} weights", timings[0], best(timings[1:]))


NETWORKS = {
    "MLP 16-32-10, batches of 32": ([16, 32, 10], 2048, 32, 200),
    "MLP 64-64-10, batches of 32": ([64, 64, 10], 2048, 32, 100),
    "MLP 256-512-512-10, batches of 256": ([256, 512, 512, 10], 8192, 256, 4),
}


def rows(wanted):
    for name in filter(wanted, NETWORKS):
        yield from training(name, *NETWORKS[name])
    for n, count in ((2, 4096), (5, 2048), (20, 256)) if wanted("logistic fits") else ():
        with jax.enable_x64():
            comparison = gradients(n, count)
        yield "gradient through solves", comparison
