"""One of two processes that fit the halves of one array. Arguments: the port, and the rank."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxgd


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    x, slopes = np.arange(8, dtype="float32"), np.arange(1, 11, dtype="float32") + 10 * rank
    y = jax.make_array_from_process_local_data(rows, np.outer(slopes, x))
    f = jaxgd.fit_many(lambda p, x: p * x, x, y, 0.0)
    assert f.params.shape == (20,)
    assert_allclose(f.params.addressable_data(0), slopes, rtol=1e-5)
    assert "20" in repr(f)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
