"""`fit_many` from ten data sets to ten million in a memory-mapped file (Linux; 2.6 GB of disk)."""

import _thread
import re
import signal
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
from fit_problems import PROBLEMS
from harness import duration, machine, measure, print_table

import jaxgd

PROBLEM = PROBLEMS["Gaussian peak, 4 × 64"]


def fit(y):
    return jaxgd.fit_many(PROBLEM.model, PROBLEM.x, y, PROBLEM.start, progress=False)


def own_memory():
    """Resident bytes, without the pages of mapped files."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def watched_fit(y):
    """Seconds, and the most memory held beyond the input and the output."""
    done, samples = threading.Event(), []

    def watch():
        while not done.wait(0.05):
            samples.append(own_memory())

    threading.Thread(target=watch).start()
    began = time.perf_counter()
    f = fit(y)
    seconds = time.perf_counter() - began
    done.set()
    return seconds, max(samples) - sum(leaf.nbytes for leaf in jax.tree.leaves(f))


def seconds_to_stop(y):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, _thread.interrupt_main).start()
    began = time.perf_counter()
    try:
        fit(y)
    except KeyboardInterrupt:
        return time.perf_counter() - began - 1
    return np.inf


def main():
    block, rows = PROBLEM.data(100_000).astype("float32"), []
    for size in (10, 100, 1000, 100_000):
        seconds = measure("", lambda size=size: fit(block[:size])).warm
        rows.append([f"{size:,}", duration(seconds), duration(seconds / size), ""])
    with tempfile.TemporaryDirectory() as folder:
        y = np.lib.format.open_memmap(
            Path(folder) / "y.npy", "w+", block.dtype, (10**7, block.shape[1])
        )
        y.reshape(-1, *block.shape)[:] = block
        y.flush()
        for size in (10**6, 10**7):
            seconds, memory = watched_fit(y[:size])
            rows.append(
                [f"{size:,}", duration(seconds), duration(seconds / size), f"{memory / 1e9:.2f} GB"]
            )
        stop = seconds_to_stop(y)
    print(f"{machine()}\n")
    print_table(["Data sets", "Time", "Per fit", "Process memory beyond input and output"], rows)
    print(f"Ctrl-C stopped the largest in {duration(stop)}.")


if __name__ == "__main__":
    main()
