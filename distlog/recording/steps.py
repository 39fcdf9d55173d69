"""Counts steps, times them, and picks the ones at which costly observations are made."""

from collections.abc import Callable
from time import perf_counter

from distlog.events.job import Steps
from distlog.store.progress import BETWEEN, PHASES, SETUP

# What counts as a step, weakest first. Once a source has been seen, the weaker ones are ignored.
BY_EVALUATION, BY_OPTIMIZER, BY_MODEL, BY_PIPELINE, BY_FRAMEWORK, BY_USER = range(1, 7)
_MAX_INTERVAL = 512
_MAX_UNREPORTED_SECONDS = 30
_EARLY_STEPS = 256


def is_sampled(count: int) -> bool:
    """The first ten, then the powers of two, then every 512th."""
    return count < 10 or count % _MAX_INTERVAL == 0 or count & (count - 1) == 0


def is_compared(count: int) -> bool:
    """For what is compared between ranks: the first 32, four to a doubling, then every 512th."""
    return count < 32 or count % min(1 << (count.bit_length() - 3), _MAX_INTERVAL) == 0


class StepCounter:
    """`number` is the last step that began, so a line logged after a step carries that step."""

    def __init__(self, report: Callable[[Steps, int | None], None], every: int = 0) -> None:
        self.number: int | None = None
        self.phase = SETUP
        self.source = 0
        self.count = 0  # steps begun by this process, which may have resumed at any number
        self.beats = 0
        self.pipeline: object = None  # during its `progress()` call, which has phases of its own
        self.begins_at_forward = False  # a framework that counts updates has ended its last step
        self.sampled = False
        self.compared = False
        self.checked = False  # this step's loss, which is one number, is looked at
        self.publish: Callable[[int, int, int], None] = lambda step, phase, beats: None
        # For what only the job's thread may do.
        self.at_next_step: Callable[[], object] | None = None
        self.before_step: list[Callable[[], object]] = []
        self._report, self.every = report, every
        self._began = self._entered = self._window_began = 0.0
        self._window_steps = 0
        self._longest = 0.0
        self._phase_seconds = [0.0] * len(PHASES)

    def begin(self, source: int, phase: int, number: int | None = None) -> bool:
        if source < self.source:
            return False
        for callback in self.before_step:
            callback()
        if self.source == BY_EVALUATION and source != BY_EVALUATION:  # only a check before training
            self.flush()
            self.number, self.count = None, 0
        now = perf_counter()
        if self.count:
            self._close_step(now)
            if self.sampled or now - self._window_began > _MAX_UNREPORTED_SECONDS:
                self._close_window()
                now = perf_counter()
        if not self._window_steps:
            self._window_began = now
        if number is None:
            number = 0 if self.number is None else self.number + 1
        self.number, self.source, self.phase = number, source, phase
        self.begins_at_forward = False
        self.sampled = is_sampled(self.count)
        asked_for = self.every > 0 and number % self.every == 0
        period = 4 if self.count < _EARLY_STEPS else 16
        self.compared = is_compared(self.count)
        self.checked = self.sampled or asked_for or number % period == 0
        self.count += 1
        self.beats += 1
        self._began = self._entered = now
        self.publish(number, phase, self.beats)
        if task := self.at_next_step:
            self.at_next_step = None
            task()
        return True

    @property
    def in_training(self) -> int:
        """The step that a backward pass is for. One that an optimizer counts begins after it."""
        if self.number is None or self.source == BY_EVALUATION:
            return 0
        return self.number + (self.source == BY_OPTIMIZER and self.phase == BETWEEN)

    def is_due(self, count: int, number: int | None = None) -> bool:
        """For a step or batch: `count` is how many came before, and `number` is its name."""
        asked_for = self.every and (count if number is None else number) % self.every == 0
        return is_sampled(count) or bool(asked_for)

    def enter(self, phase: int) -> None:
        if self.number is not None:
            now = perf_counter()
            self._phase_seconds[self.phase] += now - self._entered
            self.phase, self._entered = phase, now
            self.publish(self.number, phase, self.beats)

    def beat(self) -> None:
        """Work that is no step, such as evaluation, still shows that the rank is alive."""
        self.beats += 1
        self.publish(self.number or 0, self.phase, self.beats)

    def cancel(self) -> None:
        """The step that began last found no data."""
        self.count -= 1
        self.number = self.number - 1 if self.number else None
        self.phase = SETUP if self.number is None else BETWEEN
        self._began, self._entered = 0.0, perf_counter()
        self.publish(self.number or 0, self.phase, self.beats)

    def flush(self) -> None:
        """Reports the steps so far, without the time since the last one was complete."""
        if self.count and self.phase == BETWEEN:
            self._close_step(self._entered)
            self._began = 0.0
        self._close_window()

    def _close_step(self, now: float) -> None:
        if self._began:
            self._phase_seconds[self.phase] += now - self._entered
            if now - self._began > self._longest:
                self._longest = now - self._began
            self._window_steps += 1

    def _close_window(self) -> None:
        if self._window_steps:
            seconds = zip(PHASES, self._phase_seconds, strict=True)
            phases_ms = {name: round(spent * 1000, 3) for name, spent in seconds if spent}
            steps = Steps(
                count=self._window_steps,
                total_ms=round(sum(phases_ms.values()), 3),
                max_ms=round(self._longest * 1000, 3),
                phases_ms=phases_ms,
            )
            self._report(steps, self.number)
        self._window_steps, self._longest = 0, 0.0
        self._phase_seconds = [0.0] * len(PHASES)
