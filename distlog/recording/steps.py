"""Decides what counts as a step, and numbers the steps."""

from collections.abc import Callable

from distlog.recording import schedule
from distlog.recording.hot.core import Core
from distlog.recording.timeline import Timeline
from distlog.store.progress import BETWEEN, SETUP

# What counts as a step, weakest first. Once a source has been seen, the weaker ones are ignored.
BY_EVALUATION, BY_OPTIMIZER, BY_MODEL, BY_PIPELINE, BY_FRAMEWORK, BY_USER = range(1, 7)


class StepCounter:
    def __init__(self, core: Core, timeline: Timeline, every: int = 0) -> None:
        self.source = 0
        self.count = 0  # steps begun by this process, which may have resumed at any number
        self.pipeline: object = None  # during its `progress()` call, which has phases of its own
        self.begins_at_forward = False  # a framework that counts updates has ended its last step
        self.sampled = self.compared = self.checked = False  # as in `schedule`, for this step
        self.every = every
        # These do what only the job's thread may do.
        self.at_next_step: Callable[[], object] | None = None
        self.before_step: list[Callable[[], object]] = []
        self.beat = core.beat
        self._core, self._timeline = core, timeline
        self._is_training = False  # a training step has begun, and the timeline has yet to count it

    @property
    def number(self) -> int | None:
        """The last step that began, so a line logged after a step carries that step."""
        return self._core.step

    @property
    def phase(self) -> int:
        return self._core.phase

    @property
    def beats(self) -> int:
        return self._core.beats

    def begin(self, source: int, phase: int, number: int | None = None) -> bool:
        if source < self.source:
            return False
        core = self._core
        is_step, self._is_training = self._is_training, False
        self._timeline.end_step(is_step)
        for callback in self.before_step:
            callback()
        if self.source == BY_EVALUATION and source != BY_EVALUATION:  # only a check before training
            core.step, self.count = None, 0
        if number is None:
            number = 0 if core.step is None else core.step + 1
        self.source, self.begins_at_forward, count = source, False, self.count
        self.sampled, self.compared = schedule.is_sampled(count), schedule.is_compared(count)
        asked_for = self.every > 0 and number % self.every == 0
        self.checked = self.sampled or asked_for or schedule.is_checked(count, number)
        self.count, self._is_training = count + 1, source != BY_EVALUATION
        core.begin_step(number, phase)
        if self.sampled:
            self._timeline.note_callers()
        if task := self.at_next_step:
            self.at_next_step = None
            task()
        return True

    @property
    def in_training(self) -> int:
        """The step that a backward pass is for. One that an optimizer counts begins after it."""
        core = self._core
        if core.step is None or self.source == BY_EVALUATION:
            return 0
        return core.step + (self.source == BY_OPTIMIZER and core.phase == BETWEEN)

    def is_due(self, count: int, number: int | None = None) -> bool:
        """Says whether to sample a step or batch. `count` came before, and `number` names it."""
        asked_for = self.every and (count if number is None else number) % self.every == 0
        return schedule.is_sampled(count) or bool(asked_for)

    def enter(self, phase: int) -> None:
        if self._core.step is not None:
            self._core.enter_phase(phase)

    def cancel(self) -> None:
        """Takes back the step that began last, which found no data."""
        core = self._core
        self.count, self._is_training = self.count - 1, False
        core.step = core.step - 1 if core.step else None
        core.lap.sections.clear()
        core.enter_phase(SETUP if core.step is None else BETWEEN)

    def flush(self) -> None:
        """Records all the time so far."""
        is_step, self._is_training = self._is_training, False
        self._timeline.flush(is_step)
