"""The signals that ask a run to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

INTERRUPTED = 75  # the exit status after such a stop: EX_TEMPFAIL, "try again"


@contextlib.contextmanager
def on_stop_signals(callback: Callable[[int], None]) -> Iterator[None]:
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means carry on
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # where Python allows no handler
        numbers = []
    previous = [signal.signal(number, lambda got, _: callback(got)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
