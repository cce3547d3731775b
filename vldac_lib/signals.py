"""Turning SIGINT and SIGTERM into exceptions, which can be deferred while a run writes its state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SignalGuard:
    """Python delivers signals to the main thread only, so on any other thread this does nothing."""

    def __init__(self) -> None:
        self.is_deferring = False
        self.pending_signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for signal_number in STOP_SIGNALS:
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)

    def uninstall(self) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        self.is_deferring = True
        yield
        self.is_deferring = False
        if self.pending_signal:
            self._handle_signal(self.pending_signal, None)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if self.is_deferring:
            self.pending_signal = signal_number
            return
        self.is_deferring = True  # a second signal must not interrupt the final save
        raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
