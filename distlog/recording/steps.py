"""Numbers the steps, as the strongest of their sources begins them."""

from collections.abc import Callable

from distlog.recording import schedule
from distlog.recording.hot.core import Core
from distlog.recording.timeline import Timeline
from distlog.store.progress import BETWEEN

# What counts the steps, weakest first. A source is ignored while a stronger one counts. The second
# and the third both count updates, in `updates.py`, and differ in whether a model's calls are seen.
BY_EVALUATION, BY_BACKWARD, BY_MODEL, BY_PIPELINE, BY_FRAMEWORK, BY_USER = range(1, 7)


class StepCounter:
    def __init__(self, core: Core, timeline: Timeline, every: int = 0) -> None:
        self.source = 0
        # Is given the count of steps so far, 0 or 1, and returns where a resumed run goes on.
        self.find_first: Callable[[int], int] = lambda made: 0
        self.count = 0  # steps begun by this process, which may have resumed at any number
        self.pipeline: object = None  # during its `progress()` call, which has phases of its own
        self.is_over = True  # the step has had its update, and the next pass begins another
        self.sampled = self.compared = self.checked = False  # as in `schedule`, for this step
        self.is_usual = True  # this step is none of those
        self.every = every
        # These do what only the job's thread may do.
        self.at_next_step: set[Callable[[], object]] = set()
        self.before_step: list[Callable[[], object]] = []
        self.beat, self.enter = core.beat, core.enter_phase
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
        core, count = self._core, self.count
        if number is None:
            number = count if source == BY_EVALUATION else self.next_number
        if count == 1 and self.source > BY_EVALUATION and source <= BY_PIPELINE:
            number = max(number, self.find_first(1))
        is_step, self._is_training = self._is_training, False
        self._timeline.end_step(is_step)
        for callback in self.before_step:
            callback()
        trains = source != BY_EVALUATION
        if trains and self.source == BY_EVALUATION:  # that was only a check before training
            count = 0
        self.compared = compared = schedule.is_compared(count)
        self.sampled = sampled = compared and schedule.is_sampled(count)
        asked_for = self.every > 0 and number % self.every == 0
        self.checked = checked = sampled or asked_for or schedule.is_checked(count, number)
        self.is_usual = not (compared or checked)
        self.source, self.is_over = source, not trains
        self.count, self._is_training = count + 1, trains
        core.begin_step(number, phase)
        if sampled:
            self._timeline.note_callers()
        if self.at_next_step:
            for task in list(self.at_next_step):
                self.at_next_step.discard(task)
                task()
        return True

    @property
    def next_number(self) -> int:
        """The number of the next training step."""
        step = self._core.step
        return self.find_first(0) if step is None or self.source == BY_EVALUATION else step + 1

    @property
    def in_training(self) -> int:
        """The step that work is for. With no root model, it begins only with its backward pass."""
        step = self._core.step
        is_yet_to_begin = self.is_over and self.source <= BY_MODEL
        return self.next_number if step is None or is_yet_to_begin else step

    def is_due(self, count: int, number: int | None = None) -> bool:
        """Says whether to sample a step or batch. `count` came before, and `number` names it."""
        asked_for = self.every and (count if number is None else number) % self.every == 0
        return schedule.is_sampled(count) or bool(asked_for)

    def cancel(self) -> None:
        """Takes back the step that began last, which found no data."""
        core = self._core
        self.count, self._is_training, self.is_over = self.count - 1, False, True
        core.step = core.step - 1 if core.step and self.count else None
        core.lap.sections.clear()
        core.enter_phase(BETWEEN)

    def flush(self) -> None:
        """Records all the time so far."""
        is_step, self._is_training = self._is_training, False
        self._timeline.flush(is_step)
