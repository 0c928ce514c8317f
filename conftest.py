"""Settings for the tests and for the examples in docstrings."""

import os
import signal

import jax
import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def leaves_no_trace():
    """No call may change a global JAX setting."""
    yield
    assert not jax.config.jax_enable_x64
    pyplot.close("all")


@pytest.fixture
def keyboard():
    """A process that a shell started in the background ignores Ctrl-C, unlike a user's."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def on_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("this checks code for the CPU")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def reference_data():
    if "JAXGD_DATA" not in os.environ:
        pytest.skip("JAXGD_DATA does not name the folder of reference data")
