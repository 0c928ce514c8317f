"""Real model libraries, and every optax optimiser."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from optax import contrib

import jaxgd

X = jnp.linspace(-1, 1, 48)[:, None]
Y = jnp.sin(2 * X)
KEY = jax.random.key(0)


def assert_learns(params, predict):
    def loss(params, batch):
        return jnp.mean((predict(params, batch[0]) - batch[1]) ** 2)

    results = (
        jaxgd.minimize(loss, params, ((X, Y),), method="lbfgs", max_steps=100).x,
        jaxgd.fit(predict, X, Y, params, max_steps=30).params,
        jaxgd.train(loss, params, (X, Y), optimizer=optax.adam(0.03), epochs=300).params,
    )
    for result in results:
        assert type(result) is type(params)
        assert loss(result, (X, Y)) < 2e-3
    return results


def test_equinox_weights_move_and_the_rest_is_untouched():
    layers = [eqx.nn.MLP(1, 1, 12, 1, jnp.tanh, key=KEY), eqx.nn.Dropout(0.25, inference=True)]
    for model in assert_learns(eqx.nn.Sequential(layers), lambda model, x: jax.vmap(model)(x)):
        assert model[0].activation is jnp.tanh
        assert model[1].p == 0.25
        assert type(model[1].p) is float


def test_flax_linen():
    model = nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(1)])
    assert_learns(model.init(KEY, X), model.apply)


def test_flax_nnx():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(1, 6, rngs=rngs), nnx.tanh, nnx.Linear(6, 1, rngs=rngs))
    assert_learns(model, lambda model, x: model(x))


def test_running_state_is_refused_with_the_way_to_split_it():
    with pytest.raises(ValueError, match=r"variables\['params'\]"):
        jaxgd.minimize(lambda p: 0.0, nn.BatchNorm(False).init(KEY, X))
    with pytest.raises(ValueError, match="make_with_state"):
        jaxgd.minimize(lambda p: 0.0, eqx.nn.BatchNorm(3, "batch", mode="batch"))


def test_nnx_state_is_refused_and_trains_once_split():
    model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"nnx\.split"):
        jaxgd.minimize(lambda p: 0.0, model)
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def loss(params, batch, model_state):
        model = nnx.merge(graph, params, model_state, copy=True)
        return jnp.mean((model(batch) - 1) ** 2), nnx.split(model, nnx.Param, ...)[2]

    t = jaxgd.train(loss, params, X + 3, model_state=state, batch_size=48, epochs=30)
    assert_allclose(t.model_state["mean"][...], 3, rtol=1e-4)


def test_zero_updates_are_not_convergence():
    r = jaxgd.minimize(lambda x: (x - 1) ** 2, 0.0, method=optax.MultiSteps(optax.sgd(0.1), 3))
    assert r.success
    assert_allclose(r.x, 1)


WITH_A_RATE = """
adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars lion
nadam nadamw novograd optimistic_gradient_descent optimistic_adam_v2 radam rmsprop rprop sgd
sign_sgd sm3 yogi contrib.acprop contrib.ademamix contrib.adopt contrib.dadapt_adamw
contrib.momo
contrib.momo_adam contrib.muon contrib.prodigy contrib.schedule_free_adamw contrib.sophia
"""
OPTIMIZERS = {
    name: getattr(contrib if "." in name else optax, name.rpartition(".")[2])(0.01)
    for name in WITH_A_RATE.split()
} | {
    "noisy_sgd": optax.noisy_sgd(0.01, key=0),
    "polyak_sgd": optax.polyak_sgd(0.05),
    "lbfgs": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
    "cocob": contrib.cocob(),
    "dog": contrib.dog(),
    "mechanize": contrib.mechanize(optax.adam(1.0)),
    "plateau": optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(patience=1, rtol=0.5)),
    "sam": contrib.sam(optax.sgd(0.01), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "masked": optax.partition(
        {"a": optax.adam(0.1), "b": optax.set_to_zero()}, {"w": "a", "b": "b"}
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_iterates_match_a_plain_loop(name):
    optimizer = optax.with_extra_args_support(OPTIMIZERS[name])
    start = {"w": jax.random.normal(KEY, (3, 2)), "b": jnp.array([0.5, -1])}

    def fun(p):
        return jnp.sum(jnp.log(jnp.cosh(p["w"] * jnp.arange(1, 4)[:, None] + p["b"] - 2)))

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(fun)(params)
        extra = (
            {"obj_fn": fun} if "sophia" in name else {"value": value, "grad": grad, "value_fn": fun}
        )
        updates, state = optimizer.update(grad, state, params, **({} if name == "sam" else extra))
        return optax.apply_updates(params, updates), state

    params, state = start, optimizer.init(start)
    for _ in range(5):
        params, state = step(params, state)
    if "schedule_free" in name:
        params = contrib.schedule_free_eval_params(state, params)
    solved = jaxgd.minimize(fun, start, method=OPTIMIZERS[name], tol=0, max_steps=5).x
    trained = jaxgd.train(
        lambda p, _: fun(p), start, np.zeros(5), optimizer=OPTIMIZERS[name], batch_size=1
    ).params
    for key in start:
        assert_allclose([solved[key], trained[key]], [params[key]] * 2, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (contrib.dpsgd(0.1, 1, 1, 0), "each example"),
        (optax.lookahead(optax.sgd(0.1), 3, 0.5), "slow copy"),
    ],
)
def test_unusable_optimizers_are_refused_with_the_reason(optimizer, reason):
    with pytest.raises(ValueError, match=reason):
        jaxgd.minimize(jnp.square, 1.0, method=optimizer)
