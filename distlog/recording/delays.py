"""Measures what held a rank up in a step: its pauses, and its wait for a CPU. All in seconds."""

from collections.abc import Callable, Sequence
from threading import get_ident

from distlog.events.timing import COLLECTING, COMPILE, COMPILING, DATA, STARTING_WORKERS
from distlog.recording.hot.core import Lap

# A shorter pause is lost in the noise of a step, and a job may have one in every step.
_LEAST_PAUSE_SECONDS, _LEAST_PAUSE_SHARE = 0.002, 0.02


class HoldUps:
    def __init__(self) -> None:
        # This gives the calling thread's total so far. It is a system call, so few steps make it.
        self.read_cpu_wait: Callable[[], float | None] = lambda: None
        self._cpu_wait: tuple[int, float] | None = None  # the thread, and its last total
        self._collections: Sequence[float] = (0.0,)
        self._collected = 0.0
        self._pauses: dict[str, float] = {}  # of this step, by cause

    def follow_collections(self, total: Sequence[float]) -> None:
        """The first item of `total` is always the time of all garbage collections so far."""
        self._collections, self._collected = total, total[0]

    def add_pause(self, cause: str, seconds: float) -> None:
        self._pauses[cause] = self._pauses.get(cause, 0) + seconds

    def has_no_pause(self) -> bool:
        """Says whether the step that has ended had none, and if so goes on to the next."""
        collected = self._collections[0]
        if self._pauses or collected - self._collected >= _LEAST_PAUSE_SECONDS:
            return False
        self._collected = collected
        return True

    def take_pauses(self, lap: Lap, length: float, is_interrupted: bool) -> dict[str, float]:
        """Returns the pauses of the step that has ended.

        In a step that `is_interrupted` by a part that is no part of a step, a collection may have
        lain in that part.
        """
        if not is_interrupted and self.has_no_pause():
            return {}
        collected = self._collections[0]
        collecting, self._collected = collected - self._collected, collected
        pauses, self._pauses = self._pauses, {}
        if STARTING_WORKERS in pauses:  # an evaluation's data has become its own time by now
            pauses[STARTING_WORKERS] = min(pauses[STARTING_WORKERS], lap.parts[DATA])
        measured = {COMPILING: lap.parts[COMPILE]} if is_interrupted else {COLLECTING: collecting}
        pauses = measured | pauses
        least = max(_LEAST_PAUSE_SECONDS, _LEAST_PAUSE_SHARE * length)
        return {cause: seconds for cause, seconds in pauses.items() if seconds >= least}

    def take_cpu_wait(self) -> float:
        """Returns how long this thread has waited for a CPU since the last call."""
        thread, total, last = get_ident(), self.read_cpu_wait(), self._cpu_wait
        self._cpu_wait = None if total is None else (thread, total)
        if total is None or last is None or last[0] != thread:
            return 0
        return total - last[1]
