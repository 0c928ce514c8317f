"""Runs on four CPU devices, which only a new process can ask for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxgd


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    x, slopes = jnp.arange(8.0), np.arange(1, 33, dtype="float32")
    y = np.outer(slopes, x)
    for kind in (AxisType.Auto, AxisType.Explicit):
        rows = NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), PartitionSpec("rows"))
        f = jaxgd.fit_many(lambda p, x: p * x, x, jax.device_put(y, rows), 0.0)
        assert f.params.sharding.is_equivalent_to(rows, 1)
        assert_allclose(f.params, slopes, rtol=1e-5)

        f = jaxgd.fit_many(lambda p, x: p * x, x, jax.device_put(y, rows), jaxgd.each(slopes + 1))
        assert_allclose(f.params, slopes, rtol=1e-5)

        solve = jaxgd.batch(lambda t: jaxgd.minimize(lambda v: (v - t) ** 2, 0.0).x)
        targets = jax.device_put(slopes, rows)
        assert solve(targets).sharding.is_equivalent_to(rows, 1)
        for mapped in (solve, jax.vmap(lambda t: jaxgd.minimize(lambda v: (v - t) ** 2, 0.0).x)):
            assert_allclose(mapped(targets), slopes, rtol=1e-5)
            compiled = jax.jit(mapped).lower(targets).compile()
            assert_allclose(compiled(targets), slopes, rtol=1e-5)
            assert compiled(targets).sharding.is_equivalent_to(rows, 1)
            assert not any(
                op in compiled.as_text() for op in ("all-gather", "all-reduce", "all-to-all")
            )

        def train(data):
            def loss(w, batch):
                return jnp.mean((batch @ w - 1) ** 2)

            return jaxgd.train(
                loss, jnp.zeros(8), data, optimizer=optax.adam(1e-3), batch_size=8, epochs=3
            )

        assert_allclose(train(jax.device_put(y, rows)).params, train(y).params, rtol=1e-4)


if __name__ == "__main__":
    main()
