"""Stopping a run on a signal without losing rows."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNAL_EXIT_BASE = 128  # a shell's status for a process that a signal ended


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python lets only that one handle signals
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before or signal.SIG_DFL)


_terminated = threading.Event()


def exit_if_terminated() -> None:
    """Python drops an exception that a handler raises during garbage collection, so a run asks again."""
    if _terminated.is_set():
        raise SystemExit(_SIGNAL_EXIT_BASE + signal.SIGTERM)


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM unwind the stack, as Ctrl-C does. It would kill at once, or under `jax.distributed` do nothing."""

    def terminate(number: int, frame: Any) -> None:
        _terminated.set()
        exit_if_terminated()

    try:
        with _handling(signal.SIGTERM, terminate):
            yield
        exit_if_terminated()
    finally:
        _terminated.clear()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Holds SIGTERM and Ctrl-C back until the block has ended."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)

    with _handling(signal.SIGTERM, note), _handling(signal.SIGINT, note):
        yield
    if received:
        signal.raise_signal(received[0])
