"""Signs of life, for whatever enforces a deadline: a rank's watchdog, or a worker's parent."""

import contextlib
from collections.abc import Callable, Iterator

_listeners: list[Callable[[], None]] = []


def heartbeat() -> None:
    """Long work calls this now and then, so that slow is not taken for stuck."""
    if _listeners:
        _listeners[-1]()


@contextlib.contextmanager
def on_heartbeat(listener: Callable[[], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
