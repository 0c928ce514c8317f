"""What the host-side loops share: a progress bar, and a Ctrl-C that waits for a safe moment."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from tqdm.auto import tqdm

SLICE_SECONDS = 0.2


def bar(total: int, progress: bool | None, unit: str) -> tqdm:
    """With `progress=None`, the bar shows only on a terminal and only once the work proves long."""
    if progress is None:
        return tqdm(total=total, unit=unit, disable=None, delay=2, leave=False)
    return tqdm(total=total, unit=unit, disable=not progress)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into a flag, so that a loop can stop with its state whole."""
    pressed = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def handle(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    except KeyboardInterrupt:
        pressed.set()
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
