"""Runs a device's calls in a thread of its own, since a broken device may never answer them."""

import threading
import time
from collections.abc import Callable

from distlog.recording.guard import guarded


class Probe:
    def __init__(self, look: Callable[[], object]) -> None:
        self.has_answered = False
        self._look = guarded(look)
        self._thread: threading.Thread | None = None
        self._asked_at = 0.0

    @property
    def busy_seconds(self) -> float:
        """Says how long the latest look has been going on, or 0 if it is done."""
        is_busy = self._thread and self._thread.is_alive()
        return time.monotonic() - self._asked_at if is_busy else 0

    def ask(self) -> None:
        """Begins a look, unless one is going on."""
        if not self.busy_seconds:
            self._asked_at = time.monotonic()
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def _run(self) -> None:
        self._look()
        self.has_answered = True

    def wait(self, until: float) -> None:
        if self._thread:
            self._thread.join(max(until - time.monotonic(), 0))
