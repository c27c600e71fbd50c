"""The signals that ask a run to save and stop."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator

from w2v.errors import W2VError

INTERRUPTED = 75  # the exit status after such a stop: EX_TEMPFAIL, "try again"


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which saved first. A program ends on it as it would on Ctrl-C."""


def _may_handle_signals() -> bool:
    """Python lets only the main thread set a signal's handler."""
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def raising_elsewhere() -> Iterator[Callable[[str], None]]:
    """Yields a function with which another thread raises a W2VError in this one, even in a wait."""
    if not _may_handle_signals():
        yield logging.getLogger(__name__).error
        return
    messages = []
    main = threading.get_ident()

    def interrupt(message: str) -> None:
        messages.append(message)
        signal.pthread_kill(main, signal.SIGUSR2)

    def handle(*_: object) -> None:
        if messages:
            raise W2VError(messages.pop())

    previous = signal.signal(signal.SIGUSR2, handle)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGUSR2, previous)


@contextlib.contextmanager
def on_stop_signals(callback: Callable[[], None]) -> Iterator[None]:
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means carry on
        numbers.append(signal.SIGHUP)
    if not _may_handle_signals():
        numbers = []
    previous = [signal.signal(number, lambda *_: callback()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
